"""How JAX is run: precision, device, threads and the memory that a batch may take."""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
from threadpoolctl import ThreadpoolController

from popest_jax.errors import InputError

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Output = TypeVar("Output")

_CPU_BATCH_BYTES = 256 * 2**20
MOST_MAPS = 40_000
_THREAD = threading.local()


@functools.cache
def _blas() -> ThreadpoolController:
    importlib.import_module("scipy.linalg")  # XLA calls SciPy's LAPACK, which must be loaded to be found.
    return ThreadpoolController().select(user_api="blas")


def make_room_for_programs(most_maps: int) -> None:
    """Drop JAX's compiled programs, if the process holds more than this many memory maps.

    JAX keeps every program, and each takes up to thousands of maps. Linux allows 65,530, and past that the
    compiler crashes the process, which a notebook would reach after some dozens of unlike fits.
    """
    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > most_maps:
        jax.clear_caches()


@contextmanager
def working() -> Iterator[None]:
    """What every entry point runs under."""
    make_room_for_programs(MOST_MAPS)
    # The matrices are small and the cores already busy, so BLAS threads would only wait on each other.
    with _blas().limit(limits=1):
        yield


def in_float64(function: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
    """Run an entry point in float64 without touching the global setting. Results must leave as NumPy."""

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        with jax.enable_x64(True), working():
            return function(*args, **kwargs)

    return wrapped


def has_float64() -> bool:
    """Whether JAX now computes in float64."""
    return jax.dtypes.canonicalize_dtype(float) == "float64"


def require_float64(what: str) -> None:
    """Pure functions set nothing, so those that would lose accuracy in float32 refuse it."""
    if not has_float64():
        raise InputError(
            f"{what} needs float64. Call jax.config.update('jax_enable_x64', True) at the start of the "
            "program, or work inside `with jax.enable_x64(True):`."
        )


def core_count() -> int:
    """The cores that this process may use, which under a batch scheduler is fewer than the machine has."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Setting(NamedTuple):
    """The precision and the chosen device, which a new thread or process does not inherit."""

    float64: bool
    platform: str | None
    device_id: int | None

    @classmethod
    def current(cls) -> "Setting":
        """The setting of the calling thread."""
        chosen = jax.config.values["jax_default_device"]
        return cls(has_float64(), getattr(chosen, "platform", chosen), getattr(chosen, "id", None))

    def devices(self) -> list[Any]:
        """The devices that this setting allows."""
        return [one for one in jax.local_devices(backend=self.platform) if self.device_id in (None, one.id)]

    def call(self, function: Callable[[Item], Output], item: Item, turn: int = 0) -> Output:
        """`function(item)` under this setting. Several devices take turns."""
        devices = self.devices()
        # Naming the only device would compile again what the calling thread has compiled without a name.
        device = devices[turn % len(devices)] if len(devices) > 1 or self.device_id is not None else None
        with jax.enable_x64(self.float64), jax.default_device(device or self.platform):
            return function(item)


def platform() -> str:
    """Where work runs now: "cpu", "gpu" or "tpu"."""
    return Setting.current().devices()[0].platform


@contextmanager
def preferring_cpu() -> Iterator[None]:
    """Keep a long chain of tiny steps off an accelerator, where each would wait for its launch.

    A device that the caller chose, by `jax.default_device` or `JAX_PLATFORMS`, is still used.
    """
    is_chosen = Setting.current().platform or "cpu" not in (jax.config.values["jax_platforms"] or "cpu")
    with nullcontext() if is_chosen or platform() == "cpu" else jax.default_device("cpu"):
        yield


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that Ctrl-C does not wait for. They give up at their next `stop_if_interrupted`."""
    interrupted = threading.Event()
    signals = (*getattr(_THREAD, "signals", ()), interrupted)
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_THREAD, "signals", signals))
    try:
        yield pool
    except KeyboardInterrupt:
        interrupted.set()
        raise
    finally:
        pool.shutdown(wait=not interrupted.is_set(), cancel_futures=True)


def stop_if_interrupted() -> None:
    """For long work in a `thread_pool` to call between its steps: only the main thread hears Ctrl-C."""
    if any(signal.is_set() for signal in getattr(_THREAD, "signals", ())):
        raise CancelledError


def thread_map(function: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Yield `function(item)` in order, computed on all cores: a `vmap` of a loop uses only one.

    `function` should wait for its own result, for instance by returning NumPy.
    """
    with thread_pool(core_count()) as pool:
        yield from pool.map(functools.partial(Setting.current().call, function), items)


def batch_size(bytes_per_item: float, most: int) -> int:
    """How many items to put under one `vmap`, given the memory of the device."""
    limit = (Setting.current().devices()[0].memory_stats() or {}).get("bytes_limit")
    budget = limit // 4 if limit else _CPU_BATCH_BYTES
    return int(max(1, min(most, budget // max(bytes_per_item, 1))))


def padded_size(size: int, smallest: int = 8) -> int:
    """Round a length up to 2^k or 1.5 * 2^k, so that data of a similar size reuse a compiled program."""
    power = 1 << (max(size, smallest) - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= max(size, smallest) else power
