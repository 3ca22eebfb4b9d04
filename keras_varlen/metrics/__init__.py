"""Metrics that see only valid steps, and do not depend on batching."""

from keras_varlen.metrics._error_rate import ErrorRate
from keras_varlen.metrics._masked import Masked, Perplexity
from keras_varlen.metrics._span_f1 import SpanF1

__all__ = ["ErrorRate", "Masked", "Perplexity", "SpanF1"]
