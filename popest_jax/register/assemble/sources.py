"""SOURCES.toml: which files an office holds, and what their columns mean."""

import dataclasses
import os
import tomllib
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from popest_jax import files
from popest_jax.errors import InputError, unknown
from popest_jax.options import check_choice, check_flag, repeated
from popest_jax.register.data.rows import MAX_OCCASIONS
from popest_jax.register.data.spec import MAX_REGISTERS
from popest_jax.tables import name_key

FORMAT = 1
EVENTS = ("birth", "arrival", "departure", "struck_off", "death")
# The panel's own columns, which no register or covariate may be named after.
RESERVED = (
    "id",
    "year",
    "birth_year",
    "entry_year",
    "died",
    "emigrated",
    "returned",
    "removed",
    "known_present",
)

_SHARED = ("id", "sheet", "decimal", "date_order", "encoding")
_TOP = ("format", "years", "match_ids", "population", "events", "registers", "known_presence", *_SHARED)
_KEYS = {
    "population": ("year", *EVENTS, "covariates"),
    "events": ("date",),
    "registers": ("year", "date", "start", "end", "amount", "above", "false_positives"),
    "known_presence": ("year", "present"),
}
_LISTS = ("file", "covariates", "arrival", "departure", "struck_off")


@dataclasses.dataclass(frozen=True)
class Source:
    """One section of the file.

    Attributes:
        section: its heading, such as "registers.job".
        columns: the columns named for each role, such as "id" or "arrival".
        where: the values that a row must have to be used, by column.
        reading: the options of `read_table`.
        above: a year counts when its amounts add up to more than this.
    """

    section: str
    paths: tuple[Path, ...]
    columns: Mapping[str, tuple[str, ...]]
    where: Mapping[str, tuple[str, ...]]
    reading: Mapping[str, str]
    above: float = 0.0
    false_positives: bool = False

    def column(self, role: str) -> str | None:
        """The one column with this role, if any."""
        return next(iter(self.columns.get(role, ())), None)


@dataclasses.dataclass(frozen=True)
class Sources:
    """The whole file. `match_ids` is "exactly", "loosely", or None while the user has not said."""

    years: range
    match_ids: str | None
    population: Source
    events: Mapping[str, Source]
    registers: Mapping[str, Source]
    known_presence: Source | None

    @property
    def every(self) -> list[Source]:
        survey = [self.known_presence] if self.known_presence else []
        return [self.population, *self.events.values(), *self.registers.values(), *survey]

    @property
    def covariates(self) -> tuple[str, ...]:
        return self.population.columns.get("covariates", ())

    def records(self, event: str) -> bool:
        """Whether any file has the dates of this event."""
        return event in self.events or event in self.population.columns


