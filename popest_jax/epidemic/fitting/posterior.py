"""The posterior of the parameters under the filter's likelihood, by importance sampling.

Each parameter is its prior's quantile function of one standard normal coordinate. Priors are then data, so
one compiled program serves them all, and many series can run under `vmap`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.special import gammaln

from popest_jax.epidemic.fitting.parameters import Parameters
from popest_jax.epidemic.fitting.quantile_tables import NORMAL_GRID, log_quantiles
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.models.base import Named
from popest_jax.epidemic.models.stages import first_growth
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.solvers import filtering, importance
from popest_jax.epidemic.solvers.filtering import Course
from popest_jax.epidemic.solvers.state_space import System
from popest_jax.errors import EstimationError
from popest_jax.runtime import batch_size

REPEATS = 4  # Each draw of the parameters gives this many of the state and of the future.

_ROUNDS = 128
_EFFECTIVE_SHARE = 0.14  # Of the draws asked for.
_MOST_EFFECTIVE = 5000
_MOST_DRAWS = 8192
_LEAST_FOR_ACCELERATOR = 64
_LARGEST_BATCH = 1024


class Problem(NamedTuple):
    """All that the sampler needs. `system` and `free` decide the program, and the rest are its arguments."""

    system: System
    free: tuple[str, ...]
    arrays: "_Arrays"


class _Arrays(NamedTuple):
    quantiles: Float[ArrayLike, "coordinate knot"]
    fixed: Mapping[str, ArrayLike]
    course: Course
    r0_range: Float[ArrayLike, " 2"]
    removals: Float[ArrayLike, " 2"] | None


class Draws(NamedTuple):
    """Equally weighted draws, and what the weights that they came from say.

    Attributes:
        normals: the standard normal coordinates behind `values`.
        log_evidence: of the counts, without their factorials.
    """

    values: dict[str, Float[np.ndarray, " draw"]]
    normals: Float[np.ndarray, "coordinate draw"]
    effective: float
    log_evidence: float
    evaluations: int


def known_values(parameters: Parameters, reporting: Reporting, options: Options) -> dict[str, float]:
    """The filter's parameters that are not estimated."""
    population = reporting.series.population
    usual = {
        "reporting": 1.0,
        "cv": 0.0,
        "lateness": 1.0,
        "introductions": 1.0,
        "timescale": parameters.timescale,
    }
    usual |= {"randomness": float(options.calibration)} | ({"size": population} if population else {})
    return usual | reporting.constants | dict(parameters.fixed)


def pose(parameters: Parameters, reporting: Reporting, options: Options) -> Problem:
    times, removals = reporting.series.times, None
    if times is not None and (infectious := times.periods.sum() + times.censored.sum()) > 0:
        removals = np.array([len(times.periods), infectious])
    priors = {name: stated for name, stated in parameters.priors.items() if stated}
    known = known_values(parameters, reporting, options)
    fixed = {name: np.float64(value) for name, value in known.items() if name not in priors}
    quantiles = np.array([log_quantiles(stated) for stated in priors.values()])
    arrays = _Arrays(quantiles, fixed, reporting.past(), np.array(parameters.r0_range), removals)
    return Problem(reporting.system, tuple(priors), arrays)


def values_at(problem: Problem, normals: Float[ArrayLike, "coordinate draw"], xp: ModuleType = np) -> dict:
    """The filter's parameters at these standard normal coordinates."""
    (system, free, arrays), model = problem, problem.system.dynamics
    places = xp.clip(
        (normals - NORMAL_GRID[0]) / (NORMAL_GRID[1] - NORMAL_GRID[0]), 0, len(NORMAL_GRID) - 1.001
    )
    below, above = (xp.take_along_axis(arrays.quantiles, places.astype(int) + k, 1) for k in (0, 1))
    p = dict(zip(free, xp.exp(below + places % 1 * (above - below)), strict=True))
    p |= {name: value + 0 * places[0] for name, value in arrays.fixed.items()}
    if "N" in p:
        p["size"] = p.pop("N") / p["reporting"]
    if "R0" in p:
        p["beta"] = p.pop("R0") / model.basic_reproduction(p | {"beta": 1.0, "rho": 0 * places[0]})
    if "level" in p:
        # The first counts show the level of reports, whatever the size of the population behind them.
        earlier = xp.exp(xp.minimum(first_growth(model, p | {"rho": 0 * places[0]}) * p["lag"], 10))
        p["rho"] = (
            p.pop("level") * earlier / (p["size"] * p["reporting"] * (1 if system.prevalence else p["beta"]))
        )
    return p


def log_likelihood(problem: Problem, p: Named) -> Float[Array, " draw"]:
    """Of the counts and of any infectious periods. Minus infinity outside the parameters' joint range."""
    system, _, arrays = problem
    total = filtering.log_likelihood(system, p, arrays.course)
    if arrays.removals is not None:
        (ended, infectious), rate = jnp.asarray(arrays.removals), system.dynamics.removal_rate(p)
        total += ended * jnp.log(rate) - rate * infectious
    (low, high), r0 = jnp.asarray(arrays.r0_range), system.dynamics.basic_reproduction(p)
    return jnp.where((p["rho"] <= 1) & (r0 >= low * (1 - 1e-9)) & (r0 < high), total, -jnp.inf)


