"""Gather, SwiGLU, small alignments and DeepGEMM's layout."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES, FP8_TYPES, INDEX_TYPES
from cudrv.core.plan import DeviceProperties
from cudrv.ops.fp8 import heuristics
from cudrv.ops.fp8.group_spec import ALIGNMENTS
from cudrv.ops.fp8.spec import SCALE_LAYOUTS, count_padded_rows
from tests.helpers import (
    GuardedAllocator,
    assert_same_bits,
    make_extreme_array,
    make_normal_array,
    make_random_chooser,
    override_properties,
)
from tests.ops.fp8.helpers import (
    DIRECTIONS,
    check_activation,
    check_against_reference,
)

RAGGED = [130, 0, 17, 140]
sizes = st.lists(st.integers(0, 200), min_size=1, max_size=4)
directions = pytest.mark.parametrize("direction", DIRECTIONS)
activations = pytest.mark.parametrize("activation", ["swiglu", "swiglu_backward"])


@given(sizes, st.integers(0, 1000))
def test_the_reference_s_gather_equals_quantizing_the_copy(sizes, seed):
    x, gather = make_extreme_array((50, 48)), np.random.default_rng(seed).integers(0, 50, sum(sizes))
    copied = reference.group_quantize(x[gather], sizes, columnwise=True)
    assert reference.group_quantize(x, sizes, gather=gather, columnwise=True).same_bits(copied)


@pytest.mark.parametrize("weight_type", [BF16, F16], ids=str)
def test_the_reference_takes_16_bit_row_weights(weight_type):
    x, weights = make_normal_array((20, 64)), make_normal_array(20, weight_type, 1)
    expected = reference.group_quantize(x, activation="swiglu", row_weights=weights.astype(F32))
    assert reference.group_quantize(x, activation="swiglu", row_weights=weights).same_bits(expected)


def test_swiglu_backward_is_the_derivative_of_swiglu():
    x, grad, weights = (
        make_normal_array((5, 8), np.float64) * 3,
        make_normal_array((5, 4), F32, 1),
        make_normal_array(5, F32, 2),
    )
    assert reference.swiglu(np.array([[np.log(3), 8.0]]), np.array([0.5])).item() == pytest.approx(3 * np.log(3))
    for column, step in enumerate(1e-6 * np.eye(8)):
        slope = (reference.swiglu(x + step, weights) - reference.swiglu(x - step, weights)) / 2e-6
        np.testing.assert_allclose(reference.swiglu_backward(x, grad, weights)[:, column], (slope * grad).sum(1), 1e-6)


@given(sizes, st.sampled_from(ALIGNMENTS))
def test_deepgemm_s_activation_scales_are_one_column_major_matrix(sizes, alignment):
    x = make_normal_array((sum(sizes) + 3, 400))
    q = reference.group_quantize(x, reference.DeviceSizes(sizes), alignment=alignment, scale_layout="deepgemm")
    real = np.flatnonzero(q.row_groups >= 0)
    assert q.row_groups[real].tolist() == np.repeat(np.arange(len(sizes)), sizes).tolist()
    assert (q.rowwise_scale_inv.shape, q.layout.padded_rows % 4) == ((4, q.layout.padded_rows), 0)
    single_group = reference.group_quantize(x[: sum(sizes)]).split()[0]
    assert_same_bits(q.rowwise_scale_inv[:, real], single_group.rowwise_scale_inv[:, : sum(sizes)])
    assert_same_bits(q.rowwise[real], single_group.rowwise[: sum(sizes)])


def test_deepgemm_s_weight_scales_have_no_padding():
    weights, options = make_normal_array((3, 256, 640)), {"block": "2d", "columnwise": True}
    padded, unpadded = (reference.group_quantize(weights, **options, scale_layout=name) for name in SCALE_LAYOUTS)
    scales = padded.rowwise_scale_inv.reshape(3, 2, 8)[..., :5]
    assert_same_bits(unpadded.rowwise_scale_inv.reshape(3, 2, 5), scales)
    assert_same_bits(unpadded.columnwise_scale_inv.reshape(3, 5, 2), scales.transpose(0, 2, 1))


@pytest.mark.gpu
@pytest.mark.sanitize
@directions
@pytest.mark.parametrize("column_group_bytes", [1, 1 << 30])
def test_gather(stream, monkeypatch, column_group_bytes, direction):
    monkeypatch.setattr(heuristics, "COLUMN_GROUP_BYTES", column_group_bytes)
    # The number of rows differs, so that no plan is shared between the cases.
    x = make_extreme_array((90 + column_group_bytes % 2, 656))
    gather = np.random.default_rng(0).integers(0, len(x), 300)
    check_against_reference(
        stream, x, RAGGED, size_source="int32", gather=gather, dbias=direction == "both", **DIRECTIONS[direction]
    )


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("invalid", [-1, 4, 1 << 32])
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_an_invalid_gathered_row_is_nan_and_an_error(stream, activation, invalid):
    allocator = GuardedAllocator(stream)
    x, gather = allocator.copy_of(make_normal_array((4, 64))), allocator.copy_of(np.array([3, invalid, 0]))
    q = cudrv.group_quantize(x, gather=gather, activation=activation, stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match=f"gathered row .* found {invalid}$"):
        cudrv.synchronize(stream)
    is_nan = np.isnan(q.rowwise[:3].numpy(stream=stream).astype(F32))
    assert (is_nan == np.array([[False], [True], [False]])).all()


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("scale_layout", SCALE_LAYOUTS)
@pytest.mark.parametrize("alignment", [8, 32])
def test_a_small_alignment(stream, alignment, scale_layout):
    options = {"alignment": alignment, "scale_layout": scale_layout}
    check_against_reference(stream, make_extreme_array((330, 656)), [1, 8, *RAGGED], size_source="int32", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("alignment", ALIGNMENTS)
def test_small_alignments_on_many_waves(stream, alignment):
    check_against_reference(stream, make_extreme_array((5290, 2064)), [3000, 1, 0, 1777, 512], alignment=alignment)
    check_against_reference(stream, make_extreme_array((40, 133, 1296)), alignment=alignment, scale_layout="deepgemm")


@pytest.mark.gpu
@pytest.mark.sanitize
@activations
@directions
@pytest.mark.parametrize(("float_type", "k", "sm_count"), [(BF16, 256, 132), (F16, 144, 132), (BF16, 384, 1)], ids=str)
def test_activations(stream, monkeypatch, float_type, k, sm_count, direction, activation):
    override_properties(monkeypatch, stream, DeviceProperties(sm_count))
    sizes = RAGGED + ([0] * 500 + [3] * 20 if sm_count == 1 else [])
    x = make_normal_array((sum(sizes) + 9, 2 * k), float_type) * float_type.type(3)
    check_activation(stream, x, sizes, activation, dbias=direction == "both", **DIRECTIONS[direction])


@pytest.mark.gpu
@pytest.mark.sanitize
@activations
@pytest.mark.parametrize("k", [256, 48], ids=["TMA", "no TMA"])
@pytest.mark.parametrize("weight_type", [BF16, F16], ids=str)
def test_16_bit_row_weights_equal_their_float32_values(stream, weight_type, k, activation):
    allocator, weights = GuardedAllocator(stream), make_normal_array(sum(RAGGED), weight_type, 1)
    x = allocator.copy_of(make_normal_array((sum(RAGGED), 2 * k)))
    grad = allocator.copy_of(make_normal_array((sum(RAGGED), k), seed=2)) if activation == "swiglu_backward" else None
    layout = cudrv.group_quantize_layout((sum(RAGGED), k if grad is None else 2 * k), RAGGED)

    def quantize(host_weights):
        row_weights = GuardedAllocator(stream, misaligned=True).copy_of(host_weights)
        # initcheck does not see TMA stores, so the buffers are initialized.
        out = allocator.quantized(layout)
        cudrv.group_quantize(
            x, RAGGED, activation=activation, row_weights=row_weights, grad=grad, out=out, stream=stream
        )
        return out.numpy(stream=stream)

    assert quantize(weights).same_bits(quantize(weights.astype(F32)))


@pytest.mark.gpu
@activations
def test_extreme_gates(stream, activation):
    x = make_normal_array((16, 256), F32)
    x[:8, 0] = -3e38, -1e4, -90, -30, 30, 90, 1e4, 1e30
    x[8, 1], x[9, 130] = np.nan, np.inf
    codes = check_activation(stream, x, [16], activation, weight_type=None).rowwise.astype(F32)
    assert np.isnan(codes[[8, 9], [1, 2]]).all()
    assert np.isfinite(codes[:8]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(360))
def test_random_stages(stream, seed):
    rng, choose = make_random_chooser(seed)
    count, size_source = choose(1, 2, 5, 33, 150), choose("host", "int32", "int64", "padded")
    sizes = (rng.integers(0, 3 + 2000 // count, count) * rng.integers(0, 4, count).astype(bool)).tolist()
    sizes = choose(sizes, sizes, sizes[:1] * count)
    options = {
        "size_source": size_source,
        "misaligned": seed % 11 == 0,
        "dtype": choose(*FP8_TYPES),
        "scale_layout": choose(*SCALE_LAYOUTS),
    }
    options |= choose(
        {"alignment": choose(*ALIGNMENTS)}, {"dbias": choose(False, True), **choose(*DIRECTIONS.values())}
    )
    rows = count_padded_rows(sizes, options.get("alignment", 128)) if size_source == "padded" else sum(sizes)
    rows += 0 if size_source == "host" else choose(0, 128)
    if choose(False, True):
        options["gather"] = rng.integers(0, 77, rows).astype(choose(*INDEX_TYPES))
        rows = 77
    k, float_type = choose(16, 128) * int(rng.integers(1, 12)), choose(*FLOAT_TYPES)
    if activation := choose(None, "swiglu", "swiglu_backward"):
        check_activation(
            stream,
            make_normal_array((rows, 2 * k), float_type, seed),
            sizes,
            activation,
            weight_type=FLOAT_TYPES[seed % 3] if seed % 2 else None,
            **options,
        )
    else:
        check_against_reference(stream, make_extreme_array((rows, k), float_type, seed), sizes, **options)
