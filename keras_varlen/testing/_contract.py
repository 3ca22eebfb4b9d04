"""The seven points of the contract, as one check of a layer or a cell.

`_values.py` checks what batches give. The checks here are about the ways of calling: on the
caller's arrays, after loading, compiled, and with bad lengths.
"""

import inspect
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native, xla
from keras_varlen._backend.types import Tensor
from keras_varlen._core.values import allowing_for_rounding, check_choice, host, to_tensor
from keras_varlen._keras import get_mask, has_logits, logits_of, sublayers
from keras_varlen._tools.check.state import untouched
from keras_varlen.cells import StackedCell
from keras_varlen.layers import RNN, SequenceMask
from keras_varlen.layers._wrapper import unpadded_layers
from keras_varlen.testing._subject import (
    LENGTHS,
    MASKS,
    WIDTH,
    Outcome,
    Sample,
    Subject,
    apply,
    with_own_mask,
)
from keras_varlen.testing._values import check_training, check_values

_TOLERANCE = 1e-4


def assert_contract(
    subject: keras.Layer,
    step_shape: Sequence[int] = (3,),
    *,
    vocabulary_size: int | None = None,
    masks: Sequence[str] = ("right", "left", "holes"),
    engine: str = "auto",
    tolerance: float = _TOLERANCE,
) -> None:
    """Checks a layer or a recurrent cell against the seven points of the contract.

    The manual's page "The contract" lists those points. The first is that a row in a padded
    batch gives what it gives alone.

    The subject runs in inference and with `training=True`. This function builds it if
    necessary, and leaves its variables as they were. A NaN in a result is a failure.

    Args:
        subject: A layer that takes one masked batch, or a cell, which is unrolled. A
            `MultiHeadAttention` gets the batch as both query and value. The subject must be
            serialisable, and its class must be registered with Keras.
        step_shape: The shape of one step of the subject's input, with any number of axes.
        vocabulary_size: If given, the input holds ids that are at least 1 and below this
            number, instead of floats.
        masks: The kinds of mask to try: `"right"`, `"left"` and `"holes"`.
        engine: The engine that unrolls a cell, as in `kv.unroll`.
        tolerance: The largest change allowed in results and gradients, relative to the size of
            their feature if that is above 1. On a GPU that multiplies in TF32, the default
            widens to 1e-2.

    Raises:
        AssertionError: If the subject breaks a point. The message names that point.

    Examples:
        >>> kv.testing.assert_contract(kv.layers.SequenceLast())
    """
    for kind in masks:
        check_choice("masks", kind, tuple(MASKS))
    if tolerance == _TOLERANCE:
        tolerance = allowing_for_rounding(tolerance, [], tolerance)
    tested = Subject(subject, step_shape, vocabulary_size or 0, engine, tolerance)
    right = tested.padded("right")
    batches = list(map(tested.padded, masks)) or [right]

    on_arrays = _call_on_arrays(tested, right)
    if native.COMPILES_EAGER_OPS:  # On JAX `run` compiles, and the call above did not.
        with tested.blaming(6, "compiled, it fails on a masked batch"):
            tested.run(right)
    check_values(tested, batches)
    if not tested.is_cell:
        _keeps_logits(tested, batches[-1])
    if on_arrays:
        _has_no_nan(tested, on_arrays, tested.run(right), "called eagerly")
        _same_results(tested, on_arrays, tested.run(right), 1, "NumPy arguments give other results")
    with untouched(subject):
        _survives_saving(tested, right)
    engines = [engine, *(getattr(layer, "engine", None) for layer in sublayers(subject))]
    compiles = not (native.xla_obstacle() or "vendor" in engines or unpadded_layers(subject))
    compiled = _on_lengths(tested) if compiles else None
    # Where `run` compiles, one program has already served all masks.
    if compiled and (tested.takes_lengths or not native.COMPILES_EAGER_OPS):
        _lengths_are_data(tested, compiled)
    if tested.takes_lengths:
        _bad_lengths_raise(tested, right)
    if _may_train(tested, right, compiled):
        check_training(tested, batches)
        if native.COMPILES_EAGER_OPS and on_arrays:
            results = _call_on_arrays(tested, batch := right.in_training())
            _has_no_nan(tested, results, tested.run(batch), "called eagerly in training")


def _call_on_arrays(subject: Subject, batch: Sample) -> list[Tensor]:
    """Calls the subject eagerly, which builds it, on arrays that must stay as they are.

    Returns the results if the subject has an argument that tells it of the padding.
    """
    options: dict[str, Any] = {}
    if subject.takes_lengths:
        options["valid_length"] = LENGTHS
    elif subject.takes_mask:
        options["mask"] = batch.mask
    if batch.x.dtype.kind == "f":  # A NaN invites cleaning in place. A wild id could raise.
        batch = batch.poisoned()
    before = batch.x, batch.state, options
    x, state, given = after = tree.map_structure(np.copy, before)
    with untouched(subject.layer):
        results = subject.call(x, state, batch.training, **given)
    for pair in zip(tree.flatten(after), tree.flatten(before), strict=True):
        subject.unchanged(*pair, "array")
    return results if options else []


