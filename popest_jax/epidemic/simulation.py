"""Simulated outbreaks, laid out as `fit` takes them."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from popest_jax import options
from popest_jax.epidemic.dynamics import MODELS, Dynamics, change_names, dynamics_for
from popest_jax.epidemic.likelihood import Observations
from popest_jax.epidemic.priors import parse_number
from popest_jax.epidemic.processes import Cases, on_poisson_graph, sellke
from popest_jax.epidemic.reading import MOST_POPULATION
from popest_jax.epidemic.series import MOST_INTERVALS
from popest_jax.epidemic.solver import solve
from popest_jax.errors import InputError
from popest_jax.files import PathLike
from popest_jax.results import Simulation
from popest_jax.runtime import in_float64, preferring_cpu

MOST_PEOPLE = 10_000_000

_DEFAULTS = {"nu": 1.0, "sigma": 0.5, "degree": 6.0}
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
    parameters: Mapping[str, float] | None = None,
    change: Mapping[float, float] | str | Iterable[str] | None = None,
    intervals: int = 60,
    step: float = 1.0,
    process: str = "exact",
    times: str = "counts",
    reporting: float = 1.0,
    cv: float = 0.0,
    seed: int = options.SEED,
    out: PathLike | None = None,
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
    """
    dynamics = dynamics_for(model)
    exact = options.check_choice("--process", process, ("exact", "dsa")) == "exact"
    listed = options.check_choice("--times", times, ("counts", "exact")) == "exact"
    most = MOST_PEOPLE if exact or listed else int(MOST_POPULATION)
    population = options.check_count("--population" + " (without --process dsa)" * exact, population, 1, most)
    initial = options.check_count("--initial", initial, 1, population)
    extras = {"nu": nu, "sigma": sigma, "degree": degree, **(parameters or {})}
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
    if not dynamics.built_in and (exact or listed):
        raise InputError("Your own model can be simulated only as counts, with process='dsa'.")
    params |= dict(zip(change_names(len(changes)), (factor for _, factor in changes), strict=True))
    generator = np.random.default_rng(options.check_seed(seed))
    if exact or listed:
        draw = (on_poisson_graph if "degree" in params else sellke) if exact else None
        cases = (
            draw(population, initial, params, changes, edges[-1], generator)
            if draw
            else _independent_cases(dynamics, population, params, changes, edges[-1], generator)
        )
        counts = np.histogram(cases.onsets, edges)[0]
    else:
        cases, counts = None, _independent_counts(dynamics, population, params, changes, edges, generator)
    if cases is not None and listed:
        data = _line_list(cases, edges[-1], generator.random(len(cases.onsets)) < reporting)
    else:
        time = edges[1:] if (edges % 1).any() else edges[1:].astype(int)
        data = pd.DataFrame({"day": time, "cases": _reports(counts, reporting, cv, generator)})
    start = dict.fromkeys(dynamics.compartments, 0.0) | {"s": 1.0, "i": params["rho"]}
    truth = {"R0": float(dynamics.reproduction(start, params)), **params, "N": population}
    return Simulation(
        "epidemic", data, truth | {"reporting": reporting, "cv": cv, "infections": int(counts.sum())}
    ).write(out)


def _positive(value: object, option: str) -> float:
    if not 1e-9 <= (number := parse_number(value, option)) <= 1e9:
        raise InputError(f"{option} must lie between 1e-9 and 1e9, not {value!r}.")
    return number


def _parameters(dynamics: Dynamics, rates: dict[str, Any], extras: dict[str, Any]) -> dict[str, float]:
    needed = ("degree",) if dynamics is MODELS["network"] else dynamics.parameters
    given = {name: value for name, value in extras.items() if value is not None}
    if unused := [name for name in given if name not in needed]:
        raise InputError(f"--{unused[0]} is not a parameter of the model {dynamics.name!r}. Leave it out.")
    chosen = {name: given.get(name, _DEFAULTS.get(name)) for name in needed}
    params = {
        name: value if name == "rho" else _positive(value, f"--{name}")
        for name, value in (rates | chosen).items()
    }
    if "degree" in params and not params["beta"] / params["gamma"] < params["degree"] <= 1000:
        raise InputError("In a network, --degree must be above R0, which is beta / gamma, and at most 1,000.")
    return params


def _changes(change: Any, end: float) -> list[tuple[float, float]]:
    pairs = (
        change.items()
        if isinstance(change, Mapping)
        else (str(text).partition("=")[::2] for text in options.repeated(change))
    )
    changes = sorted(
        (_positive(time, "--change's time"), _positive(factor, "The factor in --change TIME=FACTOR"))
        for time, factor in pairs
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
    grid = Observations.from_counts(
        edges, np.zeros(len(edges) - 1), changes=[time for time, _ in changes]
    ).grid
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
