"""The check of a whole model: the search for leaks, and then what it would learn."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._analysis.kinds import is_users
from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import pure
from keras_varlen._core.checks import PaddingWarning
from keras_varlen._core.values import allowing_for_rounding, difference, host, is_float
from keras_varlen._inputs.examples import Batch
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_examples
from keras_varlen._keras import get_mask, hooks, own_call, sublayers
from keras_varlen._tools.check import state
from keras_varlen._tools.check.alone import quickest_engine, valid_values
from keras_varlen._tools.check.direct import HostTensor
from keras_varlen._tools.check.leaks import Finder
from keras_varlen.testing._subject import probe

_TOLERANCE = 1e-4
_REPEATS = 4  # Two draws of a light noise may well be equal.
_CURE = (
    "A layer reads the padding: put `kv.layers.SequenceMask` before it, or wrap it in "
    "`kv.layers.KeepMask`."
)

_Named = dict[tuple[str, int], np.ndarray]  # By their words, and a number since paths may repeat


def assert_padding_invariant(
    model: keras.Model, sequences: Any, *, tolerance: float = _TOLERANCE, axes: Any = None
) -> None:
    """Checks that padding changes nothing that training or scoring a model would see.

    The check covers the model's outputs and their masks, its `losses`, its gradients, and the batch
    statistics or other variables that it updates, in inference and in training. Each sequence
    runs alone, and then all run together in batches of several widths.

    If the model takes lengths, the padding holds several values, including NaN. Otherwise the
    padding holds the value that the model masks, or zero. Where a mask input or such a value can
    mark padding on the left, that side is tried too. The model is also read, which finds a leak
    that only other data would show. It is not changed.

    Dropout is switched off for the comparison. Noise that your own code draws cannot be, and a
    `kv.PaddingWarning` then says what was not compared.

    Args:
        model: Any built Keras model, made of Keras' layers or of this package's.
        sequences: A few unpadded sequences of different lengths. For a model with several
            inputs, give a dict or tuple, as for `kv.predict`.
        tolerance: The largest change allowed, relative to the size of the feature that changes.
            The default widens to 2e-2 for a model with 16-bit layers, and to 1e-2 on a GPU that
            multiplies in TF32.
        axes: What each input is, where the model does not show it, as in `kv.predict`.

    Raises:
        AssertionError: If padding has an effect. The message names the first layer whose valid
            outputs change, by how much, where the mask was lost, and what to use instead.
        ValueError: If the model is stateful.

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D()])
        >>> kv.testing.assert_padding_invariant(model, [[[-3.0], [-1.0]]])
        Traceback (most recent call last):
        AssertionError: Padding changes the outputs of layer 'global_max_pooling1d...' ...
    """
    cure = "No row can run alone, so check the model built with `stateful=False`."
    state.refuse_stateful(model, cure)
    examples = read_examples(ModelInputs(model), sequences, axes)
    if not len(examples.filled()):
        raise ValueError("`sequences` must hold at least one sequence that is not empty.")
    if not examples.width and len(examples) < 2:
        raise ValueError("The model pads its own batches, so give it texts of several lengths.")
    if tolerance == _TOLERANCE:
        dtypes = [layer.compute_dtype for layer in sublayers(model)]
        tolerance = allowing_for_rounding(tolerance, dtypes, 2e-2)
    finder = Finder(model, examples, tolerance)
    learning = _Learning(finder)
    with quickest_engine(examples.width):
        problem = finder.find() or learning.find()
        if not problem and finder.move_padding_left():
            problem = finder.find() or learning.find()
    if problem:
        raise AssertionError(f"{problem} `kv.convert` mends most leaks for you.")
    if learning.met_noise:
        warnings.warn(
            f"Model {model.name!r} draws noise of its own, which differs with the padded width. So "
            "its outputs, losses, gradients and statistics in training were checked only for NaN. "
            "To compare them too, check the model with that noise switched off.",
            PaddingWarning,
            stacklevel=2,
        )


class _Learning:
    """What training would see of the padding: gradients, updated variables and added losses."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self.met_noise = False  # Whether noise has kept it from comparing something
        self._drew_noise = False  # Whether the latest call advanced a seed

    def find(self) -> str | None:
        """After the finder has run, describes the first such thing that padding changes."""
        found = next(filter(None, self._changes()), None) if self._finder.alone else None
        return found and f"{found} {_CURE}"

    def _changes(self) -> Iterator[str | None]:
        finder, examples = self._finder, self._finder.examples
        places, singles = range(len(finder.rows)), [examples.batch([row]) for row in finder.rows]
        if finder.model.trainable_weights:
            parts = [self._observe(singles[i], [i], False) for i in places]
            total = {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}
            for batch in finder.batches:
                found = self._first_change(self._observe(batch, places, False), total)
                yield found and f"Padding changes {found}, {finder.case(batch)}."

        # In training, a row has other statistics alone than among others. So all rows are compared
        # with themselves at the least width, and the shortest, padded, with itself alone.
        yield self._in_training(examples.batch(finder.rows), finder.batches[-2:], places)
        if examples.width:
            shortest = int(np.sum([*examples.longest.values()], axis=0)[finder.rows].argmin())
            widths = finder.batches[0].widths(examples.signature)
            padded = examples.batch([finder.rows[shortest]], widths)
            try:
                self._observe(singles[shortest], [shortest], True)
            except ValueError:  # Torch's own normalisation refuses to train on one value.
                return
            yield self._in_training(singles[shortest], [padded], [shortest])

    def _in_training(self, tight: Batch, batches: list[Batch], places: Sequence[int]) -> str | None:
        expected = self._observe(tight, places, True)
        for batch in batches:
            found = self._first_change(actual := self._observe(batch, places, True), expected)
            again = (self._observe(tight, places, True) for _ in range(_REPEATS))
            if found and (self._drew_noise or any(self._first_change(y, expected) for y in again)):
                # Noise depends on the shape of a batch, so only a new NaN says anything.
                self.met_noise = True
                spoilt = {name: np.where(np.isnan(y), y, 0) for name, y in actual.items()}
                found = self._first_change(spoilt, {name: 0 * y for name, y in expected.items()})
            if found:
                return f"In training, padding changes {found}, {self._finder.case(batch)}."
        return None

    def _first_change(self, actual: _Named, expected: _Named) -> str | None:
        for name in filter(actual.__contains__, expected):
            scale = np.abs(np.nan_to_num(expected[name])).max(initial=1, keepdims=True)
            if size := difference(actual[name], expected[name], self._finder.tolerance, like=scale):
                return f"{name[0]} {size}"
        return None

    def _observe(self, batch: Batch, places: Sequence[int], training: bool) -> _Named:
        """The gradients of a batch that holds those of the finder's rows.

        In training, they follow what the call leaves behind and what it gives.
        """
        finder, model = self._finder, self._finder.model
        alone = list(zip(*(finder.alone[place][-1].outputs for place in places), strict=True))
        variables, names = model.variables, []

        def call() -> Nest:
            with own_call(training):  # A functional model's `call` does not pass the flag on.
                outputs = tree.flatten(finder.feeder(batch, training=training))
            dense = [y for y in outputs if not native.is_ragged(y)]
            return list(map(native.read, variables)), dense

        def run(_: Nest) -> tuple[Tensor, list[Tensor]]:
            (new, outputs), did = pure.call(call, variables, list(map(native.read, variables)), 0)
            self._drew_noise = any(map(pure.is_seed, [*did.seeds, *did.borrowed]))
            updated = ((v, y) for v, y in zip(variables, new, strict=True) if v.path in did.updated)
            seen = {(f"the new value of {v.path!r}", id(v)): y for v, y in updated}
            added = (ops.cast(ops.sum(y), "float32") for y in did.losses if training)
            loss = seen["`model.losses`", 0] = sum(added, ops.zeros(()))
            for index, (y, rows) in enumerate(zip(outputs, alone, strict=False)):
                if is_float(y.dtype):  # Rounding may tip an integer.
                    blank = HostTensor(np.zeros(y.shape), host(get_mask(y)))
                    valid = np.flatnonzero(valid_values(blank, rows, finder.left))
                    seen[f"output {index}", 0] = y = ops.take(ops.ravel(y), valid)
                    loss = loss + probe(y)
            names.extend(seen)
            return loss, list(seen.values())

        noise = list(filter(_only_adds_noise, sublayers(model))) if training else []
        shapes = {path: x.shape for path, x in state.foreign(model).items()}
        with state.untouched(model), hooks.watching(noise, _without_noise):
            results, _, slopes = native.differentiate(run, {}, model.trainable_weights)
            # What changes its shape is a cache, such as a table of positions.
            found = {
                (f"the new value of {path!r}", 0): state.read(x)
                for path, x in state.foreign(model).items()
                if x.shape == shapes.get(path)
            }
        found.update(zip(names, map(host, results), strict=True))
        pairs = zip(model.trainable_weights, slopes, strict=True)
        gradients = {(f"the gradient of {v.path!r}", id(v)): host(d) for v, d in pairs}
        return found | gradients if training else gradients


def _only_adds_noise(layer: keras.Layer) -> bool:
    """Whether training makes no other difference to it, as to a dropout or an LSTM with one."""
    parts = sublayers(layer)
    learns = any(isinstance(part, keras.layers.BatchNormalization) for part in parts)
    return any(map(pure.is_seed, layer.variables)) and not (learns or any(map(is_users, parts)))


def _without_noise(_: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs | ({"training": False} if "training" in kwargs else {}))
