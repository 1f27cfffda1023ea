from contextlib import contextmanager

import jax
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def table():
    """`table(A=40, AB=6)`: the counts of patterns, each spelled by its one-letter lists."""

    def make(**counts):
        lists = sorted(set("".join(counts)))
        rows = [[int(name in pattern) for name in lists] + [count] for pattern, count in counts.items()]
        return pd.DataFrame(rows, columns=[*lists, "count"])

    return make


@pytest.fixture
def three(table):
    return table(A=120, B=90, C=70, AB=40, AC=22, BC=18, ABC=9)


@pytest.fixture
def public(shared_data):
    return lambda name: shared_data / "multilist" / f"{name}.csv"


@pytest.fixture
def lowering(monkeypatch):
    """`with lowering(module):` the largest batched program that the module runs must lower whole for CUDA."""

    @contextmanager
    def check(module):
        calls, run = [], module.run_padded
        monkeypatch.setattr(module, "run_padded", lambda *call: (calls.append(call), run(*call))[1])
        yield
        program, model, lanes, _, jobs = max(calls, key=lambda call: len(call[-1].start))
        assert 1 < lanes <= len(jobs.start)
        with jax.enable_x64(True):
            traced = jax.jit(program, static_argnames="lanes").trace(model, jobs, len(jobs.start), lanes)
            text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert "while" in text
        assert "callback" not in text

    return check