def read_sources(sources: files.PathLike | Mapping[str, Any]) -> Sources:
    """Check a TOML file, whose paths start from its own folder, or a dict with the same keys."""
    if isinstance(sources, Mapping):
        return _sources(sources, Path())
    if not isinstance(sources, str | os.PathLike):
        raise InputError(f"The sources must be a TOML file's path or a dict, not {type(sources).__name__}.")
    path = Path(sources).expanduser()
    text = files.decode(files.read_bytes(path), name=path.name)
    try:
        content = tomllib.loads("\n".join(text.splitlines()))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Put names between straight quotes, and write paths with /."
        ) from error
    try:
        return _sources(content, path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _sources(content: Mapping[str, Any], folder: Path) -> Sources:
    _check_keys(content, _TOP, "the top of the file")
    if content.get("format", FORMAT) != FORMAT:
        raise InputError(f"This version reads format = {FORMAT}, not {content['format']!r}. Correct it.")
    shared = {"id": "id"} | {key: content[key] for key in _SHARED if key in content}

    def source(section: str, given: object) -> Source:
        return _source(section, given, shared, folder)

    events, registers = (_sections(content, key) for key in ("events", "registers"))
    _check_keys(events, EVENTS, "[events]")
    if not 1 <= len(registers) <= MAX_REGISTERS:
        raise InputError(
            f"Give from 1 to {MAX_REGISTERS} registers, each under a heading such as [registers.job]."
        )
    found = Sources(
        _years(content.get("years")),
        content.get("match_ids") and check_choice("match_ids", content["match_ids"], ("exactly", "loosely")),
        source("population", content.get("population")),
        {name: source(f"events.{name}", given) for name, given in events.items()},
        {name: source(f"registers.{name}", given) for name, given in registers.items()},
        source("known_presence", content["known_presence"]) if "known_presence" in content else None,
    )
    taken = set(map(name_key, RESERVED))
    for name in (*found.covariates, *registers):
        if name_key(name) in taken:
            raise InputError(
                f"The panel would have two columns named {name!r}. Rename that register or covariate, or "
                f"leave it out. The panel's own columns are {', '.join(RESERVED)}."
            )
        taken.add(name_key(name))
    return found


def _sections(content: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    found = content.get(key, {})
    if not isinstance(found, Mapping) or not all(isinstance(item, Mapping) for item in found.values()):
        example = {"events": "death", "registers": "job"}[key]
        raise InputError(f"Give each of the {key} a heading of its own, such as [{key}.{example}].")
    return found


def _check_keys(given: Mapping[str, Any], valid: tuple[str, ...], where: str) -> None:
    for key in given:
        if key in ("years", "match_ids") and key not in valid:
            raise InputError(f"{key} stands under {where}. Move it above the first [heading].")
        if key not in valid:
            raise unknown("key", key, valid, where)


def _years(span: object) -> range:
    match span:
        case [Integral() as first, Integral() as last] if 1 <= int(last) - int(first) < MAX_OCCASIONS:
            return range(int(first), int(last) + 1)
    raise InputError(
        "Give the panel's first and last year above the first heading, as in years = [2005, 2016]."
    )


def _source(section: str, given: object, shared: Mapping[str, Any], folder: Path) -> Source:
    if not isinstance(given, Mapping) or "file" not in given:
        _check_keys(given if isinstance(given, Mapping) else {}, _valid(section), f"[{section}]")
        raise InputError(
            f'A heading [{section}] is needed, with a line such as file = "{section[-20:]}.csv".'
        )
    _check_keys(given, _valid(section), f"[{section}]")
    keys = {**shared, **given}
    where, above = keys.pop("where", {}), keys.pop("above", 0.0)
    false_positives = check_flag(f"false_positives in [{section}]", keys.pop("false_positives", False))
    if not isinstance(where, Mapping):
        raise InputError(f'where in [{section}] must look like where = {{ kind = ["A", "B"] }}.')
    if not isinstance(above, Real) or ("above" in given and "amount" not in given):
        raise InputError(f"above in [{section}] must be a number, beside amount = the column to add up.")
    texts = {key: _texts(section, key, value) for key, value in keys.items()}
    _check_roles(section, texts)
    reading = {key: texts.pop(key)[0] for key in _SHARED[1:] if key in texts}
    paths = tuple(path for pattern in texts.pop("file") for path in _paths(section, folder, pattern))
    where = {name: tuple(map(str, repeated(values))) for name, values in where.items()}
    return Source(section, tuple(dict.fromkeys(paths)), texts, where, reading, float(above), false_positives)


def _valid(section: str) -> tuple[str, ...]:
    return ("file", "id", *_KEYS[section.partition(".")[0]], "where", *_SHARED[1:])


def _texts(section: str, key: str, value: object) -> tuple[str, ...]:
    items = tuple(value) if key in _LISTS and isinstance(value, list | tuple) else (value,)
    if not all(isinstance(item, str | os.PathLike) and str(item).strip() for item in items):
        raise InputError(f"{key} in [{section}] must be text between quotes, not {value!r}.")
    return tuple(map(str, items))


def _check_roles(section: str, keys: Mapping[str, object]) -> None:
    needed = {"events": "date", "known_presence": "present"}.get(section.partition(".")[0])
    if needed and needed not in keys:
        raise InputError(f'[{section}] needs the name of a column, as in {needed} = "{needed}".')
    if sum(key in keys for key in ("year", "date", "start")) > 1 or ("end" in keys) != ("start" in keys):
        raise InputError(f"[{section}] takes one of year, date, or start with end. Correct it.")


def _paths(section: str, folder: Path, pattern: str) -> list[Path]:
    """A file, the files that match a pattern such as `pay_*.csv`, or all those in a folder."""
    path = folder / Path(pattern).expanduser()
    fixed = next(
        parent for parent in (path, *path.parents) if not set(str(parent)) & set("*?") or parent.exists()
    )
    found = []
    for match in [path] if fixed == path else sorted(fixed.glob(str(path.relative_to(fixed)))):
        inside = sorted(match.rglob("*")) if match.is_dir() else [match]
        # Engines leave marks such as _SUCCESS among their parts, and Excel lock files that start with ~.
        found += [
            part
            for part in inside
            if part.is_file() and not any(step[0] in "._~" for step in part.relative_to(match).parts)
        ]
    if not found:
        raise InputError(
            f"[{section}] names {path}, where there is no file. Paths start from {folder.resolve()}."
        )
    return found
