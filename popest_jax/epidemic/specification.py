"""From a series and the options to the density: which parameters are free, and their priors."""

import functools
import math
from typing import Any

import numpy as np

from popest_jax.epidemic.coordinates import Coordinates
from popest_jax.epidemic.dynamics import MODELS, Dynamics, change_names
from popest_jax.epidemic.likelihood import Model, Observations
from popest_jax.epidemic.priors import Prior, parse_distribution, prior_from
from popest_jax.epidemic.reading import clock_time
from popest_jax.epidemic.series import Series, spelled
from popest_jax.epidemic.settings import Settings
from popest_jax.epidemic.target import Target
from popest_jax.errors import InputError
from popest_jax.inference.sandwich import unadjusted

_PERIODS = {"gamma": "infectious_period", "sigma": "latent_period"}
_SHARES = ("rho", "reporting")
# With no weight on 1 itself, complete reporting would lie at the very edge of the posterior, and with it
# the true R0, outside every interval.
_COMPLETE = 1 / 3


def build_target(series: Series, dynamics: Dynamics, settings: Settings) -> tuple[Target, dict[str, str]]:
    """The density, and each prior in words."""
    noise = _noise(series, settings)
    degree = settings.degree if dynamics is MODELS["network"] else None
    data, bins = _observations(series, settings)
    if dynamics is MODELS["network"] and degree is None and data.removals is not None:
        raise InputError(
            "Removal times in a network need its mean degree. Give --degree, or use --model sir."
        )
    fixed = dict(settings.fixed)
    fixed |= {rate: 1 / fixed.pop(period) for rate, period in _PERIODS.items() if period in fixed}
    first = "beta" if "beta" in fixed or "beta" in settings.priors else "R0"
    wanted = ["gamma", *dynamics.parameters, first, *change_names(len(settings.changes)), "rho"]
    reporting = settings.reporting or (1.0 if settings.noise == "multinomial" else "estimate")
    if series.population is None:
        wanted += ["N"] * (noise == "overdispersed")
    elif reporting != 1:
        wanted.append("reporting")
        fixed |= {} if isinstance(reporting, str) else {"reporting": reporting}
    wanted += ["cv"] * (noise == "overdispersed")
    fixed = {name: value for name, value in fixed.items() if name in wanted}
    r0_range = (settings.min_r0 or 0.0, degree or math.inf)
    priors, texts = _priors(
        [name for name in wanted if name not in fixed], fixed, r0_range, series, dynamics, settings
    )
    names = tuple("total" if name in ("N", "reporting") else name for name in wanted if name not in fixed)
    if not set(names) - {"cv"}:
        raise InputError(
            "Every parameter of the curve is fixed, so there is nothing to fit. Leave out a --fix."
        )
    floors = {"cv": math.log(0.5 / math.sqrt(np.nanmax(series.counts)))}
    floors |= {"nu": math.log(0.2)} if dynamics is MODELS["frailty"] else {}
    coordinates = Coordinates(
        priors=priors,
        fixed={name: np.log(value) for name, value in fixed.items()},
        log_r0_range=np.array([math.log(end) if end else -math.inf for end in r0_range]),
        floors={name: np.float64(value) for name, value in floors.items()},
        log_unit=np.log(2 / series.spread),
        total_sharpness=np.clip(np.sqrt(series.cases) / 2, 8, 500),
        names=names,
        stages=("gamma", "sigma") if dynamics is MODELS["seir"] else ("gamma",),
        changes=len(settings.changes),
        weekday=settings.weekday,
        shape_only=series.population is None or "total" in names,
    )
    sampled = settings.method == "nuts"
    adjustment = unadjusted(len(coordinates.curve_names)) if settings.calibration and sampled else None
    complete = _COMPLETE if sampled and "reporting" in texts and "reporting" not in settings.priors else 0.0
    if complete:
        texts["reporting"] = f"1 with probability {complete:.2g}, and otherwise {texts['reporting']}"
    if not dynamics.built_in and "R0" in texts:
        texts["beta / gamma"] = texts.pop("R0")
    numbers = np.float64(sampled), np.float64(complete), None if degree is None else np.float64(degree)
    target = Target(Model(dynamics, noise), coordinates, data, bins, adjustment, *numbers)
    return target, texts if sampled else {}


