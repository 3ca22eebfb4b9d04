"""The three wrappers: on the whole batch, in groups of rows, and without any padding."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import sizes_agree
from keras_varlen._engine import grouping
from keras_varlen._engine.grouping import cost, exact
from keras_varlen._engine.grouping.job import UnfitError, refuse_updates
from keras_varlen._engine.grouping.whole import Whole
from keras_varlen._keras import get_mask, hooks, in_symbolic_scope, map_predictions, sublayers
from keras_varlen._reading import Call, OutputReading, Reading, Spec, declared, read_wrapped
from keras_varlen._reading.reading import Padding
from keras_varlen._reading.tracing import OWN_STATE
from keras_varlen.layers import _inner
from keras_varlen.layers._base import with_mask
from keras_varlen.layers._wrapper import (
    Way,
    WrappedCall,
    Wrapper,
    symbol,
    takes_mask,
    with_options_apart,
)


class Regrouping(Wrapper):
    """A wrapper that takes any arguments of its layer, and calls it on groups of rows."""

    def build(self, input_shape: Nest) -> None:
        if not all(part.built for part in sublayers(self.layer)):
            specs = tree.map_shape_structure(
                lambda s: keras.KerasTensor((None, None, *s[2:])), input_shape
            )
            with contextlib.suppress(Exception):  # The layer may need more arguments than this.
                WrappedCall(self.layer, (specs,), {}).symbolic(tree.flatten(specs))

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
        own = {"valid_length": valid_length, "mask": mask, "options": options}
        call = WrappedCall(self.layer, (inputs, *args), kwargs | own)
        tensors, masks = self._masked(call)
        if all(mask is None for mask in masks):
            return call(tensors, training)
        with self._naming_refusals():
            way = self._way(call, list(map(Spec.of, tensors, masks)))
            return self._run(way, call, training, tensors, masks)

    def _read(self, call: Call) -> Way:
        return self._without_padding(call)

    def _run(
        self, way: Any, call: WrappedCall, training: bool | None, tensors: Nest, masks: Nest
    ) -> Nest:
        return self._run_exactly(way, lambda group: call(group, training), tensors, masks)

    def _masked(self, call: WrappedCall) -> tuple[list[Tensor], list[Any]]:
        """The call's tensors, made dense, and their checked masks."""
        tensors, masks = [], []
        for x, (valid_length, given) in zip(call.tensors, call.given, strict=True):
            mask = get_mask(x) if given is None else given
            if valid_length is None and len(getattr(mask, "shape", ())) > 3:
                mask = _lengths.tensor_mask(mask, *ops.shape(x)[: len(mask.shape)])
            elif valid_length is not None or mask is not None or native.is_ragged(x):
                x, mask = self._masked_input(x, valid_length, given)
            tensors.append(x)
            masks.append(mask)
        return tensors, masks

    def _way(self, call: WrappedCall, specs: list[Spec]) -> Way:
        rows = next(spec.shape[:1] for spec in specs if spec.mask_rank)
        for spec in specs:
            if not spec.shape or not sizes_agree(spec.shape, rows):
                raise UnfitError(
                    f"an argument of shape {spec.shape} does not have the batch's rows"
                )
        key = repr((call.form, [(len(s.shape), s.dtype, s.mask_rank) for s in specs]))
        if key not in self._known:
            call.make_sublayers(specs)
            self._known[key] = self._read(Call(call, specs, [self.layer]))
        return self._known[key]

    @native.no_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        args, kwargs = with_options_apart(args, kwargs)
        if not self.layer.built:
            # The symbols have free sizes, since a `Sequential` would keep those of this batch.
            call = WrappedCall(self.layer, args, kwargs)
            call.symbolic([spec.free() for spec in call.specs()])
        with self._naming_refusals():
            outputs = super().__call__(*args, **kwargs)
            if isinstance(tree.flatten(args)[0], keras.KerasTensor):
                call = WrappedCall(self.layer, args, kwargs)
                if any(spec.mask_rank for spec in call.specs()):
                    self._marked(outputs, self._way(call, call.specs()))
        return outputs

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Nest:
        call = WrappedCall(self.layer, args, kwargs)
        outputs, specs = call.symbolic(call.tensors), call.specs()
        way = self._way(call, specs) if any(spec.mask_rank for spec in specs) else None
        if not isinstance(way, exact.Plan):
            return outputs
        pairs = zip(tree.flatten(outputs), way.shapes.results, strict=True)
        shapes = [
            # An axis with steps of its own is as wide as the longest row makes it.
            [None if each.free.get(a, 0) is None else n for a, n in enumerate(y.shape)]
            for y, each in pairs
        ]
        dtypes = [y.dtype for y in tree.flatten(outputs)]
        return tree.pack_sequence_as(outputs, list(map(keras.KerasTensor, shapes, dtypes)))

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Nest:
        return self.layer.compute_output_shape(*args, **kwargs)


