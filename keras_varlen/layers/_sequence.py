"""Layers that pad, mask, reverse and index sequences."""

import math
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Shape, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import (
    cast_floats,
    check_choice,
    check_count,
    dtype_of,
    is_float,
    is_traced,
    scalar,
    to_numpy,
    to_tensor,
)
from keras_varlen._keras import map_predictions, saving_h5_outside_graph
from keras_varlen.layers._base import (
    ReducingLayer,
    SequenceLayer,
    with_mask,
    with_symbolic_mask,
    zeroed,
)


class _OneSequenceLayer(SequenceLayer):
    """A layer without weights, called as `layer(x, valid_length)` or on that pair."""

    _keywords = None, "valid_length", "mask"
    _took_pair = False

    def _prepare_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not isinstance(pair := args[0], list | tuple):
            return args, kwargs
        if len(pair) != 2 or not hasattr(pair[0], "shape") or "valid_length" in kwargs:
            raise TypeError(
                f"Layer {self.name!r} takes a padded array or tensor `x`, or the pair "
                f"`(x, valid_length)`. Received a {type(pair).__name__} of "
                f"{len(pair)} entries. Pad sequences with `kv.pad`."
            )
        self._took_pair = True
        if isinstance(kwargs.get("mask"), list | tuple):  # A Sequential passes one for each entry.
            kwargs["mask"] = kwargs["mask"][0]
        return (pair[0],), {**kwargs, "valid_length": pair[1]}

    def build(self, input_shape: Shape) -> None:
        pass

    def compute_output_shape(self, input_shape: Nest) -> Shape:
        is_pair = isinstance(input_shape[0], list | tuple)
        return self._output_shape(tuple(input_shape[0] if is_pair else input_shape))

    def _output_shape(self, shape: Shape) -> Shape:
        return shape

    def compute_output_spec(self, inputs: Nest, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        x = tree.flatten(inputs)[0]
        _lengths.check_rank(x, "inputs")
        dtype = self.compute_dtype if is_float(x.dtype) else dtype_of(x)
        return keras.KerasTensor(self._output_shape(tuple(x.shape)), dtype)

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        return {**config, "pair": True} if config and self._took_pair else config

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._took_pair = "pair" in config
        super().build_from_config(config)

    def get_config(self) -> dict[str, Any]:
        if self._took_pair and saving_h5_outside_graph(self):
            raise ValueError(
                "Keras could not load this model from an `.h5` file, which does not record "
                "that a `Sequential` takes the pair `(x, valid_length)`. Save it as `.keras`, "
                "or make it a functional model with two inputs."
            )
        return super().get_config()


@keras.saving.register_keras_serializable("keras_varlen")
class SequenceMask(_OneSequenceLayer):
    """Overwrites the padding of a batch, and attaches a Keras mask to the result.

    Call the layer as `layer(x, valid_length)` or, in a `Sequential`, on the pair `(x,
    valid_length)`. Without lengths, the layer uses the input's mask. Without a mask either, it
    looks for the value `infer_from`. With none of the three, it changes nothing.

    For sequences of sequences, pass the lengths `(outer, inner)` that `kv.pad(..., depth=2)`
    returns. The layer then overwrites the padding of both levels, and the mask has the shape
    `(batch, time, inner)`. Entries of `inner` at padded steps are ignored.

    Args:
        padding_value: The value that padded steps hold in the output.
        infer_from: The value that marks padding in the input, which may be NaN. A step matches
            if all its features have this value. Only the run of matching steps at a row's
            padded end is padding, so a match between valid steps stays valid.
        side: Where the padding is, `"right"` or `"left"`. With `infer_from` it may be `"both"`,
            and lengths then count from the start.

    Examples:
        >>> model = keras.Sequential()
        >>> model.add(kv.layers.SequenceMask())
        >>> model.add(keras.layers.GlobalAveragePooling1D())
        >>> x, valid_length = kv.pad([[[1.0], [2.0]], [[5.0]]], np.nan)
        >>> model.predict((x, valid_length), verbose=0).tolist()
        [[1.5], [5.0]]
    """

    time_behaviour = "stepwise"

    _depth = 2

    def __init__(
        self, padding_value: Any = 0, *, infer_from: Any = None, side: str = "right", **kwargs: Any
    ) -> None:
        check_choice("side", side, (*_lengths.SIDES, *["both"] * (infer_from is not None)))
        super().__init__(**kwargs)
        self.padding_value = _plain("padding_value", padding_value)
        self.infer_from = _plain("infer_from", infer_from)
        self.side, self._side_of_lengths = side, "left" if side == "left" else "right"

    def _prepare_lengths(self, lengths: Any) -> Any:
        if not _lengths.is_two_levels(lengths):
            return super()._prepare_lengths(lengths)
        if not any(map(is_traced, lengths)):
            return _lengths.host_two_levels(lengths, self._side_of_lengths)
        outer, inner = lengths
        return super()._prepare_lengths(outer), inner if is_traced(inner) else to_tensor(inner)

    def call(self, inputs: Tensor, valid_length: Any = None, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, valid_length, mask, self._side_of_lengths)
        if mask is None and self.infer_from is not None:
            mask = self._infer(x)
        x = cast_floats(x, self.compute_dtype)
        return x if mask is None else zeroed(x, mask, self.padding_value)

    def _infer(self, x: Tensor) -> Tensor:
        value, dtype = self.infer_from, dtype_of(x)
        is_nan = isinstance(value, float) and math.isnan(value)
        held = scalar(value, dtype, "infer_from")
        if dtype in ("float16", "bfloat16") and not is_nan and float(held) != value:
            raise ValueError(
                f"The input arrived as {dtype}, which turns infer_from={value} into "
                f"{float(held)}, like its neighbours. Start the model with a float32 "
                "`keras.Input`, pass lengths, or pad with NaN."
            )
        real = masking.steps_of(~ops.isnan(x) if is_nan else x != native.from_numpy(held))
        seen = masking.running_count(real)
        has_begun, goes_on = seen > 0, real | (seen < masking.count(real)[:, None])
        if self.side == "both":
            return has_begun & goes_on
        return has_begun if self.side == "left" else goes_on

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return [outputs] if input_is_masked or self.infer_from is not None else []

    def get_config(self) -> dict[str, Any]:
        names = "padding_value", "infer_from", "side"
        return super().get_config() | {name: getattr(self, name) for name in names}


@keras.saving.register_keras_serializable("keras_varlen")
class Pad(_OneSequenceLayer):
    """Turns a ragged or dense batch into a dense one with a Keras mask.

    Ragged input needs TensorFlow, and rules out `jit_compile=True` for the model. Where
    TensorFlow has a GPU, this layer rules it out for dense input too. A layer that was built on
    ragged input refuses dense input, because it could not tell padding from data.

    Args:
        padding_value: The value that padded steps hold. Padding goes on the right.
        max_length: Pad to exactly this width. A wider input raises an error.

    Examples:
        >>> y = kv.layers.Pad(-1, max_length=3)(np.array([[1, 2]]))
        >>> keras.ops.convert_to_numpy(y).tolist()
        [[1, 2, -1]]
    """

    time_behaviour = "stepwise"

    def __init__(
        self, padding_value: Any = 0, *, max_length: int | None = None, **kwargs: Any
    ) -> None:
        check_count("max_length", max_length, 0)
        super().__init__(**kwargs)
        self.padding_value = _plain("padding_value", padding_value)
        self.max_length = _plain("max_length", max_length)
        # `compile` may come before the first input, which shows whether it is ragged.
        self.supports_jit = not native.would_compile_ragged()

    def call(self, inputs: Tensor, valid_length: Any = None, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, valid_length, mask)
        x = cast_floats(x, self.compute_dtype)
        if mask is None:
            mask = masking.full_mask(x)
        if self.max_length is not None:
            batch, time, *features = ops.shape(x)
            extra = self._room(time, mask)
            x = ops.reshape(masking.extend(x, extra), (batch, self.max_length, *features))
            mask = ops.reshape(masking.extend(mask, extra), (batch, self.max_length))
        return with_mask(masking.fill(x, mask, self.padding_value), mask)

    def _room(self, time: Any, mask: Tensor) -> Any:
        extra = self.max_length - time
        advice = "Raise `max_length`, or cut rows with `kv.pad(..., truncate=...)`."
        if isinstance(extra, int) and extra < 0:
            row = "" if is_traced(mask) else f" (row {int(ops.argmax(masking.count(mask)))})"
            raise ValueError(
                f"The input has {time} steps{row}, more than max_length={self.max_length}. {advice}"
            )
        if not ops.is_tensor(extra):
            return extra
        problem = f"steps, more than max_length={self.max_length}. {advice}"
        return native.checked(extra, extra >= 0, lambda: ["The input has", time, problem])

    def _output_shape(self, shape: Shape) -> Shape:
        return shape if self.max_length is None else (shape[0], self.max_length, *shape[2:])

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return [outputs]

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None  # `call` attaches the wider mask.

    def get_config(self) -> dict[str, Any]:
        own = {"padding_value": self.padding_value, "max_length": self.max_length}
        return super().get_config() | own


@keras.saving.register_keras_serializable("keras_varlen")
class SequenceLast(ReducingLayer, _OneSequenceLayer):
    """Takes each row's last valid step: `(batch, time, ...)` to `(batch, ...)`.

    The layer uses `valid_length` if that is given, and otherwise the input's Keras mask.
    An empty row gives zeros.

    Examples:
        >>> y = kv.layers.SequenceLast()(np.array([[1, 2, 9]]), [2])
        >>> keras.ops.convert_to_numpy(y).tolist()
        [2]
    """

    def call(self, inputs: Tensor, valid_length: Any = None, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, valid_length, mask)
        valid = masking.full_mask(x) if mask is None else mask
        last = map_predictions(lambda t: masking.take_last(t, valid), x)
        return cast_floats(last, self.compute_dtype)

    def _output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *shape[2:])


