"""The machine must find a fault of each kind that is planted in the package."""

import keras
import numpy as np
import pytest
from hypothesis import strategies as st
from keras import ops

import keras_varlen as kv
from tests.life.machine import live, retold
from tests.life.models import Block, Recipe
from tests.life.soak import shortest


def after_convert(change):
    """Faults that `convert` saw would make it refuse, so they are planted in its result."""

    def plant(patch):
        convert = kv.convert

        def faulty(model, **options):
            copy = convert(model, **options)
            change(model, copy)
            return copy

        patch.setattr(kv, "convert", faulty)

    return plant


def in_layers(kind, call):
    def change(model, copy):
        for layer in copy._flatten_layers():
            if isinstance(layer, kind):
                vars(layer)["call"] = call(layer, layer.call)

    return after_convert(change)


def pooling_padding(layer, call):
    return lambda x, **options: call(x, **options) * 0 + ops.mean(x, axis=1)


def counting_padding(layer, call):
    def faulty(x, **options):
        y = call(x, **options)
        if options.get("training"):
            layer.moving_mean.assign(ops.mean(x, (0, 1)))
        return y

    return faulty


def with_gradient(extra):
    """The outputs stay exact."""

    def wrap(layer, call):
        def faulty(x, **options):
            y = call(x, **options)
            spare = extra(layer.kernel)
            return y + (spare - ops.stop_gradient(spare))

        return faulty

    return in_layers(keras.layers.Dense, wrap)


def adding_loss(layer, call):
    return lambda x, **options: layer.add_loss(ops.mean(ops.square(x))) or call(x, **options)


def regrown(model, copy):
    for layer in model._flatten_layers():
        if hasattr(layer, "table"):
            layer.table = np.tile(layer.table, (2, 1))


def stale_tokens(patch):
    generate = kv.decoding.generate

    def faulty(model, *args, **options):
        return vars(model).setdefault("first", generate(model, *args, **options))

    patch.setattr(kv.decoding, "generate", faulty)


def forgetful_stream(patch):
    step = kv.Stream.step
    patch.setattr(kv.Stream, "step", lambda self, x, state, n: (step(self, x, state, n)[0], state))


def crashing(patch):
    """It raises a `ValueError`, but one of NumPy's."""
    patch.setattr(kv, "predict", lambda model, rows, **options: np.stack(rows))


def recipe(part, head="steps", source="floats"):
    return Recipe("functional", source, (Block((part,)),), head)


# The fault, a model in which it shows, the actions to draw, and what the machine must say
PLANTED = {
    "output": (
        in_layers(kv.layers.GlobalAveragePooling1D, pooling_padding),
        recipe("dense", "mean"),
        ["call"],
        "gives other outputs",
    ),
    "statistic": (
        in_layers(kv.layers.BatchNormalization, counting_padding),
        recipe("batch norm"),
        ["train"],
        "gives other statistics",
    ),
    "gradient": (with_gradient(ops.mean), recipe("dense"), ["train"], "gives other gradients"),
    "NaN": (
        with_gradient(lambda w: ops.sqrt(ops.sum(w) * 0)),
        recipe("dense"),
        ["train"],
        "trains to NaN",
    ),
    "added loss": (
        in_layers(keras.layers.Dense, adding_loss),
        recipe("dense"),
        ["evaluate"],
        "gives other loss",
    ),
    "original's weight": (
        after_convert(lambda model, copy: model.weights[0].assign(model.weights[0] * 1.0001)),
        recipe("dense"),
        ["call"],
        "changes the weights of the original",
    ),
    "original's table": (
        after_convert(regrown),
        recipe("regrows"),
        ["call"],
        "changes the attributes of the original",
    ),
    "lost weight": (
        after_convert(lambda model, copy: copy.weights[0].assign(copy.weights[0] * 0)),
        recipe("dense"),
        ["call"],
        "loses a weight",
    ),
    "stale tokens": (
        stale_tokens,
        recipe("dense", source="ids"),
        ["generate", "set_weights"],
        "generates other tokens",
    ),
    "stream": (forgetful_stream, recipe("causal conv"), ["stream"], "gives other streamed outputs"),
    "crash": (crashing, recipe("dense"), ["predict"], "crashes with ValueError"),
}


def faults_in(model, actions):
    found = []
    live(12, 0, found.append, st.just(model), actions, until=lambda: bool(found))
    return found


@pytest.mark.parametrize("name", PLANTED)
def test_the_machine_finds(name, monkeypatch):
    plant, model, actions, words = PLANTED[name]
    with monkeypatch.context() as patch:
        plant(patch)
        [teller] = faults_in(model, actions)
    assert teller.fault.args[0].startswith(words)
    assert not retold(teller.story).fault


def test_a_fault_is_cut_down_to_a_script_that_shows_it(monkeypatch):
    crashing(monkeypatch)
    model = Recipe("sequential", "floats", (Block(("dense", "conv"), "add"),), "mean")
    [teller] = faults_in(model, ["predict", "set_weights"])
    assert str(shortest(teller).story).splitlines() == [
        "life = Life(Recipe('functional', 'floats', (), 'steps'))",
        "life.predict()",
    ]
