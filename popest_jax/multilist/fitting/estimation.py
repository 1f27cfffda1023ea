"""From a regression to the number unseen in each stratum, and in any sum of them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import ndtri

from popest_jax.errors import ConvergenceError, EstimationError, PopestError
from popest_jax.inference.quantiles import central_limits
from popest_jax.inference.workers import Workers
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.fitting.averaging import (
    Averaged,
    Filled,
    absent_lists,
    fill,
    fit_apart,
    jobs_for,
    weight_per_person,
)
from popest_jax.multilist.fitting.pooling import fit_pooled
from popest_jax.multilist.fitting.regression import Regression
from popest_jax.multilist.models import priors
from popest_jax.multilist.models.structure import NO_OVERLAP
from popest_jax.multilist.options import Options

Strata = Int[np.ndarray, " chosen"]
Draws = Float[np.ndarray, "*chosen draw"]

# Each source of error adds to those before it.
SOURCES = ("sampling", "model", "allowance")

_MOST_ROUNDS = 300
# In the log of any stratum's N, from one round to the next.
_SETTLED = 2e-4
_NEGLIGIBLE = 1e-3
_STRATA_AT_ONCE = 100
# Past this standard error of the log of the unseen, the likelihood is flat.
_LARGEST_ERROR = 10.0
# The same holds past these log odds of being unseen: a million to one.
_RUNAWAY = 14.0


@dataclasses.dataclass(frozen=True, eq=False)
class Estimation:
    """Every stratum's fit.

    Attributes:
        settled: whether the rounds of EM and of pooling came to rest.
        simpler: without strata, N from independent lists, and then with heterogeneity alone.
        left_out: without strata, N from the table that would have been seen without each list.
    """

    regression: Regression
    observed: Observed
    options: Options
    absent: Bool[np.ndarray, "stratum list"]
    filled: Filled
    fit: Averaged
    settled: bool
    simpler: tuple[float, ...] = ()
    left_out: dict[str, float] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def seen(self) -> Float[np.ndarray, " stratum"]:
        return self.filled.counts.sum(axis=1)

    @functools.cached_property
    def unseen(self) -> Float[np.ndarray, " stratum"]:
        return _unseen(self.filled, self.fit)

    @functools.cached_property
    def expected(self) -> Float[np.ndarray, "stratum cell"]:
        return self.fit.mean(self.fit.modes.expected) / weight_per_person(self.regression, self.filled)

    @functools.cached_property
    def counting_variance(self) -> Float[np.ndarray, " stratum"]:
        """Of the log of the unseen, because those seen, who stand for them, are themselves a sample."""
        odds = np.take_along_axis(
            np.exp(self.fit.mean(self.fit.modes.profile_log_odds)), self.regression.layout.profile, 1
        )
        parts = self.filled.counts * odds
        return np.fmin((np.sum(parts * odds, axis=1) + 1e-300) / (parts.sum(axis=1) ** 2 + 1e-300), 1.0)

    @functools.cached_property
    def _scores(self) -> Float[np.ndarray, "error draw"]:
        """Standard normal scores, evenly spread: of the scenario, the allowance and the shared errors."""
        count = 20_000 if len(self.seen) <= 20 else 4000
        even = np.tile(ndtri((np.arange(count) + 0.5) / count), (2 + 2 * self.fit.model.shape[-1], 1))
        return np.random.default_rng(self.options.seed).permuted(even, axis=1)

    def _expected_unseen(self, strata: Strata, source: str) -> Iterator[Draws]:
        """Draws before the allowance, a block of strata at a time."""
        fit, (scenario, _, *shared) = self.fit, self._scores
        shared, count = np.split(np.array(shared), 2), len(scenario)
        for block in np.split(strata, range(_STRATA_AT_ONCE, len(strata), _STRATA_AT_ONCE)):
            noise = np.random.default_rng([self.options.seed, block[0], 1]).standard_normal(
                (len(block), count)
            )
            edges = ndtri(np.cumsum(fit.weights[block], axis=1)[:, :-1].clip(0, 1))
            chosen = np.sum(scenario > edges[..., None], axis=1)
            logs = fit.sampling[block] @ shared[0]
            if source == "sampling":
                logs += np.sum(fit.weights * fit.log_odds, axis=1)[block, None, None]
            else:
                logs += fit.log_odds[block, :, None] + fit.model[block] @ shared[1]
            own = np.sqrt(np.take_along_axis(fit.own[block], chosen, 1) + self.counting_variance[block, None])
            logs = np.take_along_axis(logs, chosen[:, None], 1)[:, 0] + own * noise
            yield np.maximum(self.seen[block, None], 0.5) * np.exp(logs.clip(max=25))

    def _sizes(
        self, expected: Draws, seen: np.ndarray, unseen: np.ndarray, variance: np.ndarray, source: str
    ) -> Draws:
        """Draws of N, a row for each stratum or sum. Skewed draws are centred on the estimates' sum."""
        generator = np.random.default_rng([self.options.seed, 2])
        expected = expected * (unseen / np.maximum(np.median(expected, axis=1), 1e-300))[:, None]
        if source == "allowance" and self.regression.is_auto:
            expected *= np.exp(priors.allowance(self._scores[1]))
        # The gamma law is the Poisson's continuous twin, which leaves no steps in the limits of small counts.
        sizes = seen[:, None] + (generator.gamma(expected + 0.25) - 0.25).clip(0)
        if variance.any():
            sizes *= np.exp(
                np.sqrt(variance / np.maximum(seen, 1) ** 2)[:, None] * generator.standard_normal(sizes.shape)
            )
        return sizes

    def total(self, strata: Strata, source: str = "allowance") -> Draws:
        """Draws of the sum of these strata's N."""
        expected = sum(block.sum(axis=0) for block in self._expected_unseen(strata, source))
        # What one stratum gains of those whose stratum is unknown, the others lose.
        inside, everywhere = self.filled.seen_variance[strata].sum(), self.filled.seen_variance.sum()
        variance = inside * max(1 - inside / max(everywhere, 1e-300), 0) * (len(strata) < len(self.seen))
        seen, unseen, variance = (
            np.array([part]) for part in (self.seen[strata].sum(), self.unseen[strata].sum(), variance)
        )
        return self._sizes(np.atleast_2d(expected), seen, unseen, variance, source)[0]

    def each(self, strata: Strata) -> Float[np.ndarray, "2 chosen"]:
        """The limits of each of these strata's N."""
        limits, done = [], 0
        for expected in self._expected_unseen(strata, "allowance"):
            block, done = strata[done : done + len(expected)], done + len(expected)
            sizes = self._sizes(
                expected, self.seen[block], self.unseen[block], self.filled.seen_variance[block], "allowance"
            )
            limits.append(central_limits(sizes.T, self.options.level))
        return np.concatenate(limits, axis=1)

    def failure(self, stratum: int) -> PopestError | None:
        """Why a stratum has no estimate, if it has none."""
        fit, patterns = self.fit, self.regression.patterns[self.regression.layout.cell[stratum]].clip(0)
        if not self.options.pool and self.filled.counts[stratum] @ (np.bitwise_count(patterns) > 1) < 0.5:
            return EstimationError(NO_OVERLAP)
        variance = fit.own[stratum, 0] + np.sum(fit.sampling[stratum] ** 2 + fit.model[stratum] ** 2)
        is_fixed = variance < _LARGEST_ERROR**2 and fit.log_odds[stratum, 0] < _RUNAWAY
        if not self.regression.is_auto and not is_fixed:
            return EstimationError(
                "There is no finite, unique estimate of N under this model: the overlaps that would fix it "
                "are empty, or are used up by other parameters. Use a simpler model, or --select auto."
            )
        if np.sum(fit.weights[stratum] * ~fit.modes.converged[stratum]) > _NEGLIGIBLE or not self.settled:
            return ConvergenceError("The fit did not converge. Use fewer covariates or strata.")
        return None

    def standard_error(self, stratum: int) -> float:
        """Of N, by the delta method, as Huggins gives it."""
        fit, unseen = self.fit, self.unseen[stratum]
        variance = fit.own[stratum] + np.sum(fit.sampling[stratum] ** 2 + fit.model[stratum] ** 2, axis=-1)
        return float(
            np.sqrt(unseen**2 * (fit.weights[stratum] @ variance + self.counting_variance[stratum]) + unseen)
        )


