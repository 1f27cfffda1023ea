"""Serves requests for fits: packs them into batches, climbs them on all cores, and judges the answers."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import gammaln

from popest_jax.inference.maximize import Evaluation, Settings
from popest_jax.inference.queue import maximize_many
from popest_jax.multilist import cost
from popest_jax.multilist.columns import NO_SET, Columns
from popest_jax.multilist.existence import have_estimates, support_of
from popest_jax.multilist.poisson import Counts
from popest_jax.multilist.problem import Kernel, Masks, Problem, Tally
from popest_jax.runtime import core_count, thread_map

PerModel = Float[np.ndarray, " model"]
PerParameter = Float[np.ndarray, "model parameter"]
PerCell = Float[np.ndarray, "model cell"]

# Stands for minus infinity: the estimate of a term that nobody has.
FLOOR = -100.0
# Past this standard error of log N, the likelihood is flat or still rising as N grows without end.
_LARGEST_ERROR = 10.0
_RIDGE = 1e-13


class Request(NamedTuple):
    """Models to fit to one table. The `probes` are terms outside a model whose scores are wanted.

    Parameters under `held` stay at their start.
    """

    problem: Problem
    tally: Tally
    masks: Masks
    starts: PerParameter
    probes: Masks | None = None
    held: Masks | None = None


class Fits(NamedTuple):
    """Fits of several models or, from `take(i)`, of one.

    Attributes:
        size: N, or infinity where the model has no estimate.
        filled: the counts, with each suppressed one at its fitted mean.
        score: of a term outside the model; NaN where it was not computed.
        weight: the information on each parameter, the others being known.
        precision: the same, the model's other parameters being estimated.
        information: among the parameters in `slots`.
    """

    mask: Masks
    params: PerParameter
    log_likelihood: PerModel
    n_parameters: Int[np.ndarray, " model"]
    exists: Bool[np.ndarray, " model"]
    converged: Bool[np.ndarray, " model"]
    size: PerModel
    observed: PerModel
    means: PerCell
    filled: PerCell
    score: PerParameter
    weight: PerParameter
    precision: PerParameter
    slots: Int[np.ndarray, "model slot"]
    information: Float[np.ndarray, "model slot slot"]

    def take(self, rows: Any) -> "Fits":
        return Fits(*[part[rows] for part in self])

    @property
    def valid(self) -> Bool[np.ndarray, " model"]:
        return self.exists & self.converged

    @property
    def unseen(self) -> PerModel:
        return self.means[..., 0]

    def criterion(self, name: str) -> PerModel:
        return self.penalty(name) * self.n_parameters - 2 * self.log_likelihood

    def penalty(self, criterion: str) -> Any:
        return 2.0 if criterion == "aic" else np.log(np.maximum(self.observed, 1))


class _Job(NamedTuple):
    columns: Columns
    counts: Counts
    free: Any
    lower: Any
    complete: Any


@functools.partial(jax.jit, static_argnames="lanes")
def _climb(kernel: Kernel, starts: Array, jobs: _Job, count: Array, lanes: int) -> tuple[Array, ...]:
    def objective(params: Array, job: _Job) -> Evaluation:
        scored = kernel.possible & (job.complete | (np.arange(len(kernel.patterns)) > 0))
        found = kernel.evaluate(params, job.columns, job.counts, scored)
        filled = (found.extra.slope + found.extra.means) * scored if job.counts.widest else None
        return found._replace(extra=(found.gradient, found.extra.means * kernel.possible, filled))

    ends = maximize_many(
        objective, lambda job: Settings(free=job.free, lower=job.lower), starts, jobs, count, lanes
    )
    return ends.params, ends.value, ends.converged, ends.evaluation.information, *ends.evaluation.extra


class _Batch(NamedTuple):
    problem: Problem
    width: int
    tallies: list[Tally]
    masks: Masks
    starts: PerParameter
    probes: Masks
    held: Masks
    scored: bool


def serve(requests: Sequence[Request]) -> list[Fits]:
    """Answer every request. Those that share a problem are fitted together."""
    kinds: dict[tuple[Problem, int, bool], list[int]] = defaultdict(list)
    full_width = functools.cache(cost.full_width)
    for position, request in enumerate(requests):
        problem, wanted = request.problem, request.masks
        if (width := full_width(problem)) is None:
            wanted = wanted if request.probes is None else wanted | request.probes
            width = cost.width_for(wanted.sum(axis=1).max())
        kinds[problem, width, request.probes is not None].append(position)
    batches = {key: _batches(*key, [requests[at] for at in positions]) for key, positions in kinds.items()}
    flat = [batch for group in batches.values() for batch in group]
    in_parallel = len(flat) > 1 and not any(cost.fills_memory(batch.problem, batch.width) for batch in flat)
    fitted = iter(list((thread_map if in_parallel else map)(_fit, flat)))
    answers: list[Any] = [None] * len(requests)
    for key, positions in kinds.items():
        parts = [next(fitted) for _ in batches[key]]
        fits, start = joined(parts), 0
        for position in positions:
            stop = start + len(requests[position].masks)
            answers[position], start = fits.take(slice(start, stop)), stop
    return answers


def joined(parts: Sequence[Fits]) -> Fits:
    return parts[0] if len(parts) == 1 else Fits(*map(np.concatenate, zip(*parts, strict=True)))


def _batches(problem: Problem, width: int, scored: bool, requests: list[Request]) -> list[_Batch]:
    tallies = [request.tally for request in requests for _ in range(len(request.masks))]
    masks = np.concatenate([request.masks for request in requests])
    starts = np.concatenate([request.starts for request in requests])
    probes = np.concatenate([request.probes for request in requests]) if scored else masks  # pyright: ignore
    held = np.concatenate([ask.masks & False if ask.held is None else ask.held for ask in requests])
    lanes, capacity = cost.batch_shape(problem, width)
    count = -(-len(masks) // capacity)
    count = max(count, min(-(-count // core_count()) * core_count(), len(masks) // lanes))
    edges = np.linspace(0, len(masks), count + 1).round().astype(int)
    parts = map(slice, edges[:-1], edges[1:])
    return [
        _Batch(problem, width, tallies[at], masks[at], starts[at], probes[at], held[at], scored)
        for at in parts
    ]


def _fit(batch: _Batch) -> Fits:
    problem, masks, count = batch.problem, batch.masks, len(batch.masks)
    supports = [support_of(problem, tally) for tally in batch.tallies]
    complete = np.array([tally.complete for tally in batch.tallies])
    exists = complete | have_estimates(problem, supports, masks)
    floored = masks & np.stack([support.empty for support in supports])
    # A model without an estimate is not climbed: with nothing free, it ends at once.
    free = masks & ~floored & ~batch.held & exists[:, None]
    starts = np.where(floored, FLOOR, np.where(masks, batch.starts, 0.0))
    low, span = (np.stack([getattr(tally, part) for tally in batch.tallies]) for part in ("low", "span"))

    # A model's own parameters come first, then its probes, then other terms and padding, all held at zero.
    n_parameters = masks.shape[1]
    rank = _padded(2 - masks - (masks | batch.probes), batch.width, 3)
    slots, rows = np.argsort(rank, axis=1, kind="stable")[:, : batch.width], np.arange(count)[:, None]
    lanes, capacity = cost.batch_shape(problem, batch.width)

    def packed(values: np.ndarray, padding: Any) -> np.ndarray:
        values = _padded(values, batch.width, padding)
        return _filled(values[slots] if values.ndim == 1 else values[rows, slots], capacity)

    columns = Columns(packed(problem.sets, NO_SET), packed(problem.targets, 0))
    counts = Counts(_filled(low, capacity), _filled(span, capacity), problem.widest)
    jobs = _Job(
        columns, counts, packed(free, False), packed(problem.lower, -np.inf), _filled(complete, capacity)
    )
    ends = _climb(problem.kernel, packed(starts, 0.0), jobs, count, lanes)
    params, value, converged, information, score, means, filled = (
        None if part is None else np.asarray(part)[:count] for part in ends
    )
    assert not (params is None or value is None or converged is None or information is None)
    assert not (score is None or means is None)
    filled = low if filled is None else filled

    def unpacked(values: np.ndarray, absent: float) -> PerParameter:
        whole = np.full((count, max(n_parameters, batch.width)), absent)
        whole[rows, slots] = values
        return whole[:, :n_parameters]

    is_linear = not problem.model.is_chain and problem.model.classes == 1
    precision, size = np.full_like(params, np.nan), means.sum(axis=1)
    if batch.scored or not is_linear:
        is_estimated = jobs.free[:count] & (params > jobs.lower[:count])
        precision = _precisions(information, is_estimated)
    if not is_linear:
        share = 1.0 if problem.model.is_chain else means[:, 0] / np.maximum(size, 1e-300)
        exists &= complete | (precision[:, 0] * _LARGEST_ERROR**2 > share**2)
    params = unpacked(params, 0.0)
    cells = np.nonzero(low > 1)
    constant = np.bincount(cells[0], gammaln(low[cells] + 1), count)
    return Fits(
        masks,
        params,
        value - constant,
        (masks & (params > problem.lower + 1e-8)).sum(axis=1),
        exists,
        converged,
        np.where(exists, filled[:, 1:].sum(axis=1) + means[:, 0], np.inf),
        filled[:, 1:].sum(axis=1),
        means,
        filled,
        unpacked(score, np.nan),
        unpacked(np.diagonal(information, axis1=1, axis2=2), np.nan),
        unpacked(precision, np.nan),
        slots,
        information,
    )


def _padded(values: np.ndarray, width: int, padding: Any) -> np.ndarray:
    extra = np.full((*values.shape[:-1], max(width - values.shape[-1], 0)), padding, values.dtype)
    return np.concatenate([values, extra], axis=-1)


def _filled(values: np.ndarray, capacity: int) -> np.ndarray:
    return np.concatenate([values, np.zeros((capacity - len(values), *values.shape[1:]), values.dtype)])


def _precisions(
    information: Float[np.ndarray, "model slot slot"], is_estimated: Bool[np.ndarray, "model slot"]
) -> Float[np.ndarray, "model slot"]:
    """The information on each parameter that is left once the estimated ones have taken their share."""
    information = np.nan_to_num(information, posinf=0, neginf=0)
    diagonal = np.diagonal(information, axis1=1, axis2=2)
    used = slice(np.flatnonzero(is_estimated.any(axis=0)).max(initial=0) + 1)
    scale = (is_estimated / np.sqrt(np.maximum(diagonal, 1e-30)))[:, used]
    across = information[:, used] * scale[:, :, None]
    within = across[:, :, used] * scale[:, None]
    np.einsum("mss->ms", within)[:] = 1 + _RIDGE
    inverse = np.linalg.inv(within)
    left = diagonal - np.einsum("msp,msp->mp", across, inverse @ across)
    own = diagonal[:, used] / np.maximum(np.abs(np.diagonal(inverse, axis1=1, axis2=2)), 1)
    left[:, used] = np.where(is_estimated[:, used], own, left[:, used])
    return np.maximum(left, 0.0)
