PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-all lint test-gpu test-spills test-mlir test-models test-install test-arm spec bench

run: .venv/has-runtime
	$(BIN)/mlgraph run examples/policy.mlg --steps 200

test: .venv/has-dev
	$(BIN)/pytest -q -n auto --dist worksteal

test-all: .venv/has-dev
	$(BIN)/pytest -q -n auto --dist worksteal --all

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-gpu: .venv/has-dev .venv/has-bench
	$(BIN)/python benchmarks/on_gpu.py

test-spills: .venv/has-dev
	$(BIN)/pytest -q -n auto -m slow tests/gpu/test_spills.py

test-mlir: .venv/has-dev
	$(BIN)/pip install -q iree-base-compiler
	$(BIN)/pytest -q -m slow tests/embedding/test_real_mlir.py

test-models: .venv/has-dev .venv/has-models
	$(BIN)/pip install -q torch transformers
	$(BIN)/pytest -q -s -m slow tests/language_models

test-install: .venv/has-dev
	$(BIN)/pytest -q -m slow tests/embedding/test_packaging.py

# Needs clang, and Debian's gcc-aarch64-linux-gnu and qemu-user or their like.
test-arm: .venv/has-dev
	$(BIN)/pytest -q -m slow -k qemu tests/standalone

spec: .venv/has-dev
	$(BIN)/python tools/write_spec.py

bench: .venv/has-bench
	$(BIN)/python benchmarks/report.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
