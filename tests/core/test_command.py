import subprocess
import sys

import jax
import pytest

from popest_jax.cli.common import use_compilation_cache
from popest_jax.runtime import has_float64, in_float64, padded_size, preferring_cpu, thread_map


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
