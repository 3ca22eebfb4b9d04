"""The check of a whole model: the search for leaks, and then what it would learn."""

from typing import Any

import keras

from keras_varlen._core.values import allowing_for_rounding
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_examples
from keras_varlen._keras import sublayers
from keras_varlen._tools.check.leaks import Finder
from keras_varlen._tools.check.state import refuse_stateful
from keras_varlen.testing._learning import changed_in_learning

_TOLERANCE = 1e-4


def assert_padding_invariant(
    model: keras.Model, sequences: Any, *, tolerance: float = _TOLERANCE, axes: Any = None
) -> None:
    """Checks that padding changes nothing that training or scoring a model would see.

    The check covers the model's outputs and their masks, its `losses`, its gradients, and the batch
    statistics or other variables that it updates, in inference and in training. Each sequence
    runs alone, and then all run together in batches of several widths.

    If the model takes lengths, the padding holds several values, including NaN. Otherwise the
    padding holds the value that the model masks, or zero. Where a mask input or such a value can
    mark padding on the left, that side is tried too. Dropout is switched off for the comparison.
    The model is also read, which finds a leak that only other data would show. It is not changed.

    Args:
        model: Any built Keras model, made of Keras' layers or of this package's.
        sequences: A few unpadded sequences of different lengths. For a model with several
            inputs, give a dict or tuple, as for `kv.predict`.
        tolerance: The largest change allowed, relative to the size of the feature that changes.
            The default widens to 2e-2 for a model with
            16-bit layers, and to 1e-2 on a GPU that multiplies in TF32.
        axes: What each input is, where the model does not show it, as in `kv.predict`.

    Raises:
        AssertionError: If padding has an effect. The message names the first layer whose valid
            outputs change, by how much, where the mask was lost, and what to use instead.
        ValueError: If the model is stateful.

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 1)), keras.layers.GlobalMaxPooling1D()])
        >>> kv.testing.assert_padding_invariant(model, [[[-3.0], [-1.0]]])
        Traceback (most recent call last):
        AssertionError: Padding changes the outputs of layer 'global_max_pooling1d...' ...
    """
    refuse_stateful(model, "No row can run alone, so check the model built with `stateful=False`.")
    examples = read_examples(ModelInputs(model), sequences, axes)
    rows = examples.filled()
    if not len(rows):
        raise ValueError("`sequences` must hold at least one sequence that is not empty.")
    if tolerance == _TOLERANCE:
        dtypes = [layer.compute_dtype for layer in sublayers(model)]
        tolerance = allowing_for_rounding(tolerance, dtypes, 2e-2)
    finder = Finder(model, examples, tolerance)
    if not finder.longest and len(rows) < 2:
        raise ValueError("The model pads its own batches, so give it texts of several lengths.")
    problem = finder.find() or changed_in_learning(finder)
    if not problem and (left := finder.on_the_left()):
        problem = left.find() or changed_in_learning(left)
    if problem:
        raise AssertionError(f"{problem} `kv.convert` mends most leaks for you.")
