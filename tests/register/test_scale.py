"""The answer does not depend on who computes it, or on being interrupted."""

import json
import os
import subprocess
import sys
import threading
import time

import jax
import psutil
import pytest

from popest_jax import register
from popest_jax.register.solvers import partitions as prepare
from popest_jax.runtime import platform

BLB = {"select": "none", "subsets": 4, "replicates": 100}
OPTIONS = ["--select", "none", "--subsets", "4", "--replicates", "100", "--json"]


def command(small_files, *options):
    return [
        sys.executable,
        "-m",
        "popest_jax.cli",
        "register",
        "fit",
        *map(str, [*small_files, *OPTIONS, *options]),
    ]


def answer(result):
    figures = [result[name] for name in ("estimates", "population", "log_likelihood", "notes")]
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(figures)}


@pytest.fixture(scope="module")
def local(small_files):
    """To the last bit on a CPU. A GPU adds in no fixed order, so its runs differ by rounding."""
    found = answer(register.fit(small_files[0], small_files[2], **BLB).to_dict())
    return found if platform() == "cpu" else pytest.approx(found, rel=1e-6, abs=1e-6)


def test_a_dask_cluster_survives_the_death_of_a_worker(small_files, local, popest):
    distributed = pytest.importorskip("distributed")
    cache = {
        "JAX_COMPILATION_CACHE_DIR": os.environ["POPEST_CACHE"],
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "threads_per_worker": 1,
        "memory_limit": 0,
        "env": cache,
    }
    with distributed.LocalCluster(
        n_workers=2, scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False}, **settings
    ) as cluster:
        killed, finished = [], threading.Event()

        def kill_the_worker_that_holds_the_data():
            while not killed and not finished.wait(0.01):
                for nanny in cluster.workers.values():
                    worker = cluster.scheduler.workers.get(nanny.worker_address)
                    if worker and worker.has_what and worker.processing and cluster.scheduler.n_tasks > 20:
                        psutil.Process(nanny.pid).kill()
                        killed.append(nanny)
                        break

        killer = threading.Thread(target=kill_the_worker_that_holds_the_data)
        killer.start()
        try:
            done = popest("register", "fit", *small_files, *OPTIONS, "--scheduler", cluster.scheduler_address)
        finally:
            finished.set()
            killer.join()
    assert killed
    assert answer(done.json) == local


def test_a_killed_command_continues(small_files, local, tmp_path, popest):
    def finished():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("checkpoints/work-*")}

    with subprocess.Popen(command(small_files, "--out", tmp_path), stdout=subprocess.DEVNULL) as process:
        while len(finished()) < 3 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    before = finished()
    assert len(before) >= 3
    assert not (tmp_path / "result.json").exists()
    assert answer(popest("register", "fit", *small_files, *OPTIONS, "--out", tmp_path).json) == local
    assert before.items() <= finished().items()

    other_seed = popest("register", "fit", *small_files, *OPTIONS, "--out", tmp_path, "--seed", 1).json
    assert answer(other_seed) != local
    changed = tmp_path / "changed.csv"
    changed.write_text(small_files[0].read_text().rsplit("\n", 2)[0])
    arguments = (
        "register",
        "fit",
        changed,
        *small_files[1:],
        "--select",
        "none",
        "--interval",
        "wald",
        "--json",
        "--out",
        tmp_path,
    )
    refused = popest(*arguments)
    assert (refused.status, "differs from this one in its data" in refused.err) == (2, True)
    assert popest(*arguments, "--overwrite").json["log_likelihood"] != other_seed["log_likelihood"]


def test_several_devices_give_the_same_answer(small_files, local):
    done = subprocess.run(
        command(small_files), env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, capture_output=True, check=True
    )
    assert answer(json.loads(done.stdout)) == local


def test_partitions_add_up_to_the_whole(small, small_fit, monkeypatch):
    monkeypatch.setattr(prepare, "_MOST_STEPS", 3000)
    result = register.fit(small.data, small.spec, select="none", interval="wald")
    assert result.log_likelihood == pytest.approx(small_fit.log_likelihood, abs=1e-8)
    for name, column in (("population", "present"), ("goodness_of_fit", "expected")):
        assert list(result.tables[name][column]) == pytest.approx(list(small_fit.tables[name][column]))
