"""The mode of a log density and the curvature there, from its gradient alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from popest_jax.inference.directions import NEWTON
from popest_jax.inference.kernels import loop_around
from popest_jax.inference.matrices import inverse
from popest_jax.inference.maximize import Evaluation, Settings, maximize

Point = Float[np.ndarray, " parameter"]
Square = Float[np.ndarray, "parameter parameter"]

_DIFFERENCE = 1e-5
_WIDEST = 10.0  # The standard deviation where the density is flat or curves upwards.


class Laplace(NamedTuple):
    """A normal approximation: the mode, the log density there (`value`), and minus its Hessian."""

    mode: Point
    covariance: Square
    converged: bool
    value: float
    information: Square

    @property
    def log_mass(self) -> float:
        """Of the normal approximation, up to a constant."""
        return self.value + np.linalg.slogdet(self.covariance)[1] / 2


def neighbours(point: Any, size: int | None = None) -> Float[Any, "neighbour parameter"]:
    """The point, then a small step up and down each of its first `size` coordinates."""
    steps = _DIFFERENCE * np.eye(len(point))[:size]
    return point + np.vstack([np.zeros(len(point)), steps, -steps])


def jacobian(values: Float[Any, "neighbour *shape"]) -> Float[Any, "*shape parameter"]:
    """Central differences of values at `neighbours`. Compiling exact derivatives would take far longer."""
    half = len(values) // 2
    differences = (values[1 : half + 1] - values[half + 1 :]) / (2 * _DIFFERENCE)
    return differences.transpose(*range(1, values.ndim), 0)


def laplace(log_density: Callable[[Array, Any], Array], data: Any, start: Point) -> Laplace:
    """The normal approximation to `log_density(position, data)`, searched for from `start`."""
    mode, converged, value, information = jax.device_get(_climb(log_density, data, np.asarray(start, float)))
    return Laplace(mode, inverse(information, _WIDEST**-2), bool(converged), float(value), information)


@partial(jax.jit, static_argnums=0)
def _climb(log_density: Callable[[Array, Any], Array], data: Any, start: Array) -> tuple[Any, ...]:
    def around(points: Array, data: Any) -> tuple[Array, Array]:
        return jax.lax.map(lambda point: jax.value_and_grad(log_density)(point, data), points)

    def objective(point: Array) -> Evaluation:
        values, gradients = loop_around(log_density, around)(neighbours(point), data)
        hessian = jacobian(gradients)
        return Evaluation(values[0], gradients[0], -(hessian + hessian.T) / 2)

    search = maximize(
        objective, start, Settings(direction=NEWTON, tolerance=1e-9, max_step=2.0, max_evaluations=120)
    )
    return search.params, search.converged, search.value, search.evaluation.information
