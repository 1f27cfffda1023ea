"""What a procedure asks of the engine, and what it gets back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.multilist.problem import Masks, Problem, Tally

PerModel = Float[np.ndarray, " model"]
PerParameter = Float[np.ndarray, "model parameter"]
PerCell = Float[np.ndarray, "model cell"]

# Stands for minus infinity: the estimate of a term that nobody has.
FLOOR = -100.0


class Request(NamedTuple):
    """Models to fit to one table.

    Attributes:
        probes: terms outside the models whose scores are wanted. With None, no term is scored.
        held: parameters that stay at their start.
    """

    problem: Problem
    tally: Tally
    masks: Masks
    starts: PerParameter
    probes: Masks | None = None
    held: Masks | None = None


class Fits(NamedTuple):
    """Fits of several models or, from `take(i)`, of one.

    Attributes:
        size: N. It and both criteria are infinite unless the estimate exists and the fit converged.
        filled: the counts, with each suppressed one at its fitted mean.
        change: the deviance that adding or dropping each term is foretold to move; NaN where not scored.
        guess: where each term would start if it were added.
        information: its first rows are the model's own parameters, in order.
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

    @property
    def valid(self) -> Bool[np.ndarray, " model"]:
        return self.exists & self.converged

    @property
    def unseen(self) -> PerModel:
        return self.means[..., 0]

    def criterion(self, name: str) -> PerModel:
        return self.aic if name == "aic" else self.bic
