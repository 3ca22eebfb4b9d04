"""Which examples `fit` gets from `Batches`, and in what order."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from helpers import host
from keras import ops

from keras_varlen.data import Batches
from keras_varlen.layers import SequenceLast, SequenceMask

COUNT, SIZE = 60, 4  # More batches than Keras' queue holds


def numbered(**options):
    rows = [[1.0] * (1 + i % 2) for i in range(COUNT)]
    options = {"batch_size": SIZE, "max_shapes": 1, "seed": 0, "with_lengths": False, **options}
    return Batches(rows, np.arange(COUNT), **options)


def orders(*epochs):
    """The examples of those epochs, as a loop of one's own gets them."""
    batches, found = numbered(), []
    for epoch in epochs:
        batches.set_epoch(epoch)
        found += [int(label) for _, y, _ in batches for label in y]
    return found


class Labels(keras.metrics.Metric):
    """Logs the labels that it meets, and is never reset."""

    def __init__(self):
        super().__init__(name="labels")
        self.log = self.add_variable((8 * COUNT,), "zeros")
        self.count = self.add_variable((), "zeros", "int32")

    def update_state(self, y_true, y_pred, sample_weight=None):
        labels = ops.cast(ops.reshape(y_true, (SIZE,)), "float32")
        self.log.assign(ops.concatenate([self.log[SIZE:], labels]))
        self.count.assign_add(SIZE)

    def result(self):
        return self.count.value

    def reset_state(self):
        pass

    def take(self):
        count = int(host(self.count.value))
        self.count.assign(0)
        return host(self.log.value)[8 * COUNT - count :].astype(int).tolist()


def compiled():
    labels = Labels()
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mae", metrics=[labels])
    return model, labels


@pytest.fixture(scope="module")
def shared():
    model, labels = compiled()

    def fit(batches, **options):
        model.fit(batches, verbose=0, **options)
        return labels.take()

    return SimpleNamespace(model=model, labels=labels, fit=fit)


@pytest.mark.portable
@pytest.mark.oldest
def test_workers_bring_each_example_once_from_the_first_call():
    model, labels = compiled()
    model.fit(numbered(workers=2), epochs=2, verbose=0)
    assert labels.take() == orders(0, 1)
    assert sorted(orders(1)) == list(range(COUNT))
    model.fit(numbered(workers=2, shuffle=False), verbose=0)
    assert sorted(labels.take()) == list(range(COUNT))
    model, labels = compiled()
    model.evaluate(numbered(workers=2), verbose=0)
    assert labels.take() == orders(0)


@pytest.mark.portable
@pytest.mark.oldest
def test_each_fit_goes_on_and_nothing_else_moves_the_order(shared):
    batches = numbered()
    assert shared.fit(batches, epochs=2, validation_data=batches) == orders(0, 0, 1, 1)
    shared.model.predict(batches, verbose=0)
    assert shared.fit(batches) == orders(2)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.portable
@pytest.mark.oldest
def test_initial_epoch_resumes_the_order(shared, workers):
    assert shared.fit(numbered(workers=workers), initial_epoch=2, epochs=4) == orders(2, 3)


def test_set_epoch_decides_the_next_order(shared):
    batches = numbered()
    for initial in (0, 3):
        batches.set_epoch(7)
        assert shared.fit(batches, initial_epoch=initial, epochs=initial + 2) == orders(7, 8)


@pytest.mark.portable
@pytest.mark.oldest
def test_backup_and_restore_resumes_the_order(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(shared.model, "_initial_epoch", None)  # The callback leaves it set.

    def crash(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    backup = keras.callbacks.BackupAndRestore(tmp_path)
    with pytest.raises(InterruptedError):
        shared.fit(numbered(), epochs=2, callbacks=[backup, keras.callbacks.LambdaCallback(crash)])
    # The backup holds the log of the first epoch.
    assert shared.fit(numbered(), epochs=2, callbacks=[backup])[-COUNT:] == orders(1)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.portable
@pytest.mark.oldest
def test_fewer_steps_per_epoch_still_make_whole_passes(shared, workers):
    batches = numbered(workers=workers)
    assert shared.fit(batches, epochs=7, steps_per_epoch=5) == orders(0, 1, 2)[: 7 * 5 * SIZE]
    assert shared.fit(batches) == orders(3)  # An unfinished order is not served again.
    assert shared.fit(numbered(), initial_epoch=3, epochs=6, steps_per_epoch=5) == orders(1)


@pytest.mark.tensorflow
@pytest.mark.oldest
def test_no_autotuner_runs_whose_end_fit_would_wait_for(monkeypatch):
    import tensorflow as tf

    autotunes, iterate = [], tf.data.Dataset.__iter__

    def noting(dataset):
        autotunes.append(dataset.options().autotune.enabled)
        return iterate(dataset)

    monkeypatch.setattr(tf.data.Dataset, "__iter__", noting)
    model = keras.Sequential([SequenceMask(), SequenceLast(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    batches = Batches([np.ones((n, 1)) for n in (1, 2)], np.ones(2))
    model.fit(batches, validation_data=batches, epochs=2, verbose=0)
    assert set(autotunes) == {False}
