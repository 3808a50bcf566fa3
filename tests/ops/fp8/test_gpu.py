"""The FP8 kernels against the reference, byte for byte."""

import itertools

import numpy as np
import pytest

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import BF16, E4M3, E5M2, F16, F32, FLOAT_TYPES, FP8_TYPES, U8
from cudrv.core.plan import DeviceProperties
from tests.helpers import (
    POISON,
    GuardedAllocator,
    assert_same_bits,
    make_extreme_array,
    make_normal_array,
    make_random_chooser,
    override_properties,
    to_bits,
)
from tests.ops.fp8.helpers import DIRECTIONS, assert_quantized_equal, check_against_reference

pytestmark = pytest.mark.gpu

RAGGED = [1, 0, 127, 130, 128, 0, 600]
blocks = pytest.mark.parametrize("block", ["1d", "2d"])
directions = pytest.mark.parametrize("direction", DIRECTIONS)


@blocks
@directions
@pytest.mark.parametrize("dbias", [False, True])
@pytest.mark.parametrize("fp8_type", FP8_TYPES, ids=str)
@pytest.mark.parametrize("float_type", FLOAT_TYPES, ids=str)
def test_every_mode(stream, float_type, fp8_type, dbias, direction, block):
    options = {"block": block, "dtype": fp8_type, "dbias": dbias, **DIRECTIONS[direction]}
    check_against_reference(stream, make_extreme_array((sum(RAGGED), 400), float_type), RAGGED, **options)
    check_against_reference(
        stream, make_extreme_array((1100, 256), float_type, 1), RAGGED, size_source="int64", pow2_scales=True, **options
    )


@pytest.mark.sanitize
@blocks
@directions
@pytest.mark.parametrize(
    ("float_type", "columns", "misaligned"), [(BF16, 144, False), (F32, 48, False), (F16, 144, True)], ids=str
)
def test_each_load_path(stream, float_type, columns, misaligned, direction, block):
    options = {"block": block, "dbias": direction == "both", **DIRECTIONS[direction]}
    x = make_extreme_array((300, columns), float_type)
    check_against_reference(stream, x, [130, 0, 17, 140], size_source="int32", misaligned=misaligned, **options)


@pytest.mark.sanitize
@blocks
@directions
def test_blocks_that_process_several_tiles(stream, direction, block):
    sizes = np.random.default_rng(0).integers(0, 3, 120).tolist()
    x = make_extreme_array((sum(sizes) + 140, 1024))
    check_against_reference(stream, x, sizes, size_source="int32", block=block, **DIRECTIONS[direction])


@pytest.mark.sanitize
@blocks
@directions
def test_plans_for_one_sm_are_correct(stream, monkeypatch, direction, block):
    """With one SM, blocks loop over rows and columns even on a small input."""
    override_properties(monkeypatch, stream, DeviceProperties(sm_count=1))
    sizes = [200, *[0] * 500, 1, 17, 300, *[3, 0] * 10]
    x = make_extreme_array((sum(sizes) + 140, 656))
    check_against_reference(
        stream, x, sizes, size_source="int32", block=block, dbias=block == "2d", **DIRECTIONS[direction]
    )


