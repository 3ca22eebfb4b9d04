"""Settles what each input of a model is: from `axes=`, the graph, and the data, in that order."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_varlen._core.checks import PaddingWarning
from keras_varlen._core.values import is_float
from keras_varlen._host.columns import Column
from keras_varlen._host.rows import aligned
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.axes import Evidence
from keras_varlen._inputs.examples import Examples
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.signature import ModelInput, ModelSignature


def read_examples(
    inputs: ModelInputs,
    data: Any,
    axes: Any = None,
    makes_masks: bool = False,
    makes_resets: bool = False,
) -> Examples:
    """A user's data for a model, with the signature that they and the model show.

    A mask input that the data cover is a sequence like any other, unless `makes_masks`.
    With `makes_resets`, the data may leave out `resets`, which are false throughout.
    """
    rules = _Rules(inputs, axes, has_data=True, one_axis=False)
    masks = set(filter(rules.is_mask, rules.lengths))
    rules.take(data, makes_resets)
    rules.lengths |= masks if makes_masks else set()
    signature = rules.signature().checked()
    return Examples(signature, [rules.columns[each.index] for each in signature.data]).checked()


def read_signature(inputs: ModelInputs, axes: Any = None, one_axis: bool = False) -> ModelSignature:
    """The signature that a model shows without data.

    With `one_axis`, sequences share their lengths unless the model or `axes` says otherwise.
    """
    rules = _Rules(inputs, axes, has_data=False, one_axis=one_axis)
    rules.doubt_names()
    return rules.signature().checked()


def _is_padded_pair(data: Any) -> bool:
    arrays = isinstance(data, tuple) and all(isinstance(part, np.ndarray) for part in data)
    return arrays and len(data) == 2 and data[0].shape[:1] == data[1].shape != data[0].shape


class _Rules(Evidence):
    """Settles which inputs take the data, and describes each input."""

    def take(self, data: Any, makes_resets: bool) -> None:
        """Reads the data of each input. They show which numbers for each row are features."""
        given = set(self.given)
        scalars = set(filter(self.inputs.is_scalar, given - set(self.declared)))
        # The fullest nest that the data fit is the one meant.
        choices = [given | self.named, given, given - scalars]
        choices += [given - {index} for index in sorted(self.named | scalars)]
        flags = {i for i in given if makes_resets and self.uses[i].is_resets}
        choices += [choice - flags for choice in choices]
        errors = []
        for choice in dict.fromkeys(map(frozenset, filter(None, choices))):
            if (parts := self.inputs.parts(data, choice)) is None:
                continue
            try:
                self.columns = self._columns(parts)
            except (TypeError, ValueError) as error:
                errors.append(error)
                continue
            self.named -= choice
            self.lengths -= choice
            if missing := given - choice - flags:
                raise self.signature().error(
                    f"Input {self.inputs.names[min(missing)]!r} seems to be a feature of each row, "
                    "but has no data. Give them beside the sequences, in a dict or tuple. Only if "
                    "it really holds the lengths, declare it as 'len(t)'."
                )
            for index in flags - choice:
                self.columns[index] = self._no_resets(index, choice)
            self.doubt_names()
            return
        if errors and len(given - scalars) == 1 and _is_padded_pair(data):
            raise self.signature().error(
                "The data look like `(padded, valid_length)`, as `kv.pad` returns. Give the "
                "unpadded sequences, which `kv.unpad` gives back."
            )
        if errors:
            cause = errors[0] if isinstance(data, tuple | Mapping) else errors[-1]
            raise type(cause)(str(self.signature().error(str(cause)))) from cause
        names = [self.inputs.names[index] for index in self.given]
        keys = f", not {list(data)}" if isinstance(data, Mapping) else ""
        raise self.signature().error(
            f"Model {self.inputs.model.name!r} takes data for the inputs {names}{keys}. Give them "
            "in a dict with those keys, or in a tuple in that order, without lengths or masks."
        )

    def _columns(self, parts: dict[int, Any]) -> dict[int, Column]:
        named = aligned({self.inputs.names[index]: part for index, part in parts.items()})
        pairs = zip(parts, named.values(), strict=True)
        columns = {i: self.inputs.column(i, part, self.depth(i) == 2) for i, part in pairs}
        counts = {self.inputs.names[index]: len(column) for index, column in columns.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"Each input needs one entry for each example. Received: {counts}")
        return columns

    def _no_resets(self, index: int, given: frozenset[int]) -> Column:
        """False for each step of the sequence that these flags go with."""
        uses, name = self.uses[index], self.inputs.names[index]
        if uses.as_feature or uses.unseen or not (sequences := uses.joined & given):
            raise self.signature().error(
                f"Input {name!r} cannot be made up, as it is not just the `resets` of a sequence's "
                "own steps. Copy the weights into a model without it, or step with `kv.stream`."
            )
        lengths = self.columns[min(sequences)].longest(0)
        return Column([np.zeros(n, bool) for n in lengths], name, 1)

    def doubt_names(self) -> None:
        for index in (index for index in self.named if not self.is_mask(index)):
            if self.uses[index].as_feature and not self.inputs.is_named_only_lengths(index):
                name = self.inputs.names[index]
                warnings.warn(
                    f"Input {name!r} of model {self.inputs.model.name!r} is used as a feature, but "
                    "named like lengths, so it is given the lengths. If that is right, pass "
                    f"axes={{{name!r}: 'len(t)'}}. If it is a value for each row, give its data, "
                    f"and pass axes={{{name!r}: None}}.",
                    PaddingWarning,
                    stacklevel=2,
                )

    def signature(self) -> ModelSignature:
        axes = self.label()
        found = {index: self._data_input(index, axes.get(index, ())) for index in self.given}
        for index in self.lengths:
            spec, is_mask = self.inputs.specs[index], self.is_mask(index)
            measures = is_mask or self.uses[index].lengths_level is not None
            each = ModelInput(self.inputs.names[index], self.level(index, axes), is_length=True)
            each = replace(each, index=index, shape=spec.shape[1:], dtype=spec.dtype)
            found[index] = replace(each, is_mask=is_mask, measures=measures)
        inputs, model = tuple(found[index] for index in sorted(found)), self.inputs
        return ModelSignature(model.structure, inputs, model.keyword, model.nests_lengths)

    def _data_input(self, index: int, axes: Axes) -> ModelInput:
        uses, spec, column = self.uses[index], self.inputs.specs[index], self.columns.get(index)
        shape = spec.shape[1:]
        found = shape if column is None else self.inputs.entry_shape(index, column) or ()
        if not self.inputs.declares_sizes:
            # Only values have features, so the other axes of ids are free.
            free = len(found) if axes and uses.holds else len(axes)
            row = found if column is None or axes else (int(column.lengths[0]), *found[1:])
            shape = (*[None] * free, *row[free : len(found)])
        elif axes and not isinstance(self.inputs.model, keras.Function):
            shape = (None, *shape[1:])  # A `Sequential` does not hold its input to its width.
        each = ModelInput(self.inputs.names[index], axes, index=index, shape=shape)
        each = replace(each, dtype=self._dtype(index), holds=uses.holds)
        if not axes:
            return each
        value, *rivals = self._padding_values(each) or [None]
        each = replace(each, padding_value=value, rival_values=tuple(rivals), side=uses.side)
        return replace(each, only_trailing=uses.only_trailing, ragged=self.inputs.is_ragged(index))

    def _dtype(self, index: int) -> str:
        uses, column = self.uses[index], self.columns.get(index)
        taken, known = self.inputs.specs[index].dtype, self.inputs.has_dtypes
        if uses.holds in ("text", "tokens") or (column and column.is_text and not known):
            return "string"
        if not is_float(taken):
            return taken
        may_hold_ids = uses.may_hold_ids and not (known or uses.as_feature)
        # Keras' default of float32 says nothing of ids, which it could not hold exactly.
        if column and column.dtype.kind in "iub" and (uses.holds or may_hold_ids):
            return column.dtype.name
        return "float64" if taken == "float64" else "float32"

    def _padding_values(self, each: ModelInput) -> list[Any]:
        """The distinct values that the model takes for padding in this input."""
        uses = self.uses[each.index]
        for values in (uses.padding_values, uses.later_values):
            kept = [v for v in values if isinstance(v, str | bytes) == (each.dtype == "string")]
            kept = [v for v in kept if each.dtype != "bool" or v in (0, 1)]
            if kept:
                distinct = {v if isinstance(v, str | bytes) else str(float(v)): v for v in kept}
                # Of several later values only the first can be meant for the input itself.
                certain = values is uses.padding_values or (uses.unseen and len(self.given) > 1)
                return list(distinct.values())[: None if certain else 1]
        return []
