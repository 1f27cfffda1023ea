"""The one NUTS driver: whiten by the Laplace approximation, adapt, sample, check, and try harder if need be."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from popest_jax.errors import ConvergenceError
from popest_jax.inference import diagnostics
from popest_jax.inference.chain import LogDensity, Stretch, Tuning, run_chain
from popest_jax.inference.laplace import laplace
from popest_jax.options import CHAINS, DRAWS, SEED
from popest_jax.progress import progress
from popest_jax.results import Estimate, Result
from popest_jax.runtime import thread_map

Positions = Float[np.ndarray, "chain draw parameter"]
Quantities = Callable[[Positions], Mapping[str, diagnostics.Chains]]

# Each attempt: the warm-up windows, the acceptance rate to aim for, and the thinning.
_ATTEMPTS = (((75, 75), 0.8, 1), ((150, 150), 0.9, 2), ((300, 300), 0.95, 5), ((500, 500), 0.99, 12))


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """Draws of the unconstrained `positions` and of the named `values`. `problem` is None if they converged."""

    positions: Positions
    log_density: diagnostics.Chains
    diverging: np.ndarray
    values: Mapping[str, diagnostics.Chains]
    mixing: Mapping[str, diagnostics.Mixing]
    problem: str | None
    divergences: int
    thinning: int
    gradients: int

    @property
    def converged(self) -> bool:
        return self.problem is None

    def estimates(self, level: float) -> dict[str, Estimate]:
        """Each value's median and central interval, with its mean, bulk ESS and R-hat."""
        return {
            name: diagnostics.summarise(draws, level, self.mixing.get(name))
            for name, draws in self.values.items()
        }

    def draws(self) -> dict[str, np.ndarray]:
        """For `Result.posterior`."""
        return {**self.values, "sample_stats/diverging": self.diverging, "sample_stats/lp": self.log_density}

    def details(self) -> dict[str, Any]:
        """For `Result.details`."""
        chains, draws = self.log_density.shape
        facts = {"divergences": self.divergences, "thinning": self.thinning, "gradients": self.gradients}
        return {"sampler": {"chains": chains, "draws": draws, **facts}}

    def notes(self) -> list[str]:
        if not self.divergences:
            return []
        total = self.log_density.size * self.thinning
        return [f"{self.divergences:,} of {total:,} transitions diverged, so far tails are less exact."]

    def checked(self, result: Result, remedy: str = "Raise --draws, or simplify the model.") -> Result:
        """Return `result` if the draws converged, and otherwise raise an error that holds it."""
        if self.converged:
            return result
        message = f"The sampler did not converge: {self.problem}. {remedy}"
        raise ConvergenceError(message, dataclasses.replace(result, converged=False))


def sample(
    log_density: LogDensity,
    data: Any,
    start: Float[np.ndarray, " parameter"],
    quantities: Quantities,
    *,
    covariance: Float[np.ndarray, "parameter parameter"] | None = None,
    chains: int = CHAINS,
    draws: int = DRAWS,
    seed: int = SEED,
    parallel: bool = True,
) -> Posterior:
    """Sample `log_density(position, data)`, a normalised or unnormalised density on all of real space.

    Args:
        log_density: a module-level function, since a new function object compiles again.
        data: a pytree of arrays, which are traced.
        start: a point with a finite density.
        quantities: maps positions to what is reported, in NumPy. Convergence is judged on these.
        covariance: a guess at the posterior's, around `start`. Without it the mode is searched for first.
        parallel: whether chains share the cores. Turn it off inside `thread_map`. It changes no draw.
    """
    data = jax.device_put(data)
    if covariance is None:
        start, covariance, _ = laplace(log_density, data, start)
    centre = np.asarray(start, float)
    generators = np.random.default_rng(seed).spawn(chains)
    tuning = Tuning(centre, _square_root(np.asarray(covariance, float)), len(centre) ** -0.25, 0.8)
    last = np.tile(centre, (chains, 1))

    def run(label: str, **options: Any) -> Stretch:
        one = partial(run_chain, log_density, data, tuning, **options)
        pairs = zip(last, generators, strict=True)
        if not parallel:
            return _stacked([one(*pair) for pair in pairs])
        with progress(label, chains) as advance:
            return _stacked([(done, advance(1))[0] for done in thread_map(lambda pair: one(*pair), pairs)])

    posterior, gradients = None, 0
    for windows, acceptance, thinning in _ATTEMPTS:
        tuning = tuning._replace(target_acceptance=acceptance)
        if posterior is not None:
            tuning = _rewhitened(tuning, posterior.positions)
        for window, length in enumerate(windows, start=1):
            warm = run("Warming up", draws=length, adapt=True)
            last, gradients = warm.positions[:, -1], gradients + int(warm.gradients.sum())
            tuning = tuning._replace(step_size=float(np.median(warm.step_size)))
            if window < len(windows):
                tuning = _rewhitened(tuning, warm.positions[:, length // 5 :])
        kept = run("Sampling", draws=draws, thinning=thinning)
        last, gradients = kept.positions[:, -1], gradients + int(kept.gradients.sum())
        posterior = _judged(kept, quantities, thinning, gradients)
        if posterior.converged or chains * draws < diagnostics.LEAST_ESS:
            break
    assert posterior is not None
    return posterior


def _stacked(stretches: list[Stretch]) -> Stretch:
    return Stretch(*map(np.array, zip(*stretches, strict=True)))


def _square_root(covariance: Float[np.ndarray, "parameter parameter"]) -> np.ndarray:
    # By way of the correlations, since the scales can differ by many orders of magnitude.
    scale = np.sqrt(np.diagonal(covariance))
    values, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    return scale[:, None] * vectors * np.sqrt(np.maximum(values, 1e-14))


def _rewhitened(tuning: Tuning, positions: Positions) -> Tuning:
    """Whiten by the draws, shrunk towards the present whitening as far as they are consistent with it."""
    flat = positions.reshape(-1, len(tuning.centre))
    centre = flat.mean(0)
    z = np.linalg.solve(tuning.factor, (flat - centre).T)
    found = z @ z.T / len(flat)
    scale = np.sqrt(np.diagonal(found) + 5 / len(flat))
    correlation = found / np.outer(scale, scale) * (1 - np.eye(len(z)))
    noise = 3 * len(z) * (len(z) - 1) / len(flat)  # Draws from warm-up are worth about a third each.
    trust = np.clip(1 - noise / max(np.sum(correlation**2), 1e-12), 0, 0.995)
    shrunk = (trust * correlation + np.eye(len(z))) * np.outer(scale, scale)
    return tuning._replace(centre=centre, factor=tuning.factor @ np.linalg.cholesky(shrunk))


def _judged(kept: Stretch, quantities: Quantities, thinning: int, gradients: int) -> Posterior:
    values = {name: np.asarray(draws, float) for name, draws in quantities(kept.positions).items()}
    mixing = {name: found for name, draws in values.items() if (found := diagnostics.mixing(draws))}
    divergences = int(kept.divergences.sum())
    problem = diagnostics.shortfall(mixing, divergences / (kept.log_density.size * thinning))
    if (kept.positions == kept.positions[:, :1]).all():
        problem = "no chain could leave its starting point"
    return Posterior(
        kept.positions, kept.log_density, kept.diverging, values, mixing, problem, divergences, thinning, gradients
    )
