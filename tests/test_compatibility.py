"""What a release has made public or has saved must stay as it is."""

import inspect
import re
import zipfile
from inspect import Parameter
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_close, marked
from saved_models import SAVED, chain, results

import keras_varlen as kv

# Keras calls these, and fixes their signatures.
HOOKS = re.compile(r"build.*|compute_.*|(get|from)_.*config|get_.*dropout_mask|remat.*|variables")
PINNED = Path(__file__).with_name("api.txt")
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [p.replace(annotation=p.empty) for p in found if p.name not in ("self", "_cls")]


def forward(own, inherited):
    """Replaces the `*args` and `**kwargs` of `own` by what they reach in a base class."""
    kinds, names = {p.kind for p in own}, {p.name for p in own if p.kind not in VARIADIC}
    reached = []
    for p in inherited:
        by_position = p.kind <= Parameter.VAR_POSITIONAL and Parameter.VAR_POSITIONAL in kinds
        if p.name in names:
            continue
        if by_position or (p.kind in VARIADIC and p.kind in kinds):
            reached.append(p)
        elif Parameter.VAR_KEYWORD in kinds and p.default is not p.empty:
            reached.append(p.replace(kind=Parameter.KEYWORD_ONLY))
    return sorted([p for p in own if p.kind not in VARIADIC] + reached, key=lambda p: p.kind)


def is_ours(cls):
    return cls.__module__.startswith("keras_varlen")


def method_line(path, cls, member, pinned):
    """The real arguments of a method, followed as far as the first class that is not ours.

    An optional argument of that class is left out if the pinned line lacks it, so that a
    new release of Keras may add some.
    """
    found = None
    for base in (base for base in cls.__mro__[:-1] if member in vars(base)):
        inherited = parameters(getattr(base, member))
        if not is_ours(base) and path in pinned:
            names = re.findall(r"(\w+)=", pinned[path])
            inherited = [p for p in inherited if p.default is p.empty or p.name in names]
        found = inherited if found is None else forward(found, inherited)
        if not is_ours(base) or not any(p.kind in VARIADIC for p in found):
            break
    return path + str(inspect.Signature(found))


def public(module, prefix, pinned=()):
    """The lines of `api.txt`. `pinned` maps a name to its line there."""
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            yield from public(value, path, pinned)
        elif not inspect.isclass(value):
            yield path + str(inspect.Signature(parameters(value)))
        else:
            constructor = "__new__" if issubclass(value, tuple) else "__init__"
            yield method_line(path, value, constructor, pinned)
            for member in sorted(
                {m for base in filter(is_ours, value.__mro__) for m in vars(base)}
            ):
                found = inspect.getattr_static(value, member)
                if member.startswith("_") or HOOKS.fullmatch(member):
                    continue
                if inspect.isfunction(found):
                    yield method_line(f"{path}.{member}", value, member, pinned)
                elif isinstance(found, property):
                    yield f"{path}.{member}"


def test_public_names_and_signatures():
    lines = PINNED.read_text().splitlines()
    assert list(public(kv, "kv", {line.split("(")[0]: line for line in lines})) == lines


@pytest.mark.parametrize(
    ("constructor", "passes"),
    [
        (lambda self, size=2, **kwargs: None, True),
        (lambda self, size=2, new=None, **kwargs: None, True),
        (lambda self, new, size=2, **kwargs: None, False),
        (lambda self, size=3, **kwargs: None, False),
        (lambda self, factor=2, **kwargs: None, False),
    ],
    ids=["same", "new option", "new requirement", "other default", "renamed"],
)
def test_keras_may_only_add_optional_arguments(constructor, passes, monkeypatch):
    monkeypatch.setattr(keras.layers.UpSampling1D, "__init__", constructor)
    line = "up(size=2, **kwargs)"
    assert (method_line("up", kv.layers.UpSampling1D, "__init__", {"up": line}) == line) == passes


@pytest.mark.torch
@pytest.mark.parametrize(
    "name", marked(sorted(p.stem for p in SAVED.glob("*.keras")), jax=["converted", "tagger"])
)
def test_saved_models_give_their_results(name):
    path = SAVED / f"{name}.keras"
    expected = list(np.load(path.with_suffix(".npz")).values())
    assert_close(results(keras.saving.load_model(path)), expected, 1e-4)


def test_the_saved_models_hold_every_serialisable_class():
    registered = {n for n in keras.saving.get_custom_objects() if n.startswith("keras_varlen>")}
    configs = [zipfile.ZipFile(path).read("config.json").decode() for path in SAVED.glob("*.keras")]
    assert set(re.findall(r'"(keras_varlen>\w+)"', "".join(configs))) == registered


def test_weights_that_a_release_saved_round_its_copy():
    model = chain()
    model.load_weights(SAVED / "chain_3.weights.h5")
    assert_close(results(model), [np.load(SAVED / "chain_3.npy")], 1e-4)
