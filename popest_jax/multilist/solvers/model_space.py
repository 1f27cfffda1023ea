"""Every parameter that the models of one search may have.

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
from popest_jax.multilist.data.patterns import Patterns, contains, lattice, members, positions
from popest_jax.multilist.models.heterogeneity import heterogeneity_names
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import prerequisites, reach
from popest_jax.multilist.models.terms import Term
from popest_jax.multilist.solvers.kernels import (
    MAX_TERMS,
    WHOLE,
    Grid,
    Kernel,
    build_kernel,
    columns_of,
    rough_fit,
)
from popest_jax.multilist.solvers.poisson import NO_SET, Columns

Mask = Bool[np.ndarray, " parameter"]
Masks = Bool[np.ndarray, "model parameter"]
Gram = Float[np.ndarray, "parameter parameter"]

_SMALL_STATES = 2048
_ZERO = 1e-7


class Tally(NamedTuple):
    """Tables, cell by cell. When they are `complete`, the first cell is a supposed count of the unseen."""

    low: Float[np.ndarray, "table cell"]
    span: Float[np.ndarray, "table cell"]
    complete: bool = False

    def resampled(self, people: int, weights: np.ndarray, count: int, random: np.random.Generator) -> "Tally":
        """Tables drawn by the cells' weights. A suppressed cell stays so while it is in its range."""
        cells, low = np.flatnonzero(weights > 0), np.zeros((count, len(weights)))
        low[:, cells] = random.multinomial(people, weights[cells] / weights[cells].sum(), count)
        low[:, 0] = 0
        if not self.span.any():
            return Tally(low, np.broadcast_to(self.span, low.shape))
        is_hidden = (low >= self.low) & (low <= self.low + self.span)
        return Tally(np.where(is_hidden, self.low, low), self.span * is_hidden)


@dataclasses.dataclass(frozen=True, eq=False)
class ModelSpace:
    """The parameters are the level, those of heterogeneity, the lists and then the terms.

    Attributes:
        terms: each parameter's term; the level and heterogeneity have one with no lists.
        required: the parameters of every model.
        redundant: the terms that were asked for, but that change nothing beside the others.
        gram: the products of the terms' columns, once the required ones are taken out.
        widest: the widest range of a suppressed count, padded.
        visible: the patterns that could be seen, as far as the checks of existence need them.
        verdicts: those of the slowest of these checks, which are kept.
    """

    model: Specification
    kernel: Kernel
    names: tuple[str, ...]
    terms: tuple[Term, ...]
    sets: Int[np.ndarray, " parameter"]
    targets: Int[np.ndarray, " parameter"]
    required: Mask
    redundant: tuple[Term, ...]
    gram: Gram
    widest: int
    visible: Patterns
    verdicts: dict[bytes, bool] = dataclasses.field(default_factory=dict)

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
        """How many lists each parameter's term has."""
        return np.array([len(term.lists) for term in self.terms])

    @functools.cached_property
    def is_heterogeneity(self) -> Mask:
        return self.sets == NO_SET

    @functools.cached_property
    def lower(self) -> Float[np.ndarray, " parameter"]:
        """Each parameter's lower bound."""
        return np.where(self.is_heterogeneity & (self.model.heterogeneity == "chao"), 0.0, -np.inf)

    @functools.cached_property
    def needs(self) -> Gram:
        """1 where the row's term may only enter after the column's, which keeps models hierarchical."""
        is_below = contains(self.sets, self.sets) & (self.sets[:, None] != self.sets)
        return (is_below & (self.sets == self.targets) & ~self.required).astype(float)

    @functools.cached_property
    def overlap_columns(self) -> Float[np.ndarray, "cell parameter"]:
        """Whether each cell holds all the lists of each parameter."""
        return contains(self.patterns, self.sets).astype(float)

    def term_names(self, mask: Mask) -> list[str]:
        """A model's terms of two lists or more."""
        return [self.names[index] for index in np.flatnonzero(mask & (self.orders > 1))]

    def addable(self, masks: Masks) -> Masks:
        """The terms that each model could take next."""
        return ~masks & (~masks @ self.needs.T == 0)

    def droppable(self, masks: Masks) -> Masks:
        """The terms that each model could lose next."""
        return masks & ~self.required & (masks @ self.needs == 0)

    def largest(self) -> Mask:
        """The model with every term that those before it do not imply."""
        return self.required | _independent_columns(self.gram, ~self.required)[0]

    def tally(self, overlaps: Overlaps) -> Tally:
        """The counts, in the kernel's cells. A range in a cell that cannot occur stands for zero."""
        low, span = np.zeros((2, 1, len(self.patterns)))
        cells = positions(self.patterns, overlaps.patterns)
        low[0, cells], span[0, cells] = overlaps.low, overlaps.span
        return Tally(low, span * self.possible)

    def starts(self, tally: Tally) -> Float[np.ndarray, "table parameter"]:
        """Independent lists, with N from their pairs' overlaps."""
        model, counts = self.model, tally.low + tally.span / 2
        cells = 1 + np.flatnonzero(counts[:, 1:].any(axis=0))
        on = members(self.patterns[cells], len(model.lists))
        size, shares = rough_fit(counts[:, cells], on, tally.low[:, :1] if tally.complete else None)
        missed = np.log1p(-shares)
        effects = np.log(-missed) if model.in_time else np.log(shares) - missed
        params = np.zeros((len(counts), len(self.sets)))
        params[:, 0] = np.log(size) + (0 if model.in_time else missed.sum(axis=1))
        params[:, self.orders == 1] = effects[:, [model.lists.index(name) for name in model.used]]
        params[:, 1 : 1 + len(model.equations.parameters)] = [own.mean for own in model.equations.parameters]
        return params


