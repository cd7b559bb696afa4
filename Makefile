# Needs only Python 3.11+ and make. Everything is installed into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
LOWEST := $(VENV)/lowest
FOLDERS := broker cli client coordinator core gateway monitoring processes repository storage testing transport workers

# Tests and benchmarks start many processes, which should not each compile the source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest test-gpu chaos soak lint format bench bench-scaling bench-scheduling clean

demo: $(VENV)/.has-examples
	$(BIN)/python examples/embeddings/demo.py

# Tests spend much of their time waiting for leases and processes, so two cores have room for four.
test: $(VENV)/.has-examples $(VENV)/.has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

# The tests that lean most on other packages, with each at the oldest version that is allowed.
LOWEST_TESTS ?= tests/conformance tests/core/test_wire.py tests/transport \
	tests/repository/test_labels.py tests/repository/test_later_fields.py \
	tests/repository/test_loading.py tests/repository/test_migration_page.py \
	tests/gateway/test_grpc.py tests/gateway/test_http_framing.py \
	tests/gateway/test_http_connections.py \
	tests/cli/test_inspection.py tests/monitoring/test_text_format.py tests/workers/test_onnx.py
test-lowest: $(LOWEST)/.installed
	OPENBLAS_NUM_THREADS=1 $(LOWEST)/bin/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(LOWEST_TESTS) $(ARGS)

test-gpu:
	VENV=$(VENV) PYTHON=$(PYTHON) tests/gpu/run $(ARGS)

chaos: $(VENV)/.has-test
	cd tests && $(BIN)/python -m chaos $(ARGS)

soak: $(VENV)/.has-test
	cd tests && $(BIN)/python -m chaos.soak $(ARGS)

bench: $(VENV)/.has-bench $(VENV)/.has-generate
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

# uv can resolve to the lower bounds in pyproject.toml. The tests' own tools come second, and may
# be as new as those versions allow.
$(LOWEST)/.installed: UV = $(LOWEST)/bin/uv --quiet pip
$(LOWEST)/.installed: export VIRTUAL_ENV = $(abspath $(LOWEST))
$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(UV) compile --resolution lowest-direct --only-binary :all: --extra onnx --output-file $(LOWEST)/versions.txt pyproject.toml
	$(UV) install --constraints $(LOWEST)/versions.txt --editable '.[onnx]' --group test-lowest
	touch $@

# transformers needs an older tokenizers than the other examples, so it gets a folder of its own.
$(VENV)/.has-generate: $(VENV)/.has-test-torch
	$(BIN)/python -m pip install --quiet --upgrade --target $(VENV)/generate --group generate
	touch $@

$(VENV)/.has-%: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
