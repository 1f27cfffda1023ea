"""The `popest register assemble` command."""

from pathlib import Path
from typing import Annotated

import typer

from popest_jax.cli import common


def assemble(
    sources: Annotated[Path, typer.Argument(metavar="SOURCES.toml", help="The files, and their columns.")],
    out: Annotated[Path, common.option("DIR", "Write panel.parquet, spec.toml and what did not link here.")],
    overwrite: common.Overwrite = False,
    as_json: common.Json = False,
) -> None:
    """Build a panel and a starting spec from an office's own files.

    SOURCES.toml looks like this. Paths start from its own folder, and may name a file, a folder, or a pattern
    such as "pay_*.csv". Values in quotes after the file are names of columns.

    \b
      years = [2005, 2016]          # the panel's first and last year
      id = "person_id"              # each section may name another
    \b
      [population]                  # a row for each person, or for each stay
      file = "population.csv"
      birth = "birth_date"          # each of these five is optional
      arrival = "immigration_date"
      departure = "emigration_date"
      struck_off = "removal_date"
      death = "death_date"
      covariates = ["sex", "town"]
      # year = "year"               # for yearly snapshots: a row for each person and year
    \b
      [registers.job]               # one section for each register
      file = "income"
      year = "year"                 # or date = "...", or start = "..." with end = "..."
      amount = "wage"               # optional: a year counts if its amounts add up to
      above = 0                     #   more than this
      where = { kind = ["A", "B"] } # optional: use only these rows
      false_positives = false       # true if people abroad can appear on it

    Events in files of their own go under [events.death], [events.arrival] and so on, with file and date. A
    coverage survey goes under [known_presence], with file, year and present. Any section, or the top, may
    give sheet, decimal, date_order and encoding.
    """
    from popest_jax import register
    from popest_jax.results.strict_json import dumps

    assembly = register.assemble(sources, out, overwrite=overwrite)
    print(dumps(assembly.to_dict()) if as_json else assembly)
