"""One step of the chain in time, as a weighted sum of triangular solves over the subset lattice.

Complex numbers are pairs of real arrays, which XLA vectorises better. The last axis of a slope runs over
the parameters.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Int

Pair = tuple[Array, Array]

# Up to this many entries, a dense product between two levels is faster than gathering rows.
_DENSE_ENTRIES = 60_000


class Quadrature(NamedTuple):
    """A function of Q as the real part of the sum of `weights * inverse(nodes - Q)`."""

    nodes: Complex[np.ndarray, " node"]
    weights: Complex[np.ndarray, " node"]


class Link(NamedTuple):
    """The flows into the cells of one level from their parents in the level before."""

    cells: slice
    parents: Int[np.ndarray, "cell parent"]
    flows: Float[Array, "cell parent"]
    slopes: Float[Array, "cell parent parameter"] | None


class Generator(NamedTuple):
    """A triangular Q: minus `exits` on the diagonal, and one link for each level after the first."""

    exits: Float[Array, " cell"]
    exit_slopes: Float[Array, "cell parameter"] | None
    links: Sequence[Link]


class Mass(NamedTuple):
    value: Float[Array, " cell"]
    slopes: Float[Array, "cell parameter"] | None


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


def _inflow(link: Link, before: Array) -> Array:
    """For each cell, the sum over its parents of the flow times the parent's row of `before`."""
    rows = before.reshape(len(before), -1)
    n_cells, n_parents = link.parents.shape
    if np.array_equal(link.parents[0], np.arange(len(before))):
        total = link.flows @ rows
    elif n_cells * len(before) <= _DENSE_ENTRIES:
        entries = np.full((n_cells, len(before)), link.parents.size)
        np.put_along_axis(entries, link.parents, np.arange(link.parents.size).reshape(n_cells, -1), axis=1)
        total = jnp.append(link.flows, 0.0)[entries] @ rows
    else:
        total = sum(link.flows[:, [side]] * rows[link.parents[:, side]] for side in range(n_parents))
    return jnp.reshape(total, (n_cells, *before.shape[1:]))


def _times(left: Sequence[Array], right: Sequence[Array]) -> Pair:
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


def step(mass: Mass, generator: Generator, arrivals: Float[ArrayLike, ""], rule: Quadrature) -> Mass:
    """Apply the rule's function of Q to `mass`, while `arrivals` enter the empty set at an even pace."""
    shifted = rule.nodes.real + generator.exits[:, None]
    scale = 1 / (shifted**2 + rule.nodes.imag**2)
    inverse = shifted * scale, -rule.nodes.imag * scale
    weights, entering = (rule.weights.real, rule.weights.imag), rule.weights / rule.nodes
    values, slopes, solved, solved_slopes = [], [], (), ()
    for link in (None, *generator.links):
        cells = link.cells if link else slice(0, 1)
        before = solved
        inflow = [_inflow(link, part) for part in before] if link else [entering.real, entering.imag]
        source = [
            mass.value[cells, None] * weight + (part if link else arrivals * part)
            for weight, part in zip(weights, inflow, strict=True)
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
        for side in range(2) if link else ():
            assert link
            source[side] += _inflow(link, solved_slopes[side])
            if link.slopes is not None:
                source[side] += jnp.einsum("csn,csp->cnp", before[side][link.parents], link.slopes)
        solved_slopes = _times(source, [part[cells, :, None] for part in inverse])
        slopes.append(solved_slopes[0].sum(axis=1))
    return Mass(jnp.concatenate(values), jnp.concatenate(slopes) if slopes else None)
