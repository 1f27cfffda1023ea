"""What `--select auto` assumes before it sees a table. docs/validation/multilist.md says how it was measured.

list effect ~ N(LIST_MEAN, LIST_SCALE^2), on the logit of being listed
in each of the SCENARIOS:  heterogeneity ~ N(mean, scale^2)
                           pair term ~ N(0, spread^2),  triple ~ N(0, (spread / 2)^2)
log(unseen / seen) is flat up to log(FAR), and half-normal beyond
the log of the true unseen = the log of the model's + the allowance
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Scenario(NamedTuple):
    """One of the priors that are averaged over, with its weight."""

    weight: float
    heterogeneity: float
    heterogeneity_scale: float
    spread: float


SCENARIOS = (
    Scenario(0.2, 0.0, 0.1, 0.1),  # People are all but alike.
    Scenario(0.25, 0.5, 0.3, 0.1),
    Scenario(0.25, 0.5, 0.3, 0.25),
    Scenario(0.25, 0.5, 0.3, 0.5),
    Scenario(0.045, 0.5, 0.3, 1.0),
    Scenario(0.005, 0.5, 0.3, 2.0),  # Some lists copy or exclude one another.
)
LIST_MEAN, LIST_SCALE = -1.0, 2.5
MOST_LISTS_WITH_TRIPLES = 6
GIVEN_TERM_SCALE = 2.5
# For a covariate of unit scale: its effect on all lists, and each list's departure from that.
COVARIATE_SCALE, DEPARTURE_SCALE = 1.0, 0.3
# How strata differ under `--pool`: in all their lists, in each list, in each pair, and in heterogeneity.
BETWEEN_STRATA = (0.5, 0.5, 0.2, 0.15)

FAR, FAR_SCALE = 10.0, 0.4
# The standard deviations of the allowance below and above zero. Real errors are mostly on one side.
ALLOWANCE = (0.2, 0.5)


def extrapolation_excess(log_odds_unseen: Float[Array, ""]) -> Float[Array, ""]:
    """How many prior standard deviations the unseen lie beyond `FAR` times the seen, with a round corner."""
    return jax.nn.softplus(6 * (log_odds_unseen - jnp.log(FAR))) / 6 / FAR_SCALE


def allowance(scores: Float[np.ndarray, " draw"]) -> Float[np.ndarray, " draw"]:
    """What dependence that no table shows adds to the log of the unseen, at standard normal scores."""
    return scores * np.where(scores < 0, *ALLOWANCE)
