"""The model that a user asks for, and its TOML form."""

import dataclasses
import itertools
import os
import tomllib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from popest_jax import files
from popest_jax.errors import InputError, unknown
from popest_jax.formulas.parsing import Factor, Formula, parse_formula
from popest_jax.options import check_choice, check_count
from popest_jax.tables import name_key

FORMAT = 1
MAX_REGISTERS = 20
MAX_CLASSES = 10

EVENTS = ("death", "emigration", "reimmigration", "struck_off")
# Each formula of a register model, with what the spec must hold for it to apply.
_REGISTER_FORMULAS = {
    "survival": "a death column under [events]",
    "emigration": "",
    "reimmigration": "",
    "deregistration": "an emigration column under [events]",
    "struck_off": "a struck_off column under [events]",
    "initially_absent": 'first_year = "stock"',
    "registers": "",
    "false_positives": "registers named in false_positives",
    "false_positives_after_death": "a death column under [events], and registers named in false_positives",
}
_CAPTURE_FORMULAS = {"cjs": ("survival", "detection"), "multistate": ("survival", "movement", "detection")}
_CAPTURE_KEYS = ("history", "count")
_SHARED_KEYS = ("model", "id", "birth_time", "classes", "formulas")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """A register, CJS or multistate model. The fields are the keys of the TOML form."""

    model: str = "register"
    id: str | None = None
    time: str | None = None
    birth_time: str | None = None
    first_year: str | None = None
    entry_time: str | None = None
    registers: Sequence[str] = ()
    false_positives: Sequence[str] = ()
    pairs: str | Sequence[str] = ()
    classes: int = 1
    class_registers: Sequence[str] = ()
    history: str | None = None
    count: str | None = None
    events: Mapping[str, str] = dataclasses.field(default_factory=dict)
    register_years: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    formulas: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._set(model=check_choice("model", self.model, ("register", *_CAPTURE_FORMULAS)))
        self._set(classes=check_count("classes", self.classes, 1, MAX_CLASSES))
        for key in ("id", "time", "birth_time", "first_year", "entry_time", *_CAPTURE_KEYS):
            if getattr(self, key) is not None:
                _text(key, getattr(self, key))
        for key in ("registers", "false_positives", "class_registers", "pairs"):
            self._set(**{key: _texts(key, getattr(self, key))})
        for key in ("events", "register_years", "formulas"):
            if not isinstance(getattr(self, key), Mapping):
                raise InputError(f"{key} must be a table of names and values, such as [{key}] in TOML.")
            self._set(**{key: dict(getattr(self, key))})
        for key in self.to_dict():
            if key not in ("format", *_SHARED_KEYS) and (key in _CAPTURE_KEYS) == self.is_register:
                remedy = 'set model = "cjs" or "multistate"' if self.is_register else 'set model = "register"'
                raise InputError(f"{key} does not apply to a {self.model} model. Remove it, or {remedy}.")
        if self.is_register:
            self._check_registers()
            self._check_events_and_years()
        self._check_formulas()

    def _set(self, **values: Any) -> None:
        for key, value in values.items():
            object.__setattr__(self, key, value)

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
        if self.class_registers and self.classes == 1:
            raise InputError("class_registers needs classes = 2 or more. Set classes, or remove it.")
        if self.pairs in (("all",), ("none",)):
            self._set(pairs="all" if self.pairs == ("all",) else ())
        self.pair_positions()

    def _check_events_and_years(self) -> None:
        if self.first_year is not None:
            self._set(first_year=check_choice("first_year", self.first_year, ("arrivals", "stock")))
        for event, column in self.events.items():
            if event not in EVENTS:
                raise unknown("event", event, EVENTS, "[events]")
            _text(event, column)
        if "reimmigration" in self.events and not {"emigration", "struck_off"} & set(self.events):
            raise InputError(
                "A reimmigration column needs an emigration or struck_off column under [events]."
            )
        columns = [self.id or "id", self.time or "year", *self.registers, *self.events.values()]
        for first, second in itertools.combinations(columns, 2):
            if name_key(first) == name_key(second):
                raise InputError(f"The column {second!r} is named twice. Give each role its own column.")
        years = {}
        for name, span in self.register_years.items():
            whole = isinstance(span, list | tuple) and all(isinstance(year, Integral) for year in span)
            if not whole or len(span) != 2 or not -(10**9) < span[0] <= span[1] < 10**9:
                raise InputError(
                    f"register_years.{name} must be a first and a last year, such as [2005, 2016]."
                )
            years[self._register(name, "[register_years]")] = (int(span[0]), int(span[1]))
        self._set(register_years=years)

    def _check_formulas(self) -> None:
        valid = _REGISTER_FORMULAS if self.is_register else _CAPTURE_FORMULAS[self.model]
        for name, text in self.formulas.items():
            if name not in valid:
                raise unknown("formula", name, valid, "[formulas]")
            try:
                parse_formula(_text(name, text))
            except InputError as error:
                raise InputError(f"In the formula for {name}: {error}") from error
            if name not in self.parsed_formulas():
                raise InputError(
                    f"The formula for {name} needs {_REGISTER_FORMULAS[name]}. Add that, or remove it."
                )

    @property
    def is_register(self) -> bool:
        return self.model == "register"

    def parsed_formulas(self) -> dict[str, Formula]:
        """Every formula that the model has, whether written or left at `~ 1`."""
        false_positives, deaths = bool(self.false_positives), "death" in self.events
        after_death = "false_positives_after_death"
        applies = {
            "survival": deaths,
            "deregistration": "emigration" in self.events,
            "struck_off": "struck_off" in self.events,
            "initially_absent": self.first_year == "stock",
            "false_positives": false_positives,
            after_death: false_positives and deaths and after_death in self.formulas,
        }
        names = _CAPTURE_FORMULAS.get(self.model) or [
            name for name in _REGISTER_FORMULAS if applies.get(name, True)
        ]
        return {name: parse_formula(self.formulas.get(name, "~ 1")) for name in names}

    def factors(self) -> list[Factor]:
        return [factor for formula in self.parsed_formulas().values() for factor in formula.factors]

    def pair_positions(self) -> list[tuple[int, int]]:
        """The pair terms, as positions among the registers."""
        if self.pairs == "all":
            return list(itertools.combinations(range(len(self.registers)), 2))
        found = set()
        for pair in self.pairs:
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
        import tomli_w

        return tomli_w.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Spec":
        keys = [field.name for field in dataclasses.fields(cls)]
        if content.get("format", FORMAT) != FORMAT:
            raise InputError(
                f"This version reads format = {FORMAT}, not {content['format']!r}. Correct it, or upgrade."
            )
        for key, value in content.items():
            if key not in ("format", *keys):
                raise unknown("key", key, keys, "the spec")
            for inner in value if key in ("events", "formulas") and isinstance(value, Mapping) else ():
                if inner in keys and inner not in _REGISTER_FORMULAS:
                    raise InputError(f"{inner} stands under [{key}]. Move it above the first [heading].")
        return cls(**{key: value for key, value in content.items() if key != "format"})

    @classmethod
    def from_toml(cls, path: files.PathLike) -> "Spec":
        text = files.decode(files.read_bytes(path))
        try:
            return cls.from_dict(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
        except InputError as error:
            raise InputError(f"{os.fspath(path)}: {error}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{os.fspath(path)} is not valid TOML: {error}. Put names and formulas between straight "
                "quotes."
            ) from error


SpecLike = Spec | Mapping[str, Any] | files.PathLike


def as_spec(spec: SpecLike) -> Spec:
    if isinstance(spec, Spec):
        return spec
    if isinstance(spec, Mapping):
        return Spec.from_dict(spec)
    if isinstance(spec, str | os.PathLike):
        return Spec.from_toml(spec)
    raise InputError(
        f"The spec must be a register.Spec or the path of a TOML file, not {type(spec).__name__}."
    )


def _text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{key} must be text between quotes, not {value!r}.")
    return value


def _texts(key: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, str | list | tuple):
        raise InputError(f'{key} must be a list of names, such as ["job"], not {value!r}.')
    return tuple(_text(key, item) for item in ([value] if isinstance(value, str) else value))
