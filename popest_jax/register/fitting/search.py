"""The maximum-likelihood estimate: several starts on a subsample, then the best of them on everyone."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from popest_jax.inference.checkpoints import Arrays, Checkpoints
from popest_jax.inference.partitioned import Partitioned, Sample, Scores, curvature_along
from popest_jax.inference.rounds import (
    FOR_HESSIAN,
    FOR_SCORES,
    Matrix,
    Objective,
    Optimum,
    Vector,
    climb,
    maximize_in_rounds,
    positive,
)
from popest_jax.inference.wald import uncertainty
from popest_jax.inference.workers import IN_PLACE
from popest_jax.progress import progress
from popest_jax.register.fitting import shrinkage
from popest_jax.register.models.parameters import Structure
from popest_jax.register.options import Options
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.register.solvers.stretches import weighted_log_likelihood

_SUBSAMPLE_STEPS = 2**17
# Profiles of covariates from which rounding them saves more than compiling another program costs.
_WORTH_ROUNDING = 2**14
# Steps times parameters up to which minus the Hessian takes only seconds.
_HESSIAN_WORK = 6e7
# The starts are held by a weak prior, since a subsample can drive a rare probability to 0, where it would
# stick.
_PRIOR_PRECISION = 1 / 25
_SAME_OPTIMUM = 0.05
# Under prior_sd, a standard error above 2 on the logit scale owes much to the prior.
_LEAST_CURVATURE = 0.25
# The scores of this many steps stand for everyone's, if no person carries this share of any variance among
# them.
_SCORED_STEPS, _RARE_SHARE = 2**20, 0.05


class Maximum(NamedTuple):
    """The optimum, whether its information is minus the Hessian, and the value that each start reached.

    With shrunk effects, `mode` has the data under those effects.
    """

    optimum: Optimum
    exact: bool
    scores: Scores | None
    start_values: np.ndarray
    mode: shrinkage.Mode | None = None

    @property
    def agreeing_starts(self) -> int:
        return int((self.start_values > self.start_values.max() - _SAME_OPTIMUM).sum())


def influence_matrix(structure: Structure, information: Matrix) -> Matrix:
    """Turns a person's score into their effect on each coefficient, in standard errors."""
    effects = structure.to_user @ np.linalg.inv(positive(information, FOR_SCORES.floor))
    return effects / np.sqrt(np.einsum("qp,qp->q", effects, structure.to_user))[:, None]


def estimate(prepared: Prepared, whole: Partitioned, options: Options, checkpoints: Checkpoints) -> Maximum:
    """Maximise the likelihood of `whole`, under any prior and with any shrunk effects of the spec."""
    structure, steps = prepared.structure, int(prepared.people.lengths.sum())
    exact = options.needs_hessian or steps * len(structure.names) <= _HESSIAN_WORK
    starts, seed = options.starts or structure.default_starts(), options.seed
    start, rough, values = checkpoints.once("starts", partial(_best_start, prepared, whole, starts, seed))
    centre = _tying(structure) @ structure.starting_point()
    precision = (structure.spec.prior_sd or np.inf) ** -2
    hold = partial(penalised, centre=centre, precision=precision)

    def without_prior(optimum: Optimum) -> Optimum:
        """What the prior alone holds in place counts as undetermined."""
        if not precision:
            return optimum
        curvatures, axes = np.linalg.eigh(np.nan_to_num(optimum.information))
        value = optimum.value + precision * np.sum((optimum.params - centre) ** 2) / 2
        return optimum._replace(
            value=value, information=axes * np.where(curvatures > _LEAST_CURVATURE, curvatures, 0) @ axes.T
        )

    if structure.model.effects:
        task = partial(shrinkage.joint_mode, prepared, whole, hold, start, rough)
        mode = shrinkage.as_mode(prepared, checkpoints.once("shrunk", task))
        return Maximum(
            without_prior(Optimum(mode.params, mode.value, mode.information, mode.converged)),
            True,
            None,
            values,
            mode,
        )
    scores: list[Scores] = []

    def outer_product(params: Vector) -> Matrix:
        scores[:] = [_scores(prepared, whole, params, influence_matrix(structure, rough))]
        return scores[0].outer

    with progress("Passes over the data") as advance:

        def objective(params: Vector) -> tuple[float, Vector]:
            advance(1)
            return whole.value_and_gradient(params)

        def information_at(params: Vector) -> Matrix:
            return (whole.information if exact else outer_product)(params) + precision * np.eye(len(params))

        accuracy = FOR_HESSIAN if exact and not precision else FOR_SCORES
        optimum = maximize_in_rounds(hold(objective), information_at, start, rough, accuracy, checkpoints)
        ordered = structure.ordered(optimum.params[None], optimum.params)[0]
        if not np.allclose(ordered, optimum.params, rtol=0, atol=1e-9):
            optimum = optimum._replace(params=ordered, information=information_at(ordered))
    return Maximum(without_prior(optimum), exact, scores[0] if scores else None, values)


