"""A family of models: one kernel, and every parameter that any of them may have.

A model is a mask over these parameters, so one compiled program fits them all.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.errors import InputError
from popest_jax.multilist.data.overlaps import Overlaps
from popest_jax.multilist.data.patterns import Lattice, Patterns, contains, lattice, members
from popest_jax.multilist.models import LogLinearModel, MarkovChain
from popest_jax.multilist.models.heterogeneity import heterogeneity_columns
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import possible_patterns, prerequisites, reach
from popest_jax.multilist.models.terms import Term
from popest_jax.multilist.solvers.chain import ChainKernel
from popest_jax.multilist.solvers.graph import build_graph
from popest_jax.multilist.solvers.loglinear import LogLinearKernel
from popest_jax.multilist.solvers.plain import PlainKernel
from popest_jax.multilist.solvers.poisson import NO_SET, Columns

Kernel = ChainKernel | LogLinearKernel | PlainKernel
Mask = Bool[np.ndarray, " parameter"]
Masks = Bool[np.ndarray, "model parameter"]
Values = Float[np.ndarray, " cell"]

MAX_TERMS = 1000
MAX_STATES = 1 << 16
# The models that have a fast solver. A subclass has other equations, and so takes the plain path.
_FAST = {MarkovChain: ChainKernel, LogLinearModel: LogLinearKernel}
_MOST_PLAIN_LISTS = {True: 8, False: 16}
_SMALL_STATES = 2048
_ZERO = 1e-7


class Tally(NamedTuple):
    """Tables, cell by cell. When they are `complete`, the first cell is a supposed count of the unseen."""

    low: Float[np.ndarray, "table cell"]
    span: Float[np.ndarray, "table cell"]
    complete: bool = False


class Extent(NamedTuple):
    """The sets that a chain needs (None for all), its steps in time, and the widest suppressed range."""

    grid: Lattice | None = None
    steps: int = 1
    widest: int = 0
    has_hessian: bool = False


class Scope(NamedTuple):
    """The terms that a search may add: none below order 2."""

    max_order: int = 1
    directed: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The parameters are the level, those of heterogeneity, the lists and then the terms.

    Attributes:
        terms: each parameter's term; the level and heterogeneity have one with no lists.
        required: the parameters of every model.
        redundant: the terms that were asked for, but that change nothing beside the others.
        needs: 1 where a term may only enter after another.
        widest: the widest range of a suppressed count, padded.
        visible: the patterns that could be seen, as far as the checks of existence need them.
        memory: the verdicts of the slowest of those checks.
    """

    model: Specification
    kernel: Kernel
    names: tuple[str, ...]
    terms: tuple[Term, ...]
    sets: Int[np.ndarray, " parameter"]
    targets: Int[np.ndarray, " parameter"]
    required: Mask
    redundant: tuple[Term, ...]
    needs: Float[np.ndarray, "parameter parameter"]
    gram: Float[np.ndarray, "parameter parameter"]
    widest: int
    visible: Patterns
    memory: dict[bytes, bool] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def patterns(self) -> Patterns:
        return self.kernel.patterns

    @property
    def possible(self) -> Bool[np.ndarray, " cell"]:
        return np.asarray(self.kernel.possible)

    @property
    def columns(self) -> Columns:
        return Columns(self.sets, self.targets)

    @functools.cached_property
    def orders(self) -> Int[np.ndarray, " parameter"]:
        return np.array([len(term.lists) for term in self.terms])

    @functools.cached_property
    def is_heterogeneity(self) -> Mask:
        return self.sets == NO_SET

    @functools.cached_property
    def lower(self) -> Float[np.ndarray, " parameter"]:
        return np.where(self.is_heterogeneity & (self.model.heterogeneity == "chao"), 0.0, -np.inf)

    @functools.cached_property
    def overlap_columns(self) -> Float[np.ndarray, "cell parameter"]:
        """Whether each cell holds all the lists of each parameter."""
        return contains(self.patterns, self.sets).astype(float)

    @functools.cached_property
    def start_range(self) -> Float[np.ndarray, "2 parameter"]:
        """Where a chain may start: from a rate all but zero or infinite, the slope is too faint to return."""
        return np.array([(-np.inf, np.inf), (-25, 1.5), (-6, 6)])[np.minimum(self.orders, 2)].T

    def term_names(self, mask: Mask) -> list[str]:
        return [self.names[index] for index in np.flatnonzero(mask & (self.orders > 1))]

    def addable(self, masks: Masks) -> Masks:
        return ~masks & (~masks @ self.needs.T == 0)

    def droppable(self, masks: Masks) -> Masks:
        return masks & ~self.required & (masks @ self.needs == 0)

    def tally(self, overlaps: Overlaps) -> Tally:
        """The counts, in this problem's cells. A range in a cell that cannot occur stands for zero."""
        order = np.argsort(self.patterns)
        cells = order[np.searchsorted(self.patterns, overlaps.patterns, sorter=order)]
        low, span = np.zeros((2, len(order)))
        low[cells], span[cells] = overlaps.low, overlaps.span
        return Tally(low[None], (span * self.possible)[None])

    def starts(self, tally: Tally) -> Float[np.ndarray, "table parameter"]:
        """Independent lists, with N from their pairs' overlaps."""
        counts = tally.low + tally.span / 2
        cells = 1 + np.flatnonzero(counts[:, 1:].any(axis=0))
        unseen = tally.low[:, :1] if tally.complete else None
        size, shares = rough_fit(
            counts[:, cells], members(self.patterns[cells], len(self.model.lists)), unseen
        )
        missed = np.log1p(-shares)
        effects = np.log(-missed) if self.model.in_time else np.log(shares) - missed
        params = np.zeros((len(counts), len(self.sets)))
        params[:, 0] = np.log(size) + (0 if self.model.in_time else missed.sum(axis=1))
        params[:, self.orders == 1] = effects[:, [self.model.lists.index(name) for name in self.model.used]]
        for place, prior in enumerate(self.model.equations.parameters, start=1):
            params[:, place] = prior.mean
        return params

    def independent(self, mask: Mask) -> Mask:
        """The mask without the terms that those before them imply."""
        return self.required | independent_columns(self.gram, mask & ~self.required)[0]


