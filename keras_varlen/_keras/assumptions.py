"""Checks the private names of Keras whose renaming would raise no error by itself.

Importing or calling a name that is gone fails at once. But a hook that Keras no longer calls,
or an attribute that it no longer sets, would only change results. So before the package
relies on such a name, it looks for it in the code of the Keras function that uses it.
"""

import functools
import inspect
import pkgutil
from collections.abc import Iterator
from types import CodeType

import keras

# Each name, what depends on it, and the function in `keras.src` that must mention it
ASSUMPTIONS = {
    "_moments": (
        "keep padding out of batch statistics",
        "layers.normalization.batch_normalization:BatchNormalization.call",
    ),
    "_compute_sliding_window_mask": (
        "count only valid steps in a sliding window",
        "layers.attention.multi_head_attention:MultiHeadAttention._compute_attention_mask",
    ),
    "_compute_attention": (
        "give attention its cache",
        "layers.attention.multi_head_attention:MultiHeadAttention.call",
    ),
    "_keras_logits": ("mask the logits of a softmax", "activations.activations:softmax"),
    "current_call_ctx": ("inherit `training`", "layers.layer:Layer._get_call_context"),
    "zero_output_for_mask": (
        "tell that `keras.layers.Bidirectional` holds a layer",
        "layers.rnn.bidirectional:Bidirectional.__init__",
    ),
    "_dropout_mask": (
        "draw new dropout masks for each sequence",
        "layers.rnn.dropout_rnn_cell:DropoutRNNCell.reset_dropout_mask",
    ),
    "_recurrent_dropout_mask": (
        "give each row its own dropout mask",
        "layers.rnn.dropout_rnn_cell:DropoutRNNCell.reset_recurrent_dropout_mask",
    ),
    "_keras_history": ("find the call that made a symbol", "ops.node:Node.__init__"),
    "_remat_mode": ("suspend `keras.RematScope`", "layers.layer:Layer.rematerialized_call"),
    "_compile_config": ("notice a new `compile`", "models.model:Model.compile"),
    "use_legacy_config": (
        "refuse an `.h5` file that would not load",
        "legacy.saving.saving_options:keras_option_scope",
    ),
    "_flat_losses": ("count each row or step once", "trainers.compile_utils:CompileLoss.call"),
    "_flat_weighted_metrics": (
        "keep empty rows out of the metrics",
        "trainers.compile_utils:CompileMetrics.update_state",
    ),
    "_aggregate_additional_loss": (
        "weigh the losses that layers add",
        "models.model:Model.compute_loss",
    ),
    "_loss_tracker": ("report the exact mean loss", "models.model:Model.metrics.fget"),
}


@functools.cache
def relies_on(name: str) -> None:
    """Raises unless this version of Keras still uses `name` as `ASSUMPTIONS` says."""
    purpose, user = ASSUMPTIONS[name]
    try:
        code = inspect.unwrap(pkgutil.resolve_name(f"keras.src.{user}")).__code__
    except (ImportError, AttributeError) as error:
        raise gone(name, purpose, f"Keras {keras.__version__}") from error
    if name not in _names(code):
        raise gone(name, purpose, f"Keras {keras.__version__}")


def gone(name: str, purpose: str, library: str) -> RuntimeError:
    return RuntimeError(
        f"keras_varlen needs the private name `{name}` to {purpose}, but {library} no longer "
        "has it. Upgrade keras_varlen, or install an earlier version of that library."
    )


def _names(code: CodeType) -> Iterator[object]:
    yield from (*code.co_names, *code.co_varnames, *code.co_cellvars)
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else [constant]
