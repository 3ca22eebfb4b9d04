PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal
BENCH := $(BIN)/python -m benchmarks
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
	KERAS_BACKEND=jax $(PYTEST) -m "portable or jax"
	KERAS_BACKEND=torch $(PYTEST) -m "portable or torch"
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

bench: export KERAS_BACKEND = tensorflow
bench: .venv/bench
	$(BENCH).epochs --transformer
	$(BENCH).any_layer
	$(BENCH).epochs
	$(BENCH).layers --models LSTM GRU --chart docs/speed.png
	$(BENCH).layers --models "BiLSTM x2" --workloads text short full
	$(BENCH).layers --models LSTM --workloads "one row" other
	$(BENCH).overhead
	$(BENCH).serving --models LSTM
	KERAS_BACKEND=jax $(BENCH).any_layer --passes train --workloads text long full
	KERAS_BACKEND=jax $(BENCH).layers --models LSTM
	KERAS_BACKEND=torch $(BENCH).layers --models LSTM
	$(BENCH).labelling --rounds 15
	KERAS_BACKEND=jax $(BENCH).labelling --models CRF --rounds 15
	KERAS_BACKEND=torch $(BENCH).labelling --models CRF --rounds 15
	$(BENCH).decoder
	$(BENCH).scaling

bench-gpu: .venv/bench
	$(BIN)/python -m benchmarks.accelerator

bench-kernels: .venv/cuda
	$(BIN)/python -m benchmarks.kernel_counts

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each file marks that the extra of its name is installed. seqeval builds only in isolation.
.venv/demo .venv/test .venv/docs .venv/notebooks .venv/bench .venv/cuda: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --use-pep517 --editable ".[$(@F)]"
	touch $@

$(OLDEST): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ \
		tensorflow==$(OLDEST_TENSORFLOW) keras==$(OLDEST_KERAS)
