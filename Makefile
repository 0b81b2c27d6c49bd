PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements.lock --editable

# The install compiles nothing, so without a cache each new process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: .venv/.core
	mkdir -p out
	$(BIN)/coverfit fit examples/data/flights.csv --target arr_delay --cover 90% --loss padding \
		--test examples/data/flights_new.csv -o out/delay.coverfit

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@
