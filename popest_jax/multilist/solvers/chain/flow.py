"""How one class of people flows through the chain in the period, and how that changes with the parameters.

Symmetric terms multiply every path to a cell by the same factor. It is taken out of the `mass`, which leaves
only directed terms in the flows, and spares the solves both underflow and most of the Jacobian's sources.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from popest_jax.inference.directions import Matrix, Vector
from popest_jax.multilist.solvers.chain.contour import STEP_RATE
from popest_jax.multilist.solvers.chain.graph import Graph
from popest_jax.multilist.solvers.chain.resolvent import LinkJacobian, PerLink, Rows, Step
from popest_jax.multilist.solvers.poisson import Cells, Columns, Jacobian

_MOST_STEPS = 16
_LARGEST_LOG_RATE = 300.0
_TINY = 1e-300


class Design(NamedTuple):
    """How the parameters act on a graph.

    Attributes:
        holds: the symmetric terms within each set.
        awaits: the terms that each set lacks one list of.
        changes: the lists whose rates each term changes.
        directs: the directed terms that act on each link, if there can be any.
    """

    holds: Jacobian
    awaits: Jacobian
    changes: Float[Array, "parameter list"]
    is_directed: Bool[Array, " parameter"]
    directs: LinkJacobian | None

    @classmethod
    def of(cls, graph: Graph, columns: Columns, directed: bool) -> "Design":
        # Terms that are known while tracing give constants, which no later call has to work out.
        xp: Any = np if isinstance(columns.sets, np.ndarray) and isinstance(graph.states, np.ndarray) else jnp
        sets, targets = xp.asarray(columns.sets), xp.asarray(columns.targets)
        lacking, lists = sets & ~xp.asarray(graph.states)[:, None], np.shape(graph.allowed)[1]
        directs = None
        if directed:
            is_target = targets == 1 << xp.asarray(graph.joined)[..., None]
            directs = (lacking == 0) & (sets != targets) & is_target
        design = cls(
            (lacking == 0) & (sets == targets),
            xp.bitwise_count(lacking) == 1,
            (targets[:, None] >> np.arange(lists, dtype=np.int32)) & 1,
            sets != targets,
            directs,
        )
        return jax.tree.map(lambda part: jnp.asarray(part.astype(float)), design)


class Passage(NamedTuple):
    """The mass at the end of the period, and what a pass backwards needs of the way there."""

    mass: Cells
    forward: Rows
    past: Float[Array, "step cell"] | None = None


class Flow(NamedTuple):
    """One class's rates. They are zero where a step is not allowed."""

    graph: Graph
    design: Design
    params: Vector
    rates: Float[Array, "segment list cell"]
    exits: Float[Array, "segment cell"]
    inflows: PerLink | None
    outflows: PerLink | None

    @classmethod
    def of(cls, graph: Graph, design: Design, params: Vector) -> "Flow":
        def rates_from(effects: Vector) -> Float[Array, "list cell"]:
            return jnp.exp(jnp.minimum((effects * design.changes.T) @ design.awaits.T, _LARGEST_LOG_RATE))

        rates, inflows, outflows = jnp.where(graph.allowed, rates_from(params), 0.0), None, None
        if design.directs is not None:
            inflows = jnp.exp(jnp.minimum(design.directs @ params, _LARGEST_LOG_RATE))
            outflows = rates_from(params * design.is_directed)
        exits = functools.reduce(jnp.add, rates.swapaxes(0, 1))
        return cls(graph, design, params, rates, exits, inflows, outflows)

    def log_means(self, mass: Cells) -> Cells:
        """The log of each cell's expected count, from its mass at the end."""
        return self.design.holds @ self.params + jnp.log(jnp.where(mass > _TINY, mass, _TINY))

    def with_jacobian(self) -> tuple[Cells, Jacobian]:
        """The log means and their Jacobian."""

        def through(index: Array, state: tuple[Cells, Jacobian]) -> tuple[Cells, Jacobian]:
            step, segment = self._nth_step(index)
            forward = step.forward(state[0])
            jacobian, _ = step.jacobian(forward, state[1], self._exit_jacobian(segment), self.design.directs)
            return step.mass(forward), jacobian

        start = self._present, jnp.zeros_like(self.design.holds)
        mass, jacobian = jax.lax.fori_loop(0, self._step_counts.sum(), through, start)
        return self.log_means(mass), self.design.holds + _over(jacobian, mass[:, None])

    def passage(self) -> Passage:
        """The way through the period, for `gradient`."""

        def through(index: Array, state: Passage) -> Passage:
            step, _ = self._nth_step(index)
            past = jax.lax.dynamic_update_index_in_dim(jnp.asarray(state.past), state.mass, index, 0)
            forward = step.forward(state.mass)
            return Passage(step.mass(forward), forward, past)

        (segments, cells), parts = self.exits.shape, 2 * len(self.graph.rule.nodes)
        past = jnp.zeros((segments * _MOST_STEPS, cells))
        start = Passage(self._present, jnp.zeros((cells + 1, parts)), past)
        return jax.lax.fori_loop(0, self._step_counts.sum(), through, start)

    def gradient(self, passage: Passage, weights: Cells) -> Vector:
        """The weighted sum of the Jacobian of the log means, from one pass backwards."""
        count, design = self._step_counts.sum(), self.design

        def undo(done: Array, state: tuple[Cells, Rows, Any]) -> tuple[Cells, Rows, Any]:
            index, (adjoint, forward, totals) = count - 1 - done, state
            step, segment = self._nth_step(index)
            adjoint, on_exits, on_flows = step.adjoints(forward, step.backward(adjoint))
            on_exits = (np.arange(len(self.exits)) == segment)[:, None] * on_exits
            forward = jax.lax.cond(index > 0, lambda _: again(index - 1), lambda same: same, forward)
            return adjoint, forward, jax.tree.map(jnp.add, totals, (on_exits, on_flows))

        def again(index: Array) -> Rows:
            return self._nth_step(index)[0].forward(jnp.asarray(passage.past)[index])

        blank = jax.tree.map(jnp.zeros_like, (self.exits, self.inflows))
        start = _over(weights, passage.mass), passage.forward, blank
        on_exits, on_flows = jax.lax.fori_loop(0, count, undo, start)[2]
        on_terms = (self._on_rates(on_exits) @ design.awaits) * design.changes.T
        found = weights @ design.holds + on_terms.sum(axis=0)
        return found if design.directs is None else found + jnp.tensordot(on_flows, design.directs)

    def planned_passage(self) -> Passage:
        """The way through the period in the graph's own steps, all kept for `curvature`."""

        def through(mass: Cells, segment: Array) -> tuple[Cells, Rows]:
            step = self._step(segment)
            forward = step.forward(mass)
            return step.mass(forward), forward

        return Passage(*self._scan(through, self._present))

    def curvature(self, passage: Passage, weights: Cells, order: int) -> tuple[Jacobian, Matrix]:
        """The Jacobian of the log means, and the weighted sum of their second derivatives.

        No term changes the rates of more than `order` lists.
        """
        design = self.design

        def undo(adjoint: Cells, segment: Array) -> tuple[Cells, tuple[Rows, Cells, PerLink | None]]:
            step = self._step(segment)
            backward = step.backward(adjoint)
            adjoint, on_exits, on_flows = step.adjoints(passage.forward[segment], backward)
            return adjoint, (backward, on_exits, on_flows)

        _, (backward, on_exits, on_flows) = self._scan(undo, _over(weights, passage.mass), reverse=True)

        def through(jacobian: Jacobian | None, segment: Array) -> tuple[Jacobian, Matrix | None]:
            sources = jacobian, self._exit_jacobian(segment), design.directs
            return self._step(segment).jacobian(passage.forward[segment], *sources, backward[segment])

        jacobian, cross = self._scan(through, None if len(self.exits) == 1 else jnp.zeros_like(design.holds))
        jacobian, cross = _over(jacobian, passage.mass[:, None]), cross.sum(axis=0)
        hessian = cross + cross.T - jacobian.T @ (weights[:, None] * jacobian)
        # Two terms curve an exit through the rates that both change: take each term's lists in turn.
        on_rates, rank = self._on_rates(on_exits), design.changes @ np.tri(design.changes.shape[1]).T
        for place in range(1, order + 1):
            own = design.changes * (rank == place)
            hessian += ((own @ on_rates * design.awaits.T) @ design.awaits) * (own @ design.changes.T)
        if design.directs is not None:
            hessian += jnp.einsum(
                "lca,lcb->ab", design.directs, on_flows.sum(axis=0)[..., None] * design.directs
            )
        return design.holds + jacobian, hessian

    @property
    def _present(self) -> Cells:
        return (1 - jnp.asarray(self.graph.arrival)) * self.graph.is_root

    @property
    def _step_counts(self) -> Int[Array, " segment"]:
        needed = jax.lax.stop_gradient(self.exits[:, 0]) * self.graph.lengths / STEP_RATE
        return 1 + jnp.fmin(needed, 0 if self.graph.endless else _MOST_STEPS - 1).astype(int)

    def _nth_step(self, index: Array) -> tuple[Step, Any]:
        counts = self._step_counts
        segment = 0 if len(counts) == 1 else jnp.sum(index >= jnp.cumsum(counts)[:-1])
        return self._step(segment, counts[segment]), segment

    def _step(self, segment: Any, count: Any = 1) -> Step:
        graph = self.graph
        return Step(
            graph.rule,
            graph.routes,
            jnp.asarray(graph.lengths)[segment] / count,
            jnp.asarray(graph.arrival) * graph.is_root,
            self.exits[segment],
            jnp.asarray(graph.parents)[segment],
            jnp.asarray(graph.children)[segment],
            self.inflows,
            self.outflows,
        )

    def _scan(self, function: Any, start: Any, reverse: bool = False) -> tuple[Any, Any]:
        """`lax.scan` over the segments. With one, the state may begin as None."""
        if len(self.exits) > 1:
            return jax.lax.scan(function, start, np.arange(len(self.exits)), reverse=reverse)
        end, kept = function(start, 0)
        return end, jax.tree.map(lambda part: part[None], kept)

    def _exit_jacobian(self, segment: Any) -> Jacobian:
        return self.design.awaits * (self.rates[segment].T @ self.design.changes.T)

    def _on_rates(self, on_exits: Float[Array, "segment cell"]) -> Float[Array, "list cell"]:
        """The adjoint on each log rate."""
        return jnp.sum(on_exits[:, None] * self.rates, axis=0)


def _over(values: Array, mass: Array) -> Array:
    return jnp.where(mass > _TINY, values / jnp.maximum(mass, _TINY), 0.0)
