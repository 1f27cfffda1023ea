"""The `popest` command: it parses, calls and prints.

Modules here import the families inside their commands, so that `--help` never waits for JAX.
"""

import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from popest_jax import __version__
from popest_jax.cli import demo, epidemic, multilist, register
from popest_jax.errors import InputError, PopestError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.add_typer(multilist.app, name="multilist", help="A hidden population's size, from overlapping lists.")
app.add_typer(epidemic.app, name="epidemic", help="Transmission, from case counts.")
app.add_typer(register.app, name="register", help="Who really lives in a country, from its registers.")
app.command()(demo.demo)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"popest {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Estimate what cannot be counted directly."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    try:
        try:
            app(arguments, prog_name="popest")
        finally:
            sys.stdout.flush()
    except PopestError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    except MemoryError:
        print("Error: out of memory. Use fewer rows or columns, or a larger machine.", file=sys.stderr)
        return InputError.exit_status
    except OSError as error:  # Files have their own messages, so this is standard output, as on a full disk.
        print(f"Error: {error}.", file=sys.stderr)
        return InputError.exit_status
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 1
    return 0


def run() -> None:
    """The entry point of the `popest` program."""
    gc.set_threshold(200_000)  # Importing and tracing make many objects, and little garbage.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows pipe cannot encode every name.
    if status := main():
        # Python would wait for threads inside compiled programs, and try again to write what has failed.
        os._exit(status)
    gc.freeze()  # Looking through all of JAX's objects on the way out would take a tenth of a small job.
