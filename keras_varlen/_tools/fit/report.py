"""Makes the trackers of losses, and the metrics, report the mean of all rows or steps."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._keras import compiled, in_symbolic_scope
from keras_varlen._tools.fit.entries import ENTRY, Book, Part, current, number, require_apart

Update = Callable[..., None]


def for_report(value: Tensor) -> Tensor:
    return ops.cast(native.stop_gradient(native.as_metrics_see(value)), "float32")


def track(
    tracker: Any, weight: float | None, update: Update, values: Tensor, sample_weight: Any = None
) -> None:
    """Updates the tracker of the total, or of one of several losses, which has this `weight`."""
    if (book := current()) is None or in_symbolic_scope():
        return update(values, sample_weight)
    if weight is None:
        return update(*_total(book, tracker, values, sample_weight))
    before, share = tracker.result(), _share(book, [] if book.share is None else [book.share])
    if share is None:
        update(values, ops.shape(tree.flatten(book.x)[0])[0])
    else:
        update(values if book.entry is None else ops.divide_no_nan(values, share), share)
    book.outputs.append(tuple(weight * for_report(x) for x in (values, before, tracker.result())))


def _share(book: Book, shares: list[Tensor]) -> Tensor | None:
    """The weight in the report of a value that holds losses with these shares, if it is ours."""
    if book.entry is not None and not shares:  # The model's own code has applied the scale.
        shares = [number(each["share"]) for each in book.entry[ENTRY]]
        shares = shares or [number(book.entry["added"]["rows"])]
    return sum(shares) / len(shares) if shares else None


def _total(book: Book, tracker: Any, values: Tensor, rows: Any) -> tuple[Tensor, Any]:
    if (share := _share(book, book.shares)) is None:
        return values, rows
    rest = ops.cast(values, "float32") - sum(value for value, *_ in book.outputs)
    if book.outputs:  # What is left beside several losses is a mean over rows.
        share = rows if book.entry is None else number(book.entry["added"]["rows"])
        share = ops.cast(1 if share is None else share, "float32")
    if book.entry is not None:
        rest = ops.divide_no_nan(rest - book.fixed, share) + book.fixed
    # Each of several losses has a count of its own, so the total must follow their running means.
    for _, before, after in book.outputs:
        rest = rest + after + (after - before) * ops.divide_no_nan(tracker.count, share)
    return rest, share


def update_metrics(
    model: keras.Model, update: Update, /, y_true: Nest, y_pred: Nest, sample_weight: Any = None
) -> None:
    columns = functools.partial(compiled.metrics_by_output, model, y_true, y_pred)
    for plain, weighted, *_, label in columns(compiled.ignored_classes(model, y_true)):
        for metric in (*plain, *weighted):
            vars(metric)["_ignored_by_loss"] = label
    book = current()
    parts = book and book.parts(book.given if sample_weight is None else sample_weight)
    if book is None or book.entry is None or parts is None:
        return update(y_true, y_pred, sample_weight)
    for plain, weighted, y, y_p, part in columns(parts):
        for metric in plain:  # Ours read the mask, and need only the rows.
            valid = book.entry.get("real") if hasattr(metric, "_reads_mask") else part.steps
            _update(metric, y, y_p, valid if part.rows is None else part.rows, part)
        for metric in weighted:
            _update(metric, y, y_p, part.weights, part)


def _update(metric: Any, y: Tensor, y_pred: Tensor, weights: Tensor | None, part: Part) -> None:
    if hasattr(metric, "_reads_mask"):
        return metric.update_state(y, y_pred, sample_weight=weights)
    if (label := metric._ignored_by_loss) is not None:
        counts = ops.cast(ops.not_equal(y, label), "float32")
        y = ops.where(counts > 0, y, ops.zeros_like(y))
        counts = ops.reshape(counts, ops.shape(y_pred)[:-1] if len(y_pred.shape) > 1 else (-1,))
        while weights is not None and len(weights.shape) < len(counts.shape):
            weights = ops.expand_dims(weights, -1)
        weights = counts if weights is None else weights * counts
    if weights is None:
        return metric.update_state(y, y_pred)
    weights = weights * 1
    if function := compiled.wrapped_function(metric):
        values = functools.partial(function, y, y_pred, **compiled.loss_options(metric))
        if not require_apart(metric, values, part):  # It takes the mean of the valid steps itself.
            return keras.metrics.Mean.update_state(metric, values(), ops.sum(weights))
    if part.steps is not None and isinstance(metric, keras.metrics.Mean):
        # Keras takes each row's mean over its width, by which a step of a narrow batch weighs more.
        weights = weights * ops.cast(math.prod(ops.shape(part.steps)[1:]), weights.dtype)
    return metric.update_state(y, y_pred, sample_weight=weights)
