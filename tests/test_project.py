"""The project as users meet it: the wheel, the demo, the examples and the benchmarks."""

import doctest
import importlib
import os
import pkgutil
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_close, run_python
from pages import ROOT, assert_notebook_runs, examples

import keras_varlen as kv


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "keras_varlen", source / "keras_varlen")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    run_python("-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    assert (site / "keras_varlen" / "py.typed").exists()

    script = (ROOT / "docs" / "quickstart.py").read_text() + "\nprint(kv.__file__)"
    output = run_python("-c", script, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert Path(output.splitlines()[-1]).is_relative_to(site)
    unpadded, padded = map(float, re.findall(r"Test accuracy.* ([\d.]+)%", output))
    assert unpadded == padded >= 95
    assert float(re.findall(r"Largest change.* (\S+)", output)[0]) < 1e-5


@pytest.mark.slow
def test_a_convolutional_classifier_is_accurate_at_any_padding(policy):
    from aeon.datasets import load_japanese_vowels

    policy("float64")  # Training would amplify float32's rounding, which differs between CPUs.
    (train, labels), (test, answers) = (
        ([u.T for u in x], y.astype("int32") - 1)
        for x, y in map(load_japanese_vowels, ("train", "test"))
    )
    model = keras.Sequential(
        [
            kv.layers.SequenceMask(),
            kv.layers.Conv1D(64, 3, padding="same"),
            kv.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            kv.layers.MaxPooling1D(2, padding="same"),
            kv.layers.Bidirectional(kv.layers.LSTM(64, return_sequences=True)),
            kv.layers.GlobalAveragePooling1D(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(9, "softmax"),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(3e-3, 40 * 9)
    model.compile(
        keras.optimizers.Adam(rate), keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
    )
    model.fit(kv.pad(train), np.eye(9)[labels], batch_size=30, epochs=40, verbose=0)
    tight = model.predict(kv.pad(test), batch_size=37, verbose=0)
    assert np.mean(tight.argmax(1) == answers) >= 0.98
    for options in ({"max_length": 30}, {"max_length": 200, "padding_value": np.nan}):
        assert_close(model.predict(kv.pad(test, **options), batch_size=37, verbose=0), tight)


def test_docstring_examples():
    names = [m.name for m in pkgutil.walk_packages(kv.__path__, "keras_varlen.")]
    results = [
        doctest.testmod(
            importlib.import_module(name),
            extraglobs={"keras": keras, "np": np, "kv": kv},
            optionflags=doctest.ELLIPSIS,
        )
        for name in names
        if "._backend." not in name
    ]
    assert sum(r.attempted for r in results) > 50
    assert sum(r.failed for r in results) == 0


def without_hub(pattern):
    return [path for path in sorted(ROOT.glob(pattern)) if not path.stem.endswith("pretrained")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in (ROOT / "README.md", *without_hub("docs/*.md")) if examples(page)],
    ids=lambda page: page.stem,
)
def test_examples_in_the_docs(page, tmp_path, monkeypatch):
    script = "\n".join(examples(page))
    if "Strategy(" in script:  # It must be the first use of TensorFlow in its process.
        run_python("-c", script, cwd=tmp_path)
    else:
        monkeypatch.chdir(tmp_path)
        exec(compile(script, page, "exec"), {"__name__": "__main__"})


@pytest.mark.slow
def test_the_epoch_benchmark(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import epochs, tasks

    # A new process for each contender would only import the libraries again.
    monkeypatch.setattr(epochs, "ProcessPoolExecutor", lambda count, _: ThreadPoolExecutor(count))
    epochs.measure(tasks.load("BiLSTM tagger", 60, 8, 4), ["Ours", "PyTorch, packed"], 2, 1)
    assert len(re.findall(r"\| [\d.]+% \|", capsys.readouterr().out)) == 2


@pytest.mark.slow
def test_the_accelerator_benchmark_on_a_host_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import contenders, programs, workloads

    programs.write(tmp_path, contenders.Case("LSTM", workloads.TINY, dtype="bfloat16"))
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tensorflow'] = None")
    environment = {k: v for k, v in os.environ.items() if k != "KERAS_BACKEND"}
    options = ["--tiny", "--rounds", "1", "--models", "LSTM", "--dtypes", "bfloat16"]
    output = run_python(
        *("-m", "benchmarks.accelerator", *options, "--programs", tmp_path),
        cwd=ROOT,
        env=environment | {"PYTHONPATH": str(tmp_path)},
    )  # It fails unless all libraries agree.
    modes = ["jax, XLA", "jax, TensorFlow's program", "torch, plain"]
    assert re.findall(r"^\| (.*), CPU \| LSTM .*±.*±.*±", output, re.M) == modes


@pytest.mark.slow
@pytest.mark.parametrize("model", ["SimpleRNN", "user's cell", "SkipPadding"])
def test_the_contenders_of_the_accelerator_benchmark_agree(model, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import accelerator, timing, workloads

    libraries = accelerator.libraries_for(accelerator.Race("", model, "tiny", "float32"), None)
    # The first mode of each library is the one that compiles least.
    contenders = {(name, ""): f for name, modes in libraries.items() for f in [*modes.values()][:1]}
    assert len(timing.race(contenders, workloads.TINY, 1)) >= 2
    contenders["wrong", ""] = lambda lengths: [2 * y for y in contenders["ours", ""](lengths)]
    with pytest.raises(AssertionError, match=r"'wrong'.* is off by"):
        timing.race(contenders, workloads.TINY, 1)


@pytest.mark.slow
@pytest.mark.parametrize("path", without_hub("notebooks/*.ipynb"), ids=lambda path: path.stem)
def test_notebooks_run_and_hold_their_outputs(path, tmp_path):
    assert_notebook_runs(path, tmp_path)


@pytest.mark.slow
def test_the_transformer_benchmark(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import any_layer, workloads

    case = any_layer.BlockCase("Transformer", workloads.Workload("tiny", 4, 20, 8, 8, 6, 0.7))
    any_layer.measure(case, train=False, rounds=1)  # It raises unless all libraries agree.
    assert capsys.readouterr().out.count("±") == 4


def test_the_streaming_benchmark(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(sys, "argv", ["", "--rows", "100", "--gigabytes", "0.001"])
    importlib.import_module("benchmarks.streaming").main()
    assert len(re.findall(r"\d \|$", capsys.readouterr().out, re.M)) == 4


@pytest.mark.slow
def test_the_chunks_benchmark(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import chunks, workloads

    chunks.measure(workloads.TINY, [4], batches=1, rounds=1)  # It checks the losses.
    assert capsys.readouterr().out.count("| tiny |") == 2


@pytest.mark.slow
def test_the_labelling_benchmark(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(sys, "argv", ["", "--workloads", "tiny", "--tags", "3", "--rounds", "1"])
    importlib.import_module("benchmarks.labelling").main()  # It raises unless all libraries agree.
    assert capsys.readouterr().out.count("±") == 3 + 3 + 4
