import json
import os
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import jax
import matplotlib
import pytest
from hypothesis import settings

from popest_jax import cli, runtime

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Workers and subprocesses share compiled programs, away from the user's own cache.
    os.environ["POPEST_CACHE"] = str(config.rootpath / ".pytest_cache" / "programs")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # They share a GPU too.
    if jax.__version_info__[:2] == (0, 10):
        # Its older code generator compiles a third sooner. The acceptance tests keep the one that users get.
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    cli.common.use_compilation_cache()


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Between files, so that no test of what compiles has its programs dropped midway."""
    runtime.make_room_for_programs(15_000)


@pytest.fixture(scope="session")
def shared_data(pytestconfig):
    """The folder of public data sets, which cannot be shipped with the project."""
    folder = Path(os.environ.get("POPEST_DATA", pytestconfig.rootpath.parent / "shared" / "data"))
    if not folder.is_dir():
        reason = f"no public data sets in {folder}: set POPEST_DATA"
        (pytest.fail if os.environ.get("POPEST_REQUIRE_DATA") else pytest.skip)(reason)
    return folder


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not strict JSON"))


@pytest.fixture
def popest(capsys):
    """Run the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        status = cli.main([str(argument) for argument in arguments])
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture
def compilations():
    """`with compilations() as compiled:` lists the programs compiled, or loaded from disk, in the block."""

    @contextmanager
    def record():
        compiled = []

        def listener(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                compiled.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listener)
        try:
            yield compiled
        finally:
            jax.monitoring.unregister_event_duration_listener(listener)

    return record
