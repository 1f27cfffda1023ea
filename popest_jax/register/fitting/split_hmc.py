"""Hamiltonian Monte Carlo for a posterior that is nearly normal, and costly to evaluate.

In coordinates z in which Laplace's approximation is standard normal, the log density is R(z) - |z|^2 / 2. The
normal part turns position and momentum in a circle, which is solved exactly, so only the small remainder R
needs steps. A quarter turn would give an independent draw if R were 0. The Metropolis test uses the whole log
density, so the draws are of the true posterior however poor the approximation is: that only costs more steps.
"""

import time
from functools import partial

import numpy as np
from jaxtyping import Float

from popest_jax.inference import nuts
from popest_jax.inference.chain import Stretch
from popest_jax.inference.checkpoints import Arrays, Checkpoints
from popest_jax.inference.diagnostics import LEAST_ESS
from popest_jax.inference.rounds import Matrix, Objective, Vector
from popest_jax.options import DRAWS
from popest_jax.progress import announce, progress

# The steps in a quarter turn are the fewest of these at which warm-up accepts this share of the proposals.
_STEPS, _ACCEPTANCE, _WARM_UP = (1, 2, 3, 5, 8), 0.7, 10
# Draws of each chain between checkpoints. Over 100 parameters seldom all pass R-hat with fewer than `_USUAL`.
_BLOCK, _FEWEST, _USUAL = 50, 150, 500
_DIVERGENCE = 1000.0
_WORTH_ANNOUNCING = 60.0

Whitened = Float[np.ndarray, "chain parameter"]


def sample(
    log_density: Objective,
    mode: Vector,
    information: Matrix,
    quantities: nuts.Quantities,
    checkpoints: Checkpoints,
    *,
    chains: int,
    draws: int | None,
    seed: int,
) -> nuts.Posterior | None:
    """Sample around the mode, or return None if the posterior is too far from normal for that to converge.

    Args:
        log_density: gives the value and the gradient.
        information: minus the Hessian at the mode.
        draws: for each chain. If they do not converge, up to 4 times as many are thinned to that number.
            Without it they are drawn until they converge, up to `options.DRAWS`.
    """
    factor, seconds = np.linalg.inv(np.linalg.cholesky(information)).T, []

    def remainder(z: Vector) -> tuple[float, Vector]:
        began = time.perf_counter()
        value, gradient = log_density(mode + factor @ z)
        seconds.append(time.perf_counter() - began)
        return value + float(z @ z) / 2, gradient @ factor + z

    def run(stage: str, starts: Whitened, steps: int, length: int, block: int) -> Arrays:
        def compute() -> Arrays:
            generators = np.random.default_rng([seed, 11, steps, block]).spawn(chains)
            found = map(partial(_chain, remainder, steps, length), starts, generators)
            return tuple(map(np.array, zip(*found, strict=True)))

        return checkpoints.once([stage, chains, steps, length, block], compute)

    last = np.random.default_rng([seed, 11]).standard_normal((chains, len(mode)))
    for steps in _STEPS:
        z, _, _, error = run("warm-up", last, steps, -(-4 * _WARM_UP // min(chains, 4)), 0)
        last = z[:, -1]
        if np.exp(-error.clip(min=0)).mean() > _ACCEPTANCE:
            break
    else:
        return None

    wait = chains * (draws or _USUAL) * steps * float(np.median(seconds or 0))
    if wait > _WORTH_ANNOUNCING:
        announce(f"Expected time for the posterior: roughly {wait / 60:.0f} minutes.")
    # Each stop is a length of the chains at which they are judged, and the thinning that goes with it.
    stops = (
        [(draws * k, k) for k in range(1, 5)]
        if draws
        else [(n, 1) for n in range(_FEWEST, DRAWS + 1, _BLOCK)]
    )
    blocks = []
    with progress("Sampling", draws or _USUAL) as advance:
        for length, thinning in stops:
            while len(blocks) * _BLOCK < length:
                blocks.append(run("draws", last, steps, _BLOCK, len(blocks) + 1))
                last = blocks[-1][0][:, -1]
                advance(_BLOCK)
            z, values, energy, error = (np.hstack(parts)[:, :length] for parts in zip(*blocks, strict=True))
            diverged, gradients, kept = error > _DIVERGENCE, steps * error.size, np.s_[:, ::thinning]
            counts = np.array([error.size, diverged.sum(), gradients, 0, np.pi / 2 / steps])
            stretch = Stretch(mode + z[kept] @ factor.T, values[kept], diverged[kept], energy[kept], *counts)
            posterior = nuts.judged(stretch, quantities, thinning, gradients)
            if posterior.converged or (draws and chains * draws < LEAST_ESS):
                return posterior
    return None


@np.errstate(over="ignore", invalid="ignore")  # A proposal that runs off is refused.
def _chain(remainder: Objective, steps: int, length: int, z: Vector, rng: np.random.Generator) -> Arrays:
    """Each draw, its log density and its energy, and the error in the energy of what was proposed."""
    angle, rows = np.pi / 2 / steps, []
    # This half step, in place of angle / 2, is exact where R is linear. Any value keeps the chain valid.
    kick, (value, slope) = np.tan(angle / 2), remainder(z)
    for _ in range(length):
        momentum = rng.standard_normal(len(z))
        energy = (z @ z + momentum @ momentum) / 2 - value
        new, new_value, new_slope = z, value, slope
        for _ in range(steps):
            momentum = momentum + kick * new_slope
            new, momentum = (
                np.cos(angle) * new + np.sin(angle) * momentum,
                np.cos(angle) * momentum - np.sin(angle) * new,
            )
            new_value, new_slope = remainder(new)
            momentum = momentum + kick * new_slope
        error = np.nan_to_num((new @ new + momentum @ momentum) / 2 - new_value - energy, nan=np.inf)
        if error < rng.exponential():
            z, value, slope, energy = new, new_value, new_slope, energy + error
        rows.append((z, value - z @ z / 2, energy, error))
    return tuple(map(np.array, zip(*rows, strict=True)))
