"""Pretrained models from keras-hub, against their peers: `python -m benchmarks.pretrained`.

The weights come from Hugging Face by name. `make bench` runs it on a Keras that keras-hub supports.
"""

import argparse
import functools
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import keras_hub
import numpy as np
from keras import ops

import keras_varlen as kv
from benchmarks import timing, workloads

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = workloads.BY_NAME["text"]
WORDS = 2000, 5000  # The ids of whole English words, in BERT's vocabulary


def race(
    contenders: dict[str, Callable[[Any], Any]],
    draw: Callable[[np.random.Generator], Any],
    rounds: int,
    agree: Callable[[Any, Any], bool],
) -> dict[str, timing.Timing]:
    """Checks each contender against the first, then times them in turn on new data, in ms."""
    rng, names = np.random.default_rng(0), list(contenders)
    data = draw(rng)
    first = {name: timing.seconds(contenders[name], data) for name in names}
    for name in names:
        if not agree(first[name][1], first[names[0]][1]):
            raise AssertionError(f"{name} disagrees with {names[0]}")
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        data = draw(rng)
        for name in rng.permutation(names):
            times[name].append(1e3 * timing.seconds(contenders[name], data)[0])
            time.sleep(0.05)  # PyTorch's threads go on spinning.
    return {name: timing.Timing.of(times[name], first[name][0]) for name in names}


def report(task: str, times: dict[str, timing.Timing]) -> None:
    for name, own in times.items():
        ratio = own.median / times["Ours"].median
        timing.row(task, name, own, f"{ratio:.2f}", f"{own.first:.1f}")


def sentences(rng: np.random.Generator, count: int) -> list[np.ndarray]:
    lengths = np.rint(rng.lognormal(np.log(TEXT.median), TEXT.sigma, count)).clip(3, TEXT.time)
    return [np.array([101, *rng.integers(*WORDS, int(n) - 2), 102]) for n in lengths]


