"""The model that a user asks for, and its TOML form."""

import dataclasses
import itertools
import os
import tomllib
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from jaxtyping import Bool

from popest_jax import files
from popest_jax.errors import InputError, unknown
from popest_jax.formulas.parsing import Factor, parse_formula
from popest_jax.options import check_choice, check_count, check_flag
from popest_jax.register.data.captures.keys import CaptureKeys, check_text
from popest_jax.tables import name_key

FORMAT = 1
MAX_REGISTERS = 20
MAX_CLASSES = 10
# lag(register) stands for each register's own value in the year before.
OWN_REGISTER = "register"

EVENTS = ("death", "emigration", "reimmigration", "struck_off")
_SHARED_KEYS = ("format", "model", "id", "time", "birth_time", "classes", "formulas")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec(CaptureKeys):
    """What to fit: the model's name, the roles of the columns, and the formulas.

    The fields are the keys of the TOML form, which the guide describes. A spec with `registers` is for
    person-years, and one without for capture histories.
    """

    model: str = "register"
    id: str | None = None
    time: str | None = None
    birth_time: str | None = None
    first_year: str | None = None
    entry_time: str | None = None
    registers: Sequence[str] = ()
    false_positives: Sequence[str] = ()
    known_presence: str | None = None
    years: Sequence[int] | None = None
    match_ids: str | None = None
    pairs: str | Sequence[str] | None = None
    classes: int | None = None
    class_registers: Sequence[str] = ()
    class_starts: Sequence[Sequence[float]] = ()
    heterogeneity: str | None = None
    never_linked: bool | float | None = None
    score_arrivals: bool | None = None
    prior_sd: float | None = None
    events: Mapping[str, str] = dataclasses.field(default_factory=dict)
    register_years: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] = dataclasses.field(
        default_factory=dict
    )
    formulas: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._set(model=check_text("model", self.model).strip().lower())
        if self.classes is not None or not self.is_register:
            self._set(
                classes=check_count("classes", 1 if self.classes is None else self.classes, 1, MAX_CLASSES)
            )
        for key in ("id", "time", "birth_time", "first_year", "entry_time", "known_presence"):
            if getattr(self, key) is not None:
                check_text(key, getattr(self, key))
        for key in ("registers", "false_positives", "class_registers"):
            self._set(**{key: _texts(key, getattr(self, key))})
        for key in ("events", "register_years", "formulas"):
            if not isinstance(getattr(self, key), Mapping):
                raise InputError(f"{key} must be a table of names and values, such as [{key}] in TOML.")
            self._set(**{key: dict(getattr(self, key))})
        self._tidy_capture_keys()
        for key in self.to_dict():
            if key not in _SHARED_KEYS and (key in CaptureKeys.__annotations__) == self.is_register:
                remedy = 'set model = "cjs" or "multistate"' if self.is_register else 'set model = "register"'
                raise InputError(f"{key} does not apply to a {self.model} model. Remove it, or {remedy}.")
        if self.is_register:
            self._check_registers()
            self._check_events_and_years()
            self._check_heterogeneity()
        else:
            self._check_capture_keys()
        self.factors()

    def __hash__(self) -> int:
        return hash((self.model, self.classes, self.registers))

    def _register(self, name: object, where: str) -> str:
        for register in self.registers:
            if name_key(register) == name_key(name):
                return register
        raise unknown("register", name, self.registers, where)

    def _check_registers(self) -> None:
        if not 1 <= len(self.registers) <= MAX_REGISTERS:
            raise InputError(
                f'registers must name from 1 to {MAX_REGISTERS} columns, as in registers = ["job"].'
            )
        for key in ("false_positives", "class_registers"):
            named = {self._register(name, key) for name in getattr(self, key)}
            self._set(**{key: tuple(register for register in self.registers if register in named)})
        if self.class_registers and self.class_count == 1:
            raise InputError("class_registers needs classes = 2 or more. Set classes, or remove it.")
        if self.pairs is not None:
            pairs = _texts("pairs", self.pairs) or ("none",)
            self._set(pairs=pairs[0] if pairs in (("all",), ("none",)) else pairs)
        self.pair_positions()

    def _check_heterogeneity(self) -> None:
        if self.heterogeneity is not None:
            self._set(
                heterogeneity=check_choice(
                    "heterogeneity", self.heterogeneity, ("none", "normal", "flexible")
                )
            )
        if self.score_arrivals is not None:
            self._set(score_arrivals=check_flag("score_arrivals", self.score_arrivals))
        if self.prior_sd is not None and not (isinstance(self.prior_sd, Real) and 3 <= self.prior_sd <= 100):
            raise InputError(f"prior_sd must be a number from 3 to 100, not {self.prior_sd!r}.")
        share = self.never_linked
        if not (isinstance(share, bool | None) or (isinstance(share, Real) and 0 <= share < 1)):
            raise InputError(f"never_linked must be true, false or a share such as 0.01, not {share!r}.")
        if self.class_starts != ():
            try:
                starts = np.array(self.class_starts, float).reshape(self.class_count, 1 + len(self.registers))
                self._set(class_starts=tuple(map(tuple, np.asarray_chkfinite(starts).tolist())))
            except (TypeError, ValueError) as error:
                raise InputError(
                    "class_starts needs a list for each class: the log of its share, and its shift in each "
                    "register. Correct it, or remove it."
                ) from error

    def _check_events_and_years(self) -> None:
        if self.match_ids is not None:
            self._set(match_ids=check_choice("match_ids", self.match_ids, ("exactly", "loosely")))
        if self.years is not None:
            self._set(years=_span("years", self.years))
        if self.first_year is not None:
            self._set(first_year=check_choice("first_year", self.first_year, ("arrivals", "stock")))
        for event, column in self.events.items():
            if event not in EVENTS:
                raise unknown("event", event, EVENTS, "[events]")
            check_text(event, column)
        if "reimmigration" in self.events and not {"emigration", "struck_off"} & set(self.events):
            raise InputError(
                "A reimmigration column needs an emigration or struck_off column under [events]."
            )
        columns = [self.id or "id", self.time or "year", *self.registers, *self.events.values()]
        columns += filter(None, [self.known_presence])
        for first, second in itertools.combinations(columns, 2):
            if name_key(first) == name_key(second):
                raise InputError(f"The column {second!r} is named twice. Give each role its own column.")
        spans = {self._register(name, "[register_years]"): span for name, span in self.register_years.items()}
        self._set(
            register_years={name: _spans(f"register_years.{name}", span) for name, span in spans.items()}
        )

    def runs(self, register: str, times: range) -> Bool[np.ndarray, " time"]:
        """Whether the register runs in each of these years."""
        first, last = np.reshape(
            self.register_years.get(register, (times[0], times[-1])), (-1, 2, 1)
        ).swapaxes(0, 1)
        return np.any((first <= np.array(times)) & (np.array(times) <= last), axis=0)

    @property
    def class_count(self) -> int:
        """The number of latent classes, which is 1 where the spec does not say."""
        return self.classes or 1

    def as_written(self) -> "Spec":
        """With one class and no pairs where it does not say otherwise, and each in one spelling."""
        return dataclasses.replace(
            self, classes=self.class_count, pairs=None if self.pairs == "none" else self.pairs
        )

    @property
    def is_register(self) -> bool:
        """Whether the data are person-years, not capture histories."""
        return self.model == "register" or bool(self.registers)

    def factors(self) -> list[Factor]:
        """The variables and calls in the written formulas."""
        found = []
        for name, text in self.formulas.items():
            try:
                formula = parse_formula(check_text(name, text), shrunk=True)
                found += [*formula.factors, *formula.groups]
            except InputError as error:
                raise InputError(f"In the formula for {name}: {error}") from error
        return found

    def pair_positions(self) -> list[tuple[int, int]]:
        """The pair terms, as positions among the registers."""
        if self.pairs == "all":
            return list(itertools.combinations(range(len(self.registers)), 2))
        found = set()
        for pair in () if self.pairs in (None, "none") else self.pairs or ():
            places = sorted({self.registers.index(self._register(name, "pairs")) for name in pair.split(":")})
            if len(places) != 2:
                raise InputError(f'The pair {pair!r} must name two registers, such as "job:studies".')
            found.add((places[0], places[1]))
        return sorted(found)

    def to_dict(self) -> dict[str, Any]:
        """The keys that are set, as `from_dict` takes them."""
        given = {key: value for key, value in vars(self).items() if value not in (None, (), {})}
        return {"format": FORMAT, **given}

    def to_toml(self) -> str:
        """The text of the TOML form."""
        import tomli_w

        return tomli_w.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Spec":
        """The spec with these keys, after checking them."""
        keys = [field.name for field in dataclasses.fields(cls)]
        if content.get("format", FORMAT) != FORMAT:
            raise InputError(
                f"This version reads format = {FORMAT}, not {content['format']!r}. Correct it, or upgrade."
            )
        for key, value in content.items():
            if key not in ("format", *keys):
                raise unknown("key", key, keys, "the spec")
            for inner in (
                value
                if key in ("events", "formulas", "fixed", "candidates") and isinstance(value, Mapping)
                else ()
            ):
                if inner in keys and inner not in ("registers", "false_positives"):
                    raise InputError(f"{inner} stands under [{key}]. Move it above the first [heading].")
        return cls(**{key: value for key, value in content.items() if key != "format"})

    @classmethod
    def from_toml(cls, path: files.PathLike, **defaults: Any) -> "Spec":
        """The spec in a TOML file. `defaults` are for keys that the file lacks."""
        text = files.decode(files.read_bytes(path))
        try:
            return cls.from_dict(defaults | tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
        except InputError as error:
            raise InputError(f"{os.fspath(path)}: {error}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{os.fspath(path)} is not valid TOML: {error}. Put names and formulas between straight "
                "quotes."
            ) from error


SpecLike = Spec | Mapping[str, Any] | files.PathLike


def as_spec(spec: SpecLike, **defaults: Any) -> Spec:
    """A spec from a dict or a TOML file. `defaults` are for keys that those lack."""
    if isinstance(spec, Spec):
        return spec
    if isinstance(spec, Mapping):
        return Spec.from_dict(defaults | dict(spec))
    if isinstance(spec, str | os.PathLike):
        return Spec.from_toml(spec, **defaults)
    raise InputError(
        f"The spec must be a register.Spec or the path of a TOML file, not {type(spec).__name__}."
    )


def _span(key: str, span: Any) -> tuple[int, int]:
    whole = isinstance(span, list | tuple) and all(isinstance(year, Integral) for year in span)
    if not whole or len(span) != 2 or not -(10**9) < span[0] <= span[1] < 10**9:
        raise InputError(f"{key} must be a first and a last year, such as [2005, 2016].")
    return int(span[0]), int(span[1])


def _spans(key: str, spans: Any) -> tuple[int, int] | tuple[tuple[int, int], ...]:
    is_several = isinstance(spans, list | tuple) and any(isinstance(span, list | tuple) for span in spans)
    return tuple(_span(f"Each part of {key}", span) for span in spans) if is_several else _span(key, spans)


def _texts(key: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, str | list | tuple):
        raise InputError(f'{key} must be a list of names, such as ["job"], not {value!r}.')
    return tuple(check_text(key, item) for item in ([value] if isinstance(value, str) else value))
