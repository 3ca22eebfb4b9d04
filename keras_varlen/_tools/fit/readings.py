"""What training must know of a model: its leaks, its added losses, and whether its rows meet."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
from keras import tree

from keras_varlen import layers, losses, metrics
from keras_varlen._backend.types import Nest
from keras_varlen._core import pure
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_signature
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import compiled, from_keras, get_mask, operations_in, sublayers
from keras_varlen._keras.compiled import wrapped_function
from keras_varlen._reading import Call, Reading, declared, origin, read
from keras_varlen._reading.sums import added_losses
from keras_varlen._tools.check import advice
from keras_varlen._tools.check.verdict import judge_call, model_call, numbered_axes
from keras_varlen._tools.predict.predictor import Made, kept_with
from keras_varlen.data import _model
from keras_varlen.data._supply import Supply
from keras_varlen.data._table import Table
from keras_varlen.data._weighing import Mean
from keras_varlen.layers._base import SequenceLayer
from keras_varlen.layers._wrapper import DECLARE, unpadded_layers
from keras_varlen.losses._functions import accuracy, crossentropy

_STEPS = "train_step", "test_step", "compute_loss", "compute_metrics"


def _signature_for(taken: ModelInputs, table: Table) -> ModelSignature | None:
    """The signature of a model as these batches feed it, if they fit its inputs."""
    if (found := _model.placed(taken, table.form, range(len(taken)))) is None:
        return None
    signature = read_signature(taken, {taken.names[i]: x.entry for i, x in found.items()})
    fillers = {index: table.fields[x.name].filler for index, x in found.items() if not x.is_length}
    inputs = (
        replace(each, padding_value=fillers.get(each.index) or None)
        if each.padding_value is None
        else each
        for each in signature.inputs
    )
    return replace(signature, inputs=tuple(inputs))


def _once(
    model: keras.Model, table: Table, key: Any, find: Callable[[Call, ModelSignature], Made]
) -> Made | None:
    """A finding that the model keeps, or None if the batches are not laid out as it is called."""
    with kept_with(model, may_be_stateful=True) as kept:
        if (signature := _signature_for(kept.inputs, table)) is None:
            return None
        key = key, *map(repr, signature.inputs)
        return kept.get(key, lambda: find(model_call(model, signature), signature))


def refuse_leak(model: keras.Model, supply: Supply) -> None:
    """Raises if padding can change a model's outputs, statistics or added losses."""
    if supply.padding_share == 0 and not supply.is_transformed:
        return

    def find(call: Call, signature: ModelSignature) -> tuple[str | None, Reading]:
        shapes: dict[keras.Layer, set[tuple[int, ...]]] = {}

        def watcher(operation: Any, own: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
            outputs = own(*args, **kwargs)
            if adds_up_padding(operation, args, kwargs):
                shapes.setdefault(operation, set()).add(tuple(tree.flatten(outputs)[0].shape[1:]))
            return outputs

        leak, reading = judge_call(replace(call, watcher=watcher), signature, True, rows=False)
        for layer in (layer for layer, seen in shapes.items() if len(seen) > 1):
            counts = "counts the padding in its statistics or its activity penalty"
            leak = leak or f"layer {layer.name!r} ({type(layer).__name__}) {counts}"
        return leak, reading

    leak, reading = _once(model, supply.table, "leak", find) or (None, Reading([]))
    if leak is None:
        return
    flattens = any(
        isinstance(x, keras.layers.Flatten | keras.layers.Reshape) for x in sublayers(model)
    )
    if reading.is_fixed or (flattens and not reading.outputs):
        cure = advice.needs_width(model)
    elif not reading.outputs:
        cure = DECLARE
    elif compiled.is_stock(model, *_STEPS):
        cure = "`kv.convert` makes a copy that is exact. Compile that copy, and train it."
    else:
        cure = (
            "`kv.convert` makes a copy that is exact, but without this model's own steps. Call "
            "that copy inside a model that has them."
        )
    cure = advice.repeated_to_width(model) or cure
    raise ValueError(f"Padding can change the results of {model.name!r}: {leak}. {cure}")


def adds_up_padding(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if _normalises(operation):
        is_masked = kwargs.get("mask") is not None or get_mask(args[0]) is not None
        if not is_masked:
            return True
    is_penalised = getattr(operation, "activity_regularizer", None) is not None
    return is_penalised and origin(operation) != "keras_varlen"


def _normalises(operation: Any) -> bool:
    return isinstance(operation, keras.layers.BatchNormalization) and operation.trainable


def added_means(
    model: keras.Model, supply: Supply, training: bool
) -> list[tuple[keras.Layer, Mean]]:
    """What each loss that a layer adds is a mean over, in the order of the calls."""
    table, plan = supply.table, supply.plan

    def find(call: Call, signature: ModelSignature) -> list[tuple[Any, Any, bool]]:
        unmasked = set()

        def watcher(opened: set[Any], layer: Any, own: Any, /, *args: Any, **kwargs: Any) -> Nest:
            if all(get_mask(x) is None for x in tree.flatten(args)):
                unmasked.add(layer)
            is_wrapper = isinstance(layer, layers.KeepMask) and not layer.runs_unpadded
            is_open = layer in opened or (is_wrapper and _may_add(layer))
            return (own.__wrapped__ if is_open else own)(*args, **kwargs)

        def added(opened: set[Any]) -> list[tuple[Any, Any]]:
            return added_losses(replace(call, watcher=functools.partial(watcher, opened)), training)

        # A declared layer shows its losses only if it is traced, which may be impossible.
        told = set(filter(declared, own_layers(model)))
        found = pure.outside_traces(lambda: (told and added(told)) or added(set()))
        levels: dict[Any, Any] = {n: level for level, n in numbered_axes(signature).items()}
        return [(layer, levels.get(over, over), layer in unmasked) for layer, over in found]

    def mean(layer: keras.Layer, over: Any, is_unmasked: bool) -> Mean:
        has_empty_rows = plan.counts is None or plan.rows.sum() > plan.counts.sum()
        is_blind = over in ("rows", "nothing") and is_unmasked and origin(layer) == "user"
        if is_blind and has_empty_rows and plan.batching.has_empty_rows:
            raise ValueError(
                f"Layer {layer.name!r} adds a loss over all rows, so the empty ones that complete "
                "a batch would count in it. Leave out `fill`, or give a number of examples that "
                "fills each batch, or make that value an output which has a loss."
            )
        if over in ("rows", "nothing", None):
            return Mean(over or "nothing")
        for name, each in zip(tree.flatten(table.inputs), table.signature.inputs, strict=True):
            if over in each.levels:
                return Mean("steps", axis=(name, len(over) - 1))
        raise ValueError(
            f"Layer {layer.name!r} adds a loss that is not just a mean over rows, or over the "
            "valid steps of an input, so its batches cannot be weighed. Give each term its own "
            "`add_loss`, and for other steps take the mean of each row first."
        )

    found = _once(model, table, ("added", training), find) if _may_add(model) else None
    return [(each[0], mean(*each)) for each in found or ()]


def own_layers(model: keras.Layer) -> list[keras.Layer]:
    """The user's layers, but for those that run unpadded, whose losses are means over rows."""
    parts = sublayers(model)
    unpadded = {id(x) for each in unpadded_layers(model) for x in sublayers(each)}
    return [part for part in parts if origin(part) == "user" and id(part) not in unpadded]


def holds_our_layers(model: keras.Layer) -> bool:
    return any(isinstance(part, SequenceLayer) for part in sublayers(model))


def _may_add(model: keras.Layer) -> bool:
    return any(origin(part) == "user" or part.activity_regularizer for part in sublayers(model))


def takes_repeated_rows(model: keras.Model, table: Table, training: bool) -> bool:
    """Whether further rows of weight 0 are proved to change no gradient, statistic or figure."""
    parts = operations_in(model)
    if not compiled.is_stock(model, *_STEPS) or not all(map(_weighs_rows, compiled.scores(model))):
        return False
    if any(getattr(x, "activity_regularizer", None) or getattr(x, "stateful", 0) for x in parts):
        return False

    def find(call: Call, _: ModelSignature) -> bool:
        rows: list[int] = []
        has_rows: dict[int, bool] = {}  # Whether a normalisation's rows are those of the batch

        def watcher(operation: Any, own: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
            if operation is model:
                rows.append(tree.flatten(args)[0].shape[0])
            if _normalises(operation):
                is_same = tree.flatten(args)[0].shape[0] == rows[-1]
                has_rows[id(operation)] = has_rows.get(id(operation), True) and is_same
            return own(*args, **kwargs)

        found = read(replace(call, watcher=watcher), training=(training,), steps=False)
        is_apart = not (found.problem or found.mixes or any(x.losses for x in found.effects))
        return is_apart and all(has_rows.get(id(x)) for x in filter(_normalises, parts) if training)

    return bool(_once(model, table, ("rows", training), find))


def _weighs_rows(score: Any) -> bool:
    """Whether a loss or a metric is known to score each row alone, and to honour its weight."""
    if isinstance(score, losses.CTC):
        return score.too_long == "raise"
    if isinstance(score, losses.CRF | metrics.ErrorRate | metrics.SpanF1):
        return True
    if isinstance(score, losses.Masked | metrics.Masked):
        return _weighs_rows(score.loss if isinstance(score, losses.Masked) else score.metric)
    function = wrapped_function(score) or getattr(score, "fn", score)
    function = keras.losses.get(function) if function in ("circle", "dice", "tversky") else function
    if function in (keras.losses.circle, keras.losses.dice, keras.losses.tversky):
        return False
    return isinstance(function, str) or function in (accuracy, crossentropy) or from_keras(function)
