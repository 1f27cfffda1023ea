"""From a regression to the number unseen in each stratum, and in any sum of them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtri

from popest_jax.errors import ConvergenceError, EstimationError, PopestError
from popest_jax.inference.quantiles import central_limits
from popest_jax.inference.workers import Workers
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.data.patterns import positions
from popest_jax.multilist.fitting.laplace.pooling import Whole, first_guess, fit_pooled
from popest_jax.multilist.fitting.laplace.regression import Filled, Regression
from popest_jax.multilist.fitting.laplace.scenarios import Averaged, fit_apart
from popest_jax.multilist.fitting.laplace.unknown import fill
from popest_jax.multilist.models import priors
from popest_jax.multilist.models.structure import NO_OVERLAP
from popest_jax.multilist.options import Options
from popest_jax.multilist.solvers.maximum_likelihood import LARGEST_ERROR
from popest_jax.results import Estimate

Strata = Int[np.ndarray, " chosen"]
Draws = Float[np.ndarray, "*chosen draw"]
PerStratum = Float[np.ndarray, " stratum"]

# Each source of error adds to those before it.
SOURCES = ("sampling", "model", "allowance")

_MOST_ROUNDS = 300
# In the log of any stratum's N, from one round to the next: apart, and pooled.
_SETTLED = (2e-4, 2.2e-3)
_NEGLIGIBLE = 1e-3
_STRATA_AT_ONCE = 100
# Past these log odds of being unseen, a million to one, the likelihood is flat.
_RUNAWAY = 14.0


@dataclasses.dataclass(frozen=True, eq=False)
class Sizes:
    """Every stratum's N.

    Attributes:
        whole: when the strata are pooled, what they share.
        settled: whether the rounds of EM and of pooling came to rest.
        simpler: without strata, N from independent lists, and then with heterogeneity alone.
        left_out: without strata, N from the table that would have been seen without each list.
    """

    regression: Regression
    observed: Observed
    options: Options
    filled: Filled
    fit: Averaged
    whole: Whole | None = None
    settled: bool = True
    simpler: tuple[float, ...] = ()
    left_out: dict[str, float] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def seen(self) -> PerStratum:
        return self.filled.counts.sum(axis=1)

    @functools.cached_property
    def unseen(self) -> PerStratum:
        return np.maximum(self.seen, 0.5) * np.exp(self.fit.mean_log_odds.clip(max=_RUNAWAY))

    @functools.cached_property
    def expected(self) -> Float[np.ndarray, "stratum cell"]:
        return self.fit.mean(self.fit.modes.expected) / self.regression.weight_per_person(self.filled.counts)

    @functools.cached_property
    def variances(self) -> Float[np.ndarray, "stratum scenario"]:
        """Of the log of the unseen, before the allowance."""
        return self.fit.variances + self._counting_variance[:, None]

    @functools.cached_property
    def _counting_variance(self) -> PerStratum:
        """The part that comes from those seen, who stand for the unseen, being themselves a sample."""
        odds = np.exp(self.fit.mean(self.fit.modes.profile_log_odds))
        odds = np.take_along_axis(odds, self.regression.layout.profile, 1)
        parts = self.filled.counts * odds
        return np.fmin((np.sum(parts * odds, axis=1) + 1e-300) / (parts.sum(axis=1) ** 2 + 1e-300), 1.0)

    @functools.cached_property
    def _scores(self) -> Float[np.ndarray, "error draw"]:
        """Standard normal scores, evenly spread: of the scenario, the allowance and the shared errors."""
        count = 20_000 if len(self.seen) <= 20 else 4000
        even = np.tile(ndtri((np.arange(count) + 0.5) / count), (2 + 2 * self.fit.model.shape[-1], 1))
        return np.random.default_rng(self.options.seed).permuted(even, axis=1)

    def _expected_unseen(self, strata: Strata, source: str) -> Iterator[tuple[Strata, Draws]]:
        """Draws before the allowance, a block of strata at a time."""
        fit, scenario, (sampling, model) = self.fit, self._scores[0], np.split(self._scores[2:], 2)
        for block in np.split(strata, range(_STRATA_AT_ONCE, len(strata), _STRATA_AT_ONCE)):
            edges = ndtri(np.cumsum(fit.weights[block], axis=1)[:, :-1].clip(0, 1))
            chosen, logs = np.sum(scenario > edges[..., None], axis=1), fit.sampling[block] @ sampling
            if source == "sampling":
                logs += fit.mean_log_odds[block, None, None]
            else:
                logs += fit.log_odds[block, :, None] + fit.model[block] @ model
            own = np.take_along_axis(fit.own[block], chosen, 1) + self._counting_variance[block, None]
            noise = np.random.default_rng([self.options.seed, block[0], 1]).standard_normal(own.shape)
            logs = np.take_along_axis(logs, chosen[:, None], 1)[:, 0] + np.sqrt(own) * noise
            yield block, np.maximum(self.seen[block, None], 0.5) * np.exp(logs.clip(max=25))

    def _draws(self, expected: Draws, facts: Float[np.ndarray, "3 chosen"], source: str) -> Draws:
        """Draws of N, from those of its expected unseen, and its seen, unseen and variance of the seen."""
        (seen, unseen, variance), generator = facts[..., None], np.random.default_rng([self.options.seed, 2])
        # A sum of skewed draws is centred on the sum of the estimates.
        expected = expected * unseen / np.maximum(np.median(expected, axis=-1, keepdims=True), 1e-300)
        if source == "allowance" and self.regression.is_auto:
            expected *= np.exp(priors.allowance(self._scores[1], self.regression.model.in_time))
        # The gamma law is the Poisson's continuous twin, which leaves no steps in the limits of small counts.
        sizes = seen + (generator.gamma(expected + 0.25) - 0.25).clip(0)
        if variance.any():
            sizes *= np.exp(np.sqrt(variance) / np.maximum(seen, 1) * generator.standard_normal(sizes.shape))
        return sizes

    def draws_of_total(self, strata: Strata, source: str = "allowance") -> Draws:
        """Draws of the sum of these strata's N, with the errors up to this source."""
        expected = np.sum([draws.sum(axis=0) for _, draws in self._expected_unseen(strata, source)], axis=0)
        # What one stratum gains of those whose stratum is unknown, the others lose.
        inside, everywhere = self.filled.seen_variance[strata].sum(), self.filled.seen_variance.sum()
        variance = inside * max(1 - inside / max(everywhere, 1e-300), 0) * (len(strata) < len(self.seen))
        facts = np.array([self.seen[strata].sum(), self.unseen[strata].sum(), variance])
        return self._draws(expected, facts, source)

    def total(self, strata: Strata, source: str = "allowance") -> Estimate:
        """The sum of these strata's N."""
        return self._estimate(strata, central_limits(self.draws_of_total(strata, source), self.options.level))

    def each(self) -> Iterator[Estimate]:
        """Each stratum's N."""
        facts = np.array([self.seen, self.unseen, self.filled.seen_variance])
        for block, expected in self._expected_unseen(np.arange(len(self.seen)), "allowance"):
            limits = central_limits(self._draws(expected, facts[:, block], "allowance").T, self.options.level)
            yield from map(self._estimate, block[:, None], limits.T)

    def _estimate(self, strata: Strata, limits: Float[np.ndarray, " 2"]) -> Estimate:
        """People are whole, and so are the limits. Without priors there is also Huggins's standard error."""
        unseen = self.unseen[strata].sum()
        point, error = float(self.seen[strata].sum() + unseen), None
        if self.options.interval == "none":
            return Estimate(point)
        if len(strata) == 1 and not self.regression.is_auto:
            error = float(np.sqrt(unseen**2 * self.variances[strata[0], 0] + unseen))
        lower, upper = min(np.ceil(limits[0] - 0.5), np.floor(point + 1e-6)), np.ceil(max(limits[1], point))
        return Estimate(point, float(lower) + 0.0, float(upper), error)

    def failure(self, stratum: int) -> PopestError | None:
        """Why a stratum has no estimate, if it has none."""
        fit, patterns = self.fit, self.regression.patterns[self.regression.layout.cell[stratum]].clip(0)
        if self.whole is None and self.filled.counts[stratum] @ (np.bitwise_count(patterns) > 1) < 0.5:
            return EstimationError(NO_OVERLAP)
        is_fixed = self.variances[stratum, 0] < LARGEST_ERROR**2 and fit.log_odds[stratum, 0] < _RUNAWAY
        if not self.regression.is_auto and not is_fixed:
            return EstimationError(
                "There is no finite, unique estimate of N under this model: the overlaps that would fix it "
                "are empty, or are used up by other parameters. Use a simpler model, or --select auto."
            )
        if np.sum(fit.weights[stratum] * ~fit.modes.converged[stratum]) > _NEGLIGIBLE or not self.settled:
            return ConvergenceError("The fit did not converge. Use fewer covariates or strata.")
        return None


