"""Laplace's method under each scenario, weighed by its evidence, for every stratum at once.

Counts that are suppressed, or whose stratum or covariates are unknown, are filled in by EM.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import gammaln, softmax

from popest_jax.inference.workers import Workers
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.data.patterns import members
from popest_jax.multilist.data.profiles import Profiles
from popest_jax.multilist.fitting.regression import Regression
from popest_jax.multilist.solvers.conditional import Mode
from popest_jax.multilist.solvers.people import Job

PerScenario = Float[np.ndarray, "stratum scenario"]
PerRecord = Float[np.ndarray, "stratum record"]

# A list that would be expected to hold this many in a stratum, and holds nobody, does not cover it.
_SURELY_SOME = 5.0
# Under the default's priors, the data of a larger stratum weigh as this many people. Its sampling error is
# nothing beside the rest, and the ridge along which the priors decide would be too narrow to follow.
_MOST_WEIGHT = 1e7


class Filled(NamedTuple):
    """The counts with the unknown shared out, their variances, and that of each stratum's number seen."""

    counts: PerRecord
    doubt: PerRecord
    seen_variance: Float[np.ndarray, " stratum"]


class Averaged(NamedTuple):
    """Under each scenario, the log odds of being unseen in each stratum are normal about `log_odds`.

    Attributes:
        modes: each stratum's, under each scenario or, when pooled, under their average alone.
        covariances: of the coefficients at those modes.
        own: the variance that is the stratum's alone.
        sampling, model: loadings on errors that the strata share, from the data and from the priors.
        between: when pooled, the standard deviations between strata.
    """

    modes: Mode
    covariances: Float[np.ndarray, "stratum mode coefficient coefficient"]
    weights: PerScenario
    log_odds: PerScenario
    own: PerScenario
    sampling: Float[np.ndarray, "stratum scenario error"]
    model: Float[np.ndarray, "stratum scenario error"]
    between: Float[np.ndarray, " component"] | None = None

    def mean(self, values: Float[np.ndarray, "stratum mode *shape"]) -> Float[np.ndarray, "stratum *shape"]:
        """Something of the modes, averaged over the scenarios."""
        return values[:, 0] if values.shape[1] == 1 else np.einsum("sm,sm...->s...", self.weights, values)


def absent_lists(observed: Observed, is_pooled: bool) -> Bool[np.ndarray, "stratum list"]:
    """The lists that each stratum goes without. When pooled, an empty one may be empty by chance."""
    people, n_lists = observed.profiles, len(observed.lists)
    shares = ((people.low + people.span / 2) * people.is_complete)[people.record]
    totals = np.zeros((len(people.strata), n_lists + 1))
    on = np.column_stack([members(people.patterns, n_lists), people.patterns > 0])[people.record]
    np.add.at(totals, people.stratum[people.profile], on * shares[:, None])
    anyone = totals[:, :-1] > 0
    # A list that records nobody's stratum could hold people of any.
    unplaced = ~anyone.any(axis=0)
    expected = totals[:, -1:] * totals[:, :-1].sum(axis=0) / np.maximum(totals[:, -1] @ anyone, 1)
    is_unshared = (people.low * ~people.is_complete) @ members(people.patterns, n_lists) == 0
    is_sure = expected > _SURELY_SOME if is_pooled else is_unshared | (expected > _SURELY_SOME)
    return members(observed.absent, n_lists) | ~anyone & ~unplaced & is_sure


def fill(
    regression: Regression,
    people: Profiles,
    absent: Bool[np.ndarray, "stratum list"],
    last: tuple[Filled, Averaged] | None = None,
) -> Filled:
    """The E step. Without a `last` fit, the unknown are shared out as the known are."""
    layout, record, profile = regression.layout, people.record, people.profile
    stratum, counts, variance = people.stratum[profile], people.low + people.span / 2, people.span**2 / 12
    if last is None:
        known = np.bincount(people.kind[profile], (counts * people.is_complete)[record])
        weights = (known + 0.5)[people.kind[profile]]
    else:
        filled, fit = last
        seen = np.zeros(layout.design.shape[:2])
        np.add.at(seen, (np.arange(len(seen))[:, None], layout.profile), filled.counts)
        odds = np.exp(fit.mean(fit.modes.profile_log_odds))[people.stratum, layout.place]
        sizes = np.bincount(people.kind, (seen[people.stratum, layout.place] + 1e-6) * (1 + odds))
        shares = np.exp(fit.mean(fit.modes.log_shares))[stratum, layout.record]
        weights = (sizes[people.kind] / (1 + odds))[profile] * shares
        hidden = np.flatnonzero(people.span)
        means = np.bincount(record, seen[stratum, layout.place[profile]] * shares)[hidden]
        counts[hidden], variance[hidden] = _within_range(means, people.low[hidden], people.span[hidden])
    is_possible = people.patterns[record] & (absent @ (1 << np.arange(absent.shape[1])))[stratum] == 0
    weights = weights * is_possible + 1e-300
    shares = weights / np.bincount(record, weights)[record]

    def gathered(values: Float[np.ndarray, " link"]) -> PerRecord:
        places = stratum * layout.cell.shape[1] + layout.record
        return np.bincount(places, values, layout.cell.size).reshape(layout.cell.shape)

    # A stratum's share of a record is itself estimated, from those of the same pattern who are complete.
    pairs, pair = np.unique(record * len(absent) + stratum, return_inverse=True)
    (owners, strata), within = np.divmod(pairs, len(absent)), np.bincount(pair, shares)
    same = np.unique(people.patterns, return_inverse=True)[1]
    inflation = ((np.bincount(same, counts) + 1) / (np.bincount(same, counts * people.is_complete) + 1))[same]
    moved = (counts * inflation)[owners] * within * (1 - within).clip(0)
    doubt = counts[record] * shares * (1 - shares) + variance[record] * shares**2
    return Filled(gathered(counts[record] * shares), gathered(doubt), np.bincount(strata, moved, len(absent)))


