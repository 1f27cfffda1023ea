"""Run the product beside its peers: `python -m benchmarks [NAME ...]`, such as `multilist` or `gradient`."""

import sys

import jax
import pandas as pd

from benchmarks.harness import Comparison, Skipped, Timing, chosen, describe_machine
from popest_jax.results.text import render_table


def _row(found: Comparison) -> dict[str, object]:
    def mebibytes(timing: Timing) -> float:
        return float("nan") if timing.peak_bytes is None else timing.peak_bytes / 2**20

    ours, theirs = found.ours, found.theirs
    return {
        "job": found.job,
        "peer": found.peer,
        "run_s": ours.run,
        "peer_run_s": theirs.run,
        "ratio": theirs.run / ours.run,
        "target": found.target,
        "met": theirs.run / ours.run >= found.target,
        "compile_s": ours.compile,
        "peer_compile_s": theirs.compile,
        "ratio_with_compile": (theirs.run + theirs.compile) / (ours.run + ours.compile),
        "MiB": mebibytes(ours),
        "peer_MiB": mebibytes(theirs),
        "agreement": found.agreement,
    }


def main(wanted: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    print(describe_machine())
    rows = []
    for _, name, job in chosen("speed", "JOBS", wanted):
        try:
            for found in job():
                rows.append(_row(found))
                print(f"{found.job}, beside {found.peer}: {rows[-1]['ratio']:.3g}x", flush=True)
        except Skipped as reason:
            print(f"{name}: skipped, because {reason}", flush=True)
    print(render_table(pd.DataFrame(rows)))


if __name__ == "__main__":
    main(sys.argv[1:])
