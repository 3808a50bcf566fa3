"""The embedding's reference, validation and plans."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES, I32
from cudrv.ops.common.family import make_placeholder
from tests.helpers import assert_launchable, make_dry_run, make_normal_array

IDS = np.array([[2, 0], [2, 2]])


def test_the_reference_on_a_small_case():
    wte, wpe = np.array([[1], [2], [3]], F32), np.array([[10], [20], [30]], F32)
    assert reference.embed(IDS, wte, wpe, start=[0, 1]).ravel().tolist() == [13, 21, 23, 33]
    reference.embed_backward(np.array([[[100], [200]], [[300], [400]]], F32), IDS, wte, wpe, start=[0, 1])
    assert (wte.ravel().tolist(), wpe.ravel().tolist()) == ([201, 2, 803], [110, 520, 430])


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"ids": IDS[0]}, ValueError, r"ids has shape \(2,\)"),
        ({"ids": IDS.astype(np.int16)}, TypeError, "ids.dtype is int16"),
        ({"ids": IDS + 1}, ValueError, "ids holds 3"),
        ({"wpe": make_normal_array((4, 9))}, ValueError, "it must have 8 channels"),
        ({"wpe": make_normal_array((4, 8), F32)}, TypeError, "wpe.dtype is float32"),
        ({"wpe": make_normal_array((1, 8))}, ValueError, "2 tokens from start 0 do not fit in the 1 positions"),
        ({"start": -1}, ValueError, "start -1"),
        ({"start": [0, 1, 2]}, ValueError, "start has 3 entries"),
        ({"start": 1.0}, TypeError, "start is 1.0"),
    ],
)
def test_invalid_forward_arguments_are_named(overrides, error, message):
    with pytest.raises(error, match=message):
        reference.embed(**{"ids": IDS, "wte": make_normal_array((3, 8)), "wpe": make_normal_array((4, 8))} | overrides)


@pytest.mark.parametrize("positions", [0, 2])
def test_too_long_a_sequence_is_rejected_even_with_a_start_on_the_device(positions):
    stream = make_dry_run()
    ids, start = make_placeholder(stream, (1, 3), I32), make_placeholder(stream, (1,), I32)
    wte, wpe = (make_placeholder(stream, (rows, 8), F32) for rows in (5, positions))
    with pytest.raises(ValueError, match=f"do not fit in the {positions} positions of wpe"):
        cudrv.embed(ids, wte, wpe, start=start, stream=stream)


def test_invalid_backward_arguments_are_named():
    with pytest.raises(ValueError, match=r"grad has shape \(2, 3, 8\)"):
        reference.embed_backward(make_normal_array((2, 3, 8)), IDS, make_normal_array((3, 8)))
    with pytest.raises(TypeError, match=r"dwte\.dtype is float16"):
        reference.embed_backward(make_normal_array((2, 2, 8), BF16), IDS, make_normal_array((3, 8), F16))


def test_the_workspace_is_a_small_fraction_of_the_gradient():
    assert cudrv.embed_backward_workspace_bytes((4, 64, 768)) == 0
    assert 0 < cudrv.embed_backward_workspace_bytes((32, 1024, 768)) < 2 * 32 * 1024 * 768 / 7


SIZES = st.floats(0, 1).map(lambda fraction: int(2 ** (15 * fraction)))


@given(SIZES, SIZES, SIZES, SIZES, st.sampled_from(FLOAT_TYPES), st.booleans(), st.booleans())
@settings(max_examples=300)
def test_any_shape_gives_launches_within_the_gpu_limits(batch, seq, channels, vocab, dtype, fp32_dwpe, device_start):
    stream = make_dry_run()
    ids = make_placeholder(stream, (batch, seq), I32)
    start = make_placeholder(stream, (batch,), I32) if device_start else 0
    wte, wpe = (make_placeholder(stream, (rows, channels), dtype) for rows in (vocab**2, seq))
    out = cudrv.embed(ids, wte, wpe, start=start, stream=stream)
    dwpe = make_placeholder(stream, wpe.shape, F32) if fp32_dwpe else wpe
    cudrv.embed_backward(out, ids, wte, dwpe, start=start, stream=stream)
    assert_launchable(stream)
