"""The doubt about the model, as a standard deviation of each hidden count.

It has three parts. Silence can be absence or a quiet spell, and no test of fit sees a small error in the odds
between them. Where activity lasts, a spell can be so long that it looks exactly like absence, and the more
irregular the data the less that can be ruled out. And each rival of the chosen model would move the count,
which matters as far as the data leave that rival open: by its AIC, in units of the misfit that all share.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.register.fitting.selection.search import Choice
from popest_jax.register.fitting.selection.stepwise import MATERIAL_MISFIT
from popest_jax.register.fitting.selection.terms import has_lags
from popest_jax.register.report.tables import HIDDEN

# The standard deviation of the error in the log odds that someone in doubt is absent.
UNSEEN_ERROR = 0.1
# Where activity lasts, that in the log odds of overcoverage: so much of the root of the misfit per person
# that the data leave possible, up to a limit.
_SPELLS_ERROR, _MOST_SPELLS_ERROR = 0.6, 0.12
# No model fits when the misfit passes this many standard deviations, by a material amount.
_SIGNIFICANT = 4.0
_LEAST_EXPECTED = 5
_PLAUSIBLE, _FURTHEST = 0.01, 2 / 3


class Doubt(NamedTuple):
    """`ratios` are standard deviations as shares of what is in doubt: the sum of q (1 - q) over people."""

    ratios: Float[np.ndarray, "time hidden"]
    weights: Float[np.ndarray, " model"]
    fits: bool


class _Check(NamedTuple):
    """A chi-squared statistic of misfit, from so many people."""

    statistic: float
    freedom: float
    people: int

    def misfit(self, deviations: float = 0.0) -> float:
        """The excess for each person, moved by so many standard deviations."""
        return (
            max(self.statistic - self.freedom + deviations * np.sqrt(2 * max(self.freedom, 1)), 0)
            / self.people
        )


def doubt_of(
    choice: Choice, tally: pd.DataFrame, goodness: pd.DataFrame, people: int, surveyed: int = 0
) -> Doubt:
    """The doubt about the chosen model.

    Args:
        tally, goodness: those of the chosen model, for all the `people`.
        surveyed: the person-years that a survey found to be absent.
    """
    cells = goodness[(goodness["expected"] > _LEAST_EXPECTED) & (goodness["kind"] != "register")]
    checks = [
        _Check(choice.misfit, choice.freedom, choice.people),
        _Check((cells["residual"] ** 2).sum(), len(cells), people),
    ]
    # A misfit that would pass for a good fit is always allowed for.
    shared = sum(check.misfit() for check in checks if check.misfit(-_SIGNIFICANT))
    temperature = 1 + choice.people * max(shared, MATERIAL_MISFIT)

    aic = (2 * choice.models["n_parameters"] - 2 * choice.models["log_likelihood"]).to_numpy()
    weights = choice.models["rival"].to_numpy() * np.exp(-np.logaddexp(0, (aic - aic[0]) / (2 * temperature)))
    # The rivals' doubts add up, but the interval need not reach far past the furthest of them.
    furthest = np.abs(choice.counts[weights > _PLAUSIBLE]).max(axis=0, initial=0)
    between = np.minimum(np.einsum("m,mth->th", weights, choice.counts**2), (_FURTHEST * furthest) ** 2)

    yearly = (
        tally.xs(0, level="breakdown").droplevel(["rank", "level"]).reindex(range(len(between)), fill_value=0)
    )
    in_doubt = yearly[[f"{name}_variance" for name in HIDDEN]].to_numpy(float).clip(min=1)
    listed = yearly[["registered"]].to_numpy(float).clip(min=1)
    variance = UNSEEN_ERROR**2 + between * (listed / in_doubt) ** 2
    if has_lags(choice.specs[0]):
        error = min(_SPELLS_ERROR * np.sqrt(sum(check.misfit(2.0) for check in checks)), _MOST_SPELLS_ERROR)
        present = yearly[["present"]].to_numpy(float)
        # A survey measures the share of the seemingly absent who are present, with the binomial's variance.
        variance += (error * present * (1 - present / listed) / in_doubt[:, :1]) ** 2 / (1 + surveyed * error)
    fits = sum(check.misfit(-_SIGNIFICANT) for check in checks) < MATERIAL_MISFIT
    return Doubt(np.sqrt(variance), weights, bool(fits))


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
