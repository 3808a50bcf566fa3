"""The grouped GEMMs against the reference, in poisoned and guarded buffers."""

import numpy as np
import pytest

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import BF16, E4M3, E5M2, F16, F32, FLOAT_TYPES, I32
from cudrv.ops.fp8.group_spec import ALIGNMENTS
from cudrv.ops.fp8.spec import SCALE_LAYOUTS
from cudrv.ops.gemm import heuristics
from tests.helpers import (
    GuardedAllocator,
    assert_same_bits,
    make_normal_array,
    make_random_chooser,
    to_bits,
)
from tests.ops.gemm.helpers import (
    L2_LIMITS,
    OPS,
    assert_close,
    check_gemm,
    compute_expected,
    get_written_index,
    make_operands,
    make_scaled_array,
    make_skewed_sizes,
    poison_padding,
    run_gemm,
    upload_quantized,
)

FORWARD, DGRAD, WGRAD = OPS
# The mean size selects the tile configuration. Each list has empty groups, and a group of several tiles.
GROUP_SIZES = {
    "mean 5": [0, 1, 37, 0, 8, 9, 0, 0, 2, 3, 0, 0],
    "mean 30": [17, 0, 1, 150, 0, 33, 8],
    "mean 80": [0, 65, 280, 1, 64],
    "mean 200": [129, 0, 553, 1, 256, 273],
}

pytestmark = pytest.mark.gpu
each_op = pytest.mark.parametrize("op", OPS)
each_configuration = pytest.mark.parametrize("sizes", GROUP_SIZES.values(), ids=GROUP_SIZES)


@pytest.fixture
def allocator(stream):
    return GuardedAllocator(stream)


@pytest.mark.sanitize
@each_op
@each_configuration
def test_each_configuration(allocator, op, sizes):
    check_gemm(allocator, op, make_operands(op, sizes, 400, 272, unused_row_count=3))


@each_op
@each_configuration
def test_the_l2_error_on_normal_data(allocator, op, sizes):
    output_size, input_size = {FORWARD: (64, 1024), DGRAD: (1024, 64), WGRAD: (128, 128)}[op]
    rows = reference.group_quantize(
        make_normal_array((sum(sizes), max(output_size, input_size))), sizes, columnwise=True
    )
    if op == WGRAD:
        other = reference.group_quantize(make_normal_array(rows.layout.shape, seed=1), sizes, columnwise=True)
    else:
        weights = make_normal_array((len(sizes), output_size, input_size), seed=1)
        other = reference.group_quantize(weights, block="2d", columnwise=True)
    actual = run_gemm(allocator, op, (rows, other)).astype(F32)
    expected = getattr(reference, op)(rows, other, dtype=F32)[get_written_index(op, rows)]
    assert np.linalg.norm(actual - expected) <= L2_LIMITS[BF16] * np.linalg.norm(expected)


@pytest.mark.parametrize(("sm_count", "max_cluster_size"), [(1, 1), pytest.param(5, 8, marks=pytest.mark.sanitize)])
@pytest.mark.parametrize("op", [FORWARD, WGRAD])
@each_configuration
def test_more_tiles_than_blocks(allocator, set_properties, op, sizes, sm_count, max_cluster_size):
    set_properties(sm_count, max_cluster_size)
    check_gemm(allocator, op, make_operands(op, sizes, 656, 528))


@pytest.mark.sanitize
@pytest.mark.parametrize("input_size", [640, 1168])
@pytest.mark.parametrize("sizes", [GROUP_SIZES["mean 5"], GROUP_SIZES["mean 30"]], ids=["mean 5", "mean 30"])
def test_short_tiles_from_a_counter(allocator, set_properties, monkeypatch, sizes, input_size):
    monkeypatch.setattr(heuristics, "MIN_COUNTER_BYTES", 0)
    set_properties(3, 8)
    check_gemm(allocator, FORWARD, make_operands(FORWARD, sizes, 272, input_size))


