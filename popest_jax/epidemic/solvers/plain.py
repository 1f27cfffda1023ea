"""The curve by `diffrax.diffeqsolve` and automatic differentiation, which the stepper must agree with."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from popest_jax.epidemic.models.base import Dynamics, Named
from popest_jax.epidemic.solvers.stepper import Curve, Grid, flows_at, initial_values, net_rates


def solve(dynamics: Dynamics, params: Named, grid: Grid) -> Curve:
    """Each interval's mass is a difference of the cumulative count, so masses far in the tail lose digits."""
    import diffrax

    def field(time: Array, values: Array, _: None = None) -> Array:
        return jnp.stack(net_rates(dynamics, flows_at(dynamics, time, time, values, params, grid.changes)))

    edges = jnp.asarray(grid.edges)
    controller = diffrax.PIDController(rtol=1e-9, atol=1e-14)
    if len(grid.changes):
        controller = diffrax.ClipStepSizeController(controller, jump_ts=jnp.asarray(grid.changes))
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),  # pyright: ignore[reportArgumentType]
        diffrax.Tsit5(),
        edges[0],
        edges[-1],
        None,
        initial_values(dynamics, params),
        saveat=diffrax.SaveAt(ts=edges),
        stepsize_controller=controller,
    )
    states = jnp.asarray(solution.ys)
    mass = jnp.diff(states[:, -1])
    waiting = sum(states[1:, dynamics.compartments.index(name)] for name in dynamics.not_yet_counted)
    incidence = jax.vmap(field)(edges[1:] * (1 - 1e-15), states[1:])[:, -1]
    return Curve(mass, waiting + jnp.cumsum((1 - grid.reported) * mass), incidence)
