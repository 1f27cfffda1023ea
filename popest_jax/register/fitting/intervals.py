"""The uncertainty of the coefficients: by resampling, from the curvature, or from the posterior."""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from popest_jax.errors import first_few
from popest_jax.inference import blb
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.partitioned import Partitioned, Scores
from popest_jax.inference.rounds import Matrix
from popest_jax.inference.spread import Little, spread_of
from popest_jax.inference.subsets import draw_subsets
from popest_jax.inference.wald import Uncertainty, normal_quantile, uncertainty, wald_estimate
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.search import Maximum, influence_matrix
from popest_jax.register.fitting.shrinkage import Mode, effect_names
from popest_jax.register.models.parameters import Structure, Vector
from popest_jax.register.options import Options
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.register.solvers.stretches import weighted_log_likelihood
from popest_jax.results import Estimate

if TYPE_CHECKING:
    from popest_jax.inference.nuts import Posterior

# Draws kept for the intervals of counts and probabilities.
_KEPT_DRAWS = 500
# Resampling cannot judge a coefficient when one person carries this share of its variance.
_THIN_SHARE = 0.1
_EDGE_LOGIT = 7.0


class Inference(NamedTuple):
    """The coefficients with their intervals, and the model with draws for those of other quantities."""

    model: FittedModel
    estimates: dict[str, Estimate]
    n_parameters: int
    notes: list[str]
    posterior: "Posterior | None" = None

    def with_effects(self, mode: Mode, level: float) -> "Inference":
        """The draws take the shrunk effects as known, so the intervals gain what that leaves out."""
        to_user, estimates, notes = self.model.structure.to_user, dict(self.estimates), list(self.notes)
        given, marginal = (
            uncertainty(one).standard_errors(to_user) for one in (mode.information, mode.marginal)
        )
        for (name, one), extra in zip(
            self.estimates.items(), np.nan_to_num(marginal**2 - given**2).clip(min=0), strict=True
        ):
            if one.lower is not None and one.upper is not None and one.estimate is not None:
                reach = np.hypot(
                    [one.estimate - one.lower, one.upper - one.estimate], normal_quantile(level) * extra**0.5
                )
                error = float(np.hypot(one.standard_error or 0, extra**0.5))
                estimates[name] = Estimate(
                    one.estimate, one.estimate - float(reach[0]), one.estimate + float(reach[1]), error
                )
        for group, spread, _ in mode.shrunk:
            names = effect_names(self.model.structure, group)
            estimates |= {
                f"{name}/sd{group}": Estimate(float(sd))
                for name, sd in zip(names, np.diag(spread) ** 0.5, strict=True)
            }
        notes.append(
            "The log-likelihood and the AIC take the shrunk effects as given, and do not count them."
        )
        return self._replace(
            model=dataclasses.replace(self.model, shrunk=mode.shrunk), estimates=estimates, notes=notes
        )

    def widened(self, dispersion: float) -> "Inference":
        """With every variance multiplied by `dispersion`."""
        if dispersion == 1:
            return self
        model, factor, estimates = self.model, dispersion**0.5, dict(self.estimates)
        for name, one in self.estimates.items():
            if one.lower is not None and one.upper is not None and one.estimate is not None:
                limits = (one.estimate + factor * (limit - one.estimate) for limit in (one.lower, one.upper))
                estimates[name] = Estimate(
                    one.estimate, *limits, standard_error=factor * (one.standard_error or 0)
                )
        draws = model.params + factor * (model.draws - model.params)
        return self._replace(model=dataclasses.replace(model, draws=draws), estimates=estimates)


