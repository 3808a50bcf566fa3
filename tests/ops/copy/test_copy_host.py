"""copy_array's plans, errors and reference. Needs no GPU."""

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, E4M3, F16, F32, I32, I64, U8
from cudrv.ops.copy.axes import CopyAxis, merge_axes
from tests.helpers import assert_launchable, make_dry_run, to_bits
from tests.ops.copy.helpers import COMMON_PAIRS, INTEGER_PAIRS, make_random_views


def list_offset_pairs(axes, source_offset=0, out_offset=0):
    pairs = np.array([[source_offset, out_offset]])
    for length, *strides in axes:
        pairs = (pairs[:, None] + np.outer(range(length), strides)).reshape(-1, 2)
    return pairs[np.argsort(pairs[:, 1])]


@pytest.mark.parametrize("seed", range(63))
def test_merged_axes_pair_the_same_elements(seed):
    stream = make_dry_run()
    views = zip(make_random_views(seed), (COMMON_PAIRS + INTEGER_PAIRS)[seed], strict=True)
    source, out = (view.select(cudrv.empty(view.storage_shape, dtype, stream=stream)) for view, dtype in views)
    axes = list(map(CopyAxis, source.shape, source.strides, out.strides))
    np.testing.assert_array_equal(list_offset_pairs(*merge_axes(axes)), list_offset_pairs(axes))
    assert cudrv.copy_array(source, out=out, stream=stream) is out
    assert_launchable(stream)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda x: x, "copy_rows SOURCE_BYTES=2 OUT_BYTES=2 VECTOR_SIZE=8"),
        (lambda x: x.reshape(-1)[:-1], "copy_rows SOURCE_BYTES=2 OUT_BYTES=2 VECTOR_SIZE=8"),
        (lambda x: x.transpose(1, 0, 2), "copy_rows SOURCE_BYTES=2 OUT_BYTES=2 VECTOR_SIZE=8"),
        (lambda x: x[..., 1:], "copy_rows SOURCE_BYTES=2 OUT_BYTES=2 VECTOR_SIZE=1"),
        (lambda x: x.transpose(0, 2, 1), "copy_transpose"),
    ],
)
def test_each_layout_takes_its_path_and_a_block_moves_6_kb(select, expected):
    stream = make_dry_run()
    out = cudrv.copy_array(select(cudrv.empty((64, 256, 128), BF16, stream=stream)), stream=stream)
    (launch,) = stream.steps[0][1].launches
    assert str(launch.variant).startswith(expected)
    assert 2 * out.nbytes / launch.grid[0] >= 6 << 10


def test_an_empty_copy_launches_nothing():
    stream = make_dry_run()
    assert cudrv.copy_array(cudrv.empty((3, 0), F32, stream=stream), stream=stream).shape == (3, 0)
    assert stream.steps[0][1].launches == ()


@pytest.mark.parametrize(
    ("make_arguments", "error", "message"),
    [
        (lambda x, make: {"dtype": I32}, TypeError, "source is float32, and dtype is int32; it must be one of"),
        (lambda x, make: {"out": make((4, 4), E4M3)}, TypeError, "out.dtype is float8_e4m3fn"),
        (lambda x, make: {"out": make((4, 4), F16), "dtype": BF16}, TypeError, "out.dtype is float16"),
        (lambda x, make: {"out": make((16,), F32)}, ValueError, r"out has shape \(16,\); it must be \(4, 4\)"),
        (lambda x, make: {"out": x.transpose()}, ValueError, "out overlaps source"),
    ],
)
def test_invalid_arguments(make_arguments, error, message):
    stream = make_dry_run()
    x = cudrv.empty((4, 4), F32, stream=stream)
    arguments = make_arguments(x, lambda shape, dtype: cudrv.empty(shape, dtype, stream=stream))
    with pytest.raises(error, match=message):
        cudrv.copy_array(x, **arguments, stream=stream)


def test_too_many_axes_are_refused():
    stream = make_dry_run()
    cudrv.copy_array(cudrv.empty((2,) * 9, U8, stream=stream).transpose(), stream=stream)
    with pytest.raises(ValueError, match="merge to 10 axes"):
        cudrv.copy_array(cudrv.empty((2,) * 10, U8, stream=stream).transpose(), stream=stream)


def test_copy_from_takes_only_lossless_device_casts():
    stream = make_dry_run()

    def copy(source_dtype, target_dtype):
        cudrv.empty(4, target_dtype, stream=stream).copy_from(
            cudrv.empty(4, source_dtype, stream=stream), stream=stream
        )

    for pair in [(BF16, F32), (F16, F32), (I32, I64), (U8, I32), (E4M3, E4M3)]:
        copy(*pair)
    for pair in [(F32, BF16), (BF16, F16), (F16, BF16), (I64, I32), (np.int8, np.uint64), (U8, F32)]:
        with pytest.raises(TypeError, match="does not fit"):
            copy(*pair)


def test_the_reference_rounds_wraps_and_canonicalizes():
    rounded = reference.copy_array(np.array([1 + 2**-8, 1 + 3 * 2**-8, -np.nan], F32), dtype=BF16)
    assert to_bits(rounded).tolist() == [0x3F80, 0x3F82, 0x7FFF]
    assert reference.copy_array(np.array([-1, 300], I32), dtype=U8).tolist() == [255, 44]
