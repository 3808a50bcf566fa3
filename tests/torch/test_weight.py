"""QuantizedWeight as a module."""

import copy

import numpy as np
import pytest

from cudrv import reference
from cudrv.core.dtypes import F32
from cudrv.ops.gguf.weight_formats import FORMATS
from tests.helpers import assert_same_bits, make_normal_array, make_random_weight
from tests.torch.helpers import make_host_weight, make_integer_array, ops, to_numpy, to_tensor, to_weight, torch

ATTN = make_integer_array(2, 4, 20, 32)
X = make_integer_array(20, 128)
RESIDUAL = make_integer_array(20, 32, seed=1)


def make_host_experts():
    blocks = np.stack([make_host_weight(seed).blocks for seed in range(3)])
    return reference.QuantizedWeight.from_blocks(blocks, "q8_0", (3, 32, 128))


@pytest.fixture
def barriers(monkeypatch):
    """Has an item for each barrier that is enqueued."""
    enqueued = []
    enqueue_barrier = ops.gguf._enqueue_barrier
    monkeypatch.setattr(ops.gguf, "_enqueue_barrier", lambda device: enqueued.append(enqueue_barrier(device)))
    return enqueued


def test_each_write_of_the_packed_bytes_is_followed_by_one_barrier(device_type, barriers):
    attn = to_tensor(ATTN, device_type)

    def count_barriers(weight, host_weight):
        barriers.clear()
        for result in [ops.project_heads(attn, weight) for _ in range(3)]:
            assert (to_numpy(result) == reference.project_heads(ATTN, host_weight)).all()
        return len(barriers)

    first, second = make_host_weight(0), make_host_weight(1)
    weight = to_weight(first, device_type)
    assert [count_barriers(weight, first), count_barriers(weight, first)] == [1, 0]
    weight.load_state_dict(to_weight(second, device_type).state_dict())
    assert count_barriers(weight, second) == 1
    assert count_barriers(copy.deepcopy(weight), second) == 1
    assert count_barriers(weight.half(), second) == 0
    if device_type == "cuda":
        assert count_barriers(weight.cpu().cuda(), second) == 1
    with torch.inference_mode():
        assert count_barriers(to_weight(first, device_type), first) == 1
        weight.packed = weight.packed.clone()
        assert count_barriers(weight, second) == 3