def _scores(prepared: Prepared, whole: Partitioned, params: Vector, influence: Matrix) -> Scores:
    """From some of the partitions, unless those show that a coefficient rests on a few people."""
    every = int(prepared.people.lengths.sum()) // _SCORED_STEPS
    if every > 1:
        fewer = dataclasses.replace(whole, partitions=whole.partitions[::every])
        some = fewer.scores(params, influence, "exact")
        if (
            not some.resting_on_few(_RARE_SHARE).any()
            and not uncertainty(some.outer, largest_error=3).flat.size
        ):
            counts = prepared.people.counts
            share = sum(counts[members].sum() for members in prepared.members[::every]) / counts.sum()
            by_unit = [np.zeros_like(part.weights) for part in prepared.partitions]
            return some._replace(outer=some.outer / share, by_unit=by_unit)
    return whole.scores(params, influence, "exact")


def _subsample(prepared: Prepared, seed: int) -> list[Sample]:
    """In two partitions, so that a second core has work, and with continuous covariates rounded."""
    people = prepared.people
    order = np.random.default_rng([seed, 4]).permutation(len(people.counts))
    chosen = np.sort(order[: np.searchsorted(np.cumsum(people.lengths[order]), _SUBSAMPLE_STEPS) + 1])
    return prepared.samples([(half, people.counts[half]) for half in np.array_split(chosen, 2)], rounded=True)


def _best_start(prepared: Prepared, whole: Partitioned, starts: int, seed: int) -> Arrays:
    """The best point, a rough information matrix of the full data there, and every start's value."""
    structure, workers = prepared.structure, whole.workers
    is_whole = prepared.people.lengths.sum() <= _SUBSAMPLE_STEPS and prepared.profiles < _WORTH_ROUNDING
    samples = prepared.partitions if is_whole else _subsample(prepared, seed)
    part = whole if is_whole else Partitioned(weighted_log_likelihood, workers.share(samples), workers)
    centre = _tying(structure) @ structure.starting_point()
    prior = _PRIOR_PRECISION * np.eye(len(centre))

    def curvature(params: Vector) -> Matrix:
        """Rough, so from the first sample alone. Two cores share its rows."""
        task = partial(curvature_along, weighted_log_likelihood, params, sample=samples[0])
        rows = np.vstack(list(workers.map(task, np.array_split(np.eye(len(params)), 2))))
        return positive(rows * len(samples), _PRIOR_PRECISION) + prior

    with progress("Starts") as advance:
        # Classes that start apart from a poor fit soon leave one of them empty, so they first move as one.
        tie = _tying(structure)
        tied = partial(_through, penalised(part.value_and_gradient, centre), tie)
        first = tie @ climb(tied, centre, curvature(centre), 1e-2, 60)[0]
        points = _starting_points(structure, first, samples[0], starts, seed)
        information = curvature(points[0])
        found = []
        for result in workers.run(
            partial(_from_start, samples, centre, information, is_whole, point) for point in points
        ):
            found.append(result)
            advance(1)
    values = np.nan_to_num([value for _, value in found], nan=-np.inf)
    # Ties go to the earlier start, so that rounding does not choose between them.
    best = found[int(np.argmax(values > values.max() - 1e-3))][0]
    best = structure.ordered(best[None], best)[0]
    share = sum(np.sum(sample.weights) for sample in samples) / prepared.people.counts.sum()
    return best, (positive(part.information(best, "forward"), _PRIOR_PRECISION) + prior) / share, values


