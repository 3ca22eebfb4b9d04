"""Run as a script: writes those models of `tests/saved` that are not there yet."""

from pathlib import Path

import keras
import numpy as np
from helpers import host, randomize
from keras.layers import Dense, GRUCell, LSTMCell, SimpleRNNCell

import keras_varlen as kv
from keras_varlen import cells, layers

SAVED = Path(__file__).with_name("saved")
INPUTS = kv.pad([[3, 1, 4, 1, 5, 2, 6], [2, 6, 5], [4]], 99, dtype="int32")


def start():
    inputs = keras.Input((None,), dtype="int32"), keras.Input((), dtype="int32")
    return inputs, layers.Embedding(7, 2, padding_id=-1)(layers.SequenceMask()(*inputs))


def windows():
    inputs, x = start()
    for layer in [
        layers.Pad(max_length=8),
        layers.Normalization(mean=0.1, variance=2.0),
        layers.Conv1D(2, 2, padding="causal"),
        layers.BatchNormalization(),
        layers.SeparableConv1D(2, 3, padding="same"),
        layers.DepthwiseConv1D(2, padding="same"),
        layers.MaxPooling1D(2, padding="same"),
        layers.Conv1DTranspose(2, 2, 2),
        layers.AveragePooling1D(2),
        layers.UpSampling1D(),
        layers.GroupNormalization(1),
        layers.SequenceReverse(),
        layers.TimeDistributed(Dense(2)),
        layers.KeepMask(Dense(2, "tanh")),
    ]:
        x = layer(x)
    x = layers.MultiHeadAttention(1, 2)(x, x)
    pools = layers.GlobalMaxPooling1D, layers.GlobalAveragePooling1D, layers.AttentionPooling
    return keras.Model(inputs, [pool()(x) for pool in (*pools, layers.SequenceLast)])


def spectrograms():
    inputs, x = start()
    waves = layers.KeepMask(keras.layers.EinsumDense("btf,f->bt", (None,)))(x)
    # An even size, since the backends disagree about a taper of odd size
    x = layers.MelSpectrogram(8, 1, num_mel_bins=2, top_db=6.0, data_format="channels_last")(waves)
    for layer in [
        layers.ZeroPadding1D((2, 1)),
        layers.DepthwiseConv1D(2, padding="causal"),
        layers.SeparableConv1D(2, 2, padding="causal"),
        layers.Cropping1D((1, 1)),
        layers.STFTSpectrogram("real", 4, 1, padding="same", expand_dims=True),
        layers.Conv2D(2, 2, padding="same"),
        layers.SeparableConv2D(2, 2, padding="same"),
        layers.DepthwiseConv2D(2, padding="same"),
        layers.MaxPooling2D(2, padding="same"),
        layers.AveragePooling2D((2, 1)),
    ]:
        x = layer(x)
    video = layers.KeepMask(keras.layers.Reshape((-1, 2, 2, 1)))(x)
    pools = layers.GlobalMaxPooling2D()(x), layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, [layers.Conv3D(1, 2, padding="same")(video), *pools])


def recurrent():
    inputs, x = start()
    forward = cells.ZoneoutCell(cells.ResidualCell(LSTMCell(2)), 0.1, 0.2)
    both = cells.BidirectionalCell(forward, cells.VariationalDropoutCell(SimpleRNNCell(2), 0.1))
    options = {"return_sequences": True, "engine": "loop"}
    x = layers.RNN(cells.StackedCell([both, cells.DropoutCell(0.1)]), **options)(x)
    x = layers.Bidirectional(layers.LSTM(2, **options))(x)
    x = layers.GRU(2, return_sequences=True)(layers.SimpleRNN(2, **options)(x))
    model = keras.Model(inputs, Dense(7, "softmax")(x))
    loss = kv.losses.Masked("crossentropy")
    metrics = [kv.metrics.Masked("accuracy"), kv.metrics.Masked(loss), kv.metrics.Perplexity()]
    model.compile("sgd", loss, metrics=metrics)
    model.optimizer.build(model.trainable_variables)
    return model


def operations():
    (ids, n), x = start()
    y = kv.ops.sequence_reverse(kv.ops.sequence_mask(x, n, -1.0), n)
    lengths = kv.ops.mask_to_length(kv.ops.length_to_mask(n, 9))
    return keras.Model((ids, n), [kv.ops.sequence_last(y, n), lengths, kv.ops.get_mask(x)])


