"""The result of any simulator."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from popest_jax.files import PathLike, write_text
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

    def write(self, folder: PathLike) -> None:
        """Write `data.csv` and `truth.json` into a folder."""
        write_table(self.data, Path(folder) / "data.csv")
        write_text(Path(folder) / "truth.json", dumps(self))
