"""The result of a given or a chosen model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from popest_jax.errors import PopestError
from popest_jax.inference.groups import attempted
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.data.patterns import REST, members
from popest_jax.multilist.fitting.analysis import Analysis
from popest_jax.multilist.fitting.diagnostics import cell_deviances, degrees_of_freedom
from popest_jax.multilist.fitting.intervals import limits_of_sum
from popest_jax.multilist.fitting.searching import Outcome
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.options import Options
from popest_jax.multilist.report import notes, plots, tables
from popest_jax.multilist.report.strata import Groups, strata_result, sum_of_draws
from popest_jax.multilist.report.wording import FAMILY, SHOWN, headline, model_facts
from popest_jax.results import Draw, Estimate, Result, describe


def _tables(analysis: Analysis, size: Estimate, compared: Sequence[Analysis]) -> dict[str, pd.DataFrame]:
    found = {}
    if compared:
        found["comparison"] = tables.comparison([analysis, *compared])
    if analysis.rivals:
        found["absorbing_evidence"] = tables.absorbing_evidence(analysis)
    if (~analysis.problem.required).any():
        if analysis.plan.options.select != "all":
            found["search"] = tables.trace(analysis)
        found["models"] = tables.models(analysis)
    found["coefficients"] = tables.coefficients(analysis)
    problem, fit, cells = analysis.problem, analysis.fit, tables.shown_cells(analysis)
    model, seen = problem.model, float(fit.observed)
    found["residuals"] = tables.residuals(
        model.lists, problem.patterns[cells], fit.filled[cells], fit.means[cells]
    )
    if analysis.tally.span.any():
        found["residuals"]["suppressed"] = analysis.tally.span[0, cells] > 0
    totals = fit.filled @ members(problem.patterns.clip(0), len(model.lists))
    found["completeness"] = tables.completeness(model.used, totals[np.isin(model.lists, model.used)], size)
    if analysis.left_out:
        found["left_out"] = tables.left_out(analysis)
    return found | {"sensitivity": tables.sensitivity(seen, len(model.used), size)}


def _plots(analysis: Analysis, size: Estimate, found: Mapping[str, pd.DataFrame]) -> dict[str, Draw]:
    problem, fit, options = analysis.problem, analysis.fit, analysis.plan.options
    cells = tables.shown_cells(analysis)
    cells = cells[problem.patterns[cells] != REST]
    counts = {
        "patterns": problem.patterns[cells],
        "observed": fit.filled[cells],
        "expected": fit.means[cells],
    }
    drawn: dict[str, Draw] = {"overlaps": partial(plots.overlaps, lists=problem.model.lists, **counts)}
    if (curve := analysis.profile) and curve.settled:
        points = {"sizes": curve.sizes, "drops": curve.drops, "limits": (curve.lower, curve.upper)}
        drawn["profile"] = partial(plots.profile, **points, level=options.level)
    if "models" in found:
        chosen = float(fit.size)
        drawn["models"] = partial(
            plots.models, table=found["models"], chosen=chosen, criterion=options.criterion
        )
    if analysis.replicates is not None:
        drawn["bootstrap"] = partial(
            plots.spread, sizes=analysis.replicates[:, 0], size=size, what="Replicates"
        )
    return drawn | {"sensitivity": partial(plots.sensitivity, table=found["sensitivity"])}


def _details(analysis: Analysis) -> dict[str, Any]:
    fit, goodness = analysis.fit, analysis.goodness
    deviance = float(cell_deviances(fit).sum())
    test = {"deviance": deviance, "degrees_of_freedom": degrees_of_freedom(analysis.problem, fit)}
    details = {
        "observed": float(fit.observed),
        "bic": float(fit.criterion("bic")),
        "deviance": deviance,
        "interval": analysis.plan.options.interval,
        "goodness_of_fit": test | (goodness._asdict() if goodness else {"p_value": None, "simulations": 0}),
    }
    if analysis.replicates is not None:
        sizes = analysis.replicates[:, 0]
        details["bootstrap"] = {"replicates": len(sizes), "infinite": int(np.isinf(sizes).sum())}
    return details


def _single_result(outcome: Outcome, **fields: Any) -> Result:
    (analysis, *compared), first_notes, posterior, groups = outcome
    problem, fit, options = analysis.problem, analysis.fit, analysis.plan.options
    estimates = posterior.estimates(options.level) if posterior else analysis.estimates()
    size = estimates["N"]
    found = _tables(analysis, size, compared)
    drawn, details = _plots(analysis, size, found), _details(analysis)
    sentences = [*first_notes, *notes.notes(analysis, found)]
    sentence = headline(size, float(fit.observed), options.level, is_shrunk=False)
    if "N_averaged" in estimates:
        sentence += f" Averaged over all models, it is {describe(estimates['N_averaged'], options.level)}."
    if posterior:
        drawn["posterior"] = partial(
            plots.spread, sizes=posterior.values["N"].ravel(), size=size, what="Draws"
        )
        details |= posterior.details()
        sentences += [
            *posterior.notes(),
            "The likelihood, coefficients and residuals are those of the best fit.",
        ]
    result = Result(
        family=FAMILY,
        headline=sentence,
        model=model_facts(problem.model, problem.term_names(fit.mask), options.select),
        estimates=estimates,
        level=options.level,
        log_likelihood=float(fit.log_likelihood),
        n_parameters=int(fit.n_parameters),
        notes=sentences,
        assumptions=list(notes.assumptions(problem.model)),
        tables=found,
        shown=[name for name in SHOWN if name in found],
        plots=drawn,
        details=details,
        posterior=posterior.draws() | (groups or {}) if posterior else {},
        fitted=None if analysis.replicates is None else analysis.replicates[:, 0],
        **fields,
    )
    return posterior.checked(result) if posterior else result


def _sum_in_squares(groups: Groups, chosen: np.ndarray) -> Estimate:
    fits = list(groups.values())
    sizes = [fit.estimates["N"] for at in chosen if isinstance(fit := fits[at], Result)]
    points, lowers, uppers = np.array([(size.estimate, size.lower, size.upper) for size in sizes], float).T
    return Estimate(
        float(points.sum()), *(() if np.isnan(lowers).any() else limits_of_sum(points, lowers, uppers))
    )


def searched_result(
    outcomes: Mapping[str, Outcome | PopestError],
    model: Specification,
    observed: Observed,
    options: Options,
    first_notes: Sequence[str],
    **fields: Any,
) -> Result:
    """`fields` are further ones of the `Result`."""
    if not observed.is_grouped:
        if isinstance(outcome := outcomes[""], PopestError):
            raise outcome
        return _single_result(outcome._replace(notes=[*first_notes, *outcome.notes]), **fields)
    groups = {name: attempted(_single_result, outcome) for name, outcome in outcomes.items()}
    total = (
        partial(sum_of_draws, groups, options.level)
        if options.method == "nuts"
        else partial(_sum_in_squares, groups)
    )
    facts = model_facts(model, [str(term) for term in model.terms], options.select)
    sentences = [*first_notes, *[notes.INDEPENDENT_STRATA] * (options.interval != "none")]
    return strata_result(groups, observed, options, total, sentences, {}, model=facts, **fields)
