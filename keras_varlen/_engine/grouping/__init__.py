"""The three ways to keep padding from a function: on the whole batch, in groups, or exactly.

`whole.py` calls it once, with what the reader asks for in the padding. `job.py` calls it on one
group of rows, cropped to its own width. `groups.py` picks groups of any shape, and `tiles.py` picks
them from the few shapes that XLA has compiled. `exact.py` serves any other function, with groups
that hold no padding.
"""

from keras_varlen._backend import native, target, xla
from keras_varlen._backend.types import Tensor
from keras_varlen._engine.grouping import groups, tiles
from keras_varlen._engine.grouping.job import Job
from keras_varlen._engine.pieces import can_round
from keras_varlen._keras import in_symbolic_scope, running

__all__ = ["Job", "run"]


def run(job: Job) -> list[Tensor]:
    """The job's results for the whole batch."""
    # The package's own checks run on "loop", so that nothing is compiled.
    if target.runtime() in ("onnx", "litert", "loop") or in_symbolic_scope():
        return job.whole()
    if not native.shapes_are_static():
        return groups.run(job)
    if running.is_snug() or xla.may_shard():
        return job.whole()
    # JAX's eager calls would compile each tile.
    is_eager = native.COMPILES_EAGER_OPS and all(map(native.is_concrete, job.operands))
    return tiles.run(job) if can_round((job.batch, *job.widths)) and not is_eager else job.whole()
