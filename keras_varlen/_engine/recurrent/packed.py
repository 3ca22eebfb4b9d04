"""The packed engine: the fused engine's equations in plain operations, for a server without XLA.

Rows are sorted by length, so those still running at a step are the first few. Each step takes
just those, in a matmul of that size, which only a runtime with dynamic shapes allows.
"""

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Pair, Size, Tensor, Tensors
from keras_varlen._core import masking
from keras_varlen._core.masking import Prefix
from keras_varlen._engine.recurrent import keras_cells
from keras_varlen._engine.recurrent.fused.equations import Projection
from keras_varlen._engine.recurrent.fused.kernels import read_cell
from keras_varlen._engine.recurrent.request import Request


class Packing:
    """Lays out the valid steps step by step, and within a step from the longest row down."""

    def __init__(self, prefix: Prefix, time: Size) -> None:
        take = native.gather_rows
        self.order = ops.argsort(-prefix.lengths)
        step = ops.arange(ops.maximum(ops.max(prefix.lengths), 1), dtype="int32")
        valid = ops.expand_dims(step, 1) < take(prefix.lengths, self.order)
        self.running = masking.count(valid)  # The number of rows that take each step

        at, among = (ops.cast(index, "int32") for index in ops.nonzero(valid))
        self.position = take(self.order, among) * time + at  # In the flattened (batch, time)
        if prefix.source is not None:
            self.position += take(ops.reshape(prefix.source, (-1,)), self.position) - at
        self._slots = ops.shape(prefix.lengths)[0] * time

    def pack(self, x: Tensor) -> Tensor:
        """From `(batch, time, features)` to `(valid steps, features)`."""
        return native.gather_rows(ops.reshape(x, (self._slots, ops.shape(x)[2])), self.position)

    def unpack(self, packed: Tensor) -> Tensor:
        """From `(valid steps, features)` to `(batch * time, features)`, with zeros as padding."""
        return native.scatter_rows(packed, self.position, self._slots)

    def sort(self, rows: Tensor) -> Tensor:
        return native.gather_rows(rows, self.order)

    def unsort(self, rows: Tensor) -> Tensor:
        return native.gather_rows(rows, ops.argsort(self.order))


def obstacle(request: Request) -> str | None:
    if found := keras_cells.obstacle(request):
        return found
    if request.resets is not None:
        return "it has no resets"
    rates = request.cell.dropout, request.cell.recurrent_dropout
    return "it has no dropout" if any(keras_cells.drops(request, rate) for rate in rates) else None


def run(request: Request) -> Pair:
    (rules, kernels, *_), ((x,), start, _, variables) = read_cell(request)
    (kernel, *recurrent), bias = variables[: len(kernels)], variables[len(kernels) :]
    prefix = Prefix.of(request.mask, request.padding != "anywhere", request.reverse)
    packing = Packing(prefix, ops.shape(x)[1])

    def advance(projected: Tensor, state: Tensors) -> Tensors:
        gates = rules.gates(projected, state[0], [Projection(w) for w in recurrent], bias[1:])
        return rules.update(gates, state)

    projected = sum(bias[:1], ops.matmul(packing.pack(x), kernel))
    start = tuple(map(packing.sort, start))
    outputs, state = native.shrinking_scan(advance, projected, packing.running, start)
    if request.sequences:
        outputs = packing.unpack(outputs)
    return keras_cells.results(request, outputs, list(map(packing.unsort, state)))
