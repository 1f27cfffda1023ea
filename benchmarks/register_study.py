"""Simulation studies of the register family: `python -m benchmarks.register_study [NAME[=RUNS] ...]`."""

import dataclasses
import sys
from typing import Any

import numpy as np
import pandas as pd

from popest_jax import register
from popest_jax.cli.common import use_compilation_cache
from popest_jax.results import Result

NATIONAL = 722_000
# A model of 29 parameters, small enough to be fitted many times.
MODEST: dict[str, Any] = {"years": 8, "registers": 4, "covariates": False}


def _errors(result: Result, simulated: register.RegisterSimulation) -> pd.Series:
    """Estimated minus true overcoverage in each year, in percentage points."""
    truth = pd.DataFrame(simulated.truth["population"]).set_index("time")["overcoverage"]
    return 100 * (result.tables["population"].set_index("time")["overcoverage"] - truth)


def _covered(result: Result, simulated: register.RegisterSimulation) -> tuple[float, float]:
    """The shares of coefficients and of yearly counts whose intervals hold the truth. Year 1 has no doubt."""
    summary, years = result.summary(), result.tables["population"][1:]
    truth = np.array([simulated.truth[name] for name in summary.index])
    present = np.array([year["present"] for year in simulated.truth["population"][1:]])
    return (
        float(((summary["lower"] <= truth) & (truth <= summary["upper"])).mean()),
        float(((years["present_lower"] <= present) & (present <= years["present_upper"])).mean()),
    )


def _coverage(label: str, people: int, runs: int, **model: Any) -> None:
    shares, worst = [], 0.0
    for seed in range(runs):
        simulated = register.simulate(people, seed=seed, **model)
        result = register.fit(simulated.data, simulated.spec, select="none", seed=seed)
        shares.append(_covered(result, simulated))
        worst = max(worst, _errors(result, simulated).abs().max())
        if (seed + 1) % 20 == 0 or seed + 1 == runs:
            mean, error = 100 * np.mean(shares, axis=0), 100 * np.std(shares, axis=0) / np.sqrt(max(seed, 1))
            print(
                f"{label}, {people:,} people, {seed + 1} runs: coefficients {mean[0]:.1f}% "
                f"(+-{error[0]:.1f}), yearly counts {mean[1]:.1f}% (+-{error[1]:.1f}); largest error in "
                "overcoverage "
                f"{worst:.3f} points",
                flush=True,
            )


def national(runs: int = 2) -> None:
    _coverage("BLB, 170 parameters", NATIONAL, runs)


def blb_coverage(runs: int = 20) -> None:
    _coverage("BLB", 50_000, runs, **MODEST)


def bootstrap_coverage(runs: int = 60) -> None:
    _coverage("Bootstrap", 5_000, runs, **MODEST)


def widths(runs: int = 1) -> None:
    for seed in range(runs):
        for people, model in ((50_000, MODEST), (100_000, {})):
            simulated = register.simulate(people, seed=seed, **model)
            little = register.fit(simulated.data, simulated.spec, select="none", interval="blb", seed=seed)
            full = register.fit(
                simulated.data,
                simulated.spec,
                select="none",
                interval="bootstrap",
                replicates=1000,
                seed=seed,
            )
            for name, tables in (
                ("coefficients", [fit.summary() for fit in (little, full)]),
                (
                    "counts",
                    [
                        fit.tables["population"][1:].rename(columns=lambda c: c.removeprefix("present_"))
                        for fit in (little, full)
                    ],
                ),
            ):
                ratio = np.divide(*(table["upper"] - table["lower"] for table in tables))
                print(
                    f"BLB width over the full bootstrap's, {people:,} people, {len(ratio)} {name}: mean "
                    f"{ratio.mean():.3f}, from {ratio.min():.3f} to {ratio.max():.3f}, "
                    f"{ratio.between(0.9, 1.1).sum()} within "
                    "10%",
                    flush=True,
                )


def false_positives(runs: int = 1) -> None:
    for seed in range(runs):
        simulated = register.simulate(100_000, seed=seed)
        tables = register.fit(
            simulated.data, simulated.spec, select="none", interval="none", compare=True
        ).tables
        yearly = tables["overcoverage_by_model"].set_index("time")
        yearly.insert(0, "truth", [year["overcoverage"] for year in simulated.truth["population"]])
        yearly["sign_of_life"] = tables["population"]["signs_of_life_overcoverage"].to_numpy()
        print(f"Overcoverage (%), 100,000 people:\n{(100 * yearly).round(2)}\n{tables['models']}", flush=True)


def stock(runs: int = 1) -> None:
    for seed in range(runs):
        simulated = register.simulate(NATIONAL, stock_year=8, seed=seed)
        spec = simulated.spec
        constant = {name: text for name, text in spec.formulas.items() if name != "initially_absent"}
        arrivals = dataclasses.replace(spec, first_year="arrivals", formulas=constant)
        returners = simulated.data.drop_duplicates("id").query("returned == 1").index
        cases = {
            "stock": (simulated.data, spec),
            "stock, initially_absent = ~ 1": (simulated.data, dataclasses.replace(spec, formulas=constant)),
            "taken as arrivals": (
                simulated.data.assign(
                    returned=simulated.data["returned"].mask(simulated.data.index.isin(returners), 0)
                ),
                arrivals,
            ),
        }
        errors = {
            name: _errors(register.fit(*case, select="none", interval="none"), simulated)
            for name, case in cases.items()
        }
        print(
            f"Error in overcoverage (points), file starting in year 8:\n{pd.DataFrame(errors).round(3)}",
            flush=True,
        )


STUDIES = {
    study.__name__: study
    for study in (national, blb_coverage, bootstrap_coverage, widths, false_positives, stock)
}

if __name__ == "__main__":
    use_compilation_cache()
    for argument in sys.argv[1:] or STUDIES:
        name, _, runs = argument.partition("=")
        STUDIES[name](*[int(runs)] if runs else [])
