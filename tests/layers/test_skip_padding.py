"""`SkipPadding` against each row alone through the layer that it wraps."""

import warnings
from unittest import mock

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, host, mask_of, randomize, register, sequences
from keras import ops, tree
from keras.layers import Dense

import keras_varlen as kv
from keras_varlen import layers
from keras_varlen._backend import native, xla
from keras_varlen._engine.grouping import Job, cost, tiles
from keras_varlen._keras import set_mask
from keras_varlen.data import _cost

LENGTHS, WIDTH = [3, 12, 0, 1, 7, 2, 9, 3, 4], 13
MODES = {"tensorflow": ["graph", "xla"], "jax": ["xla"], "torch": ["eager"]}[BACKEND]


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    """Layers as small as these would otherwise take the whole batch in one group."""
    monkeypatch.setattr(cost, "overhead", lambda *_: 3)


@register
class Block(keras.Layer):
    """A Transformer block as users write it. It has no `build`, and `+` drops the mask."""

    def __init__(self, rate=0.0, **kwargs):
        super().__init__(**kwargs)
        self.rate, self.drop = rate, keras.layers.Dropout(rate)
        self.attention = keras.layers.MultiHeadAttention(2, 2)
        self.norm, self.dense = keras.layers.LayerNormalization(), Dense(3, "tanh")

    def call(self, x):
        x = self.norm(x + self.drop(self.attention(x, x)))
        return x + self.dense(x)

    def get_config(self):
        return {**super().get_config(), "rate": self.rate}


def scattered(rows, width=WIDTH, seed=0):
    """The rows with holes and NaN at any side, and their mask."""
    rng = np.random.default_rng(seed)
    mask = np.stack([rng.permutation(width) < len(row) for row in rows])
    x = np.full((*mask.shape, *rows[0].shape[1:]), np.nan, "float32")
    x[mask] = np.concatenate(rows)
    return x, mask


def compiled(function, mode, variables):
    if mode == "eager":
        return function
    if BACKEND == "jax":
        return native.staged_with(function, variables)
    import tensorflow as tf

    def call(*args):  # With unknown sizes, as under `fit`
        specs = tree.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), args)
        return tf.function(function, specs, False, jit_compile=mode == "xla")(*args)

    return call


def energy(outputs):
    return sum(ops.sum(ops.sin(y)) for y in tree.flatten(outputs))


def compare(layer, columns, mode, call=lambda layer, *x, **kwargs: layer(*x, **kwargs)):
    """Outputs and all gradients. A column is a list of sequences, or an array of row values."""
    skip = layers.SkipPadding(layer)
    given = [
        scattered(c, WIDTH - i, i) if isinstance(c, list) else (c, None)
        for i, c in enumerate(columns)
    ]
    masks = [m for _, m in given if m is not None]

    def forward(inputs, masks):
        masks, inputs = iter(masks), [x + 0 for x in inputs]
        for x, (_, mask) in zip(inputs, given, strict=True):
            set_mask(x, None if mask is None else next(masks))
        outputs = tree.flatten(call(skip, *inputs))
        found = [kv.ops.get_mask(y) for y in outputs]
        return energy(outputs), (outputs, [m for m in found if m is not None])

    inputs, masks = tree.map_structure(ops.convert_to_tensor, ([x for x, _ in given], masks))
    symbols = [keras.Input(x.shape[1:]) for x, _ in given]
    call(
        skip,
        *(
            x if m is None else layers.SequenceMask(infer_from=0.5)(x)
            for x, (_, m) in zip(symbols, given, strict=True)
        ),
    )
    randomize(layer)
    variables = layer.trainable_variables

    def step(inputs, masks):
        return native.differentiate(lambda x: forward(x, masks), inputs, variables)

    (outputs, output_masks), d_inputs, d_weights = host(
        compiled(step, mode, variables)(inputs, masks)
    )

    def alone(row):
        def loss(x):
            outputs = call(layer, *x)
            return energy(outputs), outputs

        return native.differentiate(loss, row, variables)

    totals = [0] * len(variables)
    alone = compiled(alone, "xla" if BACKEND == "jax" else "eager", variables)
    for index in range(len(columns[0])):
        row = [ops.convert_to_tensor(column[index][None]) for column in columns]
        if len(columns[0][index]) == 0:
            continue
        expected, d_row, d_own = host(alone(row))
        own_masks = iter(output_masks)
        for y, wanted in zip(outputs, tree.flatten(expected), strict=True):
            valid = next(own_masks)[index] if y.ndim > 2 else ...
            assert_close(y[index][valid], wanted[0], 1e-4)
            assert y.ndim == 2 or not y[index][~valid].any()
        for d, wanted, (_, mask) in zip(d_inputs, d_row, given, strict=True):
            assert_close(d[index][... if mask is None else mask[index]], wanted[0], 1e-4)
            assert mask is None or not d[index][~mask[index]].any()
        totals = [a + b for a, b in zip(totals, d_own, strict=True)]
    assert_close(d_weights, totals, 2e-4)
    return outputs, output_masks