@pytest.mark.parametrize("seed", range(500))
def test_random_shapes(stream, seed):
    rng, choose = make_random_chooser(seed)
    count = choose(1, 2, 5, 31, 32, 33, 70, 300)
    sizes = (rng.integers(0, 3 + 4000 // count, count) * rng.integers(0, 4, count).astype(bool)).tolist()
    sizes = choose(sizes, sizes, [size // 100 * 128 for size in sizes], sizes[:1] * count)
    size_source = choose("host", "int32", "int64", "padded")
    unused_row_count = {"host": 0, "padded": sum(-size % 128 for size in sizes) + choose(0, 128)}.get(
        size_source, choose(0, 1, 300)
    )
    columns, extra_columns = 16 * int(rng.integers(1, 50)), choose(0, 0, 8, 3)
    check_against_reference(
        stream,
        make_extreme_array((sum(sizes) + unused_row_count, columns + extra_columns), choose(*FLOAT_TYPES), seed),
        sizes,
        size_source=size_source,
        view=lambda x: x[:, :columns],
        misaligned=choose(False, False, False, True),
        float_type=choose(*FLOAT_TYPES),
        block=choose("1d", "2d"),
        dtype=choose(E4M3, E4M3, E5M2),
        pow2_scales=choose(False, True),
        epsilon=choose(0.0, 0.0, 1e-4, 3.0),
        dbias=choose(False, False, True),
        scale_layout=choose("transformer_engine", "deepgemm"),
        **choose(*DIRECTIONS.values()),
    )


@blocks
@directions
@pytest.mark.parametrize("float_type", [BF16, F32], ids=str)
def test_batches_of_many_waves(stream, float_type, direction, block):
    sizes = [3000, 1, 0, 1777, 512]
    check_against_reference(
        stream, make_extreme_array((sum(sizes), 2064), float_type), sizes, block=block, **DIRECTIONS[direction]
    )


@blocks
@pytest.mark.parametrize("size_source", ["host", "int64"])
@pytest.mark.parametrize("count", [1024, 2500])
def test_many_groups(stream, count, size_source, block):
    sizes = np.random.default_rng(count).choice([0, 1, 5, 128, 129], count, p=[0.5, 0.2, 0.2, 0.05, 0.05]).tolist()
    check_against_reference(
        stream,
        make_normal_array((sum(sizes), 128)),
        sizes,
        size_source=size_source,
        block=block,
        columnwise=True,
        dbias=True,
    )


@pytest.mark.parametrize("float_type", [BF16, F16], ids=str)
@pytest.mark.parametrize("fp8_type", FP8_TYPES, ids=str)
def test_every_16_bit_value(stream, float_type, fp8_type):
    x = np.arange(1 << 16, dtype=np.uint16).view(float_type).reshape(512, 128)
    check_against_reference(stream, x, columnwise=True, dtype=fp8_type)


@blocks
@pytest.mark.parametrize("size_source", ["host", "int32"])
@pytest.mark.parametrize("sizes", [[0, 128, 0, 256, 0], [0, 0, 0, 0, 0], []], ids=str)
def test_empty_groups(stream, sizes, size_source, block):
    check_against_reference(
        stream,
        make_normal_array((sum(sizes), 256)),
        sizes,
        size_source=size_source,
        block=block,
        columnwise=True,
        dbias=True,
    )


@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (0, 7, 32), (3, 0, 32)], ids=str)
def test_empty_input(stream, shape):
    check_against_reference(stream, np.zeros(shape, BF16), block="2d", columnwise=True, dbias=True)


def test_device_sizes_that_leave_every_row_unused(stream):
    check_against_reference(
        stream, make_normal_array((300, 128)), [0, 0], size_source="int32", block="2d", columnwise=True, dbias=True
    )


@blocks
def test_no_block_spans_two_groups(stream, block):
    x = make_normal_array((258, 256), F32)
    x[1:128] *= 1000
    q = check_against_reference(stream, x, [1, 127, 130], block=block, columnwise=True).numpy(stream=stream)
    single_group = reference.group_quantize(x[128:], block=block, columnwise=True).split()[0]
    assert_same_bits(q.split()[2].columnwise, single_group.columnwise)


def test_zero_blocks_have_scale_one(stream):
    x = np.zeros((256, 256), BF16)
    x[200, 3] = 1
    q = check_against_reference(stream, x, block="2d").numpy(stream=stream)
    assert np.count_nonzero(to_bits(q.rowwise)) == 1
    assert q.rowwise_scale_inv.tolist() == [1, 1, 0, 0, np.float32(1 / 448), 1, 0, 0]


@blocks
@pytest.mark.parametrize("shape", [(5, 128), (3, 384)], ids=str)
def test_padding_is_written_and_guards_are_not(stream, shape, block):
    q = check_against_reference(stream, make_normal_array(shape), block=block, columnwise=True).numpy(stream=stream)
    assert np.isfinite(q.rowwise_scale_inv).all()
    assert np.isfinite(q.columnwise_scale_inv).all()
    assert not to_bits(q.rowwise[shape[0] :]).any()


VIEWS = {
    "sliced columns": ((4, 576), lambda x: x[:, :512]),
    "sliced columns, many rows": ((200, 576), lambda x: x[:, 64:]),
    "odd offset": ((200, 200), lambda x: x[:, 3:163]),
    "every other row": ((400, 128), lambda x: x[::2]),
    "reversed rows": ((200, 128), lambda x: x[::-1]),
    "3-D": ((3, 130, 144), lambda x: x),
    "3-D of single rows": ((40, 1, 128), lambda x: x),
    "3-D with a gap between groups": ((3, 200, 256), lambda x: x[:, 8:140, :128]),
    "3-D with interleaved groups": ((130, 3, 128), lambda x: x.transpose(1, 0, 2)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_give_the_same_bits_as_copies(stream, name):
    shape, view = VIEWS[name]
    check_against_reference(stream, make_extreme_array(shape), view=view, columnwise=True, dbias=True)


@pytest.mark.parametrize("direction", ["rowwise", "columnwise"])
@pytest.mark.parametrize("name", VIEWS)
def test_dequantize_into_a_view_writes_only_the_view(stream, name, direction):
    shape, view = VIEWS[name]
    x = view(make_extreme_array(shape))
    q = cudrv.group_quantize(cudrv.to_device(x, stream=stream), columnwise=True, stream=stream)
    whole = GuardedAllocator(stream).array(shape, BF16)
    cudrv.group_dequantize(q, direction=direction, out=view(whole), stream=stream)
    expected = np.full(shape, 0xFFFF, np.uint16).view(BF16)
    to_bits(view(expected))[...] = to_bits(reference.group_dequantize(q.numpy(stream=stream), direction=direction))
    assert_same_bits(whole.numpy(stream=stream), expected)


def test_a_gemm_output_in_padded_order_takes_the_first_result_s_groups(stream):
    x = make_normal_array((sum(RAGGED), 128))
    first = cudrv.group_quantize(cudrv.to_device(x, stream=stream), RAGGED, stream=stream)
    hidden = make_normal_array((first.layout.padded_rows, 256), seed=1)
    real = np.concatenate([np.arange(group.size) + group.start for group in first.split(stream=stream)])
    hidden[np.setdiff1d(np.arange(len(hidden)), real)] = np.nan

    second = cudrv.group_quantize(cudrv.to_device(hidden, stream=stream), first.groups, columnwise=True, stream=stream)
    packed = reference.group_quantize(hidden[real], RAGGED, columnwise=True)
    for name in packed.layout.buffers:
        assert_same_bits(second.get_buffer(name).numpy(stream=stream), packed.get_buffer(name), name)
    expected = np.zeros_like(hidden)
    expected[real] = reference.group_dequantize(packed)
    assert_same_bits(cudrv.group_dequantize(second, stream=stream).numpy(stream=stream), expected)


@blocks
@pytest.mark.parametrize("sizes", [None, RAGGED], ids=["read", "given"])
def test_split_views_each_group_in_place(stream, sizes, block):
    x = make_normal_array((sum(RAGGED), 272))
    q = cudrv.group_quantize(cudrv.to_device(x, stream=stream), RAGGED, block=block, columnwise=True, stream=stream)
    groups = q.split(sizes, stream=stream)
    assert groups[3].rowwise.ptr == q.rowwise.ptr + 256 * 272
    for group, first in zip(groups, np.cumsum([0, *RAGGED[:-1]]), strict=True):
        (single_group,) = reference.group_quantize(x[first : first + group.size], block=block, columnwise=True).split()
        for name in ("rowwise", "rowwise_scale_inv", "columnwise", "columnwise_scale_inv"):
            assert_same_bits(getattr(group, name).numpy(stream=stream), getattr(single_group, name), name)


@pytest.mark.parametrize("flag", [1.0, 0.0, 2.0, np.nan])
def test_noop_skips_everything_only_when_it_is_one(stream, flag):
    x = make_normal_array((sum(RAGGED), 128))
    expected = reference.group_quantize(x, RAGGED, block="2d", columnwise=True)
    out = GuardedAllocator(stream).quantized(expected.layout)
    x_device, noop = cudrv.to_device(x, stream=stream), cudrv.to_device(np.float32(flag), stream=stream)
    cudrv.group_quantize(x_device, RAGGED, block="2d", columnwise=True, noop=noop, out=out, stream=stream)
    actual = out.numpy(stream=stream)
    if flag == 1:
        assert all((actual.get_buffer(name).view(U8) == POISON).all() for name in actual.layout.buffers)
    else:
        assert_quantized_equal(actual, expected, x)


def test_dbias_is_the_same_on_every_run(stream):
    x, sizes = cudrv.to_device(make_normal_array((20000, 256), F32), stream=stream), [15000, 0, 4999, 1]
    runs = [cudrv.group_quantize(x, sizes, dbias=True, stream=stream).dbias.numpy(stream=stream) for _ in range(10)]
    assert np.isfinite(runs[0]).all()
    for run in runs[1:]:
        assert_same_bits(run, runs[0])


@pytest.mark.sanitize
@blocks
@pytest.mark.parametrize(
    ("sizes", "value"), [([100, -5, 100], -5), ([200, 0, 101], 301), ([1 << 32, 5, 0], (1 << 32) + 5)], ids=str
)
def test_invalid_device_sizes_give_nan_and_an_error(stream, sizes, value, block):
    allocator, x = GuardedAllocator(stream), make_normal_array((300, 144))
    options = {"block": block, "columnwise": True, "dbias": True}
    out = allocator.quantized(cudrv.group_quantize_layout(x.shape, num_groups=3, **options))
    cudrv.group_quantize(allocator.copy_of(x), allocator.copy_of(np.array(sizes)), out=out, stream=stream, **options)
    with pytest.raises(cudrv.InvalidInputError, match=f"group_quantize: .* found {value}$"):
        cudrv.synchronize(stream)
    for name in set(out.layout.buffers) - {"sizes", "starts"}:
        actual = out.get_buffer(name).numpy(stream=stream)
        assert (to_bits(actual) == np.iinfo(f"i{actual.itemsize}").max).all(), name

    y = cudrv.group_dequantize(out, direction="columnwise", out=allocator.array(x.shape, BF16), stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match="group_dequantize"):
        y.numpy(stream=stream)
    assert (to_bits(y.numpy(stream=stream)) == 0x7FFF).all()
    allocator.assert_intact()
    check_against_reference(stream, x, [100, 100, 100], size_source="int64", **options)


def test_one_graph_serves_every_routing(stream):
    x_host, rng = make_normal_array((2000, 256)), np.random.default_rng(0)
    x, sizes = cudrv.to_device(x_host, stream=stream), cudrv.zeros(40, np.int32, stream=stream)
    with cudrv.capture(stream) as graph:
        q = cudrv.group_quantize(x, sizes, columnwise=True, stream=stream)
        y = cudrv.group_dequantize(q, direction="columnwise", stream=stream)
    for total, concentration in itertools.product((2000, 700, 0), (0.05, 10)):
        routing = rng.multinomial(total, rng.dirichlet(np.full(40, concentration)))
        sizes.copy_from(routing, stream=stream)
        graph.replay(stream=stream)
        expected = reference.group_quantize(x_host, reference.DeviceSizes(routing), columnwise=True)
        assert q.numpy(stream=stream).same_bits(expected)
        assert_same_bits(y.numpy(stream=stream), reference.group_dequantize(expected, direction="columnwise"))


@pytest.mark.parametrize("captured", [False, True])
def test_overlapping_launches_wait_for_each_other(stream, captured):
    """Each step overwrites what the step before it read, with nothing but the kernels' own waits between them."""
    expected = make_normal_array((sum(RAGGED), 512), F32)
    x = cudrv.to_device(expected, stream=stream)
    q = cudrv.group_quantize(x, RAGGED, columnwise=True, stream=stream)
    steps = [("rowwise", "columnwise")[step % 2] for step in range(12)]

    def run_chain():
        for direction in steps:
            cudrv.group_quantize(x, RAGGED, columnwise=True, out=q, stream=stream)
            cudrv.group_dequantize(q, dtype=F32, direction=direction, out=x, stream=stream)

    if captured:
        with cudrv.capture(stream) as graph:
            run_chain()
        graph.replay(stream=stream)
    else:
        run_chain()
    for direction in steps:
        host = reference.group_quantize(expected, RAGGED, columnwise=True)
        expected = reference.group_dequantize(host, dtype=F32, direction=direction)
    assert_same_bits(x.numpy(stream=stream), expected)


@pytest.mark.large
@pytest.mark.parametrize(
    "shape", [(524416, 4096), (65536 * 128 + 128, 16)], ids=["past 2^31 elements", "past a grid's height"]
)
def test_the_last_tile_of_a_very_large_input(stream, shape):
    x, tail = timing.make_normal_array(shape, BF16, stream=stream), make_extreme_array((128, shape[1]))
    x[-128:].copy_from(tail, stream=stream)
    q = cudrv.group_quantize(x, [shape[0] - 128, 128], columnwise=True, stream=stream)
    last, expected = q.split(stream=stream)[1], reference.group_quantize(tail, columnwise=True)
    for name in ("rowwise", "rowwise_scale_inv", "columnwise", "columnwise_scale_inv"):
        assert_same_bits(getattr(last, name).numpy(stream=stream), getattr(expected.split()[0], name), name)
    for direction in ("rowwise", "columnwise"):
        cudrv.group_dequantize(q, direction=direction, out=x, stream=stream)
        assert_same_bits(x[-128:].numpy(stream=stream), reference.group_dequantize(expected, direction=direction))
