"""One model fitted to one series, by sampling or by maximum likelihood."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.calibration import calibrate, calibrated
from popest_jax.epidemic.quantities import decided_by_prior, quantities
from popest_jax.epidemic.search import complete_peak, find_peaks
from popest_jax.epidemic.series import Series
from popest_jax.epidemic.settings import Settings
from popest_jax.epidemic.target import Target, inspect, log_density, log_scales
from popest_jax.inference import nuts, wald
from popest_jax.inference.laplace import Laplace, neighbours, slopes
from popest_jax.results import Estimate
from popest_jax.runtime import thread_map

Found = dict[str, np.ndarray]

REMEDY = "Fix the infectious period with --fix, give tighter priors with --prior, or raise --draws."

_KEPT_DRAWS = 4000
_KEPT_DRAWS_IN_GROUP = 400
_MOST_KEPT_TERMS = 2_000_000
_LARGEST_ERROR = 10.0
_VAGUE_LOG_ERROR = 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Estimation:
    """`peak` and `sample` hold the output of `inspect` at the mode and over the uncertainty.

    Attributes:
        vague: the quantities that the data alone do not decide.
        determined: whether `sample` spans all the uncertainty in the curve's parameters.
        problem: why the fit did not converge, if it did not.
    """

    target: Target
    estimates: Mapping[str, Estimate]
    peak: Found
    sample: Found
    vague: Sequence[str]
    problem: str | None
    peaks: Sequence[Laplace]
    posterior: nuts.Posterior | None = None
    determined: bool = True

    @property
    def log_likelihood(self) -> float:
        """At the maximum or, after sampling, at the posterior mode."""
        return float(self.peak["log_likelihood"][0])


def estimate(target: Target, series: Series, settings: Settings) -> Estimation:
    return (_sampled if settings.method == "nuts" else _maximised)(target, series, settings)


def _sample_size(target: Target, settings: Settings) -> int:
    affordable = max(_KEPT_DRAWS_IN_GROUP, _MOST_KEPT_TERMS // len(target.counted.counts))
    return min(
        affordable, _KEPT_DRAWS if settings.alone or len(settings.models) > 1 else _KEPT_DRAWS_IN_GROUP
    )


def _located(target: Target, series: Series, calibration: bool) -> tuple[Target, list[Laplace], Found]:
    """The target as it will be sampled, its peaks, and the details at the mode."""
    # The spike at complete reporting would outrank the likelihood's own peaks, so those are found without it.
    smooth = dataclasses.replace(target, complete=np.float64(0))
    peaks = find_peaks(smooth, series)
    peak = inspect(smooth, peaks[0].mode[None])
    if calibration:
        smooth, peaks = calibrated(smooth, peaks)
    if target.complete and "gamma" in target.coordinates.names:
        peaks += complete_peak(target, series, peaks[0])
    return dataclasses.replace(smooth, complete=target.complete), peaks, peak


def _sampled(target: Target, series: Series, settings: Settings) -> Estimation:
    jobs: list[Callable[[], Any]] = [partial(_located, target, series, settings.calibration)]
    if settings.leading:
        # XLA compiles a program on one core, so the sampler's is compiled beside those of the search.
        jobs.append(nuts.compiler(log_density, target, target.coordinates.size, fused=target.fused))
    (target, peaks, peak), *_ = thread_map(operator.call, jobs)
    start = max(peaks, key=lambda peak: peak.log_mass)
    posterior = nuts.sample(
        log_density,
        target,
        start.mode,
        partial(quantities, target),
        covariance=start.covariance,
        peaks=peaks,
        chains=settings.chains,
        draws=settings.draws,
        seed=settings.seed,
        parallel=settings.alone,
        fused=target.fused,
    )
    stride = -(-settings.chains * settings.draws // _sample_size(target, settings))
    sample = inspect(target, posterior.positions[:, ::stride].reshape(-1, len(start.mode)))
    vague = decided_by_prior(target, posterior.values)
    problem = posterior.problem and f"The sampler did not converge: {posterior.problem}. {REMEDY}"
    return Estimation(
        target, posterior.estimates(settings.level), peak, sample, vague, problem, peaks, posterior
    )


def _maximised(target: Target, series: Series, settings: Settings) -> Estimation:
    top, *others = find_peaks(target, series)
    stretch = np.eye(len(top.mode))
    if settings.calibration and top.converged:
        stretch = calibrate(target, top.mode).stretch
    # What the data cannot determine is judged before calibration, which only widens the rest.
    plain = wald.uncertainty(top.information, largest_error=_LARGEST_ERROR)
    spread = plain._replace(covariance=stretch @ plain.covariance @ stretch.T)
    values = quantities(target, neighbours(top.mode))
    estimates = {
        name: _wald_on_log_scale(name, draws, spread, settings.level, name in target.coordinates.fixed)
        for name, draws in values.items()
    }
    if "N" in estimates and estimates["N"].lower is not None:
        estimates["N"] = _at_least_the_cases(target, top.mode, spread, series, settings.level)
    vague = [
        name
        for name, found in estimates.items()
        if found.standard_error is None or found.standard_error > _VAGUE_LOG_ERROR * (found.estimate or 0)
    ]
    generator = np.random.default_rng(settings.seed)
    offsets = generator.multivariate_normal(
        0 * top.mode, plain.covariance, _sample_size(target, settings), method="eigh"
    )
    # Near zero, a normal draw of these logarithms would give absurdly large values.
    for index, name in enumerate(target.coordinates.names):
        offsets[:, index] *= name not in target.coordinates.floors or plain.covariance[index, index] < 1
    sample = inspect(target, top.mode + offsets)
    sample |= inspect(
        target, top.mode + offsets @ stretch.T, [name for name in sample if name.startswith("log/")]
    )
    problem = (
        "The likelihood has no maximum that the search could reach, as happens when the counts cannot tell "
        "the rates apart. Fix the infectious period with --fix, or use --method nuts."
    )
    return Estimation(
        target,
        estimates,
        inspect(target, top.mode[None]),
        sample,
        [name for name in vague if name != "cv" and (name, estimates[name].lower) != ("reporting", None)],
        None if top.converged else problem,
        [top, *others],
        determined=all(estimates[name].lower is not None for name in ("beta", "gamma", "rho")),
    )


def _wald_on_log_scale(
    name: str,
    values: Float[np.ndarray, " neighbour"],
    spread: wald.Uncertainty,
    level: float,
    fixed: bool = False,
) -> Estimate:
    logs = np.log(np.maximum(values, 1e-300))
    value, error = float(values[0]), float(spread.standard_errors(slopes(logs))[0])
    # A parameter that has run to the edge of its range no longer moves, but it is not known exactly.
    at_edge = (name in ("nu", "cv") and value < 1e-6) or (name == "reporting" and not 1e-6 < value < 1 - 1e-6)
    if not error < _LARGEST_ERROR or (at_edge and not fixed):
        return Estimate(value)
    factor = float(np.exp(wald.normal_quantile(level) * error))
    upper = min(value * factor, 1.0) if name in ("rho", "reporting") else value * factor
    return Estimate(value, value / factor, upper, value * error)


def _at_least_the_cases(
    target: Target, mode: np.ndarray, spread: wald.Uncertainty, series: Series, level: float
) -> Estimate:
    """N's interval, found before it is cut at the number of cases, where its slope would vanish."""
    found = _wald_on_log_scale("N", np.exp(log_scales(target, neighbours(mode))), spread, level)
    limits = (found.estimate, found.lower, found.upper)
    point, lower, upper = (None if value is None else max(value, series.cases) for value in limits)
    return Estimate(point, lower, upper, found.standard_error)
