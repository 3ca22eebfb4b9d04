import weakref

import pytest
from keras import ops

from keras_varlen._core.pure import outside_traces
from keras_varlen._keras import get_tensor_attr, set_mask, set_tensor_attr


class Tracer:
    """It takes no attributes, as JAX's do not."""

    __slots__ = ("__weakref__",)


@pytest.mark.portable
@pytest.mark.oldest
def test_a_tensor_that_another_thread_frees_leaves_nothing_to_the_next():
    tensors, mask, note = [Tracer()], ops.ones((1, 2), "bool"), Tracer()
    set_mask(tensors[0], mask)
    set_tensor_attr(tensors[0], "_varlen_note", note)
    assert get_tensor_attr(tensors[0], "_varlen_note") is note
    mask, note = weakref.ref(mask), weakref.ref(note)
    assert mask() is not None
    outside_traces(tensors.clear)
    assert (mask(), note()) == (None, None)
