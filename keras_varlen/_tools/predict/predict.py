"""`kv.predict`: from unpadded examples to unpadded results, in the same order."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._core import lengths as _lengths
from keras_varlen._core.checks import PaddingWarning
from keras_varlen._inputs.examples import Examples
from keras_varlen._inputs.rules import read_examples
from keras_varlen._tools.check.alone import Alone
from keras_varlen._tools.predict.predictor import Predictor, kept_with
from keras_varlen._tools.predict.rounded_shapes import Planned, plan_batches, plan_unpadded
from keras_varlen.data._plan import Batching


def predict(
    model: keras.Model,
    sequences: Any,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    max_shapes: int = 4,
    verbose: int | str = "auto",
    axes: Any = None,
) -> Nest:
    """Runs a model on sequences of any lengths, in batches that hold little padding.

    The model is read first. If padding can change its results, only examples of equal lengths
    share a batch, and a `kv.PaddingWarning` names the layer.

    Args:
        model: A built model. It may take lengths as an input or as a `valid_length` argument,
            take ragged input, or mask a padding value.
        sequences: The unpadded examples, as for `kv.pad`. For a model with several inputs, give
            a dict or tuple that is nested like those inputs. Leave out the inputs that hold
            lengths.
        batch_size: The number of rows in a batch, or with `max_tokens` the most rows. If
            neither argument is given, batches have 32 rows.
        max_tokens: The limit on a batch's rows times its padded width.
        max_shapes: The limit on the number of buckets. Under XLA, each has one width.
        verbose: As in `keras.Model.predict`. 0 hides the progress bar.
        axes: What each input is, where the model does not show it. A label marks a sequence,
            and sequences with the same label share their lengths. A pair of labels marks a
            sequence of sequences, and None marks one value for each row. For instance:
            `{"words": "t", "characters": ("t", "c"), "title": "u", "age": None}`.

    Returns:
        The model's outputs, in the order of `sequences`. An output with a time axis is a list
        with one array for each sequence, which ends at that sequence's last valid step. For
        sequences of sequences, each entry is a list of such arrays. Any other output is one
        array.

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 1)), kv.layers.MaxPooling1D(2)])
        >>> rows = kv.predict(model, [np.ones((6, 1)), np.ones((2, 1))], verbose=0)
        >>> [row.shape for row in rows]
        [(3, 1), (1, 1)]
    """
    with kept_with(model) as kept:
        examples = read_examples(kept.inputs, sequences, axes)
        signature = examples.signature
        key = tuple(map(repr, signature.inputs))  # A padding value of NaN is unequal to itself.
        predictor = kept.get(key, lambda: Predictor(model, signature))
        for level in signature.levels:  # XLA would cut longer rows.
            _lengths.host_lengths(examples.longest[level], time=signature.fixed_width(level))
        distribution = keras.distribution.distribution()
        replicas = distribution.num_model_replicas if distribution else 1
        batching = Batching(batch_size, max_tokens, max_shapes, replicas, None)
        if predictor.wants_spot_check and not predictor.leak and (pair := _most_unequal(examples)):
            predictor.wants_spot_check = False
            if change := Alone(model, examples, pair).refutes(model, examples):
                predictor.leak = f"in a batch of examples {pair[0]} and {pair[1]}, {change}"
        if predictor.leak:
            plan = _without_padding(model, predictor.leak, examples, batching)
        else:
            plan = plan_batches(examples, batching, rounds=predictor.compiles)
        progress = keras.callbacks.CallbackList(
            add_progbar=verbose != 0, model=model, verbose=verbose, epochs=1, steps=len(plan)
        )
        progress.on_predict_begin()
        found: dict[int, tuple[Nest, ...]] = {}
        for step, planned in enumerate(plan):
            columns, are_sequences = predictor.run(examples, planned)
            found.update(zip(planned.indices, zip(*columns, strict=True), strict=True))
            progress.on_predict_batch_end(step)
        progress.on_predict_end()

    in_order = zip(*(found[example] for example in range(len(found))), strict=True)
    pairs = zip(in_order, tree.flatten(are_sequences), strict=True)
    flat = [list(rows) if is_sequence else np.stack(rows) for rows, is_sequence in pairs]
    return tree.pack_sequence_as(are_sequences, flat) if tree.is_nested(are_sequences) else flat[0]


def _most_unequal(examples: Examples) -> list[int]:
    """The shortest and the longest example that is not empty, if they differ."""
    rows = examples.filled()
    if examples.longest:
        sizes = np.sum([*examples.longest.values()], axis=0)[rows]
    else:  # The model pads raw strings itself.
        sizes = np.array([len(str(examples.columns[0].rows[row])) for row in rows])
    return rows[[sizes.argmin(), sizes.argmax()]].tolist() if len(set(sizes)) > 1 else []


def _without_padding(
    model: keras.Model, leak: str, examples: Examples, batching: Batching
) -> list[Planned]:
    """The plan for a model that leaks."""
    problem = f"Padding can change the results of {model.name!r}: {leak}."
    cure = "`kv.testing.assert_padding_invariant` says more, and `kv.convert` mends most leaks."
    plan = plan_unpadded(examples, batching)
    if plan is None:
        raise ValueError(
            f"{problem} These examples cannot run without padding, as the model has a fixed width "
            f"or their inner sequences differ in length. {cure}"
        )
    message = f"{problem} So the examples run without padding, which is slow. {cure}"
    warnings.warn(message, PaddingWarning, stacklevel=3)
    return plan
