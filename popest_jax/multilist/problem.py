"""A family of models: one kernel, and every parameter that any of them may have.

A model is a mask over these parameters, so one compiled program fits them all.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import combinations, permutations
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.errors import InputError
from popest_jax.multilist.chain import ChainKernel
from popest_jax.multilist.columns import NO_SET, Columns
from popest_jax.multilist.data import Overlaps
from popest_jax.multilist.lattice import Patterns, contains, members, prerequisites, reach
from popest_jax.multilist.loglinear import LogLinearKernel, heterogeneity_columns
from popest_jax.multilist.specification import Specification
from popest_jax.multilist.terms import Term

Kernel = ChainKernel | LogLinearKernel
Mask = Bool[np.ndarray, " parameter"]
Masks = Bool[np.ndarray, "model parameter"]
Values = Float[np.ndarray, " cell"]

MAX_TERMS = 1000
MAX_STATES = 1 << 16

_SMALL_STATES = 2048
_ZERO = 1e-7


class Tally:
    """One table, cell by cell. When it is `complete`, the first cell is a supposed count of the unseen."""

    def __init__(self, low: Values, span: Values, complete: bool = False) -> None:
        self.low, self.span, self.complete = low, span, complete

    @functools.cached_property
    def support(self) -> bytes:
        """The cells that surely hold someone, which alone decide whether an estimate exists."""
        return (1 + np.flatnonzero(self.low[1:])).tobytes()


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
        needs: whether a term may only enter after another.
        widest: the widest range of a suppressed count, padded.
        memory: what is known of each support, for the checks of existence.
    """

    model: Specification
    kernel: Kernel
    names: tuple[str, ...]
    terms: tuple[Term, ...]
    sets: Int[np.ndarray, " parameter"]
    targets: Int[np.ndarray, " parameter"]
    required: Mask
    redundant: tuple[Term, ...]
    needs: Bool[np.ndarray, "parameter parameter"]
    gram: Float[np.ndarray, "parameter parameter"]
    widest: int
    memory: dict[bytes, Any] = dataclasses.field(default_factory=dict)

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

    def addable(self, mask: Mask) -> Mask:
        return ~mask & ~(self.needs @ ~mask)

    def droppable(self, mask: Mask) -> Mask:
        return mask & ~self.required & ~(mask @ self.needs)

    def tally(self, overlaps: Overlaps) -> Tally:
        """The counts, in this problem's cells. A range in a cell that cannot occur stands for zero."""
        order = np.argsort(self.patterns)
        cells = order[np.searchsorted(self.patterns, overlaps.patterns, sorter=order)]
        low, span = np.zeros((2, len(order)))
        low[cells], span[cells] = overlaps.low, overlaps.span
        return Tally(low, span * self.possible)

    def start(self, tally: Tally) -> Float[np.ndarray, " parameter"]:
        """Independent lists, with N from their pairs' overlaps."""
        cells = 1 + np.flatnonzero((tally.low + tally.span)[1:])
        counts = tally.low[cells] + tally.span[cells] / 2
        on = members(self.patterns[cells], len(self.model.lists))
        totals, sizes, seen = counts @ on + 0.1, on.sum(axis=1), counts.sum() + 0.5
        size = (totals.sum() ** 2 - totals @ totals) / (counts @ (sizes * (sizes - 1)) + 1)
        size = seen + tally.low[0] + 0.5 if tally.complete else max(size, 1.05 * seen)
        missed = np.log1p(-totals / size)
        effects = np.log(-missed) if self.model.is_chain else np.log(totals / size) - missed
        params = np.zeros(len(self.sets))
        params[0] = math.log(size) + (0 if self.model.is_chain else missed.sum())
        params[self.orders == 1] = effects[[self.model.lists.index(name) for name in self.model.used]]
        return params

    def independent(self, mask: Mask) -> Mask:
        """The mask without the terms that those before them imply."""
        return self.required | _independent(self.gram, mask & ~self.required)[0]


def build_problem(
    model: Specification, scope: Scope | None = None, depth: int | None = None, widest: int = 0
) -> Problem:
    """`depth` cuts the chain's lattice; nobody may have been seen on more lists than that."""
    scope = scope or Scope()
    forced = [] if model.is_chain else list(combinations(model.used, 2))
    forced = [Term(pair) for pair in forced if not set(pair).isdisjoint(model.absorbing)]
    asked = [*(Term((name,)) for name in model.used), *dict.fromkeys([*model.terms, *forced])]
    heterogeneity = _heterogeneity_names(model)
    given = [Term(())] * (1 + len(heterogeneity)) + asked
    terms = given + [term for term in _candidates(model.used, scope) if term not in asked]
    kernel = _kernel(model, depth, scope.directed or any(term.directed for term in terms), len(terms))
    sets = np.array([model.bits(term.lists) for term in terms], np.int32)
    targets = np.array([model.bits(term.lists[term.directed :]) for term in terms], np.int32)
    sets[1 : 1 + len(heterogeneity)] = NO_SET

    is_given = np.arange(len(terms)) < len(given)
    required, gram = _independent(_gram(model, kernel, sets, targets), is_given)
    required[: 1 + len(heterogeneity)] = True
    if closed := [name for name in model.used if not required[terms.index(Term((name,)))]]:
        raise InputError(f"Nobody could ever join {closed[0]!r}. Change --window or --ordered.")
    keep = np.flatnonzero(required | (~is_given & _distinct(gram)))
    kept = tuple(terms[index] for index in keep)
    redundant = tuple(term for term in model.terms if not required[terms.index(term)])
    names = ("log_N" if model.is_chain else "log_unseen", *heterogeneity)
    names += tuple(str(term) for term in kept[len(names) :])
    sets, targets, required = sets[keep], targets[keep], required[keep]
    needs = contains(sets, sets) & (sets[:, None] != sets) & (sets == targets) & (sets != NO_SET)
    needs &= ~required
    gram = gram[np.ix_(keep, keep)]
    return Problem(model, kernel, names, kept, sets, targets, required, redundant, needs, gram, widest)


