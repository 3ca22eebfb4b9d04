"""The packed engine: the fused engine's equations in plain operations, for a server without XLA.

Each step takes only the rows that are still running, in a matmul of that size.
"""

from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor, Tensors
from keras_varlen._core.masking import Prefix
from keras_varlen._engine.recurrent import keras_cells
from keras_varlen._engine.recurrent.fused import cells
from keras_varlen._engine.recurrent.fused.projection import Projection
from keras_varlen._engine.recurrent.packing import Packing
from keras_varlen._engine.recurrent.request import Request


def obstacle(request: Request) -> str | None:
    if found := keras_cells.obstacle(request):
        return found
    if request.resets is not None:
        return "it has no resets"
    rates = request.cell.dropout, request.cell.recurrent_dropout
    return "it has no dropout" if any(keras_cells.drops(request, rate) for rate in rates) else None


def run(request: Request) -> tuple[Nest, Nest]:
    (rules, kernels, *_), ((x,), start, _, variables) = cells.read(request)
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
