"""The register family at national sizes: `python -m benchmarks.register_scale [PEOPLE ...]`.

With no size it times the 20 x 100 BLB of 722,000 people alone. With sizes it times the whole command.
"""

import dataclasses
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import POPEST, Finished, Timing, describe_machine, time_call, time_command
from popest_jax import register
from popest_jax.inference import blb
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.subsets import draw_subsets
from popest_jax.inference.workers import open_workers
from popest_jax.register.data.read_panel import read_panel
from popest_jax.register.fitting.search import estimate
from popest_jax.register.options import Options
from popest_jax.register.solvers.partitions import Prepared, prepare
from popest_jax.register.solvers.stretches import weighted_log_likelihood
from popest_jax.runtime import in_float64
from popest_jax.tables import read_table

PEOPLE = 722_000


def prepared_at_truth(people: int) -> tuple[Prepared, np.ndarray]:
    simulated = register.simulate(people)
    prepared = prepare(
        read_panel(read_table(simulated.data), simulated.spec, simulated.spec.factors(), False).people,
        register.RegisterModel(),
        [],
    )
    structure = prepared.structure
    return prepared, np.linalg.solve(structure.to_user, [simulated.truth[name] for name in structure.names])


def run_command(people: int, format: str, runs: int, select: str = "none") -> tuple[list[Finished], float]:
    """Each run of the command, the first with an empty cache; and its largest error in overcoverage.

    Under "auto" the spec names only the columns.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, simulated = Path(name), register.simulate(people, format=format)
        simulated.write(folder)
        if select == "auto":
            bare = dataclasses.replace(simulated.spec, pairs=None, classes=None, formulas={})
            (folder / "spec.toml").write_text(bare.to_toml())
        command = [
            *POPEST,
            "register",
            "fit",
            folder / f"data.{format}",
            "--spec",
            folder / "spec.toml",
            "--json",
            f"--select={select}",
        ]
        command += ["--decode", folder / "states.parquet"]
        cache = {"POPEST_CACHE": str(folder / "cache")}
        found = [time_command([*command, "--out", folder / f"run{run}"], cache) for run in range(runs)]
    years = zip(json.loads(found[0].output)["population"], simulated.truth["population"], strict=True)
    error = 100 * max(abs(year["overcoverage"]["estimate"] - true["overcoverage"]) for year, true in years)
    assert error < (0.2 if select == "none" else 0.7), error
    return found, error


@in_float64
def time_blb(people: int) -> Timing:
    """From the full-data estimate on: laying out the subsets, and fitting them and their resamples."""
    prepared = prepared_at_truth(people)[0]
    samples = partial(prepared.samples, draw_subsets(prepared.people.counts, 20, 0))
    with open_workers() as workers:
        once = Options(interval="blb", starts=1, precision="float64", seed=0, level=0.95)
        optimum = estimate(prepared, prepared.on(workers), once, Checkpoints()).optimum
        options = {
            "subsets": 20,
            "replicates": 100,
            "seed": 0,
            "workers": workers,
            "checkpoints": Checkpoints(),
        }
        at = optimum.params, optimum.information
        timing, littles = time_call(
            partial(blb.little_bootstraps, weighted_log_likelihood, samples, *at, **options)
        )
    assert all(np.isfinite(little.deviations).all() for little in littles)
    return timing


if __name__ == "__main__":
    print(describe_machine())
    for size in map(int, sys.argv[1:]):
        (run,), largest = run_command(size, "parquet", 1)
        cost = f"{run.seconds:.0f} s, {run.peak_bytes / 2**30:.2f} GiB"
        print(f"{size:,} people: {cost}, overcoverage within {largest:.3f} points")
    if not sys.argv[1:]:
        print(f"20 x 100 BLB of {PEOPLE:,} people: {time_blb(PEOPLE)}")
