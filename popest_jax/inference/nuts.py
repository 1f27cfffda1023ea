"""The one NUTS driver: whiten by Laplace's approximation, adapt, sample, check, and retry if need be."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from popest_jax.errors import ConvergenceError
from popest_jax.inference import diagnostics
from popest_jax.inference.chain import LogDensity, Stretch, Tuning, run_chains, traced
from popest_jax.inference.laplace import Laplace, laplace
from popest_jax.inference.matrices import floored_eigh
from popest_jax.inference.mixture import resembling
from popest_jax.options import CHAINS, DRAWS, SEED
from popest_jax.progress import progress
from popest_jax.results import Estimate, Result
from popest_jax.runtime import platform, thread_map

Positions = Float[np.ndarray, "chain draw parameter"]
Quantities = Callable[[Positions], Mapping[str, diagnostics.Chains]]

_GOOD_JUMP_RATE = 0.5


class _Attempt(NamedTuple):
    """`windows` are those of warm-up. `longest_period` is the most draws to each NUTS transition."""

    windows: tuple[int, ...]
    acceptance: float
    thinning: int
    longest_period: int


_ATTEMPTS = (
    _Attempt((60, 60), 0.8, 1, 8),
    _Attempt((150, 100), 0.92, 2, 4),
    _Attempt((300, 200), 0.97, 4, 1),
    _Attempt((500, 300), 0.99, 8, 1),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Posterior:
    """Draws of unconstrained `positions` and named `values`. `problem` is None if they converged."""

    positions: Positions
    log_density: diagnostics.Chains
    diverging: np.ndarray
    energy: diagnostics.Chains
    values: Mapping[str, diagnostics.Chains]
    mixing: Mapping[str, diagnostics.Mixing]
    problem: str | None
    transitions: int
    divergences: int
    thinning: int
    gradients: int

    @property
    def converged(self) -> bool:
        """Whether R-hat, the effective sample size and the divergences all pass."""
        return self.problem is None

    def estimates(self, level: float) -> dict[str, Estimate]:
        """Each value's median and central interval, with its mean, bulk ESS and R-hat."""
        return {
            name: diagnostics.summarise(draws, level, self.mixing.get(name))
            for name, draws in self.values.items()
        }

    def draws(self) -> dict[str, np.ndarray]:
        """For `Result.posterior`."""
        stats = {"diverging": self.diverging, "lp": self.log_density, "energy": self.energy}
        return {**self.values, **{f"sample_stats/{name}": values for name, values in stats.items()}}

    def details(self) -> dict[str, Any]:
        """For `Result.details`."""
        chains, draws = self.log_density.shape
        facts = {
            "nuts_transitions": self.transitions,
            "divergences": self.divergences,
            "thinning": self.thinning,
            "gradients": self.gradients,
        }
        return {"sampler": {"chains": chains, "draws": draws, **facts}}

    def notes(self) -> list[str]:
        """For `Result.notes`."""
        if not self.divergences:
            return []
        return [
            f"{self.divergences:,} of {self.transitions:,} transitions diverged, so far tails are less exact."
        ]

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
    peaks: Sequence[Laplace] = (),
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
        peaks: the known modes of a density with few parameters. Given these, chains also try independent
            jumps, from a mixture that is refined during warm-up, and so cross the valleys that NUTS cannot.
        parallel: whether chains share the cores. Turn it off inside `thread_map`. It changes no draw.
    """
    data = jax.device_put(data)
    if covariance is None:
        start, covariance, *_ = laplace(log_density, data, start)
    centre = np.asarray(start, float)
    tuning = Tuning(centre, _square_root(np.asarray(covariance, float)), len(centre) ** -0.25, 0.8)
    sampler = _Chains(
        partial(run_chains, log_density, data),
        tuning._replace(jumps=resembling(peaks) if peaks else None),
        peaks,
        np.tile(centre, (chains, 1)),
        np.random.default_rng(seed).spawn(chains),
        parallel,
    )
    posterior = None
    for attempt in _ATTEMPTS:
        unmixed = posterior is not None and diagnostics.shortfall(posterior.mixing, 0.0) is not None
        if posterior is not None:
            sampler.learn_from(posterior, attempt.acceptance)
        rate = sampler.warm_up(attempt.windows)
        # Where most jumps are taken they give a fresh draw for far less work than NUTS.
        period = min(8 if rate > _GOOD_JUMP_RATE else 3 if rate > 0.3 else 1, attempt.longest_period)
        thinning = attempt.thinning if unmixed else 1
        kept = sampler.run("Sampling", period, draws=draws, thinning=thinning)
        posterior = judged(kept, quantities, thinning, sampler.gradients)
        if posterior.converged or chains * draws < diagnostics.LEAST_ESS:
            break
    assert posterior is not None
    return posterior


@dataclasses.dataclass
class _Chains:
    """The chains between stretches: where each stands, their tuning, and the draws that it came from."""

    run_some: Callable[..., Stretch]
    tuning: Tuning
    peaks: Sequence[Laplace]
    last: Float[np.ndarray, "chain parameter"]
    generators: Sequence[np.random.Generator]
    parallel: bool
    gradients: int = 0
    seen: list[Positions] = dataclasses.field(default_factory=list)

    def run(self, label: str, period: int = 1, **options: Any) -> Stretch:
        """A stretch of every chain: on an accelerator under one `vmap`, and on a CPU each on a core."""
        tuning, chains = self.tuning._replace(period=period), len(self.last)
        batches = [slice(k, k + 1) for k in range(chains)] if platform() == "cpu" else [slice(chains)]

        def run(batch: slice) -> Stretch:
            return self.run_some(tuning, self.last[batch], self.generators[batch], **options)

        if self.parallel:
            with progress(label, len(batches)) as advance:
                stretches = [(done, advance(1))[0] for done in thread_map(run, batches)]
        else:
            stretches = [run(batch) for batch in batches]
        found = Stretch(*map(np.concatenate, zip(*stretches, strict=True)))
        self.last, self.gradients = found.positions[:, -1], self.gradients + int(found.gradients.sum())
        return found

    def warm_up(self, windows: Sequence[int]) -> float:
        """Tune over windows of these lengths, and return the share of jumps that were last taken."""
        rate = 0.0
        for window, length in enumerate(windows, start=1):
            warm = self.run("Warming up", draws=length, adapt=True)
            self._refit_jumps(warm.positions[:, length // 8 :])
            self.tuning = self.tuning._replace(step_size=float(np.median(warm.step_size)))
            if window < len(windows):
                self.tuning = _rewhitened(self.tuning, np.concatenate(self.seen, axis=1))
            rate = warm.jump_rate.mean()
        # A mixture that fits badly needs more draws to learn from, and its own jumps are the cheapest.
        for _ in range(2):
            if self.peaks and rate <= _GOOD_JUMP_RATE:
                warm = self.run("Warming up", 16, draws=300)
                self._refit_jumps(warm.positions)
                rate = warm.jump_rate.mean()
        return rate

    def learn_from(self, failed: Posterior, acceptance: float) -> None:
        self.seen = []
        self._refit_jumps(failed.positions)
        self.tuning = _rewhitened(self.tuning, failed.positions)
        # Shorter steps cure divergences, and only slow a chain that has none.
        if failed.divergences > diagnostics.MOST_DIVERGENT_SHARE / 2 * failed.transitions:
            self.tuning = self.tuning._replace(target_acceptance=acceptance)

    def _refit_jumps(self, positions: Positions) -> None:
        self.seen.append(positions)
        if self.peaks:
            flat = np.concatenate(self.seen, axis=1).reshape(-1, positions.shape[-1])
            self.tuning = self.tuning._replace(jumps=resembling(self.peaks, flat))


def compiler(log_density: LogDensity, data: Any, size: int) -> Callable[[], Any]:
    """What compiles a later `sample` with `peaks`, for a thread to call beside the search for them.

    The tracing is done here. Threads that trace at once share inner functions by chance, so their programs
    would differ from run to run and miss the cache.
    """
    jumps = resembling([Laplace(np.zeros(size), np.eye(size), True, 0.0, np.eye(size))])
    tuning = Tuning(np.zeros(size), np.eye(size), 1.0, 0.8, jumps)
    return traced(log_density, data, tuning).lower().compile


def _square_root(covariance: Float[np.ndarray, "parameter parameter"]) -> np.ndarray:
    # By way of the correlations, since the scales can differ by many orders of magnitude.
    scale = np.sqrt(np.diagonal(covariance))
    values, vectors = floored_eigh(covariance / np.outer(scale, scale), 1e-14)
    return scale[:, None] * vectors * np.sqrt(values)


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


def judged(kept: Stretch, quantities: Quantities, thinning: int, gradients: int) -> Posterior:
    """The draws of all chains, with the diagnostics of their `quantities`."""
    values = {name: np.asarray(draws, float) for name, draws in quantities(kept.positions).items()}
    mixing = {name: found for name, draws in values.items() if (found := diagnostics.mixing(draws))}
    transitions, divergences = int(kept.transitions.sum()), int(kept.divergences.sum())
    problem = diagnostics.shortfall(mixing, divergences / transitions)
    if (kept.positions == kept.positions[:, :1]).all():
        problem = "no chain could leave its starting point"
    return Posterior(
        kept.positions,
        kept.log_density,
        kept.diverging,
        kept.energy,
        values,
        mixing,
        problem,
        transitions,
        divergences,
        thinning,
        gradients,
    )
