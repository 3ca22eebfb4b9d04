"""Which inputs of a model hold lengths, which are sequences, and which share their lengths."""

import itertools
from typing import Any

from keras_varlen._host.columns import Column
from keras_varlen._host.signature import Axes, declared_inputs, new_label
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.signature import OPEN


class Evidence:
    """All that is known of a model's inputs, which are named by their index.

    `has_data` says whether the user gave data, which may not have been read yet. With `one_axis`,
    sequences share their lengths where nothing else tells.
    """

    def __init__(self, inputs: ModelInputs, axes: Any, has_data: bool, one_axis: bool) -> None:
        self.inputs, self.uses = inputs, inputs.uses
        self.has_data, self.one_axis = has_data, one_axis
        self.columns: dict[int, Column] = {}
        every = set(range(len(inputs)))
        certain = set(filter(inputs.reaches_lengths, every))
        named = {i for i in every if inputs.is_named_lengths(i) or inputs.is_mask(i)} - certain
        nests = inputs.nest(every - certain - named), inputs.nest(every - certain), inputs.structure
        self.declared = declared_inputs(axes, nests, inputs.names)
        self.named = named - set(self.declared)  # Lengths or masks, unless they are given data
        told = {index for index, each in self.declared.items() if each.is_length}
        self.lengths = told | self.named | (certain - set(self.declared))  # Or masks

    @property
    def given(self) -> list[int]:
        """The inputs that take data."""
        return [index for index in range(len(self.inputs)) if index not in self.lengths]

    def is_mask(self, index: int) -> bool:
        """Whether one of `lengths` is a mask."""
        declared = self.declared.get(index)
        return declared.is_mask if declared else self.inputs.is_mask(index)

    def depth(self, index: int) -> int:
        if index in self.declared:
            return len(self.declared[index].axes)
        measured = index in self.columns and self.columns[index].depth == 2
        uses, shape = self.uses[index], self.inputs.specs[index].shape
        # Without data, an inner axis that is free and that a layer runs along may well vary.
        is_free = shape[2:3] == (None,) and not (self.has_data or self.one_axis)
        shown = (uses.along_inner and is_free) or (uses.two_levels and len(shape) > 2)
        return 2 if measured or shown else 1

    def _sequences(self) -> list[int]:
        """The inputs that have a time axis."""
        specs, columns, fixed = self.inputs.specs, self.columns, self.inputs.declares_sizes

        def may_be(index: int) -> bool:
            column = columns.get(index)
            scalar = column.is_scalar if column else fixed and self.inputs.is_scalar(index)
            return specs[index].ndim > 1 and not scalar and self.uses[index].holds != "text"

        def shows_it(index: int) -> bool:
            varies = index in columns and columns[index].varies
            free = specs[index].shape[1] is None or (varies and has_steps(index))
            return free or self.uses[index].along_time or self.depth(index) == 2

        def has_steps(index: int) -> bool:
            return specs[index].ndim > 2 or not fixed

        def follows(index: int, other: int) -> bool:
            if other in self.uses[index].joined:
                return True
            if index not in columns or other not in columns:
                return has_steps(index) and specs[index].shape[1] == specs[other].shape[1]
            is_as_long = not columns[index].difference(columns[other], 0)
            return is_as_long and (has_steps(index) or columns[index].varies)

        unsettled = [index for index in self.given if index not in self.declared and may_be(index)]
        found = [i for i in self.given if i in self.declared and self.declared[i].axes]
        found += filter(shows_it, unsettled)
        if not found and not any(uses.holds == "text" for uses in self.uses):
            rank = max((specs[index].ndim for index in unsettled), default=0)
            found = [i for i in unsettled if specs[i].ndim == rank and not self.uses[i].as_vector]
        found += [i for i in unsettled if i not in found and any(follows(i, j) for j in found)]
        return sorted(found)

    def label(self) -> dict[int, Axes]:
        """The axes of each sequence. Those that share their lengths get the same label."""
        axes = {i: self.declared[i].axes if i in self.declared else () for i in self._sequences()}
        for level in (0, 1):
            for group in self._groups([i for i in axes if self.depth(i) > level], level):
                known = [axes[index][level] for index in group if index in self.declared]
                label = known[0] if known else new_label(set(itertools.chain(*axes.values())))
                axes |= {index: (*axes[index], label) for index in group - set(self.declared)}
        return axes

    def _groups(self, members: list[int], level: int) -> list[set[int]]:
        measured = [
            self.uses[index].measures
            for index in self.lengths
            if self.uses[index].lengths_level == level or (self.is_mask(index) and not level)
        ]

        def certainly(a: int, b: int) -> bool:
            joined = level == 0 and b in self.uses[a].joined
            return joined or any({a, b} <= each for each in measured)

        def probably(a: int, b: int) -> bool:
            own = all(any(index in each for each in measured) for index in (a, b))
            if own or self.inputs.nests_lengths:
                return False  # The model takes lengths for each.
            if a in self.columns and b in self.columns:
                return not self.columns[a].difference(self.columns[b], level)
            return level == 0 and (self.one_axis or b in self.uses[a].maybe_joined)

        groups = [{index} for index in members]
        for shares in (certainly, probably):
            for a, b in itertools.combinations(members, 2):
                first, second = (next(g for g in groups if index in g) for index in (a, b))
                labels = {x.axes[level] for i, x in self.declared.items() if i in first | second}
                if first is not second and len(labels) < 2 and shares(a, b):
                    first |= second
                    groups.remove(second)
        return groups

    def level(self, index: int, axes: dict[int, Axes]) -> Axes:
        """The axis whose lengths an input holds, or `OPEN` if that cannot be settled."""
        levels = list(dict.fromkeys(a[:depth] for a in axes.values() for depth in (1, 2)))
        if index in self.declared:
            fitting = [level for level in levels if level[-1:] == self.declared[index].axes]
        else:
            depth = (self.uses[index].lengths_level or 0) + 1
            namesakes = [i for i in axes if self.inputs.words(i) < self.inputs.words(index)]
            owners = [i for i in self.uses[index].measures if i in axes] or namesakes or axes
            fitting = list({axes[i][:depth] for i in owners if len(axes[i]) >= depth})
        return fitting[0] if len(fitting) == 1 else OPEN
