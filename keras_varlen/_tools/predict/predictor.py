"""The compiled function behind `kv.predict`, which a model keeps until the model changes."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import numpy as np
from keras import tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Nest, Tensor
from keras_varlen._core.values import is_tensor
from keras_varlen._host.signature import numbered
from keras_varlen._inputs.examples import Examples
from keras_varlen._inputs.feeder import Feeder, OutputAxes, describe, unpadded
from keras_varlen._inputs.inputs import ModelInputs
from keras_varlen._inputs.signature import ModelSignature
from keras_varlen._keras import compile_state, running, sublayers
from keras_varlen._keras.unchanged import unchanged
from keras_varlen._reading.shapes import max_width
from keras_varlen._tools.check.state import refuse_stateful
from keras_varlen._tools.check.verdict import judge
from keras_varlen._tools.predict.rounded_shapes import Planned
from keras_varlen.data._cost import compiles

Made = TypeVar("Made")


class Predictor:
    """Runs a model on batches of one signature."""

    def __init__(self, model: keras.Model, signature: ModelSignature) -> None:
        self._feeder = Feeder(model, signature)
        self._runner = _Runner(self._feeder)
        self._descriptions: dict[str, list[OutputAxes]] = {}
        self._too_wide: set[tuple[int, ...]] = set()
        self.compiles = compiles(model)
        self.leak, reading = judge(model, signature, attach=True)
        # One padded row may yet refute what is declared of a layer.
        self.wants_spot_check = reading.is_declared

    def run(self, examples: Examples, planned: Planned) -> tuple[list[Nest], Nest]:
        """The unpadded rows of each flat output, and a nest that says which are sequences.

        If the model does not take the planned widths, none is above what the examples need.
        """
        signature, batches = examples.signature, []

        def run(widths: tuple[int, ...]) -> Nest:
            own = dict(zip(planned.widths, widths, strict=True))
            batches.append(examples.batch(planned.indices, own))
            flat = batches[-1].flat(signature)
            inputs = tuple(native.from_strings(x) if x.dtype == object else x for x in flat)
            return self._runner.predict_on_batch(inputs)

        tight = tuple(
            signature.fixed_width(level) or min(width, int(examples.longest[level].max(initial=1)))
            for level, width in planned.widths.items()
        )
        wanted = tuple(planned.widths.values())
        _, (results, masks) = max_width(run, [wanted, tight], self._too_wide)
        batch = batches[-1]
        pairs = zip(batch.x, signature.data, strict=True)
        features = str([x.shape[len(each.axes) + 1 :] for x, each in pairs])
        if features not in self._descriptions:
            self._descriptions[features] = describe(self._feeder, batch)
        described = self._descriptions[features]
        rows = [
            unpadded(y, masks.get(index), described[index], batch, signature)
            for index, y in enumerate(tree.flatten(results))
        ]
        return rows, tree.map_structure(lambda i: described[i].is_sequence, numbered(results))


class _Runner(keras.Model):
    """Lends Keras' own compiling and distribution to a feeder."""

    def __init__(self, feeder: Feeder) -> None:
        super().__init__(name="predictor", autocast=False)
        self.model, self.feeder = feeder.model, feeder
        self.jit_compile, self.run_eagerly = self.model.jit_compile, self.model.run_eagerly
        self.built = True

    def predict_step(self, *args: Any) -> Any:
        with running.opened(running.ModelStep(self, "predict", None)):  # Its traces share loops.
            return super().predict_step(*args)

    def call(self, inputs: Nest) -> tuple[Nest, dict[int, Tensor]]:
        return self.feeder.predict(*inputs)


class Kept:
    """What a model keeps between calls. Keras neither tracks nor saves it."""

    __slots__ = "_made", "inputs", "state"  # So `unchanged` does not take it for the user's.

    def __init__(self, model: keras.Model) -> None:
        self.inputs = ModelInputs(model)
        self.state: list[Any] = []
        self._made: dict[tuple[Any, ...], Any] = {}

    def get(self, key: tuple[Any, ...], make: Callable[[], Made]) -> Made:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


@contextlib.contextmanager
def kept_with(model: keras.Model, may_be_stateful: bool = False) -> Iterator[Kept]:
    """What the model kept from its last call, unless the model has changed since."""
    kept = vars(model).get("_kv_kept") if isinstance(model, keras.Model) else None
    if kept is None or not _same(kept.state, _state(model)):
        kept = Kept(model)
        vars(model)["_kv_kept"] = kept
    if not may_be_stateful:
        refuse_stateful(model, "Use `kv.stream`.")
    with unchanged([model]):
        yield kept
    kept.state = _state(model)  # Read afterwards, since a call may itself set attributes.


def _state(model: keras.Model) -> list[Any]:
    """All that a compiled function may have frozen: everything but the values of variables."""
    state = [*compile_state(model), keras.distribution.distribution(), *model.variables]
    state += [variable.trainable for variable in model.variables]
    for layer in sublayers(model):
        public = [value for name, value in vars(layer).items() if not name.startswith("_")]
        state += [layer, layer.dtype_policy, layer.trainable]
        state += filter(_is_constant, _leaves(public))
    return state


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple | dict):
            yield from _leaves(value.values() if isinstance(value, dict) else value)
        else:
            yield value


def _is_constant(value: Any) -> bool:
    """Numbers, arrays and lookup tables, such as `adapt` replaces."""
    plain = isinstance(value, numbers.Number | str | np.ndarray)
    return plain or is_tensor(value) or hasattr(type(value), "resource_handle")


def _same(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and all(a is b for a, b in zip(before, now, strict=True))
