PYTHON ?= python3
VENV ?= .venv
# For example: make test PYTEST_ARGS="-m 'not rabbitmq'"
PYTEST_ARGS ?=
# For the demo, the benchmarks and the chaos run.
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: test quick corners bare matrix lint format servers demo bench chaos docs

# Four at a time even on two cores: the tests spend half of their time waiting.
test: lint servers
	$(BIN)/python -m pytest --numprocesses=4 --dist=worksteal $(PYTEST_ARGS)

# All that needs no server.
quick: lint
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal tests/unit $(PYTEST_ARGS)

# The oldest and the newest supported versions, against the built wheel.
corners: CORNERS = -e oldest,newest --discover $$($(BIN)/python -m tests.support.pythons 3.10 3.14)
corners: servers
	$(BIN)/tox run-parallel --notest --parallel-no-spinner $(CORNERS)
	$(BIN)/tox run --skip-pkg-install $(CORNERS)

# The built wheel with no extras, on RabbitMQ.
bare: servers
	$(BIN)/tox run -e bare

matrix: servers
	$(BIN)/tox run --discover $$($(BIN)/python -m tests.support.pythons 3.10 3.11 3.12 3.13 3.14) -- $(PYTEST_ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m mypy

format: $(VENV)/.dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

servers: $(VENV)/.dev-installed
	$(BIN)/python -m tests.support.install

demo: $(VENV)/.demo-installed
	$(BIN)/python examples/campaigns/demo.py $(ARGS)

bench: servers
	$(BIN)/python -m tools.benchmarks $(ARGS)

chaos: servers
	$(BIN)/python -m tools.chaos $(ARGS)

docs: $(VENV)/.docs-installed
	$(BIN)/python -m sphinx -W --keep-going docs docs/_build/html

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%-installed: setup.cfg $(wildcard requirements/*.txt) | $(BIN)/python
	@echo "Installing requirements/$*.txt into $(VENV)"
	$(INSTALL) --editable ".[redis,prometheus]" --requirement requirements/$*.txt
	@touch $@

.PHONY: upstream
upstream: servers $(VENV)/.upstream-installed
	$(BIN)/python -m tools.upstream $(ARGS)
