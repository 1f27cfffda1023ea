"""Simulate a national register in batches. It shares no code with the likelihood: each checks the other."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from popest_jax.errors import InputError, unknown
from popest_jax.files import PathLike, write_text
from popest_jax.inference.workers import open_workers
from popest_jax.options import SEED, check_choice, check_count, check_flag, check_seed, refuse
from popest_jax.progress import progress
from popest_jax.register import generate
from popest_jax.register import scenario as true
from popest_jax.register.data.rows import MAX_OCCASIONS
from popest_jax.register.data.spec import MAX_CLASSES, MAX_REGISTERS, Spec
from popest_jax.register.models import MODELS, model_and_spec
from popest_jax.register.models.base import Model
from popest_jax.register.scenario import Scenario
from popest_jax.results import Simulation
from popest_jax.tables import table_writer

MAX_PEOPLE = 100_000_000
_BATCH_STEPS = 700_000

PRESENT, ABROAD, DEAD = range(3)

Mask = Bool[np.ndarray, " person"]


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
        return self._scenario.spec

    @cached_property
    def data(self) -> pd.DataFrame:  # pyright: ignore[reportIncompatibleVariableOverride]
        return pd.concat(self._batches(), ignore_index=True)

    @property
    def truth(self) -> Mapping[str, Any]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The coefficients by name, and under `population` each year's real counts."""
        if "_counts" not in vars(self):
            for _ in self._batches():
                pass
        return {**self._scenario.coefficients, "population": true.yearly_truth(vars(self)["_counts"])}

    def _batches(self) -> Iterator[pd.DataFrame]:
        size, counts = _BATCH_STEPS // self._scenario.years, np.zeros((self._scenario.years, 2), int)
        draw = partial(_batch, self._scenario, _pattern_distributions(self._scenario), self._seed)
        batches = [range(first, min(first + size, self._people)) for first in range(0, self._people, size)]
        with progress("People", self._people) as advance, open_workers() as workers:
            for people, (rows, yearly) in zip(batches, workers.map(draw, batches), strict=True):
                counts += yearly
                yield rows
                advance(len(people))
        vars(self)["_counts"] = counts

    def _writers(self) -> dict[str, Callable[..., None]]:
        return {
            f"data.{self._format}": self._write_data,
            "spec.toml": partial(write_text, text=self.spec.to_toml()),
        }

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
        format: "csv" or "parquet", for `out` and `write`.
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
    )
    people, format = (
        check_count("--people", people, 1, MAX_PEOPLE),
        check_choice("--format", format, ("csv", "parquet")),
    )
    seed, overwrite = check_seed(seed), check_flag("--overwrite", overwrite)
    if model is None:
        refuse({"coefficients": coefficients}, "applies only with a model")
        return RegisterSimulation(scenario, people, seed, format).write(out, overwrite)
    refuse({"--stock-year": stock_year, "--format parquet": format != "csv"}, "does not apply to --model")
    if isinstance(model, str) and model not in MODELS:
        raise unknown("model", model, MODELS)
    is_register = (MODELS[model] if isinstance(model, str) else model).reads == "person-years"
    keys = dataclasses.replace(scenario, covariates=False).spec.to_dict() | {"formulas": {}, "pairs": ()}
    model, spec = model_and_spec(keys if is_register else {"classes": classes}, model)
    drawn = generate.person_years if is_register else generate.capture_histories
    return drawn(model, spec, coefficients or {}, people, years, seed).write(out, overwrite)


def _pattern_distributions(scenario: Scenario) -> Float[np.ndarray, "class sex age stay pattern"]:
    """Cumulative pattern probabilities. Each group's are raised by its number, so one search serves all."""
    names, truth = scenario.registers, scenario.coefficients
    holds = (np.arange(2 ** len(names))[:, None] >> np.arange(len(names)) & 1).astype(bool)
    pairs = sum(
        truth[f"registers/{names[a]}:{names[b]}"] * (holds[:, a] & holds[:, b])
        for a, b in itertools.combinations(range(len(names)), 2)
    )
    groups = itertools.product(
        range(scenario.classes), ("", "female"), ("", *true.AGE_COLUMNS), ("", true.STAY_COLUMNS[1])
    )
    found = []
    for number, (c, *columns) in enumerate(groups):
        suffixes = [f"[class {c + 1}]" * (scenario.classes > 1), *(f":{column}" for column in columns)]
        logits = [sum(truth.get(f"registers/{name}{suffix}", 0.0) for suffix in suffixes) for name in names]
        weights = np.cumsum(np.exp(holds @ np.array(logits) + pairs))
        found.append(number + weights / weights[-1])
    return np.reshape(found, (scenario.classes, 2, 3, 2, -1))


