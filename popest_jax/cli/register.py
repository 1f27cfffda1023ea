"""The `popest register` commands."""

from pathlib import Path
from typing import Annotated

import typer

from popest_jax.cli import assemble, common
from popest_jax.cli.common import option
from popest_jax.errors import InputError
from popest_jax.options import LEVEL, SEED

app = typer.Typer(no_args_is_help=True)


Breakdown = Annotated[
    list[str] | None,
    option("COVARIATE", "Also count by a column, or by 'bands(age, [36, 61])'. Repeatable."),
]
Profile = Annotated[
    list[str] | None,
    option("NAME=VALUE,...", "Give every fitted probability at these covariates. Repeatable."),
]
Decode = Annotated[
    Path | None, option("FILE", "Write each person's yearly states to this Parquet or CSV file.")
]
LeaveOut = Annotated[
    Path | None, option("FILE", "Leave out people whose records break a rule, and list them here.")
]
MinCell = Annotated[int | None, option("N", "Withhold counts below N.")]
RoundTo = Annotated[int | None, option("N", "Round counts to multiples of N.")]
Precision = Annotated[str | None, option("float64|float32", "Default float64, and float32 on a TPU.")]


@app.command()
def fit(
    data: common.Data,
    spec: Annotated[
        list[Path], option("FILE", "The model, in TOML. Repeatable for capture histories, to compare.")
    ],
    select: Annotated[
        str, option("auto|none", "Choose what the spec leaves unsaid, or fit it as it is written.")
    ] = "auto",
    interval: Annotated[
        str | None, option("blb|bootstrap|wald|none", "Default blb from 50,000 people, else bootstrap.")
    ] = None,
    subsets: Annotated[int | None, option("S", "Subsets for blb. Default 20.")] = None,
    replicates: Annotated[
        int | None, option("R", "Resamples. Default 100 a subset for blb, 500 for bootstrap.")
    ] = None,
    method: common.Method = "mle",
    chains: common.Chains = None,
    draws: common.Draws = None,
    starts: Annotated[int | None, option("N", "Starting points to try. Default 4 for each class.")] = None,
    breakdown: Breakdown = None,
    profile: Profile = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also fit without false positives, and with one class.")
    ] = False,
    decode: Decode = None,
    leave_out: LeaveOut = None,
    min_cell: MinCell = None,
    round_to: RoundTo = None,
    save_model: Annotated[Path | None, option("FILE", "Save the fitted model as JSON, for `apply`.")] = None,
    scheduler: common.Scheduler = None,
    precision: Precision = None,
    as_json: common.Json = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = SEED,
    level: common.Level = LEVEL,
    sheet: common.Sheet = None,
    decimal: common.Decimal = None,
    encoding: common.Encoding = None,
    unused: common.Unused = None,
) -> None:
    """Fit a register, CJS or multistate model. With --out, a run that was cut short continues."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import register

    common.run_fit(lambda: register.fit(**options), as_json=as_json)


@app.command()
def apply(
    data: common.Data,
    fitted: Annotated[Path, option("FILE", "A model that `fit --save-model` wrote.")],
    breakdown: Breakdown = None,
    profile: Profile = None,
    decode: Decode = None,
    leave_out: LeaveOut = None,
    min_cell: MinCell = None,
    round_to: RoundTo = None,
    scheduler: common.Scheduler = None,
    precision: Precision = None,
    as_json: common.Json = False,
    out: common.Out = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = SEED,
    level: common.Level = LEVEL,
    sheet: common.Sheet = None,
    decimal: common.Decimal = None,
    encoding: common.Encoding = None,
    unused: common.Unused = None,
) -> None:
    """Count and decode other data, such as next year's, with a saved model."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import register

    common.run_fit(lambda: register.apply(**options), as_json=as_json)


app.command()(assemble.assemble)


@app.command()
def simulate(
    people: Annotated[int, option("N", "People who ever arrive.")] = 10_000,
    years: Annotated[int, option("N", "Years.")] = 14,
    registers: Annotated[int, option("N", "Registers.")] = 10,
    classes: Annotated[int | None, option("N", "Latent classes. Default 2, and 1 with --model.")] = None,
    model: Annotated[
        str | None, option("NAME", "Draw from this model, such as cjs, without covariates.")
    ] = None,
    covariates: Annotated[
        bool, typer.Option(help="Sex, region, age and length of stay; otherwise only sex.")
    ] = True,
    false_positives: Annotated[bool, typer.Option(help="Absent people can appear on family_income.")] = True,
    struck_off: Annotated[
        bool, typer.Option("--struck-off", help="The office removes some absent people late.")
    ] = False,
    stock_year: Annotated[
        int | None, option("N", "Start the file in year N, with the stock listed then.")
    ] = None,
    lasting: Annotated[
        float, option("CORRELATION", "Registers repeat last year's entry, such as 0.65.")
    ] = 0.0,
    unequal: Annotated[
        float, option("SD", "People differ in activity, on the logit scale, such as 0.9.")
    ] = 0.0,
    shock: Annotated[float, option("FACTOR", "On the odds of emigration in two years, such as 2.2.")] = 1.0,
    falling_returns: Annotated[
        float, option("SLOPE", "The logit of returning falls each year abroad, such as 0.5.")
    ] = 0.0,
    never_linked: Annotated[float, option("SHARE", "People who never appear on a register.")] = 0.0,
    towns: Annotated[int, option("N", "Towns of unlike size and emigration.")] = 0,
    survey: Annotated[float, option("SHARE", "People whose presence in the last year is known.")] = 0.0,
    format: Annotated[
        str, option("csv|parquet|office", "Under --out. office: the files that `assemble` reads.")
    ] = "csv",
    as_json: common.Json = False,
    out: common.SimulateOut = None,
    overwrite: common.Overwrite = False,
    seed: common.Seed = SEED,
) -> None:
    """Simulate a national register. --out gets the data, the spec and the truth."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import register

    if out is None and format != "csv":
        raise InputError("--format applies only with --out. Name a folder, or leave it out.")
    common.run_simulation(lambda: register.simulate(**options), as_json=as_json, out=out)
