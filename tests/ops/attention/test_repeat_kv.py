"""repeat_kv and its backward pass."""

import numpy as np
import pytest

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import BF16, F32, FLOAT_TYPES
from cudrv.ops.attention.spec import MAX_HEAD_DIM
from tests.helpers import (
    GuardedAllocator,
    assert_launchable,
    assert_same_bits,
    make_dry_run,
    make_extreme_array,
    make_normal_array,
    to_bits,
)


def check_op(stream, op, x, head_count, *, view=lambda x: x, misaligned=False):
    allocator = GuardedAllocator(stream, misaligned)
    expected = getattr(reference, op)(view(x), head_count)
    out = allocator.array(expected.shape, x.dtype)
    assert getattr(cudrv, op)(view(cudrv.to_device(x, stream=stream)), head_count, out=out, stream=stream) is out
    actual = out.numpy(stream=stream)
    assert_same_bits(actual, expected)
    allocator.assert_intact()
    return actual


def test_adjacent_query_heads_share_a_kv_head():
    kv = np.array([1, 10], F32).reshape(1, 2, 1, 1)
    assert reference.repeat_kv(kv, 4).ravel().tolist() == [1, 1, 10, 10]
    grad = np.array([1, 2, 10, 20], F32).reshape(1, 4, 1, 1)
    assert reference.repeat_kv_backward(grad, 2).ravel().tolist() == [3, 30]


def test_the_sum_is_in_head_order_and_rounded_once():
    assert reference.repeat_kv_backward(np.array([2**24, 1, 1, -(2**24)], F32).reshape(1, 4, 1, 1), 1).item() == 0
    assert reference.repeat_kv_backward(np.ones((1, 300, 1, 1), BF16), 1).item() == 300


@pytest.mark.parametrize(
    ("op", "shape", "heads", "error", "message"),
    [
        ("repeat_kv", (1, 3, 2, 8), 8, ValueError, "num_heads is 8.*kv's 3 heads"),
        ("repeat_kv", (1, 3, 2, 8), 0, ValueError, "num_heads is 0"),
        ("repeat_kv", (1, 3, 2, 8), 6.0, TypeError, "num_heads is 6.0"),
        ("repeat_kv", (3, 2, 8), 6, ValueError, "kv has shape"),
        ("repeat_kv_backward", (1, 8, 2, 8), 3, ValueError, "num_kv_heads is 3.*8 heads"),
    ],
)
def test_invalid_arguments_are_named(op, shape, heads, error, message):
    with pytest.raises(error, match=message):
        getattr(reference, op)(make_normal_array(shape), heads)


def test_the_widest_rows_fit_the_grid_and_larger_shapes_are_rejected():
    stream = make_dry_run()
    repeated = cudrv.repeat_kv(cudrv.empty((1, 1, 1, MAX_HEAD_DIM - 1), BF16, stream=stream), 32, stream=stream)
    cudrv.repeat_kv_backward(repeated, 1, stream=stream)
    assert_launchable(stream)
    for shape, message in [((1, 1, 1, MAX_HEAD_DIM + 1), "head_dim"), ((1, 2**31 - 1, 1, 1), "heads")]:
        with pytest.raises(ValueError, match=message):
            cudrv.repeat_kv_backward(cudrv.empty(shape, BF16, stream=stream), 1, stream=stream)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("group_size", [1, 2, 7, 19])
@pytest.mark.parametrize(
    ("shape", "misaligned"), [((2, 3, 37, 64), False), ((1, 2, 5, 46), False), ((3, 2, 1, 46), True)], ids=str
)
def test_both_directions_equal_the_reference(stream, shape, misaligned, group_size, dtype):
    batch, kv_heads, seq, head_dim = shape
    check_op(stream, "repeat_kv", make_extreme_array(shape, dtype), kv_heads * group_size, misaligned=misaligned)
    grad = make_extreme_array((batch, kv_heads * group_size, seq, head_dim), dtype)
    check_op(stream, "repeat_kv_backward", grad, kv_heads, misaligned=misaligned)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(250))
def test_random_shapes(stream, seed):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group_size, seq = rng.integers(1, [4, 5, 9, 70])
    head_dim, dtype = rng.choice([1, 8, 46, 80, 96, 128, 300, 2056]), FLOAT_TYPES[seed % 3]
    kv = make_extreme_array((batch, kv_heads, seq, head_dim), dtype, seed)
    check_op(stream, "repeat_kv", kv, kv_heads * group_size)
    grad = make_extreme_array((batch, kv_heads * group_size, seq, head_dim), dtype, seed)
    check_op(stream, "repeat_kv_backward", grad, kv_heads)


VIEWS = {
    "a slice of a cache": ((2, 4, 100, 64), lambda x: x[:, :, :37]),
    "token-major": ((2, 37, 4, 64), lambda x: x.transpose(0, 2, 1, 3)),
    "reversed, at an odd offset": ((2, 4, 37, 67), lambda x: x[::-1, ::-1, :, 3:]),
    "many sequences": ((65537, 2, 1, 8), lambda x: x),
    "many tokens": ((1, 2, 70000, 128), lambda x: x),
    "no tokens": ((2, 4, 0, 8), lambda x: x),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", VIEWS)
def test_views_equal_the_reference(stream, name):
    shape, view = VIEWS[name]
    check_op(stream, "repeat_kv", make_normal_array(shape), 4, view=view)
    check_op(stream, "repeat_kv_backward", make_normal_array(shape), 1, view=view)


@pytest.mark.gpu
def test_a_strided_output_is_written_and_its_gaps_are_not(stream):
    kv, storage = make_normal_array((2, 2, 5, 16)), GuardedAllocator(stream).array((2, 9, 6, 16), BF16)
    cudrv.repeat_kv(cudrv.to_device(kv, stream=stream), 6, out=storage[:, :5].transpose(0, 2, 1, 3), stream=stream)
    actual = storage.numpy(stream=stream)
    assert_same_bits(actual[:, :5].transpose(0, 2, 1, 3), reference.repeat_kv(kv, 6))
    assert (to_bits(actual[:, 5:]) == 0xFFFF).all()


@pytest.mark.gpu
def test_backward_is_the_transpose_of_forward(stream):
    rng = np.random.default_rng(0)
    kv, grad = (rng.integers(-9, 9, (2, heads, 33, 40)).astype(F32) for heads in (3, 12))
    repeated, summed = check_op(stream, "repeat_kv", kv, 12), check_op(stream, "repeat_kv_backward", grad, 3)
    assert np.vdot(repeated, grad) == np.vdot(kv, summed) != 0


@pytest.mark.gpu
@pytest.mark.large
def test_offsets_past_2_to_the_31_elements(stream):
    kv = timing.make_normal_array((2, 2, (1 << 20) + 8, 128), BF16, stream=stream)
    tail = kv[1:, 1:, -4:].numpy(stream=stream)
    repeated = cudrv.repeat_kv(kv, 8, stream=stream)
    assert_same_bits(repeated[1:, 7:, -4:].numpy(stream=stream), tail)
    cudrv.repeat_kv_backward(repeated, 2, out=kv, stream=stream)
    assert_same_bits(kv[1:, 1:, -4:].numpy(stream=stream), tail * BF16.type(4))
