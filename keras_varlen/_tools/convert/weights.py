"""`kv.copy_weights`, and the error that advises it."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import h5py
import keras

from keras_varlen._keras import sublayers

_MARK = "keras_varlen_copy"
_stock_load_weights = keras.Model.load_weights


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


def mark_file(copy: keras.Model, filepath: Any) -> None:
    """Notes in a file of weights that they are filed under the layers of a copy."""
    if _is_local_h5(filepath):
        origins = list(copy.origins or ())
        with h5py.File(filepath, "r+") as file:
            file.attrs[_MARK] = json.dumps([_classes(copy), origins == sorted(origins)])


@functools.wraps(_stock_load_weights)
def _load_weights(self: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras files weights by class and count, so a copy's may miss or swap the original's."""
    mark = None
    if not hasattr(self, "origins") and _is_local_h5(filepath):
        with h5py.File(filepath, "r") as file:
            mark = file.attrs.get(_MARK)
    classes, is_in_order = json.loads(mark) if mark else (None, True)
    if classes is None or classes == _classes(self):
        return _stock_load_weights(self, filepath, *args, **kwargs)
    error = ValueError(
        f"The file holds the weights of a converted copy, whose layers are not those of model "
        f"{self.name!r}. Load it into `copy = kv.convert(model)`, and then call "
        "`kv.copy_weights(copy, model)`."
    )
    if not is_in_order:
        raise error
    try:
        return _stock_load_weights(self, filepath, *args, **kwargs)
    except ValueError as cause:
        raise error from cause


keras.Model.load_weights = _load_weights


def _is_local_h5(filepath: Any) -> bool:
    return str(filepath).endswith(".weights.h5") and h5py.is_hdf5(str(filepath))


def _classes(model: keras.Model) -> list[str]:
    return [type(layer).__name__ for layer in model.layers]
