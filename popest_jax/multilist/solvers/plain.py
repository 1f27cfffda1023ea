"""The plain path: any model's statement, evaluated on every pattern with dense matrices."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Bool, Float

from popest_jax.inference.directions import Matrix, Vector
from popest_jax.inference.maximize import Evaluation
from popest_jax.multilist.data.patterns import Patterns, members
from popest_jax.multilist.models.base import Effects, RateModel
from popest_jax.multilist.models.heterogeneity import class_effects, heterogeneity_columns
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import allowed_steps, segments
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

_SQUARINGS = 16


def _expm(matrix: Float[Array, "cell cell"]) -> Float[Array, "cell cell"]:
    """exp(Q) by scaling and squaring. The derivatives of JAX's own take far longer to compile."""
    small, identity = matrix / 2**_SQUARINGS, jnp.eye(len(matrix))
    # What is squared is exp - I, which keeps the digits that adding one would round away.
    change = small @ (identity + small @ (identity + small @ (identity + small / 4) / 3) / 2)
    return identity + jax.lax.fori_loop(0, _SQUARINGS, lambda _, part: 2 * part + part @ part, change)


def _final_shares(model: Specification, log_rates: Float[Array, "cell list"]) -> Cells:
    """The first row of exp(Q), or of what stands for it under another exposure."""
    size, n_lists = log_rates.shape
    states = np.arange(size)

    def generator(is_open: Bool[np.ndarray, " list"]) -> Float[Array, "cell cell"]:
        rates = jnp.where(allowed_steps(model, states) & is_open, jnp.exp(log_rates), 0.0)
        joined = states[:, None] | 1 << np.arange(n_lists)
        flows = jnp.zeros((size, size)).at[states[:, None], joined].add(rates)
        return flows - jnp.diag(rates.sum(axis=1))

    if model.exposure == "exponential":
        return solve_triangular(np.eye(size) - generator(np.ones(n_lists, bool)), np.eye(size)[0], trans=1)
    # Under uniform exposure, one more state feeds the empty set at rate one.
    shares = jnp.eye(size + 1)[size if model.exposure == "uniform" else 0]
    for length, is_open in zip(*segments(model), strict=True):
        shares = shares @ _expm(length * jnp.pad(generator(is_open), (0, 1)).at[size, 0].set(1.0))
    return shares[:size]


class Differentiated(eqx.Module):
    """A kernel that gives `log_shares`, and leaves their derivatives to automatic differentiation."""

    def log_shares(self, params: Vector, columns: Columns, cells: ArrayLike) -> Cells:
        """The log probabilities of these cells."""
        raise NotImplementedError

    def shares(self, params: Vector, columns: Columns, cells: ArrayLike) -> tuple[Cells, Jacobian]:
        """The log probabilities of these cells, and their Jacobian."""
        return self.log_shares(params, columns, cells), jax.jacfwd(self.log_shares)(params, columns, cells)

    def curvature(self, params: Vector, columns: Columns, cells: ArrayLike, weights: Cells) -> Matrix:
        """The weighted sum of the second derivatives of `shares`."""
        return jax.hessian(lambda at: weights @ self.log_shares(at, columns, cells))(params)


class IndependentKernel(Differentiated):
    """Independent lists in either built-in model: a pattern's probability is a product, whatever the rest."""

    possible: Bool[ArrayLike, " cell"]
    in_time: bool = eqx.field(static=True)

    def log_shares(self, params: Vector, columns: Columns, cells: ArrayLike) -> Cells:
        log_missed = -jnp.exp(params[1:]) if self.in_time else -jax.nn.softplus(params[1:])
        on = jnp.asarray(cells)[:, None] >> np.arange(len(log_missed)) & 1
        return on @ jnp.log(-jnp.expm1(log_missed)) + (1 - on) @ log_missed


class PlainKernel(Differentiated):
    """The likelihood of any model, with its derivatives by automatic differentiation. Cell i is pattern i."""

    possible: Bool[ArrayLike, " cell"]
    model: Specification = eqx.field(static=True)
    is_sparse: ClassVar[bool] = False
    uses_hessian: ClassVar[bool] = False

    @property
    def patterns(self) -> Patterns:
        return np.arange(1 << len(self.model.lists))

    @property
    def classes(self) -> int:
        return self.model.classes

    def log_means(self, params: Vector, columns: Columns) -> Cells:
        """The log of each cell's expected count. Meaningless where a cell is not `possible`."""
        model, equations, n_lists = self.model, self.model.equations, len(self.model.lists)
        on, singles = members(self.patterns, n_lists).astype(float), 1 << np.arange(n_lists)
        sets, targets = (jnp.asarray(part)[:, None] for part in columns)
        holds = (sets & singles > 0) & (sets != NO_SET)
        own = {prior.name: params[place] for place, prior in enumerate(equations.parameters, start=1)}
        terms = params * (holds.sum(axis=1) > 1)
        effects = Effects(model.lists, params @ (sets == singles), own, terms, holds, targets & singles > 0)

        def one_class(log_factor: Array) -> Cells:
            shifted = effects._replace(lists=effects.lists + log_factor)
            if isinstance(equations, RateModel):
                return jnp.log(jnp.maximum(_final_shares(model, equations.log_rates(on, shifted)), 1e-300))
            log_means = equations.log_means(on, shifted)
            return log_means - log_means[0]

        factors, log_shares = class_effects(params, model.classes)
        mixed = jax.nn.logsumexp(log_shares[:, None] + jax.lax.map(one_class, factors), axis=0)
        by_size = heterogeneity_columns(model.heterogeneity, n_lists)[np.bitwise_count(self.patterns)]
        return params[0] + mixed + by_size @ params[1 : 1 + by_size.shape[1]]

    def fitted(self, params: Vector, columns: Columns, counts: Counts) -> CellFit:
        """The likelihood, cell by cell."""
        return cell_fit(self.log_means(params, columns), counts, self.possible & (self.patterns != 0))

    def log_likelihood(self, params: Vector, columns: Columns, counts: Counts) -> Float[Array, ""]:
        """The log-likelihood of the cells that can be seen."""
        return self.fitted(params, columns, counts).value

    def log_shares(self, params: Vector, columns: Columns, cells: ArrayLike) -> Cells:
        log_means = self.log_means(params, columns)
        return log_means[cells] - jax.nn.logsumexp(log_means, where=self.possible)

    def evaluate(self, params: Vector, columns: Columns, counts: Counts, complete: ArrayLike) -> Evaluation:
        """The log-likelihood, its gradient and its information. A `complete` table counts the unseen."""
        jacobian, log_means = jax.jacfwd(lambda at: (self.log_means(at, columns),) * 2, has_aux=True)(params)
        cells = cell_fit(log_means, counts, self.possible & jnp.logical_or(complete, self.patterns != 0))
        jacobian = jnp.where(jnp.asarray(self.possible)[:, None], jacobian, 0.0)
        return Evaluation(cells.value, cells.slope @ jacobian, gram(jacobian, cells.curvature), cells)
