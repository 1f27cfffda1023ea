"""The parameters of one model on one series, and R now: by the filter, or else by `curve`."""

import dataclasses
import operator
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting import outlook, posterior
from popest_jax.epidemic.fitting.outlook import Followed
from popest_jax.epidemic.fitting.parameters import Parameters, choose_parameters, is_drifting
from popest_jax.epidemic.fitting.present import present
from popest_jax.epidemic.fitting.reporting import Edges, Reporting, describe_reporting
from popest_jax.epidemic.models.base import Dynamics, change_names
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.report.findings import WEEKDAYS, Estimation, Values
from popest_jax.epidemic.solvers.importance import BATCH
from popest_jax.errors import EstimationError
from popest_jax.inference import diagnostics
from popest_jax.runtime import thread_map

REMEDY = "Fix the infectious period with --fix, give tighter priors with --prior, or raise --draws."
# A quantity is flagged when priors account for this share of its posterior variance.
PRIOR_SHARE = 0.2

# The growth rate depends a little on every prior of the drift, even where many counts pin it down.
_GROWTH_PRIOR_SHARE = 0.5
_LEAST_SOUND = 0.95  # The share of the draws that the filter must be able to follow.
MOST_KEPT_TERMS = 2_000_000


class Batched(NamedTuple):
    """What an accelerator has worked out for one series. `smooth` is the smoother's means and variances."""

    draws: posterior.Draws
    past: Followed
    future: Followed
    smooth: tuple[jax.Array, ...]


class Job(NamedTuple):
    """A series to fit. `ahead` are the forecast's edges since the series' end, if not the usual ones."""

    series: Series
    options: Options
    ahead: Edges | None = None
    batched: Batched | None = None


def prepare(job: Job, dynamics: Dynamics) -> tuple[Parameters, Reporting, Edges]:
    """The model's parameters, how the series was reported, and the edges of the forecast."""
    series, options = job.series, job.options
    if (options.calibration or is_drifting(series, options)) and not options.changes:
        series = series.from_first_case()
    parameters = choose_parameters(series, dynamics, options)
    count = parameters.drifting * series.usual_horizon if options.forecast is None else options.forecast
    edges = series.future_edges(count) if job.ahead is None else series.edges[-1] + job.ahead
    return parameters, describe_reporting(series, parameters, options), edges


def estimate(
    job: Job, parameters: Parameters, reporting: Reporting
) -> tuple[Estimation, Followed | None, Values]:
    """The parameters, the filter's pass through the series under them, and R and the growth rate now."""
    options = job.options
    if parameters.by_filter:
        return _sampled(parameters, reporting, options, job.batched)
    from popest_jax.epidemic.fitting.curve import estimation as curve  # NumPyro is slow to import.

    found = curve.estimate(parameters, reporting, options)
    if found.problem or found.values is None:
        return found, None, {}
    past = outlook.follow_past(reporting, found.values)
    if (sound := past.sound(reporting.system)).mean() < _LEAST_SOUND:
        return found, None, {}
    past = past.take(sound)
    now = present(reporting, past, np.random.default_rng([options.seed, 5]))
    summaries = {name: diagnostics.summarise(draws, options.level) for name, draws in now.items()}
    return dataclasses.replace(found, estimates={**found.estimates, **summaries}), past, now


def reported(parameters: Parameters, p: Values, open_size: bool, cases: float) -> Values:
    """The parameters as users know them, from those of the filter."""
    model, stated = parameters.dynamics, {*parameters.priors, *parameters.fixed}
    names = [*model.names, *change_names(len(parameters.changes))]
    found = {"R0": model.basic_reproduction(p) + 0 * p["beta"]} | {name: p[name] for name in names}
    if open_size:
        found["N"] = np.maximum(p["size"] * p["reporting"], cases)
    found |= {
        name: p[name] for name in ("reporting",) * (not open_size) + ("cv", "drift", "pull") if name in stated
    }
    found |= {
        name: np.full(len(p["beta"]), value) for name, value in parameters.fixed.items() if name in found
    }
    found |= dict(model.derived(p)) | {
        period: 1 / p[rate] for rate, period in model.periods.items() if rate in parameters.priors
    }
    return {name: values for name, values in found.items() if name != "stage_rate"}


def _drawn(
    parameters: Parameters, reporting: Reporting, options: Options
) -> tuple[posterior.Draws, Followed]:
    problem = posterior.pose(parameters, reporting, options)
    random = posterior.randomness(problem, options)
    if options.leading:
        # XLA compiles a program on one core, so the three are compiled side by side.
        names = posterior.values_at(problem, np.zeros((len(problem.free), 1)))
        sampler = posterior.sample.lower(problem, random)
        list(thread_map(operator.call, [sampler.compile, *outlook.compilers(reporting, names)]))
    for rounds in posterior.ROUNDS:
        random = posterior.randomness(problem, options, rounds)
        draws = posterior.resample(jax.device_get(posterior.sample(problem, random)), random)
        if not draws.fall_short(random):
            break
    return draws, outlook.follow_past(reporting, posterior.values_at(problem, draws.normals))


