"""The epidemic part of `popest demo`."""

import pandas as pd

from popest_jax.epidemic.api import fit
from popest_jax.epidemic.simulation import simulate
from popest_jax.results import Result

_STORY = (
    "An outbreak in a town of 20,000 starts from 40 cases. "
    "For 45 days, about 40% of cases are reported, with "
    "noise. The fit is told only the town's size and the infectious period, five days."
)


def run(seed: int) -> tuple[str, Result, pd.DataFrame]:
    outbreak = simulate(population=20_000, initial=40, intervals=45, reporting=0.4, cv=0.15, seed=seed)
    result = fit(outbreak.data, population=20_000, fix={"infectious_period": 5}, forecast=14, seed=seed)
    comparison = result.summary().loc[["R0", "beta", "reporting", "cv"], ["estimate", "lower", "upper"]]
    comparison.insert(0, "truth", [outbreak.truth[name] for name in comparison.index])
    return _STORY, result, comparison.reset_index()
