"""Properties of the FP8 reference that the recorded buffers do not reach."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudrv import reference
from cudrv.core.dtypes import F32, FP8_TYPES
from tests.helpers import assert_same_bits, make_extreme_array, make_normal_array, to_bits
from tests.ops.fp8.helpers import assert_is_column_sum

BUFFERS = "rowwise", "rowwise_scale_inv", "columnwise", "columnwise_scale_inv"
sizes = st.lists(st.integers(0, 200), min_size=1, max_size=4)
columns = st.integers(1, 20).map(lambda n: 16 * n)
blocks = st.sampled_from(["1d", "2d"])


@given(sizes, columns, blocks)
def test_a_ragged_group_equals_that_group_padded_with_zeros(sizes, columns, block):
    x = make_extreme_array((sum(sizes), columns))
    padded = [np.pad(rows, ((0, -len(rows) % 128), (0, 0))) for rows in np.split(x, np.cumsum(sizes)[:-1])]
    ragged = reference.group_quantize(x, sizes, block=block, columnwise=True)
    whole = reference.group_quantize(np.concatenate(padded), list(map(len, padded)), block=block, columnwise=True)
    for name in BUFFERS:
        assert_same_bits(ragged.get_buffer(name), whole.get_buffer(name), name)


@given(sizes, columns, blocks, st.sampled_from(FP8_TYPES), st.booleans(), st.sampled_from(["rowwise", "columnwise"]))
def test_a_round_trip_is_within_half_a_step(sizes, columns, block, fp8_type, pow2_scales, direction):
    x = make_normal_array((sum(sizes) + 3, columns), F32)
    options = {"block": block, "dtype": fp8_type, "pow2_scales": pow2_scales, "columnwise": True}
    q = reference.group_quantize(x, reference.DeviceSizes(sizes), **options)
    y, info = reference.group_dequantize(q, dtype=F32, direction=direction), ml_dtypes.finfo(fp8_type)
    largest_step_near_zero = float(info.smallest_subnormal) * 2 * np.abs(x).max() / float(info.max)
    np.testing.assert_allclose(y[:-3], x[:-3], rtol=float(info.eps) / 2, atol=largest_step_near_zero / 2)
    assert not y[-3:].any()


@given(sizes, columns)
def test_dbias_is_each_group_s_column_sum(sizes, columns):
    x = make_normal_array((sum(sizes), columns))
    dbias = reference.group_quantize(x, sizes, dbias=True).dbias
    for sums, rows in zip(dbias, np.split(x, np.cumsum(sizes)[:-1]), strict=True):
        assert_is_column_sum(sums, rows)


@pytest.mark.parametrize("fp8_type", FP8_TYPES, ids=str)
def test_an_infinity_stays_visible(fp8_type):
    x = np.ones((1, 128), F32)
    x[0, :2] = np.inf, -np.inf
    q = reference.group_quantize(x, dtype=fp8_type)
    assert to_bits(q.rowwise)[0, :3].tolist() == [0x7F, 0x7F, to_bits(np.ones(1, fp8_type))[0]]


def test_a_routing_does_not_silently_replace_a_gather():
    routing = reference.route(np.array([[0], [1]]), 2)
    with pytest.raises(ValueError, match="gather was given with a Routing"):
        reference.group_quantize(make_normal_array((2, 16)), routing, gather=np.zeros(2, np.int32))
