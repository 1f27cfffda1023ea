"""How a model is chosen: what the data go through, and each replicate of the bootstrap after them."""

import contextlib
import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from popest_jax.errors import InputError
from popest_jax.multilist.data.overlaps import Observed, Overlaps
from popest_jax.multilist.data.patterns import lattice
from popest_jax.multilist.fitting.search.lockstep import Task, together
from popest_jax.multilist.fitting.search.selection import Selection, all_models, hierarchical_models, starting
from popest_jax.multilist.fitting.search.stepwise import accelerated, stepwise, threshold
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import check_possible
from popest_jax.multilist.options import Options
from popest_jax.multilist.solvers.batching import fit_seconds, most_fits
from popest_jax.multilist.solvers.chain.kernel import ChainKernel
from popest_jax.multilist.solvers.kernels import WHOLE, Grid, kernel_type, steps_in_time
from popest_jax.multilist.solvers.maximum_likelihood import Fits
from popest_jax.multilist.solvers.model_space import ModelSpace, Tally, model_space
from popest_jax.runtime import padded_size

_ALWAYS_WHOLE = 6
_WORTH_LEAVING_OUT = 0.75
_SAME_BIC = 1e-4
# In seconds of one core: how often the bar of a long bootstrap moves.
_SECONDS_PER_BLOCK = 10


class Procedure:
    """The search that the options ask for, in shapes that all the strata share."""

    def __init__(self, model: Specification, options: Options, observed: Observed) -> None:
        widest = int(max(part.span.max(initial=0) for part in observed.groups.values()))
        self.model, self.options, self.grid = model, options, _grid(model, options, observed.whole)
        self._widest = widest and padded_size(widest)
        self._spaces: dict[tuple[Specification, bool], ModelSpace] = {}
        self._checked(model, observed.whole)

    def space(self, model: Specification, whole: bool = False) -> ModelSpace:
        """With `whole`, it has a cell for every pattern, and not only for those that the data need."""
        if (key := (model, whole or self.grid.sets is None)) not in self._spaces:
            grid = self.grid._replace(sets=None) if whole else self.grid
            scope = self.options.max_order, self.options.directed and model.in_time
            self._spaces[key] = model_space(model, *scope, grid, self._widest)
        return self._spaces[key]

    def _checked(self, model: Specification, overlaps: Overlaps) -> ModelSpace:
        space = self.space(model)
        check_possible(overlaps, model, space.patterns[space.possible])
        return space

    def rivals(self, model: Specification, overlaps: Overlaps) -> list[ModelSpace]:
        """The model's space and, with `--absorbing auto`, one for each list that could be absorbing."""
        spaces, earlier = [self.space(model)], dict(model.ordered)
        for name in model.used if self.options.choose_absorbing else ():
            with contextlib.suppress(InputError):  # The data or the windows put a list after this one.
                if name not in earlier:
                    spaces.append(self._checked(dataclasses.replace(model, absorbing=(name,)), overlaps))
        return spaces

    def search(self, space: ModelSpace, tally: Tally) -> Task[Selection]:
        """The search of `--select`, in every table."""
        method, criterion = self.options.select, self.options.criterion
        if method in ("forward", "backward", "both"):
            return stepwise(space, tally, criterion, method)
        searches = {"none": starting, "accelerated": accelerated, "threshold": threshold, "all": all_models}
        return searches[method](space, tally, criterion)

    def choose(
        self, rivals: list[ModelSpace], tally: Tally
    ) -> Task[tuple[list[Selection], Int[np.ndarray, " table"]]]:
        """The search among each of the rivals, and which of those each table prefers by BIC."""
        found = yield from together(self.search(space, tally) for space in rivals)
        values = np.array([each.fits.bic for each in found])
        return found, np.argmax(values <= values.min(axis=0) + _SAME_BIC, axis=0)

    def bootstrap(
        self, rivals: list[ModelSpace], tally: Tally, fit: Fits, advance: Callable[[int], None]
    ) -> Task[Float[np.ndarray, "replicate 2"]]:
        """N and the model-averaged N in each replicate, or infinity. The unseen are resampled too."""
        # Whole numbers keep the draws the same whatever the fit's rounding errors.
        people = round(float(fit.size))
        weights = np.append(max(people - fit.observed, 0), fit.filled[1:]).round(3)
        generator, total, sizes = np.random.default_rng(self.options.seed), self.options.replicates, []
        for block in np.array_split(np.arange(total), -(-total // self.most_tables())):
            resamples = tally.resampled(people, weights, len(block), generator)
            found, best = yield from self.choose(rivals, resamples)
            both = np.array([(each.fits.size, each.averaged) for each in found])[best, :, block - block[0]]
            sizes.append(np.where(np.isinf(both[:, :1]), np.inf, both))
            advance(len(block))
        return np.concatenate(sizes)

    def fit_seconds(self, whole: bool = False) -> float:
        """A guess at one core's time for one fit."""
        return fit_seconds(self.space(self.model, whole))

    def search_seconds(self) -> float:
        """A guess at one core's time for one search. In a bootstrap, AIC takes a quarter of the terms."""
        space, method = self.space(self.model), self.options.select
        candidates = int((~space.required).sum())
        steps = candidates / (4 if self.options.criterion == "aic" and method != "threshold" else 12)
        fits = {
            "none": 0,
            "threshold": steps,
            "accelerated": 2.5 * steps + candidates**2 / 200,
            "forward": candidates * (steps + 1),
            "both": candidates * (steps + 1),
            "backward": candidates**2 / 2,
        }
        count = len(hierarchical_models(space)) if method == "all" else 1 + fits[method]
        return count * self.fit_seconds() * (1 + self.options.choose_absorbing * len(self.model.used))

    def most_tables(self) -> int:
        """How many tables to search side by side: enough to fill the batches, few enough for a steady bar."""
        most = most_fits(self.space(self.model)) / max(self.search_seconds() / self.fit_seconds() / 10, 1)
        return max(2, int(min(most, _SECONDS_PER_BLOCK / self.search_seconds())))


def _grid(model: Specification, options: Options, overlaps: Overlaps) -> Grid:
    """A chain on many lists needs only the patterns that people have, and their subsets."""
    n_lists, is_chain = len(model.lists), kernel_type(model) is ChainKernel
    # The threshold search needs each pair's whole overlap.
    if is_chain and n_lists > _ALWAYS_WHOLE and options.select != "threshold":
        sets = lattice(n_lists, overlaps.patterns)
        if padded_size(len(sets.states) + n_lists + 2) <= _WORTH_LEAVING_OUT * 2**n_lists:
            return Grid(sets, steps_in_time(overlaps, n_lists))
    return Grid(None, steps_in_time(overlaps, n_lists)) if is_chain and model.classes > 1 else WHOLE
