PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q
BOTH_CORES := -n 2 --dist worksteal
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
BENCH := $(BIN)/python -m benchmarks
OLDEST_TENSORFLOW := 2.20.0
OLDEST_KERAS := 3.13.2
OLDEST := .venv/tensorflow-$(OLDEST_TENSORFLOW)-keras-$(OLDEST_KERAS)
ON_OLDEST := PYTHONPATH=$(CURDIR)/$(OLDEST) $(PYTEST) tests --versions=$(OLDEST_TENSORFLOW),$(OLDEST_KERAS)
# This keras-hub does not import on a later Keras.
HUB_VERSION := 0.32.0
HUB_KERAS := 3.15.1
HUB := .venv/keras-hub-$(HUB_VERSION)-keras-$(HUB_KERAS)
WITH_HUB := PYTHONPATH=$(CURDIR)/$(HUB)

# Without cached bytecode, each process that a test starts would spend 15 s compiling its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-tensorflow test-jax test-torch test-oldest test-hub soak lint docs notebooks bench bench-pretrained bench-gpu bench-kernels

demo: .venv/demo
	$(BIN)/python docs/quickstart.py

quick: lint
	KERAS_BACKEND=tensorflow $(PYTEST) $(BOTH_CORES) -m "not slow"

# The shorter jobs take turns beside the longest, so that no core idles.
test: | $(BIN)/python
	$(MAKE) --jobs=2 .venv/test $(OLDEST) $(HUB)
	$(MAKE) --jobs=2 --output-sync test-tensorflow lint docs test-jax test-hub test-oldest test-torch

test-tensorflow: .venv/test
	KERAS_BACKEND=tensorflow $(PYTEST) $(BOTH_CORES)

# Each rerun has one process, so that all its tests share their compiles.
test-jax test-torch: test-%: .venv/test
	KERAS_BACKEND=$* $(PYTEST) -m "portable or $*"

test-oldest: .venv/test $(OLDEST)
	KERAS_BACKEND=tensorflow $(ON_OLDEST) -m oldest
	KERAS_BACKEND=torch $(ON_OLDEST) -m "oldest and (portable or torch)"

test-hub: .venv/test $(HUB)
	KERAS_BACKEND=tensorflow $(WITH_HUB) $(PYTEST) tests/hub/test_*.py
	KERAS_BACKEND=jax $(WITH_HUB) $(PYTEST) tests/hub/test_*.py -m jax
	KERAS_BACKEND=torch $(WITH_HUB) $(PYTEST) tests/hub/test_*.py -m torch

MINUTES ?= 20
SEED ?= 1
soak: .venv/test
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m tests.life.soak --minutes $(MINUTES) --seed $(SEED)

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/docs
	$(BIN)/mkdocs build

notebooks: .venv/notebooks $(HUB)
	$(BIN)/python notebooks/run.py $(filter-out %_pretrained.ipynb,$(wildcard notebooks/*.ipynb))
	$(WITH_HUB) $(BIN)/python notebooks/run.py notebooks/*_pretrained.ipynb

bench: export KERAS_BACKEND = tensorflow
bench: .venv/bench
	$(BENCH).epochs
	KERAS_BACKEND=jax $(BENCH).epochs
	KERAS_BACKEND=jax $(BENCH).epochs --tasks "Transformer tagger" --rows 4000
	$(BENCH).layers --models LSTM --chart docs/speed.png
	$(BENCH).layers --models GRU "BiLSTM x2" --workloads text
	$(BENCH).layers --models LSTM --workloads uniform "32 units" "one row"
	KERAS_BACKEND=jax $(BENCH).layers --models LSTM --workloads text full
	KERAS_BACKEND=torch $(BENCH).layers --models LSTM --workloads text full
	$(BENCH).any_layer --workloads text full
	$(BENCH).resets
	KERAS_BACKEND=jax $(BENCH).resets
	$(BENCH).labelling --workloads text
	$(BENCH).labelling --models CTC --workloads speech --classes 29 1000
	$(BENCH).serving --models LSTM --workloads text "one row"
	$(BENCH).overhead
	$(BENCH).streaming
	$(BENCH).chunks
	$(MAKE) bench-pretrained

bench-pretrained: .venv/peers $(HUB)
	$(WITH_HUB) $(BENCH).pretrained $(ARGS)

bench-gpu: .venv/bench
	$(BIN)/python -m benchmarks.accelerator

bench-kernels: .venv/cuda
	$(BIN)/python -m benchmarks.kernel_counts

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each file marks that the extra of its name is installed. seqeval builds only in isolation.
.venv/demo .venv/test .venv/docs .venv/notebooks .venv/bench .venv/peers .venv/cuda: pyproject.toml | $(BIN)/python
	$(INSTALL) --use-pep517 --editable ".[$(@F)]"
	touch $@ $(INCLUDED)

.venv/test: INCLUDED := .venv/demo .venv/docs .venv/notebooks .venv/bench

$(OLDEST): | $(BIN)/python
	$(INSTALL) --no-deps --target $@ \
		tensorflow==$(OLDEST_TENSORFLOW) keras==$(OLDEST_KERAS)

$(HUB): | $(BIN)/python
	$(INSTALL) --no-deps --target $@ keras-hub==$(HUB_VERSION) keras==$(HUB_KERAS)
