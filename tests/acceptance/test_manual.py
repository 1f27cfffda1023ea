"""Run each page's `python` and `sh` blocks, in order, in an empty folder."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name)
def test_examples_run(page, tmp_path):
    # One program, so that a Python block sees the names and the files that earlier blocks made.
    program = ["import subprocess"]
    for language, code in BLOCK.findall(page.read_text()):
        program.append(
            code if language == "python" else f"subprocess.run(['sh', '-ec', {code!r}], check=True)"
        )
    (tmp_path / "page.py").write_text("\n".join(program))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "MPLBACKEND": "Agg"}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_command_reference_is_current():
    expected = runpy.run_path(ROOT / "docs" / "write_commands.py")["page"]()
    assert (ROOT / "docs" / "commands.md").read_text() == expected, "run python docs/write_commands.py"
