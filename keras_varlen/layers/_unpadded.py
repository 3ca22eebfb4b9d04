"""The wrapper that shows a layer no padding at all."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core.values import sizes_agree
from keras_varlen._engine.grouping import exact
from keras_varlen._engine.grouping.job import UnfitError
from keras_varlen._keras import get_mask, sublayers
from keras_varlen._reading import Call, Spec
from keras_varlen.layers._wrapped_call import WrappedCall, with_options_apart
from keras_varlen.layers._wrapper import Way, Wrapper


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
