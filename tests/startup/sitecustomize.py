"""Runs at the start of each process that the tests start, and in `conftest.py`."""

import atexit
import gc

gc.set_threshold(50_000, 20, 100)  # Tracing makes millions of objects, few of which are garbage.
atexit.register(gc.freeze)  # Spares the last collections, which take seconds.
