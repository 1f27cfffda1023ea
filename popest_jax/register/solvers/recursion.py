"""The scaled forward, backward and Viterbi recursions, over stretches that lie end to end in lanes.

A slot is one step of one lane. Slots are numbered lane after lane.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

# Finite, so that no derivative meets zero times infinity.
LOG_ZERO = -1e30

Matrices = Float[Array, "symbol class state state"]


class Lanes(NamedTuple):
    """Each slot's stretch, numbered from 1, and its step among the distinct `Matrices`.

    Every stretch starts from state 0.
    """

    stretch: Int[Array, "lane step"]
    symbol: Int[Array, "lane step"]

    def edges(self) -> tuple[Bool[Array, "step lane 1 1"], Bool[Array, "step lane 1 1"]]:
        """Where stretches start, and where they end."""
        stretch = self.stretch.T[..., None, None]
        change, edge = stretch[1:] != stretch[:-1], jnp.ones_like(stretch[:1], bool)
        return jnp.concatenate([edge, change]), jnp.concatenate([change, edge])

    def totals(self, values: Float[Array, "step lane class"]) -> Float[Array, "stretch class"]:
        blank = jnp.zeros((self.stretch.size + 1, values.shape[-1]), values.dtype)
        return blank.at[self.stretch.T].add(values, mode="promise_in_bounds")


class Smoothed(NamedTuple):
    """For each slot: the states before and after it given its whole stretch, and the state given the past."""

    pairs: Float[Array, "step lane class state state"]
    filtered: Float[Array, "step lane class state"]
    log_scale: Float[Array, "step lane class"]
    totals: Float[Array, "stretch class"]


def take(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="promise_in_bounds")


def dot(left: ArrayLike, right: ArrayLike) -> Array:
    # An accelerator's default precision is too coarse for a likelihood.
    return jnp.tensordot(left, right, 1, precision="highest")


def _sum(values: Array, axis: int) -> Array:
    # Written out, a sum over a few states fuses with its neighbours, which a reduction does not.
    return sum(jax.lax.index_in_dim(values, state, axis, False) for state in range(values.shape[axis]))  # pyright: ignore


def _rescaled(weights: Array) -> tuple[Array, Array]:
    """Weights that add up to 1, and their former sum.

    The sum is a constant to differentiation, so the weights carry every derivative. That is exact, and never
    squares a tiny normaliser.
    """
    scale = jax.lax.stop_gradient(_sum(weights, -1))
    possible = scale > jnp.finfo(scale.dtype).tiny
    return jnp.where(possible[..., None], weights / jnp.where(possible, scale, 1.0)[..., None], 1.0), scale


def smooth(log_matrices: Matrices, lanes: Lanes) -> Smoothed:
    matrices, (starts, ends) = jnp.exp(log_matrices), lanes.edges()
    ones = jnp.ones((len(lanes.symbol), *matrices.shape[1:3]), matrices.dtype)
    origin = jnp.arange(matrices.shape[-1]) == 0

    def ahead(before: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        before = jnp.where(inputs[1], origin, before)
        after, scale = _rescaled(_sum(before[..., None] * take(matrices, inputs[0]), -2))
        return after, (after, scale)

    def back(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        later = jnp.where(inputs[1], 1.0, later)
        return _rescaled(_sum(take(matrices, inputs[0]) * later[..., None, :], -1))[0], later

    filtered, scale = jax.lax.scan(ahead, ones, (lanes.symbol.T, starts))[1]
    later = jax.lax.scan(back, ones, (lanes.symbol.T, ends), reverse=True)[1]
    before = jnp.where(starts, origin, jnp.roll(filtered, 1, axis=0))
    # The normaliser of the pairs, without forming them twice.
    overlap = _sum(filtered * later, -1)
    size = jax.lax.stop_gradient(overlap)
    possible = scale * size > jnp.finfo(scale.dtype).tiny
    one = jnp.where(possible, overlap / jnp.where(possible, size, 1.0), 1.0)
    later = later * (jnp.where(possible, 1 / (scale * size), 0.0) / one)[..., None]
    pairs = before[..., None] * take(matrices, lanes.symbol.T) * later[..., None, :]
    log_scale = jnp.where(scale > jnp.finfo(scale.dtype).tiny, jnp.log(scale), LOG_ZERO)
    # At a stretch's end the overlap is the sum of `filtered`, whose value is 1 and whose derivatives count.
    drift = jnp.where(ends[..., 0], jnp.log(jnp.where(ends[..., 0], overlap, 1.0)), 0.0)
    return Smoothed(pairs, filtered, log_scale, lanes.totals(log_scale + drift))


@jax.custom_jvp
def stretch_totals(log_matrices: Matrices, lanes: Lanes) -> Float[Array, "stretch class"]:
    """The log-likelihood of each stretch in each class."""
    return smooth(log_matrices, lanes).totals


@stretch_totals.defjvp
def _stretch_totals_jvp(
    primals: tuple[Matrices, Lanes], tangents: tuple[Matrices, Lanes]
) -> tuple[Array, Array]:
    # Fisher's identity: the slope in a step's log-probability is the chance that the step was taken.
    found, lanes = smooth(*primals), primals[1]
    return found.totals, lanes.totals((found.pairs * take(tangents[0], lanes.symbol.T)).sum(axis=(-2, -1)))


def best_paths(
    log_matrices: Matrices, lanes: Lanes
) -> tuple[Int[Array, "step lane class"], Float[Array, "stretch class"]]:
    """The most likely states in each stretch and class, and their log-probability."""
    starts, ends = lanes.edges()
    origin = jnp.where(jnp.arange(log_matrices.shape[-1]) == 0, 0.0, LOG_ZERO)

    def ahead(best: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        options = jnp.where(inputs[1], origin, best)[..., None] + take(log_matrices, inputs[0])
        return options.max(axis=-2), (options.max(axis=-2), options.argmax(axis=-2))

    blank = jnp.zeros((len(lanes.symbol), *log_matrices.shape[1:3]), log_matrices.dtype)
    best, origins = jax.lax.scan(ahead, blank, (lanes.symbol.T, starts))[1]

    def back(state: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        origins, final, is_last = inputs
        state = jnp.where(is_last, final, state)
        return jnp.take_along_axis(origins, state[..., None], axis=-1)[..., 0], state

    finals = best.argmax(axis=-1)
    paths = jax.lax.scan(back, finals[0], (origins, finals, ends[..., 0]), reverse=True)[1]
    return paths, lanes.totals(jnp.where(ends[..., 0], best.max(axis=-1), 0.0))