def _tying(structure: Structure) -> Matrix:
    """The projection that makes all classes alike and equally large."""
    tie = np.eye(len(structure.names))
    for places in map(np.unique, structure.class_intercepts().T if structure.spec.class_count > 1 else ()):
        tie[np.ix_(places, places)] = 1 / len(places)
    tie[structure.positions["classes"][1:]] = 0
    return tie


def _through(objective: Objective, projection: Matrix, params: Vector) -> tuple[float, Vector]:
    value, gradient = objective(projection @ params)
    return value, projection @ gradient


def _starting_points(
    structure: Structure, tied: Vector, sample: Sample, count: int, seed: int
) -> list[Vector]:
    """First the classes part along the direction that gains most. Later starts part them at random, and move
    the intercepts of what cannot be seen directly."""
    rng, points = np.random.default_rng([seed, 5]), np.tile(tied, (count, 1))
    moved = structure.intercepts(name for name, one in structure.regressions.items() if one.hidden)
    if (classes := structure.spec.class_count) > 1:
        places = structure.class_intercepts()
        places = places[:, places[0] != places[1]]
        moved = np.setdiff1d(moved, places)
        rows = curvature_along(weighted_log_likelihood, tied, np.eye(len(tied))[places[0]], sample)
        parting = rows[:, places[0]] - rows[:, places[1]]
        direction = np.linalg.eigh(parting + parting.T)[1][:, 0]
        direction /= direction[np.abs(direction).argmax()]
        offsets = rng.normal(0, 1, (count, *places.shape))
        offsets[0] = np.linspace(-1, 1, classes)[:, None] * direction
        points[:, places] += offsets - offsets.mean(axis=1, keepdims=True)
    if structure.spec.class_starts:
        given, places = np.array(structure.spec.class_starts), structure.class_intercepts()
        points[0, places] = tied[places] + given[:, 1:] * (places[0] != places[-1])
        points[0, structure.positions["classes"][1:]] = given[1:, 0] - given[0, 0]
    noise = rng.normal(0, 1, (count - 1, len(moved)))
    points[1:, moved] = (tied[moved] + structure.starting_point()[moved]) / 2 + noise
    return list(points)


def penalised(objective: Objective, centre: Vector, precision: float = _PRIOR_PRECISION) -> Objective:
    """The objective under a normal prior around `centre`."""

    def held(params: Vector) -> tuple[float, Vector]:
        value, gradient = objective(params)
        away = np.zeros_like(params)  # Shrunk effects may follow the coefficients.
        away[: len(centre)] = params[: len(centre)] - centre
        return value - precision * float(away @ away) / 2, gradient - precision * away

    return held


def _from_start(
    samples: list[Sample], centre: Vector, information: Matrix, is_whole: bool, start: Vector
) -> Arrays:
    whole = Partitioned(weighted_log_likelihood, jax.device_put(samples), IN_PLACE)
    params, value, _ = climb(penalised(whole.value_and_gradient, centre), start, information, 1e-4, 300)
    if is_whole:
        # Optima are ranked by the likelihood itself, but the fit goes on from the point that the prior held.
        value = climb(whole.value_and_gradient, params, information, 1e-4, 100)[1]
    return params, value
