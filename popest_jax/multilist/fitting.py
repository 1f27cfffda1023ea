"""The requests that every procedure makes: fit these models, and score the terms outside this one."""

import numpy as np

from popest_jax.inference.tasks import Task
from popest_jax.multilist import cost
from popest_jax.multilist.fits import FLOOR, Fits, PerParameter, Request
from popest_jax.multilist.problem import Masks, Problem, Tally

# Each is the last class's log factor and log odds: a small easy class, an even split, a large hard class.
_CLASS_STARTS = ((1.5, -2.0), (1.0, 0.0), (2.5, -1.0), (-1.5, -1.5))
_SAME_LIKELIHOOD = 1e-5


def fit_models(
    problem: Problem, tally: Tally, masks: Masks, starts: PerParameter | None = None, scored: bool = False
) -> Task[Fits]:
    """Fit each model, from its start or from independent lists."""
    if starts is None:
        starts = np.broadcast_to(problem.start(tally), masks.shape)
    elif problem.model.is_chain:
        starts = np.minimum(np.maximum(starts, problem.start_range[0]), problem.start_range[1])
    probes = masks if scored else None
    if problem.model.classes > 1:
        return (yield from _fit_mixtures(Request(problem, tally, masks, starts, probes)))
    return (yield [Request(problem, tally, masks, starts, probes)])[0]


def _fit_mixtures(request: Request) -> Task[Fits]:
    """A mixture has several peaks, and the best may lie where a class vanishes: start near each."""
    problem, classes = request.problem, request.problem.model.classes
    cold = problem.start(request.tally)
    tries = []
    for live in range(1, classes + 1):
        for factor, odds in _CLASS_STARTS if live > 1 else _CLASS_STARTS[:1]:
            start, held = cold.copy(), np.zeros_like(problem.required)
            start[1:live] = factor * np.arange(1, live) / max(live - 1, 1)
            start[classes : classes + live - 1] = odds
            start[problem.orders == 1] -= np.log1p(np.exp(factor + odds)) - np.log1p(np.exp(odds))
            held[live:classes] = held[classes + live - 1 : 2 * classes - 1] = True
            start[classes + live - 1 : 2 * classes - 1] = FLOOR
            tries.append((start, held))
    if (request.starts[:, 1:classes] != 0).any():
        tries.append((None, np.zeros_like(problem.required)))
    starts = [
        np.broadcast_to(request.starts if start is None else start, request.masks.shape) for start, _ in tries
    ]
    count = len(request.masks)
    masks = np.tile(request.masks, (len(tries), 1))
    held = np.repeat([held for _, held in tries], count, axis=0)
    probes = None if request.probes is None else masks
    (fits,) = yield [Request(problem, request.tally, masks, np.concatenate(starts), probes, held)]
    values = np.nan_to_num(fits.log_likelihood, nan=-np.inf, neginf=-np.inf).reshape(len(tries), count)
    # Among equals, a settled fit comes first, and then the one with fewest classes.
    is_best = values >= values.max(axis=0) - _SAME_LIKELIHOOD
    chosen = np.argmax(is_best * (1 + fits.valid.reshape(values.shape)), axis=0)
    return fits.take(chosen * count + np.arange(count))


def with_scores(problem: Problem, tally: Tally, fit: Fits) -> Task[Fits]:
    """One scored fit, with the score of every term that could be added to it."""
    missing = (problem.addable(fit.mask) & np.isnan(fit.change)).nonzero()[0]
    if not len(missing):
        return fit
    own = int(fit.mask.sum())
    room = cost.width_for(own + 6) - own
    probes = np.zeros((-(-len(missing) // room), len(fit.mask)), bool)
    probes[np.arange(len(missing)) // room, missing] = True
    masks, starts = (np.broadcast_to(part, probes.shape) for part in (fit.mask, fit.params))
    held = masks & problem.is_heterogeneity if problem.model.classes > 1 else None
    (found,) = yield [Request(problem, tally, masks, starts, probes, held)]
    merged = {name: getattr(fit, name).copy() for name in ("change", "guess")}
    for name, values in merged.items():
        values[missing] = getattr(found, name)[np.arange(len(missing)) // room, missing]
    return fit._replace(**merged)
