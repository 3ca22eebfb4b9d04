"""Lets a `tf.data.Dataset` of batches learn which call of Keras reads it."""

import functools
from collections.abc import Callable
from typing import Any

from keras_varlen._keras import feeding

Remake = Callable[[feeding.Feed, bool], Any]
"""The dataset for a call. The flag says whether the batches reach the model as they are made."""

_KEEPING = "prefetch", "repeat", "shard", "shuffle", "skip", "take", "with_options"
_CHANGING = "apply", "cache", "filter", "map", "rebatch"


def scaled(dataset: Any) -> Any:
    """Marks batches whose weights hold a scale wherever `followed` loses sight of them."""
    feeding.before_evaluating(_refuse_scaled)
    dataset._varlen_is_scaled = True
    return dataset


def _refuse_scaled(datasets: list[Any]) -> None:
    is_followed = hasattr(datasets[0], "_varlen_is_followed")
    if not is_followed and any(hasattr(each, "_varlen_is_scaled") for each in datasets):
        raise ValueError(
            "This dataset is derived from `kv.data.bucket` in a way that keeps the weights of "
            "training, so its scores would be wrong. Combine the examples before `bucket`."
        )


def followed(dataset: Any, remake: Remake) -> Any:
    """Gives Keras `remake(...)` in place of this dataset, or of one that its methods derive."""

    def cardinality() -> Any:  # This is the first thing that Keras asks.
        own = dataset
        if (feed := feeding.find(dataset)) is not None:
            if feed.method == "predict":
                raise ValueError(
                    "`predict` would return the rows in the order of their buckets. Use "
                    "`kv.predict`, or give `predict` a `kv.data.Batches`."
                )
            own = remake(feed, True)
            feed.read_instead(own)
        return type(own).cardinality(own)

    def derive(name: str, /, *args: Any, **kwargs: Any) -> Any:
        def step(source: Any) -> Any:
            return getattr(type(source), name)(source, *args, **kwargs)

        keeps = name in _KEEPING
        return followed(step(dataset), lambda feed, intact: step(remake(feed, intact and keeps)))

    own = {name: functools.partial(derive, name) for name in _KEEPING + _CHANGING}
    vars(dataset).update(own, cardinality=cardinality, _varlen_is_followed=True)
    return dataset
