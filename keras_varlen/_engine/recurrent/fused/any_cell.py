"""Any cell on the fused engine, if its step is pure and treats each row on its own."""

import copy
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native, target, xla
from keras_varlen._backend.interface import Factors
from keras_varlen._backend.types import Function, Nest, Pair, Tensor
from keras_varlen._core import pure
from keras_varlen._core.values import dtype_of, is_float
from keras_varlen._engine.pieces import sized
from keras_varlen._engine.recurrent import loop, segments
from keras_varlen._engine.recurrent.fused.any_kernels import AnyKernels
from keras_varlen._engine.recurrent.fused.recurrence import BatchSteps, Layout, Operands
from keras_varlen._engine.recurrent.protocol import Step
from keras_varlen._engine.recurrent.request import Request
from keras_varlen._keras import (
    DropoutRNNCell,
    call_context_training,
    get_mask,
    session_cache,
    set_mask,
    sublayers,
)
from keras_varlen._keras.subclassing import dropout_attributes
from keras_varlen._reading import Call, Spec, read

_ROWS, _UNKNOWN_SIZE = 3, 5  # The sizes with which a step is traced, to examine it


def obstacle(request: Request) -> str | None:
    if target.runtime() is not None:
        return "an artefact compiles only Keras' three cells"
    if request.engine == "auto" and not request.is_traced:
        return "in an eager call, only Keras' three cells are worth compiling"
    if request.engine == "auto" and xla.may_shard():
        return "its gradient would gather the rows of all devices"
    found = request.notes[__name__] = _examine(_with_resets_in_step(request))
    return found if isinstance(found, str) else None


def run(request: Request, layout: Layout, batch: BatchSteps) -> Pair:
    request, traced, operands, seeds = request.notes.pop(__name__)

    def on_the_loop(operands: Operands, batch: BatchSteps, _: Nest) -> Pair:
        """What the kernels compute, with derivatives of any order."""
        x, state, rows, variables = operands

        def step_with(rows: Nest) -> Step:
            return lambda x, state: traced.step(Operands(x, state, rows, variables), 0)[:2]

        flat = replace(request, inputs=x, state=state, constants=rows, step_with=step_with)
        mirror = next(iter(batch.mirrors), None)
        return loop.run(replace(flat, mask=batch.mask, mirror=mirror, sequences=True, root=None))

    def as_outputs(y: Tensor, example: Tensor) -> Tensor:
        return ops.reshape(y, (*ops.shape(request.mask), *ops.shape(example)[1:]))

    def as_state(new: Tensor, old: Tensor) -> Tensor:
        return ops.reshape(new, ops.shape(old))

    examples, start = tree.flatten(request.example), tree.flatten(request.state)
    like = tuple(sized(math.prod(ops.shape(y)[1:]), y.dtype) for y in examples)
    outputs, state = _kernels(traced, layout)(operands, batch, like, None if seeds else on_the_loop)
    pure.advance(seeds)
    outputs = tree.pack_sequence_as(request.example, list(map(as_outputs, outputs, examples)))
    if not request.sequences:
        outputs = loop.last_output(outputs, request.mask, request.reverse, request.mirror)
    return outputs, tree.pack_sequence_as(request.state, list(map(as_state, state, start)))


def _with_resets_in_step(request: Request) -> Request:
    """The same request, whose step takes the flags as an input and the fresh state as constants."""
    if request.resets is None:
        return request
    step_with = request.step_with  # The step outlives the request.

    def restarting(constants: Pair) -> Step:
        step, fresh = step_with(constants[0]), constants[1]
        return lambda x, state: step(x[0], segments.restart(x[1], fresh, state))

    inputs, constants = (request.inputs, request.resets), (request.constants, request.fresh)
    return replace(request, inputs=inputs, constants=constants, step_with=restarting, resets=None)


