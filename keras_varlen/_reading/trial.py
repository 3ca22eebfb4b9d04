"""Tries a call that is trusted to use its mask. A trial may refute, but never license."""

import numpy as np
from keras import ops, tree

from keras_varlen._backend import native, target, xla
from keras_varlen._backend.types import Nest
from keras_varlen._core import pure, samples
from keras_varlen._core.compare import difference
from keras_varlen._core.values import allowing_for_rounding, host, to_tensor
from keras_varlen._keras import hooks, own_call, set_mask
from keras_varlen._reading.tracing import Call, own_mask

_LENGTH, _WIDTH = 6, 11


def refutes(call: Call, holes: bool = False) -> str | None:
    """Says so if padding changes two made-up rows, under made-up weights.

    The padding is on the right and holds zeros. With `holes`, it is anywhere and holds anything.
    """
    rng, variables = np.random.default_rng(0), call.variables
    weights = samples.weights(variables)
    effects: list[pure.Effects] = []

    def run(weights: Nest, tensors: Nest, masks: Nest) -> Nest:
        for x, mask in zip(tensors, masks, strict=True):
            set_mask(x, mask)
        with own_call(False), hooks.quiet_about_masks(), target.running_on("loop"):
            outputs, found = pure.call(lambda: call.function(tensors, False), variables, weights, 0)
        effects.append(found)
        return [(ops.stop_gradient(y), own_mask(y)) for y in tree.flatten(outputs)]

    # One compile for each shape is quicker than one for each operation.
    staged = xla.jit(run) if native.COMPILES_EAGER_OPS else run
    if any(spec.dtype == "string" or None in spec.axes for spec in call.specs):
        return None
    arrays = [samples.values(rng, s.sized(3, [_WIDTH] * 12), s.dtype) for s in call.specs]
    steps = np.isin(np.arange(_WIDTH), (1, 2, 4, 5, 6, 9) if holes else range(_LENGTH))
    valid = np.stack([steps, steps, np.ones(_WIDTH, bool)])

    def results(alone: bool) -> list[tuple[np.ndarray, np.ndarray | None]]:
        tensors, masks = [], []
        for x, spec in zip(arrays, call.specs, strict=True):
            rows = (slice(2), steps)[: 1 + bool(spec.axes)] if alone else ...
            if spec.is_mask:
                x = valid
            elif spec.axes and not holes:
                x = (x.T * valid.T).T
            tensors.append(ops.cast(to_tensor(np.array(x[rows])), spec.dtype))
            mask = np.ones(x.shape[: spec.mask_rank], bool).T & valid.T
            masks.append(to_tensor(np.array(mask.T[rows])) if spec.mask_rank else None)
        return [(host(y), host(mask)) for y, mask in staged(weights, tensors, masks)]

    try:
        padded, alone = results(False), results(True)
    except Exception:  # It may need longer rows, or other values. That refutes nothing.
        return None
    tolerance = allowing_for_rounding(1e-3, [spec.dtype for spec in call.specs], 5e-2)
    for (y, mask), (expected, own) in zip(padded, alone, strict=True):
        if y.shape[1:2] != expected.shape[1:2]:
            if mask is None and y.shape[1] != _WIDTH:
                continue  # Nothing tells its valid steps, which the reading says too.
            y = y[:2][(valid if mask is None else mask)[:2]]
            expected = np.concatenate(expected) if own is None else expected[own]
        else:
            y = y[:2]
        if not effects[0].seeds and difference(y, expected, tolerance):  # Noise proves nothing.
            return "takes the mask, but its results change with the padding or with the other rows"
    return None
