"""A result as a folder of files."""

from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from popest_jax.files import PathLike, claim_files, write_text
from popest_jax.results.report import render_page
from popest_jax.results.strict_json import dumps, flat
from popest_jax.tables import write_table

if TYPE_CHECKING:
    from popest_jax.results.result import Result


def write_folder(result: "Result", folder: PathLike) -> None:
    """Replace an earlier result in the folder, but never a file that is the user's own."""
    folder = Path(folder).expanduser()
    tables = {f"{name}.csv": frame for name, frame in _tables(result).items()}
    names = [*tables, "report.html", "result.json"]
    earlier = claim_files(folder, "result.json", names)
    page = render_page(result)
    content = result.to_dict()
    # This goes first and claims every name, so that a run cut short here can be repeated.
    write_text(folder / "result.json", dumps(content | {"files": sorted({*names, *earlier})}))
    for name, frame in tables.items():
        write_table(frame, folder / name)
    write_text(folder / "report.html", page)
    if stale := earlier.difference(names):
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        write_text(folder / "result.json", dumps(content | {"files": sorted(names)}))


def _tables(result: "Result") -> dict[str, pd.DataFrame]:
    """The result's tables, and those of its groups stacked under a `group` column."""
    tables = {name: flat(frame) for name, frame in {"estimates": result.summary(), **result.tables}.items()}
    stacks: dict[str, dict[str, pd.DataFrame]] = {}
    for group, fit in result.groups.items():
        for name, frame in () if isinstance(fit, Exception) else fit.tables.items():
            stacks.setdefault(name, {})[group] = flat(frame)
    for name, frames in stacks.items():
        tables[f"{name}_by_group"] = pd.concat(frames, names=["group"]).reset_index(0, allow_duplicates=True)
    return tables
