"""Settles what each input of a model is: from `axes=`, the graph, and the data, in that order."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_varlen._core.values import is_float, sizes_agree
from keras_varlen._core.warning import PaddingWarning
from keras_varlen._host.columns import Column
from keras_varlen._host.signature import Axes, Input, declared_inputs, new_label
from keras_varlen._models.examples import Examples
from keras_varlen._models.inputs import ModelInputs
from keras_varlen._models.signature import ModelInput, ModelSignature


def read_examples(inputs: ModelInputs, data: Any, axes: Any = None) -> Examples:
    """A user's data for a model, with the signature that they and the model show."""
    reading = _Reading(inputs, axes)
    reading.take(data)
    signature = reading.signature()
    reading.check(signature)
    return Examples(signature, [reading.columns[each.index] for each in signature.data])


def read_signature(inputs: ModelInputs, axes: Any = None, one_axis: bool = False) -> ModelSignature:
    """The signature that a model shows without data.

    With `one_axis`, sequences share their lengths unless the model or `axes` says otherwise.
    """
    reading = _Reading(inputs, axes, one_axis)
    reading.leave_out({index for index in reading.scalars if not inputs.uses[index].as_feature})
    signature = reading.signature()
    reading.check(signature)
    return signature


class _Reading:
    """Inputs are named by their index here."""

    def __init__(self, inputs: ModelInputs, axes: Any, one_axis: bool = False) -> None:
        self.inputs, self.uses, self.one_axis = inputs, inputs.uses, one_axis
        every = set(range(len(inputs)))
        certain = set(filter(inputs.reaches_lengths, every))
        self.named = set(filter(inputs.is_named_lengths, every)) - certain
        structures = [inputs.nest(every - certain - self.named), inputs.nest(every - certain)]
        self.declared = declared_inputs(axes, [*structures, inputs.structure], inputs.names)
        self.named -= set(self.declared)
        self.lengths = (certain | self.named) - set(self.declared)
        self.lengths |= {index for index, each in self.declared.items() if each.is_length}
        self.scalars = set(filter(inputs.is_scalar, every - self.lengths - set(self.declared)))
        self.columns: dict[int, Column] = {}

    @property
    def given(self) -> list[int]:
        return [index for index in range(len(self.inputs)) if index not in self.lengths]

    def take(self, data: Any) -> None:
        """Reads the data of each input. They show which numbers for each row are features."""
        given = set(self.given)
        optional = sorted(self.named | self.scalars)
        # The fullest nest that the data fit is the one meant.
        choices = [given | self.named, given, given - self.scalars]
        choices += [given - {index} for index in optional]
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
            self.leave_out(given - choice, required=True)
            return
        if errors:
            cause = errors[0] if isinstance(data, tuple | Mapping) else errors[-1]
            raise type(cause)(str(self.signature().error(str(cause)))) from cause
        names = [self.inputs.names[index] for index in self.given]
        raise self.signature().error(
            f"Model {self.inputs.model.name!r} takes data for the inputs {names}. Give them "
            "in a dict with those keys, or in a tuple in that order, without any lengths."
        )

    def _columns(self, parts: dict[int, Any]) -> dict[int, Column]:
        columns = {i: self.inputs.column(i, part, self._depth(i) == 2) for i, part in parts.items()}
        counts = {self.inputs.names[index]: len(column) for index, column in columns.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"Each input needs one entry for each example, but they have {counts}."
            )
        return columns

    def leave_out(self, missing: set[int], required: bool = False) -> None:
        """Gives the lengths to a number for each row that has no data and no visible use."""
        spare = len(missing) == 1 and not self.lengths and not self.inputs.keyword
        for index in sorted(missing):
            name = self.inputs.names[index]
            if spare and not self.uses[index].as_feature:
                self.lengths.add(index)
                self._warn(index, "has no data, and what it is for cannot be seen")
            elif required:
                raise self.signature().error(
                    f"Input {name!r} seems to be a feature of each row, but has no data. Give "
                    "them beside the sequences, in a dict or tuple. Or does it hold lengths?",
                    Input(name, ("t",), is_length=True),
                )
        for index in self.named:
            if self.uses[index].as_feature and not self.inputs.is_named_only_lengths(index):
                self._warn(index, "is used as a feature, but named like lengths")

    def _warn(self, index: int, problem: str) -> None:
        name = self.inputs.names[index]
        warnings.warn(
            f"Input {name!r} of model {self.inputs.model.name!r} {problem}, so it is given the "
            f"lengths. If that is right, pass axes={{{name!r}: 'len(t)'}}. If it is a value "
            f"for each row, give its data, and pass axes={{{name!r}: None}}.",
            PaddingWarning,
            stacklevel=2,
        )

    def signature(self) -> ModelSignature:
        axes = self._label(self._sequences())
        found = {index: self._data_input(index, axes.get(index, ())) for index in self.given}
        for index in self.lengths:
            shape = self.inputs.specs[index].shape[1:]
            level = self._level(index, axes)
            found[index] = ModelInput(
                self.inputs.names[index], level, True, index=index, shape=shape
            )
        inputs = tuple(found[index] for index in sorted(found))
        return ModelSignature(self.inputs.structure, inputs, self.inputs.keyword)

    def _depth(self, index: int) -> int:
        if index in self.declared:
            return len(self.declared[index].axes)
        measured = index in self.columns and self.columns[index].depth == 2
        rank = len(self.inputs.specs[index].shape)
        return 2 if measured or (self.uses[index].two_levels and rank > 2) else 1

    def _sequences(self) -> list[int]:
        """The inputs that have a time axis."""
        specs, columns, fixed = self.inputs.specs, self.columns, self.inputs.declares_sizes

        def may_be(index: int) -> bool:
            scalar = (
                columns[index].is_scalar
                if index in columns
                else fixed and self.inputs.is_scalar(index)
            )
            return len(specs[index].shape) > 1 and not scalar and self.uses[index].holds != "text"

        def shows_it(index: int) -> bool:
            varies = index in columns and columns[index].varies
            free = specs[index].shape[1] is None or (
                varies and (not fixed or specs[index].ndim > 2)
            )
            return free or self.uses[index].along_time or self._depth(index) == 2

        def follows(index: int, other: int) -> bool:
            if other in self.uses[index].joined:
                return True
            steps = specs[index].ndim > 2 or not fixed
            if index not in columns or other not in columns:
                return steps and specs[index].shape[1] == specs[other].shape[1]
            return self._equal(index, other, 0) and (steps or columns[index].varies)

        unsettled = [index for index in self.given if index not in self.declared and may_be(index)]
        found = [index for index in self.given if self.declared.get(index, Input("")).axes]
        found += filter(shows_it, unsettled)
        if not found and not any(uses.holds == "text" for uses in self.uses):
            rank = max((specs[index].ndim for index in unsettled), default=0)
            found = [index for index in unsettled if specs[index].ndim == rank]
        found += [i for i in unsettled if i not in found and any(follows(i, j) for j in found)]
        return sorted(found)

    def _equal(self, one: int, other: int, level: int) -> bool:
        """Whether the data of two inputs have the same lengths at that level."""
        a, b = self.columns[one], self.columns[other]
        if level == 0 or not np.array_equal(a.lengths, b.lengths):
            return np.array_equal(a.lengths, b.lengths)
        rows = zip(a.rows, b.rows, strict=True)
        return all(list(map(len, mine)) == list(map(len, theirs)) for mine, theirs in rows)

    def _label(self, sequences: list[int]) -> dict[int, Axes]:
        """The axes of each sequence. Those that share their lengths get the same label."""
        axes = {index: self.declared.get(index, Input("")).axes for index in sequences}
        for level in (0, 1):
            members = [index for index in sequences if self._depth(index) > level]
            for group in self._groups(members, level):
                known = [axes[index][level] for index in group if index in self.declared]
                label = (
                    known[0] if known else new_label({a for each in axes.values() for a in each})
                )
                axes |= {
                    index: (*axes[index], label) for index in group if index not in self.declared
                }
        return axes

    def _groups(self, members: list[int], level: int) -> list[set[int]]:
        measured = [
            self.uses[index].measures
            for index in self.lengths
            if self.uses[index].lengths_level == level
        ]

        def certainly(a: int, b: int) -> bool:
            joined = level == 0 and b in self.uses[a].joined
            return joined or any({a, b} <= each for each in measured)

        def probably(a: int, b: int) -> bool:
            if all(any(index in each for each in measured) for index in (a, b)):
                return False  # The model takes lengths for each.
            if a in self.columns and b in self.columns:
                return self._equal(a, b, level)
            return level == 0 and (self.one_axis or b in self.uses[a].maybe_joined)

        groups = [{index} for index in members]
        for shares in (certainly, probably):
            for a, b in itertools.combinations(members, 2):
                first, second = (next(g for g in groups if index in g) for index in (a, b))
                labels = {
                    self.declared[i].axes[level] for i in first | second if i in self.declared
                }
                if first is not second and len(labels) < 2 and shares(a, b):
                    first |= second
                    groups.remove(second)
        return groups

    def _level(self, index: int, axes: dict[int, Axes]) -> Axes:
        """The axis whose lengths an input holds, or `("?",)` if that is open."""
        levels = list(dict.fromkeys(a[:depth] for a in axes.values() for depth in (1, 2)))
        if index in self.declared:
            fitting = [level for level in levels if level[-1:] == self.declared[index].axes]
        else:
            depth = (self.uses[index].lengths_level or 0) + 1
            namesakes = [i for i in axes if self.inputs.words(i) < self.inputs.words(index)]
            owners = [i for i in self.uses[index].measures if i in axes] or namesakes or axes
            fitting = list({axes[i][:depth] for i in owners if len(axes[i]) >= depth})
        return fitting[0] if len(fitting) == 1 else ("?",)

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
        each = replace(each, dtype=self._dtype(index))
        if not axes:
            return each
        values = self._padding_values(each)
        return replace(
            each,
            side=uses.side,
            ragged=self.inputs.is_ragged(index),
            padding_value=values[0] if values else None,
        )

    def _dtype(self, index: int) -> str:
        uses, taken, column = (
            self.uses[index],
            self.inputs.specs[index].dtype,
            self.columns.get(index),
        )
        known = self.inputs.has_dtypes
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
            if kept:
                distinct = {v if isinstance(v, str | bytes) else str(float(v)): v for v in kept}
                # Of several later values only the first can be meant for the input itself.
                certain = values is uses.padding_values or (uses.unseen and len(self.given) > 1)
                return list(distinct.values())[: None if certain else 1]
        return []

    def check(self, signature: ModelSignature) -> None:
        """Refuses a signature that is open, or that the model or the data contradict."""
        for each in signature.inputs:
            if each.axes == ("?",):
                level = next(iter(signature.levels), ("t",))
                problem = f"Input {each.name!r} holds lengths, but it is open of which axis."
                raise signature.error(problem, replace(each, axes=level))
            if each.is_length:
                continue
            if len(each.axes) > len(each.shape) and self.inputs.has_shapes:
                problem = f"Input {each.name!r} has too few axes for {each.entry!r}."
                raise signature.error(problem, replace(each, axes=each.axes[: len(each.shape)]))
            values = self._padding_values(each) if each.axes else []
            if len(values) > 1 and not signature.takes_lengths(each.axes):
                raise signature.error(
                    f"The model marks the padding of {each.name!r} with different values, "
                    f"{values}. Give it a `valid_length` input and `SequenceMask` layers."
                )
            if self.columns:
                self._check_data(signature, each)

    def _check_data(self, signature: ModelSignature, each: ModelInput) -> None:
        column = self.columns[each.index]
        if column.is_text != (each.dtype == "string") and column.longest(column.depth - 1).any():
            raise signature.error(f"Input {each.name!r} takes {each.dtype}, not {column.dtype}.")
        if column.depth > max(len(each.axes), 1):
            problem = f"The steps of {each.name!r} differ in length, as those of two levels do."
            raise signature.error(
                problem, signature.apart(replace(each, axes=each.axes or ("t",)), 1)
            )
        misfits = column.varies or not sizes_agree(column.lengths[:1].tolist(), each.shape)
        if not each.axes and not column.is_scalar and misfits:
            raise signature.error(
                f"Input {each.name!r} is a value of shape {each.shape} for each row, but its "
                f"examples have {sorted(set(column.lengths.tolist()))} entries.",
                signature.apart(each),
            )
        if each.axes and column.is_scalar:
            problem = f"Input {each.name!r} has single values, not sequences."
            raise signature.error(problem, replace(each, axes=()))
        for level, axes in enumerate(each.levels):
            first = next(other for other in signature.data if axes in other.levels)
            if not self._equal(first.index, each.index, level):
                raise signature.error(
                    f"Inputs {first.name!r} and {each.name!r} must share their lengths on axis "
                    f"{axes[-1]!r}, but their data do not. Are their lengths their own?",
                    signature.apart(each, level),
                )
