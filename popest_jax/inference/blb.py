"""The Bag of Little Bootstraps (Kleiner, Talwalkar, Sarkar and Jordan 2014), for any weighted log-likelihood.

The ordinary bootstrap is its special case with one subset that holds everyone.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.inference.checkpoints import Arrays, Checkpoints
from popest_jax.inference.directions import LBFGS, Matrix, Vector
from popest_jax.inference.maximize import Settings, maximize, with_gradient
from popest_jax.inference.partitioned import (
    BY_UNIT,
    GRADIENT,
    LogLikelihood,
    Sample,
    derivatives,
    side_by_side,
)
from popest_jax.inference.spread import MOST_STRAY, Little
from popest_jax.inference.wald import uncertainty
from popest_jax.inference.workers import Workers
from popest_jax.progress import progress

# Resamples in one call. It fixes the compiled shape and the random streams, so no device may change it.
_BLOCK = 50
# A search stops when, on average, each parameter is within 0.02 standard errors. It then takes one more step.
_TOLERANCE_PER_PARAMETER = 4e-4
_LONGEST_GUESS = 1.0
# An error of this many standard errors, in the worst parameter, changes the width of its interval by about
# 1%.
_TESTED, _FIRST_ORDER_ERROR = 6, 0.15


@partial(jax.jit, static_argnums=(0, 1))
def fit_resamples(
    log_likelihood: LogLikelihood,
    together: int | None,
    start: Vector,
    basis: Matrix,
    resamples: Sample,
    guesses: Float[Array, "resample parameter"],
    tolerance: float,
) -> Float[Array, "resample parameter"]:
    """The optimum minus `start` under each row of weights, `together` at a time under `vmap`.

    Each search runs from its guess along the columns of `basis`, each about one standard error long, so that
    its first step is Newton's. A row of zeros is skipped; it gives NaN, as does a search that fails.
    """
    settings = Settings(LBFGS, tolerance=tolerance, max_evaluations=150, max_step=30.0)

    def fit(row: tuple[Array, Vector]) -> Vector:
        weights, guess = row

        def shift(along: Vector) -> Vector:
            return guess + jnp.dot(basis, along, precision="highest")

        objective = with_gradient(lambda along: log_likelihood(start + shift(along), resamples.data, weights))
        search = maximize(objective, jnp.zeros_like(start), settings, skip=~weights.any())
        return jnp.where(search.converged, shift(search.trial), jnp.nan)

    return jax.lax.map(fit, (resamples.weights, guesses), batch_size=together)


def _fit_block(
    log_likelihood: LogLikelihood,
    sample: Sample,
    start: np.ndarray,
    basis: np.ndarray,
    weights: np.ndarray,
    effects: np.ndarray | None = None,
) -> np.ndarray:
    """`effects` holds each unit's first-order effect on the estimate, so a step is one matrix product."""
    padded = np.zeros((_BLOCK, *np.shape(sample.weights)))
    padded[: len(weights)] = weights.reshape(-1, *padded.shape[1:])
    guesses = np.zeros((_BLOCK, len(start)))
    if effects is not None:
        guesses[: len(weights)] = weights @ effects.T
        # A long step has left the region where the first order holds, and needs the line search.
        guesses[np.abs(guesses).max(axis=1) > _LONGEST_GUESS] = 0
    together, tolerance = side_by_side(sample.data, _BLOCK), _TOLERANCE_PER_PARAMETER * len(start)
    found = fit_resamples(
        log_likelihood, together, start, basis, Sample(sample.data, padded), guesses, tolerance
    )
    return np.asarray(found, float)[: len(weights)]


def _resample(
    log_likelihood: LogLikelihood,
    start: np.ndarray,
    basis: np.ndarray,
    stream: list[int],
    count: int,
    sample: Sample,
) -> np.ndarray:
    return _fit_block(log_likelihood, sample, start, basis, _weights(sample, stream, count))


def _weights(sample: Sample, stream: list[int], count: int) -> Float[np.ndarray, "resample unit"]:
    weights = np.asarray(sample.weights, float).ravel()
    held = np.flatnonzero(weights)  # Padding must not move the random stream.
    drawn = np.zeros((count, len(weights)))
    shares = weights[held] / weights.sum()
    drawn[:, held] = np.random.default_rng(stream).multinomial(round(weights.sum()), shares, count)
    return drawn


def _block_sizes(replicates: int) -> list[int]:
    return [min(_BLOCK, replicates - first) for first in range(0, replicates, _BLOCK)]


