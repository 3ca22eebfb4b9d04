"""Reads sequences in any of their accepted forms as NumPy arrays, losing nothing.

Data frames and masked arrays are read by their labels and masks, which NumPy would drop.
"""

import copy
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_varlen._core.values import changed_by_cast, is_float, is_tensor, to_numpy


class UnevenStepsError(ValueError):
    """The steps of some sequences differ in shape, as those of two levels do."""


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


def as_rows(
    sequences: Iterable[Any], order: ColumnOrder | None = None, keep_stored: bool = False
) -> list[np.ndarray]:
    """Each sequence as an array of rank 1 or more. Data frames get their columns in `order`.

    With `keep_stored`, a row that lies in a file, such as an h5py dataset, is not read.
    """
    order = order or ColumnOrder()
    return [
        row if keep_stored and _is_stored(row) else _as_row(row, index, order)
        for index, row in enumerate(_iterable(sequences))
    ]


def as_nested_rows(
    sequences: Iterable[Any], order: ColumnOrder | None = None
) -> list[list[np.ndarray]]:
    """Each sequence of sequences as a list of arrays."""
    rows, order = [], order or ColumnOrder()
    for index, sequence in enumerate(_iterable(sequences)):
        try:
            rows.append(as_rows(sequence, order))
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"With two levels, row {index} of `sequences` must be a sequence of sequences. "
                + str(error).replace("`sequences`", f"row {index}").replace("Row ", "Step ")
            ) from error
    return rows


def _is_stored(row: Any) -> bool:
    """h5py and Zarr have `chunks`. A dtype of objects hides the shape of the steps."""
    if type(row) in (np.ndarray, list) or not hasattr(row, "chunks") or _is_arrow(row):
        return False
    return bool(row.shape) and isinstance(row.dtype, np.dtype) and row.dtype.kind in "biuf"


def as_values(values: Any) -> np.ndarray:
    """One number or string for each row, as an array."""
    if isinstance(values, list):
        _check_present(values, "`sequences`")
    return _as_row(values, 0)


def unwrapped(data: Any, name: str) -> Any:
    """A data frame, a column or a masked array as a plain array, and anything else as it is.

    A missing float becomes NaN. Other missing values raise, because NumPy would turn a
    column of ids or labels into floats for them.
    """
    if isinstance(data, np.ma.MaskedArray):
        if data.dtype.kind != "f" and (hidden := np.ma.getmaskarray(data)).any():
            raise _missing(name, int(hidden.argmax()), "masked value")
        return data.filled(np.nan) if data.dtype.kind == "f" else np.asarray(data)
    if is_pandas(data) and data.ndim == 2:
        dtypes = set(data.dtypes)
        if len(dtypes) <= 1 and all(isinstance(d, np.dtype) and d.kind not in "Mm" for d in dtypes):
            return np.asarray(data)
    if keys := column_names(data):
        columns = data.items() if is_pandas(data) else ((key, data[key]) for key in keys)
        parts = [unwrapped(part, f"Column {key!r} of {name}") for key, part in columns]
        # As objects the values stay exact, until `_as_row` has found their common type.
        exact = all(part.dtype.kind in "fb" for part in parts)
        array = np.stack(parts, axis=1, dtype=None if exact else object)
        return _as_row(array, 0) if all(part.dtype.kind in "fbiu" for part in parts) else array
    if not hasattr(data, "isna"):
        return _from_arrow(data, name) if _is_arrow(data) else data
    _refuse_dates(data.dtype, name)
    if hasattr(data.dtype, "pyarrow_dtype") and data.dtype.kind == "O":  # It holds lists.
        return _from_arrow(data.array.__arrow_array__(), name)
    if not isinstance(data.dtype, np.dtype):
        if data.dtype.kind == "f":
            return data.to_numpy(getattr(data.dtype, "numpy_dtype", None), na_value=np.nan)
        if (absent := np.asarray(data.isna())).any():
            raise _missing(name, int(absent.argmax()))
    return np.asarray(data)


