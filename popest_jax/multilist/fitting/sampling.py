"""Posteriors by NUTS: of one given model, and of the latent classes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.special import gammaln, xlogy

from popest_jax.inference import nuts
from popest_jax.inference.directions import Vector
from popest_jax.multilist.data.overlaps import Overlaps
from popest_jax.multilist.data.patterns import Fitted, members
from popest_jax.multilist.fitting.search.chosen import Chosen
from popest_jax.multilist.models.classes import MOST_LISTS_WITHOUT_CENTRES, Classes
from popest_jax.multilist.models.heterogeneity import CLASS_SCALE
from popest_jax.multilist.models.structure import check_overlap
from popest_jax.multilist.options import Options
from popest_jax.multilist.solvers.kernels import Kernel, rough_fit
from popest_jax.multilist.solvers.poisson import Columns, Counts, cell_fit
from popest_jax.runtime import padded_size

# Standard deviations of normal priors about zero. The level's prior is flat, which is 1/N for N.
_LIST_SCALE = 10.0
_TERM_SCALE = 5.0

_MOST_CELLS_KEPT = 1024
# With up to so many lists, the latent classes give every pattern a cell, even an empty one.
_ALWAYS_WHOLE = 5


class Sampled(NamedTuple):
    """A posterior, with the groups that ArviZ's checks need."""

    posterior: nuts.Posterior
    groups: dict[str, np.ndarray]


class SampledClasses(NamedTuple):
    """One table's latent classes. In each draw they are in order of size."""

    sampled: Sampled
    cells: Fitted
    shares: Float[np.ndarray, "draw class"]
    probabilities: Float[np.ndarray, "draw class list"]


