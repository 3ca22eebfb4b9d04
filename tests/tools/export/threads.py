"""Run as a script: calls one SavedModel from eight threads, with mixed shapes.

Prints the largest error, and the megabytes by which 3,200 calls grew the heap in use.
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

serve = (loaded := tf.saved_model.load(f"{sys.argv[1]}/model")).serve
row, outputs = np.load(f"{sys.argv[1]}/row.npz").values()


def call(seed):
    """Each row is a prefix of one sequence, so its outputs are a prefix of that one's."""
    rng = np.random.default_rng(seed)
    width = rng.integers(1, len(row))
    lengths = rng.integers(0, width + 1, rng.integers(1, 9), "int32")
    valid = (np.arange(width) < lengths[:, None])[..., None]
    y = serve(np.where(valid, row[:width], np.nan), lengths)
    return np.abs(y - np.where(valid, outputs[:width], 0)).max()


def in_use():
    """Unlike the resident memory, this does not depend on how the threads took turns."""
    mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]}
    )
    sizes = mallinfo().n
    return (sizes[4] + sizes[7]) / 2**20  # In mapped blocks, and in the arenas


with ThreadPoolExecutor(8) as pool:
    errors = list(pool.map(call, range(800)))  # These meet every kernel that is compiled.
    before = in_use()
    errors += pool.map(call, range(800, 4000))
    print(np.max(errors), in_use() - before)
