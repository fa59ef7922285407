# Each target installs what it needs first, and again whenever pyproject.toml changes.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# PyTorch pins its own Triton, so the benchmark cannot share the tests' environment.
BENCH_VENV := .venv-bench
# The client libraries need PyTorch too, and an older transformers than the benchmark has.
CLIENTS_VENV := .venv-clients

export ORT_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test test-targets test-clients test-floors lint format bench clean

demo: $(VENV)/installed-core
	$(BIN)/python examples/digits/demo.py

test: $(VENV)/installed-test
	$(BIN)/pytest --numprocesses auto $(ARGS)

test-clients: $(CLIENTS_VENV)/installed
	$(CLIENTS_VENV)/bin/pytest tests/clients $(ARGS)

# AVX-512 under Bochs, ARM under qemu, and the C export under sanitizers. See docs/targets.md.
test-targets: $(VENV)/installed-test build/aarch64/installed
	$(BIN)/pytest --numprocesses auto tests/targets $(ARGS)

# The tests again, with the oldest release that pyproject.toml allows of each dependency.
test-floors:
	$(PYTHON) -m venv build/floors
	$(PYTHON) .ci/floors.py > build/floors/requirements.txt
	build/floors/bin/pip install --quiet --editable . --requirement build/floors/requirements.txt
	build/floors/bin/pytest --numprocesses auto --ignore tests/serve/test_ray.py \
		--ignore tests/generation $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(BENCH_VENV)/installed
	$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) $(BENCH_VENV) $(CLIENTS_VENV) build dist

$(VENV)/pyvenv.cfg $(BENCH_VENV)/pyvenv.cfg $(CLIENTS_VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(VENV)/installed-core: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-test $(VENV)/installed-dev: $(VENV)/installed-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

build/aarch64/installed: pyproject.toml tests/targets/install_aarch64.sh | $(VENV)/installed-test
	tests/targets/install_aarch64.sh $(@D) $(BIN)/python
	touch $@

# --no-deps keeps openvino-telemetry out.
$(BENCH_VENV)/installed: pyproject.toml | $(BENCH_VENV)/pyvenv.cfg
	$(BENCH_VENV)/bin/pip install --quiet --editable '.[bench,cuda]'
	$(BENCH_VENV)/bin/pip install --quiet --no-deps openvino
	touch $@

$(CLIENTS_VENV)/installed: pyproject.toml | $(CLIENTS_VENV)/pyvenv.cfg
	$(CLIENTS_VENV)/bin/pip install --quiet torch==2.13.0 --editable '.[clients]'
	touch $@
