PYTHON ?= python3
CONFIG ?= shampoo.yaml
DEVICE ?= cuda
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: analyze gpu-check test test-heavy test-training lint wheel-check

analyze: .venv/.installed
	$(BIN)/profsuite analyze --config $(CONFIG)

gpu-check:
	@PYTHON="$(PYTHON)" checks/run --device "$(DEVICE)" $(if $(OUT),--out "$(OUT)")

# torch's idle threads spin by default, and would starve the other test process.
test: .venv/.installed-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -m "not heavy and not training" --numprocesses 2 --dist loadfile

test-heavy: .venv/.installed-dev
	$(BIN)/python -m pytest -m heavy

test-training: .venv/.installed-dev
	$(BIN)/python -m pytest -m training --numprocesses 2

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/.installed-dev
	$(BIN)/python .ci/check_install.py wheel

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.installed
