"""Decides whether a request's step can take the fused schedule, and runs it there."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from keras import ops, tree

from keras_varlen._backend import target, xla
from keras_varlen._backend.interface import Factors
from keras_varlen._backend.types import Nest
from keras_varlen._core import pure
from keras_varlen._core.values import dtype_of, is_float, replaced
from keras_varlen._engine.pieces import sized
from keras_varlen._engine.recurrent import loop, segments
from keras_varlen._engine.recurrent.fused import placement
from keras_varlen._engine.recurrent.fused.any_cell import probe
from keras_varlen._engine.recurrent.fused.any_cell.step import PureStep
from keras_varlen._engine.recurrent.fused.any_kernels import Kernels
from keras_varlen._engine.recurrent.fused.recurrence import Fixed, Layout
from keras_varlen._engine.recurrent.fused.slots import Operands
from keras_varlen._engine.recurrent.protocol import Step
from keras_varlen._engine.recurrent.request import Request
from keras_varlen._keras import session_cache


class _Ready(NamedTuple):
    kernels: Kernels
    operands: Operands
    seeds: list[Any]
    request: Request  # With its resets inside the step


def obstacle(request: Request) -> str | None:
    found = request.notes[__name__] = _caution(request) or _examine(_with_resets_in_step(request))
    return found if isinstance(found, str) else None


def run(request: Request) -> tuple[Nest, Nest]:
    kernels, operands, seeds, request = request.notes.pop(__name__)
    examples, (batch, time) = tree.flatten(request.example), ops.shape(request.mask)
    like = tuple(sized(math.prod(ops.shape(y)[1:]), y.dtype) for y in examples)
    reference = None if kernels.is_noisy else _on_the_loop(kernels, request)
    outputs, state = kernels(Fixed(operands, placement.batch_of(request), like), reference)
    pure.advance(seeds)

    pairs = zip(outputs, examples, strict=True)
    outputs = [ops.reshape(y, (batch, time, *ops.shape(example)[1:])) for y, example in pairs]
    outputs = tree.pack_sequence_as(request.example, outputs)
    pairs = zip(state, tree.flatten(request.state), strict=True)
    state = tree.pack_sequence_as(
        request.state, [ops.reshape(s, ops.shape(old)) for s, old in pairs]
    )
    if not request.sequences:
        outputs = loop.last_output(outputs, request.mask, request.reverse, request.mirror)
    return outputs, state


def _caution(request: Request) -> str | None:
    """Why `"auto"` does not compile this cell, although `engine="fused"` might."""
    if target.runtime() is not None:
        return "an artefact compiles only Keras' three cells"
    if request.engine != "auto":
        return None
    if not request.is_traced:
        return "in an eager call, only Keras' three cells are worth compiling"
    if xla.may_shard():
        return "its gradient would gather the rows of all devices"
    return None


def _with_resets_in_step(request: Request) -> Request:
    """The same request, whose step takes the flags as an input and the fresh state as constants."""
    if request.resets is None:
        return request
    step_with, count = request.step_with, len(request.fresh)  # The step outlives the request.

    def restarting(values: Nest) -> Step:
        given, fresh = values if values else ([], dict[int, Nest]())
        step, flat = step_with(given[0] if given else None), [fresh.get(i) for i in range(count)]
        return lambda x, state: step(x[0], segments.restart(x[1], flat, state))

    given = [] if request.constants is None else [request.constants]
    fresh = {index: s for index, s in enumerate(request.fresh) if s is not None}
    return replace(
        request,
        inputs=(request.inputs, request.resets),
        constants=(given, fresh) if given or fresh else None,
        step_with=restarting,
        resets=None,
    )


def _examine(request: Request) -> _Ready | str:
    results = tree.flatten((request.example, request.state))  # The example draws the dropout masks.
    if not any(is_float(s.dtype) for s in tree.flatten(request.state)):
        return "it has no state of floats"
    if any(dtype_of(x) in ("bool", "string") for x in tree.flatten(request.example)):
        return "it has an output that is not a number"
    if any(dtype_of(x) == "string" for x in (*tree.flatten(request.inputs), *results)):
        return "XLA has no strings"
    if not (step := PureStep(request)).knows_sizes:
        return "the shape of its input or its state is not fixed"
    operands = step.operands(request)
    sizes = [n for x in operands.rows for n in x.shape[1:]]
    if request.engine == "auto" and None in sizes:
        return "its constants or its memory have no fixed shape, and each new one would compile"
    specs = probe.specs_of(operands)
    if isinstance(examined := probe.examine(step, specs), str):
        return examined
    if request.engine == "auto" and examined.trace.convolves:
        return "XLA's convolutions are slow inside a loop"
    floats, seeds = step.differentiable(operands), examined.effects.seeds
    inputs, others = len(specs.x), len(tree.flatten(specs[:3]))
    products = tuple({(x, w) for x, w in examined.trace.products if x < inputs and w >= others})
    key = _Key(id(request.cell), examined.trace.program, floats, step, specs, bool(seeds), products)
    return _refusal(key) or _Ready(
        _kernels(key, placement.layout_for(request.mask)), operands, seeds, request
    )


@dataclass(frozen=True)
class _Key:
    """Identifies a cell's compiled kernels.

    The key holds the step's traced program, so a change to an attribute of the cell is noticed.
    """

    cell: int  # The cached step keeps the cell alive, and so its `id` unique.
    program: bytes
    floats: Operands
    step: PureStep = field(compare=False)
    specs: Operands = field(compare=False)
    is_noisy: bool
    products: tuple[Factors, ...]


@session_cache(64)
def _refusal(key: _Key) -> str | None:
    return probe.mixing(key.step, key.specs)


@session_cache(64)
def _kernels(key: _Key, layout: Layout) -> Kernels:
    return Kernels(key.step, key.floats, key.is_noisy, layout, key.products)


def _on_the_loop(kernels: Kernels, request: Request) -> Any:
    """What the passes compute, but on the loop engine, which has derivatives of any order."""

    def function(floats: Operands, fixed: Fixed) -> Nest:
        x, state, rows, variables = map(replaced, fixed.operands, kernels.floats, floats)

        def step_with(rows: Nest) -> Any:
            return lambda x, state: kernels.step(Operands(x, state, rows or (), variables), 0)[:2]

        changes = {"inputs": x, "state": state, "constants": rows or None, "mask": fixed.batch.mask}
        changes["mirror"] = next(iter(fixed.batch.mirrors), None)
        return loop.run(replace(request, **changes, step_with=step_with, sequences=True, root=None))

    return function
