"""The models as Equinox modules, for use under your own `jit`, `grad`, `vmap` or NumPyro model."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float

from popest_jax.errors import InputError
from popest_jax.multilist.data.columns import Roles
from popest_jax.multilist.data.overlaps import read_overlaps
from popest_jax.multilist.data.patterns import Patterns
from popest_jax.multilist.models.base import Model
from popest_jax.multilist.models.specification import Specification, specify
from popest_jax.multilist.models.structure import check_possible
from popest_jax.multilist.solvers.kernels import Kernel
from popest_jax.multilist.solvers.model_space import Tally, model_space
from popest_jax.multilist.solvers.poisson import Cells, Columns, Counts
from popest_jax.runtime import padded_size, require_float64
from popest_jax.tables import Data, read_table

Params = Float[ArrayLike, " parameter"]


class Likelihood(eqx.Module):
    """The pure likelihood of any model. The options mean what they do in `fit`.

    `params` is one vector on the log scale, in the order of `parameter_names`.
    """

    kernel: Kernel
    columns: Columns
    specification: Specification = eqx.field(static=True)
    parameter_names: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, model: str | Model, lists: Sequence[str], **options: Any) -> None:
        space = model_space(specify(model, lists, **options))
        self.kernel, self.columns = space.kernel, space.columns
        self.specification, self.parameter_names = space.model, space.names

    @property
    def patterns(self) -> Patterns:
        """Each cell's lists: bit j stands for list j. The first cell is that of the unseen."""
        return self.kernel.patterns

    def prepare(
        self,
        data: Data,
        count_column: str | None = None,
        id_column: str | None = None,
        history_column: str | None = None,
    ) -> Counts:
        """Read a table into the `data` of `log_likelihood`. Its columns are found or named as in `fit`."""
        model, space = self.specification, model_space(self.specification)
        table = read_table(data)
        named = () if history_column else tuple(table.column(name) for name in model.lists)
        observed = read_overlaps(table, Roles(named, count_column, id_column, history_column))
        if len(observed.lists) != len(model.lists):
            raise InputError(
                f"The model has {len(model.lists)} lists, and {table.name} {len(observed.lists)}."
            )
        overlaps = observed.whole.over([observed.lists.index(name) for name in named or observed.lists])
        check_possible(overlaps, model, space.patterns[space.possible])
        tally = space.tally(overlaps)
        widest = int(tally.span.max())
        return Counts(tally.low[0], tally.span[0], widest and padded_size(widest))

    def initial_params(self, data: Counts) -> Float[np.ndarray, " parameter"]:
        """A rough fit of independent lists. Call it outside `jit`."""
        tally = Tally(np.atleast_2d(data.low), np.atleast_2d(data.span))
        params = model_space(self.specification).starts(tally)[0]
        classes = self.specification.classes
        params[1:classes] = np.arange(1, classes)  # Equal classes would be a saddle point.
        return params

    def expected_counts(self, params: Params) -> Cells:
        """The mean of each cell in `patterns`. Their sum is the expected N."""
        log_means = self.kernel.log_means(self._checked(params), self.columns)
        return jnp.where(self.kernel.possible, jnp.exp(log_means), 0.0)

    def log_likelihood(self, params: Params, data: Counts) -> Float[Array, ""]:
        """The Poisson log-likelihood of the cells that can be seen, with its constant. Needs float64."""
        value = self.kernel.log_likelihood(self._checked(params), self.columns, data)
        return value - jnp.sum(jnp.where(self.kernel.possible, gammaln(jnp.asarray(data.low) + 1.0), 0.0)[1:])

    def _checked(self, params: Params) -> Float[Array, " parameter"]:
        require_float64("A multi-list likelihood")
        params = jnp.asarray(params, float)
        if params.shape != (len(self.parameter_names),):
            raise InputError(
                f"params has the shape {params.shape}; give one value each for {self.parameter_names}."
            )
        return params


class Chain(Likelihood):
    """The chain. It takes `term`, `absorbing`, `ordered`, `window`, `exposure` and `classes`."""

    def __init__(self, lists: Sequence[str], **options: Any) -> None:
        super().__init__("ctmc", lists, **options)


class LogLinear(Likelihood):
    """Log means are sums of terms. It takes `term`, `absorbing`, `ordered`, `heterogeneity` and `classes`."""

    def __init__(self, lists: Sequence[str], **options: Any) -> None:
        super().__init__("loglinear", lists, **options)
