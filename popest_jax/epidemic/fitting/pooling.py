"""Partial pooling: the logarithm of each group's transmission is normal around a common mean.

Groups are independent given that mean and their spread. So separate fits give each group's likelihood for
its transmission, a grid gives the posterior of mean and spread, and what the other groups then predict for
one group is exactly the prior under which its own fit is its part of the joint posterior.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpyro import distributions
from scipy.special import softmax

from popest_jax.epidemic.fitting.parameters import Stated
from popest_jax.epidemic.fitting.priors import Prior, prior_for

_BINS = 48
_MEANS = 81
_SPREADS = 32
SPREAD_PRIOR_SCALE = 0.5

_log_prior = jax.jit(Prior.log_density)


class Pooled(NamedTuple):
    """Each group's prior from the others, and draws of the typical value and of the log spread."""

    priors: dict[str, Any]
    typical: Float[np.ndarray, "chain draw"]
    spread: Float[np.ndarray, "chain draw"]


def pooled(
    logs: Mapping[str, Float[np.ndarray, " draw"]],
    stated: Stated,
    shape: tuple[int, int],
    generator: np.random.Generator,
) -> Pooled:
    """`logs` are draws from the separate fits under a prior that now serves for the typical value."""
    prior = prior_for(stated)
    centres, variances = (
        np.array([summary(draws) for draws in logs.values()]) for summary in (np.mean, np.var)
    )
    spreads = np.geomspace(*_spread_range(centres, variances), _SPREADS)[:, None]
    precision = 1 / (variances + spreads**2)
    width = (precision.sum(1, keepdims=True) + prior.spread**-2) ** -0.5
    middle = (precision @ centres[:, None] + prior.centre / prior.spread**2) * width**2
    means = middle + width * np.linspace(-10, 10, _MEANS)
    own = np.array([_log_likelihoods(draws, prior, means, spreads) for draws in logs.values()])
    inside = (means > prior.lower) & (means < prior.upper)
    log_prior = np.where(inside, _log_prior(prior, means), -np.inf) - (spreads / SPREAD_PRIOR_SCALE) ** 2 / 2
    # Each cell of the grid weighs as much as its area.
    joint = own.sum(0) + log_prior + np.log(spreads * width)
    priors = {
        name: _predicted(softmax(joint - part), means, spreads) for name, part in zip(logs, own, strict=True)
    }
    rows, columns = np.unravel_index(
        generator.choice(joint.size, shape, p=softmax(joint).ravel()), joint.shape
    )
    across, along = generator.uniform(-0.5, 0.5, (2, *shape))
    typical = means[rows, columns] + along * (means[rows, 1] - means[rows, 0])
    return Pooled(priors, np.exp(typical), spreads[rows, 0] * (spreads[1] / spreads[0]) ** across)


def _spread_range(centres: np.ndarray, variances: np.ndarray) -> tuple[float, float]:
    """Where a normal approximation puts the spread, with room to spare."""
    spreads = np.geomspace(1e-3 * np.sqrt(variances.min()), 6 * SPREAD_PRIOR_SCALE, 400)
    precision = 1 / (variances + spreads[:, None] ** 2)
    offsets = centres - (precision @ centres / precision.sum(1))[:, None]
    heights = (np.log(precision) - precision * offsets**2).sum(1) / 2 - np.log(precision.sum(1)) / 2
    heights += np.log(spreads) - (spreads / SPREAD_PRIOR_SCALE) ** 2 / 2
    plausible = spreads[heights > heights.max() - 7]
    return plausible[0] / 1.5, plausible[-1] * 2


def _log_likelihoods(draws: np.ndarray, prior: Prior, means: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """One group's likelihood at each mean and spread: its draws, smoothed, with their prior divided out."""
    # Shrinking the draws by the kernel's share keeps their variance.
    kernel = 0.3 * draws.std()
    weights = softmax(-np.asarray(_log_prior(prior, draws)))
    centre = weights @ draws
    heights, edges = np.histogram(centre + (draws - centre) * np.sqrt(1 - 0.3**2), _BINS, weights=weights)
    variance = (spreads**2 + kernel**2)[..., None]
    distances = (means[..., None] - (edges[:-1] + edges[1:])[heights > 0] / 2) ** 2 / (2 * variance)
    nearest = distances.min(-1)
    return (
        np.log(np.exp(nearest[..., None] - distances) @ heights[heights > 0])
        - nearest
        - np.log(variance[..., 0]) / 2
    )


def _predicted(weights: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> Any:
    """A new group's transmission, as one log-normal for each spread."""
    weights = weights + 1e-200
    shares = weights.sum(1)
    centres = (weights * means).sum(1) / shares
    variances = (weights * (means - centres[:, None]) ** 2).sum(1) / shares + spreads[:, 0] ** 2
    components = distributions.LogNormal(jnp.asarray(centres), jnp.sqrt(variances), validate_args=False)
    return distributions.MixtureSameFamily(
        distributions.CategoricalLogits(jnp.log(shares), validate_args=False), components, validate_args=False
    )
