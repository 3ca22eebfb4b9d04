"""`kv.decoding.generate`: continues prompts with the stream of a causal model."""

import functools
import math
import numbers
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import limits, masking
from keras_varlen._core.values import check_count, check_integer, dtype_of, to_numpy, to_tensor
from keras_varlen._inputs.examples import Examples
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_examples
from keras_varlen._keras import sublayers
from keras_varlen._reading.shapes import max_width
from keras_varlen._tools.predict.predictor import kept_with
from keras_varlen._tools.predict.rounded_shapes import rounded_rows, rounded_width
from keras_varlen._tools.stream.program import StreamProgram
from keras_varlen._tools.stream.stream import Machine
from keras_varlen.decoding._search import Loop

_ROUNDING = 32  # A cache's length is a multiple of this, so that few lengths are compiled.


def generate(
    model: keras.Model,
    prompts: Any,
    *,
    max_new_tokens: int,
    end_id: int | Sequence[int] | None = None,
    beam_width: int = 1,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | Sequence[int] | None = None,
    axes: Any = None,
) -> list[np.ndarray]:
    """Continues prompts of any lengths with a causal model, which computes each token once.

    The model may be anything that `kv.stream` takes: a Transformer, or a recurrent or
    convolutional model. All prompts run as one batch, in one compiled loop that stops when all
    rows have ended. Each row's tokens are those that the model gives for that prompt alone.

    Args:
        model: A built model from ids to one output: the logits or the probabilities of the next
            token, at each step or at the last.
        prompts: The unpadded ids of each prompt. If the model has other inputs, such as a source
            to translate, give a dict or tuple as for `kv.predict`. Leave out `resets`.
        max_new_tokens: The most tokens that a row gains.
        end_id: The id that ends a row, or a list of such ids. It is the last of that row's tokens.
        beam_width: Above 1, a row is the likeliest of so many hypotheses, which are kept as in
            `beam_search`. This does not combine with sampling.
        temperature: With 0, the likeliest token is taken. Otherwise tokens are sampled, from the
            logits divided by this.
        top_k: Sample only among so many of the likeliest tokens.
        top_p: Sample only among the fewest of those that have this share of their probability.
        seed: A seed for each prompt, with which a sampled row does not depend on its batch. A
            single integer makes the whole call repeat, and gives each row other noise. By default
            that is drawn from the seed that `keras.utils.set_random_seed` sets.
        axes: What each input is, where the model does not show it, as in `kv.stream`.

    Returns:
        Each prompt's new tokens, as an int32 array.

    Raises:
        ValueError: If the model cannot stream, or a row would outgrow its table of positions.

    Examples:
        >>> successor = keras.layers.Embedding(4, 4, weights=[np.roll(np.eye(4), 1, axis=1)])
        >>> model = keras.Sequential([keras.Input((None,), dtype="int32"), successor])
        >>> found = kv.decoding.generate(model, [[0], [3, 2]], max_new_tokens=5, end_id=3)
        >>> [row.tolist() for row in found]
        [[1, 2, 3], [3]]
        >>> options = {"max_new_tokens": 9, "temperature": 1.0}
        >>> both = kv.decoding.generate(model, [[3, 2], [0]], seed=[7, 8], **options)
        >>> both[1].tolist() == kv.decoding.generate(model, [[0]], seed=[8], **options)[0].tolist()
        True
    """
    check_integer("max_new_tokens", max_new_tokens)
    check_count("max_new_tokens", max_new_tokens, 1, limits.DECODED_STEPS)
    check_integer("beam_width", beam_width)
    check_count("beam_width", beam_width, 1)
    check_count("top_k", top_k, 1)
    ends = _integers("end_id", [] if end_id is None else end_id).ravel().tolist()
    seeds = _integers("seed", random.getrandbits(64) if seed is None else seed)
    if not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
        raise ValueError(f"`temperature` must be 0 or more. Received: {temperature=}")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"`top_p` must be above 0, and at most 1. Received: {top_p=}")
    if not temperature and (top_k is not None or top_p is not None):
        raise ValueError("`top_k` and `top_p` limit sampling. Give a `temperature` above 0 too.")
    if temperature and beam_width > 1:
        raise ValueError(
            f"A beam search does not sample. Leave out either {temperature=} or {beam_width=}."
        )

    with kept_with(model, may_be_stateful=True) as kept:
        read = functools.partial(read_examples, makes_masks=True, makes_resets=True)
        signature = read(kept.inputs, prompts, axes).signature
        if len(signature.levels) > 1:  # The data show a memory, which the model alone may not.
            axes = {each.name: each.entry for each in signature.inputs}
        generator = kept.get(("generate", repr(axes)), lambda: _Generator(kept.inputs, axes))
        examples = read(kept.inputs, prompts, generator.axes)
        if max(ends, default=0) >= generator.vocabulary:
            raise ValueError(f"The model has {generator.vocabulary} ids. Received: {end_id=}")
        if seeds.ndim and len(seeds) != len(examples):
            raise ValueError(f"`seed` has {len(seeds)} seeds, for {len(examples)} prompts.")
        own = seeds if seeds.ndim else [(seeds.item(), row) for row in range(len(examples))]
        keys = [np.random.default_rng(each).integers(2**31, size=max_new_tokens) for each in own]
        sampling = _Sampling(np.float32(temperature), np.float32(top_p or 1), np.int32(keys))
        way = _Way(int(beam_width), bool(temperature), top_k, (top_p or 1) < 1)
        return generator(examples, max_new_tokens, ends, way, sampling)


