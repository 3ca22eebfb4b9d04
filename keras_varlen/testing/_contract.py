"""The seven points of the contract, as one check of a layer or a cell."""

import inspect
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import get_mask, native, set_mask, xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import check_choice, to_tensor
from keras_varlen._engine import protocol
from keras_varlen._engine.unroll import unroll
from keras_varlen._models.direct import host
from keras_varlen.cells import StackedCell
from keras_varlen.layers import RNN, SequenceMask
from keras_varlen.testing._observe import Observation, observer

_MASKS = {
    "right": ["1111100", "0000000", "1100000", "1111111", "1100000"],
    "left": ["0011111", "0000000", "0000011", "1111111", "0000011"],
    "holes": ["1011011", "0000000", "0100100", "1111111", "0001010"],
}


def assert_contract(
    subject: keras.Layer,
    step_shape: Sequence[int] = (3,),
    *,
    vocabulary_size: int | None = None,
    masks: Sequence[str] = ("right", "left", "holes"),
    engine: str = "auto",
    tolerance: float = 1e-4,
) -> None:
    """Checks a layer or a recurrent cell against the seven points of the contract.

    Args:
        subject: A layer that takes one masked batch (attention takes it twice), or
            a cell, which is unrolled.
            It must be serialisable, with its class registered.
        step_shape: The shape of one step of its input.
        vocabulary_size: If given, the input is ids from 1 up to this, not floats.
        masks: The kinds of mask to try: `"right"`, `"left"` and `"holes"`.
        engine: The engine that unrolls a cell.
        tolerance: Absolute and relative, for results and gradients.

    Raises:
        AssertionError: Naming the point that fails.

    Examples:
        >>> kv.testing.assert_contract(kv.layers.SequenceLast())
    """
    for kind in masks:
        check_choice("masks", kind, tuple(_MASKS))
    check = _Check(subject, tuple(step_shape), vocabulary_size, engine, tolerance)
    for kind in masks:
        check.batch(_mask(kind), f"a mask with {kind} padding" if kind != "holes" else "holes")
    check.batch(np.array([[True], [False]]), "one step")
    check.empty_axes()
    check.nan_stays_in_its_row()
    check.mask_survives_saving()
    if native.HAS_XLA:
        check.lengths_are_data()
    if check.takes_lengths:
        check.bad_lengths()


def _mask(kind: str) -> np.ndarray:
    return np.array([[bit == "1" for bit in row] for row in _MASKS[kind]])


