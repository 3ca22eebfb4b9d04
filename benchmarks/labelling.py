"""The CRF and the CTC loss against their peers: `python -m benchmarks.labelling`."""

import argparse
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch
import torchcrf
from keras import ops

import keras_varlen as kv
from benchmarks import timing, workloads
from benchmarks.contenders import Contender, finished
from keras_varlen._backend import native, xla

Function = Callable[[Any, Any], Any]  # Of the scores and the lengths


def modes(function: Function, x: np.ndarray, variables: list[Any] | None) -> dict[str, Contender]:
    """The function's result or, with `variables`, its gradients, in each mode of the backend."""

    def step(x: Any, lengths: Any) -> list[Any]:
        if variables is None:
            return [function(x, lengths)]
        _, dx, others = native.differentiate(lambda x: (function(x, lengths), ()), x, variables)
        return [dx, *others]

    def timed(compiled: Callable[..., list[Any]]) -> Contender:
        tensor = ops.array(x)
        return lambda n: finished(compiled(tensor, ops.array(n)))

    if keras.backend.backend() == "torch":
        return {"plain": timed(torch.no_grad()(step) if variables is None else step)}
    if keras.backend.backend() == "jax":
        return {"XLA": timed(xla.jit(step))}
    return {"plain": timed(xla.staged(step)), "XLA": timed(xla.jit(step))}


def crf(
    workload: workloads.Workload, count: int, train: bool, device: str = "cpu"
) -> dict[str, dict[str, Contender]]:
    rng, shape = np.random.default_rng(0), workload.shape[:2]
    x, tags = rng.standard_normal((*shape, count), "float32"), rng.integers(count, size=shape)
    layer, peer = (
        kv.layers.CRF(count, output_mode="tags", use_kernel=False),
        torchcrf.CRF(count, True).to(device),
    )
    layer.build(x.shape)
    weights = peer.transitions, peer.start_transitions, peer.end_transitions
    for weight in weights:
        torch.nn.init.normal_(weight)
    layer.set_weights([weight.detach().cpu().numpy() for weight in weights])
    loss, labels = kv.losses.CRF("sum"), ops.array(tags, "int32")
    scores, peer_labels = (
        torch.tensor(x, device=device, requires_grad=train),
        torch.tensor(tags, device=device),
    )

    def ours(x: Any, lengths: Any) -> Any:
        y = layer(x, valid_length=lengths)
        return loss(labels, y) if train else y

    def theirs(lengths: np.ndarray) -> list[Any]:
        mask = (torch.arange(shape[1]) < torch.tensor(lengths)[:, None]).to(device)
        if train:
            return finished(
                torch.autograd.grad(-peer(scores, peer_labels, mask), [scores, *weights])
            )
        with torch.no_grad():
            return [
                np.array([row + [0] * (shape[1] - len(row)) for row in peer.decode(scores, mask)])
            ]

    return {"ours": modes(ours, x, layer.weights if train else None), "PyTorch": {"": theirs}}


def ctc(
    workload: workloads.Workload, count: int, device: str = "cpu"
) -> dict[str, dict[str, Contender]]:
    """Each label has a token for every four steps of its row."""
    rng, (batch, width, _) = np.random.default_rng(0), workload.shape
    x = rng.standard_normal((batch, width, count), "float32")
    labels = rng.integers(1, count, (batch, width // 4)).astype("int32")
    loss, logits = (
        kv.losses.CTC(reduction="sum"),
        torch.tensor(x, device=device, requires_grad=True),
    )

    def ours(x: Any, lengths: Any) -> Any:
        return loss((ops.array(labels), lengths // 4), kv.layers.SequenceMask()(x, lengths))

    def stock(x: Any, lengths: Any) -> Any:
        return ops.sum(ops.ctc_loss(ops.array(labels), x, lengths // 4, lengths))

    def theirs(lengths: np.ndarray) -> list[Any]:
        given = torch.tensor(labels, device=device), *map(torch.tensor, (lengths, lengths // 4))
        log_p = logits.log_softmax(2).transpose(0, 1)
        return finished(
            torch.autograd.grad(torch.nn.functional.ctc_loss(log_p, *given, 0, "sum"), logits)
        )

    return {"ours": modes(ours, x, []), "Keras": modes(stock, x, []), "PyTorch": {"": theirs}}


def measure(
    libraries: dict[str, dict[str, Contender]], workload: workloads.Workload, rounds: int
) -> list[str]:
    contenders = {(name, mode): f for name in libraries for mode, f in libraries[name].items()}
    # Rounding can settle a near tie between two paths either way, so the norm is compared.
    times = timing.race(contenders, workload, rounds, 2e-2, warm_up=2, size=np.linalg.norm)
    ours = [times["ours", mode] for mode in libraries["ours"]]
    peers = [times[timing.fastest(times, name)] for name in libraries if name != "ours"]
    return [
        " / ".join(map(str, ours)),
        *map(str, peers),
        *(" / ".join(f"{peer.median / own.median:.1f}" for own in ours) for peer in peers),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["CRF", "CTC"], choices=["CRF", "CTC"])
    parser.add_argument("--workloads", nargs="+", default=[w.name for w in workloads.MAIN])
    parser.add_argument("--tags", nargs="+", type=int, default=[9, 64])
    parser.add_argument("--classes", nargs="+", type=int, default=[29])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    chosen = [workloads.BY_NAME[name] for name in args.workloads]
    ours = "Ours, ms: plain / XLA" if keras.backend.backend() == "tensorflow" else "Ours, ms"
    if "CRF" in args.models:
        titles = ours, "`pytorch-crf`", "Ratio"
        timing.table(
            "Workload", "Tags", f"Train. {ours}", *titles[1:], f"Decode. {ours}", *titles[1:]
        )
        for workload in chosen:
            for count in args.tags:
                passes = (
                    measure(crf(workload, count, t), workload, args.rounds) for t in (True, False)
                )
                timing.row(workload.name, count, *(cell for cells in passes for cell in cells))
    if "CTC" in args.models:
        timing.table("Workload", "Classes", ours, "Keras", "PyTorch", "vs Keras", "vs PyTorch")
        for workload in chosen:
            for count in args.classes:
                cells = measure(ctc(workload, count), workload, args.rounds)
                timing.row(workload.name, count, *cells)


if __name__ == "__main__":
    main()
