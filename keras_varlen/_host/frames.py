"""Reads data frames and masked arrays by their labels and masks, which NumPy would drop."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def is_pandas(data: Any) -> bool:
    """Whether this is a Series or a data frame."""
    return hasattr(data, "iloc")


def is_arrow(data: Any) -> bool:
    """Whether this is a polars Series, an Arrow array, or one entry of such an array."""
    return hasattr(data, "is_null") or hasattr(data, "as_py")


def column_names(data: Any) -> list[Any] | None:
    """Those of a data frame of pandas, polars or Arrow, or None for anything else."""
    if hasattr(data, "itercolumns"):
        return data.column_names
    return list(data.columns) if hasattr(data, "dtypes") and hasattr(data, "columns") else None


def missing(name: str, index: int, kind: str = "missing value (NA)") -> ValueError:
    return ValueError(
        f"{name[0].upper()}{name[1:]} has a {kind} at position {index}. Fill or drop it, as with "
        "`fillna` or `dropna`. Only floats can hold one, as NaN."
    )


def refuse_dates(dtype: Any, name: str) -> None:
    if dtype.kind in "Mm":
        raise TypeError(
            f"{name[0].upper()}{name[1:]} holds dates or durations ({dtype}), which no model "
            "takes. Leave them out, or turn them into numbers, such as the hours since a start."
        )


def unmasked(data: np.ma.MaskedArray, name: str) -> np.ndarray:
    """A masked array with NaN for what it hides."""
    if data.dtype.kind == "f":
        return data.filled(np.nan)
    if (hidden := np.ma.getmaskarray(data)).any():
        raise missing(name, int(hidden.argmax()), "masked value")
    return np.asarray(data)


def ungrouped(data: Any) -> Any:
    """A `groupby` as a Series of its groups, indexed by their keys. Anything else stays."""
    if not hasattr(data, "ngroups"):
        return data
    import pandas as pd

    keys, groups = [], np.empty(data.ngroups, object)
    for place, (key, group) in enumerate(data):
        if group.ndim == 2 and group.columns.equals(data.obj.columns):  # No key is a feature.
            group = group.drop(columns=[name for name in data.exclusions if name in group])
        keys.append(key[0] if isinstance(key, tuple) and len(key) == 1 else key)
        groups[place] = group
    return pd.Series(groups[: len(keys)], pd.Index(keys))


class ColumnOrder:
    """Gives data frames the columns of the first one that it meets, in that order."""

    def __init__(self) -> None:
        self._names: Any = None

    def __call__(self, frame: Any, name: str) -> Any:
        if (names := column_names(frame)) is None:
            return frame
        first = self._names = self._names or names
        if names == first:
            return frame
        if set(names) != set(first) or not len(names) == len(first) == len(set(first)):
            raise ValueError(
                f"{name[0].upper()}{name[1:]} has the columns {names}, but an earlier row has "
                f"{first}. Give all rows the same columns."
            )
        return frame.select(first) if hasattr(frame, "itercolumns") else frame[first]


def aligned(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The columns of a data set, with the pandas ones in the order of the first one's index."""
    found = {name: ungrouped(data) for name, data in columns.items()}
    indexed = [name for name, data in found.items() if is_pandas(data)]
    plain = [name for name, data in found.items() if data is not None and name not in indexed]
    for name in indexed[1:]:
        own, first = found[name].index, found[indexed[0]].index
        if len(own) != len(first) or own.equals(first):
            continue  # The caller reports unequal numbers of examples.
        if plain or not _is_reordered(own, first):
            why = f", and `{plain[0]}` has none to say which it follows" if plain else ""
            raise ValueError(
                f"`{name}` has the index {_shown(own)}, but `{indexed[0]}` has {_shown(first)}"
                f"{why}. Give them the same index. If they match by position, pass "
                "`.reset_index(drop=True)` of each."
            )
        found[name] = found[name].reindex(first)
    _refuse_reordered_steps(found)
    return found


def _refuse_reordered_steps(columns: Mapping[str, Any]) -> None:
    """Steps in another order may be a slip, or a target that is meant to be reversed."""
    rows = {name: data for name, data in columns.items() if _holds_pandas(data)}
    for index, example in enumerate(zip(*rows.values(), strict=False) if len(rows) > 1 else ()):
        steps = [(name, x.index) for name, x in zip(rows, example, strict=True) if is_pandas(x)]
        for (other, first), (name, own) in itertools.combinations(steps, 2):
            if len(own) == len(first) and not own.equals(first) and _is_reordered(own, first):
                raise ValueError(
                    f"In row {index}, `{name}` has the steps of `{other}` in another order: "
                    f"{_shown(own)} against {_shown(first)}. Sort both alike. If the order is "
                    "meant, drop the index with `.to_numpy()`."
                )


def _holds_pandas(data: Any) -> bool:
    is_listed = isinstance(data, list) or (is_pandas(data) and data.ndim == 1)
    return is_listed and is_pandas(next(iter(data), None))


def _is_reordered(labels: Any, others: Any) -> bool:
    is_unique = labels.is_unique and others.is_unique
    return is_unique and len(labels) == len(others) and bool(labels.isin(others).all())


def _shown(index: Iterable[Any]) -> str:
    first = list(itertools.islice(index, 6))
    return f"[{', '.join(map(str, first[:5]))}{', ...' * (len(first) > 5)}]"
