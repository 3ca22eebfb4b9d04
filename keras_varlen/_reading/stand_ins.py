"""What takes the place of a layer's call in a trace, where its behaviour need not be read."""

import contextlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import keras
from keras import activations, ops, tree

from keras_varlen._backend.programs import tracer
from keras_varlen._backend.programs.values import Route, Shift, Value
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import check_choice, dtype_of
from keras_varlen._keras import (
    author,
    forgetting_calls,
    get_mask,
    get_tensor_attr,
    has_logits,
    hooks,
    set_mask,
    set_tensor_attr,
    sublayers,
    with_logits,
)
from keras_varlen._keras.unchanged import unchanged

BEHAVIOURS = ("stepwise", "causal", "window", "reduction", "global")
ATTENTION = (
    keras.layers.Attention,
    keras.layers.GroupQueryAttention,
    keras.layers.MultiHeadAttention,
)
_LOOKUPS = keras.layers.IntegerLookup, keras.layers.StringLookup
_EVEN = "_varlen_pads_with_mean"
_QUANTISED = keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding


class Given(NamedTuple):
    """The `detail` of a value of kind `"given"`: an input, or the result of a stand-in."""

    masked: tuple[bool, ...] = ()  # The operands whose masks the layer honours. Those masks follow.
    is_declared: bool = False  # Whether it is not our layer that does so
    padding: float | None = None  # What the padding holds, if that is known
    is_moved: bool = False
    is_mask: bool = False
    has_holes: bool = False  # Whether that mask may be false at valid steps after the first
    length_of: int | None = None  # The width of the steps that it counts, if it holds lengths
    is_seed: bool = False
    is_raw: bool = False
    is_input: bool = False  # Whether a wrapper chooses what its padding holds
    is_unread: bool = False  # Whether it is a user's layer, which may be singular at zero
    steps: tuple[int, ...] = ()  # An input's axes of time


current: ContextVar["StandIns | None"] = ContextVar("stand_ins", default=None)


def origin(operation: Any) -> str:
    """Who wrote the `call` of an operation: `"keras"`, `"keras_varlen"` or `"user"`."""
    return author(type(operation).call)


def declared(operation: Any) -> str | None:
    """Its `time_behaviour`, unless it only inherits that from a class whose `call` it replaces."""
    for names in map(vars, (operation, *type(operation).__mro__)):
        if "time_behaviour" in names:
            break
        if "call" in names and names is not vars(operation) and origin(operation) == "user":
            return None
    found = getattr(operation, "time_behaviour", None)
    check_choice("time_behaviour", found, (None, *BEHAVIOURS))
    return found


def is_reading() -> bool:
    """Whether the caller runs inside one of the reader's traces."""
    return current.get() is not None


def stand_in(
    like: Nest, inputs: Nest, is_told: bool = True, is_causal: bool = False, is_zeroed: bool = False
) -> Nest:
    """What one of our functions gives while `is_reading`: blanks with the shapes of `like`.

    Args:
        like: Tensors or symbols.
        inputs: The function's arguments.
        is_told: Whether it has lengths or a mask, and so keeps padding out of its results.
        is_causal: Whether, without those, a step of its results reads no later step.
        is_zeroed: Whether its results are zero at padding.
    """
    stand_ins, tensors = cast(StandIns, current.get()), _tensors(inputs)

    def result(y: Tensor) -> Tensor:
        shape, behaviour = list(y.shape), "causal" if is_causal else "global"
        routes = [_routes(None, behaviour, x.shape, shape, False, is_told) for x in tensors]
        is_mask = dtype_of(y) == "bool" and all(len(x.shape) < 2 for x in tensors)
        masked, padding = (is_told,) * len(tensors), 0 if is_zeroed else None
        given = Given(masked, padding=padding, is_mask=is_mask and is_zeroed)
        return stand_ins.blank(shape, dtype_of(y), given, tensors, routes)

    stand_ins.hands_masks |= is_told
    return tree.map_structure(result, like)


