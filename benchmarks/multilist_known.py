"""The default on real people whose number is known: `python -m benchmarks.multilist_known [PART ...]`.

Everyone on one list of a real table is the population, and the other lists estimate their number (Binette
and Steorts, arXiv:2112.01594).

    known      the 41 such problems in known_totals.csv, beside the peers' answers that it holds
    threshold  the threshold search on the same, with 300 replicates
    further    problems from other tables, to which no constant was fitted
    strata     such problems in strata, each fitted whole, apart and pooled
    counted    the three data sets whose whole population was counted
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.harness import data_file
from popest_jax import EstimationError, multilist
from popest_jax.results import Estimate
from popest_jax.results.text import render_table

COUNTED = {"golf_tees": 250, "taxicabs": 420, "cottontail": 135}
STRATA = {
    "scotland": ["region", "gender", "age"],
    "brighton_pwid": ["sex", "age"],
    "peru": ["stratum"],
    "gaza": ["sex", "age"],
    "rand_health": ["site", "female"],
    "german_health": ["female", "age"],
}
KNOWN = {"peru": "stratum != 59"}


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


def _further_tables() -> dict[str, tuple[pd.DataFrame, list[str]]]:
    counts = {"gaza": 3, "peru": 3, "manila": 8, "brighton_pwid": 4, "spina_bifida": 3, "hepatitis_a": 3}
    tables = {name: (_read(name), list(_read(name))[:count]) for name, count in counts.items()}
    care = _read("rand_health", "register").query("year == 1").assign(count=1)
    health = _read("german_health", "register")
    visits = health.pivot(index="id", columns="year", values="doctor").dropna().astype(int).add_prefix("y")
    people = visits.join(health.query("year == 1984").set_index("id")[["female", "age"]]).eval(
        "age = age // 5"
    )
    return tables | {
        "rand_health": (care, list(care)[6:11]),
        "german_health": (people.assign(count=1), list(visits)),
    }


def further_problems() -> Iterator[Problem]:
    """Every list of these tables that leaves at least 100 people seen, and an overlap."""
    for source, (table, lists) in _further_tables().items():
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
        "too_high": np.sum(lower > truths),
        "error_of_log": np.sqrt(np.mean(np.log(point / truths) ** 2)),
        "log_width": np.median(np.log(upper / lower)),
        "unbounded": np.sum(np.isinf(upper)),
    }


def stratified() -> dict[str, dict[str, float]]:
    """Scores of the totals and of the strata, with everyone on one list of a stratified table as truth."""
    scotland, found = _read("scotland_pwid_strata"), defaultdict(list)
    tables = _further_tables() | {"scotland": (scotland, list(scotland)[:4])}
    for source, by in STRATA.items():
        table, lists = tables[source]
        table = table.query(KNOWN.get(source, "count > 0")).dropna(subset=by)
        table = table.assign(stratum=table[by].astype(str).agg("/".join, axis=1))
        for name in lists:
            others, members = [other for other in lists if other != name], table[table[name] == 1]
            seen = members.loc[members[others].any(axis=1), [*others, "count", "stratum"]]
            truths = members.groupby("stratum")["count"].sum()[seen["stratum"].unique()]
            found["totals, whole"].append([*estimates([Problem(source, seen, 0)])[0], truths.sum()])
            for label, pool in (("apart", False), ("pooled", True)):
                fit = multilist.fit(seen, by="stratum", pool=pool, diagnostics=False)
                size = fit.estimates.get("N", Estimate(None))
                found[f"totals, {label}"].append([size.estimate, size.lower, size.upper, truths.sum()])
                strata = fit.tables["strata"].join(truths, on="stratum")
                found[f"strata, {label}"] += strata[["N", "lower", "upper", "count"]].to_numpy().tolist()
    arrays = {label: np.array(found[label], float) for label in sorted(found)}
    return {label: scores(rows[:, :3], rows[:, 3]) for label, rows in arrays.items()}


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
    if "strata" in parts:
        rows |= stratified()
    if "further" in parts:
        further = list(further_problems())
        rows["default, further"] = scores(estimates(further), np.array([each.truth for each in further]))
    for name, truth in COUNTED.items() if "counted" in parts else ():
        print(f"{name}, truly {truth}: {multilist.fit(_read(name), diagnostics=False).headline}")
    print(render_table(pd.DataFrame(rows).T.rename_axis("estimator")))


if __name__ == "__main__":
    main(sys.argv[1:] or ["known", "threshold", "further", "strata", "counted"])
