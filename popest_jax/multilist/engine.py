"""Serves requests for fits: sorts them into batches, and spreads those over the cores."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from popest_jax.multilist import cost
from popest_jax.multilist.batch import Batch, fit_batch
from popest_jax.multilist.fits import Fits, Request
from popest_jax.multilist.problem import Problem
from popest_jax.runtime import core_count, thread_map


def serve(requests: Sequence[Request]) -> list[Fits]:
    """Answer every request. Those that share a problem are fitted together."""
    kinds: dict[tuple[Problem, int, bool, bool], list[int]] = defaultdict(list)
    for position, request in enumerate(requests):
        is_scored = request.probes is not None
        wanted = request.masks if request.probes is None else request.masks | request.probes
        width = cost.width_for(request.problem, int(wanted.sum(axis=1).max()), is_scored)
        kinds[request.problem, width, is_scored, request.detailed].append(position)
    batches = {
        key: _batches(*key[:2], [requests[at] for at in positions]) for key, positions in kinds.items()
    }
    flat = [batch for group in batches.values() for batch in group]
    in_parallel = len(flat) > 1 and not any(cost.fills_memory(*key[:2]) for key in kinds)
    fitted = iter(list((thread_map if in_parallel else map)(fit_batch, flat)))
    answers: list[Any] = [None] * len(requests)
    for key, positions in kinds.items():
        fits, start = Fits.joined([next(fitted) for _ in batches[key]]), 0
        for position in positions:
            stop = start + len(requests[position].masks)
            answers[position], start = fits.take(slice(start, stop)), stop
    return answers


def _batches(problem: Problem, width: int, requests: list[Request]) -> list[Batch]:
    ends = np.cumsum([0, *(len(request.masks) for request in requests)])
    lanes, capacity = cost.batch_shape(problem, width)
    # As few batches as will do, but a like number for each core while each can fill its lanes.
    count = -(-ends[-1] // capacity)
    count = max(count, min(-(-count // core_count()) * core_count(), ends[-1] // lanes))

    def between(start: int, stop: int) -> Batch:
        within = range(np.searchsorted(ends, start, "right") - 1, np.searchsorted(ends, stop))
        return Batch(
            width, [requests[at].take(slice(max(start - ends[at], 0), stop - ends[at])) for at in within]
        )

    return [between(*edges) for edges in pairwise(np.linspace(0, ends[-1], count + 1).round().astype(int))]
