"""Fit and score candidates on a sample of people, through the widest model's one program."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.inference.matrices import positive
from popest_jax.inference.partitioned import at_points
from popest_jax.inference.rounds import Matrix, climb
from popest_jax.inference.workers import Workers
from popest_jax.register.data.events import is_listed
from popest_jax.register.fitting import tallies
from popest_jax.register.fitting.selection.candidates import PRIOR_SD, Candidate, Candidates, Directions
from popest_jax.register.models.parameters import Vector
from popest_jax.register.solvers.encoding import encode
from popest_jax.register.solvers.packing import pad, room
from popest_jax.register.solvers.partitions import Prepared

_PRIOR_PRECISION = PRIOR_SD**-2
# A fit stops when about this much deviance is left to gain.
_TOLERANCE = 0.3
# The likelihood is not quadratic beyond a step of this many logits, or of this much deviance for each person.
_LONG_STEP, _STALE = 1.0, 0.005


class Trial(NamedTuple):
    """A candidate at its optimum, as `params` of the widest model, with that model's `gradient` there."""

    candidate: Candidate
    params: Vector
    gradient: Vector
    log_likelihood: float
    size: int
    bic: float


class Trials:
    """The candidates that have been fitted, in `fitted`."""

    def __init__(
        self, candidates: Candidates, prepared: Prepared, workers: Workers, advance: Callable[[int], None]
    ) -> None:
        self.candidates, self.prepared, self.workers = candidates, prepared, workers
        self.fitted: dict[Candidate, Trial] = {}
        self.people = len(prepared.people.counts)
        self._whole, self._advance = prepared.on(workers), advance
        self._curvature: tuple[Vector, Matrix] | None = None
        # The curvature comes from two partitions, one for each of two cores.
        self._few = dataclasses.replace(self._whole, partitions=self._whole.partitions[:2])
        self._share = sum(map(len, prepared.members[:2])) / self.people
        self.start, intercepts = prepared.structure.starting_point(), prepared.structure.class_intercepts()
        self._centre = self.start.copy()
        self._centre[intercepts] = self.start[intercepts].mean()

    def information(self, trial: Trial) -> Matrix:
        """That of the widest model near a trial's optimum. It is costly, so it is kept while it holds."""
        if self._curvature is not None:
            away = trial.params - self._curvature[0]
            if np.abs(away).max() < _LONG_STEP and away @ self._curvature[1] @ away < _STALE * self.people:
                return self._curvature[1]
        self._curvature = trial.params, self._outer_product(trial.params, np.eye(len(trial.params)))
        return self._curvature[1]

    def _outer_product(self, params: Vector, directions: Directions) -> Matrix:
        scores = self._few.unit_scores(params, directions.T)
        scores -= scores.mean(axis=1, keepdims=True)
        return scores @ scores.T / self._share + _PRIOR_PRECISION * np.eye(len(scores))

    def fit(
        self, candidate: Candidate, start: Vector, information: Matrix | None = None, passes: int = 60
    ) -> Trial:
        """`information` is a guess at the widest model's, which saves working out the candidate's own."""
        offset, directions = self.candidates.restriction(candidate)
        along, centre, seen = (start - offset) @ directions, (self._centre - offset) @ directions, {}

        def objective(along: Vector) -> tuple[float, Vector]:
            point, away = offset + directions @ along, along - centre
            value, gradient = seen[along.tobytes()] = self._whole.value_and_gradient(point)
            pull = _PRIOR_PRECISION * away
            return value - float(pull @ away) / 2, gradient @ directions - pull

        own = (
            self._outer_product(offset + directions @ along, directions)
            if information is None
            else directions.T @ information @ directions
        )
        along = climb(objective, along, positive(own, _PRIOR_PRECISION), _TOLERANCE, passes)[0]
        params = offset + directions @ along
        value, gradient = seen.get(along.tobytes()) or self._whole.value_and_gradient(params)
        trial = Trial(
            candidate, params, gradient, value, len(along), len(along) * np.log(self.people) - 2 * value
        )
        self._advance(1)
        self.fitted[candidate] = min(trial, self.fitted.get(candidate, trial), key=lambda one: one.bic)
        return self.fitted[candidate]

    def foreseen(self, trial: Trial, candidate: Candidate) -> tuple[float, Vector]:
        """A candidate's BIC and optimum, if the likelihood were quadratic: a score test, or a Wald test."""
        (offset, directions), information = self.candidates.restriction(candidate), self.information(trial)
        slope = trial.gradient - _PRIOR_PRECISION * (trial.params - self._centre)
        shift = offset - trial.params
        shift -= directions @ (shift @ directions)
        shift += directions @ np.linalg.solve(
            directions.T @ information @ directions, (slope - information @ shift) @ directions
        )
        gain = 2 * slope @ shift - shift @ information @ shift
        bic = trial.bic - gain + (directions.shape[1] - trial.size) * np.log(self.people)
        return bic, trial.params + shift * (np.abs(shift).max() < _LONG_STEP)

    def unexplained(self, trial: Trial, directions: Directions | None = None) -> tuple[float, float]:
        """The score statistic for freeing these directions too, or all, and its degrees of freedom."""
        own, information = self.candidates.restriction(trial.candidate)[1], self.information(trial)
        directions = np.eye(len(own)) if directions is None else directions
        # Where an event was expected and never seen, the scores hardly vary. The curvature is then the slope.
        information = information + np.diag((np.abs(trial.gradient) - np.diag(information)).clip(min=0))
        left, lengths, _ = np.linalg.svd(np.hstack([own, directions]), full_matrices=False)
        found = []
        for axes in (left[:, lengths > 1e-6], own):
            covariance, slope = np.linalg.inv(axes.T @ information @ axes), trial.gradient @ axes
            found.append([slope @ covariance @ slope, len(slope) - _PRIOR_PRECISION * np.trace(covariance)])
        statistic, freedom = np.subtract(*found)
        return float(statistic), float(freedom)

    def hidden_counts(self, trials: list[Trial]) -> Float[np.ndarray, "trial time hidden"]:
        """Each year's hidden counts, as shares of the people listed, up to a constant."""
        (places, listed), points = self._places, np.array([one.params for one in trials])
        tasks = (
            partial(at_points, tallies.hidden_counts, room(len(listed)), points, (*part.data, own))
            for part, own in zip(self.prepared.partitions, places, strict=True)
        )
        return (
            np.sum(list(self.workers.run(tasks)), axis=0)[:, : len(listed)] / np.maximum(listed, 1)[:, None]
        )

    @cached_property
    def _places(self) -> tuple[list[tallies.Places], Float[np.ndarray, " time"]]:
        people, places, listed = self.prepared.people, [], np.zeros(len(self.prepared.people.times))
        for some in self.prepared.members:
            encoded = encode(people.take(some), self.prepared.structure.model)
            places.append(tallies.places_of(encoded, encoded.steps.time[:, None], np.ones(len(some))))
            listed += np.bincount(encoded.steps.time, is_listed(encoded.steps.events["kind"]), len(listed))
        size = room(max(np.size(one.slot) for one in places))
        return [tallies.Places(*(pad(np.asarray(leaf), size) for leaf in own)) for own in places], listed
