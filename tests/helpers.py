"""Exact comparison, extreme data, and poisoned device buffers with guards."""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import math
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import LegacyPinnedMemoryResource

import cudrv
from cudrv.core.dtypes import BF16, F32, U8
from cudrv.core.plan import DeviceProperties
from cudrv.ops.gguf.variants import list_projection_variants
from cudrv.runtime.driver import check
from cudrv.runtime.dry_run import DryRun
from cudrv.runtime.memory import get_pool
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.streams import get_stream_handle
from tools.random_weights import make_random_weight as make_random_weight
from tools.variants import list_all_variants

ROOT = Path(__file__).parent.parent
POISON = 0xFF
GUARD_BYTES = 512
_GATE_ALLOCATIONS = []


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, **options)


def make_random_chooser(seed):
    """A seeded generator, and a function that draws one of its arguments."""
    rng = np.random.default_rng(seed)
    return rng, lambda *choices: choices[rng.integers(len(choices))]


def to_bits(array):
    return array.view(f"u{array.dtype.itemsize}")


def assert_same_bits(actual, expected, what=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    np.testing.assert_array_equal(to_bits(actual), to_bits(expected), err_msg=what)


def make_normal_array(shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, F32).astype(dtype)


def make_extreme_array(shape, dtype=BF16, seed=0):
    """Rows and columns of very different magnitudes, with zeros, subnormals, extremes, infinities and NaNs."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape) * np.exp2(rng.integers(-6, 6, (*shape[:-1], 1)) + rng.integers(-6, 6, shape[-1]))
    x = x.astype(F32).astype(dtype)
    rows, raw = x.reshape(-1, shape[-1]), to_bits(x).reshape(-1, shape[-1])
    if x.size:
        sign, infinity = 1 << (8 * x.itemsize - 1), int(to_bits(np.array(np.inf, dtype)))
        rows[rng.integers(len(rows))] = 0
        raw[rng.integers(len(rows))] = rng.integers(0, 4, shape[-1])
        raw[:, rng.integers(shape[-1])] = rng.integers(0, 4, len(rows))
        for special in (sign, infinity - 1, infinity, sign | infinity, infinity + 1, sign | (sign - 1)):
            raw[rng.integers(len(rows)), rng.integers(shape[-1])] = special
    return x


def get_pool_bytes(stream, attribute):
    pool = get_pool(StreamScope(stream).context)
    key = getattr(driver.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{attribute}")
    return int(check(driver.cuMemPoolGetAttribute(pool.handle, key)))


def get_used_bytes(stream):
    """The bytes of cudrv's pool that reachable arrays and graphs hold."""
    gc.collect()
    cudrv.empty_cache()
    return get_pool_bytes(stream, "USED_MEM_CURRENT")


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def wait_until(condition, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.005)


@contextlib.contextmanager
def block_stream(stream, timeout_s=15):
    """Work queued on the stream in the block starts only after it. Fails if the block waited for the stream."""
    allocation = LegacyPinnedMemoryResource().allocate(4)
    _GATE_ALLOCATIONS.append(allocation)  # freeing it would synchronize
    gate = ctypes.c_uint32.from_address(int(allocation.handle))
    gate.value = 0
    timer = threading.Timer(timeout_s, lambda: setattr(gate, "value", 2))
    check(driver.cuStreamWaitValue32(get_stream_handle(stream), int(allocation.handle), 1, 0))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        has_timed_out = gate.value == 2
        gate.value = 1
    assert not has_timed_out, "the host waited for the blocked stream"


def import_peer(name):
    """PyTorch, CuPy or JAX. Without it the test skips, or fails under --require-gpu."""
    if importlib.util.find_spec(name) is None:
        report = pytest.fail if os.environ.get("CUDRV_TEST_REQUIRE_GPU") else pytest.skip
        report(f"{name} is not installed")
    return importlib.import_module(name)


def enqueue_long_work(stream):
    """Queues tens of milliseconds of work."""
    x = cudrv.zeros((1 << 16, 2048), BF16, stream=stream)
    q = cudrv.group_quantize(x, stream=stream)
    for _ in range(300):
        cudrv.group_quantize(x, out=q, stream=stream)
    return x, q


class GuardedAllocator:
    """Hands out poisoned device arrays, and checks afterwards that nothing round them was written."""

    def __init__(self, stream, misaligned=False):
        self.stream = stream
        self.misaligned = misaligned
        self.allocations = []

    def array(self, shape, dtype):
        dtype = np.dtype(dtype)
        first = GUARD_BYTES + dtype.itemsize * self.misaligned
        end = first + int(np.prod(shape)) * dtype.itemsize
        raw = cudrv.to_device(np.full(end + GUARD_BYTES, POISON, U8), stream=self.stream)
        self.allocations.append((raw, first, end))
        return raw[first:end].view(dtype).reshape(shape)

    def copy_of(self, host):
        array = self.array(host.shape, host.dtype)
        array.copy_from(host, stream=self.stream)
        return array

    def quantized(self, layout):
        buffers = {name: self.array(spec.shape, spec.dtype) for name, spec in layout.buffers.items()}
        return cudrv.GroupQuantized.of(layout, buffers)

    def workspace(self, nbytes):
        misaligned, self.misaligned = self.misaligned, False
        array, self.misaligned = self.array((nbytes,), U8), misaligned
        return array

    def assert_intact(self):
        for raw, first, end in self.allocations:
            assert (raw[:first].numpy(stream=self.stream) == POISON).all(), "wrote before a buffer"
            assert (raw[end:].numpy(stream=self.stream) == POISON).all(), "wrote past a buffer"


def override_properties(monkeypatch, stream, properties):
    """Makes ops on the stream plan for another GPU."""
    monkeypatch.setattr(StreamScope(stream).context, "properties", properties)


def make_dry_run(multiprocessors=132):
    return DryRun(DeviceProperties(multiprocessors))


@functools.cache
def get_declared_variants():
    """The families' lists have only a sample of the projection's variants."""
    return {*list_all_variants(), *list_projection_variants()}


def assert_launchable(stream):
    """Every launch of a dry run is within sm_90's limits, and uses a variant that its family declares."""
    for launch in (launch for _, plan in stream.steps for launch in plan.launches):
        assert launch.variant in get_declared_variants()
        assert all(0 < n <= most for n, most in zip(launch.grid, (2**31 - 1, 65535, 65535), strict=False))
        assert 0 < math.prod(launch.block) <= 1024
        assert launch.shared_bytes <= 227 * 1024
        assert launch.grid[0] % launch.cluster == 0 < launch.cluster <= 8


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
