"""The simulator's true model, shaped like a Nordic register of immigrants."""

import dataclasses
import itertools
from functools import cached_property
from numbers import Real

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.errors import InputError
from popest_jax.options import check_count
from popest_jax.register.data.spec import Spec

FIRST_YEAR = 2003
SURVEYED = "surveyed"
REGIONS = ("Africa", "Americas", "Asia", "Eastern Europe", "Middle East", "Nordic", "Western Europe")
REGION_SHARES = (0.12, 0.07, 0.16, 0.22, 0.21, 0.10, 0.12)
AGE, STAY = "bands(age, [36, 61])", "bands(years_since_entry, [1, 6])"
AGE_COLUMNS = (f"{AGE}[T.36 to <61]", f"{AGE}[T.>=61]")
STAY_COLUMNS = (f"{STAY}[T.1 to <6]", f"{STAY}[T.>=6]")
REGION_COLUMNS = tuple(f"region[T.{name}]" for name in REGIONS[1:])

# Each register's logit, and the step from the first class to the last.
_REGISTERS = {
    "job": (-1.4, 2.8),
    "family_income": (0.3, 0.8),
    "studies": (-1.2, -0.6),
    "benefits": (-0.9, -1.0),
    "job_seeking": (-1.3, -0.7),
    "health_care": (-0.3, 0.2),
    "moved": (-1.7, 0.1),
    "child_born": (-2.8, 0.4),
    "married": (-3.0, 0.3),
    "pension": (-3.0, -0.3),
}
# The intercept, and the effects of being female, the age bands, the bands of stay and the regions.
_EFFECTS = {
    "survival": (5.2, 0.4, (-0.9, -2.2), (-0.1, -0.2), (0.2, 0.2, -0.1, 0.1, -0.2, 0.1)),
    "emigration": (-2.9, -0.2, (-0.3, -0.4), (0.2, -0.3), (0.5, 0.4, 0.0, -0.5, 0.9, 0.6)),
    "reimmigration": (-2.5, 0.1, (-0.2, -0.4), (None, -0.3), (-0.1, -0.3, 0.1, 0.3, 0.2, -0.1)),
    "deregistration": (-0.1, 0.1, (0.2, 0.1), (0.1, 0.2), (0.2, 0.1, -0.1, -0.2, 1.3, 0.5)),
    "false_positives": (-1.8, 0.3, (0.2, -0.2), (None, -0.3), (-0.2, 0.0, -0.1, 0.3, -0.4, -0.3)),
}
_FEMALE_BY_REGION = (0.1, -0.2, 0.0, 0.1, 0.2, 0.1)


def yearly_truth(counts: np.ndarray) -> list[dict[str, float]]:
    """From each year's numbers listed and present."""
    return [
        {
            "time": FIRST_YEAR + time,
            "registered": listed,
            "present": present,
            "overcoverage": 1 - present / listed,
        }
        for time, (listed, present) in enumerate(counts.tolist())
        if listed
    ]


def towns(count: int, seed: int) -> tuple[Float[np.ndarray, " town"], Float[np.ndarray, " town"]]:
    """Each town's share of the people, and its effect on the logit of emigration."""
    sizes, effects = np.random.default_rng([seed, 0, 2]).normal(size=(2, max(count, 1)))
    return np.exp(sizes) / np.exp(sizes).sum(), 0.5 * effects * bool(count)


def town_codes(count: int) -> pd.Index:
    """Codes with leading zeros, as offices write them."""
    return pd.Index([f"{number:04}" for number in range(101, 101 + count)])


@dataclasses.dataclass(frozen=True)
class Departures:
    """The ways in which real registers break the plain model. They are the keywords of `simulate`."""

    lasting: float = 0.0
    unequal: float = 0.0
    shock: float = 1.0
    falling_returns: float = 0.0
    never_linked: float = 0.0
    towns: int = 0
    survey: float = 0.0

    def __post_init__(self) -> None:
        check_count("--towns", self.towns, 0, 5000)
        ranges = {
            "lasting": (0, 1),
            "unequal": (0, 5),
            "shock": (0.1, 10),
            "falling_returns": (0, 5),
            "never_linked": (0, 1),
            "survey": (0, 1),
        }
        for name, (low, high) in ranges.items():
            if not isinstance(value := getattr(self, name), Real) or not low <= float(value) <= high:
                raise InputError(
                    f"--{name.replace('_', '-')} must be a number from {low} to {high}, not {value!r}."
                )


