"""One deterministic curve fitted to one series, by NUTS or by maximum likelihood."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from jaxtyping import Float
from scipy.special import xlogy

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting import evidence, outlook
from popest_jax.epidemic.fitting.curve.problem import build_target
from popest_jax.epidemic.fitting.curve.sandwich import stretch_at
from popest_jax.epidemic.fitting.curve.search import find_peaks, sampling_peaks
from popest_jax.epidemic.fitting.curve.target import Target, filter_values, inspect, log_density, log_scales
from popest_jax.epidemic.fitting.estimation import MOST_KEPT_TERMS, PRIOR_SHARE, REMEDY, reported
from popest_jax.epidemic.fitting.parameters import Parameters
from popest_jax.epidemic.fitting.posterior import known_values
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.report.findings import WEEKDAYS, Estimation
from popest_jax.inference import nuts, wald
from popest_jax.inference.laplace import Laplace, jacobian, neighbours
from popest_jax.inference.mixture import resembling
from popest_jax.results import Estimate
from popest_jax.runtime import thread_map

Quantities = Callable[[np.ndarray], dict[str, np.ndarray]]

_KEPT_DRAWS = 4000
_FOLLOWED_DRAWS = 512
_LARGEST_ERROR = 10.0
_VAGUE_LOG_ERROR = 0.5
_RIVAL_PEAK = 3.0


def estimate(parameters: Parameters, reporting: Reporting, options: Options) -> Estimation:
    """The posterior by NUTS, or the maximum with Wald intervals."""
    target, known = build_target(parameters, reporting, options), known_values(parameters, reporting, options)

    def quantities(positions: Float[np.ndarray, "*point coordinate"]) -> dict[str, np.ndarray]:
        flat, series = positions.reshape(-1, target.coordinates.size), reporting.series
        logs = target.coordinates.unfold(flat.T)[0]
        if series.population is None or "total" in target.coordinates.names:
            logs[target.scale_name] = log_scales(target, flat)
        p = filter_values(
            target, {f"log/{name}": value + 0 * flat[:, 0] for name, value in logs.items()}, known
        )
        values = reported(parameters, p, series.population is None, series.cases)
        if target.coordinates.weekday:
            values |= dict(zip(WEEKDAYS, target.coordinates.weekday_factors(flat).T, strict=True))
        return {name: value.reshape(positions.shape[:-1]) for name, value in values.items()}

    return (_sampled if options.method == "nuts" else _maximised)(
        target, reporting, options, quantities, known
    )


def _sampled(
    target: Target, reporting: Reporting, options: Options, quantities: Quantities, known: dict[str, float]
) -> Estimation:
    series, size = reporting.series, target.coordinates.size
    jobs: list[Callable] = [partial(sampling_peaks, target, series)]
    if options.leading:
        # XLA compiles a program on one core, so the others are compiled beside those of the search.
        names = filter_values(
            target,
            {
                f"log/{name}": np.zeros(1)
                for name in (*target.model.dynamics.names, target.scale_name, *target.coordinates.changed)
            },
            known,
        )
        jobs += [nuts.compiler(log_density, target, size), *outlook.compilers(reporting, names)]
    peaks, *_ = thread_map(operator.call, jobs)
    start = max(peaks, key=lambda peak: peak.log_mass)
    sampling = {
        "chains": options.chains,
        "draws": options.draws,
        "seed": options.seed,
        "parallel": options.alone,
    }
    found = nuts.sample(
        log_density, target, start.mode, quantities, covariance=start.covariance, peaks=peaks, **sampling
    )
    compared, generator = len(options.models) > 1, np.random.default_rng([options.seed, 2])
    wanted = min(
        _KEPT_DRAWS if options.alone or compared else 0, MOST_KEPT_TERMS // len(target.counted.counts)
    )
    thinning = -(-options.chains * options.draws // max(wanted, _FOLLOWED_DRAWS))
    sample = inspect(target, found.positions[:, ::thinning].reshape(-1, size))
    followed = generator.permutation(len(sample["mass"]))[: _FOLLOWED_DRAWS * (1 + options.alone)]
    p = filter_values(target, sample, known)
    means = sample["expected"][:, : len(series.counts)][:, series.reported]
    return Estimation(
        dynamics=target.model.dynamics,
        drifting=False,
        estimates=found.estimates(options.level),
        values={name: values[followed] for name, values in p.items()},
        log_likelihood=float(inspect(target, peaks[0].mode[None])["log_likelihood"][0]),
        size=size,
        posterior=found.draws(),
        vague=_decided_by_prior(target, found.values),
        problem=found.problem and f"The sampler did not converge: {found.problem}. {REMEDY}",
        notes=[*found.notes(), *_rivals(peaks, quantities, "The intervals span them.")],
        details=found.details(),
        terms=_pointwise_terms(target, sample, series, generator),
        replicates=outlook.noisy_counts(np.nan_to_num(means), p["cv"][:, None] ** 2, generator),
        thinning=thinning,
        evidence=_evidence(target, found, peaks, generator) if compared and found.converged else None,
    )


def _pointwise_terms(
    target: Target, sample: Mapping[str, np.ndarray], series: Series, generator: np.random.Generator
) -> np.ndarray:
    terms, used = sample["terms"][:, : len(series.counts)], len(series.counts)
    if series.population is None and target.model.noise == "multinomial":
        # Conditioning on the total is the same as Poisson counts with the prior 1/N, whose total is gamma.
        scale = generator.gamma(series.cases, 1 / series.cases, (len(terms), 1))
        terms = terms + xlogy(series.counts, scale) - (scale - 1) * sample["expected"][:, :used]
    return terms[:, series.reported]


def _evidence(
    target: Target, found: nuts.Posterior, peaks: list[Laplace], generator: np.random.Generator
) -> tuple[float, float]:
    shaping, held = (part.reshape(-1, part.shape[-1]) for part in np.array_split(found.positions, 2, axis=1))
    return evidence.bridge_evidence(
        lambda points: inspect(target, points, ["log_density"])["log_density"],
        held[:: 1 + len(held) // _KEPT_DRAWS],
        resembling(peaks, shaping),
        generator,
    )


def _decided_by_prior(target: Target, values: Mapping[str, np.ndarray]) -> list[str]:
    """Moving a normal prior by its standard deviation moves a mean by their covariance over that."""
    # Frailty is judged as it is: its logarithm has a long tail even when the data hold it near zero.
    linear, moving = set(target.coordinates.floors), [name for name in values if np.ptp(values[name]) > 0]
    sources = {
        **values,
        "R0": values["beta"] / values["gamma"],
        "total": values.get(target.scale_name, values["beta"]),
    }

    def scaled(name: str, draws: np.ndarray) -> np.ndarray:
        return draws.ravel() if name in linear else np.log(draws.ravel().clip(1e-300))

    def share(draws: np.ndarray) -> float:
        priors = ((name, prior) for name, prior in target.coordinates.priors.items() if name != "cv")
        shifts = (
            np.cov(draws, scaled(name, sources[name]))[0, 1]
            / (prior.deviation if name in linear else prior.spread)
            for name, prior in priors
        )
        return sum(shift**2 for shift in shifts) / draws.var()

    return [
        name
        for name in moving
        if name not in ("cv", *WEEKDAYS) and share(scaled(name, values[name])) > PRIOR_SHARE
    ]


def _rivals(peaks: list[Laplace], quantities: Quantities, scope: str) -> list[str]:
    modes = [peak.mode for peak in peaks if peak.value > peaks[0].value - _RIVAL_PEAK]
    if len(modes) < 2 or np.ptp(np.log(r0 := np.sort(quantities(np.array(modes))["R0"]))) < 0.3:
        return []
    return [
        "Separate values of R0 fit about equally well: near "
        f"{' and '.join(f'{value:.2g}' for value in r0)}. {scope}"
    ]


def _maximised(
    target: Target, reporting: Reporting, options: Options, quantities: Quantities, known: dict[str, float]
) -> Estimation:
    top, *others = find_peaks(target, reporting.series)
    calibrated, coordinates = options.calibration and top.converged, target.coordinates
    stretch = stretch_at(target, top.mode, reporting, known) if calibrated else np.eye(len(top.mode))
    # What the data cannot determine is judged before calibration, which only widens the rest.
    plain = wald.uncertainty(top.information, largest_error=_LARGEST_ERROR)
    spread = plain._replace(covariance=stretch @ plain.covariance @ stretch.T)
    values, bounded = quantities(neighbours(top.mode)), {"cv", *coordinates.floors} - set(coordinates.fixed)
    estimates = {
        name: _wald_on_log_scale(
            name, draws, spread, options.level, name in coordinates.fixed, name in bounded
        )
        for name, draws in values.items()
    }
    if "N" in estimates and estimates["N"].lower is not None:
        # N's interval is found before it is cut at the number of cases, where its slope would vanish.
        uncut = _wald_on_log_scale(
            "N", np.exp(log_scales(target, neighbours(top.mode))), spread, options.level
        )
        limits = (
            None if value is None else max(value, reporting.series.cases)
            for value in (uncut.estimate, uncut.lower, uncut.upper)
        )
        estimates["N"] = Estimate(next(limits), next(limits), next(limits), uncut.standard_error)
    vague = [
        name
        for name, found in estimates.items()
        if found.standard_error is None or found.standard_error > _VAGUE_LOG_ERROR * (found.estimate or 0)
    ]
    offsets = np.random.default_rng(options.seed).multivariate_normal(
        0 * top.mode, plain.covariance, _FOLLOWED_DRAWS, method="eigh"
    )
    # Near zero, a normal draw of these logarithms would give absurdly large values.
    for index, name in enumerate(coordinates.names):
        offsets[:, index] *= name not in coordinates.floors or plain.covariance[index, index] < 1
    p = filter_values(target, inspect(target, top.mode + offsets @ stretch.T), known)
    sound = np.all([np.isfinite(part) & (part < 1e30) for part in p.values()], 0)
    determined = sound.mean() > 0.95 and all(
        estimates[name].lower is not None for name in ("beta", "gamma", "rho")
    )
    problem = (
        "The likelihood has no maximum that the search could reach, as happens when the counts cannot tell "
        "the rates apart. Fix the infectious period with --fix, or use --method nuts."
    )
    notes = _rivals(
        [top, *others], quantities, "The intervals describe only the best; --method nuts spans them."
    )
    if edge := [
        name
        for name in (*sorted(bounded), "reporting")
        if name in estimates and estimates[name].lower is None
    ]:
        notes.append(
            f"The estimate of {' and '.join(edge)} is at the edge of its range, and has no interval. "
            "The other intervals take it as known; --method nuts does not."
        )
    found = Estimation(
        dynamics=target.model.dynamics,
        drifting=False,
        estimates=estimates,
        values={name: part[sound] for name, part in p.items()},
        log_likelihood=float(inspect(target, top.mode[None])["log_likelihood"][0]),
        size=coordinates.size,
        vague=[
            name for name in vague if name != "cv" and (name, estimates[name].lower) != ("reporting", None)
        ],
        problem=None if top.converged else problem,
        notes=notes,
    )
    return found if determined else dataclasses.replace(found, values=None)


def _wald_on_log_scale(
    name: str,
    values: Float[np.ndarray, " neighbour"],
    spread: wald.Uncertainty,
    level: float,
    fixed: bool = False,
    may_vanish: bool = False,
) -> Estimate:
    logs = np.log(np.maximum(values, 1e-300))
    value, error = float(values[0]), float(spread.standard_errors(jacobian(logs))[0])
    # A parameter that has run to the edge of its range no longer moves, but it is not known exactly.
    at_edge = (may_vanish and value < 1e-6) or (name == "reporting" and not 1e-6 < value < 1 - 1e-6)
    if not error < _LARGEST_ERROR or (at_edge and not fixed):
        return Estimate(value)
    factor = float(np.exp(wald.normal_quantile(level) * error))
    upper = min(value * factor, 1.0) if name in ("rho", "reporting") else value * factor
    return Estimate(value, value / factor, upper, value * error)
