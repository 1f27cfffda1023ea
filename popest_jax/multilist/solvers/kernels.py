"""Which kernel evaluates a model, on which cells, and at what cost."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from popest_jax.errors import InputError
from popest_jax.multilist.data.overlaps import Overlaps
from popest_jax.multilist.data.patterns import Lattice, lattice, members
from popest_jax.multilist.models import LogLinearModel, MarkovChain
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import possible_patterns
from popest_jax.multilist.models.terms import Term
from popest_jax.multilist.solvers.chain.contour import STEP_RATE
from popest_jax.multilist.solvers.chain.graph import build_graph
from popest_jax.multilist.solvers.chain.kernel import ChainKernel
from popest_jax.multilist.solvers.loglinear import LogLinearKernel
from popest_jax.multilist.solvers.plain import PlainKernel
from popest_jax.multilist.solvers.poisson import NO_SET, Columns

Kernel = ChainKernel | LogLinearKernel | PlainKernel

MAX_TERMS = 1000
MAX_STATES = 1 << 16
# A subclass of these has other equations, and so takes the plain path.
_FAST = {MarkovChain: ChainKernel, LogLinearModel: LogLinearKernel}


class Grid(NamedTuple):
    """The sets on which a chain is solved (None for all), and the steps in time of its Hessian."""

    sets: Lattice | None = None
    steps: int = 1


WHOLE = Grid()


def kernel_type(model: Specification) -> type[Kernel]:
    """The model's fast kernel, or the plain one."""
    return _FAST.get(type(model.equations), PlainKernel)


def build_kernel(
    model: Specification, terms: Sequence[Term], grid: Grid, has_hessian: bool = False
) -> Kernel:
    """What evaluates the model with any of these terms."""
    n_lists = len(model.lists)
    if len(terms) > 2 * MAX_TERMS:
        raise InputError(f"The model has {len(terms):,} terms, which is too many. Give fewer with --term.")
    if kernel_type(model) is LogLinearKernel:
        return LogLinearKernel(possible_patterns(model), n_lists, model.heterogeneity, model.classes)
    if kernel_type(model) is PlainKernel:
        if n_lists > (most := 8 if model.in_time else 16):
            raise InputError(f"The model {model.equations.name} takes at most {most} lists. Merge some.")
        return PlainKernel(possible_patterns(model), dataclasses.replace(model, terms=()))
    if (states := len(grid.sets.states) if grid.sets else 1 << n_lists) > MAX_STATES:
        raise InputError(
            f"The chain would have {states:,} states, and the limit is {MAX_STATES:,} (16 lists). "
            "Use --model loglinear, or merge the smallest lists."
        )
    graph = build_graph(model, grid.sets or lattice(n_lists), grid.steps)
    has_hessian |= graph.is_sparse or model.classes > 1
    order = max(2, *(len(term.lists) for term in terms)) if has_hessian else 0
    return ChainKernel(graph, any(term.directed for term in terms), model.classes, order)


def columns_of(model: Specification, terms: Sequence[Term]) -> Columns:
    """The terms as arrays. Those without lists are the level, and then the model's own parameters."""
    sets = [model.bits(term.lists) or NO_SET for term in terms[1:]]
    targets = [model.bits(term.lists[term.directed :]) for term in terms]
    return Columns(np.array([0, *sets], np.int32), np.array(targets, np.int32))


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


def steps_in_time(overlaps: Overlaps, n_lists: int) -> int:
    """The steps of a `Grid`, with room for terms that raise the rates."""
    _, shares = rough_fit((overlaps.low + overlaps.span / 2)[None], members(overlaps.patterns, n_lists))
    return math.ceil(-np.log1p(-shares).sum() / (0.75 * STEP_RATE))


def operations(kernel: Kernel, width: int) -> float:
    """About how many numbers one evaluation works through, with `width` parameters."""
    cells = np.size(kernel.possible)
    if isinstance(kernel, ChainKernel):
        return 2 * cells * width * (len(kernel.graph.rule.nodes) + 2) * kernel.classes * (1 + kernel.directed)
    if isinstance(kernel, PlainKernel):
        return cells * width * (cells**2 if kernel.model.in_time else 4)
    return 8 * cells * (1 + kernel.n_heterogeneity)