def _heterogeneity_names(model: Specification) -> list[str]:
    if model.heterogeneity == "chao":
        return [f"chao_{m + 2}" for m in range(heterogeneity_columns("chao", len(model.lists)).shape[1])]
    numbers = range(2, model.classes + 1)
    classes = [f"class_{number}_{part}" for part in ("log_factor", "log_odds") for number in numbers]
    return [model.heterogeneity] if model.heterogeneity else classes


def _candidates(lists: Sequence[str], scope: Scope) -> list[Term]:
    # No data can estimate the term of all the lists together with those below it.
    orders = range(2, min(scope.max_order, len(lists) - 1) + 1)
    if (count := sum(math.comb(len(lists), order) for order in orders)) > MAX_TERMS:
        raise InputError(
            f"The search would weigh {count:,} terms; the limit is {MAX_TERMS:,}. Lower --max-order."
        )
    terms = [Term(names) for order in orders for names in combinations(lists, order)]
    return terms + [Term(pair, True) for pair in permutations(lists, 2) if scope.directed and orders]


def _kernel(model: Specification, depth: int | None, directed: bool, n_terms: int) -> Kernel:
    if n_terms > 2 * MAX_TERMS:
        raise InputError(f"The model has {n_terms:,} terms, which is too many. Give fewer with --term.")
    if not model.is_chain:
        return LogLinearKernel.of(model)
    depth = len(model.lists) if depth is None else depth
    if (states := sum(math.comb(len(model.lists), size) for size in range(depth + 1))) > MAX_STATES:
        raise InputError(
            f"The chain would have {states:,} states, and the limit is {MAX_STATES:,} (16 lists). "
            "Use --model loglinear, or merge the smallest lists."
        )
    return ChainKernel.of(model, depth, directed)


def _gram(
    model: Specification, kernel: Kernel, sets: Int[np.ndarray, " p"], targets: Int[np.ndarray, " p"]
) -> Float[np.ndarray, "p p"]:
    """Products of the terms' columns: over the chain's steps, or over the log-linear model's cells.

    The small states, and those at which each term first acts, show every dependence among the columns.
    """
    n_lists = len(model.lists)
    states = kernel.grid.states if isinstance(kernel, ChainKernel) else kernel.patterns
    closed = sets | np.bitwise_or.reduce(members(sets, n_lists) * prerequisites(model), axis=1)
    first = closed[:, None] & ~np.append(0, 1 << np.arange(n_lists))
    small = np.argsort(np.bitwise_count(states), kind="stable")[:_SMALL_STATES]
    rows = np.union1d(small, np.flatnonzero(np.isin(states, first)))
    if isinstance(kernel, LogLinearKernel):
        cells = states[rows[np.asarray(kernel.possible)[rows]]]
        design = contains(cells, sets).astype(float)
        if model.heterogeneity == "darroch":  # Its column is the sum of all the pairs'.
            design[:, 1] = (np.bitwise_count(cells) / n_lists) ** 2
    else:
        state, joined = np.nonzero(reach(model, kernel.grid)[1][rows])
        design = contains(states[rows[state]] | 1 << joined, sets) & (targets >> joined[:, None] & 1 == 1)
    design = design.astype(float)
    return design.T @ design


def _independent(gram: Float[np.ndarray, "p p"], wanted: Mask) -> tuple[Mask, Float[np.ndarray, "p p"]]:
    """The wanted columns that those before them do not span, and the products of what is left of all."""
    kept, gram = np.zeros_like(wanted), gram.copy()
    for index in np.flatnonzero(wanted):
        if gram[index, index] > _ZERO:
            kept[index] = True
            gram -= np.outer(gram[index], gram[index] / gram[index, index])
    return kept, gram


def _distinct(gram: Float[np.ndarray, "p p"]) -> Mask:
    """The columns that are neither zero nor a multiple of an earlier one."""
    is_real = np.diagonal(gram) > _ZERO
    lengths = np.sqrt(np.where(is_real, np.diagonal(gram), np.inf))
    return is_real & ~np.tril(np.abs(gram) / np.outer(lengths, lengths) > 1 - 1e-9, -1).any(axis=1)
