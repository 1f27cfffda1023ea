"""What every speed comparison shares: timing, memory and the row that it reports."""

import dataclasses
import importlib
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import pandas as pd
import psutil

from popest_jax.runtime import core_count

POPEST = (sys.executable, "-m", "popest_jax.cli")

# A GPU must have room for the commands that this process starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# An installed package has its bytecode, so a warm command must not compile the sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


class Skipped(Exception):
    """A peer or a data set is not installed. The message says which."""


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds for one run once compiled, and what the first run took beyond that."""

    run: float
    compile: float = 0.0
    peak_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One job done by both. `agreement` says how close the answers were; `target` is the ratio to reach."""

    job: str
    peer: str
    ours: Timing
    theirs: Timing
    target: float
    agreement: str


class Finished(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def describe_machine() -> str:
    return (
        f"{platform.machine()} {platform.system()}, {core_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, device {jax.devices()[0].device_kind}, "
        f"Python {platform.python_version()}, JAX {jax.__version__}"
    )


def chosen(kind: str, listing: str, wanted: Sequence[str]) -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """The family, name and function of each wanted entry that a `FAMILY_kind` module has in `listing`."""
    for path in sorted(Path(__file__).parent.glob(f"*_{kind}.py")):
        family = path.stem.partition("_")[0]
        for function in getattr(importlib.import_module(f"benchmarks.{path.stem}"), listing):
            name = f"{family}.{function.__name__}"
            if not wanted or any(word in name for word in wanted):
                yield family, name, function


def fit_arguments(folder: Path, data: pd.DataFrame, *options: object) -> list[object]:
    """Write the data as CSV, and give the arguments that fit them."""
    data.to_csv(folder / "data.csv", index=False)
    return ["fit", folder / "data.csv", *options]


def time_call(call: Callable[[], Any], seconds: float = 1.0) -> tuple[Timing, Any]:
    """Time the first call, then take the median of later ones for about `seconds`. Also gives the answer."""

    def once() -> tuple[float, Any]:
        start = time.perf_counter()
        answer = jax.block_until_ready(call())
        return time.perf_counter() - start, answer

    first, answer = once()
    later = [once()[0]]
    later += [once()[0] for _ in range(min(5000, int(seconds / later[0])))]
    run = statistics.median(later)
    return Timing(run, max(first - run, 0.0)), answer


def time_command(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Finished:
    """Run a command to its end. Its peak memory is summed over all its processes."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak = time.perf_counter(), 0
        arguments = [str(part) for part in command]
        process = psutil.Popen(
            arguments, stdout=output, stderr=errors, env={**os.environ, **(environment or {})}
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.1)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.wait():
            raise RuntimeError(f"{' '.join(arguments)} failed:\n{errors.read()[-2000:]}")
        return Finished(seconds, peak, output.read())


def data_file(relative: str) -> Path:
    path = Path(os.environ.get("POPEST_DATA", "../shared/data")) / relative
    if not path.is_file():
        raise Skipped(f"{relative} is not in POPEST_DATA")
    return path


def run_r(script: str, packages: Sequence[str], *arguments: object) -> Finished:
    """Run R code that needs these packages, if they are installed."""
    rscript = shutil.which("Rscript")
    loads = "; ".join(f"suppressMessages(library({package}))" for package in packages)
    if rscript is None or subprocess.run([rscript, "-e", loads], capture_output=True).returncode:
        raise Skipped(f"R with {', '.join(packages)} is not installed")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "job.R"
        path.write_text(f"{loads}\n{script}")
        return time_command([rscript, path, *arguments])
