"""Many fits of one objective under `vmap`, with none waiting for the slowest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from popest_jax.inference.directions import Vector
from popest_jax.inference.maximize import Evaluation, Search, Settings, advance, begin

# A quadratic has half its Newton decrement left to rise, and an exponential tail all of it.
_HOPE = 3.0
_LAST_HOPE = 0.05


def maximize_many(
    objective: Callable[[Vector, PyTree], Evaluation],
    settings: Callable[[PyTree], Settings],
    starts: Float[Array, "job parameter"],
    jobs: PyTree,
    count: Int[ArrayLike, ""],
    lanes: int,
    goals: Float[Array, " job"] | None = None,
) -> Search:
    """Climb `objective(params, job)` for the first `count` jobs; the rest are padding and stay blank.

    Only `lanes` fits run side by side, and a lane takes the next job as soon as its own ends. A job is
    given up, unconverged, once its value is plainly going to stay below its goal.
    """
    objective = jax.jit(objective)  # Its trace then serves both the shapes and the loop.
    capacity = len(starts)

    def job_at(index: Any) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[index], jobs)

    like = jax.eval_shape(lambda: objective(starts[0], job_at(0)))

    def fresh(index: Any) -> Search:
        return begin(starts[index], like, settings(job_at(index)))

    def step(search: Search, index: Any) -> Search:
        job = job_at(index)
        search = advance(search, objective(search.trial, job), settings(job))
        if goals is None:
            return search
        is_hopeless = search.value + _HOPE * jnp.abs(search.decrement) + _LAST_HOPE < goals[index]
        return search._replace(done=search.done | is_hopeless)

    first = jnp.arange(lanes)
    running = jax.vmap(fresh)(jnp.minimum(first, capacity - 1))
    # A finished search is kept as one row of numbers, since each array would take a scatter of its own.
    row, unpack = ravel_pytree(fresh(0))

    def turn(state: tuple[Search, Array, Array, Array]) -> tuple[Search, Array, Array, Array]:
        running, held, taken, finished = state
        running = jax.vmap(step)(running, jnp.minimum(held, capacity - 1))
        ended = running.done & (held < count)
        rows = jax.vmap(lambda search: ravel_pytree(search)[0])(running)
        finished = finished.at[jnp.where(ended, held, capacity)].set(rows, mode="drop")
        held = jnp.where(ended, taken + jnp.cumsum(ended) - 1, held)
        starting = jax.vmap(fresh)(jnp.minimum(held, capacity - 1))
        return jax.vmap(optax.tree.where)(ended, starting, running), held, taken + ended.sum(), finished

    state = (running, first, jnp.asarray(lanes, first.dtype), jnp.zeros((capacity, len(row)), row.dtype))
    return jax.vmap(unpack)(jax.lax.while_loop(lambda state: jnp.any(state[1] < count), turn, state)[3])
