"""Constants: values for each row, `(batch, ...)` in any nesting, that every step sees."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Size, Tensor
from keras_varlen._core import masking
from keras_varlen._core.lengths import with_sizes
from keras_varlen._core.values import dtype_of, is_float, is_tensor, sizes_agree, to_tensor
from keras_varlen._keras import get_mask, set_mask, sublayers


def takes(cell: Any) -> bool:
    """Whether a cell's own `call` has a `constants` parameter."""
    return _has_parameter(type(cell).call)


@functools.cache
def _has_parameter(call: Callable[..., Any]) -> bool:
    return "constants" in inspect.signature(call).parameters


def as_tensors(constants: Nest) -> Nest:
    """Constants as tensors that have a batch axis."""

    def convert(value: Any) -> Tensor:
        if not getattr(value, "shape", ()) or native.is_ragged(value):
            raise ValueError(
                "`constants` must be dense arrays or tensors of shape (batch, ...), with a "
                f"value for each row. Lists are read as nests of them. Received: {value!r}"
            )
        is_ready = is_tensor(value) or isinstance(value, keras.KerasTensor)
        return value if is_ready else to_tensor(value)

    return tree.map_structure(convert, constants)


def for_rows(constants: Nest, batch: Size) -> Nest:
    """Constants that were checked to have `batch` rows, so that none can broadcast."""

    def check(value: Tensor) -> Tensor:
        if not sizes_agree(value.shape, (batch,)):
            raise ValueError(
                f"`constants` must have a value for each of the batch's {batch} rows. "
                f"Received shape {tuple(value.shape)}. Repeat a value that all rows share."
            )
        return with_sizes(value, (batch,), "A tensor of `constants`")

    return _map_rows(check, constants)


def for_loop(constants: Nest, mask: Tensor) -> Nest:
    """Gives the rows of `mask` that are empty, or were added to it, a valid row's constants.

    A cell runs on those rows too, and their NaN would reach the gradients of its weights.
    """
    rows = ops.any(mask, axis=1, keepdims=True)

    def lend(value: Tensor) -> Tensor:
        value = masking.extend(value, masking.shortfall(ops.shape(value)[0]), 0)
        return ops.squeeze(masking.fill_with_valid(ops.expand_dims(value, 1), rows), 1)

    return _map_rows(lend, constants)


def guarded(constants: Nest, valid: Tensor) -> Nest:
    """The same values, to which no gradient returns from a row that skips this step."""

    def guard(value: Tensor) -> Tensor:
        if not is_float(value.dtype):
            return value
        return masking.select(valid, value, ops.stop_gradient(value))

    return _map_rows(guard, constants)


def _map_rows(function: Callable[[Tensor], Tensor], constants: Nest) -> Nest:
    """Applies `function` to each constant, and to its Keras mask, as a memory has one."""

    def apply(value: Tensor) -> Tensor:
        result, mask = function(value), get_mask(value)
        if mask is not None and result is not value:
            set_mask(result, function(mask))
        return result

    return None if constants is None else tree.map_structure(apply, constants)


# Keras hands `build` the shape of a cell's input alone, and a cell's layers may depend on
# the constants too. So the cells are told beforehand which constants to expect.


@dataclass
class Expected:
    """What a cell knows of its constants before it runs. Keras does not track this."""

    spec: Nest  # `KerasTensor`s with no batch size
    built: bool = False  # Whether the cell's layers were built for them


def expected(cell: Any) -> Expected | None:
    return getattr(cell, "_expected_constants", None)


def expect(cell: keras.Layer, constants: Nest) -> None:
    """Lets a cell, and those inside it, build for constants like these."""

    def describe(value: Tensor) -> keras.KerasTensor:
        sizes = [n if isinstance(n, int) else None for n in value.shape[1:]]
        return keras.KerasTensor((None, *sizes), dtype_of(value))

    spec = tree.map_structure(describe, constants)
    for layer in sublayers(cell):
        if (known := expected(layer)) is not None:
            known.spec = spec
        elif layer is cell or takes(layer) or type(layer) is keras.layers.StackedRNNCells:
            layer._expected_constants = Expected(spec)


def add_to_config(config: dict[str, Any] | None, cell: Any) -> dict[str, Any] | None:
    """A build config with the constants that `cell` expects, if there are any."""
    known = expected(cell)
    if not config or known is None:
        return config
    return {**config, "constants": keras.saving.serialize_keras_object(known.spec)}


def expect_from_config(config: dict[str, Any] | None, cell: Any) -> None:
    if config and "constants" in config:
        expect(cell, keras.saving.deserialize_keras_object(config["constants"]))
