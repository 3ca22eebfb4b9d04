"""Refuses a signature that is open, or that the model or the data contradict."""

from dataclasses import replace

from keras_varlen._core.values import sizes_agree
from keras_varlen._host.columns import Column
from keras_varlen._host.signature import Axes
from keras_varlen._inputs.axes import OPEN, same_lengths
from keras_varlen._inputs.examples import Examples
from keras_varlen._inputs.signature import ModelInput, ModelSignature


def check_signature(signature: ModelSignature) -> None:
    for each in signature.inputs:
        told = f"Input {each.name!r} holds {'a mask' if each.is_mask else 'lengths'}"
        if each.axes == OPEN and not signature.levels:
            raise signature.error(f"{told}, but no input is a sequence.")
        if each.axes == OPEN:
            level = signature.levels[0]
            problem = f"{told}, but it is open of which axis."
            raise signature.error(problem, replace(each, axes=level))
        if each.is_mask and len(each.shape) != len(each.axes):
            raise signature.error(f"{told}, so it must have the shape (batch, time).")
        if not each.is_length and len(each.axes) > len(each.shape):
            problem = f"Input {each.name!r} has too few axes for {each.entry!r}."
            raise signature.error(problem, replace(each, axes=each.axes[: len(each.shape)]))
        if each.rival_values and not signature.takes_lengths(each.axes):
            raise signature.error(
                f"The model marks the padding of {each.name!r} with different values, "
                f"{[each.padding_value, *each.rival_values]}. Give it a `valid_length` input "
                "and `SequenceMask` layers."
            )


def check_examples(examples: Examples) -> None:
    signature = examples.signature
    first: dict[Axes, tuple[str, Column]] = {}
    for each, column in zip(signature.data, examples.columns, strict=True):
        _check_column(signature, each, column)
        for level, axes in enumerate(each.levels):
            name, other = first.setdefault(axes, (each.name, column))
            if other is not column and not same_lengths(other, column, level):
                raise signature.error(
                    f"Inputs {name!r} and {each.name!r} must share their lengths on axis "
                    f"{axes[-1]!r}, but their data do not.",
                    signature.apart(each, level),
                )


def _check_column(signature: ModelSignature, each: ModelInput, column: Column) -> None:
    if column.is_text != (each.dtype == "string") and column.longest(column.depth - 1).any():
        raise signature.error(f"Input {each.name!r} takes {each.dtype}, not {column.dtype}.")
    if column.depth > max(len(each.axes), 1):
        problem = f"The steps of {each.name!r} differ in length, as those of two levels do."
        raise signature.error(problem, signature.apart(replace(each, axes=each.axes or ("t",)), 1))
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