def padded(rows: list[Any]) -> dict[str, np.ndarray]:
    ids, lengths = kv.pad(rows, dtype="int32")
    mask = (np.arange(ids.shape[1]) < lengths[:, None]).astype("int32")
    return {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": mask}


def encoder(*head: keras.Layer) -> keras.Model:
    """MiniLM's sentence vectors, which are the mean of the valid steps."""
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{MINILM}")
    steps = backbone(backbone.input)["sequence_output"]
    y = keras.layers.GlobalAveragePooling1D()(steps, mask=backbone.input["padding_mask"])
    return keras.Model(backbone.input, functools.reduce(lambda x, layer: layer(x), head, y))


def embedding(rounds: int, count: int = 512) -> None:
    """Each contender starts from texts, which the same library splits into ids."""
    from sentence_transformers import SentenceTransformer

    peer, stock = SentenceTransformer(MINILM), encoder()
    seconds, copy = timing.seconds(functools.partial(kv.convert, skip_padding=True), stock)

    def ids_of(texts: list[str]) -> list[list[int]]:
        return peer.tokenizer(texts)["input_ids"]

    def ours(texts: list[str]) -> np.ndarray:
        rows = ids_of(texts)
        data = {"token_ids": rows, "segment_ids": [[0] * len(row) for row in rows]}
        return kv.predict(copy, data, verbose=0)

    def in_sorted_batches(texts: list[str]) -> np.ndarray:
        rows = ids_of(texts)
        order = np.argsort(list(map(len, rows)))
        batches = (padded([rows[i] for i in order[n : n + 32]]) for n in range(0, len(rows), 32))
        return np.concatenate(list(map(stock.predict_on_batch, batches)))[np.argsort(order)]

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        """keras-hub approximates the activation, and sentence-transformers scales its vectors."""
        a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        return np.abs(a - b).max() < 2e-3

    def draw(rng: np.random.Generator) -> list[str]:
        return peer.tokenizer.batch_decode(sentences(rng, count), skip_special_tokens=True)

    contenders = {"Keras, sorted batches": in_sorted_batches, "Ours": ours}
    contenders["sentence-transformers"] = peer.encode
    report(f"Embed {count} sentences", race(contenders, draw, rounds, agree))
    timing.row("`kv.convert`", "Ours", "-", "-", f"{seconds:.1f}")


def trainer(is_ours: bool) -> Callable[[list[np.ndarray]], Any]:
    keras.utils.set_random_seed(0)
    model = encoder(keras.layers.Dense(2))
    model = kv.convert(model, skip_padding=True) if is_ours else model
    model.compile(keras.optimizers.Adam(2e-5), "mse")
    return lambda rows: model.train_on_batch(padded(rows), np.ones((len(rows), 2), "float32"))


def first_two_steps(is_ours: bool) -> float:
    step, rng = trainer(is_ours), np.random.default_rng(1)
    return sum(timing.seconds(step, sentences(rng, 16))[0] for _ in "ab")


def tuning(rounds: int, steps: int = 8) -> None:
    first = {}
    for name in ("Keras", "Ours"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            first[name] = pool.submit(first_two_steps, name == "Ours").result()
    contenders = {
        name: functools.partial(lambda step, data: list(map(step, data)), trainer(name == "Ours"))
        for name in first
    }
    times = race(
        contenders,
        lambda rng: [sentences(rng, 16) for _ in range(steps)],
        rounds,
        lambda a, b: np.allclose(a[0], b[0], rtol=0.2),  # They draw different dropout.
    )
    times = {name: own._replace(first=first[name]) for name, own in times.items()}
    report(f"Fine-tune on {steps} random batches of 16", times)


def without_cache(model: keras.Model, steps: int) -> Callable[..., Any]:
    """A compiled loop that runs the backbone on whole rows for each token."""
    from keras_varlen._backend import native

    def loop(ids: Any, lengths: Any) -> Any:
        places = ops.arange(ids.shape[1], dtype="int32")

        def step(number: Any, ids: Any) -> Any:
            ends = (lengths + number)[:, None]
            y = model.backbone({"token_ids": ids, "padding_mask": ops.cast(places < ends, "int32")})
            last = ops.take_along_axis(y, ends[..., None] - 1, 1)
            best = ops.argmax(model.backbone.token_embedding(last, reverse=True), -1)
            return ops.where(places == ends, ops.cast(best, "int32"), ids)

        return ops.fori_loop(0, steps, step, ids)

    return native.staged_with(loop, model.variables, True)


def causal_lm(name: str) -> keras.Model:
    return keras_hub.models.CausalLM.from_preset(f"hf://{name}", preprocessor=None, dtype="float32")


def generation(rounds: int) -> None:
    generating(rounds, causal_lm(GPT2), steps=128, without_xla=True)


def smollm(rounds: int) -> None:
    model = causal_lm(SMOLLM)
    generating(min(rounds, 3), model, steps=64)
    timing.row("`kv.convert`", "Ours", "-", "-", f"{timing.seconds(kv.convert, model)[0]:.1f}")


def generating(
    rounds: int, model: Any, steps: int, longest: int = 32, without_xla: bool = False
) -> None:
    """The loop without a cache takes as long for each token, so it is timed on a few of them."""
    twin, few = type(model)(model.backbone), min(steps, 6)
    model.compile(sampler="greedy", jit_compile=True)
    twin.compile(sampler="greedy", jit_compile=False)
    uncached = without_cache(model, few)

    def on_padded(run: Callable[[np.ndarray, np.ndarray], Any], count: int = steps) -> Any:
        def contender(prompts: list[np.ndarray]) -> list[np.ndarray]:
            ids, lengths = kv.pad(prompts, max_length=longest + steps, dtype="int32")
            rows = ops.convert_to_numpy(run(ids, lengths))
            return [row[n : n + count] for row, n in zip(rows, lengths, strict=True)]

        return contender

    def by_hub(task: Any) -> Callable[[Any], Any]:
        def run(ids: np.ndarray, lengths: np.ndarray) -> Any:
            x = {"token_ids": ids, "padding_mask": np.arange(ids.shape[1]) < lengths[:, None]}
            return task.generate(x, stop_token_ids=None)["token_ids"]

        return on_padded(run)

    def draw(rng: np.random.Generator) -> list[np.ndarray]:
        lengths = [longest, *rng.choice(range(longest // 4, longest), 7, replace=longest < 10)]
        return [rng.integers(model.backbone.vocabulary_size // 10, size=n) for n in lengths]

    def ours(prompts: list[np.ndarray]) -> list[np.ndarray]:
        return kv.decoding.generate(model, prompts, max_new_tokens=steps)

    def agree(a: Any, b: Any) -> bool:
        return np.array_equal(a, np.array(b)[:, : len(a[0])])

    slow = f"A compiled loop without a cache, scaled from {few} tokens"
    contenders = {"Ours": ours, "keras-hub, XLA": by_hub(model)}
    if without_xla and keras.backend.backend() == "tensorflow":
        contenders["keras-hub, plain"] = by_hub(twin)
    contenders[slow] = on_padded(lambda *x: uncached(*map(ops.convert_to_tensor, x)), few)
    times = race(contenders, draw, rounds, agree)
    times[slow] = times[slow]._replace(median=times[slow].median * steps / few)
    report(f"Generate {steps} tokens for 8 prompts", times)


def main() -> None:
    parts = {each.__name__: each for each in (embedding, tuning, generation, smollm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    timing.table("Task", "Contender", "ms", "Time over ours", "First call, s")
    for name in args.parts:
        parts[name](args.rounds)


if __name__ == "__main__":
    main()
