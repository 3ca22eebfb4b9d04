"""The ATen operations of a call as a program. `__init__.py` documents the functions."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from keras_varlen._backend.programs import values
from keras_varlen._backend.programs.values import Program, Sizes, Value
from keras_varlen._backend.types import Tensor

# Those that torch does not tag as pointwise
_ELEMENTWISE = """
    _prelu_kernel _to_copy add complex div floor_divide hardswish log_sigmoid_forward mul
    native_dropout sub
""".split()  # noqa: SIM905
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss
""".split()  # noqa: SIM905
_ALONG_DIM = """
    _fft_c2c _fft_r2c all amax amin any argmax argmin flip glu
    linalg_vector_norm max mean median min nansum prod roll sort std sum topk var var_mean
""".split()  # noqa: SIM905
_FILLERS = {"empty": 0, "zeros": 0, "zero": 0, "ones": 1, "full": None}
# The shapes and the routes of a value hold these settings already.
_SIZES = "size", "shape", "end", "split_size", "split_sizes", "repeats"


def trace(function: Callable[[], Sequence[Tensor]], gradients: bool) -> Program:
    # A call may well refuse a size, and torch would log that as an error.
    logger, thread = logging.getLogger(FakeTensor.__module__), threading.get_ident()
    logger.addFilter(is_elsewhere := lambda record: record.thread != thread)
    try:
        with torch.set_grad_enabled(gradients), _Recorder() as recorder:
            outputs = function()
        found, writes = list(map(recorder.value, outputs)), list(recorder.writes)
        with torch.no_grad(), recorder:
            backward = recorder.backward(outputs)
        return Program(found, writes, list(map(recorder.value, backward)))
    finally:
        logger.removeFilter(is_elsewhere)


def blank(shape: Sequence[int], dtype: str) -> Tensor:
    x = keras.ops.empty(shape, "int32" if dtype == "string" else dtype)
    if x.is_floating_point() and torch.is_grad_enabled():  # Autograd then notes what it meets.
        return x.requires_grad_().clone()
    return x


def seed(shape: Sequence[int], dtype: str) -> Tensor:
    return keras.ops.convert_to_tensor(np.ones(shape, dtype))  # Keras reads it in Python.


