"""A size past its limit is refused at once, and the manual states each limit."""

import contextlib
import re
import resource
from pathlib import Path

import numpy as np
import pytest

import keras_varlen as kv
from keras_varlen._core import limits


@contextlib.contextmanager
def capped_memory(more=2**30):
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_the_cap_holds():
    with capped_memory(), pytest.raises(MemoryError):
        np.ones(2**31, "int8")


@pytest.mark.tensorflow
def test_sizes_past_a_limit():
    import keras
    import tensorflow as tf

    rows, state = tf.data.Dataset.range(1, 3).map(tf.range), np.zeros((1, 2), "float32")
    parts = keras.layers.Embedding(3, 2), keras.layers.GRUCell(2), keras.layers.Dense(3)
    decoder = kv.decoding.Decoder(*parts, start_id=0, end_id=1)
    search = {"decoder": decoder, "initial_state": [state]}
    calls = [
        lambda: kv.decoding.greedy(**search, max_length=10**12),
        lambda: kv.decoding.beam_search(**search, max_length=5, beam_width=10**9),
        lambda: kv.decoding.beam_search(**search, max_length=10**6, beam_width=10**4),
        lambda: kv.decoding.ctc_beam_search(np.zeros((1, 2, 3)), beam_width=10**9),
        lambda: kv.data.bucket(rows, boundaries=[10**10]),
        lambda: kv.data.bucket(rows, buffer_size=10**12),
        lambda: kv.data.Batches([[1]], max_tokens=10**30),
        lambda: kv.data.Batches([[1]], batch_size=10**10, fill=True),
        lambda: kv.data.Batches([[1]], lengths=[2**30]),
        lambda: kv.ops.length_to_mask([1, 2], 2**32 + 3),
        lambda: kv.layers.Pad(max_length=10**10),
    ]
    for call in calls:
        with capped_memory(), pytest.raises(ValueError, match="has a limit of"):
            call()


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    stated = {
        name: int(limit.replace(",", ""))
        for names, limit in re.findall(r"^\| (`.*`) \| ([\d,]+) \|$", page, re.M)
        for name in re.findall(r"`(\w+)`", names)
    }
    assert stated == limits.BY_ARGUMENT
    assert f"| {limits.DECODED_STEPS:,} |" in page
