"""Coordinates in which the posterior is close to normal.

Counts pin down a growth rate, a timing and a total far better than `beta`, `rho` and `N`, which trade off
along curved ridges. So the coordinates are the growth rate of each phase, the geometric mean of `beta` and
`gamma`, `rho` times a power of `beta`, the expected total, and the logarithm of the rest.

When the scale is unknown the curve is nearly a squared hyperbolic secant, and growth and `rho` give way to
its steepness and the place of its peak. These stay apart even when a series starts at or after its peak.

Bounds bend a coordinate only where it comes near them. The functions run on NumPy and JAX arrays alike, with
the coordinates along the first axis.
"""

from typing import Any

import equinox as eqx
import numpy as np

from popest_jax.epidemic.fitting.priors import Prior
from popest_jax.epidemic.models.base import change_names

Logs = dict[str, Any]

WEEKDAY_SPREAD = 0.5
# An orthonormal basis of the log weekday factors that sum to zero.
_WEEK = np.linalg.qr(np.eye(7)[:, :6] - 1 / 7)[0]
_SHARPNESS = 4.0
_R0_SHARPNESS = 15.0
_KNEE = 0.4


class Coordinates(eqx.Module):
    """The free parameters, and the map to them from a vector.

    Attributes:
        names: the free parameters in the vector's order. Of `R0` and `beta`, the one with the prior or the
            fixed value is meant. `total` stands for `N` or `reporting`. Weekday coordinates follow.
        priors: by name. That of `total`, if any, is for `N` or `reporting`.
        fixed: the logarithms of the fixed parameters.
        log_r0_range: bounds on the logarithm of `beta / gamma`.
        floors: for `cv` and the heterogeneity, the logarithm below which they hardly matter.
        log_unit: the logarithm of a typical rate, which frees the coordinates from the unit of time.
        total_sharpness: the better the total is known, the nearer its bound may start to bend it.
        stages: the rates whose reciprocals add up to the generation time.
        shape_only: whether the data leave the scale open, so that only the curve's shape informs `rho`.
    """

    priors: dict[str, Prior]
    fixed: Logs
    log_r0_range: Any
    floors: dict[str, Any]
    log_unit: Any
    total_sharpness: Any
    names: tuple[str, ...] = eqx.field(static=True)
    stages: tuple[str, ...] = eqx.field(static=True)
    heterogeneity: str | None = eqx.field(static=True)
    changes: int = eqx.field(static=True)
    weekday: bool = eqx.field(static=True)
    shape_only: bool = eqx.field(static=True)

    @property
    def size(self) -> int:
        return len(self.names) + 6 * self.weekday

    @property
    def changed(self) -> tuple[str, ...]:
        return change_names(self.changes)

    @property
    def curve_names(self) -> tuple[str, ...]:
        """The leading coordinates, which the epidemic's randomness affects."""
        return tuple(name for name in self.names if name != "cv")

    @property
    def _phases(self) -> tuple[str, ...]:
        first = "R0" if "R0" in self.names or "R0" in self.fixed else "beta"
        return (first, *self.changed)

    @property
    def _by_shape(self) -> bool:
        return self.shape_only and "rho" in self.names and self._phases[0] in self.names

    @property
    def _by_geometric_mean(self) -> bool:
        return self.stages == ("gamma",) and "gamma" in self.names and self._phases[0] in self.names

    def unfold(self, position: Any, *, bounded: bool = True) -> tuple[Logs, Any]:
        """The parameters' logarithms, apart from the scale, and the log Jacobian of the map to them.

        Without `bounded` this is the inverse of `fold`.
        """
        xp, first = position.__array_namespace__(), self._phases[0]
        free = {name: position[index] for index, name in enumerate(self.names)}
        logs, jacobian = dict(self.fixed), 0.0
        if self._by_shape:
            log_steepness, place = free[first], free["rho"]
            free[first] = xp.exp(log_steepness) * xp.tanh(place)
            free["rho"] = 2 * (log_steepness - xp.logaddexp(place, -place)) + np.log(2)
            jacobian += log_steepness + np.log(2)
        if self._by_geometric_mean:
            half_log_r0 = xp.arcsinh(free[first] * xp.exp(self.log_unit - free["gamma"]) / 2)
            free["gamma"] = free["gamma"] - half_log_r0
            jacobian += np.log(2) - xp.logaddexp(0.0, -2 * half_log_r0)
        for name in (name for name in self.names if name not in (*self._phases, "rho", "total")):
            value = free[name]
            if bounded and name in self.floors:
                # Squeeze the long flat tail towards zero into a normal one.
                depth = xp.logaddexp(0.0, self.floors[name] - value)
                value, jacobian = value - depth**2 / 2, jacobian + xp.log1p(-depth * xp.expm1(-depth))
            elif name == self.heterogeneity:
                value = xp.log(xp.maximum(xp.expm1(value), 1e-12)) / 2
            logs[name], slope = self.bound(name, value, xp) if bounded else (value, 0.0)
            jacobian += slope
        jacobian += self._unfold_phases(free, logs, bounded, xp)
        if "rho" in free:
            value = free["rho"] - self._shear(logs, xp)
            logs["rho"], slope = self.bound("rho", value, xp) if bounded else (value, 0.0)
            jacobian += slope
        return logs, jacobian

    def fold(self, logs: Logs, xp: Any) -> Any:
        """The unbounded coordinates of `curve_names`. `logs["total"]` is the expected total's logarithm."""
        free, first, log_r0 = dict(logs), self._phases[0], 0.0
        generation, product = self._generation(logs, xp)
        for index, name in enumerate(self._phases):
            log_r0 = log_r0 + (logs[name] if index else logs["R0"])
            excess = _unbent(xp.exp(log_r0), self._knee(index), xp) - 1
            free[name] = (
                2 * excess / (generation + xp.sqrt(generation**2 + 4 * product * xp.maximum(excess, 0)))
            )
        free["rho"] = logs["rho"] + self._shear(logs, xp)
        if self._by_geometric_mean:
            free["gamma"] = logs["gamma"] + logs["R0"] / 2
        if self._by_shape:
            growth, log_seeding = free[first], (free["rho"] + np.log(2)) / 2
            free[first] = xp.log(growth**2 + xp.exp(2 * log_seeding)) / 2
            free["rho"] = xp.arcsinh(growth * xp.exp(-log_seeding))
        if self.heterogeneity:
            free[self.heterogeneity] = xp.log1p(xp.exp(2 * logs[self.heterogeneity]))
        return xp.stack([free[name] for name in self.curve_names])

    def bound(self, name: str, value: Any, xp: Any) -> tuple[Any, Any]:
        """A logarithm kept inside its prior's range, and the log slope of that map."""
        sharpness = self.total_sharpness if name == "total" else _SHARPNESS
        return _soft_clip(value, self.priors[name].lower, self.priors[name].upper, sharpness, xp)

    def weekday_factors(self, position: Any) -> Any:
        """Seven factors with a mean of 1. Here the coordinates lie along the last axis."""
        xp = position.__array_namespace__()
        factors = xp.exp(xp.sum(_WEEK * position[..., None, len(self.names) :], axis=-1))
        return factors / xp.mean(factors, axis=-1, keepdims=True)

    def _unfold_phases(self, free: Logs, logs: Logs, bounded: bool, xp: Any) -> Any:
        """Fill in R0, beta and each step's factor from the growth rates, and return the log Jacobian."""
        (generation, product), jacobian, log_r0 = self._generation(logs, xp), 0.0, 0.0
        for index, name in enumerate(self._phases):
            # The phase's log R0 is this offset plus the logarithm of the named parameter.
            offset = -logs["gamma"] if name == "beta" else log_r0
            if name in free:
                rise, knee = xp.maximum(free[name], 0.0), self._knee(index)
                if bounded and "gamma" in self.priors:
                    knee = xp.where(self.priors["gamma"].upper < np.inf, _KNEE, knee)
                value, slope = _log_bent(1 + free[name] * generation + product * rise**2, knee, xp)
                jacobian += slope + xp.log(generation + 2 * product * rise)
                if bounded:
                    low, high = self.priors[name].lower + offset, self.priors[name].upper + offset
                    if index == 0:
                        low = xp.maximum(low, self.log_r0_range[0])
                        high = xp.minimum(high, self.log_r0_range[1])
                    value, slope = _soft_clip(value, low, high, _R0_SHARPNESS, xp)
                    jacobian += slope
                logs[name] = value - offset
            log_r0 = offset + logs[name]
            if index == 0:
                logs["R0"], logs["beta"] = log_r0, log_r0 + logs["gamma"]
        return jacobian

    def _knee(self, phase: int) -> float:
        # The geometric mean keeps the first R0 positive by itself.
        return 1e-6 if phase == 0 and self._by_geometric_mean else _KNEE

    def _generation(self, logs: Logs, xp: Any) -> tuple[Any, Any]:
        """`a` and `b` in R0 = 1 + a r + b r^2, for the growth rate r: `a` is the generation time."""
        periods = [xp.exp(self.log_unit - logs[name]) for name in self.stages]
        return sum(periods), periods[0] * periods[1] if len(periods) > 1 else 0.0

    def _shear(self, logs: Logs, xp: Any) -> Any:
        log_beta = logs["R0"] - xp.log(self._generation(logs, xp)[0])
        if not self.shape_only:
            return log_beta
        return 2 * log_beta + (xp.log1p(xp.exp(2 * logs[self.heterogeneity])) if self.heterogeneity else 0.0)


