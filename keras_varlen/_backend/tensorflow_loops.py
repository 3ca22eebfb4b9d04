"""Makes the gradient of a TensorFlow loop with a large body quick to trace and to optimise.

TensorFlow gives each tensor that the backward pass reads a list of its own, which both loops
carry. For a deep model that adds much to the first steps. Here those tensors travel
together, in a few *bundles* that hold no copies.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.function.polymorphism.function_type import from_structured_signature
from tensorflow.python.eager.backprop_util import IsTrainable
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework.func_graph import FuncGraph, func_graph_from_py_func
from tensorflow.python.ops.gradients_util import _GradientsHelper

from keras_varlen._backend.types import Tensor

_BUNDLE = 24  # The graph optimiser's time grows with the square of an operation's inputs.


class _Backward(FuncGraph):
    """The gradient of a body. It keeps no constant, and no tensor for its shape alone."""

    def __init__(self) -> None:
        super().__init__("backward")
        self._shapes: dict[tuple[int, int], Any] = {}

    def _create_op_internal(self, op_type: str, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if op_type != "Shape" or getattr(inputs[0], "graph", None) is not self.outer_graph:
            return super()._create_op_internal(op_type, inputs, *args, **kwargs)
        if (key := (id(inputs[0]), kwargs["attrs"]["out_type"].type)) not in self._shapes:
            with inputs[0].graph.as_default():
                self._shapes[key] = tf.raw_ops.Shape(input=inputs[0], out_type=key[1]).op
        return self._shapes[key]

    def capture(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if tf.is_symbolic_tensor(tensor) and tensor.graph is not self and tensor.op.type == "Const":
            with self.as_default():
                return tf.constant(tf.get_static_value(tensor), tensor.dtype)
        return super().capture(tensor, *args, **kwargs)


def bundled(function: Callable[[list[Tensor]], list[Tensor]], args: list[Tensor]) -> list[Tensor]:
    """Calls a function in a loop's body. It may also read tensors from outside the loop."""
    if tf.executing_eagerly():
        return function(args)
    body = tf.compat.v1.get_default_graph()
    before, results = len(body.internal_captures), function(args)
    outputs = list(filter(IsTrainable, results))
    sources = list(filter(IsTrainable, (*args, *body.internal_captures[before:])))
    if not outputs or not sources:
        return results

    def backward(*d_outputs: Tensor) -> list[Tensor | None]:
        return _GradientsHelper(outputs, sources, d_outputs, stop_gradients=sources, src_graph=body)

    @functools.cache  # A tape of higher order asks again until the loop gains no more outputs.
    def traced() -> tuple[ConcreteFunction, list[tuple[Tensor, list[Tensor]]]]:
        specs = [tf.TensorSpec(y.shape, y.dtype) for y in outputs]
        with body.as_default():
            graph = func_graph_from_py_func("backward", backward, (), {}, specs, _Backward())
            parts = _parts(graph.external_captures, body)
            bundles = [(tf.raw_ops.OptionalFromValue(components=part), part) for part in parts]
        captures = graph.function_captures.capture_types
        kind = from_structured_signature(((), {}), graph.structured_outputs, captures)
        return ConcreteFunction.from_func_graph(graph, kind, {}), bundles

    def gradient(_: Any, *d_copies: Tensor) -> list[Tensor | None]:
        concrete, bundles = traced()
        unpacked: dict[int, Tensor] = {}
        for bundle, part in bundles:
            values = tf.raw_ops.OptionalGetValue(
                optional=bundle,
                output_types=[x.dtype for x in part],
                output_shapes=[x.shape for x in part],
            )
            unpacked.update(zip(map(id, part), values, strict=True))
        kept = [unpacked.get(id(x), x) for x in concrete.captured_inputs]
        d_outputs = list(map(tf.convert_to_tensor, d_copies[: len(outputs)]))
        return [*[None] * len(outputs), *concrete._call_flat(d_outputs, kept)]

    # A SavedModel stores no gradient that is set this way, and so has the ordinary one.
    with body._override_gradient_function({"IdentityN": gradient}):
        copies = iter(tf.identity_n([*outputs, *sources]))
    return [next(copies) if IsTrainable(y) else y for y in results]


def _parts(tensors: list[Tensor], body: FuncGraph) -> Iterator[list[Tensor]]:
    """What each bundle holds, of the tensors that `body` computes."""
    given = set(map(id, body.inputs))
    computed = [x for x in tensors if tf.is_symbolic_tensor(x) and x.graph is body]
    computed = [x for x in computed if id(x) not in given and x.dtype != tf.resource]
    for has_gradient in (True, False):  # A second derivative needs one for all of a bundle.
        alike = [x for x in computed if IsTrainable(x) == has_gradient]
        yield from (alike[start : start + _BUNDLE] for start in range(0, len(alike), _BUNDLE))
