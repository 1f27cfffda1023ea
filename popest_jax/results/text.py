"""Results as plain text: the answer first, then the tables and the notes."""

import dataclasses
import math
import re
import shutil
import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd

from popest_jax.errors import first_few
from popest_jax.results.estimate import format_number
from popest_jax.results.record import Record
from popest_jax.results.strict_json import flat, to_json_types
from popest_jax.tables.roles import UNUSED

NOT_CONVERGED = "NOT CONVERGED: the figures below are for diagnosis only."
PRINTED_ROWS = 60

_MANY_ESTIMATES = 20
_YEAR_COLUMNS = ("time", "year")


def format_cell(value: Any, column: str = "") -> str:
    """One value as text; the `column` says whether it is a year or a criterion."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        if column in _YEAR_COLUMNS:
            return f"{value:g}"
        # Criteria are read by their differences, which are small beside their size.
        is_criterion = column in ("aic", "bic", "log_likelihood") and math.isfinite(value)
        return f"{value:,.2f}" if is_criterion else format_number(value)
    plain = to_json_types(value)
    if isinstance(plain, list):
        return ", ".join(format_cell(item) for item in plain) or "none"
    if isinstance(plain, dict):
        return "; ".join(f"{key}: {format_cell(item)}" for key, item in plain.items()) or "none"
    return "-" if plain is None else str(plain)


def format_table(frame: pd.DataFrame, most: int) -> tuple[list[str], list[list[str]], list[bool]]:
    """The header, the first rows as text, and which columns are numeric."""
    frame = flat(frame.head(most))
    header = [str(name) for name in frame.columns]
    rows = [list(map(format_cell, row, header)) for row in frame.astype(object).to_numpy().tolist()]
    # Beside its quantity a limit needs no more of a name, and the table then fits a terminal.
    header = [
        re.sub(r".+_(lower|upper)$", r"\1", name) if name.rpartition("_")[0] in header else name
        for name in header
    ]
    return header, rows, [dtype.kind in "iuf" for dtype in frame.dtypes]


def render_table(frame: pd.DataFrame, most: int = PRINTED_ROWS) -> str:
    """The first rows, in aligned columns."""
    header, rows, numeric = format_table(frame, most)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        "  ".join(
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(row, widths, numeric, strict=True)
        ).rstrip()
        for row in [header, *rows]
    ]
    if len(frame) > most:
        lines.append(f"... and {len(frame) - most:,} more rows, which --out writes.")
    return "\n".join(lines)


def title(name: str) -> str:
    """A table's or a plot's name as a heading."""
    return name.replace("_", " ").capitalize()


def what_was_read(result: Record) -> str:
    """The line under the headline, by which a reader can see that the file was understood."""
    unused = [name for name, role in result.columns.items() if role == UNUSED]
    read = f"Read: {result.read.rstrip('.')}." if result.read else ""
    return f"{read} Not used: {first_few(unused, limit=12)}.".strip() if unused else read


def printed_estimates(result: Record) -> pd.DataFrame:
    """The summary, without the groups' rows if the result has a table of its own for them."""
    return (dataclasses.replace(result, groups={}) if result.summarised else result).summary()


def estimates_lead(result: Record) -> bool:
    """A long list of coefficients would bury the tables that hold the answer."""
    return len(result.estimates) <= _MANY_ESTIMATES or not result.shown


def model_facts(result: Record) -> dict[str, str]:
    """The parts of the model that are set, and how well it fits."""
    fit = {"log_likelihood": result.log_likelihood, "parameters": result.n_parameters, "aic": result.aic}
    cells = {}
    for name, value in {**result.model, **fit}.items():
        parts = value.items() if isinstance(value, Mapping) else [(None, value)]
        for key, part in parts:
            cells[name.replace("_", " ") + (f" ({key})" if key else "")] = format_cell(part, name)
    return {name: cell for name, cell in cells.items() if cell not in ("-", "none", "")}


def all_notes(result: Record) -> list[str]:
    """The result's notes, and each group's under the names of the groups that share it."""
    owners: dict[str, list[str]] = {}
    for name, group in result.groups.items():
        if result.summarised and isinstance(group, Record):
            continue
        for note in [f"No result. {group}"] if isinstance(group, Exception) else group.notes:
            if note not in result.notes:
                owners.setdefault(note, []).append(name)
    shared = [
        f"{'Every group' if len(names) == len(result.groups) > 1 else ', '.join(names)}: {note}"
        for note, names in owners.items()
    ]
    return [*result.notes, *shared]


def render(result: Record) -> str:
    """The whole result, as the command prints it."""
    width = min(shutil.get_terminal_size((100, 24)).columns, 110)

    def wrap(sentence: str, bullet: str = "") -> str:
        indent = " " * len(bullet)
        return textwrap.fill(
            sentence, width, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False
        )

    blocks = [] if result.converged or result.failures else [NOT_CONVERGED]
    blocks.append("\n".join(wrap(line) for line in (result.headline, what_was_read(result)) if line))
    estimates = [render_table(summary, most=1000)] if len(summary := printed_estimates(result)) else []
    shown = [f"{title(name)}\n{render_table(result.tables[name])}" for name in result.shown]
    blocks += estimates + shown if estimates_lead(result) else shown + estimates
    if facts := model_facts(result):
        blocks.append("\n".join(["Model", *(wrap(f"{name}: {cell}", "  ") for name, cell in facts.items())]))
    if notes := all_notes(result):
        blocks.append("\n".join(["Notes", *(wrap(note, "- ") for note in notes)]))
    # Names come from the user's file, and must not drive the terminal.
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", "\n\n".join(blocks))
