"""Finds out whether a cell's step may run on regrouped rows, inside XLA."""

from typing import NamedTuple

import keras
from keras import tree

from keras_varlen._backend import native, xla
from keras_varlen._backend.interface import Outline
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import pure
from keras_varlen._core.values import dtype_of
from keras_varlen._engine.recurrent.fused.any_cell.step import PureStep
from keras_varlen._engine.recurrent.fused.slots import Operands
from keras_varlen._keras import call_context_training
from keras_varlen._reading import Call, Spec, read

_ROWS, _UNKNOWN_SIZE = 3, 5


def specs_of(operands: Operands) -> Operands:
    """`KerasTensor`s for the operands of one step on a few rows."""

    def spec(x: Tensor, lead: int) -> keras.KerasTensor:
        sizes = [n if isinstance(n, int) else _UNKNOWN_SIZE for n in x.shape[lead:]]
        return keras.KerasTensor([_ROWS] * min(lead, 1) + sizes, dtype_of(x))

    pairs = zip(operands, (2, 1, 1, 0), strict=True)
    return Operands(*(tuple(spec(x, lead) for x in part) for part, lead in pairs))


class Examined(NamedTuple):
    trace: Outline
    effects: pure.Effects


def examine(step: PureStep, specs: Operands) -> Examined | str:
    """Traces a step, or says why its trace rules it out."""
    seen = []

    def run(operands: Operands) -> Nest:
        outputs, state, effects = step(operands, 0)
        seen.append(effects)
        return outputs, state

    try:
        trace = xla.outline(run, specs)
    except Exception as error:  # A user's `call` may raise anything, and the loop will say so.
        return f"its step does not run on {_ROWS} rows of its own ({type(error).__name__})"
    if seen[0].updated:
        return f"it updates {seen[0].updated[0]} at each step"
    if seen[0].losses:
        return "it adds a loss at each step"
    if trace.captures or seen[0].borrowed:
        return "it reads a tensor that is not an input, a state, a constant or its own variable"
    if trace.has_effects:
        return "it has an operation with a side effect, such as an assertion"
    return Examined(trace, seen[0])


def mixing(step: PureStep, specs: Operands) -> str | None:
    """Reads a step along its rows, and says why they cannot be regrouped, if they cannot."""

    def function(tensors: list[Tensor], _: bool) -> Nest:
        x, state, rows = tree.pack_sequence_as(specs[:3], tensors)
        return step(Operands(x, state, rows, tuple(map(native.read, step.variables))), 0)[:2]

    call = Call(function, [Spec.of(x, None) for x in tree.flatten(specs[:3])], held=step.variables)
    found = read(call, training=[bool(call_context_training())], steps=False)
    if found.problem or found.is_declared:
        return f"its result for a row may depend on the other rows: {found.finding}"
    return None
