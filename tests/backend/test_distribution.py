"""Training on two devices or processes must change the weights as training on one does."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import replicas
from helpers import assert_close, run_python

pytestmark = pytest.mark.tensorflow  # Each process names its own backend.


def train(way, path, **environment):
    script, result = replicas.__file__, path / "result.npy"
    path.mkdir(exist_ok=True)
    run_python(script, way, result, env={**os.environ, **environment}, timeout=600)
    return np.load(result)


@pytest.fixture(scope="module")
def expected():
    changes = replicas.alone()
    assert np.median(np.abs(changes)) > 0.005
    return changes


@pytest.mark.slow
def test_mirrored_strategy(expected):
    assert_close(replicas.mirrored(), expected)


@pytest.mark.slow
def test_data_parallel_on_jax(expected, tmp_path):
    changes = train("data_parallel", tmp_path, KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES="2")
    assert_close(changes, expected)


@pytest.fixture
def addresses():
    """Two local ports that stay reserved. A socket that is only bound lets a server share it."""
    with socket.socket() as a, socket.socket() as b:
        for held in (a, b):
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
        yield [f"127.0.0.1:{held.getsockname()[1]}" for held in (a, b)]


@pytest.mark.slow
@pytest.mark.parametrize(("way", "backend"), [("workers", "tensorflow"), ("processes", "jax")])
def test_two_processes(way, backend, expected, addresses, tmp_path):
    def work(index):
        task = {"type": "worker", "index": index}
        config = json.dumps({"cluster": {"worker": addresses}, "task": task})
        options = {"TF_CONFIG": config, "KERAS_BACKEND": backend, "no_proxy": "127.0.0.1"}
        return train(way, tmp_path / str(index), **options)

    with ThreadPoolExecutor(2) as pool:
        for changes in pool.map(work, range(2)):
            assert_close(changes, expected[: len(changes)])
