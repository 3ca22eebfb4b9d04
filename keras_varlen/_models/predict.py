"""`kv.predict`: from unpadded sequences to unpadded results, in the same order."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import compute_output_spec, get_mask, native, sublayers
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.values import dtype_of
from keras_varlen._host.rows import as_rows
from keras_varlen._models.feeder import Feeder
from keras_varlen.data import Batches


def predict(
    model: keras.Model,
    sequences: Any,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    max_shapes: int = 4,
    verbose: int | str = "auto",
) -> Nest:
    """Runs a model on sequences of any lengths, in batches that hold little padding.

    Args:
        model: A built model, whichever way it learns its lengths.
        sequences: As for `kv.pad`. For several sequence inputs, a dict or tuple of such.
        batch_size: The rows of a batch. With `max_tokens`, their limit. With neither, 32.
        max_tokens: The limit on rows times width.
        max_shapes: The limit on the widths of batches.
        verbose: As in `keras.Model.predict`. 0 hides the progress bar.

    Returns:
        The model's outputs, in the order of `sequences`. One that has a time axis is a
        list with an array for each sequence, which ends at its last valid step. Any
        other is one array.

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 1)), kv.layers.MaxPooling1D(2)])
        >>> rows = kv.predict(model, [np.ones((6, 1)), np.ones((2, 1))], verbose=0)
        >>> [row.shape for row in rows]
        [(3, 1), (1, 1)]
    """
    predictor = _predictor(model)
    feeder, distribution = predictor.feeder, keras.distribution.distribution()
    inputs = tuple(map(as_rows, feeder.split(sequences)))
    all_lengths = [np.array([len(row) for row in rows], "int64") for rows in inputs]
    feeder.check_lengths(all_lengths)
    _lengths.host_lengths(all_lengths[0], time=feeder.fixed_width)  # XLA would cut longer rows.
    replicas = distribution.num_model_replicas if distribution else 1
    batches = Batches(
        inputs if inputs[1:] else inputs[0],
        batch_size=batch_size,
        max_tokens=max_tokens,
        max_shapes=max_shapes,
        shuffle=False,
        num_shards=replicas,
    )
    progress = keras.callbacks.CallbackList(
        add_progbar=verbose != 0, model=model, verbose=verbose, epochs=1, steps=len(batches)
    )
    progress.on_predict_begin()
    found: dict[int, tuple[np.ndarray, ...]] = {}
    for index in range(len(batches)):
        [(padded, lengths)] = batches[index]
        x = feeder.cast(tree.flatten(padded))
        kinds = predictor.describe(x)
        outputs, masks = predictor.predict_on_batch((x, lengths))
        columns = [
            _unpadded(
                y,
                masks[i] if kind.masked else None,
                kind.free_axes,
                lengths,
                x[0].shape[1],
                feeder.side,
            )
            for i, (y, kind) in enumerate(zip(tree.flatten(outputs), kinds, strict=True))
        ]
        # The empty rows have no index.
        found.update(zip(batches.indices(index), zip(*columns, strict=True), strict=False))
        progress.on_predict_batch_end(index)
    progress.on_predict_end()

    in_order = zip(*(found[example] for example in range(len(found))), strict=True)
    results = [
        list(rows) if kind.masked or kind.free_axes else np.stack(rows)
        for rows, kind in zip(in_order, kinds, strict=True)
    ]
    return tree.pack_sequence_as(outputs, results) if tree.is_nested(outputs) else results[0]


class _Output(NamedTuple):
    masked: bool
    free_axes: list[int]  # Those that follow the number of steps


def _unpadded(
    y: np.ndarray, mask: Any, free_axes: list[int], lengths: np.ndarray, width: int, side: str
) -> list[np.ndarray]:
    """Each row of one output, cut along its mask and its other axes of time."""
    if y.shape[:1] != lengths.shape:
        raise ValueError(
            f"An output of shape {y.shape} has no entry for each of {len(lengths)} rows."
        )
    others = [axis for axis in free_axes if mask is None or axis != 1]
    if any(y.shape[axis] != width for axis in others):
        raise ValueError(
            f"The model turns {width} steps into an output of shape {y.shape}, with no mask "
            "to tell its padding. `kv.testing.assert_padding_invariant` finds where the "
            "mask is lost."
        )
    rows = []
    for index, length in enumerate(lengths):
        own = slice(length) if side == "right" else slice(width - length, width)
        cuts = [own if axis in others else slice(None) for axis in range(1, y.ndim)]
        if mask is not None:
            valid = np.flatnonzero(mask[index])
            start, stop = (valid[0], valid[-1] + 1) if len(valid) else (0, 0)
            cuts[0] = slice(0 if side == "right" else start, stop)
        rows.append(np.array(y[index][tuple(cuts)] if cuts else y[index], y.dtype))
    return rows


class _Predictor(keras.Model):
    """Calls a model on `(x, valid_length)`, and returns its outputs with their masks."""

    def __init__(self, feeder: Feeder) -> None:
        super().__init__(name="predictor", autocast=False)
        self.model, self.feeder = feeder.model, feeder
        self.jit_compile, self.run_eagerly = self.model.jit_compile, self.model.run_eagerly
        self.built = True
        self._descriptions: dict[str, Any] = {}

    def call(self, inputs: Nest) -> tuple[Nest, dict[int, Tensor]]:
        outputs = self.feeder(*inputs, training=False)
        flat, masks = tree.flatten(outputs), {}
        for index, y in enumerate(flat):
            if native.is_ragged(y):
                flat[index] = y.to_tensor()
                masks[index] = _lengths.mask_from_lengths(
                    y.row_lengths(), *ops.shape(flat[index])[:2]
                )
            elif (mask := get_mask(y)) is not None and len(mask.shape) > 1:
                masks[index] = masking.steps_of(mask)
        return tree.pack_sequence_as(outputs, flat), masks

    def describe(self, x: list[np.ndarray]) -> list[_Output]:
        """Which outputs are sequences. One batch cannot tell, as sizes may coincide."""
        specs = [keras.KerasTensor((2, None, *part.shape[2:]), dtype_of(part)) for part in x]
        key = str([(spec.shape, spec.dtype) for spec in specs])
        if key not in self._descriptions:
            lengths = keras.KerasTensor((2,), "int32")
            outputs, masks = compute_output_spec(self.call, (specs, lengths))
            self._descriptions[key] = [
                _Output(
                    # A layer that pools may pass on a mask that no longer fits.
                    masked=i in masks and masks[i].shape[1:2] == y.shape[1:2],
                    free_axes=[axis for axis, size in enumerate(y.shape) if axis and size is None],
                )
                for i, y in enumerate(tree.flatten(outputs))
            ]
        return self._descriptions[key]


def _predictor(model: keras.Model) -> _Predictor:
    """The model's predictor, which it keeps so that later calls need not compile."""
    feeder, layers = Feeder(model), sublayers(model)
    for layer in layers:
        if getattr(layer, "stateful", False):
            raise ValueError(
                f"Layer {layer.name!r} is stateful, so its results would depend on the "
                "batching. Use `kv.stream`."
            )
    compiled = model.jit_compile, model.run_eagerly, getattr(model, "optimizer", None)
    key = compiled, [(id(layer), layer.dtype_policy) for layer in layers]
    if vars(model).get("_kv_predictor", _Kept(None, None)).key != key:
        vars(model)["_kv_predictor"] = _Kept(key, _Predictor(feeder))
    return vars(model)["_kv_predictor"].predictor


class _Kept:
    """Keeps Keras from tracking or saving a predictor as a part of its model."""

    def __init__(self, key: Any, predictor: Any) -> None:
        self.key, self.predictor = key, predictor
