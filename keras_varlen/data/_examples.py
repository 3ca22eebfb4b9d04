"""Reads the examples of a `tf.data.Dataset` as columns. Importing this needs TensorFlow."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from keras import tree

from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import scalar
from keras_varlen.data import _dense, _inputs, _layout, _model, _targets
from keras_varlen.data._dense import Columns, plain
from keras_varlen.data._layout import Layout
from keras_varlen.data._options import Options


def read(dataset: Any, options: Options, model: Any) -> tuple[Any, Columns, Layout]:
    """A dataset of checked, dense columns by name, what pads each, and their layout."""
    spec = dataset.element_spec
    inputs, targets, specs = _split(spec if type(spec) is tuple else (spec,))
    options = _model.fitted(options, model, inputs, targets)
    for name, each in specs.items():
        if each.shape.rank is None:
            raise ValueError(
                f"{name} of `dataset` has no known rank. Set it with `tf.ensure_shape`."
            )
    shapes = {name: tuple(each.shape.as_list()) for name, each in specs.items()}
    names = tree.flatten(inputs)
    seen = [_inputs.Seen(not shapes[name], (*shapes[name], 1)[0]) for name in names]
    given = _inputs.declared(inputs, options.axes)
    signature = _inputs.signature_of(inputs, seen, given, options.shared_lengths)
    depths = {name: len(each.axes) for name, each in zip(names, signature.inputs, strict=True)}
    for name, each in zip(names, signature.inputs, strict=True):
        if len(shapes[name]) < depths[name]:
            raise signature.error(f"{each.name} has one axis, so it cannot hold two levels.")
    timed = [shapes[name][: depths[name]] for name in names if depths[name]]

    modes = _targets.modes_of(options.per_step, targets)
    tables = _targets.class_tables(options.class_weight, targets)
    loss_depths: dict[str, int] = {}
    weights: dict[str, list[str]] = {name: [] for name in modes}
    for name, mode in modes.items():
        depths[name], loss_depths[name] = _target_depths(shapes[name], name, mode, timed)
        if (key := f"sample_weight of {name}") in specs:
            depths[key] = len(shapes[key])
            if depths[key] > loss_depths[name]:
                raise ValueError(_targets.unequal_weights(key, name))
            weights[name].append(key)
        if name in tables:
            if specs[name].dtype == tf.string or depths[name] > loss_depths[name]:
                raise ValueError(_targets.no_classes(name))
            depths[f"class_weight of {name}"] = loss_depths[name]
            weights[name].append(f"class_weight of {name}")
    values = _layout.for_each(options.padding_value, inputs, "padding_value")
    values = {name: value for name, value in values.items() if depths[name]}
    values |= _layout.for_each(options.target_padding_value, targets, "target_padding_value")
    values = {name: value for name, value in values.items() if value is not None}
    layout = Layout(
        signature, inputs, targets, weights, depths, modes, loss_depths, values, options
    )
    problems = {name: _uneven(name, layout) for name in specs}

    @plain
    def convert(*parts: Any) -> Columns:
        columns: Columns = {}
        for name, x in _split(parts)[2].items():
            x = x if name in names or name in modes else tf.cast(x, "float32")
            filler = _filler(values.get(name), x.dtype)
            columns |= _dense.densify(x, name, depths[name], filler, problems[name])
        with tf.control_dependencies(list(_length_checks(columns, layout))):
            return {name: tf.identity(value) for name, value in columns.items()}

    @plain
    def weigh(columns: Columns) -> Columns:
        columns = dict(columns)
        for name, table in tables.items():
            columns |= _dense.class_weights(columns, name, loss_depths[name], table)
        return columns

    examples = _dense.with_static_steps(dataset.map(convert), depths, problems)
    examples = examples.map(weigh) if tables else examples
    fillers = {n: _filler(values.get(n), each.dtype) for n, each in examples.element_spec.items()}
    return examples, fillers, layout


def _split(parts: tuple[Any, ...]) -> tuple[Nest, Nest, dict[str, Any]]:
    """The structures of an example's inputs and targets, and all its columns by name."""
    if len(parts) > 3:
        raise ValueError(
            "The elements of `dataset` must be `x`, `(x, y)` or `(x, y, sample_weight)`. "
            f"Received tuples of {len(parts)}. Nest several inputs in a dict."
        )
    x, y, sample_weight = (*parts, None, None)[:3]
    inputs, columns = _layout.split(x, "x")
    targets, more = _layout.split(y, "y")
    given = _layout.for_each(sample_weight, targets, "sample_weight")
    columns |= more | {f"sample_weight of {name}": value for name, value in given.items()}
    absent = "NoneType", "NoneTensorSpec"  # TensorFlow 2.20 does not export the latter.
    return inputs, targets, {n: x for n, x in columns.items() if type(x).__name__ not in absent}


def _filler(value: Any, dtype: Any) -> Tensor:
    if value is None:
        value = "" if dtype == tf.string else 0
    return tf.constant(scalar(value, dtype.name), dtype)


def _target_depths(
    shape: tuple[int | None, ...], name: str, mode: Any, inputs: list[tuple[int | None, ...]]
) -> tuple[int, int]:
    """How many axes of a target are padded, and how many time axes its loss has."""
    if mode and not shape:
        raise TypeError(f"{name} of `dataset` holds single values, not sequences.")
    if mode == "inner" and len(shape) < 2:
        raise ValueError(f"per_step='inner', but {name} has one axis.")
    if mode in ("outer", "inner"):
        return (2, 2) if mode == "inner" else (1, 1)
    inner = [sizes[1] for sizes in inputs if len(sizes) == 2]
    is_nested = bool(inner) and shape[1:2] == (None,)
    depth = 2 if is_nested else int(shape[:1] == (None,))
    if mode is not None and not mode:
        return depth, 0
    if not mode and not depth:
        if any(sizes[:1] == shape[:1] for sizes in inputs):
            raise ValueError(_targets.unclear(name, shape[0] or 0))
        return 0, 0
    if not is_nested and len(shape) > 1 and shape[1] in inner:
        raise ValueError(_targets.unclear_inner(name, shape[1] or 0))
    return max(depth, 1), max(depth, 1)


def _uneven(name: str, layout: Layout) -> str:
    axes = ("No axis", "Only the first axis", "Only the first two axes")[layout.depths[name]]
    problem = f"{axes} of {name} may vary. If `dataset` holds batches, unbatch it."
    names = tree.flatten(layout.inputs)
    if name not in names:
        return problem
    return str(_inputs.uneven(layout.signature, names.index(name), problem))


def _length_checks(columns: Mapping[str, Tensor], layout: Layout) -> Iterator[Any]:
    def like_any(name: str, others: list[str], level: int, message: str) -> Any:
        own, *theirs = (_dense.lengths(columns, n, level) for n in (name, *others))
        same = [_dense.are_equal(own, each) for each in theirs]
        return tf.debugging.Assert(tf.reduce_any(same), [message, own, *theirs])

    names = tree.flatten(layout.inputs)
    for index, first, level in _inputs.sharers(layout.signature):
        message = str(_inputs.unequal(layout.signature, index, first, level))
        yield like_any(names[index], [names[first]], level, message)
    for name, depth in layout.loss_depths.items():
        if depth and layout.modes[name] is None:
            others = [other for other in names if layout.depths[other] >= depth]
            message = _targets.unequal(name) if depth == 1 else _targets.unequal_inner(name)
            yield like_any(name, others, depth - 1, message)
        if levels := layout.depths.get(key := f"sample_weight of {name}"):
            yield like_any(key, [name], levels - 1, _targets.unequal_weights(key, name))
