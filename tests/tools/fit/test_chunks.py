"""On chunks, each series gets what stock Keras gives it whole and alone."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, alone, assert_close, host, marked, randomize, sequences, two_replicas
from keras import ops

import keras_varlen as kv
from keras_varlen.data import Chunks

LENGTHS = [13, 0, 4, 7, 1, 6, 2, 9]
SERIES = sequences(LENGTHS)
TAGS = [(x[:, 0] > 0).astype("int32") + (x[:, 1] > 0) for x in SERIES]
ROWS, WIDTH = 3, 4
CE = "sparse_categorical_crossentropy"


def chunks(kind=Chunks, **options):
    return kind(SERIES, TAGS, **{"batch_size": ROWS, "width": WIDTH, "seed": 0} | options)


def gru(**options):
    options = {"return_sequences": True, "stateful": True, "engine": "loop"} | options
    return kv.layers.GRU(3, **options)


def functional(body, width=WIDTH):
    """`body` takes the masked steps, the lengths and the resets."""
    x, n = keras.Input((width, 3), ROWS), keras.Input((), ROWS, "int32")
    resets = keras.Input((width,), ROWS, "bool")
    return keras.Model((x, n, resets), body(kv.layers.SequenceMask()(x, n), n, resets))


def tagger(layer=None):
    layer, head = layer or gru(), keras.layers.Dense(3, "softmax")
    return functional(lambda x, _, resets: head(layer(x, resets=resets)))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.gru, self.head = gru(), kv.layers.TimeDistributed(keras.layers.Dense(3, "softmax"))

    def call(self, inputs):
        x, valid_length, resets = inputs
        return self.head(self.gru(x, valid_length=valid_length, resets=resets))


def nested():
    inner = tagger()
    return functional(lambda x, *rest: inner((x * 1, *rest)))


def twin_of(model):
    twin = keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(3, return_sequences=True)])
    twin.add(keras.layers.Dense(3, "softmax"))
    twin.set_weights([w.numpy() for w in model.trainable_weights])
    return twin


def scores_alone(model):
    """The scores and the label of every step."""
    return np.concatenate(alone(twin_of(model), [x for x in SERIES if len(x)])), np.hstack(TAGS)


def losses_alone(model):
    scores, tags = scores_alone(model)
    return -np.log(scores[np.arange(len(tags)), tags])


@pytest.mark.parametrize(("rows", "width"), [(1, 5), (3, 4), (5, 1), (9, 20)])
def test_an_epoch_holds_each_series_once_and_in_one_piece(rows, width):
    ids = [100 * i + np.arange(n) for i, n in enumerate(LENGTHS)]
    data = Chunks(
        {"a": ids, "b": SERIES}, ids, batch_size=rows, width=width, sample_weight=range(8)
    )
    for _ in range(2):
        items = [data[index] for index in range(len(data))]
        x, resets, y, w = (
            np.hstack(part)
            for part in zip(*((x["a"], r, y, w) for (x, _, r), y, w in items), strict=True)
        )
        valid = np.hstack([np.arange(width) < n[:, None] for (_, n, _), *_ in items])
        assert (np.diff(valid.astype(int)) <= 0).all()
        assert not resets[~valid].any()
        found = np.split(x[valid], np.flatnonzero(resets[valid]))[1:]
        assert sorted(map(list, found)) == [list(each) for each in ids if len(each)]
        assert (x == y).all()
        assert not w[~valid].any()
        # Keras divides by a batch's valid steps.
        counts = np.repeat([n.sum() for (_, n, _), *_ in items], width)
        assert_close((w / counts)[valid], (x // 100 * len(data) / sum(LENGTHS))[valid])
        data.on_epoch_end()


def test_rows_are_balanced_and_the_seed_decides_each_order():
    series = [np.arange(n) for n in np.random.default_rng(0).integers(1, 300, 200)]
    a, b, c = (Chunks(series, batch_size=8, width=16, seed=seed) for seed in (0, 0, 1))
    assert len(a) <= sum(map(len, series)) // (8 * 16) + 2
    assert all((a[index][0][1] == 16).all() for index in range(len(a) - 2))
    middles = [data[len(a) // 2][0][0].tolist() for data in (a, b, c)]
    a.on_epoch_end()
    assert middles[0] == middles[1]
    assert a[len(a) // 2][0][0].tolist() not in middles
    assert middles[0] != middles[2]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((SERIES, range(8)), {}, "`targets` needs an entry for each step"),
        ((SERIES, np.ones((8, 2))), {}, "`targets` needs an entry for each step"),
        (((SERIES, np.ones(8)), TAGS), {}, r"`sequences\[1\]` needs an entry for each step"),
        (([[], []],), {}, "All series are empty"),
        ((SERIES,), {"width": 0}, "width"),
    ],
)
def test_refuses_data(data, options, message):
    with pytest.raises(ValueError, match=message):
        Chunks(*data, **{"batch_size": 2, "width": 3} | options)


@pytest.mark.filterwarnings("ignore:.*unbuilt state")  # Keras makes no state symbolically.
@pytest.mark.parametrize("make", marked([tagger, Subclassed, nested], portable=[Subclassed]))
def test_evaluate_and_predict_give_the_results_of_each_series_alone(make):
    model, data = make(), chunks(sample_weight=np.arange(8.0))
    model.compile(loss=CE, metrics=["accuracy"], steps_per_execution=3)
    figures = model.evaluate(data, verbose=0)
    scores, tags = scores_alone(model)
    loss = np.mean(losses_alone(model) * np.repeat(np.arange(8), LENGTHS))
    assert_close(np.array(figures), np.array([loss, np.mean(scores.argmax(1) == tags)]))
    assert_close(np.concatenate(kv.unpad(model.predict(data, verbose=0), LENGTHS)), scores)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.portable
def test_every_step_counts_once_in_the_gradient_and_the_report():
    """The head's gradient is not truncated, and a tiny rate keeps it the same through an epoch."""
    model, data, rate = tagger(gru(engine="auto")), chunks(), 1e-5
    model.compile(keras.optimizers.SGD(rate), kv.losses.Masked(CE))
    (scores, tags), losses, data.workers = scores_alone(model), losses_alone(model), 2
    options = {"class_weight": {0: 3.0}, "validation_data": chunks(seed=1)}
    found = model.fit(data, initial_epoch=1, epochs=3, verbose=0, **options).history
    weights = np.where(tags == 0, 3, 1)
    assert_close(np.array(found["loss"]), np.mean(losses * weights), 1e-3)
    assert_close(np.array(found["val_loss"]), losses.mean(), 1e-3)
    gradient = np.mean((scores - np.eye(3)[tags]) * weights[:, None], axis=0)
    assert_close(host(model.layers[-1].bias) / (-rate * 2 * len(data)), gradient, 1e-3)


