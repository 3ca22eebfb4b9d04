"""The vendor engine: another library's LSTM or GRU, behind one adapter that keeps the contract.

Those kernels take rows that are padded on the right, and cuDNN takes no empty one. So the
adapter moves the valid steps to the front, gives each empty row a step of zeros, calls the
kernel, and then restores the state of the empty rows and zeroes the padded outputs.
"""

from keras import ops

from keras_varlen._backend import native, vendor
from keras_varlen._backend.types import Pair
from keras_varlen._core import masking
from keras_varlen._core.masking import Prefix
from keras_varlen._engine.recurrent import keras_cells
from keras_varlen._engine.recurrent.request import Request


def obstacle(request: Request) -> str | None:
    cell, kernel = request.cell, vendor()
    if request.resets is not None:
        return "the vendor's kernel has no resets"
    if found := keras_cells.obstacle(request) or kernel.obstacle(cell):
        return found
    if keras_cells.drops(request, cell.recurrent_dropout):
        return "the vendor's kernel has no recurrent dropout"
    if keras_cells.drops(request, cell.dropout) and getattr(cell, "implementation", 2) == 1:
        return "the cell draws a dropout mask for each gate, and the vendor's kernel takes one"
    if request.engine != "auto" or not kernel.is_cudnn():
        return None
    if request.use_cudnn is False:
        return "the layer has use_cudnn=False or unroll=True"
    takes_mask = request.padding == "none" or kernel.KERAS_PASSES_MASKS
    if not (request.use_cudnn and takes_mask):
        return "stock Keras does not call cuDNN for this, so it takes engine='vendor'"
    return None


def run(request: Request) -> Pair:
    cell, mask, kernel = request.cell, request.mask, vendor()
    x, start = keras_cells.operands(request)
    weights = [keras_cells.read(cell, w) for w in (cell.kernel, cell.recurrent_kernel)]
    weights += [keras_cells.read(cell, cell.bias)] if cell.use_bias else []
    is_prefix = request.padding != "anywhere"
    if native.CHANGES_IN_PLACE and not is_prefix:
        # On torch a mask never remembers its lengths, but its values can be read.
        is_prefix = bool(ops.all(mask == masking.prefix_mask(mask)))
    prefix = Prefix.of(mask, is_prefix, request.reverse)
    is_padded, has_steps = request.padding != "none", prefix.lengths > 0
    given, lengths = start, prefix.lengths if is_padded else None
    guards = is_padded and not kernel.SKIPS_PADDING
    if guards:
        # An empty row's own state could be NaN, which would reach the gradients of the weights.
        given = tuple(masking.fill(s, has_steps) for s in start)
        x, lengths = masking.fill(x, mask), ops.maximum(lengths, 1)
    for kept in keras_cells.dropout_masks(request, x, start[0])[0]:
        x = x * ops.expand_dims(kept, 1)

    outputs, state = kernel.run(cell, weights, prefix.to_front(x), given, lengths)

    if is_padded:
        state = [masking.select(has_steps, new, old) for new, old in zip(state, start, strict=True)]
    if request.sequences:
        outputs = prefix.to_places(outputs)
        if guards or (is_padded and prefix.place is not None):
            outputs = masking.fill(outputs, mask)
    return keras_cells.results(request, outputs, state)
