"""Strata that share what they can: each one's coefficients are normal about those of the whole.

    theta_s = theta + u_s,   u_s ~ N(0, the sum over components of variance_j * pattern_j)

Each round fits the strata under that prior, and takes their likelihoods as quadratic about the modes. That
is a linear mixed model, whose variances are updated as by Fellner and Schall, with a weak prior on each.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import softmax

from popest_jax.inference.workers import Workers
from popest_jax.multilist.fitting.averaging import (
    Averaged,
    Filled,
    data_information,
    jobs_for,
    restraints,
)
from popest_jax.multilist.fitting.regression import Regression
from popest_jax.multilist.models import priors
from popest_jax.multilist.solvers.conditional import Mode

Square = Float[np.ndarray, "coefficient coefficient"]

COMPONENTS = ("all lists together", "each list", "each pair", "heterogeneity")

# The prior on each variance weighs as much as this many strata.
_PRIOR_STRATA = 3.0
# What the other coefficients may differ by between strata.
_OTHERWISE = 0.03
_UPDATES = 4


class Whole(NamedTuple):
    """The coefficients of the whole, the standard deviations between strata, and the last step's damping."""

    mean: Float[np.ndarray, " coefficient"]
    between: Float[np.ndarray, " component"]
    step: Float[np.ndarray, " coefficient"]
    damping: float


def _patterns(regression: Regression) -> Float[np.ndarray, "component coefficient coefficient"]:
    lists, pairs, heterogeneity = (
        np.isin(regression.roles, roles).astype(float)
        for roles in (["list"], ["pair", "given"], ["heterogeneity"])
    )
    return np.array([np.outer(lists, lists), *map(np.diag, (lists, pairs, heterogeneity))])


def fit_pooled(
    regression: Regression,
    filled: Filled,
    absent: Bool[np.ndarray, "stratum list"],
    last: tuple[Averaged, Whole] | None,
    workers: Workers,
) -> tuple[Averaged, Whole]:
    """One round: the strata's modes, and from them a better guess at the whole."""
    patterns, n_strata = _patterns(regression), len(absent)

    def precision_of(between: np.ndarray) -> Square:
        return np.linalg.inv(
            np.tensordot(between**2, patterns, 1) + _OTHERWISE**2 * np.eye(patterns.shape[1])
        )

    if last is None:
        starts = regression.starts(filled.counts)
        weights = filled.counts.sum(axis=1)[:, None] * ~absent + 1e-9
        mean, is_list = starts[0].copy(), regression.roles == "list"
        mean[is_list] = np.average(starts[:, is_list], axis=0, weights=weights)
        starts, between = mean, np.array(priors.BETWEEN_STRATA)
    else:
        starts, (mean, between, _, _) = last[0].modes.coefficients, last[1]
    precision = precision_of(between)
    # The prior against extrapolation speaks of the whole, so the strata share one between them.
    jobs = jobs_for(regression, filled, absent, starts, mean[None], precision[None], shrinks=1 / n_strata)
    modes = regression.modes(jobs, workers)
    information = data_information(modes) + restraints(modes)
    linear = (
        np.einsum("sab,sb->sa", information, modes.coefficients) + (modes.coefficients - mean) @ precision
    )
    prior_means, scales, log_weights = regression.all_priors()
    prior_precisions = scales[..., None] ** -2.0 * np.eye(len(mean))

    def solve(precision: Square) -> tuple[np.ndarray, ...]:
        local = np.linalg.inv(information + precision)
        passed = local @ precision  # How a stratum's coefficients follow those of the whole.
        told, pulls = precision - precision @ passed, np.einsum("sba,sb->sa", passed, linear)
        covariances = np.linalg.inv(told.sum(axis=0) + prior_precisions)
        right = pulls.sum(axis=0) + prior_means / scales**2
        means = np.einsum("mab,mb->ma", covariances, right)
        evidence = (
            np.sum(means * right - (prior_means / scales) ** 2, axis=1) + np.linalg.slogdet(covariances)[1]
        )
        return (
            local,
            passed,
            told,
            pulls,
            covariances,
            means,
            softmax(evidence / 2 + log_weights),
        )

    for _ in range(_UPDATES):
        *_, told, pulls, covariances, means, weights = solve(precision_of(between))
        residuals = pulls - told @ (weights @ means)
        freedom = (told - told @ np.tensordot(weights, covariances, 1) @ told).sum(axis=0)
        squares, traces = (np.tensordot(patterns, part) for part in (residuals.T @ residuals, freedom))
        squares = between**4 * squares + _PRIOR_STRATA * np.square(priors.BETWEEN_STRATA)
        between = np.sqrt(squares / (between**2 * traces + _PRIOR_STRATA))

    local, passed, told, _, covariances, means, weights = solve(precision)
    follows = np.einsum("sa,sab->sb", modes.gradient, passed)
    values, vectors = np.linalg.eigh(told.sum(axis=0))
    roots = vectors * np.sqrt(values.clip(0)), np.sqrt(prior_precisions)
    sampling, model = (np.einsum("sa,mab->smb", follows, covariances @ root) for root in roots)
    own = np.einsum("sa,sab,sb->s", modes.gradient, local, modes.gradient)[:, None] + 0 * weights
    whole = local + passed @ np.tensordot(weights, covariances, 1) @ passed.mT
    log_odds = modes.log_odds[:, None] + follows @ (means - mean).T
    modes = Mode(*(part[:, None] for part in modes))
    fit = Averaged(
        modes, whole[:, None], np.tile(weights, (n_strata, 1)), log_odds, own, sampling, model, between
    )
    # Where the likelihood is far from quadratic the steps would swing to and fro, so a reversal halves them.
    step, damping = weights @ means - mean, 1.0
    if last is not None:
        damping = last[1].damping / 2 if step @ last[1].step < 0 else min(1.0, 1.2 * last[1].damping)
    return fit, Whole(mean + damping * step / max(1.0, np.abs(step).max()), between, step, damping)
