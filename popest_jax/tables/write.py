"""Write tables as CSV or Parquet, whole or in pieces."""

import gzip
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pandas as pd

from popest_jax.errors import InputError
from popest_jax.files import PathLike, atomic_path

# A spreadsheet runs a cell that starts like this, unless an apostrophe marks it as text.
_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


def as_spreadsheet_text(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with midnights as plain dates, and with no text that a spreadsheet would run."""
    frame = frame.set_axis(
        frame.columns.astype("str").str.replace(_FORMULA_START, r"'\1", regex=True), axis=1
    )
    for name, values in frame.items():
        if values.dtype == object:
            values = frame[name] = values.infer_objects()
        if values.dtype.kind == "M" and (values.dropna() == values.dropna().dt.normalize()).all():
            frame[name] = values.dt.date
        elif values.dtype.kind not in "biufM":
            frame[name] = values.astype("str").str.replace(_FORMULA_START, r"'\1", regex=True)
    return frame


@contextmanager
def table_writer(
    path: PathLike, *, overwrite: bool = False, private: bool = False
) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield `append(frame)`. The suffix picks the format; the options are those of `atomic_path`."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    name = Path(path).name.lower()
    if not name.endswith((".csv", ".csv.gz", ".parquet")):
        raise InputError(f"Cannot write {path}: give it the ending .csv, .csv.gz or .parquet.")
    is_parquet = name.endswith(".parquet")
    # Trying a dictionary on ids and probabilities doubles the time, and the file is no smaller.
    open_writer = partial(parquet.ParquetWriter, use_dictionary=False) if is_parquet else csv.CSVWriter  # pyright: ignore[reportPrivateImportUsage]
    with atomic_path(path, overwrite=overwrite, private=private) as scratch, ExitStack() as stack:
        stream = stack.enter_context(
            gzip.open(scratch, "wb", 3) if name.endswith(".gz") else scratch.open("wb")  # noqa: SIM115
        )
        writer, writing = None, None

        def append(frame: pd.DataFrame) -> None:
            nonlocal writer, writing
            frame = frame if is_parquet else as_spreadsheet_text(frame)
            piece = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
            writer = writer or stack.enter_context(open_writer(stream, piece.schema))
            if writing:
                writing.result()
            writing = background.submit(writer.write_table, piece)

        # A piece is written while the caller makes the next.
        with ThreadPoolExecutor(1) as background:
            yield append
            if writing:
                writing.result()


def write_table(
    frame: pd.DataFrame, path: PathLike, *, overwrite: bool = False, private: bool = False
) -> None:
    """Write a whole table through `table_writer`."""
    with table_writer(path, overwrite=overwrite, private=private) as append:
        append(frame)
