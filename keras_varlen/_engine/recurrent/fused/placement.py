"""Chooses the layout for a batch, and describes the batch to it."""

import weakref

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import native, target, xla
from keras_varlen._backend.types import Tensor
from keras_varlen._engine.pieces import can_round
from keras_varlen._engine.recurrent.fused.lanes import Lanes
from keras_varlen._engine.recurrent.fused.recurrence import Layout
from keras_varlen._engine.recurrent.fused.rows import Rows
from keras_varlen._engine.recurrent.fused.slots import Batch
from keras_varlen._engine.recurrent.request import Request

_full_batches: weakref.WeakKeyDictionary[keras.Layer, int] = weakref.WeakKeyDictionary()


def layout_for(mask: Tensor) -> Layout:
    """Shared lanes save a CPU's arithmetic. A lane for each row saves an accelerator's steps."""
    sizes = ops.shape(mask)
    if native.on_accelerator():
        return Rows.for_width(sizes[1])
    return Lanes() if can_round(sizes) and not xla.may_shard() else Rows(1)


def batch_of(*directions: Request) -> Batch:
    mask, mirrors = directions[0].mask, [each.mirror for each in directions]
    plain = batch(mask, [each.reverse for each in directions], _full(directions[0]))
    if all(mirror is None for mirror in mirrors):
        return plain
    same = ops.broadcast_to(ops.arange(ops.shape(mask)[1], dtype="int32"), ops.shape(mask))
    return plain._replace(mirrors=tuple(same if m is None else m for m in mirrors))


def batch(mask: Tensor, reverse: list[bool], full: int = 0) -> Batch:
    return Batch(
        mask, native.from_numpy(np.array(reverse)), native.from_numpy(np.array(full, "int32"))
    )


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
