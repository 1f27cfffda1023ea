"""A result as a folder of files, and back."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from popest_jax import files
from popest_jax.errors import EstimationError, InputError
from popest_jax.files import PathLike
from popest_jax.results.estimate import Estimate
from popest_jax.results.html import render_page
from popest_jax.results.record import FORMAT, Record
from popest_jax.results.strict_json import dumps, flat
from popest_jax.tables import write_table

Loaded = TypeVar("Loaded", bound=Record)

_PLAIN_FIELDS = ("family", "headline", "model", "converged", "log_likelihood", "n_parameters", "level")
_FIELDS = (*_PLAIN_FIELDS, "read", "columns", "notes", "assumptions", "provenance")
_OTHER_KEYS = ("format", "aic", "estimates", "tables", "groups", "layout", "files")


def check_folder(
    out: PathLike | None, tables: Iterable[str], *, overwrite: bool = False, inputs: Iterable[object] = ()
) -> None:
    """Refuse, before the work, an --out that cannot be written or where a result would replace a user's file.

    Args:
        tables: the names of all the tables that the result may have.
        overwrite: allow files to be replaced that this product did not write, or that have changed since.
        inputs: the run's other files, which are never replaced.
    """
    stems = {"estimates", *(f"{name}{end}" for name in tables for end in ("", "_by_group"))}
    names = ["result.json", "report.html", *sorted(f"{stem}.csv" for stem in stems)]
    files.check_folder(out, names, overwrite=overwrite, inputs=inputs)


def write_folder(result: Record, folder: PathLike, overwrite: bool) -> None:
    """Replace an earlier result in the folder, but never a file that is the user's own."""
    folder = Path(folder).expanduser()
    tables = {f"{name}.csv": frame for name, frame in _tables(result).items()}
    names = sorted([*tables, "report.html", "result.json"])
    files.check_folder(folder, names, overwrite=overwrite)
    page = render_page(result)
    for path in _earlier_files(folder):
        if path.name not in names and files.is_ours(path):
            path.unlink()
    content = result.to_dict() | {"layout": _layout(result), "files": names}
    files.write_text(folder / "result.json", dumps(content), overwrite=overwrite)
    for name, frame in tables.items():
        write_table(frame, folder / name, overwrite=overwrite)
    files.write_text(folder / "report.html", page, overwrite=overwrite)


def _earlier_files(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((folder / "result.json").read_bytes())["files"]
        return [path for path in folder.iterdir() if path.name in listed]
    return []


def _tables(result: Record) -> dict[str, pd.DataFrame]:
    """The result's tables, and those of its groups stacked under a `group` column."""
    tables = {name: flat(frame) for name, frame in {"estimates": result.summary(), **result.tables}.items()}
    stacks: dict[str, dict[str, pd.DataFrame]] = {}
    for group, fit in result.groups.items():
        for name, frame in () if isinstance(fit, Exception) else fit.tables.items():
            stacks.setdefault(name, {})[group] = flat(frame)
    for name, frames in stacks.items():
        tables[f"{name}_by_group"] = pd.concat(frames, names=["group"]).reset_index(0, allow_duplicates=True)
    return tables


def _layout(result: Record) -> dict[str, Any]:
    """What rows of JSON leave out: which tables are printed, and their indexes, dates and infinities."""
    tables = {}
    for name, frame in result.tables.items():
        columns = dict(flat(frame).items())
        floats = {key: values.to_numpy(float) for key, values in columns.items() if values.dtype.kind == "f"}
        tables[name] = {
            "kinds": {key: values.dtype.kind for key, values in columns.items()},
            "index": [level for level in frame.index.names if level is not None],
            "infinite": [
                [int(row), key, int(np.sign(values[row]))]
                for key, values in floats.items()
                for row in np.flatnonzero(np.isinf(values))
            ],
        }
    groups = {name: _layout(fit) for name, fit in result.groups.items() if isinstance(fit, Record)}
    return {"shown": result.shown, "summarised": result.summarised, "tables": tables, "groups": groups}


def read_folder(kind: type[Loaded], folder: PathLike) -> Loaded:
    """The result in a folder, or in a JSON file, as a `kind` of record."""
    path = Path(folder).expanduser()
    path = path / "result.json" if path.is_dir() else path
    raw = files.read_bytes(path)
    try:
        content = json.loads(raw)
        if content["format"] <= FORMAT:
            return _from_json(kind, content, content.get("layout", {}))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a whole result of popest. Name a folder that --out wrote."
        ) from error
    raise InputError(f"{path} has format {content['format']}, from a later release. Upgrade popest-jax.")


def _from_json(kind: type[Loaded], content: Mapping[str, Any], layout: Mapping[str, Any]) -> Loaded:
    groups = {
        name: _from_json(kind, fit, layout.get("groups", {}).get(name, {}))
        if "family" in fit
        else EstimationError(fit["error"])
        for name, fit in content.get("groups", {}).items()
    }
    return kind(
        **{name: content[name] for name in _FIELDS if name in content},
        estimates={name: _estimate(value) for name, value in content["estimates"].items()},
        tables={
            name: _frame(rows, layout.get("tables", {}).get(name)) for name, rows in content["tables"].items()
        },
        shown=layout.get("shown", ()),
        summarised=layout.get("summarised", False),
        details={name: value for name, value in content.items() if name not in (*_FIELDS, *_OTHER_KEYS)},
        groups=groups,
    )


def _estimate(fields: Mapping[str, Any]) -> Estimate:
    is_unbounded = fields["lower"] is not None and fields["upper"] is None
    return Estimate(**{**fields, "upper": math.inf} if is_unbounded else fields)


def _frame(rows: list[dict[str, Any]], layout: Mapping[str, Any] | None) -> pd.DataFrame:
    if layout is None:
        return pd.DataFrame(rows)
    frame = pd.DataFrame(rows, columns=list(layout["kinds"]))
    for name, kind in layout["kinds"].items():
        if kind in "fM":
            frame[name] = (
                frame[name].astype(float) if kind == "f" else pd.to_datetime(frame[name], format="ISO8601")
            )
    for row, name, sign in layout["infinite"]:
        frame.loc[row, name] = sign * math.inf
    return frame.set_index(layout["index"]) if layout["index"] else frame
