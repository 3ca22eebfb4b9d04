"""Traces a function, without running it, into a program that is alike on every backend."""

import importlib
from collections.abc import Callable, Sequence
from typing import Protocol, cast

from keras_varlen._backend import NAME
from keras_varlen._backend.programs.values import Program
from keras_varlen._backend.types import Tensor


class Tracer(Protocol):
    def trace(self, function: Callable[[], Sequence[Tensor]], gradients: bool) -> Program:
        """Every size must be known. With `gradients`, those that it defines are traced too."""

    def blank(self, shape: Sequence[int], dtype: str) -> Tensor:
        """Within `trace`, a new tensor of which only the shape and dtype are known."""

    def seed(self, shape: Sequence[int], dtype: str) -> Tensor:
        """`blank`, for the state of a seed generator."""


tracer = cast(Tracer, importlib.import_module(f"{__name__}.{NAME}"))
