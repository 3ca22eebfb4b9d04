"""The wrapper that reads what its layer does, and keeps padding from it accordingly.

It finds the tensors and masks of a call, and reads each form of call once. It then runs the layer
by one of the strategies of `_engine/grouping/`. `_strategies.py` has a subclass for each.
"""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._engine.grouping.exact import ExactCall, ExactPlan
from keras_varlen._engine.grouping.job import UnfitError
from keras_varlen._keras import get_mask, hooks, sublayers
from keras_varlen._reading import Call, Reading, Spec, origin
from keras_varlen.layers import _inner
from keras_varlen.layers._base import SequenceLayer, with_mask, with_symbolic_mask

Way = Reading | ExactPlan
"""How a wrapper runs one form of call: as its reading allows, or else without padding."""

DECLARE = (
    "If it is step-wise or causal all the same, say so in its `time_behaviour`. If it mixes steps, "
    "let it take the mask and use that, or build it from `kv.layers`."
)
OWN_KEYWORDS = "valid_length", "mask", "training", "options"

_ways: weakref.WeakKeyDictionary[keras.Layer, dict[str, Way]] = weakref.WeakKeyDictionary()


class WrappedCall:
    """A call of a layer, as a function of its distinct tensors.

    Attributes:
        tensors: The tensors among the arguments, each listed once.
        given: For each tensor, the wrapper's `valid_length` and `mask` that describe it.
        form: All that the arguments hold besides the tensors and `training`.
    """

    def __init__(self, layer: keras.Layer, args: Any, kwargs: dict[str, Any]) -> None:
        self._layer, self._options = layer, kwargs.get("options") or {}
        arguments = args, {name: x for name, x in kwargs.items() if name not in OWN_KEYWORDS}
        distinct = {id(x): x for x in tree.flatten(arguments) if x is not None}
        self.tensors, index = list(distinct.values()), {key: i for i, key in enumerate(distinct)}
        self._indices = tree.map_structure(lambda x: index.get(id(x)), arguments)
        self.form, self.training = (self._indices, self._options), kwargs.get("training")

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

    def run(self, tensors: list[Tensor]) -> Nest:
        return self(tensors, self.training)

    def specs(self) -> list[Spec]:
        """The spec of each tensor, with the rank of the mask that the tensor will have."""

        def spec(x: Tensor, given: tuple[Any, Any]) -> Spec:
            if given[0] is None and not (getattr(x, "ragged", False) or native.is_ragged(x)):
                return Spec.of(x, get_mask(x) if given[1] is None else given[1])
            return Spec.of(x, None).masked(3 if _lengths.is_two_levels(given[0]) else 2)

        return list(map(spec, self.tensors, self.given))

    def symbolic(self, like: list[keras.KerasTensor]) -> Nest:
        """The layer's symbolic outputs, from a call that joins no graph."""

        def symbol(x: keras.KerasTensor, spec: Spec) -> keras.KerasTensor:
            mask = keras.KerasTensor(x.shape[: spec.mask_rank], "bool")
            return with_mask(_fresh(x), mask if spec.mask_rank and wants_masks else None)

        wants_masks = _user_takes_mask(self._layer)
        with hooks.quiet_about_masks():
            return tree.map_structure(_fresh, self(list(map(symbol, like, self.specs())), None))