@pytest.mark.oldest
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.portable
def test_a_transformer_block(mode):
    _, [mask] = compare(Block(), [sequences(LENGTHS)], mode)
    assert (mask == scattered(sequences(LENGTHS))[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.portable
def test_strided_and_pooled_outputs_beside_a_value_for_each_row(mode):
    x, age = keras.Input((None, 3)), keras.Input((2,))
    y = layers.Conv1D(2, 3, 2, "same", activation="tanh")(x)
    model = keras.Model([x, age], [y, layers.GlobalMaxPooling1D()(y) * age])
    rows = sequences([n or 5 for n in LENGTHS])
    [y, _], _ = compare(model, [rows, sequences([9], 2)[0]], mode, lambda f, *x: f(list(x)))
    assert y.shape == (9, 7, 2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.torch
def test_cross_attention_with_keywords(mode):
    columns = [sequences(LENGTHS), sequences([5, 2, 1, 12, 3, 8, 1, 3, 6], 4, 1)]
    attention = layers.MultiHeadAttention(1, 2)
    compare(attention, columns, mode, lambda f, x, m: f(x, value=m, use_causal_mask=False))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_network_on_each_frame(mode):
    frame = keras.Sequential([keras.layers.Conv2D(2, 2), keras.layers.GlobalAveragePooling2D()])
    rows = [row.reshape(-1, 3, 3, 1) for row in sequences(LENGTHS, 9)]
    compare(layers.TimeDistributed(frame), [rows], mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.torch
def test_a_recurrent_layer_inside(mode):
    compare(layers.GRU(2, return_sequences=True, return_state=True), [sequences(LENGTHS)], mode)


def test_the_comparison_can_fail():
    finish = Job.finish
    wrong = mock.patch.object(Job, "finish", lambda job, y: finish(job, [y[0] * 1.01, y[1]]))
    with wrong, pytest.raises(AssertionError, match="Not equal"):
        compare(Dense(2), [sequences(LENGTHS)], MODES[0])


@pytest.mark.slow
def test_the_contract_in_small_groups():
    kv.testing.assert_contract(layers.SkipPadding(Block(0.1)))


@pytest.mark.parametrize("mode", MODES)
def test_sequences_that_share_an_axis_keep_their_own_masks(mode):
    first, second = (scattered(sequences(LENGTHS, seed=i), seed=i) for i in (0, 1))
    skip = layers.SkipPadding(keras.layers.Add())

    def run(a, a_mask, b, b_mask):
        return skip([a, b], mask=[a_mask, b_mask])

    y = compiled(run, mode, [])(*map(ops.convert_to_tensor, (*first, *second)))
    assert_close(y, np.nan_to_num(first[0]) + np.nan_to_num(second[0]))


@register
class Counting(keras.Layer):
    """In training, gives each row the width of the batch that it was in."""

    time_behaviour = "reduction"

    def call(self, x, mask=None, training=None):
        width = ops.cast(ops.shape(x)[1], "float32") if training else 0.0
        return ops.zeros_like(x[:, 0]) + width


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.portable
def test_most_padding_is_skipped(mode):
    lengths = np.array([64, 3, 5, 30, 4, 6, 2, 8, 7, 12] * 2, "int32")
    skip = layers.SkipPadding(Counting())
    run = compiled(lambda x, n: skip(x, valid_length=n, training=True), mode, [])
    widths = host(run(ops.ones((20, 64, 1)), ops.convert_to_tensor(lengths)))[:, 0]
    assert (widths >= lengths).all()
    assert widths.sum() <= 1.5 * lengths.sum()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.portable
def test_dropout_is_the_same_for_the_gradient_and_new_for_each_group_and_call(mode):
    skip, x = layers.SkipPadding(keras.layers.Dropout(0.5)), ops.ones((8, 16, 20))
    lengths = ops.convert_to_tensor([16] * 4 + [8] * 2 + [4] * 2)
    skip(x, valid_length=lengths)
    [seed] = skip.variables

    def step(x, state):
        def loss(x):
            with keras.StatelessScope([(seed, state)]) as scope:
                y = skip(x, valid_length=lengths, training=True)
            return ops.sum(y), (y, scope.get_current_value(seed))

        return native.differentiate(loss, x, [])[:2]

    run = (
        compiled(step, mode, [])
        if BACKEND != "tensorflow"
        else (xla.jit(step) if mode == "xla" else xla.staged(step))
    )
    (y, state), gradient = run(x, ops.convert_to_tensor(seed))
    assert_close(gradient, y)
    assert len({row[:4].tobytes() for row in host(y)}) == 8
    assert 0.9 < host(y)[:4].mean() < 1.1
    assert (host(run(x, state)[0][0]) != host(y)).any()


@pytest.mark.slow
@pytest.mark.parametrize("jit", [mode == "xla" for mode in MODES])
@pytest.mark.portable
def test_fit_in_mixed_precision_learns_and_traces_once(jit, policy):
    policy("mixed_bfloat16")
    rows = sequences(np.random.default_rng(0).integers(1, 12, 64))
    labels = np.array([row[:, 0].mean() > 0 for row in rows], "float32")
    block = Block(0.1)
    model = keras.Sequential(
        [
            layers.SequenceMask(),
            layers.SkipPadding(block),
            layers.GlobalAveragePooling1D(),
            Dense(1, "sigmoid"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy", jit_compile=jit)
    model.fit(kv.pad(rows), labels, batch_size=16, verbose=0)
    with mock.patch.object(block.dense, "call", wraps=block.dense.call) as calls:
        losses = model.fit(kv.pad(rows), labels, batch_size=16, epochs=20, verbose=0).history[
            "loss"
        ]
    assert losses[-1] < 0.4
    assert BACKEND == "torch" or calls.call_count <= 1  # Keras may infer shapes before `fit`.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("short", "compile_seconds", "has_tiles"), [(2, 0, True), (2, 1, False), (9, 0, False)]
)
def test_batches_get_tiles_only_where_they_repay_their_compile(
    short, compile_seconds, has_tiles, monkeypatch
):
    monkeypatch.setattr(_cost, "_COMPILE_SECONDS", (compile_seconds, 0))
    rows = sequences([12, *[short] * 7])
    model = keras.Sequential([layers.SequenceMask(), layers.SkipPadding(Dense(3))])
    model.compile("sgd", kv.losses.Masked("mse"), jit_compile=True)
    with mock.patch.object(tiles, "run", side_effect=Job.whole) as run:
        kv.fit(model, rows, rows, max_shapes=1, verbose=0)
    assert run.called == has_tiles


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.portable
def test_a_weight_that_the_layer_does_not_own_has_its_gradient(mode):
    owner = Dense(3)
    owner.build((None, 3))
    skip = layers.SkipPadding(
        keras.layers.Lambda(lambda x: ops.matmul(x, owner.kernel), output_shape=lambda s: s)
    )
    x, lengths = kv.pad(sequences(LENGTHS))
    skip(x, valid_length=lengths)

    def step(x, n):
        return native.differentiate(
            lambda x: (ops.sum(skip(x, valid_length=n)), ()), x, [owner.kernel]
        )[2]

    found = compiled(step, mode, [owner.kernel])(*map(ops.convert_to_tensor, (x, lengths)))
    assert_close(found, [np.tile(x.sum((0, 1))[:, None], 3)], 1e-4)


@pytest.mark.torch
def test_two_levels_and_empty_batches():
    documents = [[np.ones((2, 3)), np.ones((1, 3))], [np.ones((3, 3)) * 2]]
    x = layers.SequenceMask()(*kv.pad(documents, np.nan, depth=2, dtype="float32"))
    y = layers.SkipPadding(layers.TimeDistributed(layers.GlobalAveragePooling1D()))(x)
    assert_close(y[..., 0], [[1, 1], [2, 0]])
    assert mask_of(y).tolist() == [[True, True], [True, False]]
    skip = layers.SkipPadding(Dense(2))
    for batch, time in [(0, 4), (2, 0)]:
        y = skip(np.ones((batch, time, 3), "float32"), valid_length=np.zeros(batch, "int32"))
        assert tuple(y.shape) == (batch, time, 2)


def _dilated():
    return keras.Sequential([Dense(2), keras.layers.Conv1D(2, 3, padding="same", dilation_rate=64)])


def _fixed_width():
    x = keras.Input((5, 3))
    return keras.Model(x, Dense(2)(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: keras.layers.BatchNormalization(name="norm"), "updates .*norm/moving_mean"),
        (
            lambda: Dense(2, activity_regularizer="l2", name="taxed"),
            "'taxed': its activity",
        ),
        (_fixed_width, "any number of rows and steps"),
    ],
)
@pytest.mark.torch
def test_refusals_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        layers.SkipPadding(make())(
            np.ones((2, 5, 3), "float32"), valid_length=[5, 2], training=True
        )


@pytest.mark.parametrize(
    "make",
    [
        keras.layers.GlobalMaxPooling1D,
        lambda: keras.layers.Lambda(lambda x: x - ops.mean(x, 0)),
        lambda: keras.layers.Conv1D(2, 2, 2),
        lambda: keras.layers.Permute((2, 1)),
        _dilated,
    ],
    ids=["steps", "rows", "steps of its own", "time on another axis", "a far window"],
)
def test_a_layer_that_mixes_runs_unpadded(make):
    layer, rows = make(), sequences([5, 2])
    with pytest.warns(UserWarning, match="once for each length"):
        y = host(layers.SkipPadding(layer)(kv.pad(rows, np.nan)[0], valid_length=[5, 2]))
    for own, row in zip(y, rows, strict=True):
        expected = host(layer(row[None]))[0]
        assert_close(own[tuple(map(slice, expected.shape))], expected)


def test_a_float32_layer_keeps_its_precision_under_a_mixed_policy(policy):
    policy("mixed_bfloat16")
    dense, x = Dense(4, dtype="float32"), sequences([5])[0][None]
    assert_close(layers.SkipPadding(dense)(x, valid_length=[5]), x @ host(dense.kernel), 1e-6)


def test_frozen_statistics_are_allowed():
    norm = keras.layers.BatchNormalization(trainable=False, epsilon=3.0)
    y = layers.SkipPadding(norm)(np.ones((2, 2, 1), "float32"), valid_length=[2, 1], training=True)
    assert_close(y[..., 0], [[0.5, 0.5], [0.5, 0]])


def test_a_model_saves_without_warnings_and_streams(tmp_path):
    rows, inner = (
        sequences([5, 2, 4]),
        keras.Sequential([layers.Conv1D(3, 2, padding="causal"), Dense(2)]),
    )
    model = keras.Sequential([layers.SequenceMask(), layers.SkipPadding(inner)])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*mask.*")
        model(kv.pad(rows))
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        expected = [host(inner(row[None]))[0] for row in rows]
        assert_close(kv.predict(loaded, rows), expected)
    stream = kv.stream(model)
    first, state = stream.step(rows[0][None, :2], stream.initial_state(1))
    assert_close(
        ops.concatenate([first, stream.step(rows[0][None, 2:], state)[0]], 1)[0], expected[0]
    )


@pytest.mark.tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("format", ["saved_model", "onnx", "litert"])
def test_export(format, tmp_path):
    block, rows = Block(), sequences([9, 2, 4, 1])
    model = keras.Sequential([layers.SequenceMask(), layers.SkipPadding(block)])
    model(kv.pad(rows))
    path = tmp_path / {"saved_model": "m", "onnx": "m.onnx", "litert": "m.tflite"}[format]
    kv.export(model, path, examples=rows, format=format)  # It checks the artefact on rows alone.
    if format == "saved_model":
        import tensorflow as tf

        loaded = tf.saved_model.load(path)
        y = loaded.serve(*kv.pad(rows, np.nan, max_length=20))
        assert_close(kv.unpad(y, [9, 2, 4, 1]), [host(block(row[None]))[0] for row in rows], 1e-4)


def wrapped(model):
    """The classes with weights in each wrapper of a model."""
    return [
        [type(p).__name__ for p in skip._flatten_layers() if p._trainable_variables]
        for skip in model._flatten_layers()
        if isinstance(skip, layers.SkipPadding)
    ]


@pytest.mark.tensorflow
@pytest.mark.slow
def test_convert_wraps_the_longest_runs_that_pay(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(9, 64)(ids)
    x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(2, 32)(x, x))
    x = keras.layers.BatchNormalization()(Dense(64)(x))
    x = keras.layers.GRU(64, return_sequences=True)(Dense(64)(x))
    x = keras.layers.GlobalMaxPooling1D()(keras.layers.Conv1D(128, 3, 2, "same")(x))
    stock = keras.Model(ids, Dense(2)(x))
    with warnings.catch_warnings():
        warnings.simplefilter("error", kv.PaddingWarning)
        copy = kv.convert(stock, skip_padding=True)
    assert sorted(map(sorted, wrapped(copy))) == [
        ["Conv1D"],
        ["Dense", *["EinsumDense"] * 4, "LayerNormalization"],
    ]
    copy.save(tmp_path / "copy.keras")
    rows = [np.arange(n) % 9 for n in (9, 3, 1, 3)]
    expected = [host(stock(row[None]))[0] for row in rows]
    for model in (copy, keras.saving.load_model(tmp_path / "copy.keras")):
        assert_close(model.predict_on_batch(kv.pad(rows, dtype="int32")), np.stack(expected), 1e-4)


@register
class Taxed(keras.Layer):
    def call(self, x, training=None):
        if training:
            self.add_loss(ops.cast(ops.shape(x)[0], "float32"))
        return x * 2


@pytest.mark.filterwarnings("ignore:.*but slow")
@pytest.mark.parametrize("last", [keras.layers.ReLU, Taxed])
def test_convert_wraps_in_a_sequential_only_what_can_train(last):
    stock = keras.Sequential([keras.Input((None, 3)), Dense(128, "tanh"), Dense(128), last()])
    stock.layers[0].trainable = False
    copy, rows = kv.convert(stock, skip_padding=True), sequences([4, 1])
    assert wrapped(copy) == [["Dense"] * 2]
    assert len(copy.trainable_weights) == 2
    y = copy(kv.pad(rows, np.nan), training=True)
    assert_close(kv.unpad(host(y), [4, 1]), [host(stock(row[None]))[0] for row in rows], 1e-4)


@pytest.mark.torch
@pytest.mark.parametrize("thawed", [False, True])
def test_convert_wraps_a_part_of_a_nested_model_and_trains_the_same_weights(thawed):
    base = keras.Sequential(
        [keras.Input((None, 64)), Dense(256), keras.layers.BatchNormalization()]
    )
    base.trainable = not thawed
    base.layers[0].trainable, base.layers[1].trainable = thawed, False
    stock = keras.Sequential([keras.Input((None, 64)), base, Dense(1)])
    copy, rows = kv.convert(stock, skip_padding=True), sequences([4, 1], 64)
    assert wrapped(copy) == [["Dense"]]
    assert len(copy.trainable_weights) == len(stock.trainable_weights) == (4 if thawed else 2)
    y = host(copy(kv.pad(rows, np.nan)))
    assert_close(kv.unpad(y, [4, 1]), [host(stock(row[None]))[0] for row in rows], 1e-4)
