"""Works out how a model takes its sequences, and calls it on padded batches."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native, set_mask, sublayers
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import dtype_of, is_float, to_tensor
from keras_varlen._host.padding import pad
from keras_varlen._host.rows import as_rows, common_dtype
from keras_varlen._models import kinds
from keras_varlen.layers import SequenceMask


class Feeder:
    """Gives every model the same form: `feeder(x, valid_length)`.

    `x` is a list with one right-padded batch for each of the model's sequence
    inputs, which share their lengths. The model may take those lengths as an
    input, as a `valid_length` argument, as ragged rows, or as a padding value.

    With `as_given`, the model gets no more help than `predict` would give it: no mask
    is attached, and batches keep their width even if the model declares another.
    """

    def __init__(self, model: keras.Model, as_given: bool = False) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
        if not model.built:
            raise ValueError(f"Model {model.name!r} is not built. Fit it or call it first.")
        self.model, self._as_given = model, as_given
        self._layers = sublayers(model)
        self._structure = input_specs(model)
        self._specs = tree.flatten(self._structure)
        self._keyword = "valid_length" in inspect.signature(model.call).parameters
        self._lengths_at = None if self._keyword else _find_lengths(self._specs)
        self.specs = [s for i, s in enumerate(self._specs) if i != self._lengths_at]
        if any(len(spec.shape) < 2 for spec in self.specs):
            raise ValueError(
                f"The inputs of {model.name!r} must be sequences, with at most one input "
                f"for their lengths. Its inputs have shapes {[s.shape for s in self._specs]}."
            )
        if not as_given:
            self._check_lengths_input()
        self.ragged = any(spec.ragged for spec in self.specs) or any(
            getattr(layer, "_ragged", False) for layer in self._layers
        )

    @property
    def takes_lengths(self) -> bool:
        return self._keyword or self._lengths_at is not None or self.ragged

    @property
    def names(self) -> list[str]:
        """A name for each sequence input."""
        if len(self.specs) == 1:
            return ["x"]
        paths = [path for path, _ in tree.flatten_with_path(self._structure)]
        kept = [path for i, path in enumerate(paths) if i != self._lengths_at]
        return [p[-1] if isinstance(p[-1], str) else f"x{i}" for i, p in enumerate(kept)]

    def split(self, sequences: Any) -> list[Any]:
        """The sequences of each input, from a dict or tuple if there are several."""
        if len(self.specs) == 1:
            only = isinstance(sequences, Mapping) and len(sequences) == 1
            return list(sequences.values()) if only else [sequences]
        for names in (self.names, [spec.name for spec in self.specs]):
            if isinstance(sequences, Mapping) and set(sequences) == set(names):
                return [sequences[name] for name in names]
        if isinstance(sequences, tuple) and len(sequences) == len(self.specs):
            return list(sequences)
        raise ValueError(
            f"Model {self.model.name!r} has the sequence inputs {self.names}. Give their "
            "sequences in a dict with those keys, or in a tuple in that order."
        )

    def pad(self, parts: list[Any]) -> tuple[list[np.ndarray], np.ndarray]:
        """Pads the sequences of each input, in a dtype that suits the model."""
        batches = []
        for sequences in parts:
            rows = as_rows(sequences)
            batches.append(pad(rows, "" if common_dtype(rows).kind in "USO" else 0))
        self.check_lengths([lengths for _, lengths in batches])
        return self.cast([x for x, _ in batches]), batches[0][1]

    def check_lengths(self, lengths: list[np.ndarray]) -> None:
        """Requires that all inputs have the same lengths."""
        for name, own in zip(self.names, lengths, strict=True):
            if not np.array_equal(own, lengths[0]):
                raise ValueError(
                    f"The inputs must be sequences that share their lengths, but {name!r} has "
                    f"{own} and {self.names[0]!r} has {lengths[0]}."
                )

    @property
    def fixed_width(self) -> int | None:
        """The steps that a functional model declares, if it does."""
        return self.specs[0].shape[1] if isinstance(self.model, keras.Function) else None

    def cast(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        """Each input's batch in a dtype that suits the model."""

        def cast(x: np.ndarray, dtype: str) -> np.ndarray:
            if is_float(x.dtype) and is_float(dtype):
                return x.astype("float64" if dtype == "float64" else "float32", copy=False)
            if dtype != "string" and not is_float(dtype):
                return pad(x, dtype=dtype)[0].reshape(x.shape)
            return x

        return [cast(x, spec.dtype) for x, spec in zip(batches, self.specs, strict=True)]

    def arguments(
        self, x: list[Tensor], lengths: Tensor, expand: bool = True
    ) -> tuple[Nest, dict[str, Tensor]]:
        """The model's first argument and keywords. `expand`: lengths take its shape."""
        flat = list(x)
        if self._lengths_at is not None:
            column = expand and len(self._specs[self._lengths_at].shape) > 1
            flat.insert(self._lengths_at, lengths[:, None] if column else lengths)
        keywords = {"valid_length": lengths} if self._keyword else {}
        return tree.pack_sequence_as(self._structure, flat), keywords

    def __call__(self, x: list[Tensor], valid_length: Any, **kwargs: Any) -> Nest:
        x = [to_tensor(part) for part in x]
        lengths = _lengths.tensor_lengths(valid_length, *ops.shape(x[0])[:2])
        flat = [
            self._present(part, spec, lengths) for part, spec in zip(x, self.specs, strict=True)
        ]
        inputs, keywords = self.arguments(flat, lengths)
        # `call` skips the check of the declared width.
        unchecked = self._as_given and isinstance(self.model, keras.Function)
        model = self.model.call if unchecked else self.model
        with warnings.catch_warnings():
            # A model says that it drops the mask, though it hands it to its layers.
            warnings.filterwarnings(
                "ignore", ".*type (Sequential|Functional).*does not support masking"
            )
            return model(inputs, **keywords, **kwargs)

    @property
    def side(self) -> str:
        """Where the model expects its padding."""
        masks = [layer for layer in self._layers if isinstance(layer, SequenceMask)]
        return masks[0].side if masks else "right"

    def _present(self, x: Tensor, spec: keras.KerasTensor, lengths: Tensor) -> Tensor:
        """One padded input, in the form that the model takes."""
        if self.ragged:
            return native.to_ragged(x, lengths)
        if isinstance(self.model, keras.Function) and spec.shape[1] and not self._as_given:
            # The model has a fixed width, which the rows must fit but the padding need not.
            (batch, time), width = ops.shape(x)[:2], spec.shape[1]
            lengths = _lengths.tensor_lengths(lengths, batch, width)
            x = masking.crop(masking.extend(x, masking.shortfall(time, width)), (batch, width))
        batch, time = ops.shape(x)[:2]
        mask = _lengths.mask_from_lengths(lengths, batch, time, self.side)
        if self.side == "left":
            source = ops.arange(time, dtype="int32") - (time - lengths[:, None])
            x = native.take_steps(x, ops.maximum(source, 0))
        if self.takes_lengths:
            return x
        value = self._padding_value(x)
        if isinstance(value, float) and not is_float(x.dtype) and not value.is_integer():
            x = ops.cast(x, "float32")
        x = masking.fill(x, mask, value)
        set_mask(x, None if self._as_given else mask)
        return x

    def _padding_values(self) -> list[Any]:
        """The values by which the model knows padding. A lookup sees the input first."""
        groups = ["mask_token"], ["infer_from", "mask_value", "padding_id"]
        for names in groups:
            found = [getattr(layer, name, None) for layer in self._layers for name in names]
            if found := [value for value in found if value is not None]:
                return found
        return []

    def _padding_value(self, x: Tensor) -> Any:
        """What the model takes for padding in `x`. None is zero."""
        textual = dtype_of(x) == "string"
        values = [v for v in self._padding_values() if isinstance(v, str | bytes) == textual]
        if len(self.specs) > 1 and len({str(v) if textual else str(float(v)) for v in values}) > 1:
            raise ValueError(
                f"The inputs of {self.model.name!r} mark padding with different values, "
                f"{values}. Give the model a `valid_length` input and `SequenceMask` layers."
            )
        return values[0] if values else None

    def _check_lengths_input(self) -> None:
        """Refuses a number for each row that is plainly a feature, and not the length."""
        if self._lengths_at is None or not isinstance(self.model, keras.Function):
            return
        name = self._specs[self._lengths_at].name
        if "len" not in name and kinds.ignores_lengths(self.model):
            raise ValueError(
                f"Model {self.model.name!r} makes its own mask, so its input {name!r} seems "
                "to be a feature of each row. Only sequences and their lengths can be fed. "
                "If it does hold the lengths, name it 'valid_length'."
            )


def input_specs(model: keras.Model) -> Nest:
    """`KerasTensor`s in the structure of the model's first argument."""
    if isinstance(model, keras.Function):
        return model.input
    if inputs := getattr(model, "inputs", None):
        return inputs[0]
    config = model.get_build_config() or {}
    shape = config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), None)
    return tree.map_shape_structure(keras.KerasTensor, shape or (None, None))


def _find_lengths(specs: list[keras.KerasTensor]) -> int | None:
    """The index of the input that holds one number a row, beside others."""
    found = [i for i, s in enumerate(specs) if len(s.shape) == 1]
    found = found or [i for i, s in enumerate(specs) if s.shape[1:] == (1,)]
    return found[-1] if found and len(specs) > 1 else None