def _noise(series: Series, settings: Settings) -> str:
    if series.times is not None and (settings.noise == "overdispersed" or settings.weekday):
        raise InputError(
            "Overdispersion and --weekday describe counts, not exact times. Give --times counts."
        )
    noise = settings.noise or ("overdispersed" if series.times is None else "multinomial")
    stated = {*settings.fixed, *settings.priors}
    if noise == "multinomial" and (unused := sorted(stated & {"cv", "N"})):
        raise InputError(
            f"{unused[0]} is a parameter only of counts with --noise overdispersed. Leave it out."
        )
    return noise


def _observations(series: Series, settings: Settings) -> tuple[Observations, Observations | None]:
    clock = [clock_time(time, "--change", series.dated, settings.date_order) for time in settings.changes]
    changes = np.array(clock, float) - series.origin
    if (np.diff(changes, prepend=0, append=series.edges[-1]) <= 0).any():
        span = " and ".join(spelled(series.origin + edge, series.dated) for edge in series.edges[[0, -1]])
        raise InputError(f"Each --change must lie between {span}, and after the one before it.")
    if settings.weekday and (series.step >= 7 or series.edges[-1] < 14 or (series.edges % 1 > 0).any()):
        raise InputError(
            "--weekday needs counts on whole days, more often than weekly, for two weeks or more."
        )
    shared: dict[str, Any] = {"population": series.population, "changes": changes}
    weekdays = series.weekdays(series.edges) if settings.weekday else None
    counted = Observations.from_counts(series.edges, series.counts, weekdays=weekdays, **shared)
    if series.times is None:
        return counted, None
    onsets, periods, censored = series.times
    return Observations.from_times(
        onsets, end=series.edges[-1], periods=periods, censored=censored, **shared
    ), counted


def _priors(
    free: list[str],
    fixed: dict[str, float],
    r0_range: tuple[float, float],
    series: Series,
    dynamics: Dynamics,
    settings: Settings,
) -> tuple[dict[str, Prior], dict[str, str]]:
    ranges = dict.fromkeys(_SHARES, (0.0, 1.0)) | {"R0": r0_range}
    if "gamma" in fixed:
        ranges["beta"] = (r0_range[0] * fixed["gamma"], r0_range[1] * fixed["gamma"])
    if "beta" in fixed:
        ranges["gamma"] = (
            fixed["beta"] / r0_range[1],
            fixed["beta"] / r0_range[0] if r0_range[0] else math.inf,
        )
    r0 = fixed.get("R0", fixed.get("beta", math.nan) / fixed.get("gamma", math.nan))
    if r0 < r0_range[0] or r0 >= r0_range[1]:
        raise InputError(
            f"The fixed values give R0 = {r0:g}, below --min-r0 or not below --degree. Change one."
        )
    priors, texts = {}, {}
    for name in free:
        stated = _PERIODS[name] if _PERIODS.get(name) in settings.priors else name
        key, (low, high) = "total" if name in ("N", "reporting") else name, ranges.get(name, (0.0, math.inf))
        if stated in settings.priors:
            texts[stated] = settings.prior_texts[stated]
            priors[key] = prior_from(settings.priors[stated], name, low, high, reciprocal=stated != name)
        elif name == "N":
            texts[name] = "proportional to 1/N"
        else:
            texts[name] = _default_prior(name, series, dynamics)
            priors[key] = _written_prior(texts[name], name, low, high)
    return priors, texts


@functools.lru_cache(maxsize=1024)
def _written_prior(text: str, name: str, low: float, high: float) -> Prior:
    return prior_from(parse_distribution(text), name, low, high)


def _default_prior(name: str, series: Series, dynamics: Dynamics) -> str:
    if name.startswith("change_"):
        return "LogNormal(0, 1)"
    if name == "nu" and dynamics is MODELS["frailty"]:
        return "HalfNormal(1)"
    # With R0 = 2, the standard deviation of the infection times is about two infectious periods.
    rate = f"LogNormal({math.log(2 / series.spread):.2f}, 1.25)"
    others = {
        "R0": "LogNormal(0.7, 1)",
        "rho": "LogNormal(-8, 3.5)",
        "reporting": "Kumaraswamy(0.5, 1)",
        "cv": "Exponential(3)",
    }
    return others.get(name, rate)
