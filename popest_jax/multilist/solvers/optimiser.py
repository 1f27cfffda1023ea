"""Many fits of one objective in one program, with none waiting for the slowest."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from popest_jax.inference.directions import Vector
from popest_jax.inference.maximize import Evaluation, Search, Settings, advance, begin
from popest_jax.runtime import platform


def maximize_many(
    objective: Callable[[Vector, PyTree], Evaluation],
    settings: Callable[[PyTree], Settings],
    starts: Float[Array, "job parameter"],
    jobs: PyTree,
    count: Int[ArrayLike, ""],
    lanes: int,
) -> Search:
    """Maximise `objective(params, job)` for the first `count` jobs; the rest are padding and stay blank.

    Only `lanes` fits run side by side, and a lane takes the next job as soon as its own ends. One lane needs
    no `vmap`, and so is quicker to compile and, on a CPU, to run all but the smallest objectives.
    """
    objective = jax.jit(objective)  # Its trace then serves both the shapes and the loop.
    capacity = len(starts)

    def job_at(index: Any) -> PyTree:
        return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False), jobs)

    like = jax.eval_shape(lambda: objective(starts[0], job_at(0)))

    def fresh(index: Any) -> Search:
        return begin(starts[index], like, settings(job_at(index)))

    def step(search: Search, index: Any) -> Search:
        job = job_at(index)
        return advance(search, objective(search.trial, job), settings(job))

    # A finished search is kept as one row of numbers, since each array would take a scatter of its own.
    row, unpack = ravel_pytree(fresh(0))
    blank = jnp.zeros((capacity, len(row)), row.dtype)

    def fit_one(index: Array, finished: Array) -> Array:
        search = jax.lax.while_loop(lambda at: ~at.done, lambda at: step(at, index), fresh(index))
        return jax.lax.dynamic_update_index_in_dim(finished, ravel_pytree(search)[0], index, 0)

    if lanes == 1:
        return jax.vmap(unpack)(jax.lax.fori_loop(0, count, fit_one, blank))

    def turn(state: tuple[Search, Array, Array, Array]) -> tuple[Search, Array, Array, Array]:
        running, held, taken, finished = state
        running = jax.vmap(step)(running, jnp.minimum(held, capacity - 1))
        ended = running.done & (held < count)
        rows = jax.vmap(lambda search: ravel_pytree(search)[0])(running)
        finished = finished.at[jnp.where(ended, held, capacity)].set(rows, mode="drop")
        held = jnp.where(ended, taken + jnp.cumsum(ended) - 1, held)
        starting = jax.vmap(fresh)(jnp.minimum(held, capacity - 1))
        return jax.vmap(optax.tree.where)(ended, starting, running), held, taken + ended.sum(), finished

    first = jnp.arange(lanes)
    state = (jax.vmap(fresh)(jnp.minimum(first, capacity - 1)), first, jnp.asarray(lanes, first.dtype), blank)
    return jax.vmap(unpack)(jax.lax.while_loop(lambda state: jnp.any(state[1] < count), turn, state)[3])


def run_padded(program: Callable[..., PyTree], model: PyTree, lanes: int, capacity: int, jobs: PyTree) -> Any:
    """`program(model, jobs, count, lanes)`, with the jobs padded so that any number share one compilation."""
    count = len(jobs.start)

    def padded(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.zeros((capacity - count, *values.shape[1:]), values.dtype)])

    ends = _compiled(program, platform())(model, jax.tree.map(padded, jobs), count, lanes)
    return jax.tree.map(lambda part: np.array(np.asarray(part)[:count]), ends)


@functools.cache
def _compiled(program: Callable[..., PyTree], device: str) -> Callable[..., PyTree]:
    # The arrays are small and the cores already busy. Higher levels unroll short loops, which are then not
    # vectorised: this one both compiles and runs faster.
    options = {"xla_backend_optimization_level": 1, "xla_cpu_multi_thread_eigen": False}
    return jax.jit(program, static_argnames="lanes", compiler_options=options if device == "cpu" else None)