def infer(
    prepared: Prepared, whole: Partitioned, found: Maximum, options: Options, checkpoints: Checkpoints
) -> Inference:
    """The intervals that the options ask for, or Wald's where resampling cannot be trusted."""
    if options.method == "nuts":
        return _from_posterior(prepared, whole, found, options, checkpoints)
    structure, params = prepared.structure, found.optimum.params
    curvature = uncertainty(found.optimum.information)
    values, notes = structure.to_user @ params, []
    estimates = [Estimate(float(value)) for value in values]
    draws, by_curvature = np.zeros((0, len(params))), np.full(len(params), options.interval == "wald")
    if options.interval in ("blb", "bootstrap") and curvature.rank:
        scores = found.scores or whole.scores(
            params, influence_matrix(structure, found.optimum.information), "forward"
        )
        littles = _resample(prepared, whole, found, scores, options, checkpoints)
        errors = curvature.standard_errors(structure.to_user)
        limits = spread_of(littles, structure.to_user, errors, options.level)
        by_curvature = np.isnan(limits.lower) | scores.resting_on_few(_THIN_SHARE)
        estimates = [
            Estimate(*map(float, (value, value + min(lower, 0), value + max(upper, 0), error)))
            for value, lower, upper, error in zip(values, *limits[:3], strict=True)
        ]
        draws = _pooled(littles, np.all(limits.sound[:, ~by_curvature], axis=1) & ~by_curvature.all(), params)
        if not found.exact and (not len(draws) or (by_curvature & np.isfinite(errors)).any()):
            curvature = uncertainty(checkpoints.once("hessian", lambda: (whole.information(params),))[0])
        notes = _resampling_notes(structure, littles, by_curvature & np.isfinite(errors))
    errors = curvature.standard_errors(structure.to_user)
    for place in np.flatnonzero(by_curvature | np.isnan(errors)):
        estimates[place] = wald_estimate(values[place], errors[place], options.level)
    drawn_from = "resamples" if len(draws) or options.interval == "none" else "normal"
    if drawn_from == "normal":
        draws = _normal_draws(params, curvature.covariance, options.seed)
    count = count_parameters(structure, params, curvature)
    notes = _undetermined_notes(structure, params, curvature, count) + notes
    model = FittedModel(structure, params, draws, curvature.flat.T, drawn_from)
    return Inference(model, dict(zip(structure.names, estimates, strict=True)), count, notes)


def _resample(
    prepared: Prepared,
    whole: Partitioned,
    found: Maximum,
    scores: Scores,
    options: Options,
    checkpoints: Checkpoints,
) -> list[Little]:
    at = (found.optimum.params, found.optimum.information)
    shared: dict[str, Any] = {
        "replicates": options.replicates,
        "seed": options.seed,
        "workers": whole.workers,
        "checkpoints": checkpoints,
    }
    if options.subsets is None:
        return blb.ordinary_bootstrap(weighted_log_likelihood, prepared.everyone(), *at, **shared)
    influence = [
        values[0, : len(members)] for values, members in zip(scores.by_unit, prepared.members, strict=True)
    ]
    subsets = draw_subsets(prepared.people.counts, options.subsets, options.seed, np.concatenate(influence))
    samples = partial(prepared.samples, subsets)
    return blb.little_bootstraps(weighted_log_likelihood, samples, *at, subsets=options.subsets, **shared)


def _pooled(littles: list[Little], sound: Bool[np.ndarray, " subset"], params: Vector) -> np.ndarray:
    """Resample estimates from each trusted subset in turn, or none if such subsets are few."""
    if 2 * sound.sum() < len(sound):
        return np.zeros((0, len(params)))
    deviations = np.stack(
        [little.deviations for little, ok in zip(littles, sound, strict=True) if ok], axis=1
    )
    deviations = deviations.reshape(-1, len(params))
    return params + deviations[~np.isnan(deviations).any(axis=1)][:_KEPT_DRAWS]


def _normal_draws(params: Vector, covariance: Matrix, seed: int) -> np.ndarray:
    """Draws with exactly this mean and covariance."""
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(values.clip(min=0))) @ vectors.T
    normal = np.random.default_rng([seed, 8]).standard_normal(
        (max(_KEPT_DRAWS, 2 * len(params)), len(params))
    )
    return params + np.sqrt(len(normal)) * np.linalg.qr(normal - normal.mean(axis=0))[0] @ root


