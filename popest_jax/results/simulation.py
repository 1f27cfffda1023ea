"""The result of any simulator."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd

from popest_jax.files import PathLike, claim_files, write_text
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
        return to_json_types({"format": FORMAT, "family": self.family, "truth": self.truth})

    def write(self, folder: PathLike | None) -> Self:
        """Write the data and `truth.json` into a folder, if one is given."""
        if folder is not None:
            folder, writers = Path(folder).expanduser(), self._writers()
            names = {*writers, "truth.json"}
            earlier = claim_files(folder, "truth.json", names)
            for name, write in writers.items():
                write(folder / name)
            write_text(folder / "truth.json", dumps(self.to_dict() | {"files": sorted(names | earlier)}))
        return self

    def _writers(self) -> dict[str, Callable[[Path], None]]:
        return {"data.csv": partial(write_table, self.data)}
