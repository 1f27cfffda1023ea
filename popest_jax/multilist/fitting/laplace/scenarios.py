"""Laplace's method under each scenario, weighed by its evidence, for every stratum by itself."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from popest_jax.inference.workers import Workers
from popest_jax.multilist.fitting.laplace.regression import Filled, Regression
from popest_jax.multilist.solvers.posterior_mode import Mode

PerScenario = Float[np.ndarray, "stratum scenario"]
Matrices = Float[np.ndarray, "*batch coefficient coefficient"]


class Averaged(NamedTuple):
    """Under each scenario, the log odds of being unseen in each stratum are normal about `log_odds`.

    Attributes:
        modes: each stratum's, under each scenario or, when pooled, under their average alone.
        covariances: of the coefficients at those modes.
        own: the variance that is the stratum's alone.
        sampling, model: loadings on errors that the strata share, from the data and from the priors.
    """

    modes: Mode
    covariances: Float[np.ndarray, "stratum mode coefficient coefficient"]
    weights: PerScenario
    log_odds: PerScenario
    own: PerScenario
    sampling: Float[np.ndarray, "stratum scenario error"]
    model: Float[np.ndarray, "stratum scenario error"]

    def mean(self, values: Float[np.ndarray, "stratum mode *shape"]) -> Float[np.ndarray, "stratum *shape"]:
        """Something of the modes, averaged over the scenarios."""
        return values[:, 0] if values.shape[1] == 1 else np.einsum("sm,sm...->s...", self.weights, values)

    @property
    def variances(self) -> PerScenario:
        """Those of the log odds."""
        return self.own + np.sum(self.sampling**2 + self.model**2, axis=-1)

    @property
    def mean_log_odds(self) -> Float[np.ndarray, " stratum"]:
        return np.sum(self.weights * self.log_odds, axis=1)


def square_root(information: Matrices) -> Matrices:
    """A factor of each matrix. Negative curvature, which a Hessian or EM can leave, is no information."""
    values, vectors = np.linalg.eigh(np.nan_to_num(information, posinf=0, neginf=0))
    return vectors * np.sqrt(values.clip(0))[..., None, :]


def fit_apart(regression: Regression, filled: Filled, last: Averaged | None, workers: Workers) -> Averaged:
    """What the priors leave open is taken to be the same error in all strata."""
    means, precisions, constants = regression.all_priors()
    starts = regression.starts(filled.counts)[:, None] if last is None else last.modes.coefficients
    if last is None and len(means) > 1:  # The first scenario's mode is a good start for the others.
        first = regression.jobs(filled, starts, means[:1], precisions[:1])
        starts = regression.modes(first, workers).coefficients[:, None]
    modes = regression.modes(regression.jobs(filled, starts, means, precisions), workers)
    modes = Mode(*(part.reshape(len(starts), len(means), *part.shape[1:]) for part in modes))

    root = square_root(modes.information)
    curvature = root @ root.mT + modes.penalty_information + precisions
    covariances = np.linalg.inv(curvature)
    evidence = modes.value - np.linalg.slogdet(curvature)[1] / 2 + constants
    weights = softmax(np.nan_to_num(evidence, nan=-1e300), axis=1)
    direction = np.matvec(covariances, modes.gradient)
    own = np.sum(np.vecmat(direction, root) ** 2, axis=-1)
    model = np.sqrt(np.maximum(np.vecdot(direction, modes.gradient) - own, 0))[..., None]
    return Averaged(modes, covariances, weights, modes.log_odds, own, 0 * model, model)
