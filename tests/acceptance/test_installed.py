"""Install as a user would, away from the checkout, then open the demo's reports in a browser."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

ROOT = Path(__file__).parents[2]
FAMILIES = ("multilist", "epidemic", "register")

# Runs in the page once it has loaded, and leaves what the browser made of it in the title.
PROBE = """<script>onload = () => { const page = frames[0].document; document.title = JSON.stringify({
  widths: [...page.images].map(image => image.naturalWidth),
  scripts: page.scripts.length,
  fetched: frames[0].performance.getEntriesByType("resource").map(entry => entry.name),
  overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  text: page.body.textContent}) }</script><iframe src="report.html" width="900"></iframe>"""


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_browser(folder):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    (folder / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    options = [f"--{flag}" for flag in flags.split()]
    page = run(
        browser,
        *options,
        f"--user-data-dir={folder / 'profile'}",
        (folder / "probe.html").as_uri(),
        timeout=120,
    )
    seen = json.loads(BeautifulSoup(page, "html.parser").title.text)
    assert seen["widths"] and all(seen["widths"])
    assert (seen["scripts"], seen["fetched"], seen["overflow"]) == (0, [], False)
    return seen["text"]


@pytest.mark.parametrize("source", ["wheel", "git", "lowest"])
def test_demo_from_an_installed_copy(source, tmp_path):
    if source == "lowest" and sys.version_info >= (3, 12):
        pytest.skip("the oldest dependencies have wheels only for the oldest Python")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
        assert "popest_jax/py.typed" in zipfile.ZipFile(requirement).namelist()
    else:
        requirement = f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    scripts = tmp_path / "venv" / Path(sys.executable).parent.name
    if source == "lowest":  # The oldest version of each dependency that pyproject.toml allows.
        oldest = ("--resolution", "lowest-direct", "--requirements", ROOT / "pyproject.toml", ROOT)
        run(sys.executable, "-m", "uv", "pip", "install", "--python", scripts / "python", *oldest)
    else:
        run(scripts / "python", "-m", "pip", "install", "--quiet", "--no-compile", requirement)
    run(scripts / "popest", "demo", "--out", "reports", cwd=tmp_path)
    for family in FAMILIES:
        result = json.loads((tmp_path / "reports" / family / "result.json").read_text())
        assert result["converged"] and result["headline"] in in_browser(tmp_path / "reports" / family)


def test_users_text_stays_text_in_a_browser(popest, tmp_path):
    names = ["<b>x", "=1+1", "</td><script>x()</script>"]
    rows = ["1,0,0,60", "0,1,0,50", "0,0,1,40", "1,1,0,20", "1,0,1,15", "0,1,1,12", "1,1,1,5"]
    (tmp_path / "lists.csv").write_text("\n".join([",".join([*names, "count"]), *rows]))
    assert (
        popest("multilist", "fit", tmp_path / "lists.csv", "--select", "none", "--out", tmp_path).status == 0
    )
    text = in_browser(tmp_path)
    assert all(name in text for name in names)
