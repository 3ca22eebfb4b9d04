"""The three wrappers: on the whole batch, in groups of rows, and without any padding."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import is_tensor, sizes_agree, to_tensor
from keras_varlen._engine import grouping
from keras_varlen._engine.grouping import cost
from keras_varlen._engine.grouping.job import UnfitError, refuse_updates
from keras_varlen._engine.grouping.whole import Whole, valid_steps
from keras_varlen._keras import get_mask, sublayers
from keras_varlen._reading import Call, Reading, Spec, declared, read_wrapped
from keras_varlen._reading.reading import Padding
from keras_varlen._reading.tracing import OWN_STATE
from keras_varlen.layers import _inner
from keras_varlen.layers._wrapper import OWN_KEYWORDS, Way, WrappedCall, Wrapper


@keras.saving.register_keras_serializable("keras_varlen")
class KeepMask(Wrapper):
    """Runs a step-wise layer or function that would drop the mask, and puts the mask back.

    "Step-wise" means that each output step depends only on the same step of the input. The
    output's padding is zero, and padding reaches no gradient. With a list of inputs, as for a
    merge layer, a step is valid if it is valid in any input that has a mask.

    The wrapper reads what its layer does. One that is causal, or uses the mask rightly, runs on
    each row's valid steps moved to the front. Any other runs as in `kv.layers.Unpadded`, with a
    warning that this is slow.

    Args:
        layer: A layer or function. A function is saved as in `keras.layers.Lambda`.

    Examples:
        >>> x = kv.layers.SequenceMask()(np.array([[[1.0], [2.0], [9.0]]]), [2])
        >>> y = kv.layers.KeepMask(lambda x: x + 1)(x)
        >>> keras.ops.convert_to_numpy(kv.layers.GlobalAveragePooling1D()(y)).item()
        2.5
    """

    _regroups = False
    padding: Padding = "a valid step"  # For a layer that `time_behaviour` spares a reading
    has_effects = False  # Whether `kv.convert` found that its layer adds a loss or updates

    def build(self, input_shape: Nest) -> None:
        if not self.layer.built and type(self.layer).build is not keras.Layer.build:
            self.layer.build(input_shape)

    def call(self, inputs: Nest, mask: Nest = None, training: bool | None = None) -> Nest:
        return self._call(self._wrapped(inputs, mask, training))

    def _wrapped(self, inputs: Nest, mask: Nest = None, training: Any = None, **_: Any) -> Any:
        """A single `mask` replaces the masks that the inputs have, or else describes the first."""
        if len(tree.flatten(mask)) != len(flat := tree.flatten(inputs)):
            has_own = [get_mask(x) is not None or native.is_ragged(x) for x in flat]
            has_own[0] |= not any(has_own)
            mask = [mask if each else None for each in has_own]
        return WrappedCall(self.layer, (inputs,), {"mask": mask, "training": training})

    def _masked(self, call: WrappedCall) -> tuple[list[Tensor], list[Any]]:
        tensors, masks = super()._masked(call)
        shapes = [mask.shape for mask in masks if mask is not None]
        if len(set(map(len, shapes))) > 1:
            raise ValueError(
                f"Layer {self.name!r} received masks of one level and of two. Reduce the inner "
                "axis first, with `kv.layers.TimeDistributed`."
            )
        if not all(sizes_agree(shapes[0], each) for each in shapes):
            raise ValueError(
                f"Layer {self.name!r} received sequences of different widths. To give each its "
                "own, use `kv.layers.Unpadded` or `kv.layers.SkipPadding`."
            )
        if len(shapes) > 1:  # Padding may lie beside a valid step.
            pairs = zip(tensors, masks, strict=True)
            tensors = [x if mask is None else masking.fill(x, mask) for x, mask in pairs]
        return tensors, masks

    def _read(self, call: Call) -> Way:
        """An input without a mask has steps if it is as wide, and as deep unless that fails."""
        first = next(spec for spec in call.specs if spec.mask_rank)

        def timed(rank: int) -> list[Spec]:
            return [
                spec._replace(axes=first.axes)
                if len(spec.shape) >= rank and spec.shape[1] == first.shape[1]
                else spec
                for spec in call.specs
            ]

        specs = timed(len(first.shape))
        if declared(self) == "stepwise" and not _inner.adds_up(self.layer):
            return Reading(specs, padding=self.padding)
        found = read_wrapped(replace(call, specs=specs))
        if (found.is_fixed or not found.outputs) and timed(first.mask_rank) != specs:
            other = read_wrapped(replace(call, specs=timed(first.mask_rank)))
            found = other if other.outputs else found
        if found.runs_in_front:
            return found
        ranks = [spec._replace(mask_rank=first.mask_rank * bool(spec.axes)) for spec in found.specs]
        return self._without_padding(replace(call, specs=ranks), found)

    def _run(self, way: Any, call: WrappedCall, tensors: list[Tensor], masks: list[Any]) -> Nest:
        if isinstance(way, Reading):
            return Whole.of(way).run(self._counting(call.run, way), tensors, masks)
        valid = valid_steps(masks, [0] * len(masks))[0]
        masks = [valid if spec.axes[:1] == (0,) else None for spec in way.shapes.specs]
        return super()._run(way, call, tensors, masks)

    def _counting(self, function: Any, reading: Reading | None) -> Callable[..., Nest]:
        """The function for `Whole.run`. The `reading` says where its layers add steps up."""
        times = [spec.axes[0] or 0 for spec in reading.specs if spec.axes] if reading else [0]

        def run(tensors: list[Tensor], masks: Mapping[int, Tensor]) -> Nest:
            # Beside a vector for each row, only the rank tells a sequence from such a vector.
            least_rank = len(masks[0].shape) + (len({len(x.shape) for x in tensors}) > 1)
            by_time = {time: masks[axis] for axis, time in enumerate(dict.fromkeys(times))}
            steps = {"layouts": reading.layouts if reading else {}, "by_time": by_time}
            with _inner.counting(self.layer, masks[0], least_rank=least_rank, **steps):
                return function(tensors)

        return run


class _Regrouping(Wrapper):
    """A wrapper that takes any arguments of its layer, and calls it on groups of rows."""

    @native.no_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        args, kwargs = _with_options_apart(*self._arranged(args, kwargs))
        if not self.layer.built:
            # The symbols have free sizes, since a `Sequential` would keep those of this batch.
            call = self._wrapped(*args, **kwargs)
            call.symbolic([spec.free() for spec in call.specs()])
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Nest) -> None:
        if not all(part.built for part in sublayers(self.layer)):
            specs = tree.map_shape_structure(
                lambda s: keras.KerasTensor((None, None, *s[2:])), input_shape
            )
            with contextlib.suppress(Exception):  # The layer may need more arguments than this.
                self._wrapped(specs).symbolic(tree.flatten(specs))

    def call(
        self,
        inputs: Nest,
        *args: Nest,
        valid_length: Any = None,
        mask: Nest = None,
        training: bool | None = None,
        options: dict[str, Any] | None = None,
        **kwargs: Nest,
    ) -> Nest:
        """Calls the wrapped layer with these arguments.

        Args:
            inputs: The wrapped layer's first argument.
            *args: The wrapped layer's other positional tensors.
            valid_length: The lengths of the tensors in `inputs`, if they have no mask.
            mask: The mask of the tensors in `inputs`, instead of lengths.
            training: As for any Keras layer.
            options: The wrapped layer's keyword arguments that are not tensors. You can also
                pass them directly.
            **kwargs: The wrapped layer's other keyword arguments.
        """
        kwargs.update(valid_length=valid_length, mask=mask, training=training, options=options)
        return self._call(self._wrapped(inputs, *args, **kwargs))

    def _way(self, call: WrappedCall, specs: list[Spec]) -> Way:
        rows = next(spec.shape[:1] for spec in specs if spec.mask_rank)
        for shape in (spec.shape for spec in specs):
            if not shape or not sizes_agree(shape, rows):
                raise UnfitError(f"an argument of shape {shape} does not have the batch's rows")
        return super()._way(call, specs)


def _with_options_apart(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Moves the keywords that hold no tensor into `options`, as Keras refuses a mixture."""

    def convert(x: Any) -> Any:
        return to_tensor(x) if isinstance(x, np.ndarray) else x

    def holds_tensors(value: Any) -> bool:
        return any(isinstance(x, keras.KerasTensor) or is_tensor(x) for x in tree.flatten(value))

    own = {name: kwargs.pop(name) for name in OWN_KEYWORDS if name in kwargs}
    if not tree.is_nested(args[0]) and isinstance(own.get("mask"), list):
        own["mask"] = np.asarray(own["mask"])
    args, kwargs = tree.map_structure(convert, (args, kwargs))
    if options := {name: value for name, value in kwargs.items() if not holds_tensors(value)}:
        own["options"] = {**(own.get("options") or {}), **options}
    return args, own | {name: value for name, value in kwargs.items() if name not in options}


