"""Picks an engine for each request, and tells a user which and why."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras

from keras_varlen._backend import native, target
from keras_varlen._backend.types import Pair
from keras_varlen._core.values import dtype_of
from keras_varlen._engine.recurrent import fused, loop, packed, vendor
from keras_varlen._engine.recurrent.request import Request
from keras_varlen._keras import hooks, in_symbolic_scope

_ENGINES = {"vendor": vendor, "fused": fused, "packed": packed, "loop": loop}
CHOICES = ("auto", "fused", "loop", "vendor")
# The engines that "auto" tries in order, for each `target.runtime()`.
_ORDERS = {
    None: ("vendor", "fused", "loop"),
    "xla": ("fused", "loop"),
    "saved_model": ("packed", "loop"),
    "onnx": ("vendor", "loop"),
    "litert": ("loop",),
    "loop": ("loop",),
}


class EngineChoice(NamedTuple):
    """What `kv.which_engine` reports for one cell.

    Attributes:
        cell: The cell, such as the `cell` of an `LSTM` layer.
        engine: The engine that runs the cell: `"vendor"`, `"fused"` or `"loop"`.
        reason: Why this engine was chosen, and not one that `"auto"` tries before it.
    """

    cell: keras.Layer
    engine: str
    reason: str


_choices: ContextVar[list[EngineChoice] | None] = ContextVar("choices", default=None)


def is_listening() -> bool:
    """Whether `which_engine` makes this call. It answers for `fit`, although it runs eagerly."""
    return _choices.get() is not None


def run(request: Request) -> Pair:
    if in_symbolic_scope():  # Keras only wants shapes, which the loop gives soonest.
        return loop.run(request)
    choice, choices = choose(request), _choices.get()
    if choices is None:
        return _ENGINES[choice.engine].run(request)
    choices.append(choice)
    return loop.run(request)  # Only the choice is wanted, and the loop compiles nothing.


def run_both(requests: list[Request]) -> list[Pair]:
    """Runs two of Keras' cells on the same inputs and mask, which the fused engine may join."""
    if in_symbolic_scope() or is_listening() or any(choose(r).engine != "fused" for r in requests):
        return list(map(run, requests))
    return fused.run_both(requests)


def choose(request: Request) -> EngineChoice:
    cell, asked, order = request.cell, request.engine, _ORDERS[target.runtime()]
    # An artefact takes what its runtime has, whichever fast engine the layer names.
    if asked == "loop" or (asked != "auto" and target.runtime() is None):
        if obstacle := _ENGINES[asked].obstacle(request):
            raise ValueError(
                f"engine={asked!r} cannot run {type(cell).__name__} {cell.name!r}: {obstacle}. "
                "Use engine='auto' or 'loop'."
            )
        return EngineChoice(cell, asked, f"It was asked for with engine={asked!r}.")
    reasons = []
    for name in order:
        if not (obstacle := _ENGINES[name].obstacle(request)):
            break
        reasons.append(f"Not {name}: {obstacle}.")
    return EngineChoice(cell, name, " ".join(reasons) or "It is the first choice of 'auto'.")


def _symbol(x: Any) -> Any:
    if not hasattr(x, "shape"):
        return x
    return keras.KerasTensor(x.shape, dtype_of(x), ragged=native.is_ragged(x))


def which_engine(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> list[EngineChoice]:
    """Says which engine each recurrent cell takes in the call `layer(*args, **kwargs)`, and why.

    The choice can depend on the mask, the dtype and `training`, so this function really makes
    the call, in a plain loop that compiles nothing. It builds an unbuilt layer, and leaves
    states and seeds as they were.

    Args:
        layer: A layer, a model, or a function such as a cell's `unroll`.
        *args: The arguments of the call. A short batch is enough.
        **kwargs: The keyword arguments of the call, such as `valid_length` or `training`.

    Returns:
        A list with a `kv.EngineChoice` for each cell that is unrolled, in the order of the
        calls. Keras' own recurrent layers have no engine, and are not listed.

    Examples:
        >>> [choice] = kv.which_engine(kv.layers.LSTM(4, "relu"), np.ones((2, 5, 3)))
        >>> choice.engine, choice.reason
        ('fused', 'Not vendor: ...')
    """
    if any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((args, kwargs))):
        raise TypeError(
            "`which_engine` makes a real call. Pass a short batch, not a `keras.Input`."
        )
    if isinstance(layer, keras.Layer) and not layer.built:  # The scope below allows no new state.
        symbols, keywords = keras.tree.map_structure(_symbol, (args, kwargs))
        layer(*symbols, **keywords)
    choices: list[EngineChoice] = []
    with hooks.setting(_choices, choices), keras.StatelessScope():
        layer(*args, **kwargs)
    return choices
