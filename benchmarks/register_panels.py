"""Panels with a known truth that break the plain register model: simulated ones, and five real ones.

This simulator shares nothing with the package's own, and none of its departures is in the form of a model
term.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri

from benchmarks.harness import data_file

CHANCES = (0.6, 0.45, 0.3, 0.25, 0.15, 0.1)
EVENTS = {"death": "died", "emigration": "emigrated", "reimmigration": "returned"}
REAL = {
    "german_health": ["doctor", "hospital", "working"],
    "rand_health": ["doctor", "other_provider", "drugs", "supplies", "hospital"],
    "psid": ["job", "birth", "child_benefit", "school_child"],
    "mvad": ["job", "education", "training"],
    "lahman": ["pitcher", "hit", "home_run", "steal", "win", "save", "error"],
}


class Known(NamedTuple):
    """`truth` has a row for each listed person-year, with `present`."""

    data: pd.DataFrame
    spec: dict[str, Any]
    truth: pd.DataFrame

    def overcoverage(self, *by: str) -> pd.Series:
        return 1 - self.truth.groupby([*by, "year"])["present"].mean()


def simulated(
    seed: int,
    people: int = 60_000,
    years: int = 9,
    lasting: str | None = None,
    unequal: str | None = None,
    shock: bool = False,
    falling: bool = False,
    unlinked: float = 0.0,
    survey: float = 0.0,
    towns: int = 0,
    chances: tuple[float, ...] = CHANCES,
) -> Known:
    """Activity lasts by a "copy" of last year's entry, from which returners are free; by one under which they
    "restart" from silence; or by a "latent" autoregression. It is unequal by a "normal" or a "skewed" term in
    all logits, with a standard deviation of 0.9.
    """
    rng, shape = np.random.default_rng([seed, 15]), (people, len(chances))
    entry, linked = rng.integers(years, size=people), rng.random(people) >= unlinked
    level = {
        None: np.zeros(people),
        "normal": rng.normal(size=people),
        "skewed": (4 - rng.gamma(4, size=people)) / 2,
    }
    logits = logit(chances) + 0.9 * level[unequal][:, None]
    sizes = rng.lognormal(0, 1.1, max(towns, 1))
    town = rng.choice(len(sizes), people, p=sizes / sizes.sum())
    leaving = expit(logit(0.06) + rng.normal(0, 0.5 * bool(towns), len(sizes)))[town]
    here, away, listed = np.zeros((3, people), bool)
    abroad_for, active, latent, frames = np.zeros(people), np.zeros(shape, bool), rng.normal(size=shape), []
    for year in range(years):
        lives, was_here = rng.random(people) > 0.006, here
        leaves = here & lives & (rng.random(people) < leaving * (2.2 if shock and year in (4, 5) else 1))
        rate = 0.2 * 0.55 ** (abroad_for - 1) if falling else 0.08
        returns = away & lives & (rng.random(people) < rate)
        events = {
            "died": here & ~lives,
            "emigrated": leaves & (rng.random(people) < 0.5),
            "returned": returns & ~listed,
        }
        here, away = (here & lives & ~leaves) | returns | (entry == year), (away & lives & ~returns) | leaves
        abroad_for, ends = (abroad_for + 1) * away, events["died"] | events["emigrated"]
        listed = (listed | here) & ~ends
        fresh = rng.random(shape) < expit(logits)
        if lasting == "copy":
            fresh = np.where(was_here[:, None] & (rng.random(shape) < 0.65), active, fresh)
        elif lasting == "restart":
            fresh = np.where((entry != year)[:, None] & (rng.random(shape) < 0.65), active, fresh)
        elif lasting == "latent":
            latent = 0.65 * latent + np.sqrt(1 - 0.65**2) * rng.normal(size=shape)
            fresh = latent < ndtri(expit(logits))
        active = fresh & (here & linked)[:, None]
        columns = (
            {f"r{k}": column for k, column in enumerate(active.T)}
            | events
            | {"present": here, "listed": listed}
        )
        frame = (
            pd.DataFrame(columns).astype(np.int8).assign(id=np.arange(people), year=2010 + year, town=town)
        )
        frame["surveyed"] = frame["present"].where(
            listed & (rng.random(people) < survey * (year == years - 2))
        )
        frames.append(frame[listed | ends])
    rows = pd.concat(frames, ignore_index=True)
    rows["town"] = pd.Index([f"{number + 101:04}" for number in range(len(sizes))])[rows["town"]]
    spec = {"registers": [f"r{k}" for k in range(len(chances))], "events": EVENTS}
    spec |= {"known_presence": "surveyed"} if survey else {}
    unused = ["present", "listed", *["surveyed"] * (not survey), *["town"] * (not towns)]
    return Known(rows.drop(columns=unused), spec, rows[rows["listed"] == 1])


def real(name: str, seed: int = 0) -> Known:
    """In three panels a person has a row exactly when present. Over the two complete ones, each year 6% of
    those present leave, half of them say so, and 8% of those abroad return."""
    rows, registers = pd.read_csv(data_file(f"register/{name}.csv")), REAL[name]
    rows, spec = rows[["id", "year", *registers]], {"registers": registers, "first_year": "arrivals"}
    if name not in ("psid", "mvad"):
        years = pd.DataFrame({"year": range(rows["year"].min(), rows["year"].max() + 1)})
        truth = (
            rows.groupby("id", as_index=False)["year"]
            .min()
            .merge(years, how="cross", suffixes=("_first", ""))
        )
        truth = truth.query("year >= year_first").merge(rows.assign(present=1), how="left").fillna(0)
        return Known(rows, spec, truth)
    rng, frames = np.random.default_rng([seed, 16]), []
    here, listed = np.ones((2, rows["id"].nunique()), bool)
    for number, (_, frame) in enumerate(rows.sort_values("id").groupby("year")):
        leaves = here & (rng.random(len(here)) < 0.06 * (number > 0))
        returns = ~here & (rng.random(len(here)) < 0.08)
        emigrated, returned = leaves & (rng.random(len(here)) < 0.5), returns & ~listed
        here = (here & ~leaves) | returns
        listed = (listed | here) & ~emigrated
        frame = frame.assign(**{one: frame[one] * here for one in registers}, present=here, listed=listed)
        frames.append(frame.assign(emigrated=emigrated * 1, returned=returned * 1)[listed | emigrated])
    rows = pd.concat(frames, ignore_index=True)
    spec["events"] = {"emigration": "emigrated", "reimmigration": "returned"}
    return Known(rows.drop(columns=["present", "listed"]), spec, rows[rows["listed"]])
