"""What each input of a model or a data set is: a sequence, its lengths or mask, or a value."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias, TypeVar

from keras import tree

from keras_varlen._backend.types import Nest, Tensor

Axes: TypeAlias = tuple[str, ...]
"""The labels of an input's time axes, outermost first: `()`, `("t",)` or `("t", "c")`."""


@dataclass(frozen=True)
class Input:
    """One input. Without axes, it is a value for each row."""

    name: str
    axes: Axes = ()
    is_length: bool = False  # Whether it tells the lengths of its last axis
    is_mask: bool = False  # Whether it does so as a mask, which is 1 at valid steps
    padding_value: Any = None  # None if nothing tells the padding by its value
    side: str = "right"

    @property
    def levels(self) -> list[Axes]:
        """Each of the input's axes with those around it, as in `[("t",), ("t", "c")]`.

        These tuples are the keys of every dict of lengths.
        """
        return [self.axes[:depth] for depth in range(1, len(self.axes) + 1)]

    @property
    def entry(self) -> Any:
        """How `axes=` would declare it."""
        if self.is_length:
            return f"{'mask' if self.is_mask else 'len'}({self.axes[-1]})"
        return self.axes if len(self.axes) > 1 else next(iter(self.axes), None)

    def __str__(self) -> str:
        if self.is_length:
            kind = "mask" if self.is_mask else "lengths"
            return f"{self.name}: the {kind} of axis {self.axes[-1]!r}"
        if not self.axes:
            return f"{self.name}: a value for each row"
        kind = "a sequence on axis" if len(self.axes) == 1 else "two levels, on axes"
        value = "" if self.padding_value is None else f" with {self.padding_value!r}"
        return f"{self.name}: {kind} {self.entry!r}, padded on the {self.side}{value}"


AnyInput = TypeVar("AnyInput", bound=Input)


@dataclass(frozen=True)
class Signature(Generic[AnyInput]):
    """Inputs, and their nesting. Sequences with the same label share their lengths."""

    structure: Nest  # Holds the index of each input
    inputs: tuple[AnyInput, ...]

    @property
    def data(self) -> list[AnyInput]:
        """The inputs that a user gives: all but those for lengths and masks."""
        return [each for each in self.inputs if not each.is_length]

    @property
    def sequences(self) -> list[AnyInput]:
        return [each for each in self.data if each.axes]

    @property
    def levels(self) -> list[Axes]:
        """The axes that have lengths of their own. An inner one follows its outer one."""
        return list(dict.fromkeys(level for each in self.sequences for level in each.levels))

    def valid_length(self, lengths: Mapping[Axes, Tensor], nested: bool = False) -> Nest:
        """The lengths of all levels, in the form that models take them.

        One axis gives one tensor, unless `nested`. Several are nested like the inputs, without
        the values for each row. An input of two levels has the pair `(outer, inner)`.
        """
        if len(self.levels) == 1 and not nested:
            return lengths[self.levels[0]]

        def own(index: int) -> Nest:
            found = tuple(lengths[level] for level in self.inputs[index].levels)
            return found if len(found) > 1 else found[0]

        kept = prune(
            self.structure, lambda i: bool(self.inputs[i].axes) and not self.inputs[i].is_length
        )
        return tree.map_structure(own, kept)

    def error(self, problem: str, *changed: Input) -> ValueError:
        """An error that prints this signature, and the `axes=` that has the `changed` inputs."""
        inputs: list[Input] = [*self.inputs, *changed]
        entries = {each.name: each.entry for each in inputs}
        purpose = "That is settled by" if changed else "To say otherwise, edit and pass"
        return ValueError(f"{problem}\nThe signature found is:\n{self}\n{purpose} axes={entries}.")

    def apart(self, one: Input, level: int = 0) -> Input:
        """An input with a label of its own at that level."""
        label = new_label({label for each in self.inputs for label in each.axes})
        return replace(one, axes=(*one.axes[:level], label, *one.axes[level + 1 :]))

    def __str__(self) -> str:
        return "\n".join(f"  {each}" for each in self.inputs)


def new_label(taken: set[str]) -> str:
    labels = [*"tuvw", *(f"t{number}" for number in range(len(taken)))]
    return next(label for label in labels if label not in taken)


def numbered(nest: Nest) -> Nest:
    """The same nesting, with each leaf's index in `tree.flatten`."""
    return tree.pack_sequence_as(nest, list(range(len(tree.flatten(nest)))))


