"""Names the calls inside a call, so that a plan made from one trace fits every other run."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import hooks
from keras_varlen._reading import origin
from keras_varlen._reading.stand_ins import by_name

HEADED = keras.layers.GroupQueryAttention, keras.layers.MultiHeadAttention
BETWEEN = "between projections"

Site = tuple[Any, ...]
"""The site of the call round it, then a layer's number or a function's name, then its turn."""


class Sites:
    """One run of a call. `visit` gets each call of a layer, and each product and softmax."""

    def __init__(self, operations: list[Any], sees_functions: bool = True) -> None:
        self._headed = [x for x in operations if isinstance(x, HEADED)]
        self._numbers = {id(x): number for number, x in enumerate(operations)}
        self._sees_functions = sees_functions
        self._site: Site = ()
        self.turns: collections.Counter[Site] = collections.Counter()

    def visit(
        self, site: Site, callee: Any, call: Callable[..., Nest], args: Any, kwargs: Any
    ) -> Nest:
        raise NotImplementedError

    def between_projections(
        self, site: Site, layer: keras.Layer, call: Callable[..., Nest], named: dict[str, Any]
    ) -> Nest:
        """Gets Keras' part of an attention layer whose `call` a user wrote."""
        raise NotImplementedError

    @contextlib.contextmanager
    def hooked(self, x: Tensor) -> Iterator[None]:
        """Sets all hooks but `watch`, for a run on tensors like `x`."""
        with (
            hooks.attending(self._headed, self._attended),
            hooks.multiplying(type(x), self._called),
        ):
            yield

    def watch(self, layer: Any, call: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        if not isinstance(layer, keras.Layer):
            return call(*args, **kwargs)
        is_leaf = origin(layer) == "keras" and hasattr(layer, "kernel_initializer")
        with self._entered(self._numbers[id(layer)], is_leaf) as site:
            return self.visit(site, layer, call, args, kwargs)

    def _called(self, name: str, call: Callable[..., Nest], /, *args: Any, **kwargs: Any) -> Nest:
        if not self._sees_functions:
            return call(*args, **kwargs)
        if name == "dot_product_attention":
            args, kwargs = (), _with_whole_mask(by_name(call, args, kwargs))
        with self._entered(name, is_leaf=True) as site:
            return self.visit(site, name, call, args, kwargs)

    def _attended(
        self, layer: keras.Layer, call: Callable[..., Nest], /, *args: Any, **kwargs: Any
    ) -> Nest:
        with self._entered(BETWEEN, is_leaf=True) as site:
            return self.between_projections(site, layer, call, by_name(call, args, kwargs))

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
    query, key, named = named["query"], named["key"], dict(named)
    if named.pop("is_causal", False):
        causal = ops.expand_dims(ops.arange(ops.shape(query)[1]), 1) >= ops.arange(
            ops.shape(key)[1]
        )
        given = named.get("mask")
        named["mask"] = causal if given is None else ops.logical_and(given, causal)
    for name in (name for name in ("bias", "mask") if named.get(name) is not None):
        sizes = (1, 1, 1, *ops.shape(named[name]))[-3:]
        named[name] = ops.broadcast_to(named[name], (ops.shape(query)[0], *sizes))
    return named
