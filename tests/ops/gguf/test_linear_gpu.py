"""`linear` with every GGUF type, against float64 on the dequantized weights.

A residual is a kernel variant of its own, so the tests that force a tile all have one, and share their cubins.
"""

import gguf
import numpy as np
import pytest

import cudrv
from cudrv.core.arithmetic import ceil_div
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES, U8
from cudrv.ops.common.rounding import round_to
from cudrv.ops.gguf.weight_formats import FORMATS
from tests.helpers import POISON, GuardedAllocator, assert_same_bits, make_normal_array, make_random_chooser
from tests.ops.gguf.helpers import (
    TILE_CLASSES,
    assert_close_product,
    each_dtype,
    each_format,
    force_sample_tile,
    get_column_multiple,
    upload_weight,
)
from tools.random_weights import make_centered_weight, make_random_weight

pytestmark = pytest.mark.gpu

# More than one tile of the class, and a partial one.
TOKEN_COUNTS = {"decode": 37, "batch": 139, "prefill": 269}
each_tile_class = pytest.mark.parametrize("tile_class", TILE_CLASSES)


def get_ragged_column_count(quant, minimum):
    """An odd number of the type's blocks, so that the last stage of a pipeline is partial."""
    multiple = get_column_multiple(quant)
    return multiple * (ceil_div(minimum, multiple) | 1)


def check_linear(stream, x, host_weight, bias=None, residual=None, *, in_place=False, misaligned=False):
    guarded = GuardedAllocator(stream, misaligned)
    device_bias, device_residual = (None if host is None else guarded.copy_of(host) for host in (bias, residual))
    out = device_residual if in_place else guarded.array((*x.shape[:-1], host_weight.shape[0]), x.dtype)
    weight = upload_weight(host_weight, stream)
    assert cudrv.linear(guarded.copy_of(x), weight, device_bias, device_residual, out=out, stream=stream) is out
    actual = out.numpy(stream=stream)
    assert_close_product(actual, x, host_weight, bias, residual)
    guarded.assert_intact()
    return actual


def check_product(stream, x, host_weight):
    """The residual is zero, so that it does not loosen the tolerance."""
    return check_linear(stream, x, host_weight, residual=np.zeros((*x.shape[:-1], host_weight.shape[0]), x.dtype))


def make_operands(quant, dtype, token_shape, weight_shape, seed=0):
    """x, the weight, the bias and the residual."""
    feature_count, column_count = weight_shape
    return (
        make_normal_array((*token_shape, column_count), dtype, seed),
        make_random_weight(quant, weight_shape, seed),
        make_normal_array(feature_count, dtype, seed + 1),
        make_normal_array((*token_shape, feature_count), dtype, seed + 2),
    )


@each_tile_class
@each_dtype
@each_format
def test_every_type_in_every_tile_class(stream, quant, dtype, tile_class):
    """The cases of one variant are one test, so that a single process compiles it."""
    weight_shape = 264, get_ragged_column_count(quant, 1100)
    x, host_weight, bias, residual = make_operands(quant, dtype, [TOKEN_COUNTS[tile_class]], weight_shape)
    # The offsets cancel the codes' mean, so each of the two terms is far larger than their sum.
    centered_weight = make_centered_weight(quant, (75, weight_shape[1]))
    shifted_x = (x.astype(F32) + 20).astype(dtype)
    for split_k in 1, 3:
        with force_sample_tile(tile_class, split_k):
            check_product(stream, x, host_weight)
            check_linear(stream, x, host_weight, bias, residual, in_place=True)
            check_product(stream, shifted_x, centered_weight)


