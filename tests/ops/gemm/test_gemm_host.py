"""The grouped GEMMs' references, argument checks and plans. Needs no GPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, E4M3, F32, FP8_TYPES, I32
from cudrv.ops.fp8.group_spec import ALIGNMENTS
from cudrv.ops.fp8.spec import SCALE_LAYOUTS
from tests.helpers import assert_launchable, assert_same_bits, make_dry_run, make_normal_array
from tests.ops.gemm.helpers import (
    OPS,
    assert_close,
    compute_expected,
    get_written_index,
    make_operands,
    poison_padding,
    to_placeholder,
)

FORWARD, DGRAD, WGRAD = OPS
SIZES = [5, 0, 130]


def quantize_zeros(shape, sizes=None, **options):
    return reference.group_quantize(np.zeros(shape, F32), sizes, **{"columnwise": True} | options)


ROWS, GRADIENTS = quantize_zeros((135, 32), SIZES), quantize_zeros((135, 48), SIZES)
WEIGHTS = quantize_zeros((3, 48, 32), block="2d")
VALID_ARGUMENTS = {
    FORWARD: {"a": ROWS, "w": WEIGHTS},
    DGRAD: {"g": GRADIENTS, "w": WEIGHTS},
    WGRAD: {"g": GRADIENTS, "a": ROWS},
}


@given(st.lists(st.integers(0, 140), min_size=1, max_size=3), st.sampled_from(SCALE_LAYOUTS), st.integers(0, 9))
def test_the_references_are_exact_on_small_integers(sizes, scale_layout, seed):
    rng, row_experts = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    shapes = (sum(sizes), 144), (sum(sizes), 32), (len(sizes), 32, 144), (len(sizes), 32)
    x, grad, weights, bias = (rng.integers(-7, 8, shape).astype(F32) for shape in shapes)
    options = {"columnwise": True, "pow2_scales": True, "scale_layout": scale_layout}
    a, g = (
        poison_padding(reference.group_quantize(each, reference.DeviceSizes(sizes), **options)) for each in (x, grad)
    )
    w = poison_padding(reference.group_quantize(weights, block="2d", **options))

    y, dx = np.zeros((a.layout.padded_rows, 32), F32), np.zeros((a.layout.padded_rows, 144), F32)
    y[get_written_index(FORWARD, a)] = np.matvec(weights[row_experts], x) + bias[row_experts]
    dx[get_written_index(DGRAD, g)] = np.vecmat(grad, weights[row_experts])
    dw = [grad[row_experts == expert].T @ x[row_experts == expert] for expert in range(len(sizes))]
    np.testing.assert_array_equal(reference.group_gemm(a, w, bias=bias, dtype=F32), y)
    np.testing.assert_array_equal(reference.group_gemm_dgrad(g, w, dtype=F32), dx)
    np.testing.assert_array_equal(reference.group_gemm_wgrad(g, a, dtype=F32), dw)


def test_the_reference_accumulates_in_place():
    operands, initial = make_operands(WGRAD, SIZES, 48, 32), make_normal_array((3, 48, 32), F32)
    out = initial.copy()
    assert reference.group_gemm_wgrad(*operands, dtype=F32, accumulate=True, out=out) is out
    np.testing.assert_allclose(out, initial + reference.group_gemm_wgrad(*operands, dtype=F32), atol=1e-4)
    assert_same_bits(out[1], initial[1])


def test_the_reference_rejects_sizes_that_the_op_reports():
    g, a = make_operands(WGRAD, SIZES, 48, 32)
    g.groups.sizes[:] = 4, 0, 131
    with pytest.raises(ValueError, match="must be equal"):
        reference.group_gemm_wgrad(g, a)
    a, w = make_operands(FORWARD, SIZES, 48, 32)
    a.groups.sizes[1] = -1
    with pytest.raises(ValueError, match=r"groups\.sizes holds -1"):
        reference.group_gemm(a, w)


@pytest.mark.parametrize("op", OPS)
def test_the_comparison_detects_one_wrong_scale(op):
    operands = make_operands(op, SIZES, 144, 272)
    expected, magnitudes = compute_expected(op, operands)
    assert_close(getattr(reference, op)(*operands), expected, magnitudes)
    operands[0].get_buffer(f"{operands[0].layout.directions[0]}_scale_inv")[0] *= 2
    with pytest.raises(AssertionError, match="elements differ"):
        assert_close(getattr(reference, op)(*operands), expected, magnitudes)


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        (FORWARD, {"a": quantize_zeros((135, 32), SIZES, block="2d")}, ValueError, "a has '2d' blocks"),
        (FORWARD, {"a": quantize_zeros((135, 32), SIZES, rowwise=False)}, ValueError, "a has only.* rowwise=True"),
        (FORWARD, {"a": GRADIENTS}, ValueError, r"a has shape \(135, 48\).* K = 32"),
        (FORWARD, {"a": quantize_zeros((135, 32))}, ValueError, "a has 1 groups and w has 3"),
        (FORWARD, {"w": quantize_zeros((3, 48, 32))}, ValueError, "w has '1d' blocks"),
        (FORWARD, {"w": quantize_zeros((144, 32), [48] * 3, block="2d")}, ValueError, r"\(144, 32\) in 3 groups"),
        (FORWARD, {"bias": np.zeros(48, F32)}, ValueError, r"bias has shape \(48,\).* \(3, 48\)"),
        (FORWARD, {"bias": np.zeros((3, 48), I32)}, TypeError, "bias.dtype is int32"),
        (FORWARD, {"dtype": E4M3}, TypeError, "dtype is float8_e4m3fn"),
        (DGRAD, {"g": ROWS}, ValueError, r"g has shape \(135, 32\).* N = 48"),
        (DGRAD, {"w": quantize_zeros((3, 48, 32), block="2d", columnwise=False)}, ValueError, "columnwise=True"),
        (WGRAD, {"a": quantize_zeros((135, 32), SIZES, columnwise=False)}, ValueError, "a has only rowwise"),
        (WGRAD, {"a": quantize_zeros((135, 32))}, ValueError, "g has 3 groups and a has 1"),
        (WGRAD, {"accumulate": True, "dtype": F32}, ValueError, "accumulate is True and out is None"),
        (WGRAD, {"accumulate": True, "out": np.zeros((3, 48, 32), BF16)}, ValueError, "needs dtype=float32"),
        (WGRAD, {"accumulate": "no"}, TypeError, "accumulate is 'no'"),
        (WGRAD, {"out": np.zeros((3, 32, 48), BF16)}, ValueError, r"out has shape \(3, 32, 48\)"),
        (WGRAD, {"out": np.zeros((3, 48, 32), F32)}, TypeError, "out.dtype is float32"),
    ],
)
def test_invalid_arguments_are_named(op, changes, error, message):
    stream, arguments = make_dry_run(), VALID_ARGUMENTS[op] | changes
    with pytest.raises(error, match=message):
        getattr(reference, op)(**arguments)
    with pytest.raises(error, match=message):
        getattr(cudrv, op)(**{name: to_placeholder(stream, a) for name, a in arguments.items()}, stream=stream)


@given(
    st.integers(0, 1 << 20),
    st.integers(1, 2000),
    st.tuples(st.integers(0, 900), st.integers(0, 900)),
    st.sampled_from(ALIGNMENTS),
    st.sampled_from(FP8_TYPES),
    st.sampled_from([1, 7, 132]),
)
def test_any_shape_gives_valid_launches(row_count, group_count, widths, alignment, dtype, sm_count):
    def make_tensor(*shape, **options):
        return cudrv.GroupQuantized.empty(cudrv.group_quantize_layout(shape, **options), stream=stream)

    stream, (output_size, input_size) = make_dry_run(sm_count), (16 * width for width in widths)
    w = make_tensor(group_count, output_size, input_size, block="2d", columnwise=True)
    options = {"num_groups": group_count, "alignment": alignment, "columnwise": alignment == 128}
    a, g = make_tensor(row_count, input_size, **options), make_tensor(row_count, output_size, dtype=dtype, **options)
    assert cudrv.group_gemm(a, w, stream=stream).shape == (a.layout.padded_rows, output_size)
    assert cudrv.group_gemm_dgrad(g, w, stream=stream).shape == (g.layout.padded_rows, input_size)
    if alignment == 128:
        assert cudrv.group_gemm_wgrad(g, a, stream=stream).shape == w.layout.shape
    assert_launchable(stream)