def estimate(
    regression: Regression,
    observed: Observed,
    options: Options,
    workers: Workers,
    advance: Callable[[int], None],
) -> Sizes:
    """Fit the strata, in rounds if they are pooled or if some counts must be filled in."""
    people, fit, before, rounds = observed.profiles, None, 0.0, 0
    filled = fill(regression.layout, people)
    whole = first_guess(regression, filled) if options.pool else None
    while True:
        if whole is None:
            fit = fit_apart(regression, filled, fit, workers)
        else:
            fit, whole = fit_pooled(regression, filled, whole, fit, workers)
        advance(1)
        found, rounds = Sizes(regression, observed, options, filled, fit, whole), rounds + 1
        logs = np.log(found.seen + found.unseen)
        if (people.is_exact and whole is None) or not (np.abs(logs - before) > _SETTLED[options.pool]).any():
            return found
        if rounds == _MOST_ROUNDS:
            return dataclasses.replace(found, settled=False)
        filled, before = filled if people.is_exact else fill(regression.layout, people, (filled, fit)), logs


def with_simpler_models(found: Sizes, workers: Workers) -> Sizes:
    """N from independent lists, and with heterogeneity alone, to show what each step of the default adds."""
    regression = found.regression
    mean, scale = regression.prior(priors.SCENARIOS[-1]._replace(spread=1e-3))
    starts = found.fit.modes.coefficients[:, :1] * ~np.isin(regression.roles, ["pair", "triple"])
    jobs = regression.jobs(found.filled, starts, np.array([mean] * 2), np.array([np.diag(scale**-2.0)] * 2))
    modes = regression.modes(jobs._replace(varies=np.array([0.0, 1.0])), workers)
    sizes = np.where(modes.converged, found.seen * (1 + np.exp(modes.log_odds)), np.nan)
    return dataclasses.replace(found, simpler=tuple(sizes.tolist()))


