"""The default fit, given only the columns, on panels that break the plain model.

`python -m benchmarks.register_departures [NAME[=RUNS] ...]`, where a name is a departure, `towns` or a real
panel.
"""

import sys
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.register_panels import REAL, Known, real, simulated
from popest_jax import register
from popest_jax.cli.common import use_compilation_cache

# Lower seeds were used in choosing the method's constants.
FIRST_SEED = 10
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


def _report(name: str, known: Known) -> None:
    # Wald intervals save a third of the time, and at this size they agree with the default's.
    result = register.fit(known.data, known.spec, interval="wald")
    years = _beside_truth(result.tables["population"].set_index("time"), known.overcoverage())
    last, selection = years.iloc[-1], result.details["selection"]
    print(
        f"{name}: largest error {years['error'].abs().max():.2f}, widest interval "
        f"{years['width'].max():.2f}, "
        f"{years['held'].sum()} of {len(years)} held. Last year: truth {last['truth']:.1f}, estimate "
        f"{last['overcoverage']:.1f} ({last['overcoverage_lower']:.1f} to {last['overcoverage_upper']:.1f}), "
        f"sign-of-life rule {last['signs_of_life_overcoverage']:.1f}. {selection}",
        flush=True,
    )


def _towns(seed: int) -> None:
    known = simulated(seed, towns=290)
    result = register.fit(known.data, known.spec, interval="wald", breakdown="town")
    table = result.tables["population_breakdown"].set_index(["level", "time"])
    held = _beside_truth(table, known.overcoverage("town"))["held"]
    largest = table["registered"].groupby("level").sum().nlargest(60).index
    print(
        f"towns: {np.mean(held):.1%} of {len(held):,} held, and {np.mean(held.loc[largest]):.1%} in the 60 "
        "largest",
        flush=True,
    )


if __name__ == "__main__":
    use_compilation_cache()
    for name, _, runs in (word.partition("=") for word in sys.argv[1:] or [*DEPARTURES, "towns", *REAL]):
        for seed in range(FIRST_SEED, FIRST_SEED + int(runs or 1)):
            if name == "towns":
                _towns(seed)
            else:
                _report(name, real(name, seed) if name in REAL else simulated(seed, **DEPARTURES[name]))
