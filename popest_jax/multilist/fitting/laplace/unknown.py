"""The E step of EM, for counts that are suppressed or whose stratum or covariates are unknown."""

import numpy as np
from jaxtyping import Float
from scipy.special import gammaln, softmax

from popest_jax.multilist.data.profiles import Profiles
from popest_jax.multilist.fitting.laplace.regression import Filled, Layout, PerRecord
from popest_jax.multilist.fitting.laplace.scenarios import Averaged


def fill(layout: Layout, people: Profiles, last: tuple[Filled, Averaged] | None = None) -> Filled:
    """Share each record among the profiles that it could have. At first that goes by the known records."""
    record, profile, absent = people.record, people.profile, layout.absent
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
    variance = counts[record] * shares * (1 - shares) + variance[record] * shares**2
    return Filled(
        gathered(counts[record] * shares), gathered(variance), np.bincount(strata, moved, len(absent))
    )


def _within_range(means: np.ndarray, low: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of Poisson counts that are known to lie in their ranges."""
    above = np.arange(span.max(initial=0) + 1)[:, None]
    log_chances = (low + above) * np.log(np.maximum(means, 1e-300)) - gammaln(low + above + 1)
    chances = softmax(np.where(above <= span, log_chances, -np.inf), axis=0)
    excess = np.sum(chances * above, axis=0)
    return low + excess, np.sum(chances * (above - excess) ** 2, axis=0)
