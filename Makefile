PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test quick exhaustive lint format bench

train: .venv/.runtime  ## make train ARGS="trainer=ddp_sim"
	$(BIN)/python train.py $(ARGS)

test: lint
	$(BIN)/python -m pytest -m "not exhaustive" $(ARGS)

quick: lint
	$(BIN)/python -m pytest -m "not slow and not exhaustive" $(ARGS)

exhaustive: .venv/.dev
	$(BIN)/python -m pytest -m exhaustive $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/.bench  ## make bench ARGS="kernels step"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A .venv made by another tool may have no pip.
PIP = ($(BIN)/python -m pip --version || $(BIN)/python -m ensurepip) >/dev/null && $(BIN)/python -m pip

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(PIP) install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(PIP) install -e ".[dev]"
	touch $@ .venv/.runtime

.venv/.bench: pyproject.toml | $(BIN)/python
	$(PIP) install -e ".[bench]"
	touch $@ .venv/.runtime
