PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -n auto --maxprocesses 4 --dist loadfile

.PHONY: train test quick exhaustive oldest lint format docs bench

train: .venv/.runtime  ## make train ARGS="trainer=ddp_sim"
	$(BIN)/python train.py $(ARGS)

test: lint
	$(BIN)/python -m pytest $(PARALLEL) -m "not exhaustive" $(ARGS)

quick: lint
	$(BIN)/python -m pytest $(PARALLEL) -m "not slow and not exhaustive" $(ARGS)

exhaustive: .venv/.frameworks
	$(BIN)/python -m pytest -m exhaustive $(ARGS)

# The quick tests, and the slow ones of code that differs from one torch to another.
oldest: .venv/.oldest
	.venv/oldest/bin/python -m pytest $(PARALLEL) -m "not exhaustive" $(ARGS) \
		-k "not slow or test_compiled_taps or test_seeing or test_the_examples and test_kinds"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	bash .ci/javascript

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/.dev
	$(BIN)/python -m gradlight.checks.manual > docs/kinds.md
	$(BIN)/python docs/generate_api.py > docs/api.md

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

# Only the exhaustive tests use these. The constraints keep pip from replacing what `make test` ran on.
# Optuna brings what MLflow needs for SQLite.
# DeepSpeed comes as source, and its setup.py imports torch. It is pinned because gradlight reads its private state.
.venv/.frameworks: .venv/.dev Makefile
	$(PIP) list --format=freeze | grep -E '^(accelerate|lightning|numpy|torch|transformers)==' > .venv/constraints.txt
	export DS_ACCELERATOR=cpu DS_BUILD_OPS=0; $(PIP) install -c .venv/constraints.txt --no-build-isolation deepspeed==0.20.3 mlflow-skinny optuna trl wandb
	touch $@

.venv/.oldest: pyproject.toml .ci/oldest.txt | $(BIN)/python
	$(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/python -m pip install -c .ci/oldest.txt -e ".[dev]"
	touch $@

.venv/.bench: pyproject.toml | $(BIN)/python
	$(PIP) install -e ".[bench]"
	touch $@ .venv/.runtime
