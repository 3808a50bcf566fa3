"""The registration: what is exported, and which stream, device and allocator an op uses."""

import inspect

import pytest

from cudrv.ops.registry import FAMILIES
from cudrv.runtime import pytorch
from tests.helpers import block_stream, run_python
from tests.torch.helpers import ops, torch


@pytest.mark.parametrize("op", [op for family in FAMILIES for op in family.ops], ids=lambda op: op.__name__)
def test_each_op_has_the_eager_parameters_without_stream(op):
    def list_parameters(function):
        return [(parameter.name, parameter.kind) for parameter in inspect.signature(function).parameters.values()]

    assert list_parameters(getattr(ops, op.__name__)) == list_parameters(op)[:-1]
    assert hasattr(torch.ops.cudrv, op.__name__)


def test_only_cudrv_torch_imports_torch():
    result = run_python("-c", "import sys, cudrv; assert 'torch' not in sys.modules")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_private_functions_of_pytorch_exist():
    tensor = torch.zeros(1)
    pytorch.increment_versions([tensor])
    assert tensor._version == 1
    assert not pytorch.is_traced()
    if torch.version.cuda:
        assert callable(torch._C._cuda_getCurrentRawStream)
        assert callable(torch._C._cuda_getDevice)


def test_a_cpu_tensor_is_named():
    with pytest.raises(TypeError, match="kv is a tensor on cpu; it must be on a GPU"):
        ops.repeat_kv(torch.zeros(1, 1, 4, 32), 2)
    with pytest.raises(TypeError, match="x is a tensor on cpu; it must be on a GPU"):
        ops.group_quantize(torch.zeros(4, 128))


def test_fake_cuda_tensors_get_results_without_a_gpu():
    with torch._subclasses.FakeTensorMode():
        routing = ops.route(torch.empty(20, 2, dtype=torch.int32, device="cuda"), 4)
        q = ops.group_quantize(torch.empty(20, 128, device="cuda"), routing, columnwise=True)
    for name, spec in q.layout.buffers.items():
        tensor = q.get_buffer(name)
        assert (tensor.device.type, tensor.shape, str(tensor.dtype)) == ("cuda", spec.shape, f"torch.{spec.dtype}")


def test_a_plain_call_is_not_redispatched(device_type, monkeypatch):
    kv = torch.zeros(1, 1, 4, 32, dtype=torch.bfloat16, device=device_type)
    monkeypatch.setattr(torch.ops.cudrv.repeat_kv.default, "redispatch", None)
    ops.repeat_kv(kv, 2)
    assert ops.library.get_direct_stream(kv, None) is not None
    with torch.inference_mode():
        assert ops.library.get_direct_stream(ops.repeat_kv(kv, 2)) is not None


@pytest.mark.gpu
def test_an_op_runs_on_the_current_stream():
    kv = torch.zeros(1, 1, 4, 32, dtype=torch.bfloat16, device="cuda")
    side_stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream):
        # Loading a kernel or growing the allocator's pool would wait for the blocked stream.
        ops.repeat_kv(kv.fill_(2), 2)
        with block_stream(side_stream):
            result = ops.repeat_kv(kv.fill_(1), 2)
        assert result.eq(1).all()


@pytest.mark.gpu
def test_record_stream_defers_the_reuse_of_a_result():
    x = torch.ones(20, 128, dtype=torch.bfloat16, device="cuda")
    side_stream = torch.cuda.Stream()
    codes = ops.group_quantize(x).rowwise
    address = codes.data_ptr()
    # The allocator then has unused blocks, and need not grow while the stream is blocked.
    [ops.group_quantize(x) for _ in range(4)]
    torch.cuda.synchronize()
    with block_stream(side_stream):
        codes.record_stream(side_stream)
        del codes
        results = [ops.group_quantize(x) for _ in range(4)]
    assert address not in [q.rowwise.data_ptr() for q in results]
