"""Which inputs of a model are sequences, and which of them share their lengths."""

import itertools
from dataclasses import dataclass

import numpy as np

from keras_varlen._host.columns import Column
from keras_varlen._host.signature import Axes, Input, new_label
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.uses import Uses

OPEN: Axes = ("?",)
"""Stands for the axes of an input of lengths that could belong to several sequences."""


def same_lengths(a: Column, b: Column, level: int) -> bool:
    """Whether two columns have the same lengths, down to that level."""
    if level == 0 or not np.array_equal(a.lengths, b.lengths):
        return np.array_equal(a.lengths, b.lengths)
    rows = zip(a.rows, b.rows, strict=True)
    return all(list(map(len, mine)) == list(map(len, theirs)) for mine, theirs in rows)


@dataclass
class Evidence:
    """All that is known of a model's inputs, which are named by their index."""

    inputs: ModelInputs
    declared: dict[int, Input]  # The inputs that `axes=` declares
    lengths: set[int]  # The inputs that hold lengths or a mask
    columns: dict[int, Column]  # The user's data, if there are any
    has_data: bool  # Whether the user gave data, which may not have been read yet
    one_axis: bool  # Whether sequences share their lengths where nothing else tells

    @property
    def uses(self) -> list[Uses]:
        return self.inputs.uses

    @property
    def given(self) -> list[int]:
        """The inputs that take data."""
        return [index for index in range(len(self.inputs)) if index not in self.lengths]

    def is_mask(self, index: int) -> bool:
        """Whether one of `lengths` is a mask."""
        return (
            self.declared[index].is_mask if index in self.declared else self.inputs.is_mask(index)
        )

    def depth(self, index: int) -> int:
        if index in self.declared:
            return len(self.declared[index].axes)
        measured = index in self.columns and self.columns[index].depth == 2
        uses, shape = self.uses[index], self.inputs.specs[index].shape
        # Without data, an inner axis that is free and that a layer runs along may well vary.
        may_vary = (
            uses.along_inner and shape[2:3] == (None,) and not (self.has_data or self.one_axis)
        )
        return 2 if measured or may_vary or (uses.two_levels and len(shape) > 2) else 1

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
            return free or self.uses[index].along_time or self.depth(index) == 2

        def follows(index: int, other: int) -> bool:
            if other in self.uses[index].joined:
                return True
            steps = specs[index].ndim > 2 or not fixed
            if index not in columns or other not in columns:
                return steps and specs[index].shape[1] == specs[other].shape[1]
            return same_lengths(self.columns[index], self.columns[other], 0) and (
                steps or columns[index].varies
            )

        unsettled = [index for index in self.given if index not in self.declared and may_be(index)]
        found = [index for index in self.given if self.declared.get(index, Input("")).axes]
        found += filter(shows_it, unsettled)
        if not found and not any(uses.holds == "text" for uses in self.uses):
            rank = max((specs[index].ndim for index in unsettled), default=0)
            found = [i for i in unsettled if specs[i].ndim == rank and not self.uses[i].as_vector]
        found += [i for i in unsettled if i not in found and any(follows(i, j) for j in found)]
        return sorted(found)

    def label(self) -> dict[int, Axes]:
        """The axes of each sequence. Those that share their lengths get the same label."""
        sequences = self._sequences()
        axes = {index: self.declared.get(index, Input("")).axes for index in sequences}
        for level in (0, 1):
            members = [index for index in sequences if self.depth(index) > level]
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
                return same_lengths(self.columns[a], self.columns[b], level)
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
