"""What a fit costs, and so the shapes of its batches. Nothing here is timed: results never depend on load."""

import jax
import numpy as np

from popest_jax.multilist.chain import ChainKernel
from popest_jax.multilist.problem import Problem
from popest_jax.runtime import batch_size, padded_size

_NARROWEST = 16
_EVALUATIONS_PER_FIT = 5
# A CPU is fastest while all its lanes fit in its cache.
_CPU_CACHE_BYTES = 6 * 2**20


def full_width(problem: Problem) -> int | None:
    """The number of slots for all the problem's parameters, or None if each fit should carry only its own."""
    n_lists, count = len(problem.model.lists), len(problem.sets)
    # Room for every pair, so that models with and without a search share a program.
    usual = 1 + n_lists * (n_lists + 1) // 2 + int(problem.is_heterogeneity.sum())
    # A slot costs the chain a solve, and a large log-linear model next to nothing.
    for_chain, for_loglinear = 32 if n_lists <= 5 else 24, 64 if n_lists <= 10 else 256
    most = for_chain if problem.model.is_chain else for_loglinear
    width = usual if count <= usual <= most and n_lists <= 10 else padded_size(count)
    return width if width <= most else None


def width_for(count: int) -> int:
    return padded_size(int(count), _NARROWEST)


def _numbers(problem: Problem, width: int) -> float:
    """About how many numbers one evaluation works through."""
    kernel, cells = problem.kernel, len(problem.patterns)
    shared = 3 * width**2 + 4 * cells * problem.widest
    if isinstance(kernel, ChainKernel):
        return shared + 2 * cells * width * (len(kernel.rule.nodes) + 2) * kernel.classes * (
            1 + kernel.directed
        )
    return shared + 8 * cells * (1 + int(problem.is_heterogeneity.sum()))


def fills_memory(problem: Problem, width: int) -> bool:
    return _numbers(problem, width) > 3e7


def batch_shape(problem: Problem, width: int) -> tuple[int, int]:
    """How many fits run side by side, and how many one call takes."""
    lane_bytes = 8 * _numbers(problem, width)
    is_cpu = jax.default_backend() == "cpu"
    most = int(min(8 if problem.model.is_chain else 16, _CPU_CACHE_BYTES // lane_bytes)) if is_cpu else 1024
    lanes = batch_size(4 * lane_bytes, most)
    job_bytes = 8 * (5 * len(problem.patterns) + width**2)
    return lanes, max(lanes, batch_size(128 * job_bytes, max(256, 4 * lanes)))


def table_capacity(problem: Problem) -> int:
    """How many tables may be in hand at once."""
    return batch_size(400 * (len(problem.patterns) + len(problem.sets) ** 2 / 8), 512)


def fit_seconds(problem: Problem, n_terms: int) -> float:
    """A guess at one core's time for one fit with this many terms beyond the required ones."""
    width = full_width(problem) or width_for(problem.required.sum() + n_terms)
    numbers = _numbers(problem, width)
    per_number = 3e-9 if numbers < 1e6 else 1e-8 if problem.model.is_chain else 5e-9
    passes = np.size(problem.kernel.lengths) if isinstance(problem.kernel, ChainKernel) else 1
    starts = 1 if problem.model.classes == 1 else 100
    return starts * (4e-5 + _EVALUATIONS_PER_FIT * passes * numbers * per_number)
