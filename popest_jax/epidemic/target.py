"""The density that is maximised or sampled: coordinates, priors, likelihood and calibration together."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from popest_jax.epidemic.coordinates import WEEKDAY_SPREAD, Coordinates, Logs
from popest_jax.epidemic.likelihood import Model, Observations, reported_shares
from popest_jax.epidemic.solver import Curve, Scalar, solve
from popest_jax.inference.kernels import map_rows
from popest_jax.inference.mixture import COMPONENTS
from popest_jax.inference.sandwich import Blend

Position = Float[Array, " coordinate"]

_LIBRARY_SUM = 4096  # XLA hands a sum of this many terms to a library, which a kernel cannot call.


class Target(eqx.Module):
    """One model on one series.

    Attributes:
        bins: for exact times, the same cases as counts, on which the curve is shown and checked.
        adjustment: the calibration, in the unbounded coordinates of the curve.
        prior_weight: 1 for the posterior, 0 for the likelihood alone.
        complete: the prior probability that every case is reported, where the share is estimated.
        degree: of the network, where it is known.
    """

    model: Model
    coordinates: Coordinates
    data: Observations
    bins: Observations | None
    adjustment: Blend | None
    prior_weight: Any
    complete: Any
    degree: Any = None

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

    def is_complete(self, reporting: Float[np.ndarray, "*draw"]) -> Bool[np.ndarray, "*draw"]:
        return np.log(reporting) > -4 / self.spike_rate

    @property
    def fused(self) -> bool:
        """Whether the whole density can be one kernel. A user's flows or priors may hold any operation."""
        dynamics, coordinates = self.model.dynamics, self.coordinates
        columns = max(len(dynamics.names) + coordinates.changes, 7 * coordinates.weekday)
        intervals = max(len(self.data.counts), len(self.counted.counts))
        longest_sum = max(intervals * columns, 2 * COMPONENTS * coordinates.size**2)
        familiar = dynamics.built_in and all(prior.familiar for prior in coordinates.priors.values())
        return familiar and longest_sum < _LIBRARY_SUM


class _Point(NamedTuple):
    """`logs` are the parameters. The likelihood is taken at `matched`, which calibration moves."""

    logs: Logs
    matched: dict[str, Array]
    curve: Curve
    log_likelihood: Scalar
    log_density: Scalar


@jax.jit
def log_density(position: Position, target: Target) -> Scalar:
    return _evaluate(position, target).log_density


def inspect(
    target: Target, positions: Float[np.ndarray, "point coordinate"], keep: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """What `_details` gives, at many positions."""
    return map_rows(_details, positions, target, batch=250, fused=target.fused, keep=keep)


def log_scales(
    target: Target, positions: Float[np.ndarray, "point coordinate"]
) -> Float[np.ndarray, " point"]:
    """The logarithm of `N` or `reporting` alone, which takes a third of the work of `inspect`."""
    return map_rows(_log_scale, positions, target, batch=1000, fused=target.fused)["scale"]


def _log_scale(position: Position, target: Target) -> dict[str, Array]:
    return {"scale": _evaluate(position, target).logs[target.scale_name]}


def logs_in(found: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The parameters' logarithms among the output of `inspect`."""
    return {name.removeprefix("log/"): values for name, values in found.items() if name.startswith("log/")}


def _details(position: Position, target: Target) -> dict[str, Array]:
    point, bins = _evaluate(position, target), target.counted
    curve = solve(target.model.dynamics, point.matched, bins.grid) if target.data.exact else point.curve
    shares = reported_shares(point.matched, bins)
    size = point.matched["N"] if bins.population is None else bins.population
    weekday = point.matched.get("weekday", jnp.ones(7))
    pattern = 1.0 if bins.weekdays is None else jnp.sum(bins.weekdays * weekday, axis=1)
    return {
        **{f"log/{name}": jnp.asarray(value) for name, value in point.logs.items()},
        "weekday": weekday,
        "log_density": point.log_density,
        "log_likelihood": point.log_likelihood,
        "mass": curve.mass,
        "expected": size * point.matched.get("reporting", 1.0) * pattern * jnp.abs(curve.mass),
        "seen": jnp.sum(shares * curve.mass),
        "terms": target.model.terms(curve, point.matched, bins),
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
    tilt = 0.0
    if target.adjustment is not None:
        moved, tilt = target.adjustment(coordinates.fold(logs, jnp))
        padded = jnp.append(moved, logs["cv"]) if "cv" in coordinates.names else moved
        matched, _ = coordinates.unfold(padded, bounded=False)
        if "total" in coordinates.names:
            matched["total"] = moved[coordinates.names.index("total")]
        params, curve, _ = _solved(matched, extras, target)
    value = target.model.given_curve(curve, params, target.data)
    density = value + tilt + jnp.where(target.prior_weight > 0, log_prior, 0.0)
    return _Point(logs, params, curve, value, jnp.where(jnp.isfinite(density), density, -jnp.inf))


def _solved(logs: Logs, extras: dict[str, Array], target: Target) -> tuple[dict[str, Array], Curve, Any]:
    """The parameters, their curve, and the logarithm of the free scale that gives the expected total."""
    data = target.data
    params = {name: jnp.exp(value) for name, value in logs.items()} | extras
    if target.degree is not None:
        params["removal_rate"] = params["gamma"] - params["beta"] / target.degree
    curve = solve(target.model.dynamics, params, data.grid)
    if data.population is not None and "total" not in logs:
        return params, curve, None
    # The paper's likelihood conditions on the total, and so has no coordinate for it.
    log_total = logs["total"] if "total" in logs else jnp.log(jnp.sum(data.counts))
    seen = jnp.sum(reported_shares(extras, data) * curve.mass)
    log_scale = log_total - jnp.log(seen if data.population is None else seen * data.population)
    return params | {target.scale_name: jnp.exp(log_scale)}, curve, log_scale