@dataclasses.dataclass(frozen=True)
class Scenario:
    """With `covariates` the formulas use sex, region, age and length of stay; without, only sex."""

    years: int
    register_count: int
    classes: int
    covariates: bool
    false_positives: bool
    struck_off: bool
    stock_year: int | None
    departures: Departures

    @property
    def is_plain(self) -> bool:
        """Whether `spec` is the true model. Otherwise it names only the columns."""
        return dataclasses.replace(self.departures, survey=0.0) == Departures()

    @property
    def registers(self) -> list[str]:
        further = (f"register_{k}" for k in range(len(_REGISTERS) + 1, self.register_count + 1))
        return [*_REGISTERS, *further][: self.register_count]

    @property
    def spec(self) -> Spec:
        everything = f"~ female + {AGE} + {STAY} + region"
        formulas = dict.fromkeys(_EFFECTS, everything) | {"registers": f"~ female + {AGE} + {STAY}"}
        formulas["emigration"] += " + female:region"
        formulas = formulas if self.covariates else dict.fromkeys(formulas, "~ female")
        if not self.false_positives:
            del formulas["false_positives"]
        if self.stock_year:
            formulas["initially_absent"] = everything if self.covariates else "~ female + years_since_entry"
        events = {"death": "died", "emigration": "emigrated", "reimmigration": "returned"}
        return Spec(
            id="id",
            time="year",
            birth_time="birth_year" if self.covariates else None,
            first_year="stock" if self.stock_year else "arrivals",
            entry_time="arrival_year" if self.stock_year else None,
            registers=self.registers,
            false_positives=["family_income"] * self.false_positives,
            known_presence=SURVEYED if self.departures.survey else None,
            pairs="all" if self.is_plain else None,
            classes=self.classes if self.is_plain else None,
            events=events | ({"struck_off": "removed"} if self.struck_off else {}),
            formulas=formulas if self.is_plain else {},
        )

    @cached_property
    def coefficients(self) -> dict[str, float]:
        """The truth, under the names that a fit of `spec` gives its estimates."""
        found = {}
        for name, (intercept, female, age, stay, region) in _EFFECTS.items():
            if name != "false_positives" or self.false_positives:
                effects = {
                    "Intercept": intercept
                    - (0.5 * (name == "survival") - 0.2 * (name == "emigration")) * (not self.covariates),
                    "female": female,
                }
                if self.covariates:
                    effects |= zip(
                        (*AGE_COLUMNS, *STAY_COLUMNS, *REGION_COLUMNS), (*age, *stay, *region), strict=True
                    )
                found |= {f"{name}/{column}": value for column, value in effects.items() if value is not None}
        if self.covariates:
            found |= {
                f"emigration/female:{column}": value
                for column, value in zip(REGION_COLUMNS, _FEMALE_BY_REGION, strict=True)
            }
        if self.struck_off:
            found["struck_off/Intercept"] = -2.0
        # Small effects without a pattern, the same in every run.
        for k, register in enumerate(self.registers):
            logit, step = _REGISTERS.get(register, (-2.0, 0.3 * np.cos(k)))
            for c, share in enumerate(np.linspace(0, 1, self.classes) if self.classes > 1 else [0.5]):
                found[f"registers/{register}{f'[class {c + 1}]' * (self.classes > 1)}"] = logit + share * step
            columns = ("female", *AGE_COLUMNS, STAY_COLUMNS[1])[: 4 if self.covariates else 1]
            found |= {
                f"registers/{register}:{column}": 0.4 * np.sin(3 * k + 5 * j + 1)
                for j, column in enumerate(columns)
            }
        for (a, first), (b, second) in itertools.combinations(enumerate(self.registers), 2):
            found[f"registers/{first}:{second}"] = 0.35 * np.sin(7 * a + 11 * b)
        found |= {f"classes/class {c + 1}": 0.3 for c in range(1, self.classes)}
        return {name: round(float(value), 3) for name, value in found.items()}