class Wrapper(SequenceLayer):
    """Runs a layer without padding, unless a subclass has read that a faster way is exact."""

    _depth = 2
    _regroups = True  # Whether the layer sees other numbers of rows and steps than the batch's
    runs_unpadded = False

    def __init__(self, layer: keras.Layer | Callable[..., Any], **kwargs: Any) -> None:
        if not callable(layer):
            raise TypeError(f"`layer` must be a layer or a function. Received: {layer!r}")
        super().__init__(**kwargs)
        self.autocast = False  # The wrapped layer decides whether to cast its inputs.
        is_layer = isinstance(layer, keras.Layer)
        self.layer: Any = layer if is_layer else keras.layers.Lambda(layer, dtype=self.dtype_policy)

    @native.no_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        args, kwargs = self._arranged(args, kwargs)
        with self._naming_refusals():
            outputs = super().__call__(*args, **kwargs)
            if isinstance(tree.flatten(args)[0], keras.KerasTensor):
                ranks = self._mask_ranks(self._wrapped(*args, **kwargs))
                for y, rank in zip(tree.flatten(outputs), ranks, strict=False):
                    if rank:
                        with_symbolic_mask(y, rank)
        return outputs

    def _wrapped(self, *args: Any, **kwargs: Any) -> WrappedCall:
        return WrappedCall(self.layer, args, kwargs)

    def _call(self, call: WrappedCall) -> Nest:
        tensors, masks = self._masked(call)
        if all(mask is None for mask in masks):
            return call.run(tensors)
        with self._naming_refusals():
            way = self._way(call, list(map(Spec.of, tensors, masks)))
            with hooks.quiet_about_masks():
                return self._run(way, call, tensors, masks)

    def _masked(self, call: WrappedCall) -> tuple[list[Tensor], list[Any]]:
        """The call's tensors, made dense, and their checked masks."""
        tensors, masks = [], []
        for x, (valid_length, given) in zip(call.tensors, call.given, strict=True):
            mask = get_mask(x) if given is None else given
            if self._regroups and valid_length is None and len(getattr(mask, "shape", ())) > 3:
                mask = _lengths.tensor_mask(mask, *ops.shape(x)[: len(mask.shape)])
            elif valid_length is not None or mask is not None or native.is_ragged(x):
                x, mask = self._masked_input(x, valid_length, given)
            tensors.append(x)
            masks.append(mask)
        return tensors, masks

    @property
    def _known(self) -> dict[str, Way]:
        return _ways.setdefault(self, {})

    def _way(self, call: WrappedCall, specs: list[Spec]) -> Way:
        key = repr((call.form, [(len(s.shape), s.dtype, s.mask_rank) for s in specs]))
        if key not in self._known:
            symbols = [spec.free() if self._regroups else _fresh(spec) for spec in specs]
            with hooks.quiet_about_masks():  # The reader must know all of its variables.
                _inner.trace_if_unbuilt(self.layer, lambda x: call(x, False), symbols)
            self._known[key] = self._read(Call(call, specs, [self.layer]))
        return self._known[key]

    def _read(self, call: Call) -> Way:
        return self._without_padding(call)

    def _without_padding(self, call: Call, reading: Reading | None = None) -> ExactPlan:
        """The plan for a call that must not see padding. `reading` says why, if anyone asked."""
        if reading is not None and reading.is_fixed:
            raise UnfitError(f"it takes only one width, and {reading.finding}")
        plan = ExactPlan.of(call, _user_takes_mask(self.layer))
        self.supports_jit, self.runs_unpadded = False, True
        if reading is not None and not hooks.is_quiet():
            warnings.warn(
                f"Layer {self.name!r} runs {self.layer.name!r} once for each length, and without "
                f"XLA, because {reading.finding}. That is exact, but slow. {DECLARE}",
                stacklevel=2,
            )
        return plan

    def _run(self, way: Any, call: WrappedCall, tensors: list[Tensor], masks: list[Any]) -> Nest:
        with _inner.regrouped():
            outputs, loss = ExactCall(way, tensors, masks).run(call.run, self.layer.variables)
        if loss is not None:
            self.add_loss(loss)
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

    def _mask_ranks(self, call: WrappedCall) -> Iterable[int]:
        """The rank of the mask that each output will have, or 0."""
        if not (rank := max(spec.mask_rank for spec in call.specs())):
            return []
        if isinstance(way := self._way(call, call.specs()), ExactPlan):
            return map(way.mask_rank, way.shapes.results)
        ranks = [0 if y.place is None else max(y.mask_rank, y.levels + 1) for y in way.outputs]
        return ranks or itertools.repeat(rank)  # It is step-wise, and was spared a reading.

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        pass  # `__call__` does that, from all arguments.

    def compute_mask(self, inputs: Nest, previous_mask: Nest) -> None:
        return None  # `call` attaches it.

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Nest:
        call = self._wrapped(*args, **kwargs)
        outputs, specs = call.symbolic(call.tensors), call.specs()
        way = self._way(call, specs) if any(spec.mask_rank for spec in specs) else None
        if not isinstance(way, ExactPlan):
            return outputs

        def freed(y: keras.KerasTensor, result: Any) -> keras.KerasTensor:
            """An axis with steps of its own is as wide as the longest row makes it."""
            shape = [None if result.free.get(a, 0) is None else n for a, n in enumerate(y.shape)]
            return keras.KerasTensor(shape, y.dtype)

        flat = map(freed, tree.flatten(outputs), way.shapes.results)
        return tree.pack_sequence_as(outputs, list(flat))

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Nest:
        return self.layer.compute_output_shape(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Wrapper":
        return cls(**keras.saving.deserialize_keras_object(config))


def unpadded_layers(model: keras.Layer) -> list[keras.Layer]:
    """The wrappers in a model that run their layer once for each length."""
    return [part for part in sublayers(model) if getattr(part, "runs_unpadded", False)]


def is_unread(layer: keras.Layer) -> bool:
    """Whether it is a wrapper that has not been called yet, and so may still rule XLA out."""
    return isinstance(layer, Wrapper) and not layer._known and not hasattr(layer, "time_behaviour")


def _user_takes_mask(layer: keras.Layer) -> bool:
    return any(origin(part) == "user" for part in _inner.mask_takers(layer))


def _fresh(like: Any) -> keras.KerasTensor:
    return keras.KerasTensor(like.shape, like.dtype)
