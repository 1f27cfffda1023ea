"""The density that is maximised or sampled: coordinates, priors and the likelihood of one curve."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.epidemic.fitting.curve.coordinates import WEEKDAY_SPREAD, Coordinates, Logs
from popest_jax.epidemic.solvers.likelihood import Model, Observations, reported_shares
from popest_jax.epidemic.solvers.stepper import Curve, Scalar, solve
from popest_jax.inference.kernels import map_rows, tiny

Position = Float[Array, " coordinate"]


class Target(eqx.Module):
    """One model on one series.

    Attributes:
        bins: for exact times, the same cases as counts, on which the curve is shown and checked.
        prior_weight: 1 for the posterior, 0 for the likelihood alone.
        complete: the prior probability that every case is reported, where the share is estimated.
    """

    model: Model
    coordinates: Coordinates
    data: Observations
    bins: Observations | None
    prior_weight: Any
    complete: Any

    @property
    def counted(self) -> Observations:
        return self.bins or self.data

    @property
    def scale_name(self) -> str:
        return "N" if self.data.population is None else "reporting"

    @property
    def is_chain(self) -> bool:
        coordinates = self.coordinates
        present = [
            *coordinates.fixed,
            *["reporting"] * ("total" in coordinates.names),
            *["weekday"] * coordinates.weekday,
        ]
        return self.model.is_chain(dict.fromkeys(present), self.data)

    @property
    def spike_rate(self) -> Any:
        """Complete reporting is Beta(this, 1): so narrow that the counts cannot tell any of it from 1."""
        return 8 * self.coordinates.total_sharpness


class _Point(NamedTuple):
    """`logs` are the logarithms of the parameters in `params`."""

    logs: Logs
    params: dict[str, Array]
    curve: Curve
    log_likelihood: Scalar
    log_density: Scalar


@tiny
@jax.jit
def log_density(position: Position, target: Target) -> Scalar:
    """The log posterior or, with no weight on the prior, the log-likelihood."""
    return _evaluate(position, target).log_density


def inspect(
    target: Target, positions: Float[np.ndarray, "point coordinate"], keep: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """What `_details` gives, at many positions."""
    return map_rows(_details, positions, target, batch=250, keep=keep)


def log_scales(
    target: Target, positions: Float[np.ndarray, "point coordinate"]
) -> Float[np.ndarray, " point"]:
    """The logarithm of `N` or `reporting` alone, which takes a third of the work of `inspect`."""
    return map_rows(_log_scale, positions, target, batch=1000)["scale"]


def _log_scale(position: Position, target: Target) -> dict[str, Array]:
    return {"scale": _evaluate(position, target).logs[target.scale_name]}


def filter_values(
    target: Target, found: Mapping[str, np.ndarray], known: Mapping[str, float]
) -> dict[str, np.ndarray]:
    """The filter's parameters, from the output of `inspect` and those that are `known`."""
    p = {name.removeprefix("log/"): np.exp(logs) for name, logs in found.items() if name.startswith("log/")}
    if target.data.population is None:
        p["size"] = p.pop("N")
    p = {name: np.full(len(p["beta"]), value) for name, value in known.items()} | p
    return {name: values for name, values in p.items() if name not in ("R0", "total")}


def _details(position: Position, target: Target) -> dict[str, Array]:
    point, bins = _evaluate(position, target), target.counted
    curve = solve(target.model.dynamics, point.params, bins.grid) if target.data.exact else point.curve
    size = point.params["N"] if bins.population is None else bins.population
    weekday = point.params.get("weekday", jnp.ones(7))
    pattern = 1.0 if bins.weekdays is None else jnp.sum(bins.weekdays * weekday, axis=1)
    pattern = pattern if bins.completeness is None else pattern * bins.completeness
    return {
        **{f"log/{name}": jnp.asarray(value) for name, value in point.logs.items()},
        "log_density": point.log_density,
        "log_likelihood": point.log_likelihood,
        "mass": curve.mass,
        "expected": size * point.params.get("reporting", 1.0) * pattern * jnp.abs(curve.mass),
        "terms": target.model.terms(curve, point.params, bins),
    }


@jax.jit
def _evaluate(position: Position, target: Target) -> _Point:
    coordinates, scale = target.coordinates, target.scale_name
    logs, log_prior = coordinates.unfold(position)
    extras = {"weekday": coordinates.weekday_factors(position)} if coordinates.weekday else {}
    if "total" in coordinates.names:
        logs["total"] = position[coordinates.names.index("total")]
    params, curve, log_scale = _solved(logs, extras, target)
    if log_scale is not None:
        logs[scale] = log_scale
    if "total" in coordinates.priors:
        logs[scale], slope = coordinates.bound("total", log_scale, jnp)
        logs["total"], params[scale] = logs["total"] + logs[scale] - log_scale, jnp.exp(logs[scale])
        log_prior += slope
    for name, prior in coordinates.priors.items():
        density = prior.log_density(logs[scale if name == "total" else name])
        if name == "total" and scale == "reporting":
            spike = jnp.log(target.complete * target.spike_rate) + target.spike_rate * logs[scale]
            density = jnp.logaddexp(jnp.log1p(-target.complete) + density, spike)
        log_prior += density
    if coordinates.weekday:
        log_prior += jnp.sum(jax.scipy.stats.norm.logpdf(position[-6:], scale=WEEKDAY_SPREAD))
    value = target.model.given_curve(curve, params, target.data)
    density = value + jnp.where(target.prior_weight > 0, log_prior, 0.0)
    return _Point(logs, params, curve, value, jnp.where(jnp.isfinite(density), density, -jnp.inf))


def _solved(logs: Logs, extras: dict[str, Array], target: Target) -> tuple[dict[str, Array], Curve, Any]:
    """The parameters, their curve, and the logarithm of the free scale that gives the expected total."""
    data = target.data
    params = {name: jnp.exp(value) for name, value in logs.items()} | extras
    curve = solve(target.model.dynamics, params, data.grid)
    if data.population is not None and "total" not in logs:
        return params, curve, None
    # The paper's likelihood conditions on the total, and so has no coordinate for it.
    log_total = logs["total"] if "total" in logs else jnp.log(jnp.sum(data.counts))
    seen = jnp.sum(reported_shares(extras, data) * curve.mass)
    log_scale = log_total - jnp.log(seen if data.population is None else seen * data.population)
    return params | {target.scale_name: jnp.exp(log_scale)}, curve, log_scale
