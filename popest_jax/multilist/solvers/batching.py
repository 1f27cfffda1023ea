"""Sorts requests for fits into batches of a few fixed shapes, and shares those among the cores.

Costs are guessed from shapes. Nothing here is timed, so results never depend on load.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from popest_jax.multilist.solvers.chain.kernel import ChainKernel
from popest_jax.multilist.solvers.kernels import operations
from popest_jax.multilist.solvers.maximum_likelihood import Fits, Models, fit_batch
from popest_jax.multilist.solvers.model_space import ModelSpace
from popest_jax.runtime import batch_size, core_count, padded_size, platform, thread_map

Rows = TypeVar("Rows", bound=tuple)

_EVALUATIONS_PER_FIT = 4
_NARROW_CHAIN = 24
_NARROW_LOGLINEAR = 16
_FILLS_MEMORY = 3e7


class Request(NamedTuple):
    """Models to fit, and whether their terms' scores and their information are wanted."""

    space: ModelSpace
    models: Models
    is_scored: bool = False
    is_detailed: bool = False


def joined(parts: Sequence[Rows]) -> Rows:
    """Named tuples of arrays, as one with all their rows."""
    return parts[0] if len(parts) == 1 else type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def _split(rows: Rows, edges: Sequence[int]) -> list[Rows]:
    return [type(rows)(*(part[start:stop] for part in rows)) for start, stop in pairwise(edges)]


def serve(requests: Sequence[Request]) -> list[Fits]:
    """Answer every request. Those of one kind are fitted together."""
    kinds: dict[tuple[ModelSpace, int, bool, bool], dict[int, Models]] = defaultdict(dict)
    for at, (space, models, is_scored, is_detailed) in enumerate(requests):
        width = width_for(space, int((models.masks | models.probes).sum(axis=1).max()), is_scored)
        kinds[space, width, is_scored, is_detailed][at] = models
    batches = [_batches(joined(list(asked.values())), *kind) for kind, asked in kinds.items()]
    flat = [batch for group in batches for batch in group]
    in_parallel = len(flat) > 1 and all(_operations(*kind[:2]) <= _FILLS_MEMORY for kind in kinds)
    fitted, answers = iter(list((thread_map if in_parallel else map)(operator.call, flat))), {}
    for asked, group in zip(kinds.values(), batches, strict=True):
        edges = np.cumsum([0, *(len(models.masks) for models in asked.values())]).tolist()
        answers.update(zip(asked, _split(joined([next(fitted) for _ in group]), edges), strict=True))
    return [answers[at] for at in range(len(requests))]


def _batches(models: Models, space: ModelSpace, width: int, *wishes: bool) -> list[partial[Fits]]:
    """As few batches as will do, but a like number for each core while each can fill its lanes."""
    total, (lanes, capacity) = len(models.masks), batch_shape(space, width)
    count = -(-total // capacity)
    count = max(count, min(-(-count // core_count()) * core_count(), total // lanes))
    parts = _split(models, np.linspace(0, total, count + 1).round().astype(int).tolist())
    return [partial(fit_batch, space, (width, lanes, capacity), *wishes, part) for part in parts]


def width_for(space: ModelSpace, count: int, scored: bool = False) -> int:
    """The number of slots for fits with up to `count` parameters. Each width is a program to compile."""
    n_lists, total = len(space.model.lists), len(space.sets)
    # Room for every pair, so that models with and without a search share a program.
    usual = 1 + n_lists * (n_lists + 1) // 2 + int(space.is_heterogeneity.sum())
    # Classes take too many evaluations to afford that.
    full = usual if total <= usual and space.model.classes == 1 else padded_size(total)
    if full <= (32 if n_lists <= 5 else 24):
        return full
    if space.model.in_time:  # A slot costs the chain a solve.
        return padded_size(count, _NARROW_CHAIN if total > _NARROW_LOGLINEAR else _NARROW_LOGLINEAR)
    if count <= _NARROW_LOGLINEAR and not scored and n_lists <= 10:
        return _NARROW_LOGLINEAR
    # A slot costs a large log-linear model next to nothing.
    return full if full <= (64 if n_lists <= 10 else 256) else padded_size(count, _NARROW_LOGLINEAR)


def _operations(space: ModelSpace, width: int) -> float:
    return operations(space.kernel, width) + 3 * width**2 + 4 * len(space.patterns) * space.widest


def batch_shape(space: ModelSpace, width: int) -> tuple[int, int]:
    """How many fits run side by side, and how many one call takes."""
    if platform() == "cpu":
        lanes = 16 if space.model.is_linear and len(space.patterns) <= 256 and width <= 32 else 1
    else:
        lanes = batch_size(32 * _operations(space, width), 1024)
    job_bytes = 8 * (5 * len(space.patterns) + width**2)
    return lanes, max(lanes, batch_size(128 * job_bytes, max(256, 4 * lanes)))


def most_fits(space: ModelSpace) -> int:
    """How many fits a search may ask for at once."""
    most = 16 * batch_shape(space, _NARROW_LOGLINEAR)[1]
    return batch_size(100 * (len(space.patterns) + len(space.sets)), most)


def fit_seconds(space: ModelSpace) -> float:
    """A guess at one core's time for one fit, which takes a quarter of the terms that a search may add."""
    count = _operations(space, width_for(space, int(space.required.sum() + (~space.required).sum() // 4)))
    each = 3e-9 if count < 1e6 or space.model.in_time else 6e-9
    passes = np.size(space.kernel.graph.lengths) if isinstance(space.kernel, ChainKernel) else 1
    starts = 1 if space.model.classes == 1 else 25
    return starts * (4e-5 + _EVALUATIONS_PER_FIT * passes * count * each)
