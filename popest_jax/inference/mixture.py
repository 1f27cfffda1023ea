"""A mixture of multivariate t distributions that resembles a posterior, to propose points from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import gammaln, softmax

from popest_jax.inference.laplace import Laplace

Points = Float[np.ndarray, "point parameter"]

_MOST_PEAKS = 4
_FITTED = 8
COMPONENTS = _MOST_PEAKS + _FITTED

_DEGREES = 8.0
_PEAK_SHARE = 0.15
_MOST_POINTS = 3000


class Mixture(NamedTuple):
    """`whitenings` invert the components' Cholesky factors, and `log_heights` are their weighted peaks."""

    weights: Float[np.ndarray, " component"]
    centres: Float[np.ndarray, "component parameter"]
    whitenings: Float[np.ndarray, "component parameter parameter"]
    log_heights: Float[np.ndarray, " component"]

    def log_density(self, points: Any) -> Any:
        """At one point or many, in NumPy or JAX."""
        xp = points.__array_namespace__()
        offsets = points[..., None, None, :] - self.centres[:, None, :]
        distances = xp.sum(xp.sum(self.whitenings * offsets, axis=-1) ** 2, axis=-1)
        terms = self.log_heights - (_DEGREES + points.shape[-1]) / 2 * xp.log1p(distances / _DEGREES)
        top = xp.max(terms, axis=-1)
        return top + xp.log(xp.sum(xp.exp(terms - top[..., None]), axis=-1))

    def draw(self, count: int, generator: np.random.Generator) -> Points:
        chosen = generator.choice(len(self.weights), count, p=self.weights)
        normal = generator.standard_normal((count, self.centres.shape[1]))
        shocks = normal * np.sqrt(_DEGREES / generator.chisquare(_DEGREES, (count, 1)))
        return self.centres[chosen] + np.einsum("npq,nq->np", np.linalg.inv(self.whitenings)[chosen], shocks)


def resembling(peaks: Sequence[Laplace], draws: Points | None = None) -> Mixture:
    """Components fitted to the draws, and one at every peak, in case the draws have missed it.

    The number of components is always the same, so that it never causes a compilation.
    """
    peaks = peaks[:_MOST_PEAKS]
    masses = softmax([peak.log_mass for peak in peaks])
    parts = [
        ((mass + (mass > 1e-5) / len(peaks)) / 2 + 1e-200, peak.mode, peak.covariance)
        for mass, peak in zip(masses, peaks, strict=True)
    ]
    if draws is not None:
        parts = [(_PEAK_SHARE * weight, centre, 2 * covariance) for weight, centre, covariance in parts]
        parts += _clusters(draws[:: 1 + len(draws) // _MOST_POINTS], peaks[0].covariance)
    parts += [(1e-300, *parts[0][1:])] * (COMPONENTS - len(parts))
    weights, centres, covariances = map(np.array, zip(*parts, strict=True))
    weights, size = weights / weights.sum(), centres.shape[1]
    whitenings, log_volumes = _whitenings(covariances)
    constant = gammaln((_DEGREES + size) / 2) - gammaln(_DEGREES / 2) - size / 2 * np.log(_DEGREES * np.pi)
    return Mixture(weights, centres, whitenings, np.log(weights) + constant - log_volumes)


def _whitenings(covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    factors = np.linalg.cholesky(covariances * (1 + 1e-10 * np.eye(covariances.shape[-1])))
    return np.linalg.inv(factors), np.log(np.diagonal(factors, axis1=1, axis2=2)).sum(1)


def _clusters(draws: Points, fallback: np.ndarray) -> list[tuple[float, np.ndarray, np.ndarray]]:
    """A few rounds of EM for a normal mixture, from slices across the widest coordinate."""
    count, size = draws.shape
    ranks = np.argsort(np.argsort(draws[:, np.argmax(draws.std(0))]))
    membership = np.eye(_FITTED)[:, ranks * _FITTED // count]
    # Each component borrows a few draws' worth of the overall spread, so that none collapses.
    borrowed = np.atleast_2d(np.cov(draws.T)) + 1e-3 * fallback
    parts = []
    for _ in range(12):
        sizes = membership.sum(1) + 1e-9
        centres = membership @ draws / sizes[:, None]
        offsets = draws - centres[:, None]
        scatter = (offsets * membership[..., None]).transpose(0, 2, 1) @ offsets
        covariances = (scatter + size * borrowed) / (sizes + size)[:, None, None]
        whitenings, log_volumes = _whitenings(covariances)
        distances = ((offsets @ whitenings.transpose(0, 2, 1)) ** 2).sum(2)
        membership = softmax((np.log(sizes) - log_volumes)[:, None] - distances / 2, axis=0)
        parts = list(zip(sizes / count, centres, covariances, strict=True))
    return parts
