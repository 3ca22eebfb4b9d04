"""Reads a converted model as a whole, and compares it with its original."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_varlen._backend import target
from keras_varlen._core.values import difference
from keras_varlen._inputs.examples import LONGEST, Examples, made_up
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.rules import read_signature
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._reading import read
from keras_varlen._tools.check.alone import Alone
from keras_varlen._tools.check.direct import HostTensor, call_directly, tolerance_of, values
from keras_varlen._tools.check.state import stateful_layers, untouched
from keras_varlen._tools.check.verdict import judge, judge_call, model_call
from keras_varlen._tools.convert.calls import Inexact, running
from keras_varlen._tools.convert.entries import Conversion
from keras_varlen._tools.convert.regions import has_more_rows, refuse_borrowing
from keras_varlen.layers._wrapper import unpadded_layers

_MOST = 8  # The examples that are compared
_SQUARE = 4  # The size that made-up rows have on other free axes, as in a matrix of neighbours


class Proof:
    """Reading proves that padding cannot change a copy's results.

    It does not show that those results are the original's, so some examples are compared too.
    """

    def __init__(self, conversion: Conversion, given: Examples | None) -> None:
        self._model, self._given, self._has_holes = conversion.model, given, conversion.has_holes
        self._signature = conversion.inputs.as_built(conversion.signature)
        is_fixed = isinstance(self._model, keras.Function) or stateful_layers(self._model)
        self._rows = conversion.inputs.specs[0].shape[0] if is_fixed else None

    @functools.cached_property
    def _alone(self) -> Alone:
        """The original's results on the best examples that are to be had."""
        found = []
        for examples in self._examples():
            found.append(Alone(self._model, examples, examples.filled(), unpadded=True))
            has_any = any(each.results for each in found)
            if {0, 1, 2} <= set(found[-1].results) or (has_any and examples.width > 600):
                break
        return max(found, key=lambda each: len(each.results))

    def _examples(self) -> Iterator[Examples]:
        """Those given, or else longer and longer rows, since the original may refuse short ones."""
        signature = self._signature
        fixed = bool(signature.levels) and all(map(signature.fixed_width, signature.levels))
        lengths = LONGEST[:1] if fixed else (*LONGEST, _SQUARE)
        choices = itertools.product(lengths, (False, True))
        invented = (made_up(self._model, signature, *each) for each in choices)
        given = invented if self._given is None else [self._given.first(_MOST)]
        holed = map(_with_a_hole, given) if self._has_holes else given
        return map(Examples.rectangular, holed)

    @functools.cached_property
    def needs_its_width(self) -> bool:
        return judge(self._model, self._signature).reading.is_fixed

    def check(self, copy: keras.Model, full_rows: bool = False) -> None:
        """Raises if padding can reach the copy's results, or if an example refutes it.

        With `full_rows`, only rows of the declared width have the results of the rows alone.
        """
        if copy.count_params() > self._model.count_params():
            raise Inexact("Its copy would untie weights that it shares.")
        signature = self._signature_of(copy)
        if signature.levels:  # The copy pads raw strings itself, to a width that no trace shows.
            call = model_call(copy, signature)
            leak, reading = judge_call(call, signature, training=True, rows=False)
            is_right = any(each.is_length and not each.is_mask for each in signature.inputs)
            if leak or (reading.lag and not is_right):
                cause = leak or "it counts steps before it has a mask"
                raise Inexact(f"Padding reaches its results, as {cause}.")
            refuse_borrowing(reading, self._model)
        if full_rows:
            rows = made_up(self._model, self._signature, 0, False)
            own = rows.signature
            widths = {each: [own.fixed_width(each) or 1] for each in own.levels}
            self._compare_together(copy, signature, [(rows.cut(1, widths), 0)])
        else:
            self.compare(copy, signature)

    def compare(self, copy: keras.Model, signature: ModelSignature | None = None) -> None:
        """Raises unless the copy gives, on a padded batch, what the original gives on each row.

        Where the copy allows it, the padding is on the left, which fewer layers get right. A
        model whose rows meet, or keep states, is compared on a batch without padding.
        """
        signature = signature or self._signature_of(copy)
        if stateful_layers(self._model):
            self._compare_together(copy, signature, ((each, 0) for each in self._examples()))
            return
        alone = self._alone
        usable = [(alone.examples, row) for row in alone.results]
        if unpadded_layers(copy) or not usable:  # `Unpadded` may take one row at a time.
            self._compare_together(copy, signature, usable)
        examples = Examples(signature.on_the_left() or signature, alone.examples.columns)
        with running(copy):
            change = alone.refutes(copy, examples)
        if change and _rows_meet(copy, signature):
            self._compare_together(copy, signature, usable)
        elif change:
            raise Inexact(
                f"Its copy is not true to it: {change}. That happens if a layer of your own keeps "
                "something that cannot be copied."
            )

    def _compare_together(
        self, copy: keras.Model, signature: ModelSignature, rows: Iterable[tuple[Examples, int]]
    ) -> None:
        """Compares the models on one batch without padding, made from the first row that runs."""
        for examples, row in rows:
            batch = _variants(examples, row, self._rows or 3)
            with contextlib.suppress(Exception):  # The user's model may need another length.
                wanted, again = _results(self._model, batch, calls=2)
                break
        else:
            raise Inexact(
                "Its copy cannot be compared with it, as it has no finite results on the rows that "
                "were tried. Pass a few rows that it takes as `examples`."
            )
        [found] = _results(copy, Examples(signature, batch.columns), calls=1)
        tolerance = tolerance_of(self._model)
        for index, (y, z, other) in enumerate(zip(found, wanted, again, strict=True)):
            if y.array.shape != z.array.shape:
                change: str | None = f"from the shape {z.array.shape} to {y.array.shape}"
            elif difference(other.array, z.array, tolerance):  # Noise refutes nothing.
                continue
            else:
                valid = ... if y.mask is None else y.mask
                change = difference(y.array[valid], z.array[valid], tolerance)
            if change:
                raise Inexact(
                    f"Its copy is not true to it: even without padding, output {index} changes "
                    f"{change}. That happens if one call mixes both steps and rows, or if a layer "
                    "of your own keeps something that cannot be copied."
                )

    def _signature_of(self, copy: keras.Model) -> ModelSignature:
        """A copy may have inputs for lengths, besides the original's."""
        inputs, original = ModelInputs(copy), self._signature
        given = [index for index in range(len(inputs)) if not inputs.reaches_lengths(index)]
        is_same = len(inputs) == len(original.inputs)
        pairs = enumerate(original.inputs) if is_same else zip(given, original.data, strict=True)
        return read_signature(inputs, {inputs.names[index]: each.entry for index, each in pairs})


