"""The reference's GGUF types against the gguf package, its `linear`, and expert tensors."""

import gguf
import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F32, U8
from cudrv.ops.gguf import packing
from cudrv.ops.gguf.block_decoding import dequantize_blocks
from cudrv.ops.gguf.spec import WeightLayout
from cudrv.ops.gguf.weight_formats import FORMATS
from tests.helpers import assert_same_bits, make_dry_run, make_normal_array, make_random_weight

TYPES = gguf.GGMLQuantizationType
each_format = pytest.mark.parametrize("quant", FORMATS)


def make_expert_weight(quant, shape):
    expert_count, row_count, column_count = shape
    blocks = make_random_weight(quant, (expert_count * row_count, column_count)).blocks
    return reference.QuantizedWeight.from_blocks(blocks, quant, shape)


def assert_same_weight(weight, host_weight, stream):
    assert (weight.quant, weight.shape) == (host_weight.quant, host_weight.shape)
    pairs = [(weight, host_weight)] if host_weight.expert_count is None else zip(weight, host_weight, strict=True)
    for matrix, host_matrix in pairs:
        out = cudrv.to_device(np.full(matrix.shape, np.nan, F32), stream=stream)
        cudrv.dequantize_rows(matrix, out=out, stream=stream)
        np.testing.assert_array_equal(out.numpy(stream=stream), reference.dequantize_rows(host_matrix))


@each_format
def test_the_table_agrees_with_the_gguf_package(quant):
    weight_format, ggml_type = FORMATS[quant], TYPES[quant.upper()]
    assert weight_format.type_id == ggml_type
    assert (weight_format.block_columns, weight_format.block_bytes) == gguf.GGML_QUANT_SIZES[ggml_type]


@each_format
def test_random_bytes_dequantize_as_in_the_gguf_package(quant):
    layout = WeightLayout.from_shape(quant, (300, 768))
    blocks = np.random.default_rng(0).integers(0, 256, layout.blocks_shape, U8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks.reshape(300, -1), TYPES[quant.upper()])
    actual = reference.dequantize_rows(reference.QuantizedWeight(layout, blocks))
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), is_nan)
    assert_same_bits(actual[~is_nan], expected[~is_nan])


@each_format
def test_selected_rows_equal_those_of_the_whole_matrix(quant):
    weight = make_random_weight(quant, (7, 256))
    for rows in np.array([6, 0, 6]), np.zeros(0, int):
        assert_same_bits(reference.dequantize_rows(weight, rows), reference.dequantize_rows(weight)[rows])


def test_strided_blocks_are_dequantized():
    weight = make_random_weight("q6_k", (4, 256))
    assert_same_bits(dequantize_blocks(np.asfortranarray(weight.blocks), "q6_k"), reference.dequantize_rows(weight))


def test_a_bfloat16_array_is_taken_as_blocks():
    matrix = make_normal_array((3, 16), BF16)
    weight = reference.QuantizedWeight.from_blocks(matrix, "bf16", matrix.shape)
    assert np.shares_memory(weight.blocks, matrix)
    assert_same_bits(reference.dequantize_rows(weight, dtype=BF16), matrix)


@pytest.mark.parametrize("token_shape", [(), (3,), (2, 0), (2, 3)])
def test_linear_adds_the_bias_and_the_residual(token_shape):
    weight = make_random_weight("q4_k", (5, 256))
    x = make_normal_array((*token_shape, 256), F32)
    bias, residual = make_normal_array(5, F32, 1), make_normal_array((*token_shape, 5), F32, 2)
    product = np.einsum("nk,...k->...n", reference.dequantize_rows(weight).astype(np.float64), x)
    assert_same_bits(reference.linear(x, weight), product.astype(F32))
    assert_same_bits(reference.linear(x, weight, bias, residual), (product + bias + residual).astype(F32))


