"""PyTorch's FP8 GEMM takes the buffers as they are."""

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F32
from tests.helpers import import_peer, make_normal_array

pytestmark = pytest.mark.gpu

SIZES = [130, 0, 17, 300]


@pytest.fixture
def torch(stream):
    torch = import_peer("torch")
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream.handle))):
        yield torch


def multiply_views(torch, left, left_direction, right, right_direction, right_block):
    """left @ right.T, for one group of each."""
    arrays = [
        getattr(group, d + suffix)
        for group, d in ((left, left_direction), (right, right_direction))
        for suffix in ("", "_scale_inv")
    ]
    a, a_scales, b, b_scales = tensors = list(map(torch.from_dlpack, arrays))
    assert [tensor.data_ptr() for tensor in tensors] == [array.ptr for array in arrays]
    scaling_types = torch.nn.functional.ScalingType
    b_scaling_type = scaling_types.BlockWise1x128 if right_block == "1d" else scaling_types.BlockWise128x128
    return torch.nn.functional.scaled_mm(a, b.T, a_scales.T, scaling_types.BlockWise1x128, b_scales.T, b_scaling_type)


def dequantize_to_float64(q, direction, stream):
    return reference.group_dequantize(q.numpy(stream=stream), dtype=F32, direction=direction).astype(np.float64)


def assert_is_product(actual, a, b):
    """Within bf16's rounding, and the 14 or so bits that FP8 tensor cores add in."""
    exact, actual = a @ b, actual.double().cpu().numpy()
    assert (np.abs(actual[: len(a)] - exact) <= 2**-8 * np.abs(exact) + 2**-8 * np.sqrt(a**2 @ b**2)).all()
    assert not actual[len(a) :].any()


@pytest.mark.parametrize(("n", "k"), [(256, 512), (384, 640)])
def test_forward_dgrad_and_wgrad_of_each_expert(torch, stream, n, k):
    def quantize(host, sizes, block):
        return cudrv.group_quantize(
            cudrv.to_device(host, stream=stream), sizes, block=block, columnwise=True, stream=stream
        )

    magnitudes = np.exp2(np.arange(k) // 128).astype(F32)
    x = quantize((make_normal_array((sum(SIZES), k), F32) * magnitudes).astype(BF16), SIZES, "1d")
    dy = quantize(make_normal_array((sum(SIZES), n), seed=1), SIZES, "1d")
    w = quantize((make_normal_array((len(SIZES), n, k), F32, 2) / magnitudes).astype(BF16), None, "2d")
    ends = np.cumsum(SIZES)[:-1]
    x_rows, x_columns, dy_rows, dy_columns = (
        np.split(dequantize_to_float64(q, d, stream), ends) for q in (x, dy) for d in ("rowwise", "columnwise")
    )
    weights = dequantize_to_float64(w, "rowwise", stream)
    for e, (xe, dye, we) in enumerate(zip(*(q.split(stream=stream) for q in (x, dy, w)), strict=True)):
        if xe.size:
            assert_is_product(multiply_views(torch, xe, "rowwise", we, "rowwise", "2d"), x_rows[e], weights[e].T)
            assert_is_product(multiply_views(torch, dye, "rowwise", we, "columnwise", "2d"), dy_rows[e], weights[e])
            assert_is_product(
                multiply_views(torch, dye, "columnwise", xe, "columnwise", "1d"), dy_columns[e].T, x_columns[e]
            )


@pytest.mark.parametrize("alignment", [16, 128])
def test_a_whole_ragged_layer(torch, stream, alignment):
    tokens, k, experts, hidden, inner, rng = 333, 3, 6, 512, 256, np.random.default_rng(0)
    ids = np.argsort(rng.random((tokens, experts - 1)) * np.arange(1, experts))[:, :k].copy()
    ids[::17, 1] = -1
    gates, x = rng.uniform(0.2, 1, (tokens, k)).astype(F32), make_normal_array((tokens, hidden))
    w1, w2 = (
        make_normal_array((experts, 2 * inner, hidden), F32, 1) / 20,
        make_normal_array((experts, hidden, inner), F32, 2) / 16,
    )

    def run_grouped_gemm(q, weights):
        w = cudrv.group_quantize(cudrv.to_device(weights, stream=stream), block="2d", stream=stream)
        out = torch.full((q.layout.padded_rows, weights.shape[1]), torch.nan, dtype=torch.bfloat16, device="cuda")
        for rows, matrix in zip(q.split(stream=stream), w.split(stream=stream), strict=True):
            if rows.size:
                out[rows.start : rows.start + len(rows.rowwise)] = multiply_views(
                    torch, rows, "rowwise", matrix, "rowwise", "2d"
                )
        return out

    device_ids, device_gates, device_x = (cudrv.to_device(host, stream=stream) for host in (ids, gates, x))
    routing = cudrv.route(device_ids, experts, weights=device_gates, alignment=alignment, stream=stream)
    first = cudrv.group_quantize(device_x, routing, stream=stream)
    options = {"activation": "swiglu", "row_weights": routing.row_weights}
    second = cudrv.group_quantize(run_grouped_gemm(first, w1), first.groups, **options, stream=stream)
    destinations = torch.from_dlpack(routing.destinations)
    copies = torch.where(destinations[..., None] >= 0, run_grouped_gemm(second, w2)[destinations], 0)
    actual = copies.double().sum(1).cpu().numpy()

    exact = np.zeros((tokens, hidden))
    for expert in range(experts):
        rows, slots = np.nonzero(ids == expert)
        exact[rows] += reference.swiglu(x[rows].astype(np.float64) @ w1[expert].T, gates[rows, slots]) @ w2[expert].T
    # Four operands are rounded to e4m3, at 2.6% each. A misplaced row or scale is off by its whole size.
    assert (np.linalg.norm(actual - exact, axis=1) <= 0.11 * np.linalg.norm(exact, axis=1)).all()
    assert np.linalg.norm(actual - exact) <= 0.075 * np.linalg.norm(exact)
