"""A step of the chain in time, with its derivatives: a weighted sum of triangular solves over a lattice.

A solve is a loop over runs of neighbouring rows, and the lattice is data. So the program is small, and
serves every lattice of a similar size. A row holds its real parts and then its imaginary parts, since XLA
vectorises that far better than complex numbers.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float, Int

from popest_jax.multilist.solvers.chain.contour import Quadrature, parts
from popest_jax.multilist.solvers.poisson import Cells, Jacobian
from popest_jax.runtime import platform

Rows = Float[Array, "cell part *parameter"]
Links = Int[Array, "link cell"]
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


def _take(values: Array, indices: Any) -> Array:
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _solve(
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
        for link in range(len(links)):
            rows = _take(solved, cut(links[link]))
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


PerLink = Float[Array, "link cell"]
LinkJacobian = Float[Array, "link cell parameter"]

# The most numbers in one solve of the Jacobian. Beyond it, the parameters take turns.
_MOST_SOLVED = 1 << 24


def _row_products(left: Float[Array, "cell part"], right: Rows) -> Float[Array, "cell *parameter"]:
    """The real part of the product, summed over the nodes."""
    signs = np.repeat([1.0, -1.0], left.shape[1] // 2)
    left = left.reshape(left.shape + (1,) * (right.ndim - 2))
    # Written out, these sums fuse into one loop; as a reduction they take several times as long.
    return reduce(jnp.add, (sign * left[:, part] * right[:, part] for part, sign in enumerate(signs)))


class Step(NamedTuple):
    """A stretch of time under one triangular Q. Without `inflows` and `outflows`, every flow is one."""

    rule: Quadrature
    routes: tuple[Route, Route]
    length: Float[Array, ""]
    arrivals: Cells
    exits: Cells
    parents: Links
    children: Links
    inflows: PerLink | None
    outflows: PerLink | None

    @property
    def _weights(self) -> Float[Array, " part"]:
        return jnp.divide(parts(self.rule.weights), self.length)

    def _sweep(self, backwards: bool, source: Callable[[Cut], Rows]) -> Rows:
        links = (self.children, self.outflows) if backwards else (self.parents, self.inflows)
        return _solve(self.routes[backwards], self.rule.nodes, self.length, self.exits, *links, source)

    def forward(self, mass: Cells) -> Rows:
        """The solves that take `mass`, and those who arrive meanwhile, to the end of the step."""
        weights, entering = self._weights, parts(self.rule.weights / self.rule.nodes)

        def source(cut: Cut) -> Rows:
            return cut(mass)[:, None] * weights + cut(self.arrivals)[:, None] * entering

        return self._sweep(False, source)

    def mass(self, forward: Rows) -> Cells:
        """The mass at the end of the step."""
        return (forward @ parts(np.ones_like(self.rule.nodes)))[:-1]

    def backward(self, adjoint: Cells) -> Rows:
        """The transposed solves, from the adjoint on the mass at the end of the step."""
        ones = parts(np.ones_like(self.rule.nodes))
        return self._sweep(True, lambda cut: cut(adjoint)[:, None] * ones)

    def adjoints(self, forward: Rows, backward: Rows) -> tuple[Cells, Cells, PerLink | None]:
        """The adjoints on the mass at the start, on the exits, and on the logs of the inflows."""
        on_mass = (backward @ (parts(self.rule.weights.conj()) / self.length))[:-1]
        on_flows = None
        if self.inflows is not None:
            on_flows = jax.vmap(lambda link: _row_products(backward[:-1], _take(forward, link)))(self.parents)
            on_flows *= self.inflows
        return on_mass, -_row_products(backward, forward)[:-1], on_flows

    def jacobian(
        self,
        forward: Rows,
        mass_jacobian: Jacobian | None,
        exit_jacobian: Jacobian,
        flow_jacobian: LinkJacobian | None,
        backward: Rows | None = None,
    ) -> tuple[Jacobian, Float[Array, "parameter parameter"] | None]:
        """The Jacobian of the mass at the end. `flow_jacobian` is that of the logs of the inflows.

        With `backward`, also the adjoint second derivative in which one parameter acts on this step's Q, and
        the other on the solves.
        """
        weights = self._weights

        def solve(
            block: tuple[Jacobian | None, Jacobian, LinkJacobian | None],
        ) -> tuple[Jacobian, Array | None]:
            of_mass, of_exits, of_flows = block

            # The derivatives solve the same system, with the change in Q times the solution as their source.
            def source(cut: Cut) -> Rows:
                total = -cut(forward)[..., None] * cut(of_exits)[:, None]
                if of_mass is not None:
                    total += cut(of_mass)[:, None] * weights[:, None]
                if self.inflows is None or of_flows is None:
                    return total
                for link, flows in enumerate(self.inflows):
                    arriving = _take(forward, cut(self.parents[link])) * cut(flows)[:, None]
                    total += arriving[..., None] * cut(of_flows[link])[:, None]
                return total

            solved = self._sweep(False, source)
            found = reduce(jnp.add, (solved[:-1, node] for node in range(len(self.rule.nodes))))
            if backward is None:
                return found, None
            cross = -exit_jacobian.T @ _row_products(backward[:-1], solved[:-1])
            if self.inflows is not None:

                def along(link: Array, adjoint: Rows = backward[:-1]) -> Jacobian:
                    return _row_products(adjoint, _take(solved, link))

                moved = jnp.expand_dims(self.inflows, -1) * jax.lax.map(along, self.parents)
                cross += jnp.einsum("lca,lcb->ab", flow_jacobian, moved)
            return found, cross

        given, width = (mass_jacobian, exit_jacobian, flow_jacobian), exit_jacobian.shape[1]
        if forward.size * width <= _MOST_SOLVED:
            return solve(given)
        size = max(8, _MOST_SOLVED // forward.size // 8 * 8)

        def split(values: Array) -> Array:
            values = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -width % size)])
            return jnp.moveaxis(values.reshape(*values.shape[:-1], -1, size), -2, 0)

        blocks = jax.lax.map(solve, jax.tree.map(split, given))
        return jax.tree.map(lambda part: part.swapaxes(0, 1).reshape(part.shape[1], -1)[:, :width], blocks)