def decoding():
    inputs, memory = start()
    cell = cells.AttentionCell(GRUCell(2), 3, score="additive")
    decoder = kv.decoding.Decoder(layers.Embedding(7, 2), cell, Dense(7), start_id=0, end_id=1)
    logits = decoder(inputs[0], memory, valid_length=inputs[1])
    beams = kv.decoding.beam_search(decoder, memory, max_length=3, beam_width=2, length_penalty=1)
    return keras.Model(inputs, [logits, *beams, *kv.decoding.greedy(decoder, memory, max_length=3)])


def positions():
    inputs, x = start()
    x = layers.Softmax(axis=1)(layers.PositionEmbedding(7)(x))
    y = layers.RepeatVector()(layers.SequenceLast()(x), like=x)
    # Random initializers would each compile on JAX, only to be overwritten.
    options = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros", "use_bias": False}
    for rank, kind in enumerate((layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D), 1):
        y = layers.KeepMask(keras.layers.Reshape((-1, *[1] * rank, 2)))(y)
        y = kind(2, 1, return_sequences=rank < 3, **options)(y)
    return keras.Model(inputs, [x, y])


def converted():
    """Holds the private layers that only `kv.convert` makes."""

    class Scaled(keras.Layer):
        def build(self, shape):
            self.scale = self.add_weight(shape=(2,))
            self.attention = keras.layers.GroupQueryAttention(2, 2, 1)
            self.attention.build(shape, shape)

        def call(self, x):
            return self.attention(x, x) * self.scale

    ids = keras.Input((None,), dtype="int32")
    x = keras.Sequential([keras.layers.Embedding(7, 2), Dense(2)])(ids)
    inner = kv.convert(keras.Model([ids], keras.ops.mean(Scaled()(x), axis=1)))
    floats = keras.Sequential([keras.Input((None, 2)), keras.layers.Masking(np.nan), Dense(1)])
    (ids, n), x = start()
    mel = keras.layers.MelSpectrogram(4, 2, num_mel_bins=2, power_to_db=False, min_freq=1000.0)
    frames = kv.convert(keras.Sequential([keras.Input((None,)), mel, keras.layers.Permute((2, 1))]))
    return keras.Model((ids, n), [inner(([ids], n)), kv.convert(floats)(x), frames((x[..., 0], n))])


def skipping():
    inputs, x = start()
    y = layers.SkipPadding(layers.MultiHeadAttention(1, 2))(x, value=x, use_causal_mask=True)
    stack = keras.Sequential([layers.Conv1D(2, 2, 2, "same"), layers.GlobalMaxPooling1D()])
    return keras.Model(inputs, [y, layers.SkipPadding(stack)(y)])


def exact():
    inputs, x = start()
    video = layers.KeepMask(keras.layers.Reshape((-1, 2, 1, 1)))(x)
    for pool in (layers.MaxPooling3D, layers.AveragePooling3D):
        video = pool(2, 1, "same")(video)
    pooled = [layers.GlobalMaxPooling3D()(video), layers.GlobalAveragePooling3D()(video)]
    steps = keras.Input((None, 2))
    joined = keras.ops.concatenate([steps[:, -2:], steps], axis=1)
    rules = kv.convert(keras.Model(steps, [keras.ops.var(joined, 1), keras.ops.median(steps, 1)]))
    covered = kv.convert(keras.Model(steps, [keras.layers.Masking()(steps), steps[:, -1]]))
    return keras.Model(inputs, [*pooled, *rules((x, inputs[1])), *covered(x)])


def labelling():
    inputs, x = start()
    crf = layers.CRF(7, forbidden=[(None, 0), (1, 1), (0, None)])
    logits = Dense(8)(x)
    beams = kv.decoding.ctc_beam_search(logits, beam_width=2, blank=-1)
    best = kv.decoding.viterbi(x, np.array([[0.0, 0.1], [0.2, -0.5]], "float32"))
    likelihood = kv.ops.crf_log_likelihood(x, best.tokens, np.eye(2, dtype="float32"))
    greedy = kv.decoding.ctc_greedy(logits)
    return keras.Model(
        inputs, [crf(x, output_mode="marginals"), *beams, *best, likelihood, *greedy]
    )