def _sampled(
    parameters: Parameters, reporting: Reporting, options: Options, batched: Batched | None
) -> tuple[Estimation, Followed, Values]:
    series, generator = reporting.series, np.random.default_rng([options.seed, 5])
    draws, past = batched[:2] if batched else _drawn(parameters, reporting, options)
    sound = past.sound(reporting.system)
    if not draws.effective > 0 or sound.mean() < _LEAST_SOUND:
        raise EstimationError(
            "The model gives these data no probability anywhere that was tried. Check --fix and --prior."
        )
    if not sound.all():
        chosen = np.resize(np.flatnonzero(sound), len(sound))
        draws, past = draws._replace(normals=draws.normals[:, chosen]), past.take(chosen)
    now, count = present(reporting, past, generator), len(past.values["beta"])
    each = reported(parameters, past.values, series.population is None, series.cases)
    values = now | {name: np.tile(values, posterior.REPEATS) for name, values in each.items()}
    values |= _reporting_quantities(reporting, past, generator)
    order = np.resize(generator.permutation(count * posterior.REPEATS), (options.chains, options.draws))
    chains = {name: values[order] for name, values in values.items()}
    mixing = {name: found for name, values in chains.items() if (found := diagnostics.mixing(values))}
    mixing = {
        name: found._replace(ess=min(found.ess, float(draws.effective))) for name, found in mixing.items()
    }
    factorials = posterior.log_factorials(reporting.past())
    terms = past.predictions.log_density - factorials[..., None]
    totals = terms.sum((0, 1))
    kept = options.alone or len(options.models) > 1
    thinning = -(-order.size * len(series.counts) // MOST_KEPT_TERMS)
    pick = partial(_picked, series.reported, order[:, ::thinning].ravel() % count)
    shortfall = diagnostics.shortfall(mixing, 0.0)
    found = Estimation(
        dynamics=parameters.dynamics,
        drifting=parameters.drifting,
        estimates={
            name: diagnostics.summarise(values, options.level, mixing.get(name))
            for name, values in chains.items()
        },
        values=past.values,
        log_likelihood=float(totals[np.nanargmax(totals - np.sum(draws.normals**2, 0) / 2)]),
        size=len(draws.normals),
        posterior=chains,
        vague=_decided_by_prior(values, np.tile(draws.normals, posterior.REPEATS), list(parameters.priors)),
        problem=shortfall and f"The sampler did not converge: {shortfall}. {REMEDY}",
        details={"sampler": _sampler_facts(draws, options)},
        terms=pick(terms) if kept else None,
        replicates=outlook.noisy_counts(
            pick(past.predictions.mean), pick(past.predictions.variance), generator
        )
        if options.alone
        else None,
        thinning=thinning,
        evidence=(float(draws.log_evidence - factorials.sum()), float(draws.effective) ** -0.5),
    )
    return found, past, now


def _picked(reported: np.ndarray, draws: np.ndarray, values: ArrayLike) -> np.ndarray:
    return np.asarray(values)[reported, 0].T[draws]


def _sampler_facts(draws: posterior.Draws, options: Options) -> dict[str, object]:
    work = {"rounds": int(draws.rounds), "evaluations": int(draws.rounds) * BATCH}
    return {"kind": "importance", "chains": options.chains, "draws": options.draws, **work}


def _reporting_quantities(reporting: Reporting, past: Followed, generator: np.random.Generator) -> Values:
    """The latest weekday factors, and each further stream's counts for each reported case."""
    shape, rows, found = (posterior.REPEATS, len(past.values["beta"])), reporting.system.rows, {}
    for stream, name in enumerate(reporting.series.streams, start=1):
        row = rows.index(f"share {stream}")
        logs = generator.normal(
            past.belief.mean[row], np.sqrt(np.abs(past.belief.covariance[row, row])), shape
        )
        found[f"{name}_per_case"] = (past.values[f"ratio {stream}"] * np.exp(logs)).ravel()
    if pattern := reporting.patterns[0]:
        factors = pattern.latest * np.exp(
            pattern.errors.clip(0, 1) * generator.standard_normal((np.prod(shape), 7))
        )
        found |= dict(zip(WEEKDAYS, factors.T / factors.mean(1), strict=True))
    return found


def _decided_by_prior(values: Mapping[str, np.ndarray], normals: np.ndarray, free: list[str]) -> list[str]:
    """The quantities that would move by much of their own uncertainty if the priors moved by theirs.

    Shifting a standard normal prior by 1 moves a posterior mean by its covariance with that coordinate. The
    squares add up to the priors' share of the variance.
    """
    centred = (normals - normals.mean(1, keepdims=True))[[name != "lateness" for name in free]]
    names = [
        name for name in values if np.ptp(values[name]) > 0 and name not in ("cv", "drift", "pull", *WEEKDAYS)
    ]
    scaled = {
        name: values[name] if name == "growth_rate" else np.log(values[name].clip(1e-300)) for name in names
    }
    shares = {name: np.sum((centred @ part / len(part)) ** 2) / part.var() for name, part in scaled.items()}
    return [
        name
        for name in names
        if shares[name] > (_GROWTH_PRIOR_SHARE if name == "growth_rate" else PRIOR_SHARE)
    ]
