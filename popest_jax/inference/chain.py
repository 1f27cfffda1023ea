"""The one compiled program of the sampler: a stretch of one NUTS chain, on NumPyro's tree.

The step size, the whitening and the length are all traced, so warm-up, sampling and every retry share it,
and the log density appears in it once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32
from numpyro.infer import hmc_util

LogDensity = Callable[[Float[Array, " parameter"], Any], Float[Array, ""]]

MOST_DEPTH = 10
_BUFFER = 512


class Tuning(NamedTuple):
    """The chain moves in `z`, where the position is `centre + factor @ z`."""

    centre: Float[np.ndarray, " parameter"]
    factor: Float[np.ndarray, "parameter parameter"]
    step_size: float
    target_acceptance: float


class Stretch(NamedTuple):
    """Draws of one chain or, stacked, of several. Counts include the transitions that thinning left out."""

    positions: Float[np.ndarray, "*chain draw parameter"]
    log_density: Float[np.ndarray, "*chain draw"]
    diverging: Bool[np.ndarray, "*chain draw"]
    divergences: Any
    gradients: Any
    step_size: Any


def run_chain(
    log_density: LogDensity,
    data: Any,
    tuning: Tuning,
    start: Float[np.ndarray, " parameter"],
    generator: np.random.Generator,
    *,
    draws: int,
    thinning: int = 1,
    adapt: bool = False,
) -> Stretch:
    """Run on from `start`. Short calls keep the buffers small, and let Ctrl-C through."""
    z = np.linalg.solve(tuning.factor, start - tuning.centre)
    pieces, total, step_size = [], draws * thinning, tuning.step_size
    for done in range(0, total, _BUFFER):
        length = min(_BUFFER, total - done)
        momenta = generator.standard_normal((_BUFFER + 1, len(z)))
        key = generator.integers(2**32, size=2, dtype=np.uint32)
        current = tuning._replace(step_size=float(step_size))
        rows, step_size = _transitions(log_density, data, current, z, momenta, key, length, adapt)
        pieces.append(np.asarray(rows)[1 : length + 1])
        z = pieces[-1][-1, 3:]
    rows = np.concatenate(pieces)
    kept = rows[thinning - 1 :: thinning]
    positions = tuning.centre + np.einsum("pq,dq->dp", tuning.factor, kept[:, 3:])
    return Stretch(
        positions, -kept[:, 0], kept[:, 1] > 0, rows[:, 1].sum(), rows[:, 2].sum(), float(step_size)
    )


@partial(jax.jit, static_argnums=0)
def _transitions(
    log_density: LogDensity,
    data: Any,
    tuning: Tuning,
    z: Float[Array, " parameter"],
    momenta: Float[Array, "transition parameter"],
    key_data: UInt32[Array, " 2"],
    length: int,
    adapt: bool,
) -> tuple[Float[Array, "transition column"], Float[Array, ""]]:
    """Rows of (potential, diverged, gradients, *z), and the adapted step size."""

    def potential(z: Float[Array, " parameter"]) -> Float[Array, ""]:
        return -log_density(tuning.centre + jnp.sum(tuning.factor * z, axis=1), data)

    kinetic, unit_mass = hmc_util.euclidean_kinetic_energy, jnp.ones_like(z)
    _, leapfrog = hmc_util.velocity_verlet(potential, kinetic)
    begin_averaging, average = hmc_util.dual_averaging(gamma=0.1)
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")

    def transition(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        (z, energy, slope), averaging, rows = carry
        # Transition 0 has no length and is always accepted: it only evaluates the starting point.
        moving = index > 0
        step_size = jnp.where(adapt & (index > 1), jnp.exp(averaging[0]), tuning.step_size) * moving
        tree = hmc_util.build_tree(
            leapfrog,
            kinetic,
            hmc_util.IntegratorState(z, momenta[index], energy, slope),
            unit_mass,
            step_size,
            jax.random.fold_in(key, index),
            max_tree_depth=(jnp.where(moving, MOST_DEPTH, 1), MOST_DEPTH),  # pyright: ignore[reportArgumentType]
        )
        updated = average(tuning.target_acceptance - tree.sum_accept_probs / tree.num_proposals, averaging)
        averaging = jax.tree.map(partial(jnp.where, moving), updated, averaging)
        facts = jnp.array([tree.z_proposal_pe, tree.diverging, tree.num_proposals], z.dtype)
        rows = jax.lax.dynamic_update_index_in_dim(rows, jnp.concatenate([facts, tree.z_proposal]), index, 0)
        return (tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad), averaging, rows

    unevaluated = (z, jnp.array(1e30, z.dtype), jnp.zeros_like(z))
    rows = jnp.zeros((len(momenta), 3 + len(z)), z.dtype)
    averaging = begin_averaging(jnp.log(tuning.step_size))  # pyright: ignore[reportArgumentType]
    _, averaging, rows = jax.lax.fori_loop(0, length + 1, transition, (unevaluated, averaging, rows))
    return rows, jnp.where(adapt, jnp.exp(averaging[1]), tuning.step_size)
