"""What the wrappers share that read their layer, and can run it without any padding."""

import contextlib
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core.values import is_tensor, to_tensor
from keras_varlen._engine.grouping import exact
from keras_varlen._engine.grouping.job import UnfitError
from keras_varlen._keras import get_mask, hooks, set_mask, sublayers
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._reading import Call, Reading, Spec, origin
from keras_varlen.layers import _inner
from keras_varlen.layers._base import SequenceLayer, with_symbolic_mask

_OWN_KEYWORDS = "valid_length", "mask", "training", "options"


def with_options_apart(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Moves the keywords that hold no tensor into `options`, as Keras refuses a mixture."""

    def convert(x: Any) -> Any:
        return to_tensor(x) if isinstance(x, np.ndarray) else x

    def holds_tensors(value: Any) -> bool:
        return any(isinstance(x, keras.KerasTensor) or is_tensor(x) for x in tree.flatten(value))

    args = args or (kwargs.pop("inputs"),)
    own = {name: kwargs.pop(name) for name in _OWN_KEYWORDS if name in kwargs}
    if not tree.is_nested(args[0]) and isinstance(own.get("mask"), list):
        own["mask"] = np.asarray(own["mask"])
    args, kwargs = tree.map_structure(convert, (args, kwargs))
    if options := {name: value for name, value in kwargs.items() if not holds_tensors(value)}:
        own["options"] = {**(own.get("options") or {}), **options}
    return args, own | {name: value for name, value in kwargs.items() if name not in options}


def takes_mask(layer: keras.Layer) -> bool:
    """Whether a user's code inside a layer has a parameter for the mask."""
    own = (part for part in sublayers(layer) if origin(part) == "user")
    return any("mask" in inspect.signature(part.call).parameters for part in own)


def symbol(x: keras.KerasTensor, spec: Spec, layer: keras.Layer) -> keras.KerasTensor:
    """Stands for `x` where only a layer's shapes are wanted. A user's code may need its mask."""
    new = keras.KerasTensor(x.shape, x.dtype)
    if spec.mask_rank and takes_mask(layer):
        set_mask(new, keras.KerasTensor(x.shape[: spec.mask_rank], "bool"))
    return new


class WrappedCall:
    """A call of a layer, as a function of its distinct tensors.

    Attributes:
        tensors: The tensors among the arguments, each listed once.
        given: For each tensor, the wrapper's `valid_length` and `mask` that describe it.
        form: All that the arguments hold besides the tensors.
    """

    def __init__(self, layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> None:
        self._layer, self._options = layer, kwargs.get("options") or {}
        arguments = args, {name: x for name, x in kwargs.items() if name not in _OWN_KEYWORDS}
        distinct = {id(x): x for x in tree.flatten(arguments) if x is not None}
        self.tensors, index = list(distinct.values()), {key: i for i, key in enumerate(distinct)}
        self._indices = tree.map_structure(lambda x: index.get(id(x)), arguments)
        self.form = self._indices, self._options

        first, mask = tree.flatten(args[0]), kwargs.get("mask")
        masks = tree.flatten(mask) if tree.is_nested(mask) else [mask] * len(first)
        given = {id(x): (kwargs.get("valid_length"), m) for x, m in zip(first, masks, strict=True)}
        if (resets := kwargs.get("resets")) is not None:  # They have the steps of the sequences.
            if isinstance(layer, keras.Function | keras.Sequential):
                raise TypeError(f"Model {layer.name!r} would ignore `resets`. Make them its input.")
            mask = get_mask(first[0]) if masks[0] is None else masks[0]
            given[id(resets)] = kwargs.get("valid_length"), mask
        self.given = [given.get(key, (None, None)) for key in distinct]

    def __call__(self, tensors: list[Tensor], training: bool | None) -> Nest:
        args, kwargs = tree.map_structure(lambda i: i if i is None else tensors[i], self._indices)
        return self._layer(*args, **kwargs, **self._options, training=training)

    def specs(self) -> list[Spec]:
        """The spec of each tensor, with the rank of the mask that the tensor will have."""

        def spec(x: Tensor, given: tuple[Any, Any]) -> Spec:
            if given[0] is None and not (getattr(x, "ragged", False) or native.is_ragged(x)):
                return Spec.of(x, get_mask(x) if given[1] is None else given[1])
            return Spec.of(x, None).masked(3 if _lengths.is_two_levels(given[0]) else 2)

        return list(map(spec, self.tensors, self.given))

    def symbolic(self, like: list[keras.KerasTensor]) -> Nest:
        """The layer's symbolic outputs, from a call that joins no graph."""

        given = list(map(symbol, like, self.specs(), [self._layer] * len(like)))
        with quiet_about_masks():
            return tree.map_structure(
                lambda y: keras.KerasTensor(y.shape, y.dtype), self(given, None)
            )

    def make_sublayers(self, specs: list[Spec]) -> None:
        """Lets the layer make the sublayers of its first call, whose variables must be known."""
        symbols = [spec.free() for spec in specs]
        with quiet_about_masks():
            _inner.trace_if_unbuilt(self._layer, lambda x: self(x, False), symbols)


Way = Reading | exact.Plan
"""How a wrapper runs one form of call: as its reading allows, or else without padding."""

DECLARE = (
    "If it is step-wise or causal all the same, say so in its `time_behaviour`. If it mixes steps, "
    "let it take the mask and use that, or build it from `kv.layers`."
)

_ways: weakref.WeakKeyDictionary[keras.Layer, dict[str, Way]] = weakref.WeakKeyDictionary()


class Wrapper(SequenceLayer):
    _depth = 2
    runs_unpadded = False

    def __init__(self, layer: keras.Layer | Callable[..., Any], **kwargs: Any) -> None:
        if not callable(layer):
            raise TypeError(f"`layer` must be a layer or a function. Received: {layer!r}")
        super().__init__(**kwargs)
        self.autocast = False  # The wrapped layer decides whether to cast its inputs.
        is_layer = isinstance(layer, keras.Layer)
        self.layer: Any = layer if is_layer else keras.layers.Lambda(layer, dtype=self.dtype_policy)

    @property
    def _known(self) -> dict[str, Way]:
        return _ways.setdefault(self, {})

    def _without_padding(self, call: Call, reading: Reading | None = None) -> exact.Plan:
        """The plan for a call that must not see padding. `reading` says why, if anyone asked."""
        if reading is not None and reading.is_fixed:
            raise UnfitError(f"it takes only one width, and {reading.finding}")
        plan = exact.Plan.of(call, takes_mask(self.layer))
        self.supports_jit, self.runs_unpadded = False, True
        if reading is not None and not hooks.is_quiet():
            warnings.warn(
                f"Layer {self.name!r} runs {self.layer.name!r} once for each length, and without "
                f"XLA, because {reading.finding}. That is exact, but slow. {DECLARE}",
                stacklevel=2,
            )
        return plan

    def _run_exactly(
        self,
        plan: exact.Plan,
        function: Callable[[list[Tensor]], Nest],
        tensors: Sequence[Tensor],
        masks: Sequence[Tensor],
    ) -> Nest:
        with _inner.regrouped(), hooks.quiet_about_masks():
            outputs, loss = exact.Batch(plan, tensors, masks).run(function, self.layer.variables)
        if loss is not None:
            self.add_loss(loss)
        return outputs

    def _marked(self, outputs: Nest, way: Way) -> Nest:
        """Gives symbolic outputs the masks that they will have."""
        for y, rank in zip(tree.flatten(outputs), mask_ranks(way), strict=True):
            if rank:
                with_symbolic_mask(y, rank)
        return outputs

    @contextlib.contextmanager
    def _naming_refusals(self) -> Iterator[None]:
        try:
            yield
        except UnfitError as error:
            if "cannot run" in str(error):  # A wrapper inside has named itself.
                raise
            message = f"`{type(self).__name__}` cannot run {self.layer.name!r}: {error}."
            raise UnfitError(message) from None

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        pass  # `_marked` does that.

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches it.

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Wrapper":
        return cls(**keras.saving.deserialize_keras_object(config))


def mask_ranks(way: Way) -> list[int]:
    if isinstance(way, exact.Plan):
        return list(map(way.mask_rank, way.shapes.results))
    return [0 if y.place is None else max(y.mask_rank, y.levels + 1) for y in way.outputs]


def unpadded_layers(model: keras.Layer) -> list[keras.Layer]:
    """The wrappers in a model that run their layer once for each length."""
    return [part for part in sublayers(model) if getattr(part, "runs_unpadded", False)]


def is_unread(layer: keras.Layer) -> bool:
    """Whether it is a wrapper that has not been called yet, and so may still rule XLA out."""
    return isinstance(layer, Wrapper) and not layer._known and not hasattr(layer, "time_behaviour")
