"""The posterior of one given model, by NUTS."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float
from scipy.special import gammaln, xlogy

from popest_jax.inference import nuts
from popest_jax.inference.directions import Vector
from popest_jax.multilist.fitting.analysis import Analysis
from popest_jax.multilist.solvers.poisson import Columns, Counts
from popest_jax.multilist.solvers.problem import Kernel

# Standard deviations of normal priors about zero. The level's prior is flat, which is 1/N for N.
_LIST_SCALE = 10.0
_TERM_SCALE = 5.0
_CLASS_SCALE = 1.5

_MOST_CELLS_KEPT = 1024


class _Target(NamedTuple):
    kernel: Kernel
    columns: Columns
    counts: Counts
    centre: Float[ArrayLike, " parameter"]
    precision: Float[ArrayLike, " parameter"]


def _log_density(params: Vector, target: _Target) -> Float[Array, ""]:
    value = target.kernel.log_likelihood(params, target.columns, target.counts)
    return value - jnp.sum(target.precision * (params - target.centre) ** 2) / 2


@jax.jit
def _seen_and_means(positions: Float[Array, "draw parameter"], target: _Target) -> tuple[Array, Array]:
    def one(params: Vector) -> tuple[Array, Array]:
        cells = target.kernel.fitted(params, target.columns, target.counts)
        kept = cells.means if len(cells.means) <= _MOST_CELLS_KEPT else cells.means[:1]
        return jnp.sum(((cells.slope + cells.means) * target.kernel.possible)[1:]).round(6), kept

    return jax.lax.map(one, positions)


def for_arviz(
    counts: Counts, means: Float[np.ndarray, "chain draw cell"], is_seen: Bool[np.ndarray, " cell"], seed: int
) -> dict[str, np.ndarray]:
    """The groups that ArviZ's checks need, over the cells whose counts are exact."""
    exact = is_seen & (np.asarray(counts.span) == 0)
    observed, means = np.asarray(counts.low)[exact], means[..., exact]
    return {
        "observed_data/counts": observed.astype(int),
        "posterior_predictive/counts": np.random.default_rng(seed + 1).poisson(means),
        "log_likelihood/counts": xlogy(observed, means) - means - gammaln(observed + 1),
    }


def sample(analysis: Analysis, seed: int, parallel: bool) -> tuple[nuts.Posterior, dict[str, np.ndarray]]:
    """The posterior, and the groups for ArviZ."""
    problem, fit, options = analysis.found.problem, analysis.fit, analysis.plan.options
    tally = problem.tally(analysis.overlaps)
    has_classes = problem.model.classes > 1
    scales = np.where(problem.orders == 1, _LIST_SCALE, _TERM_SCALE)
    scales[problem.is_heterogeneity & has_classes] = _CLASS_SCALE
    own = np.reshape([prior[1:] for prior in problem.model.equations.parameters], (-1, 2))
    centre = np.zeros(len(scales))
    centre[1 : 1 + len(own)], scales[1 : 1 + len(own)] = own.T
    precision = np.append(0.0, scales[1:] ** -2.0)
    counts = Counts(tally.low[0], tally.span[0], problem.widest)
    target = _Target(problem.kernel, problem.columns, counts, centre, precision)

    # A best fit at a boundary says nothing of the posterior's shape; the sampler then finds the mode.
    size = len(precision)
    is_inside = (np.abs(fit.params - centre) * np.sqrt(precision) < 1.5).all() and not has_classes
    start = fit.params if is_inside else problem.starts(tally)[0]
    start[1 : problem.model.classes] = np.arange(1, problem.model.classes)
    covariance = np.linalg.inv(fit.information[:size, :size] + np.diag(precision)) if is_inside else None
    # Classes can swap labels, and the lists' effects change with them.
    reported = np.flatnonzero(problem.orders > 1 if has_classes else np.arange(size) > 0)

    def quantities(positions: nuts.Positions) -> dict[str, np.ndarray]:
        seen, means = map(np.asarray, _seen_and_means(positions.reshape(-1, size), target))
        sizes = seen + np.random.default_rng(seed).poisson(np.minimum(means[:, 0], 1e18))
        values = {
            problem.names[index] + " (log)" * (problem.names[index] == "N"): index for index in reported
        }
        return {"N": sizes.reshape(positions.shape[:2])} | {
            name: positions[..., at] for name, at in values.items()
        }

    sampling = {"chains": options.chains, "draws": options.draws, "seed": seed, "parallel": parallel}
    posterior = nuts.sample(_log_density, target, start, quantities, covariance=covariance, **sampling)
    if len(problem.patterns) > _MOST_CELLS_KEPT:
        return posterior, {}
    means = np.asarray(_seen_and_means(posterior.positions.reshape(-1, size), target)[1])
    is_seen = problem.possible & (problem.patterns > 0)
    return posterior, for_arviz(counts, means.reshape(options.chains, -1, len(is_seen)), is_seen, seed)