def _keeps_logits(subject: Subject, batch: Sample) -> None:
    """A cross-entropy needs the logits of a softmax or a sigmoid, or else it clips its gradient."""
    with untouched(subject.layer):
        if not any(map(has_logits, subject.call(to_tensor(batch.x), []))):
            return
        alone = subject.unpadded([0], int(LENGTHS[0]))
        expected = list(map(logits_of, subject.call(to_tensor(alone.x), [])))
        results = subject.call(with_own_mask(to_tensor(batch.x), to_tensor(batch.mask)), [])
    for y, logits in zip(results, expected, strict=True):
        if logits is not None:
            subject.require(has_logits(y), 1, "with a mask, it loses the logits of its activation")
            mask, found = host(get_mask(y)), host(logits_of(y))[0]
            found = found if mask is None else found[mask[0]]
            subject.same(found, host(logits)[0], 1, "its logits differ from those of a row alone")


def _has_no_nan(subject: Subject, results: list[Tensor], run: Outcome, how: str) -> None:
    """XLA turns a product with the mask into a selection, so only eager calls show its NaN."""
    for y in map(subject.on_host, results, run.masks):
        subject.require(not np.isnan(y).any(), 2, f"{how}, it reads the padding")


def _same_results(subject: Subject, found: Any, run: Outcome, point: int, what: str) -> None:
    subject.same(list(map(subject.on_host, found, run.masks)), run.results, point, what)


def _survives_saving(subject: Subject, batch: Sample) -> None:
    run, layer = subject.run(batch._replace(state=subject.initial_state())), subject.layer
    with subject.blaming(5, "it cannot be saved and loaded in a model"):
        if subject.is_cell:
            layer = RNN(StackedCell([layer]), return_sequences=True, engine=subject.engine)
            outputs = len(run.results) - len(batch.state)
            run = run._replace(results=run.results[:outputs], masks=run.masks[:outputs])
        x = keras.Input((None, *batch.x.shape[2:]), dtype=batch.x.dtype)
        lengths = keras.Input((), dtype="int32")
        model = keras.Model((x, lengths), apply(layer, SequenceMask()(x, lengths)))
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, "model.keras"))
            loaded = keras.saving.load_model(Path(folder, "model.keras"))
        results = tree.flatten(loaded((batch.x, LENGTHS)))
    _same_results(subject, results, run, 5, "it differs after saving and loading")
    for y, mask in zip(results, run.masks, strict=True):
        kept = mask is None or np.array_equal(host(get_mask(y)), mask)
        subject.require(kept, 5, "it loses the mask after saving and loading")


def _on_lengths(subject: Subject, training: bool = False) -> Any:
    """The subject as a compiled function of `_arguments`."""

    def forward(x: Tensor, state: list[Tensor], lengths: Tensor) -> list[Tensor]:
        with keras.StatelessScope():
            if subject.takes_lengths:
                results = subject.call(x, state, training, valid_length=lengths)
            else:
                x = with_own_mask(x, ops.arange(WIDTH) < lengths[:, None])
                results = subject.call(x, state, training)
            return [results, [v.value for v in subject.layer.non_trainable_variables]]

    return xla.jit(forward)


def _arguments(batch: Sample, lengths: Any) -> tuple[Any, ...]:
    return tree.map_structure(to_tensor, (batch.x, batch.state, np.array(lengths, "int32")))


def _lengths_are_data(subject: Subject, compiled: Any) -> None:
    """One compiled program must serve all lengths."""
    programs = set()
    for lengths, point in (
        (LENGTHS.tolist(), 6),
        ([1, 7, 3, 0, 4], 6),
        ([5, -1, 2, 2**30, 1], 7),  # Nothing can raise here, so these must be clamped.
        ([1, 9, 3, 0, 4], 7),
    ):
        batch, what = subject.of_lengths(lengths), f"compiled, it fails on lengths {lengths}"
        with subject.blaming(point, what):
            results, _ = compiled(*_arguments(batch, lengths))
        _same_results(subject, results, subject.run(batch), point, what)
        if point == 6:
            # XLA may take the lengths for constants, and compile again with no new trace.
            programs.add(xla.program(compiled, *_arguments(batch, lengths)))
    subject.require(len(programs) == 1, 6, "new lengths cause a new compile")


def _bad_lengths_raise(subject: Subject, batch: Sample) -> None:
    x, state, _ = _arguments(batch, LENGTHS)
    for value in (-1, WIDTH + 1, 2.5):
        message = ""
        try:
            with untouched(subject.layer):
                subject.call(x, state, valid_length=[1, value, 1, 1, 1])
        except (TypeError, ValueError) as error:
            message = str(error)
        subject.require(
            all(part in message for part in ("valid_length", "row 1", str(value))),
            7,
            f"a length of {value} must raise an error that names the argument, the row and "
            f"the value. It gave {message!r}",
        )


def _may_train(subject: Subject, batch: Sample, inference: Any) -> bool:
    """False only if training cannot differ from inference, so that checking it adds nothing."""
    parameters = [inspect.signature(part.call).parameters for part in sublayers(subject.layer)]
    if not any("training" in names for names in parameters):
        return False
    if not native.COMPILES_EAGER_OPS or inference is None:
        return True
    # Tracing a call costs far less than compiling its gradient.
    training, arguments = _on_lengths(subject, training=True), _arguments(batch, LENGTHS)
    return xla.program(training, *arguments) != xla.program(inference, *arguments)
