"""Exact times, condensed so that the cost of the likelihood does not grow with the number of cases.

The log incidence is smooth, so its sum over the onsets in a short panel equals a weighted sum over the few
nodes of the Gauss rule for those onsets, which is exact for polynomials up to degree seven.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

Times = Float[np.ndarray, " time"]

_NODES = 4
_PANELS = 24
_MOST_KEPT = 63


def condensed(onsets: Times, changes: Sequence[float] | Times) -> tuple[Times, Times]:
    """Rising nodes and their weights, from sorted onsets."""
    distinct, counts = np.unique(onsets, return_counts=True)
    if len(distinct) <= _MOST_KEPT:
        return distinct, counts.astype(float)
    # Half the edges follow time and half the cases. Incidence may start from zero, as under SEIR.
    by_time = np.linspace(distinct[0], distinct[-1], _PANELS // 2 + 1)[1:-1]
    by_cases = np.quantile(onsets, np.linspace(0, 1, _PANELS // 2 + 1)[1:-1])
    early = min(by_time[0], by_cases[0]) * 0.5 ** np.arange(1, 7)
    cuts = np.unique(np.searchsorted(distinct, np.concatenate([by_time, by_cases, early, changes])))
    rules = [
        _gauss_rule(*panel) for panel in zip(np.split(distinct, cuts), np.split(counts, cuts), strict=True)
    ]
    nodes, weights = zip(*rules, strict=True)
    return np.concatenate(nodes), np.concatenate(weights)


def _gauss_rule(times: Times, counts: Times) -> tuple[Times, Times]:
    if len(times) <= _NODES:
        return times, counts.astype(float)
    middle, reach = (times[0] + times[-1]) / 2, (times[-1] - times[0]) / 2
    scaled = (times - middle) / reach
    # Golub and Welsch: the nodes are the eigenvalues of multiplying by time, among orthonormal polynomials.
    basis, _ = np.linalg.qr(np.sqrt(counts)[:, None] * np.vander(scaled, _NODES, increasing=True))
    nodes, vectors = np.linalg.eigh(basis.T @ (scaled[:, None] * basis))
    return np.clip(middle + reach * nodes, times[0], times[-1]), counts.sum() * vectors[0] ** 2
