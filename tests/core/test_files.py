"""No output replaces a file of the user's, and no failure to write loses a result."""

import errno
import json
import os
import stat
import sys
from pathlib import Path

import pandas as pd
import pytest

from popest_jax import InputError, Result, WriteError, files
from popest_jax.results import check_folder

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mode bits")
LISTS = "A,B,count\n1,0,50\n0,1,40\n1,1,10\n"


def result(*tables):
    frames = {name: pd.DataFrame({"count": [1]}) for name in tables}
    return Result(family="test", headline="An answer.", model={}, estimates={}, level=0.95, tables=frames)


def visible(folder):
    return {path.name for path in folder.iterdir()} - {files.LEDGER}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_only_our_own_unchanged_file_is_replaced(tmp_path):
    path = tmp_path / "states.csv"
    for text in ("first", "second"):
        files.write_text(path, text)
    path.write_text("edited")
    with pytest.raises(WriteError, match=r"changed since.*--overwrite"):
        files.check_outputs({"--decode": path})
    with pytest.raises(WriteError, match="changed since"):
        files.write_text(path, "third")
    assert path.read_text() == "edited"
    files.write_text(path, "third", overwrite=True)
    assert path.read_text() == "third"


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(WriteError), files.atomic_path(tmp_path / "late.csv"):
        (tmp_path / "late.csv").write_text("mine")
    assert (visible(tmp_path), (tmp_path / "late.csv").read_text()) == ({"late.csv"}, "mine")


@posix
def test_an_input_is_never_replaced_under_any_name(tmp_path):
    files.write_text(tmp_path / "estimates.csv", "input")
    (tmp_path / "link.csv").symlink_to("estimates.csv")
    with pytest.raises(WriteError, match="another file of this run"):
        files.check_outputs(
            {"--decode": tmp_path / "link.csv"}, overwrite=True, inputs=[tmp_path / "estimates.csv"]
        )
    with pytest.raises(WriteError, match="another file of this run"):
        check_folder(tmp_path, (), overwrite=True, inputs=[tmp_path / "link.csv"])


def test_a_new_result_clears_the_old_tables_but_not_an_edited_one(tmp_path):
    result("cells", "terms").write(tmp_path)
    (tmp_path / "terms.csv").write_text("edited")
    result().write(tmp_path)
    assert visible(tmp_path) == {"estimates.csv", "report.html", "result.json", "terms.csv"}
    with pytest.raises(WriteError, match=r"terms\.csv") as caught:
        result("terms").write(tmp_path)
    assert caught.value.result.headline == "An answer." and (tmp_path / "terms.csv").read_text() == "edited"


@pytest.mark.parametrize("family", ["multilist", "epidemic", "register"])
def test_simulating_replaces_a_simulation_but_not_the_users_data(popest, family, tmp_path):
    command = (family, "simulate", "--out", tmp_path)
    assert [popest(*command).status for _ in range(2)] == [0, 0]
    (tmp_path / "data.csv").write_text("mine")
    refused = popest(*command)
    assert (refused.status, "already holds data.csv" in refused.err) == (2, True)
    assert (tmp_path / "data.csv").read_text() == "mine"
    assert popest(*command, "--overwrite").status == 0


@pytest.mark.parametrize("family", ["multilist", "epidemic", "register"])
def test_the_folder_is_checked_before_the_data_are_read(popest, family, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    (tmp_path / "spec.toml").write_text('model = "cjs"')
    spec = ("--spec", tmp_path / "spec.toml") if family == "register" else ()
    refused = popest(family, "fit", tmp_path / "absent.csv", *spec, "--out", tmp_path)
    assert (refused.status, "already holds report.html" in refused.err) == (2, True)


@posix
def test_permissions_are_kept_and_private_files_are_never_open(tmp_path):
    with files.atomic_path(tmp_path / "people.csv", private=True) as scratch:
        assert mode(scratch) == 0o600
    assert mode(tmp_path / "people.csv") == 0o600
    (tmp_path / "people.csv").chmod(0o640)
    for private in (True, False):
        files.write_text(tmp_path / "people.csv", "again", private=private)
        assert mode(tmp_path / "people.csv") == 0o640


def test_an_interrupt_leaves_the_whole_file_and_a_rerun_clears_what_a_kill_left(tmp_path):
    files.write_text(tmp_path / "people[1].csv", "whole")
    with pytest.raises(KeyboardInterrupt), files.atomic_path(tmp_path / "people[1].csv") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [(tmp_path / name).read_text() for name in visible(tmp_path)] == ["whole"]
    scratch.write_text("half")
    files.write_text(tmp_path / "people[1].csv", "again")
    assert visible(tmp_path) == {"people[1].csv"}


def test_a_folder_that_cannot_be_searched_gets_a_message(tmp_path, monkeypatch):
    def denied(path, **options):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    with monkeypatch.context() as patch, pytest.raises(InputError, match="Permission denied"):
        patch.setattr(Path, "exists", denied)  # Mode bits would not stop root.
        check_folder(tmp_path / "closed" / "out", ())


def test_the_result_is_printed_when_the_disk_is_full(popest, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "lists.csv").write_text(LISTS)
    monkeypatch.setattr(Path, "write_text", full)
    options = ("--model", "loglinear", "--select", "none", "--json", "--out", tmp_path / "out")
    run = popest("multilist", "fit", tmp_path / "lists.csv", *options)
    assert (run.status, "No space left" in run.err) == (2, True)
    assert json.loads(run.out)["estimates"]["N"]["estimate"] == pytest.approx(300)
    assert visible(tmp_path / "out") == set()
