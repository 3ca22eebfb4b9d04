"""A Transformer block in `SkipPadding`, and a user's cell: `python -m benchmarks.any_layer`."""

import argparse
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_varlen as kv
from benchmarks import models, timing, workloads
from benchmarks.contenders import Case, Contender, finished


class CellCase(Case):
    def _layers(self, module: Any, **extra: Any) -> list[keras.Layer]:
        cell = models.LayerNormLSTMCell(self.workload.units)
        options = {"engine": extra["engine"]} if "engine" in extra else {}
        layer = module.RNN(cell, return_sequences=True, zero_output_for_mask=True, **options)
        layer.build(self.workload.shape)
        return [layer]

    def pytorch(self, train: bool, device: str = "cpu") -> dict[str, Contender]:
        return {}  # It has no layer that runs a user's cell.


class BlockCase(Case):
    def _layers(self, module: Any, **extra: Any) -> list[keras.Layer]:
        block = models.TransformerBlock(self.workload.units)
        block.build((None, None, self.workload.units))
        return [kv.layers.SkipPadding(block) if module is kv.layers else block]

    def function(self, module: Any, **options: Any) -> tuple[Callable[..., Any], list[Any]]:
        run, variables = super().function(module)
        if module is kv.layers:
            return run, variables

        def zeroed(x: Any, lengths: Any) -> Any:
            mask = ops.arange(x.shape[1], dtype="int32") < lengths[:, None]
            return ops.where(mask[..., None], run(x, lengths), 0)

        return zeroed, variables

    def pytorch(self, train: bool, device: str = "cpu") -> dict[str, Contender]:
        """In inference its encoder skips padding too, with nested tensors."""
        import torch

        layer = self._torch_module().to(device)
        modules = {"masked": layer} | (
            {} if train else {"nested": torch.nn.TransformerEncoder(layer, 1)}
        )
        x = torch.tensor(self.x, device=device, requires_grad=train)
        dy, is_mixed = torch.tensor(self.dy, device=device), self.dtype != "float32"

        def mode(module: Any) -> Contender:
            def run(lengths: np.ndarray) -> list[Any]:
                padding = (torch.arange(x.shape[1]) >= torch.tensor(lengths)[:, None]).to(device)
                with (
                    torch.set_grad_enabled(train),
                    torch.autocast(device, torch.bfloat16, is_mixed),
                ):
                    y = module(x, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)
                sources = [x, *module.parameters()]
                return finished(torch.autograd.grad(y, sources, dy) if train else [y])

            module.train(train)
            return run

        return {name: mode(module) for name, module in modules.items()}

    def _torch_module(self) -> Any:
        import torch

        units = self.workload.units
        module = torch.nn.TransformerEncoderLayer(
            units,
            models.heads(units),
            models.EXPANSION * units,
            0.0,
            layer_norm_eps=models.EPSILON,
            batch_first=True,
        )
        *inner, output = zip(self.weights[:8:2], self.weights[1:8:2], strict=True)
        values = [
            np.concatenate([kernel.reshape(units, units).T for kernel, _ in inner]),
            np.concatenate([bias.ravel() for _, bias in inner]),
            output[0].reshape(units, units).T,
            *(w.T for w in (output[1], *self.weights[8:])),
        ]
        for parameter, value in zip(module.parameters(), values, strict=True):
            parameter.data.copy_(torch.tensor(value))
        return module


CASES = {
    "Transformer": (BlockCase, workloads.BLOCKS),
    "Layer-norm LSTM": (CellCase, [*workloads.MAIN, workloads.OTHER[0]]),
}


def measure(case: Case, train: bool, rounds: int) -> None:
    modes = {"ours": case.ours(train), "Keras": case.stock(train), "PyTorch": case.pytorch(train)}
    contenders = {(name, mode): f for name in modes for mode, f in modes[name].items()}
    # Rounding moves a few values across a ReLU's kink, so no single gradient is compared.
    times = timing.race(contenders, case.workload, rounds, warm_up=10, size=np.linalg.norm)
    ours, lengths = (
        [("ours", mode) for mode in modes["ours"]],
        case.workload.lengths(np.random.default_rng(0)),
    )
    stock, *torch = (timing.fastest(times, name) for name in ("Keras", "PyTorch") if modes[name])

    def each(keys: list[Any], show: Callable[[Any], Any]) -> str:
        return " / ".join(str(show(key)) for key in keys) or "-"

    timing.row(
        case.model,
        case.workload.name,
        "train" if train else "infer",
        *(each(keys, times.get) for keys in (ours, [stock], torch)),
        each(ours, lambda key: f"{times[stock].median / times[key].median:.2f}"),
        each(torch, lambda key: f"{times[key].median / times[ours[0]].median:.2f}"),
        each([*ours, stock], lambda key: f"{times[key].first:.1f}"),
        each([*ours, stock], lambda key: f"{timing.peak_megabytes(contenders[key], lengths):.0f}"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--workloads", nargs="+", help="by default all")
    parser.add_argument("--passes", nargs="+", default=["train", "infer"])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    ours = "plain / XLA" if keras.backend.backend() == "tensorflow" else "ours"
    timing.table(
        *(
            "Model",
            "Workload",
            "Pass",
            f"Ours, ms: {ours}".removesuffix(": ours"),
            "Keras",
            "PyTorch",
        ),
        *("vs Keras", "vs PyTorch", f"First call, s: {ours} / Keras", f"Peak MB: {ours} / Keras"),
    )
    for name in args.models:
        kind, known = CASES[name]
        for workload in (w for w in known if w.name in (args.workloads or [w.name])):
            for each in args.passes:
                measure(kind(name, workload), each == "train", args.rounds)


if __name__ == "__main__":
    main()