def _named(structure: Structure, mask: Bool[np.ndarray, " parameter"]) -> str:
    return first_few([structure.names[place] for place in np.flatnonzero(mask)], limit=12)


def _resampling_notes(structure: Structure, littles: list[Little], replaced: np.ndarray) -> list[str]:
    failed = np.concatenate([np.isnan(little.deviations).any(axis=1) for little in littles])
    notes = []
    if failed.any():
        notes.append(f"{failed.sum():,} of {len(failed):,} resamples did not converge, and are left out.")
    if replaced.any():
        notes.append(
            f"Too few people bear on {_named(structure, replaced)} for resampling to be trusted, so those "
            "intervals come from the curvature of the full likelihood."
        )
    return notes


def _at_edge(structure: Structure, params: Vector, curvature: Uncertainty) -> Bool[np.ndarray, " parameter"]:
    """The undetermined parameters of formulas in which one of them has run off towards infinity."""
    at_edge, open_ = np.zeros(len(params), bool), curvature.undetermined
    for places in structure.positions.values():
        block = np.isin(np.arange(len(params)), places) & open_
        at_edge |= block & (np.abs(params[block]).max(initial=0) > _EDGE_LOGIT)
    return at_edge


def count_parameters(structure: Structure, params: Vector, curvature: Uncertainty) -> int:
    """For the AIC: a probability at 0 or 1 was estimated and counts, a direction along a ridge does not."""
    inside = curvature.flat[~_at_edge(structure, params, curvature)]
    return len(params) - int((np.linalg.svd(inside, compute_uv=False) > 0.1).sum())


def _undetermined_notes(
    structure: Structure, params: Vector, curvature: Uncertainty, count: int
) -> list[str]:
    at_edge = _at_edge(structure, params, curvature)
    unknown = np.isnan(curvature.standard_errors(structure.to_user))
    at_edge |= (np.abs(structure.to_user) @ (curvature.undetermined & ~at_edge) == 0) & unknown
    notes = []
    if (ridge := unknown & ~at_edge).any():
        notes.append(
            f"Only {count} of {len(params)} parameters can be estimated: the data cannot tell "
            f"{_named(structure, ridge)} apart from other values that fit as well. Their values are "
            "arbitrary, and they have no intervals."
        )
    if (edge := unknown & at_edge).any():
        notes.append(
            f"A probability is estimated at the boundary, 0 or 1, through {_named(structure, edge)}. The "
            "size of such a coefficient means nothing, and it has no interval. Other intervals take that "
            "probability as known, and so may be too narrow."
        )
    return notes


def _from_posterior(
    prepared: Prepared, whole: Partitioned, found: Maximum, options: Options, checkpoints: Checkpoints
) -> Inference:
    from popest_jax.register.fitting.posterior import sample_posterior

    structure, optimum = prepared.structure, found.optimum
    posterior = sample_posterior(prepared, whole, optimum, options, checkpoints)
    draws = structure.ordered(posterior.positions.reshape(-1, len(optimum.params)), optimum.params)
    kept = draws[np.linspace(0, len(draws) - 1, min(len(draws), _KEPT_DRAWS)).astype(int)]
    curvature, notes = uncertainty(optimum.information), posterior.notes()
    if (open_ := np.isnan(curvature.standard_errors(structure.to_user))).any():
        notes.append(
            f"The data alone do not determine {_named(structure, open_)}: their posterior rests on the prior."
        )
    model = FittedModel(structure, np.median(draws, axis=0), kept, kept[:0], "posterior")
    count = count_parameters(structure, optimum.params, curvature)
    return Inference(model, posterior.estimates(options.level), count, notes, posterior)
