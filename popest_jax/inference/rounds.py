"""Maximum likelihood over partitions: rounds of L-BFGS, each preconditioned by a fresh information matrix.

A pass over the data is cheap beside an information matrix, so a round takes many passes. Convergence is
judged by the matrix at the end, never by what L-BFGS believes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.inference import matrices
from popest_jax.inference.checkpoints import Arrays, Checkpoints
from popest_jax.inference.directions import LBFGS
from popest_jax.inference.maximize import Evaluation, Settings, maximize_on_host
from popest_jax.runtime import has_float64, padded_size

Vector = Float[np.ndarray, " parameter"]
Matrix = Float[np.ndarray, "parameter parameter"]
Objective = Callable[[Vector], tuple[float, Vector]]

_ROUNDS = 12
_PASSES_PER_ROUND = 60
# In float32, rounding in the gradient hides anything nearer than a few hundredths of a standard error.
_FLOAT32_DECREMENT = 1e-3


class Optimum(NamedTuple):
    """Where a search ended, with the log-likelihood and the information matrix there."""

    params: Vector
    value: float
    information: Matrix
    converged: bool


class Accuracy(NamedTuple):
    """Newton decrements to aim at, to stop at and to settle for, and the least curvature that is believed."""

    aim: float
    stop: float
    settle: float
    floor: float


# Tight enough for minus the Hessian to show a ridge, or a probability of 0 or 1, as a flat direction.
FOR_HESSIAN = Accuracy(1e-13, 1e-10, 1e-5, 1e-3)
# The scores' outer product shows both from further away, but falls faster than the curvature near 0 or 1.
FOR_SCORES = Accuracy(1e-7, 1e-4, 1e-3, 1e-1)


def positive(information: Matrix, floor: float) -> Matrix:
    """Below a share of the largest, which depends on the precision, a curvature is mere rounding."""
    return matrices.positive(information, floor, 1e-12 if has_float64() else 1e-6)


def climb(
    objective: Objective, start: Vector, preconditioner: Matrix, tolerance: float, passes: int
) -> Arrays:
    """One round. Returns the best point, with its value and gradient."""

    size = len(start)
    # Idle parameters fill the vector up, so that models of a similar size share the optimiser's program.
    spare = padded_size(size, 32) - size
    padded = np.pad(preconditioner, (0, spare)) + np.diag(np.arange(size + spare) >= size)

    def evaluate(params: Vector) -> Evaluation:
        value, gradient = objective(np.asarray(params, float)[:size])
        return Evaluation(np.float64(value), np.pad(gradient, (0, spare)), padded)  # pyright: ignore

    tolerance = tolerance if has_float64() else max(tolerance, _FLOAT32_DECREMENT / 100)
    settings = Settings(LBFGS, tolerance=tolerance, max_evaluations=passes)
    search = maximize_on_host(evaluate, np.pad(start, (0, spare)), settings)  # pyright: ignore
    params, gradient = (
        np.asarray(part, float)[:size] for part in (search.params, search.evaluation.gradient)
    )
    return params, np.asarray(search.value, float), gradient


def maximize_in_rounds(
    objective: Objective,
    information_at: Callable[[Vector], Matrix],
    start: Vector,
    information: Matrix,
    accuracy: Accuracy,
    checkpoints: Checkpoints,
) -> Optimum:
    """`information` is any rough guess at the curvature near `start`."""
    params, value, decrement = start, -np.inf, np.inf
    stop, settle = (
        limit if has_float64() else _FLOAT32_DECREMENT for limit in (accuracy.stop, accuracy.settle)
    )
    for number in range(_ROUNDS):
        task = partial(
            climb, objective, start, positive(information, accuracy.floor), accuracy.aim, _PASSES_PER_ROUND
        )
        earlier, (params, value, gradient) = value, checkpoints.once(["round", number], task)
        start, information = params, information_at(params)
        if not (np.isfinite(value) and np.isfinite(information).all()):
            return Optimum(params, float(value), information, False)
        decrement = gradient @ np.linalg.solve(positive(information, accuracy.floor), gradient)
        values, vectors = np.linalg.eigh(information)
        if values[0] < -max(0.05, 1e-6 * values[-1]):
            # A saddle, as where two classes coincide, may have no slope to leave it by.
            decrement, start = np.inf, params + vectors[:, 0] * min(1.0, (-values[0]) ** -0.5)
        elif decrement < stop or (decrement < settle and value - earlier < stop):
            break
    return Optimum(params, float(value), information, bool(decrement < settle))
