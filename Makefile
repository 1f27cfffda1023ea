PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint examples benchmark

demo: .venv/with-test
	$(BIN)/popest demo

test: .venv/with-test
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright
	$(BIN)/lint-imports

# The notebooks, the examples in the manual, the built wheel and the report in a browser.
examples: .venv/with-dev
	$(BIN)/python -m pytest -n 2 --nbmake --nbmake-timeout 900 notebooks tests/acceptance

benchmark: .venv/with-benchmark
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
