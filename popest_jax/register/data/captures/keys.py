"""The keys of a spec that only capture histories have."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from popest_jax.errors import InputError
from popest_jax.formulas.parsing import Factor, parse_factor
from popest_jax.options import check_choice


class Fixed(NamedTuple):
    """One entry of [fixed]: a regression, its state or move if one is named, and when it has the `value`."""

    name: str
    state: str | None
    condition: Factor | None
    value: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptureKeys:
    """The part of `Spec` for capture histories. The guide to those describes each key."""

    history: str | Sequence[str] | None = None
    count: str | Sequence[str] | None = None
    lost: str | None = None
    columns: Sequence[str] = ()
    period: str | None = None
    states: Sequence[str] = ()
    time_intervals: Sequence[float] = ()
    c_hat: float | None = None
    occasions: Mapping[str, Sequence[float | str]] = dataclasses.field(default_factory=dict)
    fixed: Mapping[str, float | Mapping[str, float]] = dataclasses.field(default_factory=dict)
    candidates: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def _tidy_capture_keys(self) -> None:
        """Lists and arrays become tuples, so that specs can be compared."""
        for key in CaptureKeys.__annotations__:
            value = getattr(self, key)
            if key in ("occasions", "fixed", "candidates"):
                if not isinstance(value, Mapping | pd.DataFrame):
                    raise InputError(f"{key} must be a table of names and values, such as [{key}] in TOML.")
                self._set(**{key: {str(name): _plain(one) for name, one in value.items()}})
            else:
                self._set(**{key: _plain(value)})

    def _check_capture_keys(self) -> None:
        for key in ("history", "count", "lost", "columns", "states"):
            value, is_list = getattr(self, key), key in ("columns", "states")
            if isinstance(value, tuple) and key != "lost":
                names = tuple(check_text(key, str(one) if isinstance(one, int) else one) for one in value)
                if len(set(names)) < len(names) or not (names or is_list):
                    raise InputError(f"{key} must list some names, each once.")
                self._set(**{key: names[0] if len(names) == 1 and not is_list else names})
            elif is_list:
                raise InputError(f'{key} must be a list, such as ["A", "B"], not {value!r}.')
            elif value is not None:
                check_text(key, value)
        if self.period is not None:
            self._set(period=check_choice("period", self.period, ("year", "month", "week", "day")))
        if not isinstance(self.time_intervals, tuple) or not all(
            _is_in(one, 1e-9) for one in self.time_intervals
        ):
            raise InputError(
                "time_intervals must list the positive gaps between occasions, such as [1, 2, 0.5]."
            )
        if self.c_hat is not None and not _is_in(self.c_hat, 1):
            raise InputError(f"c_hat must be a number of 1 or more, not {self.c_hat!r}.")
        for name, values in self.occasions.items():
            is_list = isinstance(values, tuple) and values
            if not is_list or not any(all(isinstance(one, kind) for one in values) for kind in (Real, str)):
                raise InputError(
                    f"occasions.{name} must be a list of numbers, or of words, one for each occasion."
                )
        for name, texts in self.candidates.items():
            if not isinstance(texts, tuple) or not texts or not all(isinstance(text, str) for text in texts):
                raise InputError(
                    f'candidates.{name} must be a list of formulas, such as ["~ 1", "~ C(time)"].'
                )
        self.fixed_values()

    def fixed_values(self) -> list[Fixed]:
        """The entries of [fixed]. Where two apply, the later one holds."""
        found = []
        for label, values in self.fixed.items():
            name, _, state = label.partition("/")
            for condition, value in values.items() if isinstance(values, Mapping) else [(None, values)]:
                if not _is_in(value, 0, 1):
                    raise InputError(
                        f"fixed.{label} must be a probability, or conditions with theirs, such as "
                        '{ "time == 3" = 0 }.'
                    )
                try:
                    factor = None if condition is None else parse_factor(f"I({condition})")
                except InputError as error:
                    raise InputError(
                        f'In fixed.{label}, write a condition such as "time == 3": {error}'
                    ) from error
                found.append(Fixed(name, state.replace(" ", "") or None, factor, float(value)))
        return found

    def _set(self, **values: Any) -> None:
        for key, value in values.items():
            object.__setattr__(self, key, value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | range | np.ndarray | pd.Series | pd.Index):
        return tuple(one.item() if isinstance(one, np.generic) else one for one in value)
    return value


def _is_in(value: Any, low: float, high: float = math.inf) -> bool:
    return (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and low <= float(value) <= high
        and value != math.inf
    )


def check_text(key: str, value: object) -> str:
    """The value of a spec's key, which must be text that is not blank."""
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{key} must be text between quotes, not {value!r}.")
    return value
