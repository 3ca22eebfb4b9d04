"""What a model declares of its inputs, and which part of a user's data belongs to each."""

import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import keras
from keras import tree

from keras_varlen._backend.types import Nest, Shape
from keras_varlen._core.values import sizes_agree
from keras_varlen._engine.recurrent.segments import noting_flags
from keras_varlen._host.columns import Column
from keras_varlen._host.rows import column_names
from keras_varlen._host.signature import match, names_of, numbered, prune
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._inputs.uses import Uses, follow
from keras_varlen._keras import sublayers

_LENGTH_WORDS = {"len", "lens", "length", "lengths"}
_KERAS_NAME = r"(keras_tensor|input_layer)(_\d+)?(CLONE)*"  # Of an input that no user has named
_MASK_KINDS = {"attention", "padding"}


class ModelInputs:
    """The flat inputs of a built model: their shapes, names and uses."""

    def __init__(self, model: keras.Model) -> None:
        if not isinstance(model, keras.Model):
            raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
        if not model.built:
            raise ValueError(f"Model {model.name!r} is not built. Fit it or call it first.")
        self.model = model
        specs = _specs(model)
        self.has_shapes = specs is not None
        specs = keras.KerasTensor((None, None)) if specs is None else specs
        self.structure, self.specs = numbered(specs), tree.flatten(specs)
        self.has_dtypes = hasattr(model, "inputs")
        # Other models have the sizes of their first batch, which bind nothing.
        self.declares_sizes = isinstance(model, keras.Function) or (
            self.has_dtypes and self.specs[0].shape[0] is None
        )
        self.keyword = "valid_length" in inspect.signature(model.call).parameters
        for flags in self._choices_of_flags():
            flat = list(self.specs)
            for index in flags:
                flat[index] = keras.KerasTensor(flat[index].shape, "bool")
            with noting_flags() as dtypes:
                self.uses, self.nests_lengths = self._follow(tree.pack_sequence_as(specs, flat))
            if set(dtypes) <= {"bool"}:
                self.specs = flat
                break
        self.names = self._names()
        for index in filter(self.is_mask, range(len(self))):
            own = self.words(index) - _MASK_KINDS - {"mask"}  # Such as "encoder"
            namesakes = {i for i in range(len(self)) if i != index and own & self.words(i)}
            self.uses[index].measures = self.uses[index].measures or namesakes

    def __len__(self) -> int:
        return len(self.specs)

    def _choices_of_flags(self) -> Iterator[tuple[int, ...]]:
        """The inputs that may be `resets`, in a model that records no dtypes. The fewest first."""
        steps = [i for i, spec in enumerate(self.specs) if spec.ndim == 2 and not self.has_dtypes]
        return (c for count in range(3) for c in itertools.combinations(steps, count))

    def _follow(self, specs: Nest) -> tuple[list[Uses], bool]:
        """The uses of the inputs, and whether `valid_length` is nested like the sequences."""

        def lengths(_: int = 0) -> keras.KerasTensor:
            return keras.KerasTensor(self.specs[0].shape[:1], "int32")

        uses, ran = follow(self.model, specs, {"valid_length": lengths()} if self.keyword else {})
        # A `call` that fails on one tensor of lengths may run with them for some of its arrays.
        arrays = [i for i, spec in enumerate(self.specs) if spec.ndim > 1]
        choices = (c for n in range(len(arrays), 1, -1) for c in itertools.combinations(arrays, n))
        for choice in itertools.islice(choices, 8) if self.keyword and not ran else ():
            nested = {"valid_length": tree.map_structure(lengths, self.nest(choice))}
            if (found := follow(self.model, specs, nested))[1]:
                return found
        return uses, False

    def _names(self) -> list[str]:
        """Each input's key in a dict, or else the name that its user gave it, or `x0` and so on."""
        data = [index for index in range(len(self)) if not self.reaches_lengths(index)]
        by_place = dict(zip(data, names_of(self.nest(data)), strict=True))
        names: dict[int, str] = {}
        for index in sorted(range(len(self)), key=lambda index: index not in data):
            path = tree.flatten_with_path(self.structure)[index][0]
            key = by_place.get(index, path[-1]) if path and isinstance(path[-1], str) else None
            chosen = chosen_name(self.specs[index])
            choices = key, chosen, by_place.get(index, "valid_length"), f"length{index}"
            names[index] = next(name for name in choices if name and name not in names.values())
        return [names[index] for index in range(len(self))]

    def is_scalar(self, index: int) -> bool:
        """Whether an input holds one number for each row, beside other inputs."""
        spec = self.specs[index]
        number = spec.dtype != "string" and self.uses[index].holds not in ("text", "tokens")
        return len(self) > 1 and number and spec.shape[1:] in ((), (1,))

    def is_ragged(self, index: int) -> bool:
        """Whether an input is declared ragged, or else a layer was built on ragged rows."""
        if any(spec.ragged for spec in self.specs):
            return bool(self.specs[index].ragged)
        return any(getattr(layer, "_ragged", False) for layer in sublayers(self.model))

    def reaches_lengths(self, index: int) -> bool:
        level = self.uses[index].lengths_level
        return level == 1 or (level == 0 and self.is_scalar(index))

    def words(self, index: int) -> set[str]:
        return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", self.names[index])}

    def is_named_lengths(self, index: int) -> bool:
        return self.is_scalar(index) and bool(self.words(index) & _LENGTH_WORDS)

    def is_mask(self, index: int) -> bool:
        """Whether an input is used as a mask, or is named like `padding_mask`."""
        is_named = "mask" in self.words(index) and bool(self.words(index) & _MASK_KINDS)
        is_named = is_named and "key" not in self.words(index)  # In PyTorch, that marks padding.
        has_form = len(self) > 1 and len(self.specs[index].shape) == 2
        return has_form and (is_named or self.uses[index].is_mask)

    def is_named_only_lengths(self, index: int) -> bool:
        """Whether its name is like `valid_length` or `title_len`, and not `length_of_stay`."""
        others = [self.words(other) for other in range(len(self)) if other != index]
        return self.words(index) <= _LENGTH_WORDS.union({"valid", "seq", "sequence"}, *others)

    def as_built(self, signature: ModelSignature) -> ModelSignature:
        """The signature with the widths that a `Sequential` declares, which it may need."""
        inputs = (replace(x, shape=self.specs[x.index].shape[1:]) for x in signature.inputs)
        return replace(signature, inputs=tuple(inputs)) if self.declares_sizes else signature

    def nest(self, indices: Iterable[int]) -> Nest:
        """The model's structure with only these inputs."""
        return prune(self.structure, set(indices).__contains__)

    def parts(self, data: Any, indices: Iterable[int]) -> dict[int, Any] | None:
        """Each of these inputs' part of `data`, or None if it is not nested like them."""
        indices = sorted(indices)
        if len(indices) > 1 and hasattr(data, "columns"):
            data = {name: data[name] for name in column_names(data) or ()}  # One for each input
        if len(indices) == 1 and isinstance(data, Mapping) and len(data) == 1:
            return dict(zip(indices, data.values(), strict=True))
        structure = self.nest(indices)
        by_place = dict(zip(indices, names_of(structure), strict=True))
        placed = [by_place.get(index, "") for index in range(len(self))]
        for names in self.names, placed, [spec.name for spec in self.specs]:
            found = match(data, structure, names)
            if found is not None and sorted(found) == indices:
                return found
        return None

    def column(self, index: int, part: Any, two_levels: bool) -> Column:
        """Reads the examples of one input, which must have the shape that it takes."""
        shape, name = self.specs[index].shape[1:], self.names[index]
        inner_may_vary = len(shape) > 1 and (
            not self.declares_sizes or shape[1] is None or self.uses[index].holds is not None
        )
        depth = 2 if two_levels else None if inner_may_vary or not self.has_shapes else 1
        column = Column(part, name, depth)
        if not len(column):
            raise ValueError(f"The data for {name!r} are empty.")
        if self.has_shapes and self.entry_shape(index, column) is None:
            found = "single values" if column.is_scalar else f"shape {_entry(column)}"
            raise ValueError(
                f"Input {name!r} takes an entry of shape {shape} for each example, but its "
                f"data have {found}. Give unpadded examples, and no lengths."
            )
        return column

    def entry_shape(self, index: int, column: Column) -> Shape | None:
        """The shape in which the model takes one example, or None if the column misfits."""
        taken, found = self.specs[index].shape[1:], _entry(column)
        if not self.has_shapes:
            return found
        if not any(column.longest(level).all() for level in range(column.depth)):
            has_values = column.longest(column.depth - 1).any()
            if not has_values and len(found) <= len(taken):  # Empty rows show no features.
                return (*found, *(size or 1 for size in taken[len(found) :]))
        # As Keras does, add or drop a last axis of size 1.
        found = (*found, 1) if taken[len(found) :] == (1,) else found
        found = found[:-1] if found[len(taken) :] == (1,) else found
        found = () if not taken and found == (None,) and (column.lengths == 1).all() else found
        fits = len(found) == len(taken) and (not self.declares_sizes or sizes_agree(found, taken))
        return found if fits else None


def chosen_name(x: keras.KerasTensor) -> str | None:
    """The name of an input, unless Keras has made that up."""
    return None if re.fullmatch(_KERAS_NAME, x.name) else x.name


def _entry(column: Column) -> Shape:
    return () if column.is_scalar else (*[None] * column.depth, *column.features)


def _specs(model: keras.Model) -> Nest:
    """`KerasTensor`s in the structure of the model's first argument, if it recorded one."""
    if isinstance(model, keras.Function):
        return model.input
    if inputs := getattr(model, "inputs", None):
        return inputs[0]
    config = model.get_build_config() or {}
    shape = config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), None)
    return tree.map_shape_structure(keras.KerasTensor, shape) if shape else None
