"""Which columns of a data set are sequences, and how they make up a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from keras import tree

from keras_varlen._backend.types import Nest, Tensor


def split(data: Any, name: str) -> tuple[Nest, dict[str, Any]]:
    """The structure of nested dicts and tuples, and each of their columns by name.

    The structure holds those names. A list is a column, never a nest.
    """
    columns = {}

    def visit(part: Any, name: str) -> Nest:
        if isinstance(part, Mapping):
            return {key: visit(value, f"{name}[{key!r}]") for key, value in part.items()}
        if isinstance(part, tuple):
            parts = [visit(value, f"{name}[{i}]") for i, value in enumerate(part)]
            return type(part)(*parts) if hasattr(part, "_fields") else tuple(parts)
        columns[name] = part
        return name

    return (None if data is None else visit(data, name)), columns


def for_each(option: Any, structure: Nest, name: str) -> dict[str, Any]:
    """An option for each column, from one value or a nest of them like `structure`."""
    names = [] if structure is None else tree.flatten(structure)
    if not isinstance(option, Mapping | tuple):
        return dict.fromkeys(names, option)
    given, values = split(option, name)
    paths = [[path for path, _ in tree.flatten_with_path(s)] for s in (given, structure)]
    if paths[0] != paths[1]:
        raise ValueError(f"`{name}` must be one value, or have an entry for each of {names}.")
    return {column: values[key] for column, key in zip(names, tree.flatten(given), strict=True)}


@dataclass(frozen=True)
class Layout:
    """The columns of a data set, by name."""

    inputs: Nest
    targets: Nest
    weights: Mapping[str, str]  # The column that holds a target's weights, if any does
    timed: Sequence[str]  # Those that are padded
    per_step: Sequence[str]  # The targets that have a loss at each step
    shared_lengths: bool

    @property
    def sequences(self) -> list[str]:
        return [name for name in tree.flatten(self.inputs) if name in self.timed]

    def batch(
        self,
        padded: Mapping[str, Tensor],
        lengths: Mapping[str, Tensor],
        step_weights: Callable[[str], Tensor],
        real: Tensor,
        scale: Tensor,
    ) -> tuple[Any, ...]:
        """Puts columns together as `((x, valid_length), y, sample_weight)`.

        `step_weights(name)` is 1 at a column's valid steps, and `real` at real rows. A
        stock loss for each row counts the empty ones, which `scale` makes up for. A
        masked loss does not count them, and padded targets need one.
        """

        def weight(target: str) -> Tensor:
            if target in self.per_step:
                base = step_weights(target)
            else:
                base = real if target in self.timed else real * scale
            if target not in self.weights:
                return base
            given = padded[self.weights[target]]
            return base * (given[:, None] if len(given.shape) < len(base.shape) else given)

        x = tree.map_structure(padded.get, self.inputs)
        if self.shared_lengths:
            inputs = x, lengths[self.sequences[0]]
        else:
            inputs = x, tree.map_structure(lengths.get, self.inputs)
        if self.targets is None:
            return (inputs,)
        y = tree.map_structure(padded.get, self.targets)
        return inputs, y, tree.map_structure(weight, self.targets)


def unequal_inputs(name: str, first: str) -> str:
    return (
        f"{name} and {first} differ in length. To give each input its own `valid_length`, "
        "pass shared_lengths=False."
    )


def unequal_targets(name: str) -> str:
    return (
        f"{name} varies in length, but not as the inputs do. If that is meant, pass "
        "per_step=True for a loss at each step, or per_step=False for one a row, as in CTC."
    )


def unclear_targets(name: str, steps: int) -> str:
    return (
        f"All sequences have {steps} steps, so {name} could hold a label for each step or a "
        "vector for each example. Pass per_step=True or per_step=False."
    )


def unequal_weights(name: str, target: str) -> str:
    return f"{name} must hold one weight for each example, or for each step of {target}."