@keras.saving.register_keras_serializable("keras_varlen")
class Unpadded(Regrouping):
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


@keras.saving.register_keras_serializable("keras_varlen")
class SkipPadding(Regrouping):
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

    def _run(
        self, way: Any, call: WrappedCall, training: bool | None, tensors: Nest, masks: Nest
    ) -> Nest:
        if not isinstance(way, Reading):
            return super()._run(way, call, training, tensors, masks)
        function = functools.partial(call, training=training)
        masks = masking.merged(masks)
        overhead = cost.overhead(self.layer, [x.shape for x in tensors])
        job = grouping.Job(
            function, *_never_empty(tensors, masks), way, self.layer.variables, overhead, training
        )
        with _inner.regrouped(), hooks.quiet_about_masks():
            outputs = job.finish(job.whole() if in_symbolic_scope() else grouping.run(job))
        axes, places = way.numbered()
        sizes = {a: ops.shape(m) for a, m in zip(axes, masks, strict=True) if m is not None}
        times: dict[Any, Any] = {axis: shape[1] for axis, shape in sizes.items()}
        pairs = zip(tree.flatten(outputs), places, strict=True)
        return tree.pack_sequence_as(
            outputs, [_cropped(y, sizes[0][0], times.get(place)) for y, place in pairs]
        )


def skips(wrapper: SkipPadding) -> bool:
    """Whether the calls that a wrapper has seen run on padded groups, in training too."""
    ways = wrapper._known.values()
    return all(isinstance(way, Reading) and not way.has_effects for way in ways)


