"""The passes of any step function over one chunk.

Autodiff through a loop would make a gradient of every weight at every step. Here the
backward pass has two phases for each chunk. The first steps back through it, and
differentiates only for the state. That gives every slot the gradient of its results. The
second calls the step once on all slots as one batch, and takes the gradients of the
weights, the constants and the inputs from that, in a few large matmuls.
"""

import functools
from collections.abc import Callable

from keras import ops, tree

from keras_varlen._backend import xla
from keras_varlen._backend.interface import Factors
from keras_varlen._backend.types import Nest, Tensors
from keras_varlen._core import masking
from keras_varlen._core.values import cast_like, is_float, new_totals, pick, replaced
from keras_varlen._engine.pieces import sized
from keras_varlen._engine.recurrent.fused.projection import Projection
from keras_varlen._engine.recurrent.fused.recurrence import ChunkGradient, Layout, Recurrence
from keras_varlen._engine.recurrent.fused.rows import Rows
from keras_varlen._engine.recurrent.fused.slots import Operands, Slots


def _like(tensors: Tensors) -> Tensors:
    return tuple(sized(ops.shape(x)[-1], x.dtype) for x in tensors)


class Kernels(Recurrence):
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
        self,
        step: Callable[..., Nest],
        floats: Operands,
        is_noisy: bool,
        layout: Layout,
        products: tuple[Factors, ...] = (),
    ) -> None:
        super().__init__(layout, floats)
        self.step, self.is_noisy, self._products = step, is_noisy, products
        self._ahead = {
            saves: layout.scan(name, functools.partial(self._step, saves), False)
            for saves, name in ((False, "any_infer"), (True, "any_forward"))
        }
        self._back = {
            in_one_phase: layout.scan("any_backward", back, True)
            for in_one_phase, back in enumerate(
                (self._step_back_for_state, self._step_back_for_all)
            )
        }

    def saved_like(self, state: Tensors) -> Tensors:
        """A slot saves its previous state."""
        return _like(state)

    def forward(
        self, saves: bool, chunk: Slots, operands: Operands, like: Tensors
    ) -> tuple[Tensors, Tensors]:
        shared, like = _shared(operands), (*like, *(_like(operands.state) if saves else ()))
        flat, products = tree.flatten(operands), () if saves else self._products
        projected = tuple(Projection(flat[kernel])(flat[x]) for x, kernel in products)
        return self._ahead[saves](shared, chunk, (operands.x, projected), operands.state, like, ())[
            :2
        ]

    def backward(self, operands: Operands) -> ChunkGradient:
        shared = _shared(operands)
        _, _, rows, variables = map(pick, operands, self.floats)
        # With the whole batch as one chunk, a copy of an attended memory for each slot is too big.
        has_memory = isinstance(self.layout, Rows) and any(len(x.shape) > 2 for x in rows)
        in_one_phase = self.is_noisy or has_memory
        back = self._back[in_one_phase]

        def gradient(
            chunk: Slots, x: Tensors, state: Tensors, d_outputs: Tensors, d_table: Tensors
        ) -> Operands:
            inputs = x, state, d_outputs
            if in_one_phase:
                like, totals = _like(pick(x, self.floats.x)), new_totals((*rows, *variables))
                d_table, d_x, totals = back(shared, chunk, inputs, d_table, like, totals)
                totals = cast_like(totals, (*rows, *variables))
                return Operands(d_x, d_table, totals[: len(rows)], totals[len(rows) :])
            d_table, d_new, _ = back(shared, chunk, inputs, d_table, _like(d_table), ())
            return self._second_phase(shared, chunk, inputs, d_new)._replace(state=d_table)

        return gradient

    def _step(
        self, saves: bool, shared: Operands, lanes: Slots, inputs: Nest, state: Tensors
    ) -> tuple[Tensors, Tensors, Tensors]:
        x, projected = inputs
        given = shared._replace(x=x, state=state, rows=tuple(map(lanes.read, shared.rows)))
        if projected:
            products = dict(zip(self._products, projected, strict=True))
            args = given, lanes.steps_left
            outputs, new = xla.given_products(lambda *args: self.step(*args)[:2], args, products)
        else:
            outputs, new, *_ = self.step(given, lanes.steps_left)
        new, outputs = lanes.settle(new, state, *outputs)
        return new, (*outputs, *(state if saves else ())), ()

    def _step_back_for_state(
        self, shared: Operands, lanes: Slots, inputs: Nest, d_new: Tensors
    ) -> tuple[Tensors, Tensors, Tensors]:
        found = self._vjp(shared, lanes, Operands((), self.floats.state, (), ()), inputs, d_new)
        return lanes.settle(found.state, d_new)[0], d_new, ()

    def _step_back_for_all(
        self, shared: Operands, lanes: Slots, inputs: Nest, d_new: Tensors
    ) -> tuple[Tensors, Tensors, Tensors]:
        found = self._all_gradients(shared, lanes, inputs, d_new)
        return *lanes.settle(found.state, d_new, *found.x), (*found.rows, *found.variables)

    def _second_phase(
        self, shared: Operands, chunk: Slots, inputs: Nest, d_new: Tensors
    ) -> Operands:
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

    def _all_gradients(
        self, shared: Operands, slots: Slots, inputs: Nest, d_new: Tensors
    ) -> Operands:
        # Idle slots copy a busy one, lest a value that the cell cannot take give `0 * NaN`.
        own = ops.arange(ops.shape(slots.busy)[0], dtype="int32")
        source = ops.where(slots.busy, own, ops.cast(ops.argmax(slots.busy), "int32"))
        row = source if slots.row is None else xla.take_rows(slots.row, source)
        x, state = tree.map_structure(lambda t: xla.take_rows(t, source), inputs[:2])
        d_outputs, d_new = tree.map_structure(slots.or_zero, (inputs[2], d_new))
        found = self._vjp(
            shared, slots._replace(row=row), self.floats, (x, state, d_outputs), d_new
        )
        # Where no slot is busy, there was none to copy.
        sums = tree.map_structure(lambda d: masking.fill(d, ops.any(slots.busy)), found[2:])
        return Operands(*found[:2], *sums)

    def _vjp(
        self, shared: Operands, slots: Slots, wanted: Operands, inputs: Nest, d_new: Tensors
    ) -> Operands:
        """The gradients of the operands whose indices are `wanted`."""
        x, state, d_outputs = inputs
        operands = shared._replace(x=x, state=state)

        def float_results(*chosen: Tensors) -> tuple[Tensors, Tensors]:
            given = Operands(*map(replaced, operands, wanted, chosen))
            given = given._replace(rows=tuple(map(slots.read, given.rows)))
            outputs, state, *_ = self.step(given, slots.steps_left)
            return tuple(y for y in outputs if is_float(y.dtype)), pick(state, self.floats.state)

        chosen = tuple(map(pick, operands, wanted))
        return Operands(*xla.vjp(float_results, chosen, (d_outputs, d_new)))


def _shared(operands: Operands) -> Operands:
    return operands._replace(x=(), state=())
