"""The options of a fit, checked against each other before any data are read."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from popest_jax import options
from popest_jax.epidemic.data.intervals import GAPS
from popest_jax.epidemic.data.layout import Layout
from popest_jax.epidemic.data.series import DAYS_IN
from popest_jax.epidemic.models import dynamics_for
from popest_jax.epidemic.models.base import NOISES, Dynamics, change_names
from popest_jax.epidemic.parsing import (
    named_values,
    parse_distribution,
    parse_number,
    parse_positive,
    parse_wait,
)
from popest_jax.errors import InputError, unknown

Assignments = Mapping[str, Any] | str | Iterable[str] | None
Wait = tuple[float, float]

MOST_CHANGES = 10
MOST_FORECAST = 1000
MOST_BACKTESTS = 1000
MOST_STREAMS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `fit`, checked. `transmission`, `noise`, `reporting`, `weekday` and `forecast` may be None,
    and the data then decide.

    Attributes:
        accelerator: the platform, if any, on which batches of fits are sampled.
        alone: whether this is the only series, which then has all the cores and keeps all its draws.
        leading: whether no series like it has been fitted yet, so that its programs need compiling.
    """

    models: tuple[Dynamics, ...]
    transmission: str | None
    method: str
    noise: str | None
    reporting: float | str | None
    fixed: Mapping[str, float]
    priors: Mapping[str, object]
    prior_texts: Mapping[str, str]
    generation_time: Wait | None
    delay: Wait | None
    streams: Mapping[str, Wait]
    min_r0: float | None
    degree: float | None
    calibration: bool
    changes: tuple[object, ...]
    weekday: bool | None
    forecast: int | None
    backtest: int
    pool: bool
    chains: int
    draws: int
    seed: int
    level: float
    date_order: str | None = None
    accelerator: str | None = None
    alone: bool = True
    leading: bool = True


def checked_options(given: Mapping[str, Any]) -> Options:
    """From the keywords of `fit`."""

    def optional(name: str, check: Any, *more: object) -> Any:
        option = f"--{name.replace('_', '-')}"
        if given[name] is None:
            return None
        return (
            check(given[name], option)
            if check in (parse_positive, parse_wait)
            else check(option, given[name], *more)
        )

    degree = optional("degree", parse_positive)
    listed = dict.fromkeys(map(dynamics_for, options.repeated(given["model"]) or ["sir"]))
    models = tuple(model.with_degree(degree) if degree else model for model in listed)
    if degree and models == tuple(listed):
        raise InputError("The options do not go together: --degree needs --model network.")
    changes = options.repeated(given["change"])
    if len(changes) > MOST_CHANGES:
        raise InputError(f"--change was given {len(changes)} times, and the limit is {MOST_CHANGES}.")
    names = [*dict.fromkeys(name for model in models for name in model.names), *_aliases(models)]
    names += ["cv", "drift", "pull", *change_names(len(changes))]
    fixed = {
        name: parse_positive(value, f"--fix {name}")
        for name, value in _assignments(given["fix"], "--fix", names, models)
    }
    priors = dict(_assignments(given["prior"], "--prior", [*names, "N", "reporting"], models))
    chains, draws = options.check_sampling(
        options.CHAINS if given["chains"] is None else given["chains"],
        options.DRAWS if given["draws"] is None else given["draws"],
    )
    checked = Options(
        models=models,
        transmission=optional("transmission", options.check_choice, ("drifting", "constant")),
        method=options.check_choice("--method", given["method"], ("nuts", "mle")),
        noise=optional("noise", options.check_choice, NOISES),
        reporting=_reporting(given["reporting"]),
        fixed=fixed,
        priors={name: parse_distribution(value) for name, value in priors.items()},
        prior_texts={
            name: value if isinstance(value, str) else type(value).__name__ for name, value in priors.items()
        },
        generation_time=optional("generation_time", parse_wait),
        delay=optional("delay", parse_wait),
        streams=_streams(given["stream"]),
        min_r0=optional("min_r0", parse_positive),
        degree=degree,
        calibration=options.check_flag("--calibration", given["calibration"]),
        changes=changes,
        weekday=optional("weekday", options.check_flag),
        forecast=optional("forecast", options.check_count, 0, MOST_FORECAST),
        backtest=options.check_count("--backtest", given["backtest"] or 0, 0, MOST_BACKTESTS),
        pool=options.check_flag("--pool", given["pool"]),
        chains=chains,
        draws=draws,
        seed=options.check_seed(given["seed"]),
        level=options.check_level(given["level"]),
        date_order=given["date_order"],
    )
    _check_together(checked, given)
    return checked


