"""Runs a cell for one step or for a whole sequence, through one interface.

A cell made of other cells states once, in `_compose`, how data passes between
them. The runner that it is handed decides what running one of them means.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
from keras import ops, tree

from keras_varlen._backend import native
from keras_varlen._backend.types import Function, Nest, Pair, Tensor
from keras_varlen._core import masking
from keras_varlen._core.values import is_traced
from keras_varlen._engine.recurrent import constants as _constants
from keras_varlen._engine.recurrent import dispatch, keras_cells, loop, protocol, segments
from keras_varlen._engine.recurrent.protocol import Step
from keras_varlen._engine.recurrent.request import Request, UnrollOptions
from keras_varlen._keras import sublayers

Wrapper = Callable[[keras.Layer, Step], Step]
"""Changes each step of a cell, as zoneout does."""


class CompositeCell(keras.Layer):
    """A cell that composes others, each of which can unroll on its best engine."""

    _looks_ahead = False
    _is_chain = False  # Whether `_compose` is just `run.chain`

    def _compose(self, run: "Stepper", inputs: Nest, state: Nest) -> Pair:
        raise NotImplementedError

    @native.no_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        if kwargs.get("constants") is not None:
            kwargs["constants"] = _constants.as_tensors(kwargs["constants"])
            _constants.expect(self, kwargs["constants"])  # Keras builds before `call`.
        return super().__call__(*args, **kwargs)

    def call(
        self, inputs: Nest, states: Nest, training: bool = False, constants: Nest = None
    ) -> tuple[Nest, Nest]:
        """Runs one step, and returns its outputs and the next state."""
        check_can_step(self)
        batch = ops.shape(tree.flatten(inputs)[0])[0]
        state = protocol.conform(states, protocol.initial_state(self, batch), "`states`")
        if constants is not None and not any(map(_reads_constants, _inner_cells(self))):
            raise _no_reader(self)
        run = Stepper(training=bool(training), constants=_constants.for_rows(constants, batch))
        return self._compose(run, inputs, state)


def _composes(cell: Any) -> bool:
    """Whether `_compose` says what a cell does. A subclass with its own `call` means more."""
    return type(cell).call is CompositeCell.call


def _inner_cells(cell: keras.Layer) -> list[keras.Layer]:
    return [layer for layer in sublayers(cell, recursive=False)[1:] if protocol.is_cell(layer)]


def _reads_constants(cell: Any) -> bool:
    """Whether a runner would hand constants to this cell or to one inside it."""
    if type(cell) is keras.layers.StackedRNNCells or _composes(cell):
        return any(map(_reads_constants, _inner_cells(cell)))
    return _constants.takes(cell)


def _no_reader(cell: keras.Layer) -> ValueError:
    return ValueError(
        f"Received `constants`, but neither {type(cell).__name__} {cell.name!r} nor a cell "
        "inside it takes them. Write a cell with `call(inputs, states, constants)`, or join "
        "the values to each step of the input, or pass them as `initial_state`."
    )


def prepare_constants(cell: keras.Layer, constants: Nest) -> Nest:
    """Checks constants for a cell, lets it build for them, and returns them as tensors."""
    if not _reads_constants(cell):
        raise _no_reader(cell)
    constants = _constants.as_tensors(constants)
    _constants.expect(cell, constants)
    return constants


def cell_that_looks_ahead(layer: keras.Layer) -> keras.Layer | None:
    """The first bidirectional cell among a layer and those inside it, if there is one."""
    return next((part for part in sublayers(layer) if getattr(part, "_looks_ahead", False)), None)


def check_can_step(cell: keras.Layer) -> None:
    if (inner := cell_that_looks_ahead(cell)) is not None:
        raise ValueError(
            f"Cell {cell.name!r} cannot run one step, because {inner.name!r} "
            "is bidirectional and needs the whole sequence. Use its `unroll`, "
            "or `kv.layers.RNN`."
        )


@dataclass(frozen=True, kw_only=True)
class Stepper:
    """Runs cells on `(batch, ...)` inputs."""

    training: bool
    wrappers: tuple[Wrapper, ...] = ()
    constants: Nest = None
    reverse: bool = False
    sequences: bool = True  # False: an `Unroller` returns the last output alone
    fresh: Nest = None  # What a reset starts from, structured like the state

    def __call__(self, cell: Any, inputs: Nest, state: Nest) -> Pair:
        if type(cell) is keras.layers.StackedRNNCells:
            return self.chain(cell.cells, inputs, state)
        if _composes(cell):
            return cell._compose(self, inputs, state)
        return self.recur_over(lambda run: run._step(cell), cell, inputs, state)

    def chain(self, cells: Sequence[Any], inputs: Nest, states: Nest) -> Pair:
        """Feeds each cell's outputs to the next."""
        runners = [replace(self, sequences=True)] * (len(cells) - 1) + [self]
        new_states = []
        for index, (run, cell, state) in enumerate(zip(runners, cells, states, strict=True)):
            inputs, new_state = run.part(index)(cell, inputs, state)
            new_states.append(new_state)
        return inputs, new_states

    def beside(self, other: Self, cells: Sequence[Any], inputs: Nest, states: Nest) -> list[Pair]:
        """Runs two cells on the same inputs: the first on this runner, the second on `other`."""
        return [run(c, inputs, s) for run, c, s in zip((self, other), cells, states, strict=True)]

    def recur(self, step: Step, owner: keras.Layer, inputs: Nest, state: Nest) -> Pair:
        """Runs a step function, which may use the variables of `owner`."""
        return replace(self, constants=None).recur_over(lambda _: step, owner, inputs, state)

    def recur_over(self, step_with: Function, cell: Any, x: Nest, state: Nest, *own: Nest) -> Pair:
        """Runs the step `step_with(stepper, *own)`, whose `stepper` runs what is in `cell`.

        `own` are tensors with a value for each row. The step must receive them as arguments and
        not capture them, because an engine may regroup the rows.
        """
        return step_with(self, *own)(x, state)

    def clear(self, x: Tensor) -> Tensor:
        """Zeroes the padding."""
        return x

    def first_step(self, x: Tensor) -> Tensor:
        return x

    def each_step(self, x: Tensor) -> Tensor:
        """Lets a value of one step broadcast against the inputs."""
        return x

    def part(self, index: int) -> Self:
        """The runner for an entry of the state."""
        return self.for_state(lambda state: state[index])

    def for_state(self, select: Callable[[Nest], Nest]) -> Self:
        """The runner for what `select` takes from the state."""
        return self if self.fresh is None else replace(self, fresh=select(self.fresh))

    def wrapping(self, wrapper: Wrapper) -> Self:
        return replace(self, wrappers=(wrapper, *self.wrappers))

    def reversed(self) -> Self:
        return replace(self, reverse=not self.reverse)

    def _step(self, cell: Any) -> Step:
        step = protocol.step(cell, self.training, self.constants)
        for wrapper in self.wrappers:
            step = wrapper(cell, step)
        return step


