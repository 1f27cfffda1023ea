"""Where tasks run: this machine's threads and devices, a Dask cluster, or any other executor."""

import dataclasses
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from popest_jax.errors import InputError
from popest_jax.progress import announce
from popest_jax.runtime import Setting, core_count, thread_pool, working

Output = TypeVar("Output")

# Tasks in flight on an executor whose size is unknown, or may grow.
_REMOTE_WINDOW = 256


def _fetched(result: Output) -> Output:
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, result)


class _Kept:
    """Arrays that stay with a worker.

    Dask may copy them to another worker, or to disk, and opens the copy outside any task, where JAX would cut
    float64 to float32. So they travel as NumPy.
    """

    def __init__(self, arrays: Any) -> None:
        self.arrays = arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, (_fetched(self.arrays),)

    def __sizeof__(self) -> int:
        """By which Dask sends tasks to the data."""
        return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(self.arrays))


def _run(setting: Setting, function: Callable[[Any], Output], turn: int, item: Any) -> Output:
    return _fetched(setting.call(function, item.arrays if isinstance(item, _Kept) else item, turn))


def _place(setting: Setting, turn: int, item: _Kept) -> _Kept:
    return _Kept(setting.call(jax.device_put, item.arrays, turn))


@dataclasses.dataclass(frozen=True)
class Workers:
    """Runs tasks and yields their results in order, so that no sum depends on who computed its terms.

    Attributes:
        window: the most tasks in flight, which bounds the memory that waiting results take.
        keep: runs a task whose result stays with the workers, and returns a handle on it.
    """

    executor: Executor
    window: int
    keep: Callable[[Callable[[], Any]], Any] | None = None

    def share(self, items: Iterable[Any]) -> list[Any]:
        """Put arrays on the workers' devices once, for use in many calls of `map`."""
        if self.keep is None:
            return list(items)
        place = partial(_place, Setting.current())
        return [self.keep(partial(place, turn, _Kept(item))) for turn, item in enumerate(items)]

    def map(self, function: Callable[[Any], Output], items: Iterable[Any]) -> Iterator[Output]:
        """Yield `function(item)` as NumPy, taking items only as there is room for them."""
        run = partial(_run, Setting.current(), function)
        started = (self.executor.submit(partial(run, turn), item) for turn, item in enumerate(items))
        pending: deque[Future[Output]] = deque()
        try:
            pending.extend(itertools.islice(started, self.window))
            while pending:
                result = pending.popleft().result()
                pending.extend(itertools.islice(started, 1))
                yield result
        finally:
            for future in pending:
                future.cancel()

    def run(self, tasks: Iterable[Callable[[], Output]]) -> Iterator[Output]:
        """Yield what each task returns, as `map` does."""
        return self.map(operator.call, tasks)


class _InPlace(Workers):
    def map(self, function: Callable[[Any], Output], items: Iterable[Any]) -> Iterator[Output]:
        return (_fetched(function(item)) for item in items)


# For use inside a task, which must not wait for other tasks.
IN_PLACE = _InPlace(Executor(), 1)


@contextmanager
def open_workers(scheduler: str | Executor | None = None) -> Iterator[Workers]:
    """Local threads by default, the Dask cluster at an address, or an executor that the caller owns."""
    with working(), _open(scheduler) as workers:
        yield workers


@contextmanager
def _open(scheduler: str | Executor | None) -> Iterator[Workers]:
    if isinstance(scheduler, Executor):
        yield Workers(scheduler, _REMOTE_WINDOW)
    elif scheduler is not None:
        with _connect(scheduler) as client, _explaining_loss(client, scheduler):
            yield Workers(client.get_executor(pure=False), _REMOTE_WINDOW, partial(client.submit, pure=False))
    else:
        threads = max(core_count(), jax.local_device_count())
        with thread_pool(threads) as pool:
            yield Workers(pool, 2 * threads, operator.call)


@contextmanager
def _explaining_loss(client: Any, address: str) -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.comm.core import CommClosedError
    from distributed.utils import silence_logging_cmgr

    try:
        yield
    except Exception as error:  # Dask has several errors for this, by what it was doing at the time.
        if client.status == "running" and not isinstance(
            error, KilledWorker | CancelledError | CommClosedError
        ):
            raise
        with silence_logging_cmgr("critical"):  # It would log a traceback.
            client.close()
        raise InputError(
            f"Lost the Dask cluster at {address} ({type(error).__name__}). Check that it runs and that its "
            "workers have enough memory, then repeat the command."
        ) from error


def _connect(address: object) -> Any:
    if not isinstance(address, str) or not address.strip():
        raise InputError(f"--scheduler must be an address such as tcp://127.0.0.1:8786, not {address!r}.")
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask. Install it with: pip install 'popest-jax[dask]'") from error
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot use the Dask scheduler at {address} ({error}). Check the address, and that it runs."
        ) from error
    if not client.nthreads():
        announce(f"Waiting for a worker to join {address}.")
    return client