class _Recorder(TorchDispatchMode):
    """Runs each operation on tensors that have no values, and notes it."""

    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._seen: dict[int, tuple[Tensor, Value]] = {}  # Holding a tensor keeps its id unique.
        self._fixed_seeds: set[int] = set()
        self._fresh: dict[int, Tensor] = {}  # The real tensors that the call has made itself
        self._bases: dict[int, Tensor] = {}  # The tensor that each view shows
        self.writes: list[Value] = []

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
        is_small = all(id(x) not in self._seen and x.numel() <= most for x in tensors)
        of_seeds = tensors and is_small and not any(x.is_floating_point() for x in tensors)
        if name == "lift_fresh" and of_seeds and args[0].shape == (2,) and not args[0][1]:
            self._fixed_seeds.add(int(args[0][0]))  # Keras makes `[seed, 0]` of an integer.
        is_seed = of_seeds and name not in ("expand", "repeat") and not op._schema.is_mutable
        may_be_seed = name == "full" and not args[0] and type(args[1]) is int
        if name in ("lift_fresh", "device") or is_seed or may_be_seed:
            result = op(*args, **kwargs)
            if op.is_view and name != "lift_fresh":
                self._bases |= {id(y): self._base(args[0]) for y in tree_leaves(result)}
            self._fresh |= {id(y): y for y in tree_leaves(result)}
            return result
        is_detached = not torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        with self._fake:
            results = op(*args, **kwargs)
        parameters = op._schema.arguments
        given = {p.name: p.default_value for p in parameters} | kwargs
        given.update(zip((p.name for p in parameters), args, strict=False))
        outputs = [y for y in tree_leaves(results) if torch.is_tensor(y)]
        found = [self._result(op, index, given, outputs) for index in range(len(outputs))]
        for y, value in zip(outputs, found, strict=True):
            self._seen[id(y)] = y, value
            value.is_detached |= is_detached and not any(value is self.value(x) for x in tensors)
            if op.is_view:
                self._bases[id(y)] = self._base(args[0])
        for p in (p for p in parameters if p.alias_info and p.alias_info.is_write):
            for x in tree_leaves(given[p.name]):
                unknown = values.opaque(name, x.shape, list(map(self.value, tensors)))
                self._write(x, found[0] if found else unknown)
        return results

    def _base(self, x: Tensor) -> Tensor:
        return self._bases.get(id(x), x)

    def _write(self, x: Tensor, value: Value) -> None:
        """The change also shows in every view of the same memory."""
        base = self._base(x)
        if not isinstance(base, FakeTensor) and id(base) not in self._fresh:
            self.writes.append(value)
        others = [base, *(y for y, _ in self._seen.values() if self._base(y) is base)]
        for y in {id(y): y for y in others if y is not x}.values():
            self._seen[id(y)] = y, values.opaque(value.name, y.shape, [self.value(y), value])
        self._seen[id(x)] = x, value

    def backward(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """What each `autograd.Function` behind these tensors computes on the way back."""
        nodes = list(dict.fromkeys(y.grad_fn for y in outputs))
        found, seen = [], set(nodes)
        for node in nodes:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                arriving = [torch.empty(y.shape, dtype=y.dtype) for y in node._input_metadata]
                self._seen |= {id(d): (d, values.gradient(d.shape)) for d in arriving}
                found += [d for d in tree_leaves(node.apply(*arriving)) if d is not None]
            earlier = [x for x, _ in getattr(node, "next_functions", ()) if x not in seen]
            nodes += dict.fromkeys(earlier)
            seen.update(earlier)
        return found

    def _result(self, op: Any, index: int, given: dict[str, Any], outputs: Any) -> Value:
        """Whatever its rule leaves out is still an operand or a setting of the result."""
        name, y = op.overloadpacket.__name__.removesuffix("_"), outputs[index]
        tensors = [self.value(x) for x in tree_leaves(given) if torch.is_tensor(x)]
        if name in ("clone", "detach", "alias"):
            return tensors[0]
        found = self._rule(op, name, index, list(y.shape), given, outputs)
        if found is None:
            found = values.opaque(name, list(y.shape), tensors)
        else:
            given = {key: each for key, each in given.items() if key not in _SIZES}
        plain = (each for each in tree_leaves(given) if isinstance(each, int | float | str))
        if not any(found is x for x in tensors):
            found.dtype = str(y.dtype).removeprefix("torch.")
            is_operand = found.op in ("", "move") or found.labels or found.kind == "join"
            found.settings = repr(list(plain)) if is_operand else given.get("rounding_mode")
        return found

    def _noise(self, shape: Sizes, given: dict[str, Any]) -> Value:
        start = given["generator"].initial_seed() if given.get("generator") else None
        return values.noise(shape, [values.constant(start)] * (start in self._fixed_seeds))

    def _attention(self, given: dict[str, Any]) -> Value:
        """Any of the fused kernels, as the operations that define it."""
        q, k, v = (self.value(given[name]) for name in ("query", "key", "value"))
        # Several heads may share keys, so those heads are read together.
        pairs, heads = [*q.shape[:-1], k.shape[-2]], "h" if q.shape[1] == k.shape[1] else "g"
        scores = values.einsum(f"bhqd,b{heads}kd->bhqk", pairs, [q, k])
        scores = values.elementwise("mul", pairs, [scores, self.value(given.get("scale") or 1)])
        if (bias := given.get("attn_mask", given.get("attn_bias"))) is not None:
            scores = values.elementwise("add", pairs, [scores, self.value(bias)])
        if given["is_causal"]:
            scores = values.band(scores, None, values.constant(0), -np.inf)
        terms = [values.softmax("softmax", pairs, scores, [-1]), v]
        return values.einsum(f"bhqk,b{heads}ke->bhqe", [*q.shape[:-1], v.shape[-1]], terms)

    def _rule(
        self, op: Any, name: str, index: int, shape: Sizes, given: dict[str, Any], outputs: Any
    ) -> Value | None:
        given = {key: value for key, value in given.items() if key != "alpha" or value != 1}
        first = next(iter(given.values()))
        x = self.value(first) if torch.is_tensor(first) else Value("", [])
        dim: Any = given.get("dim")
        numbers = [v for v in given.values() if torch.is_tensor(v) or isinstance(v, int | float)]
        operands, rank = list(map(self.value, numbers)), len(shape)
        tensors = [v for v, each in zip(operands, numbers, strict=True) if torch.is_tensor(each)]
        filler = name.removeprefix("new_").removesuffix("_like")
        match name:
            case "copy" | "fill":
                return values.broadcast(shape, operands[1])
            case "rand" | "randn" | "randint" | "rand_like" | "randn_like":
                return self._noise(shape, given)
            case "bernoulli" | "normal" | "uniform":
                return values.elementwise(name, shape, [self._noise(shape, given), *operands])
            case "masked_fill":
                return values.elementwise("where", shape, [*operands[1:], x])
            case "rsub" if len(operands) == 2:
                return values.elementwise("sub", shape, operands[::-1])
            case "clamp":
                ends = (None if given[k] is None else self.value(given[k]) for k in ("min", "max"))
                return values.clipped(shape, x, *ends)
            case _ if ("alpha" in given and name in ("add", "sub")) or given.get("rounding_mode"):
                return values.elementwise(f"{name} with a setting", shape, operands)
            case _ if torch.Tag.pointwise in op.tags or name in _ELEMENTWISE:
                return values.elementwise(name, shape, [x] if name == "_to_copy" else operands)
            case _ if name in _LOSSES and not given["reduction"]:
                return values.elementwise(name, shape, operands)
            case "nll_loss_forward" | "nll_loss2d_forward" if rank and not index:
                return values.einsum("nc...,n...,c->n...", shape, tensors, name)
            case _ if name.lstrip("_") in ("softmax", "safe_softmax", "log_softmax", "logsumexp"):
                return values.softmax(name, shape, x, tree_leaves(dim) or range(len(x.shape)))
            case _ if name.startswith("_scaled_dot_product") and not index and rank == 4:
                return self._attention(given)
            case "bucketize":
                return values.shifted(name, shape, operands, {})
            case "view_as_real":
                return Value(name, shape, [x], [range(rank - 1)])
            case _ if filler in _FILLERS:
                return values.broadcast(
                    shape, self.value(given.get("fill_value", _FILLERS[filler]))
                )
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
                start, step = given.get("start", 0), given.get("step", 1)
                return values.counting(shape[0], self.value(start), self.value(step))
            case "cat" | "stack":
                return values.joined(shape, list(map(self.value, first)), dim)
            case "slice" | "select":
                start = range(x.shape[dim])[given.get("index", given.get("start")) :].start
                return values.part(shape, x, dim, start, given.get("step", 1))
            case "split" | "split_with_sizes":
                return values.part(shape, x, dim, sum(y.shape[dim] for y in outputs[:index]))
            case "unbind":
                return values.part(shape, x, dim, index)
            case "constant_pad_nd":
                before = [*given["pad"][::2], *[0] * rank][:rank]
                return values.padded(shape, x, before[::-1], [self.value(given["value"])])
            case "cumsum" | "cumprod" | "cummax" | "cummin" | "logcumsumexp":
                return values.accumulated(name, x, dim, reverse=False)
            case "tril":
                return values.band(x, None, operands[1])
            case "triu":
                return values.band(x, self.value(-given["diagonal"]), None)
            case "mm" | "bmm" | "mv":
                equation = "ik,k->i" if name == "mv" else "...ik,...kj->...ij"
                return values.einsum(equation, shape, tensors)
            case "addmm":
                terms = [x, values.einsum("ik,kj->ij", shape, tensors[1:])]
                is_plain = given["beta"] == 1 and "alpha" not in given
                scales = [] if is_plain else operands[3:]
                return values.elementwise("add" if is_plain else name, shape, terms + scales)
            case "embedding" | "index_select":
                picks = self.value(given.get("indices", given.get("index")))
                return values.gathered(shape, x, picks, dim or 0)
            case "index" if sum(each is not None for each in given["indices"]) == 1:
                *before, picks = given["indices"]
                return values.gathered(shape, x, self.value(picks), len(before))
            case "index" if all(each is not None and each.ndim == 1 for each in given["indices"]):
                return values.picked(shape, x, list(map(self.value, given["indices"])))
            case "count_nonzero":
                flags = values.elementwise("ne", x.shape, [x, values.constant(0)])
                return values.along("sum", shape, [flags], tree_leaves(dim) or range(len(x.shape)))
            case "gather" | "scatter" if (
                len({tuple(np.delete(y.shape, dim)) for y in tensors}) == 1
            ):
                # A smaller index would reach only the first rows and steps.
                return values.along(name, shape, tensors, [dim])
            case "native_layer_norm":
                axes: Any = range(-len(given["normalized_shape"]), 0)
                return values.along(name, shape, operands, axes)
            case "convolution" if not given["transposed"]:
                settings = (
                    np.resize(given[k], rank - 2) for k in ("dilation", "stride", "padding")
                )
                windows = range(2, rank), operands[1].shape[2:], *settings
                return values.windowed(name, shape, operands, windows, features=1)
            case "avg_pool2d" | "max_pool2d_with_indices" | "reflection_pad1d":
                return values.along(name, shape, operands, [-1] if "1d" in name else [-2, -1])
            case _ if name in _ALONG_DIM:
                axes = tree_leaves(given.get("dims", dim))
                axes = range(len(x.shape)) if axes in ([], [None]) else axes
                extra = map(self.value, tree_leaves(given.get("shifts", [])))
                name = f"arg{name}" if index and name in ("max", "min") else name
                return values.along(name, shape, [*operands[:1], *extra], axes)
        return None
