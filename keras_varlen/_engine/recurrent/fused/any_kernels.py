"""The passes of any step function over one chunk.

Autodiff through a loop would make a gradient of every weight at every step. Here the
backward pass has two phases for each chunk. The first steps back through it, and
differentiates only for the state. That gives every slot the gradient of its results. The
second calls the step once on all slots as one batch, and takes the gradients of the
weights, the constants and the inputs from that, in a few large matmuls.
"""

from keras import ops, tree

from keras_varlen._backend import xla
from keras_varlen._backend.types import Function, Nest, Pair, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._core.values import cast_like, is_float, new_totals, pick, replaced
from keras_varlen._engine.pieces import sized
from keras_varlen._engine.recurrent.fused.equations import Projection
from keras_varlen._engine.recurrent.fused.recurrence import (
    Layout,
    Operands,
    Recurrence,
    Slots,
    Stepped,
)
from keras_varlen._engine.recurrent.fused.rows import Rows


def _like(tensors: Tensors) -> Tensors:
    return tuple(sized(ops.shape(x)[-1], x.dtype) for x in tensors)


class AnyKernels(Recurrence):
    """Runs a pure step function that treats each row on its own.

    Args:
        step: `step(operands, turn)` returns the outputs and the next state, and perhaps more.
        floats: The indices of the operands that have a gradient.
        is_noisy: Whether a step draws random numbers, which no call on all slots could repeat.
        layout: Where the steps are computed.
        products: The flat operands, an input and a variable, that a step multiplies. Inference
            does that for a whole chunk at once.
    """

    def __init__(
        self, step: Function, floats: Operands, is_noisy: bool, layout: Layout, products: Nest = ()
    ) -> None:
        super().__init__(layout, floats, "fused_any")
        self._function, self._is_noisy, self._products = step, is_noisy, products
        self._back_for_state = layout.scan("fused_any_backward", self._step_back_state, True)
        self._back_for_all = layout.scan("fused_any_backward", self._step_back_all, True)

    def saved_like(self, state: Tensors) -> Tensors:
        """A slot saves its previous state."""
        return _like(state)

    def _before_steps(self, saves: bool, chunk: Slots, operands: Operands) -> Pair:
        flat, products = tree.flatten(operands), () if saves else self._products
        projected = tuple(Projection(flat[kernel])(flat[x]) for x, kernel in products)
        return operands._replace(x=(), state=()), (operands.x, projected)

    def _step(self, saves: bool, shared: Nest, lanes: Slots, x: Nest, state: Tensors) -> Stepped:
        def step(operands: Operands, turn: Tensor) -> Pair:
            return self._function(operands, turn)[:2]

        given = shared._replace(x=x[0], state=state, rows=tuple(map(lanes.read, shared.rows)))
        args, known = (given, lanes.steps_left), dict(zip(self._products, x[1], strict=False))
        outputs, new = xla.given_products(step, args, known) if known else step(*args)
        new, outputs = lanes.settle(new, state, *outputs)
        return new, (*outputs, *(state if saves else ())), ()

    def backward(self, operands: Operands) -> Function:
        shared = operands._replace(x=(), state=())
        _, _, rows, variables = map(pick, operands, self.floats)

        def in_two_phases(chunk: Slots, x: Nest, state: Nest, d_y: Nest, d_table: Nest) -> Operands:
            inputs, like = (x, state, d_y), _like(d_table)
            d_table, d_new, _ = self._back_for_state(shared, chunk, inputs, d_table, like, ())
            return self._second_phase(shared, chunk, inputs, d_new)._replace(state=d_table)

        def in_one_phase(chunk: Slots, x: Nest, state: Nest, d_y: Nest, d_table: Nest) -> Operands:
            inputs, like = (x, state, d_y), _like(pick(x, self.floats.x))
            totals = new_totals((*rows, *variables))
            d_table, d_x, totals = self._back_for_all(shared, chunk, inputs, d_table, like, totals)
            totals = cast_like(totals, (*rows, *variables))
            return Operands(d_x, d_table, totals[: len(rows)], totals[len(rows) :])

        # With the whole batch as one chunk, a copy of an attended memory for each slot is too big.
        has_memory = isinstance(self.layout, Rows) and any(len(x.shape) > 2 for x in rows)
        return in_one_phase if self._is_noisy or has_memory else in_two_phases

    def _step_back_state(self, shared: Nest, lanes: Slots, inputs: Nest, d_new: Nest) -> Stepped:
        found = self._vjp(shared, lanes, Operands((), self.floats.state, (), ()), inputs, d_new)
        return lanes.settle(found.state, d_new)[0], d_new, ()

    def _step_back_all(self, shared: Nest, lanes: Slots, inputs: Nest, d_new: Nest) -> Stepped:
        found = self._all_gradients(shared, lanes, inputs, d_new)
        return *lanes.settle(found.state, d_new, *found.x), (*found.rows, *found.variables)

    def _second_phase(self, shared: Operands, chunk: Slots, inputs: Nest, d_new: Nest) -> Operands:
        steps, lanes = ops.shape(chunk.busy)
        row = chunk.row
        if row is None:
            row = ops.broadcast_to(ops.arange(lanes, dtype="int32"), (steps, lanes))
        busy, row, inputs, d_new = tree.map_structure(
            lambda x: ops.reshape(x, (steps * lanes, *ops.shape(x)[2:])),
            (chunk.busy, row, inputs, d_new),
        )
        found = self._all_gradients(shared, Slots(busy, row, 0), inputs, d_new)
        d_x = (masking.fill(d, busy) for d in found.x)
        return found._replace(x=tuple(ops.reshape(d, (steps, lanes, ops.shape(d)[1])) for d in d_x))

    def _all_gradients(self, shared: Operands, slots: Slots, inputs: Nest, d_new: Nest) -> Operands:
        # Idle slots copy a busy one, lest a value that the cell cannot take give `0 * NaN`.
        own = ops.arange(ops.shape(slots.busy)[0], dtype="int32")
        source = ops.where(slots.busy, own, ops.cast(ops.argmax(slots.busy), "int32"))
        row = source if slots.row is None else xla.take_rows(slots.row, source)
        x, state = tree.map_structure(lambda t: xla.take_rows(t, source), inputs[:2])
        d_outputs, d_new = tree.map_structure(slots.or_zero, (inputs[2], d_new))
        inputs = x, state, d_outputs
        found = self._vjp(shared, slots._replace(row=row), self.floats, inputs, d_new)
        # Where no slot is busy, there was none to copy.
        sums = tree.map_structure(lambda d: masking.fill(d, ops.any(slots.busy)), found[2:])
        return Operands(*found[:2], *sums)

    def _vjp(self, shared: Nest, slots: Slots, wanted: Operands, inputs: Nest, d_new: Nest) -> Nest:
        """The gradients of the operands whose indices are `wanted`."""
        x, state, d_outputs = inputs
        operands = shared._replace(x=x, state=state)

        def float_results(*chosen: Tensors) -> tuple[Tensors, Tensors]:
            given = Operands(*map(replaced, operands, wanted, chosen))
            given = given._replace(rows=tuple(map(slots.read, given.rows)))
            outputs, state, *_ = self._function(given, slots.steps_left)
            return tuple(y for y in outputs if is_float(y.dtype)), pick(state, self.floats.state)

        chosen = tuple(map(pick, operands, wanted))
        return Operands(*xla.vjp(float_results, chosen, (d_outputs, d_new)))
