import gc
import importlib.util
import os
import runpy
from importlib.metadata import version
from pathlib import Path

# `make test-hub` runs these, on a Keras that keras-hub supports.
collect_ignore = [] if importlib.util.find_spec("keras_hub") else ["hub"]
STARTUP = Path(__file__).with_name("startup")
runpy.run_path(STARTUP / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join([*filter(None, [os.getenv("PYTHONPATH")]), str(STARTUP)])
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The models are tiny, so optimising their code takes longer than running it.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Idle threads would spin on the other worker's core.
# On a GPU the workers share its memory, and the tolerances are those of float32 without TF32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")

import hypothesis
import keras
import pytest

# Every property draws the same examples in each run, however busy the machine is.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=["too_slow"]
)
hypothesis.settings.load_profile("seeded")

if keras.backend.backend() == "jax":
    import jax

    # This code generator compiles twice as fast. Later releases of XLA, such as TensorFlow's,
    # abort on its flag, so only JAX may read it.
    if jax.__version__.startswith("0.10."):
        flags = os.environ["XLA_FLAGS"]
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
        jax.jit(abs)(1)
        os.environ["XLA_FLAGS"] = flags
    if jax.default_backend() == "gpu":  # XLA's own kernels ignore NVIDIA's variable.
        jax.config.update("jax_default_matmul_precision", "highest")

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    # Each operation notes where it was made, which under pytest's deep stack slows tracing.
    here = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: here
    tf.debugging.disable_traceback_filtering()  # It wraps every operation, and slows tracing.
    # Two devices let `MirroredStrategy` run in this process.
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def pytest_addoption(parser):
    parser.addoption("--versions", help="TensorFlow's and Keras', with a comma: refuse any others")


def pytest_configure(config):
    wanted = config.getoption("--versions")
    if wanted and wanted != (found := f"{version('tensorflow')},{keras.__version__}"):
        raise pytest.UsageError(f"Found the versions {found}.")


def pytest_collection_modifyitems(config, items):
    """On another backend, leaves out the tests of what only TensorFlow has."""
    if keras.backend.backend() != "tensorflow":
        items[:] = [item for item in items if not item.get_closest_marker("tensorflow")]


@pytest.fixture(autouse=True, scope="module")
def _freeze():
    """TensorFlow keeps its graphs, and a collection that walks them all takes half a minute."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    keras.utils.set_random_seed(0)


@pytest.fixture
def policy():
    """Sets the global dtype policy until the test ends."""
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")
