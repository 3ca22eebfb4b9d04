"""Training on `Chunks` against padded batches of the whole series: `python -m benchmarks.chunks`.

Each round is one call of `fit` on series of new lengths. The clock counts making the batches too.
"""

import argparse
import functools
from typing import Any

import keras
import numpy as np

import keras_varlen as kv
from benchmarks.timing import row, seconds, table
from benchmarks.workloads import BY_NAME, Workload

Rows = list[np.ndarray]


def _padded(workload: Workload, x: Rows, y: Rows) -> dict[str, Any]:
    x, y, valid = (kv.pad(rows)[0] for rows in (x, y, [np.ones(len(each)) for each in x]))
    return {"x": x, "y": y, "sample_weight": valid, "batch_size": workload.batch}


def _chunked(workload: Workload, width: int, x: Rows, y: Rows) -> dict[str, Any]:
    return {"x": kv.data.Chunks(x, y, batch_size=workload.batch, width=width)}


def _stock(workload: Workload) -> keras.Model:
    x = keras.Input((workload.time, workload.features))
    hidden = keras.layers.LSTM(workload.units, return_sequences=True)(keras.layers.Masking()(x))
    return keras.Model(x, keras.layers.Dense(1)(hidden))


def _ours(workload: Workload, width: int) -> keras.Model:
    x = keras.Input((width, workload.features), workload.batch)
    lengths = keras.Input((), workload.batch, "int32")
    resets = keras.Input((width,), workload.batch, "bool")
    lstm = kv.layers.LSTM(workload.units, return_sequences=True, stateful=True)
    hidden = lstm(kv.layers.SequenceMask()(x, lengths), resets=resets)
    return keras.Model((x, lengths, resets), keras.layers.Dense(1)(hidden))


def measure(workload: Workload, widths: list[int], batches: int, rounds: int) -> None:
    """The learning rate is 0, so all contenders must report the same loss."""
    contenders = {"Keras": (_stock(workload), functools.partial(_padded, workload))}
    for width in widths:
        data = functools.partial(_chunked, workload, width)
        contenders[f"`Chunks`, width {width}"] = _ours(workload, width), data
    for model, _ in contenders.values():
        model.set_weights(contenders["Keras"][0].get_weights())
        loss = keras.losses.MeanSquaredError("mean_with_sample_weight")
        model.compile(keras.optimizers.Adam(0.0), loss)

    def fit(model: keras.Model, data: Any, x: Rows) -> float:
        return model.fit(**data(x, [each[:, :1] for each in x]), verbose=0).history["loss"][0]

    rng, times, steps = np.random.default_rng(0), {key: [] for key in contenders}, []
    for count in [1] + [batches] * rounds:  # The first call compiles.
        lengths = np.hstack([workload.lengths(rng) for _ in range(count)])
        x = [rng.standard_normal((n, workload.features), "float32") for n in lengths]
        found = {key: seconds(fit, *each, x) for key, each in contenders.items()}
        if count == 1:  # Keras would weigh the steps of several batches unequally.
            losses = [loss for _, loss in found.values()]
            np.testing.assert_allclose(losses, losses[0], rtol=1e-4)
        steps.append(lengths.sum())
        for key, (time, _) in found.items():
            times[key].append(time)
    rates = {key: np.median(np.divide(steps, own)[1:]) for key, own in times.items()}
    for name, rate in rates.items():
        speed = f"{rate:,.0f} ({rate / rates['Keras']:.1f})"
        row(workload.name, name, speed, f"{times[name][0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["long", "uniform"], choices=BY_NAME)
    parser.add_argument("--widths", nargs="+", type=int, default=[128])
    parser.add_argument("--batches", type=int, default=8, help="of whole series, in a round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    table("Workload", "Contender", "Valid steps a second (over Keras')", "First call, s")
    for name in args.workloads:
        measure(BY_NAME[name], args.widths, args.batches, args.rounds)


if __name__ == "__main__":
    main()
