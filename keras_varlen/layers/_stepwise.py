"""The wrapper that keeps the mask round a layer that would drop it."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import sizes_agree
from keras_varlen._engine.grouping import exact
from keras_varlen._engine.grouping.whole import Whole
from keras_varlen._keras import get_mask, hooks
from keras_varlen._reading import Call, Output, Reading, Spec, declared, read_wrapped
from keras_varlen._reading.sources import Padding
from keras_varlen.layers import _inner
from keras_varlen.layers._wrapped_call import symbol, takes_mask
from keras_varlen.layers._wrapper import Way, Wrapper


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
            each = Output(0, "", rank, rank - 1)
            way = replace(way, outputs=[each] * len(tree.flatten(outputs)))
        return self._marked(outputs, way)

    def compute_output_spec(self, inputs: Nest, *args: Any, **kwargs: Any) -> Nest:
        given = tree.map_structure(lambda x: symbol(x, Spec.of(x, get_mask(x)), self.layer), inputs)
        with hooks.quiet_about_masks() if takes_mask(self.layer) else contextlib.nullcontext():
            outputs = self.layer(given)
        return tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), outputs)

    def compute_output_shape(self, input_shape: Nest) -> Nest:
        return self.layer.compute_output_shape(input_shape)
