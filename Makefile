# Needs Python 3.11+ and make. Everything else is installed into .venv, or .venv-oldest.
PYTHON ?= python3
BIN := .venv/bin
UV := uv==0.13.15
EXTRAS := cpu jax tpu-compiler openvino ray s3 gcs hdfs loadgen
OLDEST_TENSORFLOW := 2.20
PIN := $(BIN)/uv pip compile --quiet pyproject.toml --universal --python-version 3.11 --no-header --no-annotate \
	$(addprefix --extra ,$(EXTRAS)) --group dev --group demo --group peers

.PHONY: install demo test test-oldest lint benchmark pins

install: .venv/.installed

.venv/.installed: requirements.txt
.venv-oldest/.installed: requirements-oldest.txt
.venv/.installed .venv-oldest/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tensorlift needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(UV)
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --compile-bytecode -r $(filter %.txt,$^) -e .
	$(@D)/bin/python -m compileall -q src
	@touch $@

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/pytest -n 2

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest -n 2

benchmark: install
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/lowering.py
	$(BIN)/python benchmarks/engines.py
	$(BIN)/python benchmarks/concurrency.py
	$(BIN)/python benchmarks/checkpoints.py

pins:
	$(PIN) -o requirements.txt
	printf '%s==$(OLDEST_TENSORFLOW).*\n' tensorflow tensorflow-cpu | $(PIN) --constraints - -o requirements-oldest.txt