@pytest.mark.parametrize("row_count", [*range(113, 257, 16), 128, 256, 257, 273, 289, 385, 513, 545, 561, 577])
@pytest.mark.parametrize(("empty_group_count", "dtype"), [(0, BF16), (0, F32), (7, BF16)], ids=str)
def test_each_height_of_a_last_tile(allocator, row_count, empty_group_count, dtype):
    sizes = [row_count, row_count + 15] + [0] * empty_group_count
    check_gemm(allocator, FORWARD, make_operands(FORWARD, sizes, 272, 256), dtype=dtype)


@pytest.mark.parametrize("alignment", ALIGNMENTS)
@pytest.mark.parametrize("scale_layout", SCALE_LAYOUTS)
@each_configuration
def test_each_alignment_and_scale_layout(allocator, sizes, scale_layout, alignment):
    options = {"alignment": alignment, "scale_layouts": (scale_layout, scale_layout)}
    check_gemm(allocator, FORWARD, make_operands(FORWARD, sizes, 136, 272, **options))


@pytest.mark.parametrize("scale_layouts", [SCALE_LAYOUTS, SCALE_LAYOUTS[::-1]], ids=str)
@each_op
def test_operands_in_different_scale_layouts(allocator, op, scale_layouts):
    check_gemm(allocator, op, make_operands(op, [130, 0, 300], 656, 272, scale_layouts=scale_layouts))


@pytest.mark.parametrize(("fp8_types", "dtype"), [((E5M2, E4M3), F16), ((E4M3, E5M2), F32)], ids=str)
@pytest.mark.parametrize("op", [FORWARD, WGRAD])
@each_configuration
def test_other_types(allocator, op, sizes, fp8_types, dtype):
    check_gemm(allocator, op, make_operands(op, sizes, 144, 272, fp8_types=fp8_types), dtype=dtype)


@each_op
def test_e5m2_on_both_sides(allocator, op):
    check_gemm(allocator, op, make_operands(op, [130, 200], 144, 272, fp8_types=(E5M2, E5M2)))


@pytest.mark.parametrize(("bias_type", "output_size"), list(zip(FLOAT_TYPES, (1, 131, 264), strict=True)), ids=str)
@each_configuration
def test_bias_and_odd_output_sizes(allocator, sizes, bias_type, output_size):
    bias = make_normal_array((len(sizes), output_size), bias_type)
    check_gemm(allocator, FORWARD, make_operands(FORWARD, sizes, output_size, 144), bias=bias)


@pytest.mark.parametrize("width", [16, 112, 1168])
@each_op
@each_configuration
def test_short_and_partial_sums(allocator, op, sizes, width):
    check_gemm(allocator, op, make_operands(op, sizes, *((width, 48) if op == DGRAD else (48, width))))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("is_misaligned", "extra_columns", "reverse_rows"), [(False, 8, False), (False, 3, True), (True, 0, False)]
)
@pytest.mark.parametrize("op", [FORWARD, WGRAD])
@each_configuration
def test_strided_and_misaligned_outputs(stream, op, sizes, is_misaligned, extra_columns, reverse_rows):
    allocator, operands = GuardedAllocator(stream, is_misaligned), make_operands(op, sizes, 144, 80)
    check_gemm(allocator, op, operands, extra_columns=extra_columns, reverse_rows=reverse_rows)


@pytest.mark.parametrize(("group_count", "row_count"), [(1, 3), (1, 700), (33, 4000), (257, 6000), (1500, 900)])
@each_op
def test_group_counts(allocator, op, group_count, row_count):
    sizes = make_skewed_sizes(np.random.default_rng(group_count), group_count, row_count)
    check_gemm(allocator, op, make_operands(op, sizes, 16, 32, unused_row_count=0))