class PureStep:
    """A request's step as a function of `Operands`. It keeps none of the request's tensors."""

    def __init__(self, request: Request) -> None:
        given = request.inputs, request.state, request.constants
        inputs, state, constants = map(tree.flatten, given)
        self._step_with, self._structure = request.step_with, tree.map_structure(lambda _: 0, given)
        self.shapes = [tuple(x.shape[2:]) for x in inputs] + [tuple(s.shape[1:]) for s in state]
        self._is_masked = [get_mask(c) is not None for c in constants]
        self._dropout = [  # Where cells keep the masks of one sequence, and in what form
            (vars(layer), name, _map_dropout(lambda _: 0, vars(layer).get(name)))
            for layer in sublayers(request.root)
            if isinstance(layer, DropoutRNNCell)
            for name in dropout_attributes()
        ]
        own, root = set(map(id, request.cell.variables)), request.root or request.cell
        self.variables = [v for v in root.variables if id(v) in own or pure.is_seed(v)]

    def operands(self, request: Request) -> Operands:
        constants = tree.flatten(request.constants)
        rows = [*constants, *(mask for mask in map(get_mask, constants) if mask is not None)]
        for attributes, name, _ in self._dropout:
            _map_dropout(rows.append, attributes.get(name))
        x = tuple(_flattened(x, 2) for x in tree.flatten(request.inputs))
        state = tuple(_flattened(s, 1) for s in tree.flatten(request.state))
        return Operands(x, state, tuple(rows), tuple(map(native.read, self.variables)))

    def differentiable(self, operands: Operands) -> Operands:
        """The indices, within each part of `operands`, of the tensors that have a gradient."""
        parts = operands._replace(rows=operands.rows[: len(self._is_masked)])
        *given, variables = (tuple(i for i, x in enumerate(p) if is_float(x.dtype)) for p in parts)
        return Operands._make((*given, tuple(i for i in variables if self.variables[i].trainable)))

    def __call__(self, operands: Operands, turn: Tensor | int) -> tuple[Nest, Nest, pure.Effects]:
        """The flattened outputs, the next state, and what else the step did."""
        count, rows = ops.shape(operands.x[0])[0], iter(operands.rows)
        pairs = zip((*operands.x, *operands.state), self.shapes, strict=True)
        flat = [ops.reshape(x, (count, *shape)) for x, shape in pairs]
        flat_constants = [next(rows) for _ in self._is_masked]
        for constant in itertools.compress(flat_constants, self._is_masked):
            set_mask(constant, next(rows))
        inputs, state, constants = tree.pack_sequence_as(self._structure, flat + flat_constants)

        def step() -> Pair:
            before = [attributes.get(name) for attributes, name, _ in self._dropout]
            try:
                for attributes, name, form in self._dropout:
                    attributes[name] = _map_dropout(lambda _: next(rows), form)
                return self._step_with(constants)(inputs, state)
            finally:
                for (attributes, name, _), value in zip(self._dropout, before, strict=True):
                    attributes[name] = value

        def flatten(y: Tensor) -> Tensor:
            return ops.reshape(y, (count, math.prod(ops.shape(y)[1:])))

        results, effects = pure.call(step, self.variables, operands.variables, turn)
        outputs, state = (tuple(map(flatten, tree.flatten(part))) for part in results)
        return outputs, state, effects


def _flattened(x: Tensor, kept: int) -> Tensor:
    return ops.reshape(x, (*ops.shape(x)[:kept], math.prod(x.shape[kept:])))


def _map_dropout(function: Function, kept: Any) -> Any:
    """A copy of what a cell keeps for one sequence, with `function` applied to each mask."""
    if hasattr(kept, "masks"):  # The record of one of our own cells
        kept = copy.copy(kept)
        kept.masks = {key: function(mask) for key, mask in kept.masks.items()}
        return kept
    if tree.is_nested(kept):
        return list(map(function, kept))
    return None if kept is None else function(kept)


