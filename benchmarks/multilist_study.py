"""Bias and coverage of the default on simulated people: `python -m benchmarks.multilist_study [PART ...]`.

The people are drawn here one by one, and not by the package's models.

    designs  unequal people, a small list inside a large one, and an absorbing list: 120 tables each
    pool     sparse strata, pooled and apart: two designs, each with 10 sets of 50
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, logit, softmax

from popest_jax import Result, multilist
from popest_jax.results.text import render_table

SIZE, TABLES, STRATA = 2000, 120, 60
LAWS = ("logit-normal, sd 1", "gamma, shape 2", "two classes", "three classes", "alike")
SHARES = np.array([0.3, 0.2, 0.25, 0.15, 0.35])
SPARSE_SHARES = np.array([0.2, 0.15, 0.1])

Design = Callable[[np.random.Generator], np.ndarray]


def unequal(law: str, n_lists: int, generator: np.random.Generator) -> np.ndarray:
    """Who is on which list, when people differ by this law."""
    shares, shape = SHARES[:n_lists], (SIZE, 1)
    chances = {
        "alike": shares,
        "logit-normal, sd 1": expit(logit(shares) + generator.normal(size=shape)),
        "gamma, shape 2": 1 - (1 - shares) ** generator.gamma(2, 1 / 2, shape),
        "two classes": expit(logit(shares) + generator.choice([-0.5, 1.2], shape, p=[0.7, 0.3])),
        "three classes": expit(logit(shares) + generator.choice([-1.0, 0.0, 1.0], shape)),
    }
    return generator.random((SIZE, n_lists)) < chances[law]


def nested(generator: np.random.Generator) -> np.ndarray:
    """The third list takes nearly all its people from the first."""
    on = generator.random((SIZE, 3)) < [0.6, 0.25, 0.003]
    on[:, 2] |= on[:, 0] & (generator.random(SIZE) < 0.1)
    return on


def few_overlaps(generator: np.random.Generator) -> np.ndarray:
    """One large list, and two of about eight people each."""
    return generator.random((SIZE, 3)) < [0.85, 0.004, 0.004]


def absorbing(generator: np.random.Generator) -> np.ndarray:
    times = generator.exponential(1 / np.array([0.6, 0.5, 0.4, 0.5]), (SIZE, 4))
    return times <= np.minimum(1, times[:, 3:])


def stacked(people: list[np.ndarray]) -> pd.DataFrame:
    """Each array of people as a stratum."""
    parts = (pd.DataFrame(on[on.any(axis=1)].astype(int)).add_prefix("L").value_counts() for on in people)
    return pd.concat(part.reset_index().assign(stratum=f"s{at}") for at, part in enumerate(parts))


def by_stratum(fit: Result, count: int) -> np.ndarray:
    """The strata's estimates, lower limits and upper limits."""
    table = fit.tables["strata"].set_index("stratum").reindex([f"s{at}" for at in range(count)])
    return table[["N", "lower", "upper"]].to_numpy().T


