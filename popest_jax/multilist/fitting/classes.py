"""The posterior of the latent classes, by NUTS."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.inference import nuts
from popest_jax.inference.directions import Vector
from popest_jax.multilist.data.overlaps import Overlaps
from popest_jax.multilist.data.patterns import Patterns, members
from popest_jax.multilist.fitting.posterior import for_arviz
from popest_jax.multilist.models.classes import MOST_LISTS_WITHOUT_CENTRES, Classes
from popest_jax.multilist.models.structure import check_overlap
from popest_jax.multilist.options import Options
from popest_jax.multilist.solvers.poisson import Counts, cell_fit
from popest_jax.multilist.solvers.problem import rough_fit
from popest_jax.runtime import padded_size

# Up to so many lists every pattern has a cell, even an empty one.
_ALWAYS_WHOLE = 5


class _Table(NamedTuple):
    """The first cell is that of the unseen. Padding has the empty pattern too, and no count."""

    on: Float[np.ndarray, "cell list"]
    counts: Counts


class Sampled(NamedTuple):
    """One table's posterior. In each draw the classes are in order of size."""

    lists: tuple[str, ...]
    posterior: nuts.Posterior
    patterns: Patterns
    observed: Float[np.ndarray, " cell"]
    expected: Float[np.ndarray, " cell"]
    shares: Float[np.ndarray, "draw class"]
    probabilities: Float[np.ndarray, "draw class list"]
    groups: dict[str, np.ndarray]


def _unpacked(position: Vector, table: _Table) -> tuple[Classes, Float[Array, ""]]:
    """The classes, and the log of the expected number seen, which is given in standard errors."""
    n_lists, seen = table.on.shape[1], jnp.sum(table.counts.low + table.counts.span / 2)
    count = len(position) // (n_lists + 1 + (n_lists > MOST_LISTS_WITHOUT_CENTRES))
    log_breaks, logits, centres = jnp.split(position[1:], [count - 1, count * (n_lists + 1) - 1])
    return Classes(log_breaks, logits.reshape(count, -1), centres), jnp.log(seen) + position[0] / jnp.sqrt(
        seen
    )


def _log_density(position: Vector, table: _Table) -> Float[Array, ""]:
    classes, log_seen = _unpacked(position, table)
    log_shares = classes.log_shares(table.on)
    cells = cell_fit(log_seen + log_shares, table.counts, True, charged=False)
    return cells.value - jnp.exp(log_seen) + classes.log_prior(log_shares[0])


@jax.jit
def _summaries(positions: Float[Array, "draw parameter"], table: _Table) -> tuple[Array, ...]:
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

    return jax.lax.map(one, positions)


def sample_classes(
    lists: tuple[str, ...], options: Options, parallel: bool, group: tuple[Overlaps, int]
) -> Sampled:
    """`group` is a table with its seed."""
    overlaps, seed = group
    check_overlap(overlaps)
    lists, overlaps = overlaps.without_empty_lists(lists)
    patterns = np.arange(1 << len(lists)) if len(lists) <= _ALWAYS_WHOLE else np.append(0, overlaps.patterns)
    cells, size = np.searchsorted(patterns, overlaps.patterns), padded_size(len(patterns))
    low, span = np.zeros((2, size))
    low[cells], span[cells] = overlaps.low, overlaps.span
    patterns, widest = np.pad(patterns, (0, size - len(patterns))), int(span.max())
    table = _Table(
        members(patterns, len(lists)).astype(float), Counts(low, span, widest and padded_size(widest))
    )

    count, shares = (
        options.latent_classes,
        rough_fit((low + span / 2)[None], table.on > 0)[1][0].clip(1e-6, 0.9),
    )
    logits = np.log(shares / (1 - shares)) + np.linspace(-0.5, 1.5, count)[:, None]
    centres = logits.mean(axis=1) if len(lists) > MOST_LISTS_WITHOUT_CENTRES else []
    start = np.concatenate([np.zeros(count), logits.ravel(), centres])

    def summaries(positions: nuts.Positions) -> list[np.ndarray]:
        return [np.asarray(part) for part in _summaries(positions.reshape(-1, len(start)), table)]

    def quantities(positions: nuts.Positions) -> dict[str, np.ndarray]:
        means, filled, *_ = summaries(positions)
        sizes = filled.sum(axis=1).round(6) + np.random.default_rng(seed).poisson(means[:, 0])
        return {"N": sizes.reshape(positions.shape[:2])}

    posterior = nuts.sample(
        _log_density,
        table,
        start,
        quantities,
        covariance=0.3 * np.eye(len(start)),
        parallel=parallel,
        chains=options.chains,
        draws=options.draws,
        seed=seed,
    )
    means, filled, shares, probabilities = summaries(posterior.positions)
    groups = for_arviz(table.counts, means.reshape(options.chains, -1, size), patterns > 0, seed)
    used = patterns > 0
    return Sampled(
        lists,
        posterior,
        patterns[used],
        filled.mean(axis=0)[used],
        means.mean(axis=0)[used],
        shares,
        probabilities,
        groups,
    )
