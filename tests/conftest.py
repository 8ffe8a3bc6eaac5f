"""Settings for every test: two CPU devices, quick compilation, no cloud probes, no user cache."""

import atexit
import dataclasses
import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

os.environ["NO_GCE_CHECK"] = "true"
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # one for all workers, and the processes that they start
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="compiled-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "false")  # they slow the lowering
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, on the other worker's core

import jax
import pytest

# Most of a test's time goes into generating machine code that then runs once. These flags leave XLA's graph
# passes as they are. `XLA_FLAGS= pytest` compiles as a user does.
QUICK_COMPILATION = ["--xla_backend_optimization_level=0"]
if jax.__version_info__ < (0, 11):  # a later XLA aborts on this flag
    QUICK_COMPILATION.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILATION))

gc.set_threshold(20_000)  # tracing makes objects by the million
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_matmul_precision", "highest")

try:
    import hypothesis
except ImportError:  # the gpu tests run without it
    pass
else:
    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOASSIGN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """JAX's caches grow to millions of objects. Those of earlier modules are not searched again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _heeded_signals():
    """Under `nohup` or `&` these start out ignored, here and in every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def shared():
    """`shared("data/bccd")` is that path in the folder of outside data; the test skips without it."""
    root = Path(os.environ.get("AUTOASSIGN_TEST_DATA", Path(__file__).parents[2] / "shared"))

    def find(relative):
        if not (root / relative).exists():
            pytest.skip(f"needs {relative} under $AUTOASSIGN_TEST_DATA, which is not in the repository")
        return root / relative

    return find


@pytest.fixture(scope="session")
def untrained():
    """The quickstart's detector with its initial weights, for the examples of the docs."""
    import autoassign_jax as aa

    config, names = aa.load_config("quickstart"), aa.generate_scenes(1, seed=0).class_names
    # XLA's own convolution is the quicker to compile.
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, convolution="xla"))
    return aa.Detector(aa.build_model(config, names), names, resize=config.data.resize)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The address of an empty stand-in for a bucket of Google Cloud Storage."""
    from tests import bucket

    (tmp_path / "bucket").mkdir()
    monkeypatch.setenv(bucket.ROOT, str(tmp_path / "bucket"))
    monkeypatch.setenv("EPATH_USE_TF", "0")
    bucket.install()
    return "gs://bucket"
