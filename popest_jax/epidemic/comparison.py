"""Several models on one series, compared by marginal likelihood and by leaving out one interval at a time."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import softmax, xlogy

from popest_jax.epidemic.estimation import Estimation, estimate
from popest_jax.epidemic.series import Series
from popest_jax.epidemic.settings import Settings
from popest_jax.epidemic.target import inspect
from popest_jax.errors import ConvergenceError
from popest_jax.inference import evidence
from popest_jax.inference.mixture import resembling
from popest_jax.inference.sandwich import unadjusted

_BRIDGE_DRAWS = 4000


def pointwise_terms(found: Estimation, series: Series, generator: np.random.Generator) -> np.ndarray:
    """The normalised log density of each reported count, for each kept draw."""
    target, past = found.target, len(series.counts)
    terms = found.sample["terms"][:, :past]
    if series.population is None and target.model.noise == "multinomial":
        # Conditioning on the total is the same as Poisson counts with the prior 1/N, whose total is gamma.
        scale = generator.gamma(series.cases, 1 / series.cases, (len(terms), 1))
        terms = terms + xlogy(series.counts, scale) - (scale - 1) * found.sample["expected"][:, :past]
    return terms[:, series.reported]


def compared(
    fits: Mapping[str, Estimation], series: Series, settings: Settings
) -> tuple[pd.DataFrame, list[str]]:
    """One row per model, best first, and notes."""
    r0 = pd.Series({name: fit.estimates["R0"].estimate for name, fit in fits.items()}, name="R0")
    if settings.method == "mle":
        heights = pd.Series({name: fit.log_likelihood for name, fit in fits.items()})
        aic = 2 * pd.Series({name: fit.target.coordinates.size for name, fit in fits.items()}) - 2 * heights
        table = pd.DataFrame({"log_likelihood": heights, "aic": aic, "weight": softmax(-aic / 2), "R0": r0})
        return table.sort_values("aic", kind="stable").rename_axis("model"), []
    scores = {name: _scores(fit, series, settings) for name, fit in fits.items()}
    best = max(scores, key=lambda name: scores[name][0].log_value)
    rows = {
        name: {
            "log_evidence": integral.log_value,
            "log_evidence_error": integral.standard_error,
            "bayes_factor": np.exp(integral.log_value - scores[best][0].log_value),
            "elpd_loo": left_out.terms.sum(),
            "elpd_difference_error": np.sqrt(len(left_out.terms))
            * np.std(left_out.terms - scores[best][1].terms),
        }
        for name, (integral, left_out) in scores.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index").assign(R0=r0).rename_axis("model")
    notes = [
        "The comparison treats the counts as independent given the curve, as the plain likelihood does, "
        "and so overstates the evidence when the outbreak began with few cases."
    ]
    for name, (_, left_out) in scores.items():
        if doubtful := int((left_out.shapes > evidence.UNRELIABLE_SHAPE).sum()):
            notes.append(
                f"Leave-one-out for {name} is unreliable in {doubtful} intervals, "
                "which sway the fit (Pareto k above 0.7)."
            )
    return table.sort_values("log_evidence", ascending=False, kind="stable"), notes


def _scores(
    found: Estimation, series: Series, settings: Settings
) -> tuple[evidence.Evidence, evidence.LeaveOneOut]:
    if settings.calibration:
        # The calibrated likelihood is no density of the data. The plain one is, and needs no new program.
        plain = dataclasses.replace(
            found.target, adjustment=unadjusted(len(found.target.coordinates.curve_names))
        )
        found = estimate(plain, series, dataclasses.replace(settings, calibration=False))
        if found.problem:
            raise ConvergenceError(f"Cannot compare the model {plain.model.dynamics.name}. {found.problem}")
    assert found.posterior is not None
    generator, target = np.random.default_rng([settings.seed, 2]), found.target
    shaping, held = (
        part.reshape(-1, part.shape[-1]) for part in np.array_split(found.posterior.positions, 2, axis=1)
    )
    integral = evidence.bridge_evidence(
        lambda points: inspect(target, points, ["log_density"])["log_density"],
        held[:: 1 + len(held) // _BRIDGE_DRAWS],
        resembling(found.peaks, shaping),
        generator,
    )
    return integral, evidence.leave_one_out(pointwise_terms(found, series, generator))
