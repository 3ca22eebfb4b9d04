"""The fused engine: hand-written passes for Keras' three cells, and `any_cell` for the rest."""

import functools

from keras import ops

from keras_varlen._backend import native, target, xla
from keras_varlen._backend.types import Nest
from keras_varlen._engine.pieces import sized
from keras_varlen._engine.recurrent import keras_cells
from keras_varlen._engine.recurrent.fused import cells, placement
from keras_varlen._engine.recurrent.fused.any_cell import engine as any_cell
from keras_varlen._engine.recurrent.fused.kernels import Form, Kernels
from keras_varlen._engine.recurrent.fused.lanes import Lanes
from keras_varlen._engine.recurrent.fused.recurrence import Fixed
from keras_varlen._engine.recurrent.fused.rows import Rows
from keras_varlen._engine.recurrent.fused.slots import Operands
from keras_varlen._engine.recurrent.request import Request
from keras_varlen._keras import session_cache

# TensorFlow keeps each XLA program until the process ends. To forget a kernel there would
# free little, and would make the next model of the same size compile a second copy.
_kernels = (session_cache if native.FREES_PROGRAMS else functools.lru_cache)(256)(Kernels)


def obstacle(request: Request) -> str | None:
    # An artefact is only traced here, and compiled on the host that serves it.
    lacks_xla = None if target.runtime() == "xla" else native.xla_obstacle()
    if lacks_xla or not keras_cells.obstacle(request):
        return lacks_xla
    return any_cell.obstacle(request)


def run(request: Request) -> tuple[Nest, Nest]:
    if keras_cells.obstacle(request):
        return any_cell.run(request)
    return _run([request], *cells.read(request))[0]


def run_both(first: Request, second: Request) -> list[tuple[Nest, Nest]]:
    """Runs two requests that have the same inputs and mask, in one loop if that saves launches."""
    requests = [first, second]
    if not native.on_accelerator() or xla.may_shard() or any(map(keras_cells.obstacle, requests)):
        return list(map(run, requests))
    (form, a), (other, b) = read = list(map(cells.read, requests))
    if form != other or _specs(a.variables) != _specs(b.variables):
        return [_run([request], *each)[0] for request, each in zip(requests, read, strict=True)]
    state, rows = (tuple(map(_join, a[part], b[part])) for part in (1, 2))
    variables = tuple(ops.stack(pair) for pair in zip(a.variables, b.variables, strict=True))
    resets = (ops.concatenate(pair, axis=2) for pair in zip(a.x[1:], b.x[1:], strict=True))
    return _run(requests, form, Operands((a.x[0], *resets), state, rows, variables))


def _run(directions: list[Request], form: Form, operands: Operands) -> list[tuple[Nest, Nest]]:
    h, mask = operands.state[0], directions[0].mask
    like = (sized(h.shape[1], h.dtype),) if form.sequences else ()
    fixed = Fixed(operands, placement.batch_of(*directions), like)
    kernels = _kernels(form, placement.layout_for(mask))

    def on_either_device(fixed: Fixed) -> Nest:
        layouts = Lanes(), Rows.for_width(None)
        return xla.by_device(*(functools.partial(_kernels(form, x).infer, fixed) for x in layouts))

    outputs, state = kernels(fixed, infer=on_either_device if target.runtime() == "xla" else None)
    parts = [ops.split(y, len(directions)) if directions[1:] else [y] for y in (*state, *outputs)]
    return [
        keras_cells.results(request, own[-1], own[: len(state)])
        for request, own in zip(directions, zip(*parts, strict=True), strict=True)
    ]


def _specs(tensors: Nest) -> Nest:
    return [(tuple(x.shape), x.dtype) for x in tensors]


def _join(*parts: Nest) -> Nest:
    return ops.concatenate(parts)
