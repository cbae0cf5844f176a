# make demo | test | bench | lint | check-install
#
# Each target sets up .venv and compiles the extension when it has to.
#   ARGS="..."      arguments for the demo, pytest or the benchmark: make demo ARGS="--images ~/Pictures"
#   PYTHON=python   use that environment as it is, after `pip install -e ".[dev]"` in it

VENV ?= .venv
PIP ?= $(VENV)/bin/python -m pip
CUDA_EXTRA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo ,cuda13)
# Each architecture takes minutes, so compile for the GPUs that are here. The PTX of 100 serves any later one.
ARCHITECTURES := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| awk '$$1 + 0 >= 7.5 && $$1 + 0 < 10 { print 10 * $$1 "-real" } $$1 + 0 >= 10 { print 100 }' | sort -u | paste -sd';')
export CMAKE_ARGS ?= -DCMAKE_CUDA_ARCHITECTURES=$(or $(ARCHITECTURES),90-real)
NATIVE := $(shell find cpp -type f)

ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV)/bin/python
SETUP := $(VENV)/installed
endif

.PHONY: demo test bench lint check-install

demo: $(SETUP)
	$(PYTHON) -m examples.demo $(ARGS)

test: $(SETUP)
	$(PYTHON) -m pytest -n logical --dist worksteal --maxprocesses 8 $(ARGS)

bench: $(SETUP)
	$(PYTHON) -m benchmarks $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -c "import clang_format; clang_format.clang_format()" --dry-run --Werror $(NATIVE) tests/*.cu

check-install:
	.ci/check-install $(ARGS)

# Editable, because the checkout would hide an ordinary installation, and the extension with it.
$(VENV)/installed: pyproject.toml CMakeLists.txt $(NATIVE)
	python3 -m venv $(VENV)
	@echo "Installing. On Linux this downloads the CUDA compiler and compiles for a few minutes."
	$(PIP) install --editable ".[dev$(CUDA_EXTRA)]"
	touch $@
