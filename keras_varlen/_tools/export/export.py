"""`kv.export`."""

import importlib
import os
from typing import Any

import keras

from keras_varlen._backend import require_tensorflow
from keras_varlen._core.values import check_choice
from keras_varlen._inputs.examples import Examples
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_examples
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._tools.check.state import refuse_stateful
from keras_varlen._tools.check.verdict import judge
from keras_varlen._tools.stream.stream import Stream
from keras_varlen.layers._wrapper import DECLARE, unpadded_layers


def export(
    model: keras.Model | Stream,
    path: str | os.PathLike[str],
    *,
    examples: Any,
    format: str = "saved_model",
    plain_ops: bool = False,
    verify: bool = True,
    axes: Any = None,
    output_lengths: bool = False,
) -> None:
    """Writes a model in a form that runs without Keras, at any batch size and width.

    However the model learns its lengths, the exported artefact takes a right-padded batch `x`
    and an int32 `valid_length`. If the inputs have several time axes, it takes an
    `<input>_length` for each axis.

    In a SavedModel, that function is the signature `serve`. The signature `serve_ragged(values,
    row_lengths)` takes the valid steps of all rows end to end. An exported `kv.stream` has the
    signatures `initial_state`, `step` and `reset`, or in ONNX one graph for a step. The
    signature `serving_default` computes `serve` or `step` in plain operations, for a server
    without XLA.

    The artefact is loaded into its runtime and compared with direct calls of the model, on
    batches of several sizes and on each row alone. Only after that does the artefact replace
    what was at `path`.

    Args:
        model: A built model that is not stateful, or the result of `kv.stream`.
        path: The directory of a SavedModel, or the file of another format.
        examples: A few unpadded examples for the comparison, in the form that `kv.predict`
            takes. The artefact's dtypes and free axes come from the model. Sequences that are
            equally long in all examples share their lengths, unless the model or `axes` gives
            them their own.
        format: `"saved_model"`, `"onnx"` or `"litert"`. The last two need `keras-varlen[onnx]`
            or `keras-varlen[litert]`.
        plain_ops: Whether all signatures of a SavedModel avoid XLA, and not only
            `serving_default`. The other formats never use XLA.
        verify: Whether to refuse a model that leaks, and to compare the artefact with the model.
            Pass False for a model with random outputs.
        axes: What each input is, where the model does not show it, as in `kv.predict`.
        output_lengths: Whether to add an output `<output>_length` for each output that is a
            sequence. The outputs then come in a dict.

    Raises:
        ValueError: If the format cannot express the model, the model leaks, or the results differ.
        ImportError: If the extra that the format needs is not installed.
    """
    check_choice("format", format, ("saved_model", "onnx", "litert"))
    require_tensorflow(
        "kv.export",
        "Save the model as `.keras`, and load and export it with KERAS_BACKEND=tensorflow.",
    )
    from keras_varlen._tools.export import endpoints, writing

    try:
        writer = importlib.import_module(f"{__package__}.{format}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"format={format!r} needs {error.name!r}. Install `keras-varlen[{format}]`."
        ) from error
    unpadded = [] if isinstance(model, Stream) else unpadded_layers(model)
    if unpadded and format != "saved_model":
        raise ValueError(
            f"Layer {unpadded[0].name!r} runs once for each length, which format={format!r} cannot "
            f"express. Export a SavedModel, or do without `Unpadded`. {DECLARE}"
        )
    service: endpoints.Service
    if isinstance(model, Stream):
        given = _examples(model._model, examples, model._declared_axes if axes is None else axes)
        service = endpoints.StreamService(model, given, format == "onnx", output_lengths)
    else:
        refuse_stateful(model, "Export `kv.stream(model)`, whose callers keep their own state.")
        given = _examples(model, examples, axes)
        if verify and (leak := judge(model, given.signature, attach=True).leak):
            raise writing.leak_error(model, leak)
        service = endpoints.ModelService(model, given, format == "saved_model", output_lengths)
    xla = format == "saved_model" and not (plain_ops or unpadded)
    writing.write(service, writer, os.fspath(path), format, xla, verify)


def _examples(model: keras.Model, data: Any, axes: Any) -> Examples:
    with unchanged([model]):
        examples = read_examples(ModelInputs(model), data, axes)
    if not len(examples.filled()):
        raise ValueError("`examples` must hold at least one whose sequences are not empty.")
    return examples
