"""The epidemic's own randomness, by the linear noise approximation. Its cost does not depend on N.

One pass along the intervals serves three ends. With no data it gives the covariances that calibration needs.
With counts it is a Kalman filter, which finds where this particular outbreak stands. Past the data it
draws a future, and conditions on each draw in turn.
"""

from collections.abc import Collection
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.epidemic import solver
from popest_jax.epidemic.dynamics import Dynamics, Named, change_names
from popest_jax.epidemic.likelihood import padded_length
from popest_jax.epidemic.target import Target, logs_in
from popest_jax.inference.kernels import map_rows

Intervals = Float[Array, " interval"]

_TOLERANCE = 1e-4
_NEGLIGIBLE_CASES = 1e-3


class Track(eqx.Module):
    """Intervals to follow an epidemic over: `observed` is 1 where `counts` are used, `future` where drawn."""

    dynamics: Dynamics = eqx.field(static=True)
    edges: Float[Array, " edge"]
    changes: Float[Array, " change"]
    counts: Intervals
    observed: Intervals
    future: Intervals


def track_size(target: Target, ahead: int = 0) -> int:
    """A padded length with room for the future, so that calibration and forecast share one program."""
    size = len(target.counted.counts)
    return size + padded_length(ahead)


def path_draws(target: Target, found: Named, weekdays: Any, intervals: int) -> dict[str, np.ndarray]:
    """What `follow` needs, from the output of `inspect`, with no shocks."""
    values = {name: np.exp(logs) for name, logs in logs_in(found).items()}
    ones = np.ones_like(values["beta"])
    names = (*target.model.dynamics.names, *change_names(target.coordinates.changes))
    # In a network, infectiousness also fades as contacts are used up, and that part is not random.
    contacts = 0.0 * ones if target.degree is None else values["beta"] / target.degree
    return {name: values[name] for name in names} | {
        "N": values["N"] if target.data.population is None else ones * target.data.population,
        "reporting": values.get("reporting", ones),
        "cv": values.get("cv", 0 * ones),
        "randomness": ones,
        "removal_noise": np.maximum(values["gamma"] - contacts, 0) / (values["gamma"] + contacts),
        "pattern": np.ones((len(ones), intervals)) if weekdays is None else found["weekday"] @ weekdays.T,
        "shock": np.zeros((len(ones), intervals)),
    }


def follow(track: Track, draws: Named, keep: Collection[str]) -> dict[str, np.ndarray]:
    """Follow one epidemic for each row of `draws`. All outputs are in shares of the population.

    Besides the model's parameters, `draws` has `N`, `reporting`, `cv`, `randomness` (1, or 0 for none) and
    `removal_noise` (relative to SIR), and for each interval a weekday `pattern` and a normal `shock`.

    Returns:
        `mean`, `variance`: of each interval's cases, given all that came before. `cases`: as drawn.
        `state`: the compartments at its end. `transition`, `noise`: of their deviations over it.
    """
    return map_rows(_follow, dict(draws), track, batch=25, fused=track.dynamics.built_in, keep=keep)


def _follow(draw: Named, track: Track) -> dict[str, Array]:
    dynamics, size = track.dynamics, draw["N"]
    rows = len(dynamics.compartments) + 1
    carried = np.diag(np.arange(rows) < rows - 1) * 1.0

    # The covariances decay twice as fast as the compartments, and unwatched would turn unstable first.
    parts = np.repeat(np.eye(3), [1, rows, rows], axis=1)
    rtol, least = np.array([_TOLERANCE, 1e-2, 1e-2]) @ parts, jnp.minimum(0.01 / size, draw["rho"])
    atol = _TOLERANCE * least * parts[0] + 1e-3 * parts[1] + 0.01 / size**2 * parts[2]

    @jax.jit
    def field(time: Array, state: solver.State) -> solver.State:
        def rates(values: Array) -> tuple[Array, Named]:
            flows = solver.flows_at(dynamics, time, list(values), draw, track.changes)
            return jnp.stack(solver.net_rates(dynamics, flows)), flows

        values, transition, noise = state[:, 0], state[:, 1 : rows + 1], state[:, rows + 1 :]
        (drift, flows), slopes = rates(values), jax.jacfwd(lambda values: rates(values)[0])(values)
        # An outbreak that was seen began with at least one whole person.
        people = jnp.maximum(size, 1 / (draw["rho"] + jnp.maximum(1 - values[0], 0.0)))
        jumps = sum(
            np.outer(effect, effect)
            * (jnp.abs(flows[key]) * (draw["removal_noise"] if key == "i->" else 1.0))
            for key, effect in dynamics.effects.items()
            if key in dynamics.moves
        )
        spread = _product(slopes, noise)
        growth = spread + spread.T + jumps * draw["randomness"] / people
        return jnp.concatenate([drift[:, None], _product(slopes, transition), growth], axis=1)

    def interval(carry: tuple[Any, ...], step: tuple[Array, ...]) -> tuple[Any, dict[str, Array]]:
        values, covariance, pace, over = carry
        start, end, count, observed, future, pattern, shock = step
        state = jnp.concatenate([values[:, None], carried, jnp.zeros((rows, rows))], axis=1)
        span = (start, jnp.where(over, start, end))
        state, pace = solver.cross(field, state, span, track.changes, pace, rtol, atol)
        before, values = values, jnp.abs(state[:, 0])
        transition, noise = state[:, 1 : rows + 1], state[:, rows + 1 :]
        covariance = _product(_product(transition, covariance), transition.T) + noise
        mean, variance = values[-1] + 1e-100, jnp.maximum(covariance[-1, -1], 0.0)

        reports = size * draw["reporting"] * pattern
        report_noise = (mean * jnp.maximum(1 - draw["reporting"], 0.0) / reports) + (draw["cv"] * mean) ** 2
        log_variance = jnp.log1p(variance / mean**2)
        drawn = mean * jnp.exp(jnp.sqrt(log_variance) * shock - log_variance / 2)
        cases = jnp.where(future > 0, drawn, count / reports)
        gain = (
            (observed + future)
            * covariance[:, -1]
            / (variance + observed * report_noise + (1e-3 / size) ** 2)
        )
        # The update is linear, and must not empty a compartment.
        values = jnp.maximum(values + gain * (cases - mean), 0.1 * values)
        covariance = covariance - gain[:, None] * covariance[-1]
        fading = (
            (mean * size < _NEGLIGIBLE_CASES)
            & (values[1] < before[1])
            & (values[1] * size < _NEGLIGIBLE_CASES)
        )
        found = {"mean": mean, "variance": variance, "cases": cases, "state": values[:-1]}
        carry = (values, covariance, pace, over | (fading & (future > 0)))
        return carry, found | {"transition": transition, "noise": noise}

    first = (
        solver.initial_values(dynamics, draw["rho"]),
        jnp.zeros((rows, rows)),
        solver.first_pace(len(track.counts)),
        False,
    )
    steps = (track.edges[:-1], track.edges[1:], track.counts, track.observed, track.future)
    return jax.lax.scan(interval, first, (*steps, draw["pattern"], draw["shock"]))[1]


def _product(left: Array, right: Array) -> Array:
    # Written out, since a matrix product would call a library for a dozen multiplications.
    return sum(left[:, index, None] * right[index] for index in range(len(right)))  # pyright: ignore[reportReturnType]
