"""`--select auto`: choose by BIC what the spec leaves unsaid, and keep the rivals for the doubt about the
model."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.inference.checkpoints import Arrays, Checkpoints
from popest_jax.inference.rounds import Matrix
from popest_jax.progress import progress
from popest_jax.register.data.panel import Panel
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting.job import Job
from popest_jax.register.fitting.selection import terms
from popest_jax.register.fitting.selection.candidates import Candidate, Candidates
from popest_jax.register.fitting.selection.terms import UNLINKED
from popest_jax.register.fitting.selection.trials import Trial, Trials
from popest_jax.register.models.base import Model
from popest_jax.register.models.parameters import Vector
from popest_jax.register.models.register import LEVELS
from popest_jax.register.solvers.partitions import prepare

# The choice is made on about this many person-years, in partitions small enough for the processor's cache.
_SAMPLE_STEPS, _PARTITION_STEPS = 3 * 2**16, 3 * 2**13
_ROUNDS = 3
_FEW_PASSES = 10
# Among many people each further class pays, so they stop once one moves no year's overcoverage by this much.
_MANY_PEOPLE, _IMMATERIAL = 10_000, 0.001
# A simpler rival is fitted if it may lie within this many times the misfit of the best BIC.
_RIVAL_REACH = 10
# A model whose misfit is less than this much deviance for each person fits.
MATERIAL_MISFIT = 0.01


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
    trials = Trials(family, prepared, job.workers)

    with progress("Choosing the model", 5) as advance:
        best = _with_mixture(trials, _first_guess(trials))
        advance(2)
        best, information = _stepwise(trials, best)
        advance(1)
        if (more := _with_more_classes(trials, best, information)) is not best:
            best, information = _stepwise(trials, more)
        advance(1)
        while True:
            misfit, freedom = trials.unexplained(best, information, np.eye(len(best.params)))
            rivals = _rivals(
                trials,
                best,
                information,
                best.bic + _RIVAL_REACH * max(misfit - freedom, MATERIAL_MISFIT * trials.people),
            )
            allowed = (one for one in trials.fitted.values() if family.may_choose(one.candidate))
            if (found := min(allowed, key=lambda one: one.bic)).bic >= best.bic:
                break
            best = found
        tried = [
            best,
            *sorted(
                (one for one in trials.fitted.values() if one.candidate != best.candidate),
                key=lambda one: one.bic,
            ),
        ]
        counts = trials.hidden_counts(tried)
        advance(1)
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


def _first_guess(trials: Trials) -> Trial:
    """The spec as it is written, and then with what most registers need."""
    family = trials.candidates
    plain = Candidate(frozenset({terms.ARRIVALS} & family.places.keys()), 1)
    written = trials.fit(plain, trials.start)
    usual = {terms.PAIRS, terms.LAGS, "years in emigration"} & family.places.keys()
    return trials.fit(plain.toggled(*usual), written.params) if usual else written


def _with_mixture(trials: Trials, alike: Trial) -> Trial:
    """The best of one class, a normal level of activity, and two classes."""
    if not trials.candidates.is_mixture_open:
        return alike
    start = alike.params.copy()
    start[trials.prepared.structure.class_intercepts()] += 0.4 * LEVELS[:, None]
    normal = trials.fit(alike.candidate._replace(mixture="normal"), start, passes=30)
    if normal.log_likelihood - alike.log_likelihood < normal.size - alike.size:
        return alike
    two = trials.fit(
        alike.candidate._replace(mixture=2), trials.candidates.split(normal.params, "normal", 2), passes=30
    )
    return min(alike, normal, two, key=lambda one: one.bic)


def _stepwise(trials: Trials, best: Trial) -> tuple[Trial, Matrix]:
    """Take every step that the tests foresee to pay, and keep it if the fit agrees."""
    information = trials.information(best.params)
    for _ in range(_ROUNDS):
        before, path = best, list(_foreseen_steps(trials, best, information))
        for candidate, start in path[-1:] + path[:-1][:1]:
            if best is before:
                best = min(
                    best, trials.fit(candidate, _safe(start, best), information), key=lambda one: one.bic
                )
        # A share that is zero has no slope to be tested by.
        if UNLINKED in trials.candidates.places and not any(UNLINKED in one.terms for one in trials.fitted):
            best = min(best, _with_unlinked(trials, best, information), key=lambda one: one.bic)
        if best is before:
            break
        if (
            best.size > before.size
            and 2 * (best.log_likelihood - before.log_likelihood) > trials.people / 200
        ):
            information = trials.information(best.params)
    return best, information


def _foreseen_steps(trials: Trials, trial: Trial, information: Matrix) -> Iterator[tuple[Candidate, Vector]]:
    candidate, bic = trial.candidate, trial.bic - 0.5
    while True:
        steps = [
            one
            for one in trials.candidates.neighbours(candidate)
            if (UNLINKED in one.terms) == (UNLINKED in trial.candidate.terms)
            and trials.candidates.may_choose(one)
        ]
        foreseen = [trials.foreseen(trial, information, one) for one in steps]
        if not steps or min(one[0] for one in foreseen) >= bic:
            return
        place = int(np.argmin([one[0] for one in foreseen]))
        candidate, (bic, start) = steps[place], foreseen[place]
        yield candidate, start


def _safe(start: Vector, trial: Trial) -> Vector:
    """A long step has left the region where the likelihood is quadratic."""
    return start if np.abs(start - trial.params).max() < 1 else trial.params


def _with_unlinked(trials: Trials, trial: Trial, information: Matrix) -> Trial:
    start, place = trial.params.copy(), trials.candidates.places[UNLINKED]
    start[place], information[place, place] = -5.5, information[place, place] + trials.people / 1000
    found = trials.fit(trial.candidate.toggled(UNLINKED), start, information, 2 * _FEW_PASSES)
    information[place, place] -= trials.people / 1000 * (found.bic >= trial.bic)
    return found


def _with_more_classes(trials: Trials, best: Trial, information: Matrix) -> Trial:
    """Add classes while each pays, if people may differ in more ways than `best` allows."""
    family, mixture = trials.candidates, best.candidate.mixture
    if not family.is_mixture_open or mixture == 1:
        return best
    free = family.restriction(best.candidate._replace(mixture=len(LEVELS)))[1]
    statistic, freedom = trials.unexplained(best, information, free)
    # Parting a class has no slope at first, so the scores speak only of a continuous level.
    if isinstance(mixture, str) and statistic - freedom < (1 + len(family.stated.registers)) * np.log(
        trials.people
    ):
        return best
    last = best
    for count in range(3, len(LEVELS) + 1):
        found = trials.fit(
            best.candidate._replace(mixture=count),
            family.split(last.params, last.candidate.mixture, count),
            passes=40,
        )
        if isinstance(last.candidate.mixture, int) and found.bic > last.bic:
            break
        change = np.ptp(trials.hidden_counts([last, found])[..., 0], axis=0).max()
        best, last = min(best, found, key=lambda one: one.bic), found
        if change < _IMMATERIAL and trials.people > _MANY_PEOPLE:
            break
    return best


def _rivals(trials: Trials, best: Trial, information: Matrix, reach: float) -> set[Candidate]:
    """The models one step from the best, and the best with each other mixture."""
    rivals = set()
    for candidate in trials.candidates.neighbours(best.candidate):
        if (UNLINKED in candidate.terms) != (UNLINKED in best.candidate.terms):
            if UNLINKED in best.candidate.terms and candidate not in trials.fitted:
                trials.fit(candidate, best.params, information, _FEW_PASSES)
        elif candidate not in trials.fitted:
            bic, start = trials.foreseen(best, information, candidate)
            if bic < reach or candidate.terms > best.candidate.terms:
                trials.fit(candidate, _safe(start, best), information, _FEW_PASSES)
        rivals.add(candidate)
    others = [one for one in trials.fitted.values() if one.candidate.mixture != best.candidate.mixture]
    return rivals | {one.candidate for one in sorted(others, key=lambda one: one.bic)[:1]}
