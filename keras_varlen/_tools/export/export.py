"""`kv.export`."""

import importlib
import os
import warnings
from typing import Any

import keras

from keras_varlen._backend import require_tensorflow, target
from keras_varlen._core.values import check_choice
from keras_varlen._inputs.examples import Examples
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_examples
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._tools.check.state import refuse_stateful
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
            Pass False for a model with
            random outputs.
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
    from keras_varlen._tools.export import checks, services, staging, streams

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
    runtime = format if plain_ops or unpadded or format != "saved_model" else "xla"
    service: services.Service
    if isinstance(model, Stream):
        given = _examples(model._model, examples, model._declared_axes if axes is None else axes)
        kind = streams.OneGraphStreamService if format == "onnx" else streams.StreamService
        service = kind(model, given, output_lengths)
    else:
        refuse_stateful(model, "Export `kv.stream(model)`, whose callers keep their own state.")
        given = _examples(model, examples, axes)
        if verify:
            checks.refuse_leaks(model, given)
        service = services.ModelService(model, given, format == "saved_model", output_lengths)
    if runtime == "xla":
        service.add_plain_default()

    def write() -> None:
        with staging.replacing(os.fspath(path), directory=format == "saved_model") as staged:
            with target.running_on(runtime):
                writer.write(service, staged)
            if verify:
                checks.compare(service, writer.load(staged), format)

    try:
        write()
    except services.NeedsXla as error:
        warnings.warn(
            f"Model {service.model.name!r} does not run without XLA, so `serving_default` uses "
            f"it too. Start TensorFlow Serving with --xla_cpu_compilation_enabled=true. {error}",
            stacklevel=2,
        )
        del service.endpoints[services.DEFAULT]
        write()


def _examples(model: keras.Model, data: Any, axes: Any) -> Examples:
    with unchanged([model]):
        examples = read_examples(ModelInputs(model), data, axes)
    if not len(examples.filled()):
        raise ValueError("`examples` must hold at least one whose sequences are not empty.")
    return examples
