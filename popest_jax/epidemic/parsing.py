"""Numbers and priors as users write them in options."""

import ast
import inspect
import math
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from popest_jax.errors import InputError, unknown
from popest_jax.options import repeated

FAMILIES = (
    *("Beta", "Cauchy", "Chi2", "Exponential", "Gamma", "Gumbel", "HalfCauchy", "HalfNormal", "InverseGamma"),
    *("Kumaraswamy", "Laplace", "Logistic", "LogNormal", "LogUniform", "Normal", "Pareto", "StudentT"),
    *("TruncatedCauchy", "TruncatedNormal", "Uniform", "Weibull"),
)
_REAL_ARGUMENTS = ("loc", "low", "high")


def parse_number(text: object, option: str) -> float:
    """A finite number, or a fraction such as 1/6."""
    try:
        if isinstance(text, Real) and not isinstance(text, bool):
            value = float(text)
        else:
            top, slash, bottom = str(text).partition("/")
            value = float(top) / (float(bottom) if slash else 1.0)
    except (ValueError, ZeroDivisionError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{option} needs a number, such as 0.2 or 1/6, not {text!r}.")
    return value


def parse_distribution(text: object) -> Any:
    """A NumPyro distribution from text such as `Gamma(0.2, rate=0.2)`. The text is never run."""
    from numpyro import distributions  # Slow to import, and most fits state no prior.

    if isinstance(text, distributions.Distribution):
        return text
    written = str(text).strip()
    try:
        call = (
            ast.parse(written, mode="eval").body if re.fullmatch(r"[\w .,=/()+-]{1,200}", written) else None
        )
    except (SyntaxError, ValueError):
        call = None
    if not isinstance(call, ast.Call):
        raise InputError(f"Cannot read the prior {written[:80]!r}. Write it like Gamma(0.2, 0.2).")
    name = ast.unparse(call.func).rpartition(".")[2]
    family = next((family for family in FAMILIES if family.lower() == name.lower()), None)
    if family is None:
        raise unknown("distribution", name, FAMILIES)
    build: Any = getattr(distributions, family)
    signature = inspect.signature(build.__init__ if inspect.isclass(build) else build)
    accepted = [value for key, value in signature.parameters.items() if key not in ("self", "validate_args")]
    usage = f"{family} takes {', '.join(value.name for value in accepted)}"

    def number(node: ast.expr) -> float:
        return parse_number(ast.unparse(node), f"The prior {written!r}")

    try:
        named = {str(keyword.arg): number(keyword.value) for keyword in call.keywords}
        bound = inspect.Signature(accepted).bind(*map(number, call.args), **named)
    except TypeError as error:
        raise InputError(f"Cannot read the prior {written!r}: {error}. {usage}.") from error
    bound.apply_defaults()
    given = {key: value for key, value in bound.arguments.items() if value is not None}
    signed = () if family == "LogUniform" else _REAL_ARGUMENTS
    if bad := [key for key, value in given.items() if value <= 0 and key not in signed]:
        raise InputError(f"In the prior {written!r}, {bad[0]} must be above zero. {usage}.")
    if given.get("low", -math.inf) >= given.get("high", math.inf):
        raise InputError(f"In the prior {written!r}, low must be below high. {usage}.")
    arguments: dict[str, Any] = {key: np.float64(value) for key, value in given.items()}
    return build(**arguments | {"validate_args": False})


def named_values(given: Mapping | str | Iterable[str] | None) -> list[tuple[Any, Any]]:
    """From a mapping, or from texts such as `NAME=VALUE`."""
    if isinstance(given, Mapping):
        return list(given.items())
    return [(name, value) for name, _, value in (str(text).rpartition("=") for text in repeated(given))]


def parse_positive(value: object, option: str) -> float:
    """A number above zero."""
    if not 1e-30 < (number := parse_number(value, option)) < 1e30:
        raise InputError(f"{option} must be above zero and of a usable size, not {value!r}.")
    return number


def parse_wait(value: object, option: str) -> tuple[float, float]:
    """A mean and a standard deviation, from `5,2` or a pair."""
    parts = (
        list(value)
        if isinstance(value, tuple | list | np.ndarray)
        else re.split(r"\s*[,;]\s*", str(value).strip())
    )
    if len(parts) != 2:
        raise InputError(f"{option} takes a mean and a standard deviation, such as 5.2,1.7, not {value!r}.")
    mean, spread = parse_positive(parts[0], f"The mean in {option}"), parse_number(parts[1], option)
    if not 0 <= spread <= 5 * mean:
        raise InputError(f"The standard deviation in {option} must lie between 0 and five times the mean.")
    return mean, spread
