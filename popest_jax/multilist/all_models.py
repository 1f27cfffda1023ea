"""The search that fits every hierarchical model, and weighs them."""

import functools

import numpy as np
from jaxtyping import Float

from popest_jax.errors import InputError
from popest_jax.inference.tasks import Task
from popest_jax.multilist import cost
from popest_jax.multilist.fitting import fit_models
from popest_jax.multilist.found import TIE, Found, best_of, starting
from popest_jax.multilist.problem import Masks, Problem, Tally

MAX_MODELS = 200_000


@functools.lru_cache(64)
def hierarchical_models(problem: Problem) -> Masks:
    """Every model, each once."""
    masks = problem.required[None]
    for term in np.flatnonzero(~problem.required):
        can_take = masks[:, problem.needs[term] > 0].all(axis=1)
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


def weights(criterion: Float[np.ndarray, "*table model"]) -> Float[np.ndarray, "*table model"]:
    """Akaike or Schwarz weights."""
    relative = np.exp((criterion.min(axis=-1, keepdims=True) - criterion) / 2)
    return relative / relative.sum(axis=-1, keepdims=True)


def all_models(problem: Problem, tally: Tally, criterion: str) -> Task[Found]:
    found = yield from starting(problem, tally, criterion)
    every, valid = hierarchical_models(problem), np.flatnonzero(found.fits.valid)
    starts, block = found.fits.params.copy(), cost.fits_in_hand(problem)
    values, sizes = np.zeros((2, len(valid), len(every)))
    found.visited.clear()
    for first in range(0, values.size, block):
        rows, models = np.divmod(np.arange(first, min(first + block, values.size)), len(every))
        tables = valid[rows]
        fits = yield from fit_models(problem, tally, every[models], starts[tables], tables)
        judged = found.judge(fits, tables)
        values[rows, models], sizes[rows, models] = judged.criterion, judged.size
        best = best_of(judged.criterion, tables)
        best = best[judged.criterion[best] < found.fits.criterion(criterion)[tables[best]] - TIE]
        found.fits.put(tables[best], fits.take(best))
    found.averaged[valid] = np.sum(weights(values) * np.where(np.isfinite(sizes), sizes, 0), axis=1)
    found.restart()
    return found
