"""What follows from a capture model's probabilities: abundance on each occasion, and mean survival."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import special

from popest_jax.formulas.design import Scored
from popest_jax.inference.quantiles import central_limits
from popest_jax.register.data.captures.histories import NOT_SURVEYED, Histories
from popest_jax.register.data.steps import Steps, distinct
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.probabilities import summary_of
from popest_jax.register.models.cjs import CaptureModel
from popest_jax.register.solvers.encoding import covariates_of, in_each_state, is_by_state
from popest_jax.results import Estimate
from popest_jax.tables import name_key

_CELLS_AT_ONCE = 2**22
# A newly marked animal has no value of these for the time before it was caught.
_SINCE_MARKING = ("yearssinceentry", "newlymarked")


class Captures(NamedTuple):
    """Captures that are alike, taken together. `logit` is NaN unless [fixed] gives it."""

    time: Int[np.ndarray, " capture"]
    state: Int[np.ndarray, " capture"]
    count: Float[np.ndarray, " capture"]
    design: Float[np.ndarray, "capture column"]
    logit: Float[np.ndarray, " capture"]
    is_modelled: Bool[np.ndarray, " capture"]


def _captures(animals: Histories, fitted: FittedModel, name: str, steps: Steps, rows: np.ndarray) -> Captures:
    """These steps, with the covariates that a regression reads on their occasion or just after it."""
    structure, person, time = fitted.structure, steps.person[rows], steps.time[rows]
    state, logit = animals.seen[person, time].astype(int), np.full(len(time), np.nan)
    for place, mark in enumerate(animals.marks):
        if f"{name}/{mark}" in steps.seen:
            logit = np.where(state == place, steps.seen[f"{name}/{mark}"][rows], logit)
    if name not in structure.bases:
        return Captures(
            time, state, animals.counts[person], np.zeros((len(time), 0)), logit, ~np.isnan(logit)
        )
    regression, basis = structure.regressions[name], structure.bases[name]
    formula, is_move = structure.statement.formulas(structure.spec)[name], regression.of == "transition"
    profiles = steps.profiles(
        [one for one in formula.factors if not is_by_state(regression, one)], year_before=is_move
    )
    profile = profiles.of_step[rows + is_move]
    group, first = distinct(len(time), time, state, profile, pd.factorize(logit)[0] + 1)
    values = {label: one[profile[first]] for label, one in profiles.values.items()}
    is_free = np.isnan(logit[first])
    # A newly marked animal can have a level, or lack a number, that no recapture had.
    has_value = np.ones(len(first), bool)
    for label, one in values.items():
        has_value &= (
            pd.Index(one).isin(basis.levels[label]) if label in basis.levels else np.isfinite(np.asarray(one))
        )
    scored = in_each_state(regression, formula, Scored(values, (is_free & has_value).astype(float)))
    by_state = basis.matrix(scored).reshape(len(first), len(animals.marks), -1)
    design = by_state[np.arange(len(first)), state[first]]
    count = np.bincount(group, animals.counts[person])
    return Captures(time[first], state[first], count, design, logit[first], has_value | ~is_free)


def _logits(fitted: FittedModel, name: str, captures: Captures) -> Iterator[tuple[slice, np.ndarray]]:
    """The logits at each of the model's points, for some captures at a time."""
    places = fitted.structure.positions.get(name, np.zeros(0, int)).ravel()
    coefficients = fitted.points()[:, places]
    size = max(_CELLS_AT_ONCE // len(coefficients), 1)
    for rows in (slice(first, first + size) for first in range(0, len(captures.time), size)):
        fixed = captures.logit[rows]
        yield rows, np.where(np.isnan(fixed), coefficients @ captures.design[rows].T, fixed)


def why_no_abundance(fitted: FittedModel) -> str:
    """Why the model does not say how likely an unmarked animal is to be caught, or "" if it does."""
    model = fitted.structure.statement
    if not (isinstance(model, CaptureModel) and model.has_plain_detection):
        return "an animal's chance of being caught depends on something that is not seen"
    factors = covariates_of(model, fitted.spec, "emission")
    if any(basis.groups for name, basis in fitted.structure.bases.items() if name == "detection"):
        return "detection has shrunk effects"
    if any(name_key(name) in _SINCE_MARKING for factor in factors for name in factor.variables):
        return "detection depends on the time since marking, which unmarked animals lack"
    return ""


def abundance(
    animals: Histories, fitted: FittedModel, dispersion: float, level: float, seed: int
) -> pd.DataFrame:
    """The Horvitz-Thompson estimate, the sum of 1 / p over those caught (McDonald and Amstrup 2001).

    Its limits join the doubt about p with the chance in who was caught, whose variance is sum (1 - p) / p^2.
    """
    steps, states = animals.steps(), len(animals.marks)
    mark = animals.seen[steps.person, steps.time]
    is_estimated = np.bincount(steps.time, steps.seen["mark"] != NOT_SURVEYED, len(animals.times)) > 0
    captures = _captures(
        animals, fitted, "detection", steps, np.flatnonzero((mark >= 0) & is_estimated[steps.time])
    )
    keys = [(captures.time, np.full(len(captures.time), -1))]  # All states together.
    if states > 1:
        keys.append((captures.time, captures.state))
    cells, cell = np.unique(np.hstack(keys).T, axis=0, return_inverse=True)
    cell, points = cell.reshape(len(keys), -1), len(fitted.points())
    caught = np.bincount(cell.ravel(), np.tile(captures.count, len(keys)), len(cells))
    missed, variance = np.zeros((2, points, len(cells)))
    for rows, logits in _logits(fitted, "detection", captures):
        odds, weights = np.exp(-logits.clip(-30, 50)), np.zeros((len(captures.time[rows]), len(cells)))
        weights[np.arange(len(weights)), cell[:, rows]] = captures.count[rows]
        missed += odds @ weights
        variance += odds * (1 + odds) @ weights
    along_flat, drawn = fitted.split(missed[1:] - missed[0])
    limits = np.full((2, len(cells)), np.nan)
    if len(drawn):
        noise = np.random.default_rng([seed, 16]).standard_normal((4, len(drawn), 1))
        spread = np.sqrt(dispersion * variance[-len(drawn) :])
        values = caught + missed[0] + drawn + np.concatenate([noise, -noise]) * spread
        limits = np.maximum(central_limits(values.reshape(-1, len(cells)), level), caught)
    is_open = (np.abs(along_flat) > 2e-3 * caught).sum(axis=0) > 0
    is_open[cell[:, ~captures.is_modelled]] = True
    figures = np.where(is_open, np.nan, [caught + missed[0], *limits])
    table = {
        "time": cells[:, 0] + 1,
        "state": np.array([*animals.marks, "(all)"])[cells[:, 1]],
        "caught": caught.astype(int),
    }
    table |= dict(zip(("abundance", "abundance_lower", "abundance_upper"), figures, strict=True))
    return pd.DataFrame(table).drop(columns=["state"] * (states == 1))


def mean_survival(animals: Histories, fitted: FittedModel, residents: bool, level: float) -> Estimate:
    """Survival for one unit of time, averaged over the releases for which the data determine it.

    Args:
        residents: leave out each animal's first release, after which transients leave.
    """
    steps = animals.steps()
    is_followed = np.append(~steps.first[1:], False) & (animals.seen[steps.person, steps.time] >= 0)
    rows = np.flatnonzero(is_followed & ~(steps.first & residents))
    if not len(rows):
        return Estimate(None)
    captures, total, weight = _captures(animals, fitted, "survival", steps, rows), 0.0, 0.0
    for some, logits in _logits(fitted, "survival", captures):
        chances = special.expit(logits)
        is_determined = (np.abs(fitted.split(chances[1:] - chances[0])[0]) <= 2e-3).all(axis=0)
        counts = captures.count[some] * is_determined
        total, weight = total + chances @ counts, weight + counts.sum()
    if not weight:
        return Estimate(None)
    figures = summary_of(fitted, np.reshape(total / weight, (-1, 1)), level)[0]
    return Estimate(*(None if np.isnan(one) else float(one) for one in figures))
