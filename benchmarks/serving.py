"""Exported artefacts against their peers: `python -m benchmarks.serving`.

ONNX is set against a graph of the bare operator, and a SavedModel against stock Keras' export.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from onnx import TensorProto, helper, numpy_helper

import keras_varlen as kv
from benchmarks import timing, workloads
from benchmarks.contenders import Case, Contender

GATES = {"LSTM": (0, 3, 1, 2), "GRU": (0, 1, 2)}  # Keras' index of each of ONNX's gates


def bare_operator(case: Case) -> bytes:
    """The least that takes and returns batch-major sequences: the operator and two transposes."""

    def reordered(w: np.ndarray) -> np.ndarray:
        parts = np.split(w, len(GATES[case.model]), axis=-1)
        return np.concatenate([parts[index] for index in GATES[case.model]], axis=-1)

    kernel, recurrent, bias = map(reordered, case.weights)
    bias = bias if bias.ndim == 2 else np.stack([bias, 0 * bias])
    constants = {"W": kernel.T[None], "R": recurrent.T[None], "B": bias.reshape(1, -1)}
    options = {"linear_before_reset": 1} if case.model == "GRU" else {}
    inputs = ["steps", *constants, "valid_length"]
    nodes = [
        helper.make_node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        helper.make_node(case.model, inputs, ["Y"], hidden_size=len(recurrent), **options),
        helper.make_node("Squeeze", ["Y", "axis"], ["outputs"]),
        helper.make_node("Transpose", ["outputs"], ["y"], perm=[1, 0, 2]),
    ]
    described = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        case.model,
        [
            described("x", TensorProto.FLOAT, [None, None, len(kernel)]),
            described("valid_length", TensorProto.INT32, [None]),
        ],
        [described("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(w, n) for n, w in {**constants, "axis": np.array([1])}.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def make_model(case: Case, source: object) -> keras.Model:
    x, lengths = keras.Input((None, case.workload.features)), keras.Input((), dtype="int32")
    layer = getattr(source, case.model)(
        case.workload.units, return_sequences=True, zero_output_for_mask=True
    )
    if source is kv.layers:
        y = layer(x, valid_length=lengths)
    else:
        masking = keras.layers.Lambda(lambda p: tf.sequence_mask(p[1], tf.shape(p[0])[1]), (None,))
        y = layer(x, mask=masking([x, lengths]))
    layer.set_weights(case.weights)
    return keras.Model((x, lengths), y)


def export(case: Case, folder: Path) -> float:
    """Writes the artefacts, and returns the seconds that our SavedModel took, with its check."""
    model, examples = make_model(case, kv.layers), [case.x[0, :n] for n in (5, 20, 60)]
    seconds, _ = timing.seconds(lambda: kv.export(model, folder / "ours", examples=examples))
    kv.export(model, folder / "model.onnx", examples=examples, format="onnx")
    make_model(case, keras.layers).export(folder / "stock", verbose=False)
    return seconds


def contenders(case: Case, folder: Path) -> dict[timing.Key, Contender]:
    def onnx(model: Path | bytes) -> Contender:
        options = onnxruntime.SessionOptions()
        # Idle threads would spin, at the next contender's cost.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(model, options)
        return lambda lengths: session.run(None, {"x": case.x, "valid_length": lengths})

    def signature(name: str) -> Contender:
        return lambda n: [ours.signatures[name](x=x, valid_length=tf.constant(n))["output_0"]]

    x = tf.constant(case.x)
    ours, stock = (tf.saved_model.load(folder / name) for name in ("ours", "stock"))
    return {
        ("ONNX", "ours"): onnx(folder / "model.onnx"),
        ("ONNX", "bare"): onnx(bare_operator(case)),
        ("SavedModel", "serving_default"): signature("serving_default"),
        ("SavedModel", "serve"): signature("serve"),
        ("SavedModel", "stock"): lambda lengths: [stock.serve((x, tf.constant(lengths)))],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(GATES), choices=GATES)
    default = [w.name for w in (workloads.ONE_ROW, *workloads.MAIN)]
    parser.add_argument("--workloads", nargs="+", default=default, choices=workloads.BY_NAME)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    timing.table(
        *("Model", "Workload", "ONNX, ms", "Bare operator", "Ours over bare"),
        *("`serving_default`, ms", "`serve`", "Stock export", "Stock over `serving_default`"),
        "Export, s",
    )
    for model in args.models:
        for name in args.workloads:
            case = Case(model, workloads.BY_NAME[name])
            with tempfile.TemporaryDirectory() as folder:
                seconds = export(case, Path(folder))
                times = timing.race(contenders(case, Path(folder)), case.workload, args.rounds)
            onnx, bare, plain, fused, stock = times.values()
            ratios = [f"{a.median / b.median:.2f}" for a, b in ((onnx, bare), (stock, plain))]
            timing.row(
                model, name, onnx, bare, ratios[0], plain, fused, stock, ratios[1], f"{seconds:.1f}"
            )


if __name__ == "__main__":
    main()
