"""One step of the chain in time, as a weighted sum of triangular solves over the subset lattice.

Complex numbers are pairs of real arrays, which XLA vectorises better. The last axis of a slope runs over
the parameters.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Int

Pair = tuple[Array, Array]
Parents = Int[np.ndarray, "cell parent"]

MOST_STEPS = 16

_ROOT = np.zeros((1, 0), int)
# A dense product between two levels beats gathering rows, up to this many entries for each number in a row.
_DENSE_ENTRIES = 100
_MOST_GATHERED = 1 << 22
_MOST_SOLVED = 1 << 21


class Quadrature(NamedTuple):
    """A function of Q as the real part of the sum of `weights * inverse(nodes - Q)`."""

    nodes: Complex[np.ndarray, " node"]
    weights: Complex[np.ndarray, " node"]


class Link(NamedTuple):
    """The flows into the cells of one level, from their parents in the level before."""

    flows: Float[Array, "cell parent"]
    slopes: Float[Array, "cell parent parameter"] | None


class Generator(NamedTuple):
    """A triangular Q, with a link for each level after the first. The empty set fills at rate `arrival`."""

    exits: Float[Array, " cell"]
    exit_slopes: Float[Array, "cell parameter"] | None
    links: Sequence[Link]
    arrival: Float[ArrayLike, ""]


class Mass(NamedTuple):
    value: Float[Array, " cell"]
    slopes: Float[Array, "cell parameter"] | None


class Solver(NamedTuple):
    """What never changes: for each level after the first, its cells' parents, and the quadrature."""

    parents: Sequence[Parents]
    rule: Quadrature


RESOLVENT_AT_ONE = Quadrature(np.ones(1, complex), np.ones(1, complex))


