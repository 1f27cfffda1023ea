"""Priors on positive parameters: NumPyro's distributions, written as text or given as objects."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from numpyro import distributions

from popest_jax.epidemic.fitting.parameters import Stated
from popest_jax.epidemic.parsing import parse_distribution
from popest_jax.errors import InputError

_WIDEST = (-120.0, 60.0)
_POINTS = 4096


class _Sorted(eqx.Module):
    """A distribution with its arguments in a fixed order.

    NumPyro flattens them in the order of a set, which changes with the process's hash seed. The compiled
    programs would change with it, and a later run would not find them in the cache.
    """

    family: Any = eqx.field(static=True)
    settings: Any = eqx.field(static=True)
    arguments: dict[str, Any]

    @classmethod
    def of(cls, distribution: Any) -> "_Sorted":
        values, settings = distribution.tree_flatten()
        values = jax.tree.map(
            lambda part: cls.of(part) if _is_distribution(part) else np.asarray(part, float),
            values,
            is_leaf=_is_distribution,
        )
        named = dict(zip(distribution.gather_pytree_data_fields(), values, strict=True))
        return cls(type(distribution), settings, named)

    def restored(self) -> Any:
        values = jax.tree.map(
            lambda part: part.restored() if isinstance(part, _Sorted) else part,
            [self.arguments[name] for name in self.family.gather_pytree_data_fields()],
            is_leaf=lambda part: isinstance(part, _Sorted),
        )
        distribution = self.family.tree_unflatten(self.settings, values)
        distribution._validate_args = False  # Rounding may put a value a hair outside the support.
        return distribution


def _is_distribution(part: object) -> bool:
    return isinstance(part, distributions.Distribution)


class Prior(eqx.Module):
    """A distribution cut to a parameter's range, as a density for the parameter's logarithm.

    Attributes:
        lower: with `upper`, the bounds of the logarithm.
        power: -1 when the distribution is for the reciprocal, as the infectious period is for `gamma`.
        centre: with `spread`, the mean and standard deviation of the logarithm.
        deviation: the standard deviation of the parameter itself.
    """

    distribution: _Sorted
    lower: Any
    upper: Any
    power: Any
    log_mass: Any
    centre: Any
    spread: Any
    deviation: Any

    def log_density(self, log_value: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
        return _log_density(self.distribution, self.power * log_value) - self.log_mass


@jax.jit
def _log_density(distribution: _Sorted, log_value: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    return distribution.restored().log_prob(jnp.exp(log_value)) + log_value


def prior_from(
    distribution: Any, name: str, low: float = 0.0, high: float = math.inf, *, reciprocal: bool = False
) -> Prior:
    """Cut `distribution`, which is for the parameter or its reciprocal, to the parameter's range."""
    support, power = distribution.support, -1.0 if reciprocal else 1.0
    if distribution.batch_shape or distribution.event_shape or support.is_discrete:
        raise InputError(f"The prior for {name} must be a continuous distribution of a single number.")
    ends = np.array([getattr(support, "lower_bound", 0), getattr(support, "upper_bound", np.inf)], float)
    with np.errstate(divide="ignore"):
        own, allowed = np.sort(power * np.log(np.maximum(ends, 0))), np.log([low, high])
    lower, upper = max(own[0], allowed[0]), min(own[1], allowed[1])
    distribution = _Sorted.of(distribution)
    start, stop, mass, centre, spread, deviation = max(lower, _WIDEST[0]), min(upper, _WIDEST[1]), 0, 0, 0, 0
    # The midpoint rule, closing in on the mass so that a narrow prior is measured as well as a wide one.
    for _ in range(4 if start < stop else 0):
        step = (stop - start) / _POINTS
        points = start + step * (np.arange(_POINTS) + 0.5)
        logs = np.nan_to_num(np.asarray(_log_density(distribution, power * points)), nan=-np.inf)
        weights = np.exp(logs - logs.max())
        held = np.flatnonzero(weights > 1e-12)
        start, stop = max(start, points[held[0]] - step), min(stop, points[held[-1]] + step)
        mass, centre = step * weights.sum() * np.exp(logs.max()), np.average(points, weights=weights)
        spread = np.sqrt(np.average((points - centre) ** 2, weights=weights))
        deviation = np.sqrt(np.cov(np.exp(points), aweights=weights, ddof=0))
        if spread > 20 * step:
            break
    if not (1e-12 < mass < 1.1 and spread > 1e-7):
        raise InputError(
            f"The prior for {name} has next to no mass or width between "
            f"{low:g} and {high:g}, where {name} must "
            "lie. Choose another, or use --fix for a known value."
        )
    return Prior(distribution, *np.array([lower, upper, power, np.log(mass), centre, spread, deviation]))


def prior_for(stated: Stated) -> Prior:
    """The prior that was stated for a parameter."""
    if isinstance(stated.distribution, str):
        return _written_prior(stated)
    return prior_from(stated.distribution, stated.name, stated.low, stated.high, reciprocal=stated.reciprocal)


@functools.lru_cache(maxsize=1024)
def _written_prior(stated: Stated) -> Prior:
    return prior_for(dataclasses.replace(stated, distribution=parse_distribution(stated.distribution)))