@pytest.mark.parametrize("seed", range(36))
def test_random_problems(allocator, set_properties, seed):
    (rng, choose), op = make_random_chooser(seed), OPS[seed % 3]
    set_properties(choose(3, 8, 132))
    group_count = int(2 ** rng.uniform(0, 4))
    sizes = make_skewed_sizes(rng, group_count, group_count * int(2 ** rng.uniform(0, 8.5)))
    output_size, input_size = (16 * int(2 ** rng.uniform(0, 5.5)) for _ in range(2))
    if op == FORWARD:
        output_size -= choose(0, 0, 1, 8)
    options = {
        "unused_row_count": choose(None, 0, 200),
        "alignment": choose(*ALIGNMENTS),
        "scale_layouts": (choose(*SCALE_LAYOUTS), choose(*SCALE_LAYOUTS)),
    }
    operands = make_operands(op, sizes, output_size, input_size, **options, seed=seed)
    check_gemm(allocator, op, operands, extra_columns=choose(0, 0, 1, 8))


@pytest.mark.parametrize("op", [FORWARD, DGRAD])
def test_a_matrix_is_one_group_and_the_result_is_allocated(allocator, stream, op):
    rng = np.random.default_rng(0)
    rows = reference.group_quantize(make_scaled_array(rng, (200, 272), (1, 128)))
    weight = reference.group_quantize(make_scaled_array(rng, (272, 272), (128, 128)), block="2d", columnwise=True)
    actual = getattr(cudrv, op)(upload_quantized(allocator, rows), upload_quantized(allocator, weight), stream=stream)
    assert (actual.shape, actual.dtype) == ((256, 272), BF16)
    assert_close(actual.numpy(stream=stream)[:200], *(each[:200] for each in compute_expected(op, (rows, weight))))


def test_wgrad_operands_of_different_capacities(allocator):
    g, _ = make_operands(WGRAD, [130, 0, 5], 144, 80)
    _, a = make_operands(WGRAD, [130, 0, 5], 144, 80, unused_row_count=300)
    assert g.layout.padded_rows != a.layout.padded_rows
    check_gemm(allocator, WGRAD, (g, a))
    check_gemm(allocator, WGRAD, (a, g))


@pytest.mark.sanitize
@pytest.mark.parametrize("unused_row_count", [None, 0, 40, 900])
@each_op
def test_no_rows(allocator, op, unused_row_count):
    actual = check_gemm(allocator, op, make_operands(op, [0, 0, 0], 48, 32, unused_row_count=unused_row_count))
    assert not to_bits(actual).any()


@pytest.mark.parametrize(("output_size", "input_size"), [(0, 32), (48, 0)])
@each_op
def test_an_empty_axis(allocator, op, output_size, input_size):
    check_gemm(allocator, op, make_operands(op, [5, 0, 130], output_size, input_size))


def test_an_empty_sum_gives_the_bias(allocator):
    sizes, bias = [5, 0, 130], make_normal_array((3, 48))
    actual = run_gemm(allocator, FORWARD, make_operands(FORWARD, sizes, 48, 0), bias=bias)
    assert_same_bits(actual, bias.repeat(sizes, axis=0))


@pytest.mark.sanitize
@pytest.mark.parametrize("sizes", [[5, 0, 130], [0, 0, 0]], ids=str)
def test_an_empty_expert_has_a_zero_gradient(allocator, sizes):
    operands = make_operands(WGRAD, sizes, 144, 272, unused_row_count=135 - sum(sizes))
    assert not to_bits(check_gemm(allocator, WGRAD, operands))[np.equal(sizes, 0)].any()


@pytest.mark.sanitize
@pytest.mark.parametrize("extra_columns", [0, 3])
@pytest.mark.parametrize("sizes", [[5, 0, 130], [0, 0, 0], [700, 300, 0]], ids=str)
def test_accumulation_leaves_an_empty_expert_unchanged(allocator, sizes, extra_columns):
    operands, initial = make_operands(WGRAD, sizes, 144, 272, unused_row_count=9), make_normal_array((3, 144, 272), F32)
    actual = check_gemm(allocator, WGRAD, operands, dtype=F32, initial=initial, extra_columns=extra_columns)
    assert_same_bits(actual[np.equal(sizes, 0)], initial[np.equal(sizes, 0)])


