"""The page, the tutorial and the benchmark on pretrained models, with small random ones."""

import keras
import keras_hub
from helpers import assert_close
from pages import ROOT, assert_notebook_runs, examples


def test_the_examples_in_the_manual(monkeypatch):
    def small(preset, **options):
        backbone = keras_hub.models.BertBackbone(30522, 1, 2, 8, 8)
        preprocessor = keras_hub.models.BertTextClassifierPreprocessor.from_preset(preset)
        return keras_hub.models.BertTextClassifier(backbone, preprocessor=preprocessor, **options)

    monkeypatch.setattr(keras_hub.models.TextClassifier, "from_preset", small)
    names = {}
    exec("\n".join(examples(ROOT / "docs" / "pretrained.md")), names)
    task, copy, data, kv = (names[name] for name in ("task", "copy", "data", "kv"))
    assert_close(kv.predict(task, data, verbose=0), kv.predict(copy, data, verbose=0))


def test_the_tutorial(tmp_path):
    assert_notebook_runs(ROOT / "notebooks" / "7_pretrained.ipynb", tmp_path)


def test_the_benchmark_of_generation(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import pretrained

    model = keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone(200, 1, 2, 8, 8))
    pretrained.generating(1, model, 8, longest=4, without_xla=True)  # It raises unless all agree.
    assert capsys.readouterr().out.count("±") == 3 + (keras.backend.backend() == "tensorflow")
