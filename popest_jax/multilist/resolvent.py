"""One step of the chain in time, as a weighted sum of triangular solves, with its derivatives.

A `pull` is the derivative of the log-likelihood in something: what a pass backwards in time carries.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.multilist.contour import Quadrature, parts
from popest_jax.multilist.poisson import Cells
from popest_jax.multilist.sweeps import Cut, Links, Route, Rows, sweep, take

Slopes = Float[Array, "cell parameter"]
PerLink = Float[Array, "link cell"]
LinkSlopes = Float[Array, "link cell parameter"]

# The most numbers in one solve of the slopes. Beyond it, the parameters take turns.
_MOST_SOLVED = 1 << 24


def _row_products(left: Float[Array, "cell part"], right: Rows) -> Float[Array, "cell *parameter"]:
    """The real part of the product, summed over the nodes."""
    signs = np.repeat([1.0, -1.0], left.shape[1] // 2)
    left = left.reshape(left.shape + (1,) * (right.ndim - 2))
    # Written out, these sums fuse into one loop; as a reduction they take several times as long.
    return sum(sign * left[:, part] * right[:, part] for part, sign in enumerate(signs))  # pyright: ignore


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
        return sweep(self.routes[backwards], self.rule.nodes, self.length, self.exits, *links, source)

    def forward(self, mass: Cells) -> Rows:
        """The solves that take `mass`, and those who arrive meanwhile, to the end of the step."""
        weights, entering = self._weights, parts(self.rule.weights / self.rule.nodes)

        def source(cut: Cut) -> Rows:
            return cut(mass)[:, None] * weights + cut(self.arrivals)[:, None] * entering

        return self._sweep(False, source)

    def mass(self, forward: Rows) -> Cells:
        return (forward @ parts(np.ones_like(self.rule.nodes)))[:-1]

    def backward(self, pull: Cells) -> Rows:
        """The transposed solves, from the pull on the mass at the end of the step."""
        ones = parts(np.ones_like(self.rule.nodes))
        return self._sweep(True, lambda cut: cut(pull)[:, None] * ones)

    def pulls(self, forward: Rows, backward: Rows) -> tuple[Cells, Cells, PerLink | None]:
        """The pulls on the mass at the start, on the exits, and on the logs of the inflows."""
        on_mass = (backward @ (parts(self.rule.weights.conj()) / self.length))[:-1]
        on_flows = None
        if self.inflows is not None:
            on_flows = jax.vmap(lambda link: _row_products(backward[:-1], take(forward, link)))(self.parents)
            on_flows *= self.inflows
        return on_mass, -_row_products(backward, forward)[:-1], on_flows

    def slopes(
        self,
        forward: Rows,
        mass_slopes: Slopes | None,
        exit_slopes: Slopes,
        flow_slopes: LinkSlopes | None,
        backward: Rows | None = None,
    ) -> tuple[Slopes, Float[Array, "parameter parameter"] | None]:
        """The slopes of the mass at the end. `flow_slopes` are those of the logs of the inflows.

        With `backward`, also the pulled second derivative in which one parameter acts on this step's Q, and
        the other on the solves.
        """
        weights = self._weights

        def solve(block: tuple[Slopes | None, Slopes, LinkSlopes | None]) -> tuple[Slopes, Array | None]:
            of_mass, of_exits, of_flows = block

            # The slopes solve the same system, with the change in Q times the solution as their source.
            def source(cut: Cut) -> Rows:
                total = -cut(forward)[..., None] * cut(of_exits)[:, None]
                if of_mass is not None:
                    total += cut(of_mass)[:, None] * weights[:, None]
                for link, flows in enumerate(() if self.inflows is None else self.inflows):
                    arriving = take(forward, cut(self.parents[link])) * cut(flows)[:, None]  # pyright: ignore
                    total += arriving[..., None] * cut(of_flows[link])[:, None]  # pyright: ignore
                return total

            solved = self._sweep(False, source)
            found = sum(solved[:-1, node] for node in range(len(self.rule.nodes)))
            if backward is None:
                return found, None  # pyright: ignore[reportReturnType]
            cross = -exit_slopes.T @ _row_products(backward[:-1], solved[:-1])
            if self.inflows is not None:

                def along(link: Array, pulled: Rows = backward[:-1]) -> Slopes:
                    return _row_products(pulled, take(solved, link))

                moved = jnp.expand_dims(self.inflows, -1) * jax.lax.map(along, self.parents)
                cross += jnp.einsum("lca,lcb->ab", flow_slopes, moved)
            return found, cross  # pyright: ignore[reportReturnType]

        given, width = (mass_slopes, exit_slopes, flow_slopes), exit_slopes.shape[1]
        if forward.size * width <= _MOST_SOLVED:
            return solve(given)
        size = max(8, _MOST_SOLVED // forward.size // 8 * 8)

        def split(values: Array) -> Array:
            values = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -width % size)])
            return jnp.moveaxis(values.reshape(*values.shape[:-1], -1, size), -2, 0)

        blocks = jax.lax.map(solve, jax.tree.map(split, given))
        return jax.tree.map(lambda part: part.swapaxes(0, 1).reshape(part.shape[1], -1)[:, :width], blocks)
