"""The options of a fit, checked against each other before any data are read."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from popest_jax import options
from popest_jax.epidemic.dynamics import MODELS, Dynamics, change_names, dynamics_for
from popest_jax.epidemic.likelihood import NOISES
from popest_jax.epidemic.priors import parse_distribution, parse_number
from popest_jax.errors import InputError, unknown

Assignments = Mapping[str, Any] | str | Iterable[str] | None

MOST_CHANGES = 10
MOST_FORECAST = 1000

# A pair of names for one thing: each parameter may be fixed or given a prior once, under either.
_SAME = {"R0": "beta", "infectious_period": "gamma", "latent_period": "sigma"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`noise` and `reporting` are None where the data decide their default.

    Attributes:
        alone: whether this is the only series, which then has all the cores and keeps all its draws.
        leading: whether no series like it has been fitted yet, so that its programs need compiling.
    """

    models: tuple[Dynamics, ...]
    method: str
    noise: str | None
    reporting: float | str | None
    fixed: Mapping[str, float]
    priors: Mapping[str, Any]
    prior_texts: Mapping[str, str]
    min_r0: float | None
    degree: float | None
    calibration: bool
    changes: tuple[Any, ...]
    weekday: bool
    forecast: int
    chains: int
    draws: int
    seed: int
    level: float
    date_order: str | None = None
    alone: bool = True
    leading: bool = True


def checked_settings(given: Mapping[str, Any]) -> Settings:
    """From the keywords of `fit`."""
    models = tuple(dict.fromkeys(map(dynamics_for, options.repeated(given["model"]) or ["sir"])))
    method = options.check_choice("--method", given["method"], ("nuts", "mle"))
    changes = options.repeated(given["change"])
    if len(changes) > MOST_CHANGES:
        raise InputError(f"--change was given {len(changes)} times, and the limit is {MOST_CHANGES}.")
    names = _parameter_names(models, len(changes))
    fixed = {
        name: _positive(value, f"--fix {name}") for name, value in _assignments(given["fix"], "--fix", names)
    }
    priors = dict(_assignments(given["prior"], "--prior", [*names, "N", "reporting"]))
    chains, draws = options.check_sampling(
        options.CHAINS if given["chains"] is None else given["chains"],
        options.DRAWS if given["draws"] is None else given["draws"],
    )
    settings = Settings(
        models=models,
        method=method,
        noise=None if given["noise"] is None else options.check_choice("--noise", given["noise"], NOISES),
        reporting=_reporting(given["reporting"]),
        fixed=fixed,
        priors={name: parse_distribution(value) for name, value in priors.items()},
        prior_texts={
            name: value if isinstance(value, str) else type(value).__name__ for name, value in priors.items()
        },
        min_r0=None if given["min_r0"] is None else _positive(given["min_r0"], "--min-r0"),
        degree=None if given["degree"] is None else _positive(given["degree"], "--degree"),
        calibration=bool(given["calibration"]),
        changes=changes,
        weekday=bool(given["weekday"]),
        forecast=options.check_count("--forecast", given["forecast"] or 0, 0, MOST_FORECAST),
        chains=chains,
        draws=draws,
        seed=options.check_seed(given["seed"]),
        level=options.check_level(given["level"]),
        date_order=given["date_order"],
    )
    _check_together(settings, given)
    return settings


def _check_together(settings: Settings, given: Mapping[str, Any]) -> None:
    stated = [*settings.fixed, *settings.priors]
    things = [_SAME.get(name, name) for name in stated]
    if twice := [name for name, thing in zip(stated, things, strict=True) if things.count(thing) > 1]:
        raise InputError(f"--fix and --prior set one parameter twice, as {' and '.join(twice)}. Keep one.")
    sampled, known = settings.method == "nuts", given["population"] is not None
    custom = not all(model.built_in for model in settings.models)
    estimated = settings.reporting == "estimate" or (
        settings.reporting is None and settings.noise != "multinomial"
    )
    refusals = (
        (
            not sampled and (given["chains"], given["draws"]) != (None, None),
            "--chains and --draws need --method nuts",
        ),
        (not sampled and bool(settings.priors), "--prior needs --method nuts"),
        (not sampled and given["pool"], "--pool needs --method nuts"),
        (given["pool"] and not options.repeated(given["by"]), "--pool needs groups, named with --by"),
        (given["pool"] and len(settings.models) > 1, "--pool takes one --model at a time"),
        (
            given["pool"] and bool({"R0", "beta"} & set(settings.fixed)),
            "--pool pools transmission, which --fix holds",
        ),
        (not known and settings.reporting is not None, "--reporting needs --population"),
        (known and "N" in settings.priors, "a prior for N cannot go with --population"),
        (
            "reporting" in settings.priors and not (known and estimated),
            "a prior for reporting needs --population and --reporting estimate",
        ),
        (
            settings.degree is not None and MODELS["network"] not in settings.models,
            "--degree needs --model network",
        ),
        (
            custom and (settings.min_r0 is not None or "R0" in stated),
            "R0 is derived in your own model: bound or fix beta instead",
        ),
        (settings.fixed.get("rho", 0) > 1, "rho is a share of the initial susceptibles, and so at most 1"),
        (
            settings.degree is not None and settings.degree <= (settings.min_r0 or 0),
            "R0 is below --degree, so --min-r0 must be too",
        ),
    )
    for refused, reason in refusals:
        if refused:
            raise InputError(f"The options do not go together: {reason}.")


def _parameter_names(models: tuple[Dynamics, ...], changes: int) -> list[str]:
    names = dict.fromkeys(name for model in models for name in model.names)
    return [*names, *(alias for alias, name in _SAME.items() if name in names), "cv", *change_names(changes)]


def _assignments(given: Assignments, option: str, names: list[str]) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = options.repeated(given)
        if bad := [text for text in texts if not isinstance(text, str) or "=" not in text.partition("(")[0]]:
            example = "gamma=0.1667" if option == "--fix" else "'beta=Gamma(0.2,0.2)'"
            raise InputError(f"Cannot read {option} {bad[0]!r}. Write NAME=VALUE, such as {example}.")
        pairs = [text.split("=", 1) for text in texts]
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


def _positive(value: object, option: str) -> float:
    if not 1e-30 < (number := parse_number(value, option)) < 1e30:
        raise InputError(f"{option} must be above zero and of a usable size, not {value!r}.")
    return number


def _reporting(value: object) -> float | str | None:
    if value is None:
        return None
    if str(value).strip().lower() == "estimate":
        return "estimate"
    if not 0 < (share := parse_number(value, "--reporting, unless it is 'estimate',")) <= 1:
        raise InputError(f"--reporting is a share, above 0 and at most 1, or 'estimate'; not {value!r}.")
    return share
