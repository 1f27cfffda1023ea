"""The entry point: a table and options in, a result out."""

import dataclasses
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import numpy as np

from popest_jax import options
from popest_jax.epidemic.data.reading import series_reader
from popest_jax.epidemic.fitting.estimation import Job
from popest_jax.epidemic.fitting.groups import MOST_GROUPS, fit_groups
from popest_jax.epidemic.fitting.pipeline import fit_series
from popest_jax.epidemic.models.base import Dynamics
from popest_jax.epidemic.options import Assignments, Wait, checked_layout, checked_options
from popest_jax.epidemic.report.tables import TABLES
from popest_jax.errors import ConvergenceError, InputError
from popest_jax.files import PathLike
from popest_jax.inference.groups import attempted
from popest_jax.results import Result, check_folder, provenance
from popest_jax.runtime import in_float64, platform, preferring_cpu
from popest_jax.tables import Data, read_table


def accelerator() -> str | None:
    """The platform on which work would run by default, unless that is the CPU."""
    return None if platform() == "cpu" else platform()


@in_float64
def fit(
    data: Data,
    *,
    model: str | Dynamics | Iterable[str | Dynamics] = "sir",
    transmission: str | None = None,
    generation_time: Wait | str | None = None,
    delay: Wait | str | None = None,
    stream: Assignments = None,
    population: float | str | None = None,
    reporting: float | str | None = None,
    times: str | None = None,
    fix: Assignments = None,
    prior: Assignments = None,
    min_r0: float | None = None,
    degree: float | None = None,
    noise: str | None = None,
    calibration: bool = True,
    weekday: bool | None = None,
    change: Any = None,
    forecast: int | None = None,
    backtest: int = 0,
    as_of: Any = None,
    by: str | Iterable[str] | None = None,
    pool: bool = False,
    scheduler: str | Executor | None = None,
    method: str = "nuts",
    chains: int | None = None,
    draws: int | None = None,
    seed: int = options.SEED,
    level: float = options.LEVEL,
    gaps: str | None = None,
    cumulative: bool | None = None,
    prevalence: bool = False,
    sum_rows: bool = False,
    missing: float | str | None = None,
    far_rows: str | None = None,
    time_unit: str | None = None,
    start: Any = None,
    end: Any = None,
    time_column: str | None = None,
    cases_column: str | None = None,
    start_column: str | None = None,
    removal_column: str | None = None,
    report_column: str | None = None,
    imported_column: str | None = None,
    unused: str | Iterable[str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Result:
    """Estimate R now, the growth rate and what comes next, from counts or from one row per case.

    Args:
        model: `sir`, `frailty`, `network`, `seir` or your own `Dynamics`. Several are compared.
        transmission: `drifting`, or `constant`. That is the default only under `noise="multinomial"`,
            `method="mle"`, `change`, exact times or several models.
        generation_time: its mean and standard deviation, such as `(5.2, 1.7)`.
        delay: the same, from infection to the date that the counts carry.
        stream: further columns of counts with their delays from infection, such as `{"deaths": (20, 8)}`.
        population: the initial susceptibles, or the column that holds them. Estimated when absent.
        reporting: with `population`, the share of cases reported, or `"estimate"`. That is the default,
            except under `noise="multinomial"`, where it is 1.
        times: for a line list, `counts` (the default for dates and whole numbers) or `exact`.
        fix: known values, such as `{"gamma": 1 / 6}` or `"infectious_period=6"`.
        prior: such as `{"beta": "Gamma(0.2, 0.2)"}`, as text or as NumPyro distributions.
        min_r0: a lower bound on R0.
        degree: the network's mean degree.
        noise: `overdispersed` (the default for counts) or `multinomial`.
        calibration: whether intervals allow for the epidemic's own randomness.
        weekday: whether reporting varies with the day of the week. By default, if the counts show it.
        change: the time, or times, of a step in transmission.
        forecast: how many intervals to forecast. Under drifting transmission, by default 14 days or 4 weeks.
        backtest: from how many earlier dates to forecast, and score that against what followed.
        as_of: use only what was known by this date.
        by: columns that split the rows into series. `pool` lets their transmission borrow from each other.
        scheduler: a Dask scheduler's address, or an executor, on which to fit the groups.
        gaps: what missing rows mean: `zero`, `unreported` or `accumulated`.
        cumulative: whether the counts are running totals.
        prevalence: whether the counts are of those ill at each time.
        sum_rows: whether rows with the same time are parts of one count.
        missing: the code for no report, such as -99, or `"none"`.
        far_rows: `keep` or `drop` rows so far from the rest in time that they look mistyped.
        time_unit: `day`, or the column's own unit, for rates when the times are week or month numbers.
        start: with `end`, the period in which a line list's cases were looked for.
        time_column: with the other `_column` options, for tables that lack the usual names.
        report_column: the date on which each case or count became known. It gives a nowcast.
        imported_column: cases infected elsewhere, which the other counts leave out.
        unused: columns to set aside.
        out: a folder for `result.json`, the tables and the report. `overwrite` lets them replace your files.

    Returns:
        The result. Its `fitted.forecasts` holds the draws of the forecast.

    Raises:
        InputError: the data or the options are wrong.
        EstimationError: the data support no estimate or, as `ConvergenceError`, the fit did not converge.
    """
    given = {name: value for name, value in locals().items() if name not in ("data", "out", "overwrite")}
    overwrite = options.check_flag("--overwrite", overwrite)
    check_folder(out, TABLES, overwrite=overwrite, inputs=[data])
    given |= {name: options.repeated(given[name]) for name in ("model", "by", "change", "unused")}
    checked = dataclasses.replace(checked_options(given), accelerator=accelerator())
    whole = read_table(
        data, sheet=sheet, decimal=decimal, date_order=date_order, encoding=encoding, unused=unused
    )
    table, roles, read = series_reader(whole, checked_layout(given, checked), given["by"])
    recorded = given | {
        "model": [model.name for model in checked.models],
        "fix": checked.fixed,
        "prior": checked.prior_texts,
    }
    recorded["scheduler"] = scheduler if isinstance(scheduler, str | None) else type(scheduler).__name__

    def labelled(result: Result) -> Result:
        notes = [*table.notes, *result.notes]
        return dataclasses.replace(result, notes=notes, columns=roles, provenance=provenance(whole, recorded))

    groups = table.group_rows(given["by"]) if given["by"] else {}
    if len(groups) > MOST_GROUPS:
        raise InputError(
            f"--by makes {len(groups):,} groups, and the limit is {MOST_GROUPS:,}. Split the file."
        )
    with preferring_cpu():
        try:
            if groups:
                result = fit_groups(
                    {name: attempted(read, rows) for name, rows in groups.items()}, checked, scheduler
                )
            else:
                result = fit_series(Job(read(np.arange(len(table))), checked))
        except ConvergenceError as error:
            error.result = error.result and labelled(error.result)
            raise
        return labelled(result).write(out, overwrite)
