"""`AttentionCell`, against its equations in NumPy on each row alone."""

import keras
import numpy as np
import pytest
from helpers import assert_close, host, randomize, register, sequences
from keras import ops
from keras.layers import GRUCell, LSTMCell, SimpleRNNCell

import keras_varlen as kv
from keras_varlen._backend import native
from keras_varlen.cells import AttentionCell, StackedCell

INPUTS, MEMORY = sequences([4, 2, 0, 3]), sequences([2, 5, 1, 0], features=6, seed=1)


def by_hand(cell, x, memory):
    kernel, recurrent, bias = cell.cell.get_weights()
    keys, values = np.split(memory @ cell.memory_dense.get_weights()[0], 2, axis=1)
    query_kernel, query_bias = cell.query_dense.get_weights()
    h, output, steps = np.zeros(len(bias)), np.zeros(cell.units), []
    for step in x:
        h = np.tanh(np.concatenate([step, output]) @ kernel + h @ recurrent + bias)
        query, own = np.split(h @ query_kernel + query_bias, 2)
        if cell.score == "dot":
            scores = keys @ query / np.sqrt(cell.units)
        else:
            scores = np.tanh(keys + query) @ host(cell.score_vector.value)[:, 0]
        alignments = np.exp(scores) / np.exp(scores).sum()
        output = np.tanh(own + alignments @ values)
        steps.append((output, alignments))
    return steps


@pytest.mark.parametrize("score", ["dot", "additive"])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.torch
def test_outputs_and_alignments(score, side):
    cell = AttentionCell(SimpleRNNCell(5), 4, score=score, return_alignments=True)
    memory, n = kv.pad(MEMORY, np.nan, side=side)
    mask = host(kv.ops.length_to_mask(n, 5, side=side))
    memory = ops.convert_to_tensor(memory)
    memory._keras_mask = ops.convert_to_tensor(mask)
    cell.build((None, 3))
    cell.attend(memory)
    randomize(cell)
    results, _ = cell.unroll(*kv.pad(INPUTS, np.nan), initial_state=cell.attend(memory))
    expected = np.zeros((4, 4, 4)), np.zeros((4, 4, 5))
    for row, pair in enumerate(zip(INPUTS, MEMORY, strict=True)):
        for step, (output, alignments) in enumerate(by_hand(cell, *pair)):
            expected[0][row, step], expected[1][row, step, mask[row]] = output, alignments
    assert_close(results, expected)


@pytest.mark.torch
def test_gradients_are_those_of_the_rows_alone():
    cell = AttentionCell(StackedCell([LSTMCell(3), kv.cells.DropoutCell(0.5)]), score="additive")

    def gradients(inputs, memory):
        (x, n), (memory, m) = kv.pad(inputs, np.nan), kv.pad(memory, np.nan)

        def loss(memory):
            return ops.sum(cell.unroll(x, n, initial_state=cell.attend(memory, m))[0]), ()

        loss(memory)
        return host(native.differentiate(loss, ops.array(memory), cell.trainable_weights)[1:])

    d_memory, d_weights = gradients(INPUTS, MEMORY)
    alone = [gradients([x], [m]) for x, m in zip(INPUTS, MEMORY, strict=True)]
    assert_close(d_memory, kv.pad([d[0] for d, _ in alone])[0])
    assert_close(d_weights, [sum(parts) for parts in zip(*(d for _, d in alone), strict=True)])


def test_steps_in_a_stack_equal_unrolling_and_project_the_memory_once():
    stack = StackedCell([GRUCell(3), AttentionCell(GRUCell(4))])
    x, calls = np.stack(sequences([3, 3])), []
    first = stack.get_initial_state(2)
    first[1] = stack[1].attend(*kv.pad(MEMORY[:2]))
    vars(stack[1].memory_dense)["call"] = calls.append
    expected, state = stack.unroll(x, initial_state=first)[0], first
    for step in range(3):
        output, state = stack(x[:, step], state)
        assert_close(output, expected[:, step])
    assert not calls


@register
class Reader(keras.Model):
    def __init__(self, cell, **kwargs):
        super().__init__(**kwargs)
        self.cell = keras.saving.deserialize_keras_object(cell) if isinstance(cell, dict) else cell

    def build(self, shape):
        self.cell.build((None, shape[-1]))

    def call(self, x):
        return self.cell.unroll(x, initial_state=self.cell.attend(x))[0]

    def get_config(self):
        return {"cell": keras.saving.serialize_keras_object(self.cell)}


def test_the_memory_projection_is_saved(tmp_path):
    model, x = Reader(AttentionCell(GRUCell(2))), INPUTS[0][None]
    expected = model(x)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), expected)


def test_bad_input():
    cell, x = AttentionCell(GRUCell(2)), np.ones((2, 3, 4), "float32")
    both = kv.cells.BidirectionalCell(GRUCell(2), GRUCell(2))
    for call, message in [
        (lambda: cell.unroll(x), "has no memory"),
        (lambda: cell.attend(x, [4, 1]), "row 0 is 4"),
        (lambda: cell.attend(x[0]), r"\(batch, source, features\)"),
        (lambda: cell.unroll(x, initial_state=cell.attend(x[:1])), "initial_state"),
        (lambda: cell.attend(keras.Input((None, 4))), "Decoder"),
        (lambda: AttentionCell(both, 2).unroll(x), "bidirectional"),
        (lambda: AttentionCell(kv.cells.DropoutCell(0.1)), "Pass `units`"),
        (lambda: AttentionCell(GRUCell(2), score="cosine"), "score"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
