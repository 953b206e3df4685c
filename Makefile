PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
CSRC := kernels/cpu/csrc
C_SOURCES := $(wildcard $(CSRC)/*)
C_FLAGS := -std=gnu11 -pthread -ffp-contract=off -fno-math-errno -Wall -Wextra -Werror -I$(CSRC)
PARALLEL_PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
EMULATION := tests/kernels/emulation
EMULATED_PYTEST := $(BIN)/python -m pytest -p tests.kernels.emulation.plugin
OP_TESTS := $(wildcard tests/kernels/test_*.py) $(addprefix tests/kernels/cpu/,test_invariance.py test_numbers.py test_trellis.py)

.PHONY: run test test-long test-wheel test-slow oracles clients kernel-checks record-kernel-checks emulated sanitized \
	gpu-matrix quality lint format dev clean

run: $(VENV)/.installed
	$(BIN)/nybble serve $(if $(MODEL),"$(MODEL)") $(ARGS)

test: dev
	$(PARALLEL_PYTEST) -m 'not slow and not long' $(ARGS)

# Tests that compile or interpret many kernels, or start many processes.
test-long: dev
	$(PARALLEL_PYTEST) -m 'long and not slow' $(ARGS)

# What users get: a wheel, installed and run with a real model.
test-wheel: dev
	$(BIN)/pytest -m slow tests/test_packaging.py -k test_the_wheel $(ARGS)

# Real models, packaging and large checkpoints.
test-slow: dev
	$(BIN)/pytest -m slow $(ARGS)

# Our readers and writers against the packages that define the formats, and against other engines' loaders.
oracles: dev $(VENV)/.oracles $(VENV)/.engines
	PYTHONPATH=$(abspath $(VENV))/oracles ENGINE_WHEELS=$(abspath $(VENV))/engines $(BIN)/pytest tests/oracles $(ARGS)

# Other people's programs against a running server, and the soak. The coding agents need npm.
clients: dev $(VENV)/.clients $(VENV)/.agents
	CLIENTS_BIN=$(abspath $(VENV))/clients/bin AGENTS_BIN=$(abspath $(VENV))/agents/node_modules/.bin \
		$(BIN)/pytest tests/clients $(ARGS)

# The stages that only exercise kernels. One GPU of each maker is compiled for: `make gpu-matrix` alone takes them all.
kernel-checks: dev
	$(MAKE) test-long ARGS=tests/kernels
	$(MAKE) -j2 emulated sanitized ARGS=
	$(MAKE) gpu-matrix ARGS="--target sm_90 --target gfx942 --shape 8b --shape qwen3.5"

# Commit the result, and CI skips those stages until their inputs change. An edit during the run is not recorded.
record-kernel-checks: dev
	mkdir -p build
	.ci/kernel-inputs $(BIN)/python > build/kernel-inputs
	$(MAKE) kernel-checks
	cp build/kernel-inputs .ci/kernel-checks.passed

# The op tests on NEON and AVX-512, from an x86 machine with AVX2. .ci/run names the packages that this needs.
emulated: dev build/driver-neon build/driver-avx512
	$(EMULATED_PYTEST) --driver "qemu-aarch64 -cpu cortex-a76 build/driver-neon neon" -k neon $(OP_TESTS) $(ARGS)
	$(EMULATED_PYTEST) --driver "build/driver-avx512 avx512" -k avx512 $(OP_TESTS) $(ARGS)

# The CPU back end's tests under AddressSanitizer and UBSan.
sanitized: dev build/sanitized.so
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		NYBBLE_CPU_LIBRARY=build/sanitized.so $(BIN)/pytest tests/kernels -k cpu --capture=sys $(ARGS)

# Every launch of real steps, compiled for every GPU, on the installed Triton and on the oldest that nybble takes.
gpu-matrix: $(VENV)/.installed $(VENV)/.oldest-triton
	$(BIN)/nybble bench gpu --compile-only --out build/gpu-matrix $(ARGS)
	PYTHONPATH=$(abspath $(VENV))/oldest-triton $(BIN)/nybble bench gpu --compile-only --out build/gpu-matrix-oldest $(ARGS)

# The real-model figures of docs/accuracy.md: hours on two cores. WIKITEXT is a folder with WikiText-2's raw files.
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

build/driver-neon: $(C_SOURCES) $(EMULATION)/driver.c
	mkdir -p $(@D)
	aarch64-linux-gnu-gcc $(C_FLAGS) -O2 -static $(EMULATION)/driver.c $(CSRC)/isa_*.c $(CSRC)/pool.c -lm -o $@

build/driver-avx512: $(C_SOURCES) $(wildcard $(EMULATION)/*.c)
	mkdir -p $(@D)
	gcc $(C_FLAGS) -O1 -mavx2 -mfma -mf16c -Wno-psabi '-D__builtin_cpu_supports(name)=1' $(EMULATION)/*.c \
		$(CSRC)/isa_avx2.c $(CSRC)/isa_portable.c $(CSRC)/pool.c -lm -o $@

build/sanitized.so: $(C_SOURCES)
	mkdir -p $(@D)
	gcc $(C_FLAGS) -O1 -shared -fPIC -fsanitize=address,undefined -fno-sanitize-recover=all $(CSRC)/*.c -lm -o $@

# Apart and without their dependencies: two of them pin old libraries, and nybble must work with none of them.
$(VENV)/.oracles: tests/oracles/requirements.txt | $(BIN)/python
	BUILD_CUDA_EXT=0 $(INSTALL) --no-deps --upgrade --target $(VENV)/oracles --requirement $<
	touch $@

# Only their Python files are read, so any machine takes the wheels for x86 Linux.
$(VENV)/.engines: tests/oracles/engines.txt | $(BIN)/python
	rm -rf $(VENV)/engines
	$(BIN)/python -m pip download --disable-pip-version-check --no-deps --dest $(VENV)/engines --python-version 3.11 \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 --requirement $<
	touch $@

# In an environment of their own, as their users have them.
$(VENV)/.clients: tests/clients/requirements.txt
	$(PYTHON) -m venv $(VENV)/clients
	$(VENV)/clients/bin/pip install --disable-pip-version-check --constraint constraints.txt --requirement $<
	touch $@

# The newest of each, since that is what their users have.
$(VENV)/.agents: | $(BIN)/python
	npm install --no-audit --no-fund --prefix $(VENV)/agents @anthropic-ai/claude-code @openai/codex
	touch $@

$(VENV)/.oldest-triton: | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --upgrade --target $(VENV)/oldest-triton 'triton==3.6.*'
	touch $@