def _rows_meet(copy: keras.Model, signature: ModelSignature) -> bool:
    reading = read(model_call(copy, signature), training=(False,), steps=False, losses=False)
    return bool(reading.outputs) and (bool(reading.problem) or has_more_rows(reading))


def _with_a_hole(examples: Examples) -> Examples:
    """The examples and a further one, whose second step holds the values that the model masks."""
    if min(int(lengths[0]) for lengths in examples.longest.values()) < 3:
        return examples
    rows = []
    for each, column in zip(examples.signature.data, examples.columns, strict=True):
        row = np.array(column.rows[0], object if each.dtype == "string" else None)
        if each.padding_value is not None and each.padding_value == each.padding_value:  # Not NaN
            row[1] = each.padding_value
        rows.append([*column.rows, row])
    return examples.with_rows(rows)


def _variants(examples: Examples, row: int, count: int) -> Examples:
    """Different examples with the lengths of that one, and with its first and last steps."""

    def variant(steps: Any, slowness: int) -> list[Any]:
        return [*(steps[index // slowness] for index in range(len(steps) - 1)), steps[-1]]

    rows = [
        [variant(own.rows[row], n + 1) if each.axes else own.rows[row] for n in range(count)]
        for each, own in zip(examples.signature.data, examples.columns, strict=True)
    ]
    return examples.with_rows(rows)


def _results(model: keras.Model, batch: Examples, calls: int) -> list[list[HostTensor]]:
    """The outputs of some calls on one batch, each from blank states and with other noise."""
    found = []
    with untouched(model), target.running_on("loop"):
        for _ in range(calls):
            for layer in stateful_layers(model):
                getattr(layer, "reset_state", lambda: None)()
            found.append(values(call_directly(model, batch, range(len(batch)), unpadded=True)))
    return found
