"""Shrunk effects, (1 | x), by empirical Bayes.

The effects u of a level, in all formulas together, are normal with a covariance S. Given S, the parameters
and the effects go to their joint mode. Given a quadratic likelihood for each level, S follows by EM. People
seldom change level, so moving all levels at once gives every level's curvature in one pass for each effect.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from popest_jax.inference.checkpoints import Arrays
from popest_jax.inference.matrices import floored_eigh
from popest_jax.inference.partitioned import Partitioned, Sample
from popest_jax.inference.rounds import Objective
from popest_jax.inference.wald import normal_quantile
from popest_jax.progress import progress
from popest_jax.register.fitting.fitted import FittedModel, Shrunk
from popest_jax.register.models.base import Model, Params
from popest_jax.register.models.parameters import Structure, Vector
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.register.solvers.stretches import Data
from popest_jax.register.solvers.tables import with_effects
from popest_jax.runtime import has_float64

# S is held towards this standard deviation by one imaginary level, so that few levels never claim to be
# alike.
_PRIOR_SD = 0.2
_ROUNDS, _EM_STEPS, _PASSES = 6, 100, 150
_SETTLED = 0.02

Blocks = Float[np.ndarray, "level effect effect"]
Places = Int[np.ndarray, "level effect"]


class Mode(NamedTuple):
    """`information` is for the parameters given the effects, and `marginal` with the effects unknown."""

    prepared: Prepared
    params: Vector
    information: Float[np.ndarray, "parameter parameter"]
    marginal: Float[np.ndarray, "parameter parameter"]
    shrunk: list[Shrunk]
    value: float
    converged: bool


def _log_likelihood(params: Params, bundle: tuple[Model, Data], weights: Array) -> Array:
    model, params = with_effects(bundle[0], params)
    return model.log_likelihood(params, bundle[1], weights)


def places_of(structure: Structure) -> dict[str, Places]:
    """For each (1 | x), where its effects lie in the vector of the parameters and then all effects."""
    first, columns = len(structure.names), {}
    for (name, group), effects in sorted(structure.model.effects.items()):
        rows = first + np.arange(np.size(effects)).reshape(np.shape(effects)[0], -1)
        columns.setdefault(group, []).append(rows[1 : 1 + len(structure.bases[name].groups[group])])
        first += rows.size
    return {group: np.hstack(parts) for group, parts in columns.items()}


def effect_names(structure: Structure, group: str) -> list[str]:
    """The formula, and its output, of each effect of a level."""
    names = sorted(name for name, basis in structure.bases.items() if group in basis.groups)
    outputs = {name: np.ravel(np.array(structure.regressions[name].outputs, object)) for name in names}
    return [f"{name}/{one}" if len(outputs[name]) > 1 else name for name in names for one in outputs[name]]


def flat_effects(structure: Structure) -> Vector:
    """All shrunk effects as one vector, in the order of `places_of`."""
    return np.concatenate(
        [np.zeros(0), *(np.ravel(one) for _, one in sorted(structure.model.effects.items()))]
    )


def drawn_points(model: FittedModel, seed: int) -> Float[np.ndarray, "point parameter"]:
    """`model.points()`, each followed by the effects, which are drawn too in the draws."""
    points, flat, first = model.points(), flat_effects(model.structure), 1 + len(model.flat)
    points = np.hstack([points, np.tile(flat, (len(points), 1))])
    rng, places = np.random.default_rng([seed, 9]), places_of(model.structure)
    for group, _, covariance in model.shrunk:
        normal = rng.standard_normal((len(points) - first, *places[group].shape))
        points[first:, places[group]] += np.einsum("lab,dlb->dla", np.linalg.cholesky(covariance), normal)
    return points


def joint_mode(
    prepared: Prepared,
    whole: Partitioned,
    hold: Callable[[Objective], Objective],
    start: Vector,
    rough: np.ndarray,
) -> Arrays:
    """What `as_mode` takes. `hold` adds any prior, and `rough` is a guess at the parameters' information."""
    objective = hold(dataclasses.replace(whole, log_likelihood=_log_likelihood).value_and_gradient)
    places = places_of(prepared.structure)
    point, count = np.append(start, flat_effects(prepared.structure)), len(start)
    spreads = [_PRIOR_SD**2 * np.eye(own.shape[1]) for own in places.values()]
    step = 1e-5 if has_float64() else 1e-2

    def curvature(moved: np.ndarray) -> Vector:
        return (gradient - objective(point + step * np.isin(np.arange(len(point)), moved))[1]) / step

    with progress("Shrunk effects") as advance:
        blocks, converged = [], False
        for number in range(_ROUNDS):
            gradient, earlier = objective(point)[1], spreads
            blocks = [
                _positive(np.stack([curvature(one)[own] for one in own.T], axis=1)) for own in places.values()
            ]
            spreads = [
                _spread(block, gradient[own] + np.einsum("lab,lb->la", block, point[own]), spread)
                for block, own, spread in zip(blocks, places.values(), spreads, strict=True)
            ]
            point, converged = _climb(objective, point, rough, list(places.values()), blocks, spreads)
            advance(1)
            change = max(
                np.abs(np.diag(new) ** 0.5 - np.diag(old) ** 0.5).max()
                for new, old in zip(spreads, earlier, strict=True)
            )
            if number and converged and change < _SETTLED:
                break
        value, gradient = objective(point)
        rows = np.stack([curvature(np.array([place])) for place in range(count)])
    information = (rows[:, :count] + rows[:, :count].T) / 2
    marginal, covariances = information, []
    for own, block, spread in zip(places.values(), blocks, spreads, strict=True):
        covariances.append(np.linalg.inv(block + np.linalg.inv(spread)))
        cross = np.einsum("pla,lab->plb", rows[:, own], np.linalg.cholesky(covariances[-1]))
        marginal = marginal - np.tensordot(cross, cross, ((1, 2), (1, 2)))
    return point, information, marginal, value, converged, *spreads, *covariances