def designs() -> pd.DataFrame:
    cases: dict[str, Design] = {
        f"{law}; {k} lists": partial(unequal, law, k) for law in LAWS for k in (3, 4, 5)
    }
    cases |= {"nested": nested, "few overlaps": few_overlaps, "absorbing": absorbing}
    generator, rows = np.random.default_rng(2027), {}
    for name, design in cases.items():
        options = {"by": "stratum", "absorbing": "L3" if design is absorbing else None}
        data = (stacked([design(generator) for _ in range(STRATA)]) for _ in range(TABLES // STRATA))
        fits = [multilist.fit(table, **options) for table in data]
        point, lower, upper = np.concatenate([by_stratum(fit, STRATA) for fit in fits], axis=1)
        totals = [fit.estimates["N"] for fit in fits if fit.estimates]
        rows[name] = {
            "bias": np.nanmedian(point) / SIZE - 1,
            "coverage": np.mean((lower <= SIZE) & (upper >= SIZE)),
            "log_width": np.nanmedian(np.log(upper / lower)),
            "totals_held": sum(total.lower <= STRATA * SIZE <= total.upper for total in totals),
        }
    return pd.DataFrame(rows).T.rename_axis("design")


def sparse_strata(
    generator: np.random.Generator, between: float, within: float, count: int = 50
) -> tuple[pd.DataFrame, np.ndarray]:
    """Strata of 30 to 150 people, whose three lists differ by `between` in their logits; and their sizes."""
    sizes = generator.integers(30, 151, count)
    logits = (
        logit(SPARSE_SHARES)
        + generator.normal(0, between, (count, 1))
        + generator.normal(0, between, (count, 3))
    )
    people = [
        generator.random((size, 3)) < expit(own + generator.normal(0, within, (size, 1)))
        for size, own in zip(sizes, logits, strict=True)
    ]
    return stacked(people), sizes


def best_possible(data: pd.DataFrame, between: float, within: float) -> np.ndarray:
    """Each stratum's posterior median of N, for someone who knows how `sparse_strata` draws the lists."""
    generator, (nodes, weights) = np.random.default_rng(0), np.polynomial.hermite_e.hermegauss(9)
    logits = (
        logit(SPARSE_SHARES)
        + generator.normal(0, between, (4000, 1))
        + generator.normal(0, between, (4000, 3))
    )
    on = np.arange(8)[:, None] >> np.arange(3) & 1
    chances = expit(logits[:, None, None] + within * nodes[:, None, None])
    shares = weights / weights.sum() @ np.where(on, chances, 1 - chances).prod(axis=-1)
    shares = shares[np.argsort(shares[:, 0])]
    cells = data.assign(cell=data[["L0", "L1", "L2"]] @ [1, 2, 4], at=data["stratum"].str[1:].astype(int))
    counts = cells.pivot_table("count", "at", "cell", "sum", 0).reindex(columns=range(1, 8), fill_value=0)
    posterior = softmax(counts.to_numpy() @ np.log(shares[:, 1:] / (1 - shares[:, :1])).T, axis=1)
    return counts.sum(axis=1).to_numpy() / (1 - shares[np.argmax(posterior.cumsum(axis=1) > 0.5, axis=1), 0])


def pool() -> pd.DataFrame:
    generator, rows = np.random.default_rng(2027), []
    fits = {
        "pooled": {"pool": True},
        "apart": {},
        "apart, AIC": {"select": "accelerated", "interval": "none"},
    }
    for between, within in [(0.15, 0.0)] * 10 + [(0.3, 0.5)] * 10:
        data, sizes = sparse_strata(generator, between, within)
        known = best_possible(data, between, within)
        errors = {"error_of_log": np.log(known / sizes), "error": known - sizes}
        errors = {name: np.sqrt(np.mean(each**2)) for name, each in errors.items()}
        rows.append({"between": between, "fit": "the true law"} | errors)
        for name, options in fits.items():
            fit = multilist.fit(data, by="stratum", diagnostics=False, **options)
            (point, lower, upper), total = by_stratum(fit, len(sizes)), fit.estimates.get("N")
            has_one = ~np.isnan(point)
            rows.append(
                {
                    "between": between,
                    "fit": name,
                    "estimated": has_one.mean(),
                    "coverage": np.mean(((lower <= sizes) & (sizes <= upper))[has_one])
                    if name != "apart, AIC"
                    else np.nan,
                    "error_of_log": np.sqrt(np.nanmean(np.log(point / sizes) ** 2)),
                    "error": np.sqrt(np.nanmean((point - sizes) ** 2)),
                    "total_held": bool(total and total.upper) and total.lower <= sizes.sum() <= total.upper,
                }
            )
    return pd.DataFrame(rows).groupby(["between", "fit"], sort=False).mean()


if __name__ == "__main__":
    for part in sys.argv[1:] or ["designs", "pool"]:
        print(render_table({"designs": designs, "pool": pool}[part]()))
