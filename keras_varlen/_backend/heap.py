"""Undoes what feeding a `PyDataset` does to the allocator on TensorFlow."""

import ctypes
import functools
import os
import platform

from keras_varlen._backend import NAME

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST = 32 * 2**20  # The most that glibc would choose by itself


def may_tune() -> bool:
    """Whether this backend needs it, and the user has neither refused it nor tuned glibc."""
    return (
        NAME == "tensorflow"
        and os.environ.get("KERAS_VARLEN_TUNE_MALLOC") != "0"
        and not any(name.startswith("MALLOC_") for name in os.environ)
        and "glibc.malloc." not in os.environ.get("GLIBC_TUNABLES", "")
    )


def keep_freed_memory() -> None:
    """Lets glibc reuse the memory of tensors, as it does by default, in the whole process.

    TensorFlow's generator datasets make it return all above 128 kB to the system. Each
    step then faults its tensors in anew, which can double its time.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
