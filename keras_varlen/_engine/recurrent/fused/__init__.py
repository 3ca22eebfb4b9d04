"""The fused engine, which skips padded steps. `docs/architecture.md` explains it.

Keras' three cells have hand-written passes, in `kernels.py`. `any_cell.py` takes the rest.
"""

import functools
import weakref

import keras
from keras import ops

from keras_varlen._backend import native, target, xla
from keras_varlen._backend.types import Nest, Pair, Tensor
from keras_varlen._engine.pieces import can_round, sized
from keras_varlen._engine.recurrent import keras_cells
from keras_varlen._engine.recurrent.fused import any_cell
from keras_varlen._engine.recurrent.fused.kernels import Form, KerasKernels, read_cell
from keras_varlen._engine.recurrent.fused.lanes import Lanes
from keras_varlen._engine.recurrent.fused.recurrence import BatchSteps, Layout, Operands
from keras_varlen._engine.recurrent.fused.rows import Rows
from keras_varlen._engine.recurrent.request import Request
from keras_varlen._keras import session_cache

# TensorFlow keeps each XLA program until the process ends. To forget a kernel there would
# free little, and would make the next model of the same size compile a second copy.
_kernels = (session_cache if native.FREES_PROGRAMS else functools.lru_cache)(256)(KerasKernels)
_full_batches: weakref.WeakKeyDictionary[keras.Layer, int] = weakref.WeakKeyDictionary()


def obstacle(request: Request) -> str | None:
    # An artefact is only traced here, and compiled on the host that serves it.
    lacks_xla = None if target.runtime() == "xla" else native.xla_obstacle()
    if lacks_xla or not keras_cells.obstacle(request):
        return lacks_xla
    return any_cell.obstacle(request)


def run(request: Request) -> Pair:
    if keras_cells.obstacle(request):
        return any_cell.run(request, layout_for(request.mask), _steps_of([request]))
    return _run([request], *read_cell(request))[0]


def run_both(requests: list[Request]) -> list[Pair]:
    """Runs two of Keras' cells on the same inputs and mask, in one loop if that saves launches."""
    if not native.on_accelerator() or xla.may_shard():
        return list(map(run, requests))
    (form, a), (other, b) = read = list(map(read_cell, requests))
    specs = [[(tuple(v.shape), v.dtype) for v in each.variables] for each in (a, b)]
    if form != other or specs[0] != specs[1]:
        return [_run([request], *each)[0] for request, each in zip(requests, read, strict=True)]
    state = tuple(map(ops.concatenate, zip(a.state, b.state, strict=True)))
    rows = tuple(map(ops.concatenate, zip(a.rows, b.rows, strict=True)))
    variables = tuple(map(ops.stack, zip(a.variables, b.variables, strict=True)))
    resets = (ops.concatenate(pair, axis=2) for pair in zip(a.x[1:], b.x[1:], strict=True))
    return _run(requests, form, Operands((a.x[0], *resets), state, rows, variables))


def layout_for(mask: Tensor) -> Layout:
    """Shared lanes save a CPU's arithmetic. A lane for each row saves an accelerator's steps."""
    sizes = ops.shape(mask)
    if native.on_accelerator():
        return Rows.for_width(sizes[1])
    return Lanes() if can_round(sizes) and not xla.may_shard() else Rows(1)


def _run(directions: list[Request], form: Form, operands: Operands) -> list[Pair]:
    def on_either_device(*args: Nest) -> Nest:
        layouts = Lanes(), Rows.for_width(None)
        return xla.by_device(*(functools.partial(_kernels(form, x).infer, *args) for x in layouts))

    h, infer = operands.state[0], on_either_device if target.runtime() == "xla" else None
    like = (sized(h.shape[1], h.dtype),) if form.sequences else ()
    kernels = _kernels(form, layout_for(directions[0].mask))
    outputs, state = kernels(operands, _steps_of(directions), like, infer=infer)
    parts = [ops.split(y, len(directions)) if directions[1:] else [y] for y in (*state, *outputs)]
    return [
        keras_cells.results(request, own[-1], own[: len(state)])
        for request, own in zip(directions, zip(*parts, strict=True), strict=True)
    ]


def _steps_of(directions: list[Request]) -> BatchSteps:
    mask, mirrors = directions[0].mask, [each.mirror for each in directions]
    batch = BatchSteps.of(mask, [each.reverse for each in directions], _full(directions[0]))
    if all(mirror is None for mirror in mirrors):
        return batch
    same = ops.broadcast_to(ops.arange(ops.shape(mask)[1], dtype="int32"), ops.shape(mask))
    return batch._replace(mirrors=tuple(same if m is None else m for m in mirrors))


def _full(request: Request) -> int:
    """The rows of a full batch in the training that this call belongs to, or 0.

    Keras traces a training step for the size of its first batch. When a short batch comes,
    it traces again for any size, and only the earlier trace can tell that this one is short.
    """
    if not (request.training and request.is_traced) or target.runtime():
        return 0
    if isinstance(size := request.mask.shape[0], int):
        _full_batches[request.cell] = size
    return _full_batches.get(request.cell, 0)
