"""The options and the output that all commands share."""

import glob
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from popest_jax.errors import ConvergenceError, EstimationError, WriteError, first_few
from popest_jax.files import check_folder

if TYPE_CHECKING:
    from popest_jax.results import Result, Simulation


def option(metavar: str | None, help: str, name: str | None = None) -> Any:
    """An option of a command. `name`, such as "--list", is needed only where it is not the keyword's."""
    return typer.Option(*filter(None, [name]), metavar=metavar, help=help)


Data = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="A CSV, Excel, Parquet, Stata or SAS file, or a Parquet folder."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
Out = Annotated[Path | None, option("DIR", "Also write result.json, the tables and report.html here.")]
SimulateOut = Annotated[Path | None, option("DIR", "Write the data and the truth here.")]
Seed = Annotated[int, option("N", "The same seed gives the same result.")]
Level = Annotated[float, option("FRACTION", "The level of every interval.")]
By = Annotated[list[str] | None, option("COLUMN", "One fit per group. Repeatable.")]
Method = Annotated[str, option("mle|nuts", "Maximum likelihood, or posterior sampling.")]
Chains = Annotated[int | None, option("N", "Chains, for --method nuts.")]
Draws = Annotated[int | None, option("N", "Draws per chain, after warm-up.")]
Sheet = Annotated[str | None, option("NAME", "The sheet of a workbook that has several.")]
Decimal = Annotated[str | None, option(".|,", "The decimal mark, where it is ambiguous.")]
DateOrder = Annotated[
    str | None,
    option("dmy|mdy|ymd", "The order of a date's parts, where it is ambiguous."),
]
Encoding = Annotated[
    str | None,
    option("NAME", "Of a text file that is not in UTF-8, UTF-16 or Windows-1252, such as shift_jis."),
]
Unused = Annotated[list[str] | None, option("COLUMN", "Set a column aside. Repeatable.")]
Overwrite = Annotated[
    bool, option(None, "Replace files that popest did not write, or that have changed since.", "--overwrite")
]
Scheduler = Annotated[str | None, option("ADDRESS", "Run on this Dask cluster.")]

_DAMAGED_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '(.+?)'")


def use_compilation_cache() -> None:
    """Let a later run reuse this one's compiled programs. `POPEST_CACHE` names the folder, or is `off`."""
    import jax
    import platformdirs

    chosen = os.environ.get("POPEST_CACHE")
    if chosen == "off":
        return
    folder = Path(chosen) if chosen else platformdirs.user_cache_path("popest-jax")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return  # A read-only home costs only speed.
    # Whoever can write to the cache can run code as this user.
    if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        print(f"Not caching compiled programs: other users can write to {folder}.", file=sys.stderr)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("always", _DAMAGED_ENTRY.pattern)
    warnings.showwarning = partial(_repair_cache, folder)


def _repair_cache(folder: Path, message: Warning | str, category: type[Warning], *where: Any) -> None:
    """JAX warns of an entry that a kill or a full disk cut short, but never replaces one that exists."""
    if damaged := _DAMAGED_ENTRY.match(str(message)):
        for entry in folder.glob(f"{glob.escape(damaged[1])}-*"):
            entry.unlink(missing_ok=True)
    else:
        print(warnings.formatwarning(message, category, where[0], where[1]), end="", file=sys.stderr)


def run_fit(fit: Callable[[], "Result"], *, as_json: bool) -> None:
    """Call `fit`, then print its result."""
    from popest_jax.results.strict_json import dumps

    use_compilation_cache()
    try:
        result = fit()
    except ConvergenceError as error:
        if as_json and error.result is not None:
            print(dumps(error.result))
        raise
    except WriteError as error:
        if error.result is not None:
            print(dumps(error.result) if as_json else error.result, flush=True)
        raise
    print(dumps(result) if as_json else result, flush=True)
    if failures := result.failures:
        raise EstimationError(f"No result for {first_few(failures)}. {next(iter(failures.values()))}")


def run_simulation(simulate: Callable[[], "Simulation"], *, as_json: bool, out: Path | None) -> None:
    """Call `simulate`. Unless it writes them into `out`, the data go to standard output."""
    from popest_jax.results.strict_json import dumps
    from popest_jax.tables.write import as_spreadsheet_text

    check_folder(out)
    use_compilation_cache()
    simulation = simulate()
    if out is not None:
        print(dumps(simulation) if as_json else f"Wrote the data and the truth to {out}.")
    elif as_json:
        print(dumps(simulation.to_dict() | {"data": simulation.data}))
    else:
        as_spreadsheet_text(simulation.data).to_csv(sys.stdout, index=False, lineterminator="\n")
