"""Triangular solves over a lattice of sets, at all the nodes of a contour at once.

A solve is a loop over runs of neighbouring rows, and the lattice is data. So the program is small, and
serves every lattice of a similar size. A row holds its real parts and then its imaginary parts, since XLA
vectorises that far better than complex numbers.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Int

from popest_jax.runtime import platform

Rows = Float[Array, "cell part *parameter"]
Links = Int[ArrayLike, "link cell"]
Cut = Callable[[Any], Array]


class Route(eqx.Module):
    """The first row of each run, in the order of solving. Only the first `count` are real.

    A run may spill into the next level. What it leaves there is overwritten when that level's turn comes.
    """

    starts: Int[ArrayLike, " run"]
    count: Int[ArrayLike, ""]
    rows: int = eqx.field(static=True)

    @classmethod
    def both_ways(cls, levels: list[slice], cells: int, most_levels: int) -> tuple["Route", "Route"]:
        """From the smallest sets to the largest, and back."""
        # A CPU wastes least on short runs; an accelerator is slowed by the number of them.
        on_cpu = 4 if cells <= 48 else 8 if cells <= 256 else 32
        rows = on_cpu if platform() == "cpu" else min(cells, max(32, cells // 4))
        down = [start for level in levels for start in range(level.start, level.stop, rows)]
        up = [stop - rows for level in levels[::-1] for stop in range(level.stop, level.start, -rows)]

        def route(starts: list[int]) -> "Route":
            padded = np.pad(starts, (0, cells // rows + most_levels + 1 - len(starts)))
            return cls(padded.clip(0, cells - rows).astype(np.uint32), np.uint32(len(starts)), rows)

        return route(down), route(up)


def take(values: Array, indices: Any) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sweep(
    route: Route,
    nodes: Complex[np.ndarray, " node"],
    length: Float[Array, ""],
    exits: Float[Array, " cell"],
    links: Links,
    flows: Float[Array, "link cell"] | None,
    source: Callable[[Cut], Rows],
) -> Rows:
    """Solve (node / length + exit) x = source + the sum of flow times x over the linked rows.

    Without `flows` they are ones. `source` is given a function that cuts the current run out of an array.
    The solution has a last row of zeros, to which the missing links point.
    """
    starts = jnp.asarray(route.starts)
    shifts, heights = np.tile(np.real(nodes), 2), np.concatenate([np.imag(nodes), -np.imag(nodes)])
    exits = length * exits[:, None]
    scale = length / ((shifts + exits) ** 2 + heights**2)

    def cutter(run: Any) -> Cut:
        return lambda values: jax.lax.dynamic_slice_in_dim(values, starts[run], route.rows)

    def widened(values: Array, like: Array) -> Array:
        return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))

    def inflow(solved: Rows, cut: Cut) -> Rows:
        total = source(cut)
        for link in range(len(links)):  # pyright: ignore[reportArgumentType]
            rows = take(solved, cut(links[link]))  # pyright: ignore[reportIndexIssue]
            total += rows if flows is None else rows * widened(cut(flows[link]), rows)
        return total

    # The loop carries the next run's sums, which makes XLA work them out once and not for each use.
    def solve_run(run: Array, state: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
        (solved, sums), cut = state, cutter(run)
        swapped = sums.reshape(route.rows, 2, len(nodes), -1)[:, ::-1].reshape(sums.shape)
        straight, crossed = cut(scale) * (shifts + cut(exits)), cut(scale) * heights
        found = sums * widened(straight, sums) + swapped * widened(crossed, sums)
        solved = jax.lax.dynamic_update_slice_in_dim(solved, found, starts[run], 0)
        return solved, inflow(solved, cutter(run + 1))

    first = source(cutter(0))
    blank = jnp.zeros((len(exits) + 1, *first.shape[1:]))
    return jax.lax.fori_loop(np.uint32(0), route.count, solve_run, (blank, first))[0]
