"""Graph capture, and the status words of streams and graphs."""

import contextlib
import gc
import itertools
import sys
import threading
import weakref

import numpy as np
import pytest
from cuda.bindings import driver

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F16
from cudrv.runtime.driver import get_current_context, is_capturing
from tests.helpers import assert_same_bits, get_used_bytes, make_normal_array, run_python, wait_until

pytestmark = pytest.mark.gpu

HOST, SIZES = make_normal_array((300, 256)), [100, 0, 200]
EXPECTED = reference.group_dequantize(reference.group_quantize(HOST, SIZES))


def round_trip(x, stream):
    return cudrv.group_dequantize(cudrv.group_quantize(x, SIZES, dbias=True, stream=stream), stream=stream)


def overwrite_free_memory(stream):
    gc.collect()
    cudrv.synchronize(stream)
    return [cudrv.to_device(np.full(size, 0xFF, np.uint8), stream=stream) for size in [12, 1 << 12, 1 << 17] * 8]


def assert_memory_returns(stream, before):
    """The driver reports a graph's end from a thread of its own."""
    wait_until(lambda: get_used_bytes(stream) <= before)


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_graph_keeps_its_memory_and_then_gives_it_back(device, stream, mode):
    before = get_used_bytes(stream)
    x, unrelated = cudrv.to_device(HOST, stream=stream), cudrv.zeros(9, BF16, stream=stream)
    with cudrv.capture(stream, mode=mode) as graph:
        y = round_trip(x, stream)
        del x, unrelated
    others = overwrite_free_memory(stream)
    graph.replay(stream=stream)
    assert_same_bits(y.numpy(stream=stream), EXPECTED)
    assert all((other.numpy(stream=stream) == 0xFF).all() for other in others)
    del graph, y, others
    assert_memory_returns(stream, before)


def test_another_library_s_graph_does_the_same(device, stream):
    before = get_used_bytes(stream)
    x = cudrv.to_device(HOST, stream=stream)
    builder = stream.create_graph_builder().begin_building("global")
    y = round_trip(x, builder)
    graph = builder.end_building().complete()
    builder.close()
    del x
    others = overwrite_free_memory(stream)
    graph.launch(stream)
    assert_same_bits(y.numpy(stream=stream), EXPECTED)
    del graph, y, others
    assert_memory_returns(stream, before)


def test_a_cold_process_can_begin_inside_a_global_capture(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDRV_CACHE_DIR", str(tmp_path))
    script = """
import numpy as np, cudrv
device = cudrv.require_gpu(); device.set_current(); stream = device.create_stream()
builder = stream.create_graph_builder().begin_building("global")
q = cudrv.group_quantize(cudrv.to_device(np.ones((200, 128), np.float16), stream=stream), [50, 150], stream=stream)
graph = builder.end_building().complete()
graph.launch(stream)
print(q.rowwise.numpy(stream=stream).astype(float).sum() / 448)
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{200 * 128.0}\n", "")


def test_a_context_that_cuda_core_never_made_current_will_do():
    script = """
import numpy as np, cudrv
from cuda.bindings import driver
driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
stream = driver.cuStreamCreate(1)[1]
with cudrv.capture(stream) as graph:
    repeated = cudrv.repeat_kv(cudrv.to_device(np.ones((1, 1, 1, 8), np.float32), stream=stream), 3, stream=stream)
graph.replay(stream=stream)
print(repeated.numpy(stream=stream).sum())
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "24.0\n", "")


def test_copies_and_clears_are_replayed(stream):
    target, source = cudrv.zeros(2, F16, stream=stream), np.array([1, 2], F16)
    with cudrv.capture(stream) as graph:
        target.copy_from(source, stream=stream)
        cleared = cudrv.zeros(2, F16, stream=stream)
    source[:] = 9
    cleared.copy_from(source, stream=stream)
    assert target.numpy(stream=stream).tolist() == [0, 0]
    graph.replay(stream=stream)
    assert (target.numpy(stream=stream).tolist(), cleared.numpy(stream=stream).tolist()) == ([1, 2], [0, 0])


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_graph_may_be_dropped_during_the_next_capture(stream, mode):
    x = cudrv.to_device(HOST, stream=stream)
    for _ in range(3):
        with cudrv.capture(stream, mode=mode) as graph:
            y = round_trip(x, stream)
        graph.replay(stream=stream)
        assert_same_bits(y.numpy(stream=stream), EXPECTED)


def test_fork_and_join(device, stream):
    side, x = device.create_stream(), cudrv.to_device(HOST, stream=stream)
    with cudrv.capture(stream) as graph:
        side.wait(stream)
        results = [round_trip(x, stream), round_trip(x, side)]
        stream.wait(side)
    graph.replay(stream=stream)
    for y in results:
        assert_same_bits(y.numpy(stream=stream), EXPECTED)


def test_a_failed_capture_leaves_the_stream_usable(stream):
    x = cudrv.to_device(HOST, stream=stream)
    with pytest.raises(ValueError, match="stream is capturing"), cudrv.capture(stream) as graph:
        round_trip(x, stream).numpy(stream=stream)
    with pytest.raises(ValueError, match="cannot be replayed"):
        graph.replay(stream=stream)
    for _ in range(200):
        with pytest.raises(cudrv.DriverError, match="INVALIDATED"), cudrv.capture(stream):
            driver.cuStreamSynchronize(stream.handle)
    assert_same_bits(round_trip(x, stream).numpy(stream=stream), EXPECTED)


