"""Open the formats whose columns have types: Parquet, Stata, SAS, and frames of pandas, polars or Arrow."""

from collections import Counter
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from popest_jax.errors import InputError
from popest_jax.tables.table import as_text

# Stata counts these periods from 1960; the values are how many a year has.
_STATA_PERIODS = {"tw": 52, "tm": 12, "tq": 4, "th": 2}


def parquet_files(folder: Path) -> list[Path]:
    """The parts of a Parquet folder, without the marks and checksums that engines leave among them."""
    parts = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in parts if not any(step[0] in "._" for step in path.relative_to(folder).parts)]


def read_parquet(path: Path) -> pd.DataFrame:
    """A file, or a folder of them. Folder names such as `year=2020` become columns."""
    import pyarrow.parquet as pq

    def read_part(part: Path) -> pa.Table:
        with pq.ParquetFile(part) as file:
            table = file.read()
        for index in (table.schema.pandas_metadata or {}).get("index_columns", []):
            if (
                isinstance(index, dict) and index["name"] is not None
            ):  # A regular index is stored as its ends.
                steps = np.arange(index["start"], index["stop"], index["step"])
                table = table.add_column(0, str(index["name"]), pa.array(steps))
            elif isinstance(index, str) and index.startswith("__"):
                is_date = pa.types.is_temporal(table[index].type) and "date" not in table.column_names
                table = table.rename_columns({index: "date"}) if is_date else table.drop_columns(index)
        for name, _, value in (step.partition("=") for step in part.relative_to(path).parts[:-1]):
            if value and name not in table.column_names:
                cell = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
                table = table.append_column(name, pa.repeat(pa.scalar(cell, pa.string()), len(table)))
        return table

    if not (parts := parquet_files(path) if path.is_dir() else [path]):
        raise InputError(f"{path} is a folder with no Parquet files. Name a file, or a folder of them.")
    table = pa.concat_tables(map(read_part, parts), promote_options="permissive")
    names, columns = table.column_names, table.columns
    del table
    return _from_arrow(names, columns)


def from_arrow_stream(data: Any) -> pd.DataFrame:
    """Any frame that offers Arrow's stream interface, such as one of polars."""
    table = pa.table(data)
    return _from_arrow(table.column_names, table.columns)


def _from_arrow(names: list[str], columns: list[pa.ChunkedArray]) -> pd.DataFrame:
    # Each column is let go as it is converted, so that a large register is never held twice.
    frame = pd.DataFrame({place: _arrow_column(columns.pop(0)) for place in range(len(names))}, copy=False)
    return frame.set_axis(names, axis=1)


def _arrow_column(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_decimal(column.type):
        # A long id would lose its last digits as a float.
        column = column.cast(pa.float64() if column.type.scale else pa.string())
    elif pa.types.is_dictionary(column.type):  # pandas has no unsigned codes, and polars no others.
        column = column.cast(pa.dictionary(pa.int32(), column.type.value_type))
    elif pa.types.is_integer(column.type) and column.null_count:
        return column.to_pandas(types_mapper=lambda _: pd.Int64Dtype())
    return column.to_pandas(date_as_object=False)


def read_stata(path: Path) -> pd.DataFrame:
    """With value labels in place of codes, and periods as they are usually written."""
    import pyreadstat

    found, about = pyreadstat.read_dta(path, dates_as_pandas_datetime=True)
    frame = cast(pd.DataFrame, found)
    for name, display in about.original_variable_types.items():
        if (unit := (display or "").lstrip("%-")[:2]) in _STATA_PERIODS:
            frame[name] = frame[name].map(
                lambda count, unit=unit: _stata_period(count, unit), na_action="ignore"
            )
        elif labels := about.variable_value_labels.get(name):
            frame[name] = _labelled(frame[name], labels)
    return frame


def _stata_period(count: float, unit: str) -> str:
    years, place = divmod(int(count), _STATA_PERIODS[unit])
    year = 1960 + years
    if unit == "tw":  # Stata's last week runs to the end of the year.
        last_day = np.datetime64(f"{year}-01-07") + np.timedelta64(place, "W")
        return str(last_day) if place < 51 else f"{year}-12-31"
    return {"tm": f"{year}-{place + 1:02}", "tq": f"{year}-Q{place + 1}"}.get(unit) or (
        f"{year}-{('06-30', '12-31')[place]}"
    )


def _labelled(codes: pd.Series, labels: dict[Any, str]) -> pd.Series:
    used = set(codes.dropna().unique())
    if used <= {0, 1}:  # Labels such as 1 "Registered" would hide the indicator that they describe.
        return codes
    # Among unlabelled numbers, 0 "None" is still zero, while 99 "Refused" is no number.
    labels = {code: label for code, label in labels.items() if code in used and (code or used <= set(labels))}
    times = Counter(labels.values())
    names = {code: label if times[label] == 1 else f"{label} ({code:g})" for code, label in labels.items()}
    return codes.map({code: names.get(code, f"{code:.15g}") for code in used}) if names else codes


def read_sas(path: Path) -> pd.DataFrame:
    """A data set or a transport file."""
    import pyreadstat

    read = pyreadstat.read_xport if path.suffix.lower() == ".xpt" else pyreadstat.read_sas7bdat
    return cast(pd.DataFrame, read(path, dates_as_pandas_datetime=True)[0])


READERS = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".dta": read_stata,
    ".sas7bdat": read_sas,
    ".xpt": read_sas,
}


def plain_column(values: pd.Series) -> pd.Series | pd.Categorical:
    """Numbers, flags and times as they are, and anything else as text."""
    if isinstance(values.dtype, pd.ArrowDtype):
        values = _arrow_column(pa.chunked_array(pa.array(values))).set_axis(values.index)
    if isinstance(values.dtype, pd.CategoricalDtype) and values.cat.categories.dtype.kind in "fM":
        values = values.astype(values.cat.categories.dtype)
    if isinstance(values.dtype, pd.PeriodDtype):
        spellings = {"period[M]": "%Y-%m", "period[Q-DEC]": "%Y-Q%q", "period[Y-DEC]": "%Y"}
        spelling = spellings.get(str(values.dtype))
        values = values.dt.strftime(spelling) if spelling else values.dt.end_time.dt.normalize()
    if values.dtype == object:
        values = values.infer_objects()
    if values.dtype == object:  # Lists and other cells that cannot be hashed.
        values = values.map(str, na_action="ignore")
    return values if values.dtype.kind in "biufM" else as_text(values)
