"""The wrapper that runs a layer on groups of rows, each cropped to its own width."""

import contextlib
import weakref
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking, pure
from keras_varlen._core.values import sizes_agree
from keras_varlen._engine import grouping
from keras_varlen._engine.grouping import anatomy, cost
from keras_varlen._engine.grouping.anatomy import Anatomy, Spec, UnfitError
from keras_varlen._keras import get_mask, in_symbolic_scope, sublayers
from keras_varlen.layers import _inner
from keras_varlen.layers._base import SequenceLayer, with_mask, with_symbolic_mask
from keras_varlen.layers._quiet import quiet_about_masks
from keras_varlen.layers._wrapped_call import WrappedCall, with_options_apart

_anatomies: weakref.WeakKeyDictionary[keras.Layer, dict[str, Anatomy]] = weakref.WeakKeyDictionary()


@keras.saving.register_keras_serializable("keras_varlen")
class SkipPadding(SequenceLayer):
    """Runs a layer or model faster, by not computing most of the padding.

    The wrapper sorts the rows by length, and calls the layer on groups of rows, each cropped to
    its own width. The results are those of the layer on the whole batch, which requires that
    padding does not affect the layer.

    Call the wrapper as you would call the layer. Each argument that has a mask is treated as a
    sequence, and any other tensor as one value for each row. Outputs are zero at padded steps
    and carry masks. If no argument has a mask, the wrapper simply calls the layer.

    The first call tries the layer on made-up rows, and raises an error if padding changes its
    results. The wrapper also refuses a layer that updates a variable or adds a loss when it is
    called, such as a `BatchNormalization` in training, because that would see only one group at
    a time.

    Args:
        layer: A layer or model that takes any number of rows and steps, and treats each
            row on its own.

    Examples:
        >>> head = kv.layers.SkipPadding(keras.layers.Dense(4, "softmax"))
        >>> y = head(np.ones((2, 3, 5)), valid_length=[3, 1])
        >>> keras.ops.convert_to_numpy(y).sum(axis=2).round().tolist()
        [[1.0, 1.0, 1.0], [1.0, 0.0, 0.0]]
    """

    _depth = 2

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        if not isinstance(layer, keras.Layer):
            raise TypeError(f"`layer` must be a layer or a model. Received: {layer!r}")
        super().__init__(**kwargs)
        self.layer = layer

    def build(self, input_shape: Nest) -> None:
        if not all(part.built for part in sublayers(self.layer)):
            specs = tree.map_shape_structure(
                lambda s: keras.KerasTensor((None, None, *s[2:])), input_shape
            )
            with contextlib.suppress(Exception):  # The layer may need more arguments than this.
                self.compute_output_spec(specs)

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
        found = self._anatomy(call, list(map(Spec.of, tensors, masks)))
        sizes = [ops.shape(mask)[:2] for mask in masks if mask is not None]
        job = grouping.Job(
            lambda group: call(group, training),
            *_never_empty(tensors, masks),
            found,
            self.layer.variables,
            cost.overhead(self.layer, [x.shape for x in tensors]),
            self._check,
        )
        with _inner.regrouped(), quiet_about_masks():
            outputs = job.finish(job.whole() if in_symbolic_scope() else grouping.run(job))
        axes = [axis for axis in found.axes if axis is not None]
        times: dict[Any, Any] = {axis: time for axis, (_, time) in zip(axes, sizes, strict=True)}
        pairs = zip(tree.flatten(outputs), found.outputs, strict=True)
        return tree.pack_sequence_as(
            outputs, [_cropped(y, sizes[0][0], times.get(each.place)) for y, each in pairs]
        )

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

    def _anatomy(self, call: WrappedCall, specs: list[Spec]) -> Anatomy:
        rows = next(spec.shape[:1] for spec in specs if spec.mask_rank)
        for spec in specs:
            if not spec.shape or not sizes_agree(spec.shape, rows):
                raise self._refusal(
                    f"an argument of shape {spec.shape} does not have the batch's rows"
                )
            if spec.dtype == "string":
                raise self._refusal("it is given strings. Put the lookup before the wrapper")
        known = _anatomies.setdefault(self, {})
        key = repr((call.form, [(len(s.shape), s.dtype, s.mask_rank) for s in specs]))
        if key not in known:
            call.make_sublayers(specs)
            try:
                known[key] = anatomy.measure(call, specs, self.layer.variables)
            except UnfitError as error:
                raise self._refusal(str(error)) from error.__cause__
        return known[key]

    def _check(self, effects: pure.Effects) -> None:
        if effects.updated:
            raise self._refusal(
                f"it updates {effects.updated[0]}, which would see one group of rows at a time. "
                "Keep a `BatchNormalization` or a stateful layer outside the wrapper, or freeze it"
            )
        if effects.adds_losses:
            penalised = [p.name for p in sublayers(self.layer) if p.activity_regularizer]
            cause = f"the activity penalty of {penalised[0]!r}" if penalised else "its `add_loss`"
            raise self._refusal(
                f"{cause} would see one group of rows at a time. Keep that outside the wrapper"
            )

    def _refusal(self, problem: str) -> ValueError:
        return UnfitError(f"`SkipPadding` cannot run {self.layer.name!r}: {problem}.")

    @native.no_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        args, kwargs = with_options_apart(args, kwargs)
        is_symbolic = any(isinstance(x, keras.KerasTensor) for x in tree.flatten((args, kwargs)))
        if self.layer.built and not is_symbolic:
            return super().__call__(*args, **kwargs)
        call = WrappedCall(self.layer, args, kwargs)
        specs = call.specs()
        if not self.layer.built:
            # The symbols have free sizes, since a `Sequential` would keep those of this batch.
            call.symbolic([spec.free() for spec in specs])
        outputs = super().__call__(*args, **kwargs)
        if isinstance(call.tensors[0], keras.KerasTensor) and any(s.mask_rank for s in specs):
            found = self._anatomy(call, specs).outputs
            for y, each in zip(tree.flatten(outputs), found, strict=True):
                if each.mask_rank:
                    with_symbolic_mask(y, each.mask_rank)
        return outputs

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Nest:
        call = WrappedCall(self.layer, args, kwargs)
        return call.symbolic(call.tensors)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Nest:
        return self.layer.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches it.

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SkipPadding":
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})


def check_training(wrapper: SkipPadding) -> None:
    """Raises now what training would raise, for the calls that the wrapper has seen."""
    for found in _anatomies.get(wrapper, {}).values():
        wrapper._check(found.training)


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
    return with_mask(masking.crop(y, sizes), None if mask is None else masking.crop(mask, sizes))
