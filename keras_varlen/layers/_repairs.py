"""Layers that only `kv.convert` makes. They are private, but saved models hold them."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import Functional, get_mask, native
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32, cast_floats, dtype_of, is_float
from keras_varlen.layers._base import SequenceLayer, with_mask, with_symbolic_mask
from keras_varlen.layers._stepwise import KeepMask


@keras.saving.register_keras_serializable("keras_varlen")
class Shielded(KeepMask):
    """Runs a layer that knows no masks on padding that it was measured to ignore.

    With a `filler`, each row's valid steps move to the front, and the filler follows them.
    Zeros do not change a sum, the lowest number does not change a maximum or a softmax, and
    nothing changes what a causal layer makes of earlier steps. Without one, the layer is
    step-wise. As in Keras' merges, a step is valid if it is so in any input that has a mask.

    Args:
        timed_inputs: For each flat input, whether it has the steps.
        timed_outputs: The same for each output. The others are zero in an empty row.
        filler: One of `FILLERS`.
    """

    def __init__(
        self,
        layer: keras.Layer,
        timed_inputs: Sequence[bool],
        timed_outputs: Sequence[bool],
        filler: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, **kwargs)
        self.timed_inputs, self.timed_outputs = list(timed_inputs), list(timed_outputs)
        self.filler = filler
        reduces = not any(timed_outputs)
        self.time_behaviour = "stepwise" if filler is None else "reduction" if reduces else "global"

    def call(self, inputs: Nest, mask: Nest = None, training: bool | None = None) -> Nest:
        flat = tree.flatten(inputs)
        pairs = list(zip(flat, self.timed_inputs, strict=True))
        masks = [get_mask(x) for x, timed in pairs if timed and get_mask(x) is not None]
        if not masks:
            return self.layer(inputs, training=training)
        mask = ops.cast(masks[0], "bool")
        for other in masks[1:]:
            mask = mask if other is masks[0] else ops.logical_or(mask, other)
        flat = [self._enter(x, mask) if timed else _without_mask(x) for x, timed in pairs]
        valid = mask if self.filler is None else masking.prefix_mask(mask)
        outputs = self._run_layer(tree.pack_sequence_as(inputs, flat), training, valid)
        results = zip(tree.flatten(outputs), self.timed_outputs, strict=True)
        return tree.pack_sequence_as(outputs, [self._leave(y, mask, timed) for y, timed in results])

    def _enter(self, x: Tensor, mask: Tensor) -> Tensor:
        if self.filler is None:
            return masking.fill(x, mask)
        x, valid = native.take_steps(x, masking.valid_first(mask)), masking.prefix_mask(mask)
        if self.filler == "mean" and is_float(x.dtype):
            count = masking.to_rank(ops.maximum(masking.count(valid), 1), len(x.shape))
            total = ops.sum(at_least_float32(masking.fill(x, valid)), axis=1, keepdims=True)
            return masking.select(valid, x, ops.cast(total / ops.cast(count, total.dtype), x.dtype))
        huge = 6e4 if dtype_of(x) == "float16" else 1e30
        values = {"zero": 0, "one": 1} | (
            {"lowest": -huge, "highest": huge} if is_float(x.dtype) else {}
        )
        if self.filler not in values:
            return masking.select(valid, x, ops.expand_dims(masking.take_last(x, valid), 1))
        return masking.fill(x, valid, values[self.filler])

    def _leave(self, y: Tensor, mask: Tensor, timed: bool) -> Tensor:
        if not timed:
            return masking.fill(y, ops.any(mask, axis=1))
        y = y if self.filler is None else native.take_steps(y, masking.rank(mask))
        return with_mask(masking.fill(y, mask), mask)

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        pairs = zip(tree.flatten(outputs), self.timed_outputs, strict=True)
        return [y for y, timed in pairs if timed and input_is_masked]

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches it.

    def get_config(self) -> dict[str, Any]:
        flags = {"timed_inputs": list(self.timed_inputs), "timed_outputs": list(self.timed_outputs)}
        return {**super().get_config(), **flags, "filler": self.filler}


def _without_mask(x: Tensor) -> Tensor:
    return x if get_mask(x) is None else with_mask(ops.copy(x), None)


@keras.saving.register_keras_serializable("keras_varlen")
class Masking(SequenceLayer, keras.layers.Masking):
    """`keras.layers.Masking` that knows NaN, tests before it casts, and keeps an earlier mask."""

    time_behaviour = "stepwise"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.autocast = False

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        is_nan = math.isnan(self.mask_value)
        real = ops.any(~ops.isnan(inputs) if is_nan else ops.not_equal(inputs, self.mask_value), -1)
        if mask is not None:
            real = real & masking.to_rank(ops.cast(mask, "bool"), len(real.shape))
        return with_mask(masking.fill(cast_floats(inputs, self.compute_dtype), real), real)

    def compute_output_spec(self, inputs: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(
            inputs.shape, self.compute_dtype if is_float(inputs.dtype) else inputs.dtype
        )

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None  # `call` attaches it.

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        with_symbolic_mask(outputs, len(x.shape) - 1)


@keras.saving.register_keras_serializable("keras_varlen")
class Weight(keras.Layer):
    """Holds a weight that a subclassed layer had. It returns that, whatever it is called on."""

    def __init__(
        self, shape: Shape, regularizer: Any = None, constraint: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        options = {
            "regularizer": keras.regularizers.get(regularizer),
            "constraint": keras.constraints.get(constraint),
        }
        self.value = self.add_weight(
            name="value", shape=tuple(shape), initializer="zeros", **options
        )

    def call(self, inputs: Tensor) -> Tensor:
        return ops.copy(ops.convert_to_tensor(self.value))

    def compute_output_spec(self, inputs: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.value.shape, self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Nest) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        options = {"regularizer": self.value.regularizer, "constraint": self.value.constraint}
        return {
            **super().get_config(),
            "shape": list(self.value.shape),
            **keras.saving.serialize_keras_object(options),
        }


@keras.saving.register_keras_serializable("keras_varlen")
class GroupQueryAttention(SequenceLayer, keras.layers.GroupQueryAttention):
    """Keras' layer honours masks, but its own projections warn that they destroy them."""

    time_behaviour = "global"

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        query_mask: Tensor | None = None,
        value_mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
    ) -> Nest:
        masks = query_mask, value_mask, key_mask
        inputs = [
            x if m is None else masking.fill(x, m)
            for x, m in zip((query, value, key), masks, strict=True)
        ]
        results = super().call(
            *inputs, *masks, attention_mask, return_attention_scores, training, use_causal_mask
        )
        y, *scores = tree.flatten(results)
        y = y if query_mask is None else with_mask(masking.fill(y, query_mask), query_mask)
        return (y, *scores) if scores else y

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return tree.flatten(outputs)[:1] if input_is_masked else []


