"""Reads a model as a flat list of steps, and finds what in it looks ahead."""

import functools
import math
from typing import Any

import keras
from keras import tree

from keras_varlen import layers
from keras_varlen._analysis.graph import graph_of, is_container, needed_calls
from keras_varlen._analysis.kinds import has_own_mask, padding_values, skipped_keywords
from keras_varlen._analysis.likeness import form
from keras_varlen._analysis.opening import opened
from keras_varlen._backend.types import Nest
from keras_varlen._core import masking
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_signature
from keras_varlen._inputs.signature import ModelInput, ModelSignature
from keras_varlen._keras import author, get_mask, operations_in, set_mask, sublayers
from keras_varlen._keras.hooks import quiet_about_masks
from keras_varlen._reading import Reading, Spec, declared, read
from keras_varlen._reading.nodes import Node, call_of, inputs_of, mask_rank, node_of, symbols
from keras_varlen._tools.check.verdict import judge
from keras_varlen._tools.convert.entries import policy_for
from keras_varlen._tools.convert.parts import WithMask
from keras_varlen._tools.convert.rules import takes_last_step
from keras_varlen._tools.stream.attention_plan import AttentionPlan, plan_attention
from keras_varlen._tools.stream.cached import Cached
from keras_varlen._tools.stream.masks import (
    GRAPHS,
    OwnMasks,
    filled_in,
    hidden,
    is_step_mask,
    mask_parameters,
)
from keras_varlen._tools.stream.sites import has_attention
from keras_varlen._tools.stream.steps import Clock, Lagged, Step, Summary, Unstreamable, known_step
from keras_varlen.layers._base import with_mask, with_symbolic_mask

_MASKING = keras.Operation(name="mask")
_DECLARE = "If it treats each step on its own, set its `time_behaviour` to 'stepwise'"