def _integers(name: str, value: Any) -> np.ndarray:
    """One integer or a list of them, none negative, as an array of Python's integers."""
    found = np.array(to_numpy(value) if ops.is_tensor(value) else value, object)
    for each in found if found.ndim else [found.item()]:
        check_integer(name, each)
        check_count(name, each, 0)
    return found


class _Way(NamedTuple):
    """The options that decide what is compiled."""

    beams: int
    samples: bool
    top_k: int | None
    has_top_p: bool


class _Sampling(NamedTuple):
    """The options that are tensors, so that new values need no compile."""

    temperature: Tensor
    top_p: Tensor
    keys: Tensor  # (batch, steps): a random int32 for each token, from the seed of its row


class _Generator:
    """The program of a model, and its compiled loops."""

    def __init__(self, inputs: ModelInputs, axes: Any) -> None:
        self._program = program = StreamProgram(inputs, axes, parts=True)
        self._model, self.axes, signature = inputs.model, program.declared_axes, program.signature
        own = [index for index, each in enumerate(signature.data) if each.axes == program.axis]
        self._flags = [i for i in own if inputs.uses[signature.data[i].index].is_resets]
        self._own, own = own, [i for i in own if i not in self._flags]
        if len(own) != 1 or len(signature.data[own[0]].shape) > 1:
            raise signature.error(
                "`generate` can supply only one sequence, of ids of shape (batch, time). Give a "
                "memory its own label. An input for `resets` must reach its layers unchanged."
            )
        self._place, self._ids = own[0], signature.data[own[0]]
        y, *others = tree.flatten(program.outputs)
        if others or y.ndim != 2 + (id(y) in program.clocks):
            raise ValueError(
                f"Model {self._model.name!r} must have one output, with a score for each id."
            )
        self.vocabulary, self._dtype = y.shape[-1], y.dtype
        tables = (
            x.input_dim for x in sublayers(self._model) if isinstance(x, keras.layers.Embedding)
        )
        # A model may read more ids than it gives, such as one that starts a row.
        self._known = min((n for n in tables if n >= self.vocabulary), default=self.vocabulary)
        self._machine = functools.cache(functools.partial(Machine, program))
        self._compiled = functools.cache(self._compile)
        self._too_long: set[int] = set()
        self._sees_holes = self._ids.padding_value is not None and bool(program.hole_readers)

    def __call__(
        self, examples: Examples, steps: int, ends: list[int], way: _Way, sampling: _Sampling
    ) -> list[np.ndarray]:
        count, axis = len(examples), self._program.axis
        indices = [*range(count), *[count - 1] * (rounded_rows(count) - count)]
        longest = {level: max(int(n.max()), 1) for level, n in examples.longest.items()}
        length = self._cache_length(longest[axis] + steps - 1)
        check_count("beam_width * length", way.beams * length, 1, limits.STEPS)
        widths = longest | {axis: min(rounded_width(longest[axis]), length)}
        x, lengths = examples.batch(indices, widths)
        ids, valid = x[self._place], np.arange(widths[axis]) < lengths.pop(axis)[:, None]
        if any(x[index].any() for index in self._flags):
            raise ValueError("A prompt is one sequence, so give only its ids, and no `resets`.")
        if self._ids.padding_value is not None and not self._program.signature.takes_lengths(axis):
            # Only at the ends is that id padding. Inside a prompt, the model's own mask decides.
            seen = np.cumsum(is_token := valid & (ids != self._ids.padding_value), axis=1)
            valid = is_token | ((seen > 0) & (seen < seen[:, -1:]))
        if not valid.any(axis=1).all():
            row = valid.any(axis=1).argmin()
            raise ValueError(f"Prompt {row} has no token. Give it the id that starts a row.")
        if (unknown := valid & ((ids < 0) | (ids >= self._known))).any():  # XLA would not raise.
            row = unknown.any(axis=1).argmax()
            raise ValueError(
                f"Prompt {row} has the id {ids[unknown][0]}, but the model knows {self._known}."
            )
        # The loop begins with each prompt's last token, so the others need no logits.
        last = np.arange(len(ids)), widths[axis] - 1 - valid[:, ::-1].argmax(axis=1)
        valid[last] = False
        beams = tree.map_structure(
            lambda part: np.repeat(part, way.beams, 0), (x, list(lengths.values()), valid)
        )
        keys = np.pad(sampling.keys[indices], [(0, 0), (0, length - steps)])
        numbers = ids[last].astype("int32"), np.int32(steps), np.array(ends or [-1], "int32")
        given = tree.map_structure(to_tensor, (*beams, *numbers, sampling._replace(keys=keys)))
        tokens, counts, scores = map(to_numpy, self._compiled(length, way)(*given))
        if np.isnan(scores).any():
            problem = f"Model {self._model.name!r} gave NaN for prompt {np.isnan(scores).argmax()}"
            if self._sees_holes and way.beams > 1:
                raise self._masked_id(f"{problem}, as it does when a beam has")
            causes = "a NaN in its weights, or a row longer than its table of positions"
            if readers := [*self._program.hole_readers.values()]:
                causes = f"a step that the model masks and {readers[0].name!r} may read, {causes}"
            raise ValueError(f"{problem}. Look for {causes}.")
        new = [row[:n].copy() for row, n in zip(tokens[:count], counts, strict=False)]
        for row, own in enumerate(new if self._sees_holes else ()):
            if self._ids.padding_value in (*ids[row][valid[row]], *own[:-1]):
                raise self._masked_id(f"Row {row} has")
        return new

    def _masked_id(self, subject: str) -> ValueError:
        return ValueError(
            f"{subject} the masked id {self._ids.padding_value} inside it, which some layers of "
            f"{self._model.name!r} would read and others skip. Pass that id as `end_id`, or if "
            "this is the original, try `kv.convert(model)`."
        )

    def _cache_length(self, needed: int) -> int:
        """A rounded length, unless the model's table of positions ends before that."""
        check_count("prompt length + max_new_tokens", needed, 1, limits.DECODED_STEPS)
        rounded = -(-needed // _ROUNDING) * _ROUNDING
        return max_width(self._machine, (rounded, needed), self._too_long)[0]

    def _compile(self, length: int, way: _Way) -> Callable[..., Any]:
        if self._machine(length).has_strides:
            raise ValueError(
                f"Model {self._model.name!r} must give one output for each token. Give its windows "
                "`padding='causal'` and no strides."
            )
        run = functools.partial(self._run, length, way)
        return native.staged_with(run, self._model.variables, True)

    def _run(
        self,
        length: int,
        way: _Way,
        x: list[Tensor],
        lengths: list[Tensor],
        valid: Tensor,
        first: Tensor,
        steps: Tensor,
        ends: Tensor,
        sampling: _Sampling,
    ) -> tuple[Tensor, ...]:
        """`x`, `lengths` and `valid` have a row for each beam, the others one for each prompt."""
        machine, ids, rows = self._machine(length), x[self._place], valid.shape[0]
        advance = machine.started(x, lengths)
        prompt = advance([x[index] for index in self._own], valid, machine.initial_state(rows))
        has_hole = self._masks_a_token(ids, prompt.seen)
        one = masking.first_steps(ops.ones((rows,), "int32"), 1)

        def step(number: Tensor, last: Tensor, carried: Nest) -> tuple[Tensor, Nest]:
            before, state = carried
            token = ops.cast(ops.expand_dims(last, 1), ids.dtype)
            chunk = [x[index][:, :1] if index in self._flags else token for index in self._own]
            outputs, masks, state, seen = advance(chunk, one, state)
            [y] = tree.flatten(outputs)
            if masks:  # The model skips an id that it takes for padding.
                y = masking.select(masks[0][:, 0], y[:, 0], before)
            scores = _logits_of(y) if way.samples or way.beams > 1 else y
            if self._sees_holes and way.beams > 1:  # A beam that is dropped would go unnoticed.
                scores = masking.fill(scores, last != self._ids.padding_value, math.nan)
            if self._program.hole_readers:
                is_known = ~(has_hole | self._masks_a_token(token, seen))
                scores = masking.fill(scores, is_known, math.nan)
            if way.samples:
                scores = _noisy(scores, number, sampling, way)
            return scores, (y, state)

        carried = ops.zeros((rows, self.vocabulary), self._dtype), prompt.state
        beams = Loop(way.beams, length, ends).run(step, first, carried, steps)
        return beams.tokens[:, 0], beams.lengths[:, 0], beams.log_probability[:, 0]

    def _masks_a_token(self, ids: Tensor, seen: dict[Any, tuple[Tensor, Tensor]]) -> Tensor:
        """The rows in which a layer masks a token that another may read, and its id hides that."""
        found = ops.zeros(ids.shape, "bool")
        for given, unskipped in (seen[clock] for clock in self._program.hole_readers):
            found = found | (given & ~unskipped)
        if self._ids.padding_value is not None:
            found = found & ops.not_equal(ids, self._ids.padding_value)
        return ops.any(found, axis=1)


def _noisy(logits: Tensor, step: Tensor, options: _Sampling, way: _Way) -> Tensor:
    """Logits with Gumbel noise, which makes each the largest with its own probability."""
    logits = logits / options.temperature
    if way.top_k is not None and way.top_k < logits.shape[1]:
        least = ops.min(ops.top_k(logits, way.top_k)[0], axis=1, keepdims=True)
        logits = ops.where(logits >= least, logits, -math.inf)
    if way.has_top_p:
        logits = ops.where(logits >= _least_in_nucleus(logits, options.top_p), logits, -math.inf)
    # A backend's generator takes one seed for the whole batch, so the noise is a hash instead.
    keys = ops.take(options.keys, ops.reshape(step, (1,)), axis=1)
    bits = _hashed(ops.bitwise_xor(keys, _hashed(ops.arange(logits.shape[1], dtype="int32"))))
    uniform = (ops.cast(_high_bits(bits, 23), "float32") + 0.5) / 2**23
    return logits - ops.log(-ops.log(uniform))


def _hashed(x: Tensor) -> Tensor:
    """The finaliser of MurmurHash3, on int32. Each bit of `x` flips each of the result's."""
    x = ops.bitwise_xor(x, _high_bits(x, 16)) * (0x85EBCA6B - 2**32)
    x = ops.bitwise_xor(x, _high_bits(x, 19)) * (0xC2B2AE35 - 2**32)
    return ops.bitwise_xor(x, _high_bits(x, 16))


def _high_bits(x: Tensor, count: int) -> Tensor:
    return ops.bitwise_and(ops.right_shift(x, 32 - count), 2**count - 1)


def _logits_of(outputs: Tensor) -> Tensor:
    """A row that is nowhere negative and sums to 1 holds probabilities."""
    rounding = 1e-2 if "16" in dtype_of(outputs) else 1e-4
    y = ops.cast(outputs, "float32")
    is_whole = ops.abs(ops.sum(y, axis=1, keepdims=True) - 1) < rounding
    return ops.where(is_whole & ops.all(y >= 0, axis=1, keepdims=True), ops.log(y), y)


def _least_in_nucleus(logits: Tensor, top_p: Tensor) -> Tensor:
    """The least logit among the fewest tokens that have `top_p` of the probability.

    A bisection takes a few passes over the vocabulary, where sorting it would outlast the model.
    """
    p = ops.softmax(logits, axis=1)

    def halve(_: Tensor, bounds: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        middle = (bounds[0] + bounds[1]) / 2
        is_enough = ops.sum(ops.where(logits >= middle, p, 0), axis=1, keepdims=True) >= top_p
        return ops.where(is_enough, middle, bounds[0]), ops.where(is_enough, bounds[1], middle)

    high = ops.max(logits, axis=1, keepdims=True)
    return ops.fori_loop(0, 28, halve, (high - 64, high + 1))[0]
