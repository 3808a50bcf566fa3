"""Every kind of stream and context, and invalid ones."""

import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F32
from cudrv.runtime.driver import check
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.streams import CACHED_STREAMS
from tests.helpers import assert_same_bits, block_stream, make_normal_array, make_random_weight, run_python

pytestmark = pytest.mark.gpu

PROLOGUE = """
import numpy as np, cudrv
from cuda.bindings import driver
device = cudrv.require_gpu(); device.set_current(); stream = device.create_stream()
x = cudrv.zeros((256, 128), np.float32, stream=stream)
"""


def test_threads_with_no_current_context_work_and_are_left_so(device):
    host, results = make_normal_array((300, 256)), {}

    def work(stream):
        q = cudrv.group_quantize(cudrv.to_device(host, stream=stream), [100, 200], stream=stream)
        results[stream] = q.numpy(stream=stream), int(driver.cuCtxGetCurrent()[1])

    threads = [threading.Thread(target=work, args=[device.create_stream()]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = reference.group_quantize(host, [100, 200])
    assert [(q.same_bits(expected), context) for q, context in results.values()] == [(True, 0)] * 4


@pytest.mark.parametrize("has_own_context", [False, True])
def test_a_repeated_call_runs_in_the_context_of_its_stream(device, stream, has_own_context):
    x = cudrv.zeros((300, 256), BF16, stream=stream)
    q = cudrv.group_quantize(x, columnwise=True, stream=stream)
    repeat = functools.partial(cudrv.group_quantize, x, columnwise=True, out=q, stream=stream)
    repeat()
    x.copy_from(host := make_normal_array(x.shape), stream=stream)

    def work():
        context = check(driver.cuCtxCreate(None, 0, device.device_id)) if has_own_context else 0
        repeat()
        assert int(driver.cuCtxGetCurrent()[1]) == int(context)
        if has_own_context:
            check(driver.cuCtxDestroy(context))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert q.numpy(stream=stream).same_bits(reference.group_quantize(host, columnwise=True))


def test_every_kind_of_stream(stream):
    class Protocol:
        def __cuda_stream__(self):
            return 0, int(stream.handle)

    for kind in (Protocol(), stream.handle, int(stream.handle), 0, 1, 2):
        q = cudrv.group_quantize(cudrv.to_device(make_normal_array((5, 32)), stream=kind), stream=kind)
        assert q.numpy(stream=kind).same_bits(reference.group_quantize(make_normal_array((5, 32))))


def test_an_invalid_stream_is_named(device, stream):
    x, closed = cudrv.zeros((1, 1, 4, 8), F32, stream=stream), device.create_stream()
    closed.close()
    for invalid in (3, 7, 4096, 1 << 62, driver.CUstream(3), x.ptr, closed):
        with pytest.raises((ValueError, RuntimeError), match=r"not a CUDA stream|closed"):
            cudrv.repeat_kv(x, 2, stream=invalid)
    for invalid in (-1, 1 << 64, True, None, x):
        with pytest.raises(TypeError, match="stream is"):
            cudrv.repeat_kv(x, 2, stream=invalid)


def test_a_raw_stream_may_be_destroyed_before_its_arrays_and_constants():
    script = """
handles = [driver.cuStreamCreate(1)[1] for _ in range(4)]
results = [cudrv.group_quantize(x, [100, 156], stream=int(handle)) for handle in handles]
capsules = [q.rowwise.__dlpack__(stream=int(handle)) for q, handle in zip(results, handles)]
for handle in handles:
    driver.cuStreamDestroy(handle)
results[0].rowwise.__dlpack__(stream=int(stream.handle))
del results, capsules
for size in range(1, 100):
    q = cudrv.group_quantize(x, [size, 256 - size], stream=stream)
cudrv.empty_cache()
print(q.groups.sizes.numpy(stream=stream))
"""
    result = run_python("-c", PROLOGUE + script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[ 99 157]\n", "")


def test_a_forked_child_is_told_the_cause():
    script = """
import os
with cudrv.capture(stream) as graph:
    q = cudrv.group_quantize(x, stream=stream)
graph.replay(stream=stream)
repeat = lambda: cudrv.group_quantize(x, out=q, stream=stream)
repeat(), repeat()
if os.fork() == 0:
    for call in (repeat, lambda: graph.replay(stream=stream), x.__dlpack__, cudrv.empty_cache, cudrv.require_gpu):
        try:
            call()
        except cudrv.GpuUnavailableError as error:
            print("forked" in str(error), flush=True)
    os._exit(0)
os.wait()
print(x.numpy(stream=stream).sum())
"""
    result = run_python("-c", PROLOGUE + script)
    assert (result.returncode, result.stdout.split()) == (0, ["True"] * 5 + ["0.0"]), result.stderr


def test_dropped_streams_leave_no_state(device, stream):
    table, ids = cudrv.zeros((10, 64), F32, stream=stream), cudrv.to_device([[1]], stream=stream)

    def count_objects_after(stream_count):
        for _ in range(stream_count):
            cudrv.embed(ids, table, stream=device.create_stream())
        cudrv.empty_cache()
        gc.collect()
        return sum(str(type(item).__module__).startswith("cudrv.") for item in gc.get_objects())

    # Timelines are pruned in batches, so the count varies by one batch of a timeline and its fence.
    baseline = count_objects_after(3 * CACHED_STREAMS)
    assert count_objects_after(12 * CACHED_STREAMS) - baseline <= 2 * CACHED_STREAMS + 100
    assert len(StreamScope(stream).context.status_words.pages) <= 4


def create_green_stream(use_remainder):
    """A stream on 120 SMs, or on those that are left, which may have no GPC large enough for a cluster of 8."""
    whole = check(driver.cuDeviceGetDevResource(0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    _, (partition,), _, remainder = driver.cuDevSmResourceSplitByCount(1, whole, 0, whole.sm.smCount // 8 * 8 - 8)
    description = check(driver.cuDevResourceGenerateDesc([remainder if use_remainder else partition], 1))
    green_context = check(driver.cuGreenCtxCreate(description, 0, 1))
    return check(driver.cuGreenCtxStreamCreate(green_context, 1, 0))


@pytest.mark.parametrize("use_remainder", [False, True])
@pytest.mark.parametrize("token_count", [1, 20, 100])
def test_the_projection_runs_on_a_green_context(device, use_remainder, token_count):
    green = create_green_stream(use_remainder)
    host_weight, attn = make_random_weight("q8_0", (256, 4096)), make_normal_array((32, token_count, 128))
    weight = cudrv.QuantizedWeight.from_blocks(host_weight.blocks, "q8_0", host_weight.shape, stream=green)
    actual = cudrv.project_heads(cudrv.to_device(attn, stream=green), weight, stream=green).numpy(stream=green)
    expected = reference.project_heads(attn.astype(F32), host_weight)
    assert np.linalg.norm(actual.astype(F32) - expected) <= 4e-3 * np.linalg.norm(expected)


def test_a_green_context_s_result_is_ordered_on_pytorch_s_default_stream(torch):
    green = create_green_stream(use_remainder=True)
    kv = torch.ones(1, 2, 8, 128, device="cuda")
    torch.from_dlpack(cudrv.repeat_kv(kv * 0, 8, stream=green)).sum().item()  # loads the kernels
    with block_stream(green):
        total = torch.from_dlpack(cudrv.repeat_kv(kv * 1, 8, stream=green)).sum()
    assert total.item() == 8192

    cudrv.synchronize(green)
    with block_stream(torch.cuda.current_stream()):
        exported = torch.from_dlpack(cudrv.to_device(np.ones(8192, F32), stream=green))
        total = exported.sum()
        del exported
        overwriters = [cudrv.zeros(8192, F32, stream=green) for _ in range(8)]
    assert total.item() == 8192
    assert_same_bits(overwriters[0].numpy(stream=green), np.zeros(8192, F32))


def test_arrays_may_outlive_their_green_context():
    script = """
whole = driver.cuDeviceGetDevResource(0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)[1]
partition = driver.cuDevSmResourceSplitByCount(1, whole, 0, 16)[1]
for _ in range(3):
    green_context = driver.cuGreenCtxCreate(driver.cuDevResourceGenerateDesc(partition, 1)[1], 0, 1)[1]
    green = driver.cuGreenCtxStreamCreate(green_context, 1, 0)[1]
    q = cudrv.group_quantize(x, [6, 250], stream=green)
    cudrv.synchronize(green)
    driver.cuStreamDestroy(green)
    driver.cuGreenCtxDestroy(green_context)
    print(q.groups.sizes.numpy(stream=stream))
    del q
    cudrv.empty_cache()
"""
    result = run_python("-c", PROLOGUE + script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[  6 250]\n" * 3, "")
