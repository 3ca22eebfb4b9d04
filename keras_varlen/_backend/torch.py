"""The PyTorch backend, and its own LSTM and GRU. `interface.py` documents them."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import tree
from torch._subclasses import FakeTensor

from keras_varlen._backend.interface import Backend, Body, Variables, Vendor
from keras_varlen._backend.types import Function, Nest, Pair, Size, Tensor, Tensors
from keras_varlen._keras import in_symbolic_scope

# On a CPU, the gradient of each packed step fills a buffer as large as the call's whole input.
# Calls of this many steps keep that cost from growing with the square of the length.
_PACKED_STEPS = 16
# Where no row ends for this many steps, the faster kernel for unpacked rows pays for its call.
_UNPACKED_STEPS = 2


def _device_type() -> str:
    """That of the device on which Keras makes tensors now."""
    return str(keras.ops.zeros(()).device.type)


class TorchRnn(Vendor):
    """PyTorch's own LSTM and GRU, on packed rows. On a GPU they call cuDNN."""

    SKIPS_PADDING = True

    def is_cudnn(self) -> bool:
        return _device_type() == "cuda"

    def obstacle(self, cell: Any) -> str | None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return "packing reads the lengths, which a trace does not know"
        if _device_type() not in ("cpu", "cuda", "meta"):
            return "PyTorch's kernel is used only on a CPU or with CUDA"
        return super().obstacle(cell)

    def run(self, cell: Any, weights: Nest, x: Tensor, state: Nest, lengths: Tensor) -> Pair:
        is_lstm = isinstance(cell, keras.layers.LSTMCell)
        parameters = _parameters(weights, is_lstm)
        # Bias, layers, dropout, train, both ways
        options = True, 1, 0.0, torch.is_grad_enabled(), False

        def call(data: list[Tensor], state: Sequence[Tensor], *batch_first: bool) -> list[Tensor]:
            kernel = torch._VF.lstm if is_lstm else torch._VF.gru
            start = [s[None].contiguous() for s in state]
            y, *end = kernel(
                *data, start if is_lstm else start[0], parameters, *options, *batch_first
            )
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
        outputs = x.new_zeros(batch * time, cell.units).index_copy_(
            0, positions, torch.cat(written)
        )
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


class Torch(Backend):
    CHANGES_IN_PLACE = True
    xla, vendor = None, TorchRnn()

    expand_dims = staticmethod(torch.unsqueeze)
    exp = staticmethod(torch.exp)
    log = staticmethod(torch.log)
    stop_gradient = staticmethod(torch.detach)
    where = staticmethod(torch.where)

    def xla_obstacle(self) -> str | None:
        return "it runs on the TensorFlow and JAX backends only"

    def on_accelerator(self) -> bool:
        return _device_type() != "cpu"

    def rounds_matmuls(self) -> bool:
        return _device_type() == "cuda"  # cuDNN allows itself TF32 by default.

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return keras.ops.convert_to_tensor(array.copy(), dtype=array.dtype.name)

    def is_concrete(self, x: Tensor) -> bool:
        # Keras infers shapes on the meta device, and by a run on made-up values.
        has_no_values = x.is_meta or isinstance(x, FakeTensor)
        return not (in_symbolic_scope() or has_no_values or torch.compiler.is_compiling())

    def pad(self, x: Tensor, widths: Sequence[tuple[Size, Size]]) -> Tensor:
        return torch.nn.functional.pad(x, [n for pair in reversed(widths) for n in pair])

    def take_steps(self, x: Tensor, steps: Tensor) -> Tensor:
        return x[torch.arange(x.shape[0], device=x.device)[:, None], steps.long()]

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def scatter_rows(self, values: Tensor, rows: Tensor, count: Size) -> Tensor:
        return values.new_zeros((count, *values.shape[1:])).index_copy_(0, rows.long(), values)

    def peak(self, x: Tensor) -> Tensor:
        return x.detach().amax(-1, keepdim=True)

    def argmax(self, x: Tensor) -> Tensor:
        return x.argmax(-1).int()

    def scan(self, step: Body, state: Nest, inputs: Nest, like: Nest, variables: Variables) -> Pair:
        if in_symbolic_scope():  # Keras only wants shapes, which one step shows.
            steps = len(tree.flatten(inputs)[0])
            state, output = step(state, tree.map_structure(lambda x: x[0], inputs))
            return state, tree.map_structure(lambda y: y.expand(steps, *y.shape).clone(), output)
        outputs = []
        for flat in zip(*(x.unbind() for x in tree.flatten(inputs)), strict=True):
            x = flat[0] if torch.is_tensor(inputs) else tree.pack_sequence_as(inputs, flat)
            state, output = step(state, x)
            outputs.append(output)
        if torch.is_tensor(outputs[0]):
            return state, torch.stack(outputs)
        return state, tree.map_structure(lambda *steps: torch.stack(steps), *outputs)

    def shrinking_scan(self, step: Function, packed: Tensor, rows: Tensor, state: Tensors) -> Pair:
        outputs, finished = [], []
        for x in packed.split(rows.tolist()):
            if len(x) < len(state[0]):
                finished.append([s[len(x) :] for s in state])
                state = tuple(s[: len(x)] for s in state)
            state = step(x, state)
            outputs.append(state[0])
        return torch.cat(outputs), list(map(torch.cat, zip(state, *finished[::-1], strict=True)))

    def differentiate(self, function: Function, inputs: Nest, variables: Variables) -> Nest:
        inputs = tree.map_structure(lambda x: x.detach().requires_grad_(), inputs)
        loss, result = function(inputs)
        sources = inputs, [v.value for v in variables]
        flat = tree.flatten(sources)
        gradients = [torch.zeros_like(x) for x in flat]
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss, flat, materialize_grads=True)
        return result, *tree.pack_sequence_as(sources, list(gradients))

    def staged_with(self, function: Function, variables: Variables, jit: bool = False) -> Function:
        return torch.no_grad()(function)  # Else the state would hold every chunk's graph.


native = Torch()
