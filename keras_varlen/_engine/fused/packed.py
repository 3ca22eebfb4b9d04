"""The packed engine: the fused engine's equations in plain operations, for a server without XLA.

Rows are sorted by length, so those still running at a step are the first few. Each step
takes just those, in a matmul of that size, which only a runtime with dynamic shapes allows.
"""

from keras import ops

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import masking
from keras_varlen._engine import keras_cells
from keras_varlen._engine.fused import cells
from keras_varlen._engine.fused.equations import Tensors
from keras_varlen._engine.fused.projection import Projection
from keras_varlen._engine.prefix import Prefix
from keras_varlen._engine.request import Request


def obstacle(request: Request) -> str | None:
    if found := keras_cells.obstacle(request):
        return found
    rates = request.cell.dropout, request.cell.recurrent_dropout
    return "it has no dropout" if any(keras_cells.drops(request, rate) for rate in rates) else None


def run(request: Request) -> tuple[Nest, Nest]:
    from keras_varlen._backend.tensorflow import shrinking_scan  # Only an export gets here.

    rules, (x, start, (kernel, *recurrent), bias), _ = cells.read(request)
    batch, time, features = ops.shape(x)
    prefix = Prefix.of(request.mask, request.padding != "anywhere", request.reverse)
    order = ops.argsort(-prefix.lengths)
    rank = ops.argsort(order)

    # Valid steps go step by step, and within a step by `order`.
    step = ops.arange(ops.maximum(ops.max(prefix.lengths), 1), dtype="int32")
    valid = ops.expand_dims(step, 1) < _rows(prefix.lengths, order)
    at, among = (ops.cast(index, "int32") for index in ops.nonzero(valid))
    position = _rows(order, among) * time + at
    if prefix.source is not None:
        position += _rows(ops.reshape(prefix.source, (-1,)), position) - at
    packed = _rows(ops.reshape(x, (batch * time, features)), position)

    def advance(projected: Tensor, state: Tensors) -> Tensors:
        gates = rules.gates(projected, state[0], [Projection(w) for w in recurrent], bias[1:])
        return rules.update(gates, state)

    projected = sum(bias[:1], ops.matmul(packed, kernel))
    start = tuple(_rows(s, order) for s in start)
    outputs, state = shrinking_scan(advance, projected, masking.count(valid), start)
    if request.sequences:
        shape = batch * time, request.cell.units
        outputs = ops.scatter(ops.expand_dims(position, 1), outputs, shape)
    return keras_cells.results(request, outputs, [_rows(s, rank) for s in state])


def _rows(x: Tensor, rows: Tensor) -> Tensor:
    return ops.take(x, rows, axis=0)
