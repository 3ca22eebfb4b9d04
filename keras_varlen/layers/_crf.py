"""A conditional random field, as the last layer of a tagger."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_varlen._backend import native
from keras_varlen._backend.types import Shape, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import at_least_float32, check_choice, check_count
from keras_varlen._engine.labelling.chain import Chain
from keras_varlen._keras import compiled, from_keras, running
from keras_varlen.layers._base import Function, SequenceLayer, with_mask

_OUTPUT_MODES = ("one_hot", "tags", "marginals")


@keras.saving.register_keras_serializable("keras_varlen")
class CRF(SequenceLayer):
    """A linear-chain conditional random field, which scores a row's tags as a whole.

    It takes the place of a tagger's last `Dense(num_tags, "softmax")`, and trains with
    `kv.losses.CRF()` in any output mode. The input is `(batch, time, features)`. Padded outputs
    are zero, and the mask goes on. Under mixed precision the chain and the outputs stay in float32.

    Args:
        num_tags: The number of tags. Padding needs none.
        output_mode: `"one_hot"` gives the best (Viterbi) path as `(batch, time, num_tags)`, which
            Keras' accuracy understands. `"tags"` gives the same path as int32 `(batch, time)`.
            `"marginals"` gives the probability of each tag at each step.
        forbidden: Pairs `(previous, next)` of tags that may not follow one another. None in a
            pair is the start or the end of a row. See `kv.decoding.bio_forbidden`.
        use_kernel: Whether the layer projects its input to a score for each tag, as a `Dense`
            would. With False, the input is those scores.
        kernel_initializer: As in `keras.layers.Dense`.
        kernel_regularizer: As in `keras.layers.Dense`.
        transitions_regularizer: A penalty on the transitions.

    Attributes:
        transitions: The learned score of each pair `[previous, next]`, which starts at zero.
        start_scores: The learned score of each tag as a row's first.
        end_scores: The learned score of each tag as a row's last.

    Examples:
        >>> crf = kv.layers.CRF(2, output_mode="tags", forbidden=[(1, 1)], use_kernel=False)
        >>> scores = np.array([[[0.0, 2.0], [0.0, 1.0], [0.0, 3.0], [0.0, 9.0]]])
        >>> keras.ops.convert_to_numpy(crf(scores, valid_length=[3])).tolist()
        [[1, 0, 1, 0]]
    """

    time_behaviour = "global"

    _keywords = None, "valid_length", "mask", "output_mode"

    def __init__(
        self,
        num_tags: int,
        *,
        output_mode: str = "one_hot",
        forbidden: Iterable[tuple[int | None, int | None]] | None = None,
        use_kernel: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        transitions_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        check_count("num_tags", 0 if num_tags is None else num_tags, 1)
        check_choice("output_mode", output_mode, _OUTPUT_MODES)
        super().__init__(**kwargs)
        self.num_tags, self.output_mode, self.use_kernel = int(num_tags), output_mode, use_kernel
        self._allowed = _allowed_transitions([] if forbidden is None else forbidden, self.num_tags)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.transitions_regularizer = keras.regularizers.get(transitions_regularizer)

    @property
    def forbidden(self) -> list[tuple[int | None, int | None]]:
        """The pairs of tags that may not follow one another."""
        tags = [*range(self.num_tags), None]
        return [(tags[previous], tags[tag]) for previous, tag in np.argwhere(~self._allowed)]

    def build(self, input_shape: Shape) -> None:
        features = input_shape[-1] if self.use_kernel else self.num_tags
        if len(input_shape) != 3 or features is None or input_shape[-1] != features:
            last = "features" if self.use_kernel else self.num_tags
            raise ValueError(
                f"Layer {self.name!r} needs an input of shape (batch, time, {last}). Received "
                f"shape {input_shape}. A recurrent layer before it needs `return_sequences=True`."
            )
        if self.use_kernel:
            self.kernel = self.add_weight(
                name="kernel",
                shape=(features, self.num_tags),
                initializer=self.kernel_initializer,
                regularizer=self.kernel_regularizer,
            )
            self.bias = self._add_scores("bias", 1)
        self.transitions = self._add_scores("transitions", 2, self.transitions_regularizer)
        self.start_scores = self._add_scores("start_scores", 1)
        self.end_scores = self._add_scores("end_scores", 1)

    def _add_scores(self, name: str, rank: int, regularizer: Any = None) -> keras.Variable:
        shape = (self.num_tags,) * rank
        return self.add_weight(
            name=name, shape=shape, initializer="zeros", regularizer=regularizer, autocast=False
        )

    def call(
        self,
        inputs: Tensor,
        valid_length: Any = None,
        mask: Tensor | None = None,
        output_mode: str | None = None,
    ) -> Tensor:
        """Tags each row.

        Args:
            inputs: Features of shape `(batch, time, features)`.
            valid_length: Each row's length, unless the input has a Keras mask.
            mask: A boolean `(batch, time)` mask, in place of the input's own.
            output_mode: Takes the place of the layer's own in this call.
        """
        mode = self._mode(output_mode)
        self._refuse_stock_scores(mode)
        x, mask = self._masked_input(inputs, valid_length, mask)
        chain = self._chain(x, masking.full_mask(x) if mask is None else mask)
        if mode == "marginals":
            y = chain.marginals()
        else:
            y, scores = chain.viterbi()
            if mode == "one_hot":
                hot = ops.expand_dims(y, 2) == ops.arange(self.num_tags, dtype="int32")
                y = masking.fill(ops.cast(hot, scores.dtype), y >= 0, np.nan)
                y = masking.fill(y, chain.mask)
        return chain._replace(is_decoded=mode != "marginals").attach_to(with_mask(y, mask))

    def _refuse_stock_scores(self, mode: str) -> None:
        """Keras' own losses and metrics would give NaN or a wrong figure, and no word of why."""
        if mode == "marginals" or (step := running.current.get()) is None:
            return
        losses, metrics = compiled.scores_of(step.model, self)
        if step.kind == "train" and any(map(_is_stock, losses)):
            raise ValueError(
                f"The best path of CRF {self.name!r} has no gradient, so Keras' own losses "
                "cannot train it. Compile the model with `kv.losses.CRF()`."
            )
        names = [str(getattr(x, "name", x)) for x in filter(_is_stock, metrics)]
        is_misread = any(x == "acc" or x.endswith("_accuracy") for x in names)
        is_misread |= "accuracy" in metrics
        if mode == "tags" and is_misread and step.kind != "predict":
            raise ValueError(
                f"Keras' accuracy would take the steps of the tags of {self.name!r} for classes. "
                "Use `kv.metrics.Masked('accuracy')`, or the layer's default output_mode."
            )

    def _mode(self, given: str | None) -> str:
        mode = self.output_mode if given is None else given
        check_choice("output_mode", mode, _OUTPUT_MODES)
        return mode

    def _chain(self, x: Tensor, mask: Tensor) -> Chain:
        scores = masking.fill(x, mask)
        if self.use_kernel:
            scores = ops.matmul(ops.cast(scores, self.compute_dtype), self.kernel)
        scores = ops.cast(scores, self._chain_dtype)

        def weight(variable: keras.Variable, allowed: np.ndarray) -> Tensor:
            value = ops.cast(at_least_float32(native.read(variable)), scores.dtype)
            return masking.fill(value, native.from_numpy(allowed), -np.inf)

        if self.use_kernel:
            scores = scores + ops.cast(self.bias, scores.dtype)
        place, nothing = masking.running_count(mask), masking.constant(0, scores)
        is_first, is_last = place == 1, place == ops.expand_dims(masking.count(mask), 1)
        starts = weight(self.start_scores, self._allowed[-1, :-1])
        ends = weight(self.end_scores, self._allowed[:-1, -1])
        for is_there, bonus in (is_first, starts), (is_last, ends):
            scores = scores + native.where(ops.expand_dims(is_there, 2), bonus, nothing)
        return Chain.of(scores, weight(self.transitions, self._allowed[:-1, :-1]), mask)

    @property
    def _chain_dtype(self) -> str:
        return "float64" if self.compute_dtype == "float64" else "float32"

    def rematerialized_call(self, layer_call: Function, *args: Any, **kwargs: Any) -> Function:
        return layer_call  # The chain would not cross the boundary of `keras.RematScope`.

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.compute_output_spec(keras.KerasTensor(input_shape)).shape

    def compute_output_spec(
        self, inputs: Tensor, *args: Any, output_mode: str | None = None, **kwargs: Any
    ) -> keras.KerasTensor:
        if self._mode(output_mode) == "tags":
            return keras.KerasTensor(inputs.shape[:2], "int32")
        return keras.KerasTensor((*inputs.shape[:2], self.num_tags), self._chain_dtype)

    def get_config(self) -> dict[str, Any]:
        names = ["num_tags", "output_mode", "use_kernel"]
        names += ["kernel_initializer", "kernel_regularizer", "transitions_regularizer"]
        own = keras.saving.serialize_keras_object({name: getattr(self, name) for name in names})
        return {**super().get_config(), **own, "forbidden": list(map(list, self.forbidden))}


def _is_stock(score: Any) -> bool:
    return isinstance(score, str) or from_keras(score)


def _allowed_transitions(forbidden: Iterable[Any], count: int) -> np.ndarray:
    """A table `[previous, next]`, whose last row is the start and whose last column is the end."""
    allowed = np.ones((count + 1, count + 1), bool)
    for pair in forbidden:
        tags = list(pair) if np.ndim(pair) == 1 else []
        ids = [tag for tag in tags if tag is not None]
        are_ids = all(np.asarray(tag).dtype.kind in "iu" and 0 <= tag < count for tag in ids)
        if len(tags) != 2 or not ids or not are_ids:
            raise ValueError(
                f"`forbidden` must hold pairs (previous, next) of tags from 0 to {count - 1}, "
                f"with None for the start or the end of a row. Received the entry {pair!r}."
            )
        allowed[tuple(count if tag is None else tag for tag in tags)] = False
    return allowed
