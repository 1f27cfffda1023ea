"""The one compiled program of the sampler: a stretch of one NUTS chain, on NumPyro's tree.

The step size, the whitening and the length are all traced, so warm-up, sampling and every retry share it,
and the log density appears in it once: a tree with no length serves to evaluate any other point.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32
from numpyro.infer import hmc_util

from popest_jax.inference.kernels import loop_around
from popest_jax.inference.mixture import Mixture
from popest_jax.runtime import stop_if_interrupted

LogDensity = Callable[[Float[Array, " parameter"], Any], Float[Array, ""]]

MOST_DEPTH = 10
_BUFFER = 2048
_UNEVALUATED = 1e30  # So high a potential that the tree always gives it up for the true one.


class Tuning(NamedTuple):
    """The chain moves in `z`, where the position is `centre + factor @ z`.

    With `jumps`, a draw takes two turns: a Metropolis jump to a point from that mixture, and then either a
    NUTS transition, once in every `period` draws, or a second jump.
    """

    centre: Float[np.ndarray, " parameter"]
    factor: Float[np.ndarray, "parameter parameter"]
    step_size: float
    target_acceptance: float
    jumps: Mixture | None = None
    period: int = 1


class Stretch(NamedTuple):
    """Draws of one chain or, stacked, of several. Counts include the turns that thinning left out."""

    positions: Float[np.ndarray, "*chain draw parameter"]
    log_density: Float[np.ndarray, "*chain draw"]
    diverging: Bool[np.ndarray, "*chain draw"]
    energy: Float[np.ndarray, "*chain draw"]
    transitions: Any
    divergences: Any
    gradients: Any
    jump_rate: Any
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
    turns = thinning * (1 if tuning.jumps is None else 2)
    is_nuts = np.arange(1, draws * turns + 1) % (turns // thinning * tuning.period) == 0
    whitening = np.linalg.inv(tuning.factor)
    z, pieces = whitening @ (start - tuning.centre), []
    for moving in np.split(is_nuts, range(_BUFFER - 1, len(is_nuts), _BUFFER - 1)):
        stop_if_interrupted()
        # Each turn has a momentum or, for a jump, an offer. The first jumps to where the chain already is.
        vectors, bars = np.zeros((_BUFFER, len(z))), np.full(_BUFFER, -np.inf)
        trees, jumps = np.flatnonzero(moving) + 1, np.flatnonzero(~moving) + 1
        vectors[0], vectors[trees], bars[trees] = z, generator.standard_normal((len(trees), len(z))), np.nan
        if tuning.jumps is not None:
            offers = tuning.jumps.draw(len(jumps), generator) - tuning.centre
            vectors[jumps], bars[jumps] = (
                np.einsum("pq,dq->dp", whitening, offers),
                -generator.exponential(size=len(jumps)),
            )
        key = generator.integers(2**32, size=2, dtype=np.uint32)
        rows, step_size = _compiled(log_density, data, tuning, vectors, bars, key, len(moving) + 1, adapt)
        pieces.append(np.array(rows)[1 : len(moving) + 1])
        # A jump has no momentum, so its energy takes one from the distribution that NUTS would draw it from.
        kinetic = np.random.default_rng(key).chisquare(len(z), len(jumps)) / 2
        pieces[-1][~moving, 3] = pieces[-1][~moving, 0] + kinetic
        z, tuning = pieces[-1][-1, 4:], tuning._replace(step_size=float(step_size))
    rows = np.concatenate(pieces)
    kept, diverged = rows[turns - 1 :: turns], rows[:, 1].reshape(draws, turns)
    positions = tuning.centre + np.einsum("pq,dq->dp", tuning.factor, kept[:, 4:])
    jump_rate = np.count_nonzero(np.diff(rows[:, 0])[~is_nuts[1:]]) / max(np.count_nonzero(~is_nuts), 1)
    counts = (is_nuts.sum(), diverged.sum(), rows[:, 2].sum())
    return Stretch(
        positions, -kept[:, 0], diverged.max(1) > 0, kept[:, 3], *counts, jump_rate, tuning.step_size
    )


def lowered(log_density: LogDensity, data: Any, tuning: Tuning) -> jax.stages.Lowered:
    """The program that `run_chain` will need, ready to compile."""
    blanks = np.zeros((_BUFFER, len(tuning.centre))), np.zeros(_BUFFER), np.zeros(2, np.uint32)
    return _compiled.lower(log_density, jax.device_put(data), tuning, *blanks, 0, False)


@partial(jax.jit, static_argnums=0)
def _compiled(log_density: LogDensity, *arguments: Any) -> Any:
    return loop_around(log_density, partial(_turns, log_density))(*arguments)


def _turns(
    log_density: LogDensity,
    data: Any,
    tuning: Tuning,
    vectors: Float[Array, "turn parameter"],
    bars: Float[Array, " turn"],
    key_data: UInt32[Array, " 2"],
    length: int,
    adapt: bool,
) -> tuple[Float[Array, "turn column"], Float[Array, ""]]:
    """Rows of (potential, diverged, gradients, energy, *z), and the adapted step size.

    A jump is taken if its log acceptance ratio clears its bar. A turn whose bar is NaN is a NUTS transition.
    """

    def position(z: Float[Array, " parameter"]) -> Float[Array, " parameter"]:
        return jnp.sum(tuning.factor * z, axis=1) + tuning.centre

    kinetic, unit_mass = hmc_util.euclidean_kinetic_energy, jnp.ones_like(vectors[0])
    _, leapfrog = hmc_util.velocity_verlet(lambda z: -log_density(position(z), data), kinetic)
    begin_averaging, average = hmc_util.dual_averaging(gamma=0.1)
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")

    def unevaluated(index: Any) -> tuple[Array, Array, Array]:
        return vectors[index], jnp.array(_UNEVALUATED, vectors.dtype), jnp.zeros_like(unit_mass)

    def turn(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        (state, averaging, rows), moving = carry, jnp.isnan(bars[index])
        z, energy, slope = jax.tree.map(partial(jnp.where, moving), state, unevaluated(index))
        step_size = jnp.where(adapt & (averaging[3] > 0), jnp.exp(averaging[0]), tuning.step_size) * moving
        tree = hmc_util.build_tree(
            leapfrog,
            kinetic,
            hmc_util.IntegratorState(z, vectors[index], energy, slope),
            unit_mass,
            step_size,
            jax.random.fold_in(key, index),
            max_tree_depth=(jnp.where(moving, MOST_DEPTH, 1), MOST_DEPTH),  # pyright: ignore[reportArgumentType]
        )
        reached = (tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad)
        if tuning.jumps is not None:
            here, there = tuning.jumps.log_density(jnp.stack([position(state[0]), position(z)]))
            taken = moving | (state[1] - reached[1] + here - there > bars[index])
            reached = jax.tree.map(partial(jnp.where, taken), reached, state)
        updated = average(tuning.target_acceptance - tree.sum_accept_probs / tree.num_proposals, averaging)
        facts = jnp.array(
            [reached[1], moving & tree.diverging, tree.num_proposals, tree.z_proposal_energy], z.dtype
        )
        rows = jax.lax.dynamic_update_index_in_dim(rows, jnp.concatenate([facts, reached[0]]), index, 0)
        return reached, jax.tree.map(partial(jnp.where, moving), updated, averaging), rows

    rows = jnp.zeros((len(vectors), 4 + vectors.shape[1]), vectors.dtype)
    averaging = begin_averaging(jnp.log(tuning.step_size))  # pyright: ignore[reportArgumentType]
    _, averaging, rows = jax.lax.fori_loop(0, length, turn, (unevaluated(0), averaging, rows))
    return rows, jnp.where(adapt, jnp.exp(averaging[1]), tuning.step_size)