def as_mode(prepared: Prepared, arrays: Arrays) -> Mode:
    """What `joint_mode` returned, with the data under those effects."""
    point, information, marginal, value, converged, *matrices = arrays
    structure, count = prepared.structure, len(information)
    padded = jax.device_get(ravel_pytree(structure.model.effects)[1](point[count:]))
    effects = {
        (name, group): np.array(one[1 : 1 + len(structure.bases[name].groups[group])], float)
        for (name, group), one in padded.items()
    }
    structure, groups = dataclasses.replace(structure, effects=effects), list(places_of(structure))
    partitions = [Sample((structure.model, part.data[1]), part.weights) for part in prepared.partitions]
    shrunk = list(map(Shrunk, groups, matrices, matrices[len(groups) :]))
    prepared = prepared._replace(structure=structure, partitions=partitions)
    return Mode(prepared, point[:count], information, marginal, shrunk, float(value), bool(converged))


def _positive(blocks: Blocks) -> Blocks:
    values, vectors = np.linalg.eigh((blocks + blocks.swapaxes(1, 2)) / 2)
    return (vectors * values.clip(min=0)[:, None]) @ vectors.swapaxes(1, 2)


def _spread(blocks: Blocks, slopes: Float[np.ndarray, "level effect"], spread: np.ndarray) -> np.ndarray:
    """S, where a level's log-likelihood is slopes . u - u' blocks u / 2."""
    levels, size = slopes.shape
    # Correlations are shrunk too, by as much as few levels call for.
    kept = np.where(np.eye(size), 1.0, levels / (levels + size))
    for _ in range(_EM_STEPS):
        covariance = np.linalg.inv(blocks + np.linalg.inv(spread))
        means = np.einsum("lab,lb->la", covariance, slopes)
        # The intercept takes up one level's worth, which the imaginary level gives back.
        squares = kept * (means.T @ means) + covariance.sum(axis=0) + _PRIOR_SD**2 * np.eye(size)
        spread = squares / (levels + 0.5)
    return spread


def _climb(
    objective: Objective,
    start: Vector,
    rough: np.ndarray,
    places: list[Places],
    blocks: list[Blocks],
    spreads: list[np.ndarray],
) -> tuple[Vector, bool]:
    """L-BFGS in coordinates whose unit is about one standard error."""
    from scipy.optimize import minimize

    values, vectors = floored_eigh(rough, 0.1)
    axes, count, precisions = vectors / np.sqrt(values), len(rough), [np.linalg.inv(one) for one in spreads]
    roots = [
        np.linalg.cholesky(np.linalg.inv(block + one)) for block, one in zip(blocks, precisions, strict=True)
    ]

    def scaled(vector: Vector, transposed: bool) -> Vector:
        found = np.zeros_like(vector)
        found[:count] = vector[:count] @ axes if transposed else axes @ vector[:count]
        for own, root in zip(places, roots, strict=True):
            found[own] = np.einsum("lba,lb->la" if transposed else "lab,lb->la", root, vector[own])
        return found

    def loss(along: Vector) -> tuple[float, Vector]:
        point = start + scaled(along, False)
        value, gradient = objective(point)
        for own, precision in zip(places, precisions, strict=True):
            value -= np.sum(point[own] @ precision * point[own]) / 2
            gradient[own] -= point[own] @ precision
        return -value, -scaled(gradient, True)

    limits = {"maxfun": _PASSES, "maxcor": 40, "gtol": 0.01, "ftol": 0}
    found = minimize(loss, np.zeros_like(start), jac=True, method="L-BFGS-B", options=limits)
    return start + scaled(found.x, False), bool(np.abs(found.jac).max() < 0.1)


def effects_table(model: FittedModel, level: float) -> dict[str, pd.DataFrame]:
    """Each level's effects on the logit scale, if there are any."""
    structure, frames = model.structure, []
    point, places = np.append(model.params, flat_effects(structure)), places_of(structure)
    for group, _, covariance in model.shrunk:
        levels = next(basis.groups[group] for basis in structure.bases.values() if group in basis.groups)
        keys = [[group.removeprefix("(1 | ").removesuffix(")")], levels, effect_names(structure, group)]
        estimate = point[places[group]].ravel()
        reach = normal_quantile(level) * np.einsum("laa->la", covariance).ravel() ** 0.5
        figures = {"estimate": estimate, "lower": estimate - reach, "upper": estimate + reach}
        frames.append(
            pd.DataFrame(figures, pd.MultiIndex.from_product(keys, names=["covariate", "level", "formula"]))
        )
    return {"shrunk_effects": pd.concat(frames).reset_index()} if frames else {}