@dataclass(frozen=True)
class _TracedStep:
    """The key of a cell's kernels. It holds the step's program, so a changed attribute shows."""

    cell: int  # The cached step keeps the cell alive, and so its `id` unique.
    program: bytes
    floats: Operands
    is_noisy: bool
    products: tuple[Factors, ...]  # Of an input and a variable
    step: PureStep = field(compare=False)
    specs: Operands = field(compare=False)


def _examine(request: Request) -> tuple[Request, _TracedStep, Operands, list[Any]] | str:
    """What `run` needs, with the seeds that a step draws from, or else why it cannot run."""
    outputs, state = map(tree.flatten, (request.example, request.state))  # This draws the dropout.
    if not any(is_float(s.dtype) for s in state):
        return "it has no state of floats"
    if any(dtype_of(y) in ("bool", "string") for y in outputs):
        return "it has an output that is not a number"
    if any(dtype_of(x) == "string" for x in (*tree.flatten(request.inputs), *state)):
        return "XLA has no strings"
    step, is_auto, seen = PureStep(request), request.engine == "auto", []
    if not all(isinstance(n, int) for shape in step.shapes for n in shape):
        return "the shape of its input or its state is not fixed"
    operands = step.operands(request)
    if is_auto and any(n is None for x in operands.rows for n in x.shape[1:]):
        return "its constants or its memory have no fixed shape, and each new one would compile"

    def noting_effects(operands: Operands) -> Pair:
        outputs, state, effects = step(operands, 0)
        seen.append(effects)
        return outputs, state

    specs = _specs(operands)
    try:
        outline = xla.outline(noting_effects, specs)
    except Exception as error:  # A user's `call` may raise anything, and the loop will say so.
        return f"its step does not run on {_ROWS} rows of its own ({type(error).__name__})"
    if (effects := seen[0]).updated:
        return f"it updates {effects.updated[0]} at each step"
    if effects.losses:
        return "it adds a loss at each step"
    if outline.captures or effects.borrowed:
        return "it reads a tensor that is not an input, a state, a constant or its own variable"
    if outline.has_effects:
        return "it has an operation with a side effect, such as an assertion"
    if is_auto and outline.convolves:
        return "XLA's convolutions are slow inside a loop"
    inputs, others = len(specs.x), len(tree.flatten(specs[:3]))
    products = tuple({(x, w) for x, w in outline.products if x < inputs and w >= others})
    floats, is_noisy = step.differentiable(operands), bool(effects.seeds)
    traced = _TracedStep(id(request.cell), outline.program, floats, is_noisy, products, step, specs)
    return _mixing(traced) or (request, traced, operands, effects.seeds)


def _specs(operands: Operands) -> Operands:
    """`KerasTensor`s for the operands of one step on a few rows."""

    def spec(x: Tensor, lead: int) -> keras.KerasTensor:
        sizes = [n if isinstance(n, int) else _UNKNOWN_SIZE for n in x.shape[lead:]]
        return keras.KerasTensor([_ROWS] * min(lead, 1) + sizes, dtype_of(x))

    pairs = zip(operands, (2, 1, 1, 0), strict=True)
    return Operands(*(tuple(spec(x, lead) for x in part) for part, lead in pairs))


@session_cache(64)
def _mixing(traced: _TracedStep) -> str | None:
    """Reads a step along its rows, and says why they cannot be regrouped, if they cannot."""
    step, specs = traced.step, traced.specs[:3]

    def function(tensors: list[Tensor], _: bool) -> Nest:
        x, state, rows = tree.pack_sequence_as(specs, tensors)
        return step(Operands(x, state, rows, tuple(map(native.read, step.variables))), 0)[:2]

    call = Call(function, [Spec.of(x, None) for x in tree.flatten(specs)], held=step.variables)
    found = read(call, training=[bool(call_context_training())], steps=False)
    if found.problem or found.is_declared:
        return f"its result for a row may depend on the other rows: {found.finding}"
    return None


@session_cache(64)
def _kernels(traced: _TracedStep, layout: Layout) -> AnyKernels:
    return AnyKernels(traced.step, traced.floats, traced.is_noisy, layout, traced.products)