def call_new(layer: keras.Layer, *args: Any, **kwargs: Any) -> Nest:
    """Calls a layer of ours that no model holds, and which a trace would thus not know."""
    stand_ins = current.get()
    return stand_ins(layer, layer.call, *args, **kwargs) if stand_ins else layer(*args, **kwargs)


class StandIns:
    """Runs the calls within one trace, and collects the `definitions` of its blank tensors."""

    def __init__(self, widths: list[int]) -> None:
        self._widths = widths  # The first is that of an axis whose size a layer leaves open.
        self.definitions: list[tuple[Tensor, Value]] = []  # Their operands are still tensors.
        self.hands_masks = False  # Whether any layer has taken a mask
        self.is_thin = False  # Whether a layer has left fewer than two steps

    def blank(
        self, shape: Any, dtype: str, given: Given, operands: Any = (), routes: Any = ()
    ) -> Tensor:
        tensor = (tracer.seed if given.is_seed else tracer.blank)(shape, dtype)
        meant = Value("given", shape, operands, routes, "given", given, dtype=dtype_of(tensor))
        self.definitions.append((tensor, meant))
        return tensor

    def __call__(self, operation: Any, call: hooks.Hook, /, *args: Any, **kwargs: Any) -> Nest:
        if not isinstance(operation, keras.Layer):
            return call(*args, **kwargs)
        named = by_name(call, args, kwargs)
        is_told = bool(_ending(named, "mask", "length"))
        is_masked = bool(_step_masks(named) or _ending(named, "length"))
        if origin(operation) != "user" and isinstance(operation, keras.layers.TimeDistributed):
            self.hands_masks |= is_masked
            return self._folded(operation, _tensors(named)[0], named.get("mask"))
        if behaviour := _known_behaviour(operation, named, is_masked):
            takes_it = is_told or origin(operation) != "user"
            self.hands_masks |= is_masked and takes_it and behaviour != "stepwise"
            return self._replaced(operation, behaviour, args, kwargs, named)
        self.hands_masks |= is_told and not isinstance(operation, keras.Sequential | keras.Function)
        return call(*args, **kwargs)

    def _folded(self, wrapper: keras.Layer, x: Tensor, mask: Tensor | None) -> Tensor:
        """`TimeDistributed`, without what it does about empty rows."""

        def fold(t: Tensor) -> Tensor:
            return ops.reshape(t, (x.shape[0] * x.shape[1], *t.shape[2:]))

        steps = fold(x)
        set_mask(steps, None if mask is None or len(mask.shape) < 3 else fold(mask))
        inner = wrapper.layer(steps)
        y, own = (
            t if t is None else ops.reshape(t, (*x.shape[:2], *t.shape[1:]))
            for t in (inner, get_mask(inner))
        )
        if origin(wrapper) == "keras_varlen":
            set_mask(y, own if own is not None or mask is None else masking.steps_of(mask))
            with_logits(y, y if has_logits(inner) else None)
        return y

    def _replaced(
        self, layer: keras.Layer, behaviour: str, args: Any, kwargs: Any, named: dict[str, Any]
    ) -> Nest:
        """Blank outputs of the shapes that the layer gives for symbols."""
        attached = [get_mask(x) for x in _tensors(named)]
        operands = [x for x in _tensors(named) if not any(x is mask for mask in attached)]
        masked, is_ours = _honoured(layer, named, operands), origin(layer) == "keras_varlen"
        is_stepwise, first = behaviour == "stepwise", operands[0].shape
        # Lengths override a mask, and the mask of a softmax may mean other entries.
        is_overridden = _ending(named, "length") or isinstance(layer, keras.layers.Softmax)
        masks = [] if is_overridden or (is_stepwise and not is_ours) else _step_masks(named)
        is_lookup = is_stepwise and getattr(layer, "mask_token", None) is not None
        # For its shapes, Keras runs a user's code, which may build an array for each pair of steps.
        large = [n for n in self._widths if n > 2048 and any(map(_is_code, sublayers(layer)))]
        modest = {n: 1009 + 2 * index for index, n in enumerate(large)}
        symbols = _symbolic_call(layer, args, kwargs, modest)
        filler, evens = getattr(layer, "padding_value", None) or 0, getattr(layer, "evens", False)
        padding = float(filler) if isinstance(filler, numbers.Real) and not evens else None
        free = first[1] if is_stepwise and len(first) > 1 else self._widths[0]
        true = {None: free} | {small: n for n, small in modest.items()}
        makes_mask = any(get_mask(y) is not None for y in tree.flatten(symbols))
        if is_ours and makes_mask and len(operands) == 1 and not hasattr(layer, "_always_masks"):
            masked = (True,)  # It finds the padding itself.

        def result(symbol: keras.KerasTensor, is_mask: bool = False) -> Tensor:
            shape = [true.get(n, n) for n in symbol.shape]
            shape[0] = first[0] if symbol.shape[0] is None else shape[0]
            has_mask = is_mask or (is_ours and get_mask(symbol) is not None)
            self.is_thin |= has_mask and shape[1:2] in ([0], [1])
            given = Given(
                masked,
                is_declared=not is_ours,
                padding=0 if is_mask or is_lookup else padding if has_mask else None,
                is_moved=shape[1:2] != list(first[1:2]) or getattr(layer, "go_backwards", False),
                is_mask=is_mask,
                has_holes=is_mask and getattr(layer, "makes_holes", False),
                is_raw=is_lookup,
                is_unread=origin(layer) == "user",
            )
            routes = [
                _routes(layer, behaviour, x.shape, shape, index == 0, masked[index])
                for index, x in enumerate(operands)
            ]
            routes += ([None] * len(each.shape) for each in masks)
            y = self.blank(shape, symbol.dtype, given, [*operands, *masks], routes)
            set_tensor_attr(y, _EVEN, evens or None)
            if has_mask and not is_mask:
                own = keras.KerasTensor(shape[: len(get_mask(symbol).shape)], "bool")
                set_mask(y, result(own, is_mask=True))
            return with_logits(y, y if not is_mask and _may_give_logits(layer, operands) else None)

        return tree.map_structure(result, symbols)


