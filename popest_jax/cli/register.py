"""The `popest register` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from popest_jax.cli import common
from popest_jax.errors import InputError
from popest_jax.options import LEVEL, SEED

app = typer.Typer(no_args_is_help=True)


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


Breakdown = Annotated[
    list[str] | None,
    _option("COVARIATE", "Also count by a column, or by 'bands(age, [36, 61])'. Repeatable."),
]
Profile = Annotated[
    list[str] | None,
    _option("NAME=VALUE,...", "Give every fitted probability at these covariates. Repeatable."),
]
Decode = Annotated[
    Path | None, _option("FILE", "Write each person's yearly states to this Parquet or CSV file.")
]
LeaveOut = Annotated[
    Path | None, _option("FILE", "Leave out people whose records break a rule, and list them here.")
]
MinCell = Annotated[int | None, _option("N", "Withhold counts below N.")]
RoundTo = Annotated[int | None, _option("N", "Round counts to multiples of N.")]
Scheduler = Annotated[str | None, _option("ADDRESS", "Run on this Dask cluster.")]
Precision = Annotated[str | None, _option("float64|float32", "Default float64, and float32 on a TPU.")]


@app.command()
def fit(
    data: common.Data,
    spec: Annotated[Path, _option("FILE", "The model, in TOML.")],
    interval: Annotated[
        str | None, _option("blb|bootstrap|wald|none", "Default blb from 50,000 people, else bootstrap.")
    ] = None,
    subsets: Annotated[int | None, _option("S", "Subsets for blb. Default 20.")] = None,
    replicates: Annotated[
        int | None, _option("R", "Resamples. Default 100 a subset for blb, 500 for bootstrap.")
    ] = None,
    method: common.Method = "mle",
    chains: common.Chains = None,
    draws: common.Draws = None,
    starts: Annotated[int | None, _option("N", "Starting points to try. Default 4 for each class.")] = None,
    breakdown: Breakdown = None,
    profile: Profile = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also fit without false positives, and with one class.")
    ] = False,
    decode: Decode = None,
    leave_out: LeaveOut = None,
    min_cell: MinCell = None,
    round_to: RoundTo = None,
    save_model: Annotated[Path | None, _option("FILE", "Save the fitted model as JSON, for `apply`.")] = None,
    scheduler: Scheduler = None,
    precision: Precision = None,
    as_json: common.Json = False,
    out: common.Out = None,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace a run on other data, or with another spec, under --out."),
    ] = False,
    seed: common.Seed = SEED,
    level: common.Level = LEVEL,
    sheet: common.Sheet = None,
    decimal: common.Decimal = None,
) -> None:
    """Fit a register, CJS or multistate model. With --out, a run that was cut short continues."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import register

    common.run_fit(lambda: register.fit(**options), as_json=as_json)


@app.command()
def apply(
    data: common.Data,
    fitted: Annotated[Path, _option("FILE", "A model that `fit --save-model` wrote.")],
    breakdown: Breakdown = None,
    profile: Profile = None,
    decode: Decode = None,
    leave_out: LeaveOut = None,
    min_cell: MinCell = None,
    round_to: RoundTo = None,
    scheduler: Scheduler = None,
    precision: Precision = None,
    as_json: common.Json = False,
    out: common.Out = None,
    seed: common.Seed = SEED,
    level: common.Level = LEVEL,
    sheet: common.Sheet = None,
    decimal: common.Decimal = None,
) -> None:
    """Count and decode other data, such as next year's, with a saved model."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import register

    common.run_fit(lambda: register.apply(**options), as_json=as_json)


@app.command()
def simulate(
    people: Annotated[int, _option("N", "People who ever arrive.")] = 10_000,
    years: Annotated[int, _option("N", "Years.")] = 14,
    registers: Annotated[int, _option("N", "Registers.")] = 10,
    classes: Annotated[int, _option("N", "Latent classes.")] = 2,
    covariates: Annotated[
        bool, typer.Option(help="Sex, region, age and length of stay; otherwise only sex.")
    ] = True,
    false_positives: Annotated[bool, typer.Option(help="Absent people can appear on family_income.")] = True,
    struck_off: Annotated[
        bool, typer.Option("--struck-off", help="The office removes some absent people late.")
    ] = False,
    stock_year: Annotated[
        int | None, _option("N", "Start the file in year N, with the stock listed then.")
    ] = None,
    format: Annotated[str, _option("csv|parquet", "The format of the data under --out.")] = "csv",
    as_json: common.Json = False,
    out: common.SimulateOut = None,
    seed: common.Seed = SEED,
) -> None:
    """Simulate a national register. --out gets the data, the spec and the truth."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from popest_jax import register

    if out is None and format != "csv":
        raise InputError("--format applies only with --out. Name a folder, or leave it out.")
    common.run_simulation(lambda: register.simulate(**options), as_json=as_json, out=out)
