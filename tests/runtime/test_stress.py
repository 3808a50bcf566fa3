"""Threads that mix every way of using the runtime, on busy streams."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import F32
from tests.helpers import assert_same_bits, get_resident_bytes, get_used_bytes, make_normal_array, wait_until

pytestmark = pytest.mark.gpu

THREAD_COUNT = 8
SHAPE = 1, 2, 64, 128
TABLE = make_normal_array((100, 128), F32)
# PyTorch itself allows one capture at a time in a process.
TORCH_CAPTURE_LOCK = threading.Lock()


class Worker:
    """Each action returns a result and its expected value. Results are checked late, so that the stream stays busy."""

    def __init__(self, torch, device, table, seed):
        self.torch, self.device, self.table = torch, device, table
        self.rng = np.random.default_rng(seed)
        self.stream = device.create_stream()
        self.torch_stream = torch.cuda.Stream()
        self.pinned = torch.empty(SHAPE).pin_memory()

    def make_input(self):
        host = self.rng.standard_normal(SHAPE, F32)
        return host, reference.repeat_kv(host, 4)

    def call_eagerly(self):
        ids = self.rng.integers(0, len(TABLE), (2, 8))
        return cudrv.embed(cudrv.to_device(ids, stream=self.stream), self.table, stream=self.stream), TABLE[ids]

    def upload_pinned(self):
        host, expected = self.make_input()
        self.pinned.numpy()[:] = host
        kv = cudrv.to_device(self.pinned, stream=self.stream)
        self.pinned.fill_(np.nan)
        return cudrv.repeat_kv(kv, 4, stream=self.stream), expected

    def pass_temporary(self):
        host, expected = self.make_input()
        out = cudrv.repeat_kv(self.torch.from_numpy(host).cuda(), 4, stream=self.stream)
        self.torch.full(SHAPE, np.nan, device="cuda")
        return out, expected

    def export_result(self):
        out, expected = self.upload_pinned()
        return self.torch.from_dlpack(out).clone(), expected

    def capture_and_replay(self):
        host, expected = self.make_input()
        kv = cudrv.to_device(host, stream=self.stream)
        with cudrv.capture(self.stream) as graph:
            cudrv.embed(cudrv.zeros((1, 4), np.int32, stream=self.stream), self.table, stream=self.stream)
            out = cudrv.repeat_kv(kv, 4, stream=self.stream)
        graph.replay(stream=self.stream)
        return out, expected

    def capture_in_pytorch(self):
        host, expected = self.make_input()
        kv = self.torch.from_numpy(host).cuda()
        # Not torch.cuda.graph, whose device synchronization would invalidate the other threads' captures.
        with TORCH_CAPTURE_LOCK:
            graph = self.torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            repeated = cudrv.repeat_kv(kv * 1, 4, stream=self.torch_stream)
            out = self.torch.from_dlpack(repeated).clone()
            graph.capture_end()
            graph.replay()
            result = out.clone()
            self.torch_stream.synchronize()
            del graph, out
        return result, expected

    def replace_stream(self):
        previous, self.stream = self.stream, self.device.create_stream()
        self.stream.wait(previous)
        return self.call_eagerly()

    def run(self, batch_count):
        self.device.set_current()
        actions = [self.call_eagerly, self.upload_pinned, self.pass_temporary, self.export_result]
        actions += [self.capture_and_replay, self.capture_in_pytorch, self.replace_stream]
        with self.torch.cuda.stream(self.torch_stream):
            for _ in range(batch_count):
                with self.torch.cuda.stream(self.torch.cuda.ExternalStream(int(self.stream.handle))):
                    self.torch.cuda._sleep(20_000_000)
                self.torch.cuda._sleep(int(self.rng.integers(20_000_000)))
                results = [actions[index]() for index in self.rng.integers(len(actions), size=10)]
                for result, expected in results:
                    is_array = isinstance(result, cudrv.DeviceArray)
                    assert_same_bits(result.numpy(stream=self.stream) if is_array else result.cpu().numpy(), expected)
                if self.rng.random() < 0.05:
                    cudrv.empty_cache()


def test_8_threads_give_right_bits_valid_captures_and_flat_memory(torch, device, stream):
    table = cudrv.to_device(TABLE, stream=stream)
    cudrv.synchronize(stream)
    workers = [Worker(torch, device, table, seed) for seed in range(THREAD_COUNT)]

    def run_workers(batch_count):
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            list(pool.map(lambda worker: worker.run(batch_count), workers))
        torch.cuda.synchronize()
        gc.collect()

    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        used_bytes = get_used_bytes(stream)
        run_workers(40)  # fills the caches, which are bounded
        wait_until(lambda: get_used_bytes(stream) <= used_bytes)
        tensor_bytes, resident_bytes = torch.cuda.memory_allocated(), get_resident_bytes()
        run_workers(40)
    finally:
        sys.setswitchinterval(switch_interval)
    wait_until(lambda: get_used_bytes(stream) <= used_bytes)
    assert torch.cuda.memory_allocated() <= tensor_bytes
    assert get_resident_bytes() - resident_bytes <= 32 << 20
