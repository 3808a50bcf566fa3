"""The projection and the weight kernels against float64 on the dequantized weights."""

import gguf
import numpy as np
import pytest

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES
from cudrv.core.plan import DeviceProperties
from cudrv.ops.gguf import heuristics, kernel_config
from cudrv.runtime.dispatch import clear_plan_cache
from cudrv.runtime.launch import pack_launches
from tests.helpers import (
    GuardedAllocator,
    assert_same_bits,
    make_normal_array,
    make_random_weight,
    override_properties,
    to_bits,
    write_gguf,
)
from tests.ops.gguf.helpers import L2_LIMITS, assert_close_product, each_dtype, upload_weight

pytestmark = pytest.mark.gpu

each_quant = pytest.mark.parametrize("quant", ["q5_0", "q8_0"])


def make_uniform_weight(quant, shape, scale, code):
    """Every weight is scale * code, for a code of 1 or 15."""
    stored = code + 16
    body = [code] * 32 if quant == "q8_0" else [0xFF] * 4 + [stored % 16 * 17] * 16
    block = np.float16(scale).tobytes() + bytes(body)
    return reference.QuantizedWeight.from_blocks(block * (shape[0] * shape[1] // 32), quant, shape)


def assert_close(actual, attn, host_weight, bias=None):
    x = attn.swapaxes(-3, -2).reshape(*actual.shape[:-1], host_weight.shape[1])
    assert_close_product(actual, x, host_weight, bias)


def check_projection(stream, attn, host_weight, bias=None, *, view=lambda x: x, misaligned=False):
    guarded = GuardedAllocator(stream, misaligned)
    device_attn, attn = view(guarded.copy_of(attn)), view(attn)
    out = guarded.array((*attn.shape[:-3], attn.shape[-2], host_weight.shape[0]), attn.dtype)
    device_bias = None if bias is None else guarded.copy_of(bias)
    assert (
        cudrv.project_heads(device_attn, upload_weight(host_weight, stream), device_bias, out=out, stream=stream) is out
    )
    actual = out.numpy(stream=stream)
    assert_close(actual, attn, host_weight, bias)
    guarded.assert_intact()
    return actual


@each_quant
@each_dtype
@pytest.mark.parametrize("token_count", [1, 3, 8, 9, 17, 33, 64, 100, 129, 300, 1000])
def test_every_token_count(stream, token_count, dtype, quant):
    check_projection(
        stream,
        make_normal_array((14, token_count, 64), dtype),
        make_random_weight(quant, (896, 896)),
        make_normal_array(896, dtype, 1),
    )


@each_quant
@each_dtype
@pytest.mark.parametrize("token_count", [2, 128, 1100])
def test_a_large_layer(stream, token_count, dtype, quant):
    check_projection(
        stream,
        make_normal_array((28, token_count, 128), dtype),
        make_random_weight(quant, (4104, 3584)),
        make_normal_array(4104, F32, 1),
    )


@pytest.mark.parametrize("seed", range(400))
def test_random_shapes(stream, seed):
    rng = np.random.default_rng(seed)
    head_count, head_dim, dtype = rng.integers(1, 12), 32 * rng.integers(1, 6), FLOAT_TYPES[seed % 3]
    batch = (rng.integers(1, 9),) * (seed % 4 == 0)
    token_count, feature_count = int(2 ** rng.uniform(0, 9)), int(2 ** rng.uniform(0, 10)) * rng.choice([1, 8])
    host_weight = make_random_weight(rng.choice(["q5_0", "q8_0"]), (feature_count, head_count * head_dim), seed)
    bias = [None, make_normal_array(feature_count, dtype), make_normal_array(feature_count, F32)][rng.integers(3)]
    check_projection(
        stream,
        make_normal_array((*batch, head_count, token_count, head_dim), dtype, seed),
        host_weight,
        bias,
        misaligned=seed % 7 == 0,
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("sm_count", [2, 132])
@pytest.mark.parametrize(("dtype", "quant"), [(BF16, "q5_0"), (F32, "q8_0")], ids=str)
@pytest.mark.parametrize("token_count", [5, 60, 600])
def test_plans_for_any_sm_count(stream, monkeypatch, token_count, dtype, quant, sm_count):
    override_properties(monkeypatch, stream, DeviceProperties(sm_count))
    clear_plan_cache()
    check_projection(
        stream,
        make_normal_array((11, token_count, 96), dtype),
        make_random_weight(quant, (328, 1056)),
        make_normal_array(328, dtype),
    )


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_partition_with_small_clusters(stream, monkeypatch, dtype):
    host_weight, attn = make_random_weight("q5_0", (128, 4096)), make_normal_array((32, 100, 128), dtype)
    weight, device_attn = upload_weight(host_weight, stream), cudrv.to_device(attn, stream=stream)
    override_properties(monkeypatch, stream, DeviceProperties(sm_count=12, max_cluster_size=2))
    launches = []

    def record_launches(bound_plan, *arguments):
        launches.extend(bound_plan.plan.launches)
        return pack_launches(bound_plan, *arguments)

    monkeypatch.setattr("cudrv.runtime.dispatch.pack_launches", record_launches)
    clear_plan_cache()
    single_token = check_projection(stream, attn[:, :1].copy(), host_weight)[0]
    for token_count in (1, 9, 32, 33, 100):
        actual = cudrv.project_heads(device_attn[:, :token_count], weight, stream=stream).numpy(stream=stream)
        assert launches[-1].cluster <= 2
        assert_close(actual, attn[:, :token_count], host_weight)
        if token_count <= 32:
            assert_same_bits(actual[0], single_token)
    clear_plan_cache()


@pytest.mark.parametrize("split_k", [1, 3, 8])
@pytest.mark.parametrize(
    ("dtype", "exceeds_fp16"),
    [pytest.param(BF16, False, marks=pytest.mark.sanitize), (F16, False), (F16, True), (F32, False)],
    ids=str,
)
@each_quant
def test_every_tile(stream, monkeypatch, quant, dtype, exceeds_fp16, split_k):
    host_weight = make_random_weight(
        quant, (520, 2080), scale=(2000 if quant == "q8_0" else 16000) if exceeds_fp16 else 0.01
    )
    attn = (make_normal_array((3, 13, 100, 160), F32) * (1e-3 if exceeds_fp16 else 1)).astype(dtype)
    problem = kernel_config.Problem(host_weight.layout, 3, 100, dtype, exceeds_fp16)
    configs = [
        config for tile in heuristics.list_tiles(problem) for config in heuristics.list_kernel_configs(problem, tile)
    ]
    for config in (config for config in configs if config.split_k == split_k):
        monkeypatch.setattr(heuristics, "select_kernel_config", lambda *_, config=config: config)
        clear_plan_cache()
        check_projection(stream, attn, host_weight)
    clear_plan_cache()


@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("token_count", [3, 100])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("head_dim", [8, 24, 40, 80])
def test_heads_that_are_not_whole_blocks(stream, head_dim, dtype, token_count, token_major):
    host_weight = make_random_weight("q8_0", (64, 32 * head_dim))
    if token_major:
        attn = make_normal_array((token_count, 32, head_dim), dtype)
        check_projection(stream, attn, host_weight, view=lambda x: x.transpose(1, 0, 2))
    else:
        check_projection(stream, make_normal_array((32, token_count, head_dim), dtype), host_weight)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("quant", "attn_shape"), [("q4_k", (2, 16, 3, 80)), ("q6_k", (8, 5, 96)), ("f16", (2, 3, 3, 24))], ids=str
)
def test_heads_that_straddle_the_blocks_of_other_types(stream, quant, attn_shape):
    host_weight = make_random_weight(quant, (40, attn_shape[-3] * attn_shape[-1]))
    check_projection(stream, make_normal_array(attn_shape), host_weight)


VIEWS = {
    "token-major": ((70, 6, 64), lambda x: x.transpose(1, 0, 2)),
    "a slice of each axis": ((8, 90, 96), lambda x: x[1:7, 10:80, 32:]),
    "a batch of single tokens": ((20, 6, 1, 64), lambda x: x),
    "a token-major batch": ((5, 37, 6, 64), lambda x: x.transpose(0, 2, 1, 3)),
    "reversed heads": ((6, 70, 64), lambda x: x[::-1]),
    "an odd offset": ((6, 70, 67), lambda x: x[..., 3:]),
}


@each_dtype
@pytest.mark.parametrize("name", VIEWS)
def test_views_give_the_same_bits_as_copies(stream, name, dtype):
    (shape, view), host_weight = VIEWS[name], make_random_weight("q5_0", (200, 384))
    attn = make_normal_array(shape, dtype)
    assert_same_bits(
        check_projection(stream, attn, host_weight, view=view),
        check_projection(stream, view(attn).copy(), host_weight, misaligned=True),
    )


@pytest.mark.parametrize("token_count", [3, 40000])
@pytest.mark.parametrize("first_column", [8, 5])
def test_a_strided_output_is_written_and_its_gaps_are_not(stream, first_column, token_count):
    attn, host_weight = make_normal_array((2, token_count, 32)), make_random_weight("q8_0", (72, 64))
    buffer = GuardedAllocator(stream).array((token_count, 96), BF16)
    out = buffer[:, first_column : first_column + 72]
    cudrv.project_heads(
        cudrv.to_device(attn, stream=stream), upload_weight(host_weight, stream), out=out, stream=stream
    )
    assert_close(out.numpy(stream=stream), attn, host_weight)
    assert (
        np.delete(to_bits(buffer.numpy(stream=stream)), np.s_[first_column : first_column + 72], axis=1) == 0xFFFF
    ).all()


@each_quant
@pytest.mark.parametrize("token_count", [1, 200])
@pytest.mark.parametrize(
    ("dtype", "value", "scale", "code"),
    [
        (F32, 3000, 1, 1),
        (F32, 3.4e38, 2**-10, 15),
        (BF16, 2.0**127, 2**-10, 15),
        (F16, 2**-12, 60000, 15),
        (F16, 60000, 2**-24, 1),
    ],
    ids=str,
)
def test_nothing_overflows_where_the_result_fits(stream, dtype, value, scale, code, token_count, quant):
    actual = check_projection(
        stream, np.full((1, token_count, 32), value, dtype), make_uniform_weight(quant, (3, 32), scale, code)
    )
    np.testing.assert_allclose(actual.astype(np.float64), 32.0 * value * scale * code, rtol=L2_LIMITS[dtype])


@pytest.mark.parametrize("token_count", [4, 200])
def test_a_scale_that_bf16_cannot_hold_adds_no_common_error(stream, token_count):
    host_weight = make_random_weight("q8_0", (256, 512))
    host_weight.blocks[..., :2].view(F16)[...] = 1 + 2**-8
    check_projection(stream, make_normal_array((4, token_count, 128)), host_weight)


def test_float32_stays_accurate_over_many_columns(stream):
    check_projection(
        stream, np.abs(make_normal_array((256, 40, 128), F32)), make_uniform_weight("q8_0", (16, 32768), 0.01, 15)
    )


@each_quant
@pytest.mark.parametrize("token_count", [8, 9])
def test_a_nan_stays_in_its_token_and_nothing_past_the_blocks_is_read(stream, token_count, quant):
    attn, host_weight = make_normal_array((14, token_count, 64)), make_random_weight(quant, (100, 896))
    attn[13, 2, 63] = np.nan
    guarded = GuardedAllocator(stream, misaligned=True)
    weight = cudrv.QuantizedWeight.from_blocks(
        guarded.copy_of(host_weight.blocks), quant, host_weight.shape, stream=stream
    )
    actual = cudrv.project_heads(cudrv.to_device(attn, stream=stream), weight, stream=stream).numpy(stream=stream)
    assert np.isnan(actual[2]).all()
    assert_close(np.delete(actual, 2, axis=0), np.delete(attn, 2, axis=1), host_weight)


def test_more_tokens_than_the_grid_y_limit(stream):
    check_projection(stream, make_normal_array((1, 65537, 32)), make_random_weight("q5_0", (24, 32)))


@each_dtype
@pytest.mark.parametrize("shape", [(896, 896), (4096, 4096)], ids=str)
def test_a_token_has_the_same_bits_in_any_batch_up_to_32(stream, shape, dtype):
    weight = upload_weight(make_random_weight("q5_0", shape), stream)
    attn = cudrv.to_device(make_normal_array((shape[1] // 64, 64, 64), dtype), stream=stream)
    single_token = cudrv.project_heads(attn[:, 7:8], weight, stream=stream).numpy(stream=stream)[0]
    for token_count in (8, 9, 32):
        assert_same_bits(
            cudrv.project_heads(attn[:, :token_count], weight, stream=stream).numpy(stream=stream)[7], single_token
        )
    larger = cudrv.project_heads(attn, weight, stream=stream).numpy(stream=stream)[7].astype(F32)
    assert np.linalg.norm(larger - single_token.astype(F32)) <= 2 * L2_LIMITS[dtype] * np.linalg.norm(larger)


@pytest.mark.parametrize("token_count", [4, 64, 700])
def test_a_replayed_chain_of_overlapping_launches_equals_the_steps_alone(stream, token_count):
    weight = upload_weight(
        reference.QuantizedWeight.from_float(make_normal_array((1024, 1024), F32) / 32, "q8_0"), stream
    )
    start = make_normal_array((token_count, 1024))
    buffers = [cudrv.to_device(start, stream=stream) for _ in range(2)]

    def run_step(i):
        attn = buffers[i % 2].reshape(token_count, 8, 128).transpose(1, 0, 2)
        return cudrv.project_heads(attn, weight, out=buffers[1 - i % 2], stream=stream)

    expected = [run_step(i).numpy(stream=stream) for i in range(10)][-1]
    assert np.isfinite(expected).all()
    with cudrv.capture(stream) as graph:
        results = [run_step(i) for i in range(10)]
    for _ in range(20):
        buffers[0].copy_from(start, stream=stream)
        graph.replay(stream=stream)
        assert_same_bits(results[-1].numpy(stream=stream), expected)


@pytest.mark.parametrize(
    ("attn_shape", "feature_count"), [((2, 0, 32), 8), ((0, 2, 3, 32), 8), ((2, 3, 32), 0)], ids=str
)
def test_empty_input(stream, attn_shape, feature_count):
    assert (
        check_projection(stream, make_normal_array(attn_shape), make_random_weight("q5_0", (feature_count, 64))).size
        == 0
    )


@pytest.mark.large
def test_activations_and_output_past_2_to_the_31_elements(stream):
    attn, host_weight = (
        timing.make_normal_array(((1 << 21) + 3, 8, 128), BF16, stream=stream),
        make_random_weight("q8_0", (1024, 1024)),
    )
    out = cudrv.project_heads(attn.transpose(1, 0, 2), upload_weight(host_weight, stream), stream=stream)
    assert_close(out[-5:].numpy(stream=stream), attn[-5:].numpy(stream=stream).transpose(1, 0, 2), host_weight)


@pytest.mark.large
def test_weights_past_2_to_the_31_bytes(stream):
    tail, attn = make_random_weight("q8_0", (24, 8192)), make_normal_array((64, 2, 128))
    blocks = cudrv.zeros(((1 << 18) + 24, *tail.blocks.shape[1:]), np.uint8, stream=stream)
    blocks[-24:].copy_from(tail.blocks, stream=stream)
    weight = cudrv.QuantizedWeight.from_blocks(blocks, "q8_0", (len(blocks), 8192), stream=stream)
    out = cudrv.project_heads(cudrv.to_device(attn, stream=stream), weight, stream=stream)
    assert_close(out.numpy(stream=stream)[:, -24:], attn, tail)
    last = cudrv.dequantize_rows(weight, cudrv.to_device([len(blocks) - 1], stream=stream), stream=stream)
    assert_same_bits(last.numpy(stream=stream), reference.dequantize_rows(tail, [23]))


@pytest.mark.sanitize
@each_quant
@each_dtype
@pytest.mark.parametrize(("shape", "misaligned"), [((37, 96), True), ((130, 1184), False)], ids=str)
def test_dequantize_rows_is_exact_for_any_bytes(stream, shape, misaligned, dtype, quant):
    host_weight, guarded = make_random_weight(quant, shape), GuardedAllocator(stream, misaligned)
    host_weight.blocks[...] = np.random.default_rng(0).integers(0, 256, host_weight.blocks.shape)
    weight = upload_weight(host_weight, stream)
    for rows in (None, np.array([36, 0, 5, 5], np.int32), np.arange(30, 0, -1)):
        expected = reference.dequantize_rows(host_weight, rows, dtype=dtype)
        out, device_rows = guarded.array(expected.shape, dtype), None if rows is None else guarded.copy_of(rows)
        cudrv.dequantize_rows(weight, device_rows, dtype=dtype, out=out, stream=stream)
        assert_same_bits(out.numpy(stream=stream), expected)
    guarded.assert_intact()


@each_dtype
@pytest.mark.parametrize("gap", [1, 2, 4, 8])
def test_dequantize_rows_into_rows_of_any_pitch(stream, gap, dtype):
    host_weight, buffer = make_random_weight("q5_0", (37, 608)), GuardedAllocator(stream).array((37, 608 + gap), dtype)
    cudrv.dequantize_rows(upload_weight(host_weight, stream), dtype=dtype, out=buffer[:, :608], stream=stream)
    actual = buffer.numpy(stream=stream)
    assert_same_bits(actual[:, :608], reference.dequantize_rows(host_weight, dtype=dtype))
    assert (actual.view(np.uint8)[:, 608 * dtype.itemsize :] == 0xFF).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("invalid_index", [-1, 20, 1 << 32])
def test_an_invalid_row_index_gives_nan_and_an_error(stream, invalid_index):
    host_weight = make_random_weight("q5_0", (20, 64))
    out = cudrv.dequantize_rows(
        upload_weight(host_weight, stream), cudrv.to_device([3, invalid_index], stream=stream), stream=stream
    )
    with pytest.raises(cudrv.InvalidInputError, match=f"dequantize_rows: .* found {invalid_index}$"):
        cudrv.synchronize(stream)
    assert np.isnan(out.numpy(stream=stream)[1]).all()
    assert_same_bits(out.numpy(stream=stream)[:1], reference.dequantize_rows(host_weight, [3]))


@each_quant
def test_every_source_of_a_weight_gives_the_same_one(stream, tmp_path, quant):
    matrix, ggml_type = make_normal_array((576, 576), F32), gguf.GGMLQuantizationType[quant.upper()]
    blocks = gguf.quantize(matrix, ggml_type)
    path = write_gguf(tmp_path / "model.gguf", {"attn_output": (blocks, ggml_type)})
    for weight in (
        cudrv.QuantizedWeight.from_gguf(path, "attn_output", stream=stream),
        cudrv.QuantizedWeight.from_blocks(blocks.tobytes(), quant, matrix.shape, stream=stream),
        cudrv.QuantizedWeight.from_float(matrix, quant, stream=stream),
        cudrv.QuantizedWeight.from_float(cudrv.to_device(matrix, stream=stream), quant, stream=stream),
    ):
        assert (weight.quant, weight.shape, weight.nbytes) == (quant, matrix.shape, blocks.nbytes)
        assert_same_bits(
            cudrv.dequantize_rows(weight, stream=stream).numpy(stream=stream), gguf.dequantize(blocks, ggml_type)
        )


def test_invalid_operands_are_named(stream):
    host_weight = make_random_weight("q5_0", (64, 64))
    weight, attn = upload_weight(host_weight, stream), cudrv.zeros((2, 4, 33), BF16, stream=stream)[..., :32]
    with pytest.raises(TypeError, match=r"weight is a cudrv\.(ops\.gguf\.)?reference"):
        cudrv.project_heads(attn, host_weight, stream=stream)
    with pytest.raises(ValueError, match="workspace has 16 bytes; it must have at least 512"):
        cudrv.project_heads(attn, weight, workspace=cudrv.empty(8, BF16, stream=stream), stream=stream)
    square = cudrv.zeros((1, 4, 64), BF16, stream=stream)
    with pytest.raises(ValueError, match="out overlaps attn"):
        cudrv.project_heads(square, weight, out=square[0], stream=stream)
    with cudrv.capture(stream), pytest.raises(ValueError, match="building a QuantizedWeight is not possible"):
        upload_weight(host_weight, stream)