@pytest.mark.parametrize(("op", "row_count"), [(FORWARD, 1), (FORWARD, 30), (FORWARD, 80), (FORWARD, 200), (WGRAD, 16)])
def test_a_long_sum_keeps_its_small_terms(allocator, op, row_count):
    values = np.ones((row_count, 8192), F32)
    values[:, 0] = 448
    # This epsilon makes every scale 1.
    options = {"epsilon": 448.0, "rowwise": op == FORWARD, "columnwise": op == WGRAD}
    first = reference.group_quantize(values.T if op == WGRAD else values, **options)
    second = first if op == WGRAD else reference.group_quantize(values, block="2d", **options)
    actual = run_gemm(allocator, op, (first, second), dtype=F32)
    assert 208768 <= actual.min() <= actual.max() <= 208895


@each_op
@pytest.mark.parametrize("sizes", [[1, 33], *GROUP_SIZES.values()], ids=["1 and 33", *GROUP_SIZES])
def test_nan_in_padding_does_not_reach_a_result(allocator, op, sizes):
    operands = make_operands(op, sizes, 144, 272)
    expected = check_gemm(allocator, op, operands)
    assert_same_bits(run_gemm(allocator, op, list(map(poison_padding, operands))), expected)


@each_configuration
def test_nan_in_a_row_stays_in_that_row(allocator, sizes):
    a, w = make_operands(FORWARD, sizes, 144, 272, alignment=8)
    expected = run_gemm(allocator, FORWARD, (a, w))
    a.rowwise[get_written_index(FORWARD, a)[1], 200] = np.nan
    actual = run_gemm(allocator, FORWARD, (a, w))
    assert np.isnan(actual[1]).all()
    assert_same_bits(np.delete(actual, 1, axis=0), np.delete(expected, 1, axis=0))


@each_op
@each_configuration
def test_every_run_gives_the_same_bits(allocator, stream, op, sizes):
    operands = make_operands(op, sizes, 272, 1040)
    device_operands = [upload_quantized(allocator, operand) for operand in operands]
    results = [getattr(cudrv, op)(*device_operands, stream=stream) for _ in range(4)]
    first, *others = (result.numpy(stream=stream)[get_written_index(op, operands[0])] for result in results)
    assert np.isfinite(first).all()
    for other in others:
        assert_same_bits(other, first)


def assert_invalid_sizes_are_reported(allocator, op, operands, operand_sizes):
    """`operand_sizes` replace the device sizes of the leading operands."""
    stream, device_operands = allocator.stream, [upload_quantized(allocator, operand) for operand in operands]
    expected, magnitudes = compute_expected(op, operands)
    # Zeros, since poison is a NaN too.
    out = allocator.copy_of(np.zeros(expected.shape, BF16))
    workspace = allocator.workspace(cudrv.group_gemm_workspace_bytes(len(operand_sizes[0])))
    for operand, sizes in zip(device_operands, operand_sizes, strict=False):
        operand.groups.sizes.copy_from(np.array(sizes, I32), stream=stream)
    getattr(cudrv, op)(*device_operands, out=out, workspace=workspace, stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match="size"):
        cudrv.synchronize(stream)
    assert np.isnan(out.numpy(stream=stream)).all()

    for device_operand, operand in zip(device_operands, operands, strict=True):
        device_operand.groups.sizes.copy_from(operand.groups.sizes, stream=stream)
    getattr(cudrv, op)(*device_operands, out=out, workspace=workspace, stream=stream)
    index = get_written_index(op, operands[0])
    assert_close(out.numpy(stream=stream)[index], expected[index], magnitudes[index])
    allocator.assert_intact()


