"""Join records to people by their ids, in a DuckDB file, so that neither needs to fit in memory."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow as pa

from popest_jax.errors import InputError, WriteError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MEMORY = "1500MB"
# An id without what spreadsheets and typists change: leading zeros, letter case, spaces and signs.
_LOOSE = r"ltrim(upper(regexp_replace(regexp_replace(id, '\.0$', ''), '[^\pL\pN]', '', 'g')), '0')"


class Links:
    """Tables of records. Once linked, each row has its `person`, numbered in the order of the ids."""

    def __init__(self, database: "DuckDBPyConnection", match_ids: str | None) -> None:
        self._database, self._match_ids = database, match_ids
        self._key = _LOOSE if match_ids == "loosely" else "id"
        self._tables: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tables

    def add(self, name: str, rows: pd.DataFrame) -> None:
        """Append rows, which have an `id`, to the table of this name."""
        self._database.register("piece", pa.Table.from_pandas(rows, preserve_index=False))
        if name in self._tables:
            self._database.execute(f"INSERT INTO {self._tables[name]} SELECT * FROM piece")
        else:
            self._tables[name] = f"records_{len(self._tables)}"
            self._database.execute(f"CREATE TABLE {self._tables[name]} AS SELECT * FROM piece")
        self._database.unregister("piece")

    def number_people(self, name: str) -> int:
        """Make a person of each id in this table, and return how many there are."""
        self._database.execute(
            f"""CREATE TABLE people AS
            SELECT (row_number() OVER (ORDER BY length(id), id) - 1)::INTEGER AS person, id
            FROM (SELECT min(id) AS id FROM {self._tables[name]} GROUP BY {self._key})"""
        )
        if self._match_ids is None:
            twins = self._database.sql(
                f"SELECT min(id), max(id) FROM people GROUP BY {_LOOSE} HAVING count(*) > 1 LIMIT 1"
            ).fetchall()
            if twins:
                raise _question(f"The population has both the ids {twins[0][0]!r} and {twins[0][1]!r}")
        return self._row("SELECT count(*) FROM people")[0]

    def link(self, name: str) -> dict[str, int]:
        """Give each row its person, and count the rows and ids that have none. Only those keep their id."""
        table = self._tables[name]
        self._database.execute(
            f"""CREATE TABLE linked_{table} AS
            SELECT person, CASE WHEN person IS NULL THEN id END AS id, records.* EXCLUDE (id)
            FROM {table} AS records
            LEFT JOIN (SELECT person, {self._key} AS key FROM people) ON key = {self._key};
            DROP TABLE {table}"""
        )
        table = self._tables[name] = f"linked_{table}"
        rows, unlinked, ids = self._row(f"SELECT count(*), count(id), count(DISTINCT id) FROM {table}")
        if unlinked and self._match_ids is None:
            near = self._database.sql(
                f"""SELECT theirs, ours, count(*) OVER ()
                FROM (SELECT DISTINCT id AS theirs, {_LOOSE} AS key FROM {table} WHERE id <> '')
                JOIN (SELECT id AS ours, {_LOOSE} AS key FROM people) USING (key) ORDER BY 1 LIMIT 1"""
            ).fetchall()
            for theirs, ours, count in near:
                raise _question(
                    f"{count:,} ids are not in the population but look like one: {theirs!r} and {ours!r}"
                )
        return {"rows": rows, "unlinked_rows": unlinked, "unlinked_ids": ids}

    def block(self, name: str | None, people: range) -> pd.DataFrame:
        """The rows of these people, numbered from 0. With no name, their ids in order."""
        table, columns = ("people", "person") if name is None else (self._tables[name], "person, id")
        found = self._database.sql(
            f"""SELECT person - {people.start} AS person, * EXCLUDE ({columns}) FROM {table}
            WHERE person >= {people.start} AND person < {people.stop} {"ORDER BY 1" * (name is None)}"""
        )
        return pa.table(found).to_pandas()

    def unlinked(self, names: Iterable[str]) -> Iterator[pd.DataFrame]:
        """Each id that did not link, with its source and its number of rows."""
        for name in names:
            found = self._database.sql(
                f"""SELECT id, count(*) AS rows FROM {self._tables[name]}
                WHERE person IS NULL GROUP BY id ORDER BY id"""
            )
            for batch in pa.RecordBatchReader.from_stream(found):
                yield batch.to_pandas().assign(source=name)[["source", "id", "rows"]]

    def _row(self, query: str) -> tuple[int, ...]:
        return self._database.sql(query).fetchall()[0]


def _question(finding: str) -> InputError:
    return InputError(
        f"{finding}. If ids that differ only in leading zeros, letter case, spaces or signs are one "
        'person\'s, write match_ids = "loosely" at the top of the sources. '
        'If not, write match_ids = "exactly".'
    )


@contextmanager
def open_links(folder: Path, match_ids: str | None) -> Iterator[Links]:
    """Work in a private folder inside `folder`, which goes afterwards, as does one that a kill has left."""
    import duckdb

    scratch = folder / ".popest-assembling"
    config = {
        "memory_limit": _MEMORY,
        "threads": min(pa.cpu_count(), 4),  # Each needs buffers of its own within that memory.
        "preserve_insertion_order": False,
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(0o700, parents=True)
        with duckdb.connect(scratch / "records.duckdb", config=config) as database:
            # In a notebook with no widgets DuckDB has no bar, and refuses the setting.
            with suppress(duckdb.InvalidInputException):
                database.execute("SET enable_progress_bar = false")
            yield Links(database, match_ids)
    except (OSError, duckdb.IOException, duckdb.OutOfMemoryException, duckdb.TransactionException) as error:
        raise WriteError(f"Cannot work in {folder}: {error}. Choose an --out with more room.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