@keras.saving.register_keras_serializable("keras_varlen")
class SkipPadding(_Regrouping):
    """Runs a layer or model faster, by not computing most of the padding.

    The wrapper sorts the rows by length, and calls the layer on groups of rows, each cropped to
    its own width. The results are those of the layer on the whole batch, which requires that
    padding does not affect the layer.

    Call the wrapper as you would call the layer. Each argument that has a mask is treated as a
    sequence, and any other tensor as one value for each row. Outputs are zero at padded steps
    and carry masks. If no argument has a mask, the wrapper simply calls the layer.

    The wrapper reads what its layer does. If padding or other rows may change its results, the
    layer runs as in `kv.layers.Unpadded`, with a warning that this is slow. The wrapper refuses a
    layer that updates a variable or has an activity penalty, such as a `BatchNormalization` in
    training, because that would see only one group at a time.

    Args:
        layer: A layer or model that takes any number of rows and steps, and treats each
            row on its own.

    Examples:
        >>> head = kv.layers.SkipPadding(keras.layers.Dense(4, "softmax"))
        >>> y = head(np.ones((2, 3, 5)), valid_length=[3, 1])
        >>> keras.ops.convert_to_numpy(y).sum(axis=2).round().tolist()
        [[1.0, 1.0, 1.0], [1.0, 0.0, 0.0]]
    """

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        if not isinstance(layer, keras.Layer):
            raise TypeError(f"`layer` must be a layer or a model. Received: {layer!r}")
        super().__init__(layer, **kwargs)

    def _read(self, call: Call) -> Way:
        if any(spec.dtype == "string" for spec in call.specs):
            raise UnfitError("it is given strings. Put the lookup before the wrapper")
        found = read_wrapped(call, parts=True)
        if found.is_fixed:
            raise UnfitError(
                "it takes only one width. It must take any number of rows and steps, as with "
                "`keras.Input((None, features))`. An argument that has no mask is taken for a "
                "value for each row, and is not cropped"
            )
        if any(OWN_STATE in each.updated for each in found.effects):
            refuse_updates(found.effects[-1]._replace(updated=[OWN_STATE]))
        return found if found.runs_in_front else self._without_padding(call, found)

    def _run(self, way: Any, call: WrappedCall, tensors: list[Tensor], masks: list[Any]) -> Nest:
        if not isinstance(way, Reading):
            return super()._run(way, call, tensors, masks)
        overhead = cost.overhead(self.layer, [x.shape for x in tensors])
        job = grouping.Job(call, tensors, masks, way, self.layer.variables, overhead, call.training)
        with _inner.regrouped():
            return job.finish(grouping.run(job))


