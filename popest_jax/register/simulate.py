"""Simulate a national register in batches, or data from any model."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from popest_jax.errors import InputError, unknown
from popest_jax.files import PathLike, write_text
from popest_jax.inference.workers import open_workers
from popest_jax.options import SEED, check_choice, check_count, check_flag, check_seed, refuse
from popest_jax.progress import progress
from popest_jax.register import generate, lives
from popest_jax.register import scenario as true
from popest_jax.register.assemble import write_office_files
from popest_jax.register.data.rows import MAX_OCCASIONS
from popest_jax.register.data.spec import MAX_CLASSES, MAX_REGISTERS, Spec
from popest_jax.register.models import MODELS, model_and_spec
from popest_jax.register.models.base import Model
from popest_jax.register.scenario import Departures, Scenario
from popest_jax.results import Simulation
from popest_jax.tables import table_writer

MAX_PEOPLE = 100_000_000
_BATCH_STEPS = 700_000
_MOST_UNEQUAL_REGISTERS = 12


class RegisterSimulation(Simulation):
    """`data`, their `spec` and the `truth`, each made on first use. `write` never holds all the rows."""

    def __init__(self, scenario: Scenario, people: int, seed: int, format: str) -> None:
        vars(self).update(family="register", _scenario=scenario, _people=people, _seed=seed, _format=format)

    _scenario: Scenario
    _people: int
    _seed: int
    _format: str

    def __repr__(self) -> str:
        return f"<simulated register of {self._people:,} people: see .data, .spec and .truth>"

    @property
    def spec(self) -> Spec:
        """The true model or, with a departure from it, only the roles of the columns."""
        return self._scenario.spec

    @cached_property
    def data(self) -> pd.DataFrame:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The person-years."""
        return pd.concat(self._batches(), ignore_index=True)

    @property
    def truth(self) -> Mapping[str, Any]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The coefficients, each year's real counts under `population`, and each town's under `towns`."""
        if "_counts" not in vars(self):
            for _ in self._batches():
                pass
        scenario, counts = self._scenario, vars(self)["_counts"]
        found: dict[str, Any] = {
            **(scenario.coefficients if scenario.is_plain else {}),
            "population": true.yearly_truth(counts.sum(axis=0)),
        }
        if towns := scenario.departures.towns:
            found["towns"] = dict(zip(true.town_codes(towns), map(true.yearly_truth, counts), strict=True))
        return found

    def _batches(self) -> Iterator[pd.DataFrame]:
        size, counts = _BATCH_STEPS // self._scenario.years, 0
        draw = partial(lives.batch, self._scenario, lives.pattern_distributions(self._scenario), self._seed)
        batches = [range(first, min(first + size, self._people)) for first in range(0, self._people, size)]
        with progress("People", self._people) as advance, open_workers() as workers:
            for people, (rows, yearly) in zip(batches, workers.map(draw, batches), strict=True):
                counts = counts + yearly
                yield rows
                advance(len(people))
        vars(self)["_counts"] = counts

    def _writers(self) -> dict[str, Callable[..., None]]:
        if self._format == "office":
            return {"sources.toml": self._write_office_files}
        return {
            f"data.{self._format}": self._write_data,
            "spec.toml": partial(write_text, text=self.spec.to_toml()),
        }

    def _write_office_files(self, path: Path, overwrite: bool) -> None:
        write_office_files(self._batches(), self.spec, path.parent, seed=self._seed, overwrite=overwrite)

    def _write_data(self, path: Path, overwrite: bool) -> None:
        with table_writer(path, overwrite=overwrite) as append:
            for batch in self._batches():
                append(batch)


def simulate(
    people: int = 10_000,
    *,
    model: Model | str | None = None,
    coefficients: Mapping[str, float] | None = None,
    years: int = 14,
    registers: int = 10,
    classes: int | None = None,
    covariates: bool = True,
    false_positives: bool = True,
    struck_off: bool = False,
    stock_year: int | None = None,
    lasting: float = 0.0,
    unequal: float = 0.0,
    shock: float = 1.0,
    falling_returns: float = 0.0,
    never_linked: float = 0.0,
    towns: int = 0,
    survey: float = 0.0,
    format: str = "csv",
    seed: int = SEED,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> RegisterSimulation | generate.ModelSimulation:
    """Simulate people who arrive evenly over the years, with an overcoverage that rises to about 10%.

    Args:
        model: draw from this model, or built-in's name, without covariates. For capture histories, `people`
            and `years` are the animals and the occasions.
        coefficients: its true values by name, where they are not those from which a fit starts.
        years, registers, classes: how many of each. There are two classes by default, and one under `model`.
        false_positives: absent people can appear on `family_income`.
        covariates: sex, seven regions, age and length of stay; otherwise only sex.
        struck_off: the office removes some absent people late.
        stock_year: the file starts in this year (counted from 1), with the stock of people listed then.
        lasting: the chance that a register repeats last year's entry, which is their correlation.
        unequal: the standard deviation of a person's lasting term in the logits of all registers.
        shock: the factor on the odds of emigration in the two middle years.
        falling_returns: by how much the logit of returning falls with each year abroad.
        never_linked: the share of people who never appear on a register.
        towns: how many, of unlike size and emigration.
        survey: the share of listed people whose presence in the last year is known.
        format: "csv", "parquet", or "office" for the files that `assemble` reads; for `out` and `write`.
        out: a folder for the data, `spec.toml` and `truth.json`.

    Returns:
        The `data`, their `spec` and the `truth`.
    """
    years = check_count("--years", years, 2, MAX_OCCASIONS)
    if stock_year is not None:
        if years < 3:
            raise InputError("--stock-year needs --years 3 or more.")
        stock_year = check_count("--stock-year", stock_year, 2, years - 1)
    registers = check_count("--registers", registers, 2, MAX_REGISTERS)
    classes = check_count("--classes", (1 if model else 2) if classes is None else classes, 1, MAX_CLASSES)
    scenario = Scenario(
        years,
        registers,
        classes,
        check_flag("covariates", covariates),
        check_flag("false_positives", false_positives),
        check_flag("struck_off", struck_off),
        stock_year,
        Departures(lasting, unequal, shock, falling_returns, never_linked, towns, survey),
    )
    if unequal and registers > _MOST_UNEQUAL_REGISTERS:
        raise InputError(f"--unequal takes at most {_MOST_UNEQUAL_REGISTERS} registers. Lower --registers.")
    people = check_count("--people", people, 1, MAX_PEOPLE)
    format = check_choice("--format", format, ("csv", "parquet", "office"))
    seed, overwrite = check_seed(seed), check_flag("--overwrite", overwrite)
    if model is None:
        refuse({"coefficients": coefficients}, "applies only with a model")
        return RegisterSimulation(scenario, people, seed, format).write(out, overwrite)
    changed = {
        f"--{name.replace('_', '-')}": value != getattr(Departures, name)
        for name, value in vars(scenario.departures).items()
    }
    refuse({"--stock-year": stock_year, "--format": format != "csv", **changed}, "does not apply to --model")
    if isinstance(model, str) and model not in MODELS:
        raise unknown("model", model, MODELS)
    is_register = (MODELS[model] if isinstance(model, str) else model).reads == "person-years"
    keys = dataclasses.replace(scenario, covariates=False).spec.to_dict() | {"formulas": {}, "pairs": ()}
    model, spec = model_and_spec(keys if is_register else {"classes": classes}, model)
    drawn = generate.person_years if is_register else generate.capture_histories
    return drawn(model, spec, coefficients or {}, people, years, seed).write(out, overwrite)
