"""The `popest epidemic` commands."""

from typing import Annotated

import typer

from popest_jax.cli import common
from popest_jax.cli.common import option
from popest_jax.options import LEVEL, SEED

app = typer.Typer(no_args_is_help=True)

_MODELS = "sir|frailty|network|seir"


Degree = Annotated[float | None, option("NUMBER", "The mean number of contacts, for the network model.")]


@app.command()
def fit(
    data: common.Data,
    model: Annotated[list[str] | None, option(_MODELS, "Default: sir. Repeat it to compare models.")] = None,
    transmission: Annotated[
        str | None,
        option(
            "drifting|constant",
            "Default: drifting, but constant under --noise multinomial, --method mle, --change, exact "
            "times or several models.",
        ),
    ] = None,
    generation_time: Annotated[
        str | None, option("MEAN,SD", "The time from one infection to those it causes.")
    ] = None,
    delay: Annotated[
        str | None, option("MEAN,SD", "From infection to the date that the counts carry.")
    ] = None,
    stream: Annotated[
        list[str] | None,
        option(
            "COLUMN=MEAN,SD", "Further counts, such as deaths, and their delay from infection. Repeatable."
        ),
    ] = None,
    population: Annotated[
        str | None, option("N|COLUMN", "The initial susceptibles. Estimated when absent.")
    ] = None,
    reporting: Annotated[
        str | None,
        option(
            "FRACTION|estimate",
            "With --population: the share of cases reported. "
            "Estimated by default, but 1 under --noise multinomial.",
        ),
    ] = None,
    times: Annotated[
        str | None,
        option(
            "counts|exact", "How to use a line list. Default: counts for dates, exact for fractional times."
        ),
    ] = None,
    fix: Annotated[
        list[str] | None,
        option("NAME=VALUE", "A known value, such as gamma=1/6 or infectious_period=6. Repeatable."),
    ] = None,
    prior: Annotated[
        list[str] | None,
        option("NAME=DISTRIBUTION", "Such as 'beta=Gamma(0.2,0.2)', in NumPyro's terms. Repeatable."),
    ] = None,
    min_r0: Annotated[float | None, option("NUMBER", "A lower bound on R0.")] = None,
    degree: Degree = None,
    noise: Annotated[
        str | None, option("overdispersed|multinomial", "Default for counts: overdispersed.")
    ] = None,
    calibration: Annotated[
        bool, typer.Option(help="Allow for the epidemic's own randomness in the intervals.")
    ] = True,
    weekday: Annotated[
        bool | None,
        typer.Option(help="Let reporting vary with the day of the week. Default: if the counts show it."),
    ] = None,
    change: Annotated[
        list[str] | None, option("TIME", "A step in transmission, after this time or date. Repeatable.")
    ] = None,
    forecast: Annotated[
        int | None, option("N", "Forecast this many intervals. Default: 14 days or 4 weeks, under drift.")
    ] = None,
    backtest: Annotated[
        int, option("N", "Forecast from this many earlier dates, and score the forecasts.")
    ] = 0,
    as_of: Annotated[str | None, option("DATE", "Use only what was known by then.")] = None,
    by: common.By = None,
    pool: Annotated[
        bool, typer.Option("--pool", help="Pool transmission partially across the --by groups.")
    ] = False,
    scheduler: common.Scheduler = None,
    method: common.Method = "nuts",
    chains: common.Chains = None,
    draws: common.Draws = None,
    seed: common.Seed = SEED,
    level: common.Level = LEVEL,
    gaps: Annotated[str | None, option("zero|unreported|accumulated", "What times with no row mean.")] = None,
    cumulative: Annotated[bool | None, typer.Option(help="Whether the counts are running totals.")] = None,
    prevalence: Annotated[
        bool, option(None, "The counts are of those ill at each time.", "--prevalence")
    ] = False,
    sum_rows: Annotated[bool, option(None, "Add up the rows that have the same time.", "--sum-rows")] = False,
    missing: Annotated[str | None, option("VALUE|none", "The code for no report, such as -99.")] = None,
    far_rows: Annotated[
        str | None, option("keep|drop", "What to do with rows whose times look mistyped.")
    ] = None,
    time_unit: Annotated[
        str | None,
        option(
            "day|week|month|year",
            "Of rates and periods, when the times are numbers of weeks, months or years.",
        ),
    ] = None,
    start: Annotated[str | None, option("TIME", "For a line list: time zero, before the first case.")] = None,
    end: Annotated[
        str | None, option("TIME", "For a line list: when observation ended. Default: the last onset.")
    ] = None,
    time_column: Annotated[str | None, option("COLUMN", "The dates, times, interval ends or onsets.")] = None,
    cases_column: Annotated[str | None, option("COLUMN", "The counts.")] = None,
    start_column: Annotated[str | None, option("COLUMN", "The intervals' starts.")] = None,
    removal_column: Annotated[str | None, option("COLUMN", "A line list's removal times.")] = None,
    report_column: Annotated[
        str | None, option("COLUMN", "The dates on which cases became known, for a nowcast.")
    ] = None,
    imported_column: Annotated[str | None, option("COLUMN", "Cases infected elsewhere.")] = None,
    unused: common.Unused = None,
    encoding: common.Encoding = None,
    sheet: common.Sheet = None,
    decimal: common.Decimal = None,
    date_order: common.DateOrder = None,
    as_json: common.Json = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Estimate R now, the growth rate and what comes next, from counts or a line list."""
    keywords = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import epidemic

    common.run_fit(lambda: epidemic.fit(**keywords), as_json=as_json)


@app.command()
def simulate(
    model: Annotated[str, option(_MODELS, "The model.")] = "sir",
    population: Annotated[int, option("N", "The initial susceptibles.")] = 10_000,
    initial: Annotated[int, option("N", "The initial infectious people, who are extra.")] = 20,
    beta: Annotated[float, option("RATE", "The transmission rate.")] = 0.4,
    gamma: Annotated[float, option("RATE", "The removal rate.")] = 0.2,
    nu: Annotated[float | None, option("NUMBER", "The standard deviation of frailty. Default: 1.")] = None,
    sigma: Annotated[
        float | None, option("RATE", "The rate of leaving the latent stage. Default: 0.5.")
    ] = None,
    degree: Degree = None,
    parameters: Annotated[
        list[str] | None, option("NAME=VALUE", "Any other parameter of the model. Repeatable.", "--parameter")
    ] = None,
    change: Annotated[list[str] | None, option("TIME=FACTOR", "A step in transmission. Repeatable.")] = None,
    intervals: Annotated[int, option("N", "How many intervals are observed.")] = 60,
    step: Annotated[float, option("LENGTH", "The length of each.")] = 1.0,
    process: Annotated[
        str, option("exact|dsa", "The stochastic epidemic, or independent draws from its limit.")
    ] = "exact",
    times: Annotated[str, option("counts|exact", "Counts, or one row per case.")] = "counts",
    reporting: Annotated[float, option("FRACTION", "The chance that a case is reported.")] = 1.0,
    cv: Annotated[float, option("NUMBER", "The coefficient of variation of noise on each count.")] = 0.0,
    report_delay: Annotated[
        str | None, option("MEAN,SD", "From each case to its report. Adds a column `report`.")
    ] = None,
    seed: common.Seed = SEED,
    as_json: common.Json = False,
    out: common.SimulateOut = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Draw an outbreak, with its truth."""
    keywords = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import epidemic

    common.run_simulation(lambda: epidemic.simulate(**keywords), as_json=as_json, out=out)
