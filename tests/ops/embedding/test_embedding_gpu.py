"""The embedding kernels against the reference."""

import ml_dtypes
import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES, U8
from tests.helpers import GuardedAllocator, assert_same_bits, make_extreme_array, make_normal_array

pytestmark = pytest.mark.gpu

over_dtype_pairs = pytest.mark.parametrize(("dtype", "table_dtype"), [(BF16, BF16), (F16, F32), (F32, F32)], ids=str)
# The first shape takes the direct kernel, and the second is sorted.
over_shapes = pytest.mark.parametrize("shape", [(3, 70), (5, 1001)], ids=str)


def make_ids(shape, vocab, distribution="zipf", seed=0):
    rng = np.random.default_rng(seed)
    ranks = np.arange(1, vocab + 1)
    weights = {"zipf": 1 / ranks, "uniform": np.ones(vocab), "equal": ranks == vocab}[distribution]
    return rng.choice(vocab, shape, p=weights / weights.sum())


def upload_start(allocator, start):
    return allocator.copy_of(start) if isinstance(start, np.ndarray) else start


def check_forward(stream, ids, wte, wpe, *, start=0, misaligned=False):
    allocator = GuardedAllocator(stream, misaligned)
    expected = reference.embed(ids, wte, wpe, start=start)
    operands = [None if array is None else allocator.copy_of(array) for array in (ids, wte, wpe)]
    out = allocator.array(expected.shape, wte.dtype)
    assert cudrv.embed(*operands, start=upload_start(allocator, start), out=out, stream=stream) is out
    actual = out.numpy(stream=stream)
    assert_same_bits(actual, expected)
    allocator.assert_intact()
    return actual


def assert_sums(actual_tables, grad, ids, initial_tables, start=0):
    """Used rows are within fp32 summation error and one rounding of the float64 sums. Other rows are unchanged."""
    expected_tables = [None if table is None else table.astype(F32) for table in initial_tables]
    magnitude_tables = [None if table is None else np.abs(table.astype(F32)) for table in initial_tables]
    reference.embed_backward(grad, ids, *expected_tables, start=start)
    reference.embed_backward(np.abs(grad), ids, *magnitude_tables, start=start)
    tables = zip(actual_tables, initial_tables, expected_tables, magnitude_tables, strict=True)
    for actual, initial, expected, magnitude in tables:
        if actual is None:
            continue
        info = ml_dtypes.finfo(actual.dtype)
        tolerance = np.abs(expected) * float(info.eps) / 2 + magnitude * 2**-21 + float(info.smallest_subnormal)
        assert (np.abs(actual.astype(F32) - expected) <= tolerance).all()
        unused_rows = (magnitude == np.abs(initial.astype(F32))).all(axis=1)
        assert_same_bits(actual[unused_rows], initial[unused_rows])


def check_backward(stream, grad, ids, dwte, dwpe, *, start=0, misaligned=False):
    allocator = GuardedAllocator(stream, misaligned)
    operands = [None if array is None else allocator.copy_of(array) for array in (grad, ids, dwte, dwpe)]
    workspace_allocator = GuardedAllocator(stream)
    workspace = workspace_allocator.array((cudrv.embed_backward_workspace_bytes(grad.shape),), U8)
    cudrv.embed_backward(*operands, start=upload_start(allocator, start), workspace=workspace, stream=stream)
    actual = [None if table is None else table.numpy(stream=stream) for table in operands[2:]]
    assert_sums(actual, grad, ids, (dwte, dwpe), start)
    allocator.assert_intact()
    workspace_allocator.assert_intact()
    return actual


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(
    ("channels", "misaligned"), [(768, False), (1160, False), (300, False), (46, False), (64, True)]
)
def test_forward(stream, channels, misaligned, dtype):
    ids = make_ids((3, 17), 20, "uniform")
    wte = make_extreme_array((20, channels), dtype)
    wpe = make_extreme_array((30, channels), dtype, 1)
    check_forward(stream, ids, wte, None, misaligned=misaligned)
    for start in (0, 13, [4, 0, 13], np.array([13, 2, 7]), np.array([1, 2, 3], np.int32)):
        check_forward(stream, ids.astype(np.int32), wte, wpe, start=start, misaligned=misaligned)


@pytest.mark.sanitize
@over_shapes
@pytest.mark.parametrize("distribution", ["zipf", "uniform", "equal"])
@over_dtype_pairs
def test_backward(stream, dtype, table_dtype, distribution, shape):
    grad, ids = make_normal_array((*shape, 264), dtype), make_ids(shape, 3000, distribution)
    tables = make_normal_array((3000, 264), table_dtype, 1), make_normal_array((1100, 264), table_dtype, 2)
    aligned = check_backward(stream, grad, ids, *tables, start=9)
    unaligned = check_backward(stream, grad, ids, *tables, start=9, misaligned=True)
    assert_same_bits(unaligned[0], aligned[0])
    assert_same_bits(unaligned[1], aligned[1])


