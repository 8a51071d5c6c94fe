PYTHON ?= python3
DBT_VERSION ?= 1.11
VENV := .venv$(if $(filter 1.11,$(DBT_VERSION)),,-$(DBT_VERSION))
TESTS ?=
QUICK := -m "not thorough"

BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps
# DBT_VERSION=lowest has the oldest version that pyproject.toml allows of every dependency, dbt included.
LOCKS := $(if $(filter lowest,$(DBT_VERSION)),requirements/lowest.txt,requirements/dev.txt cloudrun/image/dbt-$(DBT_VERSION).txt)
TYPED := runner requirements cloudrun/image $(wildcard scripts benchmarks)

.PHONY: demo test lint lock venv airflow lint-airflow

demo: venv
	$(BIN)/python scripts/demo.py

test: venv
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(or $(TESTS),$(QUICK))

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(TYPED)
	$(BIN)/lint-imports

# Airflow 3 and 2.10, each in an environment of its own. `make -j2 airflow` runs them side by side.
airflow: airflow-3 airflow-2 lint-airflow

airflow-%: venv .venv-airflow-%/.airflow
	DBT_RUNNER_PYTHON=$(abspath $(BIN))/python .venv-airflow-$*/bin/python -m pytest \
	  -o cache_dir=.venv-airflow-$*/pytest tests/slow/airflow $(TESTS)

lint-airflow: .venv-airflow-3/.airflow
	.venv-airflow-3/bin/mypy --cache-dir .venv-airflow-3/mypy cloudrun/airflow

# `make lock UPGRADE=1` takes the newest versions.
lock: $(VENV)/.installer
	$(BIN)/python requirements/lock.py $(if $(UPGRADE),--upgrade)

venv: $(VENV)/.installed

$(VENV)/.installer: requirements/installer.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
	  || { echo 'Python 3.11 or newer is needed. Name one: make PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --require-hashes -r $<
	@touch $@

$(VENV)/.installed: $(VENV)/.installer pyproject.toml $(LOCKS) $(wildcard cloudrun/image/*.txt)
	$(INSTALL) --require-hashes --compile-bytecode $(addprefix -r ,$(LOCKS))
	$(INSTALL) --no-build-isolation --editable .
	@touch $@

.PRECIOUS: .venv-airflow-%/.airflow
.venv-airflow-%/.airflow: requirements/airflow-%.txt | $(VENV)/.installer
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --no-deps --require-hashes -r $<
	@touch $@
