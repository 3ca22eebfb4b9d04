"""The kinds of model that `kv.convert` makes. They are private, but saved models hold them."""

import collections
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import keras
import numpy as np
from keras import tree

from keras_varlen._analysis.kinds import is_users
from keras_varlen._backend.types import Nest
from keras_varlen._inputs.inputs import chosen_name
from keras_varlen._keras import (
    Functional,
    after_earlier_calls,
    from_keras,
    hooks,
    saving_h5_outside_graph,
    sublayers,
)
from keras_varlen._reading.nodes import mask_rank, symbols
from keras_varlen._tools.convert import calls, weights

_STEPS = "compute_loss", "compute_metrics", "predict_step", "test_step", "train_step"


def assembled(kind: type[keras.Model], inputs: Nest, outputs: Nest, name: str) -> Any:
    """The model of the calls that lead from the inputs to the outputs."""
    calls.name_apart(outputs)
    if issubclass(kind, keras.Sequential):
        first = (
            []
            if tree.is_nested(inputs)
            else [calls.fresh(inputs, masked=False, name=chosen_name(inputs))]
        )
        model = kind([*first, *calls.chain_to(outputs)], name=name)
    else:
        model = kind(inputs, outputs, name=name)
    model.mask_ranks = tuple(map(mask_rank, symbols(outputs)))  # For `calls.called`
    return model


