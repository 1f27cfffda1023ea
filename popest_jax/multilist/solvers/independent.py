"""Independent lists, whose patterns' probabilities are products: no other pattern need be gone through."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from popest_jax.inference.directions import Matrix, Vector
from popest_jax.multilist.solvers.poisson import Cells, Columns


class IndependentKernel(eqx.Module):
    """Either built-in model without terms or structure. The parameters are a level and the lists' effects."""

    possible: Bool[ArrayLike, " cell"]
    in_time: bool = eqx.field(static=True)

    def shares(
        self, params: Vector, columns: Columns, cells: ArrayLike
    ) -> tuple[Cells, Float[Array, "cell parameter"]]:
        """The log probabilities of these patterns, and their Jacobian."""
        return self._log_shares(params, cells), jax.jacfwd(self._log_shares)(params, cells)

    def curvature(self, params: Vector, columns: Columns, cells: ArrayLike, weights: Cells) -> Matrix:
        """The weighted sum of the second derivatives of `shares`."""
        return jax.hessian(lambda at: weights @ self._log_shares(at, cells))(params)

    def _log_shares(self, params: Vector, cells: ArrayLike) -> Cells:
        log_missed = -jnp.exp(params[1:]) if self.in_time else -jax.nn.softplus(params[1:])
        on = jnp.asarray(cells)[:, None] >> np.arange(len(log_missed)) & 1
        return on @ jnp.log(-jnp.expm1(log_missed)) + (1 - on) @ log_missed
