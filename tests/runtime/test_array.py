"""DeviceArray: copies and views."""

import numpy as np
import pytest
from cuda.core.utils import StridedMemoryView
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

import cudrv
from cudrv.core.dtypes import BF16, E4M3, E5M2, F32, U8
from tests.helpers import assert_same_bits, make_normal_array

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [BF16, E4M3, E5M2, F32, np.int64, np.bool_], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 5)], ids=str)
def test_round_trip(stream, shape, dtype):
    host = np.asarray(make_normal_array(shape, F32) * 4).astype(dtype)
    assert_same_bits(cudrv.to_device(host, stream=stream).numpy(stream=stream), host)
    assert_same_bits(cudrv.zeros(shape, dtype, stream=stream).numpy(stream=stream), np.zeros(shape, dtype))


def test_host_arrays_in_any_order(stream):
    host = make_normal_array((6, 4), F32)
    for variant in (host.T, host[::-2], host.astype(">f4")):
        np.testing.assert_array_equal(cudrv.to_device(variant, stream=stream).numpy(stream=stream), variant)


@given(key=basic_indices((4, 5, 6), allow_newaxis=False))
def test_indexing_matches_numpy(stream, key):
    host = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
    assert_same_bits(cudrv.to_device(host, stream=stream)[key].numpy(stream=stream), np.asarray(host[key]))


def test_reshape_transpose_and_view_match_numpy(stream):
    host = make_normal_array((4, 6), F32)
    array = cudrv.to_device(host, stream=stream)
    for change in (
        lambda a: a.reshape(-1, 2, 3).transpose(2, 0, 1),
        lambda a: a.view(U8),
        lambda a: a[1:].view(np.int64),
    ):
        assert_same_bits(change(array).numpy(stream=stream), change(host))
    with pytest.raises(ValueError, match="needs a contiguous array"):
        array[:, :3].reshape(-1)
    with pytest.raises(ValueError, match="cannot take the shape"):
        array.reshape(5, -1)
    with pytest.raises(IndexError):
        array[4]


def test_copy_from_never_changes_a_value_silently(stream):
    array = cudrv.zeros(2, np.int32, stream=stream)
    array.copy_from([3, -4], stream=stream)
    for source in ([1 << 40, 0], [0.5, 1]):
        with pytest.raises(TypeError, match="does not fit"):
            array.copy_from(source, stream=stream)
    with pytest.raises(ValueError, match="shape"):
        array.copy_from([1], stream=stream)
    with pytest.raises(TypeError, match="source is float32"):
        cudrv.zeros(2, BF16, stream=stream).copy_from(np.ones(2, F32), stream=stream)
    assert array.numpy(stream=stream).tolist() == [3, -4]


@pytest.mark.parametrize("test", [bool, lambda a: a == 0, lambda a: a != a, lambda a: 0 in a])
def test_an_array_refuses_truth_tests_and_comparisons(stream, test):
    array = cudrv.zeros(1, np.int32, stream=stream)
    with pytest.raises(TypeError, match=r"\.numpy\(stream"):
        test(array)
    assert {array: 1}[array] == 1


def test_a_reversed_view_is_not_exported(stream):
    array = cudrv.zeros((4, 8), F32, stream=stream)
    with pytest.raises(BufferError, match=r"strides \(-8, 1\)"):
        array[::-1].__dlpack__()
    assert StridedMemoryView.from_dlpack(array[:1][::-1], -1).strides in ((8, 1), None)
