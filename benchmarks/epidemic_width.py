"""Whole commands on small and large inputs: `python -m benchmarks.epidemic_width [JOB ...]`

Each job runs with an empty cache of compiled programs and then, unless it is long, once more. The jobs in
`LONG` run only when they are named.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.epidemic_real import read
from benchmarks.harness import POPEST, Skipped, time_command
from popest_jax import epidemic
from popest_jax.results.text import render_table

KNOWN_PERIOD = ("--fix", "gamma=0.2")


def _outbreak(population: int) -> pd.DataFrame:
    return epidemic.simulate(population=population, initial=population // 100, process="dsa").data


def _regions(count: int) -> pd.DataFrame:
    """From 300 to 3 million people, watched for 30 to 120 days."""
    generator, parts = np.random.default_rng(0), []
    for region in range(count):
        size, days = int(300 * 1e4 ** generator.random()), int(generator.integers(30, 121))
        options = {"beta": 0.45 * generator.lognormal(0, 0.1), "cv": 0.15, "process": "dsa"}
        found = epidemic.simulate(
            population=size, initial=size // 100, intervals=days, seed=region, **options
        )
        parts.append(found.data.assign(region=region))
    return pd.concat(parts)


def _line_list() -> pd.DataFrame:
    return epidemic.simulate(population=1_250_000, initial=2000, times="exact", process="dsa").data


def _long_series() -> pd.DataFrame:
    return epidemic.simulate(population=10**6, initial=500, intervals=2000, step=0.04, process="dsa").data


Job = tuple[Callable[[], pd.DataFrame], Sequence[str]]

JOBS: dict[str, Job] = {
    "default": (lambda: _outbreak(1000), ()),
    "100_million": (lambda: _outbreak(10**8), ()),
    "report": (lambda: _outbreak(10_000)[:35], ("--population", "10000", "--forecast", "14", "--out", "{}")),
    "53_cities": (lambda: read("covid_china_53_cities"), ("--by", "region")),
}
LONG: dict[str, Job] = {
    "2000_intervals": (_long_series, KNOWN_PERIOD),
    "million_cases": (_line_list, ()),
    "50_pooled": (lambda: _regions(50), ("--by", "region", "--pool", *KNOWN_PERIOD, "--out", "{}")),
    "500_groups": (lambda: _regions(500), ("--by", "region", *KNOWN_PERIOD)),
    "500_groups_mle": (lambda: _regions(500), ("--by", "region", "--method", "mle", *KNOWN_PERIOD)),
}


def timed(name: str) -> dict[str, object]:
    build, options = (JOBS | LONG)[name]
    with tempfile.TemporaryDirectory() as folder:
        path, cache = Path(folder, "cases.csv"), {"POPEST_CACHE": str(Path(folder, "cache"))}
        build().to_csv(path, index=False)
        command = [*POPEST, "epidemic", "fit", path, *(part.format(Path(folder, "out")) for part in options)]
        cold = time_command(command, cache)
        warm = time_command(command, cache).seconds if cold.seconds < 30 else np.nan
    return {"job": name, "cold_s": cold.seconds, "warm_s": warm, "MiB": cold.peak_bytes / 2**20}


if __name__ == "__main__":
    rows = []
    for job in sys.argv[1:] or JOBS:
        try:
            rows.append(timed(job))
            print(f"{job}: {rows[-1]['cold_s']:.1f} s", flush=True)
        except Skipped as reason:
            print(f"{job}: skipped, because {reason}", flush=True)
    print(render_table(pd.DataFrame(rows)))