def _log_bent(value: Any, knee: Any, xp: Any) -> tuple[Any, Any]:
    """The logarithm of a value that below the knee bends gently to stay positive, and its log slope."""
    depth = xp.maximum(1 - value / knee, 0.0)
    logarithm = xp.log(xp.maximum(value, knee)) - xp.log1p(depth + depth**2)
    return logarithm, xp.log1p(2 * depth) - 2 * xp.log1p(depth + depth**2) - logarithm


def _unbent(value: Any, knee: float, xp: Any) -> Any:
    return xp.where(value < knee, knee * (1.5 - xp.sqrt(knee / xp.minimum(value, knee) - 0.75)), value)


def _soft_clip(value: Any, low: Any, high: Any, sharpness: Any, xp: Any) -> tuple[Any, Any]:
    """A smooth, rising map onto (low, high) that is the identity well inside, and its log slope."""
    low, high = xp.maximum(low, -1e30), xp.minimum(high, 1e30)
    above, below = sharpness * (value - low), sharpness * (high - value)
    rounding = xp.log1p(xp.exp(-xp.abs(above))), xp.log1p(xp.exp(-xp.abs(below)))
    # `where` rather than `clip`, so that the derivative is right exactly at a bound too.
    clipped = xp.where(above < 0, low, xp.where(below < 0, high, value))
    slope = xp.where(above < 0, above, 0.0) + xp.where(below < 0, below, 0.0) - rounding[0] - rounding[1]
    width = xp.log(-xp.expm1(-xp.minimum(sharpness * (high - low), 50.0)))
    return clipped + (rounding[0] - rounding[1]) / sharpness, slope + width