@pytest.mark.parametrize("seed", range(96))
def test_random_cases(stream, seed):
    rng, choose = make_random_chooser(seed)
    quant = list(FORMATS)[seed % len(FORMATS)]
    multiple = get_column_multiple(quant)
    weight_shape = int(2 ** rng.uniform(0, 6)) * choose(1, 8), multiple * int(rng.integers(1, 2048 // multiple + 1))
    token_shape = choose((), (3,), (2, 3))
    token_shape += (int(2 ** rng.uniform(0, 7)),)
    x, host_weight, bias, residual = make_operands(quant, choose(*FLOAT_TYPES), token_shape, weight_shape, seed)
    bias = choose(None, bias, bias.astype(F32))
    in_place = choose(False, True)
    with force_sample_tile(choose(*TILE_CLASSES), choose(1, 1, 2, 5, 8)):
        check_linear(stream, x, host_weight, bias, residual, in_place=in_place, misaligned=seed % 7 == 0)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("quant", "dtype", "tile_class"),
    [
        ("q4_k", BF16, "decode"),
        ("q4_k", BF16, "batch"),
        ("q6_k", BF16, "prefill"),
        ("q2_k", F32, "decode"),
        ("q5_1", F32, "batch"),
        ("iq4_xs", F16, "batch"),
        ("f32", F16, "decode"),
    ],
    ids=str,
)
def test_small_cases(stream, quant, dtype, tile_class):
    weight_shape = 40, get_ragged_column_count(quant, 600)
    operands = make_operands(quant, dtype, [TOKEN_COUNTS[tile_class]], weight_shape)
    for split_k in 1, 2:
        with force_sample_tile(tile_class, split_k):
            check_linear(stream, *operands, in_place=split_k == 1)


@pytest.mark.parametrize("token_count", [1, 16, 64, 128, 700])
@pytest.mark.parametrize("quant", ["q4_k", "q6_k"])
def test_the_selected_config_of_a_large_layer(stream, quant, token_count):
    x, host_weight, bias, _ = make_operands(quant, BF16, [token_count], (2056, 2304))
    check_linear(stream, x, host_weight, bias)


def test_persistent_blocks_loop_over_tiles(stream, set_properties):
    set_properties(2)
    for tile_class in TILE_CLASSES:
        with force_sample_tile(tile_class):
            check_linear(stream, *make_operands("q4_k", BF16, [600], (520, 768)), in_place=True)


@pytest.mark.parametrize("tile_class", ["decode", "batch"])
@pytest.mark.parametrize(
    ("quant", "weight_scale", "x_scale"),
    [(quant, 2.0**16, 2.0**-10) for quant in ("bf16", "f32", "mxfp4", "q4_k")]
    + [(quant, 2.0**-28, 2.0**13) for quant in ("bf16", "f32", "mxfp4")],
)
def test_float16_activations_with_weights_outside_its_range(stream, quant, weight_scale, x_scale, tile_class):
    host_weight = make_random_weight(quant, (72, 256), scale=weight_scale)
    x = (make_normal_array((TOKEN_COUNTS[tile_class], 256), F32) * x_scale).astype(F16)
    assert upload_weight(host_weight, stream).exceeds_fp16
    with force_sample_tile(tile_class):
        check_product(stream, x, host_weight)


@each_format
def test_ordinary_weights_fit_float16(stream, quant):
    assert not upload_weight(make_centered_weight(quant, (72, 512)), stream).exceeds_fp16


@pytest.mark.parametrize("split_k", [1, 2])
@each_tile_class
def test_the_residual_is_added_before_the_rounding(stream, tile_class, split_k):
    """The product is 257, which bf16 rounds to 256, and the residual is -256."""
    matrix = np.zeros((72, 1024), F32)
    matrix[:, [0, -1]] = 256, 1
    weight = cudrv.QuantizedWeight.from_blocks(matrix.astype(BF16).view(U8), "bf16", matrix.shape, stream=stream)
    token_count = TOKEN_COUNTS[tile_class]
    x = cudrv.to_device(np.ones((token_count, 1024), BF16), stream=stream)
    residual = cudrv.to_device(np.full((token_count, 72), -256, BF16), stream=stream)
    with force_sample_tile(tile_class, split_k):
        actual = cudrv.linear(x, weight, residual=residual, stream=stream).numpy(stream=stream)
    assert_same_bits(actual, np.ones((token_count, 72), BF16))


# The leading axes of a buffer, and a view of it. The columns are cut afterwards.
VIEWS = {
    "one axis": ((), lambda array: array),
    "four axes": ((2, 3, 7), lambda array: array),
    "every other token": ((90,), lambda array: array[::2]),
    "a slice of each sequence": ((3, 50), lambda array: array[:, 5:45]),
    "transposed": ((21, 3), lambda array: array.transpose(1, 0, 2)),
    "reversed": ((45,), lambda array: array[::-1]),
}


@pytest.mark.parametrize("first_column", [8, 3])
@pytest.mark.parametrize("tile_class", ["decode", "batch"])
@pytest.mark.parametrize("name", VIEWS)
def test_strided_operands_give_the_same_bits_as_copies(stream, name, tile_class, first_column):
    token_shape, view_tokens = VIEWS[name]
    host_weight = make_random_weight("q4_k", (72, 512))
    guarded = GuardedAllocator(stream)
    x_buffer = make_normal_array((*token_shape, 528))
    residual_buffer = make_normal_array((*token_shape, 88), seed=1)
    out_buffer = guarded.array((*token_shape, 96), BF16)

    def view(array, column_count):
        return view_tokens(array)[..., first_column : first_column + column_count]

    x = view(guarded.copy_of(x_buffer), 512)
    residual = view(guarded.copy_of(residual_buffer), 72)
    with force_sample_tile(tile_class):
        dense = check_linear(stream, view(x_buffer, 512).copy(), host_weight, None, view(residual_buffer, 72).copy())
        cudrv.linear(x, upload_weight(host_weight, stream), None, residual, out=view(out_buffer, 72), stream=stream)
    expected = np.full(out_buffer.nbytes, POISON, U8).view(BF16).reshape(out_buffer.shape)
    view(expected, 72)[...] = dense
    assert_same_bits(out_buffer.numpy(stream=stream), expected)
    guarded.assert_intact()


def test_an_unaligned_input_is_copied_to_the_given_workspace(stream):
    x, host_weight, _, _ = make_operands("q4_k", BF16, [5], (72, 512))
    guarded = GuardedAllocator(stream, misaligned=True)
    workspace = guarded.workspace(cudrv.project_heads_workspace_bytes(x.shape, x.dtype))
    out = cudrv.linear(guarded.copy_of(x), upload_weight(host_weight, stream), workspace=workspace, stream=stream)
    assert_close_product(out.numpy(stream=stream), x, host_weight)
    guarded.assert_intact()


@pytest.mark.parametrize(("token_shape", "feature_count"), [((0,), 8), ((2, 0), 8), ((0, 3), 8), ((3,), 0)], ids=str)
def test_empty_input(stream, token_shape, feature_count):
    assert check_linear(stream, *make_operands("q4_k", BF16, token_shape, (feature_count, 256))).size == 0


@pytest.mark.parametrize("tile_class", ["decode", "batch"])
@pytest.mark.parametrize("quant", ["q4_k", "q5_1", "f16"])
def test_a_nan_stays_in_its_token(stream, quant, tile_class):
    weight_shape = 72, get_ragged_column_count(quant, 300)
    x, host_weight, _, residual = make_operands(quant, BF16, [TOKEN_COUNTS[tile_class]], weight_shape)
    x[2, 0] = np.nan
    device_x, device_residual = (cudrv.to_device(host, stream=stream) for host in (x, residual))
    with force_sample_tile(tile_class):
        out = cudrv.linear(device_x, upload_weight(host_weight, stream), None, device_residual, stream=stream)
    actual = out.numpy(stream=stream)
    assert np.isnan(actual[2]).all()
    other_tokens = np.arange(len(x)) != 2
    assert_close_product(actual[other_tokens], x[other_tokens], host_weight, residual[other_tokens])


@pytest.mark.parametrize(("quant", "dtype"), [("q4_k", BF16), ("q6_k", BF16), ("f16", F32)], ids=str)
def test_a_token_has_the_same_bits_in_any_batch_up_to_32_and_in_project_heads(stream, quant, dtype):
    host_x, host_weight, _, _ = make_operands(quant, dtype, [32], (520, 2304))
    x, weight = cudrv.to_device(host_x, stream=stream), upload_weight(host_weight, stream)
    single_token = check_linear(stream, host_x[7], host_weight)
    for token_count in 8, 9, 32:
        assert_same_bits(cudrv.linear(x[:token_count], weight, stream=stream).numpy(stream=stream)[7], single_token)
    attn = cudrv.to_device(host_x.reshape(32, 18, 128).swapaxes(0, 1), stream=stream)
    assert_same_bits(cudrv.project_heads(attn, weight, stream=stream).numpy(stream=stream)[7], single_token)


@pytest.mark.parametrize("split_k", [1, 3])
@each_tile_class
def test_a_replayed_chain_of_residual_updates_equals_the_steps_alone(stream, tile_class, split_k):
    """Each launch starts early, and reads what the two launches before it wrote."""
    weight = upload_weight(make_centered_weight("q4_k", (1024, 1024), scale=0.005), stream)
    starts = [make_normal_array((TOKEN_COUNTS[tile_class], 1024), seed=seed) for seed in range(2)]
    buffers = [cudrv.to_device(start, stream=stream) for start in starts]

    def run_step(index):
        out = buffers[1 - index % 2]
        return cudrv.linear(buffers[index % 2], weight, residual=out, out=out, stream=stream)

    with force_sample_tile(tile_class, split_k):
        expected = [run_step(index).numpy(stream=stream) for index in range(10)][-1]
        with cudrv.capture(stream) as graph:
            results = [run_step(index) for index in range(10)]
    assert np.isfinite(expected).all()
    for _ in range(10):
        for buffer, start in zip(buffers, starts, strict=True):
            buffer.copy_from(start, stream=stream)
        graph.replay(stream=stream)
        assert_same_bits(results[-1].numpy(stream=stream), expected)


def test_overlapping_operands_are_refused(stream):
    weight = upload_weight(make_random_weight("q4_k", (256, 256)), stream)
    x, buffer = cudrv.zeros((4, 256), BF16, stream=stream), cudrv.zeros((5, 256), BF16, stream=stream)
    with pytest.raises(ValueError, match="out overlaps x"):
        cudrv.linear(x, weight, residual=x, out=x, stream=stream)
    with pytest.raises(ValueError, match="out overlaps residual"):
        cudrv.linear(x, weight, residual=buffer[1:], out=buffer[:4], stream=stream)


@pytest.mark.parametrize("has_finite_scales", [pytest.param(True, marks=pytest.mark.sanitize), False])
@each_format
def test_dequantize_rows_equals_the_gguf_package(stream, quant, has_finite_scales):
    host_weight = make_random_weight(quant, (37, get_ragged_column_count(quant, 600)))
    if not has_finite_scales:
        host_weight.blocks[...] = np.random.default_rng(0).integers(0, 256, host_weight.blocks.shape)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(host_weight.blocks.reshape(37, -1), gguf.GGMLQuantizationType[quant.upper()])
    guarded = GuardedAllocator(stream)
    weight = cudrv.QuantizedWeight.from_blocks(guarded.copy_of(host_weight.blocks), *host_weight.layout, stream=stream)
    rows = np.array([36, 0, 5, 5, 16], np.int32)
    narrow_dtype = (BF16, F16)[list(FORMATS).index(quant) % 2]
    for device_rows, expected in (None, values), (guarded.copy_of(rows), round_to(values[rows], narrow_dtype)):
        out = guarded.array(expected.shape, expected.dtype)
        actual = cudrv.dequantize_rows(weight, device_rows, dtype=out.dtype, out=out, stream=stream).numpy(
            stream=stream
        )
        # A NaN's payload is not specified.
        is_nan = np.isnan(expected.astype(F32))
        assert np.isnan(actual[is_nan].astype(F32)).all()
        assert_same_bits(np.where(is_nan, expected, actual), expected)
    guarded.assert_intact()
