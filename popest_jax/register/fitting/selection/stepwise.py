"""The order in which `--select auto` tries models: a first guess, the mixture, single terms, then rivals."""

from collections.abc import Iterator

import numpy as np

from popest_jax.register.fitting.selection.candidates import Candidate
from popest_jax.register.fitting.selection.terms import ARRIVALS, LAGS, PAIRS, SPELLS, UNLINKED
from popest_jax.register.fitting.selection.trials import Trial, Trials
from popest_jax.register.models.parameters import Vector
from popest_jax.register.models.register import LEVELS

# A model whose misfit is less than this much deviance for each person fits.
MATERIAL_MISFIT = 0.01
_ROUNDS = 3
_FEW_PASSES = 10
# Among many people each further class pays, so they stop once one moves no year's overcoverage by this much.
_MANY_PEOPLE, _IMMATERIAL = 10_000, 0.001
# A simpler rival is fitted if it may lie within this many times the misfit of the best BIC.
_RIVAL_REACH = 10


def best_and_rivals(trials: Trials) -> tuple[Trial, set[Candidate]]:
    """The candidate with the best BIC, and those one step from it. All that were tried stay in `trials`."""
    best = _stepwise(trials, _with_mixture(trials, _first_guess(trials)))
    if (more := _with_more_classes(trials, best)) is not best:
        best = _stepwise(trials, more)
    while True:
        rivals = _rivals(trials, best)
        found = _best(*(one for one in trials.fitted.values() if trials.candidates.may_choose(one.candidate)))
        if found.bic >= best.bic:
            return best, rivals
        best = found


def _best(*trials: Trial) -> Trial:
    return min(trials, key=lambda one: one.bic)


def _first_guess(trials: Trials) -> Trial:
    """The spec as it is written, and then with what most registers need."""
    offered = trials.candidates.places.keys()
    plain = Candidate(frozenset({ARRIVALS} & offered), 1)
    written = trials.fit(plain, trials.start)
    usual = {PAIRS, LAGS, "years in emigration"} & offered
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
    start = trials.candidates.split(normal.params, "normal", 2)
    return _best(alike, normal, trials.fit(alike.candidate._replace(mixture=2), start, passes=30))


def _stepwise(trials: Trials, best: Trial) -> Trial:
    """Take every step that the tests foresee to pay, or else the first, and keep it if the fit agrees."""
    for _ in range(_ROUNDS):
        before, path = best, list(_foreseen_steps(trials, best))
        for candidate, start in path[-1:] + path[:-1][:1]:
            if best is before:
                best = _best(best, trials.fit(candidate, start, trials.information(best)))
        # A share that is zero has no slope to be tested by.
        if UNLINKED in trials.candidates.places and not any(UNLINKED in one.terms for one in trials.fitted):
            best = _best(best, _with_unlinked(trials, best))
        if best is before:
            break
    return best


def _foreseen_steps(trials: Trials, trial: Trial) -> Iterator[tuple[Candidate, Vector]]:
    candidate, bic = trial.candidate, trial.bic - 0.5
    while True:
        foreseen = {
            one: trials.foreseen(trial, one)
            for one in trials.candidates.neighbours(candidate)
            if UNLINKED not in one.terms ^ trial.candidate.terms and trials.candidates.may_choose(one)
        }
        candidate = min(foreseen, key=lambda one: foreseen[one][0], default=None)
        if candidate is None or foreseen[candidate][0] >= bic:
            return
        bic, start = foreseen[candidate]
        yield candidate, start


def _with_unlinked(trials: Trials, trial: Trial) -> Trial:
    start, information = trial.params.copy(), trials.information(trial).copy()
    place = trials.candidates.places[UNLINKED]
    start[place] = -5.5
    information[place, place] += trials.people / 1000
    return trials.fit(trial.candidate.toggled(UNLINKED), start, information, 2 * _FEW_PASSES)


def _with_more_classes(trials: Trials, best: Trial) -> Trial:
    """Add classes while each pays, if people may differ in more ways than `best` allows."""
    family, mixture = trials.candidates, best.candidate.mixture
    if not family.is_mixture_open or mixture == 1:
        return best
    free = family.restriction(best.candidate._replace(mixture=len(LEVELS)))[1]
    statistic, freedom = trials.unexplained(best, free)
    price = (1 + len(family.stated.registers)) * np.log(trials.people)
    # Parting a class has no slope at first, so the scores speak only of a continuous level.
    if isinstance(mixture, str) and statistic - freedom < price:
        return best
    last = best
    for count in range(3, len(LEVELS) + 1):
        start = family.split(last.params, last.candidate.mixture, count)
        found = trials.fit(best.candidate._replace(mixture=count), start, passes=40)
        if isinstance(last.candidate.mixture, int) and found.bic > last.bic:
            break
        change = np.ptp(trials.hidden_counts([last, found])[..., 0], axis=0).max()
        best, last = _best(best, found), found
        if change < _IMMATERIAL and trials.people > _MANY_PEOPLE:
            break
    return best


def _rivals(trials: Trials, best: Trial) -> set[Candidate]:
    """The models one step from the best, and the best with another mixture."""
    statistic, freedom = trials.unexplained(best)
    reach = best.bic + _RIVAL_REACH * max(statistic - freedom, MATERIAL_MISFIT * trials.people)
    rivals = trials.candidates.neighbours(best.candidate)
    for candidate in rivals:
        added = candidate.terms - best.candidate.terms
        if SPELLS in added:
            # Spells trade against absence along a flat, curved ridge, which a few passes do not follow.
            trials.fit(candidate, best.params)
        elif candidate not in trials.fitted and UNLINKED not in added:
            bic, start = trials.foreseen(best, candidate)
            if added or bic < reach or UNLINKED in best.candidate.terms - candidate.terms:
                trials.fit(candidate, start, trials.information(best), _FEW_PASSES)
    others = [one for one in trials.fitted.values() if one.candidate.mixture != best.candidate.mixture]
    return {*rivals, _best(*others).candidate} if others else set(rivals)
