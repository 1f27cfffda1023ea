"""The `popest epidemic` commands."""

from typing import Annotated, Any

import typer

from popest_jax.cli import common
from popest_jax.options import LEVEL, SEED

app = typer.Typer(no_args_is_help=True)

_MODELS = "sir|frailty|network|seir"


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


Degree = Annotated[float | None, _option("NUMBER", "The mean number of contacts, for the network model.")]


@app.command()
def fit(
    data: common.Data,
    model: Annotated[list[str] | None, _option(_MODELS, "Default: sir. Repeat it to compare models.")] = None,
    population: Annotated[
        str | None, _option("N|COLUMN", "The initial susceptibles. Estimated when absent.")
    ] = None,
    reporting: Annotated[
        str | None,
        _option(
            "FRACTION|estimate",
            "With --population: the share of cases reported. "
            "Estimated by default, but 1 under --noise multinomial.",
        ),
    ] = None,
    times: Annotated[
        str | None,
        _option(
            "counts|exact", "How to use a line list. Default: counts for dates, exact for fractional times."
        ),
    ] = None,
    fix: Annotated[
        list[str] | None,
        _option("NAME=VALUE", "A known value, such as gamma=1/6 or infectious_period=6. Repeatable."),
    ] = None,
    prior: Annotated[
        list[str] | None,
        _option("NAME=DISTRIBUTION", "Such as 'beta=Gamma(0.2,0.2)', in NumPyro's terms. Repeatable."),
    ] = None,
    min_r0: Annotated[float | None, _option("NUMBER", "A lower bound on R0.")] = None,
    degree: Degree = None,
    noise: Annotated[
        str | None, _option("overdispersed|multinomial", "Default for counts: overdispersed.")
    ] = None,
    calibration: Annotated[
        bool, typer.Option(help="Allow for the epidemic's own randomness in the intervals.")
    ] = True,
    weekday: Annotated[
        bool, typer.Option("--weekday", help="Let reporting vary with the day of the week.")
    ] = False,
    change: Annotated[
        list[str] | None, _option("TIME", "A step in transmission, after this time or date. Repeatable.")
    ] = None,
    forecast: Annotated[int, _option("N", "Forecast this many intervals.")] = 0,
    by: common.By = None,
    pool: Annotated[
        bool, typer.Option("--pool", help="Pool transmission partially across the --by groups.")
    ] = False,
    method: common.Method = "nuts",
    chains: common.Chains = None,
    draws: common.Draws = None,
    seed: common.Seed = SEED,
    level: common.Level = LEVEL,
    gaps: Annotated[
        str | None, _option("zero|unreported|accumulated", "What times with no row mean.")
    ] = None,
    cumulative: Annotated[bool | None, typer.Option(help="Whether the counts are running totals.")] = None,
    start: Annotated[
        str | None, _option("TIME", "For a line list: time zero, before the first case.")
    ] = None,
    end: Annotated[
        str | None, _option("TIME", "For a line list: when observation ended. Default: the last onset.")
    ] = None,
    time_column: Annotated[
        str | None, _option("COLUMN", "The dates, times, interval ends or onsets.")
    ] = None,
    cases_column: Annotated[str | None, _option("COLUMN", "The counts.")] = None,
    start_column: Annotated[str | None, _option("COLUMN", "The intervals' starts.")] = None,
    removal_column: Annotated[str | None, _option("COLUMN", "A line list's removal times.")] = None,
    sheet: common.Sheet = None,
    decimal: common.Decimal = None,
    date_order: common.DateOrder = None,
    as_json: common.Json = False,
    out: common.Out = None,
) -> None:
    """Estimate R0, the population at risk and what comes next, from counts or a line list."""
    keywords = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import epidemic

    common.run_fit(lambda: epidemic.fit(**keywords), as_json=as_json)


@app.command()
def simulate(
    model: Annotated[str, _option(_MODELS, "The model.")] = "sir",
    population: Annotated[int, _option("N", "The initial susceptibles.")] = 10_000,
    initial: Annotated[int, _option("N", "The initial infectious people, who are extra.")] = 20,
    beta: Annotated[float, _option("RATE", "The transmission rate.")] = 0.4,
    gamma: Annotated[float, _option("RATE", "The removal rate.")] = 0.2,
    nu: Annotated[float | None, _option("NUMBER", "The standard deviation of frailty. Default: 1.")] = None,
    sigma: Annotated[
        float | None, _option("RATE", "The rate of leaving the latent stage. Default: 0.5.")
    ] = None,
    degree: Degree = None,
    change: Annotated[list[str] | None, _option("TIME=FACTOR", "A step in transmission. Repeatable.")] = None,
    intervals: Annotated[int, _option("N", "How many intervals are observed.")] = 60,
    step: Annotated[float, _option("LENGTH", "The length of each.")] = 1.0,
    process: Annotated[
        str, _option("exact|dsa", "The stochastic epidemic, or independent draws from its limit.")
    ] = "exact",
    times: Annotated[str, _option("counts|exact", "Counts, or one row per case.")] = "counts",
    reporting: Annotated[float, _option("FRACTION", "The chance that a case is reported.")] = 1.0,
    cv: Annotated[float, _option("NUMBER", "The coefficient of variation of noise on each count.")] = 0.0,
    seed: common.Seed = SEED,
    as_json: common.Json = False,
    out: common.SimulateOut = None,
) -> None:
    """Draw an outbreak, with its truth."""
    keywords = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import epidemic

    common.run_simulation(lambda: epidemic.simulate(**keywords), as_json=as_json, out=out)