def _for_arviz(counts: Counts, means: np.ndarray, is_seen: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    exact = is_seen & (np.asarray(counts.span) == 0)
    observed, means = np.asarray(counts.low)[exact], means[..., exact]
    return {
        "observed_data/counts": observed.astype(int),
        "posterior_predictive/counts": np.random.default_rng(seed + 1).poisson(means),
        "log_likelihood/counts": xlogy(observed, means) - means - gammaln(observed + 1),
    }


class _GivenModel(NamedTuple):
    kernel: Kernel
    columns: Columns
    counts: Counts
    centre: Float[ArrayLike, " parameter"]
    precision: Float[ArrayLike, " parameter"]


def _log_posterior(params: Vector, model: _GivenModel) -> Float[Array, ""]:
    value = model.kernel.log_likelihood(params, model.columns, model.counts)
    return value - jnp.sum(model.precision * (params - model.centre) ** 2) / 2


@jax.jit
def _seen_and_means(
    positions: Float[Array, "chain draw parameter"], model: _GivenModel
) -> tuple[Array, Array]:
    def one(params: Vector) -> tuple[Array, Array]:
        cells = model.kernel.fitted(params, model.columns, model.counts)
        kept = cells.means if len(cells.means) <= _MOST_CELLS_KEPT else cells.means[:1]
        return jnp.sum(((cells.slope + cells.means) * model.kernel.possible)[1:]).round(6), kept

    return jax.lax.map(lambda chain: jax.lax.map(one, chain), positions)


def sample_model(parallel: bool, group: tuple[Chosen, int]) -> Sampled:
    """The posterior of a table's model, from its best fit and a seed."""
    (chosen, seed), space = group, group[0].found.space
    fit = chosen.fit
    options = chosen.options
    tally = space.tally(chosen.overlaps)
    classes = space.model.classes
    scales, centre = np.where(space.orders == 1, _LIST_SCALE, _TERM_SCALE), np.zeros(len(space.sets))
    scales[1 : 2 * classes - 1] = CLASS_SCALE
    for place, prior in enumerate(space.model.equations.parameters, start=1):
        centre[place], scales[place] = prior.mean, prior.scale
    precision, size = np.append(0.0, scales[1:] ** -2.0), len(scales)
    counts = Counts(tally.low[0], tally.span[0], space.widest)
    model = _GivenModel(space.kernel, space.columns, counts, centre, precision)

    # A best fit at a boundary says nothing of the posterior's shape; the sampler then finds the mode.
    is_inside = (np.abs(fit.params - centre) * np.sqrt(precision) < 1.5).all() and classes == 1
    start = fit.params if is_inside else space.starts(tally)[0]
    start[1:classes] = np.arange(1, classes)
    covariance = np.linalg.inv(fit.information[:size, :size] + np.diag(precision)) if is_inside else None
    # Classes can swap labels, and the lists' effects change with them.
    reported = np.flatnonzero(space.orders > 1 if classes > 1 else np.arange(size) > 0)

    def quantities(positions: nuts.Positions) -> dict[str, np.ndarray]:
        seen, means = map(np.asarray, _seen_and_means(positions, model))
        values = {"N": seen + np.random.default_rng(seed).poisson(np.minimum(means[..., 0], 1e18))}
        return values | {
            space.names[at] + " (log)" * (space.names[at] == "N"): positions[..., at] for at in reported
        }

    sampling = {"chains": options.chains, "draws": options.draws, "seed": seed, "parallel": parallel}
    posterior = nuts.sample(_log_posterior, model, start, quantities, covariance=covariance, **sampling)
    if len(space.patterns) > _MOST_CELLS_KEPT:
        return Sampled(posterior, {})
    means = np.asarray(_seen_and_means(posterior.positions, model)[1])
    return Sampled(posterior, _for_arviz(counts, means, space.possible & (space.patterns > 0), seed))


class _Table(NamedTuple):
    """The first cell is that of the unseen. Padding has the empty pattern too, and no count."""

    on: Float[np.ndarray, "cell list"]
    counts: Counts


def _unpacked(position: Vector, table: _Table) -> tuple[Classes, Float[Array, ""]]:
    """The classes, and the log of the expected number seen, which is given in standard errors."""
    n_lists, seen = table.on.shape[1], jnp.sum(table.counts.low + table.counts.span / 2)
    count = len(position) // (n_lists + 1 + (n_lists > MOST_LISTS_WITHOUT_CENTRES))
    log_breaks, logits, centres = jnp.split(position[1:], [count - 1, count * (n_lists + 1) - 1])
    log_seen = jnp.log(seen) + position[0] / jnp.sqrt(seen)
    return Classes(log_breaks, logits.reshape(count, -1), centres), log_seen


def _classes_log_posterior(position: Vector, table: _Table) -> Float[Array, ""]:
    classes, log_seen = _unpacked(position, table)
    log_shares = classes.log_shares(table.on)
    cells = cell_fit(log_seen + log_shares, table.counts, True, charged=False)
    return cells.value - jnp.exp(log_seen) + classes.log_prior(log_shares[0])


@jax.jit
def _summaries(positions: Float[Array, "chain draw parameter"], table: _Table) -> tuple[Array, ...]:
    def one(position: Vector) -> tuple[Array, ...]:
        classes, log_seen = _unpacked(position, table)
        cells = cell_fit(log_seen + classes.log_shares(table.on), table.counts, True, charged=False)
        order = jnp.argsort(-classes.log_weights)
        return (
            cells.means,
            cells.slope,
            jnp.exp(classes.log_weights)[order],
            jax.nn.sigmoid(classes.logits)[order],
        )

    return jax.lax.map(lambda chain: jax.lax.map(one, chain), positions)


def seconds_for_classes(n_lists: int, overlaps: Overlaps, options: Options) -> float:
    """A guess at one core's time. A draw takes about 110 gradients, and warming up 120 draws."""
    per_cell = 1.5 * n_lists + options.latent_classes * (8 + 0.4 * n_lists)
    gradient = 5e-6 + 1e-9 * per_cell * padded_size(len(overlaps.patterns) + 1)
    return options.chains * (options.draws + 120) * 110 * gradient


def sample_classes(
    lists: tuple[str, ...], options: Options, parallel: bool, group: tuple[Overlaps, int]
) -> SampledClasses:
    """The posterior of the latent classes, from a table and a seed."""
    check_overlap(group[0])
    (lists, overlaps), seed, count = group[0].without_empty_lists(lists), group[1], options.latent_classes
    patterns = np.arange(1 << len(lists)) if len(lists) <= _ALWAYS_WHOLE else np.append(0, overlaps.patterns)
    cells = np.searchsorted(patterns, overlaps.patterns)
    low, span = np.zeros((2, padded_size(len(patterns))))
    low[cells], span[cells] = overlaps.low, overlaps.span
    patterns, widest = np.pad(patterns, (0, len(low) - len(patterns))), int(span.max())
    on, used = members(patterns, len(lists)), patterns > 0
    table = _Table(on.astype(float), Counts(low, span, widest and padded_size(widest)))

    shares = rough_fit((low + span / 2)[None], on)[1][0].clip(1e-6, 0.9)
    logits = np.log(shares / (1 - shares)) + np.linspace(-0.5, 1.5, count)[:, None]
    centres = logits.mean(axis=1) if len(lists) > MOST_LISTS_WITHOUT_CENTRES else []
    start = np.concatenate([np.zeros(count), logits.ravel(), centres])

    def quantities(positions: nuts.Positions) -> dict[str, np.ndarray]:
        means, filled, *_ = map(np.asarray, _summaries(positions, table))
        return {"N": filled.sum(axis=-1).round(6) + np.random.default_rng(seed).poisson(means[..., 0])}

    sampling = {"chains": options.chains, "draws": options.draws, "seed": seed, "parallel": parallel}
    guess = 0.3 * np.eye(len(start))
    posterior = nuts.sample(_classes_log_posterior, table, start, quantities, covariance=guess, **sampling)
    means, filled, shares, probabilities = map(np.asarray, _summaries(posterior.positions, table))
    cells = Fitted(lists, patterns[used], filled.mean(axis=(0, 1))[used], means.mean(axis=(0, 1))[used])
    sampled = Sampled(posterior, _for_arviz(table.counts, means, used, seed))
    return SampledClasses(sampled, cells, np.concatenate(shares), np.concatenate(probabilities))
