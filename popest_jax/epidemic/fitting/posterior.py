"""The posterior of the parameters under the filter's likelihood, by importance sampling.

Each parameter is its prior's quantile function of one standard normal coordinate. Priors are then data, so
one compiled program serves them all, and many series can run under `vmap`.
"""

import dataclasses
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int
from scipy.special import gammaln

from popest_jax.epidemic.fitting.parameters import Parameters
from popest_jax.epidemic.fitting.quantile_tables import NORMAL_GRID, log_quantiles
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.models.base import Named
from popest_jax.epidemic.models.stages import first_growth
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.solvers import filtering, importance
from popest_jax.epidemic.solvers.filtering import Course
from popest_jax.epidemic.solvers.state_space import Either, System
from popest_jax.inference.diagnostics import LEAST_ESS

REPEATS = 4  # Each draw of the parameters gives this many of the state and of the future.

ROUNDS = (128, 512)  # Whose draws are kept: at first, and if those are too uneven.
_EFFECTIVE_SHARE = 0.14  # Of the draws asked for.
_MOST_EFFECTIVE = 5000
_MOST_DRAWS = 8192


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """All that the sampler needs. `system` and the names of the `free` parameters decide the program.

    Attributes:
        quantiles: each free parameter's prior, as `log_quantiles` gives it.
        removals: how many infectious periods ended, and the total time seen infectious.
    """

    system: System = dataclasses.field(metadata={"static": True})
    free: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    quantiles: Float[ArrayLike, "coordinate knot"]
    fixed: Mapping[str, ArrayLike]
    course: Course
    r0_range: Float[ArrayLike, " 2"]
    removals: Float[ArrayLike, " 2"] | None


class Randomness(NamedTuple):
    """The sampler's shocks, the effective size wanted, and the shuffled quantiles at which to resample.

    They are the same for every series of a run.
    """

    shocks: Float[np.ndarray, "round coordinate draw"]
    wanted: np.float64
    places: Float[np.ndarray, " draw"]


class Draws(NamedTuple):
    """Equally weighted draws of the standard normal coordinates, and what their weights said.

    Attributes:
        log_evidence: of the counts, without their factorials.
    """

    normals: Float[Either, "coordinate draw"]
    effective: Float[Either, ""]
    log_evidence: Float[Either, ""]
    rounds: Int[Either, ""]

    def fall_short(self, random: Randomness) -> bool:
        """Whether keeping more rounds could mend these draws."""
        return bool(0 < self.effective < min(LEAST_ESS, 0.75 * random.wanted))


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
    """The series and the priors, as the sampler takes them."""
    times, removals = reporting.series.times, None
    if times is not None and (infectious := times.periods.sum() + times.censored.sum()) > 0:
        removals = np.array([len(times.periods), infectious])
    priors = {name: stated for name, stated in parameters.priors.items() if stated}
    known = known_values(parameters, reporting, options)
    fixed = {name: np.float64(value) for name, value in known.items() if name not in priors}
    quantiles = np.array([log_quantiles(stated) for stated in priors.values()])
    r0_range = np.array(parameters.r0_range)
    return Problem(reporting.system, tuple(priors), quantiles, fixed, reporting.past(), r0_range, removals)


def values_at(problem: Problem, normals: Float[ArrayLike, "coordinate draw"], xp: ModuleType = np) -> dict:
    """The filter's parameters at these standard normal coordinates."""
    system, model = problem.system, problem.system.dynamics
    places = xp.clip(
        (normals - NORMAL_GRID[0]) / (NORMAL_GRID[1] - NORMAL_GRID[0]), 0, len(NORMAL_GRID) - 1.001
    )
    below, above = (xp.take_along_axis(problem.quantiles, places.astype(int) + k, 1) for k in (0, 1))
    p = dict(zip(problem.free, xp.exp(below + places % 1 * (above - below)), strict=True))
    p |= {name: value + 0 * places[0] for name, value in problem.fixed.items()}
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
    system = problem.system
    total = filtering.log_likelihood(system, p, problem.course)
    if problem.removals is not None:
        (ended, infectious), rate = jnp.asarray(problem.removals), system.dynamics.removal_rate(p)
        total += ended * jnp.log(rate) - rate * infectious
    (low, high), r0 = jnp.asarray(problem.r0_range), system.dynamics.basic_reproduction(p)
    return jnp.where((p["rho"] <= 1) & (r0 >= low * (1 - 1e-9)) & (r0 < high), total, -jnp.inf)


def randomness(problem: Problem, options: Options, rounds: int = ROUNDS[0]) -> Randomness:
    """For as many draws as the options ask, in whole batches."""
    asked = options.chains * options.draws
    wanted = max(min(_EFFECTIVE_SHARE * asked, _MOST_EFFECTIVE), min(560, asked))
    count = importance.BATCH * max(-(-min(asked // REPEATS, _MOST_DRAWS) // importance.BATCH), 4)
    places = (np.random.default_rng([options.seed, 4]).permutation(count) + 0.5) / count
    return Randomness(
        importance.shocks_for(options.seed, rounds, len(problem.free)), np.float64(wanted), places
    )


@jax.jit
def sample(problem: Problem, random: Randomness) -> importance.Sample:
    """Weighted draws of the standard normal coordinates."""
    names = [name.partition(" ")[0] for name in problem.free]
    return importance.sample(
        lambda normals: log_likelihood(problem, values_at(problem, normals, jnp)),
        jnp.asarray(random.shocks),
        jnp.asarray(random.wanted),
        curved=tuple(index for index, name in enumerate(names) if not index or name in ("R0", "beta")),
        scales=tuple(index for index, name in enumerate(names) if name in ("cv", "drift")),
    )


def resample(found: importance.Sample, random: Randomness, xp: ModuleType = np) -> Draws:
    """Systematic resampling. No draw is effective if none had any weight."""
    weights, evidence = importance.pooled_weights(found.log_weights, xp)
    steps, count = xp.cumsum(weights) / (xp.sum(weights) + 1e-300), len(random.places)
    chosen = xp.minimum(xp.searchsorted(steps, random.places), weights.size - 1)
    copies = xp.diff(xp.floor(count * steps + 0.5), prepend=0)
    effective = xp.minimum(count**2 / (xp.sum(copies**2) + 1e-9), xp.sum(weights))
    normals = found.points[chosen // importance.BATCH, :, chosen % importance.BATCH].T
    return Draws(normals, effective, evidence, found.rounds)


def log_factorials(course: Course) -> Float[np.ndarray, "interval stream"]:
    """What the filter's log densities leave out."""
    used = int(course.used)
    return gammaln(np.asarray(course.track.counts)[:used] + 1) * np.asarray(course.track.observed)[:used]
