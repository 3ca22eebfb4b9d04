"""The same recurrent model in keras_varlen, stock Keras and PyTorch, as timed functions.

Each contender maps lengths to results: the outputs in inference, and in training the
gradients of the input and of every weight, the input's first.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_varlen as kv
from benchmarks.workloads import Workload

Contender = Callable[[np.ndarray], list[Any]]
MODELS = ("LSTM", "GRU", "BiLSTM x2")


@dataclass
class Case:
    """One model on one workload, with the weights and data that all contenders share."""

    model: str
    workload: Workload
    sequences: bool = True  # False: only the final state is returned
    dtype: str = "float32"
    resets: bool = False  # Whether our layers start a new sequence at every 13th step

    def __post_init__(self) -> None:
        keras.utils.set_random_seed(0)  # For the weights
        rng, (batch, width, _) = np.random.default_rng(0), self.workload.shape
        size = self.workload.units * (2 if self.model == "BiLSTM x2" else 1)
        self.x = rng.standard_normal(self.workload.shape, "float32")
        self.dy = rng.standard_normal(
            (batch, width, size) if self.sequences else (batch, size), "float32"
        )
        self.weights = [w for layer in self._layers(keras.layers) for w in layer.get_weights()]

    @property
    def policy(self) -> str:
        return self.dtype if self.dtype == "float32" else f"mixed_{self.dtype}"

    def flop(self, lengths: np.ndarray, train: bool) -> float:
        """The matmul operations of the real steps."""
        per_step = sum(2 * w.size for w in self.weights if w.ndim == 2 and len(w) > 2)
        return float(lengths.sum()) * per_step * (3 if train else 1)

    def _layers(self, module: Any, **extra: Any) -> list[keras.Layer]:
        batch, width, features = self.workload.shape
        policy = self.policy
        options = {"return_sequences": self.sequences, "dtype": policy, **extra}
        if self.sequences:
            options["zero_output_for_mask"] = True
        units = self.workload.units
        if self.model != "BiLSTM x2":
            layers, sizes = [getattr(module, self.model)(units, **options)], [features]
        else:
            layers = [
                module.Bidirectional(module.LSTM(units, **options), dtype=policy) for _ in "ab"
            ]
            sizes = [features, 2 * units]
        for layer, size in zip(layers, sizes, strict=True):
            layer.build((batch, width, size))
        return layers

    def function(
        self, module: Any, **options: Any
    ) -> tuple[Callable[..., Any], list[keras.Variable]]:
        """`f(x, lengths)` made of the layers of `module`, and its weights."""
        layers = self._layers(module, **options)
        variables = [v for layer in layers for v in layer.weights]
        for variable, value in zip(variables, self.weights, strict=True):
            variable.assign(value)

        def run(x: Any, lengths: Any) -> Any:
            mask = ops.arange(x.shape[1], dtype="int32") < lengths[:, None]
            given = {"valid_length": lengths} if module is kv.layers else {"mask": mask}
            if self.resets:  # The flags move with the lengths, so each call has new ones.
                given["resets"] = (
                    ops.arange(x.shape[1], dtype="int32") + lengths[:, None]
                ) % 13 < 1
            for layer in layers:
                x = layer(x, **given)
            return ops.cast(x, "float32")

        return run, variables

    def keras_modes(self, module: Any, train: bool, **options: Any) -> dict[str, Contender]:
        """On a GPU, TensorFlow's plain mode calls cuDNN, and XLA needs `use_cudnn=False`."""
        run, variables = self.function(module, **options)
        x, dy = ops.convert_to_tensor(self.x), ops.convert_to_tensor(self.dy)
        if keras.backend.backend() == "jax":
            return {"XLA": _on_jax(run, variables, x, dy, train)}
        if keras.backend.backend() == "torch":
            return {"plain": _on_torch(run, variables, x, dy, train)}
        import tensorflow as tf

        def mode(jit: bool) -> Contender:
            avoids_cudnn = jit and self.model != "SimpleRNN"
            run, variables = self.function(
                module, **options | ({"use_cudnn": False} if avoids_cudnn else {})
            )
            graph = tf.function(
                tensorflow_step(run, variables, train), jit_compile=jit, autograph=False
            )
            return lambda lengths: finished(graph(x, tf.constant(lengths), dy))

        return {"plain": mode(False), "XLA": mode(True)}

    def ours(self, train: bool, **options: Any) -> dict[str, Contender]:
        return self.keras_modes(kv.layers, train, **options)

    def stock(self, train: bool) -> dict[str, Contender]:
        return self.keras_modes(keras.layers, train)

    def pytorch(self, train: bool, device: str = "cpu") -> dict[str, Contender]:
        import torch
        from torch.nn.utils import rnn

        dtype = getattr(torch, self.dtype)
        module = self._torch_module().to(device, dtype)
        x = torch.tensor(self.x, device=device, dtype=dtype, requires_grad=train)
        dy = torch.tensor(self.dy, device=device, dtype=dtype)

        def packed(lengths: Any) -> Any:
            y, _ = module(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
            return rnn.pad_packed_sequence(y, True, total_length=x.shape[1])[0]

        def padded(lengths: Any) -> Any:
            valid = (torch.arange(x.shape[1]) < lengths[:, None]).to(device)
            return torch.where(valid[..., None], module(x)[0], 0)

        def mode(forward: Callable[[Any], Any]) -> Contender:
            def run(lengths: np.ndarray) -> list[Any]:
                with torch.set_grad_enabled(train):
                    results = [forward(torch.tensor(lengths, dtype=torch.int64))]
                if train:
                    results = torch.autograd.grad(results, [x, *module.parameters()], dy)
                return finished(results)

            return run

        # Without packing, the backward direction would start in the padding.
        modes = [packed] if module.bidirectional else [packed, padded]
        return {forward.__name__: mode(forward) for forward in modes}

    def _torch_module(self) -> Any:
        import torch

        features, units = self.workload.features, self.workload.units
        if self.model == "BiLSTM x2":
            module = torch.nn.LSTM(features, units, 2, batch_first=True, bidirectional=True)
        else:
            module = getattr(torch.nn, self.model.removeprefix("Simple"))(
                features, units, batch_first=True
            )
        values = []
        for kernel, recurrent, bias in zip(*[iter(self.weights)] * 3, strict=True):
            parts = [kernel.T, recurrent.T, *(bias if bias.ndim == 2 else (bias, 0 * bias))]
            if self.model == "GRU":  # PyTorch has the reset gate first.
                parts = [
                    np.concatenate([p[units : 2 * units], p[:units], p[2 * units :]]) for p in parts
                ]
            values += parts
        for parameter, value in zip(module.parameters(), values, strict=True):
            parameter.data.copy_(torch.tensor(value))
        return module


def tensorflow_step(run: Any, variables: list[keras.Variable], train: bool) -> Callable[..., Any]:
    import tensorflow as tf

    def step(x: Any, lengths: Any, dy: Any) -> list[Any]:
        if not train:
            return [run(x, lengths)]
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = run(x, lengths)
        return tape.gradient(y, [x, *variables], dy)

    return step


def finished(results: Sequence[Any]) -> list[Any]:
    """The tensors of any library, once its device has computed them."""
    first = results[0]
    if hasattr(first, "block_until_ready"):
        return [each.block_until_ready() for each in results]
    if getattr(first, "is_cuda", False):
        sys.modules["torch"].cuda.synchronize()
    elif "GPU" in str(first.device):
        sys.modules["tensorflow"].test.experimental.sync_devices()
    return list(results)


def _on_torch(run: Any, variables: list[keras.Variable], x: Any, dy: Any, train: bool) -> Contender:
    import torch

    sources = [x.detach().requires_grad_(train), *(v.value for v in variables)]

    def step(lengths: np.ndarray) -> list[Any]:
        with torch.set_grad_enabled(train):
            y = run(sources[0], ops.convert_to_tensor(lengths))
        return finished(torch.autograd.grad(y, sources, dy) if train else [y])

    return step


def _on_jax(run: Any, variables: list[keras.Variable], x: Any, dy: Any, train: bool) -> Contender:
    import jax

    @jax.jit
    def step(inputs: list[Any], lengths: Any, dy: Any) -> list[Any]:
        def pure(inputs: list[Any]) -> Any:
            with keras.StatelessScope(list(zip(variables, inputs[1:], strict=True))):
                return run(inputs[0], lengths)

        return jax.vjp(pure, inputs)[1](dy)[0] if train else [pure(inputs)]

    inputs = [x, *(v.value for v in variables)]
    return lambda lengths: finished(step(inputs, lengths, dy))
