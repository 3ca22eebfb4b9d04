"""The ATen operations of a call as a program. `__init__.py` documents the functions."""

import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from keras_varlen._backend.programs import values
from keras_varlen._backend.programs.values import Sizes, Value
from keras_varlen._backend.types import Tensor

_KINDS = {"add": "add", "sub": "add", "_to_copy": "copy", "neg": "copy", "div": "quotient"}
_KINDS |= {"eq": "equal", "ne": "equal"}
_KINDS |= dict.fromkeys(["mul", "logical_and", "bitwise_and"], "product")
# Those that torch does not tag as pointwise
_ELEMENTWISE = """
    _prelu_kernel complex floor_divide hardswish log_sigmoid_forward masked_fill native_dropout
""".split()  # noqa: SIM905
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss
""".split()  # noqa: SIM905
_ALONG_DIM = """
    _fft_c2c _fft_r2c _log_softmax _safe_softmax _softmax all amax amin any argmax argmin flip glu
    linalg_vector_norm logsumexp max mean median min nansum prod roll sort std sum topk var var_mean
""".split()  # noqa: SIM905


_is_tracing = ContextVar("is_tracing", default=False)
# A call may well refuse a size, and torch would log that as an error.
logging.getLogger(FakeTensor.__module__).addFilter(lambda _: not _is_tracing.get())


def trace(function: Callable[[], Sequence[Tensor]]) -> list[Value]:
    token = _is_tracing.set(True)
    try:
        with torch.no_grad(), _Recorder() as recorder:
            outputs = function()
    finally:
        _is_tracing.reset(token)
    return list(map(recorder.value, outputs))


def blank(shape: Sequence[int], dtype: str) -> Tensor:
    return keras.ops.empty(shape, "int32" if dtype == "string" else dtype)


def seed(shape: Sequence[int], dtype: str) -> Tensor:
    return keras.ops.convert_to_tensor(np.ones(shape, dtype))  # Keras reads it in Python.


class _Recorder(TorchDispatchMode):
    """Runs each operation on tensors that have no values, and notes it."""

    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._seen: dict[int, tuple[Tensor, Value]] = {}  # Holding a tensor keeps its id unique.
        self._fixed_seeds: set[int] = set()

    def value(self, x: Any) -> Value:
        if id(x) in self._seen:
            return self._seen[id(x)][1]
        if torch.is_tensor(x):
            x = x.detach().cpu()
            x = (x.float() if x.dtype == torch.bfloat16 else x).numpy()
        return values.constant(x)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        most = 8 if name in ("detach", "_to_copy") else 2  # Keras reads sizes in Python too.
        is_small = all(not isinstance(x, FakeTensor) and x.numel() <= most for x in tensors)
        of_seeds = tensors and is_small and not any(x.is_floating_point() for x in tensors)
        if name == "full" and not args[0] and type(args[1]) is int:  # It may go into a seed.
            return op(*args, **kwargs)
        if name == "lift_fresh" and of_seeds and args[0].shape == (2,) and not args[0][1]:
            self._fixed_seeds.add(int(args[0][0]))  # Keras makes `[seed, 0]` of an integer.
        if name in ("lift_fresh", "device") or (of_seeds and name not in ("expand", "repeat")):
            return op(*args, **kwargs)
        with self._fake:
            results = op(*args, **kwargs)
        parameters = op._schema.arguments
        given = {p.name: p.default_value for p in parameters} | kwargs
        given.update(zip((p.name for p in parameters), args, strict=False))
        outputs = [y for y in tree_leaves(results) if torch.is_tensor(y)]
        found = [
            self._rule(op, name.removesuffix("_"), index, list(y.shape), given, outputs)
            or values.opaque(name, list(y.shape), list(map(self.value, tensors)))
            for index, y in enumerate(outputs)
        ]
        for y, value in zip(outputs, found, strict=True):
            if op._schema.is_mutable:  # The change also shows in every view of the same memory.
                for key, (other, old) in self._seen.items():
                    if torch._C._is_alias_of(y, other):
                        self._seen[key] = other, values.opaque(name, old.shape, [old, value])
            self._seen[id(y)] = y, value
        return results

    def _noise(self, shape: Sizes, given: dict[str, Any]) -> Value:
        start = given["generator"].initial_seed() if given.get("generator") else None
        return values.noise(shape, [values.constant(start)] * (start in self._fixed_seeds))

    def _rule(
        self, op: Any, name: str, index: int, shape: Sizes, given: dict[str, Any], outputs: Any
    ) -> Value | None:
        given = {key: value for key, value in given.items() if key != "alpha" or value != 1}
        first = next(iter(given.values()))
        x, dim = self.value(first) if torch.is_tensor(first) else Value("", []), given.get("dim")
        numbers = [v for v in given.values() if torch.is_tensor(v) or isinstance(v, int | float)]
        operands, rank = list(map(self.value, numbers)), len(shape)
        match name:
            case "clone" | "detach" | "alias":
                return x
            case "copy" | "fill":
                return values.broadcast(shape, operands[1])
            case "rand" | "randn" | "randint" | "rand_like" | "randn_like":
                return self._noise(shape, given)
            case "bernoulli" | "normal" | "uniform":
                return values.elementwise(name, shape, [self._noise(shape, given), *operands])
            case _ if torch.Tag.pointwise in op.tags or name in _KINDS or name in _ELEMENTWISE:
                return values.elementwise(name, shape, operands, _KINDS.get(name, ""))
            case _ if name in _LOSSES and not given["reduction"]:
                return values.elementwise(name, shape, operands)
            case "nll_loss_forward" | "nll_loss2d_forward" if not given["reduction"] and not index:
                tensors = [self.value(given[key]) for key in ("self", "target")]
                result = "nhw"[:rank]
                return values.labelled(name, shape, tensors, [f"nc{result[1:]}", result], result)
            case "bucketize":
                return values.shifted(name, shape, operands, {})
            case "view_as_real":
                return Value(name, shape, [x], [range(rank - 1)])
            case "reflection_pad1d":
                return values.along(name, shape, [x], [-1])
            case _ if name.removeprefix("new_").removesuffix("_like") in _FILLERS:
                default = _FILLERS[name.removeprefix("new_").removesuffix("_like")]
                return values.broadcast(shape, self.value(given.get("fill_value", default)))
            case "scalar_tensor":
                return self.value(first)
            case "view" | "_unsafe_view" | "unsqueeze" | "squeeze" if "dtype" not in given:
                return values.reshaped(shape, x)
            case "expand" | "repeat":
                return values.tiled(shape, x)
            case "permute":
                return values.transposed(x, given["dims"])
            case "transpose" | "t" if rank > 1:
                a, b = given.get("dim0", 0) % rank, given.get("dim1", 1) % rank
                return values.transposed(x, [{a: b, b: a}.get(i, i) for i in range(rank)])
            case "arange":
                settings = given.get("start", 0), given.get("step", 1)
                return values.counting(shape[0], *map(self.value, settings))
            case "cat" | "stack":
                return values.joined(shape, list(map(self.value, first)), given["dim"])
            case "slice" | "select":
                start = range(x.shape[given["dim"]])[given.get("index", given.get("start")) :].start
                return values.part(shape, x, given["dim"], start, given.get("step", 1))
            case "split" | "split_with_sizes":
                return values.part(
                    shape, x, given["dim"], sum(y.shape[dim] for y in outputs[:index])
                )
            case "unbind":
                return values.part(shape, x, given["dim"], index)
            case "constant_pad_nd":
                before = [*given["pad"][::2], *[0] * rank][:rank]
                return values.padded(shape, x, before[::-1], [self.value(given["value"])])
            case "cumsum" | "cumprod" | "cummax" | "cummin" | "logcumsumexp":
                return values.accumulated(name, x, given["dim"], reverse=False)
            case "tril" | "triu":
                return values.triangle(name, x, operands[1:])
            case "mm" | "bmm":
                return values.multiplied(shape, x, operands[1])
            case "mv":
                return values.labelled(name, shape, operands, ["ik", "k"], "i")
            case "addmm":
                product = values.multiplied(shape, operands[1], operands[2])
                return values.elementwise(name, shape, [x, product, *operands[3:]])
            case "embedding" | "index_select":
                picks = self.value(given.get("indices", given.get("index")))
                return values.gathered(shape, x, picks, dim or 0)
            case "index" if sum(each is not None for each in given["indices"]) == 1:
                *before, picks = given["indices"]
                return values.gathered(shape, x, self.value(picks), len(before))
            case "gather" | "scatter":
                tensors = [self.value(v) for v in numbers if torch.is_tensor(v)]
                return values.along(name, shape, tensors, [given["dim"]])
            case "native_layer_norm":
                return values.along(
                    name, shape, operands, range(-len(given["normalized_shape"]), 0)
                )
            case "convolution" if not given["transposed"]:
                kernel = operands[1].shape[2:]
                gaps, strides, leads = (
                    np.resize(given[key], len(kernel)) for key in ("dilation", "stride", "padding")
                )
                spans = np.subtract(kernel, 1) * gaps + 1
                windows = zip(range(2, rank), spans, strides, leads, strict=True)
                return values.windowed(name, shape, operands, windows, features=1)
            case "avg_pool2d" | "max_pool2d_with_indices":
                return values.along(name, shape, operands, [-2, -1])
            case _ if name in _ALONG_DIM:
                axes = tree_leaves(given.get("dims", dim))
                axes = range(len(x.shape)) if axes in ([], [None]) else axes
                extra = map(self.value, tree_leaves(given.get("shifts", [])))
                kind = "sum" if name == "sum" else ""
                return values.along(name, shape, [*operands[:1], *extra], axes, kind)
        return None


_FILLERS = {"empty": 0, "zeros": 0, "zero": 0, "ones": 1, "full": None}
