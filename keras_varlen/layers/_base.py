"""How this package's layers receive lengths, masks and ragged input, and hand masks on."""

import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core import lengths as _lengths
from keras_varlen._core import masking
from keras_varlen._core.checks import PaddingWarning
from keras_varlen._core.values import is_float, is_tensor, is_traced, to_tensor
from keras_varlen._keras import (
    get_mask,
    hooks,
    in_symbolic_scope,
    is_loading,
    running,
    set_mask,
    sublayers,
)
from keras_varlen._reading import read
from keras_varlen._reading.nodes import call_of, history, mask_rank
from keras_varlen.layers import _inner

Function = Callable[..., Nest]


class SequenceLayer(keras.Layer):
    """A layer whose first argument is a batch of sequences.

    Subclasses attach masks to their outputs in `call`, since a mask that comes from
    lengths is beyond the reach of `compute_mask`.
    """

    _depth = 1  # 2 if the layer also takes a `(batch, time, inner)` mask
    # For each positional argument, the keyword under which Keras gets it instead, if any
    _keywords: tuple[str | None, ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "valid_length" in inspect.signature(self.call).parameters:
            self.autocast = False  # Casting would round lengths and sentinels.
        self.supports_masking = True
        self._ragged: bool | None = None  # Decided by the first input that shows it

    @native.no_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        args, kwargs = self._prepare_call(*self._arranged(args, kwargs))
        if (lengths := kwargs.get("valid_length")) is not None:
            kwargs["valid_length"] = self._prepare_lengths(lengths)
        if isinstance(args[0], np.ndarray):
            args = (to_tensor(args[0]), *args[1:])
        inputs = self._sequences(args, kwargs)
        self._note_raggedness(inputs)
        running.meet_model()
        masks = (value for name, value in kwargs.items() if name.endswith("mask"))
        if isinstance(inputs[0], keras.KerasTensor) and all(x is None for x in (lengths, *masks)):
            self._refuse_lost_mask(inputs)

        with _inner.own_penalty(self):
            outputs = super().__call__(*args, **kwargs)

        if isinstance(inputs[0], keras.KerasTensor):
            sources = [*map(get_mask, inputs), *tree.flatten(kwargs.get("mask"))]
            rank = max((len(mask.shape) for mask in sources if mask is not None), default=0)
            if lengths is not None or self._ragged:
                rank = 3 if _lengths.is_two_levels(lengths) else 2
            self._mark_symbolic(inputs[0], outputs, rank)
        return outputs

    def _arranged(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The same arguments, with the first by position and those of `_keywords` by name."""
        if not args:
            if (first := next(iter(inspect.signature(self.call).parameters))) not in kwargs:
                raise TypeError(f"The call of layer {self.name!r} lacks its argument `{first}`.")
            args = (kwargs.pop(first),)
        pairs = list(itertools.zip_longest(args, self._keywords[: len(args)]))
        named = {name: x for x, name in pairs if name}
        return tuple(x for x, name in pairs if not name), dict(**named, **kwargs)

    def _prepare_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Sees the arguments before Keras does. Lengths must leave as a keyword."""
        return args, kwargs

    def _sequences(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """The arguments whose steps and mask the outputs follow."""
        return tree.flatten(args[0])

    def _prepare_lengths(self, lengths: Any) -> Any:
        """Lengths in a form that Keras hands to `call` unharmed."""
        _lengths.refuse_two_levels(lengths, f"Layer {self.name!r}")
        if is_traced(lengths):
            _lengths.check_traced_lengths(lengths)
            return lengths
        if isinstance(lengths, list | tuple) and any(map(is_traced, lengths)):
            return ops.stack(lengths)
        # Keras would reject a list, and some backends would wrap a huge length.
        return _lengths.host_lengths(lengths)

    def _mark_symbolic(self, x: keras.KerasTensor, outputs: Nest, rank: int) -> None:
        """Gives symbolic outputs their masks. `rank` is that of the input's mask, or 0."""
        for y in self._masked_outputs(outputs, rank > 1):
            with_symbolic_mask(y, 3 if self._depth > 1 and rank == 3 else 2)

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        """The symbolic outputs that will carry a mask when the model runs."""
        return tree.flatten(outputs) if input_is_masked else []

    def _refuse_lost_mask(self, inputs: list[keras.KerasTensor]) -> None:
        """Raises if symbols have no mask, but hold the steps of a tensor that had one."""
        is_stepwise = getattr(self, "time_behaviour", None) == "stepwise"
        is_harmless = is_stepwise and not isinstance(self, keras.layers.BatchNormalization)
        if is_harmless or hooks.is_quiet() or any(map(mask_rank, inputs)):
            return
        if lost := where_lost(inputs[0]):
            message = (
                f"Layer {self.name!r} would take padding for data: the mask of its input was "
                f"{lost}, or pass this layer a `mask`."
            )
            if not is_loading():
                raise ValueError(message)
            warnings.warn(f"{message} `kv.convert` repairs a saved model.", PaddingWarning, 3)

    def _note_raggedness(self, inputs: list[Any]) -> None:
        symbolic = isinstance(inputs[0], keras.KerasTensor)
        if any(x.ragged if symbolic else native.is_ragged(x) for x in inputs):
            self.supports_jit = False  # XLA would compile again for each ragged batch.
            self._ragged = self._ragged is not False
        elif not (symbolic or in_symbolic_scope()):
            if self._ragged:
                raise TypeError(
                    f"Layer {self.name!r} was built on ragged input but received a dense "
                    "tensor, whose padding it would take for data. Pass a "
                    "`tf.RaggedTensor`. To export the model, use `kv.export`: "
                    "`model.export` makes ragged inputs dense."
                )
            self._ragged = False

    def _masked_input(
        self, inputs: Nest, valid_length: Any, mask: Nest, side: str = "right"
    ) -> tuple[Nest, Tensor | None]:
        """The inputs, made dense, and their one checked mask if they have any."""
        flat = tree.flatten(inputs)
        attached = [get_mask(x) for x in flat]
        # With several tensor arguments, Keras leaves `mask` unfilled.
        explicit = [m for m in tree.flatten(mask) if not any(m is a for a in attached)]
        for index, x in enumerate(flat):
            if native.is_ragged(x):
                flat[index], attached[index] = _to_dense(x, attached[index])
            _lengths.check_rank(flat[index], "inputs")
        masks = _lengths.one_mask(explicit), _lengths.one_mask(attached)
        mask = _lengths.choose_mask(flat[0], valid_length, *masks, side, self._depth)
        return tree.pack_sequence_as(inputs, flat), mask

    def rematerialized_call(self, layer_call: Function, *args: Any, **kwargs: Any) -> Function:
        """What Keras runs in place of `call`, for a layer made under `keras.RematScope`."""
        if model := running.rematerialised_round(self):
            raise ValueError(
                f"Model {model.name!r} was made under `keras.RematScope`, so Keras would drop the "
                "masks of its outputs. Make only the layers there, and the model outside the scope."
            )
        # A second run would draw other dropout masks, move statistics twice or add a loss twice.
        flat, inner = tree.flatten((args, kwargs)), sublayers(self)[1:]
        has_effects = self.non_trainable_variables or any(x.activity_regularizer for x in inner)
        if has_effects or any(map(native.is_ragged, flat)) or not any(map(_has_gradient, flat)):
            return layer_call
        remat = super().rematerialized_call
        return _keeping_masks(lambda call: remat(call, *args, **kwargs), layer_call)

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        return {**config, "ragged": True} if config and self._ragged else config

    def build_from_config(self, config: dict[str, Any]) -> None:
        if config.get("ragged"):
            self._ragged, self.supports_jit = True, False
        super().build_from_config(config)


class ReducingLayer(SequenceLayer):
    """A layer that reduces time away, and with it the mask."""

    time_behaviour = "reduction"

    def _masked_outputs(self, outputs: Nest, input_is_masked: bool) -> list[Tensor]:
        return []

    def compute_mask(self, inputs: Tensor, previous_mask: Nest = None) -> None:
        return None


def leave_xla_for_ragged() -> None:
    """Turns XLA off, from the next batch on, for the model whose step is being traced.

    On an accelerator Keras turns it on before it has seen a batch. A ragged tensor has another
    size in each batch, so each would be a compile.
    """
    step = running.current.get() if native.on_accelerator() and native.shapes_are_static() else None
    if step is not None and step.model.jit_compile:
        cure = "To keep XLA, pad the batches, as `kv.fit` does."
        running.leave_xla(step.model, "would compile each batch of ragged tensors anew", cure)


def _to_dense(ragged: Any, mask: Any) -> tuple[Tensor, Tensor]:
    if any(size is None for size in ragged.shape[2:]):
        raise ValueError(
            f"Only the time axis may be ragged. Received shape {ragged.shape}. With "
            "`tf.ragged.constant`, pass `ragged_rank=1`."
        )
    leave_xla_for_ragged()
    dense = native.to_dense(ragged)
    valid = _lengths.mask_from_lengths(ragged.row_lengths(), *ops.shape(dense)[:2])
    return dense, valid if mask is None else valid & native.to_dense(mask)


def with_mask(outputs: Nest, mask: Tensor | None) -> Nest:
    """Attaches a mask to tensors, which must not be the caller's own."""
    for y in tree.flatten(outputs):
        set_mask(y, mask)
    return outputs


def zeroed(y: Tensor, mask: Tensor, value: Any = None) -> Tensor:
    """An output with its padding overwritten and its mask attached. It keeps its logits."""
    return with_mask(masking.fill_output(y, mask, value), mask)


def with_symbolic_mask(y: keras.KerasTensor, rank: int) -> None:
    """Notes that `y` will have a mask of this rank when the model runs."""
    set_mask(y, _AttachedMask(rank=rank)(y))


@keras.saving.register_keras_serializable("keras_varlen", "AttachedMask")
class _AttachedMask(keras.Operation):
    """In a functional model, stands for the mask that a tensor has at run time."""

    def __init__(self, name: str | None = None, rank: int = 2) -> None:
        super().__init__(name=name)
        self.rank = rank

    def call(self, x: Tensor) -> Tensor:
        mask = get_mask(x)
        return ops.ones(ops.shape(x)[: self.rank], "bool") if mask is None else mask

    def rematerialized_call(self, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        return fn  # Under `keras.RematScope`, `x` would arrive without its mask.

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(x.shape[: self.rank], "bool")

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "rank": self.rank}


def where_lost(x: keras.KerasTensor) -> str | None:
    """The operation that dropped the mask of a symbol's steps, and the cure."""
    if mask_rank(x) or not _may_have_steps(x):
        return None
    nodes = history(x, lambda y: not mask_rank(y) and _may_have_steps(y))
    takers = [node for node in nodes if any(mask_rank(y) > 1 for y in node.inputs)]
    if not takers:
        return None
    # Symbols do not show the mask that a nested model hands on, nor which axis holds steps.
    nodes = nodes[[id(node) for node in nodes].index(id(takers[0])) :]
    outputs = read(call_of(nodes, x), training=(False,)).outputs
    if not outputs or outputs[0].mask_rank or outputs[0].place is None:
        return None
    dropper = takers[-1].operation
    kind = "layer" if isinstance(dropper, keras.Layer) else "operation"
    return (
        f"lost at {kind} {dropper.name!r} ({type(dropper).__name__}). Wrap that in "
        "`kv.layers.KeepMask`, or use its namesake in `kv.layers`"
    )


def _may_have_steps(x: keras.KerasTensor) -> bool:
    return len(x.shape) > 1 and x.shape[1:] != (1,) and x.dtype != "bool"


def _keeping_masks(remat: Callable[[Function], Function], call: Function) -> Function:
    """`remat(call)` with all masks in place, although it receives and returns new tensors."""

    def masked_call(*args: Any, **kwargs: Any) -> Nest:
        # Only floats cross the boundary as arguments. Flags and lengths then stay readable.
        flat = tree.flatten((args, kwargs))
        masks = {i: get_mask(x) for i, x in enumerate(flat) if _has_gradient(x)}
        layout: dict[str, Any] = {}

        def flat_call(*floats: Tensor, **_: Any) -> list[Tensor]:
            given = list(flat)
            for (index, mask), x in zip(masks.items(), floats, strict=True):
                set_mask(x, mask)
                given[index] = x
            inner_args, inner_kwargs = tree.pack_sequence_as((args, kwargs), given)
            results = call(*inner_args, **inner_kwargs)
            outputs = tree.flatten(results)
            layout["results"] = tree.map_structure(lambda _: 0, results)
            layout["masked"] = [i for i, y in enumerate(outputs) if get_mask(y) is not None]
            # TensorFlow differentiates every result, so masks leave as floats.
            return outputs + [ops.cast(get_mask(outputs[i]), "float32") for i in layout["masked"]]

        results = list(remat(flat_call)(*(flat[index] for index in masks)))
        count = len(results) - len(layout["masked"])
        for index, mask in zip(layout["masked"], results[count:], strict=True):
            set_mask(results[index], ops.cast(mask, "bool"))
        return tree.pack_sequence_as(layout["results"], results[:count])

    return masked_call


def _has_gradient(x: Any) -> bool:
    return is_tensor(x) and is_float(x.dtype)
