"""The scaled forward, backward and Viterbi recursions, over stretches that lie end to end in lanes.

A slot is one step of one lane. Slots are numbered lane after lane.
"""

import operator
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from popest_jax.register.models.base import LOG_ZERO, log
from popest_jax.register.solvers.tables import take

Moves = Float[Array, "move state state #class"]
Emissions = Float[Array, "emission state class"]
BySlot = Float[Array, "step lane state class"]


class Lanes(NamedTuple):
    """Each slot's stretch, numbered from 1, its rows of the two tables, and the state before a stretch."""

    stretch: Int[ArrayLike, "lane step"]
    move: Int[ArrayLike, "lane step"]
    emission: Int[ArrayLike, "lane step"]
    origin: Int[ArrayLike, "lane step"]

    def by_step(
        self,
    ) -> tuple[Array, Array, Bool[Array, "step lane 1 1"], Bool[Array, "step lane 1 1"], Array]:
        """The rows of the tables, where stretches start and end, and from which state."""
        stretch, move, emission, origin = map(jnp.transpose, self)
        change, edge = stretch[1:] != stretch[:-1], jnp.ones_like(stretch[:1], bool)
        starts, ends = (jnp.concatenate(parts)[..., None, None] for parts in ([edge, change], [change, edge]))
        return move, emission, starts, ends, origin[..., None, None]

    def totals(self, values: Float[Array, "step lane class"]) -> Float[Array, "stretch class"]:
        blank = jnp.zeros((jnp.size(self.stretch) + 1, values.shape[-1]), values.dtype)
        return blank.at[jnp.transpose(self.stretch)].add(values, mode="promise_in_bounds")


class Smoothed(NamedTuple):
    """Given its whole stretch, a slot's move from a to b has the chance before[a] move[a, b] emission[b]
    later[b]. `filtered` is the state after it, given only the past."""

    before: BySlot
    later: BySlot
    filtered: BySlot
    log_scale: Float[Array, "step lane class"]
    totals: Float[Array, "stretch class"]


def _sum(values: Array, axis: int) -> Array:
    # Written out, a sum over a few states fuses with its neighbours, which a reduction does not.
    return reduce(
        operator.add, (jax.lax.index_in_dim(values, k, axis, False) for k in range(values.shape[axis]))
    )


def _rescaled(weights: Array) -> tuple[Array, Array]:
    """Weights that add up to 1, and their former sum.

    The sum is a constant to differentiation, so the weights carry every derivative. That is exact, and never
    squares a tiny normaliser.
    """
    scale = jax.lax.stop_gradient(_sum(weights, -2))
    possible = scale > jnp.finfo(scale.dtype).tiny
    return jnp.where(possible[:, None], weights / jnp.where(possible, scale, 1.0)[:, None], 1.0), scale


def smooth(moves: Moves, emissions: Emissions, lanes: Lanes) -> Smoothed:
    move, emission, starts, ends, origin = lanes.by_step()
    ones = jnp.ones((move.shape[1], *emissions.shape[1:]), emissions.dtype)
    origin = origin == jnp.arange(emissions.shape[1])[:, None]

    def ahead(before: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        move, emission, starts, origin = inputs
        before = jnp.where(starts, origin, before)
        after, scale = _rescaled(_sum(before[:, :, None] * take(moves, move), 1) * take(emissions, emission))
        return after, (after, scale)

    def back(later: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        move, emission, ends = inputs
        later = jnp.where(ends, 1.0, later)
        return _rescaled(_sum(take(moves, move) * (take(emissions, emission) * later)[:, None], 2))[0], later

    filtered, scale = jax.lax.scan(ahead, ones, (move, emission, starts, origin))[1]
    later = jax.lax.scan(back, ones, (move, emission, ends), reverse=True)[1]
    before = jnp.where(starts, origin, jnp.roll(filtered, 1, axis=0))
    overlap = _sum(filtered * later, -2)
    size = jax.lax.stop_gradient(overlap)
    possible = scale * size > jnp.finfo(scale.dtype).tiny
    one = jnp.where(possible, overlap / jnp.where(possible, size, 1.0), 1.0)
    later = later * (jnp.where(possible, 1 / (scale * size), 0.0) / one)[:, :, None]
    # At a stretch's end the overlap is the sum of `filtered`, whose value is 1 and whose derivatives count.
    drift = jnp.log(jnp.where(ends[..., 0], overlap, 1.0))
    return Smoothed(before, later, filtered, log(scale), lanes.totals(log(scale) + drift))


@jax.custom_jvp
def stretch_totals(moves: Moves, emissions: Emissions, lanes: Lanes) -> Float[Array, "stretch class"]:
    """The log-likelihood of each stretch in each class."""
    return smooth(moves, emissions, lanes).totals


@stretch_totals.defjvp
def _stretch_totals_jvp(
    primals: tuple[Moves, Emissions, Lanes], tangents: tuple[Moves, Emissions, Lanes]
) -> tuple[Array, Array]:
    # The likelihood is linear in each step's two tables, with the forward and backward weights as slopes.
    (moves, emissions, lanes), found = primals, smooth(*primals)
    move, emission = lanes.by_step()[:2]
    arriving = _sum(found.before[:, :, :, None] * take(moves, move), 2) * found.later
    onward, by_move = (
        take(emissions, emission) * found.later,
        [take(one, move) for one in jnp.unstack(tangents[0], axis=-1)],
    )
    # Class by class, the pairs of states of all classes are never held at once.
    through_moves = [
        (found.before[:, :, :, None, c] * onward[:, :, None, :, c] * by_move[c % len(by_move)]).sum(
            axis=(2, 3)
        )
        for c in range(onward.shape[-1])
    ]
    slopes = jnp.stack(through_moves, axis=-1) + (arriving * take(tangents[1], emission)).sum(axis=2)
    return found.totals, lanes.totals(slopes)


def best_paths(
    moves: Moves, emissions: Emissions, lanes: Lanes
) -> tuple[Int[Array, "step lane class"], Float[Array, "stretch class"]]:
    """The most likely states in each stretch and class, and their log-probability."""
    move, emission, starts, ends, origin = lanes.by_step()
    moves, emissions = log(moves), log(emissions)
    origin = jnp.where(origin == jnp.arange(emissions.shape[1])[:, None], 0.0, LOG_ZERO)

    def ahead(best: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        move, emission, starts, origin = inputs
        options = jnp.where(starts, origin, best)[:, :, None] + take(moves, move)
        best = options.max(axis=1) + take(emissions, emission)
        return best, (best, options.argmax(axis=1))

    blank = jnp.zeros((move.shape[1], *emissions.shape[1:]), emissions.dtype)
    best, origins = jax.lax.scan(ahead, blank, (move, emission, starts, origin))[1]

    def back(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        origins, final, is_last = inputs
        state = jnp.where(is_last, final, state)
        return jnp.take_along_axis(origins, state[:, None], axis=1)[:, 0], state

    finals = best.argmax(axis=2)
    paths = jax.lax.scan(back, finals[0], (origins, finals, ends[..., 0]), reverse=True)[1]
    return paths, lanes.totals(jnp.where(ends[..., 0], best.max(axis=2), 0.0))
