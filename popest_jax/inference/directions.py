"""Ascent directions, as optax transformations of the log-likelihood's gradient.

Each `update` takes the `information` matrix, if the objective gives one, and the mask of `free` parameters.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

Vector = Float[Array, " parameter"]
Matrix = Float[Array, "parameter parameter"]
Mask = Bool[Array, " parameter"]
Direction = optax.GradientTransformationExtraArgs


def _direction(init: Callable[..., Any], update: Callable[..., Any]) -> Direction:
    # optax's protocol cannot say that an update needs certain extra arguments.
    return Direction(init, cast(optax.TransformUpdateExtraArgsFn, update))


def _equilibrated(information: Matrix, free: Mask) -> tuple[Matrix, Vector]:
    """The information scaled to a unit diagonal, with the identity in place of held parameters."""
    diagonal = jnp.abs(jnp.diagonal(information))
    scale = jnp.where(free, jax.lax.rsqrt(jnp.where(diagonal > 1e-30, diagonal, 1.0)), 0.0)
    scaled = jnp.where(free[:, None] & free[None, :], information * scale[:, None] * scale[None, :], 0.0)
    return scaled + jnp.diag(jnp.where(free & (diagonal > 1e-30), 0.0, 1.0)), scale


def _floor(matrix: Matrix) -> float:
    # Keeps a step finite along a direction that the data cannot determine.
    return float(jnp.finfo(matrix.dtype).eps) ** 0.7


def _cholesky(information: Matrix, free: Mask) -> tuple[Matrix, Vector]:
    scaled, scale = _equilibrated(information, free)
    return jnp.linalg.cholesky(scaled + _floor(scaled) * jnp.eye(len(scale), dtype=scaled.dtype)), scale


def _damped_cholesky(information: Matrix, free: Mask) -> tuple[Matrix, Vector]:
    """The factor of a matrix that may not be positive, with a ridge added until it is."""
    scaled, scale = _equilibrated(information, free)
    identity = jnp.eye(len(scale), dtype=scaled.dtype)

    def attempt(state: tuple[Array, Matrix]) -> tuple[Array, Matrix]:
        return jnp.maximum(10 * state[0], 1e-7), jnp.linalg.cholesky(scaled + state[0] * identity)

    def has_failed(state: tuple[Array, Matrix]) -> Array:
        return jnp.isnan(state[1][-1, -1]) & (state[0] < 1e6)

    first = attempt((jnp.asarray(_floor(scaled), scaled.dtype), scaled))
    return jax.lax.while_loop(has_failed, attempt, first)[1], scale


def scoring(factorise: Callable[[Matrix, Mask], tuple[Matrix, Vector]]) -> Direction:
    """Solve against the information matrix, by its Cholesky factor."""

    def update(
        gradient: Vector, state: Any, params: Any = None, *, information: Matrix, free: Mask
    ) -> tuple[Vector, Any]:
        factor, scale = factorise(information, free)
        return scale * cho_solve((factor, True), scale * gradient), state

    return _direction(optax.init_empty_state, update)


def newton() -> Direction:
    """Solve against minus the Hessian, with negative curvature reversed so that each step climbs."""

    def update(
        gradient: Vector, state: Any, params: Any = None, *, information: Matrix, free: Mask
    ) -> tuple[Vector, Any]:
        scaled, scale = _equilibrated(information, free)
        values, vectors = jnp.linalg.eigh(scaled)
        along = vectors.T @ (scale * gradient) / jnp.maximum(jnp.abs(values), _floor(scaled))
        return scale * (vectors @ along), state

    return _direction(optax.init_empty_state, update)


def lbfgs(memory: int = 20) -> Direction:
    """L-BFGS. An information matrix, which must then be the same at every step, preconditions it."""
    inner = optax.scale_by_lbfgs(memory, scale_init_precond=True)

    def plain(gradient: Vector, state: Any, position: Vector) -> tuple[Vector, Any]:
        # A pair of steps with negative curvature would spoil the estimate of the Hessian: start afresh.
        convex = jnp.vdot(position - state.params, -gradient - state.updates) > 0
        state = optax.tree.where(convex, state, inner.init(position))
        step, new_state = inner.update(-gradient, state, position)
        return jnp.where(state.count == 0, gradient, -cast(Vector, step)), new_state

    def update(
        gradient: Vector, state: Any, params: Vector, *, information: Matrix | None, free: Mask
    ) -> tuple[Vector, Any]:
        if information is None:
            return plain(gradient, state, params)
        factor, scale = _cholesky(information, free)
        position = factor.T @ jnp.where(free, params / jnp.where(free, scale, 1.0), 0.0)
        step, state = plain(solve_triangular(factor, scale * gradient, lower=True), state, position)
        return scale * solve_triangular(factor, step, lower=True, trans=1), state

    return _direction(inner.init, update)


FISHER_SCORING = scoring(_cholesky)
# For minus a Hessian. Far quicker than NEWTON, which is the surer near a saddle.
DAMPED_NEWTON = scoring(_damped_cholesky)
NEWTON = newton()
LBFGS = lbfgs()
