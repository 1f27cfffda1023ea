"""The one optimiser loop: an optax direction under a backtracking line search.

Each pass evaluates the objective once, at `state.trial`, whether that is a new step or a shortened one.
So the objective is compiled once, fits under `vmap` never wait for each other's line searches, and the
same `advance` can be driven from the host when the objective is spread over threads or machines.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from popest_jax.inference.directions import FISHER_SCORING, Direction, Mask, Matrix, Vector
from popest_jax.runtime import platform

Scalar = Float[Array, ""]

_SUFFICIENT_RISE = 1e-4
_MOST_BACKTRACKS = 25
# When rounding stops the line search, a point this close (0.003 standard errors) is still the optimum.
_STALLED_DECREMENT = 1e-5
# A quadratic has half its Newton decrement left to rise, and an exponential tail all of it.
_HOPE = 3.0
_LAST_HOPE = 0.05


class Evaluation(NamedTuple):
    """A log-likelihood, its gradient, and the curvature that the direction needs. `extra` is kept as is."""

    value: Scalar
    gradient: Vector
    information: Matrix | None = None
    extra: Any = None


class Settings(eqx.Module):
    """How to climb.

    Attributes:
        free: parameters outside this mask keep their starting value.
        lower: bounds that the parameters may touch.
        tolerance: on the Newton decrement, the squared distance to the optimum in standard errors.
            It has no units, so it serves any sample size or total weight.
        max_step: no parameter moves further in one step.
        goal: the search is given up, unconverged, once its value is plainly going to stay below this.
    """

    direction: Direction = eqx.field(static=True, default=FISHER_SCORING)
    free: Mask | None = None
    lower: Vector | None = None
    tolerance: float = 1e-10
    max_evaluations: int = 200
    max_step: float = 4.0
    goal: Scalar | None = None


class Search(NamedTuple):
    """The best point so far (`params`, `evaluation`) and where the search looks next (`trial`)."""

    params: Vector
    evaluation: Evaluation
    decrement: Scalar
    converged: Bool[Array, ""]
    done: Bool[Array, ""]
    evaluations: Int[Array, ""]
    trial: Vector
    step: Vector
    backtracks: Int[Array, ""]
    memory: Any

    @property
    def value(self) -> Scalar:
        return self.evaluation.value


def begin(start: Vector, like: Evaluation, settings: Settings) -> Search:
    """The state before any evaluation. `like` gives only the shapes of one."""
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
    blank = blank._replace(value=jnp.full_like(blank.value, -jnp.inf))
    no, zero = jnp.array(False), jnp.array(0, jnp.int32)
    memory = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), settings.direction.init(start))
    far = jnp.array(jnp.inf, start.dtype)
    return Search(start, blank, far, no, no, zero, start, jnp.zeros_like(start), zero, memory)


def _direct(
    direction: Direction,
    gradient: Vector,
    memory: Any,
    params: Vector,
    information: Matrix | None,
    free: Mask,
) -> tuple[Vector, Any]:
    def update(gradient: Vector, memory: Any, params: Vector, information: Matrix | None, free: Mask) -> Any:
        return direction.update(gradient, memory, params, information=information, free=free)

    # A batched LAPACK call waits on XLA's own CPU threads, so programs run side by side could deadlock.
    in_turn = platform() == "cpu" and information is not None
    solve = jax.custom_batching.sequential_vmap(update) if in_turn else update
    return solve(gradient, memory, params, information, free)


def advance(search: Search, found: Evaluation, settings: Settings) -> Search:
    """Take in the evaluation at `search.trial`, and choose the next trial."""
    free = jnp.ones(search.trial.shape, bool) if settings.free is None else settings.free
    found = found._replace(gradient=jnp.where(free, found.gradient, 0.0))
    lower = -jnp.inf if settings.lower is None else settings.lower
    free &= (search.trial > lower) | (found.gradient > 0)
    gradient = jnp.where(free, found.gradient, 0.0)
    step, memory = _direct(settings.direction, gradient, search.memory, search.trial, found.information, free)
    decrement = jnp.vdot(gradient, step)

    moved = search.trial - search.params
    expected = jnp.vdot(search.evaluation.gradient, moved)
    rise = found.value - search.value
    # Near the optimum the rise drowns in the value's rounding error, while the slope still tells.
    rounding = 64 * jnp.finfo(found.value.dtype).eps * (1 + jnp.abs(found.value))
    slope_rise = (expected + jnp.vdot(found.gradient, moved)) / 2
    rise = jnp.where(jnp.abs(rise) < jnp.maximum(rounding, 1e-7), slope_rise, rise)
    accept = jnp.isfinite(found.value) & jnp.isfinite(decrement) & (rise >= _SUFFICIENT_RISE * expected)

    # The top of the parabola through what is known along the line.
    shrink = jnp.clip(jnp.nan_to_num(expected / (2 * (expected - rise))), 0.1, 0.5).astype(step.dtype)
    capped = step * jnp.minimum(1.0, settings.max_step / jnp.max(jnp.abs(step), initial=1e-30))
    params, evaluation, decrement, step, memory = optax.tree.where(
        accept,
        (search.trial, found, decrement, capped, memory),
        (search.params, search.evaluation, search.decrement, shrink * search.step, search.memory),
    )
    trial = jnp.maximum(params + step, lower)
    backtracks = jnp.where(accept, 0, search.backtracks + 1)
    stalled = (backtracks >= _MOST_BACKTRACKS) | jnp.all(trial == params)
    # NaN fails both comparisons, and so is never taken for convergence.
    converged = (jnp.abs(decrement) < settings.tolerance) | (
        stalled & (jnp.abs(decrement) < _STALLED_DECREMENT)
    )
    evaluations = search.evaluations + 1
    done = converged | stalled | (evaluations >= settings.max_evaluations)
    if settings.goal is not None:
        done |= evaluation.value + _HOPE * jnp.abs(decrement) + _LAST_HOPE < settings.goal
    return Search(
        params, evaluation, decrement, converged, done, evaluations, trial, step, backtracks, memory
    )


def maximize(
    objective: Callable[[Vector], Evaluation], start: Vector, settings: Settings, skip: ArrayLike = False
) -> Search:
    """Climb from `start`, under the caller's `jit` and `vmap`. Always check `converged`.

    Where `skip` is true nothing is evaluated, so padding in a batch never holds the others back.
    """
    objective = jax.jit(objective)  # Its trace then serves both the shapes and the loop.
    search = begin(start, jax.eval_shape(objective, start), settings)._replace(done=jnp.asarray(skip))
    return jax.lax.while_loop(
        lambda search: ~search.done, lambda search: advance(search, objective(search.trial), settings), search
    )


_advance_compiled = jax.jit(advance)


def maximize_on_host(objective: Callable[[Vector], Evaluation], start: Vector, settings: Settings) -> Search:
    """The same climb for an objective that JAX cannot trace, such as a sum over remote partitions."""
    found = jax.tree.map(jnp.asarray, objective(start))
    search = _advance_compiled(begin(jnp.asarray(start), found, settings), found, settings)
    while not search.done:
        search = _advance_compiled(search, jax.tree.map(jnp.asarray, objective(search.trial)), settings)
    return search


def with_gradient(log_likelihood: Callable[[Vector], Scalar]) -> Callable[[Vector], Evaluation]:
    """The objective for `LBFGS`."""
    return lambda params: Evaluation(*jax.value_and_grad(log_likelihood)(params))


def with_hessian(log_likelihood: Callable[[Vector], Scalar]) -> Callable[[Vector], Evaluation]:
    """The objective for `NEWTON`."""

    def gradient(params: Vector) -> tuple[Vector, tuple[Scalar, Vector]]:
        value, slope = jax.value_and_grad(log_likelihood)(params)
        return slope, (value, slope)

    def objective(params: Vector) -> Evaluation:
        hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(params)
        return Evaluation(value, slope, -hessian)

    return objective