@partial(jax.jit, static_argnums=(0, 1))
def sample_one(
    system: System, free: tuple[str, ...], arrays: _Arrays, shocks: Array, wanted: Array
) -> importance.Sample:
    problem = Problem(system, free, arrays)
    curved = tuple(index for index, name in enumerate(free) if not index or name in ("R0", "beta"))
    return importance.sample(
        lambda normals: log_likelihood(problem, values_at(problem, normals, jnp)), shocks, wanted, curved
    )


@partial(jax.jit, static_argnums=(0, 1))
def sample_batch(
    system: System, free: tuple[str, ...], arrays: _Arrays, shocks: Array, wanted: Array
) -> importance.Sample:
    """`sample_one` for series stacked on a first axis, as one program with no return to the host."""
    return jax.vmap(lambda one: sample_one(system, free, one, shocks, wanted))(arrays)


def sampling_arguments(problem: Problem, options: Options) -> tuple[np.ndarray, np.float64]:
    """The sampler's randomness and its goal. They are the same for every series of a run."""
    wanted = min(_EFFECTIVE_SHARE * options.chains * options.draws, _MOST_EFFECTIVE)
    shocks = importance.shocks_for(np.random.default_rng(options.seed), _ROUNDS, len(problem.free))
    return shocks, np.float64(max(wanted, min(560, options.chains * options.draws)))


def sample(problem: Problem, options: Options) -> importance.Sample:
    return jax.device_get(sample_one(*problem, *sampling_arguments(problem, options)))


def sample_together(problems: Sequence[Problem], options: Options, batch: int) -> list[importance.Sample]:
    """What `sample` gives for each, from batches of the problems that share a program."""
    kinds: dict[object, list[int]] = {}
    for index, (system, free, arrays) in enumerate(problems):
        leaves, structure = jax.tree.flatten(arrays)
        kinds.setdefault((system, free, structure, *map(np.shape, leaves)), []).append(index)
    found = {}
    for members in kinds.values():
        first, size = problems[members[0]], min(batch, len(members))
        for start in range(0, len(members), size):
            chosen = np.resize(members[start : start + size], size)  # Repeats fill the last batch.
            arrays = jax.tree.map(
                lambda *parts: np.stack(parts), *(problems[index].arrays for index in chosen)
            )
            samples = jax.device_get(sample_batch(*first[:2], arrays, *sampling_arguments(first, options)))
            most = samples.rounds.max()
            for place, index in enumerate(chosen):
                points, log_weights = (np.array(part[place, :most]) for part in samples[:2])
                found[index] = importance.Sample(points, log_weights, samples.rounds[place])
    return [found[index] for index in range(len(problems))]


def sample_on_accelerator(
    fits: Mapping[str, tuple[Parameters, Reporting, Options]],
) -> dict[str, importance.Sample]:
    """The samples of many fits, if there is an accelerator and they are enough to fill it. Otherwise none."""
    chosen = {name: fit for name, fit in fits.items() if fit[0].by_filter and fit[2].accelerator}
    if len(chosen) < _LEAST_FOR_ACCELERATOR:
        return {}
    problems, options = [pose(*fit) for fit in chosen.values()], next(iter(chosen.values()))[2]
    largest = max(_ROUNDS * (len(free) + 1) + 30 * len(system.rows) ** 2 for system, free, _ in problems)
    with jax.default_device(options.accelerator):
        batch = batch_size(16 * importance.BATCH * largest, _LARGEST_BATCH)
        return dict(zip(chosen, sample_together(problems, options, batch), strict=True))


def resample(problem: Problem, found: importance.Sample, options: Options) -> Draws:
    """Systematic resampling, to a whole number of batches."""
    points, log_weights = (np.asarray(part)[: int(found.rounds)] for part in found[:2])
    weights, evidence = map(np.asarray, importance.pooled_weights(log_weights, np))
    if not weights.sum() > 0:
        raise EstimationError(
            "The model gives these data no probability anywhere that was tried. Check --fix and --prior."
        )
    batches = -(-min(options.chains * options.draws // REPEATS, _MOST_DRAWS) // importance.BATCH)
    count, generator = importance.BATCH * max(batches, 4), np.random.default_rng([options.seed, 4])
    steps = np.cumsum(weights) / weights.sum()
    chosen = generator.permutation(np.searchsorted(steps, (np.arange(count) + 0.5) / count))
    normals = points.swapaxes(0, 1).reshape(len(problem.free), -1)[:, chosen]
    effective = min(count**2 / np.sum(np.bincount(chosen) ** 2), weights.sum())
    return Draws(values_at(problem, normals), normals, float(effective), float(evidence), weights.size)


def log_factorials(course: Course) -> Float[np.ndarray, "interval stream"]:
    """What the filter's log densities leave out."""
    used = int(course.used)
    return gammaln(np.asarray(course.track.counts)[:used] + 1) * np.asarray(course.track.observed)[:used]
