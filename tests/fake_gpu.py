"""Makes a CPU pass for a GPU, with a stand-in for cuDNN that refuses what cuDNN refuses.

The stand-ins read their weights from cuDNN's flat layout, as its documentation gives it,
and leave rubbish in padded outputs. Where JAX has a GPU, the real cuDNN runs instead.
"""

import contextlib
from unittest import mock

import keras

from keras_varlen._engine.labelling import alignments
from keras_varlen._engine.recurrent.fused import rows

RUBBISH = 777.0
GROUP = 2  # Short groups of steps compile sooner, and give a short row several.


@contextlib.contextmanager
def fake_gpu(group=GROUP):
    """Yields a list that gains an entry for each call, or trace, of cuDNN."""
    calls = []
    patches = {"tensorflow": _on_tensorflow, "jax": _on_jax}[keras.backend.backend()](calls)
    sizes = [(rows, "_GROUP", group), (alignments, "_UNROLLED", group)] if group else []
    with contextlib.ExitStack() as stack:
        for owner, name, value in (*patches, *sizes):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield calls


def _on_tensorflow(calls):
    import tensorflow as tf
    from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

    def devices(device_type=None):
        found = [tf.config.PhysicalDevice(f"/device:{kind}:0", kind) for kind in ("CPU", "GPU")]
        return [device for device in found if device_type in (None, device.device_type)]

    def cudnn(input, input_h, input_c, params, is_training, rnn_mode, sequence_lengths, time_major):
        calls.append(rnn_mode)
        assert not time_major
        assert not GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()), "No XLA kernel"
        tf.debugging.assert_positive([tf.size(input), tf.reduce_min(sequence_lengths)])
        features, units, gates = input.shape[2], input_h.shape[2], 4 if rnn_mode == "lstm" else 3
        sizes = [gates * units * n for n in (features, units, 1, 1)]
        w, r, w_bias, r_bias = tf.split(params, sizes)
        w, r = tf.reshape(w, (-1, features)), tf.reshape(r, (-1, units))

        def step(carry, item):
            (_, h, c), (x, t) = carry, item
            wx = tf.split(tf.matmul(x, w, transpose_b=True) + w_bias, gates, 1)
            rh = tf.split(tf.matmul(h, r, transpose_b=True) + r_bias, gates, 1)
            first, second = tf.sigmoid(wx[0] + rh[0]), tf.sigmoid(wx[1] + rh[1])
            if rnn_mode == "lstm":
                new_c = second * c + first * tf.tanh(wx[2] + rh[2])
                new_h = tf.sigmoid(wx[3] + rh[3]) * tf.tanh(new_c)
            else:  # The reset gate comes first.
                new_c, new_h = c, (1 - second) * tf.tanh(wx[2] + first * rh[2]) + second * h
            on = (t < sequence_lengths)[:, None]
            return tf.where(on, new_h, RUBBISH), tf.where(on, new_h, h), tf.where(on, new_c, c)

        h = input_h[:, 0]
        start = h, h, input_c[:, 0] if rnn_mode == "lstm" else h
        steps = tf.transpose(input, (1, 0, 2)), tf.range(tf.shape(input)[1])
        y, h, c = tf.scan(step, steps, start)
        return tf.transpose(y, (1, 0, 2)), h[-1][:, None], c[-1][:, None], None, None

    listings = "list_logical_devices", "list_physical_devices", "get_visible_devices"
    return [
        *((tf.config, name, devices) for name in listings),
        (tf.raw_ops, "CudnnRNNV3", cudnn),
        (tf.test, "is_built_with_gpu_support", lambda: True),
        (tf.sysconfig, "get_build_info", lambda: {"is_cuda_build": True, "is_rocm_build": False}),
    ]


def _on_jax(calls):
    import jax
    import jax.numpy as jnp
    from jax.experimental import rnn

    def stand_in(x, h, c, weights, lengths, *, input_size, hidden_size, num_layers, **options):
        assert x.size
        assert x.dtype == "float32"
        sizes = input_size, hidden_size, num_layers
        parts = rnn.unpack_lstm_weights(weights, *sizes, options["bidirectional"])
        y, h, c = rnn.lstm_ref(x, h, c, *parts, lengths, *sizes, **options)
        y = jnp.where((jnp.arange(x.shape[1]) < lengths[:, None])[..., None], y, RUBBISH)
        return jax.tree.map(lambda r: r + jnp.where(lengths.min() > 0, 0, jnp.nan), (y, h, c))

    kernel = rnn.lstm if jax.devices()[0].platform == "gpu" else stand_in

    def lstm(*args, **options):
        calls.append("lstm")
        return kernel(*args, **options)

    return [(jax, "default_backend", lambda: "gpu"), (rnn, "lstm", lstm)]
