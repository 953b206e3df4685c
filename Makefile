PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
C_SOURCES := $(wildcard kernels/cpu/csrc/*)

.PHONY: run test test-slow oracles quality lint format dev clean

run: $(VENV)/.installed
	$(BIN)/nybble serve $(if $(MODEL),"$(MODEL)") $(ARGS)

test: dev
	$(BIN)/pytest $(ARGS)

# Real models, packaging and large checkpoints.
test-slow: dev
	$(BIN)/pytest -m slow $(ARGS)

# Our readers and writers against the packages that define the formats.
oracles: dev $(VENV)/.oracles
	PYTHONPATH=$(abspath $(VENV))/oracles $(BIN)/pytest tests/oracles $(ARGS)

# The real-model figures of docs/quantizing.md: hours on two cores. WIKITEXT is a folder with WikiText-2's raw files.
quality: $(VENV)/.installed
	$(BIN)/python benchmarks/quality.py "$(or $(WIKITEXT),$(error Give WIKITEXT=folder))" $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

dev: $(VENV)/.dev

clean:
	rm -rf $(VENV) build dist src/*.egg-info kernels/cpu/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: pyproject.toml constraints.txt $(C_SOURCES) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt $(C_SOURCES) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.installed

# Apart and without their dependencies: two of them pin old libraries, and nybble must work with none of them.
$(VENV)/.oracles: tests/oracles/requirements.txt | $(BIN)/python
	BUILD_CUDA_EXT=0 $(INSTALL) --no-deps --upgrade --target $(VENV)/oracles --requirement $<
	touch $@