def _unseen(filled: Filled, fit: Averaged) -> Float[np.ndarray, " stratum"]:
    return np.maximum(filled.counts.sum(axis=1), 0.5) * np.exp(
        np.sum(fit.weights * fit.log_odds, axis=1).clip(max=_RUNAWAY)
    )


def estimate(
    regression: Regression,
    observed: Observed,
    options: Options,
    workers: Workers,
    advance: Callable[[int], None],
) -> Estimation:
    """Fit the strata, in rounds if they are pooled or if some counts must be filled in."""
    people, absent = observed.profiles, absent_lists(observed, options.pool)
    is_exact = people.is_complete.all() and not people.span.any()
    filled, fit, pooled, before = fill(regression, people, absent), None, None, 0.0
    for round_ in range(_MOST_ROUNDS):
        if options.pool:
            pooled = fit_pooled(regression, filled, absent, pooled, workers)
        fit = pooled[0] if pooled else fit_apart(regression, filled, absent, fit, workers)
        advance(1)
        sizes = np.log(filled.counts.sum(axis=1) + _unseen(filled, fit))
        settled = (
            bool(is_exact and not options.pool)
            or not (np.abs(sizes - before) > _SETTLED * (1 + 10 * options.pool)).any()
        )
        if settled or round_ == _MOST_ROUNDS - 1:
            return Estimation(regression, observed, options, absent, filled, fit, settled)
        filled, before = filled if is_exact else fill(regression, people, absent, (filled, fit)), sizes
    raise AssertionError("the last round returns")


