PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal
OLDEST_KERAS := 3.15.1

.PHONY: demo test lint docs notebooks bench bench-gpu

demo: .venv/demo
	$(BIN)/python docs/quickstart.py

test: lint docs .venv/keras-$(OLDEST_KERAS)
	KERAS_BACKEND=tensorflow $(PYTEST)
	KERAS_BACKEND=jax $(PYTEST) -m "portable or fused"
	KERAS_BACKEND=torch $(PYTEST) -m portable
	KERAS_BACKEND=tensorflow PYTHONPATH=$(CURDIR)/.venv/keras-$(OLDEST_KERAS) \
		$(PYTEST) tests -m oldest --keras-version=$(OLDEST_KERAS)

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/docs
	$(BIN)/mkdocs build

notebooks: .venv/notebooks
	$(BIN)/python notebooks/run.py notebooks/*.ipynb

bench: .venv/bench
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.epochs
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.layers --chart docs/speed.png
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.layers --models LSTM --workloads other
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.scaling
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.overhead
	KERAS_BACKEND=jax $(BIN)/python -m benchmarks.layers

bench-gpu: .venv/bench
	$(BIN)/python -m benchmarks.accelerator

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each file marks that the extra of its name is installed.
.venv/demo .venv/test .venv/docs .venv/notebooks .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@

.venv/keras-$(OLDEST_KERAS): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ keras==$(OLDEST_KERAS)
