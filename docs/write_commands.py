"""Rewrite commands.md from the command's own help: `python docs/write_commands.py`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

from popest_jax.cli import app

PAGE = Path(__file__).with_name("commands.md")
OPENING = """# Command reference

`popest COMMAND --help` prints the same text. Each option is also a [Python keyword](python.md). See
[Results](results.md) for the output and the exit status.
"""


def _sections(command: Any, name: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for word, inner in command.commands.items():
            yield from _sections(inner, f"{name} {word}")
    else:
        context = command.context_class(command, info_name=name, terminal_width=110)
        yield f"## {name}\n\n```text\n{command.get_help(context)}\n```\n"


def page() -> str:
    return "\n".join([OPENING, *_sections(typer.main.get_command(app), "popest")])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
