"""The chain's likelihood, with its gradient and information, for one class of people or a mixture."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from popest_jax.inference.directions import Matrix, Vector
from popest_jax.inference.maximize import Evaluation
from popest_jax.multilist.data.patterns import Patterns
from popest_jax.multilist.models.heterogeneity import class_effects
from popest_jax.multilist.solvers.chain.flow import Design, Flow, Passage
from popest_jax.multilist.solvers.chain.graph import Graph
from popest_jax.multilist.solvers.poisson import (
    NO_SET,
    CellFit,
    Cells,
    Columns,
    Counts,
    Jacobian,
    cell_fit,
    gram,
)

PerClass = Float[Array, "class cell"]


class ChainKernel(eqx.Module):
    """A chain without names or terms. No term has more than `order` lists."""

    graph: Graph
    directed: bool = eqx.field(static=True)
    classes: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    @property
    def patterns(self) -> Patterns:
        return np.asarray(self.graph.patterns)

    @property
    def possible(self) -> Bool[ArrayLike, " cell"]:
        return self.graph.possible

    @property
    def is_sparse(self) -> bool:
        return self.graph.is_sparse

    @property
    def uses_hessian(self) -> bool:
        """A sparse graph lacks the cells of the expected information, and near a mixture's edge it fails."""
        return self.is_sparse or self.classes > 1

    def log_means(self, params: Vector, columns: Columns) -> Cells:
        """The log of each cell's expected count. Meaningless where a cell is not `possible`."""
        return _log_means(_Chain.of(self, columns), params)

    def log_likelihood(self, params: Vector, columns: Columns, counts: Counts) -> Float[Array, ""]:
        """The value of `evaluate` for the cells that can be seen. Its gradient takes one pass backwards."""
        return _log_likelihood(_Chain.of(self, columns), params, counts)

    def fitted(self, params: Vector, columns: Columns, counts: Counts) -> CellFit:
        """The likelihood of the cells that can be seen, cell by cell."""
        chain = _Chain.of(self, columns)
        return chain.cells(chain.mixed(chain.passages(params)[0])[0], counts, False)[1]

    def shares(self, params: Vector, columns: Columns, cells: ArrayLike) -> tuple[Cells, Jacobian]:
        """The log probabilities of all the cells, and their Jacobian, for one class and a level of zero."""
        return Flow.of(self.graph, Design.of(self.graph, columns, self.directed), params).with_jacobian()

    def curvature(self, params: Vector, columns: Columns, cells: ArrayLike, weights: Cells) -> Matrix:
        """The weighted sum of the second derivatives of `shares`."""
        flow = Flow.of(self.graph, Design.of(self.graph, columns, self.directed), params)
        return flow.curvature(flow.planned_passage(), weights, self.order)[1]

    def evaluate(self, params: Vector, columns: Columns, counts: Counts, complete: ArrayLike) -> Evaluation:
        """The log-likelihood, its gradient and its information. A `complete` table counts the unseen."""
        chain = _Chain.of(self, columns)
        if self.uses_hessian:
            return chain.observed(params, counts, complete)
        log_means, jacobian = chain.with_jacobian(params)
        cells, _ = chain.cells(log_means, counts, complete)
        return Evaluation(cells.value, cells.slope @ jacobian, gram(jacobian, cells.curvature), cells)


