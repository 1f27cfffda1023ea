"""The doubt about the model, as a standard deviation of each hidden count.

It has two parts. Silence can be absence or a quiet spell, and no test of fit sees a small error in the odds
between them. And each rival of the chosen model would move the count, which matters as far as the data leave
that rival open: by its AIC, counted in units of the misfit that all the models share.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.register.fitting.selection.search import MATERIAL_MISFIT, Choice
from popest_jax.register.report.tables import HIDDEN

# The standard deviation of the error in the log odds that someone in doubt is absent.
UNSEEN_ERROR = 0.1
# No model fits when the misfit passes this many standard deviations, by a material amount.
_SIGNIFICANT = 4.0
_LEAST_EXPECTED = 5
_PLAUSIBLE, _FURTHEST = 0.01, 2 / 3


class Doubt(NamedTuple):
    """`ratios` are standard deviations as shares of what is in doubt: the sum of q (1 - q) over people."""

    ratios: Float[np.ndarray, "time hidden"]
    weights: Float[np.ndarray, " model"]
    fits: bool


def doubt_of(choice: Choice, tally: pd.DataFrame, goodness: pd.DataFrame, people: int) -> Doubt:
    """`tally` and `goodness` are those of the chosen model, for everyone."""
    cells = goodness[(goodness["expected"] > _LEAST_EXPECTED) & (goodness["kind"] != "register")]
    checks = [
        (choice.misfit, choice.freedom, choice.people),
        ((cells["residual"] ** 2).sum(), len(cells), people),
    ]
    excess = [
        max(statistic - freedom - _SIGNIFICANT * np.sqrt(2 * max(freedom, 1)), 0) / size
        for statistic, freedom, size in checks
    ]
    # A misfit that would pass for a good fit is always allowed for.
    shares = (
        (statistic - freedom) / size
        for (statistic, freedom, size), beyond in zip(checks, excess, strict=True)
        if beyond
    )
    temperature = 1 + choice.people * max(sum(shares), MATERIAL_MISFIT)

    aic = (2 * choice.models["n_parameters"] - 2 * choice.models["log_likelihood"]).to_numpy()
    weights = choice.models["rival"].to_numpy() * np.exp(-np.logaddexp(0, (aic - aic[0]) / (2 * temperature)))
    # The rivals' doubts add up, but the interval need not reach far past the furthest of them.
    furthest = np.abs(choice.counts[weights > _PLAUSIBLE]).max(axis=0, initial=0)
    between = np.minimum(np.einsum("m,mth->th", weights, choice.counts**2), (_FURTHEST * furthest) ** 2)

    yearly = (
        tally.xs(0, level="breakdown").droplevel(["rank", "level"]).reindex(range(len(between)), fill_value=0)
    )
    in_doubt = yearly[[f"{name}_variance" for name in HIDDEN]].to_numpy(float).clip(min=1)
    ratios = np.sqrt(UNSEEN_ERROR**2 + between * (yearly[["registered"]].to_numpy(float) / in_doubt) ** 2)
    return Doubt(ratios, weights, bool(sum(excess) < MATERIAL_MISFIT))


def tables(choice: Choice, doubt: Doubt, population: pd.DataFrame, times: range) -> dict[str, pd.DataFrame]:
    """The models tried, and each one's overcoverage: the chosen one's, plus the difference on the sample."""
    change = choice.counts[:, population["time"] - times[0], 0]
    yearly = (population["overcoverage"].to_numpy() - change).clip(0, 1)
    models = choice.models.assign(
        delta_bic=choice.models["bic"] - choice.models["bic"][0], weight=doubt.weights
    )
    long = {
        "model": models["model"].repeat(len(population)).to_numpy(),
        "time": np.tile(population["time"], len(models)),
    }
    return {
        "models_tried": models.drop(columns=["bic", "rival"]),
        "overcoverage_by_model_tried": pd.DataFrame(long | {"overcoverage": yearly.ravel()}),
    }
