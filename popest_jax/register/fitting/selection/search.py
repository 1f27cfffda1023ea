"""`--select auto`: choose by BIC what the spec leaves unsaid, and keep the rivals of that choice."""

import json
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.inference.checkpoints import Arrays, Checkpoints
from popest_jax.progress import progress
from popest_jax.register.data.panel import Panel
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting.job import Job
from popest_jax.register.fitting.selection import terms
from popest_jax.register.fitting.selection.candidates import Candidates
from popest_jax.register.fitting.selection.stepwise import best_and_rivals
from popest_jax.register.fitting.selection.trials import Trials
from popest_jax.register.models.base import Model
from popest_jax.register.solvers.partitions import prepare

# The choice is made on about this many person-years, in partitions small enough for the processor's cache.
_SAMPLE_STEPS, _PARTITION_STEPS = 3 * 2**16, 3 * 2**13


class Choice(NamedTuple):
    """The models tried, the best first.

    Attributes:
        models: each one's name, fit and size, and whether it is a `rival`: one step from the best.
        counts: their yearly hidden counts less the best's, as shares of the people listed.
        people: how many they were fitted to.
        misfit, freedom: the score statistic of all that the best leaves out, and its degrees of freedom.
    """

    specs: list[Spec]
    models: pd.DataFrame
    counts: Float[np.ndarray, "model time hidden"]
    people: int
    misfit: float
    freedom: float

    def simpler(self, plainest: bool) -> "Choice | None":
        """With the best of the smaller models first, or else the smallest."""
        sizes = self.models["n_parameters"].to_numpy()
        if sizes.min() == sizes[0]:
            return None
        first = int(sizes.argmin() if plainest else np.argmax(sizes < sizes[0]))
        models = self.models.assign(rival=self.models["rival"] | (self.models.index == 0))
        order = [first, *(place for place in range(len(sizes)) if place != first)]
        models.loc[first, ["model", "rival"]] = f"{models['model'][0]}; {models['model'][first]}", False
        specs, counts = [self.specs[place] for place in order], self.counts[order] - self.counts[first]
        return self._replace(specs=specs, models=models.iloc[order].reset_index(drop=True), counts=counts)


def choose(panel: Panel, model: Model, job: Job, checkpoints: Checkpoints) -> Choice:
    """Search on a sample of the people, unless the checkpoints hold the outcome."""
    key = ["selection", panel.spec.to_dict(), job.options.seed]
    text, counts, figures = checkpoints.once(key, lambda: _search(panel, model, job))
    specs, models = json.loads(str(text))
    return Choice(
        list(map(Spec.from_dict, specs)), pd.DataFrame(models), counts, int(figures[0]), *figures[1:].tolist()
    )


def _search(panel: Panel, model: Model, job: Job) -> Arrays:
    order = np.random.default_rng([job.options.seed, 10]).permutation(len(panel.counts))
    sample = panel.take(order[: np.searchsorted(np.cumsum(panel.lengths[order]), _SAMPLE_STEPS) + 1])
    open_terms = terms.open_terms(sample, model.given(panel.spec, **panel.traits))
    prepared = prepare(sample.under(terms.widest_spec(panel, open_terms)), model, [], _PARTITION_STEPS)
    family = Candidates(panel.spec, open_terms, prepared.structure)
    with progress("Models tried") as advance:
        trials = Trials(family, prepared, job.workers, advance)
        best, rivals = best_and_rivals(trials)
    tried = sorted(trials.fitted.values(), key=lambda one: (one.candidate != best.candidate, one.bic))
    counts, (misfit, freedom) = trials.hidden_counts(tried), trials.unexplained(best)
    rows = [
        {
            "model": family.label(one.candidate, best.candidate),
            "log_likelihood": one.log_likelihood,
            "n_parameters": one.size,
            "bic": one.bic,
            "rival": one.candidate in rivals,
        }
        for one in tried
    ]
    specs = [family.spec_of(one.candidate, one.params).to_dict() for one in tried]
    return json.dumps([specs, rows]), counts - counts[0], np.array([trials.people, misfit, freedom])
