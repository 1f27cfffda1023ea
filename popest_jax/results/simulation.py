"""The result of any simulator."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd

from popest_jax.files import PathLike, check_folder, write_text
from popest_jax.results.strict_json import dumps, to_json_types
from popest_jax.tables import write_table

FORMAT = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Simulation:
    """Simulated `data`, laid out as `fit` takes them, and the `truth` under the names of its estimates."""

    family: str
    data: pd.DataFrame
    truth: Mapping[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """The truth, as `truth.json` holds it."""
        return to_json_types({"format": FORMAT, "family": self.family, "truth": self.truth})

    def write(self, folder: PathLike | None, overwrite: bool = False) -> Self:
        """Write the data and `truth.json` into a folder, if one is given.

        Args:
            overwrite: replace files that this product did not write, or that have changed since.
        """
        if folder is not None:
            folder, writers = Path(folder).expanduser(), self._writers()
            names = sorted({*writers, "truth.json"})
            check_folder(folder, names, overwrite=overwrite)
            for name, write in writers.items():
                write(folder / name, overwrite=overwrite)
            write_text(folder / "truth.json", dumps(self.to_dict() | {"files": names}), overwrite=overwrite)
        return self

    def _writers(self) -> dict[str, Callable[..., None]]:
        """For each file, what writes it: `write(path, overwrite=...)`."""
        return {"data.csv": partial(write_table, self.data)}
