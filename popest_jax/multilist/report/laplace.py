"""The result of the default, and of any model with covariates, pooling or unknown values."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from popest_jax.multilist.data.patterns import Fitted
from popest_jax.multilist.fitting.laplace.pooling import COMPONENTS
from popest_jax.multilist.fitting.laplace.sizes import Sizes
from popest_jax.multilist.fitting.search.chosen import Chosen
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.report import common, laplace_tables, plots
from popest_jax.multilist.report.search_notes import absorbing_note
from popest_jax.multilist.report.search_tables import absorbing_evidence
from popest_jax.multilist.report.strata import strata_result
from popest_jax.results import Estimate, Result, format_number

# With more strata than this, each has its estimate and notes, and no tables or plots of its own.
_MOST_STRATA_IN_FULL = 200
_FEW_OVERLAPS = 10
_POOR_FIT = 0.01


def laplace_result(
    each_model: Sequence[Sizes],
    choice: Chosen | None,
    asked: Specification,
    notes: Sequence[str],
    **fields: Any,
) -> Result:
    """The first model's result. `choice` chose the absorbing list, and `fields` go to the `Result`."""
    found, facts, tables = each_model[0], [_facts(each) for each in each_model], {}
    observed, options, regression = found.observed, found.options, found.regression
    failures, notes = list(map(found.failure, range(len(found.seen)))), [*notes, *_shared_notes(found, asked)]
    if len(each_model) > 1:
        terms = [each.get("shrunk_terms") or ", ".join(each["terms"]) or "none" for each in facts]
        tables["comparison"] = laplace_tables.comparison(each_model, terms)
    if choice is not None and len(choice.rivals) > 1:
        tables["absorbing_evidence"] = absorbing_evidence(choice)
        notes.append(absorbing_note(choice, tables["absorbing_evidence"]))
    if regression.is_auto and options.interval != "none" and not any(failures):
        tables["uncertainty"] = laplace_tables.uncertainty(found)
    has_covariates = observed.profiles.basis is not None
    assumptions = list(common.assumptions(regression.model, regression.is_auto, has_covariates))
    shared = {"model": facts[0], "assumptions": assumptions}

    if observed.is_grouped:
        groups = {
            name: failures[at] or _single_result(found, at, size, (), {}, **shared)
            for at, (name, size) in enumerate(zip(observed.profiles.strata.index, found.each(), strict=True))
        }
        if found.whole is not None:
            columns = {"differences_in": list(COMPONENTS), "standard_deviation": found.whole.between}
            tables["between_strata"] = pd.DataFrame(columns)
        return strata_result(groups, observed, options, found.total, notes, tables, **shared, **fields)
    if failures[0]:
        raise failures[0]
    if found.simpler:
        tables["search"] = laplace_tables.steps(found)
    if found.left_out:
        tables["left_out"] = pd.DataFrame(list(found.left_out.items()), columns=["without", "N"])
    if options.interval != "none":
        fields["fitted"] = found.draws_of_total(np.arange(1))
    return _single_result(found, 0, found.total(np.arange(1)), notes, tables, **shared, **fields)


def _single_result(
    found: Sizes,
    stratum: int,
    size: Estimate,
    notes: Sequence[str],
    more: Mapping[str, pd.DataFrame],
    **fields: Any,
) -> Result:
    regression, options, cells = found.regression, found.options, laplace_tables.cells(found, stratum)
    fields["notes"] = notes = [*notes, *_stratum_notes(found, stratum, cells)]
    if len(found.seen) > _MOST_STRATA_IN_FULL:
        return common.bare_result(size, float(found.seen[stratum].round(6)), options, {}, **fields)
    value, n_parameters, details = laplace_tables.fit_measures(found, stratum)
    if ((p_value := details["goodness_of_fit"]["p_value"]) or 1) < _POOR_FIT:
        notes.append(f"The model fits poorly (p = {p_value:.2g}), so N may be biased. See the residuals.")
    tables, drawn = {**more, "coefficients": laplace_tables.coefficients(found, stratum, size)}, {}
    if regression.is_auto:
        tables["models"] = laplace_tables.scenarios(found, stratum)
        drawn["models"] = partial(plots.scenarios, table=tables["models"], size=size)
    if "fitted" in fields:
        drawn["posterior"] = partial(plots.spread, sizes=fields["fitted"], size=size, what="Draws")
    if not options.pool:
        fields |= {"log_likelihood": value, "n_parameters": n_parameters}
    used = np.array(cells.lists)[~regression.layout.absent[stratum]].tolist()
    return common.table_result(size, cells, used, options, tables, drawn, details, **fields)


def _facts(found: Sizes) -> dict[str, Any]:
    regression, basis = found.regression, found.observed.profiles.basis
    given = [name for name, role in zip(regression.names, regression.roles, strict=True) if role == "given"]
    shrunk = "every pair" + " and triple" * ("triple" in regression.roles)
    facts = common.model_facts(regression.model, given, found.options.select)
    facts |= {"heterogeneity": "averaged", "shrunk_terms": shrunk} if regression.is_auto else {}
    return facts | {"covariates": basis.labels[1:] if basis else [], "pooled": found.options.pool or None}


def _shared_notes(found: Sizes, asked: Specification) -> Iterator[str]:
    people = found.observed.profiles
    if found.regression.model.in_time != asked.in_time:
        yield "With so many lists the chain would be slow, so the model is log-linear. See --model."
    if unknown := people.low[~people.is_complete].sum():
        yield (
            f"{unknown:,.0f} people have an unknown stratum or covariate. They are kept, and shared out in "
            "the likelihood among those with the same lists (see --unknown)."
        )
    if found.regression.is_auto and found.options.interval != "none":
        yield (
            "The interval allows for dependence among all the lists together, which no table can show, by an "
            "amount measured on real tables with known totals. There, estimates were mostly too low."
        )
    elif found.options.interval != "none":
        yield "The interval takes the model as known, and is normal on the log of the unseen."
        if found.observed.is_grouped and not found.options.pool:
            yield common.INDEPENDENT_STRATA


def _stratum_notes(found: Sizes, stratum: int, cells: Fitted) -> Iterator[str]:
    absent = found.regression.layout.absent[stratum]
    is_auto, is_pooled = found.regression.is_auto, found.options.pool
    yield from common.empty_list_notes(np.array(cells.lists)[absent].tolist())
    if (~absent).sum() == 2 and is_auto and not is_pooled:
        first, second = cells.totals[~absent]
        plain = format_number(first * second / max(first + second - found.seen[stratum], 0.5))
        yield (
            "With two lists, independence cannot be tested. The estimate assumes the dependence that is "
            f"usual between real lists; independent lists (--select none) give {plain}."
        )
    elif (~absent).sum() == 2 and not is_pooled:
        yield common.TWO_LISTS
    if cells.observed @ (np.bitwise_count(cells.patterns) > 1) < _FEW_OVERLAPS:
        basis = "the other strata" if is_pooled else "the priors" if is_auto else "chance"
        yield f"Fewer than {_FEW_OVERLAPS} people are on two lists or more, so N owes much to {basis}."
