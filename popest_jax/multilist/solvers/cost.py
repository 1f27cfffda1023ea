"""What a fit costs, and so the shapes of its batches. Nothing here is timed: results never depend on load."""

import numpy as np

from popest_jax.multilist.solvers.chain import ChainKernel
from popest_jax.multilist.solvers.plain import PlainKernel
from popest_jax.multilist.solvers.problem import Problem
from popest_jax.runtime import batch_size, padded_size, platform

_EVALUATIONS_PER_FIT = 4
_NARROW_CHAIN = 24
_NARROW_LOGLINEAR = 16

# In seconds of one core: how often the bar of a long bootstrap moves.
SECONDS_PER_BLOCK = 10


def width_for(problem: Problem, count: int, scored: bool = False) -> int:
    """The number of slots for fits with up to `count` parameters. Each width is a program to compile."""
    n_lists, total = len(problem.model.lists), len(problem.sets)
    # Room for every pair, so that models with and without a search share a program.
    usual = 1 + n_lists * (n_lists + 1) // 2 + int(problem.is_heterogeneity.sum())
    # Classes take too many evaluations to afford that.
    full = usual if total <= usual and problem.model.classes == 1 else padded_size(total)
    if full <= (32 if n_lists <= 5 else 24):
        return full
    if problem.model.in_time:  # A slot costs the chain a solve.
        return padded_size(count, _NARROW_CHAIN if total > _NARROW_LOGLINEAR else _NARROW_LOGLINEAR)
    if count <= _NARROW_LOGLINEAR and not scored and n_lists <= 10:
        return _NARROW_LOGLINEAR
    # A slot costs a large log-linear model next to nothing.
    return full if full <= (64 if n_lists <= 10 else 256) else padded_size(count, _NARROW_LOGLINEAR)


def scoring_width(problem: Problem, own: int, probes: int) -> int:
    """The width at which to score terms beside a model's own. A wider one needs fewer evaluations."""
    return width_for(problem, own + min(probes, max(own // 2, 6)), scored=True)


def _numbers(problem: Problem, width: int) -> float:
    """About how many numbers one evaluation works through."""
    kernel, cells = problem.kernel, len(problem.patterns)
    shared = 3 * width**2 + 4 * cells * problem.widest
    if isinstance(kernel, ChainKernel):
        return shared + 2 * cells * width * (len(kernel.graph.rule.nodes) + 2) * kernel.classes * (
            1 + kernel.directed
        )
    if isinstance(kernel, PlainKernel):
        return shared + cells * width * (cells**2 if problem.model.in_time else 4)
    return shared + 8 * cells * (1 + int(problem.is_heterogeneity.sum()))


def fills_memory(problem: Problem, width: int) -> bool:
    return _numbers(problem, width) > 3e7


def batch_shape(problem: Problem, width: int) -> tuple[int, int]:
    """How many fits run side by side, and how many one call takes."""
    if platform() == "cpu":
        is_tiny = problem.model.is_linear and len(problem.patterns) <= 256 and width <= 32
        lanes = 16 if is_tiny else 1
    else:
        lanes = batch_size(32 * _numbers(problem, width), 1024)
    job_bytes = 8 * (5 * len(problem.patterns) + width**2)
    return lanes, max(lanes, batch_size(128 * job_bytes, max(256, 4 * lanes)))


def fits_in_hand(problem: Problem) -> int:
    """How many fits a procedure may ask for at once."""
    return batch_size(
        100 * (len(problem.patterns) + len(problem.sets)), 16 * batch_shape(problem, _NARROW_LOGLINEAR)[1]
    )


def fit_seconds(problem: Problem, n_terms: int) -> float:
    """A guess at one core's time for one fit with this many terms beyond the required ones."""
    width = width_for(problem, int(problem.required.sum()) + n_terms)
    numbers = _numbers(problem, width)
    per_number = 3e-9 if numbers < 1e6 or problem.model.in_time else 6e-9
    passes = np.size(problem.kernel.graph.lengths) if isinstance(problem.kernel, ChainKernel) else 1
    starts = 1 if problem.model.classes == 1 else 25
    return starts * (4e-5 + _EVALUATIONS_PER_FIT * passes * numbers * per_number)
