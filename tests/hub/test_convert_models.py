"""Small random models of keras-hub with two sides, or with an odd config, convert and predict."""

import sys

import numpy as np
import pytest
from helpers import assert_close, host, marked, randomize, run_python
from keras import tree
from keras_hub import models

import keras_varlen as kv
from keras_varlen.layers._wrapper import unpadded_layers

ROWS = [np.random.default_rng(n).integers(1, 20, n) for n in (7, 2, 5)]
SIZES = {"vocabulary_size": 20, "hidden_dim": 16, "intermediate_dim": 32, "num_heads": 2}
BACKBONES = {
    "BART": lambda: models.BartBackbone(**SIZES, num_layers=1, max_sequence_length=24),
    "GPT-NeoX": lambda: models.GPTNeoXBackbone(**SIZES, num_layers=1, max_sequence_length=24),
    "T5": lambda: models.T5Backbone(**SIZES, num_layers=1, key_value_dim=8),
}


@pytest.mark.parametrize("name", marked(BACKBONES, torch=["BART"], jax=["GPT-NeoX"]))
def test_a_copy_predicts_as_the_rows_alone(name):
    randomize(model := BACKBONES[name](), 0.2)
    data = {key: ROWS[:: -1 if "decoder" in key else 1] for key in model.input if "ids" in key}
    found = kv.predict(copy := kv.convert(model), data, verbose=0)
    assert not unpadded_layers(copy)
    for row in range(len(ROWS)):
        x = {key: rows[row][None] for key, rows in data.items()}
        x |= {key.replace("token_ids", "padding_mask"): np.ones_like(x[key]) for key in data}
        expected = tree.map_structure(lambda y: y[0], host(model(x)))
        own = {key: y[row] for key, y in found.items()} if isinstance(found, dict) else found[row]
        assert_close(own, expected, 1e-4)


DEBERTA = """
import resource
import keras_hub, numpy as np, keras_varlen as kv

model = keras_hub.models.DebertaV3Backbone(20, 1, 2, 16, 32, max_sequence_length=24, bucket_size=8)
model({name: np.ones((1, 5), "int32") for name in model.input})
held = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (held + 3 * 2**30,) * 2)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
kv.convert(model)
print("Added", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024, "MB")
"""


@pytest.mark.torch
@pytest.mark.skipif(sys.platform != "linux", reason="It reads and limits memory as Linux does.")
def test_converting_deberta_adds_little_memory():
    assert int(run_python("-c", DEBERTA).split()[-2]) < 500
