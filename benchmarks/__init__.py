"""Benchmarks of keras_varlen against its peers. `docs/performance.md` has the method."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
