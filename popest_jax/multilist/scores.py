"""What a fit's information foretells of adding or dropping each term, for a batch of fits at once."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import xlogy

Slots = Float[np.ndarray, "model slot"]

_RIDGE = 1e-13


def poisson_deviance(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return 2 * (xlogy(observed, observed / np.maximum(expected, 1e-200)) - observed + expected)


def foretold_changes(
    params: Slots, score: Slots, precision: Slots, inside: Bool[np.ndarray, "model slot"]
) -> Slots:
    """The deviance that each term outside a model would gain, and that each inside it would lose.

    These are the score and Wald statistics, read as for a Poisson count so that they hold in small cells.
    """
    observed = np.where(inside, precision, np.maximum(precision + score, 0))
    expected = precision * np.exp(-np.clip(params, -20, 20))
    return np.where(precision > 1e-8, poisson_deviance(observed, expected), 0.0)


def first_guesses(score: Slots, information: Float[np.ndarray, "model slot slot"]) -> Slots:
    """Where each added term starts: the log of its observed over its expected count."""
    return np.log(
        np.clip(1 + score / np.maximum(np.diagonal(information, axis1=1, axis2=2), 1e-12), 0.02, 50)
    )


def precisions(
    information: Float[np.ndarray, "model slot slot"], is_estimated: Bool[np.ndarray, "model slot"]
) -> Slots:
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
