"""The epidemic part of `popest demo`."""

import pandas as pd

from popest_jax.epidemic.api import fit
from popest_jax.epidemic.simulate import simulate
from popest_jax.results import Result

_STORY = (
    "An outbreak in a city of a million starts from 100 cases, and on day 25 a lockdown cuts transmission by "
    "60%. About 40% of cases are reported, with noise, and three days late on average. The fit sees the "
    "reports up to day 50, and is told only the infectious period, five days."
)


def run(seed: int) -> tuple[str, Result, pd.DataFrame]:
    """The story, the fit, and its estimates beside the truth."""
    reports = {"reporting": 0.4, "cv": 0.15, "report_delay": (3, 2)}
    outbreak = simulate(population=10**6, initial=100, change={25: 0.4}, intervals=50, seed=seed, **reports)
    result, truth = fit(outbreak.data, fix={"infectious_period": 5}, seed=seed), outbreak.truth
    now = truth["R0"] * truth["change_1"] * (1 - truth["infections"] / truth["N"])
    comparison = result.summary().loc[["R_now", "growth_rate", "R0"], ["estimate", "lower", "upper"]]
    comparison.insert(0, "truth", [now, truth["gamma"] * (now - 1), truth["R0"]])
    return _STORY, result, comparison.reset_index()
