PYTHON ?= python3
NEWEST_PYTHON ?= 3.15
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find kernels -type f)
CXX_FILES := $(shell find kernels tests -name '*.h' -o -name '*.cpp')

.PHONY: serve test soak lint format test-cluster test-emulated test-sanitized test-install \
	test-models test-versions clean

# For example: make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 8080"
serve: .venv/installed
	$(BIN)/paceline serve $(ARGS)

test: .venv/installed .venv/installed-dev
	$(BIN)/pytest $(ARGS)

# On Linux, with unshare and iproute2: Ray runs in a network namespace that has only loopback.
test-cluster: .venv/installed .venv/installed-dev
	$(BIN)/pytest tests/cluster/on_ray $(ARGS)

# Downloads 10 GB, and needs 16 GB of memory.
test-models: .venv/installed .venv/installed-dev
	$(BIN)/pytest -s tests/models/real_weights.py $(ARGS)

# 15 minutes, on an idle machine. ARGS=--short takes under one.
soak: .venv/installed .venv/installed-dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: .venv/installed .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Paceline needs Python 3.11 or later: try make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	@echo "Installing Paceline and compiling its kernels, which takes a minute or two"
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --group dev
	@touch $@

# $(call check,NAME,CMAKE OPTIONS) builds tests/kernels/check.cpp as build/NAME/check.
check = $(BIN)/cmake -S tests/kernels -B build/$(1) --log-level=ERROR -DPACELINE_STRICT=ON $(2) \
	>/dev/null && $(BIN)/cmake --build build/$(1) --parallel 2 -- --quiet >/dev/null

# On x86-64, with Debian's libsimde-dev, qemu-user and g++-aarch64-linux-gnu.
test-emulated: .venv/installed-dev
	$(call check,simde,-DCMAKE_BUILD_TYPE=Release -DPACELINE_SIMDE=ON)
	build/simde/check
	$(call check,x86,-DCMAKE_BUILD_TYPE=Release)
	qemu-x86_64 -cpu Nehalem build/x86/check
	$(call check,arm,-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_EXE_LINKER_FLAGS=-static)
	qemu-aarch64 -cpu max build/arm/check
	qemu-aarch64 -cpu cortex-a53 build/arm/check

test-sanitized: .venv/installed-dev
	$(call check,address,-DCMAKE_CXX_FLAGS='-O1 -fsanitize=address -fsanitize=undefined \
		-fno-sanitize-recover=all')
	build/address/check
	$(call check,thread,-DCMAKE_CXX_FLAGS='-O1 -fsanitize=thread')
	setarch -R build/thread/check

test-install: .venv/installed-dev
	tests/install.sh

# NEWEST_PYTHON is a path, or a version, which uv downloads if it is not on the PATH.
test-versions: .venv/installed .venv/installed-dev
	tests/versions.sh $(NEWEST_PYTHON)

clean:
	rm -rf .venv build dist
