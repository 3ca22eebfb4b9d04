"""A request's step as a pure function of flat tensors, in which rows can be regrouped."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor, Tensors
from keras_varlen._core import pure
from keras_varlen._core.values import is_float
from keras_varlen._engine.recurrent.fused.slots import Operands
from keras_varlen._engine.recurrent.request import Request
from keras_varlen._keras import DropoutRNNCell, get_mask, set_mask, sublayers
from keras_varlen._keras.subclassing import dropout_attributes


class PureStep:
    """A request's step as a function of `Operands`. It keeps none of the request's tensors."""

    def __init__(self, request: Request) -> None:
        self._step_with, inputs, state = request.step_with, request.inputs, request.state
        self._structures = tree.map_structure(lambda _: 0, (inputs, state, request.constants))
        self._has_constants = request.constants is not None
        self._x_shapes = [tuple(x.shape[2:]) for x in tree.flatten(inputs)]
        self._state_shapes = [tuple(s.shape[1:]) for s in tree.flatten(state)]
        constants = tree.flatten(request.constants) if self._has_constants else []
        self._masked = [index for index, c in enumerate(constants) if get_mask(c) is not None]
        self._dropout = [place for place, _ in _dropout_masks(request.root)]
        own = set(map(id, request.cell.variables))
        root = request.root or request.cell
        self.variables = [v for v in root.variables if id(v) in own or pure.is_seed(v)]
        self.constant_count = len(constants)

    @property
    def knows_sizes(self) -> bool:
        return all(
            isinstance(n, int) for shape in self._x_shapes + self._state_shapes for n in shape
        )

    def operands(self, request: Request) -> Operands:
        def flat(x: Tensor, shape: tuple[int, ...]) -> Tensor:
            return ops.reshape(x, (*ops.shape(x)[: len(x.shape) - len(shape)], math.prod(shape)))

        constants = tree.flatten(request.constants) if self._has_constants else []
        masks = [get_mask(constants[index]) for index in self._masked]
        dropout = [mask for _, drawn in _dropout_masks(request.root) for mask in drawn]
        return Operands(
            tuple(map(flat, tree.flatten(request.inputs), self._x_shapes)),
            tuple(map(flat, tree.flatten(request.state), self._state_shapes)),
            (*constants, *masks, *dropout),
            tuple(map(native.read, self.variables)),
        )

    def differentiable(self, operands: Operands) -> Operands:
        """The indices, within each part of `operands`, of the tensors that have a gradient."""
        x, state, rows, variables = (
            tuple(index for index, each in enumerate(part) if is_float(each.dtype))
            for part in operands
        )
        rows = tuple(index for index in rows if index < self.constant_count)
        return Operands(x, state, rows, tuple(i for i in variables if self.variables[i].trainable))

    def __call__(
        self, operands: Operands, turn: Tensor | int
    ) -> tuple[Tensors, Tensors, pure.Effects]:
        """The flattened outputs, the next state, and what else the step did."""
        count, rows = ops.shape(operands.x[0])[0], iter(operands.rows)

        def restore(structure: Nest, flat: Tensors, shapes: list[tuple[int, ...]]) -> Nest:
            pairs = zip(flat, shapes, strict=True)
            return tree.pack_sequence_as(structure, [ops.reshape(x, (count, *s)) for x, s in pairs])

        def flatten(y: Tensor) -> Tensor:
            return ops.reshape(y, (count, math.prod(ops.shape(y)[1:])))

        inputs = restore(self._structures[0], operands.x, self._x_shapes)
        state = restore(self._structures[1], operands.state, self._state_shapes)
        flat = [next(rows) for _ in range(self.constant_count)]
        for index in self._masked:
            set_mask(flat[index], next(rows))
        constants = (
            tree.pack_sequence_as(self._structures[2], flat) if self._has_constants else None
        )

        def step() -> Nest:
            with _using(self._dropout, rows):
                return self._step_with(constants)(inputs, state)

        results, effects = pure.call(step, self.variables, operands.variables, turn)
        outputs, state = (tuple(map(flatten, tree.flatten(part))) for part in results)
        return outputs, state, effects


class _Place(NamedTuple):
    """An attribute in which a cell keeps the dropout masks of one sequence."""

    layer: keras.Layer
    name: str
    pack: Callable[[Iterator[Tensor]], Any]  # Makes its value from the next few masks


def _dropout_masks(root: keras.Layer) -> Iterator[tuple[_Place, list[Tensor]]]:
    for layer in (each for each in sublayers(root) if isinstance(each, DropoutRNNCell)):
        for name in dropout_attributes():
            value = vars(layer).get(name)
            drawn = list(value.masks.values()) if hasattr(value, "masks") else tree.flatten(value)
            yield _Place(layer, name, _packer(value)), [] if value is None else drawn


def _packer(value: Any) -> Callable[[Iterator[Tensor]], Any]:
    if hasattr(value, "masks"):  # The record of one of our own cells
        blank, keys = copy.copy(value), list(value.masks)

        def pack(masks: Iterator[Tensor]) -> Any:
            blank.masks = {key: next(masks) for key in keys}
            return blank

        return pack
    if tree.is_nested(value):
        count = len(value)
        return lambda masks: [next(masks) for _ in range(count)]
    return next if value is not None else lambda _: None


@contextlib.contextmanager
def _using(places: list[_Place], masks: Iterator[Tensor]) -> Iterator[None]:
    before = [vars(place.layer).get(place.name) for place in places]
    try:
        for layer, name, pack in places:
            vars(layer)[name] = pack(masks)
        yield
    finally:
        for (layer, name, _), value in zip(places, before, strict=True):
            vars(layer)[name] = value
