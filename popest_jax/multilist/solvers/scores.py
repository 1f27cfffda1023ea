"""Score and Wald tests, which predict from one fit what adding or dropping each term would do."""

import numpy as np
from jaxtyping import Bool, Float

from popest_jax.multilist.solvers.poisson import poisson_deviance

Slots = Float[np.ndarray, "model slot"]
Information = Float[np.ndarray, "model slot slot"]

_RIDGE = 1e-13


def efficient_information(information: Information, is_estimated: Bool[np.ndarray, "model slot"]) -> Slots:
    """The information on each parameter that is left once the estimated ones have taken their share."""
    information = np.nan_to_num(information, posinf=0, neginf=0)
    diagonal = np.diagonal(information, axis1=1, axis2=2)
    used = slice(np.flatnonzero(is_estimated.any(axis=0)).max(initial=0) + 1)
    scale = (is_estimated / np.sqrt(np.maximum(diagonal, 1e-30)))[:, used]
    across = information[:, used] * scale[:, :, None]
    within = across[:, :, used] * scale[:, None]
    np.einsum("mss->ms", within)[:] = 1 + _RIDGE
    inverse = np.linalg.inv(within)
    left = diagonal - np.einsum("msp,msp->mp", across, inverse @ across)
    own = diagonal[:, used] / np.maximum(np.abs(np.diagonal(inverse, axis1=1, axis2=2)), 1)
    left[:, used] = np.where(is_estimated[:, used], own, left[:, used])
    return np.maximum(left, 0.0)


def predicted_change(
    params: Slots, score: Slots, efficient: Slots, inside: Bool[np.ndarray, "model slot"]
) -> Slots:
    """The deviance that each term outside a model would gain, and that each inside it would lose.

    The statistics are read as for a Poisson count, so that they hold in small cells.
    """
    observed = np.where(inside, efficient, np.maximum(efficient + score, 0))
    expected = efficient * np.exp(-np.clip(params, -20, 20))
    return np.where(efficient > 1e-8, poisson_deviance(observed, expected), 0.0)


def first_guesses(score: Slots, information: Information) -> Slots:
    """Where each added term starts: the log of its observed over its expected count."""
    expected = np.maximum(np.diagonal(information, axis1=1, axis2=2), 1e-12)
    return np.log(np.clip(1 + score / expected, 0.02, 50))
