"""Tables in and out. This layer knows files and cells, and no statistics."""

from popest_jax.tables.read import Data, read_table
from popest_jax.tables.table import Table, name_key
from popest_jax.tables.totals import without_totals
from popest_jax.tables.write import table_writer, write_table

__all__ = ["Data", "Table", "name_key", "read_table", "table_writer", "without_totals", "write_table"]
