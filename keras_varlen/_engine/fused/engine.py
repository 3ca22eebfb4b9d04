"""The fused engine: hand-written passes for Keras' three cells, and `any_cell` for the rest."""

from keras import ops

from keras_varlen._backend import native, target
from keras_varlen._backend.types import Nest
from keras_varlen._engine import keras_cells
from keras_varlen._engine.fused import cells, passes, schedule
from keras_varlen._engine.fused.any_cell import engine as any_cell
from keras_varlen._engine.fused.kernels import Kernels
from keras_varlen._engine.request import Request


def obstacle(request: Request) -> str | None:
    # An artefact is only traced here, and compiled on the host that serves it.
    lacks_xla = None if target.runtime() == "xla" else native.xla_obstacle()
    if lacks_xla or not keras_cells.obstacle(request):
        return lacks_xla
    return any_cell.obstacle(request)


def run(request: Request) -> tuple[Nest, Nest]:
    if keras_cells.obstacle(request):
        return any_cell.run(request)
    rules, inputs, constants = cells.read(request)
    batch, time, features = ops.shape(inputs.x)
    is_portable = target.runtime() == "xla"
    narrow = is_portable or schedule.should_narrow(batch, time)
    kernels = Kernels(rules, features, request.cell.units, narrow, request.sequences)
    is_prefix = request.padding != "anywhere" and (is_portable or not narrow)
    function = passes.build(passes.Pass(kernels, is_prefix, request.reverse), is_portable)
    outputs, state = function(inputs, constants)
    return keras_cells.results(request, outputs[0] if outputs else None, state)
