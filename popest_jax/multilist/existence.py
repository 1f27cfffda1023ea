"""Whether N has a finite and unique estimate, from the cells that hold someone.

The likelihood never falls along a direction that leaves those cells alone and raises no empty cell. N has
an estimate when no such direction raises the unseen cell. By Farkas's lemma, that is when the unseen cell's
row of the design is a combination of the others, with no negative weight on an empty cell.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from popest_jax.multilist.lattice import REST, Patterns, contains
from popest_jax.multilist.loglinear import heterogeneity_columns
from popest_jax.multilist.problem import Mask, Masks, Problem, Tally

_RIDGE = 1e-10
_MEMORY_BYTES = 64 * 2**20


class Support(NamedTuple):
    """What a pattern of zeros implies.

    Attributes:
        empty: the terms that nobody has, whose estimate is minus infinity.
        gram: the products of the design's columns over the cells that hold someone.
        always: whether every model of the problem passes.
        verdicts: the models that needed the full test, with its answer.
    """

    cells: Patterns
    empty: Mask
    gram: Float[np.ndarray, "parameter parameter"]
    always: bool
    verdicts: dict[bytes, bool]


def _design(problem: Problem, patterns: Patterns, mask: Mask | slice) -> Float[np.ndarray, "cell column"]:
    """The log-linear part of a model. Directed terms and classes have none, and are judged after the fit."""
    design = contains(patterns, problem.sets[mask]) * (problem.sets == problem.targets)[mask].astype(float)
    if problem.model.heterogeneity:
        by_size = heterogeneity_columns(problem.model.heterogeneity, len(problem.model.lists))
        design[:, 1 : 1 + by_size.shape[1]] = by_size[np.bitwise_count(patterns)]
    return design


def support_of(problem: Problem, tally: Tally) -> Support:
    if (known := problem.memory.get(tally.support)) is None:
        cells = np.frombuffer(tally.support, int)
        patterns = problem.patterns[cells]
        empty = ~contains(patterns, problem.sets).any(axis=0) & (problem.orders > 0)
        design = _design(problem, patterns[patterns != REST], slice(None))
        gram = design.T @ design
        known = Support(cells, empty, gram, bool(_is_spanned(gram[None])[0]), {})
        if len(problem.memory) * (gram.nbytes + 2 * cells.nbytes + 1000) > _MEMORY_BYTES:
            problem.memory.clear()
        problem.memory[tally.support] = known
    return known


def _is_spanned(grams: Float[np.ndarray, "model column column"]) -> Bool[np.ndarray, " model"]:
    """Whether the cells that hold someone fix the level alone: the cheap case, with no empty cell needed."""
    identity = np.eye(grams.shape[1])
    ridge = _RIDGE * np.maximum(grams[:, :1, :1] / 100, 1)
    # The ridge times the level's variance tends to the share of the level that lies outside the span.
    return np.linalg.solve(grams + ridge * identity, identity[0])[:, 0] * ridge[:, 0, 0] < 1e-6


def have_estimates(problem: Problem, supports: list[Support], masks: Masks) -> Bool[np.ndarray, " model"]:
    """One verdict for each model, each with its own table's support."""
    verdicts = np.array([support.always for support in supports])
    if len(doubtful := np.flatnonzero(~verdicts)):
        width = masks[doubtful].sum(axis=1).max()
        order = np.argsort(~masks[doubtful], axis=1, kind="stable")[:, :width]
        used = np.take_along_axis(masks[doubtful], order, axis=1)
        grams = np.stack(
            [supports[row].gram[at[:, None], at] for row, at in zip(doubtful, order, strict=True)]
        )
        verdicts[doubtful] = _is_spanned(grams * (used[:, :, None] & used[:, None]))
    for row in np.flatnonzero(~verdicts):
        known, key = supports[row].verdicts, masks[row].tobytes()
        if key not in known:
            known[key] = _is_in_cone(problem, supports[row], masks[row])
        verdicts[row] = known[key]
    return verdicts


def _is_in_cone(problem: Problem, support: Support, mask: Mask) -> bool:
    from scipy.optimize import nnls

    values, vectors = np.linalg.eigh(support.gram[np.ix_(mask, mask)])
    unfixed = vectors[:, values < 1e-11 * max(values[-1], 1)]
    is_empty = problem.possible & (problem.patterns > 0)
    is_empty[support.cells] = False
    # A bound on a coefficient limits the directions just as an empty cell does.
    bounds = -np.eye(mask.sum())[np.isfinite(problem.lower[mask])]
    rows = np.vstack([_design(problem, problem.patterns[is_empty], mask), bounds]) @ unfixed
    rows = rows[np.abs(rows).max(axis=1, initial=0) > 1e-7]
    gap = nnls(rows.T, unfixed[0], maxiter=100 * len(mask))[1] if len(rows) else np.linalg.norm(unfixed[0])
    return bool(gap < 1e-6)