def _batch(
    scenario: Scenario, cumulative: np.ndarray, seed: int, people: range
) -> tuple[pd.DataFrame, Int[np.ndarray, "year 2"]]:
    """These people's rows, and their yearly numbers listed and present."""
    ids, counts = np.array(people) + 1, np.zeros((scenario.years, 2), int)
    rng = np.random.default_rng([seed, people.start])
    size, truth, start = len(ids), scenario.coefficients, (scenario.stock_year or 1) - 1
    entry, female = rng.integers(scenario.years, size=size), rng.integers(2, size=size)
    region = rng.choice(len(true.REGIONS), size, p=true.REGION_SHARES)
    birth = entry - np.minimum(18 + rng.gamma(1.6, 10, size), 90).astype(int)
    shares = np.exp([truth.get(f"classes/class {c + 1}", 0.0) for c in range(scenario.classes)])
    klass = rng.choice(scenario.classes, size, p=shares / shares.sum())

    def happens(name: str, time: int) -> Mask:
        def effect(columns: tuple[str, ...], level: np.ndarray, prefix: str = "") -> np.ndarray:
            return np.array([0.0, *(truth.get(f"{name}/{prefix}{column}", 0.0) for column in columns)])[level]

        logit = (
            truth.get(f"{name}/Intercept", -50.0)
            + effect(("female",), female)
            + effect(true.REGION_COLUMNS, region)
        )
        logit += effect(true.REGION_COLUMNS, region * female, "female:")
        logit += effect(true.AGE_COLUMNS, np.digitize(time - birth, [36, 61]))
        return rng.logistic(size=size) < logit + effect(true.STAY_COLUMNS, np.digitize(time - entry, [1, 6]))

    state, listed, rows = np.full(size, -1), np.zeros(size, bool), []
    for time in range(scenario.years):
        here, away, lives = state == PRESENT, state == ABROAD, happens("survival", time - 1)
        leaves, returns = (
            here & lives & happens("emigration", time - 1),
            away & lives & happens("reimmigration", time - 1),
        )
        events = {
            "died": here & ~lives,
            "emigrated": leaves & happens("deregistration", time - 1),
            "returned": returns & ~listed,
        }
        if scenario.struck_off:
            events["removed"] = listed & ~here & ~returns & happens("struck_off", time - 1)
        arrives = entry == time
        state = np.select([arrives | returns, (here | away) & ~lives, leaves], [PRESENT, DEAD, ABROAD], state)
        ends = events["died"] | events["emigrated"] | events.get("removed", False)
        listed = (listed | arrives | returns) & ~ends
        group = np.ravel_multi_index(
            (klass, female, np.digitize(time - birth, [36, 61]), time - entry >= 6), cumulative.shape[:-1]
        )
        pattern = (
            np.searchsorted(cumulative.ravel(), group + rng.random(size), side="right") % cumulative.shape[-1]
        )
        false_positive = listed & (state == ABROAD) & happens("false_positives", time)
        pattern = np.where(
            state == PRESENT, pattern, false_positive << scenario.registers.index("family_income")
        )
        if time >= start:
            counts[time] += listed.sum(), (state == PRESENT).sum()
            kept = np.flatnonzero(listed | (ends & (time > start)))
            flags = {name: pattern[kept] >> k & 1 for k, name in enumerate(scenario.registers)}
            flags |= {name: event[kept] & (time > start) for name, event in events.items()}
            rows.append({"person": kept, "year": np.full(len(kept), time), **flags})
    order = np.argsort(np.concatenate([row["person"] for row in rows]), kind="stable")
    columns = {name: np.concatenate([row[name] for row in rows])[order] for name in rows[0]}
    person, year = columns.pop("person"), columns.pop("year")
    frame = {
        "id": ids[person],
        "year": (true.FIRST_YEAR + year).astype(np.int16),
        "female": female[person].astype(np.int8),
    }
    if scenario.covariates:
        frame["region"] = pd.Categorical.from_codes(region[person], pd.Index(true.REGIONS))
        frame["birth_year"] = (true.FIRST_YEAR + birth[person]).astype(np.int16)
    if scenario.stock_year:
        frame["arrival_year"] = (true.FIRST_YEAR + entry[person]).astype(np.int16)
    return pd.DataFrame(frame | {name: values.astype(np.int8) for name, values in columns.items()}), counts