def rough_fit(
    counts: Float[np.ndarray, "table cell"],
    on: Bool[np.ndarray, "cell list"],
    unseen: Float[np.ndarray, "table 1"] | None = None,
) -> tuple[Float[np.ndarray, " table"], Float[np.ndarray, "table list"]]:
    """N from the pairs' overlaps, unless the unseen are given, and the share of it on each list."""
    totals, sizes, seen = counts @ on + 0.1, on.sum(axis=1), counts.sum(axis=1) + 0.5
    size = (totals.sum(axis=1) ** 2 - (totals**2).sum(axis=1)) / (counts @ (sizes * (sizes - 1)) + 1)
    size = np.maximum(size, 1.05 * seen) if unseen is None else seen + unseen[:, 0] + 0.5
    return size, totals / size[:, None]


def build_problem(model: Specification, scope: Scope | None = None, extent: Extent | None = None) -> Problem:
    scope, extent = scope or Scope(), extent or Extent()
    forced = [] if model.in_time else list(combinations(model.used, 2))
    forced = [Term(pair) for pair in forced if not set(pair).isdisjoint(model.absorbing)]
    asked = [*(Term((name,)) for name in model.used), *dict.fromkeys([*model.terms, *forced])]
    heterogeneity = _heterogeneity_names(model)
    given = [Term(())] * (1 + len(heterogeneity)) + asked
    terms = given + [term for term in _candidates(model.used, scope) if term not in asked]
    kernel = build_kernel(model, extent, terms)
    sets = np.array([model.bits(term.lists) for term in terms], np.int32)
    targets = np.array([model.bits(term.lists[term.directed :]) for term in terms], np.int32)
    sets[1 : 1 + len(heterogeneity)] = NO_SET

    is_given = np.arange(len(terms)) < len(given)
    gram, visible = column_products(model, kernel, sets, targets)
    required, gram = independent_columns(gram, is_given)
    required[: 1 + len(heterogeneity)] = True
    if closed := [name for name in model.used if not required[terms.index(Term((name,)))]]:
        raise InputError(f"Nobody could ever join {closed[0]!r}. Change --window or --ordered.")
    keep = np.flatnonzero(required | (~is_given & distinct_columns(gram)))
    kept = tuple(terms[index] for index in keep)
    redundant = tuple(term for term in model.terms if not required[terms.index(term)])
    names = ("log_N" if model.in_time else "log_unseen", *heterogeneity)
    names += tuple(str(term) for term in kept[len(names) :])
    sets, targets, required = sets[keep], targets[keep], required[keep]
    needs = contains(sets, sets) & (sets[:, None] != sets) & (sets == targets) & (sets != NO_SET)
    needs = (needs & ~required).astype(float)
    gram = gram[np.ix_(keep, keep)]
    return Problem(
        model, kernel, names, kept, sets, targets, required, redundant, needs, gram, extent.widest, visible
    )


def _heterogeneity_names(model: Specification) -> list[str]:
    if model.heterogeneity == "chao":
        return [f"chao_{m + 2}" for m in range(heterogeneity_columns("chao", len(model.lists)).shape[1])]
    numbers = range(2, model.classes + 1)
    classes = [f"class_{number}_{part}" for part in ("log_factor", "log_odds") for number in numbers]
    return (
        [model.heterogeneity]
        if model.heterogeneity
        else classes or [own.name for own in model.equations.parameters]
    )


