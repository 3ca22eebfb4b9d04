"""Data frames are matched by their labels, and missing values are not taken for data."""

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import keras_varlen as kv
from keras_varlen.data import Batches

FIRST = pd.DataFrame({"pulse": [70.0, 72], "temp": [36.0, 37]})
SWAPPED = pd.DataFrame({"temp": [38.0], "pulse": [90.0]})
TABLE = pd.DataFrame({"id": ["b", "a", "b"], "x": [1.0, 2, 3], "y": [0, 1, 0]})


def only(*args, **options):
    [batch] = Batches(*args, shuffle=False, max_shapes=1, **options)
    return keras.tree.map_structure(np.ndarray.tolist, batch)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_are_matched_by_name(frame):
    frames, expected = [frame(FIRST), frame(SWAPPED)], [90, 38]
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.Identity()])
    assert kv.pad(frames)[0][1, 0].tolist() == expected
    assert kv.pad([frames[:1], frames[1:]], depth=2)[0][1, 0, 0].tolist() == expected
    assert kv.predict(model, frames, verbose=0)[1].tolist() == [expected]
    assert only(frames)[0][0][1][0] == expected
    lazy = Batches(frames, lengths=[2, 1], batch_size=1, shuffle=False)
    assert [x[0, 0].tolist() for ((x, _),) in lazy] == [expected, [70, 36]]
    with pytest.raises(ValueError, match=r"Row 1.*\['temp', 'rate'\].*\['pulse', 'temp'\]"):
        kv.pad([FIRST, frame(SWAPPED.rename(columns={"pulse": "rate"}))])


def test_examples_are_matched_by_index():
    rows, labels = pd.Series([[1], [2, 2]], ["a", "b"]), pd.Series([20, 10], ["b", "a"])
    assert only(rows, labels)[1] == only(rows, labels, lengths=labels // 10)[1] == [10, 20]
    with pytest.raises(ValueError, match=r"index \[0, 1\].*reset_index"):
        Batches(rows, labels.reset_index(drop=True))
    with pytest.raises(ValueError, match="none to say which it follows"):
        Batches(rows, labels, sample_weight=[1, 2])
    with pytest.raises(ValueError, match=r"In row 0.*another order"):
        Batches([FIRST, SWAPPED], [FIRST["temp"][::-1], SWAPPED["temp"]])

    inputs = {"x": keras.Input((None,)), "age": keras.Input(())}
    model = keras.Model(inputs, keras.layers.Identity()(inputs["age"]))
    assert kv.predict(model, {"x": rows, "age": labels}, verbose=0).tolist() == [10, 20]


def test_a_groupby():
    groups, labels = TABLE.groupby("id"), TABLE.groupby("id", sort=False)["y"].last()
    assert only(groups[["x"]], labels)[:2] == (([[[2], [0]], [[1], [3]]], [1, 2]), [1, 0])
    assert kv.pad(groups)[0].tolist() == [[[2, 1], [0, 0]], [[1, 0], [3, 0]]]
    assert only(groups["x"], groups["y"])[1] == [[1, 0], [0, 0]]


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("options", [{}, {"freq": "D"}])
def test_the_key_of_a_grouper_is_no_feature(options, listed):
    key = pd.Grouper(key="id", **options)
    table = TABLE.assign(id=pd.to_datetime([1, 0, 1], unit="D")).sort_values(["id", "x"])
    groups = table.groupby([key] if listed else key)
    assert kv.pad(groups)[0].tolist() == [[[2, 1], [0, 0]], [[1, 0], [3, 0]]]


COLUMNS = {
    "polars": pl.Series,
    "arrow": pa.array,
    "chunked": lambda values: pa.chunked_array([values]),
    "arrow in pandas": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values))),
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_columns_of_labels(column):
    rows, tags = column([[7], [8, 9]]), [[1], [2, 3]]
    for given in column(tags), list(map(column, tags)):
        for options in {}, {"lengths": [1, 2]}:
            x, y, _ = only(rows, given, **options)
            assert (x, y) == (([[7, 0], [8, 9]], [1, 2]), [[1, 0], [2, 3]])
    assert only(rows, column([4, 5]))[1] == [4, 5]
    assert kv.pad(column([["O"], ["B", "I"]]), "")[0].tolist() == [["O", ""], ["B", "I"]]
    assert kv.decoding.bio_forbidden(column(["O", "B-PER", "I-PER"])) == [(None, 2), (0, 2)]


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_a_null_is_no_id(column):
    ids = [[7], [8, None]]
    for given in column(ids), list(map(column, ids)), list(column(ids)):
        for read in kv.pad, Batches:
            with pytest.raises(ValueError, match=r"Row 1 .* missing value .* position 1"):
                read(given)
    for read in (
        lambda: kv.pad(column([[7], None])),
        lambda: kv.pad(column([ids]), depth=2),
        lambda: Batches([[7], [8]], column([0, None])),
    ):
        with pytest.raises(ValueError, match=r"missing value .* position 1"):
            read()
    np.testing.assert_array_equal(only(column([[0.5, None]]))[0][0], [[0.5, np.nan]])


def test_a_null_in_a_frame_is_no_id():
    table = pl.DataFrame({"id": [1, None], "x": [0.5, 1.5]})
    for row in table, table.to_arrow(), table.to_struct():
        with pytest.raises(ValueError, match=r"Column 'id' of row 0 .* missing value"):
            kv.pad([row])


def test_masked_values_are_not_data():
    row = np.ma.masked_equal([[1.0], [-999.0]], -999)
    for found in kv.pad([row])[0], kv.pad([list(row)])[0], only(row[None])[0][0]:
        np.testing.assert_array_equal(found, [[[1], [np.nan]]])
    with pytest.raises(ValueError, match="masked value at position 1"):
        kv.pad([row.astype(int)])


@pytest.mark.parametrize("unit", ["datetime64[s]", "timedelta64[s]"])
def test_dates_are_named(unit):
    times = np.array([1, 2], unit)
    with pytest.raises(TypeError, match=r"Column 'at'.*dates or durations"):
        Batches([FIRST.assign(at=times)])
    with pytest.raises(TypeError, match="dates or durations"):
        kv.pad([times])
