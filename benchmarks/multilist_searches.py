"""Bias, spread and coverage of the multi-list searches, on tables with a known N.

    python -m benchmarks.multilist_searches [--tables N] [--keep FILE] [PART ...]

A part is a design, or `auto`. With `--keep`, each finished table is appended to the file, and a later run
continues from it.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from popest_jax import EstimationError, multilist
from popest_jax.results.text import render_table

FORMAT = 1
SIZE = 1000
# The chain with a declared absorbing list runs with 1,000 replicates. The rest use fewer, for time.
REPLICATES = 250
RATES = {"A": 0.6, "B": 0.5, "C": 0.4, "D": 0.5}

# Each design: how it is simulated, and what the analyst declares to the chain.
DESIGNS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "independent": ({}, {}),
    "dependent": ({"term": {"A:B": 0.7, "C:D": -0.5}}, {}),
    "absorbing": ({"absorbing": "D"}, {"absorbing": "D"}),
    "ordered": (
        {"ordered": "A,B", "absorbing": "D", "term": {"A->C": 0.7, "C->B": 0.5}},
        {"ordered": "A,B", "absorbing": "D", "directed": True},
    ),
}

Row = dict[str, Any]


def _table(design: str, seed: int) -> pd.DataFrame:
    return multilist.simulate(SIZE, rate=RATES, seed=seed, **DESIGNS[design][0]).data


def _estimate(design: str, options: dict[str, Any], seed: int) -> Row:
    try:
        size = multilist.fit(
            _table(design, seed), select="accelerated", diagnostics=False, seed=seed, **options
        ).estimates["N"]
    except EstimationError:
        return {"estimate": np.inf, "lower": np.inf, "upper": np.inf}
    return {"estimate": size.estimate, "lower": size.lower, "upper": size.upper}


def _chosen_list(design: str, seed: int) -> Row:
    found = multilist.fit(
        _table(design, seed), absorbing="auto", select="accelerated", interval="none", diagnostics=False
    )
    return {"chosen": "".join(found.model["absorbing"]) or "none"}


def _cases(part: str) -> Iterator[tuple[str, str, Callable[[int], Row]]]:
    if part == "auto":
        for design in ("absorbing", "independent", "dependent"):
            yield design, "auto", partial(_chosen_list, design)
        return
    declared = DESIGNS[part][1]
    loglinear = {"model": "loglinear", "ordered": declared.get("ordered")}
    estimators = {"chain": declared, "log-linear": loglinear, "forced": loglinear | {"absorbing": "D"}}
    for name, options in estimators.items():
        fewer = {} if (part, name) == ("absorbing", "chain") else {"replicates": REPLICATES}
        yield part, name, partial(_estimate, part, options | fewer)


def _performance(rows: pd.DataFrame) -> pd.Series:
    ratios = rows["estimate"] / SIZE
    low, high = np.quantile(rows["estimate"], [0.025, 0.975])
    width = (rows["upper"] - rows["lower"]).median()
    return pd.Series(
        {
            "tables": len(rows),
            "median": ratios.median(),
            "sd": ratios.std(),
            "coverage": ((rows["lower"] <= SIZE) & (rows["upper"] >= SIZE)).mean(),
            "median_width": width,
            "width_over_range": width / (high - low),
        }
    )


def report(rows: list[Row]) -> None:
    table = pd.DataFrame(rows)
    is_auto = table["estimator"] == "auto"
    if not is_auto.all():
        print(render_table(table[~is_auto].groupby(["design", "estimator"]).apply(_performance)))
    if is_auto.any():
        print("\nThe list that --absorbing auto chose")
        print(render_table(pd.crosstab(table["design"][is_auto], table["chosen"][is_auto])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*DESIGNS, "auto"])
    parser.add_argument("--tables", type=int, default=200)
    parser.add_argument("--estimator", action="append", help="only chain, log-linear or forced")
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    keep = arguments.keep
    rows = [json.loads(line) for line in keep.read_text().splitlines()] if keep and keep.exists() else []
    if any(row["format"] != FORMAT for row in rows):
        parser.error(f"{keep} has another format")
    done = {(row["design"], row["estimator"], row["seed"]) for row in rows}
    cases = [case for part in arguments.parts for case in _cases(part)]
    for seed in range(arguments.tables):
        for design, estimator, work in cases:
            if (design, estimator, seed) in done or estimator not in (arguments.estimator or [estimator]):
                continue
            rows.append(
                {"format": FORMAT, "design": design, "estimator": estimator, "seed": seed} | work(seed)
            )
            if keep:
                with keep.open("a") as file:
                    print(json.dumps(rows[-1]), file=file)
    report(rows)


if __name__ == "__main__":
    main()