def _from_arrow(data: Any, name: str) -> Any:
    if hasattr(data, "as_py"):
        return unwrapped(data.values, name) if hasattr(data, "values") else data.as_py()
    kind = str(data.type if hasattr(data, "type") else data.dtype).lower()
    if kind.startswith(("list", "large_list", "fixed_size_list", "array")):
        rows = (unwrapped(row, f"row {index} of {name}") for index, row in enumerate(data))
        return np.fromiter(rows, object, len(data))
    if kind.startswith("struct") and hasattr(data, "struct"):
        return unwrapped(data.struct.unnest(), name)
    absent = np.asarray(data.is_null())
    if absent.any() and not kind.startswith(("float", "double", "halffloat")):
        raise _missing(name, int(absent.argmax()))
    _refuse_dates((array := np.asarray(data)).dtype, name)
    return array


def copied(row: Any) -> Any:
    """A row into which one can write, at any depth, without changing the given one."""
    if isinstance(row, list | tuple | dict):
        return keras.tree.map_structure(copied, row)
    if isinstance(row, np.ndarray):
        return copy.deepcopy(row)  # It may hold arrays.
    return row.clone() if hasattr(row, "clone") else row.copy() if hasattr(row, "copy") else row


def _check_present(items: Iterable[Any], name: str) -> None:
    for index, item in enumerate(items):
        if _is_missing(item):
            raise _missing(name, index)


