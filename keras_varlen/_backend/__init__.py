"""All that differs between backends. `interface.py` says what each of them has."""

import functools
import importlib
from typing import Any

import keras

from keras_varlen._backend import target
from keras_varlen._backend.interface import Backend, Vendor, Xla
from keras_varlen._backend.types import Function
from keras_varlen._keras import session_cache, set_mask

NAME: str = keras.backend.backend()
if NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        f"keras_varlen does not run on the Keras backend {NAME!r}. "
        "Set KERAS_BACKEND to 'tensorflow', 'jax' or 'torch'."
    )

HAS_EXACT_CTC = NAME == "torch"
"""Whether `keras.ops.ctc_loss` is right. Elsewhere it gives impossible alignments a finite cost."""

XLA_BRANCHES_TO_LOOPS = NAME == "jax"
"""Whether XLA compiles the gradient of a loop inside `ops.cond`. On TensorFlow it fails to."""

LOOPS_WAIT_FOR_HOST = NAME == "tensorflow"
"""Whether, on an accelerator, a loop under autodiff copies values to the host at each step."""

COMPILES_BY_DEFAULT = NAME == "jax"
"""Whether, on any device, a plain `compile()` makes each shape of batch a compile."""

RECOMPUTES_CELLS = NAME != "tensorflow"
"""Whether `keras.RematScope` can recompute a cell. In a TensorFlow graph it takes no keywords."""

READS_TF_DATA = NAME == "tensorflow"
"""Whether Keras turns any data for `fit` into a `tf.data.Dataset`."""

native: Backend = importlib.import_module(f"{__name__}.{NAME}").native
xla: Xla = native.xla  # Only where there is no `native.xla_obstacle()`


def vendor() -> Vendor:
    """The recurrent kernel of the runtime that the calling code is traced for."""
    if target.runtime() == "onnx":
        return importlib.import_module(f"{__name__}.onnx").OnnxRnn()
    return native.vendor


def require_tensorflow(name: str, advice: str) -> None:
    if NAME != "tensorflow":
        raise RuntimeError(f"`{name}` needs the TensorFlow backend, not {NAME!r}. {advice}")


def replicas(model: keras.Model) -> int:
    """Among how many devices Keras splits each batch of a model."""
    if NAME == "tensorflow":
        return model.distribute_strategy.num_replicas_in_sync
    distribution = keras.distribution.distribution()
    return distribution.num_model_replicas if distribution else 1


def deals_out_batches() -> bool:
    """Whether Keras gives each of several processes other batches of a data set."""
    distribution = keras.distribution.distribution()
    if distribution is None or not distribution.auto_shard_dataset:
        return False
    if NAME == "jax":
        return importlib.import_module("jax").process_count() > 1
    return getattr(distribution, "num_processes", 1) > 1  # Earlier, only JAX had distributions.


def staged(function: Function) -> Function:
    """Makes eager calls of a function of tensors run as a graph, on a backend that has them.

    Keywords stay Python values, and the first argument's sizes after the time axis stay known.
    """

    @session_cache(64)
    def graph(sizes: tuple[int, ...], keywords: tuple[Any, ...]) -> Function:
        return xla.staged(functools.partial(function, **dict(keywords)))

    def call(*args: Any, **keywords: Any) -> Any:
        return graph(tuple(args[0].shape[2:]), tuple(keywords.items()))(*args)

    return function if NAME == "torch" else call


def keep_mask_for_metrics(y_pred: Any, mask: Any) -> None:
    """Makes the mask that a loss saw reach the metrics of the same step."""
    if native.LOSES_METRIC_MASKS:
        set_mask(native.as_metrics_see(y_pred), mask)
