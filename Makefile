# Needs only Python 3.11+ and make. Everything is installed into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
FOLDERS := broker cli client coordinator core gateway monitoring processes repository testing transport workers

# Tests and benchmarks start many processes, which should not each compile the source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu chaos soak lint format bench bench-scaling bench-scheduling clean

demo: $(VENV)/.has-examples
	$(BIN)/python examples/embeddings/demo.py

# Tests spend much of their time waiting for leases and processes, so two cores have room for four.
test: $(VENV)/.has-examples $(VENV)/.has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-gpu:
	VENV=$(VENV) PYTHON=$(PYTHON) tests/gpu/run $(ARGS)

chaos: $(VENV)/.has-test
	cd tests && $(BIN)/python -m chaos $(ARGS)

soak: $(VENV)/.has-test
	cd tests && $(BIN)/python -m chaos.soak $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

bench-scaling: $(VENV)/.has-bench
	$(BIN)/python benchmarks/scaling.py $(ARGS)

bench-scheduling: $(VENV)/.has-bench
	$(BIN)/python benchmarks/scheduling.py $(ARGS)

# mypy and import-linter need the folders laid out as they are installed.
lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint/batchline
	cp -R batchline/*.py batchline/py.typed $(FOLDERS) build/lint/batchline
	rm -r build/lint/batchline/cli/starter
	cd build/lint && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache --strict -p batchline
	cd build/lint && $(BIN)/lint-imports --config ../../pyproject.toml --no-cache

format: $(VENV)/.has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) build dist *.egg-info .*_cache .hypothesis

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable '.[onnx]'
	touch $@

$(VENV)/.has-%: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
