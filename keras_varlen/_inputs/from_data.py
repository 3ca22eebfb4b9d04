"""The signature that data show without a model, and the errors that print it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keras_varlen._backend.types import Nest
from keras_varlen._host.signature import (
    Axes,
    Input,
    Signature,
    declared_inputs,
    names_of,
    new_label,
    numbered,
)


class Extent(NamedTuple):
    """What the examples of one input show."""

    is_scalar: bool
    length: int | None  # None if it varies


def declared(inputs: Nest, axes: Any) -> dict[int, Input]:
    """The inputs that `axes=` declares, by their index."""
    structure = numbered(inputs)
    found = declared_inputs(axes, [structure], names_of(structure))
    for each in found.values():
        if each.is_length:
            raise ValueError(
                f"`axes` declares {each.name} as {each.entry!r}, but batches measure the "
                "lengths themselves. Leave that input out, and for a mask pass `model=`."
            )
    return found


def signature_of(
    inputs: Nest, seen: Sequence[Extent], given: dict[int, Input], shared_lengths: bool
) -> Signature:
    """Completes the `given` inputs. The others are sequences if their lengths vary."""
    structure = numbered(inputs)
    labels = {label for each in given.values() for label in each.axes}
    # Where no input stands out as the sequence, every array is one.
    all_arrays = not shared_lengths or not (labels or any(one.length is None for one in seen))
    found = []
    for index, (name, one) in enumerate(zip(names_of(structure), seen, strict=True)):
        if index in given:
            found.append(given[index])
        elif not one.is_scalar and (all_arrays or one.length is None):
            found.append(Input(name, ("t" if shared_lengths else new_label(labels),)))
            labels.update(found[-1].axes)
        else:
            found.append(Input(name))
    signature = Signature(structure, tuple(found))

    lengths = {one.length for each, one in zip(found, seen, strict=True) if each.axes}
    for index, (each, one) in enumerate(zip(found, seen, strict=True)):
        if each.axes and one.is_scalar:
            problem = f"{each.name} holds single values, not sequences."
            raise signature.error(problem, Input(each.name))
        is_open = index not in given and not each.axes and not one.is_scalar
        if is_open and one.length in lengths and len(signature.levels) > 1:
            raise signature.error(
                f"{each.name} has {one.length} entries in every example, as a sequence does, so "
                "it could be a sequence or a vector. Give it a label in `axes`, or None."
            )
    if not signature.sequences:
        if given:
            raise signature.error("No input is a sequence, so there is nothing to batch by.")
        raise TypeError(
            f"{found[0].name} holds single values, not sequences. Dicts and tuples are read as "
            "several inputs, so put the sequences of one input in a list."
        )
    return signature


def sharers(signature: Signature) -> Iterator[tuple[int, int, int]]:
    """Each `(input, earlier input, level)` whose lengths must be equal."""
    first: dict[Axes, int] = {}
    for index, each in enumerate(signature.inputs):
        for level, axes in enumerate(each.levels):
            if first.setdefault(axes, index) != index:
                yield index, first[axes], level


def unequal(
    signature: Signature, index: int, first: int, level: int, detail: str = ""
) -> ValueError:
    one, other = signature.inputs[index], signature.inputs[first]
    return signature.error(
        f"{one.name} and {other.name} differ in {'inner ' * level}length. Give a sequence with "
        "lengths of its own another label in `axes`, and a vector for each row None. "
        f"shared_lengths=False gives every input its own lengths.{detail}",
        signature.apart(one, level),
    )


def uneven(signature: Signature, index: int, problem: str) -> ValueError:
    """The error for an input that varies on more axes than the signature gives it."""
    one = signature.inputs[index]
    if len(one.axes) == 2:
        return signature.error(problem)
    labels = {label for each in signature.inputs for label in each.axes}
    label = "c" if one.axes and "c" not in labels else new_label(labels)
    return signature.error(problem, replace(one, axes=(*one.axes, label)))