class StreamProgram:
    """A model as a flat list of calls, each as the `Step` that runs it on a chunk.

    `inputs` stand for the signature's. From those that are not on the stream's axis, `fixed`
    computes all that stays the same from step to step. `steps`, in order, then compute `outputs`.
    Nested models are unfolded, and calls that no output needs are dropped. For example:

        the model's layers                     its steps
        SequenceMask()                         Step
        Sequential([causal Conv1D(8, 3),       Sliding, which remembers 2 steps
                    Dense(8)])                 Step
        LSTM(4)                                Recurrent, which remembers its state and last output
        Dense(2)                               Summary, since its input has no time axis

    Without attention or `parts`, sequences are on one axis unless the model or `axes` parts them.
    """

    def __init__(self, inputs: ModelInputs, axes: Any, parts: bool = False) -> None:
        self.model = model = inputs.model
        signature = read_signature(inputs, axes, one_axis=not (parts or has_attention(model)))
        self.signature, self.axis = signature, _axis_of(model, signature)
        self.memories = [level for level in signature.levels if level != self.axis]
        self.declared_axes = {each.name: each.entry for each in signature.inputs}
        self.fixed: list[Node] = []
        self.steps: list[Step] = []
        # These go by the `id` of a symbol.
        self.clocks: dict[int, Clock] = {}  # Of each sequence with the stream's steps
        self._constants: set[int] = set()  # Known before the first step
        # Keras' own arithmetic on masks need not stream, so a refusal waits until an
        # output depends on it.
        self._refusals: dict[int, tuple[keras.KerasTensor, ValueError]] = {}
        # Where a whole call lacks a mask that the stream keeps, and where it has one again
        self._unmasked: set[int] = set()
        self._remasked: set[int] = set()
        # Equal blocks share their readings and their plans.
        self._readings: dict[Any, Reading] = {}
        self._plans: dict[Any, AttentionPlan] = {}
        self._guarded: set[Step] = set()  # A wrapper keeps masked steps from these.
        self._lengths = keras.KerasTensor(inputs.specs[0].shape[:1], "int32")
        self._masks, self._hands_masks = OwnMasks(), any(map(mask_parameters, sublayers(model)))
        self.inputs = [self._input(each, inputs) for each in signature.inputs]

        x = tree.pack_sequence_as(signature.structure, self.inputs)
        kwargs = {"valid_length": self._lengths} if signature.keyword else {}
        with quiet_about_masks():
            self.outputs = self._apply(model, x, **kwargs)
        if refusal := self._refusal(self.outputs):
            raise refusal
        if any(y is self._lengths for y in symbols(self.outputs)):
            raise Unstreamable(model, "returns the lengths of whole rows")
        self.steps = needed_calls(self.steps, self.outputs)
        self.fixed = needed_calls(self.fixed, [self.outputs, [step.inputs for step in self.steps]])
        self.hole_readers = self._hole_readers() if self._may_mask() else {}

    def _input(self, each: ModelInput, inputs: ModelInputs) -> keras.KerasTensor:
        if each.axes == self.axis and each.is_length and not each.is_mask:
            return self._lengths
        spec = inputs.specs[each.index]
        is_free = each.axes and not inputs.declares_sizes and spec.ndim > 1
        x = _at_any_width(spec) if is_free else keras.KerasTensor(spec.shape, spec.dtype)
        if each.axes == self.axis:
            self.clocks[id(x)] = Clock()
            self._masks.add_input(x, each)
            return x
        self._constants.add(id(x))
        if each in self.signature.sequences and self.signature.attaches_mask(each):
            with_symbolic_mask(x, len(each.axes) + 1)
        return x

    # Unfolding containers

    def _apply(self, operation: Any, /, *args: Any, **kwargs: Any) -> Nest:
        node, first = node_of(operation, args, kwargs), len(self.steps)
        given = node.inputs
        if not any(id(x) in self.clocks or id(x) in self._refusals for x in given):
            return self._whole(node)
        if takes_last_step(node):
            return self._apply(layers.SequenceLast(dtype=policy_for(args[0])), args[0])
        node = node._replace(kwargs=kwargs | self._handed_masks(node))
        if (outputs := self._unfolded(node)) is None:
            return self._whole(node)
        if not isinstance(operation, keras.Sequential) and not self._refusal(given):
            outputs = self._mended(node, outputs)
        self._note_holes(operation, self.steps[first:], outputs)
        has_masks = has_own_mask(operation) or any(map(mask_rank, given))
        if has_masks and self._hands_masks and not isinstance(operation, GRAPHS):
            # Its parts may pass masks on otherwise than it does, and later code may ask for them.
            for y, whole in zip(symbols(outputs), symbols(node.run({})), strict=True):
                set_mask(y, get_mask(whole))
        return outputs

    def _unfolded(self, node: Node) -> Nest:
        """The outputs of a call that streams as its parts do, or else None."""
        layer, args, kwargs, _ = node
        if isinstance(layer, layers.SkipPadding):  # A chunk has little padding to skip.
            x, theirs = args[0], skipped_keywords(kwargs)
            if (lengths := kwargs.get("valid_length")) is not None:
                x = self._apply(layers.SequenceMask(), x, lengths)
            if is_step_mask(mask := theirs.pop("mask", None)) and lengths is None:
                x, _ = self._masked(x, mask)
            return self._apply(layer.layer, x, *args[1:], **theirs)
        if isinstance(layer, layers.KeepMask):
            inner, hands_masks = layer.layer, getattr(layer, "hands_masks", True)
            if (hands_masks and any(map(mask_parameters, sublayers(inner)))) or (
                declared(layer) != "stepwise"
                and (has_attention(inner) or not self._read(node_of(inner, args, {})).is_stepwise)
            ):
                with hidden(() if hands_masks else args):
                    return self._apply(inner, *args)
        if not is_container(layer) or declared(layer) is not None:
            return None
        if isinstance(layer, keras.Sequential):
            return functools.reduce(lambda x, inner: self._apply(inner, x), layer.layers, args[0])
        if isinstance(layer, keras.Function):
            return graph_of(layer).replay(symbols(args[0]), self._replayed)
        node = self._without_step_mask(node)[0]
        # At any width, its graph freezes no positions.
        free = {id(x): _at_any_width(x) for x in node.inputs if id(x) in self.clocks}
        graph = opened(node.on(free), for_inference=True) if self._may_open(node) else None
        return graph and graph.replay(node.inputs, self._replayed)

    def _replayed(self, node: Node, values: dict[int, Any]) -> Nest:
        names = "mask", *mask_parameters(node.operation)
        own = {name: node.kwargs[name] for name in names if name in node.kwargs}
        node = node._replace(kwargs=node.without_attached_masks().kwargs | own).on(values)
        return self._apply(node.operation, *node.args, **node.kwargs)

    def _may_open(self, node: Node) -> bool:
        if isinstance(node.operation, keras.Model):
            return True
        if has_attention(node.operation):  # Its graph would lack what it does with a memory's mask.
            data = symbols((node.args, {k: v for k, v in node.kwargs.items() if k != "mask"}))
            return all(id(x) in self.clocks and x not in self._masks for x in data)
        # Opening a call with a short reach would gain nothing.
        return any(x in self._masks for x in node.inputs) or not _has_short_reach(self._read(node))

    def _mended(self, node: Node, outputs: Nest) -> Nest:
        """A call may stream though its parts do not, as with the scores of attention by hand."""
        if not self._refusal(outputs) or not is_container(node.operation):
            return outputs
        has_pairs = any(y.shape[1:].count(None) > 1 for y, _ in self._refusals.values())
        if has_pairs and not self._refusal(whole := self._whole(node)):
            return whole
        for y in () if isinstance(node.operation, GRAPHS) else symbols(outputs):
            if refusal := self._refusal(y):
                self._refuse(y, ValueError(f"{refusal} It is inside {node.operation.name!r}."))
        return outputs

    # Masks

    def _handed_masks(self, node: Node) -> dict[str, Nest]:
        """The stream's own masks, where a whole call would hand a user's code those of Keras."""
        found = {}
        for name, nest in filled_in(node).items():
            masks = node.kwargs.get(name)
            masks = tree.map_structure(get_mask, nest) if masks is None else masks
            pairs = list(zip(tree.flatten(nest), tree.flatten(masks), strict=False))
            if symbols(masks) and all(
                mask is None or (id(x) in self.clocks and is_step_mask(mask)) for x, mask in pairs
            ):
                own = [mask if mask is None else self._masked(x, mask)[1] for x, mask in pairs]
                found[name] = tree.pack_sequence_as(masks, own)
        return found

    def _masked(self, x: keras.KerasTensor, mask: keras.KerasTensor) -> Nest:
        """A sequence without the steps that `mask` lacks, and a symbol for all that it keeps."""
        own = keras.KerasTensor(x.shape[:2], "bool")
        outputs = with_mask(keras.KerasTensor(x.shape, x.dtype), own), own
        self._masks.add(own)
        if refusal := self._refusal(x):
            self._refuse(outputs, refusal)
            return outputs
        step = Step(Node(_MASKING, (x,), {}, outputs), lambda x: (x, masking.full_mask(x)))
        # A mask that does not stream is one that Keras passed along, as the stream does.
        step.masks = [mask] if self.clocks.get(id(mask)) == self.clocks[id(x)] else []
        self._add(step)
        return outputs

    def _without_step_mask(self, node: Node) -> tuple[Node, Nest]:
        """A call without a `mask` that the stream applies for it, and that mask."""
        masks = symbols(node.kwargs.get("mask"))
        is_data = masks and not any(is_step_mask(x) and x not in self._masks for x in masks)
        if is_data and "mask" in mask_parameters(node.operation):
            return node, None
        told = next((x for x in masks if id(x) not in self._constants), None)
        return _without(node, "mask"), told

    def _note_holes(self, container: Any, steps: list[Step], outputs: Nest) -> None:
        """Notes what a container that was unfolded into these steps does about masked ones."""
        is_ours, own = author(container) == "keras_varlen", set(map(id, symbols(outputs)))
        if is_ours and any(isinstance(x, WithMask) for x in operations_in(container)):
            self._unmasked |= own  # A copy attaches the original's mask for one call alone.
        elif is_ours:
            self._guarded.update(steps)
        elif not isinstance(container, GRAPHS) and container.supports_masking:
            self._remasked |= own if _strips(container) else set()

    def _may_mask(self) -> bool:
        """Whether the model may mask a step that is not padding to the stream."""
        made = {id(y) for step in self.steps for y in step.sequences}
        return (
            any(each.padding_value is not None for each in self.signature.sequences)
            or any(has_own_mask(x) or padding_values(x) for x in sublayers(self.model))
            or any(id(x) in made and x not in self._masks for s in self.steps for x in s.masks)
        )

    def _hole_readers(self) -> dict[Clock, Any]:
        """For each clock, the first layer that may read a masked step, which a stream skips."""
        found: dict[Clock, Any] = {}
        steps = [step for step in self.steps if step not in self._guarded]
        # The order of a whole call is not known, so all other users of these may find no mask.
        stripper = {id(x): s for s in steps if _strips(s.operation) for x in s.node.inputs}
        unmasked = set(self._unmasked)
        for step in self.steps:
            given = [id(x) for x in step.node.inputs if id(x) in self.clocks and x.ndim > 2]
            lacks_mask = any(x in unmasked or stripper.get(x, step) is not step for x in given)
            attaches = isinstance(step.operation, WithMask) and len(step.node.inputs) > 1
            step.may_read_holes &= step not in self._guarded
            if lacks_mask and not (attaches or step.takes_lengths):
                unmasked |= set(map(id, step.sequences)) - self._remasked
                step.may_read_holes |= step.looks_back
            if step.may_read_holes:
                found.setdefault(step.input_clock, step.operation)
        return found

    # Calls that stay whole

    def _whole(self, node: Node) -> Nest:
        def own_symbol(y: Any) -> Any:  # A layer may return its input.
            return keras.KerasTensor(y.shape, y.dtype) if any(y is x for x in given) else y

        given = node.inputs
        outputs = tree.map_structure(own_symbol, node.run({}))
        node = _without(node, "training")._replace(outputs=outputs)
        if all(id(x) in self._constants for x in given):
            self.fixed.append(node)
            self._constants.update(map(id, symbols(outputs)))
            return outputs
        self._masks.add_call(node)
        try:
            self._record(node)
        except Unstreamable as refusal:
            self._refuse(outputs, refusal)
        return outputs

    def _record(self, whole: Node) -> None:
        takes_lengths = any(x is self._lengths for x in whole.inputs)
        node, mask = self._without_step_mask(whole)
        if takes_lengths or (self._refusal(mask) and any(map(mask_rank, symbols(node.args)))):
            mask = None  # The lengths override it, or Keras passed it along as the stream does.
        node = _without(node, *(k for k, v in node.kwargs.items() if v is self._lengths))
        if isinstance(node.operation, layers.SequenceMask | layers.Pad | layers.SequenceLast):
            node = node._replace(args=[x for x in node.inputs if x is not self._lengths], kwargs={})
        operation, (data, masks) = node.operation, self._masks.split(node)
        attends = has_attention(operation)
        if refusal := self._refusal((data if attends else node.inputs, mask, masks)):
            self._refuse(node.outputs, refusal)
            return
        if any(x is self._lengths for x in data):
            raise Unstreamable(operation, "computes with the lengths of whole rows")
        if isinstance(operation, layers.Unpadded):
            raise Unstreamable(operation, "runs on whole rows")
        timed = [x for x in node.inputs if id(x) in self.clocks or x in self._masks]
        constants = [x for x in node.inputs if id(x) in self._constants]
        if (timed or attends) and len(timed) + len(constants) < len(node.inputs):
            raise Unstreamable(operation, "gives every step a value that describes the whole row")
        needs_plan = attends or (masks and is_container(operation))
        step = (None if needs_plan else self._step(node, timed, constants)) or self._cached(node)
        step.masks, step.takes_lengths = step.masks + symbols(mask), takes_lengths
        is_first = not step.masks and all(any(x is y for y in self.inputs) for x in step.inputs)
        if step.looks_back and not (is_first or takes_lengths):
            step.may_read_holes = self._masks.may_read_holes(whole)
        self._add(step)

    def _step(self, node: Node, timed: list[Any], constants: list[Any]) -> Step | None:
        """The step for a call on those sequences and constants, unless it needs a cache."""
        operation, [first, *others] = node.operation, node.inputs
        if not timed:
            return Summary(node)
        if isinstance(operation, keras.layers.RNN):
            for_rows = symbols([node.args[1:], _without(node, "resets").kwargs])
            if any(id(x) in self.clocks for x in for_rows):
                raise Unstreamable(operation, "takes a sequence as its initial state or constants")
            if any(id(x) not in self.clocks for x in symbols(node.kwargs.get("resets"))):
                raise Unstreamable(operation, "takes `resets` that do not come with its steps")
        elif not _broadcasts(operation, constants, max(x.ndim for x in timed)):
            problem = "has a value for each row that it may not give to every step alike"
            raise Unstreamable(operation, f"{problem}. Give that value an axis 1 of size 1")
        if step := known_step(node):
            return step
        if isinstance(operation, layers.KeepMask) and declared(operation) in (None, "stepwise"):
            return Step(node)  # Its layer was read before.
        reading = self._read(node)
        if reading.is_stepwise:
            return Step(node)
        if _has_short_reach(reading) and not others and None not in first.shape[2:]:
            return Lagged(node, int(reading.lag))
        if reading.is_fixed or not reading.outputs:
            raise Unstreamable(operation, f"may look ahead, or needs a fixed width. {_DECLARE}")
        if reading.is_causal:
            return None
        is_own = reading.problem and reading.path[-1:] == (operation,)
        cause = f"it {reading.problem}" if is_own else reading.finding
        raise Unstreamable(operation, f"looks ahead, or changes the number of steps: {cause}")

    def _cached(self, node: Node) -> Step:
        call, (data, masks) = self._masks.left_out(node, self._spec), self._masks.split(node)
        if (key := (self._masks.likeness(node), repr(call.specs))) not in self._plans:
            self._plans[key] = plan_attention(call)
        compares = not self._masks.compared.isdisjoint(map(id, masks))
        step = Cached(node._replace(args=data, kwargs={}), call, self._plans[key], compares)
        step.masks = masks
        return step

    def _add(self, step: Step) -> None:
        clocks = {self.clocks[id(x)] for x in step.inputs if id(x) in self.clocks}
        if step.takes_lengths or not clocks:
            clocks.add(Clock())
        step.input_clock, *others = clocks
        if others:
            raise Unstreamable(
                step.operation,
                "combines sequences or lengths whose steps come in different chunks. Give them "
                "equal strides and padding='causal'",
            )
        self.clocks |= dict.fromkeys(map(id, step.sequences), step.clock(step.input_clock))
        self.steps.append(step)

    def _spec(self, x: keras.KerasTensor) -> Spec:
        if id(x) in self.clocks:
            return Spec.of(x, None)._replace(axes=(0,), is_zeroed=False)
        return Spec.of(x, get_mask(x))._replace(axes=(), is_zeroed=False)

    def _read(self, node: Node) -> Reading:
        """What a call does without masks, as the stream makes it."""
        node = node_of(*node.without_attached_masks()[:3])
        specs = [self._spec(x)._replace(mask_rank=0) for x in inputs_of([node])]
        known = self._readings.get(key := (form(node), repr(specs)))
        if known is None or (known.problem and known.path[:1] != (node.operation,)):
            call = call_of([node], node.outputs, specs)  # A problem must name this call's layers.
            known = self._readings[key] = read(call, training=(False,), losses=False)
        return known

    def _refuse(self, nest: Nest, refusal: ValueError) -> None:
        self._refusals |= {id(y): (y, refusal) for y in symbols(nest)}

    def _refusal(self, nest: Nest) -> ValueError | None:
        found = (self._refusals[id(x)][1] for x in symbols(nest) if id(x) in self._refusals)
        return next(found, None)


