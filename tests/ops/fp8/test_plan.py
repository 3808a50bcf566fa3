"""FP8 buffer sizes, validation and launch geometry. None of it needs a GPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudrv
from cudrv.core.dtypes import BF16, FLOAT_TYPES, I32
from cudrv.core.plan import TensorMap
from cudrv.ops.common.family import make_placeholder
from cudrv.ops.fp8.spec import count_padded_rows
from tests.helpers import assert_launchable, import_peer, make_dry_run


def test_sizes_past_32_bits():
    assert cudrv.group_quantize_layout((4, 102400, 6144)).buffers["rowwise"].nbytes == 2_516_582_400


def test_numpy_integers_do_not_overflow_a_size():
    def compute_sizes(integer):
        layout = cudrv.group_quantize_layout((2**24, 8192), num_groups=integer(256), columnwise=True)
        return layout.buffers, layout.routed_workspace_bytes(integer(2**24)), layout.traffic(BF16, [integer(2**24)])

    assert compute_sizes(np.int32) == compute_sizes(int)
    assert cudrv.route_buffers((2**16, 8), np.int16(1024)) == cudrv.route_buffers((2**16, 8), 1024)


def test_traffic_checks_its_dtype():
    layout = cudrv.group_quantize_layout((128, 128))
    assert layout.traffic("float16", [100]) == (100 * 128 * 2, 128 * 128 + 128 * 4)
    with pytest.raises(TypeError, match="input_dtype is int8"):
        layout.traffic(np.int8, [100])


def test_pytorch_dtypes_and_scalars_are_converted():
    torch = import_peer("torch")
    layout = cudrv.group_quantize_layout((128, 128), alignment=torch.tensor(16))
    assert layout.traffic(torch.bfloat16, [100]) == layout.traffic(BF16, [100])
    routing = cudrv.reference.route(np.zeros((4, 2), I32), 2, alignment=torch.tensor(16))
    for result in (layout, routing, cudrv.Groups(None, None, torch.tensor(16))):
        assert (type(result.alignment), result.alignment) == (int, 16)


@given(st.lists(st.integers(0, 700), min_size=1, max_size=12), st.integers(0, 200))
def test_device_sizes_get_capacity_for_any_split(sizes, unused_row_count):
    layout = cudrv.group_quantize_layout((sum(sizes) + unused_row_count, 16), num_groups=len(sizes))
    assert count_padded_rows(sizes, 128) <= layout.padded_rows <= layout.row_count + 127 * len(sizes)
    assert cudrv.group_quantize_layout((sum(sizes), 16), sizes).padded_rows == count_padded_rows(sizes, 128)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shape": (128,)}, ValueError, r"x has shape \(128,\)"),
        ({"shape": (4, 40)}, ValueError, "multiple of 16"),
        ({"shape": (1 << 31, 16)}, ValueError, "padded rows; the limit"),
        ({"shape": (2, 4, 16), "group_sizes": [1, 7]}, ValueError, "3-D x is uniform"),
        ({"group_sizes": [100, 100]}, ValueError, "adds up to 200.*256 rows"),
        ({"group_sizes": [257, -1]}, ValueError, "holds -1"),
        ({"group_sizes": [128.0, 128.0]}, TypeError, "sequence of integers"),
        ({"group_sizes": [256], "num_groups": 1}, ValueError, "one or the other"),
        ({"num_groups": 3.0}, TypeError, "num_groups is 3.0"),
        ({"num_groups": -1}, ValueError, "num_groups is -1"),
        ({"columnwise": "no"}, TypeError, "columnwise is 'no'"),
        ({"dbias": "false"}, TypeError, "dbias is 'false'"),
        ({"block": "3d"}, ValueError, "block is '3d'"),
        ({"rowwise": False}, ValueError, "at least one direction"),
        ({"dtype": np.int8}, TypeError, "dtype is int8.*float8_e4m3fn"),
        ({"input_dtype": np.float64}, TypeError, "x.dtype is float64"),
    ],
)
def test_invalid_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        cudrv.group_quantize_layout(**{"shape": (256, 128)} | arguments)


@given(
    st.integers(0, 1 << 26),
    st.integers(0, 1 << 12),
    st.integers(1, 5000),
    st.sampled_from(FLOAT_TYPES),
    st.sampled_from(["1d", "2d"]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.integers(1, 200),
)
@settings(max_examples=300)
def test_any_shape_gives_valid_launches(rows, width, groups, float_type, block, flags, sm_count):
    columnwise, dbias, aligned = flags
    stream = make_dry_run(sm_count)
    x, sizes = (
        make_placeholder(stream, (rows, 16 * width), float_type, aligned),
        make_placeholder(stream, (groups,), I32),
    )
    q = cudrv.group_quantize(x, sizes, block=block, columnwise=columnwise, dbias=dbias, stream=stream)
    cudrv.group_dequantize(q, dtype=float_type, direction=q.layout.directions[-1], out=x, stream=stream)
    assert len(stream.steps[0][1].launches) == 1 + (dbias and width > 0)
    assert_launchable(stream)


@pytest.mark.parametrize(
    ("width", "view", "uses_tma"),
    [
        (512, np.s_[:], True),
        (576, np.s_[:, :512], True),
        (576, np.s_[:, 1:513], False),
        (515, np.s_[:, :512], False),
        (512, np.s_[::-1], False),
    ],
)
def test_tiles_load_by_tma_wherever_it_is_allowed(width, view, uses_tma):
    stream = make_dry_run()
    cudrv.group_quantize(make_placeholder(stream, (256, width), BF16)[view], columnwise=True, stream=stream)
    (launch,) = stream.steps[0][1].launches
    assert any(isinstance(value, TensorMap) for value in launch.field_values) == uses_tma
    assert launch.grid[:2] == (4, 2)
