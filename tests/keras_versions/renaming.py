"""Finds the private names of Keras that the package uses, and renames one inside Keras."""

import ast
import collections
import contextlib
import functools
import re
import sys
from pathlib import Path
from types import CodeType, FunctionType

import keras
import pytest

import keras_varlen as kv
from keras_varlen._keras.assumptions import ASSUMPTIONS, relies_on

KERAS = Path(keras.src.__file__).parent
PACKAGE = Path(kv.__file__).parent


@functools.cache
def sources():
    """The syntax tree of each file of the package."""
    return {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def private_names(trees=None):
    """The names that both Keras and the package have, unless the package has them for itself.

    A name is the package's own if one of its classes defines it, it reads it, and no base class
    from Keras has it.
    """
    trees = trees or [tree for path, tree in sources().items() if path.name != "assumptions.py"]
    read, defined, foreign, by_call = set(), set(), set(), set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name, ast.Store()):
                foreign.add(name)
            case ast.Attribute(_, name) | ast.Constant(str(name)):
                read.add(name)
            case ast.ClassDef(body=body):
                for each in body:
                    targets = getattr(each, "targets", [getattr(each, "target", each)])
                    defined.update(getattr(x, "name", getattr(x, "id", "")) for x in targets)
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("relies_on", "_global_attribute")):
                    by_call.add(name)
    own = (defined & read) - set(ASSUMPTIONS) - _overridden()
    of_python = set(dir(collections.namedtuple("Empty", ())))
    return ((read | defined | foreign) - own - of_python) & _keras_names() | by_call


@functools.cache
def _keras_names():
    text = "".join(path.read_text() for path in KERAS.rglob("*.py"))
    return set(re.findall(r"\b_[a-z]\w*", text))


def _overridden():
    stock = {each for each in _keras_objects() if isinstance(each, type)}
    classes = [x for x in keras.saving.get_custom_objects().values() if isinstance(x, type)]
    return {
        name
        for cls in classes
        for base in set(cls.__mro__) & stock
        for ours in cls.__mro__
        if ours.__module__.startswith("keras_varlen.")
        for name in vars(base).keys() & vars(ours).keys()
    }


def _keras_objects():
    """Every class and function of the modules of Keras that are loaded."""
    modules = [module for name, module in sys.modules.items() if name.startswith("keras.src")]
    pending, found = [x for module in modules for x in vars(module).values()], set()
    while pending:
        kind = type(each := pending.pop())
        if kind in (classmethod, staticmethod):
            pending.append(each.__func__)
        elif kind is property:
            pending += each.fget, each.fset
        elif kind is FunctionType and each not in found:
            found.add(each)
            for cell in each.__closure__ or ():  # A decorator keeps its function there.
                with contextlib.suppress(ValueError):
                    pending.append(cell.cell_contents)
        elif issubclass(kind, type) and each.__module__.startswith("keras.") and each not in found:
            found.add(each)
            pending += vars(each).values()
    return [
        each
        for each in found
        if isinstance(each, type) or each.__code__.co_filename.startswith(str(KERAS))
    ]


def _replaced(value, old, new):
    if isinstance(value, CodeType):
        fields = "co_names", "co_consts", "co_varnames", "co_cellvars", "co_freevars"
        changed = {field: _replaced(getattr(value, field), old, new) for field in fields}
        is_same = all(changed[field] == getattr(value, field) for field in fields)
        return value if is_same else value.replace(**changed)
    if isinstance(value, tuple | frozenset):
        return type(value)(_replaced(each, old, new) for each in value)
    return new if isinstance(value, str) and value == old else value


@contextlib.contextmanager
def renamed(old):
    """Within this, Keras has another name for `old`, wherever it has that name."""
    new = f"_later_{old}"
    with pytest.MonkeyPatch.context() as patch:
        for each in _keras_objects():
            if not isinstance(each, type):
                if (code := _replaced(each.__code__, old, new)) is not each.__code__:
                    patch.setattr(each, "__code__", code)
            elif old in vars(each):
                patch.setattr(each, new, vars(each)[old], raising=False)
                patch.delattr(each, old)
        relies_on.cache_clear()
        try:
            yield
        finally:
            relies_on.cache_clear()