def _axis_of(model: keras.Model, signature: ModelSignature) -> Axes:
    """The axis that a model's outputs follow. Its others are memories."""
    levels = signature.levels
    if len(levels) == 1:
        return levels[0]
    outputs = judge(model, signature, attach=True).reading.outputs if levels else []
    axis = next((levels[y.place // 2] for y in outputs if isinstance(y.place, int)), ("t",))
    if signature.keyword or axis not in levels or max(map(len, levels)) > 1:
        raise signature.error(
            f"A stream advances along one axis, but {model.name!r} has {len(levels)}."
        )
    if leak := judge(model, signature, attach=True, unpadded=axis).leak:
        raise ValueError(
            f"Cannot stream this model, as the padding of its memory changes the results: {leak}. "
            "`kv.convert` mends most leaks."
        )
    return axis


def _strips(operation: Any) -> bool:
    """Whether it holds Keras' own `MultiHeadAttention`, which takes the masks off its inputs."""
    attention = (x for x in operations_in(operation) if author(x) != "keras_varlen")
    return any(isinstance(x, keras.layers.MultiHeadAttention) for x in attention)


def _has_short_reach(reading: Reading) -> bool:
    """Whether a call reads only a fixed number of earlier steps, and no position."""
    return reading.is_causal and reading.lag < math.inf


def _broadcasts(operation: Any, constants: list[Any], rank: int) -> bool:
    """Whether values for each row reach all steps of sequences of this rank alike."""
    is_wrapped = isinstance(operation, layers.KeepMask)
    return all(x.shape[1:2] == (1,) if x.ndim == rank else is_wrapped for x in constants)


def _at_any_width(x: keras.KerasTensor) -> keras.KerasTensor:
    return keras.KerasTensor((x.shape[0], None, *x.shape[2:]), x.dtype)


def _without(node: Node, *keywords: str) -> Node:
    return node._replace(kwargs={k: v for k, v in node.kwargs.items() if k not in keywords})
