"""The scaled forward, backward and Viterbi recursions, over stretches that lie end to end in lanes.

A slot is one step of one lane. Slots are numbered lane after lane. The lanes are the last axis of every array
here, since states and classes are too few to fill a processor's vectors.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from popest_jax.register.models.base import LOG_ZERO, log, once, total
from popest_jax.register.solvers.tables import take

Moves = Float[Array, "move state state #class"]
Emissions = Float[Array, "emission state class"]
BySlot = Float[Array, "step state class lane"]


def _lanes_last(values: Float[Array, "step lane *cell"]) -> Float[Array, "step *cell lane"]:
    # The compiler transposes well only three axes, with nothing fused into them.
    steps, lanes, *cell = values.shape
    flat = once(values.reshape(steps, lanes, math.prod(cell)))
    return once(once(flat.swapaxes(1, 2)).reshape(steps, *cell, lanes))


class Slots(NamedTuple):
    """Each slot's entries of the two tables, whether a stretch starts or ends there, and from what state."""

    moves: Float[Array, "step state state #class lane"]
    emissions: BySlot
    starts: Bool[Array, "step 1 1 lane"]
    ends: Bool[Array, "step 1 1 lane"]
    origin: Bool[Array, "step state 1 lane"]


class Lanes(NamedTuple):
    """Each slot's stretch, numbered from 1, its rows of the two tables, and the state before a stretch."""

    stretch: Int[ArrayLike, "lane step"]
    move: Int[ArrayLike, "lane step"]
    emission: Int[ArrayLike, "lane step"]
    origin: Int[ArrayLike, "lane step"]

    def slots(self, moves: Moves, emissions: Emissions) -> Slots:
        """The two tables, looked up for every slot."""
        stretch, move, emission, origin = map(jnp.transpose, self)
        change, edge = stretch[1:] != stretch[:-1], jnp.ones_like(stretch[:1], bool)
        return Slots(
            _lanes_last(take(moves, move)),
            _lanes_last(take(emissions, emission)),
            jnp.concatenate([edge, change])[:, None, None],
            jnp.concatenate([change, edge])[:, None, None],
            origin[:, None, None] == jnp.arange(emissions.shape[1])[:, None, None],
        )

    def totals(self, values: Float[Array, "step class lane"]) -> Float[Array, "stretch class"]:
        """The sum of the values in each stretch."""
        blank = jnp.zeros((jnp.size(self.stretch) + 1, values.shape[1]), values.dtype)
        return blank.at[jnp.transpose(self.stretch)].add(values.swapaxes(1, 2), mode="promise_in_bounds")


class Smoothed(NamedTuple):
    """Given its whole stretch, a slot's move from a to b has the chance before[a] move[a, b] emission[b]
    later[b]. Given only the past, the state is `arriving` after the move and `filtered` after the emission,
    and `scale` is the chance of the slot's record."""

    slots: Slots
    before: BySlot
    arriving: BySlot
    later: BySlot
    filtered: BySlot
    scale: Float[Array, "step class lane"]
    totals: Float[Array, "stretch class"]


def _inverse_sum(weights: Float[Array, "*step state class lane"]) -> Float[Array, "*step 1 class lane"]:
    """What makes the weights add up to 1, or 0 if they are all impossible.

    It is a constant to differentiation, so the weights carry every derivative. That is exact, and never
    squares a tiny normaliser.
    """
    size = jnp.expand_dims(total(jax.lax.stop_gradient(weights), -3), -3)
    return jnp.where(size > jnp.finfo(size.dtype).tiny, 1 / size, 0.0)


def smooth(moves: Moves, emissions: Emissions, lanes: Lanes) -> Smoothed:
    """The forward and the backward recursion."""
    slots = lanes.slots(moves, emissions)

    def ahead(weights: Array, slot: Slots) -> tuple[Array, Array]:
        before = jnp.where(slot.starts, slot.origin, weights * _inverse_sum(weights))
        arriving = total(before[:, None] * slot.moves, 0)
        return arriving * slot.emissions, arriving

    def back(later: Array, slot: Slots) -> tuple[Array, Array]:
        later = jnp.where(slot.ends, 1.0, later * _inverse_sum(later))
        return total(slot.moves * (slot.emissions * later), 1), later

    ones = jnp.ones_like(slots.emissions[0])
    arriving = jax.lax.scan(ahead, ones, slots)[1]
    later = jax.lax.scan(back, ones, slots, reverse=True)[1]
    weights = arriving * slots.emissions
    filtered = weights * _inverse_sum(weights)
    before = jnp.where(slots.starts, slots.origin, jnp.roll(filtered, 1, axis=0))
    inverse = _inverse_sum(weights * later)
    one = jnp.where(inverse > 0, total(weights * later, 1)[:, None] * inverse, 1.0)
    # Within a stretch the scales are constants, so the last one carries all its derivatives.
    scale = total(weights, 1)
    scale = jnp.where(slots.ends[:, 0], scale, jax.lax.stop_gradient(scale))
    later *= inverse / one
    return Smoothed(slots, before, arriving, later, filtered, scale, lanes.totals(log(scale)))


@jax.custom_jvp
def stretch_totals(moves: Moves, emissions: Emissions, lanes: Lanes) -> Float[Array, "stretch class"]:
    """The log-likelihood of each stretch in each class."""
    return smooth(moves, emissions, lanes).totals


@stretch_totals.defjvp
def _stretch_totals_jvp(
    primals: tuple[Moves, Emissions, Lanes], tangents: tuple[Moves, Emissions, Lanes]
) -> tuple[Array, Array]:
    # The likelihood is linear in each step's two tables, with the forward and backward weights as slopes.
    lanes, (slots, before, arriving, later, *_, totals) = primals[2], smooth(*primals)
    change = lanes.slots(*tangents[:2])
    onward, by_move = slots.emissions * later, jnp.unstack(change.moves, axis=3)
    # Class by class, the pairs of states of all classes are never held at once.
    through_moves = [
        (before[:, :, None, c] * onward[:, None, :, c] * by_move[c % len(by_move)]).sum(axis=(1, 2))
        for c in range(later.shape[2])
    ]
    slopes = jnp.stack(through_moves, axis=1) + (arriving * later * change.emissions).sum(axis=1)
    return totals, lanes.totals(slopes)


def best_paths(
    moves: Moves, emissions: Emissions, lanes: Lanes
) -> tuple[Int[Array, "step class lane"], Float[Array, "stretch class"]]:
    """The most likely states in each stretch and class, and their log-probability."""
    slots = lanes.slots(log(moves), log(emissions))

    def ahead(best: Array, slot: Slots) -> tuple[Array, tuple[Array, Array]]:
        options = jnp.where(slot.starts, jnp.where(slot.origin, 0.0, LOG_ZERO), best)[:, None] + slot.moves
        best = options.max(axis=0) + slot.emissions
        return best, (best, options.argmax(axis=0))

    best, origins = jax.lax.scan(ahead, jnp.zeros_like(slots.emissions[0]), slots)[1]

    def back(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        origins, final, is_last = inputs
        state = jnp.where(is_last, final, state)
        return jnp.take_along_axis(origins, state[None], axis=0)[0], state

    finals, ends = best.argmax(axis=1), slots.ends[:, 0]
    paths = jax.lax.scan(back, finals[0], (origins, finals, ends), reverse=True)[1]
    return paths, lanes.totals(jnp.where(ends, best.max(axis=1), 0.0))
