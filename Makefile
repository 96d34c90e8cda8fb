PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Modules are compiled on first use. Unless that is kept, every process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test trials lint

demo: $(VENV)/installed
	$(BIN)/python -m lightning_clip predict --config demo.yaml

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

trials: $(VENV)/installed
	LIGHTNING_CLIP_TRIALS=1 $(BIN)/python -m pytest tests/job/test_trials.py
	$(BIN)/python benchmarks/job/scale.py

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile --editable ".[dev]"
	touch $@
