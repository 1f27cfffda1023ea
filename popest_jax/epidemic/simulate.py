"""Simulated outbreaks, laid out as `fit` takes them."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.special import gammainc

from popest_jax import options
from popest_jax.epidemic.data.layout import MOST_POPULATION
from popest_jax.epidemic.data.series import MOST_INTERVALS
from popest_jax.epidemic.models import dynamics_for
from popest_jax.epidemic.models.base import Dynamics, change_names
from popest_jax.epidemic.parsing import named_values, parse_number, parse_wait
from popest_jax.epidemic.solvers.processes import PROCESSES, Cases
from popest_jax.epidemic.solvers.stepper import Grid, solve
from popest_jax.errors import InputError
from popest_jax.files import PathLike, check_folder
from popest_jax.results import Simulation
from popest_jax.runtime import in_float64, preferring_cpu

MOST_PEOPLE = 10_000_000

_TYPICAL_DEGREE = 6.0
_FINE_INTERVALS = 4096

_solve = jax.jit(solve, static_argnums=0)


@preferring_cpu()
@in_float64
def simulate(
    model: str | Dynamics = "sir",
    *,
    population: int = 10_000,
    initial: int = 20,
    beta: float = 0.4,
    gamma: float = 0.2,
    nu: float | None = None,
    sigma: float | None = None,
    degree: float | None = None,
    parameters: Mapping[str, float] | str | Iterable[str] | None = None,
    change: Mapping[float, float] | str | Iterable[str] | None = None,
    intervals: int = 60,
    step: float = 1.0,
    process: str = "exact",
    times: str = "counts",
    reporting: float = 1.0,
    cv: float = 0.0,
    report_delay: str | tuple[float, float] | None = None,
    seed: int = options.SEED,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Simulation:
    """Draw one outbreak. It may die out early, as real ones do.

    Args:
        model: `sir`, `frailty` (with `nu`), `network` (with `degree`), `seir` (with `sigma`), or your own
            `Dynamics` with its `parameters`.
        population: the initial susceptibles. The `initial` infectious people are extra, and not in the data.
        change: steps in transmission, as `{time: factor}` or `"TIME=FACTOR"`.
        intervals: how many intervals are observed, each `step` long.
        process: `exact` for the stochastic epidemic, or `dsa` for independent draws from its limit.
        times: `counts`, or `exact` for one row per case with its onset and removal.
        reporting: the chance that a case is reported.
        cv: the coefficient of variation of gamma noise on each count.
        report_delay: the mean and standard deviation of a gamma delay from each case to its report. The data
            then have a column `report`, and hold only what had been reported by the end.

    Returns:
        The data, laid out as `fit` takes them, and the truth.
    """
    check_folder(out, ("data.csv", "truth.json"), overwrite=overwrite)
    dynamics = dynamics_for(model)
    exact = options.check_choice("--process", process, ("exact", "dsa")) == "exact"
    listed = options.check_choice("--times", times, ("counts", "exact")) == "exact"
    most = MOST_PEOPLE if exact or listed else int(MOST_POPULATION)
    population = options.check_count("--population" + " (without --process dsa)" * exact, population, 1, most)
    initial = options.check_count("--initial", initial, 1, population)
    extras = {"nu": nu, "sigma": sigma, "degree": degree}
    for name, value in named_values(parameters):
        extras |= dynamics.by_element(name, value)
    params = _parameters(dynamics, {"beta": beta, "gamma": gamma, "rho": initial / population}, extras)
    edges = np.round(
        _positive(step, "--step")
        * np.arange(options.check_count("--intervals", intervals, 1, MOST_INTERVALS) + 1),
        12,
    )
    changes = _changes(change, edges[-1])
    if not 0 < reporting <= 1 or not 0 <= cv <= 100 or (cv and listed):
        raise InputError(
            "--reporting must be above 0 and at most 1. --cv, from 0 to 100, needs --times counts."
        )
    options.refuse({"--report-delay": report_delay} if listed else {}, "needs --times counts")
    params |= dict(zip(change_names(len(changes)), (factor for _, factor in changes), strict=True))
    generator = np.random.default_rng(options.check_seed(seed))
    if exact or listed:
        draw = PROCESSES[dynamics.process] if exact else _independent_cases
        cases = draw(dynamics, population, params, changes, edges[-1], generator)
        counts = np.histogram(cases.onsets, edges)[0]
    else:
        cases, counts = None, _independent_counts(dynamics, population, params, changes, edges, generator)
    if cases is not None and listed:
        data = _line_list(cases, edges[-1], generator.random(len(cases.onsets)) < reporting)
    else:
        time = edges[1:] if (edges % 1).any() else edges[1:].astype(int)
        data = pd.DataFrame({"day": time, "cases": _reports(counts, reporting, cv, generator)})
    if report_delay is not None:
        data = _reported_late(data, edges, parse_wait(report_delay, "--report-delay"), generator)
    truth = {"R0": float(dynamics.basic_reproduction(params)), **params, "N": population}
    return Simulation(
        "epidemic", data, truth | {"reporting": reporting, "cv": cv, "infections": int(counts.sum())}
    ).write(out, overwrite)


def _positive(value: object, option: str) -> float:
    if not 1e-9 <= (number := parse_number(value, option)) <= 1e9:
        raise InputError(f"{option} must lie between 1e-9 and 1e9, not {value!r}.")
    return number


def _parameters(dynamics: Dynamics, rates: dict[str, Any], extras: dict[str, Any]) -> dict[str, float]:
    needed = {name: parameter.typical for name, parameter in dynamics.own.items()}
    needed |= {"degree": _TYPICAL_DEGREE} if dynamics.process == "graph" else {}
    given = {name: value for name, value in extras.items() if value is not None}
    if unused := [name for name in given if name not in needed]:
        raise InputError(f"--{unused[0]} is not a parameter of the model {dynamics.name!r}. Leave it out.")
    chosen = {name: given.get(name, typical) for name, typical in needed.items()}
    params = {
        name: value if name == "rho" else _positive(value, f"--{name}")
        for name, value in (rates | chosen).items()
    }
    if "degree" in params and not params["beta"] / params["gamma"] < params["degree"] <= 1000:
        raise InputError("In a network, --degree must be above R0, which is beta / gamma, and at most 1,000.")
    return params


def _changes(change: Mapping | str | Iterable[str] | None, end: float) -> list[tuple[float, float]]:
    changes = sorted(
        (_positive(time, "--change's time"), _positive(factor, "The factor in --change TIME=FACTOR"))
        for time, factor in named_values(change)
    )
    if any(time >= end for time, _ in changes):
        raise InputError(f"Each --change must come before the end, at {end:g}.")
    return changes


def _independent_counts(
    dynamics: Dynamics,
    population: int,
    params: dict[str, float],
    changes: list[tuple[float, float]],
    edges: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    size = max(64, 1 << (len(edges) - 2).bit_length())  # Series of a like length share a program.
    parts = (
        np.pad(edges, (0, size + 1 - len(edges)), "edge"),
        np.ones(size),
        [time for time, _ in changes],
        np.full(size, 1e-25),
    )
    grid = Grid(*map(jax.numpy.asarray, parts))
    masses = np.maximum(np.asarray(_solve(dynamics, params, grid).mass)[: len(edges) - 1], 0.0)
    if not np.isfinite(masses).all():
        raise InputError("These rates are too fast to solve over so long a time. Lower them, or --intervals.")
    return generator.multinomial(population, np.append(masses / max(1.0, masses.sum() + 1e-12), 0.0))[:-1]


def _independent_cases(
    dynamics: Dynamics,
    population: int,
    params: dict[str, float],
    changes: list[tuple[float, float]],
    end: float,
    generator: np.random.Generator,
) -> Cases:
    edges = np.linspace(0, end, _FINE_INTERVALS + 1)
    counts = _independent_counts(dynamics, population, params, changes, edges, generator)
    onsets = np.sort(np.repeat(edges[:-1], counts) + edges[1] * generator.random(counts.sum()))
    rate = params["gamma"] - params["beta"] / params.get("degree", np.inf)
    return Cases(onsets, onsets + generator.exponential(1 / rate, len(onsets)))


def _reported_late(
    data: pd.DataFrame, edges: np.ndarray, wait: tuple[float, float], generator: np.random.Generator
) -> pd.DataFrame:
    """The counts by their day and the day of their report."""
    (mean, spread), days, parts = wait, data["day"].to_numpy(), []
    shape = (mean / max(spread, 1e-3 * mean)) ** 2
    shares = np.diff(gammainc(shape, (edges - edges[1] / 2).clip(0) * shape / mean))
    for index, count in enumerate(data["cases"]):
        reports = generator.multinomial(count, np.append(shares[: len(days) - index] * (1 - 1e-12), 0))[:-1]
        parts.append(pd.DataFrame({"day": days[index], "report": days[index:], "cases": reports}))
    return pd.concat(parts).query("cases > 0").reset_index(drop=True)


def _line_list(cases: Cases, end: float, reported: np.ndarray) -> pd.DataFrame:
    onsets, removals = cases.onsets[reported], cases.removals[reported]
    return pd.DataFrame(
        {
            "onset": onsets,
            "removal": np.minimum(removals, end),
            "still_infectious": (removals > end).astype(int),
        }
    )


def _reports(counts: np.ndarray, reporting: float, cv: float, generator: np.random.Generator) -> np.ndarray:
    reports = generator.binomial(counts, reporting)
    if cv < 1e-9:
        return reports
    # Rounding at random keeps the mean.
    return np.floor(
        reports * generator.gamma(cv**-2, cv**2, len(counts)) + generator.random(len(counts))
    ).astype(int)