@keras.saving.register_keras_serializable("keras_varlen")
class SequenceReverse(_OneSequenceLayer):
    """Reverses each row's valid steps. The mask stays as it is, and padding is zero.

    The layer uses `valid_length` if that is given, and otherwise the input's Keras mask.

    Examples:
        >>> y = kv.layers.SequenceReverse()(np.array([[1, 2, 9]]), [2])
        >>> keras.ops.convert_to_numpy(y).tolist()
        [[2, 1, 0]]
    """

    time_behaviour = "global"

    def call(self, inputs: Tensor, valid_length: Any = None, mask: Tensor | None = None) -> Tensor:
        x, mask = self._masked_input(inputs, valid_length, mask)
        x = cast_floats(x, self.compute_dtype)
        if mask is None:
            return map_predictions(lambda t: ops.flip(t, 1), x)
        return with_mask(map_predictions(lambda t: masking.reverse_in_place(t, mask), x), mask)


def _plain(name: str, value: Any) -> Any:
    """A scalar as the Python value that a config can hold."""
    array = to_numpy(value)
    if array.ndim:
        raise ValueError(f"`{name}` must be a single value. Received: {name}={value!r}")
    return array.item()


@keras.saving.register_keras_serializable("keras_varlen")
class Masking(SequenceLayer, keras.layers.Masking):
    """`keras.layers.Masking` that knows NaN, tests before it casts, and keeps an earlier mask.

    Only `kv.convert` makes it.
    """

    time_behaviour = "stepwise"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.autocast = False

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        is_nan = math.isnan(self.mask_value)
        real = ~ops.isnan(inputs) if is_nan else ops.not_equal(inputs, self.mask_value)
        if features := tuple(range(self._mask_rank(inputs), len(inputs.shape))):
            real = ops.any(real, features)
        if mask is not None:
            real = real & masking.to_rank(ops.cast(mask, "bool"), len(real.shape))
        return with_mask(masking.fill(cast_floats(inputs, self.compute_dtype), real), real)

    def compute_output_spec(self, inputs: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        dtype = self.compute_dtype if is_float(inputs.dtype) else inputs.dtype
        return keras.KerasTensor(inputs.shape, dtype)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None  # `call` attaches it.

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        with_symbolic_mask(outputs, self._mask_rank(x))

    def _mask_rank(self, x: Tensor) -> int:
        return len(x.shape) - 1


@keras.saving.register_keras_serializable("keras_varlen")
class ValueMask(Masking):
    """Masks the steps that hold only `mask_value`, in an input with `levels` axes of time."""

    def __init__(self, mask_value: float, levels: int, **kwargs: Any) -> None:
        super().__init__(mask_value, **kwargs)
        self.levels = levels

    def _mask_rank(self, x: Tensor) -> int:
        return self.levels + 1

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "levels": self.levels}
