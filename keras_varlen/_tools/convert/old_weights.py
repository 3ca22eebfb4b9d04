"""Loads into a converted model the weights that an earlier release saved from its own copy.

Keras files each layer's weights under its class and a count, and a release may have chosen other
wrappers. So the groups of the file are matched to today's by the shapes that they hold.
"""

import collections
import contextlib
import pathlib
import re
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import h5py
import keras


@contextlib.contextmanager
def as_of_today(model: keras.Model, filepath: Any) -> Iterator[Any]:
    """A file with the same weights that Keras can load into the model, or else the given one."""
    with tempfile.TemporaryDirectory() as folder:
        path, today = str(filepath), pathlib.Path(folder, "today.weights.h5")
        if path.endswith(".keras") and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                path = archive.extract("model.weights.h5", folder)
        if path.endswith(".weights.h5") and h5py.is_hdf5(path):
            model.save_weights(today)
            filepath = today if _transfer(path, today) else filepath
        yield filepath


def _transfer(source: str, target: pathlib.Path) -> bool:
    """Writes the values of one file into the other, if each has exactly one place there."""
    with h5py.File(source, "r") as old, h5py.File(target, "r+") as new:
        if "layers" not in old or set(_arrays(old["layers"])) == set(_arrays(new["layers"])):
            return False
        pairs = list(_matched(old["layers"], new["layers"]))
        if not len(pairs) == len(_arrays(old["layers"])) == len(_arrays(new["layers"])):
            return False
        for value, place in pairs:
            place[...] = value[...]
        for name in set(new) - {"layers"}:
            del new[name]
        for name in set(old) - {"layers"}:  # The optimizer's state
            old.copy(name, new)
    return True


def _arrays(group: h5py.Group) -> list[tuple[str, tuple[int, ...]]]:
    names: list[str] = []
    group.visit(names.append)
    return [(name, group[name].shape) for name in names if isinstance(group[name], h5py.Dataset)]


def _matched(old: Any, new: Any) -> Iterator[tuple[h5py.Dataset, h5py.Dataset]]:
    (old, ours), (new, theirs) = _parts(old), _parts(new)
    if not ours and not theirs:
        yield from ((old[name], new[name]) for name in old if name in new)
    for shapes in ours.keys() & theirs.keys():
        a, b = ours[shapes], theirs[shapes]
        alike = [kind for kind in a if len(a[kind]) == len(b.get(kind, ()))]
        lists = [(a.pop(kind), b.pop(kind)) for kind in alike]
        if len(a) == len(b) == 1:  # Only one class is left, under another name.
            lists += zip(a.values(), b.values(), strict=True)
        for pair in (pair for each in lists for pair in zip(*each, strict=False)):
            yield from _matched(*pair)


def _parts(group: Any) -> tuple[Any, dict[Any, dict[str, list[Any]]]]:
    """A group without its wrappers, and its parts that hold weights, by their shapes and class."""
    parts = [
        (n, part) for n, part in group.items() if isinstance(part, h5py.Group) and _arrays(part)
    ]
    if len(parts) == 1:
        return _parts(parts[0][1])
    found: dict[Any, dict[str, list[Any]]] = collections.defaultdict(dict)
    for name, part in sorted(parts, key=lambda pair: (len(pair[0]), pair[0])):
        shapes = tuple(sorted(shape for _, shape in _arrays(part)))
        found[shapes].setdefault(re.sub(r"_\d+$", "", name), []).append(part)
    return group, found