@pytest.mark.sanitize
@over_shapes
@pytest.mark.parametrize("channels", [46, 300])
@over_dtype_pairs
def test_backward_on_rows_that_are_not_a_multiple_of_16_bytes(stream, dtype, table_dtype, channels, shape):
    tables = make_normal_array((500, channels), table_dtype, 1), make_normal_array((1100, channels), table_dtype, 2)
    check_backward(stream, make_normal_array((*shape, channels), dtype), make_ids(shape, 500), *tables, start=9)


@pytest.mark.parametrize("seed", range(250))
def test_random_shapes(stream, seed):
    rng = np.random.default_rng(seed)
    batch = rng.choice([1, 2, 7, 200])
    channels = rng.choice([1, 8, 46, 128, 300, 520, 1032])
    vocab = int(2 ** rng.uniform(0, 13))
    seq = max(int(2 ** rng.uniform(4, 14)) // batch, 1)
    dtype = FLOAT_TYPES[seed % 3]
    distribution = rng.choice(["zipf", "uniform", "equal"])
    ids = make_ids((batch, seq), vocab, distribution, seed).astype(rng.choice(["i4", "i8"]))
    start = [0, 5, rng.integers(0, 6, batch)][rng.integers(3)]
    wte = make_normal_array((vocab, channels), dtype)
    wpe = make_normal_array((seq + 5, channels), dtype, 1)
    check_forward(stream, ids, wte, wpe, start=start)
    tables = [
        None if rng.random() < 0.15 else make_normal_array((rows, channels), rng.choice([dtype, F32]))
        for rows in (vocab, seq + 5)
    ]
    check_backward(stream, make_normal_array((batch, seq, channels), dtype, seed), ids, *tables, start=start)


@pytest.mark.parametrize("channels", [8, 1024])
def test_segments_of_every_length_across_window_boundaries(stream, channels):
    ids = np.random.default_rng(0).permutation(np.arange(230).repeat(np.arange(230)))[None]
    grad = np.random.default_rng(1).integers(-9, 9, (*ids.shape, channels)).astype(F32)
    expected = np.zeros((230, channels), F32)
    actual, _ = check_backward(stream, grad, ids, expected, None)
    reference.embed_backward(grad, ids, expected)
    assert_same_bits(actual, expected)


def test_many_tokens_and_a_table_that_needs_three_sort_passes(stream):
    ids = make_ids((3, 100_001), 1_100_000)
    check_backward(stream, make_normal_array((*ids.shape, 8)), ids, np.zeros((1_100_000, 8), F32), None)


@over_shapes
def test_backward_is_the_transpose_of_forward(stream, shape):
    rng = np.random.default_rng(0)
    grad, wte, wpe = (rng.integers(-9, 9, (*rows, 24)).astype(F32) for rows in (shape, (50,), (1010,)))
    ids, start = make_ids(shape, 50), np.arange(shape[0])
    out = check_forward(stream, ids, wte, wpe, start=start)
    dwte, dwpe = check_backward(stream, grad, ids, 0 * wte, 0 * wpe, start=start)
    assert np.vdot(out, grad.astype(float)) == np.vdot(wte, dwte.astype(float)) + np.vdot(wpe, dwpe.astype(float)) != 0


@over_shapes
def test_strided_operands(stream, shape):
    def make_strided_copy(host):
        return cudrv.to_device(np.concatenate([host, host], axis=-1), stream=stream)[..., : host.shape[-1]]

    ids = make_ids(shape, 50)
    grad = make_normal_array((*shape, 40))
    tables = make_normal_array((50, 40)), make_normal_array((1001, 40))
    device_ids, device_tables = make_strided_copy(ids), list(map(make_strided_copy, tables))
    out = cudrv.embed(device_ids, *device_tables, out=make_strided_copy(grad), stream=stream)
    assert_same_bits(out.numpy(stream=stream), reference.embed(ids, *tables))
    token_major = cudrv.to_device(grad.transpose(1, 0, 2), stream=stream).transpose(1, 0, 2)
    cudrv.embed_backward(token_major, device_ids, *device_tables, stream=stream)
    assert_sums([table.numpy(stream=stream) for table in device_tables], grad, ids, tables)


@pytest.mark.parametrize("shape", [(2, 100), (8, 1024)], ids=str)
def test_a_replay_follows_new_ids_and_gives_the_same_bits_every_time(stream, shape):
    grad = make_normal_array((*shape, 256), F32)
    device_grad, ids = cudrv.to_device(grad, stream=stream), cudrv.zeros(shape, np.int64, stream=stream)
    with cudrv.capture(stream) as graph:
        dwte = cudrv.zeros((500, 256), F32, stream=stream)
        cudrv.embed_backward(device_grad, ids, dwte, stream=stream)
    for host_ids in (make_ids(shape, 4, "uniform"), make_ids(shape, 500, "equal"), make_ids(shape, 500)):
        ids.copy_from(host_ids, stream=stream)
        results = []
        for _ in range(20):
            graph.replay(stream=stream)
            results.append(dwte.numpy(stream=stream))
        assert_sums((results[0], None), grad, host_ids, (np.zeros_like(results[0]), None))
        for result in results[1:]:
            assert_same_bits(result, results[0])


def test_a_replay_follows_an_advancing_position(stream):
    host = make_ids((2, 1), 9), make_normal_array((9, 32)), make_normal_array((6, 32), seed=1)
    operands = [cudrv.to_device(array, stream=stream) for array in host]
    start = cudrv.zeros(2, np.int32, stream=stream)
    with cudrv.capture(stream) as graph:
        out = cudrv.embed(*operands, start=start, stream=stream)
    for step in range(3):
        start.copy_from([step, step + 3], stream=stream)
        graph.replay(stream=stream)
        assert_same_bits(out.numpy(stream=stream), reference.embed(*host, start=[step, step + 3]))


@pytest.mark.sanitize
@over_shapes
@pytest.mark.parametrize("invalid_id", [-1, 50, 1 << 32])
def test_an_invalid_id_gives_a_nan_row_no_gradient_and_an_error(stream, invalid_id, shape):
    allocator = GuardedAllocator(stream)
    ids = make_ids(shape, 50)
    wte = make_normal_array((50, 40))
    grad = make_normal_array((*shape, 40))
    corrupted_ids = ids.copy()
    corrupted_ids[1, 5:45] = invalid_id
    device_ids, table = allocator.copy_of(corrupted_ids), allocator.copy_of(wte)
    out = cudrv.embed(device_ids, table, stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match=f"embed: an id .* found {invalid_id}$"):
        cudrv.synchronize(stream)
    actual = out.numpy(stream=stream)
    assert np.isnan(actual[1, 5:45]).all()
    assert_same_bits(actual[ids == corrupted_ids], wte[ids[ids == corrupted_ids]])

    cudrv.embed_backward(allocator.copy_of(grad), device_ids, table, stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match=f"embed_backward: an id .* found {invalid_id}$"):
        cudrv.synchronize(stream)
    grad[1, 5:45] = 0
    assert_sums((table.numpy(stream=stream), None), grad, ids, (wte, None))
    allocator.assert_intact()


@pytest.mark.sanitize
def test_an_invalid_position_gives_a_nan_row_no_gradient_and_an_error(stream):
    ids, table = cudrv.zeros((2, 3), np.int32, stream=stream), cudrv.zeros((4, 8), F32, stream=stream)
    with pytest.raises(ValueError, match="3 tokens from start 2 do not fit in the 4 positions of wpe"):
        cudrv.embed(ids, table, table, start=2, stream=stream)
    start = cudrv.to_device([0, 2], stream=stream)
    out = cudrv.embed(ids, table, table, start=start, stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match=r"embed: a position .* found 4$"):
        cudrv.synchronize(stream)
    assert np.isnan(out.numpy(stream=stream)).any(axis=2).tolist() == [[False] * 3, [False, False, True]]
    cudrv.embed_backward(out, ids, None, table, start=start, stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match=r"embed_backward: a position .* found 4$"):
        cudrv.synchronize(stream)
    assert not table.numpy(stream=stream).any()


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)], ids=str)
def test_empty_input(stream, shape):
    ids, table = np.zeros(shape, np.int32), make_normal_array((4, 8))
    assert check_forward(stream, ids, table, table).size == 0
    assert_same_bits(check_backward(stream, make_normal_array((*shape, 8)), ids, table, table)[0], table)


@pytest.mark.large
@pytest.mark.parametrize("tokens", [2, 400])
def test_the_last_row_of_a_table_past_2_to_the_31_elements(stream, tokens):
    table = cudrv.zeros((32769, 65536), BF16, stream=stream)
    ids = cudrv.to_device(np.arange(32768, 32768 - tokens, -1, np.int32)[None], stream=stream)
    grad = make_normal_array((1, tokens, 65536))
    cudrv.embed_backward(cudrv.to_device(grad, stream=stream), ids, table, stream=stream)
    assert_same_bits(table[-1].numpy(stream=stream), grad[0, 0] + BF16.type(0))
    assert_same_bits(cudrv.embed(ids, table, stream=stream).numpy(stream=stream), grad + BF16.type(0))
