"""The one compiled program of the sampler: a stretch of NUTS chains, on NumPyro's tree.

The step size, the whitening and the length are all traced, so warm-up, sampling and every retry share it,
and the log density appears in it once: a tree with no length serves to evaluate any other point.
"""

from collections.abc import Callable, Sequence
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
_POTENTIAL, _DIVERGED, _GRADIENTS, _ENERGY, _Z = range(5)  # The columns of a turn's row.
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


class _Plan(NamedTuple):
    """All the chance in one call of one chain.

    Attributes:
        vectors: each turn's momentum or, for a jump, its offer. The first jumps to where the chain stands.
        bars: a jump is taken if its log acceptance ratio clears its bar. NaN marks a NUTS transition.
    """

    vectors: Float[Any, "*chain turn parameter"]
    bars: Float[Any, "*chain turn"]
    key_data: UInt32[Any, "*chain 2"]
    step_size: Float[Any, "*chain"]


def run_chains(
    log_density: LogDensity,
    data: Any,
    tuning: Tuning,
    starts: Float[np.ndarray, "chain parameter"],
    generators: Sequence[np.random.Generator],
    *,
    draws: int,
    thinning: int = 1,
    adapt: bool = False,
) -> Stretch:
    """Run on from `starts`, under one `vmap`. Short calls keep the buffers small, and let Ctrl-C through."""
    turns = thinning * (1 if tuning.jumps is None else 2)
    is_nuts = np.arange(1, draws * turns + 1) % (turns // thinning * tuning.period) == 0
    whitening, pieces = np.linalg.inv(tuning.factor), []
    z = [whitening @ (start - tuning.centre) for start in starts]
    step_sizes = np.full(len(starts), tuning.step_size)
    for moving in np.split(is_nuts, range(_BUFFER - 1, len(is_nuts), _BUFFER - 1)):
        stop_if_interrupted()
        plans = [
            _plan(tuning, whitening, moving, *one) for one in zip(z, step_sizes, generators, strict=True)
        ]
        stacked = _Plan(*map(np.stack, zip(*plans, strict=True)))
        rows, step_sizes = map(
            np.array, _compiled(log_density, data, tuning, stacked, len(moving) + 1, adapt)
        )
        rows = rows[:, 1 : len(moving) + 1]
        for own, plan in zip(rows, plans, strict=True):
            # A jump has no momentum, so its energy takes one from the distribution that NUTS draws from.
            squares = np.random.default_rng(plan.key_data).chisquare(len(whitening), np.sum(~moving))
            own[~moving, _ENERGY] = own[~moving, _POTENTIAL] + squares / 2
        pieces.append(rows)
        z = rows[:, -1, _Z:]
    rows = np.concatenate(pieces, axis=1)
    kept, diverged = rows[:, turns - 1 :: turns], rows[..., _DIVERGED].reshape(-1, draws, turns)
    jumps_taken = np.count_nonzero(np.diff(rows[..., _POTENTIAL])[:, ~is_nuts[1:]], axis=1)
    return Stretch(
        positions=tuning.centre + np.einsum("pq,cdq->cdp", tuning.factor, kept[..., _Z:]),
        log_density=-kept[..., _POTENTIAL],
        diverging=diverged.max(axis=2) > 0,
        energy=kept[..., _ENERGY],
        transitions=np.full(len(rows), is_nuts.sum()),
        divergences=diverged.sum(axis=(1, 2)),
        gradients=rows[..., _GRADIENTS].sum(axis=1),
        jump_rate=jumps_taken / max(np.sum(~is_nuts), 1),
        step_size=step_sizes,
    )


def _plan(
    tuning: Tuning,
    whitening: Float[np.ndarray, "parameter parameter"],
    moving: Bool[np.ndarray, " turn"],
    z: Float[np.ndarray, " parameter"],
    step_size: float,
    generator: np.random.Generator,
) -> _Plan:
    vectors, bars = np.zeros((_BUFFER, len(z))), np.full(_BUFFER, -np.inf)
    trees, jumps = np.flatnonzero(moving) + 1, np.flatnonzero(~moving) + 1
    vectors[0], vectors[trees], bars[trees] = z, generator.standard_normal((len(trees), len(z))), np.nan
    if tuning.jumps is not None:
        offers = tuning.jumps.draw(len(jumps), generator) - tuning.centre
        vectors[jumps] = np.einsum("pq,dq->dp", whitening, offers)
        bars[jumps] = -generator.exponential(size=len(jumps))
    return _Plan(vectors, bars, generator.integers(2**32, size=2, dtype=np.uint32), step_size)


def traced(log_density: LogDensity, data: Any, tuning: Tuning, chains: int = 1) -> jax.stages.Traced:
    """The program that `run_chains` will need, ready to lower and compile."""
    vectors = np.zeros((chains, _BUFFER, len(tuning.centre)))
    blank = _Plan(vectors, vectors[..., 0], np.zeros((chains, 2), np.uint32), np.zeros(chains))
    return _compiled.trace(log_density, jax.device_put(data), tuning, blank, 0, False)


@partial(jax.jit, static_argnums=0)
def _compiled(
    log_density: LogDensity, data: Any, tuning: Tuning, plans: _Plan, length: int, adapt: bool
) -> Any:
    chain = partial(_turns, log_density)
    if len(plans.bars) > 1:
        return jax.vmap(lambda plan: chain(data, tuning, plan, length, adapt))(plans)
    # Under `vmap` even one chain would pay for both sides of every branch.
    found = loop_around(log_density, chain)(data, tuning, _Plan(*(one[0] for one in plans)), length, adapt)
    return [one[None] for one in found]


def _turns(
    log_density: LogDensity, data: Any, tuning: Tuning, plan: _Plan, length: int, adapt: bool
) -> tuple[Float[Array, "turn column"], Float[Array, ""]]:
    """A row for each turn, and the adapted step size."""
    vectors, bars, key_data, first_step_size = plan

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
        z, energy, gradient = jax.tree.map(partial(jnp.where, moving), state, unevaluated(index))
        step_size = jnp.where(adapt & (averaging[3] > 0), jnp.exp(averaging[0]), first_step_size) * moving
        tree = hmc_util.build_tree(
            leapfrog,
            kinetic,
            hmc_util.IntegratorState(z, vectors[index], energy, gradient),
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

    rows = jnp.zeros((len(vectors), _Z + vectors.shape[1]), vectors.dtype)
    averaging = begin_averaging(jnp.log(first_step_size))  # pyright: ignore[reportArgumentType]
    _, averaging, rows = jax.lax.fori_loop(0, length, turn, (unevaluated(0), averaging, rows))
    return rows, jnp.where(adapt, jnp.exp(averaging[1]), first_step_size)
