"""The `popest multilist` commands."""

from typing import Annotated

import typer

from popest_jax.cli import common
from popest_jax.cli.common import option
from popest_jax.options import LEVEL, SEED

app = typer.Typer(no_args_is_help=True)


Texts = list[str] | None
Ordered = Annotated[Texts, option("A,B", "Nobody joins B without being on A. Repeatable.")]
Exposure = Annotated[
    str, option("NAME", "The chain's time at risk: fixed (default), uniform or exponential.")
]
Window = Annotated[Texts, option("LIST=START,END", "Open a list for part of the period, 0 to 1. Repeatable.")]


@app.command()
def fit(
    data: common.Data,
    model: Annotated[
        Texts, option("ctmc|loglinear", "The chain (default) or log-linear. Give both to compare.")
    ] = None,
    absorbing: Annotated[
        Texts, option("LIST", "No list is joined after it. Repeatable; auto lets the data choose.")
    ] = None,
    ordered: Ordered = None,
    term: Annotated[Texts, option("TERM", "A:B, A:B:C, 'A*B*C' or 'A->B', always kept. Repeatable.")] = None,
    exposure: Exposure = "fixed",
    window: Window = None,
    heterogeneity: Annotated[
        str | None, option("darroch|chao", "Unequal catchability, for loglinear.")
    ] = None,
    classes: Annotated[int, option("N", "Up to so many latent classes, as in LCMCR.")] = 1,
    covariates: Annotated[
        str | None, option("FORMULA", "Such as '~ sex + age'; they act on being listed.")
    ] = None,
    select: Annotated[
        str | None,
        option(
            "NAME",
            "auto (default) weighs heterogeneity and dependence together. none fits the model as given, "
            "as with terms. Searches: accelerated, forward, backward, both, threshold, all.",
        ),
    ] = None,
    criterion: Annotated[str | None, option("aic|bic", "For the search; aic by default.")] = None,
    max_order: Annotated[
        int | None, option("N", "The most lists in a term that the search adds; 2 by default.")
    ] = None,
    directed: Annotated[bool, option(None, "Let the search add directed terms.", "--directed")] = False,
    interval: Annotated[
        str | None, option("KIND", "bootstrap (after a search), profile (for a given model) or none.")
    ] = None,
    replicates: Annotated[int | None, option("N", "Of the bootstrap; 1,000 by default.")] = None,
    diagnostics: Annotated[
        bool | None,
        option(
            None,
            "Test the fit, and leave out each list in turn. By default, unless that would be slow.",
            "--diagnostics/--no-diagnostics",
        ),
    ] = None,
    by: common.By = None,
    pool: Annotated[
        bool, option(None, "Let the strata share what they can about the lists.", "--pool")
    ] = False,
    unknown: Annotated[Texts, option("VALUE", "Means not known, in --by or a covariate. Repeatable.")] = None,
    scheduler: common.Scheduler = None,
    method: Annotated[
        str | None, option("mle|nuts", "For a given model: maximum likelihood, or sampling.")
    ] = None,
    chains: common.Chains = None,
    draws: common.Draws = None,
    lists: Annotated[
        Texts, option("COLUMN", "A list's column, if not all are lists. Repeatable.", "--list")
    ] = None,
    listed: Annotated[
        Texts, option("VALUE", "Means on the list, if not 1 or yes; any for any mark. Repeatable.")
    ] = None,
    most_lists: Annotated[int | None, option("N", "Join the smallest lists, so that N remain.")] = None,
    count_column: Annotated[str | None, option("COLUMN", "The counts, if not count, freq or n.")] = None,
    id_column: Annotated[str | None, option("COLUMN", "The people's ids.")] = None,
    history_column: Annotated[str | None, option("COLUMN", "Patterns written as 0110.")] = None,
    source_column: Annotated[
        str | None, option("COLUMN", "Each record's list, with one row per record.")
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
    population: Annotated[int, option("N", "The true size; 1,000 by default.")] = 1000,
    rate: Annotated[
        Texts, option("LIST=RATE", "A list and its rate. Repeatable; by default A, B, C and D.")
    ] = None,
    term: Annotated[Texts, option("TERM=EFFECT", "Such as A:B=0.5, on the log scale. Repeatable.")] = None,
    model: Annotated[str, option("ctmc|loglinear", "For loglinear, the rates are odds.")] = "ctmc",
    absorbing: Annotated[Texts, option("LIST", "No list is joined after it. Repeatable.")] = None,
    ordered: Ordered = None,
    exposure: Exposure = "fixed",
    window: Window = None,
    class_factor: Annotated[
        list[float] | None, option("FACTOR", "Multiplies one class's rates. Once per class.")
    ] = None,
    parameter: Annotated[Texts, option("NAME=VALUE", "A model's own parameter. Repeatable.")] = None,
    seed: common.Seed = SEED,
    as_json: common.Json = False,
    out: common.SimulateOut = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Simulate overlapping lists of a population whose size is known."""
    options = {name: value for name, value in locals().items() if name != "as_json"}

    from popest_jax import multilist

    common.run_simulation(lambda: multilist.simulate(**options), as_json=as_json, out=out)
