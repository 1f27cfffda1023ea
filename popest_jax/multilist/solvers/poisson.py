"""What every solver shares: terms as arrays, and the Poisson likelihood of counts or their ranges."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from scipy.special import xlogy

Cells = Float[Array, " cell"]
Jacobian = Float[Array, "cell parameter"]


class Counts(eqx.Module):
    """Each cell's count lies from `low` to `low + span`. No span passes `widest`."""

    low: Float[ArrayLike, " cell"]
    span: Float[ArrayLike, " cell"]
    widest: int = eqx.field(static=True, default=0)


class CellFit(NamedTuple):
    """The log-likelihood without `-log low!`, with its slope and curvature in each cell's log mean.

    A model whose steps use the observed information may add the `expected` one, to judge the fit by.
    """

    value: Float[Array, ""]
    slope: Cells
    curvature: Cells
    means: Cells
    expected: Float[Array, "parameter parameter"] | None = None


def cell_fit(
    log_means: Cells, counts: Counts, scored: Bool[ArrayLike, " cell"], charged: ArrayLike = True
) -> CellFit:
    """The likelihood of the `scored` cells. The mean is taken off only in those that are `charged`."""
    low, means = jnp.asarray(counts.low), jnp.exp(log_means)
    charges = jnp.where(charged, means, 0.0)
    values, slope, curvature = low * log_means - charges, low - charges, charges
    if counts.widest:
        above = jnp.arange(counts.widest + 1.0)[:, None]
        # The log of each count's probability over that of the lowest count in the range.
        ratios = above * log_means - jnp.cumsum(jnp.log(jnp.where(above > 0, low + above, 1.0)), axis=0)
        ratios = jnp.where(above <= counts.span, ratios, -jnp.inf)
        shares = jax.nn.softmax(ratios, axis=0)
        excess = jnp.sum(shares * above, axis=0)
        values, slope = values + jax.nn.logsumexp(ratios, axis=0), slope + excess
        curvature = charges - jnp.minimum(jnp.sum(shares * (above - excess) ** 2, axis=0), means)
    values, slope, curvature = (jnp.where(scored, part, 0.0) for part in (values, slope, curvature))
    return CellFit(values.sum(), slope, curvature, means)


def poisson_deviance(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each count's share of the deviance."""
    return 2 * (xlogy(observed, observed / np.maximum(expected, 1e-200)) - observed + expected)


def gram(rows: Float[Array, "row column"], weights: ArrayLike) -> Float[Array, "column column"]:
    """The weighted sum of the rows' outer products."""
    return rows.T @ (jnp.asarray(weights)[:, None] * rows)


# A set that no pattern contains: that of padding, and of the parameters of heterogeneity.
NO_SET = 1 << 30


class Columns(NamedTuple):
    """For each parameter, the pattern of its term's lists, and of those whose rates it changes.

    The first is the level (the empty pattern); those of heterogeneity come next, then the lists and terms.
    """

    sets: Int[ArrayLike, " parameter"]
    targets: Int[ArrayLike, " parameter"]
