# Needs Python 3.11+ and make. Everything else is installed into .venv.
PYTHON ?= python3
BIN := .venv/bin
UV := uv==0.13.15
EXTRAS := cpu jax tpu-compiler openvino ray s3 gcs hdfs loadgen

.PHONY: install demo test lint benchmark pins

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tensorlift needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(UV)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.txt -e .
	$(BIN)/python -m compileall -q src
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

benchmark: install
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/lowering.py
	$(BIN)/python benchmarks/engines.py
	$(BIN)/python benchmarks/concurrency.py
	$(BIN)/python benchmarks/checkpoints.py

pins:
	$(BIN)/uv pip compile --quiet pyproject.toml --universal --python-version 3.11 --no-header --no-annotate \
		$(addprefix --extra ,$(EXTRAS)) --group dev --group demo --group peers -o requirements.txt