class _Check:
    def __init__(
        self, subject: Any, shape: tuple[int, ...], ids: int | None, engine: str, tolerance: float
    ) -> None:
        self.subject, self.shape, self.ids = subject, shape, ids
        self.engine, self.tolerance = engine, tolerance
        self.is_cell = protocol.is_cell(subject)
        parameters = inspect.signature(subject.call).parameters
        self.takes_lengths = self.is_cell or "valid_length" in parameters
        self.rng = np.random.default_rng(0)
        if self.is_cell:
            protocol.build(subject, (None, *shape))
        else:
            self.call([to_tensor(self.inputs(1, 7)[0])])
        weights, compiled = subject.trainable_weights, native.COMPILES_EAGER_OPS
        self._unmasked = observer(self.call, weights, compiled=compiled)
        self._masked = observer(lambda t: self.call(t[:-1], t[-1]), weights, compiled=compiled)

    def inputs(self, batch: int, time: int) -> list[np.ndarray]:
        """Random sequences, followed for a cell by a random initial state."""
        shape = (batch, time, *self.shape)
        if self.ids:
            x = self.rng.integers(1, self.ids, shape, "int32")
        else:
            x = self.rng.normal(size=shape).astype("float32")
        state = tree.flatten(protocol.initial_state(self.subject, batch)) if self.is_cell else []
        return [x, *(self.rng.normal(size=s.shape).astype(host(s).dtype) for s in state)]

    def apply(self, layer: keras.Layer, x: Tensor, **kwargs: Any) -> Nest:
        attends = isinstance(layer, keras.layers.MultiHeadAttention)
        return layer(x, x, **kwargs) if attends else layer(x, **kwargs)

    def call(self, inputs: list[Tensor], mask: Any = None, **kwargs: Any) -> Nest:
        x, *state = inputs
        if mask is not None:
            x = ops.copy(x)
            set_mask(x, to_tensor(mask))
        if self.is_cell:
            return unroll(self.subject, x, initial_state=state, engine=self.engine, **kwargs)
        return self.apply(self.subject, x, **kwargs)

    def observe(self, inputs: list[np.ndarray], mask: np.ndarray | None) -> Observation:
        if mask is None:
            return self._unmasked(inputs)
        seen = self._masked([*inputs, mask])
        return seen._replace(d_inputs=seen.d_inputs[:-1])

    def same(self, actual: Any, expected: Any, point: int, what: str) -> None:
        message = f"{self.subject.name!r} breaks point {point} of the contract: {what}."
        assert np.ndim(expected) == 0 or np.shape(actual) == np.shape(expected), (
            f"{message} Shape {np.shape(actual)} should be {np.shape(expected)}."
        )
        np.testing.assert_allclose(
            actual, expected, self.tolerance, self.tolerance, err_msg=message
        )

    def batch(self, mask: np.ndarray, case: str) -> None:
        """Points 1 to 5 on one batch, and point 7's promise about the caller's arrays."""
        inputs = self.inputs(*mask.shape)
        inputs[0][~mask] = 1
        plain = self.observe(inputs, mask)
        self._equals_rows_alone(plain, inputs, mask, case)

        poison = [10**9, -(10**9)] if self.ids else [np.nan, np.inf, -np.inf]
        inputs[0][~mask] = np.resize(poison, inputs[0][~mask].shape)
        before = inputs[0].copy()
        poisoned = self.observe(inputs, mask)
        self.same(inputs[0], before, 7, "it changed the caller's array")
        for actual, expected in zip(tree.flatten(poisoned), tree.flatten(plain), strict=True):
            if expected is not None:
                self.same(actual, expected, 2, f"with {case}, it reads the padding")

        value = getattr(self.subject, "padding_value", 0)
        for y, y_mask in zip(plain.results, plain.masks, strict=True):
            if y_mask is not None:
                self.same(y[~y_mask], value, 3, f"with {case}, padded outputs are not {value}")
        if plain.d_inputs[0] is not None:
            self.same(plain.d_inputs[0][~mask], 0, 3, f"with {case}, padding has a gradient")

    def _equals_rows_alone(
        self, batch: Observation, inputs: list[np.ndarray], mask: np.ndarray, case: str
    ) -> None:
        d_weights: list[Any] = [np.zeros_like(d) for d in batch.d_weights]
        for row, valid in enumerate(mask):
            alone = self.observe(
                [inputs[0][None, row, valid], *(s[None, row] for s in inputs[1:])], None
            )
            what = f"with {case}, row {row} differs from itself alone"
            for y, y_mask, expected, expected_mask in zip(*batch[:2], *alone[:2], strict=True):
                lost = y_mask is None and y.shape[1:] != expected.shape[1:]
                assert not lost, f"{self.subject.name!r} breaks point 5: it drops the mask."
                expected = expected[0] if expected_mask is None else expected[0, expected_mask[0]]
                self.same(y[row] if y_mask is None else y[row, y_mask[row]], expected, 1, what)
            for index, (d, expected) in enumerate(zip(batch.d_inputs, alone.d_inputs, strict=True)):
                if d is not None and expected is not None:
                    self.same(
                        d[row] if index else d[row, valid],
                        expected[0],
                        1,
                        f"{what} in its gradient",
                    )
            d_weights = [total + d for total, d in zip(d_weights, alone.d_weights, strict=True)]
            if not valid.any():
                self._empty_row(batch, inputs, row)
        for actual, expected in zip(batch.d_weights, d_weights, strict=True):
            self.same(actual, expected, 1, f"with {case}, weight gradients are not the rows' sum")

    def _empty_row(self, batch: Observation, inputs: list[np.ndarray], row: int) -> None:
        first_state = len(batch.results) - len(inputs[1:])
        for y, y_mask in zip(batch.results[:first_state], batch.masks, strict=False):
            if y_mask is None:
                self.same(y[row], 0, 4, "an empty row does not give zeros")
        for state, initial in zip(batch.results[first_state:], inputs[1:], strict=True):
            self.same(state[row], initial[row], 4, "an empty row changes its state")

    def empty_axes(self) -> None:
        for shape in ((0, 7), (2, 0)):
            inputs = self.inputs(*shape)
            seen = self.observe(inputs, np.ones(shape, bool))
            self.same([len(y) for y in seen.results], shape[0], 4, f"wrong rows for {shape}")
            for d in seen.d_weights:
                self.same(d, 0, 4, f"a batch of shape {shape} has a weight gradient")
            if shape[0]:
                self._empty_row(seen, inputs, 0)

    def nan_stays_in_its_row(self) -> None:
        if self.ids:
            return
        mask = _mask("right")
        inputs = self.inputs(*mask.shape)
        clean = self.observe(inputs, mask)
        inputs[0][0, :2] = np.nan
        dirty = self.observe(inputs, mask)
        pairs = zip(dirty.results + dirty.d_inputs, clean.results + clean.d_inputs, strict=True)
        for actual, expected in pairs:
            if actual is not None and expected is not None:
                self.same(actual[1:], expected[1:], 2, "a NaN in one row reaches another")

    def mask_survives_saving(self) -> None:
        layer = self.subject
        if self.is_cell:
            layer = RNN(StackedCell([layer]), return_sequences=True, engine=self.engine)
        mask = _mask("right")
        x, lengths = self.inputs(*mask.shape)[0], mask.sum(axis=1, dtype="int32")
        inputs = keras.Input((None, *self.shape), dtype=x.dtype), keras.Input((), dtype="int32")
        model = keras.Model(inputs, self.apply(layer, SequenceMask()(*inputs)))
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, "model.keras"))
            loaded = keras.saving.load_model(Path(folder, "model.keras"))
        expected = tree.flatten(
            self.call([to_tensor(x)], mask) if not self.is_cell else layer(x, valid_length=lengths)
        )
        for y, original in zip(tree.flatten(loaded((x, lengths))), expected, strict=True):
            self.same(host(y), host(original), 5, "it differs after saving and loading")
            if get_mask(original) is not None:
                self.same(host(get_mask(y)), host(get_mask(original)), 5, "it loses the mask")

    def lengths_are_data(self) -> None:
        traces = []

        def traced(inputs: list[Tensor], lengths: Tensor) -> list[Tensor]:
            traces.append(lengths)
            with keras.StatelessScope():
                if self.takes_lengths:
                    return tree.flatten(self.call(inputs, valid_length=lengths))
                return tree.flatten(self.call(inputs, ops.arange(7) < lengths[:, None]))

        compiled, inputs = xla.jit(traced), list(map(to_tensor, self.inputs(5, 7)))
        for lengths, point in (
            ([5, 0, 2, 7, 2], 6),
            ([1, 7, 3, 0, 4], 6),
            ([9, -1, 3, 2**30, 4], 7),
        ):
            mask = np.arange(7) < np.array(lengths)[:, None]
            results = compiled(inputs, to_tensor(np.array(lengths, "int32")))
            for y, expected in zip(results, tree.flatten(self.call(inputs, mask)), strict=True):
                self.same(host(y), host(expected), point, f"compiled, it fails on {lengths}")
        self.same(len(traces), 1, 6, "new lengths cause a new trace")

    def bad_lengths(self) -> None:
        inputs = list(map(to_tensor, self.inputs(2, 7)))
        for value in (-1, 8, 2.5):
            message = ""
            try:
                self.call(inputs, valid_length=[1, value])
            except (TypeError, ValueError) as error:
                message = str(error)
            assert all(part in message for part in ("valid_length", "row 1", str(value))), (
                f"{self.subject.name!r} breaks point 7: a length of {value} must raise an "
                f"error that names the argument, the row and the value. It gave {message!r}."
            )
