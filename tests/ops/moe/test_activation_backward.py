"""The step of the expert layer's backward pass that goes through the activation."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, E4M3, E5M2, F16, F32, FP8_TYPES, I32
from cudrv.core.plan import DeviceProperties
from cudrv.ops.common.family import make_placeholder
from cudrv.ops.fp8.activation import Activation
from cudrv.ops.fp8.activation_reference import gated_activation
from cudrv.ops.moe.activation_plan import plan_activation_backward
from cudrv.runtime.dispatch import dispatch_op
from tests.helpers import GuardedAllocator, assert_launchable, make_dry_run, make_normal_array, override_properties
from tests.ops.fp8.helpers import assert_activation_buffer_close, poison_unused_capacity

INVALID_DESTINATION = -2
RAGGED = [130, 0, 17, 128, 140]
CLAMPED = Activation(limit=2.5, slope=1.702, up_bias=1)


class Problem:
    """Random inputs whose padding and unused rows are NaN, and the expected results."""

    def __init__(self, sizes, width, activation="swiglu", grad_dtype=E4M3, with_weights=True, weight_dtype=F32):
        self.options = activation, grad_dtype, with_weights, weight_dtype
        rng = np.random.default_rng(0)
        is_real = np.concatenate([*(np.arange(size + -size % 128) < size for size in sizes), np.zeros(128, bool)])
        preactivation = make_normal_array((len(is_real), 2 * width)) * BF16.type(2)
        grad, row_weights = make_normal_array((len(is_real), width), seed=1), make_normal_array(len(is_real), F32, 2)
        row_weights[::7] = 0
        for array in preactivation, grad, row_weights:
            array[~is_real] = np.nan
        slots = np.r_[np.flatnonzero(is_real), [-1] * (6 - sum(sizes) % 3)]
        self.inputs = {
            "preactivation": preactivation,
            "grad": grad,
            "row_weights": row_weights,
            "group_sizes": np.array(sizes, I32),
            "destinations": rng.permutation(slots).reshape(-1, 3).astype(I32),
        }

        groups = cudrv.Groups(self.inputs["group_sizes"], None)
        options = {"activation": Activation(activation) if isinstance(activation, str) else activation}
        options |= {"row_weights": row_weights, "columnwise": with_weights}
        self.expected = {
            "grad_preactivation": reference.group_quantize(
                preactivation, groups, grad=grad, dtype=grad_dtype, **options
            )
        }
        if with_weights:
            self.expected["activation"] = reference.group_quantize(preactivation, groups, rowwise=False, **options)
        self.terms = gated_activation(preactivation, activation) * grad.astype(np.float64)

    def run(self, allocator):
        """Returns the operands. The outputs and the workspace are poisoned."""
        operands = {name: allocator.copy_of(array) for name, array in self.inputs.items()}
        for result, expected in self.expected.items():
            specs = expected.layout.buffers.items()
            operands |= {f"{result}.{key}": allocator.array(spec.shape, spec.dtype) for key, spec in specs}
        operands["grad_weights"] = allocator.array(self.inputs["destinations"].shape, self.options[-1])
        row_count, width = self.terms.shape
        operands["workspace"] = allocator.workspace(4 * row_count * -(-width // 128))
        layouts, allocated = dispatch_op(plan_activation_backward, allocator.stream, operands, *self.options)
        assert not allocated
        assert list(filter(None, layouts)) == [expected.layout for expected in self.expected.values()]
        return operands

    def check(self, stream):
        allocator = GuardedAllocator(stream)
        operands = self.run(allocator)
        for result, expected in self.expected.items():
            expected_buffers = poison_unused_capacity(expected)
            element_count = self.inputs["group_sizes"].sum() * expected.layout.column_count
            for key in expected.layout.buffers:
                actual = operands[f"{result}.{key}"].numpy(stream=stream)
                assert_activation_buffer_close(
                    actual, expected_buffers.get_buffer(key), f"{result}.{key}", element_count
                )
        self.assert_weight_gradients(operands["grad_weights"].numpy(stream=stream))
        allocator.assert_intact()

    def assert_weight_gradients(self, actual):
        """Within fp32 error and one rounding of the float64 sum, and exactly 0 for a dropped slot."""
        destinations, info = self.inputs["destinations"], ml_dtypes.finfo(actual.dtype)
        is_row, actual = (destinations >= 0) & (destinations < len(self.terms)), actual.astype(np.float64)
        terms = self.terms[destinations[is_row]]
        exact = terms.sum(axis=1)
        tolerance = np.abs(exact) * float(info.eps) / 2 + np.abs(terms).sum(axis=1) * 2**-19
        assert (np.abs(actual[is_row] - exact) <= tolerance + float(info.smallest_subnormal)).all()
        np.testing.assert_array_equal(actual[~is_row], np.where(destinations[~is_row] == -1, 0, np.nan))


@given(st.integers(0, 512), st.integers(1, 900), st.sampled_from(FP8_TYPES), st.booleans())
def test_every_plan_is_launchable(tile_count, width_in_16s, grad_dtype, with_weights):
    stream, row_count, width = make_dry_run(), 128 * tile_count, 16 * width_in_16s
    operands = {
        "preactivation": make_placeholder(stream, (row_count, 2 * width), BF16),
        "grad": make_placeholder(stream, (row_count, width), BF16),
        "row_weights": make_placeholder(stream, (row_count,), F32),
        "group_sizes": make_placeholder(stream, (8,), I32),
        "destinations": make_placeholder(stream, (row_count // 16, 8), I32),
    }
    layouts, allocated = dispatch_op(plan_activation_backward, stream, operands, "geglu", grad_dtype, with_weights, F16)
    assert layouts.grad_preactivation.shape == (row_count, 2 * width)
    assert ("activation.columnwise" in allocated) == ("grad_preactivation.columnwise" in allocated) == with_weights
    assert_launchable(stream)


@pytest.mark.gpu
@pytest.mark.parametrize("with_weights", [True, False])
@pytest.mark.parametrize("activation", ["swiglu", "geglu", CLAMPED], ids=["swiglu", "geglu", "clamped"])
@pytest.mark.parametrize("width", [16, 128, 192, 384])
def test_against_the_references(stream, width, activation, with_weights):
    Problem(RAGGED, width, activation, with_weights=with_weights).check(stream)


@pytest.mark.gpu
@pytest.mark.parametrize("weight_dtype", [BF16, F16], ids=str)
def test_other_result_types(stream, weight_dtype):
    Problem(RAGGED, 256, grad_dtype=E5M2, weight_dtype=weight_dtype).check(stream)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("sm_count", "width", "with_weights"), [(1, 256, True), (2, 384, False), (1, 144, True)])
def test_a_block_processes_many_tiles(stream, monkeypatch, sm_count, width, with_weights):
    override_properties(monkeypatch, stream, DeviceProperties(sm_count))
    Problem([*RAGGED, *[0] * 40, *[12] * 11], width, with_weights=with_weights).check(stream)


@pytest.mark.gpu
def test_many_column_tiles(stream):
    Problem([300, 700], 2304).check(stream)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 16])
def test_every_slot_is_dropped(stream, width):
    Problem([0, 0], width).check(stream)


@pytest.mark.gpu
def test_an_invalid_destination_has_a_nan_gradient(stream):
    problem = Problem([20], 128)
    problem.inputs["destinations"][0, 0] = INVALID_DESTINATION
    problem.check(stream)

    problem.inputs["destinations"][0, 1] = 256
    grad_weights = problem.run(GuardedAllocator(stream))["grad_weights"]
    with pytest.raises(cudrv.InvalidInputError, match=r"a destination .* found 256$"):
        cudrv.synchronize(stream)
    problem.assert_weight_gradients(grad_weights.numpy(stream=stream))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 16])
def test_invalid_sizes_make_every_result_nan(stream, width):
    problem, allocator = Problem([20, 20], width), GuardedAllocator(stream)
    problem.inputs["group_sizes"][1] = -5
    operands = problem.run(allocator)
    with pytest.raises(cudrv.InvalidInputError, match=r"group sizes .* found -5$"):
        cudrv.synchronize(stream)
    for result, expected in problem.expected.items():
        assert operands[f"{result}.starts"].numpy(stream=stream)[-1] == -1
        for direction in expected.layout.directions:
            # The poison is another NaN.
            assert (operands[f"{result}.{direction}"].numpy(stream=stream).view(np.uint8) == 0x7F).all()
    is_dropped = problem.inputs["destinations"] == -1
    np.testing.assert_array_equal(operands["grad_weights"].numpy(stream=stream), np.where(is_dropped, 0, np.nan))
    allocator.assert_intact()
