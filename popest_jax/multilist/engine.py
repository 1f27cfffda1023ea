"""Serves requests for fits: sorts them into batches, and spreads those over the cores."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from popest_jax.multilist import cost
from popest_jax.multilist.batch import Batch, fit_batch
from popest_jax.multilist.fits import Fits, Request
from popest_jax.multilist.problem import Problem
from popest_jax.runtime import core_count, thread_map


def serve(requests: Sequence[Request]) -> list[Fits]:
    """Answer every request. Those that share a problem are fitted together."""
    kinds: dict[tuple[Problem, int, bool], list[int]] = defaultdict(list)
    full_width = functools.cache(cost.full_width)
    for position, request in enumerate(requests):
        if (width := full_width(request.problem)) is None:
            wanted = request.masks if request.probes is None else request.masks | request.probes
            width = cost.width_for(wanted.sum(axis=1).max())
        kinds[request.problem, width, request.probes is not None].append(position)
    batches = {key: _batches(*key, [requests[at] for at in positions]) for key, positions in kinds.items()}
    flat = [batch for group in batches.values() for batch in group]
    in_parallel = len(flat) > 1 and not any(cost.fills_memory(problem, width) for problem, width, _ in kinds)
    fitted = iter(list((thread_map if in_parallel else map)(fit_batch, flat)))
    answers: list[Any] = [None] * len(requests)
    for key, positions in kinds.items():
        fits, start = Fits.joined([next(fitted) for _ in batches[key]]), 0
        for position in positions:
            stop = start + len(requests[position].masks)
            answers[position], start = fits.take(slice(start, stop)), stop
    return answers


def _batches(problem: Problem, width: int, scored: bool, requests: list[Request]) -> list[Batch]:
    tallies = [request.tally for request in requests for _ in range(len(request.masks))]
    masks = np.concatenate([request.masks for request in requests])
    starts = np.concatenate([request.starts for request in requests])
    probes = np.concatenate([ask.masks if ask.probes is None else ask.probes for ask in requests])
    held = np.concatenate([ask.masks & False if ask.held is None else ask.held for ask in requests])
    lanes, capacity = cost.batch_shape(problem, width)
    # As few batches as will do, but a like number for each core while each can fill its lanes.
    count = -(-len(masks) // capacity)
    count = max(count, min(-(-count // core_count()) * core_count(), len(masks) // lanes))
    edges = np.linspace(0, len(masks), count + 1).round().astype(int)
    parts = map(slice, edges[:-1], edges[1:])
    return [
        Batch(problem, width, scored, tallies[at], masks[at], starts[at], probes[at], held[at])
        for at in parts
    ]
