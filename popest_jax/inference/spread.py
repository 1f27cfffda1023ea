"""Limits from the resamples of several subsets, and whether they can be trusted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from popest_jax.inference.quantiles import central_limits
from popest_jax.inference.wald import normal_quantile

# How far a subset's standard error, or a limit's distance, may stray from what the curvature leads one to
# expect.
MOST_STRAY = 4.0
_MOST_FAILED = 0.05


class Little(NamedTuple):
    """Resample estimates minus their subset's own (NaN if not converged), and that subset's covariance."""

    deviations: Float[np.ndarray, "resample parameter"]
    covariance: Float[np.ndarray, "parameter parameter"]


class Spread(NamedTuple):
    """Distances from the estimate to the limits, NaN where resampling gives none that can be trusted."""

    lower: Float[np.ndarray, " quantity"]
    upper: Float[np.ndarray, " quantity"]
    standard_error: Float[np.ndarray, " quantity"]
    sound: Bool[np.ndarray, "subset quantity"]


def central_quantiles(draws: Float[np.ndarray, "draw *shape"], level: float) -> Float[np.ndarray, "2 *shape"]:
    """With 100 draws NumPy's default quantiles span 94% where 95% is asked; these do not fall short."""
    if len(draws) * (1 - level) < 2:
        # So few draws never reach the tails, and their extremes would be too close together.
        reach = normal_quantile(level) * draws.std(axis=0, ddof=1)
        return draws.mean(axis=0) + np.stack([-reach, reach])
    return central_limits(draws, level, "normal_unbiased")


def spread_of(
    littles: Sequence[Little],
    jacobian: Float[np.ndarray, "quantity parameter"],
    standard_errors: Float[np.ndarray, " quantity"],
    level: float,
) -> Spread:
    """Average the subsets' quantiles of linear quantities, whose full-data `standard_errors` are the check.

    A subset does not count for a quantity that it determines far worse or better than the full data do, or
    whose resamples run off to a probability of 0 or 1. At least half the subsets must count.
    """
    figures = np.zeros((len(littles), 3, len(jacobian)))
    sound = np.zeros((len(littles), len(jacobian)), bool)
    for subset, (deviations, covariance) in enumerate(littles):
        failed = np.isnan(deviations).any(axis=1)
        if failed.mean() > _MOST_FAILED:
            continue
        draws = deviations[~failed] @ jacobian.T
        limits = central_quantiles(draws, level)
        own = np.sqrt(np.einsum("qp,qp->q", jacobian @ covariance, jacobian))
        figures[subset] = [*limits, draws.std(axis=0, ddof=1)]
        alike = (own < MOST_STRAY * standard_errors) & (standard_errors < MOST_STRAY * own)
        sound[subset] = alike & (np.abs(limits).max(axis=0) < MOST_STRAY * normal_quantile(level) * own)
    counted = sound.sum(axis=0)
    means = (figures * sound[:, None]).sum(axis=0) / np.maximum(counted, 1)
    trusted = (2 * counted >= len(littles)) & (2 * means[2] > standard_errors)
    lower, upper, standard_error = np.where(trusted, means, np.nan)
    return Spread(lower, upper, standard_error, sound)
