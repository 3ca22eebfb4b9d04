"""What training would see of a model's padding: gradients, updated variables and added losses."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._analysis.kinds import is_users
from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import pure
from keras_varlen._core.values import difference, host, is_float, to_tensor
from keras_varlen._inputs.examples import Batch
from keras_varlen._keras import get_mask, hooks, own_call, sublayers
from keras_varlen._tools.check import state
from keras_varlen._tools.check.direct import HostTensor
from keras_varlen._tools.check.leaks import Finder
from keras_varlen.testing._observe import observer, probe

_CURE = (
    "A layer reads the padding: put `kv.layers.SequenceMask` before it, or wrap it in "
    "`kv.layers.KeepMask`."
)
_REPEATS = 4  # Two draws of a light noise may well be equal.

_Named = dict[tuple[str, int], np.ndarray]  # By their words, and a number since paths may repeat


class _Seen(NamedTuple):
    everything: _Named  # What a call left behind, what it gave, and its gradients
    gradients: _Named
    drew_noise: bool


def changed_in_learning(finder: Finder) -> str | None:
    """After `finder.find()`, describes the first thing to learn from that padding changes."""
    if not finder.alone:
        return None
    with finder.running():
        found = next(filter(None, _changes(finder)), None)
    return found and f"{found} {_CURE}"


def _changes(finder: Finder) -> Iterator[str | None]:
    examples, places = finder.examples, range(len(finder.rows))
    singles = [examples.batch([row]) for row in finder.rows]
    if finder.model.trainable_weights:
        parts = [_observe(finder, singles[i], [i], False).gradients for i in places]
        total = {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}
        for batch in finder.batches:
            found = _first_change(_observe(finder, batch, places, False).gradients, total, finder)
            yield found and f"Padding changes {found}, {finder.case(batch)}."

    # In training, a row has other statistics alone than among others. So all rows are compared
    # with themselves at the least width, and the shortest, padded, with itself alone.
    yield _in_training(finder, examples.batch(finder.rows), finder.batches[-2:], places)
    if finder.longest:
        shortest = min(places, key=lambda i: sum(singles[i].widths(examples.signature).values()))
        widths = finder.batches[0].widths(examples.signature)
        padded = examples.batch([finder.rows[shortest]], widths)
        try:
            _observe(finder, singles[shortest], [shortest], True)
        except ValueError:  # Torch's own normalisation refuses to train on one value.
            return
        yield _in_training(finder, singles[shortest], [padded], [shortest])


def _in_training(
    finder: Finder, tight: Batch, batches: list[Batch], places: Sequence[int]
) -> str | None:
    def observe(batch: Batch) -> _Named:
        return _observe(finder, batch, places, True).everything

    first = _observe(finder, tight, places, True)
    for batch in batches:
        actual, expected = observe(batch), first.everything
        found = _first_change(actual, expected, finder)
        again = (_first_change(observe(tight), expected, finder) for _ in range(_REPEATS))
        if found and (first.drew_noise or any(again)):
            # Noise depends on the shape of a batch, so only a new NaN says anything.
            spoilt = {name: np.where(np.isnan(y), y, 0) for name, y in actual.items()}
            found = _first_change(spoilt, {name: 0 * y for name, y in expected.items()}, finder)
        if found:
            return f"In training, padding changes {found}, {finder.case(batch)}."
    return None


def _first_change(actual: _Named, expected: _Named, finder: Finder) -> str | None:
    for name in filter(actual.__contains__, expected):
        scale = np.abs(np.nan_to_num(expected[name])).max(initial=1, keepdims=True)
        if size := difference(actual[name], expected[name], finder.tolerance, like=scale):
            return f"{name[0]} {size}"
    return None


def _observe(finder: Finder, batch: Batch, places: Sequence[int], training: bool) -> _Seen:
    """Runs a batch that holds those of the finder's rows. Added losses count only in training."""
    model, variables = finder.model, finder.model.variables
    alone = [finder.alone[place].calls[-1].outputs for place in places]
    updated: list[keras.Variable] = []
    seeds: list[keras.Variable] = []

    def valid(index: int, shape: Any, mask: np.ndarray | None) -> np.ndarray:
        return HostTensor(np.zeros(shape), mask).valid([row[index] for row in alone], finder.left)

    def call(x: list[Tensor]) -> Nest:
        """The added losses, the new values of the updated variables, and the outputs."""

        def run() -> Nest:
            with own_call(training):  # A functional model's `call` does not pass the flag on.
                outputs = tree.flatten(finder.feeder(batch._replace(x=x), training=training))
            dense = [y for y in outputs if not native.is_ragged(y)]
            return list(map(native.read, variables)), dense

        (new, outputs), did = pure.call(run, variables, list(map(native.read, variables)), 0)
        seeds.extend(filter(pure.is_seed, [*did.seeds, *did.borrowed]))
        chosen = [i for i, v in enumerate(variables) if v.path in did.updated]
        updated.extend(variables[i] for i in chosen)
        added = [ops.cast(ops.sum(y), "float32") for y in did.losses if training]
        return sum(added, ops.zeros(())), [new[i] for i in chosen], outputs

    def loss(index: int, y: Tensor) -> Tensor:
        if index <= len(updated):
            return 0.0 if index else y
        chosen = to_tensor(valid(index - 1 - len(updated), y.shape, host(get_mask(y))))
        return ops.sum(ops.where(chosen, probe(ops.where(chosen, y, 0)), 0))

    noise = list(filter(_only_adds_noise, sublayers(model))) if training else []
    shapes = {path: x.shape for path, x in state.foreign(model).items()}
    with state.untouched(model), hooks.watching(noise, _without_noise):
        seen = observer(call, model.trainable_weights, loss)(batch.x)
        # What changes its shape is a cache, such as a table of positions.
        states = {
            (f"the new value of {path!r}", 0): state.read(x)
            for path, x in state.foreign(model).items()
            if x.shape == shapes.get(path)
        }

    (losses, *results), first = seen.results, len(updated)
    for v, y in zip(updated, results, strict=False):
        states[f"the new value of {v.path!r}", id(v)] = y
    masked = zip(results[first:], seen.masks[1 + first :], strict=True)
    outputs = {
        (f"output {index}", 0): y[valid(index, y.shape, mask)]
        for index, (y, mask) in enumerate(masked)
        if is_float(y.dtype)  # Rounding may tip an integer.
    }
    pairs = zip(model.trainable_weights, seen.d_weights, strict=True)
    gradients = {(f"the gradient of {v.path!r}", id(v)): d for v, d in pairs}
    everything = states | {("`model.losses`", 0): losses} | outputs | gradients
    return _Seen(everything, gradients, bool(seeds))


def _only_adds_noise(layer: keras.Layer) -> bool:
    """Whether training makes no other difference to it, as to a dropout or an LSTM with one."""
    parts = sublayers(layer)
    learns = any(isinstance(part, keras.layers.BatchNormalization) for part in parts)
    return any(map(pure.is_seed, layer.variables)) and not (learns or any(map(is_users, parts)))


def _without_noise(_: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs | ({"training": False} if "training" in kwargs else {}))
