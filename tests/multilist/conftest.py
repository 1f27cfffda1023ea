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
