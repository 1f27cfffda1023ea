import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from popest_jax import runtime


def memory_maps():
    return len(Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory maps is Linux's")
def test_old_programs_are_dropped_only_when_memory_maps_run_short(monkeypatch):
    sort = jax.jit(jnp.sort)
    for size in range(1, 21):
        sort(jnp.ones(size))
    crowded = memory_maps()
    with runtime.working():
        assert memory_maps() > crowded - 30
    monkeypatch.setattr(runtime, "MOST_MAPS", crowded - 100)
    with runtime.working():
        assert memory_maps() < crowded - 60
    assert sort(jnp.array([2, 1])).tolist() == [1, 2]
