"""One model fitted to one series by the filter's likelihood."""

import operator
from collections.abc import Mapping
from functools import partial

import numpy as np
from jaxtyping import ArrayLike

from popest_jax.epidemic.fitting import outlook, posterior
from popest_jax.epidemic.fitting.outlook import Followed
from popest_jax.epidemic.fitting.parameters import Parameters
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.models.base import change_names
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.report.findings import WEEKDAYS, Estimation, Values
from popest_jax.epidemic.solvers.importance import BATCH, Sample
from popest_jax.inference import diagnostics
from popest_jax.runtime import thread_map

REMEDY = "Fix the infectious period with --fix, give tighter priors with --prior, or raise --draws."
# A quantity is flagged when priors account for this share of its posterior variance.
PRIOR_SHARE = 0.2

_MOST_KEPT_TERMS = 2_000_000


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


def draw(
    parameters: Parameters, reporting: Reporting, options: Options, sample: Sample | None
) -> posterior.Draws:
    """Draws of the parameters, from the `sample` if it has been taken already."""
    problem = posterior.pose(parameters, reporting, options)
    if sample is None and options.leading:
        # XLA compiles a program on one core, so the three are compiled side by side.
        names = posterior.values_at(problem, np.zeros((len(problem.free), 1)))
        sampler = posterior.sample_one.lower(*problem, *posterior.sampling_arguments(problem, options))
        list(thread_map(operator.call, [sampler.compile, *outlook.compilers(reporting, names)]))
    return posterior.resample(problem, sample or posterior.sample(problem, options), options)


def estimate(
    parameters: Parameters, reporting: Reporting, options: Options, sample: Sample | None
) -> tuple[Estimation, Followed, Values]:
    """Also gives the filter's pass through the series, and R and the growth rate now."""
    series, generator = reporting.series, np.random.default_rng([options.seed, 5])
    draws = draw(parameters, reporting, options, sample)
    past = outlook.follow_past(reporting, draws.values)
    now, count = outlook.now(reporting, past, generator), len(draws.values["beta"])
    each = reported(parameters, draws.values, series.population is None, series.cases)
    values = now | {name: np.tile(values, posterior.REPEATS) for name, values in each.items()}
    values |= _reporting_quantities(reporting, past, generator)
    order = np.resize(generator.permutation(count * posterior.REPEATS), (options.chains, options.draws))
    chains = {name: values[order] for name, values in values.items()}
    mixing = {name: found for name, values in chains.items() if (found := diagnostics.mixing(values))}
    mixing = {name: found._replace(ess=min(found.ess, draws.effective)) for name, found in mixing.items()}
    terms = past.predictions.log_density - posterior.log_factorials(reporting.past())[..., None]
    totals = terms.sum((0, 1))
    kept = options.alone or len(options.models) > 1
    thinning = -(-order.size * len(series.counts) // _MOST_KEPT_TERMS)
    pick = partial(_picked, series.reported, order[:, ::thinning].ravel() % count)
    shortfall = diagnostics.shortfall(mixing, 0.0)
    found = Estimation(
        dynamics=parameters.dynamics,
        drifting=parameters.drifting,
        estimates={
            name: diagnostics.summarise(values, options.level, mixing.get(name))
            for name, values in chains.items()
        },
        values=draws.values,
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
        evidence=(
            draws.log_evidence - posterior.log_factorials(reporting.past()).sum(),
            draws.effective**-0.5,
        ),
    )
    return found, past, now


def _picked(reported: np.ndarray, draws: np.ndarray, values: ArrayLike) -> np.ndarray:
    return np.asarray(values)[reported, 0].T[draws]


def _sampler_facts(draws: posterior.Draws, options: Options) -> dict[str, object]:
    work = {"rounds": draws.evaluations // BATCH, "evaluations": draws.evaluations}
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
    return [name for name in names if shares[name] > PRIOR_SHARE]