def _is_missing(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType"


def _iterable(sequences: Any) -> Iterable[Any]:
    sequences = ungrouped(sequences)
    if not is_pandas(sequences) and (_is_arrow(sequences) or column_names(sequences)):
        sequences = unwrapped(sequences, "`sequences`")
    iterable = hasattr(sequences, "__iter__") or hasattr(sequences, "__getitem__")
    if isinstance(sequences, str | bytes | Mapping | np.generic) or not iterable:
        raise TypeError(
            "`sequences` must be an iterable of sequences, such as a list of arrays. "
            f"Received a {type(sequences).__name__}."
        )
    # Converting a ragged tensor whole is far faster than slicing each row.
    return sequences.numpy() if hasattr(sequences, "ragged_rank") else sequences


def _as_row(sequence: Any, index: int, order: ColumnOrder | None = None) -> np.ndarray:
    if type(sequence) is np.ndarray and sequence.ndim and not sequence.dtype.hasobject:
        return sequence
    if hasattr(sequence, "ragged_rank"):
        sequence = sequence.numpy()  # Densifying it would pad its steps unnoticed.
    name = f"row {index} of `sequences`"
    if not isinstance(sequence, list | tuple):
        sequence = unwrapped(order(sequence, name) if order else sequence, name)
    elif sequence and (isinstance(sequence[0], np.ma.MaskedArray) or _is_arrow(sequence[0])):
        sequence = [unwrapped(step, name) for step in sequence]
    try:
        if isinstance(sequence, list | tuple) and sequence and is_tensor(sequence[0]):
            sequence = [to_numpy(step) for step in sequence]
        row = to_numpy(sequence)
        if row.dtype == object and not _all_strings(row):
            sequence = row.tolist()
            row = np.array(sequence)
    except ValueError as error:
        raise UnevenStepsError(
            f"The steps of row {index} of `sequences` differ in shape. Only the first "
            "axis of a sequence may vary, unless it has two levels: `depth=2` in `kv.pad`, "
            "or a pair of labels in `axes`."
        ) from error
    if row.ndim == 0:
        if _is_missing(sequence):
            raise _missing("`sequences`", index)
        raise TypeError(
            f"Row {index} of `sequences` is {sequence!r}, which is not a sequence. "
            "To pad one sequence, put it in a list."
        )
    if isinstance(sequence, list | tuple):
        row = _undo_promotion(row, sequence, index)
    if row.dtype == object and not _all_strings(row):
        _check_present(row.flat, f"row {index} of `sequences`")
        raise TypeError(
            f"Row {index} of `sequences` must hold only numbers of up to 64 bits, or "
            f"only strings. Received: {row!r}"
        )
    return row


def _undo_promotion(row: np.ndarray, sequence: Any, index: int) -> np.ndarray:
    """NumPy turns numbers beside strings into strings, and huge integers into floats."""
    if row.dtype.kind in "US":
        items = np.array(sequence, object)
        return row if _all_strings(items) else items
    if row.dtype == "float64" and (np.abs(row) >= 2**53).any():
        items = np.array(sequence, object)
        whole = [isinstance(item, int | np.integer) for item in items.flat]
        if all(whole) and row.min() >= 0:
            return items.astype("uint64")
        for item, is_integer in zip(items.flat, whole, strict=True):
            if is_integer and int(float(item)) != int(item):
                raise _lost(item, index, row.dtype)
    return row


def _all_strings(items: np.ndarray) -> bool:
    return all(isinstance(item, str | bytes) for item in items.flat)


def feature_shape(rows: list[np.ndarray]) -> tuple[int, ...]:
    """The shape of one step. An empty row need not have it."""
    first = next((index for index, row in enumerate(rows) if len(row)), None)
    if first is None:
        return max((row.shape[1:] for row in rows), default=())
    shape = rows[first].shape[1:]
    for index, row in enumerate(rows):
        if row.shape[1:] != shape and len(row):
            raise UnevenStepsError(
                f"Row {index} of `sequences` has steps of shape {row.shape[1:]}, but row "
                f"{first} has {shape}. Only the first axis may vary; "
                "transpose rows whose time axis is last."
            )
    return shape


def common_dtype(rows: list[np.ndarray], padding_value: Any = 0) -> np.dtype:
    filled = [row for row in rows if len(row)]
    if not filled and isinstance(padding_value, str | bytes):
        return np.asarray(padding_value).dtype
    dtypes = {row.dtype for row in filled or rows} or {np.dtype(keras.config.floatx())}
    for each in dtypes:
        _refuse_dates(each, "`sequences`")
    textual = [dtype.kind in "USO" for dtype in dtypes if filled]
    if any(textual) and not all(textual):
        raise TypeError(
            f"`sequences` mixes strings and numbers ({sorted(map(str, dtypes))}). "
            "Convert the rows to one kind."
        )
    dtype = np.result_type(*dtypes)
    if is_float(dtype) and all(d.kind in "iub" for d in dtypes):  # uint64 with signed
        negative = any(row.min(initial=0) < 0 for row in rows)
        return np.dtype("int64" if negative or padding_value < 0 else "uint64")
    return dtype


def check_fits(row: np.ndarray, index: int, dtype: np.dtype, explicit: bool) -> None:
    if row.dtype == dtype or dtype.kind == "O":
        return
    if dtype.kind in "US":
        lost = row.astype(dtype) != row.astype(dtype.kind)
    elif row.dtype.kind in "USO":
        lost = np.ones(row.shape, bool)
    elif row.dtype.kind in "iu" and not explicit:  # Integers beside floats stay exact.
        lost = row.astype(dtype).astype(object) != row.astype(object)
    else:
        lost = changed_by_cast(row, dtype)
    if lost.any():
        raise _lost(row[lost].flat[0], index, dtype)


def _lost(value: Any, index: int, dtype: np.dtype) -> ValueError:
    return ValueError(
        f"Row {index} of `sequences` holds {value}, which dtype {dtype} cannot hold. "
        "Choose another `dtype`, or convert the values first."
    )


def is_pandas(data: Any) -> bool:
    """Whether this is a Series or a data frame."""
    return hasattr(data, "iloc")


def _is_arrow(data: Any) -> bool:
    """Whether this is a polars Series, an Arrow array, or one entry of such an array."""
    return hasattr(data, "is_null") or hasattr(data, "as_py")


def column_names(data: Any) -> list[Any] | None:
    """Those of a data frame of pandas, polars or Arrow, or None for anything else."""
    if hasattr(data, "itercolumns"):
        return data.column_names
    return list(data.columns) if hasattr(data, "dtypes") and hasattr(data, "columns") else None


def _missing(name: str, index: int, kind: str = "missing value (NA)") -> ValueError:
    return ValueError(
        f"{name[0].upper()}{name[1:]} has a {kind} at position {index}. Fill or drop it, as with "
        "`fillna` or `dropna`. Only floats can hold one, as NaN."
    )


def _refuse_dates(dtype: Any, name: str) -> None:
    if dtype.kind in "Mm":
        raise TypeError(
            f"{name[0].upper()}{name[1:]} holds dates or durations ({dtype}), which no model "
            "takes. Leave them out, or turn them into numbers, such as the hours since a start."
        )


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
