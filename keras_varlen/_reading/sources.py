"""What the values hold that no operation computes: inputs, constants and stand-ins' results."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from keras_varlen._reading import bounds
from keras_varlen._reading.bounds import Bounds
from keras_varlen._reading.cases import FIRST, Case, Count, is_valid
from keras_varlen._reading.facts import Fact, Operation, Places
from keras_varlen._reading.marks import Mark

Padding = Literal["as given", "anything", "zeros", "a valid step"]
"""What the padding of the inputs holds."""


class Given(NamedTuple):
    """The `detail` of a value of kind `"given"`: an input, or the result of a stand-in."""

    masked: tuple[bool, ...] = ()  # The operands whose masks the layer honours. Those masks follow.
    is_declared: bool = False  # Whether it is not our layer that does so
    padding: float | None = None  # What the padding holds, if that is known
    is_moved: bool = False
    is_mask: bool = False
    has_holes: bool = False  # Whether that mask may be false at valid steps after the first
    length_of: int | None = None  # The width of the steps that it counts, if it holds lengths
    is_seed: bool = False
    is_raw: bool = False
    is_input: bool = False  # Whether a wrapper chooses what its padding holds
    is_unread: bool = False  # Whether it is a user's layer, which may be singular at zero
    steps: tuple[int, ...] = ()  # An input's axes of time


def of_given(operation: Operation, marks: Sequence[Mark], chosen: Padding, is_told: bool) -> Fact:
    """`is_told` says that the masks of a stand-in are false in the padding."""
    given: Given = operation.value.detail
    facts = operation.facts
    is_raw = given.is_raw and all(fact.is_raw for fact in facts)
    padding = given.padding if is_told and given.is_raw == is_raw else None
    is_copied = given.is_input and chosen == "a valid step" and "float" in operation.value.dtype
    if given.is_input and chosen != "as given":
        padding = None if is_copied or chosen == "anything" else 0
    count = None if given.length_of is None else Count({("length", given.length_of): 1})

    def entry(places: Places) -> Bounds:
        if is_copied or is_valid(places.values()):
            if given.has_holes and set(places.values()) != {FIRST}:
                return bounds.between(0, 1)
            if count or given.is_mask:
                return operation.of_count(count or Count({}, 1), places)
            return Bounds(is_real=not (operation.is_empty and operation.dropped))
        if padding is not None:
            return bounds.of_array(padding)._replace(is_real=False)
        operands = [operation.operand(index, places) for index in range(len(facts))]
        is_real = bool(facts) and not operation.dropped and all(x.is_real for x in operands)
        return Bounds(may_be_nan=any(fact.may_be_nan for fact in facts), is_real=is_real)

    fills, has_data = operation.each_case(entry), not facts or any(x.has_data for x in facts)
    return Fact(tuple(marks), None, fills, count, given.is_seed, is_raw, has_data)


def of_source(operation: Operation) -> dict[Case, Bounds]:
    """For a constant, a range or a gradient."""
    value, keys = operation.value, operation.kept

    def entry(places: Places) -> Bounds:
        found, is_real = Bounds(), is_valid(places.values())
        if value.kind == "gradient" and not is_real:
            found = bounds.between(0, 0)
        if value.kind == "constant":
            array: Any = value.detail
            if len(keys) == 2 and keys[0][1] == keys[1][1]:  # It may be a triangle.
                a, b = np.indices((keys[0][1],) * 2, sparse=True)
                half = np.sign(a - b) == np.sign(places[keys[0]] - places[keys[1]])
                array = np.moveaxis(array, (keys[0][0], keys[1][0]), (0, 1))[half]
            found = bounds.of_array(array)
        return found._replace(is_real=is_real)

    return operation.each_case(entry)
