"""The equations, solved from edge to edge with diffrax's Tsit5 steps under relative error control.

The count starts from zero in each interval, so no mass is ever the difference of two nearly equal numbers.
A state is a matrix: a row for each compartment and, last, the count; the values in the first column, and
whatever is carried along with them, such as sensitivities, in the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.epidemic.models.base import Dynamics, Named, change_names
from popest_jax.inference.kernels import transformable_kernel

Scalar = Float[Array, ""]
State = Float[Array, "row column"]
Field = Callable[[Scalar, Scalar, State], State]

TOLERANCE = 1e-6
TINY = 1e-290
_SPARE_STEPS = 6000  # Enough for the infectious to fall by hundreds of orders of magnitude.


class Pace(NamedTuple):
    """The next step's length, and how many steps are left before the solve is given up."""

    step: Scalar
    left: Scalar


class Grid(NamedTuple):
    """Interval edges, 1 where an interval was reported, and the times of steps in transmission.

    `floors` are absolute tolerances. Past the last case no mass enters a logarithm, so a long tail is cheap.
    """

    edges: Float[Array, " edge"]
    reported: Float[Array, " interval"]
    changes: Float[Array, " change"]
    floors: Float[Array, " interval"]


class Curve(NamedTuple):
    """Per interval: its mass; at its end, the mass in no report so far, and the incidence."""

    mass: Float[Array, " interval"]
    unseen: Float[Array, " interval"]
    incidence: Float[Array, " interval"]


def first_pace(intervals: int) -> Pace:
    """The first step tries a whole interval."""
    return Pace(jnp.array(jnp.inf), jnp.array(_SPARE_STEPS + 2.0 * intervals))


def initial_values(dynamics: Dynamics, params: Named) -> Float[Array, " row"]:
    """The compartments at time zero, and a count of none."""
    start = dynamics.start(params)
    return jnp.stack([*(start[name] for name in dynamics.compartments), 0 * params["rho"]])


def flows_at(
    dynamics: Dynamics, since: Scalar, time: Scalar, values: Any, params: Named, changes: Array
) -> Named:
    """The flows at a time, after the steps in transmission up to `since`."""
    beta = params["beta"]
    for index, name in enumerate(change_names(len(changes))):
        beta = beta * jnp.where(since >= changes[index], params[name], 1.0)
    state = {name: values[row] for row, name in enumerate(dynamics.compartments)}
    return dynamics.flows(state, {**params, "beta": beta, "time": time})


def net_rates(dynamics: Dynamics, flows: Named) -> list[Any]:
    """The derivative of each row."""
    rows = range(len(dynamics.compartments) + 1)
    terms = [
        [effect[row] * flows[key] for key, effect in dynamics.effects.items() if effect[row]] for row in rows
    ]
    return [sum(parts[1:], parts[0]) if parts else jnp.zeros(()) for parts in terms]


def cross(
    field: Field,
    state: State,
    span: tuple[Scalar, Scalar],
    changes: Array,
    pace: Pace,
    atol: Any,
) -> tuple[State, Pace]:
    """Solve over one interval, stopping at each step in transmission. NaN if the steps run out."""
    import diffrax  # Slow to import, and the default fit does not need it.

    solver, end = diffrax.Tsit5(scan_kind="lax"), span[1]

    def attempt(carry: tuple[Scalar, State, Pace]) -> tuple[Scalar, State, Pace]:
        time, state, pace = carry
        stop = jnp.minimum(end, jnp.min(jnp.where(changes > time, changes, end))) if len(changes) else end
        # Equal steps: the mesh, and so the error, then stays the same under a small change of parameters.
        pieces = jnp.maximum(jnp.ceil((stop - time) / pace.step), 1.0)
        step = (stop - time) / pieces
        term = diffrax.ODETerm(lambda since, state, _: field(time, time + since, state))
        memory = solver.init(term, 0.0, step, state, None)
        reached, error, *_ = solver.step(term, 0.0, step, state, None, memory, False)
        # Compartments that start empty have no size yet to measure an error against.
        size = jnp.maximum(jnp.abs(state), jnp.abs(reached))[:, 0] + (time == 0) * 1e-3 * state[1, 0]
        excess = jnp.max(jnp.abs(jnp.asarray(error)[:, 0]) / (atol + TOLERANCE * size))
        excess = jax.lax.stop_gradient(jnp.where(excess < 1e6, excess, 1e6))
        accepted = excess <= 1
        growth = jnp.minimum(0.95 * jax.lax.rsqrt(jnp.sqrt(excess + 1e-12)), 8.0)
        # A sliver of an interval says nothing about the step that the next one can take.
        following = jnp.where(growth == 8.0, jnp.maximum(pace.step, step * growth), step * growth)
        time = jnp.where(accepted, jnp.where(pieces == 1, stop, time + step), time)
        return time, jnp.where(accepted, reached, state), Pace(following, pace.left - 1)

    def unfinished(carry: tuple[Scalar, State, Pace]) -> Array:
        time, _, pace = carry
        return (time < end) & (pace.left > 0) & (pace.step > 1e-9 * (end - time))

    emptied = state * (np.arange(len(state)) < len(state) - 1)[:, None]
    time, state, pace = jax.lax.while_loop(unfinished, attempt, (span[0], emptied, pace))
    return jnp.where(time < end, jnp.nan, state), pace