@keras.saving.register_keras_serializable("keras_varlen")
class WithLengths(Functional):
    """A model of `(x, valid_length)` that takes `x` as a dict by name, as its original did.

    Keras matches names only at the top level. Below that, it would sort the keys.
    """

    def __init__(self, inputs: Nest, outputs: Nest, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(inputs, outputs, name, **kwargs)  # Keras knows a graph by these names.

    def __call__(self, inputs: Nest, *args: Any, **kwargs: Any) -> Nest:
        if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], dict):
            x, lengths = inputs
            names = [each.name for each in self.input[0]]
            if set(names) != set(x):
                raise ValueError(f"Model {self.name!r} has the inputs {names}, not {list(x)}.")
            if isinstance(lengths, dict):
                lengths = tuple(lengths[name] for name in names if name in lengths)
            inputs = [x[name] for name in names], lengths
        return super().__call__(inputs, *args, **kwargs)


class _HandsMasksOn(keras.Layer):
    """Keras warns that a nested model destroys masks, although its layers hand them on."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_masking = True

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None


@keras.saving.register_keras_serializable("keras_varlen")
class NestedSequential(_HandsMasksOn, keras.Sequential):
    pass


@keras.saving.register_keras_serializable("keras_varlen")
class NestedFunctional(_HandsMasksOn, Functional):
    def __init__(self, inputs: Nest, outputs: Nest, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(inputs, outputs, name, **kwargs)  # Keras knows a graph by these names.
        self.input_spec = None  # Its layers check what they need, which may not be its width.
