PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

# Build for the GPU that is here, and skip CUDA where there is none.
ifeq ($(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep '^[0-9]'),)
export SPARSECONV_CUDA ?= 0
else
export TORCH_CUDA_ARCH_LIST ?= native
endif

NATIVE := $(shell find src -name '*.[ch]pp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
FORMATTED := $(NATIVE) $(wildcard examples/cpp/*.cpp tests/deploy/fuzz/*.cpp tests/deploy/fuzz/*.h)

.PHONY: install demo test docs lint format clean

install: $(VENV)/installed

$(VENV)/installed: $(NATIVE) $(wildcard CMakeLists.txt src/*/CMakeLists.txt cmake/*) setup.py pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

$(VENV)/linters: pyproject.toml | $(VENV)/installed
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --group lint
	touch $@

$(VENV)/manual: pyproject.toml | $(VENV)/linters
	$(BIN)/pip install --quiet --group docs
	touch $@

demo: install
	$(BIN)/sparseconv demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

docs: $(VENV)/manual
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(VENV)/linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)

clean:
	rm -rf build *.egg-info sparseconv/backends/*.so sparseconv/backends/*.failed $(VENV)/installed