def solve(dynamics: Dynamics, params: Named, grid: Grid) -> Curve:
    """The curve on a grid. Its derivatives in the parameters come from the sensitivity equations."""
    names = (*dynamics.names, *change_names(len(grid.changes)))
    vector = jnp.stack([jnp.asarray(params[name], float) for name in names])
    return Curve(*_curve(dynamics, vector, jax.lax.stop_gradient(grid)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _curve(dynamics: Dynamics, vector: Array, grid: Grid) -> tuple[Array, ...]:
    return tuple(part[:, 0] for part in _sweep(dynamics, False, vector, grid))


@_curve.defjvp
def _curve_jvp(dynamics: Dynamics, primals: Any, tangents: Any) -> tuple[Any, Any]:
    parts = _sweep(dynamics, True, *primals)
    return tuple(part[:, 0] for part in parts), tuple(jnp.sum(part[:, 1:] * tangents[0], 1) for part in parts)


@partial(jax.jit, static_argnums=(0, 1))
def _sweep(dynamics: Dynamics, sensitive: bool, vector: Array, grid: Grid) -> tuple[Array, ...]:
    return transformable_kernel(partial(_scan, dynamics, sensitive))(vector, grid)


def _scan(dynamics: Dynamics, sensitive: bool, vector: Array, grid: Grid) -> tuple[Array, ...]:
    names = (*dynamics.names, *change_names(len(grid.changes)))
    # Column 0 of these tangents is void: the values take its place.
    directions = np.eye(len(names) + 1)[:, 1:] if sensitive else np.zeros((1, len(names)))
    not_s = np.arange(len(dynamics.compartments) + 1)[:, None] > 0
    is_value = np.arange(len(directions)) == 0

    @jax.jit
    def field(since: Scalar, time: Scalar, state: State) -> State:
        def rates(values: Any, params: Any) -> list[Scalar]:
            return net_rates(dynamics, flows_at(dynamics, since, time, values, params, grid.changes))

        point = (list(state[:, 0]), dict(zip(names, vector, strict=True)))
        if not sensitive:
            return jnp.stack(rates(*point))[:, None]
        tangents = (list(state), dict(zip(names, directions.T, strict=True)))
        values, derivatives = jax.vmap(partial(jax.jvp, rates, point), out_axes=(None, 0))(tangents)
        return jnp.stack([jnp.where(is_value, *pair) for pair in zip(values, derivatives, strict=True)])

    def interval(carry: tuple[State, Array, Pace], step: tuple[Array, ...]) -> tuple[Any, Any]:
        (state, missed, pace), (start, end, reported, floor) = carry, step
        state, pace = cross(field, state, (start, end), grid.changes, pace, TINY + floor * not_s[:, 0])
        missed = missed + (1 - reported) * state[-1]
        waiting = sum(state[dynamics.compartments.index(name)] for name in dynamics.not_yet_counted)
        return (state, missed, pace), (state[-1], waiting + missed, field(end, end, state)[-1])

    def first(vector: Array) -> Array:
        return initial_values(dynamics, dict(zip(names, vector, strict=True)))

    state = first(vector)[:, None]
    if sensitive:
        state = jnp.hstack([state, jax.jacfwd(first)(vector)])
    steps = (grid.edges[:-1], grid.edges[1:], grid.reported, grid.floors)
    start = (state, jnp.zeros(len(directions)), first_pace(len(grid.reported)))
    return jax.lax.scan(interval, start, steps)[1]
