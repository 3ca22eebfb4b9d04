"""PyTorch's own LSTM and GRU, on packed rows. On a GPU they call cuDNN."""

from collections.abc import Sequence
from typing import Any

import keras
import torch
from keras.src.backend.torch.core import get_device

from keras_varlen._backend.types import Tensor
from keras_varlen._backend.vendors import cudnn

COMPILES = False
KERAS_PASSES_MASKS = False
# On a CPU, the gradient of each packed step fills a buffer as large as the call's whole input.
# Calls of this many steps keep that cost from growing with the square of the length.
_CPU_STEPS = 16


def is_cudnn() -> bool:
    return str(get_device()).startswith("cuda")


def obstacle(cell: Any) -> str | None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "packing reads the lengths, which a trace does not know"
    if not is_cudnn() and str(get_device()) != "cpu":
        return "PyTorch's kernel is used only on a CPU or with CUDA"
    return cudnn.obstacle(cell)


def run(
    cell: Any, weights: Sequence[Tensor], x: Tensor, state: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, Sequence[Tensor]]:
    is_lstm = isinstance(cell, keras.layers.LSTMCell)
    parameters = _parameters(weights, is_lstm)
    options = (
        True,
        1,
        0.0,
        torch.is_grad_enabled(),
        False,
    )  # Bias, layers, dropout, train, both ways

    def call(data: list[Tensor], state: Sequence[Tensor], *batch_first: bool) -> list[Tensor]:
        kernel = torch._VF.lstm if is_lstm else torch._VF.gru
        start = [s[None].contiguous() for s in state]
        y, *end = kernel(*data, start if is_lstm else start[0], parameters, *options, *batch_first)
        return [y, *(s[0] for s in end)]

    (batch, time, _), lengths = x.shape, None if lengths is None else lengths.cpu()
    if lengths is None or int(lengths.min()) == time:
        outputs, *state = call([x], state, True)
        return outputs, state

    lengths, order = lengths.sort(descending=True)
    valid = torch.arange(int(lengths[0]))[:, None] < lengths  # (steps, rows by length)
    step, rank = valid.nonzero(as_tuple=True)
    positions, order = (order[rank] * time + step).to(x.device), order.to(x.device)
    pieces = valid.sum(1).split(len(valid) if x.is_cuda else _CPU_STEPS)  # Rows at each step
    packed = x.flatten(0, 1).index_select(0, positions).split([int(p.sum()) for p in pieces])

    state, written = [s[order] for s in state], []
    for data, rows in zip(packed, pieces, strict=True):
        active = int(rows[0])
        y, *new = call([data, rows], [s[:active] for s in state])
        state = [torch.cat([a, b[active:]]) for a, b in zip(new, state, strict=True)]
        written.append(y)
    outputs = x.new_zeros(batch * time, cell.units).index_copy_(0, positions, torch.cat(written))
    return outputs.view(batch, time, cell.units), [s[order.argsort()] for s in state]


def _parameters(weights: Sequence[Tensor], is_lstm: bool) -> list[Tensor]:
    """Keras' weights as PyTorch's two kernels and two biases."""
    kernel, recurrent, bias = weights
    if is_lstm:
        return [kernel.T.contiguous(), recurrent.T.contiguous(), bias, torch.zeros_like(bias)]
    gates = [w.chunk(3) for w in (kernel.T, recurrent.T, *bias)]
    return [torch.cat([reset, keep, new]) for keep, reset, new in gates]