def names_of(structure: Nest) -> list[str]:
    """A name for each input: its key in a dict, or else `x0` and so on, or `x` if it is alone."""
    paths = [path for path, _ in tree.flatten_with_path(structure)]
    keys = [path[-1] if path and isinstance(path[-1], str) else None for path in paths]

    def name(index: int, key: str | None) -> str:
        if key is None:
            return "x" if len(paths) == 1 else f"x{index}"
        return key if keys.count(key) == 1 else "_".join(map(str, paths[index]))

    return [name(index, key) for index, key in enumerate(keys)]


def prune(structure: Nest, keep: Callable[[int], bool]) -> Nest:
    """A structure of indices without some of them, or None if none is left."""
    if isinstance(structure, Mapping):
        parts = {key: prune(part, keep) for key, part in structure.items()}
        return {key: part for key, part in parts.items() if part is not None} or None
    if isinstance(structure, list | tuple):
        kept = [prune(part, keep) for part in structure]
        return tuple(part for part in kept if part is not None) or None
    return structure if keep(structure) else None


def match(given: Any, structure: Nest, names: Sequence[str]) -> dict[int, Any] | None:
    """The part of `given` for each index of `structure` that it covers, or None if it misfits.

    A dict may use the structure's keys or the inputs' names, and leave some out. A tuple
    or list follows the structure's nesting, or lists all inputs in order, which for a dict
    is that of its sorted keys, as in Keras.
    """
    if not tree.is_nested(structure) and not isinstance(given, Mapping):
        return {structure: given}
    leaves = tree.flatten(structure)
    parts = [structure[key] for key in sorted(structure)] if isinstance(structure, Mapping) else []
    parts = list(structure) if isinstance(structure, list | tuple) else parts
    readings: list[list[tuple[Any, Nest]]] = []
    if isinstance(given, Mapping):
        places = {names[index]: index for index in leaves}
        places |= structure if isinstance(structure, Mapping) else {}
        if set(given) <= set(places):
            readings.append([(value, places[key]) for key, value in given.items()])
    if len(parts) == 1:  # Such as what remains of `(x, valid_length)` without the lengths
        readings.append([(given, parts[0])])
    elif isinstance(given, list | tuple):
        orders = (order for order in (parts, leaves) if len(order) == len(given))
        readings += [list(zip(given, order, strict=True)) for order in orders]
    for pairs in readings:
        found = [match(value, place, names) for value, place in pairs]
        if None not in found:
            return {index: value for each in found for index, value in (each or {}).items()}
    return None


def declared_inputs(
    axes: Any, structures: Sequence[Nest], names: Sequence[str]
) -> dict[int, Input]:
    """The inputs that `axes=` declares, by index. It may follow any of `structures`."""
    if axes is None:
        return {}
    keyed = any(
        isinstance(path[-1], str)
        for s in structures
        for path, _ in tree.flatten_with_path(s)
        if path
    )
    listed = isinstance(axes, list | tuple) and not any(isinstance(e, Mapping) for e in axes)
    if keyed and listed and len(set(map(str, axes))) > 1 and len(tree.flatten(structures[0])) > 1:
        raise ValueError(
            "The inputs are in a dict, so a tuple could follow its order or Keras' sorted one. "
            f"Give `axes` as a dict too. Received: {axes=}"
        )
    matches = (match(axes, structure, names) for structure in structures if structure is not None)
    for entries in filter(lambda found: found is not None, matches):
        inputs = {index: _declared(names[index], entry) for index, entry in (entries or {}).items()}
        if None not in inputs.values():
            return {index: each for index, each in inputs.items() if each is not None}
    raise ValueError(
        f"`axes` must be a dict with keys among {list(names)}, or a tuple in that order. Each "
        "entry is a label such as 't' for a sequence, a pair such as ('t', 'c') for two levels, "
        "None for a value for each row, 'len(t)' for an input of lengths, or 'mask(t)' for a "
        f"mask. Received: {axes=}"
    )


def _declared(name: str, entry: Any) -> Input | None:
    if isinstance(entry, list | tuple) and len(entry) == 1:
        return _declared(name, entry[0])
    if isinstance(entry, str) and (told := re.fullmatch(r"(len|mask)\((.+)\)", entry)):
        return Input(name, (told[2],), is_length=True, is_mask=told[1] == "mask")
    labels = tuple(entry) if isinstance(entry, list | tuple) else () if entry is None else (entry,)
    plain = all(isinstance(label, str) and "(" not in label for label in labels)
    return Input(name, labels) if plain and len(set(labels)) == len(labels) <= 2 else None
