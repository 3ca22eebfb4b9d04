"""The check of a whole model: the search for leaks, and then what it would learn."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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
from keras_varlen._inputs.examples import Batch, Examples
from keras_varlen._inputs.feeder import Feeder
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_examples
from keras_varlen._keras import get_mask, hooks, own_call, sublayers
from keras_varlen._reading.shapes import max_width
from keras_varlen._tools.check import advice, state
from keras_varlen._tools.check.advice import RecordedCall
from keras_varlen._tools.check.alone import change, quickest_engine, valid_values
from keras_varlen._tools.check.direct import HostTensor
from keras_varlen._tools.check.verdict import COUNTS, judge
from keras_varlen.testing._subject import probe

_TOLERANCE = 1e-4
_REPEATS = 4  # Two draws of a light noise may well be equal.
_CURE = (
    "A layer reads the padding: put `kv.layers.SequenceMask` before it, or wrap it in "
    "`kv.layers.KeepMask`."
)

_Calls = list[RecordedCall]  # Of one run. The call of the model itself is the last.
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
    finder = _Finder(model, examples, tolerance)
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


class _Finder:
    """Looks for a leak: runs each example alone and in padded batches, and reads the model."""

    def __init__(self, model: keras.Model, examples: Examples, tolerance: float) -> None:
        self.model, self.examples, self.tolerance = model, examples, tolerance
        self.rows, self.left = examples.filled(), examples.signature.pads_left
        self.feeder = Feeder(model, examples.signature, as_given=True)
        self.alone: list[_Calls] = []
        self._leak, self._reading = judge(model, examples.signature, training=True)
        self._has_moved = False

    def move_padding_left(self) -> bool:
        """After `find`, prepares a search with padding on the left, if the model can take that."""
        signature = self.examples.signature.on_the_left()
        if signature is None or not self.alone:
            return False
        self.batches, self.examples = self.batches[1:2], replace(self.examples, signature=signature)
        self.feeder.signature, self.left, self._has_moved = signature, True, True
        return True

    def find(self) -> str | None:
        """Describes the first leak, and what to do about it."""
        if self._reading.is_fixed:  # No row runs alone, so the reading must do.
            cure = advice.needs_width(self.model)
            return self._leak and f"Padding can change the results: {self._leak}. {cure}"
        if not self.alone and (problem := self._run_alone()):
            return problem
        tight = self._run(self.examples.batch(self.rows))
        problems = (self._compare(batch, tight) for batch in self.batches)
        return next(filter(None, problems), None) or self._read(tight)

    def _run(self, batch: Batch, calls: _Calls | None = None) -> _Calls:
        calls = [] if calls is None else calls
        with state.untouched(self.model) as scope, advice.recording(self.model, calls):
            self.feeder(batch, training=False)
        calls[-1].losses = [host(ops.sum(y)) for y in scope.losses]
        for call, *same in zip(calls, *self.alone, strict=False):
            call.alone = [each.outputs for each in same]
        return calls

    def _run_alone(self) -> str | None:
        """Runs each row alone, and says why if that gives nothing to compare with."""
        for row in self.rows:
            calls: _Calls = []
            batch = self.examples.batch([row])
            try:
                self.alone.append(self._run(batch, calls))
            except Exception as error:  # A user's model may raise anything.
                where = f"It fails in {calls[-1]}." if calls else advice.summary(error)
                return (
                    f"The model cannot run a sequence of {self._steps(batch)} steps without "
                    f"padding, so its results depend on the padded width. {where} "
                    + advice.without_width(self.model)
                )
        for index, same in enumerate(zip(*map(_scored, self.alone), strict=False)):
            found = np.concatenate([y.array[valid_values(y, [y], self.left)] for y in same])
            if is_float(found.dtype) and found.size and np.isnan(found).all():
                return (
                    f"Result {index} of the model is all NaN on the rows alone, so nothing can be "
                    "compared. Look for a NaN in the data or in the weights."
                )
        return None

    @functools.cached_property
    def batches(self) -> list[Batch]:
        """Padded batches, none wider than a row that the model could take."""
        if not self.examples.width:
            return [self.examples.batch(self.rows)]
        # Strides may need a width that they divide, and a table of positions ends somewhere.
        little, _ = max_width(self._longer, (1, 2, 4, 8, 16, 32, 0))
        wanted = (self.examples.width + 4) // max(little, 1) * little
        much, _ = max_width(self._longer, (*filter(None, (wanted, wanted // 3, 2 * little)), 0))
        paddings = (little, 0), (much or little, 1000), (little, np.nan)
        return [self.examples.repadded(self.rows, *each) for each in paddings]

    def _longer(self, extra: int) -> list[np.ndarray]:
        """The outputs for a longer row, unless a NaN in them would say nothing of its length."""
        if not extra:
            return []
        lengths = {level: [int(n.max()) + extra] for level, n in self.examples.longest.items()}
        outputs = self._run(self.examples.cut(1, lengths).batch([0]))[-1].outputs
        known = (y.array for calls in self.alone for y in calls[-1].outputs)
        has_nan = any(is_float(y.dtype) and np.isnan(y).any() for y in known)
        return [] if has_nan else [y.array for y in outputs]

    def _compare(self, batch: Batch, tight: _Calls) -> str | None:
        calls, case = self._run(batch), self.case(batch)
        if change(_scored(calls), map(_scored, self.alone), self.left, self.tolerance):
            for index, call in enumerate(calls):
                if found := change(call.outputs, call.alone, self.left, self.tolerance):
                    what = f"Padding changes the outputs of {call} {found[1]}, {case}."
                    if self._has_moved:
                        return f"{what} It takes only padding that follows the valid steps."
                    return f"{what} {advice.for_last(calls[: index + 1])}"
            return f"Padding changes the model's outputs, {case}."
        losses = np.array(calls[-1].losses), np.array(tight[-1].losses)
        if difference(*losses, self.tolerance, like=np.ones(1)):
            return f"Padding changes `model.losses`, {case}. {advice.for_losses(calls)}"
        return advice.counted_in_training(calls) or advice.unmasked_output(calls)

    def _read(self, calls: _Calls) -> str | None:
        """A leak that other data would show."""
        what, reading = "can change the results, though not on these rows", self._reading
        # A layer that takes the mask may count steps in a way that padding cannot shift.
        if self._has_moved and reading.lag and not (reading.mixes or reading.looks_back):
            return f"Padding on the left {what}: {COUNTS}."
        if self._leak:
            cure = advice.for_culprit(reading.path[-1], calls) if reading.path else ""
            return f"Padding {what}: {self._leak}. {cure}"
        return advice.repeated_to_width(self.model) if advice.has_masks(calls) else None

    def _steps(self, batch: Batch) -> str:
        return " and ".join(map(str, batch.widths(self.examples.signature).values()))

    def case(self, batch: Batch) -> str:
        if not batch.lengths:
            return "in a batch"
        return f"with rows padded {'on the left ' * self.left}to {self._steps(batch)} steps"


class _Learning:
    """What training would see of the padding: gradients, updated variables and added losses."""

    def __init__(self, finder: _Finder) -> None:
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
        variables = model.variables
        names: list[tuple[str, int]] = []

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


def _scored(calls: _Calls) -> list[HostTensor]:
    """The model's outputs. Integers may hide a change, so the floats behind them count too."""
    *inner, last = calls
    if all(y.array.dtype.kind not in "iub" for y in last.outputs):
        return last.outputs
    rounded = [y for call in inner for y in call.rounded]
    floats = [call.outputs for call in inner if any(is_float(y.array.dtype) for y in call.outputs)]
    return [*last.outputs, *rounded, *(floats[-1] if floats else [])]


def _only_adds_noise(layer: keras.Layer) -> bool:
    """Whether training makes no other difference to it, as to a dropout or an LSTM with one."""
    parts = sublayers(layer)
    learns = any(isinstance(part, keras.layers.BatchNormalization) for part in parts)
    return any(map(pure.is_seed, layer.variables)) and not (learns or any(map(is_users, parts)))


def _without_noise(_: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs | ({"training": False} if "training" in kwargs else {}))
