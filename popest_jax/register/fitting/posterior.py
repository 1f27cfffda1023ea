"""`--method nuts`: the posterior of the coefficients, under a weak normal prior."""

from contextlib import nullcontext
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from popest_jax.inference import nuts
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.partitioned import Partitioned, Sample
from popest_jax.inference.rounds import Matrix, Optimum, Vector, climb, positive
from popest_jax.options import DRAWS
from popest_jax.progress import announce
from popest_jax.register.fitting import split_hmc
from popest_jax.register.fitting.search import penalised
from popest_jax.register.models.base import Params
from popest_jax.register.options import Options
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.register.solvers.stretches import weighted_log_likelihood
from popest_jax.runtime import has_float64, preferring_cpu

_PRIOR_PRECISION = 2.5**-2
# Person-years from which one gradient at a time is quicker on a GPU than on a CPU core, and from which the
# posterior is expected to be nearly normal.
_WORTH_AN_ACCELERATOR, _NEARLY_NORMAL = 30_000, 100_000
# The curvature is worked out again if the prior moves a logit further than this.
_MOVED = 0.2


def sample_posterior(
    prepared: Prepared, whole: Partitioned, optimum: Optimum, options: Options, checkpoints: Checkpoints
) -> nuts.Posterior:
    """By split Hamiltonian Monte Carlo where the data are large and that converges, and otherwise by NUTS."""
    structure, steps = prepared.structure, prepared.people.lengths.sum()
    prior = _PRIOR_PRECISION * np.eye(len(optimum.params))
    information = positive(optimum.information, 1e-9) + prior
    # One Newton step from the maximum of the likelihood to that of the posterior.
    start = np.linalg.solve(information, (information - prior) @ optimum.params)
    sampling: dict[str, Any] = {"chains": options.chains, "seed": options.seed}

    def quantities(positions: nuts.Positions) -> dict[str, np.ndarray]:
        ordered = structure.ordered(positions.reshape(-1, len(start)), optimum.params)
        values = (ordered @ structure.to_user.T).T.reshape(-1, *positions.shape[:2])
        return dict(zip(structure.names, values, strict=True))

    if steps > _NEARLY_NORMAL and has_float64():
        log_density = penalised(whole.value_and_gradient, np.zeros_like(start), _PRIOR_PRECISION)

        def laplace() -> tuple[Vector, Matrix]:
            mode = climb(log_density, start, information, 1e-3, 60)[0]
            if np.abs(mode - optimum.params).max() < _MOVED:
                return mode, information
            return mode, positive(whole.information(mode, "forward"), 1e-9) + prior

        mode, curvature = checkpoints.once("posterior mode", laplace)
        found = split_hmc.sample(
            log_density, mode, curvature, quantities, checkpoints, draws=options.draws, **sampling
        )
        if found is not None:
            return found
        announce("The posterior is far from normal, so NUTS takes over. It may need 50 times as long.")
    sampling |= {"draws": options.draws or DRAWS, "covariance": np.linalg.inv(information)}
    with preferring_cpu() if steps < _WORTH_AN_ACCELERATOR else nullcontext():
        return nuts.sample(_log_posterior, prepared.everyone(), start, quantities, **sampling)


def _log_posterior(params: Params, sample: Sample) -> Array:
    likelihood = weighted_log_likelihood(params, sample.data, jnp.asarray(sample.weights))
    return likelihood - _PRIOR_PRECISION * (params**2).sum() / 2
