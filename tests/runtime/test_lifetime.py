"""Who owns memory, and until when. A blocked stream makes each early reuse certain to show."""

import ctypes
import gc
import time
import weakref

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import LegacyPinnedMemoryResource

import cudrv
from cudrv import reference
from cudrv.core.dtypes import F32, U8
from cudrv.runtime import foreign, lifetime, memory
from cudrv.runtime.driver import check
from tests.helpers import (
    assert_same_bits,
    block_stream,
    enqueue_long_work,
    get_pool_bytes,
    get_used_bytes,
    make_normal_array,
    run_python,
    wait_until,
)

pytestmark = pytest.mark.gpu

HOST = make_normal_array((1, 2, 512, 128), F32)
EXPECTED = reference.repeat_kv(HOST, 4)


@pytest.fixture(autouse=True)
def load_kernel(stream):
    """Loading a kernel may wait for a blocked stream."""
    cudrv.repeat_kv(cudrv.to_device(HOST, stream=stream), 4, stream=stream).numpy(stream=stream)


def overwrite_free_memory(stream):
    """Gives the collector a chance to release too early, and then clears what it released."""
    time.sleep(3 * lifetime.POLL_INTERVAL_S)
    return [cudrv.zeros(HOST.shape, F32, stream=stream) for _ in range(16)]


@pytest.mark.parametrize("closes_stream", [False, True])
def test_memory_is_not_reused_while_another_stream_needs_it(device, stream, closes_stream):
    other, kv = device.create_stream(), cudrv.to_device(HOST, stream=stream)
    address = kv.ptr
    cudrv.synchronize(stream)
    with block_stream(other):
        out = cudrv.repeat_kv(kv, 4, stream=other)
        del kv
        if closes_stream:
            other.close()
        assert address not in [array.ptr for array in overwrite_free_memory(stream)]
    driver.cuCtxSynchronize()
    assert_same_bits(out.numpy(stream=stream), EXPECTED)


@pytest.mark.parametrize("destroys_stream", [False, True])
def test_exported_memory_is_not_reused_while_its_consumer_needs_it(stream, destroys_stream):
    before = get_used_bytes(stream)
    consumer, source = check(driver.cuStreamCreate(1)), cudrv.to_device(HOST, stream=stream)
    target, address = cudrv.zeros(HOST.shape, F32, stream=stream), source.ptr
    cudrv.synchronize(stream)
    capsule = source.__dlpack__(stream=int(consumer))
    with block_stream(consumer):
        check(driver.cuMemcpyDtoDAsync(target.ptr, address, HOST.nbytes, consumer))
        if destroys_stream:
            driver.cuStreamDestroy(consumer)
        del source, capsule
        assert address not in [array.ptr for array in overwrite_free_memory(stream)]
    driver.cuCtxSynchronize()
    assert_same_bits(target.numpy(stream=stream), HOST)
    del target
    assert get_used_bytes(stream) <= before


def test_one_stream_reuses_its_memory_before_the_work_is_complete(stream):
    kv = cudrv.to_device(HOST, stream=stream)
    before = get_used_bytes(stream)
    with block_stream(stream):
        for index in range(100):
            cudrv.repeat_kv(kv, 4, stream=stream).__dlpack__(stream=int(stream.handle))
            if index % 25 == 0:
                time.sleep(2 * lifetime.POLL_INTERVAL_S)
        assert get_pool_bytes(stream, "USED_MEM_CURRENT") - before <= 2 * EXPECTED.nbytes


def test_memory_is_released_with_no_further_call(device, stream):
    before = get_used_bytes(stream)
    kv = cudrv.to_device(HOST, stream=stream)
    for index in range(40):
        short_lived = device.create_stream()
        cudrv.repeat_kv(kv, 4, stream=short_lived)
        if index % 2:
            short_lived.close()
    kv.__dlpack__(stream=-1)
    del kv
    wait_until(lambda: driver.cuCtxSynchronize() and get_pool_bytes(stream, "USED_MEM_CURRENT") <= before)


