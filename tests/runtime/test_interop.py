"""DLPack and the CUDA array interface, in both directions."""

import ctypes
import dataclasses
import types

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, E4M3, E5M2, F16, F32
from cudrv.runtime import dlpack
from tests.helpers import assert_same_bits, enqueue_long_work, make_normal_array, to_bits

pytestmark = pytest.mark.gpu

HOST = make_normal_array((200, 128), F16)


class DLPackProducer:
    """Another library's array, as far as cudrv can tell. Notes the streams that it is asked to order."""

    def __init__(self, array, versioned=True):
        self.array, self.versioned, self.streams = array, versioned, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, max_version=max_version if self.versioned else None)


class NullProducer(DLPackProducer):
    """Its DLTensor has a null `data`, which is the first field."""

    def __dlpack__(self, *, stream=None, max_version=None):
        capsule = self.array.__dlpack__(stream=stream)
        ctypes.c_void_p.from_address(dlpack._get_capsule_pointer(capsule, b"dltensor")).value = None
        return capsule


def make_interface(array, readonly=False):
    fields = {"version": 3, "shape": array.shape, "typestr": array.dtype.str, "data": (array.ptr, readonly)}
    return types.SimpleNamespace(__cuda_array_interface__=fields, array=array)


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16, F32, E4M3, E5M2, np.dtype(np.int32)], ids=str)
def test_dlpack_round_trip_is_a_view(stream, dtype, versioned):
    host = make_normal_array((6, 8), dtype)
    array = cudrv.to_device(host, stream=stream)[1:, 2:6]
    back = cudrv.asarray(DLPackProducer(array, versioned), stream=stream)
    assert (back.ptr, back.spec) == (array.ptr, array.spec)
    del array
    assert_same_bits(back.numpy(stream=stream), host[1:, 2:6])


def test_the_producer_orders_our_stream_except_under_capture(stream):
    x = DLPackProducer(cudrv.to_device(HOST, stream=stream))
    cudrv.group_quantize(x, stream=stream)
    with cudrv.capture(stream, mode="global") as graph:
        q = cudrv.group_quantize(x, stream=stream)
    assert x.streams == [int(stream.handle), -1]
    del x
    graph.replay(stream=stream)
    assert q.numpy(stream=stream).same_bits(reference.group_quantize(HOST))


@pytest.mark.parametrize("replayed", [False, True])
def test_an_export_orders_the_consumer_after_the_producer(device, stream, replayed):
    x, consumer = cudrv.to_device(HOST, stream=stream), device.create_stream()
    with cudrv.capture(stream) as graph:
        q = cudrv.group_quantize(x, stream=stream)
    busy = enqueue_long_work(stream)
    if replayed:
        graph.replay(stream=stream)
    else:
        q = cudrv.group_quantize(x, stream=stream)
    codes = cudrv.asarray(DLPackProducer(q.rowwise), stream=consumer).numpy(stream=consumer)
    assert_same_bits(codes, reference.group_quantize(HOST).rowwise)
    del busy


def test_the_cuda_array_interface(stream):
    x, sizes = cudrv.to_device(HOST, stream=stream), cudrv.to_device(np.array([50, 150]), stream=stream)
    q = cudrv.group_quantize(make_interface(x), make_interface(sizes), stream=stream)
    assert q.numpy(stream=stream).same_bits(reference.group_quantize(HOST, reference.DeviceSizes([50, 150])))
    with pytest.raises(ValueError, match="out is read-only"):
        cudrv.group_dequantize(q, dtype=F16, out=make_interface(x, readonly=True), stream=stream)


def test_repeated_calls_tell_views_of_one_address_apart(torch):
    host, stream = HOST[:8, :8].reshape(1, 1, 8, 8), torch.cuda.current_stream()
    whole, out = torch.from_numpy(host.copy()).cuda(), torch.zeros(1, 2, 4, 8, device="cuda").half()
    for rows in [np.s_[:4], np.s_[::2], np.s_[4:]] * 3:
        cudrv.repeat_kv(whole[:, :, rows], 2, out=out.zero_(), stream=stream)
        assert_same_bits(out.cpu().numpy(), reference.repeat_kv(host[:, :, rows], 2))
    for error, message, kv in [
        (TypeError, "out.dtype is float16", whole[:, :, :4].view(torch.bfloat16)),
        (ValueError, "out has shape", whole[:, :, :3]),
        (TypeError, "kv is a Tensor that is not on a GPU", whole[:, :, :4].cpu()),
    ]:
        with pytest.raises(error, match=message):
            cudrv.repeat_kv(kv, 2, out=out, stream=stream)


