"""The gradient of the loop in `SkipPadding` and `Unpadded`, in TensorFlow's graphs."""

import functools

import keras
import pytest
from helpers import assert_close, sequences
from keras import ops

import keras_varlen as kv
from keras_varlen._engine.grouping import cost

pytestmark = pytest.mark.tensorflow
ROWS = sequences([3, 12, 1, 7, 2])


@pytest.fixture
def tf(monkeypatch):
    import tensorflow

    monkeypatch.setattr(cost, "overhead", lambda *_: 3)  # So that there are several groups
    return tensorflow


@pytest.mark.parametrize("tapes_inside", [0, 1, 2])
def test_second_derivatives_equal_those_of_the_rows_alone(tf, tapes_inside):
    def derivative(function):
        def taped(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                total = ops.sum(function(x) ** 2)
            return tape.gradient(total, x)

        return taped

    layer = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(3, "tanh")])
    x, lengths = kv.pad(ROWS)
    function = functools.partial(kv.layers.SkipPadding(layer), valid_length=lengths)
    steps = [derivative, derivative]
    steps.insert(tapes_inside, functools.partial(tf.function, autograph=False))
    for step in steps:
        function = step(function)
    alone = [derivative(derivative(layer))(tf.constant(row[None]))[0].numpy() for row in ROWS]
    assert_close(function(tf.constant(x)), kv.pad(alone)[0], 1e-4)


@pytest.mark.parametrize("wrap", [kv.layers.SkipPadding, kv.layers.Unpadded])
def test_a_variable_that_keras_does_not_know_has_its_gradient(tf, wrap):
    scale = tf.Variable(2.0)
    wrapper = wrap(keras.layers.Lambda(lambda x: x * scale, output_shape=lambda shape: shape))
    x, lengths = kv.pad(ROWS)
    gradient = tf.function(lambda x: tf.gradients(wrapper(x, valid_length=lengths), scale)[0])
    assert_close(gradient(x), x.sum(), 1e-4)


@pytest.mark.slow
def test_a_deep_body_adds_few_lists_to_its_loop(tf):
    def carried(depth):
        layer = keras.Sequential([keras.layers.Dense(3, "tanh") for _ in range(depth)])
        skip, (x, lengths) = kv.layers.SkipPadding(layer), kv.pad(ROWS)
        skip(x, valid_length=lengths)
        gradient = tf.function(lambda x: tf.gradients(skip(x, valid_length=lengths), x)[0])
        alone = tf.function(lambda x: tf.gradients(layer(x), x)[0], reduce_retracing=True)
        assert_close(gradient(x), kv.pad([alone(row[None])[0].numpy() for row in ROWS])[0], 1e-4)
        operations = gradient.get_concrete_function(x).graph.get_operations()
        return sum(op.type == "EmptyTensorList" for op in operations)

    assert carried(14) - carried(1) < 8  # TensorFlow would add several for each layer.
