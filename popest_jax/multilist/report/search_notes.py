"""What a reader must be told about a given or a chosen model."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from popest_jax.errors import first_few
from popest_jax.multilist.fitting.search.chosen import Chosen
from popest_jax.multilist.fitting.search.diagnostics import ABOUT_AS_WELL, degrees_of_freedom
from popest_jax.multilist.fitting.search.selection import NOBODY
from popest_jax.multilist.report.common import NOBODY_UNSEEN, TWO_LISTS, empty_list_notes
from popest_jax.multilist.solvers.kernels import MAX_STATES
from popest_jax.multilist.solvers.maximum_likelihood import FLOOR
from popest_jax.results import format_number

_POOR_FIT = 0.05
_STRONG_EVIDENCE = 6.0
_FEW_REPLICATES = 5


def notes(chosen: Chosen, tables: Mapping[str, pd.DataFrame]) -> list[str]:
    """All the notes on a fit, whose `tables` are made."""
    return [
        *(other for other in chosen.compared if isinstance(other, str)),
        *empty_list_notes(chosen.space.model.unused),
        *_on_the_model(chosen),
        *_on_the_estimates(chosen, tables["coefficients"]),
        *_on_the_choice(chosen, tables),
        *_on_the_interval(chosen),
    ]


def _on_the_model(chosen: Chosen) -> Iterator[str]:
    space, fit, model = chosen.space, chosen.fit, chosen.space.model
    if len(model.used) == 2:
        yield TWO_LISTS
    elif (freedom := degrees_of_freedom(space, fit)) is not None and freedom <= 0:
        yield "The model has a parameter for every cell, so its fit cannot be tested."
    if space.kernel.is_sparse and chosen.left_out:
        remedy = " --diagnostics runs it, slowly." if 2 ** len(model.lists) <= MAX_STATES else ""
        yield f"With so many lists, the goodness-of-fit test was not run.{remedy}"
    if space.redundant:
        yield f"Left out, as they add nothing to the model: {first_few(space.redundant, limit=20)}."
    present = {frozenset(space.terms[index].lists) for index in np.flatnonzero(fit.mask)}
    present |= {frozenset(term.lists) for term in space.redundant}
    for term in model.terms:
        if len(term.lists) > 2 and any(frozenset(term.lists) - {name} not in present for name in term.lists):
            yield f"{term} is fitted without some terms below it. Add them for a hierarchical model."
    if model.absorbing and not model.in_time:
        yield "Pair terms only approximate an absorbing list. The chain models it exactly."
    if model.is_penalised:
        yield (
            "The likelihood of these classes has no maximum: a class that is ever harder to list fits ever "
            "better. So their factors have a weak prior, on which N, its upper limit and the criteria depend."
        )
    if model.heterogeneity == "chao":
        yield "Chao's model estimates a lower bound for N."
    if chosen.goodness and chosen.goodness.p_value < _POOR_FIT:
        p_value = f"{chosen.goodness.p_value:.2g}"
        yield f"The model fits poorly (p = {p_value} by simulation), so N may be biased. See the residuals."


def _on_the_estimates(chosen: Chosen, coefficients: pd.DataFrame) -> Iterator[str]:
    space, fit = chosen.space, chosen.fit
    is_floored = fit.mask & (fit.params == FLOOR)
    if empty := space.term_names(is_floored):
        yield f"Nobody is in the overlap of {first_few(empty, limit=10)}, so those cells are fitted as zero."
    if (is_floored & space.is_heterogeneity).any():
        yield f"Fewer than {space.model.classes} classes fit just as well, so the fit uses fewer."
    if vague := list(coefficients["parameter"][coefficients["estimate"].isna()]):
        yield f"The data fix N but not {first_few(vague, limit=10)}, each at a boundary or confounded."
    if fit.unseen <= NOBODY:
        yield NOBODY_UNSEEN


def absorbing_note(chosen: Chosen, evidence: pd.DataFrame) -> str:
    """Which list was chosen as absorbing, and whether that was a close call."""
    best, second = evidence.head(2).to_dict("records")
    name = "no absorbing list" if not chosen.space.model.absorbing else f"{best['absorbing']} as absorbing"
    return f"BIC chose {name}." + (
        f" The evidence is weak: {second['absorbing']} is only {second['difference']:.1f} behind, and "
        f"gives N = {format_number(second['N'])}."
        if second["difference"] < _STRONG_EVIDENCE
        else ""
    )


def _on_the_choice(chosen: Chosen, tables: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    criterion = chosen.options.criterion.upper()
    if "absorbing_evidence" in tables:
        yield absorbing_note(chosen, tables["absorbing_evidence"])
    if "models" not in tables:
        return
    sizes = tables["models"]["N"][tables["models"]["difference"] <= ABOUT_AS_WELL]
    if len(sizes) > 1:
        low, high = format_number(sizes.min()), format_number(sizes.max())
        close = f"{len(sizes):,} models whose {criterion} is at most {ABOUT_AS_WELL:g} above the chosen one's"
        if chosen.has_every_model:
            yield f"N runs from {low} to {high} over all the {close}."
        else:
            yield f"N runs at least from {low} to {high}, over {close}. There are too many models to fit all."
    if skipped := int(tables["models"]["N"].isna().sum()):
        yield f"The search passed over {skipped:,} of {len(tables['models']):,} models without an estimate."


def _on_the_interval(chosen: Chosen) -> Iterator[str]:
    options = chosen.options
    has_chosen = options.choose_absorbing or (~chosen.space.required).any()
    if options.interval == "profile" and has_chosen:
        yield "A profile interval takes the chosen model as known, and is too narrow. Prefer the bootstrap."
    if chosen.replicates is None:
        return
    count = len(chosen.replicates)
    if has_chosen:
        yield f"The interval is from {count:,} bootstrap replicates, each repeating the choice of model."
    if infinite := int(np.isinf(chosen.replicates[:, 0]).sum()):
        yield f"{infinite:,} of {count:,} replicates have no finite estimate, and count as infinity."
    if count * (1 - options.level) / 2 < _FEW_REPLICATES:
        yield f"{count:,} replicates are too few to place the limits well. Raise --replicates."
    if chosen.is_nearly_complete:
        yield "Under one person is unseen, so the interval is widened to hold the profile interval as well."
    lower, upper = chosen.limits()
    if not lower <= chosen.fit.size * (1 + 1e-9) <= upper * (1 + 2e-9):
        yield "The estimate lies outside its interval, as resamples mostly choose other models."
