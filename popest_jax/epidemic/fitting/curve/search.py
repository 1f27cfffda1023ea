"""The peaks of a density, from starting points spread over the plausible epidemics."""

import dataclasses

import numpy as np

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting.curve.target import Target, inspect, log_density
from popest_jax.errors import EstimationError
from popest_jax.inference.laplace import Laplace, laplace
from popest_jax.inference.mixture import Points

_CANDIDATES = 500
_R0_BANDS = (1.0, 1.7, 3.5)
_ALONG_GAMMA = np.linspace(-3, 3, 25)
_NEGLIGIBLE = 25.0


def find_peaks(target: Target, series: Series) -> list[Laplace]:
    """The distinct peaks, highest first.

    There are often two, since the curve is symmetric both when R0 is near 1 and when it is very large.
    """
    candidates, names = _candidates(target, series), target.coordinates.names
    order, best_by_band = _ranked(target, candidates)
    if not len(order):
        raise EstimationError(
            "The model gives these data no probability anywhere that was tried. Check --fix and --prior."
        )
    starts = np.union1d(order[:2], best_by_band) if "gamma" in names else order[:3]
    tops = _climbed(target, candidates[starts])
    if "gamma" in names and target.coordinates.shape_only:
        # The other peak has nearly the same curve, so it lies along this one coordinate.
        line = _distinct(tops)[0].mode + np.outer(
            _ALONG_GAMMA, np.eye(len(candidates.T))[names.index("gamma")]
        )
        tops += _climbed(target, line[_ranked(target, line)[1]])
    return _distinct(tops)


def _ranked(target: Target, points: Points) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the possible points, best first, and of the best in each band of R0."""
    found = inspect(target, points, ["log_density", "log/R0"])
    heights, bands = found["log_density"], np.digitize(found["log/R0"], np.log(_R0_BANDS))
    order = np.argsort(-heights)[: np.isfinite(heights).sum()]
    return order, order[np.unique(bands[order], return_index=True)[1]]


def sampling_peaks(target: Target, series: Series) -> list[Laplace]:
    """The peaks of the posterior, with the narrow one at which every case is reported."""
    # That spike would outrank the likelihood's own peaks, so those are found without it.
    peaks = find_peaks(dataclasses.replace(target, complete=np.float64(0)), series)
    if not target.complete or "gamma" not in target.coordinates.names:
        return peaks
    found = find_peaks(dataclasses.replace(target, complete=np.float64(1)), series)[0]
    value = found.value + np.log(target.complete / (1 - target.complete))
    return peaks + [found._replace(value=value)] * (found.converged and value > peaks[0].value - _NEGLIGIBLE)


def _climbed(target: Target, starts: Points) -> list[Laplace]:
    return [laplace(log_density, target, start) for start in starts]


def _distinct(tops: list[Laplace]) -> list[Laplace]:
    """The distinct peaks among these, highest first, without those far below the highest."""
    peaks: list[Laplace] = []
    # Of two that are as high as each other, prefer the one that converged.
    for top in sorted(tops, key=lambda top: -top.value - 1e-3 * top.converged):
        offsets = ((top.mode - peak.mode, peak.covariance) for peak in peaks)
        distinct = all(offset @ np.linalg.solve(covariance, offset) > 1 for offset, covariance in offsets)
        if not peaks or (distinct and top.converged and top.value > peaks[0].value - _NEGLIGIBLE):
            peaks.append(top)
    return peaks


def _candidates(target: Target, series: Series) -> Points:
    # The same for every seed, so that the seed never decides which peak is found.
    generator, coordinates = np.random.default_rng(0), target.coordinates
    logs = {name: np.full(_CANDIDATES, value) for name, value in coordinates.fixed.items()}
    for name, prior in coordinates.priors.items():
        spread = min(prior.spread, 1.5) * (0.5 if name in coordinates.changed else 1.0)
        logs[name] = np.clip(generator.normal(prior.centre, spread, _CANDIDATES), prior.lower, prior.upper)
    if (nu := coordinates.heterogeneity) and nu in coordinates.names:
        logs[nu] = np.maximum(logs[nu], min(-2.0, coordinates.priors[nu].upper))
    first = "R0" if "R0" in logs else "beta"
    log_r0 = logs[first] - (first == "beta") * logs["gamma"]
    generation = sum(np.exp(-logs[name]) for name in coordinates.stages)
    # Half the candidates grow about as fast, and peak about as late, as the series does.
    matching = np.arange(_CANDIDATES) % 2 == 0
    if first in coordinates.names:
        growth = np.exp(generator.normal(0.4, 0.8, _CANDIDATES)) / series.spread
        log_r0 = np.where(matching, np.log1p(growth * generation), np.clip(log_r0, -3, 4))
    logs |= {
        "R0": log_r0,
        "beta": log_r0 + logs["gamma"],
        "total": np.full(_CANDIDATES, np.log(np.nansum(series.typical))),
    }
    if "rho" in coordinates.names:
        excess = np.maximum(np.expm1(log_r0), 0.01)
        middle = np.average(series.middles, weights=np.nan_to_num(series.typical))
        peak = middle * generator.uniform(0.5, 1.2, _CANDIDATES)
        on_time = 2 * np.log(excess / (1 + excess)) - excess / generation * peak
        logs["rho"] = np.where(matching, np.clip(on_time, -60, -0.5), logs["rho"])
    candidates = np.zeros((_CANDIDATES, coordinates.size))
    candidates[:, : len(coordinates.curve_names)] = coordinates.fold(logs, np).T
    for name in set(coordinates.floors) & set(coordinates.names):
        candidates[:, coordinates.names.index(name)] = logs[name] if name == nu else -1.0
    return candidates
