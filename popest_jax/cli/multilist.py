"""The `popest multilist` commands."""

from typing import Annotated, Any

import typer

from popest_jax.cli import common
from popest_jax.options import LEVEL, SEED

app = typer.Typer(no_args_is_help=True)


def _option(name: str, metavar: str | None, text: str) -> Any:
    return common.option(metavar, text, name)


Texts = list[str] | None
Ordered = Annotated[Texts, _option("--ordered", "A,B", "Nobody joins B without being on A. Repeatable.")]
Exposure = Annotated[
    str, _option("--exposure", "NAME", "The chain's time at risk: fixed (default), uniform or exponential.")
]
Window = Annotated[
    Texts, _option("--window", "LIST=START,END", "Open a list for part of the period, 0 to 1. Repeatable.")
]


@app.command()
def fit(
    data: common.Data,
    model: Annotated[
        Texts,
        _option("--model", "ctmc|loglinear", "The chain (default) or log-linear. Give both to compare."),
    ] = None,
    absorbing: Annotated[
        Texts,
        _option("--absorbing", "LIST", "No list is joined after it. Repeatable; auto lets the data choose."),
    ] = None,
    ordered: Ordered = None,
    term: Annotated[
        Texts, _option("--term", "TERM", "A:B, A:B:C, 'A*B*C' or 'A->B', always kept. Repeatable.")
    ] = None,
    exposure: Exposure = "fixed",
    window: Window = None,
    heterogeneity: Annotated[
        str | None, _option("--heterogeneity", "darroch|chao", "Unequal catchability, for loglinear.")
    ] = None,
    classes: Annotated[int, _option("--classes", "N", "Up to so many latent classes, as in LCMCR.")] = 1,
    covariates: Annotated[
        str | None, _option("--covariates", "FORMULA", "Such as '~ sex + age'; they act on being listed.")
    ] = None,
    select: Annotated[
        str | None,
        _option(
            "--select",
            "NAME",
            "auto (default) weighs heterogeneity and dependence together. none fits the model as given, "
            "as with terms. Searches: accelerated, forward, backward, both, threshold, all.",
        ),
    ] = None,
    criterion: Annotated[
        str | None, _option("--criterion", "aic|bic", "For the search; aic by default.")
    ] = None,
    max_order: Annotated[
        int | None,
        _option("--max-order", "N", "The most lists in a term that the search adds; 2 by default."),
    ] = None,
    directed: Annotated[bool, _option("--directed", None, "Let the search add directed terms.")] = False,
    interval: Annotated[
        str | None,
        _option("--interval", "KIND", "bootstrap (after a search), profile (for a given model) or none."),
    ] = None,
    replicates: Annotated[
        int | None, _option("--replicates", "N", "Of the bootstrap; 1,000 by default.")
    ] = None,
    diagnostics: Annotated[
        bool | None,
        _option(
            "--diagnostics/--no-diagnostics",
            None,
            "Test the fit, and leave out each list in turn. By default, unless that would be slow.",
        ),
    ] = None,
    by: common.By = None,
    pool: Annotated[
        bool, _option("--pool", None, "Let the strata share what they can about the lists.")
    ] = False,
    unknown: Annotated[
        Texts, _option("--unknown", "VALUE", "Means not known, in --by or a covariate. Repeatable.")
    ] = None,
    scheduler: common.Scheduler = None,
    method: Annotated[
        str | None, _option("--method", "mle|nuts", "For a given model: maximum likelihood, or sampling.")
    ] = None,
    chains: common.Chains = None,
    draws: common.Draws = None,
    lists: Annotated[
        Texts, _option("--list", "COLUMN", "A list's column, if not all are lists. Repeatable.")
    ] = None,
    listed: Annotated[
        Texts,
        _option("--listed", "VALUE", "Means on the list, if not 1 or yes; any for any mark. Repeatable."),
    ] = None,
    count_column: Annotated[
        str | None, _option("--count-column", "COLUMN", "The counts, if not count, freq or n.")
    ] = None,
    id_column: Annotated[str | None, _option("--id-column", "COLUMN", "The people's ids.")] = None,
    history_column: Annotated[
        str | None, _option("--history-column", "COLUMN", "Patterns written as 0110.")
    ] = None,
    source_column: Annotated[
        str | None, _option("--source-column", "COLUMN", "Each record's list, with one row per record.")
    ] = None,
    unused: common.Unused = None,
    sheet: common.Sheet = None,
    encoding: common.Encoding = None,
    decimal: common.Decimal = None,
    level: common.Level = LEVEL,
    seed: common.Seed = SEED,
    as_json: common.Json = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Estimate a population's size from a table with one column of 1 and 0 for each list."""
    options = {name: value for name, value in locals().items() if name != "as_json"}

    from popest_jax import multilist

    common.run_fit(lambda: multilist.fit(**options), as_json=as_json)


@app.command()
def simulate(
    population: Annotated[int, _option("--population", "N", "The true size; 1,000 by default.")] = 1000,
    rate: Annotated[
        Texts, _option("--rate", "LIST=RATE", "A list and its rate. Repeatable; by default A, B, C and D.")
    ] = None,
    term: Annotated[
        Texts, _option("--term", "TERM=EFFECT", "Such as A:B=0.5, on the log scale. Repeatable.")
    ] = None,
    model: Annotated[
        str, _option("--model", "ctmc|loglinear", "For loglinear, the rates are odds.")
    ] = "ctmc",
    absorbing: Annotated[
        Texts, _option("--absorbing", "LIST", "No list is joined after it. Repeatable.")
    ] = None,
    ordered: Ordered = None,
    exposure: Exposure = "fixed",
    window: Window = None,
    class_factor: Annotated[
        list[float] | None,
        _option("--class-factor", "FACTOR", "Multiplies one class's rates. Once per class."),
    ] = None,
    parameter: Annotated[
        Texts, _option("--parameter", "NAME=VALUE", "A model's own parameter. Repeatable.")
    ] = None,
    seed: common.Seed = SEED,
    as_json: common.Json = False,
    out: common.SimulateOut = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Simulate overlapping lists of a population whose size is known."""
    options = {name: value for name, value in locals().items() if name != "as_json"}

    from popest_jax import multilist

    common.run_simulation(lambda: multilist.simulate(**options), as_json=as_json, out=out)
