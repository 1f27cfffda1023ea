"""What a reader must be told about a fit, and what it assumes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from popest_jax.errors import first_few
from popest_jax.multilist.fitting.analysis import Analysis
from popest_jax.multilist.fitting.diagnostics import ABOUT_AS_WELL, degrees_of_freedom
from popest_jax.multilist.fitting.selection import NOBODY
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.solvers.fits import FLOOR
from popest_jax.multilist.solvers.problem import MAX_STATES
from popest_jax.results import format_number

_POOR_FIT = 0.05
_STRONG_EVIDENCE = 6.0
_FEW_REPLICATES = 5

_EXPOSURES = {
    "fixed": "Everyone is at risk of joining the lists for the whole period.",
    "uniform": "People enter the population evenly through the period, and stay to its end.",
    "exponential": "People stay at risk for an exponentially distributed time.",
}


LINKED = "Records are linked without error: a person is recognised on every list that holds them."
NOBODY_UNSEEN = "The best fit leaves nobody unseen, so the estimate is the number seen."
INDEPENDENT_STRATA = (
    "The total's interval takes the strata's errors as independent, and so is too narrow if the model errs "
    "alike in all. --select auto allows for that."
)
TWO_LISTS = "With two lists, independence cannot be tested. If one leads to the other, N is too low."


def assumptions(model: Specification, is_auto: bool = False, has_covariates: bool = False) -> Iterator[str]:
    yield LINKED
    yield _EXPOSURES[model.exposure] if model.in_time else "The population is the same for all the lists."
    if is_auto:
        yield "Everyone has some chance of being listed. People whom no list could reach are not counted."
        yield "The dependence that no table can show is no stronger than on real tables with known totals."
    elif model.classes > 1 or model.heterogeneity or has_covariates:
        yield "People differ in how readily they are listed only as the model allows."
    else:
        yield "People are equally likely to be listed, apart from the dependence that the terms describe."
    if not is_auto:
        yield "Lists depend on each other only through the terms. No data can test that for all at once."
    for name in model.absorbing if model.in_time else ():
        yield f"Nobody joins another list after {name}."
    for earlier, later in model.ordered:
        yield f"Nobody joins {later} without being on {earlier}."


def empty_list_notes(empty: Sequence[str]) -> list[str]:
    if not empty:
        return []
    names, pronoun = first_few(map(repr, empty), limit=20), "it" if len(empty) == 1 else "them"
    return [
        f"Nobody is on {names}, so the fit is without {pronoun}, and without any term that names {pronoun}."
    ]


def notes(analysis: Analysis, tables: Mapping[str, pd.DataFrame]) -> list[str]:
    return [
        *empty_list_notes(analysis.problem.model.unused),
        *_on_the_model(analysis),
        *_on_the_estimates(analysis, tables["coefficients"]),
        *_on_the_choice(analysis, tables),
        *_on_the_interval(analysis),
    ]


def _on_the_model(analysis: Analysis) -> Iterator[str]:
    problem, fit, model = analysis.problem, analysis.fit, analysis.problem.model
    if len(model.used) == 2:
        yield TWO_LISTS
    elif (freedom := degrees_of_freedom(problem, fit)) is not None and freedom <= 0:
        yield "The model has a parameter for every cell, so its fit cannot be tested."
    if problem.kernel.is_sparse and analysis.left_out:
        remedy = " --diagnostics runs it, slowly." if 2 ** len(model.lists) <= MAX_STATES else ""
        yield f"With so many lists, the goodness-of-fit test was not run.{remedy}"
    if problem.redundant:
        yield f"Left out, as they add nothing to the model: {first_few(problem.redundant, limit=20)}."
    present = {frozenset(problem.terms[index].lists) for index in np.flatnonzero(fit.mask)}
    present |= {frozenset(term.lists) for term in problem.redundant}
    for term in model.terms:
        if len(term.lists) > 2 and any(frozenset(term.lists) - {name} not in present for name in term.lists):
            yield f"{term} is fitted without some terms below it. Add them for a hierarchical model."
    if model.absorbing and not model.in_time:
        yield "Pair terms only approximate an absorbing list. The chain models it exactly."
    if model.heterogeneity == "chao":
        yield "Chao's model estimates a lower bound for N."
    if analysis.goodness and analysis.goodness.p_value < _POOR_FIT:
        p_value = f"{analysis.goodness.p_value:.2g}"
        yield f"The model fits poorly (p = {p_value} by simulation), so N may be biased. See the residuals."


def _on_the_estimates(analysis: Analysis, coefficients: pd.DataFrame) -> Iterator[str]:
    problem, fit = analysis.problem, analysis.fit
    is_floored = fit.mask & (fit.params == FLOOR)
    if empty := problem.term_names(is_floored):
        yield f"Nobody is in the overlap of {first_few(empty, limit=10)}, so those cells are fitted as zero."
    if (is_floored & problem.is_heterogeneity).any():
        yield f"Fewer than {problem.model.classes} classes fit just as well, so the fit uses fewer."
    if vague := list(coefficients["parameter"][coefficients["estimate"].isna()]):
        yield f"The data fix N but not {first_few(vague, limit=10)}, each at a boundary or confounded."
    if fit.unseen <= NOBODY:
        yield NOBODY_UNSEEN


def absorbing_note(analysis: Analysis, evidence: pd.DataFrame) -> str:
    best, second = evidence.head(2).to_dict("records")
    chosen = (
        "no absorbing list" if not analysis.problem.model.absorbing else f"{best['absorbing']} as absorbing"
    )
    return f"BIC chose {chosen}." + (
        f" The evidence is weak: {second['absorbing']} is only {second['difference']:.1f} behind, and "
        f"gives N = {format_number(second['N'])}."
        if second["difference"] < _STRONG_EVIDENCE
        else ""
    )


def _on_the_choice(analysis: Analysis, tables: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    criterion = analysis.plan.options.criterion.upper()
    if "absorbing_evidence" in tables:
        yield absorbing_note(analysis, tables["absorbing_evidence"])
    if "models" not in tables:
        return
    sizes = tables["models"]["N"][tables["models"]["difference"] <= ABOUT_AS_WELL]
    if len(sizes) > 1:
        low, high = format_number(sizes.min()), format_number(sizes.max())
        close = f"{len(sizes):,} models whose {criterion} is at most {ABOUT_AS_WELL:g} above the chosen one's"
        if analysis.has_every_model:
            yield f"N runs from {low} to {high} over all the {close}."
        else:
            yield f"N runs at least from {low} to {high}, over {close}. There are too many models to fit all."
    if skipped := int(tables["models"]["N"].isna().sum()):
        yield f"The search passed over {skipped:,} of {len(tables['models']):,} models without an estimate."


def _on_the_interval(analysis: Analysis) -> Iterator[str]:
    options = analysis.plan.options
    has_chosen = options.choose_absorbing or (~analysis.problem.required).any()
    if options.interval == "profile" and has_chosen:
        yield "A profile interval takes the chosen model as known, and is too narrow. Prefer the bootstrap."
    if analysis.replicates is None:
        return
    count = len(analysis.replicates)
    if has_chosen:
        yield f"The interval is from {count:,} bootstrap replicates, each repeating the choice of model."
    if infinite := int(np.isinf(analysis.replicates[:, 0]).sum()):
        yield f"{infinite:,} of {count:,} replicates have no finite estimate, and count as infinity."
    if count * (1 - options.level) / 2 < _FEW_REPLICATES:
        yield f"{count:,} replicates are too few to place the limits well. Raise --replicates."
    if analysis.is_nearly_complete:
        yield "Under one person is unseen, so the interval is widened to hold the profile interval as well."
    lower, upper = analysis.limits()
    if not lower <= analysis.fit.size * (1 + 1e-9) <= upper * (1 + 2e-9):
        yield "The estimate lies outside its interval, as resamples mostly choose other models."
