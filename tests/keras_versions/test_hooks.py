"""A hook acts only in the thread that set it, and leaves Keras as it was."""

from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
from helpers import host
from keras import ops
from keras.src.layers import layer as layer_module

from keras_varlen._keras import hooks

pytestmark = pytest.mark.portable


def test_hooks_are_unseen_by_other_threads_and_undone_after_an_error():
    x, layer = ops.ones((1, 2, 2)), keras.layers.ReLU()
    layer(x)

    def results():
        return [host(y).max() for y in (layer(x), ops.matmul(x, x), x @ x)]

    def negated(_, original, /, *args, **kwargs):
        return -original(*args, **kwargs)

    def state():
        return layer_module.warnings, vars(layer).get("call"), vars(type(x)).get("__matmul__")

    def fail():
        with (
            hooks.quiet_about_masks(),
            hooks.watching([layer], negated),
            hooks.multiplying(type(x), negated),
            ThreadPoolExecutor(1) as pool,
        ):
            assert results() == [-1, -2, -2]
            assert pool.submit(results).result() == [1, 2, 2]
            raise KeyError

    before = state()
    with pytest.raises(KeyError):
        fail()
    assert state() == before
    assert results() == [1, 2, 2]
