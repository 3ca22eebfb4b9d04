"""The kinds of model that `kv.convert` makes. They are private, but saved models hold them."""

import inspect
import json
from typing import Any

import keras
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._convert import old_weights
from keras_varlen._convert.configs import savable
from keras_varlen._keras import Functional


class Copy(keras.Model):
    """What `kv.convert` returns. It knows the place of each of its weights among the original's."""

    origins: tuple[int, ...] | None = None

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As in Keras. The file may also come from an earlier release's copy of the same model."""
        with old_weights.as_of_today(self, filepath) as path:
            super().load_weights(path, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        with savable(self):
            return {**super().get_config(), "origins": self.origins and list(self.origins)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Copy":
        rest = {key: value for key, value in config.items() if key != "origins"}
        copy = super().from_config(rest, custom_objects)
        copy.origins = config.get("origins") and tuple(config["origins"])
        return copy


@keras.saving.register_keras_serializable("keras_varlen")
class FunctionalCopy(Copy, Functional):
    pass


@keras.saving.register_keras_serializable("keras_varlen")
class WithLengths(FunctionalCopy):
    """A model of `(x, valid_length)` that takes `x` as a dict by name, as its original did.

    Keras matches names only at the top level. Below that, it would sort the keys.
    """

    def __call__(self, inputs: Nest, *args: Any, **kwargs: Any) -> Nest:
        if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], dict):
            x, lengths = inputs
            names = [each.name for each in self.input[0]]
            if set(names) != set(x):
                raise ValueError(f"Model {self.name!r} has the inputs {names}, not {list(x)}.")
            if isinstance(lengths, dict):
                lengths = tuple(lengths[name] for name in names if name in lengths)
            inputs = [x[name] for name in names], lengths
        return super().__call__(inputs, *args, **kwargs)


class _HandsMasksOn(keras.Layer):
    """Stops Keras' false warning that a nested model destroys the masks that it hands on."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_masking = True

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None


@keras.saving.register_keras_serializable("keras_varlen")
class NestedSequential(_HandsMasksOn, keras.Sequential):
    """A `Sequential` in a converted model.

    Keras cannot build a `Sequential` for a pair `(x, valid_length)`, so a user's layer that makes
    its weights in its first call would have none to load. This class therefore calls its layers
    on symbols that `pair` describes.
    """

    pair: tuple[Any, ...] | None = None  # The shape and dtype of `x`, then of each level's lengths

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        return config if self.pair is None else {**(config or {}), "pair": json.dumps(self.pair)}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if "pair" not in config:
            return super().build_from_config(config)
        self.pair = tuple(json.loads(config["pair"]))
        x, *lengths = (keras.KerasTensor(tuple(shape), dtype) for shape, dtype in self.pair)
        y = x, lengths[0] if len(lengths) == 1 else tuple(lengths)
        self.build(tree.map_structure(lambda each: each.shape, y))
        for layer in self.layers:
            y = layer(y)
        return None


@keras.saving.register_keras_serializable("keras_varlen")
class SequentialCopy(Copy, NestedSequential):
    pass


@keras.saving.register_keras_serializable("keras_varlen")
class NestedFunctional(_HandsMasksOn, Functional):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.input_spec = None  # The layers check their own inputs, and may take any width.

    # Keras saves the graph only of a class with its own signature, which varies by version.
    # In Keras 3.13 that is a wrapper's `(*args, **kwargs)`, which the one above already matches.
    if inspect.getfullargspec(Functional.__init__).args:
        vars(__init__)["__signature__"] = inspect.signature(
            Functional.__init__, follow_wrapped=False
        )
