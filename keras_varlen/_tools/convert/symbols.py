"""The symbols from which `kv.convert` builds nested models."""

import keras
from keras import tree

from keras_varlen._backend.types import Nest
from keras_varlen._reading.nodes import as_mask_input, is_mask_input, mask_rank, symbols
from keras_varlen.layers._base import with_symbolic_mask


def fresh(x: keras.KerasTensor, masked: bool = True, name: str | None = None) -> keras.KerasTensor:
    """An input that stands for `x` in a nested model."""
    new = keras.Input(batch_shape=x.shape, dtype=x.dtype, ragged=x.ragged, name=name)
    return marked(as_mask_input(new) if is_mask_input(x) else new, [mask_rank(x) * masked])


def all_fresh(nest: Nest) -> Nest:
    """`fresh` for a nest. Keras wants the inputs in a dict named after their keys."""
    if isinstance(nest, dict) and not any(map(tree.is_nested, nest.values())):
        return {key: fresh(x, name=key) for key, x in nest.items()}
    return tree.map_structure(fresh, nest)


def marked(outputs: Nest, ranks: list[int]) -> Nest:
    """Notes the rank of the mask that each will have, which a nested model does not."""
    for y, rank in zip(symbols(outputs), ranks, strict=True):
        if rank:
            with_symbolic_mask(y, rank)
    return outputs
