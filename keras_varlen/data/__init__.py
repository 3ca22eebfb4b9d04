"""Batches of similar lengths, in a few fixed shapes, and chunks of long series in one."""

from keras_varlen.data._batches import Batches
from keras_varlen.data._bucket import bucket
from keras_varlen.data._chunks import Chunks

__all__ = ["Batches", "Chunks", "bucket"]