def test_a_repeated_replay_is_refused_inside_a_capture_and_after_close(stream):
    x = cudrv.to_device(HOST, stream=stream)
    with cudrv.capture(stream) as graph:
        y = round_trip(x, stream)
    graph.replay(stream=stream)
    with cudrv.capture(stream), pytest.raises(ValueError, match="stream is capturing"):
        graph.replay(stream=stream)
    for _ in range(2):
        graph.replay(stream=stream)
    assert_same_bits(y.numpy(stream=stream), EXPECTED)
    graph.close()
    with pytest.raises(ValueError, match="cannot be replayed"):
        graph.replay(stream=stream)


def test_the_legacy_stream_is_refused(device):
    with pytest.raises(ValueError, match="legacy default stream"), cudrv.capture(0):
        pass


@pytest.fixture
def quantize_invalid_sizes(stream):
    x, sizes = cudrv.to_device(HOST, stream=stream), cudrv.to_device(np.array([-7, 1]), stream=stream)
    return lambda: cudrv.group_quantize(x, sizes, stream=stream)


def test_a_fault_is_raised_once_by_a_later_op_on_its_own_stream(device, stream, quantize_invalid_sizes):
    x, other = cudrv.to_device(HOST, stream=stream), device.create_stream()
    quantize_invalid_sizes()
    stream.sync()
    assert_same_bits(round_trip(x, other).numpy(stream=other), EXPECTED)
    with cudrv.capture(stream):
        round_trip(x, stream)
    with pytest.raises(cudrv.InvalidInputError, match="found -7"):
        round_trip(x, stream)
    assert_same_bits(round_trip(x, stream).numpy(stream=stream), EXPECTED)


def test_a_graph_s_fault_is_raised_where_it_was_replayed(device, stream, quantize_invalid_sizes):
    other = device.create_stream()
    with cudrv.capture(stream) as graph:
        quantize_invalid_sizes()
    stream.sync()
    graph.replay(stream=other)
    other.sync()
    cudrv.synchronize(stream)
    with pytest.raises(cudrv.InvalidInputError, match="found -7"):
        graph.replay(stream=other)
    graph.replay(stream=other)
    graph.close()
    with pytest.raises(cudrv.InvalidInputError, match="found -7"):
        cudrv.synchronize(other)


@pytest.mark.parametrize("raised_by", ["synchronize", "op"])
def test_a_fault_in_another_library_s_graph_is_raised_once(stream, quantize_invalid_sizes, raised_by):
    x = cudrv.to_device(HOST, stream=stream)
    builder = stream.create_graph_builder().begin_building()
    quantize_invalid_sizes()
    builder.end_building().complete().launch(stream)
    stream.sync()
    with pytest.raises(cudrv.InvalidInputError, match="-7"):
        cudrv.synchronize(stream) if raised_by == "synchronize" else round_trip(x, stream)
    assert_same_bits(round_trip(x, stream).numpy(stream=stream), EXPECTED)


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_no_call_on_another_thread_invalidates_a_capture(device, stream, mode):
    other, x = device.create_stream(), cudrv.to_device(HOST, stream=stream)
    # Used on the stream that will capture, exported to it, and exported to a stream that is then destroyed.
    doomed_arrays = [round_trip(x, stream), round_trip(x, stream).__dlpack__(stream=int(stream.handle))]
    raw_handle = driver.cuStreamCreate(1)[1]
    doomed_arrays.append(round_trip(x, stream).__dlpack__(stream=int(raw_handle)))
    driver.cuStreamDestroy(raw_handle)
    cudrv.synchronize(stream)
    results = []

    def use_other_stream():
        doomed_arrays.clear()
        results.append(round_trip(cudrv.to_device(HOST, stream=other), other).numpy(stream=other))
        cudrv.empty_cache()
        results.append(round_trip(x, other).numpy(stream=other))

    with cudrv.capture(stream, mode=mode) as graph:
        thread = threading.Thread(target=use_other_stream)
        thread.start()
        thread.join()
        y = round_trip(x, stream)
    graph.replay(stream=stream)
    assert len(results) == 2
    for result in [*results, y.numpy(stream=stream)]:
        assert_same_bits(result, EXPECTED)


@contextlib.contextmanager
def interrupt_at_event(event_index):
    """Raises KeyboardInterrupt where Python checks for signals: on entry to a function, or after a C call."""
    remaining = [event_index]

    def profile(frame, event, argument):
        # A `with` statement calls a lock's `__enter__` before its protected block, where no code can recover.
        if event == "c_return" and argument.__name__ == "__enter__":
            return
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("cudrv."):
            remaining[0] -= 1
            if remaining[0] < 0:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_an_interrupt_at_any_point_leaves_the_stream_usable(stream):
    kv = cudrv.to_device(HOST.reshape(1, 1, 300, 256), stream=stream)
    expected = reference.repeat_kv(HOST.reshape(kv.shape), 2)
    context = get_current_context()
    cudrv.repeat_kv(kv, 2, stream=stream)
    for event_index in itertools.count():
        try:
            with interrupt_at_event(event_index):
                with cudrv.capture(stream) as graph:
                    out = cudrv.repeat_kv(kv, 2, stream=stream)
                graph.replay(stream=stream)
                cudrv.repeat_kv(kv, 2, stream=stream)
            break
        except KeyboardInterrupt:
            assert event_index < 5000, "each interrupted call makes the next one longer"
            # Here the traceback still holds every frame, as it does in an interactive session.
            assert not is_capturing(stream.handle), event_index
            assert get_current_context() == context
            assert_same_bits(cudrv.repeat_kv(kv, 2, stream=stream).numpy(stream=stream), expected)
    assert event_index > 100
    assert_same_bits(out.numpy(stream=stream), expected)
    # A leaked graph would retain its operand.
    allocation = weakref.ref(kv.owner)
    del kv, graph
    gc.collect()
    wait_until(lambda: allocation() is None)
