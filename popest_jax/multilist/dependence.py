"""Which terms change a model, and which are implied by the others."""

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.multilist.chain import ChainKernel
from popest_jax.multilist.columns import NO_SET
from popest_jax.multilist.lattice import Patterns, contains, lattice, members, prerequisites, reach
from popest_jax.multilist.loglinear import LogLinearKernel
from popest_jax.multilist.specification import Specification

_Mask = Bool[np.ndarray, " p"]

_SMALL_STATES = 2048
_ZERO = 1e-7


def column_products(
    model: Specification,
    kernel: ChainKernel | LogLinearKernel,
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
    if isinstance(kernel, LogLinearKernel):
        visible = np.flatnonzero(kernel.possible)
        cells = telling[np.asarray(kernel.possible)[telling]]
        design = contains(cells, sets).astype(float)
        if model.heterogeneity == "darroch":  # Its column is the sum of all the pairs'.
            design[:, 1] = (np.bitwise_count(cells) / n_lists) ** 2
    else:
        grid = lattice(n_lists, np.append(telling, kernel.graph.states))
        reached, taken = reach(model, grid)
        visible = grid.states[reached]
        state, joined = np.nonzero(taken & np.isin(grid.states, telling)[:, None])
        design = contains(grid.states[state] | 1 << joined, sets) & (targets >> joined[:, None] & 1 == 1)
    design = design.astype(float)
    return design.T @ design, visible[1:]


def independent_columns(
    gram: Float[np.ndarray, "p p"], wanted: _Mask
) -> tuple[_Mask, Float[np.ndarray, "p p"]]:
    """The wanted columns that those before them do not span, and the products of what is left of all."""
    kept, gram = np.zeros_like(wanted), gram.copy()
    for index in np.flatnonzero(wanted):
        if gram[index, index] > _ZERO:
            kept[index] = True
            gram -= np.outer(gram[index], gram[index] / gram[index, index])
    return kept, gram


def distinct_columns(gram: Float[np.ndarray, "p p"]) -> _Mask:
    """The columns that are neither zero nor a multiple of an earlier one."""
    is_real = np.diagonal(gram) > _ZERO
    lengths = np.sqrt(np.where(is_real, np.diagonal(gram), np.inf))
    return is_real & ~np.tril(np.abs(gram) / np.outer(lengths, lengths) > 1 - 1e-9, -1).any(axis=1)
