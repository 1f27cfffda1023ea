"""What `--select auto` assumes before it sees a table. docs/validation/multilist.md says how it was measured.

list effect ~ N(LIST_MEAN, LIST_SCALE^2), on the logit of being listed
in each of the SCENARIOS:  heterogeneity ~ N(mean, scale^2)
                           pair term ~ N(0, spread^2),  triple ~ N(0, (TRIPLE_SHARE spread)^2)
log(unseen / seen) is flat up to log(FAR), and half-normal beyond
the log of the true unseen = the log of the model's + the allowance
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float


class Scenario(NamedTuple):
    """One of the priors that are averaged over, with its weight."""

    weight: float
    heterogeneity: float
    heterogeneity_scale: float
    spread: float


SCENARIOS = (
    Scenario(0.35, 0.0, 0.1, 0.1),  # People are all but alike.
    Scenario(0.27, 0.5, 0.2, 0.1),
    Scenario(0.27, 0.5, 0.2, 0.25),
    Scenario(0.09, 0.5, 0.2, 0.5),
    Scenario(0.018, 0.5, 0.2, 1.0),
    Scenario(0.002, 0.5, 0.2, 2.0),  # Some lists copy or exclude one another.
)
# These add up: if narrower they pull N down where every list is small, and if wider, sparse strata drift up.
LIST_MEAN, LIST_SCALE = -1.0, 3.0
TRIPLE_SHARE, MOST_LISTS_WITH_TRIPLES = 0.5, 6
GIVEN_TERM_SCALE = 2.5
# For a covariate of unit scale: its effect on all lists, and each list's departure from that.
COVARIATE_SCALE, DEPARTURE_SCALE = 1.0, 0.3
# How strata differ under `--pool`: in all their lists, in each list, in each pair, and in heterogeneity.
BETWEEN_STRATA = (0.5, 0.5, 0.2, 0.15)

FAR, FAR_SCALE = 10.0, 0.4
# The standard deviations of the allowance below and above zero: real errors are mostly on one side. They are
# measured for the chain and for the log-linear model, whose own error is the wider.
ALLOWANCE_IN_TIME, ALLOWANCE_OTHERWISE = (0.2, 0.55), (0.2, 0.5)


def extrapolation(log_odds_unseen: Float[Array, ""], far: ArrayLike, scale: ArrayLike) -> Array:
    """The prior standard deviations by which the unseen pass `far` times the seen, with a round corner."""
    return jax.nn.softplus(6 * (log_odds_unseen - jnp.log(far))) / 6 / scale


def allowance(scores: Float[np.ndarray, " draw"], in_time: bool) -> Float[np.ndarray, " draw"]:
    """What dependence that no table shows adds to the log of the unseen, at standard normal scores."""
    return scores * np.where(scores < 0, *(ALLOWANCE_IN_TIME if in_time else ALLOWANCE_OTHERWISE))
