"""The entry point: a table and options in, a result out."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from popest_jax import options
from popest_jax.epidemic.dynamics import Dynamics
from popest_jax.epidemic.groups import MOST_GROUPS, attempted, fit_groups
from popest_jax.epidemic.reading import Layout, series_reader
from popest_jax.epidemic.settings import Assignments, checked_settings
from popest_jax.epidemic.single import fit_series
from popest_jax.errors import InputError
from popest_jax.files import PathLike, check_folder
from popest_jax.results import Result, provenance
from popest_jax.runtime import in_float64, preferring_cpu
from popest_jax.tables import Data, read_table


@preferring_cpu()
@in_float64
def fit(
    data: Data,
    *,
    model: str | Dynamics | Iterable[str | Dynamics] = "sir",
    population: float | str | None = None,
    reporting: float | str | None = None,
    times: str | None = None,
    fix: Assignments = None,
    prior: Assignments = None,
    min_r0: float | None = None,
    degree: float | None = None,
    noise: str | None = None,
    calibration: bool = True,
    weekday: bool = False,
    change: Any = None,
    forecast: int = 0,
    by: str | Iterable[str] | None = None,
    pool: bool = False,
    method: str = "nuts",
    chains: int | None = None,
    draws: int | None = None,
    seed: int = options.SEED,
    level: float = options.LEVEL,
    gaps: str | None = None,
    cumulative: bool | None = None,
    start: Any = None,
    end: Any = None,
    time_column: str | None = None,
    cases_column: str | None = None,
    start_column: str | None = None,
    removal_column: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    out: PathLike | None = None,
) -> Result:
    """Estimate R0, the population at risk and what comes next, from counts or from one row per case.

    Args:
        model: `sir`, `frailty`, `network`, `seir` or your own `Dynamics`. Several are compared.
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
        weekday: whether reporting varies with the day of the week.
        change: the time, or times, of a step in transmission.
        forecast: how many intervals to forecast.
        by: columns that split the rows into series. `pool` lets their transmission borrow from each other.
        gaps: what missing rows mean: `zero`, `unreported` or `accumulated`.
        cumulative: whether the counts are running totals.
        start: with `end`, the period in which a line list's cases were looked for.
        time_column: with the other `_column` options, for tables that lack the usual names.
        out: a folder for `result.json`, the tables and the report.

    Raises:
        InputError: the data or the options are wrong.
        EstimationError: the data support no estimate or, as `ConvergenceError`, the fit did not converge.
    """
    given = {name: value for name, value in locals().items() if name not in ("data", "out")}
    check_folder(out)
    given |= {name: options.repeated(given[name]) for name in ("model", "by", "change")}
    settings = checked_settings(given)
    table = read_table(data, sheet=sheet, decimal=decimal, date_order=date_order)
    layout = Layout(**{field.name: given[field.name] for field in dataclasses.fields(Layout)})
    read = series_reader(table, layout, given["by"])
    recorded = given | {
        "model": [model.name for model in settings.models],
        "fix": settings.fixed,
        "prior": settings.prior_texts,
    }
    common = {"notes": table.notes, "provenance": provenance(table, recorded)}
    if not given["by"]:
        return fit_series(read(np.arange(len(table))), settings, common).write(out)
    groups = table.group_rows(given["by"])
    if len(groups) > MOST_GROUPS:
        raise InputError(
            f"--by makes {len(groups):,} groups, and the limit is {MOST_GROUPS:,}. Split the file."
        )
    series = {name: attempted(read, rows) for name, rows in groups.items()}
    return fit_groups(series, settings, common, bool(pool)).write(out)
