"""Keeps TensorFlow's graph optimiser from a rewrite that breaks an artefact."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks


@contextlib.contextmanager
def keeping_grouped_convolutions() -> Iterator[None]:
    """No grouped convolution that is traced within will be fused with its bias.

    Without oneDNN, as in TensorFlow Serving, the fused operation refuses groups.
    """

    def mark(kind: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        is_traced = kind == "Conv2D" and tf.is_symbolic_tensor(outputs[0])
        if is_traced and inputs[0].shape[-1] != inputs[1].shape[-2]:
            outputs[0].op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))

    op_callbacks.add_op_callback(mark)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(mark)
