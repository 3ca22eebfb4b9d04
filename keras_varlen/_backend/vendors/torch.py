"""PyTorch's own LSTM and GRU, on packed rows. On a GPU they call cuDNN."""

from collections.abc import Sequence
from typing import Any

import keras
import torch

from keras_varlen._backend.torch import device_type
from keras_varlen._backend.types import Tensor
from keras_varlen._backend.vendors import cudnn

COMPILES = False
SKIPS_PADDING = True
KERAS_PASSES_MASKS = False
# On a CPU, the gradient of each packed step fills a buffer as large as the call's whole input.
# Calls of this many steps keep that cost from growing with the square of the length.
_PACKED_STEPS = 16
# Where no row ends for this many steps, the faster kernel for unpacked rows pays for its call.
_UNPACKED_STEPS = 2


def is_cudnn() -> bool:
    return device_type() == "cuda"


def obstacle(cell: Any) -> str | None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "packing reads the lengths, which a trace does not know"
    if device_type() not in ("cpu", "cuda", "meta"):
        return "PyTorch's kernel is used only on a CPU or with CUDA"
    return cudnn.obstacle(cell)


def run(
    cell: Any, weights: Sequence[Tensor], x: Tensor, state: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, Sequence[Tensor]]:
    is_lstm = isinstance(cell, keras.layers.LSTMCell)
    parameters = _parameters(weights, is_lstm)
    # Bias, layers, dropout, train, both ways
    options = True, 1, 0.0, torch.is_grad_enabled(), False

    def call(data: list[Tensor], state: Sequence[Tensor], *batch_first: bool) -> list[Tensor]:
        kernel = torch._VF.lstm if is_lstm else torch._VF.gru
        start = [s[None].contiguous() for s in state]
        y, *end = kernel(*data, start if is_lstm else start[0], parameters, *options, *batch_first)
        return [y, *(s[0] for s in end)]

    (batch, time, _), lengths = x.shape, None if lengths is None else lengths.cpu()
    if lengths is None or int(lengths.min()) == time:
        outputs, *state = call([x], state, True)
        return outputs, state

    if not lengths.any():  # No step runs, but the results must still lead back to the inputs.
        never = torch.zeros((), dtype=torch.bool, device=x.device)
        y, *end = call([torch.where(never, x, 0)], [torch.zeros_like(s) for s in state], True)
        return torch.where(never, y, 0), [
            torch.where(never, *pair) for pair in zip(end, state, strict=True)
        ]

    lengths, order = lengths.sort(descending=True)
    valid = torch.arange(int(lengths[0]))[:, None] < lengths  # (steps, rows by length)
    step, rank = valid.nonzero(as_tuple=True)
    positions, order = (order[rank] * time + step).to(x.device), order.to(x.device)
    pieces = [valid.sum(1)] if x.is_cuda else _pieces(valid.sum(1))
    packed = x.flatten(0, 1).index_select(0, positions).split([int(p.sum()) for p in pieces])

    state, written = [s[order] for s in state], []
    for data, rows in zip(packed, pieces, strict=True):
        active = int(rows[0])
        start = [s[:active] for s in state]
        if active == rows[-1]:
            y, *new = call([data.view(len(rows), active, -1)], start, False)
        else:
            y, *new = call([data, rows], start)
        state = [torch.cat([a, b[active:]]) for a, b in zip(new, state, strict=True)]
        written.append(y.reshape(-1, cell.units))
    outputs = x.new_zeros(batch * time, cell.units).index_copy_(0, positions, torch.cat(written))
    return outputs.view(batch, time, cell.units), [s[order.argsort()] for s in state]


def _pieces(rows: Tensor) -> list[Tensor]:
    """Cuts the numbers of rows at each step into the calls of a CPU."""
    sizes, is_open = [0], True
    for run in rows.unique_consecutive(return_counts=True)[1].tolist():
        if is_open and run < _UNPACKED_STEPS and sizes[-1] + run <= _PACKED_STEPS:
            sizes[-1] += run
        else:
            sizes.append(run)
            is_open = run < _UNPACKED_STEPS
    return list(rows.split([size for size in sizes if size]))


def _parameters(weights: Sequence[Tensor], is_lstm: bool) -> list[Tensor]:
    """Keras' weights as PyTorch's two kernels and two biases."""
    kernel, recurrent, bias = weights
    if is_lstm:
        return [kernel.T.contiguous(), recurrent.T.contiguous(), bias, torch.zeros_like(bias)]
    gates = [w.chunk(3) for w in (kernel.T, recurrent.T, *bias)]
    return [torch.cat([reset, keep, new]) for keep, reset, new in gates]
