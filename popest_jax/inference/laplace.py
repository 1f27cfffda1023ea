"""The mode of a log density and the curvature there, from its gradient alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from popest_jax.inference.directions import NEWTON
from popest_jax.inference.maximize import Evaluation, Settings, maximize_on_host

Point = Float[np.ndarray, " parameter"]
Square = Float[np.ndarray, "parameter parameter"]

_DIFFERENCE = 1e-5


class Laplace(NamedTuple):
    mode: Point
    covariance: Square
    converged: bool


def curvature(gradient: Callable[[Point], Any], point: Point) -> Square:
    """Minus the Hessian, by central differences: compiling the exact one would take far longer."""
    steps = _DIFFERENCE * np.eye(len(point))
    rows = np.array([np.subtract(gradient(point - step), gradient(point + step)) for step in steps])
    return (rows + rows.T) / (4 * _DIFFERENCE)


def covariance_from(information: Square, widest: float = 10.0) -> Square:
    """The inverse, with no standard deviation above `widest` where the density is flat or curves upwards."""
    values, vectors = np.linalg.eigh(np.nan_to_num(information, posinf=0.0, neginf=0.0))
    return (vectors / np.maximum(np.abs(values), widest**-2)) @ vectors.T


def laplace(log_density: Callable[[Array, Any], Array], data: Any, start: Point) -> Laplace:
    """The normal approximation to `log_density(position, data)`, searched for from `start`."""
    evaluate = partial(_value_and_gradient, log_density, data)

    def objective(point: Any) -> Evaluation:
        point = np.asarray(point)
        information: Any = curvature(lambda nearby: evaluate(nearby)[1], point)
        return Evaluation(*evaluate(point), information=information)

    begin: Any = np.asarray(start, float)
    search = maximize_on_host(objective, begin, Settings(direction=NEWTON, tolerance=1e-6))
    covariance = covariance_from(np.asarray(search.evaluation.information))
    return Laplace(np.asarray(search.params), covariance, bool(search.converged))


@partial(jax.jit, static_argnums=0)
def _value_and_gradient(
    log_density: Callable[[Array, Any], Array], data: Any, point: Point
) -> tuple[Array, Array]:
    return jax.value_and_grad(log_density)(point, data)
