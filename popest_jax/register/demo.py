"""The register part of `popest demo`."""

import pandas as pd

from popest_jax.register.api import fit
from popest_jax.register.simulate import simulate
from popest_jax.results import Result


def run(seed: int) -> tuple[str, Result, pd.DataFrame]:
    """A small simulated register, its fit, and the estimates beside the truth."""
    simulated = simulate(4000, years=8, registers=4, covariates=False, seed=seed)
    result = fit(simulated.data, simulated.spec, select="none", interval="wald", seed=seed)
    truth, population = simulated.truth, result.tables["population"].set_index("time")
    rows = [
        (
            f"present in {year['time']}",
            year["present"],
            *population.loc[year["time"], ["present", "present_lower", "present_upper"]],
        )
        for year in truth["population"][1::2]
    ]
    for name in ("emigration/Intercept", "deregistration/Intercept", "false_positives/Intercept"):
        found = result.estimates[name]
        rows.append((name, truth[name], found.estimate, found.lower, found.upper))
    story = (
        "4,000 people arrive over 8 years and leave traces on 4 registers. About half of those who emigrate "
        "never say so, and stay on the population register."
    )
    return story, result, pd.DataFrame(rows, columns=["quantity", "truth", "estimate", "lower", "upper"])
