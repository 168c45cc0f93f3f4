PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
SIMULATED_GPU := -p tests.simulated_gpu.plugin
# ARGS may select no test that is marked gpu, and pytest then exits with 5.
OR_NONE_SELECTED := $(if $(ARGS),|| test $$? = 5)

# The install compiles only what is imported, so Python must be free to keep the rest as it meets it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo digits moving test test-all test-versions lint reference install

demo: install
	$(BIN)/zlaunch train configs/demo.yaml --restart

digits: install
	$(BIN)/python examples/digits/run.py

moving: install
	$(BIN)/python examples/moving/run.py

test: install
	$(PYTEST) $(ARGS)
	$(PYTEST) $(SIMULATED_GPU) $(ARGS) $(OR_NONE_SELECTED)

test-all: install
	$(PYTEST) --sweeps --all-architectures $(ARGS)
	$(PYTEST) $(SIMULATED_GPU) --sweeps $(ARGS) $(OR_NONE_SELECTED)

test-versions:
	$(PYTHON) tests/versions/run.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

reference: install
	$(BIN)/python -m zlaunch.spec.reference docs/spec.md

install: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	TRANSFORMERS_VERBOSITY=error $(BIN)/python -c "import tests.support.warm" > /dev/null
	touch $@