@pytest.mark.gpu
def test_from_float_takes_a_parameter():
    expected = reference.dequantize_rows(make_host_weight())
    weight = ops.QuantizedWeight.from_float(torch.nn.Parameter(to_tensor(expected, "cuda").bfloat16()), "q8_0")
    assert_same_bits(to_numpy(ops.dequantize_rows(weight)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("view", ["float64", "transposed", "negated"])
def test_from_float_keeps_a_gpu_tensor_on_the_gpu(view, monkeypatch):
    matrix = make_normal_array((64, 64), F32)
    expected = reference.dequantize_rows(reference.QuantizedWeight.from_float(matrix, "q8_0"))
    tensor = to_tensor(matrix, "cuda")
    views = {"float64": tensor.double(), "transposed": tensor.T.contiguous().T, "negated": torch._neg_view(-tensor)}
    with monkeypatch.context() as patch:
        patch.setattr(reference.QuantizedWeight, "from_float", None)
        weight = ops.QuantizedWeight.from_float(views[view], "q8_0")
    assert_same_bits(to_numpy(ops.dequantize_rows(weight)), expected)


@pytest.mark.parametrize("quant", FORMATS)
def test_every_type_is_restored_from_its_state(quant, device_type):
    host_weight = make_random_weight(quant, (20, 256))
    weight = to_weight(make_random_weight(quant, (20, 256), seed=1), device_type)
    weight.load_state_dict(to_weight(host_weight, device_type).state_dict())
    assert_same_bits(to_numpy(ops.dequantize_rows(weight)), reference.dequantize_rows(host_weight))


@pytest.mark.parametrize(("quant", "code_bits"), [("q5_0", 5), ("q8_0", 8)])
def test_a_state_that_holds_the_code_width_loads(quant, code_bits):
    source, target = (to_weight(make_random_weight(quant, (32, 128), seed), "cpu") for seed in range(2))
    target.load_state_dict({"packed": source.packed, "_extra_state": torch.tensor([code_bits, 32, 128, 1])})
    assert target.exceeds_fp16
    assert torch.equal(target.packed, source.packed)


def test_a_state_of_another_type_is_refused_before_it_is_copied():
    source, target = (
        torch.nn.Sequential(to_weight(make_random_weight(quant, (32, 128), seed), "cpu"))
        for seed, quant in enumerate(["iq4_nl", "q4_0"])
    )
    expected = target[0].packed.clone()
    assert source[0].packed.shape == expected.shape
    with pytest.raises(ValueError, match=r"iq4_nl weight of shape \(32, 128\); it must be q4_0"):
        target.load_state_dict(source.state_dict())
    assert torch.equal(target[0].packed, expected)


def test_experts_share_the_buffer_and_one_barrier(device_type, barriers):
    experts = to_weight(make_host_experts(), device_type)
    assert (experts.shape, experts[1].shape, experts[1].quant) == ((3, 32, 128), (32, 128), "q8_0")
    for expert in 0, np.int64(1), 2, -1:
        host_weight = make_host_weight(expert % 3)
        weight = experts[expert]
        assert_same_bits(to_numpy(ops.linear(to_tensor(X, device_type), weight)), reference.linear(X, host_weight))
        assert_same_bits(to_numpy(ops.dequantize_rows(weight)), reference.dequantize_rows(host_weight))
    assert len(barriers) == 1


def test_an_invalid_expert_is_named():
    experts = to_weight(make_host_experts(), "cpu")
    with pytest.raises(IndexError, match="expert is 3; the weight has 3 experts"):
        experts[3]
    with pytest.raises(TypeError, match="expert is slice"):
        experts[:2]
    with pytest.raises(TypeError, match=r"weight has shape \(32, 128\)"):
        to_weight(make_host_weight(), "cpu")[0]
    with pytest.raises(ValueError, match=r"weight has shape \(3, 32, 128\); .* weight\[expert\]"):
        ops.linear(to_tensor(X, "cpu"), experts)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_an_expert_adds_to_the_residual_in_place(device_type, is_compiled):
    def add_expert(hidden, expert):
        return ops.linear(x, experts[expert], residual=hidden, out=hidden)

    x, experts = to_tensor(X, device_type), to_weight(make_host_experts(), device_type)
    torch.compiler.reset()
    function = torch.compile(add_expert, fullgraph=True, backend="aot_eager") if is_compiled else add_expert
    # The index becomes a variable when it first changes.
    for expert, stance in (0, "default"), (2, "default"), (1, "fail_on_recompile"):
        hidden = to_tensor(RESIDUAL, device_type)
        with torch.compiler.set_stance(stance if is_compiled else "default"):
            assert function(hidden, expert) is hidden
        assert_same_bits(to_numpy(hidden), reference.linear(X, make_host_weight(expert), None, RESIDUAL))


def test_the_state_holds_the_layout_and_the_range():
    source, target = (to_weight(make_host_weight(), "cpu") for _ in range(2))
    source.exceeds_fp16 = True
    target.load_state_dict(source.state_dict())
    assert target.exceeds_fp16
    source.shape = 30, 128
    with pytest.raises(ValueError, match=r"weight of shape \(30, 128\); it must be q8_0 of shape \(32, 128\)"):
        target.load_state_dict(source.state_dict())


@pytest.mark.parametrize("device_type", ["cpu"], indirect=True)
def test_an_invalid_weight_is_refused(device_type):
    with pytest.raises(TypeError, match=r"it must be a cudrv\.torch\.QuantizedWeight"):
        ops.dequantize_rows(make_host_weight())
    weight = to_weight(make_host_weight(), device_type)
    ops.dequantize_rows(weight)
    weight.packed = weight.packed[:1]
    with pytest.raises(ValueError, match=r"weight\.packed is torch\.uint8 of shape \(1, 2, 1088\)"):
        ops.dequantize_rows(weight)
