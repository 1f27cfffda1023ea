"""From a series and the options to the model: which parameters are free, and their priors."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.data.clock import clock_time
from popest_jax.epidemic.data.series import DAYS_IN, Series
from popest_jax.epidemic.models.base import Dynamics, change_names
from popest_jax.epidemic.models.stages import generation_moments, with_generation_time
from popest_jax.epidemic.options import Options
from popest_jax.errors import InputError
from popest_jax.options import refuse

_GENERATION_DAYS = 5.0
_PRIORS = {
    "R0": "LogNormal(0.7, 1)",
    "rho": "LogNormal(-8, 3.5)",
    "reporting": "Kumaraswamy(0.5, 1)",
    "drift": "0.03 + LogLogistic(-1.2, 0.35)",
    "pull": "LogNormal(-2.35, 0.8)",
    "randomness": "1 + LogLogistic(0, 1.2)",
    "lateness": "LogNormal(0, 1)",
}
# With no weight on 1 itself, complete reporting would lie at the very edge of the posterior, and with it
# the true R0, outside every interval.
COMPLETE = 1 / 3


@dataclasses.dataclass(frozen=True)
class Stated:
    """A parameter's prior.

    Attributes:
        distribution: a text such as `LogNormal(0, 1)`, or a NumPyro distribution.
        low: with `high`, the range to which it is cut.
        reciprocal: whether it is for one over the parameter, as the infectious period is for `gamma`.
        complete: the prior probability of exactly 1, besides.
    """

    name: str
    distribution: object
    low: float = 0.0
    high: float = math.inf
    reciprocal: bool = False
    complete: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Parameters:
    """One model on one series.

    Attributes:
        by_filter: whether the likelihood is the filter's, and not that of one deterministic curve.
        priors: for each free parameter, in order. Of `R0` and `beta`, only one is free or fixed. For a
            single curve the prior of `N` is proportional to 1/N, and None here.
        texts: each prior in words.
        timescale: the generation time, or a typical one if it is not known.
        changes: the times of steps in transmission, since time zero.
    """

    dynamics: Dynamics
    drifting: bool
    by_filter: bool
    noise: str
    fixed: Mapping[str, float]
    priors: Mapping[str, Stated | None]
    texts: Mapping[str, str]
    r0_range: tuple[float, float]
    timescale: float
    changes: Float[np.ndarray, " change"]


def is_drifting(series: Series, options: Options) -> bool:
    """Whether transmission drifts: as asked, or else unless an option or exact times imply one curve."""
    if options.transmission:
        return options.transmission == "drifting"
    constant = options.noise == "multinomial" or options.method == "mle" or options.changes
    return not (constant or series.times is not None or len(options.models) > 1)


def choose_parameters(series: Series, dynamics: Dynamics, options: Options) -> Parameters:
    """Check that the options suit the series, and give each parameter a value or a prior."""
    drifting, noise = is_drifting(series, options), _noise(series, options)
    further = {
        "--delay": options.delay,
        "--stream": tuple(options.streams),
        "--prevalence": series.prevalence,
    }
    further["--imported-column"] = series.imported is not None
    refuse(further if options.method == "mle" else {}, "needs --method nuts")
    refuse(further if series.times is not None else {}, "needs counts: give --times counts")
    by_filter = options.method == "nuts" and (drifting or options.calibration or any(further.values()))
    if not drifting and (unused := sorted({*options.fixed, *options.priors} & {"drift", "pull"})):
        raise InputError(f"{unused[0]} is a parameter only of --transmission drifting. Leave it out.")
    if not (by_filter or dynamics.r0_is_ratio) and (
        options.min_r0 or "R0" in {*options.fixed, *options.priors}
    ):
        raise InputError(
            "R0 is derived in this model under --method mle or --no-calibration: bound or fix beta."
        )
    if series.times is not None and len(series.times.periods) + len(series.times.censored):
        dynamics.removal_rate(dict.fromkeys(dynamics.names, 1.0))  # A model that cannot use them says so now.
    periods = dynamics.periods | {"gamma": "infectious_period"}
    fixed = dict(options.fixed)
    fixed |= {rate: 1 / fixed.pop(period) for rate, period in periods.items() if period in fixed}
    if options.generation_time:
        stated = {*fixed, *options.priors} & {*dynamics.stages, *map(periods.get, dynamics.stages)}
        refuse(
            dict.fromkeys((f"--fix or --prior {name}" for name in stated), True),
            "is set by --generation-time",
        )
        dynamics, rates = with_generation_time(dynamics, *options.generation_time)
        fixed |= rates
    reporting = options.reporting or (1.0 if noise == "multinomial" and options.noise else "estimate")
    wanted = _wanted(series, dynamics, options, drifting, by_filter, noise, reporting, fixed)
    fixed |= {} if isinstance(reporting, str) else {"reporting": reporting}
    fixed = {name: value for name, value in fixed.items() if name in wanted}
    if not set(wanted) - {*fixed, "cv"}:
        raise InputError(
            "Every parameter of the curve is fixed, so there is nothing to fit. Leave out a --fix."
        )
    r0_range = (options.min_r0 or 0.0, dynamics.largest_r0)
    ranges = _ranges(fixed, r0_range) if dynamics.r0_is_ratio else {"R0": r0_range}
    priors, texts = {}, {}
    for name in (name for name in wanted if name not in fixed):
        stated = periods[name] if periods.get(name) in options.priors else name
        low, high = (0.0, 1.0) if name in ("rho", "reporting") else ranges.get(name, (0.0, math.inf))
        if stated in options.priors:
            priors[name] = Stated(name, options.priors[stated], low, high, stated != name)
            texts[stated] = options.prior_texts[stated]
        elif name == "N" and not by_filter:
            priors[name], texts[name] = None, "proportional to 1/N"
        else:
            text = _default_prior(name, series, dynamics, drifting, by_filter)
            complete = COMPLETE * (name == "reporting")
            priors[name] = Stated(name, text, low, high, complete=complete)
            texts[name] = f"1 with probability {complete:.2g}, and otherwise {text}" if complete else text
    changes, usual = _change_times(series, options), len(dynamics.stages) / _typical_generation(series)
    timescale = generation_moments(dynamics, dict.fromkeys(dynamics.stages, usual) | fixed)[0]
    return Parameters(
        dynamics, drifting, by_filter, noise, fixed, priors, texts, r0_range, timescale, changes
    )


def _wanted(
    series: Series,
    dynamics: Dynamics,
    options: Options,
    drifting: bool,
    by_filter: bool,
    noise: str,
    reporting: float | str,
    fixed: Mapping[str, float],
) -> list[str]:
    """The parameters, with those first on which the spread of the others depends."""
    stated, noisy = {*fixed, *options.priors}, noise == "overdispersed"
    first, changes = "beta" if "beta" in stated else "R0", change_names(len(options.changes))
    open_size = series.population is None
    if not by_filter:
        scale = ["N"] * noisy if open_size else ["reporting"] * (reporting != 1)
        return ["gamma", *dynamics.own, first, *changes, "rho", *scale, *["cv"] * noisy]
    # Without a population, the share reported still decides how large, and so how steady, the epidemic is.
    share = ["reporting"] * (reporting != 1 and (not open_size or (noisy and options.calibration)))
    noises = [*["cv"] * noisy, *(f"cv {stream + 1}" for stream in range(len(series.streams)))]
    seed = "level" if drifting and "rho" not in stated else "rho"
    late = ["lateness"] * (series.reports is not None)
    # Superspreading makes a large epidemic as erratic as a small one, so that cannot show the share reported.
    drift = [
        "drift",
        "pull",
        *["randomness"] * (bool(share) and not open_size and options.calibration),
    ] * drifting
    return ["gamma", *dynamics.own, *drift, *noises, first, *changes, *share, *["N"] * open_size, seed, *late]


def _noise(series: Series, options: Options) -> str:
    if series.times is not None and (options.noise == "overdispersed" or options.weekday):
        raise InputError(
            "Overdispersion and --weekday describe counts, not exact times. Give --times counts."
        )
    noise = options.noise or ("overdispersed" if series.times is None else "multinomial")
    if noise == "multinomial" and (unused := sorted({*options.fixed, *options.priors} & {"cv", "N"})):
        raise InputError(
            f"{unused[0]} is a parameter only of counts with --noise overdispersed. Leave it out."
        )
    if noise == "multinomial" and series.highs is not None:
        raise InputError("Suppressed counts need --noise overdispersed.")
    if options.weekday and not series.has_weekdays:
        raise InputError(
            "--weekday needs counts on whole days, more often than weekly, for two weeks or more."
        )
    return noise


def _change_times(series: Series, options: Options) -> Float[np.ndarray, " change"]:
    clock = [clock_time(time, "--change", series.dated, options.date_order) for time in options.changes]
    changes = np.array(clock, float) * series.scale - series.origin
    if (np.diff(changes, prepend=0, append=series.edges[-1]) <= 0).any():
        span = " and ".join(map(series.spelled, series.edges[[0, -1]]))
        raise InputError(f"Each --change must lie between {span}, and after the one before it.")
    return changes


def _ranges(fixed: Mapping[str, float], r0_range: tuple[float, float]) -> dict[str, tuple[float, float]]:
    """What the bounds on R0 mean for one of `beta` and `gamma`, when the other is fixed."""
    (low, high), ranges = r0_range, {"R0": r0_range}
    if "gamma" in fixed:
        ranges["beta"] = (low * fixed["gamma"], high * fixed["gamma"])
    if "beta" in fixed:
        ranges["gamma"] = (fixed["beta"] / high, fixed["beta"] / low if low else math.inf)
    r0 = fixed.get("R0", fixed.get("beta", math.nan) / fixed.get("gamma", math.nan))
    if r0 < low or r0 >= high:
        raise InputError(
            f"The fixed values give R0 = {r0:g}, below --min-r0 or not below --degree. Change one."
        )
    return ranges


def _default_prior(name: str, series: Series, dynamics: Dynamics, drifting: bool, by_filter: bool) -> str:
    if name in dynamics.own and (prior := dynamics.own[name].prior):
        return prior
    if name.startswith("change_"):
        return "LogNormal(0, 1)"
    if name.partition(" ")[0] == "cv":
        # A count of several days averages their noise. The floor bounds the sampler's work.
        days = np.clip(series.step * DAYS_IN[series.unit], 1, 7) if drifting and series.unit else 1
        return "0.004 + " * by_filter + f"Exponential({3 * math.sqrt(days):.2g})"
    if name == "N":
        cases = max(series.cases, 1)
        if drifting:  # The odds against having been infected so far are about 20, within a factor of 50.
            return f"{cases:.0f} + LogLogistic({math.log(20 * cases):.2f}, 1.1)"
        return f"LogUniform({cases * 0.6:.3g}, {cases * 1e4:.3g})"
    if name == "level":
        first = np.flatnonzero(series.reported)[:3]
        per_time = 1 if series.prevalence else series.lengths[first].mean()
        return f"LogNormal({math.log((series.typical[first].mean() + 0.3) / per_time):.2f}, 1.2)"
    if name in _PRIORS:
        return _PRIORS[name]
    if not drifting:
        # With R0 = 2, the standard deviation of the infection times is about two infectious periods.
        return f"LogNormal({math.log(2 / series.spread):.2f}, 1.25)"
    return f"LogNormal({math.log(len(dynamics.stages) / _typical_generation(series)):.2f}, 0.9)"


def _typical_generation(series: Series) -> float:
    # The length of a series with several waves says nothing of the generation time.
    longest = _GENERATION_DAYS / DAYS_IN[series.unit] if series.unit else max(series.spread / 2, series.step)
    return min(_GENERATION_DAYS * series.step, longest)
