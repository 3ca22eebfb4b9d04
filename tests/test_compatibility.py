"""What a release has made public or has saved must stay as it is."""

import inspect
import re
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_close
from saved_models import SAVED, results

import keras_varlen as kv

# Keras calls these, and fixes their signatures.
HOOKS = re.compile(r"build.*|compute_.*|(get|from)_.*config|get_.*dropout_mask|remat.*")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    kept = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "_cls")]
    return str(inspect.Signature(kept))


def public(module, prefix):
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            yield from public(value, path)
        elif not inspect.isclass(value):
            yield path + signature(value)
        else:
            yield path + signature(value.__new__ if issubclass(value, tuple) else value.__init__)
            own = [base for base in value.__mro__ if base.__module__.startswith("keras_varlen")]
            for member in sorted({member for base in own for member in vars(base)}):
                found = inspect.getattr_static(value, member)
                if member.startswith("_") or HOOKS.fullmatch(member):
                    continue
                if inspect.isfunction(found):
                    yield f"{path}.{member}{signature(found)}"
                elif isinstance(found, property):
                    yield f"{path}.{member}"


def test_public_names_and_signatures():
    pinned = Path(__file__).with_name("api.txt").read_text().splitlines()
    assert list(public(kv, "kv")) == pinned


@pytest.mark.portable
@pytest.mark.parametrize("path", sorted(SAVED.glob("*.keras")), ids=lambda path: path.stem)
def test_saved_models_give_their_results(path):
    expected = list(np.load(path.with_suffix(".npz")).values())
    assert_close(results(keras.saving.load_model(path)), expected, 1e-4)


def test_the_saved_models_hold_every_serialisable_class():
    registered = {n for n in keras.saving.get_custom_objects() if n.startswith("keras_varlen>")}
    configs = [zipfile.ZipFile(path).read("config.json").decode() for path in SAVED.glob("*.keras")]
    assert set(re.findall(r'"(keras_varlen>\w+)"', "".join(configs))) == registered
