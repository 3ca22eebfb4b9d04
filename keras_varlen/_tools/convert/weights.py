"""Moves weights between a copy and its original, and from files into a copy.

Keras files each layer's weights under its class and a count, and an earlier release may have chosen
other wrappers. So the groups of such a file are matched to today's by the shapes that they hold.
"""

import collections
import contextlib
import pathlib
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import keras

from keras_varlen._keras import sublayers

_OTHER_ORDER = (
    "The file has its layers in another order than this copy. Load it into the model that saved "
    "it, and then call `kv.copy_weights`."
)


def copy_weights(source: keras.Model, target: keras.Model) -> None:
    """Gives a model the weights of its converted copy, or a copy those of its original.

    A copy remembers where each weight came from, also after it is saved and loaded. So the
    original may be a new instance of the same model, and both models may be copies of one.

    Args:
        source: The model whose weights are read.
        target: The model whose weights are set. After an error, it is unchanged.

    Raises:
        ValueError: If neither model is a copy, or if their weights do not fit.

    Examples:
        >>> stock = keras.Sequential([keras.Input((None, 1)), keras.layers.Dense(1)])
        >>> copy = kv.convert(stock)
        >>> copy.set_weights([np.array([[2.0]]), np.array([3.0])])
        >>> kv.copy_weights(copy, stock)
        >>> [weight.item() for weight in stock.get_weights()]
        [2.0, 3.0]
    """
    for name, model in (("source", source), ("target", target)):
        if not isinstance(model, keras.Model):
            raise TypeError(f"`{name}` must be a Keras model. Received: {name}={model!r}")
    copies = [model for model in (source, target) if getattr(model, "origins", None) is not None]
    if not copies:
        raise ValueError(
            f"Neither {source.name!r} nor {target.name!r} is a copy that knows its original. If an "
            "earlier release saved it, convert the original again, and call `load_weights` on that."
        )
    values, places = by_origin(source), by_origin(target)
    shared = sorted({origin for copy in copies for origin in copy.origins})
    for origin in shared:
        shapes = [tuple(own[origin].shape) if origin in own else None for own in (values, places)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"Weight {origin} has the shape {shapes[0]} in `source` and {shapes[1]} in "
                "`target`, so one is not a copy of the other."
            )
    for origin in shared:
        places[origin].assign(values[origin].numpy())
    for layer in sublayers(target):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def by_origin(model: keras.Model) -> Mapping[int, keras.Variable]:
    """A model's weights, by their places in the first original that it descends from."""
    origins = getattr(model, "origins", None)
    if origins is None:
        return dict(enumerate(model.weights))
    if len(origins) != len(model.weights):
        raise ValueError(
            f"Model {model.name!r} has gained or lost weights since it was converted. Change the "
            "original, as with `enable_lora` or `quantize`, before you convert it."
        )
    return dict(zip(origins, model.weights, strict=True))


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
        # Only a copy whose weights are not in its original's order files their origins.
        filed, ours = (list(each.get("vars/origins", ())) for each in (old, new))
        if filed and filed != ours:
            raise ValueError(_OTHER_ORDER)
        if "layers" not in old or (not ours and _paths(old["layers"]) == _paths(new["layers"])):
            return False
        pairs = list(_matched(old["layers"], new["layers"]))
        is_complete = len(pairs) == len(_shapes(old["layers"])) == len(_shapes(new["layers"]))
        if not is_complete or all(value.name == place.name for value, place in pairs):
            return False
        for value, place in pairs:
            place[...] = value[...]
        for name in set(new) - {"layers"}:
            del new[name]
        for name in set(old) - {"layers"}:  # The optimizer's state
            old.copy(name, new)
    return True


def _paths(group: h5py.Group) -> list[str]:
    paths: list[str] = []
    group.visit(paths.append)
    return paths


def _shapes(group: h5py.Group) -> tuple[tuple[int, ...], ...]:
    parts = (group[path] for path in _paths(group))
    return tuple(sorted(part.shape for part in parts if isinstance(part, h5py.Dataset)))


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
        for given, places in lists:
            _refuse_other_order(given, places)
            for pair in zip(given, places, strict=False):
                yield from _matched(*pair)


def _refuse_other_order(given: list[h5py.Group], places: list[h5py.Group]) -> None:
    """Layers of equal shapes are matched in order, which their names may refute."""

    def name(group: h5py.Group) -> tuple[str, list[int]]:
        if "layer" in group:  # A wrapper
            return name(group["layer"])
        if len(held := [x for x in group.get("layers", {}).values() if _shapes(x)]) == 1:
            return name(*held)  # A model round the one layer that has weights
        own = group["vars"].attrs.get("name", "") if "vars" in group else ""
        return re.sub(r"_\d+", "", own), list(map(int, re.findall(r"_(\d+)", own)))

    # Keras' numbers in names differ between instances of a model, but their order does not.
    names = [list(map(name, each)) for each in (given, places)]
    stems = [sorted(stem for stem, _ in each) for each in names]
    ranks = [list(map(sorted(each).index, each)) for each in names]
    if stems[0] == stems[1] and ranks[0] != ranks[1]:
        raise ValueError(_OTHER_ORDER)


def _parts(group: Any) -> tuple[Any, dict[Any, dict[str, list[Any]]]]:
    """A group without its wrappers, and its parts that hold weights, by their shapes and class."""
    parts = {n: part for n, part in group.items() if isinstance(part, h5py.Group) and _shapes(part)}
    if len(parts) == 1:
        return _parts(*parts.values())
    found: dict[Any, dict[str, list[Any]]] = collections.defaultdict(dict)
    for name in sorted(parts, key=lambda name: (len(name), name)):
        found[_shapes(parts[name])].setdefault(re.sub(r"_\d+$", "", name), []).append(parts[name])
    return group, found
