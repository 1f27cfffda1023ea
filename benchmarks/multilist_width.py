"""The time of every multi-list feature, on small and large inputs.

    python -m benchmarks.multilist_width [--command] [NAME ...]

Each case runs twice in this process: first with whatever it has to compile, then compiled. With `--command`
it runs twice as a command instead: with an empty cache of programs, then with that cache and another hash
seed. Without names, the quick cases run; `all` adds those that take minutes.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.harness import POPEST, Skipped, data_file, time_command
from popest_jax import PopestError, multilist


class Case(NamedTuple):
    data: Callable[[], pd.DataFrame]
    options: dict[str, Any]
    is_slow: bool = False


def _public(name: str) -> Callable[[], pd.DataFrame]:
    return lambda: pd.read_csv(data_file(f"multilist/{name}.csv"))


def _people(n_lists: int, population: int, share: float, seed: int = 0) -> pd.DataFrame:
    """One row per person seen. The first list leads people to the second."""
    generator = np.random.default_rng(seed)
    on = generator.random((population, n_lists)) < share * generator.uniform(0.5, 1.5, n_lists)
    on[:, 1] |= on[:, 0] & (generator.random(population) < 0.2)
    return pd.DataFrame(on[on.any(axis=1)].astype(np.int8)).add_prefix("L")


def _groups(count: int) -> pd.DataFrame:
    sizes = np.geomspace(150, 20_000, count).astype(int)
    parts = (_people(4, size, 0.3, seed).value_counts().reset_index() for seed, size in enumerate(sizes))
    return pd.concat(part.assign(region=f"r{number}") for number, part in enumerate(parts))


def _simulated(**options: Any) -> Callable[[], pd.DataFrame]:
    return lambda: multilist.simulate(2000, **options).data


CASES = {
    "three_lists": Case(_public("hepatitis_a"), {}),
    "uk6": Case(_public("uk6"), {}),
    "new_orleans8": Case(_public("new_orleans8"), {}),
    "uk6_loglinear": Case(_public("uk6"), {"model": "loglinear"}),
    "uk6_profile": Case(_public("uk6"), {"term": "LA:NG"}),
    "uk6_nuts": Case(_public("uk6"), {"term": "LA:NG", "method": "nuts"}),
    "auto": Case(_simulated(absorbing="D"), {"absorbing": "auto"}),
    "ordered": Case(_simulated(ordered="A,B"), {"ordered": "A,B", "directed": True}),
    "windows": Case(_simulated(window="A=0,0.5"), {"window": "A=0,0.5", "exposure": "uniform"}),
    "classes": Case(_public("hare"), {"classes": 2, "replicates": 1000}),
    "million_rows": Case(partial(_people, 5, 1_300_000, 0.25), {}),
    "groups_profile": Case(partial(_groups, 500), {"by": "region", "select": "none"}),
    "lists12_profile": Case(partial(_people, 12, 5000, 0.1), {"interval": "profile"}),
    "cottontail_profile": Case(_public("cottontail"), {"interval": "profile"}),
    "lists20_loglinear": Case(partial(_people, 20, 5000, 0.05), {"model": "loglinear", "select": "none"}),
    "golf_tees": Case(_public("golf_tees"), {}, True),
    "taxicabs": Case(_public("taxicabs"), {}, True),
    "cottontail": Case(_public("cottontail"), {}, True),
    "groups_bootstrap": Case(partial(_groups, 500), {"by": "region"}, True),
    "lists15_profile": Case(partial(_people, 15, 20_000, 0.15), {"interval": "profile"}, True),
    "lists20_profile": Case(partial(_people, 20, 5000, 0.05), {"interval": "profile"}, True),
}


def _in_python(path: Path, options: dict[str, Any]) -> str:
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        size = multilist.fit(path, **options).estimates.get("N")
        seconds.append(time.perf_counter() - start)
    return f"first {seconds[0]:.1f} s, compiled {seconds[1]:.2f} s, N {size and round(size.estimate)}"


def _as_command(path: Path, options: dict[str, Any]) -> str:
    given = [f"--{name}" + f"={value}" * (value is not True) for name, value in options.items()]
    command, cache = (
        [*POPEST, "multilist", "fit", path, *given, "--out", path.parent / "fit"],
        path.parent / "cache",
    )
    runs, programs = [], []
    for hash_seed in "12":
        runs.append(time_command(command, {"POPEST_CACHE": str(cache), "PYTHONHASHSEED": hash_seed}))
        programs.append(len(list(cache.glob("*-cache"))))
    return (
        f"empty cache {runs[0].seconds:.1f} s, {runs[0].peak_bytes / 2**20:.0f} MiB, {programs[0]} programs; "
        f"warm cache {runs[1].seconds:.1f} s, {programs[1] - programs[0]} compiled again"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all, or any of: {', '.join(CASES)}")
    parser.add_argument("--command", action="store_true", help="time the command, with its report")
    arguments = parser.parse_args()
    quick = [name for name, case in CASES.items() if not case.is_slow]
    for name in CASES if arguments.names == ["all"] else arguments.names or quick:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "data.csv"
            try:
                CASES[name].data().to_csv(path, index=False)
                outcome = (_as_command if arguments.command else _in_python)(path, CASES[name].options)
            except (Skipped, PopestError) as reason:
                outcome = f"not timed: {reason}"
        print(f"{name}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
