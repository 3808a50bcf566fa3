"""The GGUF reference against the gguf package, and the projection's validation and plans."""

import dataclasses
import itertools

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES
from cudrv.core.plan import DeviceProperties
from cudrv.ops.common.family import make_placeholder
from cudrv.ops.gguf.heuristics import select_kernel_config
from cudrv.ops.gguf.kernel_config import Problem
from cudrv.ops.gguf.spec import WeightLayout
from cudrv.runtime.dry_run import DryRun
from tests.helpers import (
    assert_launchable,
    assert_same_bits,
    make_dry_run,
    make_normal_array,
    make_random_weight,
    write_gguf,
)
from tests.ops.gguf.helpers import each_format, make_placeholder_weight

TYPES = gguf.GGMLQuantizationType
quants = st.sampled_from(["q5_0", "q8_0"])


@given(quants, st.integers(0, 1000))
def test_dequantization_equals_the_gguf_package(quant, seed):
    host_weight = make_random_weight(quant, (5, 96), seed, scale=10.0 ** (seed % 11 - 7))
    expected = gguf.dequantize(host_weight.blocks.reshape(5, -1), TYPES[quant.upper()])
    assert_same_bits(reference.dequantize_rows(host_weight), expected)


@given(quants, st.integers(0, 1000))
def test_quantization_equals_the_gguf_package(quant, seed):
    matrix = make_normal_array((40, 96), F32, seed) * np.float32(10.0 ** (seed % 12 - 8))
    matrix[0] = 0
    matrix[1] = np.tile(np.r_[127, np.arange(31) - 15.5], 3)
    matrix[2] = np.tile(np.r_[-16, 16, np.arange(30) - 14.5], 3)
    expected = gguf.quantize(matrix, TYPES[quant.upper()])
    assert reference.QuantizedWeight.from_float(matrix, quant).blocks.tobytes() == expected.tobytes()


def test_the_projection_sums_over_heads_and_their_columns():
    host_weight, attn, bias = (
        make_random_weight("q8_0", (5, 192)),
        make_normal_array((2, 3, 4, 64), F32),
        make_normal_array(5, F32),
    )
    by_head = reference.dequantize_rows(host_weight).reshape(5, 3, 64).astype(np.float64)
    np.testing.assert_allclose(
        reference.project_heads(attn, host_weight, bias), np.einsum("nhd,bhtd->btn", by_head, attn) + bias, rtol=1e-6
    )


@pytest.fixture
def model(tmp_path):
    matrix = make_normal_array((64, 96), F32)
    ggml_types = {"eight": TYPES.Q8_0, "half": TYPES.F16}
    return write_gguf(
        tmp_path / "módel 1.gguf",
        {name: (gguf.quantize(matrix, ggml_type), ggml_type) for name, ggml_type in ggml_types.items()},
    )


def test_a_file_is_read_by_path_or_through_a_reader(model):
    expected = reference.QuantizedWeight.from_float(make_normal_array((64, 96), F32), "q8_0")
    for file in (model, str(model), gguf.GGUFReader(model)):
        actual = reference.QuantizedWeight.from_gguf(file, "eight")
        assert actual.layout == expected.layout
        assert_same_bits(actual.blocks, expected.blocks)


@pytest.mark.parametrize("end_offset", [0, 10, 100, 1000, -100])
def test_a_truncated_file_is_named(model, end_offset):
    model.write_bytes(model.read_bytes()[:end_offset])
    with pytest.raises(ValueError, match="is not a whole GGUF file"):
        reference.QuantizedWeight.from_gguf(model, "eight")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((bytes(45), "q5_0", (2, 32)), ValueError, "45 bytes.* has 44"),
        ((bytes(44), "q5_0", (4, 16)), ValueError, "multiple of 32"),
        (("text", "q5_0", (2, 32)), TypeError, "blocks is a str"),
    ],
)
def test_invalid_blocks_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        reference.QuantizedWeight.from_blocks(*arguments)


@pytest.mark.parametrize(("rows", "error"), [(3, ValueError), ([[1, 2]], ValueError), ([1.0], TypeError)])
def test_invalid_rows_are_named(rows, error):
    with pytest.raises(error, match=r"^rows"):
        reference.dequantize_rows(make_random_weight("q5_0", (8, 64)), rows)


@pytest.mark.parametrize("quant", ["q5_0", "q8_0"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e8])
def test_a_matrix_that_cannot_be_quantized_is_refused(quant, value):
    with pytest.raises(ValueError, match="finite in float16"):
        reference.QuantizedWeight.from_float(np.r_[np.ones(63), value].reshape(2, 32), quant)


@pytest.mark.parametrize(
    ("attn", "bias", "error", "message"),
    [
        (make_normal_array((4, 64)), None, ValueError, r"\[heads, tokens, head_dim\]"),
        (make_normal_array((16, 3, 4)), None, ValueError, "head_dim must be a multiple of 8"),
        (make_normal_array((3, 3, 32)), None, ValueError, "the weight's 64 columns"),
        (make_normal_array((2, 3, 32), np.float64), None, TypeError, "attn.dtype is float64"),
        (make_normal_array((2, 3, 32)), make_normal_array(9), ValueError, r"bias has shape \(9,\)"),
        (make_normal_array((2, 3, 32)), make_normal_array(8, F16), TypeError, "bias.dtype is float16"),
    ],
)
def test_invalid_operands_are_named(attn, bias, error, message):
    with pytest.raises(error, match=message):
        reference.project_heads(attn, make_random_weight("q5_0", (8, 64)), bias)


