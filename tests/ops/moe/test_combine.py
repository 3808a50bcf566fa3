"""`combine_rows` and its backward pass."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudrv
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES, I32, I64
from cudrv.ops.common.family import make_placeholder
from cudrv.ops.moe import combine_reference
from cudrv.ops.moe.combine_api import combine_rows, combine_rows_backward
from cudrv.ops.moe.combine_plan import plan_combine_rows
from cudrv.runtime.dispatch import dispatch_op
from tests.helpers import (
    POISON,
    GuardedAllocator,
    assert_launchable,
    assert_same_bits,
    make_dry_run,
    make_extreme_array,
    make_normal_array,
    make_random_chooser,
    to_bits,
)

INVALID_DESTINATION = -2


def make_routing(destinations):
    """Only `destinations` is read."""
    return cudrv.Routing(None, None, None, destinations, None, 128)


def make_problem(token_count, top_k, column_count, dtype=BF16, weight_type=F32, seed=0, make_array=make_normal_array):
    """Rows, destinations and weights. Unused rows and the weights of dropped slots are NaN."""
    rng, row_count = np.random.default_rng(seed), token_count * top_k + 5
    destinations = rng.permutation(row_count)[: token_count * top_k].reshape(token_count, top_k).astype(I32)
    destinations[rng.random(destinations.shape) < 0.2] = -1
    rows = make_array((row_count, column_count), dtype, seed)
    rows[~np.isin(np.arange(row_count), destinations)] = np.nan
    if weight_type is None:
        return rows, destinations, None
    weights = make_normal_array(destinations.shape, weight_type, seed + 1)
    weights[destinations < 0] = np.nan
    return rows, destinations, weights


class PaddedAllocator(GuardedAllocator):
    """Each row of a matrix is followed by `padding` poisoned elements, which `assert_intact` checks too."""

    def __init__(self, stream, misaligned=False, padding=0):
        super().__init__(stream, misaligned)
        self.padding = padding
        self.matrices = []

    def make_matrix(self, shape, dtype):
        self.matrices.append((self.array((shape[0], shape[1] + self.padding), dtype), shape[1]))
        return self.matrices[-1][0][:, : shape[1]]

    def copy_matrix(self, host):
        return None if host is None else self.copy_of(np.pad(host, ((0, 0), (0, self.padding))))[:, : host.shape[1]]

    def assert_intact(self):
        super().assert_intact()
        for matrix, column_count in self.matrices:
            assert is_poisoned(matrix.numpy(stream=self.stream)[:, column_count:])


def is_poisoned(array):
    return (array.copy().reshape(-1).view(np.uint8) == POISON).all()


def check_forward(stream, rows, destinations, weights, dtype=None, **allocator_options):
    allocator = PaddedAllocator(stream, **allocator_options)
    expected = combine_reference.combine_rows(rows, make_routing(destinations), weights, dtype=dtype)
    rows, destinations, weights = map(allocator.copy_matrix, (rows, destinations, weights))
    out = allocator.make_matrix(expected.shape, expected.dtype)
    assert combine_rows(rows, make_routing(destinations), weights, dtype=dtype, out=out, stream=stream) is out
    assert_same_bits(out.numpy(stream=stream), expected)
    allocator.assert_intact()


def check_backward(stream, rows, destinations, weights, grad_type=None, **allocator_options):
    allocator, routing = PaddedAllocator(stream, **allocator_options), make_routing(destinations)
    grad_y = make_normal_array((len(destinations), rows.shape[1]), grad_type or rows.dtype, 7)
    expected_rows, expected_weights = combine_reference.combine_rows_backward(grad_y, rows, routing, weights)
    out = tuple(None if like is None else allocator.make_matrix(like.shape, like.dtype) for like in (rows, weights))
    arguments = [allocator.copy_matrix(array) for array in (grad_y, rows, destinations, weights)]
    arguments[2] = make_routing(arguments[2])
    assert combine_rows_backward(*arguments, out=out, stream=stream) is out
    grad_rows, is_used = out[0].numpy(stream=stream), np.isin(np.arange(len(rows)), destinations)
    assert_same_bits(grad_rows[is_used], expected_rows[is_used])
    assert is_poisoned(grad_rows[~is_used])
    if weights is not None:
        grad_weights, info = out[1].numpy(stream=stream), ml_dtypes.finfo(weights.dtype)
        summation_error = 2**-22 * rows.shape[1] + float(info.smallest_subnormal)
        np.testing.assert_allclose(
            grad_weights.astype(F32), expected_weights.astype(F32), float(info.eps), summation_error, equal_nan=False
        )
        assert not to_bits(grad_weights)[destinations < 0].any()
    allocator.assert_intact()


@given(st.integers(0, 6), st.integers(0, 5), st.integers(0, 1000))
def test_the_references_equal_a_matrix_product_and_its_gradients(token_count, top_k, seed):
    rows, destinations, weights = make_problem(token_count, top_k, 7, F32, seed=seed)
    routing, grad_y = make_routing(destinations), make_normal_array((token_count, 7), F32, seed + 2)
    is_selected = (destinations[..., None] == np.arange(len(rows))).astype(np.float64)
    matrix = np.einsum("ts,tsr->tr", np.nan_to_num(weights), is_selected)
    actual = (
        combine_reference.combine_rows(rows, routing, weights),
        *combine_reference.combine_rows_backward(grad_y, rows, routing, weights),
    )
    finite_rows = np.nan_to_num(rows)
    expected = matrix @ finite_rows, matrix.T @ grad_y, np.einsum("tsr,rn,tn->ts", is_selected, finite_rows, grad_y)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("invalid", [INVALID_DESTINATION, 3])
def test_the_references_reject_an_invalid_destination(invalid):
    rows, routing = np.ones((3, 4), F32), make_routing(np.array([[0, invalid]], I32))
    with pytest.raises(ValueError, match=f"destinations holds {invalid}; rows has 3 rows"):
        combine_reference.combine_rows(rows, routing)
    with pytest.raises(ValueError, match=f"destinations holds {invalid}; rows has 3 rows"):
        combine_reference.combine_rows_backward(rows[:1], rows, routing)


def test_an_invalid_argument_is_named():
    stream = make_dry_run()

    def make(shape, dtype=BF16):
        return make_placeholder(stream, shape, dtype)

    rows, routing, grad_y = make((128, 64)), make_routing(make((5, 2), I32)), make((5, 64))
    shared_cases = [
        (TypeError, "rows.dtype is int32", {"rows": make((128, 64), I32)}),
        (ValueError, r"rows has shape \(128,\)", {"rows": make((128,))}),
        (TypeError, "it must be a cudrv.Routing", {"routing": routing.destinations}),
        (TypeError, "routing.destinations.dtype is int64", {"routing": make_routing(make((5, 2), I64))}),
        (ValueError, r"routing.destinations has shape \(10,\)", {"routing": make_routing(make((10,), I32))}),
        (TypeError, "weights.dtype is int32", {"weights": make((5, 2), I32)}),
        (ValueError, r"weights has shape \(5, 3\)", {"weights": make((5, 3))}),
    ]
    forward_cases = [
        (TypeError, "dtype is int32", {"dtype": I32}),
        (TypeError, "out.dtype is float32", {"out": make((5, 64), F32)}),
        (ValueError, "overlap", {"out": rows[:5]}),
    ]
    backward_cases = [
        (ValueError, r"grad_y has shape \(5, 32\)", {"grad_y": make((5, 32))}),
        (TypeError, "out is a DeviceArray; it must be the pair", {"out": make((128, 64))}),
        (TypeError, "out holds None", {"out": (make((128, 64)), None), "weights": make((5, 2))}),
        (ValueError, "but weights is None", {"out": (make((128, 64)), make((5, 2)))}),
        (ValueError, "overlap", {"out": (rows, None)}),
    ]
    defaults = {"rows": rows, "routing": routing, "stream": stream}
    for error, message, arguments in shared_cases + forward_cases:
        with pytest.raises(error, match=message):
            combine_rows(**(defaults | arguments))
    for error, message, arguments in shared_cases + backward_cases:
        with pytest.raises(error, match=message):
            combine_rows_backward(**(defaults | {"grad_y": grad_y} | arguments))


@given(st.integers(0, 1 << 16), st.integers(0, 40), st.integers(0, 2000), st.sampled_from(FLOAT_TYPES), st.booleans())
def test_every_plan_is_launchable(token_count, top_k, vector_count, dtype, aligned):
    stream = make_dry_run()
    rows = make_placeholder(stream, (256, 8 * vector_count + 1 - aligned), dtype)
    routing = make_routing(make_placeholder(stream, (token_count, top_k), I32))
    y = combine_rows(rows, routing, dtype=F32, stream=stream)
    combine_rows_backward(y, rows, routing, make_placeholder(stream, (token_count, top_k), BF16), stream=stream)
    assert_launchable(stream)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("top_k", "column_count"), [(1, 8), (2, 1032), (3, 520), (8, 264), (11, 256), (9, 37)])
def test_small_batches(stream, top_k, column_count):
    check_forward(stream, *make_problem(7, top_k, column_count, make_array=make_extreme_array))
    check_backward(stream, *make_problem(7, top_k, column_count))


@pytest.mark.gpu
@pytest.mark.parametrize(("token_count", "top_k", "column_count"), [(1, 8, 7168), (75, 8, 2304), (3, 40, 8200)])
def test_wide_rows(stream, token_count, top_k, column_count):
    problem = make_problem(token_count, top_k, column_count, weight_type=BF16)
    check_forward(stream, *problem)
    check_backward(stream, *problem)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(0, 2, 16), (3, 0, 16), (3, 2, 0)], ids=["no tokens", "no slots", "no columns"])
def test_empty_input(stream, shape):
    check_forward(stream, *make_problem(*shape))
    check_backward(stream, *make_problem(*shape))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_types_and_strides(stream, seed):
    rng, choose = make_random_chooser(seed)
    shape = int(rng.integers(1, 40)), choose(1, 2, 4, 6, 8, 17), choose(1, 8, 8) * int(rng.integers(1, 150))
    problem = make_problem(*shape, choose(*FLOAT_TYPES), choose(None, *FLOAT_TYPES), seed)
    options = {"misaligned": seed % 7 == 0, "padding": choose(0, 0, 8, 8, 4, 1)}
    check_forward(stream, *problem, choose(None, BF16, F16, F32), **options)
    check_backward(stream, *problem, choose(None, None, BF16, F32), **options)


@pytest.mark.gpu
def test_a_result_of_route_with_allocated_outputs(stream):
    """The second token is dropped entirely, and the weight of 0 has a gradient like any other."""
    expert_ids = cudrv.to_device(np.array([[2, 0, 1], [-1, -1, -1]], I32), stream=stream)
    routing = cudrv.route(expert_ids, 3, stream=stream)
    weights = cudrv.to_device(np.array([[0.5, 0, -0.25], [np.nan] * 3], F32), stream=stream)
    rows, grad_y = (cudrv.to_device(np.ones((count, 128), BF16), stream=stream) for count in (384, 2))
    y = combine_rows(rows, routing, weights, stream=stream)
    assert_same_bits(y.numpy(stream=stream), np.repeat([[0.25], [0]], 128, axis=1).astype(BF16))
    grad_rows, grad_weights = combine_rows_backward(grad_y, rows, routing, weights, stream=stream)
    assert grad_weights.numpy(stream=stream).tolist() == [[128, 128, 128], [0, 0, 0]]
    assert (grad_rows.numpy(stream=stream)[[256, 0, 128]].astype(F32) == [[0.5], [0], [-0.25]]).all()
    assert combine_rows_backward(grad_y, rows, routing, stream=stream)[1] is None


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("invalid", [INVALID_DESTINATION, 4, -(2**31)])
def test_an_invalid_destination_is_nan_and_an_error(stream, invalid):
    allocator = GuardedAllocator(stream)
    rows, grad_y = allocator.copy_of(np.ones((4, 2048), BF16)), allocator.copy_of(np.ones((2, 2048), BF16))
    routing = make_routing(allocator.copy_of(np.array([[0, invalid], [1, 2]], I32)))
    weights = allocator.copy_of(np.ones((2, 2), F32))
    y = allocator.copy_of(np.zeros((2, 2048), BF16))
    combine_rows(rows, routing, weights, out=y, stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match=f"combine_rows: a destination .* found {invalid}$"):
        cudrv.synchronize(stream)
    np.testing.assert_array_equal(y.numpy(stream=stream).astype(F32), np.repeat([[np.nan], [2]], 2048, axis=1))

    out = allocator.array((4, 2048), BF16), allocator.copy_of(np.zeros((2, 2), F32))
    combine_rows_backward(grad_y, rows, routing, weights, out=out, stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match=f"combine_rows_backward: a destination .* found {invalid}$"):
        cudrv.synchronize(stream)
    np.testing.assert_array_equal(out[1].numpy(stream=stream), [[2048, np.nan], [2048, 2048]])
    allocator.assert_intact()


@pytest.mark.gpu
def test_the_layer_s_invalid_destination_is_not_reported_again(stream):
    allocator = GuardedAllocator(stream)
    operands = {"rows": allocator.copy_of(np.ones((4, 8), BF16)), "out": allocator.copy_of(np.zeros((2, 8), BF16))}
    operands["destinations"] = allocator.copy_of(np.array([[0, INVALID_DESTINATION], [1, 2]], I32))
    dispatch_op(plan_combine_rows, stream, operands, None, True)
    actual = operands["out"].numpy(stream=stream).astype(F32)
    np.testing.assert_array_equal(actual, np.repeat([[np.nan], [2]], 8, axis=1))

    operands["destinations"] = allocator.copy_of(np.array([[0, -3], [1, 2]], I32))
    dispatch_op(plan_combine_rows, stream, operands, None, True)
    with pytest.raises(cudrv.InvalidInputError, match=r"found -3$"):
        cudrv.synchronize(stream)
