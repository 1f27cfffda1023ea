"""The result of the default, and of any model with covariates, pooling or unknown values."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from popest_jax.multilist.data.patterns import members
from popest_jax.multilist.fitting.estimation import Estimation
from popest_jax.multilist.fitting.pipeline import Averages
from popest_jax.multilist.report import averaged_tables as own
from popest_jax.multilist.report import notes, plots, tables
from popest_jax.multilist.report.strata import strata_result
from popest_jax.multilist.report.wording import FAMILY, SHOWN, headline, model_facts
from popest_jax.results import Estimate, Result, format_number

# With more strata than this, each has its estimate and notes, and no tables or plots of its own.
MOST_STRATA_IN_FULL = 200

_FEW_OVERLAPS = 10
_POOR_FIT = 0.01


def _facts(found: Estimation) -> dict[str, Any]:
    regression, basis = found.regression, found.observed.profiles.basis
    given = [name for name, role in zip(regression.names, regression.roles, strict=True) if role == "given"]
    shrunk = "every pair" + " and triple" * ("triple" in regression.roles)
    facts = model_facts(regression.model, given, found.options.select)
    facts |= {"heterogeneity": "averaged", "shrunk_terms": shrunk} if regression.is_auto else {}
    return facts | {"covariates": basis.labels[1:] if basis else [], "pooled": found.options.pool or None}


def _shared_notes(found: Estimation) -> Iterator[str]:
    people = found.observed.profiles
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
            yield notes.INDEPENDENT_STRATA


def _stratum_notes(found: Estimation, stratum: int, cells: dict[str, np.ndarray]) -> Iterator[str]:
    lists, absent = np.array(found.observed.lists), found.absent[stratum]
    yield from notes.empty_list_notes(lists[absent].tolist())
    if (~absent).sum() == 2 and not found.options.pool:
        if found.regression.is_auto:
            first, second = cells["observed"] @ members(cells["patterns"], len(lists))[:, ~absent]
            plain = format_number(first * second / max(first + second - found.seen[stratum], 0.5))
            yield (
                "With two lists, independence cannot be tested. The estimate assumes the dependence that is "
                f"usual between real lists; independent lists (--select none) give {plain}."
            )
        else:
            yield notes.TWO_LISTS
    if cells["observed"] @ (np.bitwise_count(cells["patterns"]) > 1) < _FEW_OVERLAPS:
        basis = (
            "the other strata"
            if found.options.pool
            else "the priors"
            if found.regression.is_auto
            else "chance"
        )
        yield f"Fewer than {_FEW_OVERLAPS} people are on two lists or more, so N owes much to {basis}."


def _result(
    found: Estimation,
    stratum: int,
    size: Estimate,
    first_notes: Sequence[str] = (),
    more: dict[str, pd.DataFrame] | None = None,
    **fields: Any,
) -> Result:
    regression, options, seen = found.regression, found.options, float(found.seen[stratum].round(6))
    cells, lists = own.cells(found, stratum), found.observed.lists
    sentences = [*first_notes, *_stratum_notes(found, stratum, cells)]
    details: dict[str, Any] = {"observed": seen, "interval": options.interval}
    if len(found.seen) <= MOST_STRATA_IN_FULL:
        measures, present = own.fit_measures(found, stratum), ~found.absent[stratum]
        likelihood = {name: measures.pop(name) for name in ("log_likelihood", "n_parameters")}
        details |= measures
        if ((p_value := measures["goodness_of_fit"]["p_value"]) or 1) < _POOR_FIT:
            sentences.append(
                f"The model fits poorly (p = {p_value:.2g}), so N may be biased. See the residuals."
            )
        totals = cells["observed"] @ members(cells["patterns"], len(lists))
        frames = (more or {}) | {
            "completeness": tables.completeness(np.array(lists)[present].tolist(), totals[present], size),
            "coefficients": own.coefficients(found, stratum, size),
            "residuals": tables.residuals(lists, **cells),
            "sensitivity": tables.sensitivity(seen, int(present.sum()), size),
        }
        drawn = {"overlaps": partial(plots.overlaps, lists=lists, **cells)}
        if regression.is_auto:
            frames["models"] = own.scenarios(found, stratum)
            drawn["models"] = partial(plots.scenarios, table=frames["models"], size=size)
        if (draws := fields.get("fitted")) is not None:
            drawn["posterior"] = partial(plots.spread, sizes=draws, size=size, what="Draws")
        drawn["sensitivity"] = partial(plots.sensitivity, table=frames["sensitivity"])
        fields |= {"tables": frames, "plots": drawn, "shown": [name for name in SHOWN if name in frames]}
        fields |= {} if options.pool else likelihood
    return Result(
        family=FAMILY,
        headline=headline(size, seen, options.level, regression.is_auto),
        estimates={"N": size},
        level=options.level,
        notes=sentences,
        details=details,
        **fields,
    )


def _comparison(estimations: Sequence[Estimation]) -> pd.DataFrame:
    rows = []
    for found in estimations:
        strata = np.arange(len(found.seen))
        size = Estimate(None) if any(map(found.failure, strata.tolist())) else own.size_of(found, strata)
        measures = pd.DataFrame([own.fit_measures(found, at) for at in strata.tolist()])
        value, count, bic = (measures[name].sum() for name in ("log_likelihood", "n_parameters", "bic"))
        row = {
            "model": tables.label(found.regression.model),
            "N": size.estimate,
            "lower": size.lower,
            "upper": size.upper,
        }
        terms = _facts(found).get("shrunk_terms") or ", ".join(_facts(found)["terms"]) or "none"
        rows.append(row | {"aic": 2 * count - 2 * value, "bic": bic, "n_parameters": count, "terms": terms})
    return pd.DataFrame(rows).astype(dict.fromkeys(("N", "lower", "upper"), float))


def averaged_result(averages: Averages, first_notes: Sequence[str], **fields: Any) -> Result:
    """`fields` are further ones of the `Result`."""
    found, more = averages.estimations[0], {}
    observed, options, regression = found.observed, found.options, found.regression
    strata, has_interval = np.arange(len(found.seen)), options.interval != "none"
    failures = [found.failure(stratum) for stratum in strata.tolist()]
    sentences = [*first_notes, *averages.notes, *_shared_notes(found)]
    if len(averages.estimations) > 1:
        more["comparison"] = _comparison(averages.estimations)
    if averages.choice is not None and averages.choice.rivals:
        more["absorbing_evidence"] = tables.absorbing_evidence(averages.choice)
        sentences.append(notes.absorbing_note(averages.choice, more["absorbing_evidence"]))
    if regression.is_auto and has_interval and not any(failures):
        more["uncertainty"] = own.uncertainty(found, strata)
    assumptions = notes.assumptions(regression.model, regression.is_auto, observed.profiles.basis is not None)
    common = {"model": _facts(found), "assumptions": list(assumptions)}

    if not observed.is_grouped:
        if failures[0]:
            raise failures[0]
        more |= {"search": own.steps(found)} if found.simpler else {}
        if found.left_out:
            more["left_out"] = pd.DataFrame(
                {"without": list(found.left_out), "N": list(found.left_out.values())}
            )
        draws = found.total(strata) if has_interval else None
        return _result(
            found, 0, own.size_of(found, strata), sentences, more, fitted=draws, **common, **fields
        )
    limits = found.each(strata) if has_interval else np.zeros((2, len(strata)))
    groups = {
        name: failures[at]
        or _result(found, at, own.size_of(found, strata[at : at + 1], limits[:, at]), **common)
        for at, name in enumerate(observed.profiles.strata.index)
    }
    more |= {"between_strata": own.between_strata(found)} if options.pool else {}
    return strata_result(
        groups, observed, options, partial(own.size_of, found), sentences, more, **common, **fields
    )
