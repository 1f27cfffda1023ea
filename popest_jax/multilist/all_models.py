"""The search that fits every hierarchical model, and weighs them."""

import functools

import numpy as np

from popest_jax.errors import InputError
from popest_jax.inference.tasks import Task
from popest_jax.multilist import cost
from popest_jax.multilist.fits import PerModel
from popest_jax.multilist.fitting import fit_models
from popest_jax.multilist.problem import Masks, Problem, Tally
from popest_jax.multilist.search import Found, Models, Step, starting

MAX_MODELS = 200_000


@functools.lru_cache(64)
def hierarchical_models(problem: Problem) -> Masks:
    """Every model, each once."""
    masks = problem.required[None]
    for term in np.flatnonzero(~problem.required):
        can_take = masks[:, problem.needs[term]].all(axis=1)
        # Any two of A:B, A->B and B->A make the same model, which is kept as the first two.
        same_pair = np.flatnonzero((problem.sets == problem.sets[term])[:term])
        if len(same_pair) > 1:
            can_take &= ~masks[:, same_pair].any(axis=1)
        if len(masks) + can_take.sum() > MAX_MODELS:
            raise InputError(
                f"--select all would fit more than {MAX_MODELS:,} models, which is the limit. "
                "Lower --max-order, or use --select accelerated."
            )
        masks = np.concatenate([masks, masks[can_take] | (np.arange(masks.shape[1]) == term)])
    return masks


def weights(criterion: PerModel) -> PerModel:
    """Akaike or Schwarz weights."""
    relative = np.exp((criterion.min() - criterion) / 2)
    return relative / relative.sum()


def all_models(problem: Problem, tally: Tally, criterion: str) -> Task[Found]:
    found = yield from starting(problem, tally, criterion)
    base, best = found.fit, found.fit
    if not base.valid:
        return found
    every, block, visited = hierarchical_models(problem), 4 * cost.table_capacity(problem), []
    for masks in np.split(every, range(block, len(every), block)):
        fits = yield from fit_models(problem, tally, masks, np.broadcast_to(base.params, masks.shape))
        visited.append(models := Models.of(fits, criterion, base))
        if models.criterion.min() < best.criterion(criterion) - 1e-7:
            best = fits.take([np.argmin(models.criterion)]).take(0)  # A copy, which lets the block go.
    models = Models.joined(visited)
    averaged = weights(models.criterion) @ np.where(np.isfinite(models.size), models.size, 0)
    return Found(problem, [Step(-1, best)], [models], float(averaged))