@dataclass(frozen=True, kw_only=True)
class Unroller(Stepper):
    """Runs cells on `(batch, time, ...)` inputs, whose padding may hold anything."""

    options: UnrollOptions

    def __call__(self, cell: Any, inputs: Nest, state: Nest) -> Pair:
        with protocol.fresh_dropout(cell):
            if self.sequences or not _composes(cell) or cell._is_chain:
                return super().__call__(cell, inputs, state)
            outputs, state = cell._compose(replace(self, sequences=True), inputs, state)
        return loop.last_output(outputs, self.options.mask, *self._order()), state

    def recur_over(self, step_with: Function, cell: Any, x: Nest, state: Nest, *own: Nest) -> Pair:
        stepper = Stepper(training=self.training, wrappers=self.wrappers)
        shared = [self.constants] if self.constants is not None and _reads_constants(cell) else []

        def with_constants(constants: Pair) -> Step:
            shared, own = constants
            return step_with(replace(stepper, constants=shared[0]) if shared else stepper, *own)

        return dispatch.run(self.request(cell, x, state, with_constants, (shared, own)))

    def beside(self, other: Self, cells: Sequence[Any], inputs: Nest, states: Nest) -> list[Pair]:
        runs = zip((self, other), cells, states, strict=True)
        requests = [run.request(cell, inputs, state) for run, cell, state in runs]
        if cells[0] is cells[1] or any(map(keras_cells.obstacle, requests)):
            return super().beside(other, cells, inputs, states)
        with protocol.fresh_dropout(cells[0]), protocol.fresh_dropout(cells[1]):
            return dispatch.run_both(requests)

    def request(
        self, cell: Any, inputs: Nest, state: Nest, step_with: Any = None, constants: Nest = ()
    ) -> Request:
        """What an engine needs to run a step function, by default that of the cell itself."""
        reverse, mirror = self._order()
        return Request(
            **{**vars(self.options), "resets": segments.mirrored(self.options.resets, mirror)},
            cell=cell,
            inputs=inputs,
            state=state,
            fresh={i: s for i, s in enumerate(tree.flatten(self.fresh)) if s is not None},
            constants=constants,
            step_with=step_with or (lambda _: self._step(cell)),
            is_traced=dispatch.is_listening() or any(map(is_traced, tree.flatten(inputs))),
            is_wrapped=bool(self.wrappers),
            reverse=reverse,
            mirror=mirror,
            training=self.training,
            sequences=self.sequences,
        )

    def _order(self) -> tuple[bool, Tensor | None]:
        """Whether to read whole rows backwards, or else the mirror that reverses each segment."""
        if self.reverse and self.options.resets is not None:
            return False, segments.mirror(self.options.resets, self.options.mask)
        return self.reverse, None

    def clear(self, x: Tensor) -> Tensor:
        return masking.fill(x, self.options.mask)

    def first_step(self, x: Tensor) -> Tensor:
        return x[:, 0]

    def each_step(self, x: Tensor) -> Tensor:
        return x[:, None]