class _Chain(eqx.Module):
    kernel: ChainKernel
    design: Design
    is_list: Bool[Array, " parameter"]

    @classmethod
    def of(cls, kernel: ChainKernel, columns: Columns) -> "_Chain":
        is_list = (jax.lax.population_count(jnp.asarray(columns.sets)) == 1) & (columns.sets != NO_SET)
        return cls(kernel, Design.of(kernel.graph, columns, kernel.directed), is_list)

    def by_class(self, params: Vector) -> Float[Array, "class parameter"]:
        """Each class's own parameters: its share moves the level, and its factor the lists."""
        if self.kernel.classes == 1:
            return params[None]
        factors, log_shares = class_effects(params, self.kernel.classes)
        return params + factors[:, None] * self.is_list + log_shares[:, None] * (np.arange(len(params)) == 0)

    def each(self, function: Callable[..., Any], params: Vector, *arguments: Any) -> Any:
        """`function(flow, *arguments)` for each class."""

        def one(own: Vector, *arguments: Any) -> Any:
            return function(Flow.of(self.kernel.graph, self.design, own), *arguments)

        if self.kernel.classes > 1:
            return jax.vmap(one)(self.by_class(params), *arguments)
        found = one(params, *jax.tree.map(lambda part: part[0], arguments))
        return jax.tree.map(lambda part: part[None], found)

    def mixed(self, log_means: PerClass) -> tuple[Cells, PerClass]:
        """The log means, and each class's share of each cell."""
        if self.kernel.classes == 1:
            return log_means[0], jnp.ones_like(log_means)
        return jax.nn.logsumexp(log_means, axis=0), jax.nn.softmax(log_means, axis=0)

    def cells(self, log_means: Cells, counts: Counts, complete: ArrayLike) -> tuple[CellFit, CellFit]:
        """The fit of the graph's rows, and that of the cells for which they stand."""
        graph = self.kernel.graph
        is_first = np.arange(len(log_means)) == 0
        scored = jnp.logical_and(graph.possible, jnp.logical_or(complete, ~is_first))
        if not graph.is_sparse:
            rows = cell_fit(log_means, counts, scored)
            return rows, rows
        # The counters' means stand in for those of all the cells that can be seen.
        is_own = jnp.logical_and(scored, jnp.asarray(graph.patterns) > 0)
        scored = is_own | graph.is_counter | (scored & is_first)
        rows = cell_fit(log_means, counts, scored, charged=scored & ~is_own)
        own = jnp.where(is_own, rows.means, 0.0)
        rest = jnp.maximum(jnp.sum(jnp.where(graph.is_counter, rows.means, -own)), 0.0)
        means = jnp.where(is_first[::-1], rest, rows.means)
        slope = jnp.where(is_first[::-1], -rest, jnp.where(graph.is_counter, 0.0, rows.slope - own))
        return rows, rows._replace(means=means, slope=slope)

    def passages(self, params: Vector) -> tuple[PerClass, Passage]:
        def one(flow: Flow) -> tuple[Cells, Passage]:
            passage = flow.passage()
            return flow.log_means(passage.mass), passage

        return self.each(one, params)

    def with_jacobian(self, params: Vector) -> tuple[Cells, Jacobian]:
        log_means, jacobian = self.each(Flow.with_jacobian, params)
        if self.kernel.classes == 1:
            return log_means[0], jacobian[0]
        log_means, shares = self.mixed(log_means)
        return log_means, jnp.sum(shares[..., None] * jacobian @ jax.jacfwd(self.by_class)(params), axis=0)

    def observed(self, params: Vector, counts: Counts, complete: ArrayLike) -> Evaluation:
        def there(flow: Flow) -> tuple[Cells, Passage]:
            passage = flow.planned_passage()
            return flow.log_means(passage.mass), passage

        def back(flow: Flow, passage: Passage, weights: Cells) -> tuple[Jacobian, Matrix]:
            return flow.curvature(passage, weights, self.kernel.order)

        log_means, passages = self.each(there, params)
        log_means, shares = self.mixed(log_means)
        rows, cells = self.cells(log_means, counts, complete)
        weights = shares * rows.slope
        own, hessians = self.each(back, params, passages, weights)
        jacobian, hessian = own[0], hessians[0]
        if self.kernel.classes > 1:
            maps, on_levels = jax.jacfwd(self.by_class)(params), weights.sum(axis=1)
            own = own @ maps
            jacobian = jnp.sum(shares[..., None] * own, axis=0)
            hessian = jnp.sum(maps.mT @ hessians @ maps + jax.vmap(gram)(own - jacobian, weights), axis=0)
            hessian += jax.hessian(lambda params: self.by_class(params)[:, 0] @ on_levels)(params)
        if not self.kernel.is_sparse:
            cells = cells._replace(expected=gram(jacobian, rows.curvature))
        return Evaluation(rows.value, rows.slope @ jacobian, gram(jacobian, rows.curvature) - hessian, cells)


# The number of steps is not known ahead, which JAX's reverse mode cannot follow. Each rule below gives the
# tangent as a product with a derivative that was worked out whole, and so serves both modes.


@jax.custom_jvp
def _log_means(chain: _Chain, params: Vector) -> Cells:
    return chain.mixed(chain.passages(params)[0])[0]


@_log_means.defjvp
def _log_means_tangent(primals: Any, tangents: Any) -> tuple[Cells, Cells]:
    log_means, jacobian = primals[0].with_jacobian(primals[1])
    return log_means, jacobian @ tangents[1]


@jax.custom_jvp
def _log_likelihood(chain: _Chain, params: Vector, counts: Counts) -> Float[Array, ""]:
    return chain.cells(_log_means(chain, params), counts, False)[0].value


@_log_likelihood.defjvp
def _log_likelihood_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    chain, params, counts = primals
    log_means, passages = chain.passages(params)
    log_means, shares = chain.mixed(log_means)
    rows, moved = jax.jvp(lambda counts: chain.cells(log_means, counts, False)[0], (counts,), (tangents[2],))
    gradients = chain.each(Flow.gradient, params, passages, shares * rows.slope)
    by_class = jax.jvp(chain.by_class, (params,), (tangents[1],))[1]
    return rows.value, moved.value + jnp.vdot(gradients, by_class)
