"""The default fit, given only the columns, on panels that break the plain model.

`python -m benchmarks.register_departures [NAME[=RUNS] ...]`, where a name is a departure, `towns`, a real
panel, or a real panel followed by `/half` for a random half of its people.
"""

import sys
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.register_panels import REAL, Known, real, simulated
from popest_jax import register
from popest_jax.cli.common import use_compilation_cache

# Lower seeds were used in choosing the method's constants.
FIRST_SEED = 20
_ALL: dict[str, Any] = {
    "lasting": "copy",
    "unequal": "normal",
    "shock": True,
    "falling": True,
    "unlinked": 0.01,
}
DEPARTURES: dict[str, dict[str, Any]] = {
    "none": {},
    "lasting": {"lasting": "copy"},
    "lasting_latent": {"lasting": "latent"},
    "lasting_restart": {"lasting": "restart"},
    "unequal": {"unequal": "normal"},
    "unequal_skewed": {"unequal": "skewed"},
    "shock": {"shock": True},
    "falling_returns": {"falling": True},
    "never_linked": {"unlinked": 0.01},
    "all": _ALL,
    "all_with_survey": _ALL | {"survey": 0.05},
}


def _beside_truth(table: pd.DataFrame, truth: pd.Series) -> pd.DataFrame:
    """In points, without the first year, which holds no doubt."""
    table = 100 * table.filter(like="overcoverage").assign(truth=truth.rename_axis(table.index.names))
    held = table["truth"].between(table["overcoverage_lower"] - 1e-9, table["overcoverage_upper"] + 1e-9)
    width = table["overcoverage_upper"] - table["overcoverage_lower"]
    table = table.assign(error=table["overcoverage"] - table["truth"], width=width, held=held)
    return table[table.index.get_level_values("time") > table.index.get_level_values("time").min()]


def _known(name: str, seed: int) -> Known:
    if name in DEPARTURES:
        return simulated(seed, **DEPARTURES[name])
    data, spec, truth = real(name.removesuffix("/half"), seed)
    ids = pd.Series(data["id"].unique()).sample(frac=0.5 if name.endswith("/half") else 1, random_state=seed)
    return Known(data[data["id"].isin(ids)], spec, truth[truth["id"].isin(ids)])


def _run(name: str, seed: int) -> pd.DataFrame:
    known = _known(name, seed)
    # Wald intervals halve the time, and at this size they agree with the default's.
    result = register.fit(known.data, known.spec, interval="wald")
    years = _beside_truth(result.tables["population"].set_index("time"), known.overcoverage())
    last = years.iloc[-1]
    print(
        f"  {name}, seed {seed}: {_summary(years)}. Last year: truth {last['truth']:.1f}, estimate "
        f"{last['overcoverage']:.1f} ({last['overcoverage_lower']:.1f} to {last['overcoverage_upper']:.1f}), "
        f"sign-of-life rule {last['signs_of_life_overcoverage']:.1f}. {result.details['selection']}",
        flush=True,
    )
    return years


def _summary(years: pd.DataFrame) -> str:
    error, width, held = years["error"].abs().max(), years["width"].max(), years["held"].sum()
    return f"largest error {error:.2f}, widest interval {width:.2f}, {held} of {len(years)} held"


def _towns(seed: int) -> None:
    known = simulated(seed, towns=290)
    result = register.fit(known.data, known.spec, interval="wald", breakdown="town")
    table = result.tables["population_breakdown"].set_index(["level", "time"])
    held = _beside_truth(table, known.overcoverage("town"))["held"]
    largest = table["registered"].groupby("level").sum().nlargest(60).index
    among = f"{np.mean(held.loc[largest]):.1%} in the 60 largest"
    print(f"towns, seed {seed}: {np.mean(held):.1%} of {len(held):,} held, and {among}", flush=True)


if __name__ == "__main__":
    use_compilation_cache()
    for name, _, runs in (word.partition("=") for word in sys.argv[1:] or [*DEPARTURES, "towns", *REAL]):
        seeds = range(FIRST_SEED, FIRST_SEED + int(runs or 1))
        if name == "towns":
            for seed in seeds:
                _towns(seed)
        else:
            print(f"{name}: {_summary(pd.concat(_run(name, seed) for seed in seeds))}", flush=True)
