"""Recipes for stock models, and the strategy that draws them."""

import functools
import operator
from typing import NamedTuple

import keras
import numpy as np
from hypothesis import strategies as st

from tests.life import parts, users
from tests.life.parts import CAUSAL, PARTS


class Block(NamedTuple):
    """Parts in turn, whose result may be merged with their input."""

    parts: tuple[str, ...]
    merge: str | None = None
    inside: str | None = None  # A nested "model", a user's "layer", or "twice" with shared weights

    def __repr__(self):
        shown = self[: 3 if self.inside else 2 if self.merge else 1]
        return f"Block({', '.join(map(repr, shown))})"


class Recipe(NamedTuple):
    form: str  # "functional", "sequential" or "subclassed"
    source: str
    blocks: tuple[Block, ...]
    head: str

    def __repr__(self):
        return f"Recipe{tuple(self)}"

    @property
    def names(self):
        inner = [name for block in self.blocks for name in (*block.parts, block.merge) if name]
        return [self.source, *inner, self.head]

    @property
    def traits(self):
        """Those that any of its parts has."""
        return functools.reduce(operator.or_, (PARTS[name].traits for name in self.names))

    @property
    def is_causal(self):
        return all(CAUSAL in PARTS[name].traits for name in self.names)

    @property
    def takes_ids(self):
        return self.source.endswith("ids")

    @property
    def masks(self):
        return self.source.startswith("masked")

    def build(self):
        x = keras.Input((None,), dtype="int32") if self.takes_ids else keras.Input((None, 4))
        if self.form == "subclassed":
            model = Subclassed(self)
            model(np.ones((1, 16, *x.shape[2:]), x.dtype))
            return model
        stages = make_stages(self)
        if self.form == "functional":
            return keras.Model(x, call_stages(self, stages, x))
        pairs = zip(blocks_of(self), stages, strict=True)
        return keras.Sequential([x, *(layer for pair in pairs for layer in as_layers(*pair))])


def blocks_of(recipe):
    return [Block((recipe.source,)), *recipe.blocks, Block((recipe.head,))]


def make_stages(recipe):
    stages = list(map(make, blocks_of(recipe)))
    if recipe.head == "tied head":
        stages[-1] = [[users.TiedHead(stages[0][0][0])]]
    return stages


def call_stages(recipe, stages, x):
    for block, layers in zip(blocks_of(recipe), stages, strict=True):
        x = call(block, layers, x)
    return x


def make(block):
    """For each part of a block, its layers."""
    bare = block._replace(inside=None)
    if block.inside == "layer":
        return [[Group(bare)]]
    if block.inside == "model":
        x = keras.Input((None, 4))
        return [[keras.Model(x, call(bare, make(bare), x))]]
    return [[each() for each in PARTS[name].makers] for name in (*block.parts, block.merge) if name]


def call(block, layers, x):
    def one(name, own, x):
        if function := PARTS[name].call:
            return function(x, *own)
        return functools.reduce(lambda x, layer: layer(x), own, x)

    if block.inside in ("layer", "model"):
        return layers[0][0](x)
    for _ in range(2 if block.inside == "twice" else 1):
        y = x
        for name, own in zip(block.parts, layers, strict=False):
            y = one(name, own, y)
        x = one(block.merge, layers[-1], [x, y]) if block.merge else y
    return x


def as_layers(block, layers):
    """A block for a `Sequential`, which needs a user's layer round whatever is not a chain."""
    is_chain = not (block.merge or block.inside or any(PARTS[name].call for name in block.parts))
    if is_chain or block.inside in ("layer", "model"):
        return [layer for own in layers for layer in own]
    return [Group(block)]


@users.register
class Group(keras.Layer):
    def __init__(self, block, **kwargs):
        super().__init__(**kwargs)
        block = Block(tuple(block[0]), *block[1:])
        self.block, self.own = lambda: block, make(block)  # Keras would make a tuple a list.

    def call(self, x):
        return call(self.block(), self.own, x)

    def get_config(self):
        return {**super().get_config(), "block": list(self.block())}


@users.register
class Subclassed(keras.Model):
    def __init__(self, recipe, **kwargs):
        super().__init__(**kwargs)
        form, source, blocks, head = recipe
        recipe = Recipe(form, source, tuple(Block(tuple(b[0]), *b[1:]) for b in blocks), head)
        self.recipe, self.stages = lambda: recipe, make_stages(recipe)

    def call(self, x, training=None):  # Without it, Keras' `fit` would not train its layers.
        return call_stages(self.recipe(), self.stages, x)

    def get_config(self):
        form, source, blocks, head = self.recipe()
        return {**super().get_config(), "recipe": [form, source, list(map(list, blocks)), head]}


@st.composite
def recipes(draw):
    """Every third model is causal, since few would be by chance, and only those can stream."""
    is_causal = draw(st.sampled_from([False, True, False]))

    def names(table):
        return st.sampled_from([n for n in table if CAUSAL in table[n].traits or not is_causal])

    same = st.one_of(*map(names, (parts.STOCK, parts.USERS, parts.TAKING_MASKS, parts.FUNCTIONS)))
    block = st.builds(
        Block,
        st.tuples(same) | st.tuples(same, same),
        st.none() | names(parts.MERGES),
        st.sampled_from([None, "model", "layer", "twice", None]),
    )
    blocks = [draw(block) for _ in range(draw(st.sampled_from([2, 1, 2, 3])))]
    if draw(st.sampled_from([False, True, False])):
        blocks[draw(st.integers(0, len(blocks) - 1))] = Block((draw(names(parts.RESIZING)),))
    source = draw(names(parts.SOURCES))
    heads = {n: p for n, p in parts.HEADS.items() if n != "tied head" or source.endswith("ids")}
    form = draw(st.sampled_from(["functional", "sequential", "subclassed", "functional"]))
    return Recipe(form, source, tuple(blocks), draw(names(heads)))
