PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal
OLDEST_TENSORFLOW := 2.20.0
OLDEST_KERAS := 3.13.2
OLDEST := .venv/tensorflow-$(OLDEST_TENSORFLOW)-keras-$(OLDEST_KERAS)

.PHONY: demo quick test lint docs notebooks bench bench-gpu bench-kernels

demo: .venv/demo
	$(BIN)/python docs/quickstart.py

quick: lint
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not slow"

test: lint docs $(OLDEST)
	KERAS_BACKEND=tensorflow $(PYTEST)
	KERAS_BACKEND=jax $(PYTEST) -m "portable or fused"
	KERAS_BACKEND=torch $(PYTEST) -m portable
	KERAS_BACKEND=tensorflow PYTHONPATH=$(CURDIR)/$(OLDEST) \
		$(PYTEST) tests -m oldest --versions=$(OLDEST_TENSORFLOW),$(OLDEST_KERAS)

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
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.epochs --transformer
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.any_layer
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.decoder
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.layers --chart docs/speed.png
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.layers --models LSTM --workloads other
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.scaling
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.overhead
	KERAS_BACKEND=tensorflow $(BIN)/python -m benchmarks.serving
	KERAS_BACKEND=jax $(BIN)/python -m benchmarks.layers
	KERAS_BACKEND=jax $(BIN)/python -m benchmarks.any_layer --passes train --workloads text long full
	KERAS_BACKEND=torch $(BIN)/python -m benchmarks.layers --models LSTM GRU

bench-gpu: .venv/bench
	$(BIN)/python -m benchmarks.accelerator

bench-kernels: .venv/cuda
	$(BIN)/python -m benchmarks.kernel_counts

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each file marks that the extra of its name is installed.
.venv/demo .venv/test .venv/docs .venv/notebooks .venv/bench .venv/cuda: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@

$(OLDEST): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ \
		tensorflow==$(OLDEST_TENSORFLOW) keras==$(OLDEST_KERAS)
