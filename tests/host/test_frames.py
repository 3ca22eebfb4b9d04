"""pandas objects are matched by their labels, and masked arrays keep their mask."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_varlen as kv
from keras_varlen.data import Batches

FIRST = pd.DataFrame({"pulse": [70.0, 72], "temp": [36.0, 37]})
SWAPPED = pd.DataFrame({"temp": [38.0], "pulse": [90.0]})
TABLE = pd.DataFrame({"id": ["b", "a", "b"], "x": [1.0, 2, 3], "y": [0, 1, 0]})


def only(*args, **options):
    [batch] = Batches(*args, shuffle=False, max_shapes=1, **options)
    return keras.tree.map_structure(np.ndarray.tolist, batch)


def test_columns_are_matched_by_name():
    frames, expected = [FIRST, SWAPPED], [90, 38]
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.Identity()])
    assert kv.pad(frames)[0][1, 0].tolist() == expected
    assert kv.pad([[FIRST], [SWAPPED]], depth=2)[0][1, 0, 0].tolist() == expected
    assert kv.predict(model, frames, verbose=0)[1].tolist() == [expected]
    assert only(frames)[0][0][1][0] == expected
    lazy = Batches(frames, lengths=[2, 1], batch_size=1, shuffle=False)
    assert [x[0, 0].tolist() for ((x, _),) in lazy] == [expected, [70, 36]]
    with pytest.raises(ValueError, match=r"Row 1.*\['temp', 'rate'\].*\['pulse', 'temp'\]"):
        kv.pad([FIRST, SWAPPED.rename(columns={"pulse": "rate"})])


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