def test_empty_cache_returns_memory_to_the_driver(stream):
    cudrv.empty_cache()
    before = get_pool_bytes(stream, "RESERVED_MEM_CURRENT")
    with cudrv.capture(stream) as graph:
        cudrv.zeros(1 << 29, U8, stream=stream)
    graph.replay(stream=stream)
    cudrv.zeros(1 << 29, U8, stream=stream)
    assert get_pool_bytes(stream, "RESERVED_MEM_CURRENT") >= 1 << 30
    del graph
    cudrv.empty_cache()
    assert get_pool_bytes(stream, "RESERVED_MEM_CURRENT") <= before


def test_the_default_pool_is_left_alone():
    script = """
import cudrv
from cuda.bindings import driver
device = cudrv.require_gpu(); device.set_current(); stream = device.create_stream()
x = cudrv.zeros(1 << 20, "uint8", stream=stream)
for name in ("RELEASE_THRESHOLD", "RESERVED_MEM_HIGH"):
    attribute = getattr(driver.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")
    print(int(driver.cuMemPoolGetAttribute(driver.cuDeviceGetMemPool(0)[1], attribute)[1]))
"""
    assert run_python("-c", script, check=True).stdout.split() == ["0", "0"]


def test_an_impossible_size_is_a_memory_error_and_the_next_call_works(stream):
    with pytest.raises(MemoryError, match=str(1 << 42)):
        cudrv.empty(1 << 42, U8, stream=stream)
    assert cudrv.zeros(3, U8, stream=stream).numpy(stream=stream).tolist() == [0, 0, 0]


def test_an_exhausted_pool_releases_dropped_arrays_before_it_raises(device, stream, monkeypatch):
    other = device.create_stream()
    busy_operands = enqueue_long_work(other)
    # A pool with a size limit, so that the test does not exhaust a GPU that others may share.
    pool = memory.get_pool(busy_operands[0]._context)
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.device_id
    properties.maxSize = 256 << 20
    limited_pool = check(driver.cuMemPoolCreate(properties))
    attribute = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES
    check(driver.cuMemPoolSetAttribute(limited_pool, attribute, 0))
    monkeypatch.setattr(pool, "handle", limited_pool)

    cudrv.zeros(200 << 20, U8, stream=other)
    array = cudrv.zeros(200 << 20, U8, stream=stream)
    with pytest.raises(MemoryError, match=f"{200 << 20} bytes"):
        cudrv.zeros(200 << 20, U8, stream=stream)
    assert array[-3:].numpy(stream=stream).tolist() == [0, 0, 0]


def test_an_op_with_new_host_sizes_does_not_wait_for_the_stream(stream):
    x = cudrv.zeros((1000, 128), F32, stream=stream)
    cudrv.group_quantize(x, [1, 999], stream=stream)
    with block_stream(stream):
        q = cudrv.group_quantize(x, [17, 983], stream=stream)
    assert q.groups.sizes.numpy(stream=stream).tolist() == [17, 983]


@pytest.mark.parametrize("length", [4, 1 << 20])
def test_pinned_host_memory_is_taken_as_it_is_at_the_call(stream, length):
    buffer = LegacyPinnedMemoryResource().allocate(4 * length)
    host = np.ctypeslib.as_array((ctypes.c_float * length).from_address(int(buffer.handle)))
    target = cudrv.zeros(length, F32, stream=stream)
    busy_operands = enqueue_long_work(stream)
    host[:] = 1
    target.copy_from(host, stream=stream)
    host[:] = 2
    copy = cudrv.to_device(host, stream=stream)
    host[:] = 3
    assert_same_bits(target.numpy(stream=stream), np.full(length, 1, F32))
    assert_same_bits(copy.numpy(stream=stream), np.full(length, 2, F32))
    del busy_operands


@pytest.mark.parametrize("through_asarray", [False, True])
def test_a_pytorch_temporary_is_kept_until_the_op_has_read_it(torch, stream, through_asarray):
    source = torch.from_numpy(HOST).cuda()
    torch.full_like(source * 1, 7)
    gc.collect()
    cudrv.synchronize(stream)
    before = torch.cuda.memory_allocated()
    with block_stream(stream):
        out = cudrv.repeat_kv(
            cudrv.asarray(source * 1, stream=stream) if through_asarray else source * 1, 4, stream=stream
        )
        time.sleep(3 * lifetime.POLL_INTERVAL_S)
        torch.full_like(source, 7)
    wait_until(lambda: torch.cuda.memory_allocated() == before)
    assert_same_bits(out.numpy(stream=stream), EXPECTED)


