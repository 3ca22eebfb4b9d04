"""Spectrograms against stock Keras on each row alone, and exported."""

import keras
import numpy as np
import pytest
from helpers import assert_close, host, mask_of
from keras import ops

import keras_varlen as kv
from keras_varlen import layers
from keras_varlen._backend import native
from tests.layers.test_window_layers import MASK, at_once, check, masked

LONG = np.repeat(MASK[[0, 1, 2, 5]], 3, axis=1)[:, 1:]
# The rows differ in loudness, so that each has a floor of its own.
WAVES = np.random.default_rng(0).normal(size=LONG.shape) * [[30], [1], [0.1], [3]]
WAVES = WAVES.astype("float32")
MEL = {"fft_length": 16, "sequence_stride": 3, "num_mel_bins": 3, "top_db": 8.0}


@pytest.mark.parametrize("mode", ["log", "magnitude", "psd", "real", "imag", "angle", "stft"])
def test_stft(mode):
    check("STFTSpectrogram", mode, 4, shortest=4)
    check("STFTSpectrogram", mode, 5, 3, 8, padding="same", expand_dims=True)


def test_stft_angles_have_no_gradient_from_padding():
    layer = layers.STFTSpectrogram("angle", 4, 2, window="hamming")
    layer.build((None, None, 1))

    def gradients(x, **kwargs):
        def loss(inputs):
            return ops.sum(ops.cos(layer(inputs[0], **kwargs))), ()

        return native.differentiate(loss, {0: ops.array(x)}, layer.trainable_weights)[2]

    x, mask = WAVES[1:2, :, None], LONG[3:]
    assert_close(gradients(x, mask=ops.array(mask)), gradients(x[:, mask[0]]), 1e-4)


def check_mel(**options):
    stock = at_once(keras.layers.MelSpectrogram(**MEL | options))
    ours = layers.MelSpectrogram(**MEL | options)
    assert_close(at_once(ours)(WAVES), stock(WAVES), 1e-4)
    y, kept = masked(ours, WAVES, LONG)
    for row, valid in enumerate(LONG):
        assert_close(y[row][:, kept[row, 0]], stock(WAVES[None, row, valid])[0], 1e-4)


@pytest.mark.portable
@pytest.mark.oldest
def test_mel():
    check_mel(fft_length=15, sequence_length=9, mag_exp=1.0)


@pytest.mark.parametrize(
    "options",
    [
        {"sequence_stride": 1},
        {"power_to_db": False, "window": None, "sequence_length": 12},
        {"window": "hamming", "ref_power": -3.0, "min_power": 0.5, "top_db": 80.0},
        {"window": np.linspace(0.1, 1, 16), "mag_exp": 3.0, "sequence_stride": 13},
        {"sampling_rate": 8000, "min_freq": 300.0, "max_freq": 3000.0},
    ],
)
def test_mel_options(options):
    check_mel(**options)


def test_mel_mirrors_a_short_row_again_and_again():
    """Keras does so on JAX only, so NumPy mirrors the rows, and Keras' middle frames count."""
    options = MEL | {"sequence_stride": 4, "power_to_db": False}
    x = layers.SequenceMask()(WAVES[1:], [1, 2, 5])
    y = layers.MelSpectrogram(**options, data_format="channels_last")(x)
    for row, n in enumerate([1, 2, 5]):
        mirrored = np.pad(WAVES[1 + row, :n], 8, "reflect")
        expected = host(keras.layers.MelSpectrogram(**options)(mirrored)).T[2:-2]
        assert_close(host(y)[row, mask_of(y)[row]], expected, 1e-4)


def test_mel_takes_other_ranks_only_without_a_mask():
    stock, ours = keras.layers.MelSpectrogram(**MEL), layers.MelSpectrogram(**MEL)
    assert_close(ours(WAVES[0]), stock(WAVES[0]))
    with pytest.raises(ValueError, match=r"needs a `\(batch, samples\)`"):
        ours(WAVES[:, None], mask=LONG[:, :1])


def test_a_sequence_layer_refuses_frames_on_the_last_axis():
    frames = layers.MelSpectrogram(**MEL)(WAVES, mask=LONG)
    with pytest.raises(ValueError, match="mask"):
        layers.GlobalMaxPooling1D()(frames)


def test_mel_keeps_the_mask_of_an_input_that_it_casts():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.mask, self.mel = layers.SequenceMask(), layers.MelSpectrogram(**MEL)

        def call(self, inputs):
            return self.mel(self.mask(*inputs))

    pcm = (WAVES[1:2] * 1000).astype("int16")
    y = Model().predict((pcm, np.array([14])), verbose=0)
    expected = keras.layers.MelSpectrogram(**MEL)(pcm[:, :14])
    assert_close(y, np.pad(host(expected), [(0, 0), (0, 0), (0, 4)]), 1e-4)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.filterwarnings("error::keras_varlen.PaddingWarning")
@pytest.mark.parametrize(("format", "size"), [("onnx", 9), ("litert", 12)])
def test_export_without_an_fft(format, size, tmp_path):
    """The export compares its artefact with the model on each row alone."""
    mel = layers.MelSpectrogram(**MEL, sequence_length=size, data_format="channels_last")
    model = keras.Sequential([keras.Input((None,)), layers.SequenceMask(), mel])
    kv.export(model, tmp_path / "model", examples=[WAVES[0], WAVES[1, :11]], format=format)
