"""Whether N has a finite and unique estimate, from the cells that hold someone.

The likelihood never falls along a direction that leaves those cells alone and raises no empty cell. N has
an estimate when no such direction raises the unseen cell. By Farkas's lemma, that is when the unseen cell's
row of the design is a combination of the others, with no negative weight on an empty cell.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.multilist.data.patterns import Patterns, contains
from popest_jax.multilist.models.heterogeneity import heterogeneity_columns
from popest_jax.multilist.solvers.model_space import Mask, Masks, ModelSpace

Verdicts = Bool[np.ndarray, " model"]

_RIDGE = 1e-10
_MOST_REMEMBERED = 100_000
_SPANNING_CELLS = 512


def _design(space: ModelSpace, patterns: Patterns, mask: Mask | slice) -> Float[np.ndarray, "cell column"]:
    """The log-linear part of a model. Directed terms and classes have none, and are judged after the fit."""
    design = contains(patterns, space.sets[mask]) * (space.sets == space.targets)[mask].astype(float)
    if space.model.heterogeneity:
        by_size = heterogeneity_columns(space.model.heterogeneity, len(space.model.lists))
        design[:, 1 : 1 + by_size.shape[1]] = by_size[np.bitwise_count(patterns)]
    return design


class Support(NamedTuple):
    """The patterns that surely hold someone in any table, smallest first, and in which model's table."""

    space: ModelSpace
    patterns: Patterns
    occupied: Bool[np.ndarray, "model cell"]

    @classmethod
    def of(cls, space: ModelSpace, low: Float[np.ndarray, "model cell"]) -> "Support":
        """From the least that each cell of each model's table holds."""
        cells = 1 + np.flatnonzero(low.max(axis=0)[1:])
        cells = cells[np.argsort(np.bitwise_count(space.patterns[cells]), kind="stable")]
        return cls(space, space.patterns[cells], low[:, cells] > 0)

    def empty_terms(self) -> Masks:
        """The terms that nobody has, whose estimate is minus infinity."""
        holders = self.occupied @ contains(self.patterns, self.space.sets).astype(np.float32)
        return (holders == 0) & (self.space.orders > 0)

    def have_estimates(self, masks: Masks, known: Verdicts) -> Verdicts:
        """Three tests, each dearer than the last, for the models not yet `known` to pass."""
        verdicts = known | self._has_plain_pair(masks)
        if len(doubtful := np.flatnonzero(~verdicts)):
            verdicts[doubtful] = self._is_spanned(masks, doubtful)
        memory = self.space.verdicts
        for row in np.flatnonzero(~verdicts):
            patterns = self.patterns[self.occupied[row]]
            key = masks[row].tobytes() + patterns.tobytes()
            if (verdict := memory.get(key)) is None:
                if len(memory) > _MOST_REMEMBERED // (1 + len(key) // 500):
                    memory.clear()
                verdict = memory[key] = _is_in_cone(self.space, patterns, masks[row])
            verdicts[row] = verdict
        return verdicts

    def _has_plain_pair(self, masks: Masks) -> Verdicts:
        """Two lists without a term fix the level if someone is on each alone, and someone on just both."""
        space, sizes = self.space, np.bitwise_count(self.patterns)
        singles, pairs = self.patterns[sizes == 1], self.patterns[sizes == 2]
        alone = self.occupied[:, sizes == 1] @ contains(pairs, singles).T.astype(float)
        is_term = (space.sets[:, None] == pairs) & (space.sets == space.targets)[:, None]
        is_plain = self.occupied[:, sizes == 2] & (alone == 2) & (masks @ is_term.astype(float) == 0)
        return is_plain.any(axis=1) & (space.model.heterogeneity != "darroch")

    def _is_spanned(self, masks: Masks, rows: Int[np.ndarray, " row"]) -> Verdicts:
        """Whether the cells that hold someone fix the level alone, with no empty cell needed."""
        order = np.argsort(~masks[rows], axis=1, kind="stable")[:, : masks[rows].sum(axis=1).max()]
        columns = _design(self.space, self.patterns[:_SPANNING_CELLS], slice(None)).T[order]
        columns *= np.take_along_axis(masks[rows], order, axis=1)[..., None]
        grams = (columns * self.occupied[rows, None, :_SPANNING_CELLS]) @ columns.mT
        identity, ridge = np.eye(grams.shape[1]), _RIDGE * np.maximum(grams[:, :1, :1] / 100, 1)
        # The ridge times the level's variance tends to the share of the level that lies outside the span.
        return np.linalg.solve(grams + ridge * identity, identity[0])[:, 0] * ridge[:, 0, 0] < 1e-6


def _is_in_cone(space: ModelSpace, occupied: Patterns, mask: Mask) -> bool:
    from scipy.optimize import nnls

    design = _design(space, occupied, mask)
    values, vectors = np.linalg.eigh(design.T @ design)
    unfixed = vectors[:, values < 1e-11 * max(values[-1], 1)]
    if np.linalg.norm(unfixed[0]) < 1e-6:
        return True
    # A bound on a coefficient limits the directions just as an empty cell does. Occupied cells' rows vanish.
    bounds = -np.eye(mask.sum())[np.isfinite(space.lower[mask])]
    rows = np.vstack([_design(space, space.visible, mask), bounds]) @ unfixed
    rows = rows[np.abs(rows).max(axis=1, initial=0) > 1e-7]
    return len(rows) > 0 and bool(nnls(rows.T, unfixed[0], maxiter=100 * len(mask))[1] < 1e-6)