def mask_input():
    ids, mask = (keras.Input((None,), dtype="int32", name=name) for name in ("ids", "padding_mask"))
    x = keras.layers.Embedding(7, 2)(ids)
    x = keras.layers.GroupQueryAttention(2, 2, 1)(x, x, attention_mask=mask[:, None])
    by_mask = kv.convert(keras.Model([ids, mask], keras.layers.GlobalMaxPooling1D()(x)))
    chain = [keras.layers.Embedding(7, 2), keras.layers.GlobalMaxPooling1D()]
    by_value = kv.convert(
        keras.Sequential([keras.Input((None,), dtype="int32"), *chain]), infer_from=99
    )
    inputs = keras.Input((None,), dtype="int32"), keras.Input((), dtype="int32")
    valid = keras.ops.cast(keras.ops.not_equal(inputs[0], 99), "int32")
    return keras.Model(inputs, [by_mask([inputs[0], valid]), by_value(inputs[0]), inputs[1] + 0])


def by_value():
    """Copies of a model that masks an id, counts steps, and has a tied head."""
    ids, table = keras.Input((8,), dtype="int32"), keras.layers.Embedding(7, 2, mask_zero=True)
    x = keras.ops.cumsum(keras.layers.SimpleRNN(2, return_sequences=True)(table(ids)), axis=1)
    stock = keras.Model(ids, keras.ops.einsum("btd,vd->btv", x, table.embeddings))
    inputs = keras.Input((None,), dtype="int32"), keras.Input((), dtype="int32")
    masked = layers.SequenceMask()(*inputs)
    left, right = (kv.convert(stock, side=side) for side in ("left", "right"))
    left.name = "left"
    return keras.Model(inputs, [left(masked), right(masked)])


def chain():
    """A copy of a `Sequential` that takes lengths, inside another model."""
    inputs, x = start()
    pooled = keras.Sequential([keras.Input((None, 2)), Dense(2), keras.layers.GlobalMaxPooling1D()])
    return keras.Model(inputs, kv.convert(pooled)((x, inputs[1])))


def tagger():
    inputs, x = start()
    model = keras.Model(inputs, layers.CRF(7, output_mode="tags")(x))
    names = ["O", "B-a", "I-a", "B-b", "I-b", "E-b", "S-a"]
    model.compile("sgd", kv.losses.CRF(), metrics=[kv.metrics.SpanF1(names)])
    model.optimizer.build(model.trainable_variables)
    return model


def transcriber():
    inputs, x = start()
    model = keras.Model(inputs, Dense(8)(x))
    options = {"blank": -1, "padding_id": 99}
    loss = kv.losses.CTC(**options, too_long="skip")
    metrics = [kv.metrics.ErrorRate("ctc", **options), kv.metrics.Masked(loss)]
    model.compile("sgd", loss, metrics=metrics)
    model.optimizer.build(model.trainable_variables)
    return model


def resets():
    """Rows that start anew at the id 1, and scores that ignore a class."""
    inputs, x = start()
    flags = keras.ops.equal(inputs[0], 1)
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(x, resets=flags)
    model = keras.Model(inputs, Dense(7, "softmax")(x))
    loss = kv.losses.Masked(keras.losses.SparseCategoricalCrossentropy(ignore_class=1))
    metrics = [kv.metrics.Masked("accuracy", ignore_class=2), kv.metrics.Perplexity(ignore_class=2)]
    model.compile("sgd", loss, metrics=metrics)
    model.optimizer.build(model.trainable_variables)
    return model


def results(model):
    """Its outputs and, if it is compiled, its loss and metrics."""
    found = keras.tree.flatten(host(model(INPUTS)))
    if model.compiled:
        logs = model.evaluate(INPUTS, INPUTS[0], verbose=0, return_dict=True)
        found += [np.array(logs[name]) for name in sorted(logs)]
    return found


if __name__ == "__main__":
    makers = windows, spectrograms, recurrent, operations, decoding, positions, converted, skipping
    makers += exact, labelling, mask_input, chain, by_value, tagger, transcriber, resets
    for make in makers:
        if not (path := SAVED / f"{make.__name__}.keras").exists():
            model = make()
            randomize(model)
            model.save(path)
            np.savez_compressed(path.with_suffix(".npz"), *results(model))
