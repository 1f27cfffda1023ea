import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from pathlib import Path

import jax
import pytest

from popest_jax import InputError
from popest_jax.cli.common import use_compilation_cache
from popest_jax.options import check_flag, refuse
from popest_jax.runtime import (
    has_float64,
    in_float64,
    padded_size,
    preferring_cpu,
    stop_if_interrupted,
    thread_map,
    thread_pool,
)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_help_loads_no_heavy_library():
    code = "import sys; from popest_jax.cli import main; main(['--help']); print(*sys.modules)"
    assert not {"jax", "numpy", "pandas"} & set(python(code).split())


def test_importing_changes_no_jax_setting():
    code = (
        "import jax; before = dict(jax.config.values); from popest_jax import epidemic, multilist, register;"
        "print([name for name, value in before.items() if jax.config.values[name] != value])"
    )
    assert python(code).strip() == "[]"


@pytest.mark.parametrize("family", ["multilist", "epidemic"])
def test_bad_input_exits_with_2(popest, family, tmp_path):
    missing = popest(family, "fit", tmp_path / "absent.csv")
    assert missing.status == 2 and "absent.csv" in missing.err and not missing.out
    assert popest(family, "fit", "--no-such-option").status == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mode bits")
def test_a_cache_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("POPEST_CACHE", str(tmp_path))
    use_compilation_cache()
    assert jax.config.jax_compilation_cache_dir != str(tmp_path)


def test_threads_keep_their_parents_precision():
    assert in_float64(lambda: list(thread_map(lambda _: has_float64(), range(3))))() == [True] * 3
    assert not has_float64()


def test_threads_keep_their_parents_device():
    def where(_):
        return jax.numpy.zeros(1).device

    with preferring_cpu():
        assert {device.platform for device in thread_map(where, range(3))} == {"cpu"}
    chosen = jax.devices()[-1]
    with jax.default_device(chosen), preferring_cpu():
        assert set(thread_map(where, range(3))) == {chosen}


def test_padded_sizes():
    assert [padded_size(size) for size in (1, 8, 9, 13, 41, 49)] == [8, 8, 12, 16, 48, 64]


def test_a_cache_entry_that_was_cut_short_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("POPEST_CACHE", str(tmp_path))
    code = (
        "from popest_jax.cli.common import use_compilation_cache; use_compilation_cache();"
        "import jax; print(jax.jit(lambda x: x + 1)(1))"
    )
    python(code)
    (entry,) = tmp_path.glob("*lambda*")
    entry.write_bytes(entry.read_bytes()[:100])
    assert python(code).strip() == "2" and entry.stat().st_size > 100


def test_ctrl_c_does_not_wait_for_threads_and_stops_them():
    go_on, stopped = threading.Event(), threading.Event()

    def work():
        go_on.wait(60)
        with pytest.raises(CancelledError):
            stop_if_interrupted()
        stopped.set()

    with pytest.raises(KeyboardInterrupt), thread_pool(1) as pool:
        running = pool.submit(work)
        while not running.running():
            pass
        raise KeyboardInterrupt
    assert not running.done()
    go_on.set()
    assert stopped.wait(60)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_gets_a_message():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "popest_jax.cli", "multilist", "simulate"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n"), "No space left" in done.stderr) == (2, 1, True)


def test_flags_and_options_that_do_not_apply():
    assert [check_flag("cumulative", value) for value in ("no", "Yes", False, 1)] == [
        False,
        True,
        False,
        True,
    ]
    with pytest.raises(InputError, match="cumulative"):
        check_flag("cumulative", "weekly")
    refuse({"--by": (), "--pool": False, "--chains": None}, "does not apply")
    with pytest.raises(InputError, match=r"--chains does not apply\. Leave it out"):
        refuse({"--chains": 0}, "does not apply")
