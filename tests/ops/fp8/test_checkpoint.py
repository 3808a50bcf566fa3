"""GroupQuantized.from_checkpoint and to_checkpoint, on the host and on the GPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, E4M3, E5M2, F16, F32, U8
from tests.helpers import GuardedAllocator, assert_same_bits, make_extreme_array, make_normal_array

SHAPES = [(256, 128), (1, 16), (200, 576), (3, 128, 256), (3, 130, 144), (1, 640, 16), (2, 0, 32), (0, 128, 32)]
from_host_checkpoint = reference.GroupQuantized.from_checkpoint


def make_checkpoint(shape, dtype=E4M3, scale_dtype=F32, seed=0):
    """Every code occurs, NaN included, and every block has its own scale."""
    rng = np.random.default_rng(seed)
    scale_shape = (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    return rng.integers(0, 256, shape, U8).view(dtype), rng.uniform(0.01, 2, scale_shape).astype(scale_dtype)


def make_experts(expert_count, row_counts, column_count):
    """Nested lists of codes and of scales, and the stacked checkpoint that they equal."""
    pairs = [
        [
            make_checkpoint((row_count, column_count), seed=10 * expert + index)
            for index, row_count in enumerate(row_counts)
        ]
        for expert in range(expert_count)
    ]
    nested = [[tuple(pair[side] for pair in expert) for expert in pairs] for side in (0, 1)]
    return nested, [np.stack([np.concatenate(expert) for expert in side]) for side in nested]


def dequantize_checkpoint(codes, scales):
    element_scales = scales.astype(F32).repeat(128, axis=-2).repeat(128, axis=-1)
    return codes.astype(F32) * element_scales[..., : codes.shape[-2], : codes.shape[-1]]


def assert_same_buffers(actual, expected):
    assert actual.layout == expected.layout
    for name in expected.layout.buffers:
        assert_same_bits(actual.get_buffer(name), expected.get_buffer(name), name)


@given(
    outer_shape=st.sampled_from([(), (1,), (3,)]),
    row_count=st.integers(0, 400),
    column_count=st.integers(1, 40).map(lambda count: 16 * count),
    dtype=st.sampled_from([E4M3, E5M2]),
    scale_dtype=st.sampled_from([F32, BF16]),
)
def test_both_directions_dequantize_to_the_checkpoint_s_values(
    outer_shape, row_count, column_count, dtype, scale_dtype
):
    codes, scales = make_checkpoint((*outer_shape, row_count, column_count), dtype, scale_dtype)
    q = from_host_checkpoint(codes, scales, columnwise=True)
    for direction in q.layout.directions:
        actual = reference.group_dequantize(q, dtype=F32, direction=direction)
        np.testing.assert_array_equal(actual, dequantize_checkpoint(codes, scales), strict=True)
    actual_codes, actual_scales = q.to_checkpoint(scale_dtype=scale_dtype)
    assert_same_bits(actual_codes, codes)
    assert_same_bits(actual_scales, scales)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale_layout", ["transformer_engine", "deepgemm"])
@pytest.mark.parametrize("rowwise", [True, False])
def test_a_round_trip_equals_the_quantization_in_both_directions(shape, scale_layout, rowwise):
    x = make_extreme_array(shape)
    q = reference.group_quantize(x, block="2d", rowwise=rowwise, columnwise=not rowwise, scale_layout=scale_layout)
    expected = reference.group_quantize(x, block="2d", columnwise=True, scale_layout="deepgemm")
    assert_same_buffers(from_host_checkpoint(*q.to_checkpoint(), columnwise=True), expected)


def test_uint8_codes_are_e4m3():
    codes, scales = make_checkpoint((130, 32))
    assert_same_buffers(from_host_checkpoint(codes.view(U8), scales), from_host_checkpoint(codes, scales))


@pytest.mark.parametrize("row_counts", [(200,), (256, 256), (128, 70), (128, 256, 1)])
@pytest.mark.parametrize("expert_count", [1, 3])
def test_a_list_of_experts_equals_their_stack(expert_count, row_counts):
    nested, stacked = make_experts(expert_count, row_counts, 144)
    if len(row_counts) == 1:
        nested = [[matrix for (matrix,) in side] for side in nested]
    assert_same_buffers(from_host_checkpoint(*nested, columnwise=True), from_host_checkpoint(*stacked, columnwise=True))


CODES, SCALES = make_checkpoint((192, 256))


@pytest.mark.parametrize(
    ("weight", "scales", "error", "message"),
    [
        (CODES.astype(BF16), SCALES, TypeError, "weight.dtype is bfloat16"),
        (CODES, SCALES.astype(F16), TypeError, "weight_scale_inv.dtype is float16"),
        (CODES, 1.0, TypeError, "weight_scale_inv is a float"),
        (CODES, [SCALES], TypeError, "weight_scale_inv is a list"),
        (CODES[0], SCALES[0], ValueError, r"weight has shape \(256,\)"),
        (CODES[:, :250], SCALES, ValueError, "K a multiple of 16"),
        (CODES, SCALES[:1], ValueError, r"weight_scale_inv has shape \(1, 2\); it must be \(2, 2\)"),
        (CODES[None], SCALES, ValueError, r"it must be \(1, 2, 2\)"),
        ([], [], ValueError, "weight is empty"),
        ([()], [()], ValueError, r"weight\[0\] is empty"),
        ([CODES, CODES], [SCALES], ValueError, "weight_scale_inv has length 1.*length 2"),
        ([CODES], SCALES[None], ValueError, "weight_scale_inv is a ndarray"),
        ([CODES[None]], [SCALES[None]], ValueError, r"weight\[0\] has shape \(1, 192, 256\); it must be \[N, K\],"),
        ([CODES, CODES[:191]], [SCALES] * 2, ValueError, r"weight\[1\] has 191 rows"),
        ([CODES, CODES[:, :240]], [SCALES] * 2, ValueError, r"weight\[1\] has shape.*K = 256"),
        ([CODES, CODES.view(E5M2)], [SCALES] * 2, TypeError, r"weight\[1\] is float8_e5m2"),
        ([(CODES, CODES)], [(SCALES, SCALES)], ValueError, r"weight\[0\]\[0\] has 192 rows.*two scales"),
    ],
)
def test_invalid_checkpoints_are_named_before_the_stream_is_used(weight, scales, error, message):
    with pytest.raises(error, match=message):
        from_host_checkpoint(weight, scales)
    with pytest.raises(error, match=message):
        cudrv.GroupQuantized.from_checkpoint(weight, scales, stream=None)


@pytest.mark.parametrize(
    ("options", "scale_dtype", "error", "message"),
    [
        ({"block": "1d"}, F32, ValueError, "layout.block is '1d'"),
        ({"block": "2d", "group_sizes": [100, 156]}, F32, ValueError, "2 groups"),
        ({"block": "2d"}, F16, TypeError, "scale_dtype is float16"),
    ],
)
def test_a_tensor_that_is_no_checkpoint_is_refused(options, scale_dtype, error, message):
    q = reference.group_quantize(make_normal_array((256, 32)), **options)
    with pytest.raises(error, match=message):
        q.to_checkpoint(scale_dtype=scale_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "scale_dtype"), [(E4M3, F32), (E5M2, BF16), (U8, F32)])
def test_host_and_device_arrays_give_the_reference_s_buffers(stream, shape, dtype, scale_dtype):
    codes, scales = make_checkpoint(shape, dtype, scale_dtype)
    expected = from_host_checkpoint(codes, scales, columnwise=True)
    aligned, misaligned = GuardedAllocator(stream), GuardedAllocator(stream, misaligned=True)
    for convert in (np.asarray, aligned.copy_of, misaligned.copy_of):
        # The pool hands these bytes to the next buffers, so padding that is not cleared shows.
        cudrv.to_device(np.full(2 * expected.rowwise.size, 0xFF, U8), stream=stream)
        q = cudrv.GroupQuantized.from_checkpoint(convert(codes), convert(scales), columnwise=True, stream=stream)
        assert_same_buffers(q.numpy(stream=stream), expected)
        assert q.rowwise.ptr % 16 == q.rowwise_scale_inv.ptr % 16 == 0
    actual_codes, actual_scales = q.to_checkpoint(scale_dtype=scale_dtype, stream=stream)
    assert_same_bits(actual_codes.numpy(stream=stream).view(dtype), codes)
    assert_same_bits(actual_scales.numpy(stream=stream), scales)
    aligned.assert_intact()
    misaligned.assert_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("rowwise", [True, False])
def test_a_quantized_tensor_exports_the_reference_s_checkpoint(stream, rowwise):
    x = make_normal_array((3, 200, 656))
    options = {"block": "2d", "rowwise": rowwise, "columnwise": not rowwise}
    q = cudrv.group_quantize(cudrv.to_device(x, stream=stream), **options, stream=stream)
    for scale_dtype in (F32, BF16):
        expected = reference.group_quantize(x, **options).to_checkpoint(scale_dtype=scale_dtype)
        for array, expected_array in zip(
            q.to_checkpoint(scale_dtype=scale_dtype, stream=stream), expected, strict=True
        ):
            assert_same_bits(array.numpy(stream=stream), expected_array)


@pytest.mark.gpu
def test_experts_may_mix_host_and_device_matrices(stream):
    nested, stacked = make_experts(3, (128, 70), 144)
    mixed = [[(gate, cudrv.to_device(up, stream=stream)) for gate, up in side] for side in nested]
    q = cudrv.GroupQuantized.from_checkpoint(*mixed, stream=stream)
    assert_same_buffers(q.numpy(stream=stream), from_host_checkpoint(*stacked))
    actual = cudrv.group_dequantize(q, dtype=F32, stream=stream).numpy(stream=stream)
    np.testing.assert_array_equal(actual, dequantize_checkpoint(*stacked), strict=True)


@pytest.mark.gpu
def test_torch_parameters_are_aliased_and_strided_tensors_are_copied(torch, stream):
    codes, scales = make_checkpoint((2, 256, 256))
    weight = torch.nn.Parameter(torch.from_numpy(codes.view(U8)).cuda().view(torch.float8_e4m3fn))
    weight_scale_inv = torch.nn.Parameter(torch.from_numpy(scales).cuda())
    q = cudrv.GroupQuantized.from_checkpoint(weight, weight_scale_inv, stream=stream)
    assert (q.rowwise.ptr, q.rowwise_scale_inv.ptr) == (weight.data_ptr(), weight_scale_inv.data_ptr())
    assert_same_buffers(q.numpy(stream=stream), from_host_checkpoint(codes, scales))

    q = cudrv.GroupQuantized.from_checkpoint(weight.mT, weight_scale_inv.mT, stream=stream)
    assert_same_buffers(q.numpy(stream=stream), from_host_checkpoint(codes.mT, scales.mT))
    with pytest.raises(TypeError, match="weight is a Tensor on the host"):
        cudrv.GroupQuantized.from_checkpoint(weight.detach().cpu(), weight_scale_inv, stream=stream)
