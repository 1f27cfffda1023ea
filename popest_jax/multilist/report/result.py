"""An analysis as a `Result`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from popest_jax.errors import PopestError
from popest_jax.inference.groups import attempted
from popest_jax.multilist.data.patterns import REST
from popest_jax.multilist.fitting.analysis import Analysis
from popest_jax.multilist.fitting.diagnostics import cell_deviances, degrees_of_freedom
from popest_jax.multilist.fitting.intervals import limits_of_sum
from popest_jax.multilist.fitting.pipeline import Outcome
from popest_jax.multilist.fitting.plan import Plan
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.report import notes, plots, tables
from popest_jax.results import Draw, Estimate, Result, describe, format_number, grouped

FAMILY = "multilist"

_SHOWN = ("comparison", "absorbing_evidence", "search", "left_out")


def _model_facts(model: Specification, terms: Sequence[str], select: str) -> dict[str, Any]:
    return {
        "kind": model.equations.name,
        "lists": list(model.used),
        "terms": list(terms),
        "absorbing": list(model.absorbing),
        "ordered": [",".join(pair) for pair in model.ordered],
        "exposure": model.exposure if model.in_time else None,
        "windows": [f"{name}={start:g},{end:g}" for name, start, end in model.windows],
        "heterogeneity": model.heterogeneity,
        "classes": model.classes if model.classes > 1 else None,
        "select": select,
    }


def _headline(size: Estimate, observed: float, level: float, subject: str = "The population") -> str:
    return f"{subject} is estimated at {describe(size, level)}, of whom {format_number(observed)} were seen."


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
    found["residuals"] = tables.residuals(analysis)
    if analysis.left_out:
        found["left_out"] = tables.left_out(analysis)
    return found | {"sensitivity": tables.sensitivity(analysis, size)}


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


def single_result(outcome: Outcome, **fields: Any) -> Result:
    (analysis, *compared), first_notes, posterior = outcome
    problem, fit, options = analysis.problem, analysis.fit, analysis.plan.options
    estimates = posterior.estimates(options.level) if posterior else analysis.estimates()
    size = estimates["N"]
    found = _tables(analysis, size, compared)
    drawn, details = _plots(analysis, size, found), _details(analysis)
    sentences = [*first_notes, *notes.notes(analysis, found)]
    headline = _headline(size, float(fit.observed), options.level)
    if "N_averaged" in estimates:
        headline += f" Averaged over all models, it is {describe(estimates['N_averaged'], options.level)}."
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
        headline=headline,
        model=_model_facts(problem.model, problem.term_names(fit.mask), options.select),
        estimates=estimates,
        level=options.level,
        log_likelihood=float(fit.log_likelihood),
        n_parameters=int(fit.n_parameters),
        notes=sentences,
        assumptions=list(notes.assumptions(problem.model)),
        tables=found,
        shown=[name for name in _SHOWN if name in found],
        plots=drawn,
        details=details,
        posterior=posterior.draws() if posterior else {},
        fitted=None if analysis.replicates is None else analysis.replicates[:, 0],
        **fields,
    )
    return posterior.checked(result) if posterior else result


def _total(fits: Sequence[Result], level: float) -> Estimate:
    if fits[0].posterior:
        from popest_jax.inference import diagnostics

        draws = np.sum([fit.posterior["N"] for fit in fits], axis=0)
        return diagnostics.summarise(draws, level, diagnostics.mixing(draws))
    sizes = [fit.estimates["N"] for fit in fits]
    points, lowers, uppers = np.array([(size.estimate, size.lower, size.upper) for size in sizes], float).T
    return Estimate(
        float(points.sum()), *(() if np.isnan(lowers).any() else limits_of_sum(points, lowers, uppers))
    )


def grouped_result(
    groups: Mapping[str, Result | PopestError], plan: Plan, first_notes: Sequence[str], **fields: Any
) -> Result:
    """The groups' results, and their total when every group has one."""
    options = plan.options
    fits = [group for group in groups.values() if isinstance(group, Result)]
    facts = _model_facts(plan.model, [str(term) for term in plan.model.terms], options.select)
    fields |= {"family": FAMILY, "model": facts, "level": options.level, "notes": list(first_notes)}
    if len(fits) < len(groups):
        fields["notes"].append("There is no total, as some groups have no estimate. Merge them with others.")
        return grouped(groups, "N", **fields)
    total, observed = _total(fits, options.level), sum(fit.details["observed"] for fit in fits)
    return grouped(
        groups,
        "N",
        headline=_headline(total, observed, options.level, f"The total over {len(groups):,} groups"),
        estimates={"N": total},
        log_likelihood=sum(fit.log_likelihood or 0.0 for fit in fits),
        n_parameters=sum(fit.n_parameters or 0 for fit in fits),
        details={"observed": observed, "interval": options.interval},
        **fields,
    )


def build_result(
    plan: Plan,
    outcomes: Mapping[str, Outcome | PopestError],
    is_grouped: bool,
    notes: Sequence[str],
    provenance: Mapping[str, Any],
) -> Result:
    if is_grouped:
        groups = {name: attempted(single_result, outcome) for name, outcome in outcomes.items()}
        return grouped_result(groups, plan, notes, provenance=provenance)
    if isinstance(outcome := outcomes[""], PopestError):
        raise outcome
    return single_result(outcome._replace(notes=[*notes, *outcome.notes]), provenance=provenance)
