"""Many fits of one objective under `vmap`, with none waiting for the slowest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from popest_jax.inference.directions import Vector
from popest_jax.inference.maximize import Evaluation, Search, Settings, advance, begin


def maximize_many(
    objective: Callable[[Vector, PyTree], Evaluation],
    settings: Callable[[PyTree], Settings],
    starts: Float[Array, "job parameter"],
    jobs: PyTree,
    count: Int[ArrayLike, ""],
    lanes: int,
) -> Search:
    """Climb `objective(params, job)` for the first `count` jobs; the rest are padding and stay blank.

    Only `lanes` fits run side by side, and a lane takes the next job as soon as its own ends.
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
        return advance(search, objective(search.trial, job), settings(job))

    def turn(state: tuple[Search, Array, Array, Search]) -> tuple[Search, Array, Array, Search]:
        running, held, taken, finished = state
        running = jax.vmap(step)(running, jnp.minimum(held, capacity - 1))
        ended = running.done & (held < count)
        row = jnp.where(ended, held, capacity)
        finished = jax.tree.map(lambda all_, new: all_.at[row].set(new, mode="drop"), finished, running)
        held = jnp.where(ended, taken + jnp.cumsum(ended) - 1, held)
        starting = jax.vmap(fresh)(jnp.minimum(held, capacity - 1))
        return jax.vmap(optax.tree.where)(ended, starting, running), held, taken + ended.sum(), finished

    first = jnp.arange(lanes)
    running = jax.vmap(fresh)(jnp.minimum(first, capacity - 1))
    blank = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape[1:]), leaf.dtype), running)
    state = (running, first, jnp.asarray(lanes, first.dtype), blank)
    return jax.lax.while_loop(lambda state: jnp.any(state[1] < count), turn, state)[3]
