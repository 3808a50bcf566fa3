import os

import pytest
from hypothesis import settings

import cudrv
from tests.helpers import import_peer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail instead of skipping without a GPU, PyTorch, CuPy or JAX"
    )


def pytest_configure(config):
    if config.getoption("--require-gpu"):
        os.environ["CUDRV_TEST_REQUIRE_GPU"] = "1"
    # JAX would otherwise take most of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's kernel cache, unless they chose one."""
    os.environ.setdefault("CUDRV_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "cudrv-cache"))


def pytest_collection_modifyitems(config, items):
    try:
        cudrv.require_gpu()
    except cudrv.GpuUnavailableError as error:
        if config.getoption("--require-gpu"):
            raise pytest.UsageError(str(error)) from error
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=str(error)))


@pytest.fixture(scope="session")
def device():
    device = cudrv.require_gpu()
    device.set_current()
    return device


@pytest.fixture(scope="session")
def stream(device):
    return device.create_stream()


@pytest.fixture
def torch(device):
    return import_peer("torch")


@pytest.fixture
def cupy(device):
    return import_peer("cupy")


@pytest.fixture
def jax(device):
    return import_peer("jax")