@pytest.mark.oldest
@pytest.mark.portable
def test_validation_in_the_middle_of_a_series_leaves_its_state():
    model, data = tagger(), chunks(shuffle=False)
    randomize(model)
    model.compile(keras.optimizers.SGD(0.0), CE)
    options = {"steps_per_epoch": 1, "validation_steps": 2, "validation_data": chunks()}
    found = model.fit(data, epochs=2 * len(data), verbose=0, **options).history
    steps = [data[index][0][1].sum() for index in range(len(data))]
    assert_close(np.reshape(found["loss"], (2, -1)) @ steps, losses_alone(model).sum(), 1e-5)
    assert np.ptp(found["val_loss"]) < 1e-6


class Adds(keras.Layer):
    def __init__(self, loss):
        super().__init__()
        self.term, self.supports_masking = loss, True

    def call(self, x, mask=None):
        self.add_loss(self.term(x[..., 0] ** 2, ops.cast(mask, x.dtype)))
        return x


def test_a_deep_model_may_add_a_mean_over_steps_in_place_of_targets():
    first, second = gru(), kv.layers.RNN([keras.layers.LSTMCell(3)], True, stateful=True)
    norm, adds = keras.layers.LayerNormalization(), Adds(lambda x, m: ops.sum(x * m) / ops.sum(m))

    def body(x, _, resets):
        h = keras.layers.Add()([x, first(keras.layers.Dropout(0.1)(x), resets=resets)])
        return adds(second(kv.layers.KeepMask(norm)(h), resets=resets))

    model = functional(body, None)
    model.compile()
    twins = keras.layers.GRU(3, return_sequences=True), keras.layers.LSTM(3, return_sequences=True)
    for twin, layer in zip(twins, (first, second), strict=True):
        twin.build((None, None, 3))
        twin.set_weights([w.numpy() for w in layer.trainable_weights])
    y = alone(lambda x: twins[1](norm(ops.add(x, twins[0](x)))), [x for x in SERIES if len(x)])
    found = model.evaluate(Chunks(SERIES, batch_size=ROWS, width=5), verbose=0)
    assert_close(np.array(found), np.mean(np.concatenate(y)[:, 0] ** 2))


def after(make):
    return lambda x, _, r: make()(gru()(x, resets=r))


def twice(x, _, resets):
    layer = gru()
    return layer(layer(x, resets=resets), resets=resets)


