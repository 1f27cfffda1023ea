"""What a procedure asks of the engine, and what it gets back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import xlogy

from popest_jax.multilist.solvers.problem import Masks, Problem, Tally

PerModel = Float[np.ndarray, " model"]
PerParameter = Float[np.ndarray, "model parameter"]
PerCell = Float[np.ndarray, "model cell"]
Tables = Int[np.ndarray, " model"]

# Stands for minus infinity: the estimate of a term that nobody has.
FLOOR = -100.0


class Request(NamedTuple):
    """Models to fit, each to one of the tally's `tables`.

    Attributes:
        probes: terms outside the models whose scores are wanted. With None, no term is scored.
        held: parameters that stay at their start.
        goals: a fit that cannot reach this log-likelihood is of no use, and may be left unfinished.
        detailed: whether the information is wanted.
    """

    problem: Problem
    tally: Tally
    tables: Tables
    masks: Masks
    starts: PerParameter
    probes: Masks | None = None
    held: Masks | None = None
    goals: PerModel | None = None
    detailed: bool = False

    def take(self, rows: Any) -> "Request":
        return Request._make([part[rows] if isinstance(part, np.ndarray) else part for part in self])


class Fits(NamedTuple):
    """Fits of several models or, from `take(i)`, of one.

    Attributes:
        size: N. It and both criteria are infinite unless the estimate exists and the fit converged.
        filled: the counts, with each suppressed one at its fitted mean.
        change: the deviance that adding or dropping each term is predicted to move; NaN where not scored.
        guess: where each term would start if it were added.
        information: its first rows are the model's own parameters, in order. Empty unless asked for.
    """

    mask: Masks
    params: PerParameter
    log_likelihood: PerModel
    n_parameters: Int[np.ndarray, " model"]
    exists: Bool[np.ndarray, " model"]
    converged: Bool[np.ndarray, " model"]
    size: PerModel
    observed: PerModel
    aic: PerModel
    bic: PerModel
    means: PerCell
    filled: PerCell
    change: PerParameter
    guess: PerParameter
    information: Float[np.ndarray, "model slot slot"]

    @classmethod
    def joined(cls, parts: Sequence["Fits"]) -> "Fits":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Any) -> "Fits":
        return Fits._make([part[rows] for part in self])

    def copy(self) -> "Fits":
        return Fits._make([part.copy() for part in self])

    def put(self, rows: Any, fits: "Fits") -> None:
        for part, new in zip(self, fits, strict=True):
            part[rows] = new

    @property
    def valid(self) -> Bool[np.ndarray, " model"]:
        return self.exists & self.converged

    @property
    def unseen(self) -> PerModel:
        return self.means[..., 0]

    def criterion(self, name: str) -> PerModel:
        return self.aic if name == "aic" else self.bic

    def penalty(self, name: str) -> PerModel:
        """What the criterion charges for one parameter."""
        return np.full_like(self.observed, 2.0) if name == "aic" else np.log(np.fmax(self.observed, 1))


Slots = Float[np.ndarray, "model slot"]

_RIDGE = 1e-13


def poisson_deviance(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return 2 * (xlogy(observed, observed / np.maximum(expected, 1e-200)) - observed + expected)


def score_tests(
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
