"""Maximum likelihood, NUTS and the Bag of Little Bootstraps for a log-likelihood of your own.

Each takes `function(params, data)`, pure JAX, where `params` is a dict of real numbers or arrays with no
bounds: put a rate on the log scale, and a probability on the logit scale.
"""

import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from popest_jax import options
from popest_jax.errors import ConvergenceError, InputError, first_few
from popest_jax.inference import blb, nuts
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.directions import NEWTON, Vector
from popest_jax.inference.maximize import Search, Settings, maximize, with_hessian
from popest_jax.inference.partitioned import Partitioned, Sample
from popest_jax.inference.spread import spread_of
from popest_jax.inference.subsets import draw_subsets, subset_size
from popest_jax.inference.wald import Uncertainty, uncertainty, wald_estimate
from popest_jax.inference.workers import IN_PLACE, open_workers
from popest_jax.results import Estimate, Result
from popest_jax.runtime import in_float64

Function = Callable[[dict[str, Array], Any], Float[Array, "*unit"]]
Start = Mapping[str, ArrayLike]

_LEAST_SUBSET = 30


@dataclasses.dataclass(frozen=True)
class _Flattened:
    """The user's function of a vector. Equal ones share their compiled programs."""

    function: Function
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def names(self) -> list[str]:
        return [
            f"{name}[{','.join(map(str, index))}]" if index else name
            for name, shape in self.shapes
            for index in np.ndindex(shape)
        ]

    def params(self, vector: Any) -> dict[str, Any]:
        ends = np.cumsum([0, *(np.prod(shape, dtype=int) for _, shape in self.shapes)])
        return {
            name: vector[ends[k] : ends[k + 1]].reshape(shape) for k, (name, shape) in enumerate(self.shapes)
        }

    def __call__(self, vector: Vector, data: Any, weights: Any = 1.0) -> Float[Array, ""]:
        return jnp.sum(weights * self.function(self.params(vector), data))


def _flatten(
    function: Function, start: Start, data: Any
) -> tuple[_Flattened, Float[np.ndarray, " parameter"]]:
    if not isinstance(start, Mapping) or not start:
        raise InputError("`start` must be a dict of starting values, such as {'log_rate': 0.0}.")
    flat = _Flattened(function, tuple((name, np.shape(value)) for name, value in start.items()))
    vector = np.concatenate([np.ravel(value) for value in start.values()]).astype(float)
    if not np.isfinite(flat(jnp.asarray(vector), data)):
        raise InputError("The function is not finite at `start`. Start elsewhere, or look for missing data.")
    return flat, vector


@partial(jax.jit, static_argnums=0)
def _maximize(flat: _Flattened, start: Vector, data: Any) -> Search:
    return maximize(with_hessian(partial(flat, data=data)), start, Settings(NEWTON, max_evaluations=500))


def _fit(flat: _Flattened, start: np.ndarray, data: Any, level: float) -> tuple[Result, Search, Uncertainty]:
    search = jax.device_get(_maximize(flat, start, data))
    information = np.asarray(search.evaluation.information)
    # The parameters' units are unknown, so curvature is judged on the scale of each one's own.
    scale = np.sqrt(np.where(np.diagonal(information) > 1e-8, np.diagonal(information), 1.0))
    scaled = uncertainty(information / np.outer(scale, scale), largest_error=1e4)
    errors = scaled.standard_errors() / scale
    flat_names = [name for name, error in zip(flat.names, errors, strict=True) if np.isnan(error)]
    result = Result(
        family="custom",
        headline=f"Maximum likelihood estimates of {len(start)} parameters.",
        model={"method": "mle", "interval": "wald"},
        estimates={
            name: wald_estimate(value, error, level)
            for name, value, error in zip(flat.names, search.params, errors, strict=True)
        },
        level=level,
        converged=bool(search.converged),
        log_likelihood=float(search.value),
        n_parameters=scaled.rank,
        notes=[f"The data do not determine {first_few(flat_names)}."] if flat_names else [],
        fitted=flat.params(search.params),
    )
    if not result.converged:
        raise ConvergenceError(
            "The search found no maximum. Start nearer to it, or simplify the model.", result
        )
    return result, search, scaled._replace(covariance=scaled.covariance / np.outer(scale, scale))


@in_float64
def maximum_likelihood(
    log_likelihood: Function, start: Start, data: PyTree = None, *, level: float = options.LEVEL
) -> Result:
    """Maximise by Newton's method, with Wald intervals from the exact Hessian.

    Args:
        log_likelihood: `(params, data)` to a number, or to terms that are summed.
        start: each parameter's name and starting value.
        data: arrays, in any nest of tuples and dicts.
        level: of the intervals.

    Returns:
        A result whose `fitted` holds the estimates in the shape of `start`. A parameter that the data do not
        determine has no interval.

    Raises:
        ConvergenceError: no maximum was found.
    """
    return _fit(*_flatten(log_likelihood, start, data), data, options.check_level(level))[0]