def _candidates(lists: Sequence[str], scope: Scope) -> list[Term]:
    # No data can estimate the term of all the lists together with those below it.
    orders = range(2, min(scope.max_order, len(lists) - 1) + 1)
    if (count := sum(math.comb(len(lists), order) for order in orders)) > MAX_TERMS:
        raise InputError(
            f"The search would weigh {count:,} terms; the limit is {MAX_TERMS:,}. Lower --max-order."
        )
    terms = [Term(names) for order in orders for names in combinations(lists, order)]
    return terms + [Term(pair, True) for pair in permutations(lists, 2) if scope.directed and orders]


def solver_of(model: Specification) -> type[Kernel]:
    """The model's fast solver, or the plain path."""
    return _FAST.get(type(model.equations), PlainKernel)


def build_kernel(model: Specification, extent: Extent, terms: list[Term]) -> Kernel:
    """What evaluates the likelihood of any of these terms."""
    if len(terms) > 2 * MAX_TERMS:
        raise InputError(f"The model has {len(terms):,} terms, which is too many. Give fewer with --term.")
    if solver_of(model) is LogLinearKernel:
        return LogLinearKernel(possible_patterns(model), len(model.lists), model.heterogeneity, model.classes)
    if solver_of(model) is PlainKernel:
        if len(model.lists) > (most := _MOST_PLAIN_LISTS[model.in_time]):
            raise InputError(f"The model {model.equations.name} takes at most {most} lists. Merge some.")
        return PlainKernel(possible_patterns(model), dataclasses.replace(model, terms=()))
    if (states := len(extent.grid.states) if extent.grid else 1 << len(model.lists)) > MAX_STATES:
        raise InputError(
            f"The chain would have {states:,} states, and the limit is {MAX_STATES:,} (16 lists). "
            "Use --model loglinear, or merge the smallest lists."
        )
    graph = build_graph(model, extent.grid or lattice(len(model.lists)), extent.steps)
    has_hessian = extent.has_hessian or graph.is_sparse or model.classes > 1
    order = max(2, *(len(term.lists) for term in terms)) if has_hessian else 0
    return ChainKernel(graph, any(term.directed for term in terms), model.classes, order)


def column_products(
    model: Specification,
    kernel: Kernel,
    sets: Int[np.ndarray, " p"],
    targets: Int[np.ndarray, " p"],
) -> tuple[Float[np.ndarray, "p p"], Patterns]:
    """Products of the terms' columns, over the chain's steps or the other model's cells; and those cells.

    The small states, and those at which each term first acts, show every dependence among the columns.
    """
    n_lists = len(model.lists)
    closed = sets | np.bitwise_or.reduce(members(sets, n_lists) * prerequisites(model), axis=1)
    first = closed[sets != NO_SET, None] & ~np.append(0, 1 << np.arange(n_lists))
    small = np.argsort(np.bitwise_count(np.arange(1 << n_lists)), kind="stable")[:_SMALL_STATES]
    telling = np.union1d(small, first)
    if not model.in_time:
        visible = np.flatnonzero(kernel.possible)
        cells = telling[np.asarray(kernel.possible)[telling]]
        design = contains(cells, sets).astype(float)
        if model.heterogeneity == "darroch":  # Its column is the sum of all the pairs'.
            design[:, 1] = (np.bitwise_count(cells) / n_lists) ** 2
    else:
        grid = lattice(n_lists, np.append(telling, kernel.patterns.clip(0)))
        reached, taken = reach(model, grid)
        visible = grid.states[reached]
        state, joined = np.nonzero(taken & np.isin(grid.states, telling)[:, None])
        design = contains(grid.states[state] | 1 << joined, sets) & (targets >> joined[:, None] & 1 == 1)
    design = design.astype(float)
    return design.T @ design, visible[1:]


def independent_columns(
    gram: Float[np.ndarray, "p p"], wanted: Mask
) -> tuple[Mask, Float[np.ndarray, "p p"]]:
    """The wanted columns that those before them do not span, and the products of what is left of all."""
    kept, gram = np.zeros_like(wanted), gram.copy()
    for index in np.flatnonzero(wanted):
        if gram[index, index] > _ZERO:
            kept[index] = True
            gram -= np.outer(gram[index], gram[index] / gram[index, index])
    return kept, gram


def distinct_columns(gram: Float[np.ndarray, "p p"]) -> Mask:
    """The columns that are neither zero nor a multiple of an earlier one."""
    is_real = np.diagonal(gram) > _ZERO
    lengths = np.sqrt(np.where(is_real, np.diagonal(gram), np.inf))
    return is_real & ~np.tril(np.abs(gram) / np.outer(lengths, lengths) > 1 - 1e-9, -1).any(axis=1)
