"""The one exception on which `kv.convert` goes on to its next plan. Any other is a fault."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_varlen._keras import author
from keras_varlen._reading import Reading
from keras_varlen._tools.check.advice import summary


class Inexact(ValueError):
    """A plan's copy is not exact, or the user's code has refused it."""


@contextlib.contextmanager
def running(operation: Any) -> Iterator[None]:
    """Put this right round a call. Our code refuses with a `ValueError`, and other code anyhow."""
    refusal = ValueError if author(operation) == "keras_varlen" else Exception
    try:
        yield
    except refusal as error:
        raise Inexact(summary(error)) from error


def refuse_borrowing(reading: Reading, original: keras.Model) -> None:
    """A weight that a call reaches through a closure or a global would stay the original's."""
    theirs = set(map(id, original.weights))
    for variable in (v for each in reading.effects for v in each.borrowed if id(v) in theirs):
        raise Inexact(
            f"Its copy would read the original's weight {variable.path!r}, through a function such "
            "as that of a `Lambda`. Use a layer that has the weight's owner as an attribute."
        )


def has_more_rows(reading: Reading) -> bool:
    """Whether, in a reading at one width, an output is not one entry of one size for each row."""
    return any(each.place is not None for each in reading.outputs)