@given(quants, st.integers(1000, 200_000), st.integers(32, 1000))
def test_packing_adds_at_most_5_percent(quant, row_count, block_count):
    layout = WeightLayout.from_shape(quant, (row_count, 32 * block_count))
    assert layout.file_bytes <= np.prod(layout.packed_shape) <= 1.05 * layout.file_bytes


@each_format
def test_packing_whole_tiles_adds_at_most_6_percent(quant):
    layout = WeightLayout.from_shape(quant, (4096, 4096))
    assert layout.file_bytes <= np.prod(layout.packed_shape) <= 1.06 * layout.file_bytes


sizes = st.floats(0, 1).map(lambda fraction: int(2 ** (17 * fraction)))


@given(
    quants,
    st.sampled_from(FLOAT_TYPES),
    st.integers(1, 40),
    st.integers(1, 130),
    sizes,
    st.integers(1, 8),
    sizes,
    st.booleans(),
    st.integers(1, 200),
)
@settings(max_examples=500)
def test_any_shape_gives_valid_launches(
    quant, dtype, batch_size, head_count, token_count, block_count, feature_count, flag, sm_count
):
    stream = make_dry_run(sm_count)
    attn = make_placeholder(stream, (batch_size, head_count, token_count, 32 * block_count), dtype, flag)
    weight = dataclasses.replace(
        make_placeholder_weight(stream, quant, (feature_count, head_count * 32 * block_count)), exceeds_fp16=flag
    )
    cudrv.project_heads(attn, weight, stream=stream)
    assert len(stream.steps[1][1].launches) == 1 + (not flag)
    assert_launchable(stream)


@given(quants, st.sampled_from(FLOAT_TYPES), sizes, st.integers(1, 1000), st.integers(1, 200), st.integers(1, 8))
@settings(max_examples=100)
def test_decode_batches_share_one_k_partition(quant, dtype, feature_count, block_count, sm_count, max_cluster_size):
    weight = WeightLayout.from_shape(quant, (feature_count, 32 * block_count))
    configs = [
        select_kernel_config(
            Problem(weight, batch_size, token_count, dtype, False), DeviceProperties(count, max_cluster_size)
        )
        for batch_size, token_count, count in [(1, 1, 132), (1, 9, sm_count), (3, 10, 114), (32, 1, sm_count)]
    ]
    assert len({(config.tile.chunks_per_stage, config.split_k) for config in configs}) == 1
    assert [config.tile.token_count for config in configs] == [8, 16, 32, 32]


@pytest.mark.parametrize("max_cluster_size", [1, 2, 4])
@pytest.mark.parametrize("sm_count", [1, 2, 12, 132])
def test_no_cluster_exceeds_the_device_limit(sm_count, max_cluster_size):
    stream = DryRun(DeviceProperties(sm_count, max_cluster_size))
    for feature_count, dtype, token_count in itertools.product((64, 896, 4096), FLOAT_TYPES, (1, 9, 32, 33, 100, 3000)):
        weight = make_placeholder_weight(stream, "q8_0", (feature_count, 8192))
        cudrv.project_heads(make_placeholder(stream, (64, token_count, 128), dtype), weight, stream=stream)
    assert max(launch.cluster for _, plan in stream.steps for launch in plan.launches) <= max_cluster_size
    assert_launchable(stream)


@pytest.mark.parametrize("token_count", [1, 100])
def test_a_whole_card_uses_large_clusters_for_a_narrow_weight(token_count):
    problem = Problem(WeightLayout.from_shape("q8_0", (64, 8192)), 1, token_count, BF16, False)
    assert select_kernel_config(problem, DeviceProperties()).split_k > 4


def test_token_major_input_is_read_in_place():
    stream = make_dry_run()
    attn = make_placeholder(stream, (100, 32, 128), BF16).transpose(1, 0, 2)
    cudrv.project_heads(attn, make_placeholder_weight(stream, "q5_0", (4096, 4096)), stream=stream)
    _, plan = stream.steps[1]
    assert (len(plan.launches), plan.written) == (1, ("out",))


@pytest.mark.parametrize("head_dim", [8, 24, 40, 80])
def test_heads_that_are_not_whole_blocks_are_copied_unless_they_are_adjacent(head_dim):
    stream = make_dry_run()
    weight = make_placeholder_weight(stream, "q4_k", (64, 32 * head_dim))
    head_major = make_placeholder(stream, (32, 3, head_dim), BF16)
    token_major = make_placeholder(stream, (3, 32, head_dim), BF16).transpose(1, 0, 2)
    for attn in head_major, token_major:
        cudrv.project_heads(attn, weight, stream=stream)
    _, copying_plan, direct_plan = (plan for _, plan in stream.steps)
    assert (len(copying_plan.launches), len(direct_plan.launches)) == (2, 1)
    assert copying_plan.operands["workspace"].nbytes == cudrv.project_heads_workspace_bytes(head_major.shape, BF16)
    assert_launchable(stream)