def stock(x, n, r):
    return keras.layers.GRU(3, return_sequences=True, stateful=True)(gru()(x, resets=r))


class Centred(keras.Layer):
    supports_masking = True

    def call(self, x, mask=None):
        valid = ops.cast(mask, x.dtype)[..., None]
        return x - ops.sum(x * valid, 1, keepdims=True) / ops.maximum(ops.sum(valid, 1, True), 1)


ACROSS = "reads other steps"
REFUSED = {
    "not stateful": (lambda x, n, r: gru(stateful=False)(x, resets=r), "needs `stateful=True`"),
    "backwards": (lambda x, n, r: gru(go_backwards=True)(x, resets=r), "reads backwards"),
    "both ways": (lambda x, n, r: kv.layers.Bidirectional(gru())(x, resets=r), "reads backwards"),
    "last step": (lambda x, n, r: gru(return_sequences=False)(x, resets=r), "return_sequences"),
    "stock": (stock, "layer of `kv.layers`"),
    "no resets": (after(gru), "not given the input `resets`"),
    "other resets": (lambda x, n, r: gru()(x, resets=~r), "not given the input `resets`"),
    "other lengths": (lambda x, n, r: gru()(x, valid_length=n - 1, resets=r), "the mask of"),
    "other mask": (lambda x, n, r: gru()(x, mask=x[..., 0] > 0, resets=r), "the mask of"),
    "masked value": (lambda x, n, r: gru()(keras.layers.Masking()(x), resets=r), "masks a value"),
    "called twice": (twice, "second call"),
    "given state": (lambda x, n, r: gru()(x, x[:, 0], resets=r), "`initial_state`"),
    "lengths as data": (
        lambda x, n, r: gru()(x, resets=r) * ops.cast(n, "float32")[:, None, None],
        "computes with `valid_length`",
    ),
    "window before": (
        lambda x, n, r: gru()(kv.layers.Conv1D(3, 2, padding="causal")(x), resets=r),
        rf"\(Conv1D\) {ACROSS}",
    ),
    "stock window": (after(lambda: keras.layers.Conv1D(3, 2, padding="causal")), ACROSS),
    "attention": (after(lambda: lambda h: keras.layers.Attention()([h, h])), ACROSS),
    "wrapped": (after(lambda: kv.layers.KeepMask(lambda h: ops.cumsum(h, 1))), ACROSS),
    "cumsum": (after(lambda: lambda h: ops.cumsum(h, 1)), ACROSS),
    "positions": (after(lambda: kv.layers.PositionEmbedding(9)), ACROSS),
    "mean by hand": (after(Centred), rf"\(Centred\) {ACROSS}"),
    "statistics": (
        after(lambda: lambda h: keras.layers.BatchNormalization()(h * 2)),
        "count the padding",
    ),
    "penalty": (after(lambda: keras.layers.ActivityRegularization(0.1)), "activity penalty"),
    "added maximum": (after(lambda: Adds(lambda x, m: ops.sum(ops.max(x * m, 1)))), "adds a loss"),
}


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("case", marked(REFUSED, portable=["other resets", "lengths as data"]))
def test_refuses_a_model_that_would_not_give_those_results(case):
    model = functional(REFUSED[case][0])
    model.compile(loss=CE)
    with pytest.raises(ValueError, match=REFUSED[case][1]):
        model.fit(chunks(), verbose=0)


class Passing(keras.utils.PyDataset):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


def test_refuses_a_call_that_would_not_give_those_results():
    def refused(message, data=None, model=None, **options):
        (model := model or usual).compile(**{"loss": CE} | options)
        with pytest.raises(ValueError, match=message):
            model.fit(data or chunks(), verbose=0)

    class OwnStep(Subclassed):
        def train_step(self, *args):
            return super().train_step(*args)

    usual, data = tagger(), chunks()
    refused("state of 3 rows, but batch_size=2", chunks(batch_size=2))
    refused("nothing keeps them in order", Passing(data))
    refused("nothing keeps them in order", (data[index] for index in range(len(data))))
    refused("scores whole rows", loss=kv.losses.CTC())
    refused("scores whole rows", metrics=[kv.metrics.ErrorRate()])
    refused("may mix steps", loss=lambda y, scores: scores[..., 0])
    refused("metric '<lambda>' may mix", metrics=[lambda y, scores: scores[..., 0]])
    refused("own `train_step`", model=OwnStep())
    refused("does not take the inputs", model=keras.Model(x := keras.Input((None, 3)), x * 2))
    if BACKEND == "tensorflow":
        with two_replicas().scope():
            refused("replicas", model=Subclassed())
