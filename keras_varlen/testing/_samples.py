"""The batches of the contract's check: one set of rows, under each kind of padding.

Every batch holds the same rows, so each row has to run alone only once.
"""

from typing import NamedTuple

import numpy as np

MASKS = {
    "right": ["1111100", "0000000", "1100000", "1111111", "1000000"],
    "left": ["0011111", "0000000", "0000011", "1111111", "0000001"],
    "holes": ["1011011", "0000000", "0100100", "1111111", "0001000"],
}
LENGTHS = np.array([row.count("1") for row in MASKS["right"]], "int32")
WIDTH = 7


class Batch(NamedTuple):
    name: str  # For messages
    x: np.ndarray  # (batch, time, ...)
    state: list[np.ndarray]  # The leaves of a cell's initial state
    mask: np.ndarray | None
    rows: list[int]  # Which of the samples' rows it holds

    def poisoned(self) -> "Batch":
        """The batch with padding that spoils any result which reads it."""
        assert self.mask is not None
        x = self.x.copy()
        poison = [np.nan, np.inf, -np.inf] if x.dtype.kind == "f" else [10**9, -(10**9)]
        x[~self.mask] = np.resize(poison, x[~self.mask].shape)
        return self._replace(x=x)


class Samples:
    """Random rows of `LENGTHS` steps, each with a random initial state if there is a cell."""

    def __init__(self, step_shape: tuple[int, ...], vocabulary_size: int | None) -> None:
        self._rng = np.random.default_rng(0)
        shape = (len(LENGTHS), WIDTH, *step_shape)
        self.steps: np.ndarray
        if vocabulary_size:
            self.steps = self._rng.integers(1, vocabulary_size, shape, "int32")
        else:
            self.steps = self._rng.normal(size=shape).astype("float32")
        self.state: list[np.ndarray] = []

    def draw_state(self, like: list[np.ndarray]) -> None:
        self.state = [self._rng.normal(size=s.shape).astype(s.dtype) for s in like]

    def under(self, name: str, mask: np.ndarray, rows: list[int] | None = None) -> Batch:
        """The first steps of `rows`, at the places that `mask` marks. Padding holds ones."""
        rows = list(range(len(mask))) if rows is None else rows
        x = np.ones((*mask.shape, *self.steps.shape[2:]), self.steps.dtype)
        for place, (row, valid) in enumerate(zip(rows, mask, strict=True)):
            x[place, valid] = self.steps[row, : valid.sum()]
        return Batch(name, x, [s[rows] for s in self.state], mask, rows)

    def padded(self, kind: str) -> Batch:
        mask = np.array([[bit == "1" for bit in row] for row in MASKS[kind]])
        return self.under("holes" if kind == "holes" else f"{kind} padding", mask)

    def of_lengths(self, lengths: list[int]) -> Batch:
        return self.under(f"lengths {lengths}", np.arange(WIDTH) < np.array(lengths)[:, None])

    def one_step(self) -> Batch:
        return self.under("one step", np.array([[True], [False]]), [4, 1])

    def no_steps(self) -> Batch:
        return self.under("no steps", np.ones((2, 0), bool), [1, 1])

    def no_rows(self) -> Batch:
        return self.under("no rows", np.ones((0, WIDTH), bool))

    def unpadded(self, rows: list[int], length: int) -> Batch:
        """The first steps of `rows`, with no mask."""
        return self.under("no mask", np.ones((len(rows), length), bool), rows)._replace(mask=None)
