"""An export's `token_count` in shapes and views, and the uses of it that are rejected. Needs no GPU."""

import numpy as np
import pytest

import cudrv
from cudrv.core.dtypes import BF16, I32, U8
from cudrv.core.plan import DeviceProperties, substitute_variables
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.dry_run import DryRun

MAX_TOKEN_COUNT = 20


@pytest.fixture
def dry_run():
    return DryRun(DeviceProperties(), MAX_TOKEN_COUNT)


@pytest.mark.parametrize(
    "make_view",
    [
        lambda fixed, variable, count: fixed[:, :count],
        lambda fixed, variable, count: fixed[1, count : 2 * count + 1 : 3],
        lambda fixed, variable, count: fixed[:, count::-2, 1:],
        lambda fixed, variable, count: fixed[:, -count - 1 :],
        lambda fixed, variable, count: fixed[:, count // 2],
        lambda fixed, variable, count: variable[:, -1:],
        lambda fixed, variable, count: variable[-1, 2:-3, ::-1],
        lambda fixed, variable, count: variable[:, ::-1].transpose(1, 0, 2),
        lambda fixed, variable, count: variable.reshape(-1, 4),
        lambda fixed, variable, count: variable.reshape(count, 3, 8).view(U8),
    ],
)
def test_a_view_matches_numpy_at_each_count(dry_run, make_view):
    fixed, variable = (cudrv.empty((3, length, 8), I32, stream=dry_run) for length in (16, dry_run.token_count))
    view = make_view(fixed, variable, dry_run.token_count)
    for count in range(MAX_TOKEN_COUNT + 1):
        host_fixed, host_variable = (np.zeros((3, length, 8), I32) for length in (16, count))
        expected = make_view(host_fixed, host_variable, count)
        address, spec = substitute_variables((view.ptr, view.spec), [count])
        assert spec.shape == expected.shape
        if expected.size:
            base, host_base = (fixed, host_fixed) if expected.base is host_fixed else (variable, host_variable)
            assert address - base.ptr == expected.ctypes.data - host_base.ctypes.data
            assert tuple(stride * spec.dtype.itemsize for stride in spec.strides) == expected.strides


def test_a_reshape_infers_a_length_beside_the_count(dry_run):
    x = cudrv.empty((dry_run.token_count, 4, 8), BF16, stream=dry_run)
    assert substitute_variables(x.reshape(dry_run.token_count, -1).shape, [0]) == (0, 32)


def test_a_view_is_aligned_only_if_it_is_at_every_count(dry_run):
    x = cudrv.empty(1000, BF16, stream=dry_run)
    assert x[8 * dry_run.token_count :].spec.aligned
    assert not x[4 * dry_run.token_count :].spec.aligned


@pytest.mark.parametrize("use", [int, bool, hash, range, np.int32, lambda n: n > 5, lambda n: min(n, 5)])
def test_a_use_whose_outcome_depends_on_the_count_is_rejected(dry_run, use):
    with pytest.raises(ValueError, match=r"differs between token_count \d+ and 20"):
        use(dry_run.token_count)


def test_a_comparison_with_one_outcome_is_allowed(dry_run):
    assert 0 <= dry_run.token_count <= MAX_TOKEN_COUNT
    assert int(8 * dry_run.token_count % 4) == 0


def test_a_view_that_is_invalid_at_some_count_is_rejected(dry_run):
    x = cudrv.empty((2, dry_run.token_count, 3), BF16, stream=dry_run)
    with pytest.raises(IndexError, match="at every token_count"):
        x[:, -1]
    with pytest.raises(ValueError, match="cannot take the shape"):
        x.reshape(-1, 4)
    with pytest.raises(ValueError, match="needs a contiguous array"):
        cudrv.empty((2, MAX_TOKEN_COUNT), BF16, stream=dry_run)[:, : dry_run.token_count].reshape(-1)


def test_a_planner_s_error_names_the_first_invalid_count(dry_run):
    ids = cudrv.empty((1, dry_run.token_count), I32, stream=dry_run)
    table = cudrv.empty((12, 64), BF16, stream=dry_run)
    with pytest.raises(ValueError, match="at token_count 13: 13 tokens from start 0 do not fit"):
        cudrv.embed(ids, table, table, stream=dry_run)
    assert not dry_run.steps


def test_an_overlap_is_rejected(dry_run):
    cache = cudrv.empty((1, 2, 30, 64), BF16, stream=dry_run)
    count = dry_run.token_count
    cudrv.repeat_kv(cache[:, :1, :count], 1, out=cache[:, 1:, :count], stream=dry_run)
    with pytest.raises(ValueError, match="out overlaps kv"):
        cudrv.repeat_kv(cache[:, :, :count], 2, out=cache[:, :, 10 : 10 + count], stream=dry_run)


def test_the_count_belongs_to_one_export(dry_run):
    with pytest.raises(ValueError, match="another export"):
        cudrv.empty(dry_run.token_count, I32, stream=DryRun(DeviceProperties(), MAX_TOKEN_COUNT))
    with pytest.raises(ValueError, match="no max_token_count"):
        _ = DryRun(DeviceProperties()).token_count


def test_a_planner_that_needs_each_count_as_an_integer_is_rejected():
    def plan_exact(builder):
        int(builder.get_input("x").size)
        return []

    stream = DryRun(DeviceProperties(), 2000)
    with pytest.raises(ValueError, match="already need 1024 different plans"):
        dispatch_op(plan_exact, stream, {"x": cudrv.empty(stream.token_count, I32, stream=stream)})


def test_a_result_without_one_shape_expression_is_rejected(dry_run):
    def plan_branching(builder):
        builder.declare_output("out", (1 if builder.get_input("x").size < 5 else 2,), I32)
        return []

    with pytest.raises(ValueError, match="no single expression of token_count gives the shape of out"):
        dispatch_op(plan_branching, dry_run, {"x": cudrv.empty(dry_run.token_count, I32, stream=dry_run)})
