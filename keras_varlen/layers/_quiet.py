"""Hides Keras' warning that a layer destroys the mask."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_about_masks() -> Iterator[None]:
    """For calls that this package makes, in which a lost mask is harmless or is checked apart."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not support masking.*")
        yield
