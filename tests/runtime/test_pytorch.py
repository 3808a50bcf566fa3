"""What PyTorch adds to DLPack: lazy and wrapped tensors, autograd, its streams and types, and its compiler."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, E5M2, F16, F32
from cudrv.runtime.streams import PER_THREAD_STREAM
from tests.helpers import assert_same_bits, make_normal_array

pytestmark = pytest.mark.gpu


@pytest.fixture
def current(torch):
    return torch.cuda.current_stream()


def test_a_lazily_negated_tensor_is_refused_even_in_a_repeated_call(torch, current):
    kv, out = torch.ones(2, 1, 1, 4, 8, device="cuda")
    for _ in range(2):
        cudrv.repeat_kv(kv, 1, out=out, stream=current)
    with pytest.raises(TypeError, match=r"kv .*resolve_neg"):
        cudrv.repeat_kv(kv._neg_view(), 1, out=out, stream=current)
    with pytest.raises(TypeError, match=r"array .*resolve_conj"):
        cudrv.asarray(torch.ones(2, dtype=torch.complex64, device="cuda").conj(), stream=current)


def test_a_tensor_without_data_of_its_own_is_refused(torch, current):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    x, sizes = torch.ones(512, 128, device="cuda"), torch.tensor([0, 100, 412], device="cuda")
    freed = sizes.clone()[1:]
    freed.untyped_storage().resize_(0)
    zero_tensor = torch._efficientzerotensor(2, dtype=torch.int64, device="cuda")
    for invalid in (AsyncCollectiveTensor(sizes), freed, zero_tensor, sizes.to_sparse()):
        with pytest.raises(TypeError, match=r"group_sizes .* no dense data"):
            cudrv.group_quantize(x, invalid, stream=current)


def test_writing_a_tensor_advances_its_version(torch, current):
    kv, out = torch.ones(1, 1, 1, 8, device="cuda"), torch.empty(1, 2, 1, 8, device="cuda")
    ids, view = torch.zeros(1, 2, dtype=torch.int64, device="cuda"), cudrv.asarray(out, stream=current)
    grad = torch.ones(1, 2, 8, device="cuda")
    writes = [
        lambda: cudrv.repeat_kv(kv, 2, out=out, stream=current),
        lambda: cudrv.repeat_kv(kv, 2, out=view, stream=current),
        lambda: view.copy_from(np.ones(out.shape, F32), stream=current),
        lambda: cudrv.embed_backward(grad, ids, out.view(2, 8), stream=current),
    ]
    for write in writes * 3:
        before = out._version
        write()
        assert (out._version, kv._version) == (before + 1, 0)
    with torch.inference_mode():
        assert cudrv.repeat_kv(kv, 2, out=torch.empty_like(out), stream=current).sum() == 16


def test_a_changed_tensor_option_is_read_again(torch, current):
    x, epsilon = torch.zeros(128, 128, device="cuda"), torch.tensor(0.0)
    q = cudrv.group_quantize(x, epsilon=epsilon, stream=current)
    for value in (448, 896, 448):
        cudrv.group_quantize(x, epsilon=epsilon.fill_(value), out=q, stream=current)
        assert q.rowwise_scale_inv.numpy(stream=current)[0] == value / 448
    with pytest.raises(TypeError, match="epsilon is a Tensor on the GPU"):
        cudrv.group_quantize(x, epsilon=epsilon.cuda(), stream=current)


def test_options_take_pytorch_s_types(torch, current):
    x = cudrv.zeros((4, 16), torch.bfloat16, stream=current)
    q = cudrv.group_quantize(x, dtype=torch.float8_e5m2, stream=current)
    y = cudrv.group_dequantize(q, dtype=torch.float16, stream=current)
    assert (x.dtype, q.rowwise.dtype, y.dtype, y.view(torch.float32).dtype) == (BF16, E5M2, F16, F32)
    with pytest.raises(TypeError, match="dtype is float64"):
        cudrv.group_dequantize(q, dtype=torch.float64, stream=current)


def test_accelerator_streams_and_a_new_thread_s_default_stream(torch):
    kv = torch.ones(1, 2, 4, 8, device="cuda")

    def repeat_heads():
        return torch.from_dlpack(cudrv.repeat_kv(kv, 4, stream=torch.accelerator.current_stream())).sum().item()

    with torch.cuda.stream(torch.cuda.Stream()):
        assert repeat_heads() == 128
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(repeat_heads).result() == 128


def test_fp8_tensors_on_the_per_thread_stream(torch):
    host = make_normal_array((128, 128))
    q = cudrv.group_quantize(cudrv.to_device(host, stream=PER_THREAD_STREAM), stream=PER_THREAD_STREAM)
    tensors = {name: torch.from_dlpack(q.get_buffer(name)).clone() for name in q.layout.buffers}
    y = cudrv.group_dequantize(cudrv.GroupQuantized.of(q.layout, tensors), stream=PER_THREAD_STREAM)
    assert_same_bits(y.numpy(stream=PER_THREAD_STREAM), reference.group_dequantize(reference.group_quantize(host)))


def test_an_op_off_the_capturing_stream_is_refused_and_the_capture_survives(torch, stream):
    kv, graph = torch.ones(1, 2, 4, 8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="PyTorch's current stream is capturing"):
            cudrv.repeat_kv(kv, 4, stream=stream)
        doubled = kv * 2
    graph.replay()
    assert doubled.sum() == 128


def test_an_invalid_id_in_pytorch_s_graph_is_raised_by_the_next_op(torch, current):
    ids, graph = torch.zeros(8, 2, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        routing = cudrv.route(ids, 4, stream=torch.cuda.current_stream())
    for _ in range(2):
        cudrv.route(ids, 4, out=routing, stream=current)
    ids[3, 0] = 4
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(cudrv.InvalidInputError, match=r"route: .* 4$"):
        cudrv.route(ids, 4, out=routing, stream=current)


def test_direct_calls_under_torch_compile_are_graph_breaks(torch):
    def run_ops(x):
        stream = torch.cuda.current_stream()
        q = cudrv.group_quantize(x, cudrv.to_device([3, 5], stream=stream), stream=stream)
        q = cudrv.group_quantize(x * 2, np.array([3, 5]), stream=stream)
        kv = cudrv.group_dequantize(q, dtype=torch.float32, stream=stream).reshape(1, 2, 4, 128)
        return torch.from_dlpack(cudrv.repeat_kv(kv, 4, stream=stream)) + 1

    compiled = torch.compile(run_ops, backend="aot_eager")
    for value in (1.0, 2.0):
        assert (compiled(torch.full((8, 128), value, device="cuda")) == 2 * value + 1).all()
