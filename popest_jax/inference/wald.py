"""Standard errors from an information matrix, and what the data cannot determine."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from popest_jax.results import Estimate

# The share of a quantity's direction that may lie in the flat subspace through rounding alone.
_FLAT_SHARE = 1e-3


class Uncertainty(NamedTuple):
    """The covariance within the directions that the data determine, and a basis of those they do not."""

    covariance: Float[np.ndarray, "parameter parameter"]
    flat: Float[np.ndarray, "parameter direction"]

    @property
    def rank(self) -> int:
        """How many parameters can be estimated."""
        return self.flat.shape[0] - self.flat.shape[1]

    @property
    def undetermined(self) -> Bool[np.ndarray, " parameter"]:
        """The parameters that have a share in a flat direction."""
        return np.isnan(self.standard_errors())

    def standard_errors(
        self, jacobian: Float[ArrayLike, "quantity parameter"] | None = None
    ) -> Float[np.ndarray, " quantity"]:
        """For the parameters or, by the delta method, for functions of them. NaN where undetermined."""
        gradients = np.eye(len(self.flat)) if jacobian is None else np.atleast_2d(np.asarray(jacobian, float))
        variance = np.einsum("qp,qp->q", gradients @ self.covariance, gradients)
        leak = np.linalg.norm(gradients @ self.flat, axis=1)
        determined = leak <= _FLAT_SHARE * np.linalg.norm(gradients, axis=1)
        return np.where(determined, np.sqrt(np.maximum(variance, 0.0)), np.nan)


def uncertainty(
    information: Float[ArrayLike, "parameter parameter"],
    *,
    largest_error: float = 100.0,
    rcond: float = 1e-11,
) -> Uncertainty:
    """Invert an information matrix whose parameters are on a log or logit scale, with unit-scale covariates.

    A direction is flat when its standard error passes `largest_error`, as on a ridge or at a probability
    of 0 or 1, or when its curvature is below `rcond` of the largest and so is mere rounding.
    """
    matrix = np.asarray(information, float)
    if not np.isfinite(matrix).all():
        return Uncertainty(np.zeros_like(matrix), np.eye(len(matrix)))
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    curved = values > max(largest_error**-2, rcond * values.max(initial=0.0))
    return Uncertainty((vectors[:, curved] / values[curved]) @ vectors[:, curved].T, vectors[:, ~curved])


def normal_quantile(level: float) -> float:
    """The multiple of a standard error that spans a central interval."""
    return NormalDist().inv_cdf((1 + level) / 2)


def wald_estimate(value: float, standard_error: float, level: float) -> Estimate:
    """The value with a normal interval, or alone if its standard error is not finite."""
    if not np.isfinite(standard_error):
        return Estimate(float(value))
    reach = normal_quantile(level) * standard_error
    return Estimate(float(value), float(value - reach), float(value + reach), float(standard_error))
