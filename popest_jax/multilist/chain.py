"""The chain's expected counts, and their slopes in every parameter.

Symmetric terms multiply every path to a cell by the same factor. It is taken out, which leaves only
directed terms in the flows, and spares the solves both underflow and most of the slopes' sources.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from popest_jax.inference.directions import Matrix, Vector
from popest_jax.inference.maximize import Evaluation
from popest_jax.multilist import resolvent
from popest_jax.multilist.columns import NO_SET, Columns, class_effects
from popest_jax.multilist.lattice import Lattice, Patterns, allowed_steps, lattice, reach, segments
from popest_jax.multilist.poisson import Cells, Counts, cell_fit
from popest_jax.multilist.resolvent import Generator, Link, Mass, Solver
from popest_jax.multilist.specification import Specification

Slopes = Float[Array, "cell parameter"]

# The contour keeps its relative accuracy while the rate of leaving the empty set is below this in one step.
_STEP_RATE = 8.0
_LARGEST_LOG_RATE = 300.0
_TINY = 1e-300


class _Design(NamedTuple):
    """Which symmetric terms a state holds, which terms it lacks one list of, and the rates they change."""

    holds: Float[Array, "state parameter"]
    awaits: Float[Array, "state parameter"]
    changes: Float[Array, "parameter list"]
    is_directed: Bool[Array, " parameter"]


class ChainKernel(eqx.Module):
    """A chain without names or terms. Those on more than `depth` lists share one last cell."""

    possible: Bool[ArrayLike, " cell"]
    allowed: Bool[ArrayLike, "state list"]
    lengths: Float[ArrayLike, " segment"]
    is_open: Bool[ArrayLike, "segment list"]
    arrival: Float[ArrayLike, ""]
    n_lists: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    directed: bool = eqx.field(static=True)
    endless: bool = eqx.field(static=True)
    classes: int = eqx.field(static=True)

    @classmethod
    def of(cls, model: Specification, depth: int, directed: bool) -> "ChainKernel":
        grid = lattice(len(model.lists), depth)
        lengths, is_open = segments(model)
        return cls(
            reach(model, grid)[0],
            allowed_steps(model, grid.states),
            lengths,
            is_open,
            np.array(model.exposure == "uniform", float),
            len(model.lists),
            depth,
            directed,
            model.exposure == "exponential",
            model.classes,
        )

    @property
    def grid(self) -> Lattice:
        return lattice(self.n_lists, self.depth)

    @property
    def patterns(self) -> Patterns:
        return self.grid.patterns

    @property
    def rule(self) -> resolvent.Quadrature:
        return resolvent.RESOLVENT_AT_ONE if self.endless else resolvent.exponential(self.depth)

    def log_means(self, params: Vector, columns: Columns) -> Cells:
        """The log of each cell's expected count. Meaningless where a cell is not `possible`."""
        return self._mixed(params, columns, False)[0]

    def evaluate(
        self, params: Vector, columns: Columns, counts: Counts, scored: Bool[Array, " cell"]
    ) -> Evaluation:
        log_means, slopes = self._mixed(params, columns, True)
        assert slopes is not None
        cells = cell_fit(log_means, counts, scored)
        information: Matrix = slopes.T @ (cells.curvature[:, None] * slopes)
        return Evaluation(cells.value, cells.slope @ slopes, information, cells)

    def _mixed(self, params: Vector, columns: Columns, with_slopes: bool) -> tuple[Cells, Slopes | None]:
        design = self._design(columns)
        if self.classes == 1:
            return self._one_class(params, design, with_slopes)
        factors, log_shares = class_effects(params, self.classes)
        is_list = (jax.lax.population_count(columns.sets) == 1) & (columns.sets != NO_SET)
        log_means, slopes = jax.vmap(lambda shifted: self._one_class(shifted, design, with_slopes))(
            params + factors[:, None] * is_list
        )
        log_means += log_shares[:, None]
        if slopes is not None:
            belongs = jax.nn.softmax(log_means, axis=0)
            by_factor = belongs * (slopes @ is_list.astype(float))
            by_logit = belongs - jnp.exp(log_shares)[:, None]
            slopes = jnp.sum(belongs[..., None] * slopes, axis=0)
            slopes = slopes.at[:, 1 : 2 * self.classes - 1].set(jnp.vstack([by_factor[1:], by_logit[1:]]).T)
        return jax.nn.logsumexp(log_means, axis=0), slopes

    def _design(self, columns: Columns) -> _Design:
        # Terms that are known while tracing give constants, which no later call has to work out.
        xp = np if isinstance(columns.sets, np.ndarray) else jnp
        sets, targets = xp.asarray(columns.sets), xp.asarray(columns.targets)
        lacking = sets & ~self.grid.states[:, None].astype(np.int32)
        return _Design(
            jnp.asarray(((lacking == 0) & (sets == targets)).astype(float)),
            jnp.asarray((xp.bitwise_count(lacking) == 1).astype(float)),
            jnp.asarray(((targets[:, None] >> np.arange(self.n_lists, dtype=np.int32)) & 1).astype(float)),
            jnp.asarray(sets != targets),
        )

    def _one_class(self, params: Vector, design: _Design, with_slopes: bool) -> tuple[Cells, Slopes | None]:
        holds = jnp.pad(design.holds, ((0, int(self.grid.is_cut)), (0, 0)))
        rates = _rates(params, design)

        parents = [level.parents for level in self.grid.levels[1:]]
        solver = Solver(parents + [np.arange(len(parents[-1]))[None]] * self.grid.is_cut, self.rule)

        def through_segment(mass: Mass, segment: tuple[Any, Any]) -> tuple[Mass, None]:
            length, is_open = segment
            generator = self._generator(params, design, rates, is_open, with_slopes)
            needed = 0 if self.endless else jax.lax.stop_gradient(generator.exits[0]) * length / _STEP_RATE
            count = 1 + jnp.fmin(needed, resolvent.MOST_STEPS - 1).astype(int)
            return resolvent.steps(solver, mass, generator, length / count, count), None

        present = (1 - jnp.asarray(self.arrival)) * (self.patterns == 0)
        mass = Mass(present, jnp.zeros_like(holds) if with_slopes else None)
        mass, _ = jax.lax.scan(through_segment, mass, (self.lengths, self.is_open))  # pyright: ignore
        is_positive = mass.value > _TINY
        value = jnp.where(is_positive, mass.value, _TINY)
        log_means = holds @ params + jnp.log(value)
        if mass.slopes is None:
            return log_means, None
        return log_means, holds + jnp.where(is_positive[:, None], mass.slopes / value[:, None], 0.0)

    def _generator(
        self, params: Vector, design: _Design, rates: Array, is_open: Array, with_slopes: bool
    ) -> Generator:
        flows = jnp.logical_and(self.allowed, is_open).astype(float)
        rates = rates * flows
        exits = rates.sum(axis=1)
        exit_slopes = design.awaits * (rates @ design.changes.T) if with_slopes else None
        if self.directed:
            flows = flows * _rates(params * design.is_directed, design)
        links = []
        for before, level in pairwise(self.grid.levels):
            parents = before.cells.start + level.parents
            flow, slopes = flows[parents, level.joined], None
            if self.directed and with_slopes:
                applies = design.awaits[parents] * design.changes.T[level.joined] * design.is_directed
                slopes = flow[..., None] * applies
            links.append(Link(flow, slopes))
        if not self.grid.is_cut:
            return Generator(exits, exit_slopes, links, self.arrival)
        # The last cell takes whatever leaves the deepest level, with that level's factors put back.
        last = self.grid.levels[-1].cells
        factor, slopes = jnp.exp(design.holds[last] @ params), None
        if exit_slopes is not None:
            slopes = (factor[:, None] * (exit_slopes[last] + exits[last, None] * design.holds[last]))[None]
            exit_slopes = jnp.pad(exit_slopes, ((0, 1), (0, 0)))
        links.append(Link((factor * exits[last])[None], slopes))
        return Generator(jnp.append(exits, 0.0), exit_slopes, links, self.arrival)


def _rates(params: Vector, design: _Design) -> Float[Array, "state list"]:
    """The rate of joining each list from each state. Meaningless for a list that the state holds."""
    return jnp.exp(jnp.minimum(design.awaits @ (params[:, None] * design.changes), _LARGEST_LOG_RATE))
