"""Finds, as a functional model is built, the operation that dropped a mask which a layer needs."""

import warnings

import keras

from keras_varlen._core.checks import PaddingWarning
from keras_varlen._keras import hooks, is_loading
from keras_varlen._reading import read
from keras_varlen._reading.nodes import call_of, history, mask_rank


def refuse_lost_mask(layer: keras.Layer, inputs: list[keras.KerasTensor]) -> None:
    """Raises if the inputs have no mask, but hold the steps of a tensor that had one."""
    if hooks.is_quiet() or any(map(mask_rank, inputs)) or not (lost := where_lost(inputs[0])):
        return
    message = (
        f"Layer {layer.name!r} would take padding for data: the mask of its input was {lost}, or "
        "pass this layer a `mask`."
    )
    if not is_loading():
        raise ValueError(message)
    warnings.warn(f"{message} `kv.convert` repairs a saved model.", PaddingWarning, stacklevel=3)


def where_lost(x: keras.KerasTensor) -> str | None:
    """The operation that dropped the mask of a symbol's steps, and the cure."""
    if mask_rank(x) or not _may_have_steps(x):
        return None
    nodes = history(x, lambda y: not mask_rank(y) and _may_have_steps(y))
    takers = [node for node in nodes if any(mask_rank(y) > 1 for y in node.inputs)]
    if not takers:
        return None
    # Symbols do not show the mask that a nested model hands on, nor which axis holds steps.
    nodes = nodes[[id(node) for node in nodes].index(id(takers[0])) :]
    outputs = read(call_of(nodes, x), training=(False,)).outputs
    if not outputs or outputs[0].mask_rank or outputs[0].place is None:
        return None
    dropper = takers[-1].operation
    kind = "layer" if isinstance(dropper, keras.Layer) else "operation"
    return (
        f"lost at {kind} {dropper.name!r} ({type(dropper).__name__}). Wrap that in "
        "`kv.layers.KeepMask`, or use its namesake in `kv.layers`"
    )


def _may_have_steps(x: keras.KerasTensor) -> bool:
    return len(x.shape) > 1 and x.shape[1:] != (1,) and x.dtype != "bool"