def test_a_repeated_call_still_waits_for_pytorch_s_current_stream(torch):
    op_stream, producer_stream = torch.cuda.Stream(), torch.cuda.Stream()
    kv, out = torch.zeros(2, 1, 1, 4, 8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(op_stream):
        cudrv.repeat_kv(kv, 1, out=out, stream=op_stream)
    with torch.cuda.stream(producer_stream):
        busy = enqueue_long_work(producer_stream)
        cudrv.repeat_kv(kv.fill_(3), 1, out=out, stream=op_stream)
    torch.cuda.synchronize()
    assert out.flatten().tolist() == [3] * 32
    del busy


def test_pytorch(torch):
    stream = torch.cuda.Stream()
    weight = torch.nn.Parameter(torch.from_numpy(HOST).cuda().bfloat16())
    host = weight.detach().view(torch.int16).cpu().numpy().view(BF16)
    expected = reference.group_quantize(host, reference.DeviceSizes([50, 150]))

    q = cudrv.group_quantize(weight, torch.tensor([50, 150], device="cuda"), stream=stream)
    codes = torch.from_dlpack(q.rowwise)
    assert (codes.dtype, codes.data_ptr()) == (torch.float8_e4m3fn, q.rowwise.ptr)
    assert_same_bits(codes.view(torch.uint8).cpu().numpy(), to_bits(expected.rowwise))

    y = torch.full_like(weight, torch.nan)
    cudrv.group_dequantize(dataclasses.replace(q, rowwise=codes.clone()), out=y, stream=stream)
    stream.synchronize()
    assert_same_bits(y.view(torch.int16).cpu().numpy().view(BF16), reference.group_dequantize(expected))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        current = torch.cuda.current_stream()
        y = cudrv.group_dequantize(
            cudrv.group_quantize(weight, torch.tensor([50, 150]), stream=current), stream=current
        )
    graph.replay()
    assert_same_bits(y.numpy(stream=torch.cuda.current_stream()), reference.group_dequantize(expected))
    with pytest.raises(TypeError, match="x is a Tensor that is not on a GPU"):
        cudrv.group_quantize(torch.zeros(4, 16).pin_memory(), stream=stream)


def test_pytorch_streams_are_ordered_both_ways(torch):
    producer, op_stream, consumer = (torch.cuda.Stream() for _ in range(3))
    kv = torch.zeros(1, 2, 64, 64, device="cuda")
    for value in (1, 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(50_000_000)
            repeated = cudrv.repeat_kv(kv.fill_(value), 4, stream=op_stream)
        with torch.cuda.stream(consumer):
            assert (torch.from_dlpack(repeated) == value).all()


@pytest.mark.parametrize("dtype", [BF16, E4M3, E5M2], ids=str)
def test_jax(stream, dtype, jax):
    host = make_normal_array((200, 128), dtype)
    jax_array = jax.device_put(host)
    view = cudrv.asarray(jax_array, stream=stream)
    assert view.ptr == jax_array.unsafe_buffer_pointer()
    assert_same_bits(view.numpy(stream=stream), host)

    x, busy = jax.device_put(HOST.astype(BF16)), enqueue_long_work(stream)
    q = cudrv.group_quantize(x, dtype=E4M3 if dtype == BF16 else dtype, stream=stream)
    result = cudrv.group_dequantize(q, stream=stream) if dtype == BF16 else q.rowwise
    back = jax.numpy.from_dlpack(result)
    assert back.unsafe_buffer_pointer() == result.ptr
    assert_same_bits(np.asarray(back), result.numpy(stream=stream))
    with pytest.raises(ValueError, match="out is read-only"):
        cudrv.group_dequantize(q, out=x, stream=stream)
    del busy


def test_cupy_shares_bfloat16_and_orders_its_streams(stream, cupy):
    host = make_normal_array((1, 2, 64, 64))
    with cupy.cuda.Stream(non_blocking=True):
        kv, busy = cupy.asarray(host), enqueue_long_work(stream)
        assert cudrv.asarray(kv, stream=stream).ptr == kv.data.ptr
        repeated = cudrv.repeat_kv(kv, 4, stream=stream)
        back = cupy.from_dlpack(repeated)
        assert back.data.ptr == repeated.ptr
        assert_same_bits(back.get(), reference.repeat_kv(host, 4))
    del busy


def test_cupy(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        q = cudrv.group_quantize(cupy.asarray(HOST), stream=stream)
        y = cupy.from_dlpack(cudrv.group_dequantize(q, dtype=F16, stream=stream)).get()
    assert_same_bits(y, reference.group_dequantize(reference.group_quantize(HOST), dtype=F16))


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_cupy_s_reversed_views_are_read_as_it_means_them(cupy, stream, dtype):
    host = make_normal_array((2, 2, 4, 8), dtype)
    out = cudrv.repeat_kv(cupy.asarray(host)[::-1, :, ::-1], 4, stream=stream)
    assert_same_bits(out.numpy(stream=stream), reference.repeat_kv(host[::-1, :, ::-1], 4))


def test_impossible_strides_and_null_pointers_are_refused(stream):
    array = cudrv.zeros((1, 1, 4, 8), F32, stream=stream)
    strided = make_interface(array)
    strided.__cuda_array_interface__["strides"] = (0, 0, 1 << 50, 4)
    with pytest.raises(ValueError, match=r"kv has shape .* more than the address space"):
        cudrv.repeat_kv(strided, 1, stream=stream)
    with pytest.raises(TypeError, match=r"kv is a .*null"):
        cudrv.repeat_kv(NullProducer(array), 1, stream=stream)


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_a_jax_array_is_captured_and_kept(jax, stream, mode):
    host = make_normal_array((1, 2, 4, 8), F32)
    kv = jax.device_put(host).block_until_ready()
    with cudrv.capture(stream, mode=mode) as graph:
        out = cudrv.repeat_kv(kv, 4, stream=stream)
    del kv
    overwriter = jax.device_put(host + 1).block_until_ready()
    graph.replay(stream=stream)
    assert_same_bits(out.numpy(stream=stream), reference.repeat_kv(host, 4))
    del overwriter