def without_each_list(found: Sizes, workers: Workers) -> Sizes:
    """Each list is left out in turn, as if the tables that remain were strata that it did not cover."""
    regression, layout, lists = found.regression, found.regression.layout, found.regression.model.lists
    patterns = regression.patterns[layout.cell].clip(0) & ~(1 << np.arange(len(lists))[:, None])
    cells = positions(regression.patterns, patterns)
    if (regression.patterns[cells] != patterns).any():  # The solver has no cell for what would remain.
        return found
    design, profile = (np.repeat(part, len(lists), axis=0) for part in (layout.design, layout.profile))
    absent = np.eye(len(lists), dtype=bool)
    layout = layout._replace(design=design, profile=profile, cell=cells, absent=absent)
    filled = Filled(*(part * (patterns > 0) for part in found.filled[:2]), seen_variance=np.zeros(len(lists)))
    regression = dataclasses.replace(regression, layout=layout)
    fit = fit_apart(regression, filled, None, workers)
    each = Sizes(regression, found.observed, found.options, filled, fit)
    sizes = {
        name: np.nan if each.failure(at) or name in dict(regression.model.ordered) else size
        for at, (name, size) in enumerate(zip(lists, (each.seen + each.unseen).tolist(), strict=True))
    }
    return dataclasses.replace(found, left_out=sizes)
