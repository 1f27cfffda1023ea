"""Do the intervals cover? `python -m benchmarks.epidemic_study [--replicates N] [--store FILE] [DESIGN ...]`

Each replicate is an exact stochastic epidemic, fitted by the default method, under constant transmission and
by the paper's method. With `--store` finished replicates are kept, and a second run goes on from them.
"""

import argparse
import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from popest_jax import PopestError, epidemic
from popest_jax.cli.common import use_compilation_cache
from popest_jax.epidemic.data.layout import Layout
from popest_jax.epidemic.data.reading import series_reader
from popest_jax.epidemic.fitting import posterior
from popest_jax.epidemic.fitting.estimation import Job, estimate, prepare, reported
from popest_jax.epidemic.options import checked_options
from popest_jax.inference.diagnostics import LEAST_ESS, summarise
from popest_jax.inference.wald import normal_quantile
from popest_jax.results import Estimate
from popest_jax.results.text import render_table
from popest_jax.runtime import in_float64
from popest_jax.tables import read_table

INTERVALS = 50
# An epidemic that infects less than this share died out early, and nobody would fit a curve to it.
TAKE_OFF = 0.05
METHODS = {"default": {}, "constant": {"transmission": "constant"}, "mle": {"method": "mle"}}
PLAIN = {"noise": "multinomial", "calibration": False, "method": "mle"}
_DEFAULTS = {name: value.default for name, value in inspect.signature(epidemic.fit).parameters.items()}


def _design(
    population: int, initial: int, beta: float, gamma: float, end: float, **more: Any
) -> dict[str, Any]:
    return {
        "population": population,
        "initial": initial,
        "beta": beta,
        "gamma": gamma,
        "step": end / INTERVALS,
        **more,
    }


_NOISY = _design(10_000, 20, 0.5, 0.2, 50, reporting=0.4, cv=0.2)
# Each design: how the epidemic is simulated, and what the fit is told.
DESIGNS = {
    "large_seed": (_design(10_000, 500, 2, 0.5, 10), {"population": 10_000, "reporting": 1}),
    "small_town": (_design(1_000, 50, 2, 0.5, 10), {"population": 1_000, "reporting": 1}),
    "few_seeds": (_design(10_000, 20, 2, 1, 15), {"population": 10_000, "reporting": 1}),
    "slow": (_design(10_000, 20, 1.5, 1, 30), {"population": 10_000, "reporting": 1}),
    "noisy_known": (_NOISY, {"population": 10_000, "fix": {"gamma": 0.2}}),
    "noisy_unknown": (_NOISY, {"fix": {"gamma": 0.2}}),
    "frailty": (
        _design(10_000, 20, 0.6, 0.2, 50, model="frailty", nu=1.0),
        {"model": "frailty", "population": 10_000, "reporting": 1, "fix": {"gamma": 0.2}},
    ),
    "nothing_known": (_design(10_000, 20, 0.4, 0.2, 60), {}),
    "nothing_known_slow": (_design(30_000, 40, 0.3, 0.2, 100), {}),
    "nothing_known_fast": (_design(3_000, 10, 0.8, 0.2, 30), {}),
    "population_only": (_design(10_000, 20, 0.4, 0.2, 60), {"population": 10_000}),
    "noisy_population": (_NOISY, {"population": 10_000}),
    "noisy_complete": (_NOISY | {"reporting": 1}, {"fix": {"gamma": 0.2}}),
    "thinned": (_NOISY | {"cv": 0}, {"fix": {"gamma": 0.2}}),
    "seir": (
        _design(10_000, 20, 0.6, 0.25, 100, model="seir", sigma=0.4),
        {"model": "seir", "population": 10_000, "reporting": 1, "fix": {"sigma": 0.4}},
    ),
    "network": (
        _design(5_000, 20, 0.6, 0.3, 50, model="network", degree=4),
        {"model": "network", "population": 5_000, "reporting": 1, "degree": 4},
    ),
    "line_list": (_design(3_000, 20, 0.3, 0.2, 100, times="exact"), {"end": 100}),
}


