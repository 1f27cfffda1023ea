"""A small default job of each family, run again, beside the time to import JAX and pandas."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import POPEST, Comparison, Timing, data_file, time_command


def up() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as folder:
        spec, cache = Path(folder, "spec.toml"), {"POPEST_CACHE": f"{folder}/cache"}
        spec.write_text('model = "cjs"')
        jobs = (
            ("multilist", "multilist/hiv_rome.csv", [], 2),
            ("epidemic", "epidemic/sars_hong_kong_2003.csv", ["--fix", "infectious_period=8"], 3),
            ("register", "register/dipper.csv", ["--spec", spec], 2),
        )
        for family, data, options, most in jobs:
            command = [*POPEST, family, "fit", data_file(data), *options]
            cold, imports = time_command(command, cache).seconds, [sys.executable, "-c", "import jax, pandas"]
            runs = [(time_command(command, cache).seconds, time_command(imports).seconds) for _ in range(3)]
            ours, theirs = map(statistics.median, zip(*runs, strict=True))
            multiple = f"{ours / theirs:.2f} times the imports"
            yield Comparison(data, imports[-1], Timing(ours, cold - ours), Timing(theirs), 1 / most, multiple)


JOBS = (up,)