def model_space(
    model: Specification, max_order: int = 1, directed: bool = False, grid: Grid = WHOLE, widest: int = 0
) -> ModelSpace:
    """The model's own parameters, and the terms of up to `max_order` lists that a search may add."""
    own = [prior.name for prior in model.equations.parameters]
    own += heterogeneity_names(model.heterogeneity, model.classes, len(model.lists))
    given = [Term(())] * (1 + len(own)) + [Term((name,)) for name in model.used] + list(model.kept_terms)
    terms = given + [term for term in _candidates(model.used, max_order, directed) if term not in given]
    kernel, (sets, targets) = build_kernel(model, terms, grid), map(np.asarray, columns_of(model, terms))

    is_given = np.arange(len(terms)) < len(given)
    gram, visible = _column_products(model, kernel, sets, targets)
    required, gram = _independent_columns(gram, is_given)
    required[: 1 + len(own)] = True
    if closed := [name for name in model.used if not required[terms.index(Term((name,)))]]:
        raise InputError(f"Nobody could ever join {closed[0]!r}. Change --window or --ordered.")
    redundant = tuple(term for term in model.terms if not required[terms.index(term)])
    keep = np.flatnonzero(required | (~is_given & _distinct_columns(gram)))
    kept, gram = tuple(terms[index] for index in keep), gram[np.ix_(keep, keep)]
    names = ("log_N" if model.in_time else "log_unseen", *own, *map(str, kept[1 + len(own) :]))
    sets, targets, required = sets[keep], targets[keep], required[keep]
    return ModelSpace(model, kernel, names, kept, sets, targets, required, redundant, gram, widest, visible)


def _candidates(lists: Sequence[str], max_order: int, directed: bool) -> list[Term]:
    # No data can estimate the term of all the lists together with those below it.
    orders = range(2, min(max_order, len(lists) - 1) + 1)
    if (count := sum(math.comb(len(lists), order) for order in orders)) > MAX_TERMS:
        raise InputError(
            f"The search would weigh {count:,} terms; the limit is {MAX_TERMS:,}. Lower --max-order."
        )
    terms = [Term(names) for order in orders for names in combinations(lists, order)]
    return terms + [Term(pair, True) for pair in permutations(lists, 2) if directed and orders]


def _column_products(
    model: Specification, kernel: Kernel, sets: Patterns, targets: Patterns
) -> tuple[Gram, Patterns]:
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


def _independent_columns(gram: Gram, wanted: Mask) -> tuple[Mask, Gram]:
    """The wanted columns that those before them do not span, and the products of what is left of all."""
    kept, gram = np.zeros_like(wanted), gram.copy()
    for index in np.flatnonzero(wanted):
        if gram[index, index] > _ZERO:
            kept[index] = True
            gram -= np.outer(gram[index], gram[index] / gram[index, index])
    return kept, gram


def _distinct_columns(gram: Gram) -> Mask:
    """The columns that are neither zero nor a multiple of an earlier one."""
    is_real = np.diagonal(gram) > _ZERO
    lengths = np.sqrt(np.where(is_real, np.diagonal(gram), np.inf))
    return is_real & ~np.tril(np.abs(gram) / np.outer(lengths, lengths) > 1 - 1e-9, -1).any(axis=1)