@in_float64
def estimates_only(data: pd.DataFrame, options: Mapping[str, Any]) -> Mapping[str, Estimate]:
    """The estimates of `epidemic.fit`, without the time to compile and run its forecast and checks."""
    given = _DEFAULTS | dict(options)
    settings = dataclasses.replace(checked_options(given), alone=False, leading=False)
    layout = Layout(
        population=given["population"], end=given["end"], cumulative=False if "cases" in data else None
    )
    try:
        series = series_reader(read_table(data), layout).series(np.arange(len(data)))
        job = Job(series, settings)
        parameters, reporting, _ = prepare(job, settings.models[0])
        if not parameters.by_filter:
            found = estimate(job, parameters, reporting)[0]
            return {} if found.problem else found.estimates
    except PopestError:
        return {}
    problem = posterior.pose(parameters, reporting, settings)
    random = posterior.randomness(problem, settings)
    draws = posterior.resample(jax.device_get(posterior.sample(problem, random)), random)
    values = reported(parameters, posterior.values_at(problem, draws.normals), False, series.cases)
    return {name: summarise(part, 0.95) for name, part in values.items() if draws.effective >= LEAST_ESS}


def _imputed(counts: pd.DataFrame, step: float, seed: int) -> pd.DataFrame:
    ends = np.repeat(counts["day"].to_numpy(), counts["cases"])
    return pd.DataFrame({"onset": ends - step * np.random.default_rng(seed).random(len(ends))})


def replicate(name: str, index: int, methods: list[str]) -> Iterator[dict[str, Any]]:
    process, told = DESIGNS[name]
    seeds = range(1000 * index, 1000 * (index + 1))
    outbreaks = ((seed, epidemic.simulate(intervals=INTERVALS, seed=seed, **process)) for seed in seeds)
    seed, outbreak = next(
        pair for pair in outbreaks if pair[1].truth["infections"] > TAKE_OFF * process["population"]
    )
    for method in methods:
        data, options = outbreak.data, told | METHODS.get(method, PLAIN)
        if method == "plain, DSA data":
            clean = process | {"reporting": 1, "cv": 0}
            data = epidemic.simulate(intervals=INTERVALS, seed=seed, process="dsa", **clean).data
        elif method == "plain, imputed times":
            data = _imputed(data, process["step"], seed)
            options = options | {"end": process["step"] * INTERVALS}
        found = estimates_only(data, options)
        for quantity in ("beta", "gamma", "R0", "nu"):
            if quantity in outbreak.truth and quantity not in told.get("fix", {}):
                value = found.get(quantity, Estimate(None))
                place = {"design": name, "index": index, "method": method, "quantity": quantity}
                limits = {"estimate": value.estimate, "lower": value.lower, "upper": value.upper}
                yield place | {"truth": outbreak.truth[quantity]} | limits


def summary(rows: pd.DataFrame) -> pd.DataFrame:
    """A fit that failed counts as not covering. `width` is relative to what the estimates' spread implies."""

    def one(part: pd.DataFrame) -> pd.Series:
        spread = 2 * normal_quantile(0.95) * part["estimate"].std()
        return pd.Series(
            {
                "fits": len(part),
                "failed": part["lower"].isna().sum(),
                "coverage": 100
                * ((part["lower"] <= part["truth"]) & (part["truth"] <= part["upper"])).mean(),
                "width": (part["upper"] - part["lower"]).mean() / spread,
                "bias_percent": 100 * (part["estimate"] / part["truth"] - 1).mean(),
            }
        )

    return (
        rows.groupby(["method", "design", "quantity"], sort=False)
        .apply(one)
        .sort_index(level=0, sort_remaining=False)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS), help=", ".join(DESIGNS))
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument(
        "--methods",
        nargs="+",
        default=["default", "constant"],
        help="also mle, plain, 'plain, DSA data' and 'plain, imputed times'",
    )
    parser.add_argument("--store", type=Path)
    arguments = parser.parse_args()
    use_compilation_cache()
    stored = arguments.store.read_text().splitlines() if arguments.store and arguments.store.exists() else []
    rows = [json.loads(line) for line in stored]
    done = {(row["design"], row["index"], row["method"]) for row in rows}
    for index in range(arguments.replicates):
        for name in arguments.designs:
            methods = [method for method in arguments.methods if (name, index, method) not in done]
            new = list(replicate(name, index, methods)) if methods else []
            rows += new
            if arguments.store:
                with arguments.store.open("a") as store:
                    store.writelines(json.dumps(row) + "\n" for row in new)
    print(render_table(summary(pd.DataFrame(rows)).round(2), most=1000))


if __name__ == "__main__":
    main()