def _never_empty(tensors: list[Tensor], masks: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """Appends an empty row or a padded step where there is none."""
    longer = {id(m): masking.never_empty(m) for m in masks if m is not None}
    return [
        masking.extend(x, masking.shortfall(ops.shape(x)[0]), 0)
        if m is None
        else masking.never_empty(x)
        for x, m in zip(tensors, masks, strict=True)
    ], [longer.get(id(m)) for m in masks]


def _cropped(y: Tensor, batch: Any, time: Any) -> Tensor:
    """Undoes `_never_empty`."""
    sizes, mask = (batch,) if time is None else (batch, time), get_mask(y)
    y = map_predictions(lambda t: masking.crop(t, sizes), y)
    return with_mask(y, None if mask is None else masking.crop(mask, sizes))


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

    padding: Padding = "a valid step"  # For a layer that `time_behaviour` spares a reading
    has_effects = False  # Whether `kv.convert` found that its layer adds a loss or updates

    def build(self, input_shape: Nest) -> None:
        if not self.layer.built and type(self.layer).build is not keras.Layer.build:
            self.layer.build(input_shape)

    def call(self, inputs: Nest, mask: Nest = None, training: bool | None = None) -> Nest:
        tensors, masks = self._masked(tree.flatten(inputs), mask)
        if all(each is None for each in masks):
            return self.layer(inputs, training=training)
        _inner.make_sublayers(self.layer, tree.pack_sequence_as(inputs, tensors))
        way = self._way(inputs, list(map(Spec.of, tensors, masks)))
        if sum(each is not None for each in masks) > 1:  # Padding may lie beside a valid step.
            pairs = zip(tensors, masks, strict=True)
            tensors = [x if own is None else masking.fill(x, own) for x, own in pairs]
        if isinstance(way, exact.Plan):
            distinct = {id(each): each for each in masks if each is not None}
            valid = functools.reduce(ops.logical_or, distinct.values())
            masks = [valid if spec.axes[:1] == (0,) else None for spec in way.shapes.specs]
            function = functools.partial(self._call, inputs, training=training)
            return self._run_exactly(way, function, tensors, masks)
        return self._run_whole(Whole.of(way), way, inputs, training, tensors, masks)

    def _masked(self, flat: list[Tensor], mask: Nest) -> tuple[list[Tensor], list[Any]]:
        """The inputs, made dense, and the checked mask of each that has one."""
        given = tree.flatten(mask) if len(tree.flatten(mask)) == len(flat) else [mask] * len(flat)
        has_own = [get_mask(x) is not None or native.is_ragged(x) for x in flat]
        if not any(has_own) and not tree.is_nested(mask):
            given[1:] = [None] * (len(flat) - 1)
        tensors = list(flat)
        masks: list[Any] = [None] * len(flat)
        for index, (x, explicit) in enumerate(zip(flat, given, strict=True)):
            if has_own[index] or (explicit is not None and not any(has_own)):
                tensors[index], masks[index] = self._masked_input(x, None, explicit)
        if len({len(each.shape) for each in masks if each is not None}) > 1:
            raise ValueError(
                f"Layer {self.name!r} received masks of one level and of two. Reduce the inner "
                "axis first, with `kv.layers.TimeDistributed`."
            )
        shapes = [each.shape for each in masks if each is not None]
        if not all(sizes_agree(shapes[0], each) for each in shapes):
            raise ValueError(
                f"Layer {self.name!r} received sequences of different widths. To give each its "
                "own, use `kv.layers.Unpadded` or `kv.layers.SkipPadding`."
            )
        return tensors, masks

    def _call(self, structure: Nest, tensors: list[Tensor], training: bool | None) -> Nest:
        return self.layer(tree.pack_sequence_as(structure, tensors), training=training)

    def _run_whole(
        self,
        whole: Whole,
        reading: Reading | None,
        structure: Nest,
        training: bool | None,
        *given: Any,
    ) -> Nest:
        """`given` are the tensors and their masks. The `reading` says where steps are added up."""
        times = [spec.axes[0] or 0 for spec in reading.specs if spec.axes] if reading else [0]

        def run(tensors: list[Tensor], masks: Mapping[int, Tensor]) -> Nest:
            # Beside a vector for each row, only the rank tells a sequence from such a vector.
            least_rank = len(masks[0].shape) + (len({len(x.shape) for x in tensors}) > 1)
            by_time = {time: masks[axis] for axis, time in enumerate(dict.fromkeys(times))}
            steps = _inner.Steps(reading.layouts if reading else {}, by_time)
            with (
                _inner.counting(self.layer, masks[0], least_rank, steps),
                hooks.quiet_about_masks(),
            ):
                return self._call(structure, tensors, training)

        return whole.run(run, *given)

    def _way(self, structure: Nest, specs: Sequence[Spec]) -> Way:
        key = repr([(len(spec.shape), spec.dtype, spec.mask_rank) for spec in specs])
        if key not in self._known:
            call = Call(functools.partial(self._call, structure), specs, [self.layer])
            self._known[key] = self._read(call)
        return self._known[key]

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

    @native.no_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        with self._naming_refusals():
            outputs = super().__call__(*args, **kwargs)
            inputs = args[0] if args else kwargs["inputs"]
            flat = tree.flatten(inputs)
            if not isinstance(flat[0], keras.KerasTensor):
                return outputs
            given = next((m for m in tree.flatten(kwargs.get("mask")) if m is not None), None)
            specs = [
                Spec.of(x, get_mask(x)).masked(2) if x.ragged else Spec.of(x, get_mask(x))
                for x in flat
            ]
            if given is not None and not any(spec.mask_rank for spec in specs):
                specs[0] = Spec.of(flat[0], given)
            return self._with_masks(outputs, inputs, specs)

    def _with_masks(self, outputs: Nest, structure: Nest, specs: list[Spec]) -> Nest:
        if not (rank := max(spec.mask_rank for spec in specs)):
            return outputs
        way = self._way(structure, specs)
        if isinstance(way, Reading) and not way.outputs:
            each = OutputReading(0, "", rank, rank - 1)
            way = replace(way, outputs=[each] * len(tree.flatten(outputs)))
        return self._marked(outputs, way)

    def compute_output_spec(self, inputs: Nest, *args: Any, **kwargs: Any) -> Nest:
        given = tree.map_structure(lambda x: symbol(x, Spec.of(x, get_mask(x)), self.layer), inputs)
        with hooks.quiet_about_masks() if takes_mask(self.layer) else contextlib.nullcontext():
            outputs = self.layer(given)
        return tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), outputs)

    def compute_output_shape(self, input_shape: Nest) -> Nest:
        return self.layer.compute_output_shape(input_shape)
