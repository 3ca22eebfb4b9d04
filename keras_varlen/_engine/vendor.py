"""The vendor engine: another library's LSTM or GRU, behind one adapter that keeps the contract.

Those kernels take rows that are padded on the right and have at least one step. So the
adapter moves the valid steps to the front, gives each empty row a step of zeros, calls the
kernel, and then restores the state of the empty rows and zeroes the padded outputs.
"""

from keras import ops

from keras_varlen._backend import vendors
from keras_varlen._backend.types import Nest
from keras_varlen._core import masking
from keras_varlen._engine import keras_cells
from keras_varlen._engine.prefix import Prefix
from keras_varlen._engine.request import Request


def obstacle(request: Request) -> str | None:
    cell, vendor = request.cell, vendors.current()
    if found := keras_cells.obstacle(request) or vendor.obstacle(cell):
        return found
    if keras_cells.drops(request, cell.recurrent_dropout):
        return "the vendor's kernel has no recurrent dropout"
    if keras_cells.drops(request, cell.dropout) and getattr(cell, "implementation", 2) == 1:
        return "the cell draws a dropout mask for each gate, and the vendor's kernel takes one"
    if request.engine != "auto" or not vendor.is_cudnn():
        return None
    if request.use_cudnn is False:
        return "the layer has use_cudnn=False or unroll=True"
    takes_mask = request.padding == "none" or vendor.KERAS_PASSES_MASKS
    if not (request.use_cudnn and takes_mask):
        return "stock Keras does not call cuDNN for this, so it takes engine='vendor'"
    return None


def run(request: Request) -> tuple[Nest, Nest]:
    cell, mask, vendor = request.cell, request.mask, vendors.current()
    x, start = keras_cells.operands(request)
    weights = [keras_cells.read(cell, w) for w in (cell.kernel, cell.recurrent_kernel)]
    weights += [keras_cells.read(cell, cell.bias)] if cell.use_bias else []
    is_full = request.padding == "none"
    if not is_full:
        x = masking.fill(x, mask)
    for kept in keras_cells.dropout_masks(request, x, start[0])[0]:
        x = x * ops.expand_dims(kept, 1)

    prefix = Prefix.of(mask, request.padding != "anywhere", request.reverse)
    if is_full:
        outputs, state = vendor.run(cell, weights, prefix.to_front(x), start, None)
        return keras_cells.results(request, prefix.to_places(outputs), state)

    has_steps = prefix.lengths > 0
    # An empty row's own state could be NaN, which would reach the gradients of the weights.
    given = [masking.fill(s, has_steps) for s in start]
    lengths = ops.maximum(prefix.lengths, 1)
    outputs, state = vendor.run(cell, weights, prefix.to_front(x), given, lengths)
    state = [masking.select(has_steps, new, old) for new, old in zip(state, start, strict=True)]
    if request.sequences:
        outputs = masking.fill(prefix.to_places(outputs), mask)
    return keras_cells.results(request, outputs, state)
