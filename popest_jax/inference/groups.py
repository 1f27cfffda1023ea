"""Run one analysis for each `--by` group, on this machine's cores or on a cluster."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

from popest_jax.errors import PopestError
from popest_jax.inference.workers import open_workers
from popest_jax.progress import progress

Item = TypeVar("Item")
Output = TypeVar("Output")


def attempted(function: Callable[[Item], Output], item: Item | PopestError) -> Output | PopestError:
    """`function(item)`, or the error that it meets: a group's error is its result, and stops no other."""
    try:
        return item if isinstance(item, PopestError) else function(item)
    except PopestError as error:
        return error.with_traceback(None)


def run_groups(
    function: Callable[[Item], Output],
    groups: Mapping[str, Item | PopestError],
    *,
    label: str = "Fitting groups",
    first: Collection[str] = (),
    scheduler: str | Executor | None = None,
) -> dict[str, Output | PopestError]:
    """Each group's output or error, in the groups' order.

    Args:
        function: the analysis. To reach a cluster it must be a module's function, or a `partial` of one.
        groups: what each group gives to `function`, or an error that it has already met.
        label: for the progress bar.
        first: groups to run alone before the rest, or every thread would compile the same programs.
        scheduler: a Dask scheduler's address, or an executor. By default, this machine's threads.
    """
    outputs = {}
    turns = [*([name] for name in first), [name for name in groups if name not in first]]
    with open_workers(scheduler) as workers, progress(label, len(groups)) as advance:
        for names in turns:
            # As tasks, since Dask would walk through a bare item and rebuild its containers.
            found = workers.run(partial(attempted, function, groups[name]) for name in names)
            for name, output in zip(names, found, strict=True):
                outputs[name] = output
                advance(1)
    return {name: outputs[name] for name in groups}
