"""Time whole features, with no peer: `python -m benchmarks.width [NAME ...]`.

Each case runs as a command with an empty cache, as a command again, and then in a process that has run it
before, which is what a second call from Python costs.
"""

import io
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd

from benchmarks.harness import POPEST, Skipped, chosen, describe_machine, time_command
from popest_jax import cli
from popest_jax.results.text import render_table

_TWICE = "--twice"


def _run_twice(arguments: list[str]) -> None:
    """Print when the first run ended, and how long the second took."""
    ends = []
    for _ in range(2):
        with redirect_stdout(io.StringIO()):
            if status := cli.main(arguments):
                sys.exit(status)
        ends.append(time.time())
    print(ends[0], ends[1] - ends[0])


def _time(arguments: list[object], cache: Path) -> dict[str, float]:
    environment = {"POPEST_CACHE": str(cache)}
    cold = time_command([*POPEST, *arguments], environment)
    programs, start = len(list(cache.iterdir())), time.time()
    later = time_command([sys.executable, "-m", "benchmarks.width", _TWICE, *arguments], environment)
    end, again = map(float, later.output.split())
    return {
        "cold_s": cold.seconds,
        "warm_s": end - start,
        "python_s": again,
        "MiB": cold.peak_bytes / 2**20,
        "compiled_again": len(list(cache.iterdir())) - programs,
    }


def main(wanted: list[str]) -> None:
    print(describe_machine())
    rows = []
    for family, name, case in chosen("width", "CASES", wanted):
        with tempfile.TemporaryDirectory() as folder:
            try:
                rows.append({"case": name} | _time([family, *case(Path(folder))], Path(folder) / "cache"))
                print(render_table(pd.DataFrame(rows[-1:])).splitlines()[-1], flush=True)
            except Skipped as reason:
                print(f"{name}: skipped, because {reason}", flush=True)
    print(render_table(pd.DataFrame(rows)))


if __name__ == "__main__":
    _run_twice(sys.argv[2:]) if sys.argv[1:2] == [_TWICE] else main(sys.argv[1:])
