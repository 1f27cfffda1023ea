"""Rational approximations to exp(-x) for x from zero up, which turn exp(Q) into a few linear solves."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

# Relative accuracy is kept while the rate of leaving the empty set is below this in one step.
STEP_RATE = 8.0


class Quadrature(NamedTuple):
    """A function of Q as the real part of the sum of `weights * inverse(nodes - Q)`."""

    nodes: Complex[np.ndarray, " node"]
    weights: Complex[np.ndarray, " node"]


RESOLVENT_AT_ONE = Quadrature(np.ones(1, complex), np.ones(1, complex))


def parts(values: Complex[np.ndarray, "*row node"]) -> Float[np.ndarray, "*row part"]:
    """The real parts, and then the imaginary ones."""
    return np.concatenate([np.real(values), np.imag(values)], axis=-1)


@functools.cache
def exponential(depth: int) -> Quadrature:
    """The rule for sets of up to `depth` lists. Only the upper half of the conjugate nodes is kept.

    A cell with m lists is an m-th divided difference of exp(-x), and even arrivals add one. So the weights
    are fitted by least squares to that many derivatives. That takes a third fewer nodes than Talbot's rule.
    """
    count = 10 if depth <= 4 else 12 if depth <= 10 else 14 if depth <= 13 else 16
    along = (np.arange(count) + 0.5) / count
    # The curve's constants come from minimising the largest error of the fit.
    nodes = count * (0.7 - 1.96 * along**2 - 0.47 * along**4 + 1j * (2.2 * along + 0.1 * along**3))
    x = np.concatenate([np.linspace(0, 3.5, 60) ** 2, np.geomspace(13, 1e4, 60)])
    orders = np.arange(depth + 2.0)[:, None]
    factorials = np.cumprod(np.maximum(orders, 1), axis=0)
    # About the least that a cell can hold, if its path has these exit rates.
    beyond = np.maximum(x - STEP_RATE, 0) ** orders
    least = np.exp(-np.minimum(x, STEP_RATE)) / (factorials + beyond - (orders == 0))
    basis = parts((nodes + x[:, None]) ** -(orders[..., None] + 1) / least[..., None]).reshape(-1, 2 * count)
    wanted, weights = (np.exp(-x) / factorials / least).ravel(), np.zeros(2 * count)
    orthogonal, triangle = np.linalg.qr(basis)
    for _ in range(2):  # The second pass removes the rounding errors of the first.
        weights += np.linalg.solve(triangle, orthogonal.T @ (wanted - basis @ weights))
    return Quadrature(nodes, weights[:count] - 1j * weights[count:])