def _basis(information: np.ndarray) -> np.ndarray:
    """Columns one standard error long. Those of directions that the data leave open are zero."""
    values, vectors = np.linalg.eigh(uncertainty(information).covariance)
    return vectors * np.sqrt(np.where(values > 1e-14 * values.max(), values, 0.0))


def _little(
    log_likelihood: LogLikelihood,
    estimate: np.ndarray,
    basis: np.ndarray,
    replicates: int,
    stream: list[int],
    sample: Sample,
) -> Arrays:
    sample = Sample(jax.device_put(sample.data), sample.weights)
    own = estimate + _fit_block(log_likelihood, sample, estimate, basis, np.asarray(sample.weights)[None])[0]
    found = derivatives(log_likelihood, own, sample, (GRADIENT, BY_UNIT), "forward")
    hessian, scores = (np.asarray(rows, float) for rows in found)
    information = -(hessian + hessian.T) / 2
    if not np.isfinite(information).all():
        return np.full((replicates, len(own)), np.nan), np.full_like(information, np.nan)
    values, vectors = np.linalg.eigh(basis.T @ information @ basis)
    axes = basis @ vectors
    steps = axes / np.sqrt(np.maximum(values, MOST_STRAY**-2))
    effects = steps @ steps.T @ scores
    drawn = np.vstack(
        [_weights(sample, [*stream, block], count) for block, count in enumerate(_block_sizes(replicates))]
    )
    fit = partial(_fit_block, log_likelihood, sample, own, steps, effects=effects)
    linear = (drawn - np.ravel(sample.weights)) @ effects.T
    # Among very many units the first order is as good as a search, which a few resamples put to the test.
    blocks = [fit(drawn[:_TESTED])]
    errors = np.sqrt(np.mean((blocks[0] - linear[:_TESTED]) ** 2, axis=0))
    if (errors <= _FIRST_ORDER_ERROR * np.linalg.norm(steps, axis=1)).all():
        blocks.append(linear[_TESTED:])
    else:
        blocks += [fit(drawn[first : first + _BLOCK]) for first in range(_TESTED, replicates, _BLOCK)]
    return np.concatenate(blocks), (axes / np.maximum(values, 1e-6)) @ axes.T


def _collect(label: str, results: Iterator[Arrays], total: int) -> list[Arrays]:
    found = []
    with progress(label, total) as advance:
        for arrays in results:
            found.append(arrays)
            advance(1)
    return found


def little_bootstraps(
    log_likelihood: LogLikelihood,
    samples: Callable[[], Sequence[Sample]],
    estimate: Float[np.ndarray, " parameter"],
    information: Float[np.ndarray, "parameter parameter"],
    *,
    subsets: int,
    replicates: int,
    seed: int,
    workers: Workers,
    checkpoints: Checkpoints,
) -> list[Little]:
    """Fit each subset and its resamples. `samples` builds the subsets' data, unless all are finished."""

    def compute(missing: list[int]) -> Iterator[Arrays]:
        built, task = samples(), partial(_little, log_likelihood, estimate, _basis(information), replicates)
        return workers.run(partial(task, [seed, 2, subset], built[subset]) for subset in missing)

    keys = [["subset", subset, subsets, replicates, seed] for subset in range(subsets)]
    return [Little(*arrays) for arrays in _collect("Subsets", checkpoints.each(keys, compute), subsets)]


def ordinary_bootstrap(
    log_likelihood: LogLikelihood,
    sample: Sample,
    estimate: Float[np.ndarray, " parameter"],
    information: Float[np.ndarray, "parameter parameter"],
    *,
    replicates: int,
    seed: int,
    workers: Workers,
    checkpoints: Checkpoints,
) -> list[Little]:
    """The bootstrap of one whole `sample`, in the form that `little_bootstraps` returns."""
    sizes = _block_sizes(replicates)

    def compute(missing: list[int]) -> Iterator[Arrays]:
        task = partial(_resample, log_likelihood, estimate, _basis(information))
        found = workers.run(partial(task, [seed, 3, block], sizes[block], sample) for block in missing)
        return ((deviations,) for deviations in found)

    keys = [["resamples", block, size, seed] for block, size in enumerate(sizes)]
    blocks = _collect("Resamples", checkpoints.each(keys, compute), len(keys))
    return [Little(np.concatenate([arrays[0] for arrays in blocks]), uncertainty(information).covariance)]
