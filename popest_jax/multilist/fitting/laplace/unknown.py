"""The E step of EM, for counts that are suppressed or whose stratum or covariates are unknown."""

import numpy as np
from jaxtyping import Float
from scipy.special import gammaln, softmax

from popest_jax.multilist.data.profiles import Profiles
from popest_jax.multilist.fitting.laplace.regression import Filled, Layout
from popest_jax.multilist.fitting.laplace.scenarios import Averaged


def fill(layout: Layout, people: Profiles, last: tuple[Filled, Averaged] | None = None) -> Filled:
    """Share each record among the profiles that it could have. At first that goes by the known records."""
    record, profile, stratum = people.record, people.profile, people.stratum[people.profile]
    counts, variance = people.low + people.span / 2, people.span**2 / 12
    if last is None:
        known = np.bincount(people.kind[profile], (counts * people.is_complete)[record])
        weights = (known + 0.5)[people.kind[profile]]
    else:
        filled, fit = last
        seen = np.zeros(layout.design.shape[:2])
        np.add.at(seen, (np.arange(len(seen))[:, None], layout.profile), filled.counts)
        seen = seen[people.stratum, layout.place]
        odds = np.exp(fit.mean(fit.modes.profile_log_odds))[people.stratum, layout.place]
        # A link's weight is its profile's population, times the chance of being seen with that pattern.
        sizes = np.bincount(people.kind, (seen + 1e-6) * (1 + odds))[people.kind]
        chances = np.exp(fit.mean(fit.modes.log_shares))[stratum, layout.record]
        weights, hidden = (sizes / (1 + odds))[profile] * chances, np.flatnonzero(people.span)
        means = np.bincount(record, seen[profile] * chances)[hidden]
        counts[hidden], variance[hidden] = _within_range(means, people.low[hidden], people.span[hidden])
    is_possible = people.patterns[record] & layout.absent_patterns[stratum] == 0
    weights = weights * is_possible + 1e-300
    shares = weights / np.bincount(record, weights)[record]

    places = stratum * layout.cell.shape[1] + layout.record
    by_link = counts[record] * shares, counts[record] * shares * (1 - shares) + variance[record] * shares**2
    by_record = [np.bincount(places, part, layout.cell.size).reshape(layout.cell.shape) for part in by_link]
    return Filled(*by_record, seen_variance=_seen_variance(people, counts, shares))


def _seen_variance(people: Profiles, counts: np.ndarray, shares: np.ndarray) -> Float[np.ndarray, " stratum"]:
    """A stratum's share of a record is itself estimated, from those of the same pattern who are complete."""
    n_strata, same = len(people.strata), np.unique(people.patterns, return_inverse=True)[1]
    pairs, pair = np.unique(people.record * n_strata + people.stratum[people.profile], return_inverse=True)
    (records, strata), within = np.divmod(pairs, n_strata), np.bincount(pair, shares)
    inflation = ((np.bincount(same, counts) + 1) / (np.bincount(same, counts * people.is_complete) + 1))[same]
    return np.bincount(strata, (counts * inflation)[records] * within * (1 - within).clip(0), n_strata)


def _within_range(means: np.ndarray, low: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of Poisson counts that are known to lie in their ranges."""
    above = np.arange(span.max(initial=0) + 1)[:, None]
    log_chances = (low + above) * np.log(np.maximum(means, 1e-300)) - gammaln(low + above + 1)
    chances = softmax(np.where(above <= span, log_chances, -np.inf), axis=0)
    excess = np.sum(chances * above, axis=0)
    return low + excess, np.sum(chances * (above - excess) ** 2, axis=0)