def skips(wrapper: SkipPadding) -> bool:
    """Whether the calls that a wrapper has seen run on padded groups, in training too."""
    return all(isinstance(way, Reading) and not way.has_effects for way in wrapper._known.values())


@keras.saving.register_keras_serializable("keras_varlen")
class Unpadded(_Regrouping):
    """Runs any layer or function on each row's valid steps alone.

    The wrapper calls the layer once for each distinct length, on the rows of that length. No call
    sees padding, so the results are exact whatever the layer does. A layer that may mix rows is
    called on one row at a time. That is slower than a layer that honours the mask, and XLA cannot
    compile it, so Keras runs the model without XLA.

    Call the wrapper as you would call the layer. Each argument that has a mask is cut to its own
    valid steps, and any other tensor is one value for each row. An output with as many steps as
    an input has them in the same places. Any other output with steps has them first in each row,
    and is as wide as its longest row. Outputs are zero at padding and in empty rows, and carry
    masks.

    Args:
        layer: A layer, model or function that takes rows of any width. A function is saved as in
            `keras.layers.Lambda`. Its added losses are averaged over the rows. It must not update
            a variable.

    Examples:
        >>> median = kv.layers.Unpadded(lambda x: keras.ops.median(x, axis=1))
        >>> y = median(np.array([[4.0, 1.0, 2.0], [5.0, 7.0, 0.0]]), valid_length=[3, 2])
        >>> keras.ops.convert_to_numpy(y).tolist()
        [2.0, 6.0]
    """

    runs_unpadded = True

    def __init__(self, layer: keras.Layer | Callable[..., Any], **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)
        self.supports_jit = False