def test_a_cupy_temporary_is_kept_until_the_op_has_read_it(cupy, stream):
    source = cupy.asarray(HOST)
    source.copy().fill(7)
    with block_stream(stream):
        temporary = source.copy()
        reference_to_temporary = weakref.ref(temporary)
        out = cudrv.repeat_kv(temporary, 4, stream=stream)
        del temporary
        time.sleep(3 * lifetime.POLL_INTERVAL_S)
        assert reference_to_temporary() is not None
    wait_until(lambda: reference_to_temporary() is None)
    assert_same_bits(out.numpy(stream=stream), EXPECTED)


def test_an_op_on_pytorch_s_current_stream_holds_no_more_than_pytorch_s_own(torch):
    source, current = torch.from_numpy(HOST).cuda(), torch.cuda.current_stream()
    cudrv.repeat_kv(source * 1, 4, stream=current)
    before = torch.cuda.memory_allocated()
    with block_stream(current):
        out = cudrv.repeat_kv(source * 1, 4, stream=current)
        assert torch.cuda.memory_allocated() <= before
    assert_same_bits(out.numpy(stream=current), EXPECTED)


def test_retained_temporaries_are_bounded(torch, stream, monkeypatch):
    limit_bytes = 8 * HOST.nbytes
    monkeypatch.setattr(foreign, "MAX_RETAINED_FRACTION", limit_bytes / torch.cuda.mem_get_info()[1])
    source = torch.from_numpy(HOST).cuda()
    busy_operands = enqueue_long_work(stream)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(100):
        out = cudrv.repeat_kv(source * 1, 4, stream=stream)
    assert torch.cuda.max_memory_allocated() - before <= limit_bytes + 2 * HOST.nbytes
    assert_same_bits(out.numpy(stream=stream), EXPECTED)
    del busy_operands


def test_cudrv_s_capture_keeps_a_tensor_even_on_pytorch_s_current_stream(torch):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        kv = torch.from_numpy(HOST).cuda()
        with cudrv.capture(side) as graph:
            out = cudrv.repeat_kv(kv, 4, stream=side)
        del kv
        overwriters = [torch.full(HOST.shape, 7.0, device="cuda") for _ in range(4)]
        graph.replay(stream=side)
    assert_same_bits(out.numpy(stream=side), EXPECTED)
    del overwriters


def test_pytorch_s_capture_reuses_its_own_tensors(torch):
    kv = torch.from_numpy(HOST).cuda()
    graph, addresses = torch.cuda.CUDAGraph(), set()
    with torch.cuda.graph(graph):
        for _ in range(32):
            out = cudrv.repeat_kv(kv, 4, out=kv.new_empty(EXPECTED.shape), stream=torch.cuda.current_stream())
            addresses.add(out.data_ptr())
    graph.replay()
    assert len(addresses) == 2
    assert_same_bits(out.cpu().numpy(), EXPECTED)


def test_memory_that_jax_still_reads_is_not_reused_and_is_bounded(jax, stream):
    @jax.jit
    def add_after_long_work(x, matrix):
        return x + jax.lax.fori_loop(0, 100, lambda _, values: jax.numpy.sin(values), matrix)[:512, :128]

    matrix = jax.numpy.zeros((8192, 8192))
    before = get_used_bytes(stream)
    for _ in range(2):  # the first call compiles
        result = add_after_long_work(jax.numpy.from_dlpack(cudrv.to_device(HOST, stream=stream)), matrix)
        overwriters = [cudrv.zeros(HOST.shape, F32, stream=stream) for _ in range(16)]
        assert_same_bits(np.asarray(result), HOST)
    del overwriters
    for _ in range(4 * memory.MAX_UNFENCED_COUNT):
        jax.numpy.from_dlpack(cudrv.zeros(HOST.shape, F32, stream=stream))
    assert get_pool_bytes(stream, "USED_MEM_CURRENT") - before <= 2 * memory.MAX_UNFENCED_COUNT * HOST.nbytes
