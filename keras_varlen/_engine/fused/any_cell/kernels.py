"""The compiled kernels for any cell, each of which serves one chunk."""

from collections.abc import Callable, Sequence

from keras import ops

from keras_varlen._backend import xla
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.sums import add_to
from keras_varlen._core.values import is_float, pick, replaced
from keras_varlen._engine.fused.any_cell.step import Operands, PureStep
from keras_varlen._engine.fused.equations import Tensors
from keras_varlen._engine.fused.stepping import Chunk, Slots, run_steps


def _specs(tensors: Sequence[Tensor]) -> list[Nest]:
    return [(ops.shape(x)[1], x.dtype) for x in tensors]


class Kernels:
    """The compiled functions that run one chunk of a cell's steps, forward and backward.

    In their `operands`, `x` has an entry for each slot of the chunk, and `rows` has one for
    each row of the state table. `state` is that table in the forward kernels, and the saved
    states of the slots in the others.

    Args:
        step: The cell's step, as a pure function.
        floats: The indices of the operands that have a gradient.
        is_noisy: Whether a step draws random numbers, which no call on all slots could repeat.
    """

    def __init__(self, step: PureStep, floats: Operands, is_noisy: bool) -> None:
        self.step, self.floats, self.is_noisy = step, floats, is_noisy
        self.infer = self._compiled("infer", lambda *args: self._forward(False, *args))
        self.forward = self._compiled("forward", lambda *args: self._forward(True, *args))
        self.backward = self._compiled("backward", lambda *args: self._backward(*args))
        self.gradients = self._compiled("gradients", lambda *args: self._gradients(*args))

    @staticmethod
    def _compiled(name: str, kernel: Callable[..., Nest]) -> Callable[..., Nest]:
        kernel.__name__ = kernel.__qualname__ = f"fused_any_{name}"
        return xla.jit(kernel)

    def _forward(
        self, saves: bool, operands: Operands, chunk: Chunk, like: Tensors
    ) -> tuple[Tensors, Tensors, Tensors]:
        """The new table, and the slots' outputs and previous states. `like` has their sizes."""

        def step(lanes: Slots, x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
            given = Operands(x, state, tuple(map(lanes.read, operands.rows)), operands.variables)
            outputs, new_state, _ = self.step(given, lanes.steps_left)
            return new_state, (*map(lanes.or_zero, outputs), *(state if saves else ()))

        specs = _specs([*like, *(operands.state if saves else ())])
        table, written, _ = run_steps(step, chunk, operands.x, operands.state, specs)
        return table, written[: len(like)], written[len(like) :]

    def _backward(
        self,
        operands: Operands,
        chunk: Chunk,
        d_outputs: Tensors,
        d_table: Tensors,
        totals: Tensors,
    ) -> tuple[Tensors, Tensors, Tensors]:
        """Steps back through a chunk.

        Returns the gradient of the table before the chunk, the gradient of each slot's new
        state, and `totals` unchanged. For a noisy cell, the last two are instead the gradients
        of the inputs and the updated totals.
        """

        def quiet(lanes: Slots, inputs: Nest, d_new: Tensors) -> tuple[Tensors, Tensors]:
            x, state, d_outputs = inputs
            wanted = Operands((), self.floats.state, (), ())
            found = self._vjp(operands._replace(x=x, state=state), lanes, wanted, d_outputs, d_new)
            return found.state, tuple(map(lanes.or_zero, d_new))

        def noisy(lanes: Slots, inputs: Nest, d_new: Tensors) -> tuple[Tensors, Tensors, Tensors]:
            x, state, d_outputs = inputs
            found = self._all_gradients(
                operands._replace(x=x, state=state), lanes, d_outputs, d_new
            )
            return found.state, found.x, (*found.rows, *found.variables)

        inputs = operands.x, operands.state, d_outputs
        if self.is_noisy:
            specs = _specs(pick(operands.x, self.floats.x))
            return run_steps(noisy, chunk, inputs, d_table, specs, reverse=True, totals=totals)
        return *run_steps(quiet, chunk, inputs, d_table, _specs(d_table), reverse=True)[:2], totals

    def _gradients(
        self, operands: Operands, row: Tensor, d_outputs: Tensors, d_new: Tensors, totals: Tensors
    ) -> tuple[Tensors, Tensors]:
        """From one call on all slots, the inputs' gradients and the new totals."""
        found = self._all_gradients(operands, Slots(row, steps_left=0), d_outputs, d_new)
        return found.x, add_to(totals, (*found.rows, *found.variables))

    def _all_gradients(
        self, operands: Operands, slots: Slots, d_outputs: Tensors, d_new: Tensors
    ) -> Operands:
        # Idle slots copy a busy one, lest a value that the cell cannot take give `0 * NaN`.
        own = ops.arange(ops.shape(slots.row)[0], dtype="int32")
        source = ops.where(slots.row >= 0, own, ops.cast(ops.argmax(slots.row), "int32"))
        x, state = (tuple(xla.take_rows(t, source) for t in part) for part in operands[:2])
        copies = Slots(xla.take_rows(slots.row, source), steps_left=slots.steps_left)
        cotangents = (tuple(map(slots.or_zero, part)) for part in (d_outputs, d_new))
        found = self._vjp(operands._replace(x=x, state=state), copies, self.floats, *cotangents)
        return found._replace(x=tuple(map(slots.or_zero, found.x)))

    def _vjp(
        self, operands: Operands, slots: Slots, wanted: Operands, d_outputs: Tensors, d_new: Tensors
    ) -> Operands:
        """The gradients of the operands whose indices are `wanted`."""

        def float_results(*chosen: Tensors) -> tuple[Tensors, Tensors]:
            given = Operands(*map(replaced, operands, wanted, chosen))
            given = given._replace(rows=tuple(map(slots.read, given.rows)))
            outputs, state, _ = self.step(given, slots.steps_left)
            return tuple(y for y in outputs if is_float(y.dtype)), pick(state, self.floats.state)

        chosen = tuple(map(pick, operands, wanted))
        return Operands(*xla.vjp(float_results, chosen, (d_outputs, d_new)))