@in_float64
def sample_posterior(
    log_density: Function,
    start: Start,
    data: PyTree = None,
    *,
    chains: int = options.CHAINS,
    draws: int = options.DRAWS,
    seed: int = options.SEED,
    level: float = options.LEVEL,
) -> Result:
    """Sample by NUTS, whitened by Laplace's approximation at the mode.

    Args:
        log_density: `(params, data)` to the log prior plus the log-likelihood, or to terms that are summed.
        start: each parameter's name and starting value.
        data: arrays, in any nest of tuples and dicts.
        chains: with `draws` for each, after warm-up.
        seed: the same seed gives the same draws.
        level: of the central intervals.

    Returns:
        A result with medians, R-hat and effective sample sizes, and the draws in `posterior`.

    Raises:
        ConvergenceError: the chains did not mix, even with more effort.
    """
    (chains, draws), level = options.check_sampling(chains, draws), options.check_level(level)
    flat, vector = _flatten(log_density, start, data)

    def by_name(positions: nuts.Positions) -> dict[str, np.ndarray]:
        return dict(zip(flat.names, np.moveaxis(positions, -1, 0), strict=True))

    posterior = nuts.sample(
        flat, data, vector, by_name, chains=chains, draws=draws, seed=options.check_seed(seed)
    )
    result = Result(
        family="custom",
        headline=f"Posterior medians of {len(vector)} parameters.",
        model={"method": "nuts"},
        estimates=posterior.estimates(level),
        level=level,
        notes=posterior.notes(),
        details=posterior.details(),
        posterior=posterior.draws(),
    )
    return posterior.checked(result, "Raise `draws`, or simplify the model.")


@in_float64
def bag_of_little_bootstraps(
    log_likelihood: Function,
    start: Start,
    data: PyTree,
    *,
    subsets: int = 20,
    replicates: int = 100,
    seed: int = options.SEED,
    level: float = options.LEVEL,
    scheduler: str | Executor | None = None,
) -> Result:
    """Maximise, with intervals from the Bag of Little Bootstraps (Kleiner and others 2014).

    Unlike Wald intervals, these hold when the model is wrong, so long as the units are independent.

    Args:
        log_likelihood: `(params, data)` to one term for each unit.
        start: each parameter's name and starting value.
        data: arrays whose first axis is the unit, in any nest of tuples and dicts.
        subsets: how many disjoint subsets to draw, each of at most `units ** 0.7`.
        replicates: resamples of each subset.
        seed: the same seed gives the same intervals.
        level: of the intervals.
        scheduler: a Dask scheduler's address, or an executor. By default, this machine's threads.

    Returns:
        A result as from `maximum_likelihood`. A parameter has no interval if the subsets cannot estimate it.
    """
    subsets, seed = options.check_count("subsets", subsets, 1, 1000), options.check_seed(seed)
    replicates = options.check_count("replicates", replicates, 10, options.MAX_REPLICATES)
    flat, vector = _flatten(log_likelihood, start, data)
    terms = jax.eval_shape(log_likelihood, flat.params(vector), data).shape
    if len(terms) != 1 or any(np.shape(leaf)[:1] != terms for leaf in jax.tree.leaves(data)):
        raise InputError(
            "The log-likelihood must give one term for each unit, the first axis of all the data."
        )
    if subset_size(terms[0], subsets) < _LEAST_SUBSET:
        raise InputError(f"{terms[0]:,} units are too few for {subsets} subsets. Use `maximum_likelihood`.")
    result, search, found = _fit(flat, vector, data, options.check_level(level))
    estimate, errors = np.asarray(search.params), np.sqrt(np.diagonal(found.covariance))
    whole = Partitioned(flat, [Sample(data, np.ones(terms))], IN_PLACE)
    scores = whole.scores(estimate, found.covariance / np.maximum(errors, 1e-300)[:, None], "exact")
    samples = [
        Sample(jax.tree.map(partial(np.take, indices=units, axis=0), data), weights)
        for units, weights in draw_subsets(np.ones(terms), subsets, seed, scores.by_unit[0])
    ]
    with open_workers(scheduler) as workers:
        littles = blb.little_bootstraps(
            flat, lambda: samples, estimate, np.asarray(search.evaluation.information), subsets=subsets,
            replicates=replicates, seed=seed, workers=workers, checkpoints=Checkpoints(),
        )  # fmt: skip
    spread = spread_of(littles, np.eye(len(vector)), errors, level)
    estimates = {
        name: Estimate(value, value + lower, value + upper, error)
        if np.isfinite(error) and result.estimates[name].lower is not None
        else Estimate(value)
        for name, (value, lower, upper, error) in zip(
            flat.names, np.transpose([estimate, *spread[:3]]).tolist(), strict=True
        )
    }
    lacking = [name for name, value in estimates.items() if value.lower is None]
    notes = [f"The subsets give no interval for {first_few(lacking)}."] if lacking else []
    model = {"method": "mle", "interval": "blb", "subsets": subsets, "replicates": replicates}
    return dataclasses.replace(result, model=model, estimates=estimates, notes=[*result.notes, *notes])