def _is_code(layer: keras.Layer) -> bool:
    return origin(layer) == "user" or isinstance(layer, keras.layers.Lambda)


def _may_give_logits(layer: keras.Layer, operands: list[Tensor]) -> bool:
    """Whether a wrapper should keep room for logits. The real call shows if there are any."""
    return any(map(has_logits, operands)) or any(
        isinstance(part, keras.layers.Softmax | keras.layers.Lambda)
        or getattr(part, "activation", None) in (activations.softmax, activations.sigmoid)
        for part in sublayers(layer)
    )


def by_name(call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with those that were given by position under their names."""
    names = [*inspect.signature(call).parameters, *map(str, range(len(args)))]
    return dict(zip(names, args, strict=False)) | kwargs


def _tensors(nest: Nest) -> list[Tensor]:
    """The distinct tensors, in the order of the arguments."""
    flat = tree.flatten(list(nest.values()) if isinstance(nest, dict) else nest)
    return list({id(x): x for x in flat if ops.is_tensor(x)}.values())


def _ending(named: dict[str, Any], *ends: str) -> list[Tensor]:
    """The tensors in the arguments whose names end so."""
    return _tensors([x for name, x in named.items() if name.endswith(ends)])


def _step_masks(named: dict[str, Any]) -> list[Tensor]:
    """The masks of steps that a call is given, as arguments or on its tensors."""
    told = _ending(named | {"attention_mask": None}, "mask")
    return _tensors([told, list(map(get_mask, _tensors(named)))])


def _known_behaviour(layer: keras.Layer, named: dict[str, Any], is_masked: bool) -> str | None:
    """One of `BEHAVIOURS`, or None for a call that is traced."""
    found, source = declared(layer), origin(layer)
    if source == "user" or "time_behaviour" in vars(layer):
        return found
    if isinstance(layer, ATTENTION):
        # Keras spreads a query without keys over all of them. Padding that holds the mean is safe.
        is_safe = source != "keras" or get_tensor_attr(named.get("value"), _EVEN)
        if named.get("attention_mask") is not None and not (is_safe and is_masked):
            return None  # That mask may hide the padding, or the later steps, or neither.
        return "causal" if named.get("use_causal_mask") else "global"
    if source == "keras_varlen":  # Without a mask, a wrapper only calls its layer.
        is_wrapper = found is None and hasattr(layer, "layer")
        return None if is_wrapper and not is_masked else found or "global"
    # These have loops, or run outside the backend, or have statistics that a wrapper masks.
    if isinstance(layer, keras.layers.RNN):
        return "global" if layer.go_backwards else "causal"
    if isinstance(layer, keras.layers.Bidirectional | keras.layers.TextVectorization):
        return "global"
    # Their kernels branch on sizes. Those of float8 keep statistics, which must be read.
    if isinstance(layer, _QUANTISED) and layer.quantization_mode not in (None, "float8"):
        return "stepwise"
    is_lookup = isinstance(layer, _LOOKUPS) and layer.output_mode in ("int", "one_hot")
    return "stepwise" if is_lookup or isinstance(layer, keras.layers.BatchNormalization) else None


def _honoured(
    layer: keras.Layer, named: dict[str, Any], operands: list[Tensor]
) -> tuple[bool, ...]:
    """For each operand, whether the layer keeps its padding out of the result."""
    is_told = any(_tensors(named.get(name)) for name in ("mask", "valid_length", "memory_length"))
    if isinstance(layer, ATTENTION):
        sequences = tree.flatten([named.get(name) for name in ("query", "value", "inputs")])
        values = [x for x in sequences if x is not None][:2][-1]
        is_told = get_mask(values) is not None or named.get("value_mask") is not None
        if not is_told and operands[0] is not values and not named.get("use_causal_mask"):
            return (True, *[False] * (len(operands) - 1))  # Each query is on its own.
        return (is_told,) * len(operands)
    if origin(layer) == "keras_varlen":
        is_told = is_told or bool(getattr(layer, "_ragged", False))
        masks, lengths = _ending(named, "mask"), _ending(named, "length")
        # A sequence on another axis of time needs a mask or lengths of its own.
        widths = [tuple(x.shape[1:2]) for x in (operands[0], *masks)]
        covers_all = len(lengths) > 1 or named.get("memory_length") is not None
        return tuple(
            get_mask(operands[0] if x is named.get("resets") else x) is not None
            or any(x is each for each in (*masks, *lengths))
            or (is_told and (covers_all or tuple(x.shape[1:2]) in widths))
            for x in operands
        )
    # Keras' own layer would return the padding first, and leave the mask as it was.
    reverses = getattr(layer, "go_backwards", False) and layer.return_sequences
    return (is_told and not reverses,) * len(operands)


def _routes(
    layer: Any, behaviour: str, sizes: Any, shape: list[int], is_first: bool, masked: bool
) -> list[Route]:
    """How the axes of an operand with these `sizes` reach an output of this `shape`."""
    routes: list[Route] = [a if shape[a : a + 1] == [n] else None for a, n in enumerate(sizes)]
    if behaviour == "stepwise":
        if isinstance(layer, keras.layers.BatchNormalization) and is_first:
            routes[layer.axis] = None
        return routes
    is_causal = behaviour == "causal" and routes[1:2] == [1] and not masked
    time = Shift(1, -math.inf, 0) if is_causal else None
    return [*routes[:1], time, *[None] * len(routes)][: len(routes)]


def _symbolic_call(layer: keras.Layer, args: Any, kwargs: Any, sizes: dict[int, int]) -> Nest:
    symbols: dict[int, keras.KerasTensor] = {}

    def symbol(x: Any) -> Any:
        if not ops.is_tensor(x):
            return x
        if id(x) not in symbols:
            symbols[id(x)] = keras.KerasTensor([sizes.get(n, n) for n in x.shape], dtype_of(x))
            set_mask(symbols[id(x)], symbol(get_mask(x)))
        return symbols[id(x)]

    args, kwargs = tree.map_structure(symbol, (args, kwargs))
    with unwatched(), forgetting_calls(layer), unchanged([layer]):
        return layer(*args, **kwargs)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Within this, nothing stands in for a call, as when Keras works out its shapes."""
    with hooks.setting(current, None), hooks.watching([]):
        yield
