"""Calls on symbolic tensors, as a functional model holds them, in a form that can be read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import call_that_made, get_mask, get_tensor_attr, set_tensor_attr
from keras_varlen._reading.tracing import Call, Spec


class Node(NamedTuple):
    """One call. Its `KerasTensor`s stand for values by their `id`."""

    operation: Any  # None where a function of ours was given `x` and `valid_length`
    args: Any
    kwargs: dict[str, Any]
    outputs: Nest

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return symbols((self.args, self.kwargs))

    def on(self, values: Mapping[int, Any]) -> "Node":
        """The same call, with the values that are known in the places of their symbols."""
        args, kwargs = tree.map_structure(lambda x: values.get(id(x), x), (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)

    def run(self, values: Mapping[int, Any]) -> Nest:
        """Makes the call, on the values of its symbols."""
        operation, args, kwargs, _ = self.on(values)
        return operation(*args, **kwargs)

    def without_attached_masks(self) -> "Node":
        """The call without the mask keywords that Keras filled in from its tensors' masks.

        When the call is replayed, the masks of the new tensors take their place.
        """
        attached = [None, *map(get_mask, self.inputs)]

        def is_filled_in(key: str, value: Any) -> bool:
            masks = tree.flatten(value) if key.endswith("mask") else [self]
            return all(any(mask is each for each in attached) for mask in masks)

        return self._replace(
            kwargs={k: v for k, v in self.kwargs.items() if not is_filled_in(k, v)}
        )

    def note(self, results: Nest, values: dict[int, Any]) -> None:
        """Adds the results of a replay to `values`. One symbol may stand for all of them."""
        flat = tree.flatten(results) if tree.is_nested(self.outputs) else [results]
        values.update(zip(map(id, tree.flatten(self.outputs)), flat, strict=False))


_INPUT = Node(None, (), {}, ())


def symbols(nest: Nest) -> list[keras.KerasTensor]:
    return [x for x in tree.flatten(nest) if isinstance(x, keras.KerasTensor)]


def bind(inputs: Sequence[keras.KerasTensor], given: Iterable[Any]) -> dict[int, Any]:
    """The `values` of a replay in which `given` stand for `inputs`."""
    return dict(zip(map(id, inputs), given, strict=True))


def replay(
    nodes: Iterable[Node],
    values: dict[int, Any],
    outputs: Nest = (),
    run: Callable[[Node, dict[int, Any]], Nest] = Node.run,
) -> Nest:
    """Adds `run(node, values)` to `values` for each call, and gives the values of `outputs`."""
    for node in nodes:
        node.note(run(node, values), values)
    return tree.map_structure(lambda y: values[id(y)], outputs)


def mask_rank(x: keras.KerasTensor) -> int:
    return len(getattr(get_mask(x), "shape", ()))


def as_mask_input(x: keras.KerasTensor) -> keras.KerasTensor:
    """Notes that a symbol's values are its own mask, as those of a `padding_mask` input are."""
    set_tensor_attr(x, "_varlen_is_mask", True)
    return x


def is_mask_input(x: keras.KerasTensor) -> bool:
    return bool(get_tensor_attr(x, "_varlen_is_mask"))


def history(x: keras.KerasTensor, follows: Callable[[Any], bool] = lambda _: True) -> list[Node]:
    """The calls that made a symbol, in order, going back only through inputs that it `follows`."""
    found: dict[int, Node] = {}
    pending = [x]
    while pending:
        if (call := call_that_made(pending[-1])) is None:
            found.setdefault(id(pending.pop()), _INPUT)
            continue
        node = Node(*call).without_attached_masks()
        if earlier := [y for y in node.inputs if id(y) not in found and follows(y)]:
            pending += earlier
        else:
            found.setdefault(id(pending.pop()), node)
    distinct = {id(node.outputs): node for node in found.values() if node is not _INPUT}
    return list(distinct.values())


def inputs_of(nodes: Sequence[Node]) -> list[keras.KerasTensor]:
    """The distinct symbols that these calls take and do not make."""
    made = {id(y) for node in nodes for y in symbols(node.outputs)}
    return list({id(x): x for node in nodes for x in node.inputs if id(x) not in made}.values())


def specs_of(inputs: Sequence[keras.KerasTensor]) -> list[Spec]:
    """A symbol without a mask has steps too, on an axis that is as wide as a masked one's."""
    masked = [x for x in inputs if mask_rank(x) > 1]

    def spec(x: keras.KerasTensor) -> Spec:
        if mask_rank(x) > 1:
            return Spec.of(x, get_mask(x))._replace(is_mask=is_mask_input(x))
        is_beside = any(
            x.shape[1:2] == m.shape[1:2] != (1,)
            and (m.shape[1] is None or x.ndim >= max(m.ndim, 3))
            for m in masked
        )
        axes = [0 if size is None else None for size in x.shape[1:]]
        axes[:1] = [0] if is_beside else axes[:1]
        if is_beside and any(mask_rank(m) > 2 and x.shape[2:3] == m.shape[2:3] for m in masked):
            axes[1] = 1
        while axes and axes[-1] is None:
            axes.pop()
        is_weight = x.shape[:1] != (None,) and any(m.shape[0] is None for m in masked)
        has_rows = x.shape[:1] != (1,) and not is_weight
        return Spec.of(x, None)._replace(axes=tuple(axes), has_rows=has_rows)

    return list(map(spec, inputs))


def call_of(nodes: Sequence[Node], outputs: Nest, specs: Sequence[Spec] | None = None) -> Call:
    """These calls as a function of `inputs_of(nodes)`, which gives the values of `outputs`."""
    inputs = inputs_of(nodes)
    # The layers inherit the reader's `training`.
    calls = [
        node._replace(kwargs={k: v for k, v in node.kwargs.items() if k != "training"})
        for node in nodes
    ]

    def function(tensors: list[Tensor], _: bool) -> Nest:
        return replay(calls, bind(inputs, tensors), outputs)

    given = tree.flatten([(node.args, node.kwargs) for node in nodes])
    held = [x for x in given if isinstance(x, keras.Variable)]
    owners = [node.operation for node in nodes]
    return Call(function, specs_of(inputs) if specs is None else specs, owners, held)


def node_of(operation: Any, args: Any, kwargs: dict[str, Any]) -> Node:
    """A call that has not been made. One symbol stands for all its outputs."""
    return Node(operation, args, kwargs, keras.KerasTensor(()))
