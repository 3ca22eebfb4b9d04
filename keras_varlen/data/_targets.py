"""The options that describe targets, and what to say where they leave a doubt."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._core.values import check_choice
from keras_varlen.data import _layout
from keras_varlen.data._layout import Layout, Parts

_ONE_HOT_TOLERANCE = 1e-2  # Smoothed labels in 16 bits sum to 1 no more closely.


def modes_of(per_step: Any, targets: Nest) -> dict[str, Any]:
    modes = _layout.for_each(per_step, targets, "per_step")
    for mode in modes.values():
        check_choice("per_step", mode, (None, True, False, "outer", "inner"))
    return modes


def class_tables(class_weight: Any, targets: Nest) -> dict[str, dict[int, float]]:
    """The weights of the classes, for each target that has some."""
    if class_weight is None:
        return {}
    if targets is None:
        raise ValueError("`class_weight` weighs targets, but there are none.")
    if isinstance(targets, str):
        return {targets: _class_table(class_weight, targets)}
    if isinstance(targets, Mapping):
        fits = isinstance(class_weight, Mapping) and set(class_weight) <= set(targets)
        pairs = [(part, targets[key]) for key, part in class_weight.items()] if fits else []
    else:
        fits = isinstance(class_weight, list | tuple) and len(class_weight) == len(targets)
        pairs = list(zip(class_weight, targets, strict=True)) if fits else []
    if not fits:
        raise ValueError(
            f"`class_weight` must be nested like {tree.flatten(targets)}, with a dict from "
            f"classes to weights, or None, for each. Received: {class_weight=}"
        )
    return {name: table for pair in pairs for name, table in class_tables(*pair).items()}


def _class_table(class_weight: Any, name: str) -> dict[int, float]:
    try:
        table = {int(key): float(value) for key, value in class_weight.items()}
        if all(int(key) == float(key) for key in class_weight.keys()):  # noqa: SIM118
            return table
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError(
        f"`class_weight` of {name} must be a dict from integer classes to weights. "
        f"Received: {class_weight=}"
    )


def with_class_weights(parts: Parts, layout: Layout, class_weight: Any) -> Parts:
    """A batch whose weights are multiplied by those of its labels' classes."""
    weights, row_weights = dict(parts.weights), dict(parts.row_weights)
    for name, table in class_tables(class_weight, layout.targets).items():
        labels, depth = np.asarray(parts.y[name]), layout.loss_depths[name]
        if labels.dtype.kind not in "biuf" or layout.depths[name] > depth:
            raise ValueError(no_classes(name))
        counts = parts.valid[name].reshape(labels.shape[: 1 + depth]) > 0
        own = _weigh(labels[counts], table, name)
        found = np.zeros((*counts.shape, *own.shape[1:]), "float32")
        found[counts] = own
        weights[name] = _layout.product([weights[name], found])
        row_weights[name] = None  # Only a loss that has steps and one value a row would use them.
    return parts._replace(weights=weights, row_weights=row_weights)


def _weigh(labels: np.ndarray, table: Mapping[int, float], name: str) -> np.ndarray:
    """The weight of each label. A class that `table` lacks weighs 1."""
    if labels.ndim > 1 and (size := labels.shape[-1]) > 1:
        if outside := [key for key in table if not 0 <= key < size]:
            raise ValueError(
                f"`class_weight` names the classes {outside}, but {name} holds vectors of "
                f"{size}, which are read as one-hot."
            )
        valid = (labels >= 0).all() and (abs(labels.sum(axis=-1) - 1) <= _ONE_HOT_TOLERANCE).all()
        classes = labels.argmax(axis=-1)
    else:
        valid = (labels % 1 == 0).all()
        classes = labels[..., 0] if labels.ndim > 1 else labels
    if not valid:
        raise ValueError(no_classes(name))
    found, index = np.unique(classes, return_inverse=True)
    weights = np.array([table.get(int(each), 1) for each in found], "float32")
    return weights[index].reshape(classes.shape)


def no_classes(name: str) -> str:
    return (
        f"`class_weight` needs one class for each row or step of {name}, as a whole number or "
        "a one-hot vector. For other targets, pass `sample_weight`."
    )


def single_values(name: str, mode: Any) -> str:
    return f"per_step={mode!r}, but {name} holds one value for each example."


def unequal(name: str) -> str:
    return (
        f"{name} varies in length, but not as the inputs do. If that is meant, pass "
        "per_step=True for a loss at each step, or per_step=False for one a row, as in CTC."
    )


def not_transformed(name: str) -> str:
    return (
        f"After `transform`, the inputs are no longer as long as {name}. To cut both, give "
        "`Batches` one list of `(row, labels)` pairs and its `lengths`, and transform each pair."
    )


def unequal_inner(name: str) -> str:
    return (
        f"The steps of {name} do not have the inner lengths of an input. Pass per_step='inner' "
        "for a loss at each of their entries, or per_step='outer' if each is one vector."
    )


def unclear(name: str, steps: int) -> str:
    return (
        f"All sequences have {steps} steps, so {name} could hold a label for each step or a "
        "vector for each example. Pass per_step=True or per_step=False."
    )


def unclear_inner(name: str, steps: int) -> str:
    return (
        f"All inner sequences have {steps} steps, so {name} could hold a label for each of "
        "those or a vector for each outer step. Pass per_step='inner' or per_step='outer'."
    )


def unequal_weights(name: str, target: str) -> str:
    return f"{name} must hold one weight for each example, or for each step of {target}."