def with_simpler_models(found: Estimation, workers: Workers) -> Estimation:
    """N from independent lists, and with heterogeneity alone, to show what each step of the default adds."""
    regression, seen = found.regression, found.seen[0]
    mean, scale = regression.prior(priors.SCENARIOS[-1]._replace(spread=1e-3))
    starts = found.fit.modes.coefficients[:, :1] * ~np.isin(regression.roles, ["pair", "triple"])
    jobs = jobs_for(
        regression,
        found.filled,
        found.absent,
        starts,
        np.array([mean] * 2),
        np.array([np.diag(scale**-2.0)] * 2),
    )
    modes = regression.modes(jobs._replace(varies=np.array([0.0, 1.0])), workers)
    sizes = np.where(modes.converged, seen * (1 + np.exp(modes.log_odds)), np.nan)
    return dataclasses.replace(found, simpler=tuple(sizes.tolist()))


def without_each_list(found: Estimation, workers: Workers) -> Estimation:
    """Each list is left out in turn, as if the tables that remain were strata that it did not cover."""
    regression, layout, lists = found.regression, found.regression.layout, found.regression.model.lists
    order, bits = np.argsort(regression.patterns), 1 << np.arange(len(lists))[:, None]
    patterns = regression.patterns[layout.cell].clip(0) & ~bits
    cells = order[np.searchsorted(regression.patterns, patterns, sorter=order).clip(max=len(order) - 1)]
    if (regression.patterns[cells] != patterns).any():  # The solver has no cell for what would remain.
        return found
    counts = found.filled.counts * (patterns > 0)
    design, profile = (np.repeat(part, len(lists), axis=0) for part in (layout.design, layout.profile))
    reduced = dataclasses.replace(
        regression, layout=layout._replace(design=design, profile=profile, cell=cells)
    )
    filled = Filled(counts, found.filled.doubt * (patterns > 0), np.zeros(len(lists)))
    fit = fit_apart(reduced, filled, np.eye(len(lists), dtype=bool), None, workers)
    is_valid = fit.modes.converged.any(axis=1) & (
        np.sum(counts * (np.bitwise_count(patterns) > 1), axis=1) > 0
    )
    is_valid &= ~np.isin(lists, [earlier for earlier, _ in regression.model.ordered])
    sizes = np.where(is_valid, counts.sum(axis=1) + _unseen(filled, fit), np.nan)
    return dataclasses.replace(found, left_out=dict(zip(lists, sizes.tolist(), strict=True)))