def _within_range(means: np.ndarray, low: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of Poisson counts that are known to lie in their ranges."""
    above = np.arange(span.max(initial=0) + 1)[:, None]
    log_chances = (low + above) * np.log(np.maximum(means, 1e-300)) - gammaln(low + above + 1)
    chances = softmax(np.where(above <= span, log_chances, -np.inf), axis=0)
    excess = np.sum(chances * above, axis=0)
    return low + excess, np.sum(chances * (above - excess) ** 2, axis=0)


def weight_per_person(regression: Regression, filled: Filled) -> Float[np.ndarray, "stratum 1"]:
    seen = filled.counts.sum(axis=1, keepdims=True)
    return _MOST_WEIGHT / np.maximum(seen * regression.is_auto, _MOST_WEIGHT)


def jobs_for(
    regression: Regression,
    filled: Filled,
    absent: Bool[np.ndarray, "stratum list"],
    starts: Float[np.ndarray, "stratum prior coefficient"],
    means: Float[np.ndarray, "prior coefficient"],
    precisions: Float[np.ndarray, "prior coefficient coefficient"],
    shrinks: float = 1.0,
) -> Job:
    """Every stratum under every prior, the priors varying fastest."""
    layout, count = regression.layout, len(absent) * len(precisions)
    weight = weight_per_person(regression, filled)
    each = partial(np.repeat, repeats=len(precisions), axis=0)
    return Job(
        np.broadcast_to(starts, (len(absent), *means.shape)).reshape(count, -1),
        each(layout.design),
        each(layout.profile),
        each(layout.cell),
        each(filled.counts * weight),
        each(filled.doubt * weight),
        each(absent),
        np.tile(means, (len(absent), 1)),
        np.tile(precisions, (len(absent), 1, 1)),
        np.full(count, float(regression.is_auto)),
        np.full(count, shrinks * regression.is_auto),
    )


def data_information(modes: Mode) -> Float[np.ndarray, "*job coefficient coefficient"]:
    """The data's information, without the negative curvature that a Hessian or the doubts can leave."""
    values, vectors = np.linalg.eigh(np.nan_to_num(modes.information, posinf=0, neginf=0))
    return (vectors * values.clip(0)[..., None, :]) @ vectors.mT


def restraints(modes: Mode) -> Float[np.ndarray, "*job coefficient coefficient"]:
    """The information in the prior against extrapolation."""
    return np.nan_to_num(np.einsum("...,...a,...b->...ab", modes.restraint, modes.gradient, modes.gradient))


def fit_apart(
    regression: Regression,
    filled: Filled,
    absent: Bool[np.ndarray, "stratum list"],
    last: Averaged | None,
    workers: Workers,
) -> Averaged:
    """Each stratum by itself. What its priors leave open is taken to be the same error in all strata."""
    means, scales, log_weights = regression.all_priors()
    precisions = scales[..., None] ** -2.0 * np.eye(scales.shape[1])
    starts = regression.starts(filled.counts)[:, None] if last is None else last.modes.coefficients
    if last is None and len(precisions) > 1:  # The first scenario's mode is a good start for the others.
        first = jobs_for(regression, filled, absent, starts, means[:1], precisions[:1])
        starts = regression.modes(first, workers).coefficients[:, None]
    modes = regression.modes(jobs_for(regression, filled, absent, starts, means, precisions), workers)
    modes = Mode(*(part.reshape(len(absent), len(precisions), *part.shape[1:]) for part in modes))

    information = data_information(modes)
    curvature = information + restraints(modes) + precisions
    covariances = np.linalg.inv(curvature)
    evidence = modes.value - np.linalg.slogdet(curvature)[1] / 2 + log_weights
    weights = softmax(np.nan_to_num(evidence, nan=-1e300), axis=1)
    direction = np.einsum("smab,smb->sma", covariances, modes.gradient)
    own = np.einsum("sma,smab,smb->sm", direction, information, direction)
    model = np.sqrt(np.maximum(np.sum(direction * modes.gradient, axis=-1) - own, 0))[..., None]
    return Averaged(modes, covariances, weights, modes.log_odds, own, 0 * model, model)
