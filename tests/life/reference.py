"""What a model should give: a twin of it, run by stock Keras on rows without padding.

Nothing here imports the package, and the package never sees the twin.
"""

import contextlib

import keras
import numpy as np
from helpers import BACKEND
from keras import ops

from tests.life.users import Foreign, KeepsForeignLevel


class NoReference(Exception):
    """Stock Keras has no result for this, or none that rounding leaves alone."""


def layers_of(model):
    return model._flatten_layers()


def variables_of(model):
    foreign = [Foreign(x.foreign) for x in layers_of(model) if isinstance(x, KeepsForeignLevel)]
    return [*model.weights, *foreign]


def values_of(variables):
    return [np.array(v.numpy()) for v in variables]


def assign(variables, values):
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def random_values(variables, seed):
    """No two are equal, so a weight can be told by its value. Quantised ones stay as they are."""
    rng = np.random.default_rng(seed)

    def one(v):
        if "float" not in v.dtype or v.path.endswith("_scale"):
            return v.numpy()
        x = rng.normal(size=v.shape).astype("float32") / 2
        return np.abs(x) + 0.5 if v.path.endswith("variance") else x

    return list(map(one, variables))


@contextlib.contextmanager
def through_stock_keras():
    try:
        yield
    except Exception as error:
        raise NoReference(f"{type(error).__name__}: {error}") from error


def finite(arrays):
    if not all(np.size(y) and np.all(np.abs(y) < 1e6) for y in arrays):
        raise NoReference("A result is empty, huge or NaN.")
    return arrays


class Twin:
    def __init__(self, model):
        self.model = model

    @property
    def variables(self):
        return variables_of(self.model)

    def outputs(self, rows):
        with through_stock_keras():
            return finite([ops.convert_to_numpy(self.model(row[None]))[0] for row in rows])

    def quantise(self, rows):
        """A stock `TimeDistributed` would then take its layer's 8-bit kernel for the true one."""
        before = np.concatenate(self.outputs(rows))
        with through_stock_keras():
            self.model.quantize("int8")
        if np.abs(np.concatenate(self.outputs(rows)) - before).max() > np.abs(before).max() / 4:
            raise NoReference("Quantising spoils the model.")

    def loss(self, batches, targets):
        """The mean squared error of all steps, plus the mean of each batch's added losses."""
        with through_stock_keras():
            values = [v.value for v in self.model.trainable_variables]
            loss, _ = self._loss(values, batches, targets, False)
            return finite([ops.convert_to_numpy(loss)])

    def step(self, batches, targets):
        """For each variable, its gradient if it is trained, or else its value after one step."""
        model = self.model
        with through_stock_keras(), self._restoring():
            gradients, state = _gradients(
                lambda values: self._loss(values, batches, targets, True),
                [v.value for v in model.trainable_variables],
            )
            own = map(id, [*model.trainable_variables, *model.non_trainable_variables])
            found = dict(zip(own, map(ops.convert_to_numpy, [*gradients, *state]), strict=True))
            return finite([np.array(found.get(id(v), v.numpy())) for v in self.variables])

    def _loss(self, values, batches, targets, training):
        errors, added, state = [], 0.0, [v.value for v in self.model.non_trainable_variables]
        for x, y_true in zip(batches, targets, strict=True):
            y, state, losses = self.model.stateless_call(
                values, state, x, training=training, return_losses=True
            )
            errors.append(ops.reshape(ops.square(y - ops.convert_to_tensor(y_true)), (-1,)))
            added += sum(map(ops.sum, losses)) / len(batches)
        return ops.mean(ops.concatenate(errors)) + added, state

    @contextlib.contextmanager
    def shaken(self, seed):
        """Within this, the weights are off by a few roundings."""
        rng = np.random.default_rng(seed)
        with self._restoring():
            for v in self.variables:
                if "float" in v.dtype:
                    v.assign(v.numpy() * (1 + 1e-6 * rng.normal(size=v.shape)).astype(v.dtype))
            yield lambda x: x * (1 + 1e-6 * rng.normal(size=x.shape)).astype("float32")

    @contextlib.contextmanager
    def _restoring(self):
        before = values_of(self.variables)
        try:
            yield
        finally:
            assign(self.variables, before)


def _gradients(function, values):
    """Those of the first result of `function(values)`, and its second result."""
    if BACKEND == "jax":
        import jax

        return jax.grad(function, has_aux=True)(values)
    if BACKEND == "torch":
        import torch

        loss, state = function(values)
        return torch.autograd.grad(loss, values, materialize_grads=True) if values else [], state
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss, state = function(values)
    found = tape.gradient(loss, values, unconnected_gradients="zero")
    return list(map(tf.convert_to_tensor, found)), state


def padded(rows, width, side, value):
    """A batch and its mask."""
    mask = np.arange(width) < np.array(list(map(len, rows)))[:, None]
    mask = mask[:, ::-1] if side == "left" else mask
    x = np.full((*mask.shape, *rows[0].shape[1:]), value, rows[0].dtype)
    x[mask] = np.concatenate(rows)
    return x, mask


def saved_and_loaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras", compile=False, safe_mode=False)


def cloned(model, folder):
    clone = keras.models.clone_model(model)
    if not clone.built:
        clone.build_from_config(model.get_build_config())
    clone.set_weights(model.get_weights())
    return clone
