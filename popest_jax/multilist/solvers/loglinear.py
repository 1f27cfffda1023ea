"""The log-linear model's expected counts and information, without a design matrix.

The information between two terms is the sum of the weights over the cells that hold both, so one transform
of the table gives it for every pair of terms at once.
"""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from popest_jax.inference.directions import Matrix, Vector
from popest_jax.inference.maximize import Evaluation
from popest_jax.multilist.data.patterns import Patterns, contains
from popest_jax.multilist.models.heterogeneity import class_effects, heterogeneity_columns
from popest_jax.multilist.solvers.poisson import NO_SET, CellFit, Cells, Columns, Counts, Jacobian, cell_fit

_LISTS_PER_PRODUCT = 6


class LogLinearKernel(eqx.Module):
    """A log-linear model without names or terms. Cell i has the pattern i."""

    possible: Bool[ArrayLike, " cell"]
    n_lists: int = eqx.field(static=True)
    heterogeneity: str | None = eqx.field(static=True)
    classes: int = eqx.field(static=True)
    is_sparse: ClassVar[bool] = False

    @property
    def patterns(self) -> Patterns:
        return np.arange(1 << self.n_lists)

    @property
    def uses_hessian(self) -> bool:
        """Near a mixture's edge the expected information fails."""
        return self.classes > 1

    def log_means(self, params: Vector, columns: Columns) -> Cells:
        """The log of each cell's expected count. Meaningless where a cell is not `possible`."""
        # A cell holds a term when its upper and its lower half of the lists both do.
        sets, half = jnp.asarray(columns.sets), self.n_lists // 2
        upper = (sets >> half) & ~jnp.arange(1 << (self.n_lists - half))[:, None] == 0
        lower = sets % (1 << half) & ~jnp.arange(1 << half)[:, None] == 0
        log_means = ((upper * params) @ lower.T.astype(params.dtype)).ravel()
        return log_means + self._by_size(params)[self._sizes] if self.n_heterogeneity else log_means

    def log_likelihood(self, params: Vector, columns: Columns, counts: Counts) -> Float[Array, ""]:
        """The log-likelihood of the cells that can be seen."""
        return self.fitted(params, columns, counts).value

    def fitted(
        self, params: Vector, columns: Columns, counts: Counts, complete: ArrayLike = False
    ) -> CellFit:
        """The likelihood, cell by cell."""
        scored = jnp.logical_and(self.possible, jnp.logical_or(complete, jnp.arange(1 << self.n_lists) != 0))
        return cell_fit(self.log_means(params, columns), counts, scored)

    def evaluate(self, params: Vector, columns: Columns, counts: Counts, complete: ArrayLike) -> Evaluation:
        """The log-likelihood, its gradient and its information. A `complete` table counts the unseen."""
        cells = self.fitted(params, columns, counts, complete)
        is_term = jnp.asarray(columns.sets) != NO_SET
        sets = jnp.where(is_term, columns.sets, 0)
        sums = self._over_supersets(jnp.stack([cells.slope, cells.curvature]))
        gradient = sums[0, sets] * is_term
        information = sums[1, sets[:, None] | sets] * (is_term[:, None] & is_term)
        if self.n_heterogeneity:
            place = slice(1, 1 + self.n_heterogeneity)
            jacobian = jax.jacfwd(self._by_size)(params).T[place][:, self._sizes]
            weighted = jacobian * cells.curvature
            rows = (self._over_supersets(weighted)[:, sets] * is_term).at[:, place].set(weighted @ jacobian.T)
            gradient = gradient.at[place].set(jacobian @ cells.slope)
            information = information.at[place].set(rows).at[:, place].set(rows.T)
        if self.uses_hessian:
            by_size = cells.slope @ (self._sizes[:, None] == np.arange(self.n_lists + 1))
            cells = cells._replace(expected=information)
            own = params[: 1 + self.n_heterogeneity]
            hessian = jax.hessian(lambda own: by_size @ self._by_size(own))(own)
            information = information.at[: len(hessian), : len(hessian)].add(-hessian)
        return Evaluation(cells.value, gradient, information, cells)

    def shares(self, params: Vector, columns: Columns, cells: ArrayLike) -> tuple[Cells, Jacobian]:
        """The log probabilities of these cells, and their Jacobian, for a model without heterogeneity."""

        def log_total(params: Vector) -> Array:
            return jax.nn.logsumexp(self.log_means(params, columns), where=self.possible)

        design = (jnp.asarray(columns.sets) & ~jnp.asarray(cells)[:, None] == 0).astype(params.dtype)
        total, gradient = jax.value_and_grad(log_total)(params)
        return design @ params - total, design - gradient

    def curvature(self, params: Vector, columns: Columns, cells: ArrayLike, weights: Cells) -> Matrix:
        """The weighted sum of the second derivatives of `shares`: each is minus the terms' covariance."""
        shares = jax.nn.softmax(self.log_means(params, columns), where=self.possible)
        sums, sets = self._over_supersets(shares[None])[0], jnp.asarray(columns.sets)
        return weights.sum() * (jnp.outer(sums[sets], sums[sets]) - sums[sets[:, None] | sets])

    @property
    def n_heterogeneity(self) -> int:
        """How many parameters heterogeneity or the classes add."""
        return heterogeneity_columns(self.heterogeneity, self.n_lists).shape[1] + 2 * (self.classes - 1)

    @property
    def _sizes(self) -> Array:
        return jax.lax.population_count(jnp.arange(1 << self.n_lists, dtype=jnp.int32))

    def _by_size(self, params: Vector) -> Float[Array, " size"]:
        """What heterogeneity adds to the log mean of a cell with each number of lists."""
        if self.classes == 1:
            columns = heterogeneity_columns(self.heterogeneity, self.n_lists)
            return jnp.dot(columns, params[1 : 1 + self.n_heterogeneity])
        factors, log_shares = class_effects(params, self.classes)
        return jax.nn.logsumexp(log_shares + factors * np.arange(self.n_lists + 1.0)[:, None], axis=1)

    def _over_supersets(self, rows: Float[Array, "row cell"]) -> Float[Array, "row cell"]:
        """For each pattern, the sum over the cells that hold it, a few lists at a time."""
        groups = np.array_split(np.arange(self.n_lists), -(-self.n_lists // _LISTS_PER_PRODUCT))
        count = len(rows)
        for group in groups:
            subsets = np.arange(1 << len(group))
            summed = rows.reshape(count, -1, len(subsets)) @ contains(subsets, subsets).astype(rows.dtype)
            rows = summed.swapaxes(1, 2)  # The next group of lists comes last; in the end all are back.
        return rows.reshape(count, -1)
