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
    classes: Annotated[int, _option("--classes", "N", "Latent classes that differ in catchability.")] = 1,
    select: Annotated[
        str | None,
        _option(
            "--select",
            "SEARCH",
            "none, forward, backward, both, accelerated, threshold or all. The default is accelerated, or "
            "none when terms, heterogeneity or classes are given.",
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
        _option("--interval", "KIND", "bootstrap (default after a search), profile (otherwise) or none."),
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
    method: common.Method = "mle",
    chains: common.Chains = None,
    draws: common.Draws = None,
    lists: Annotated[
        Texts, _option("--list", "COLUMN", "A list's column, if not all are lists. Repeatable.")
    ] = None,
    count_column: Annotated[
        str | None, _option("--count-column", "COLUMN", "The counts, if not count, freq or n.")
    ] = None,
    id_column: Annotated[
        str | None, _option("--id-column", "COLUMN", "The ids, with one row per person.")
    ] = None,
    history_column: Annotated[
        str | None, _option("--history-column", "COLUMN", "Patterns written as 0110.")
    ] = None,
    sheet: common.Sheet = None,
    decimal: common.Decimal = None,
    level: common.Level = LEVEL,
    seed: common.Seed = SEED,
    as_json: common.Json = False,
    out: common.Out = None,
) -> None:
    """Estimate a population's size from a table with one column of 1 and 0 for each list."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    options["model"] = model or "ctmc"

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
