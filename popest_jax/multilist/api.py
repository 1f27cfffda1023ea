"""The entry point: from a table and options to a result."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from popest_jax.errors import InputError
from popest_jax.files import PathLike, check_folder
from popest_jax.multilist.data.overlaps import Observed, read_overlaps
from popest_jax.multilist.fitting.pipeline import run_plans
from popest_jax.multilist.fitting.plan import Plan
from popest_jax.multilist.models.base import Model
from popest_jax.multilist.models.specification import Specification, find_model, specify
from popest_jax.multilist.models.structure import check_lists
from popest_jax.multilist.models.terms import parse_terms
from popest_jax.multilist.options import read_options
from popest_jax.multilist.report.notes import empty_list_notes
from popest_jax.multilist.report.result import build_result
from popest_jax.options import LEVEL, SEED, repeated
from popest_jax.results import Result, provenance
from popest_jax.runtime import in_float64, preferring_cpu
from popest_jax.tables import Data, read_table

Names = str | Sequence[str] | None


@in_float64
@preferring_cpu()
def fit(
    data: Data,
    *,
    model: str | Model | Sequence[str | Model] = "ctmc",
    absorbing: Names = None,
    ordered: Any = None,
    term: Any = None,
    exposure: str = "fixed",
    window: Any = None,
    heterogeneity: str | None = None,
    classes: int = 1,
    select: str | None = None,
    criterion: str | None = None,
    max_order: int | None = None,
    directed: bool = False,
    interval: str | None = None,
    replicates: int | None = None,
    diagnostics: bool | None = None,
    method: str = "mle",
    chains: int | None = None,
    draws: int | None = None,
    by: Names = None,
    seed: int = SEED,
    level: float = LEVEL,
    lists: Names = None,
    count_column: str | None = None,
    id_column: str | None = None,
    history_column: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    out: PathLike | None = None,
) -> Result:
    """Estimate the size N of a population from the overlaps of its lists.

    Each keyword is an option of the command. One that the command can repeat takes a value or a list.

    Args:
        data: a DataFrame or a path, with a column of 1 and 0 for each list, and one row per person or,
            with a column of counts, per pattern.
        model: "ctmc" (the chain) or "loglinear". With both, the first is reported and the rest compared.
        absorbing: lists after which no other is joined, or "auto" to let the data choose one or none.
        ordered: "A,B" means that nobody joins B without being on A.
        term: "A:B", "A:B:C", "A*B*C" (with the terms below it) or "A->B", always kept in the model.
        exposure: the chain's time at risk: "fixed", "uniform" or "exponential".
        window: "A=0,0.5" or {"A": (0, 0.5)} opens a list for part of the period only.
        heterogeneity: "darroch" or "chao", for the log-linear model.
        classes: latent classes, which differ by one factor in all their rates or odds.
        select: "none", "forward", "backward", "both", "accelerated", "threshold" or "all". The default is
            "accelerated", or "none" when terms, heterogeneity or classes are given.
        criterion: "aic" (the default) or "bic".
        max_order: the most lists in a term that a search adds; 2 by default.
        directed: let the search add directed terms.
        interval: "bootstrap" (the default after a search), "profile" (the default otherwise) or "none".
        replicates: of the bootstrap; 1,000 by default.
        diagnostics: run the checks that need further fits. By default they run unless they would be slow.
        method: "mle", or "nuts" to sample one given model with `chains` and `draws`.
        by: columns whose groups are fitted apart, and then totalled.
        lists: the lists' columns (`--list`). Like the other columns, needed only if they cannot be told.
        out: a folder for `result.json`, the tables and `report.html`.

    Raises:
        InputError: the data or an option is wrong.
        EstimationError: the data support no estimate.
    """
    given = {
        name: value for name, value in locals().items() if name not in ("data", "out") and value is not None
    }
    check_folder(out)
    table = read_table(data, sheet=sheet, decimal=decimal)
    by = repeated(by)
    observed = read_overlaps(table, repeated(lists), count_column, id_column, history_column, by)
    absorbing, auto = _absorbing(absorbing, observed.lists)
    structure = {"absorbing": absorbing, "ordered": ordered, "exposure": exposure, "window": window}
    variation = {"heterogeneity": heterogeneity, "classes": classes}
    models = _models(model, observed.lists, repeated(term), structure | variation)
    if len(models) > 1 and str(method).lower() == "nuts":
        raise InputError("--method nuts samples one model. Give --model once.")
    observed, models = _without_empty_lists(observed, models)
    choice = {"select": select, "criterion": criterion, "max_order": max_order}
    spread = {"interval": interval, "replicates": replicates, "level": level, "diagnostics": diagnostics}
    sampling = {"method": method, "chains": chains, "draws": draws, "seed": seed}
    # Beside a chain, a log-linear model goes without what needs time.
    richest = next((each for each in models if each.in_time), models[0])
    richest = dataclasses.replace(richest, heterogeneity=heterogeneity and heterogeneity.lower())
    options = read_options(richest, auto=auto, directed=directed, **choice, **spread, **sampling)  # pyright: ignore
    undirected = dataclasses.replace(options, scope=options.scope._replace(directed=False))
    plans = [Plan.of(each, options if each.in_time else undirected, observed) for each in models]
    given["model"] = [each.equations.name for each in models]
    outcomes, notes = run_plans(plans, observed)
    return build_result(plans[0], outcomes, bool(by), notes, provenance(table, given)).write(out)


def _absorbing(names: Names, lists: Sequence[str]) -> tuple[tuple[str, ...], bool]:
    """The lists that are declared absorbing, and whether the data are to choose one instead."""
    names = repeated(names)
    if not any(str(name).strip().lower() == "auto" and name not in lists for name in names):
        return names, False
    if len(names) > 1:
        raise InputError("--absorbing auto chooses one list or none. Give it alone, or name the lists.")
    return (), True


def _models(given: Any, lists: Sequence[str], terms: Any, options: dict[str, Any]) -> list[Specification]:
    """The model to report, and then any to compare it with, each with the options that it can take."""
    models = list(dict.fromkeys(map(find_model, repeated(given) or ["ctmc"])))
    if len({model.in_time for model in models}) < 2:
        return [specify(model, lists, term=terms, **options) for model in models]
    found, timeless = [], {**options, "exposure": "fixed", "window": None}
    for model in models:
        if model.in_time:
            found.append(specify(model, lists, term=terms, **options | {"heterogeneity": None}))
            continue
        undirected = [term.lists for term in parse_terms(terms, lists)]
        forced = specify(model, lists, term=undirected, **timeless)
        found += [forced, dataclasses.replace(forced, absorbing=())] if forced.absorbing else [forced]
    return found


def _without_empty_lists(
    observed: Observed, models: list[Specification]
) -> tuple[Observed, list[Specification]]:
    empty = observed.whole.empty_lists(observed.lists)
    models = [model.without(empty) for model in models]
    check_lists(observed.whole, models[0])
    if not empty:
        return observed, models
    used = models[0].used
    positions = [observed.lists.index(name) for name in used]
    groups = {name: part.over(positions) for name, part in observed.groups.items()}
    notes = (*observed.notes, *empty_list_notes(models[0]))
    return Observed(used, groups, notes), [model.compact() for model in models]
