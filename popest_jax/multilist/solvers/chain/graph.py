"""The sets that a chain's likelihood needs, as arrays, with the steps between them.

A sparse graph holds only the patterns that people have, and their subsets. The other cells are empty, and
matter only through the total seen. That comes from a copy of the empty set and of each single list, in
which people stay once they are first seen.
"""

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from popest_jax.multilist.data.patterns import REST, Lattice, levels, members
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import allowed_steps, reach, segments
from popest_jax.multilist.solvers.chain import contour
from popest_jax.multilist.solvers.chain.resolvent import Route
from popest_jax.runtime import padded_size


class Graph(eqx.Module):
    """A missing link is the number of rows. A sparse graph ends in padding, whose last row is the rest.

    Attributes:
        patterns: the cell that each row stands for, or `REST`.
        is_counter: the rows that count people by the first list that they join.
        joined: the list that each link from a parent adds.
    """

    states: Int[ArrayLike, " cell"]
    patterns: Int[ArrayLike, " cell"]
    possible: Bool[ArrayLike, " cell"]
    is_counter: Bool[ArrayLike, " cell"]
    is_root: Bool[ArrayLike, " cell"]
    allowed: Bool[ArrayLike, "segment list cell"]
    parents: Int[ArrayLike, "segment link cell"]
    children: Int[ArrayLike, "segment list cell"]
    joined: Int[ArrayLike, "link cell"]
    lengths: Float[ArrayLike, " segment"]
    arrival: Float[ArrayLike, ""]
    routes: tuple[Route, Route]
    is_sparse: bool = eqx.field(static=True)
    endless: bool = eqx.field(static=True)

    @property
    def rule(self) -> contour.Quadrature:
        return contour.RESOLVENT_AT_ONE if self.endless else contour.exponential(np.shape(self.joined)[0])


def build_graph(model: Specification, grid: Lattice, steps: int = 1) -> Graph:
    """`steps` cuts each stretch between window edges, for the passes that cannot choose their own."""
    n_lists, count = len(model.lists), len(grid.states)
    is_sparse, endless = count < 1 << n_lists, model.exposure == "exponential"
    # `origins` names the set of the lattice that each row stands for.
    origins = np.append(np.arange(count), np.arange(1 + n_lists if is_sparse else 0))
    order = np.argsort(np.bitwise_count(grid.states[origins]), kind="stable")
    origins, is_copy, rows = origins[order], order >= count, np.argsort(order)
    states = grid.states[origins]
    size = padded_size(len(rows) + 1) if is_sparse else count
    depth = min(padded_size(len(levels(states)) - 1, 3), n_lists)

    lengths, is_open = segments(model)
    if not endless:
        lengths, is_open = np.repeat(lengths / steps, steps), np.repeat(is_open, steps, axis=0)
    is_counter = is_copy & (states != 0)
    allowed = allowed_steps(model, states) & ~is_counter[:, None] & is_open[:, None]

    child, joined = np.nonzero(members(states, n_lists))
    parent = rows[grid.parents[origins[child], joined] + count * is_copy[child]]
    link = np.bitwise_count(states[child] & ((1 << joined) - 1))
    is_taken = allowed[:, parent, joined]
    parents, children = (np.full((len(lengths), links, size), size, np.uint32) for links in (depth, n_lists))
    parents[:, link, child], children[:, joined, parent] = np.where(is_taken, [[parent], [child]], size)
    lists = np.zeros((depth, size), np.int32)
    lists[link, child] = joined

    def padded(values: np.ndarray, padding: int = 0) -> np.ndarray:
        return np.append(values, np.full(size - len(rows), padding, values.dtype))

    possible = padded(reach(model, grid)[0][origins] & ~is_copy)
    possible[-1] |= is_sparse
    return Graph(
        padded(states.astype(np.int32)),
        padded(np.where(is_copy, REST, states), REST),
        possible,
        padded(is_counter),
        padded(states == 0),
        np.pad(allowed, ((0, 0), (0, size - len(rows)), (0, 0))).swapaxes(1, 2).copy(),
        parents,
        children,
        lists,
        lengths,
        np.array(model.exposure == "uniform", float),
        Route.both_ways(levels(states), size, depth + 1),
        is_sparse,
        endless,
    )
