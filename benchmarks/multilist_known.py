"""The default on real people whose number is known: `python -m benchmarks.multilist_known [PART ...]`.

Everyone on one list of a real table is the population, and the other lists estimate their number (Binette
and Steorts, arXiv:2112.01594).

    known      the 41 such problems in known_totals.csv, beside the peers' answers that it holds
    threshold  the threshold search on the same, with 300 replicates
    constants  the same with the constants chosen anew for each table, from the other eleven
    further    problems from other tables, to which no constant was fitted
    counted    the three data sets whose whole population was counted
"""

import sys
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.harness import data_file
from popest_jax import EstimationError, multilist
from popest_jax.multilist.models import priors
from popest_jax.results.text import render_table

COUNTED = {"golf_tees": 250, "taxicabs": 420, "cottontail": 135}
HETEROGENEITY_MEANS = (0.3, 0.4, 0.5)  # Higher ones bias the estimate where people are alike.
UPPER_ALLOWANCES = (0.4, 0.45, 0.5, 0.55, 0.6)


class Problem(NamedTuple):
    source: str
    table: pd.DataFrame
    truth: int


def given(source: str, table: pd.DataFrame, lists: list[str], name: str) -> Problem:
    """Those on one list, as the other lists see them."""
    members = table[table[name] == 1]
    others = [other for other in lists if other != name and members[other].any()]
    seen = members[members[others].any(axis=1)].groupby(others, as_index=False)[["count"]].sum()
    return Problem(source, seen, int(members["count"].sum()))


def _read(name: str, folder: str = "multilist") -> pd.DataFrame:
    return pd.read_csv(data_file(f"{folder}/{name}.csv"))


def known_problems() -> list[Problem]:
    rows = _read("known_totals")[["data", "given"]].to_numpy()
    return [given(source, _read(source), list(_read(source))[:-1], name) for source, name in rows]


def further_problems() -> Iterator[Problem]:
    """Every list of these tables that leaves at least 100 people seen, and an overlap."""
    counts = {"gaza": 3, "peru": 3, "manila": 8, "brighton_pwid": 4, "spina_bifida": 3, "hepatitis_a": 3}
    tables = {name: (_read(name), list(_read(name))[:count]) for name, count in counts.items()}
    care = _read("rand_health", "register").query("year == 1").assign(count=1)
    tables["rand_health"] = care, list(care)[6:11]
    visits = _read("german_health", "register").pivot(index="id", columns="year", values="doctor").dropna()
    visits = visits.astype(int).add_prefix("y").assign(count=1)
    tables["german_health"] = visits, list(visits)[:-1]
    for source, (table, lists) in tables.items():
        for name in lists:
            problem = given(source, table, lists, name)
            on = problem.table.drop(columns="count").sum(axis=1)
            if problem.table["count"].sum() >= 100 and (on > 1).any():
                yield problem


def estimates(problems: list[Problem], **options: Any) -> np.ndarray:
    """Each problem's estimate and limits."""
    found = []
    for problem in problems:
        try:
            size = multilist.fit(problem.table, diagnostics=False, **options).estimates["N"]
            found.append((size.estimate, size.lower, size.upper))
        except EstimationError:
            found.append((np.nan,) * 3)
    return np.array(found, float)


def scores(found: np.ndarray, truths: np.ndarray) -> dict[str, float]:
    has_one = ~np.isnan(found[:, 0])
    (point, lower, upper), truths = found[has_one].T, truths[has_one]
    return {
        "problems": len(truths),
        "coverage": np.mean((lower <= truths) & (truths <= upper)),
        "too_low": np.sum(upper < truths),
        "error_of_log": np.sqrt(np.mean(np.log(point / truths) ** 2)),
        "log_width": np.median(np.log(upper / lower)),
        "unbounded": np.sum(np.isinf(upper)),
    }


def left_out_estimates(problems: list[Problem], truths: np.ndarray) -> np.ndarray:
    """For each table, the others choose the mean with the least error, and then the largest allowance that
    keeps their median log width within 1."""
    found = {}
    for mean, upper in product(HETEROGENEITY_MEANS, UPPER_ALLOWANCES):
        scenarios = [
            each._replace(heterogeneity=mean * (each.heterogeneity > 0)) for each in priors.SCENARIOS
        ]
        with mock.patch.multiple(priors, SCENARIOS=scenarios, ALLOWANCE=(priors.ALLOWANCE[0], upper)):
            found[mean, upper] = estimates(problems)
    sources, held_out = np.array([problem.source for problem in problems]), np.zeros((len(problems), 3))
    for source in dict.fromkeys(sources):
        rest = {
            key: scores(each[sources != source], truths[sources != source]) for key, each in found.items()
        }
        mean = min(rest, key=lambda key, rest=rest: rest[key]["error_of_log"])[0]
        narrow = [upper for upper in UPPER_ALLOWANCES if rest[mean, upper]["log_width"] <= 1]
        upper = max(narrow, default=UPPER_ALLOWANCES[0])
        print(f"Without {source}: heterogeneity {mean}, allowance {upper}")
        held_out[sources == source] = found[mean, upper][sources == source]
    return held_out


def main(parts: list[str]) -> None:
    problems, peers, rows = known_problems(), _read("known_totals"), {}
    truths = peers["truth"].to_numpy()
    if "known" in parts:
        for name in ("lcmcr", "dga"):
            rows[name] = scores(peers[[name, f"{name}_lower", f"{name}_upper"]].to_numpy(), truths)
        rows["default"] = scores(estimates(problems), truths)
        rows["default, log-linear"] = scores(estimates(problems, model="loglinear"), truths)
    if "threshold" in parts:
        found = estimates(problems, model="loglinear", select="threshold", replicates=300)
        rows["threshold search"] = scores(found, truths)
    if "constants" in parts:
        rows["default, constants left out"] = scores(left_out_estimates(problems, truths), truths)
    if "further" in parts:
        further = list(further_problems())
        rows["default, further"] = scores(estimates(further), np.array([each.truth for each in further]))
    for name, truth in COUNTED.items() if "counted" in parts else ():
        print(f"{name}, truly {truth}: {multilist.fit(_read(name), diagnostics=False).headline}")
    print(render_table(pd.DataFrame(rows).T.rename_axis("estimator")))


if __name__ == "__main__":
    main(sys.argv[1:] or ["known", "threshold", "constants", "further", "counted"])
