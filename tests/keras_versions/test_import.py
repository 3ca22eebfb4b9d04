"""Importing the package changes three methods of Keras, and nothing else in it."""

import pytest
from helpers import run_python

SCRIPT = """
import sys, types
import keras

def attributes():
    modules = [each for name, each in sys.modules.items() if name.split(".")[0] == "keras"]
    classes = [x for each in modules for x in vars(each).values() if issubclass(type(x), type)]
    return {(owner, name): x for owner in modules + classes for name, x in vars(owner).items()}

before = attributes()
import keras_varlen
after, owners = attributes(), {owner for owner, _ in before}
for key in before.keys() | {key for key in after if key[0] in owners}:
    is_submodule = key not in before and isinstance(after[key], types.ModuleType)
    if before.get(key, "absent") is not after.get(key, "gone") and not is_submodule:
        print(f"Changed:{key[0].__name__}.{key[1]}")
"""


@pytest.mark.slow
@pytest.mark.portable
def test_only_fit_evaluate_and_predict_are_wrapped():
    words = run_python("-c", SCRIPT).split()
    changed = sorted(word.removeprefix("Changed:") for word in words if word.startswith("Changed:"))
    assert changed == ["Model.evaluate", "Model.fit", "Model.predict"]
