"""Proves that chunks give each series the results that it has whole and alone.

A recurrent layer that carries its state and takes the resets cuts the model in two. What goes into
it counts as an output, and what comes out as an input. The reader must find the rest step-wise.
One more trace then shows where each such layer gets its flags and its mask from.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import keras
from keras import ops, tree

from keras_varlen import layers, losses, metrics
from keras_varlen._analysis import kinds
from keras_varlen._backend import replicas
from keras_varlen._backend.programs.values import Value, behind
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import pure
from keras_varlen._core.lengths import one_mask
from keras_varlen._core.values import dtype_of
from keras_varlen._keras import author, compiled, get_mask, hooks, sublayers
from keras_varlen._reading import Call, Reading, Spec, origin, read, stand_in, tracing
from keras_varlen._reading.flow import Flow
from keras_varlen._reading.stand_ins import by_name
from keras_varlen._tools.check.state import stateful_layers
from keras_varlen._tools.fit import readings
from keras_varlen._tools.predict.predictor import kept_with
from keras_varlen.data import _model, _weighing
from keras_varlen.data._supply import Supply
from keras_varlen.layers._base import with_mask
from keras_varlen.layers._wrapper import Wrapper
from keras_varlen.losses import _functions
from keras_varlen.losses._functions import OVERLAPS, as_loss
from keras_varlen.metrics._masked import _RowMean

_OF_ROWS = metrics.ErrorRate, metrics.SpanF1, _RowMean
_ACROSS = "reads other steps or knows their places, which a reset or a border would change"
_CALL_IT = "Call it as `layer(kv.layers.SequenceMask()(x, valid_length), resets=resets)`"


def check(model: keras.Model, kind: str, supply: Supply) -> None:
    """Raises unless steps of this `kind` are exact on the chunks of a supply."""
    if replicas(model) > 1:
        _refuse(model, "its replicas would each need the state of their own rows. Use one device")
    if not compiled.is_stock(model, f"{kind}_step"):
        _refuse(model, f"its own `{kind}_step` may advance the state more than once for a batch")
    if kind != "predict":
        _check_scores(model, supply)
    x = supply.blanks()[0].x
    if not model.built:
        model(x)  # A batch without steps. Keras cannot make a state in a symbolic call.
    for layer in sublayers(model):
        if obstacle := _obstacle(layer, supply.plan.batching.batch_size):
            _refuse(model, f"{_named(layer)} {obstacle}")
    with kept_with(model, may_be_stateful=True) as kept:
        if _model.placed(kept.inputs, x, range(len(kept.inputs))) is None:
            _refuse(model, "it does not take the inputs `(x, valid_length, resets)`")
        key = "chunks", kind == "train", repr(tree.map_structure(_spec, x))
        kept.get(key, lambda: pure.outside_traces(lambda: _prove(model, supply, kind == "train")))


@contextlib.contextmanager
def states_restored(model: keras.Model) -> Iterator[None]:
    """Lets other data run in the middle of a series."""
    states = tree.flatten([getattr(layer, "states", []) for layer in stateful_layers(model)])
    values = [state.numpy() for state in states]
    yield
    for state, value in zip(states, values, strict=True):
        state.assign(value)


def _refuse(model: keras.Model, cause: str) -> NoReturn:
    raise ValueError(f"Model {model.name!r} cannot run on `Chunks`: {cause}.")


def _named(layer: Any) -> str:
    return f"layer {layer.name!r} ({type(layer).__name__})"


def _check_scores(model: keras.Model, supply: Supply) -> None:
    """A loss or a metric sees a chunk, so it must score each step alone."""
    given = compiled.losses_by_target(model, supply.table.targets)
    means = {mean.target: mean for mean in _weighing.means_of(supply.table, model)}
    for loss, mean in ((as_loss(loss), means[name]) for name, loss in given.items() if loss):
        inner = loss.loss if isinstance(loss, losses.Masked) else loss
        pools = isinstance(inner, OVERLAPS) or compiled.loss_axis(inner) == 1
        if pools or mean.over in ("rows", "filled"):
            _refuse(model, f"loss {loss.name!r} scores whole rows, and not each step alone")
        if inner is loss and not _functions.is_known(_functions.of_loss(loss)):
            _refuse(model, f"loss {loss.name!r} may mix steps. `kv.losses.Masked` checks that")
    for score in compiled.scores(model):
        inner = score.metric if isinstance(score, metrics.Masked) else score
        if isinstance(inner, _OF_ROWS) or getattr(score, "_by_row", False):
            _refuse(model, f"{score.name!r} scores whole rows, and not each step alone")
        if inner is score and _is_users_metric(score):
            name = getattr(score, "name", getattr(score, "__name__", score))
            _refuse(model, f"metric {name!r} may mix steps. `kv.metrics.Masked` keeps them apart")


def _is_users_metric(score: Any) -> bool:
    if isinstance(score, keras.metrics.Metric):
        return author(compiled.wrapped_function(score) or score) == "user"
    return not isinstance(score, str | keras.losses.Loss) and author(score) == "user"


def _obstacle(layer: keras.Layer, rows: int | None) -> str | None:
    """What rules a layer out, however it is called."""
    if layer.activity_regularizer is not None:
        return "has an activity penalty, which is one for each row, and so for each chunk"
    if kinds.padding_values(layer):
        return "masks a value, and a reset at a masked step would be lost"
    if isinstance(layer, layers.SequenceMask) and layer.side != "right":
        return "expects the padding on the left"
    if isinstance(layer, keras.layers.Bidirectional) and layer.stateful:
        return "reads backwards, from steps that a later chunk holds"
    if not _carries(layer):
        return None
    if origin(layer) != "keras_varlen":
        return "cannot reset inside a row. Use the layer of `kv.layers`"
    if layer.built and (held := tree.flatten(layer.states)[0].shape[0]) != rows:
        return f"holds the state of {held} rows, but batch_size={rows}"
    if not layer.return_sequences:
        return "gives one output a chunk. It needs `return_sequences=True`"
    is_causal = layer.time_behaviour == "causal"
    return None if is_causal else "reads backwards, from steps that a later chunk holds"


def _spec(x: Tensor) -> Spec:
    if len(x.shape) == 1:
        return Spec((None,), "int32", length_of=0)
    return Spec((None, None, *x.shape[2:]), dtype_of(x).replace("float64", "float32"), axes=(0,))


class _Cut:
    """A model as a call that gives its outputs, what the cut `layers` take, and `resets`."""

    def __init__(self, model: keras.Model, x: Nest) -> None:
        self._model, self._x = model, x
        self.layers: list[keras.Layer] = []
        self.unmasked: list[keras.Layer] = []  # Those whose statistics would count the padding
        self._taken: list[dict[str, list[Tensor]]] = []
        self.call = Call(self._run, list(map(_spec, tree.flatten(x))), [model], (), self._watch)

    def _run(self, tensors: list[Tensor], training: bool) -> Nest:
        self.layers, self._taken = [], []
        # `call` skips the check of the declared sizes.
        run = self._model.call if isinstance(self._model, keras.Function) else self._model
        with hooks.any_sizes(sublayers(self._model), nested=True):
            outputs = run(tree.pack_sequence_as(self._x, tensors), training=training)
        return tree.flatten(outputs), self._taken, tensors[-1]

    def _watch(self, layer: Any, own: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        self.unmasked += [layer] * readings.adds_up_padding(layer, args, kwargs)
        outputs = own(*args, **kwargs)
        if not (_carries(layer) or _wraps_stepwise(layer)):
            return outputs
        given = by_name(own, args, kwargs)
        sequences = tree.flatten(next(iter(given.values())))
        mask = one_mask([given.get("mask"), *map(get_mask, sequences)])
        if (lengths := given.pop("valid_length", None)) is not None:
            like = keras.KerasTensor(sequences[0].shape[:2], "bool")
            mask = stand_in(like, lengths, is_zeroed=True)
        taken = {n: [*filter(ops.is_tensor, tree.flatten(x))] for n, x in given.items()}
        self.layers.append(layer)
        self._taken.append(taken | {"mask": [] if mask is None else [mask]})
        # Final states stay as they are, so the reader refuses any use of them.
        steps, *states = outputs if getattr(layer, "return_state", False) else [outputs]
        steps = with_mask(stand_in(steps, (), is_zeroed=True), mask)
        return (steps, *states) if states else steps


def _carries(layer: Any) -> bool:
    return isinstance(layer, keras.layers.RNN) and layer.stateful


def _wraps_stepwise(layer: Any) -> bool:
    """The reader does not look into a wrapper, but the wrapper has read its layer itself."""
    ways = layer._known.values() if isinstance(layer, Wrapper) else ()
    return bool(ways) and all(isinstance(way, Reading) and way.is_stepwise for way in ways)


def _prove(model: keras.Model, supply: Supply, training: bool) -> None:
    cut, flags = _Cut(model, supply.blanks()[0].x), (False, True)[: 1 + training]
    reading = whole = read(cut.call, training=flags)
    if whole.mixes and not whole.lag and not whole.problem:  # An added loss may be what mixes.
        reading = read(cut.call, training=flags, losses=False)
    for flag in flags:
        traced = tracing.trace(cut.call, 3, [7], flag)
        if isinstance(traced, tracing.Trace):
            _check_calls(model, cut.layers, traced)
            if not reading.is_stepwise and (culprit := _culprit(cut.call, traced, flag)):
                _refuse(model, culprit)
    if not (reading.is_stepwise and isinstance(traced, tracing.Trace)):
        _refuse(model, reading.finding if reading.problem else f"it {_ACROSS}")
    if training and cut.unmasked:
        _refuse(model, f"the statistics of {_named(cut.unmasked[0])} count the padding")
    if reading.effects[0].updated:
        _refuse(model, f"it keeps state in {reading.effects[0].updated[0]}, which no reset clears")
    means = [mean.over for _, mean in readings.added_means(model, supply, training)]
    if means != ["steps" if whole.mixes else "nothing"] * len(traced.added):
        _refuse(model, "it adds a loss that is not a mean over all valid steps of the batch")


def _check_calls(model: keras.Model, called: list[keras.Layer], traced: tracing.Trace) -> None:
    _, taken, resets = tree.pack_sequence_as(traced.structure, traced.outputs)
    for layer, given in (pair for pair in zip(called, taken, strict=True) if _carries(pair[0])):
        if called.count(layer) > 1 or given.get("initial_state"):
            _refuse(model, f"{_named(layer)} loses its state to `initial_state` or a second call")
        if [*map(_uncast, given.get("resets", ()))] != [resets]:
            _refuse(model, f"{_named(layer)} is not given the input `resets` itself. {_CALL_IT}")
        if not any(map(_is_of_lengths, given["mask"])):
            _refuse(model, f"{_named(layer)} is not given the mask of `valid_length`. {_CALL_IT}")
    for value in behind(traced.outputs):
        if value.kind != "given" and value.op != "cast" and any(map(_is_lengths, value.operands)):
            _refuse(model, "it computes with `valid_length`, which is that of a chunk")


def _culprit(call: Call, wide: tracing.Trace, training: bool) -> str | None:
    """The first layer after which a step has read more than itself."""
    if isinstance(narrow := tracing.trace(call, 2, [5], training), tracing.Trace):
        flow = Flow(wide, narrow)
        for (path, ours), (_, theirs) in zip(wide.calls, narrow.calls, strict=False):
            facts, layer = list(map(flow.fact, ours, theirs)), path[-1]
            reaches = any(mark.lag or mark.ahead > 0 for each in facts for mark in each.marks)
            if reaches or flow.mixes or any(each.problem for each in facts):
                if isinstance(layer, keras.layers.RNN) and not layer.stateful:
                    return f"{_named(layer)} forgets its state. It needs `stateful=True`"
                return f"{_named(layer)} {_ACROSS}"
    return None


def _uncast(value: Value) -> Value:
    return _uncast(value.operands[0]) if value.op == "cast" else value


def _is_lengths(value: Value) -> bool:
    return (value := _uncast(value)).kind == "given" and value.detail.length_of is not None


def _is_of_lengths(mask: Value) -> bool:
    """Whether the lengths alone decide a mask. Any other might hide the step of a reset."""
    found: dict[Value, bool] = {}
    for value in behind([mask]):
        if value.kind != "given":
            found[value] = all(map(found.get, value.operands))
        else:
            taken = value.operands[len(value.detail.masked) :]
            masks = [*filter(_is_lengths, value.operands)] or taken
            is_passed_on = value.detail.is_mask and masks and all(map(found.get, masks))
            found[value] = bool(_is_lengths(value) or is_passed_on)
    return found[mask] and any(map(_is_lengths, found))