def test_an_expert_is_a_view():
    weight = make_expert_weight("q4_k", (3, 5, 256))
    assert (weight.shape, weight.expert_count, weight[1].shape) == ((3, 5, 256), 3, (5, 256))
    assert np.shares_memory(weight[-1].blocks, weight.blocks[2])
    assert_same_bits(weight[np.int64(1)].blocks, weight.blocks[1])


@pytest.fixture(params=["host", "device"])
def namespace(request):
    """The module with the ops, an expert tensor of shape (3, 5, 64), and the keywords that the ops need."""
    host_weight = make_expert_weight("q8_0", (3, 5, 64))
    if request.param == "host":
        return reference, host_weight, {}
    keywords = {"stream": make_dry_run()}
    return cudrv, cudrv.QuantizedWeight.from_blocks(host_weight.blocks, "q8_0", (3, 5, 64), **keywords), keywords


def test_an_invalid_expert_index_is_named(namespace):
    _, weight, _ = namespace
    for index in 3, -4:
        with pytest.raises(IndexError, match=f"expert is {index}; the weight has 3 experts"):
            weight[index]
    with pytest.raises(TypeError, match=r"expert is slice.*integer"):
        weight[:2]
    with pytest.raises(TypeError, match=r"shape \(5, 64\); only a weight with an expert axis"):
        weight[0][0]


def test_ops_refuse_an_expert_tensor(namespace):
    module, weight, keywords = namespace
    attn = cudrv.empty((1, 2, 64), F32, **keywords) if keywords else np.zeros((1, 2, 64), F32)
    for op, operands in (module.dequantize_rows, []), (module.linear, [attn]), (module.project_heads, [attn]):
        with pytest.raises(ValueError, match=r"weight has shape \(3, 5, 64\).*weight\[expert\]"):
            op(*operands, weight, **keywords)
    assert module.dequantize_rows(weight[2], **keywords).shape == (5, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((bytes(144), "iq2_xs", (1, 256)), "'iq2_xs'; the supported types are q4_0, .*f32"),
        ((bytes(504), "q4_k", (1, 896)), "multiple of 256 for q4_k"),
        ((bytes(34), "q8_0", (2, 1, 32)), r"34 bytes.*\(2, 1, 32\) has 68"),
        ((bytes(34), "q8_0", (1, 1, 1, 32)), r"shape \(1, 1, 1, 32\)"),
    ],
)
def test_invalid_blocks_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        reference.QuantizedWeight.from_blocks(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["q4_k", "q6_k", "mxfp4", "bf16"])
def test_each_expert_is_packed_by_itself(stream, quant):
    host_weight = make_expert_weight(quant, (3, 21, 512))
    for blocks in host_weight.blocks, cudrv.to_device(host_weight.blocks, stream=stream):
        weight = cudrv.QuantizedWeight.from_blocks(blocks, quant, host_weight.shape, stream=stream)
        assert weight.nbytes == 3 * weight[0].nbytes
        assert_same_weight(weight, host_weight, stream)


@pytest.mark.gpu
@pytest.mark.parametrize("staging_bytes", [1, 12_000, 70_000])
def test_a_weight_larger_than_the_staging_buffer_is_packed_in_segments(stream, monkeypatch, staging_bytes):
    monkeypatch.setattr(packing, "STAGING_BYTES", staging_bytes)
    experts = make_expert_weight("q4_k", (5, 101, 512))
    for host_weight in experts, experts[1]:
        weight = cudrv.QuantizedWeight.from_blocks(host_weight.blocks, "q4_k", host_weight.shape, stream=stream)
        assert_same_weight(weight, host_weight, stream)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(0, 64), (0, 5, 64), (2, 0, 64)])
def test_an_empty_weight_takes_no_memory(stream, shape):
    weight = cudrv.QuantizedWeight.from_blocks(b"", "q8_0", shape, stream=stream)
    assert (weight.shape, weight.nbytes) == (shape, 0)
