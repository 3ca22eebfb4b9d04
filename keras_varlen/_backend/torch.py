"""Backend primitives on PyTorch. `protocols.py` documents them."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import tree
from torch._subclasses import FakeTensor

from keras_varlen._backend.protocols import Function
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import AutocastScope, in_symbolic_scope

FREES_PROGRAMS = True
CHANGES_IN_PLACE = True
COMPILES_EAGER_OPS = False
LOSES_METRIC_MASKS = False


def device_type() -> str:
    """That of the device on which Keras makes tensors now."""
    return str(keras.ops.zeros(()).device.type)


def xla_obstacle() -> str | None:
    return "it runs on the TensorFlow and JAX backends only"


def shapes_are_static() -> bool:
    return False


def on_accelerator() -> bool:
    return device_type() != "cpu"


def rounds_matmuls() -> bool:
    return device_type() == "cuda"  # cuDNN allows itself TF32 by default.


def no_autograph(function: Function) -> Function:
    return function


def from_strings(array: np.ndarray) -> Tensor:
    return array


def is_concrete(x: Tensor) -> bool:
    # Keras infers shapes on the meta device, and by a run on made-up values.
    has_no_values = x.is_meta or isinstance(x, FakeTensor)
    return not (in_symbolic_scope() or has_no_values or torch.compiler.is_compiling())


def is_ragged(x: Any) -> bool:
    return False


def would_compile_ragged() -> bool:
    return False


def to_dense(ragged: Tensor) -> Tensor:
    raise TypeError("Ragged input needs the TensorFlow backend.")


def to_ragged(x: Tensor, lengths: Tensor) -> Tensor:
    raise TypeError("A model with ragged inputs needs the TensorFlow backend.")


where = torch.where
expand_dims = torch.unsqueeze
exp = torch.exp
log = torch.log
stop_gradient = torch.detach


def from_numpy(array: np.ndarray) -> Tensor:
    return keras.ops.convert_to_tensor(array.copy(), dtype=array.dtype.name)


def pad(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    return torch.nn.functional.pad(x, [n for pair in reversed(widths) for n in pair])


def read(variable: keras.Variable) -> Tensor:
    with AutocastScope(None):
        return variable.value


def take_steps(x: Tensor, steps: Tensor) -> Tensor:
    return x[torch.arange(x.shape[0], device=x.device)[:, None], steps.long()]


def peak(x: Tensor) -> Tensor:
    return x.detach().amax(-1, keepdim=True)


def argmax(x: Tensor) -> Tensor:
    return x.argmax(-1).int()


def vary_seed(seed: Tensor, generator: keras.random.SeedGenerator, x: Tensor) -> Any:
    return generator


def sum_over_replicas(x: Tensor) -> Tensor:
    return x


def as_metrics_see(x: Tensor) -> Tensor:
    return x


def checked(x: Tensor, ok: Tensor, message: Callable[[], Sequence[Any]]) -> Tensor:
    return x


def scan(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]],
    state: Nest,
    inputs: Nest,
    example_output: Nest,
    variables: Sequence[keras.Variable],
) -> tuple[Nest, Nest]:
    outputs = []
    for flat_input in zip(*(x.unbind() for x in tree.flatten(inputs)), strict=True):
        x = flat_input[0] if torch.is_tensor(inputs) else tree.pack_sequence_as(inputs, flat_input)
        state, output = step(state, x)
        outputs.append(output)
    if torch.is_tensor(outputs[0]):
        return state, torch.stack(outputs)
    return state, tree.map_structure(lambda *steps: torch.stack(steps), *outputs)


def shrinking_scan(
    step: Callable[[Tensor, Nest], Nest], packed: Tensor, rows: Tensor, state: tuple[Tensor, ...]
) -> tuple[Tensor, list[Tensor]]:
    outputs, finished = [], []
    for x in packed.split(rows.tolist()):
        if len(x) < len(state[0]):
            finished.append([s[len(x) :] for s in state])
            state = tuple(s[: len(x)] for s in state)
        state = step(x, state)
        outputs.append(state[0])
    return torch.cat(outputs), [
        torch.cat(each) for each in zip(state, *finished[::-1], strict=True)
    ]


def map_pieces(
    function: Callable[[Tensor, list[Tensor]], list[Tensor]],
    packed: Sequence[Tensor],
    sizes: Sequence[Tensor],
    dtypes: Sequence[str],
) -> list[Tensor]:
    pieces = [x.split(n.tolist()) for x, n in zip(packed, sizes, strict=True)]
    results = [function(index, list(each)) for index, each in enumerate(zip(*pieces, strict=True))]
    return [torch.cat(each) for each in zip(*results, strict=True)]


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows)


def scatter_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    return values.new_zeros((count, *values.shape[1:])).index_copy_(0, rows.long(), values)


def differentiate(
    function: Callable[[Nest], tuple[Tensor, Nest]],
    inputs: Nest,
    variables: Sequence[keras.Variable],
) -> tuple[Nest, Nest, list[Tensor]]:
    inputs = tree.map_structure(lambda x: x.detach().requires_grad_(), inputs)
    loss, result = function(inputs)
    sources = inputs, [v.value for v in variables]
    flat = tree.flatten(sources)
    gradients = [torch.zeros_like(x) for x in flat]
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, flat, materialize_grads=True)
    return result, *tree.pack_sequence_as(sources, list(gradients))


def staged_with(
    function: Callable[..., Any], variables: Sequence[keras.Variable], jit: bool = False
) -> Callable[..., Any]:
    return torch.no_grad()(function)  # Else the state would hold every chunk's graph.
