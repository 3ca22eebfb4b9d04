"""Cases computed by MXNet and PyTorch. `golden/FORMAT.md` describes the files."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import ENGINES, assert_close, marked
from keras import ops, tree

import keras_varlen as kv
from keras_varlen._backend import native


def load(path):
    case = json.loads(path.read_text())
    for group in ("inputs", "weights", "expected", "cotangents", "gradients"):
        case[group] = {
            name: np.array(t["data"], t["dtype"]).reshape(t["shape"])
            for name, t in case[group].items()
        }
    return case


CASES = [load(path) for path in sorted(Path(__file__).with_name("golden").glob("*.json"))]


def cases(*names):
    chosen = [case for case in CASES if case["op"] in names]
    return pytest.mark.parametrize("case", chosen, ids=[case["name"] for case in chosen])


def check(case, function, weights, tolerances):
    """Compares `function(inputs)` and its gradients with the case's."""
    if not case["gradients"]:
        results, gradients = function(case["inputs"]), {}
    else:

        def loss(inputs):
            results = function({**case["inputs"], **inputs})
            terms = [results[k] * ops.convert_to_tensor(c) for k, c in case["cotangents"].items()]
            return sum(ops.sum(term) for term in terms), results

        inputs = {k: ops.convert_to_tensor(x) for k, x in case["inputs"].items() if k != "lengths"}
        results, gradients, d_weights = native.differentiate(loss, inputs, [*weights.values()])
        gradients = {**gradients, **dict(zip(weights, d_weights, strict=True))}
    assert_close(results, case["expected"], tolerances[0])
    assert_close(gradients, case["gradients"], tolerances[1])


def test_all_cases_are_present():
    assert len(CASES) == 22


@cases("sequence_mask", "sequence_last", "sequence_reverse")
@pytest.mark.portable
def test_ops(case):
    options = {"time_major": case["params"]["axis"] == 0}
    if "value" in case["params"]:
        options["padding_value"] = case["params"]["value"]
    op = getattr(kv.ops, case["op"])
    check(case, lambda t: {"y": op(t["x"], t.get("lengths"), **options)}, {}, (0, 0))


@cases("pad_sequence")
def test_pad(case):
    p = case["params"]
    y, _ = kv.pad(
        case["inputs"].values(),
        p["padding_value"],
        side=p["padding_side"],
        time_major=not p["batch_first"],
    )
    np.testing.assert_array_equal(y, case["expected"]["y"], strict=True)


@cases("pack_unpack")
def test_pack(case):
    p, inputs = case["params"], case["inputs"]
    time_major = not p["batch_first"]
    packed = kv.pack(inputs["x"], inputs["lengths"], time_major=time_major)
    y, lengths = kv.unpack(
        packed, p["padding_value"], total_length=p["total_length"], time_major=time_major
    )
    results = {**packed._asdict(), "y": y, "lengths": lengths}
    for name, expected in case["expected"].items():
        np.testing.assert_array_equal(results[name], expected)


def make_cell(spec, leaves):
    match spec["type"]:
        case "stack":
            return kv.cells.StackedCell(make_cell(s, leaves) for s in spec["cells"])
        case "residual":
            return kv.cells.ResidualCell(make_cell(spec["cell"], leaves))
        case "bidirectional":
            return kv.cells.BidirectionalCell(
                make_cell(spec["forward"], leaves), make_cell(spec["backward"], leaves)
            )
        case "rnn":
            cell = keras.layers.SimpleRNNCell(spec["units"], spec["activation"])
        case "lstm":
            cell = keras.layers.LSTMCell(spec["units"])
        case "gru":
            cell = keras.layers.GRUCell(spec["units"])
    leaves[spec["name"]] = cell
    return cell


@pytest.mark.slow
@pytest.mark.parametrize("engine", marked(ENGINES, jax=["fused"], oldest=["fused"]))
@cases("unroll")
@pytest.mark.torch
def test_unroll(case, engine):
    leaves = {}
    cell = make_cell(case["params"]["cell"], leaves)
    cell.build((None, case["inputs"]["x"].shape[-1]))
    weights = {f"{name}/{w.name}": w for name, leaf in leaves.items() for w in leaf.weights}
    for name, weight in weights.items():
        weight.assign(case["weights"][name])
    states = [
        f"{name}/{part}"
        for name, leaf in leaves.items()
        for part in ("hc" if isinstance(leaf, keras.layers.LSTMCell) else "h")
    ]

    def run(inputs):
        initial = [inputs[f"{s}_init"] for s in states] if "cell0/h_init" in inputs else None
        y, state = kv.unroll(
            cell,
            inputs["x"],
            inputs.get("lengths"),
            initial_state=initial,
            time_major=case["params"]["layout"] == "TNC",
            engine=engine,
        )
        return {"y": y, **dict(zip(states, tree.flatten(state), strict=True))}

    check(case, run, weights, (1e-5, 1e-4))
