"""The contract's seven points, for every layer and cell."""

import keras
import pytest
from helpers import ENGINES, NormalizingCell, marked, register
from keras import ops
from keras.layers import GRUCell, LSTMCell, SimpleRNNCell

import keras_varlen as kv
from keras_varlen import cells, layers


@register
class Repeating(keras.Layer):
    """Gives every step the last one."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.last, self.repeat = layers.SequenceLast(), layers.RepeatVector()
        self.supports_masking = True

    def build(self, input_shape):
        pass

    def call(self, x):
        return self.repeat(self.last(x), like=x)


LAYERS = {
    "SequenceMask": lambda: layers.SequenceMask(-2.5),
    "Pad": lambda: layers.Pad(4, max_length=9),
    "SequenceLast": layers.SequenceLast,
    "SequenceReverse": layers.SequenceReverse,
    "LSTM": lambda: layers.LSTM(3, return_sequences=True, return_state=True),
    "GRU": lambda: layers.GRU(3, return_sequences=True, go_backwards=True),
    "SimpleRNN": lambda: layers.SimpleRNN(3, go_backwards=True),
    "RNN": lambda: layers.RNN([NormalizingCell(), cells.DropoutCell(0.5)], return_state=True),
    "Bidirectional": lambda: layers.Bidirectional(layers.GRU(3, return_sequences=True)),
    "ConvLSTM1D": lambda: layers.ConvLSTM1D(2, 2, return_sequences=True, return_state=True),
    "ConvLSTM2D": lambda: layers.ConvLSTM2D(1, 2, return_sequences=True, go_backwards=True),
    "ConvLSTM3D": lambda: layers.ConvLSTM3D(1, 1),
    "CRF": lambda: layers.CRF(3, output_mode="marginals", forbidden=[(0, 2), (None, 1)]),
    "Softmax": lambda: layers.Softmax(axis=1),
    "RepeatVector": Repeating,
    "PositionEmbedding": lambda: layers.PositionEmbedding(7),
    "Conv1D": lambda: layers.Conv1D(2, 4, 3, "same", bias_initializer="ones"),
    "SeparableConv1D": lambda: layers.SeparableConv1D(2, 2, padding="same", dilation_rate=3),
    "DepthwiseConv1D": lambda: layers.DepthwiseConv1D(3, 2),
    "Conv1DTranspose": lambda: layers.Conv1DTranspose(2, 3, 2),
    "MaxPooling1D": lambda: layers.MaxPooling1D(3, 2, "same"),
    "AveragePooling1D": lambda: layers.AveragePooling1D(4, 3, "same"),
    "UpSampling1D": layers.UpSampling1D,
    "GlobalMaxPooling1D": layers.GlobalMaxPooling1D,
    "GlobalAveragePooling1D": lambda: layers.GlobalAveragePooling1D(keepdims=True),
    "Conv2D": lambda: layers.Conv2D(2, (4, 2), (3, 1), "same", bias_initializer="ones"),
    "SeparableConv2D": lambda: layers.SeparableConv2D(2, 2, padding="same", dilation_rate=(3, 1)),
    "DepthwiseConv2D": lambda: layers.DepthwiseConv2D((3, 2), 2),
    "Conv3D": lambda: layers.Conv3D(2, (3, 2, 1), (2, 1, 1), "same"),
    "MaxPooling2D": lambda: layers.MaxPooling2D((3, 2), 2, "same"),
    "AveragePooling2D": lambda: layers.AveragePooling2D((4, 2), (3, 2), "same"),
    "GlobalMaxPooling2D": lambda: layers.GlobalMaxPooling2D(keepdims=True),
    "GlobalAveragePooling2D": layers.GlobalAveragePooling2D,
    "MaxPooling3D": lambda: layers.MaxPooling3D((3, 2, 1), 2, "same"),
    "AveragePooling3D": lambda: layers.AveragePooling3D((2, 2, 1), (3, 2, 1), "same"),
    "GlobalMaxPooling3D": layers.GlobalMaxPooling3D,
    "GlobalAveragePooling3D": lambda: layers.GlobalAveragePooling3D(keepdims=True),
    "STFTSpectrogram": lambda: layers.STFTSpectrogram("psd", 4, 2, padding="same"),
    "MelSpectrogram": lambda: layers.MelSpectrogram(
        8, 2, num_mel_bins=2, top_db=6.0, data_format="channels_last"
    ),
    "Cropping1D": lambda: layers.Cropping1D((1, 2)),
    "ZeroPadding1D": lambda: layers.ZeroPadding1D((2, 1)),
    "AttentionPooling": layers.AttentionPooling,
    "BatchNormalization": lambda: layers.BatchNormalization(beta_initializer="ones"),
    "GroupNormalization": lambda: layers.GroupNormalization(1, beta_initializer="ones"),
    "Normalization": lambda: layers.Normalization(mean=1, variance=4),
    "Embedding": lambda: layers.Embedding(9, 3, padding_id=4),
    "MultiHeadAttention": lambda: layers.MultiHeadAttention(2, 2, bias_initializer="ones"),
    "TimeDistributed": lambda: layers.TimeDistributed(keras.layers.Dense(2, "sigmoid")),
    "SkipPadding": lambda: layers.SkipPadding(layers.Conv1D(2, 3, 2, "same")),
    "Unpadded": lambda: layers.Unpadded(keras.layers.Softmax(axis=1)),
    "KeepMask": lambda: layers.KeepMask(keras.layers.EinsumDense("btf,fg->btg", (None, 2))),
}
# These reach code that JAX has of its own, and stand for the layers that share it.
ON_JAX = ["Pad", "GRU", "Conv1D", "MaxPooling1D", "BatchNormalization", "Embedding", "SkipPadding"]
STEP_SHAPES = {name: (3, 2) for name in LAYERS if name.endswith("Pooling2D")}
STEP_SHAPES |= dict.fromkeys(["Conv2D", "SeparableConv2D", "DepthwiseConv2D"], (3, 2))
STEP_SHAPES |= {name: (2, 2, 1) for name in LAYERS if name.endswith("3D")} | {"MelSpectrogram": ()}
STEP_SHAPES |= {"ConvLSTM1D": (3, 2), "ConvLSTM2D": (2, 2, 1), "ConvLSTM3D": (2, 1, 2, 1)}


@register
class Attending(cells.AttentionCell):
    """Starts with a memory, which is the same for every row."""

    def get_initial_state(self, batch_size=None):
        state, attention = super().get_initial_state(batch_size)
        keys = ops.broadcast_to(ops.eye(2, self.units), (batch_size, 2, self.units))
        mask = ops.ones((batch_size, 2), "bool")
        return [state, attention._replace(keys=keys, values=-keys, mask=mask)]


CELLS = {
    "AttentionCell": lambda: Attending(GRUCell(3), score="additive", return_alignments=True),
    "StackedCell": lambda: cells.StackedCell([LSTMCell(3), GRUCell(3)]),
    "ResidualCell": lambda: cells.ResidualCell(GRUCell(3)),
    "BidirectionalCell": lambda: cells.BidirectionalCell(GRUCell(3), NormalizingCell()),
    "DropoutCell": lambda: cells.DropoutCell(0.5),
    "VariationalDropoutCell": lambda: cells.VariationalDropoutCell(GRUCell(3), 0.2, 0.3, 0.4),
    "ZoneoutCell": lambda: cells.ZoneoutCell(SimpleRNNCell(3), 0.3, 0.2),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", marked(LAYERS, jax=ON_JAX))
@pytest.mark.torch
def test_layer(name):
    ids = {"step_shape": (), "vocabulary_size": 9} if name == "Embedding" else {}
    if name in STEP_SHAPES:
        ids = {"step_shape": STEP_SHAPES[name]}
    kv.testing.assert_contract(LAYERS[name](), **ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", marked(CELLS, jax=["ZoneoutCell"]))
@pytest.mark.torch
def test_cell(name):
    kv.testing.assert_contract(CELLS[name]())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.portable
def test_keras_cell(engine):
    kv.testing.assert_contract(LSTMCell(3), engine=engine)


def test_no_public_class_is_left_out():
    assert set(LAYERS) == set(layers.__all__)
    assert set(CELLS) == set(cells.__all__)
