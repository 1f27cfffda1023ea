import pytest


@pytest.fixture(autouse=True)
def default_compiler(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
