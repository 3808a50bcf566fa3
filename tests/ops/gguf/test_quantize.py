"""`from_float` gives the bytes of the gguf package, on the host and on the GPU."""

import gguf
import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES, I32, U8
from cudrv.ops.gguf.block_decoding import FLOAT_DTYPES
from cudrv.ops.gguf.block_encoding import QUANTIZER_TYPES
from cudrv.ops.gguf.quantize_plan import plan_quantize_blocks
from cudrv.runtime.dispatch import dispatch_op
from tests.helpers import GuardedAllocator, assert_same_bits, make_dry_run, make_normal_array
from tests.ops.gguf.test_formats import assert_same_weight

each_quantizer = pytest.mark.parametrize("quant", QUANTIZER_TYPES)


def make_edge_case_matrix(dtype):
    """[200, 96] values with ties, signed zeros, values at rounding boundaries, and every finite size of scale."""
    rng = np.random.default_rng(0)
    blocks = rng.standard_normal((600, 32)) * np.exp2(rng.integers(-20, 12, (600, 1)))
    blocks[:60] = rng.standard_normal((60, 32)) * np.exp2(np.arange(-155, -95))[:, None]
    blocks[60] = 0.0
    blocks[61] = -0.0
    blocks[62] = np.r_[0.0, np.full(31, -0.0)]
    blocks[63] = np.r_[127, np.arange(31) - 15.5]
    blocks[64] = np.r_[-16, 16, np.arange(30) - 14.5]
    blocks[65] = np.r_[np.arange(30) / 2 - 7.5, 8, -8]
    blocks[66] = np.r_[127, np.full(31, np.nextafter(np.float32(0.5), np.float32(0)))]
    # Quotients within an ulp of a code's boundary, where an FMA or a division rounds differently.
    for first, peak in (100, 8), (200, 16), (300, 127):
        levels = np.c_[np.full(100, peak), rng.integers(-peak, peak, (100, 31)) + 0.5]
        blocks[first : first + 100] = levels * rng.uniform(-1, 1, (100, 1))
    return blocks.astype(F32).astype(dtype).reshape(200, 96)


@each_quantizer
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_the_reference_equals_the_gguf_package(quant, dtype):
    matrix = make_edge_case_matrix(dtype)
    with np.errstate(all="ignore"):
        expected = gguf.quantize(matrix.astype(F32), gguf.GGMLQuantizationType[quant.upper()])
    assert_same_bits(reference.QuantizedWeight.from_float(matrix, quant).blocks.reshape(200, -1), expected)


@pytest.mark.parametrize(("quant", "dtype"), FLOAT_DTYPES.items())
def test_a_float_type_is_a_cast(quant, dtype):
    matrix = make_normal_array((2, 3, 40), F32)
    weight = reference.QuantizedWeight.from_float(matrix, quant.upper())
    assert_same_bits(reference.dequantize_rows(weight[1], dtype=dtype), matrix[1].astype(dtype))


@pytest.mark.parametrize("quant", ["q4_k", "iq2_xs", None])
def test_another_type_is_refused_with_those_that_can_be_produced(quant):
    message = f"quant is {quant!r}; the types that from_float produces are q4_0, q5_0, q8_0, f16, bf16, f32"
    with pytest.raises(ValueError, match=message):
        reference.QuantizedWeight.from_float(np.ones((1, 256)), quant)
    with pytest.raises(ValueError, match=message):
        cudrv.QuantizedWeight.from_float(np.ones((1, 256)), quant, stream=make_dry_run())


@pytest.mark.gpu
@pytest.mark.sanitize
@each_quantizer
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("row_stride", [104, 97])
def test_the_kernel_writes_the_bytes_of_the_reference(stream, quant, dtype, row_stride):
    matrix = make_edge_case_matrix(dtype)
    expected = reference.QuantizedWeight.from_float(matrix, quant).blocks.reshape(-1)
    padded = np.full((len(matrix), row_stride), np.nan, dtype)
    padded[:, :96] = matrix
    allocator = GuardedAllocator(stream)
    operands = {
        "matrix": allocator.copy_of(padded)[:, :96],
        "blocks": allocator.array(expected.shape, U8),
        "invalid_magnitude": cudrv.zeros(1, I32, stream=stream),
    }
    dispatch_op(plan_quantize_blocks, stream, operands, quant)
    assert_same_bits(operands["blocks"].numpy(stream=stream), expected)
    assert operands["invalid_magnitude"].numpy(stream=stream) == 0
    allocator.assert_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["q4_0", "bf16"])
@pytest.mark.parametrize(
    "select_view",
    [
        pytest.param(lambda array: array[1], id="matrix"),
        pytest.param(lambda array: array[1, ::-3, 32:], id="negative row stride"),
        pytest.param(lambda array: array[1].transpose(), id="transposed"),
        pytest.param(lambda array: array[1, :0], id="empty"),
        pytest.param(lambda array: array, id="experts"),
        pytest.param(lambda array: array[::2, :21], id="strided experts"),
    ],
)
def test_a_device_array_gives_the_weight_of_the_reference(stream, quant, select_view):
    host_array = make_normal_array((3, 64, 96), F32)
    matrix = select_view(cudrv.to_device(host_array, stream=stream))
    weight = cudrv.QuantizedWeight.from_float(matrix, quant, stream=stream)
    assert_same_weight(weight, reference.QuantizedWeight.from_float(select_view(host_array), quant), stream)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float64, np.int8])
def test_another_device_type_is_quantized_on_the_host(stream, dtype):
    matrix = (10 * make_normal_array((5, 64), F32)).astype(dtype)
    weight = cudrv.QuantizedWeight.from_float(cudrv.to_device(matrix, stream=stream), "q8_0", stream=stream)
    assert_same_weight(weight, reference.QuantizedWeight.from_float(matrix, "q8_0"), stream)


@pytest.mark.gpu
@each_quantizer
@pytest.mark.parametrize(("value", "dtype"), [(np.nan, BF16), (-np.inf, F16), (-1e8, F32)])
def test_a_scale_that_is_not_finite_raises_the_error_of_the_reference(stream, quant, value, dtype):
    matrix = np.ones((40, 64), dtype)
    matrix[37, 45] = value
    with pytest.raises(ValueError, match="finite in float16") as expected:
        reference.QuantizedWeight.from_float(matrix, quant)
    with pytest.raises(ValueError, match="finite in float16") as actual:
        cudrv.QuantizedWeight.from_float(cudrv.to_device(matrix, stream=stream), quant, stream=stream)
    assert str(actual.value) == str(expected.value)


@pytest.mark.gpu
def test_quantizing_is_refused_under_capture(stream):
    matrix = cudrv.zeros((16, 64), BF16, stream=stream)
    with cudrv.capture(stream), pytest.raises(ValueError, match="building a QuantizedWeight is not possible"):
        cudrv.QuantizedWeight.from_float(matrix, "q8_0", stream=stream)