class Copy(keras.Model):
    """What `kv.convert` returns. It knows the place of each of its weights among the original's."""

    origins: tuple[int, ...] | None = None
    refused: tuple[tuple[str, str], ...] = ()  # The original's own steps, each with its class

    def descend_from(self, original: keras.Model, sources: Mapping[int, keras.Variable]) -> None:
        """`sources` has the original of each weight, by its `id`."""
        places = {id(weight): origin for origin, weight in weights.by_origin(original).items()}
        self.origins = tuple(places[id(sources[id(weight)])] for weight in self.weights)
        kind = type(original)
        own = {name: kind.__name__ for name in _STEPS if not from_keras(getattr(kind, name))}
        self._refuse_steps(dict(original.refused) if isinstance(original, Copy) else own)

    def _refuse_steps(self, owners: Mapping[str, str]) -> None:
        self.refused = tuple(owners.items())
        for name, owner in owners.items():
            self.__dict__[name] = functools.partial(_refuse, name, owner)

    def __call__(self, inputs: Nest, *args: Any, **kwargs: Any) -> Nest:
        self._refuse_x_alone(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_x_alone(args[2:3])  # On JAX, Keras' steps call this and not `__call__`.
        return super().stateless_call(*args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Nest:
        if hasattr(x, "shape"):  # On JAX, an error within a step costs a model its weights.
            self._refuse_x_alone(x)
        return super().predict(x, *args, **kwargs)

    def _refuse_x_alone(self, inputs: Nest) -> None:
        if taken := getattr(self, "inputs", None):
            takes_lengths = len(taken) > 1 and taken[-1].name.endswith("_length")
        else:  # A `SequentialCopy` of a pair has neither a graph nor an `Input`.
            takes_lengths = not isinstance(sublayers(self, False)[1], keras.layers.InputLayer)
        if takes_lengths and len(tree.flatten(inputs)) == 1:
            raise ValueError(
                f"Model {self.name!r} takes `(x, valid_length)`, but received `x` alone. Pass the "
                "lengths too, or give unpadded rows to `kv.predict`, or to `kv.data.Batches` with "
                "`model=`."
            )

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As in Keras. The file may also come from an earlier release's copy of the same model."""
        with weights.as_of_today(self, filepath) as path:
            super().load_weights(path, *args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        """Keras files weights by class and count, so in another order they would be swapped in
        the original. It has no variable for this entry, and thus refuses the file."""
        super().save_own_variables(store)
        if self.origins and list(self.origins) != sorted(self.origins):
            store["origins"] = np.array(self.origins)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables({key: store[key] for key in set(store.keys()) - {"origins"}})

    def get_config(self) -> dict[str, Any]:
        if saving_h5_outside_graph(self):  # It would record the class without our prefix.
            raise ValueError("Keras could not load a copy from an `.h5` file. Save it as `.keras`.")
        parts = sublayers(self)
        holders = collections.Counter(id(x) for part in parts for x in sublayers(part, False)[1:])
        # Keras' own `get_config` works only while nothing replaces it.
        users = [part for part in parts if is_users(part) and not from_keras(part.get_config)]
        with hooks.hooking(users, "get_config", config_of):
            # Keras marks a layer as shared only from the second time that it writes it.
            keras.saving.serialize_keras_object([x for x in parts if holders[id(x)] > 1])
            own = {"origins": self.origins and list(self.origins), "refused": dict(self.refused)}
            return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Copy":
        rest = {key: value for key, value in config.items() if key not in ("origins", "refused")}
        copy = super().from_config(rest, custom_objects)
        copy.origins = config.get("origins") and tuple(config["origins"])
        copy._refuse_steps(config.get("refused", {}))
        return copy


def _refuse(method: str, owner: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"`{owner}` has its own `{method}`, which a converted copy cannot take over, and Keras' "
        "own would compute something else. Call the copy inside a model with the method you want."
    )


def config_of(layer: keras.Layer, own: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`own()` or, if that fails as in keras-hub's Llama block, the constructor's arguments."""
    try:
        return _for_constructor(layer, own())
    except (AttributeError, NotImplementedError):
        _, *taken = inspect.signature(type(layer).__init__).parameters.values()
        names = [each.name for each in taken if each.kind is not each.VAR_KEYWORD]
        if not all(hasattr(layer, name) for name in names):
            raise
    given = {name: getattr(layer, name) for name in names}
    return {"name": layer.name, "trainable": layer.trainable, "dtype": layer.dtype_policy, **given}


def _for_constructor(layer: keras.Layer, config: dict[str, Any]) -> dict[str, Any]:
    """The config without the arguments of `build`, which keras-hub's GPT-NeoX block adds to it."""
    kind = type(layer)
    if not (is_users(layer) and from_keras(kind.from_config)):
        return config
    constructors = (inspect.signature(base.__init__) for base in kind.__mro__)  # type: ignore[misc]
    taken = {name for each in constructors for name in each.parameters}
    strays = inspect.signature(kind.build).parameters.keys() - taken
    return {key: value for key, value in config.items() if key not in strays}


@keras.saving.register_keras_serializable("keras_varlen")
class FunctionalCopy(Copy, Functional):
    pass


@keras.saving.register_keras_serializable("keras_varlen")
class ChainCopy(FunctionalCopy):
    """The copy of a `Sequential`, if it takes lengths too. A `Sequential` has just one input."""


# Keras files the weights of a nested model by this name, which format 3 has for such a copy.
ChainCopy.__name__ = "SequentialCopy"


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
    """A `Sequential` in a converted model."""


@keras.saving.register_keras_serializable("keras_varlen")
class SequentialCopy(Copy, NestedSequential):
    """The copy of a `Sequential`, if it has one input.

    In a file of an earlier release it may take `(x, valid_length)`, for which Keras builds no
    graph. It then calls its layers on symbols that `pair` describes, so that they make weights.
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
class NestedFunctional(_HandsMasksOn, Functional):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.input_spec = None  # The layers check their own inputs, and may take any width.

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "NestedFunctional":
        return super().from_config(after_earlier_calls(config, custom_objects), custom_objects)

    # Keras saves the graph only of a class with its own signature, which varies by version.
    # In Keras 3.13 that is a wrapper's `(*args, **kwargs)`, which the one above already matches.
    if inspect.getfullargspec(Functional.__init__).args:
        vars(__init__)["__signature__"] = inspect.signature(
            Functional.__init__, follow_wrapped=False
        )
