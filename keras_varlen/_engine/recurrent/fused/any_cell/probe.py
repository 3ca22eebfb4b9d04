"""Finds out whether a cell's step may run on regrouped rows, inside XLA."""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import xla
from keras_varlen._backend.protocols import Trace
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import pure
from keras_varlen._core.values import allowing_for_rounding, dtype_of, host, is_float, to_tensor
from keras_varlen._engine.recurrent.fused.any_cell.step import PureStep
from keras_varlen._engine.recurrent.fused.slots import Operands

_ROWS, _UNKNOWN_SIZE = 3, 5


def specs_of(operands: Operands) -> Operands:
    """`KerasTensor`s for the operands of one step on a few rows."""

    def spec(x: Tensor, lead: int) -> keras.KerasTensor:
        sizes = [n if isinstance(n, int) else _UNKNOWN_SIZE for n in x.shape[lead:]]
        return keras.KerasTensor([_ROWS] * min(lead, 1) + sizes, dtype_of(x))

    pairs = zip(operands, (2, 1, 1, 0), strict=True)
    return Operands(*(tuple(spec(x, lead) for x in part) for part, lead in pairs))


class Examined(NamedTuple):
    trace: Trace
    effects: pure.Effects


def examine(step: PureStep, specs: Operands) -> Examined | str:
    """Traces a step, or says why its trace rules it out."""
    seen = []

    def run(operands: Operands) -> Nest:
        outputs, state, effects = step(operands, 0)
        seen.append(effects)
        return outputs, state

    try:
        trace = xla.trace(run, specs)
    except Exception as error:  # A user's `call` may raise anything, and the loop will say so.
        return f"its step does not run on {_ROWS} rows of its own ({type(error).__name__})"
    if seen[0].updated:
        return f"it updates {seen[0].updated[0]} at each step"
    if seen[0].adds_losses:
        return "it adds a loss at each step"
    if trace.captures or seen[0].borrowed:
        return "it reads a tensor that is not an input, a state, a constant or its own variable"
    if trace.has_effects:
        return "it has an operation with a side effect, such as an assertion"
    return Examined(trace, seen[0])


def measure(step: PureStep, specs: Operands, is_noisy: bool) -> str | None:
    """Runs the compiled step on random values. Says why if it fails or its rows interact."""
    rng = np.random.default_rng(0)
    weights = {id(v): w for v, w in pure.random_values(step.variables)}

    def draw(spec: keras.KerasTensor, low: float = 0.1) -> Tensor:
        if is_float(spec.dtype):
            return ops.cast(
                to_tensor(rng.uniform(low, 1, spec.shape).astype("float32")), spec.dtype
            )
        return to_tensor((rng.random(spec.shape) < 0.8).astype(spec.dtype))

    def experiment(given: Operands, other: Operands) -> Nest:
        """Row 0's results in a batch, beside other rows, and alone.

        A noisy step does not run alone, because its noise depends on the shape of the batch.
        """

        def first_row(operands: Operands) -> list[Tensor]:
            return [ops.cast(y[:1], "float32") for y in tree.flatten(step(operands, 0)[:2])]

        def each_row(change: Nest) -> Operands:
            return Operands._make(
                (*tree.map_structure(change, given[:3], other[:3]), given.variables)
            )

        beside = each_row(
            lambda a, b: ops.concatenate([a[:1], b[1:] * 3 if is_float(b.dtype) else b[1:]])
        )
        alone = given if is_noisy else each_row(lambda a, _: a[:1])
        return first_row(given), first_row(beside), first_row(alone)

    def run() -> Nest:
        variables = tuple(
            to_tensor(weights[id(v)]) if id(v) in weights else draw(spec)
            for v, spec in zip(step.variables, specs.variables, strict=True)
        )
        batches = [
            Operands._make((*tree.map_structure(draw, specs[:3]), variables)) for _ in range(2)
        ]
        return tree.map_structure(host, xla.jit(experiment)(*batches))

    if (results := pure.isolated(run)) is None:
        return "XLA cannot run its step"
    if not all(np.isfinite(y).all() for y in results[0]):
        return "it gives no finite result on made-up values, so its rows may interact"
    dtypes = [spec.dtype for spec in tree.flatten(specs)]
    limits = 0.0, allowing_for_rounding(1e-4, dtypes, 3e-2)  # Equal shapes round alike.
    for others, limit in zip(results[1:], limits, strict=True):
        if not all(
            np.allclose(a, b, limit + 1e-6, limit + 1e-6)
            for a, b in zip(results[0], others, strict=True)
        ):
            return "its result for a row depends on the other rows"
    return None