@functools.cache
def exponential(depth: int) -> Quadrature:
    """Talbot's contour for exp(Q). A deep cell is a high divided difference, and needs more nodes."""
    count = 4 * -(-(10 + max(depth, 4)) // 2)
    angles = (np.arange(count // 2) + 0.5) * 2 * np.pi / count
    cotangent = 1 / np.tan(0.6407 * angles)
    nodes = count * (0.5017 * angles * cotangent - 0.6122 + 0.2645j * angles)
    tangents = 0.5017 * (cotangent - 0.6407 * angles * (1 + cotangent**2)) + 0.2645j
    # Only the upper half is kept: the lower half gives the complex conjugate.
    return Quadrature(nodes, -2j * np.exp(nodes) * tangents)


def _take(values: Array, indices: Int[np.ndarray, "cell parent"]) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _inflow(parents: Parents, flows: Array, before: Array) -> Array:
    """For each cell, the sum over its parents of the flow times the parent's row of `before`."""
    rows = before.reshape(len(before), -1)
    if np.array_equal(parents[0], np.arange(len(before))):
        total = flows @ rows
    elif len(parents) * len(before) <= _DENSE_ENTRIES * rows.shape[1]:
        entries = np.full((len(parents), len(before)), parents.size, np.int32)
        np.put_along_axis(entries, parents, np.arange(parents.size).reshape(parents.shape), axis=1)
        total = _take(jnp.append(flows, 0.0), entries) @ rows
    else:
        stride = max(1, _MOST_GATHERED // (len(parents) * rows.shape[1]))
        sides = (slice(start, start + stride) for start in range(0, parents.shape[1], stride))
        total = sum(jnp.sum(flows[:, side, None] * _take(rows, parents[:, side]), axis=1) for side in sides)
    return jnp.reshape(total, (len(parents), *before.shape[1:]))


def _times(left: Sequence[Array], right: Sequence[Array]) -> Pair:
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


def step(solver: Solver, mass: Mass, generator: Generator, length: Float[Array, ""]) -> Mass:
    """Apply the rule's function of `length` times Q to `mass`, and add those who arrive meanwhile."""
    per_node, count = (mass.value if mass.slopes is None else mass.slopes).size, len(solver.rule.nodes)
    if per_node * count <= _MOST_SOLVED:
        return _solve(solver, mass, generator, length)

    # A large lattice takes its nodes one at a time, which bounds the memory.
    def add_node(total: Mass, rule: Quadrature) -> tuple[Mass, None]:
        return jax.tree.map(jnp.add, total, _solve(solver._replace(rule=rule), mass, generator, length)), None

    rules = Quadrature(*(part[:, None] for part in solver.rule))
    return jax.lax.scan(add_node, jax.tree.map(jnp.zeros_like, mass), rules)[0]


def _solve(solver: Solver, mass: Mass, generator: Generator, length: Float[Array, ""]) -> Mass:
    rule = solver.rule
    shifted, height = np.real(rule.nodes) / length + generator.exits[:, None], np.imag(rule.nodes) / length
    scale = jnp.reciprocal(shifted**2 + height**2)
    inverse = scale * shifted, -scale * height
    weights, entering = (
        (np.real(rule.weights) / length, np.imag(rule.weights) / length),
        rule.weights / rule.nodes,
    )
    values, slopes, solved, solved_slopes, cells = [], [], (), (), slice(0, 0)
    for parents, link in zip((_ROOT, *solver.parents), (None, *generator.links), strict=True):
        cells, before = slice(cells.stop, cells.stop + len(parents)), solved
        if link is None:
            inflow = [generator.arrival * entering.real, generator.arrival * entering.imag]
        else:
            inflow = jnp.split(_inflow(parents, link.flows, jnp.hstack(before)), 2, axis=1)
        source = [
            mass.value[cells, None] * weight + part for weight, part in zip(weights, inflow, strict=True)
        ]
        solved = _times(source, [part[cells] for part in inverse])
        values.append(solved[0].sum(axis=1))
        if mass.slopes is None or generator.exit_slopes is None:
            continue
        # The slopes solve the same system, with the change in Q times the solution as their source.
        source = [
            mass.slopes[cells, None] * weight[:, None] - generator.exit_slopes[cells, None] * part[..., None]
            for weight, part in zip(weights, solved, strict=True)
        ]
        if link is not None:
            for side in range(2):
                source[side] += _inflow(parents, link.flows, solved_slopes[side])
                if link.slopes is not None:
                    source[side] += jnp.einsum("csn,csp->cnp", before[side][parents], link.slopes)
        solved_slopes = _times(source, [part[cells, :, None] for part in inverse])
        slopes.append(solved_slopes[0].sum(axis=1))
    return Mass(jnp.concatenate(values), jnp.concatenate(slopes) if slopes else None)


def steps(solver: Solver, mass: Mass, generator: Generator, length: Array, count: Int[Array, ""]) -> Mass:
    """Take `count` steps, at most `MOST_STEPS`. Reverse mode works, though the count is not known ahead."""
    once = functools.partial(step, solver)

    @jax.custom_vjp
    def repeat(mass: Mass, generator: Generator, length: Array, count: Array) -> Mass:
        return jax.lax.fori_loop(0, count, lambda _, mass: once(mass, generator, length), mass)

    def forward(mass: Mass, generator: Generator, length: Array, count: Array) -> tuple[Mass, Any]:
        def remember(index: Array, state: tuple[Mass, Mass]) -> tuple[Mass, Mass]:
            mass, past = state
            return once(mass, generator, length), jax.tree.map(
                lambda all_, one: all_.at[index].set(one), past, mass
            )

        blank = jax.tree.map(lambda part: jnp.zeros((MOST_STEPS, *part.shape)), mass)
        mass, past = jax.lax.fori_loop(0, count, remember, (mass, blank))
        return mass, (past, generator, length, count)

    def backward(kept: Any, pull: Mass) -> tuple[Mass, Generator, None, None]:
        past, generator, length, count = kept

        def undo(index: Array, state: tuple[Mass, Generator]) -> tuple[Mass, Generator]:
            mass = jax.tree.map(lambda all_: all_[count - 1 - index], past)
            on_mass, on_generator = jax.vjp(functools.partial(once, length=length), mass, generator)[1](
                state[0]
            )
            return on_mass, jax.tree.map(jnp.add, state[1], on_generator)

        return *jax.lax.fori_loop(0, count, undo, (pull, jax.tree.map(jnp.zeros_like, generator))), None, None

    repeat.defvjp(forward, backward)
    return repeat(mass, generator, length, count)
