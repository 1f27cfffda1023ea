"""Whether draws can be trusted, and what they say.

R-hat and the effective sample size are the rank-normalised, split-chain forms of Vehtari, Gelman, Simpson,
Carpenter and Buerkner (2021).
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import fft, special

from popest_jax.inference.quantiles import quantiles
from popest_jax.results import Estimate

Chains = Float[np.ndarray, "chain draw"]

MOST_R_HAT = 1.01
LEAST_ESS = 400
MOST_DIVERGENT_SHARE = 0.01


class Mixing(NamedTuple):
    """How well the chains of one quantity agree, and how many independent draws they are worth."""

    r_hat: float
    ess: float


def mixing(draws: Chains) -> Mixing | None:
    """R-hat and the bulk effective sample size. None for a constant; NaN if any draw is NaN."""
    if np.isnan(draws).any():
        return Mixing(np.nan, np.nan)
    if (draws == draws.flat[0]).all():
        return None
    half = draws.shape[1] // 2
    halves = np.clip(np.concatenate([draws[:, :half], draws[:, -half:]]), -1e300, 1e300)
    bulk, folded = _normal_scores(halves), _normal_scores(np.abs(halves - np.median(halves)))
    with np.errstate(divide="ignore", invalid="ignore"):
        return Mixing(float(np.fmax(_r_hat(bulk), _r_hat(folded))), _effective_size(bulk))


def summarise(draws: Float[np.ndarray, "*sample"], level: float, found: Mixing | None = None) -> Estimate:
    """The median and the central interval, with the mean and any diagnostics."""
    lower, median, upper = map(float, quantiles(np.ravel(draws), np.array([1 - level, 1, 1 + level]) / 2))
    with np.errstate(over="ignore", invalid="ignore"):
        mean = float(np.mean(draws))
    return Estimate(median, lower, upper, mean=mean, **(found._asdict() if found else {}))


def shortfall(found: Mapping[str, Mixing], divergent_share: float) -> str | None:
    """Why these draws have not converged, as a clause for a message, or None if they have."""
    faults = []
    if unmixed := {name: value.r_hat for name, value in found.items() if not value.r_hat <= MOST_R_HAT}:
        name = max(unmixed, key=unmixed.__getitem__)
        faults.append(f"R-hat is {unmixed[name]:.3f} for {name} (at most {MOST_R_HAT} is needed)")
    if scarce := {name: value.ess for name, value in found.items() if not value.ess >= LEAST_ESS}:
        name = min(scarce, key=scarce.__getitem__)
        faults.append(f"the effective sample size is {scarce[name]:.0f} for {name} ({LEAST_ESS} is needed)")
    if divergent_share > MOST_DIVERGENT_SHARE:
        faults.append(f"{divergent_share:.1%} of the transitions diverged")
    return "; ".join(faults) or None


@functools.lru_cache(maxsize=4)
def _scores_by_doubled_rank(size: int) -> Float[np.ndarray, " rank"]:
    return special.ndtri((np.arange(2 * size) / 2 + 5 / 8) / (size + 1 / 4))


def _normal_scores(draws: Chains) -> Chains:
    order = np.argsort(draws, axis=None)
    ordered = draws.ravel()[order]
    # Tied draws, as after a rejected move, share their mean rank.
    firsts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    lengths = np.diff(firsts, append=draws.size)
    scores = np.empty(draws.size)
    scores[order] = np.repeat(_scores_by_doubled_rank(draws.size)[2 * firsts + lengths - 1], lengths)
    return scores.reshape(draws.shape)


def _r_hat(chains: Chains) -> float:
    length = chains.shape[1]
    return np.sqrt((length - 1) / length + chains.mean(1).var(ddof=1) / chains.var(1, ddof=1).mean())


def _effective_size(chains: Chains) -> float:
    length = chains.shape[1]
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = np.asarray(fft.rfft(chains - chains.mean(1, keepdims=True), padded))
    autocovariance = np.asarray(fft.irfft((np.abs(spectrum) ** 2).mean(0), padded))[:length] / length
    within = autocovariance[0] * length / (length - 1)
    correlation = 1 - (within - autocovariance) / (autocovariance[0] + chains.mean(1).var(ddof=1))
    correlation[0] = 1
    # Geyer's rule: sums of neighbouring lags are positive and falling, and the rest is noise.
    pairs = correlation[: length // 2 * 2].reshape(-1, 2).sum(1)
    time = 2 * np.maximum(np.minimum.accumulate(pairs), 0).sum() - 1
    return float(chains.size / max(time, 1 / np.log10(chains.size)))