@pytest.mark.sanitize
@pytest.mark.parametrize("invalid_sizes", [[4, -1, 4], [4, 100_000, 4], [2**31 - 1, 2**31 - 1, 4]], ids=str)
@pytest.mark.parametrize(("op", "size"), [(FORWARD, 4), (FORWARD, 200), (DGRAD, 30), (WGRAD, 200)])
def test_invalid_sizes_give_nan_and_an_error(allocator, op, size, invalid_sizes):
    operands = make_operands(op, [size] * 3, 144, 80, unused_row_count=0)
    assert_invalid_sizes_are_reported(allocator, op, operands, [invalid_sizes] * (2 if op == WGRAD else 1))


@pytest.mark.sanitize
def test_wgrad_sizes_that_differ_give_nan_and_an_error(allocator):
    operands = make_operands(WGRAD, [5, 0, 130], 144, 80, unused_row_count=0)
    assert_invalid_sizes_are_reported(allocator, WGRAD, operands, [[5, 0, 130], [4, 0, 131]])


@each_configuration
def test_one_graph_serves_any_sizes(allocator, stream, sizes):
    rng, row_count, group_count = np.random.default_rng(0), sum(sizes), len(sizes)
    x, grad = (make_scaled_array(rng, (row_count, width), (1, 128)).astype(BF16) for width in (144, 272))
    weights = make_scaled_array(rng, (group_count, 272, 144), (128, 128))
    w = reference.group_quantize(weights, block="2d", columnwise=True)
    device_x, device_grad, device_sizes = map(allocator.copy_of, (x, grad, np.array(sizes, I32)))
    device_w = upload_quantized(allocator, w)

    def call_ops():
        a, g = (
            cudrv.group_quantize(each, device_sizes, columnwise=True, stream=stream) for each in (device_x, device_grad)
        )
        return [getattr(cudrv, op)(*pair, stream=stream) for op, pair in pair_operands(a, g, device_w)]

    def pair_operands(a, g, w):
        return zip(OPS, [(a, w), (g, w), (g, a)], strict=True)

    with cudrv.capture(stream) as graph:
        results = call_ops()
    last_only = [0] * (group_count - 1) + [row_count]
    for new_sizes in (sizes, last_only, [0] * group_count, make_skewed_sizes(rng, group_count, row_count // 2)):
        device_sizes.copy_from(np.array(new_sizes, I32), stream=stream)
        graph.replay(stream=stream)
        a, g = (reference.group_quantize(each, reference.DeviceSizes(new_sizes), columnwise=True) for each in (x, grad))
        for result, (op, operands) in zip(results, pair_operands(a, g, w), strict=True):
            index = get_written_index(op, a)
            assert_close(result.numpy(stream=stream)[index], *(each[index] for each in compute_expected(op, operands)))


@pytest.mark.large
def test_past_2_to_the_31_elements(stream):
    """Every operand and result has [129, 4096, 4096] elements. The results overwrite the unquantized values."""
    values = timing.make_normal_array((129, 4096, 4096), BF16, stream=stream)
    last_group = values[-1].numpy(stream=stream)
    rows = cudrv.group_quantize(values, columnwise=True, stream=stream)
    weights = cudrv.group_quantize(values, block="2d", columnwise=True, stream=stream)
    last, previous = np.s_[-128:], np.s_[-256:-128]
    corner_values = {
        FORWARD: (last_group[last], last_group[previous]),
        DGRAD: (last_group[last], last_group[:, previous]),
        WGRAD: (last_group[:, last], last_group[:, previous]),
    }
    for op, (first, second) in corner_values.items():
        out = values if op == WGRAD else values.reshape(-1, 4096)
        getattr(cudrv, op)(rows, rows if op == WGRAD else weights, out=out, stream=stream)
        operands = (
            reference.group_quantize(first, columnwise=True),
            reference.group_quantize(second, block="1d" if op == WGRAD else "2d", columnwise=True),
        )
        expected, magnitudes = (each.reshape(128, 128) for each in compute_expected(op, operands))
        assert_close(values[-1, last, previous].numpy(stream=stream), expected, magnitudes)
