"""The entry point: from a table and options to a result."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from popest_jax.errors import InputError
from popest_jax.files import PathLike
from popest_jax.multilist.data.columns import Roles
from popest_jax.multilist.data.overlaps import read_overlaps
from popest_jax.multilist.data.patterns import MAX_LISTS
from popest_jax.multilist.data.profiles import UNKNOWN_WORDS
from popest_jax.multilist.fitting import pipeline
from popest_jax.multilist.models.base import Model
from popest_jax.multilist.models.specification import Specification, find_model, specify
from popest_jax.multilist.models.structure import check_lists
from popest_jax.multilist.models.terms import parse_terms
from popest_jax.multilist.options import Scheduler, default_select, read_options
from popest_jax.multilist.report.classes import classes_result
from popest_jax.multilist.report.common import TABLES, empty_list_notes
from popest_jax.multilist.report.laplace import laplace_result
from popest_jax.multilist.report.search import search_result
from popest_jax.options import LEVEL, SEED, check_count, check_flag, repeated
from popest_jax.results import Result, check_folder, provenance
from popest_jax.runtime import in_float64
from popest_jax.tables import Data, read_table

Names = str | Sequence[str] | None


@in_float64
def fit(
    data: Data,
    *,
    model: str | Model | Sequence[str | Model] | None = None,
    absorbing: Names = None,
    ordered: Any = None,
    term: Any = None,
    exposure: str = "fixed",
    window: Any = None,
    covariates: str | None = None,
    heterogeneity: str | None = None,
    classes: int = 1,
    select: str | None = None,
    criterion: str | None = None,
    max_order: int | None = None,
    directed: bool = False,
    interval: str | None = None,
    replicates: int | None = None,
    diagnostics: bool | None = None,
    method: str | None = None,
    chains: int | None = None,
    draws: int | None = None,
    by: Names = None,
    pool: bool = False,
    unknown: Any = None,
    scheduler: Scheduler = None,
    seed: int = SEED,
    level: float = LEVEL,
    lists: Names = None,
    listed: Any = None,
    most_lists: int | None = None,
    count_column: str | None = None,
    id_column: str | None = None,
    history_column: str | None = None,
    source_column: str | None = None,
    unused: Names = None,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Result:
    """Estimate the size N of a population from the overlaps of its lists.

    Each keyword is an option of the command. One that the command can repeat takes a value or a list.

    Args:
        data: a DataFrame or a path, with a column of 1 and 0 for each list, and one row per person or,
            with a column of counts, per pattern. Ids by source, or a column of ids for each list, serve too.
        model: "ctmc" (the chain, and the default), "loglinear" or a `Model` of your own. With several, the
            first is reported and the rest compared.
        absorbing: lists after which no other is joined, or "auto" to let the data choose one or none.
        ordered: "A,B" means that nobody joins B without being on A.
        term: "A:B", "A:B:C", "A*B*C" (with the terms below it) or "A->B", always kept in the model.
        exposure: the chain's time at risk: "fixed", "uniform" or "exponential".
        window: "A=0,0.5" or {"A": (0, 0.5)} opens a list for part of the period only.
        covariates: a formula such as "~ sex + age", which acts on the rates or odds of being listed.
        heterogeneity: "darroch" or "chao", for the log-linear model.
        classes: latent classes, each with its own probability on each list. Beside a `select`, terms, or
            anything about time, they differ by one factor in all their rates or odds.
        select: "auto" weighs heterogeneity and dependence together. "none" fits the model as given, and is
            the default with terms, heterogeneity or classes. The searches are "accelerated", "forward",
            "backward", "both", "threshold" and "all".
        criterion: for a search, "aic" (the default) or "bic".
        max_order: the most lists in a term that a search adds; 2 by default.
        directed: let a search add directed terms.
        interval: "bootstrap" (the default after a search), "profile" (for a given model) or "none".
        replicates: of the bootstrap; 1,000 by default.
        diagnostics: run the checks that need further fits. By default they run unless they would be slow.
        method: "mle", or "nuts" to sample one given model with `chains` and `draws`.
        by: columns whose strata each get an estimate, with their total.
        pool: let the strata share what they can about the lists.
        unknown: codes that mean "not known" in a `by` column or a covariate, as an empty cell does.
        scheduler: a Dask scheduler's address, or an executor, on which to fit the strata.
        lists: the lists' columns (`--list`). Like the other columns, needed only if they cannot be told.
        listed: the values that mean "on the list" if they are not the usual ones, or "any".
        most_lists: join the smallest lists into one, so that no more than this many remain.
        source_column: with a row for each record, the list that it is from.
        unused: columns to set aside.
        out: a folder for `result.json`, the tables and `report.html`.
        overwrite: replace files there that this product did not write, or that have changed since.

    Returns:
        The estimate `N`, with tables such as `completeness`, `uncertainty` and, with `by`, `strata`.

    Raises:
        InputError: the data or an option is wrong.
        EstimationError: the data support no estimate.
    """
    given = _given(locals())
    overwrite = check_flag("--overwrite", overwrite)
    check_folder(out, TABLES, overwrite=overwrite, inputs=[data])
    equations = list(dict.fromkeys(map(find_model, repeated(model) or ["ctmc"])))

    table = read_table(data, sheet=sheet, decimal=decimal, encoding=encoding, unused=repeated(unused))
    codes, marks = ([str(value).strip().lower() for value in repeated(part)] for part in (unknown, listed))
    named = repeated(lists), count_column, id_column, history_column, source_column, repeated(by)
    shares_out = default_select(given, equations) == "auto" or "covariates" in given or "pool" in given
    words = UNKNOWN_WORDS if shares_out and "" not in codes else ()
    read = read_overlaps(table, Roles(*named, listed=tuple(marks)), covariates, codes, words)
    if most_lists is not None:
        read = read.with_at_most(check_count("--most-lists", most_lists, 2, MAX_LISTS))
    check_lists(read.whole, read.lists)
    empty = read.whole.empty_lists(read.lists)
    observed = read.over([name for name in read.lists if name not in empty])
    absorbing, choose_absorbing = _absorbing(absorbing, read.lists)
    is_complete = bool(observed.profiles.is_complete.all())
    options = read_options(given, equations, len(observed.lists), is_complete, choose_absorbing)

    given["model"] = [each.name for each in equations]
    given |= {"scheduler": str(scheduler)} if scheduler else {}
    fields = {"read": read.read, "columns": read.columns, "provenance": provenance(table, given)}
    notes = [*read.notes, *empty_list_notes(empty)]
    if options.route == "classes":
        classes_found = pipeline.latent_classes(observed, options, scheduler)
        return classes_result(classes_found, observed, options, notes, **fields).write(out, overwrite)

    structure = {"absorbing": absorbing, "ordered": ordered, "exposure": exposure, "window": window}
    structure |= {"heterogeneity": heterogeneity, "classes": classes}
    models = [each.without(empty).compact() for each in _models(equations, read.lists, term, structure)]
    if options.route == "laplace":
        sizes, choice = pipeline.laplace(models, observed, options, scheduler)
        return laplace_result(sizes, choice, models[0], notes, **fields).write(out, overwrite)
    chosen, is_checked = pipeline.search(models, observed, options, scheduler)
    sampled = pipeline.sample_models(chosen, options, scheduler) if options.method == "nuts" else {}
    result = search_result(chosen, sampled, is_checked, models[0], observed, options, notes, **fields)
    return result.write(out, overwrite)


def _given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that ask for something."""
    given = {name: value for name, value in keywords.items() if name not in ("data", "out", "overwrite")}
    given = {name: value for name, value in given.items() if repeated(value)}
    for flag in ("directed", "pool", "diagnostics"):
        if flag in given:
            given[flag] = check_flag(f"--{flag}", given[flag])
    idle = {"directed": False, "pool": False, "classes": 1, "exposure": "fixed"}
    return {name: value for name, value in given.items() if name not in idle or value != idle[name]}


def _absorbing(names: Names, lists: Sequence[str]) -> tuple[tuple[str, ...], bool]:
    """The lists that are declared absorbing, and whether the data are to choose one instead."""
    names = repeated(names)
    if not any(str(name).strip().lower() == "auto" and name not in lists for name in names):
        return names, False
    if len(names) > 1:
        raise InputError("--absorbing auto chooses one list or none. Give it alone, or name the lists.")
    return (), True


def _models(
    models: Sequence[Model], lists: Sequence[str], terms: Any, options: dict[str, Any]
) -> list[Specification]:
    """The model to report, and then any to compare it with, each with the options that it can take."""
    if len({model.in_time for model in models}) < 2:
        return [specify(model, lists, term=terms, **options) for model in models]
    timeless: dict[str, Any] = options | {"exposure": "fixed", "window": None}
    timed: dict[str, Any] = options | {"heterogeneity": None}
    found = []
    for model in models:
        if model.in_time:
            found.append(specify(model, lists, term=terms, **timed))
            continue
        forced = specify(model, lists, term=[term.lists for term in parse_terms(terms, lists)], **timeless)
        found += [forced, dataclasses.replace(forced, absorbing=())] if forced.absorbing else [forced]
    return found
