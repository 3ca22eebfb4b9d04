"""Names the calls inside a call, so that a plan made from one trace fits every other run."""

import abc
import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import hooks, operations_in
from keras_varlen._reading import Call, is_reading, origin
from keras_varlen._reading.stand_ins import by_name

HEADED = keras.layers.GroupQueryAttention, keras.layers.MultiHeadAttention

Site = tuple[Any, ...]
"""The site of the call round it, then a layer's number or a function's name, then its turn."""

Inner = Callable[..., Nest]


def has_attention(operation: Any) -> bool:
    return any(isinstance(part, HEADED) for part in operations_in(operation))


class Sites(abc.ABC):
    """One run of a call, whose layers the caller hands to `watch`."""

    def __init__(self, call: Call, operations: list[Any], sees_functions: bool = True) -> None:
        self._call, self._operations, self._sees_functions = call, operations, sees_functions
        self._numbers = {id(x): number for number, x in enumerate(operations)}
        self._timed = [index for index, spec in enumerate(call.specs) if spec.axes]
        self._site: Site = ()
        self.turns: collections.Counter[Site] = collections.Counter()

    @abc.abstractmethod
    def attention(self, site: Site, layer: keras.Layer, call: Inner, named: dict[str, Any]) -> Nest:
        """Gets Keras' attention. If a user wrote its `call`, the part between its projections."""

    @abc.abstractmethod
    def other(self, site: Site, callee: Any, call: Inner, args: Any, kwargs: Any) -> Nest:
        """Gets each other layer, and each product and softmax by its name."""

    def run(self, tensors: list[Tensor], training: bool) -> Nest:
        # Within a trace, Keras may work out the shapes of a stand-in. Those calls are not its own.
        self._is_trace = is_reading()
        headed = [x for x in self._operations if isinstance(x, HEADED) and origin(x) == "user"]
        with (
            hooks.attending(headed, self._attended),
            hooks.multiplying(type(tensors[self._timed[0]]), self._multiplied),
        ):
            return self._call.function(tensors, training)

    def watch(self, layer: Any, call: Inner, /, *args: Any, **kwargs: Any) -> Nest:
        if not isinstance(layer, keras.Layer):
            return call(*args, **kwargs)
        attends = isinstance(layer, HEADED) and origin(layer) != "user"
        is_leaf = attends or (origin(layer) == "keras" and hasattr(layer, "kernel_initializer"))
        with self._entered(self._numbers[id(layer)], is_leaf) as site:
            if attends:
                return self.attention(site, layer, call, by_name(call, args, kwargs))
            return self.other(site, layer, call, args, kwargs)

    def _multiplied(self, name: str, call: Inner, /, *args: Any, **kwargs: Any) -> Nest:
        if not self._sees_functions or is_reading() != self._is_trace:
            return call(*args, **kwargs)
        if name == "dot_product_attention":
            args, kwargs = (), _with_whole_mask(by_name(call, args, kwargs))
        with self._entered(name, is_leaf=True) as site:
            return self.other(site, name, call, args, kwargs)

    def _attended(self, layer: keras.Layer, call: Inner, /, *args: Any, **kwargs: Any) -> Nest:
        if is_reading() != self._is_trace:
            return call(*args, **kwargs)

        def without_scores(*args: Any, **kwargs: Any) -> Tensor:
            return call(*args, **kwargs)[0]

        with self._entered("between projections", is_leaf=True) as site:
            return self.attention(site, layer, without_scores, by_name(call, args, kwargs)), None

    @contextlib.contextmanager
    def _entered(self, callee: int | str, is_leaf: bool) -> Iterator[Site]:
        before, group = (self._site, self._sees_functions), (*self._site, callee)
        self._site = *group, self.turns[group]
        self._sees_functions &= not is_leaf
        self.turns[group] += 1
        try:
            yield self._site
        finally:
            self._site, self._sees_functions = before


def _with_whole_mask(named: dict[str, Any]) -> dict[str, Any]:
    """The same attention, with all that depends on a query's place in tensors with rows."""
    (rows, queries), keys = ops.shape(named["query"])[:2], ops.shape(named["key"])[1]
    if named.pop("is_causal", False):
        causal = ops.expand_dims(ops.arange(queries), 1) >= ops.arange(keys)
        given = named.get("mask")
        named["mask"] = causal if given is None else ops.logical_and(given, causal)
    for name in (name for name in ("bias", "mask") if named.get(name) is not None):
        sizes = (1, 1, 1, *ops.shape(named[name]))[-3:]
        named[name] = ops.broadcast_to(named[name], (rows, *sizes))
    return named
