"""Benchmarks of keras_varlen against its peers. `docs/performance.md` has the method."""

import logging
import os
import warnings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
logging.getLogger("tensorflow").addFilter(lambda record: "retracing" not in record.getMessage())
# Stock layers are handed their masks explicitly, so it does not matter that they drop them.
warnings.filterwarnings("ignore", message=".*does not support masking.*")