def checked_layout(given: Mapping[str, Any], checked: Options) -> Layout:
    """The keywords of `fit` that say how to read the table."""
    values = {field.name: given[field.name] for field in dataclasses.fields(Layout) if field.name in given}
    choices = {"times": ("counts", "exact"), "gaps": GAPS, "time_unit": DAYS_IN, "far_rows": ("keep", "drop")}
    for name, value in values.items():
        option = f"--{name.replace('_', '-')}"
        if value is not None and name in choices:
            values[name] = options.check_choice(option, value, choices[name])
        elif value is not None and name in ("cumulative", "sum_rows", "prevalence"):
            values[name] = options.check_flag(option, value)
        elif value is not None and name == "missing":
            values[name] = (
                "none"
                if str(value).lower() == "none"
                else parse_number(value, "--missing, unless it is 'none',")
            )
    timeless = {"R0", "rho", "N", "reporting", "cv", "drift", "pull", *change_names(MOST_CHANGES)}
    rates = (
        {*checked.fixed, *checked.priors} - timeless
        or checked.generation_time
        or checked.delay
        or checked.streams
    )
    return Layout(**values, streams=tuple(checked.streams), states_rates=bool(rates))


def _aliases(models: Iterable[Dynamics]) -> dict[str, str]:
    """Second names: each parameter may be fixed or given a prior once, under either."""
    periods = {period: rate for model in models for rate, period in model.periods.items()}
    return {"R0": "beta", "infectious_period": "gamma", **periods}


def _check_together(checked: Options, given: Mapping[str, Any]) -> None:
    stated = [*checked.fixed, *checked.priors]
    things = [_aliases(checked.models).get(name, name) for name in stated]
    if twice := [name for name, thing in zip(stated, things, strict=True) if things.count(thing) > 1]:
        raise InputError(f"--fix and --prior set one parameter twice, as {' and '.join(twice)}. Keep one.")
    if checked.method != "nuts":
        sampling = {"--chains": given["chains"], "--draws": given["draws"], "--prior": tuple(checked.priors)}
        sampling |= {"--pool": checked.pool, "--transmission drifting": checked.transmission == "drifting"}
        options.refuse(sampling, "needs --method nuts")
    if not options.repeated(given["by"]):
        options.refuse(
            {"--pool": checked.pool, "--scheduler": given["scheduler"]}, "needs groups, named with --by"
        )
    known = given["population"] is not None
    estimated = checked.reporting == "estimate" or (
        checked.reporting is None and checked.noise != "multinomial"
    )
    refusals = {
        "--pool takes one --model at a time": checked.pool and len(checked.models) > 1,
        "--pool pools transmission, which --fix holds": checked.pool and {"R0", "beta"} & set(checked.fixed),
        "--reporting needs --population": not known and checked.reporting is not None,
        "a prior for N cannot go with --population": known and "N" in checked.priors,
        "a prior for reporting needs --population and --reporting estimate": "reporting" in checked.priors
        and not (known and estimated),
        "rho is a share of the initial susceptibles, and so at most 1": checked.fixed.get("rho", 0) > 1,
        "R0 is below --degree, so --min-r0 must be too": checked.degree
        and checked.degree <= (checked.min_r0 or 0),
        "--delay is for new cases, and not for --prevalence": checked.delay
        and options.check_flag("--prevalence", given["prevalence"]),
    }
    for reason, refused in refusals.items():
        if refused:
            raise InputError(f"The options do not go together: {reason}.")


def _streams(given: Assignments) -> dict[str, Wait]:
    pairs = list(named_values(given))
    if not all(name for name, _ in pairs) or len(dict(pairs)) != len(pairs) or len(pairs) > MOST_STREAMS:
        raise InputError(
            f"Write each --stream once, as COLUMN=MEAN,SD, such as deaths=20,8. The limit is {MOST_STREAMS}."
        )
    return {name.strip(): parse_wait(wait, f"--stream {name}") for name, wait in pairs}


def _assignments(
    given: Assignments, option: str, names: list[str], models: Iterable[Dynamics]
) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = options.repeated(given)
        if bad := [text for text in texts if not isinstance(text, str) or "=" not in text.partition("(")[0]]:
            example = "gamma=0.1667" if option == "--fix" else "'beta=Gamma(0.2,0.2)'"
            raise InputError(f"Cannot read {option} {bad[0]!r}. Write NAME=VALUE, such as {example}.")
        pairs = [text.split("=", 1) for text in texts]
    for model in models:
        pairs = [pair for name, value in pairs for pair in model.by_element(str(name).strip(), value).items()]
    spellings = {name.lower(): name for name in names}
    found: dict[str, Any] = {}
    for written, value in pairs:
        key = str(written).strip().replace("-", "_")
        name = key if key in names else spellings.get(key.lower())
        if name is None and key.lower() in ("n", "reporting"):
            raise InputError(
                f"Give {key} with --{'population' if key.lower() == 'n' else 'reporting'}, not --fix."
            )
        if name is None:
            raise unknown("parameter", written, names, option)
        if name in found:
            raise InputError(f"{option} names {name} twice. Keep one.")
        found[name] = value
    return list(found.items())


def _reporting(value: object) -> float | str | None:
    if value is None:
        return None
    if str(value).strip().lower() == "estimate":
        return "estimate"
    if not 0 < (share := parse_number(value, "--reporting, unless it is 'estimate',")) <= 1:
        raise InputError(f"--reporting is a share, above 0 and at most 1, or 'estimate'; not {value!r}.")
    return share
