# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-all test-slow lint bench clean

demo: $(VENV)/demo.installed
	$(BIN)/tensorsmith demo --output build/demo

test: $(VENV)/test.installed
	$(BIN)/pytest -n auto -m "not slow"

test-slow: $(VENV)/test.installed
	$(BIN)/pytest -n auto -m slow

test-all: test test-slow

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# For example: make bench ARGS="resnet18 --rounds 5"
bench: $(VENV)/bench.installed
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/python benchmarks/compare.py $(ARGS)
	$(BIN)/python benchmarks/open_sizes.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/quantization.py
	$(BIN)/python benchmarks/gpu_speed.py

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tensorsmith needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
