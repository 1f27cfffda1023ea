import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest

from popest_jax import InputError
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.workers import open_workers


@pytest.mark.parametrize("own_executor", [False, True])
def test_results_come_in_order_and_in_the_callers_precision(own_executor, float64):
    with ThreadPoolExecutor(3) as pool, open_workers(pool if own_executor else None) as workers:
        found = list(workers.map(jax.device_put, workers.share(np.arange(20.0))))
    assert found == list(range(20))
    assert found[0].dtype == np.float64


def test_shared_arrays_keep_float64_when_a_cluster_moves_them():
    third = np.full(1000, 1 / 3)
    with open_workers() as workers:
        with jax.enable_x64(True):
            shared = workers.share([{"weights": third}])
        moved = pickle.loads(pickle.dumps(shared))  # As Dask does it: outside any task.
        with jax.enable_x64(True):
            (found,) = workers.map(jax.device_put, moved)
    np.testing.assert_array_equal(found["weights"], third, strict=True)
    assert sys.getsizeof(shared[0]) >= third.nbytes


def test_items_are_taken_only_as_there_is_room():
    taken = []
    with open_workers() as workers:
        next(workers.run(taken.append(item) or partial(int, item) for item in range(10_000)))
    assert len(taken) == workers.window + 1


def test_a_scheduler_that_does_not_answer_gets_a_message():
    # Imported first, or leaving the block below would wipe the defaults that it registers.
    pytest.importorskip("distributed")
    dask = pytest.importorskip("dask")
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unused.bind(("127.0.0.1", 0))
        with (
            pytest.raises(InputError, match="Cannot use the Dask scheduler"),
            open_workers(f"tcp://127.0.0.1:{unused.getsockname()[1]}"),
        ):
            pass


def test_without_dask_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"popest-jax\[dask\]"), open_workers("tcp://unused"):
        pass


def test_checkpoints_reuse_only_their_own_work(tmp_path):
    def run(value, subject="a", seed=0, **options):
        return Checkpoints(tmp_path, {"data": subject}, [seed], **options).once("key", lambda: (value,))[0]

    assert [run(1), run(2), run(3, seed=1)] == [1, 1, 3]
    with pytest.raises(InputError, match="--overwrite"):
        run(4, "b")
    assert run(5, "b", overwrite=True) == 5
    (path,) = tmp_path.glob("work-*")
    path.write_bytes(path.read_bytes()[:50])
    assert run(6, "b") == 6
