"""The register cases of `benchmarks.width`. Each writes its input, and gives the command's arguments."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import data_file, fit_arguments
from popest_jax import register

_AS_WRITTEN = ("--select", "none")


def _files(folder: Path, people: int, income_in: str | None = None, **scenario: Any) -> list[object]:
    simulated = register.simulate(people, seed=11, **scenario)
    data, spec = simulated.data, simulated.spec
    if income_in:
        data = data.assign(income=np.random.default_rng(0).lognormal(10, 1, len(data)))
        formula = f"{spec.formulas[income_in]} + log(income)"
        spec = dataclasses.replace(spec, formulas={**spec.formulas, income_in: formula})
    (folder / "spec.toml").write_text(spec.to_toml())
    return fit_arguments(folder, data, "--spec", folder / "spec.toml")


def dippers(folder: Path) -> list[object]:
    (folder / "spec.toml").write_text(register.Spec(model="cjs").to_toml())
    return ["fit", data_file("register/dipper.csv"), "--spec", folder / "spec.toml"]


def bootstrap_of_5000(folder: Path) -> list[object]:
    return [*_files(folder, 5000, registers=5), *_AS_WRITTEN, "--breakdown", "region"]


def sixteen_registers(folder: Path) -> list[object]:
    return [*_files(folder, 60_000, registers=16), *_AS_WRITTEN, "--interval", "wald"]


def continuous_in_emigration(folder: Path) -> list[object]:
    return [
        *_files(folder, 20_000, "emigration", registers=5, covariates=False),
        *_AS_WRITTEN,
        "--interval",
        "wald",
    ]


def continuous_in_registers(folder: Path) -> list[object]:
    return [
        *_files(folder, 20_000, "registers", registers=5, covariates=False),
        *_AS_WRITTEN,
        "--interval",
        "wald",
    ]


def choice_for_60000(folder: Path) -> list[object]:
    return _files(folder, 60_000, years=9, registers=6, covariates=False, lasting=0.65, unequal=0.9)


def towns(folder: Path) -> list[object]:
    return [*_files(folder, 60_000, years=9, registers=6, covariates=False, towns=290), "--breakdown", "town"]


def decoding(folder: Path) -> list[object]:
    small = register.simulate(5000, seed=12)
    register.fit(
        small.data, small.spec, select="none", interval="wald", starts=1, save_model=folder / "model.json"
    )
    data = _files(folder, 200_000)[1]
    options = ["--decode", folder / "states.parquet", "--out", folder / "out"]
    return ["apply", data, "--fitted", folder / "model.json", *options]


CASES = (
    dippers,
    bootstrap_of_5000,
    sixteen_registers,
    continuous_in_emigration,
    continuous_in_registers,
    choice_for_60000,
    towns,
    decoding,
)
