"""Procedures that are written for one data set and run for thousands at once.

A task is a generator: it yields a list of requests, is sent the list of their answers, and returns its
result. Tasks that run `together` have their requests served in one batch.
"""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")
Task = Generator[list[Any], list[Any], Outcome]


def run(task: Task[Outcome], serve: Callable[[list[Any]], list[Any]]) -> Outcome:
    """Take a task to its end. `serve` answers a list of requests, in order."""
    try:
        requests = next(task)
        while True:
            requests = task.send(serve(requests))
    except StopIteration as stop:
        return stop.value


def together(tasks: Iterable[Task[Outcome]], most: int | None = None) -> Task[list[Outcome]]:
    """Run tasks in step, `most` at a time, and return their results in order."""
    waiting = enumerate(tasks)
    outcomes: dict[int, Outcome] = {}
    running: list[tuple[int, Task[Outcome], Any]] = []
    while True:
        room = None if most is None else most - len(running)
        running += [(position, task, None) for position, task in islice(waiting, room)]
        if not running:
            return [outcomes[position] for position in range(len(outcomes))]
        requests, asked = [], []
        for position, task, answers in running:
            try:
                wanted = task.send(answers)
            except StopIteration as stop:
                outcomes[position] = stop.value
                continue
            asked.append((position, task, slice(len(requests), len(requests) + len(wanted))))
            requests += wanted
        served = (yield requests) if requests else []
        running = [(position, task, served[share]) for position, task, share in asked]
