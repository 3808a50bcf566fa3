"""Comparisons of quantized tensors with the reference."""

import ml_dtypes
import numpy as np

import cudrv
from cudrv import reference
from cudrv.core.dtypes import F32, FP8_TYPES, U8
from tests.helpers import POISON, GuardedAllocator, assert_same_bits, make_normal_array, to_bits

DIRECTIONS = {
    "rowwise": {"rowwise": True, "columnwise": False},
    "columnwise": {"rowwise": False, "columnwise": True},
    "both": {"rowwise": True, "columnwise": True},
}


def poison_unused_capacity(expected):
    """The buffers as a kernel leaves poisoned ones: capacity that no group uses is untouched."""
    buffers = {
        name: np.full(spec.nbytes, POISON, U8).view(spec.dtype).reshape(spec.shape)
        for name, spec in expected.layout.buffers.items()
    }
    fully_written = {"sizes", "starts", "row_groups", "dbias"} | (
        {"columnwise_scale_inv"} if expected.layout.block == "2d" else set()
    )
    buffers |= {name: expected.get_buffer(name) for name in buffers if name in fully_written}
    poisoned = reference.GroupQuantized.of(expected.layout, buffers)
    for source, target in zip(expected.split(), poisoned.split(), strict=True):
        for name in buffers.keys() - fully_written:
            getattr(target, name)[...] = getattr(source, name)
    return poisoned


def assert_quantized_equal(actual, expected, x):
    assert actual.layout == expected.layout
    groups, expected_buffers = expected.split(), poison_unused_capacity(expected)
    for name in actual.layout.buffers.keys() - {"dbias"}:
        assert_same_bits(actual.get_buffer(name), expected_buffers.get_buffer(name), name)
    if actual.dbias is not None:
        rows, first = x.reshape(actual.layout.row_count, actual.layout.column_count), 0
        for group, sums in zip(groups, actual.dbias, strict=True):
            first = group.start if actual.layout.input_is_padded else first
            assert_is_column_sum(sums, rows[first : first + group.size])
            first += group.size


def assert_is_column_sum(actual, rows):
    """Within fp32 summation error and one rounding of the float64 sum, and NaN or infinite exactly where that is."""
    info = ml_dtypes.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        exact, total = rows.astype(np.float64).sum(axis=0), np.abs(rows.astype(np.float64)).sum(axis=0)
        rounded, actual = exact.astype(actual.dtype).astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    tolerance = np.abs(exact) * float(info.eps) / 2 + total * 2**-20 + float(info.smallest_subnormal)
    assert (np.abs(actual[finite] - exact[finite]) <= tolerance[finite]).all()


def make_device_and_host_sizes(allocator, sizes, size_source, alignment=None):
    """`group_sizes` for the GPU and for the reference. `size_source` is "host", "padded" or a device array's type."""
    if size_source == "host":
        return sizes, sizes
    if size_source == "padded":
        host_groups = cudrv.Groups(np.array(sizes, np.int32), None, alignment or 128)
        return cudrv.Groups(allocator.copy_of(host_groups.sizes), None, host_groups.alignment), host_groups
    return allocator.copy_of(np.array(sizes, size_source)), reference.DeviceSizes(sizes)


def quantize_on_device_and_host(allocator, x, x_device, sizes, **options):
    """The GPU's result, in poisoned buffers, and the reference's. Options that are host arrays are copied."""
    expected = reference.group_quantize(x, sizes[1], **options)
    out = allocator.quantized(expected.layout)
    options = {
        name: allocator.copy_of(value) if isinstance(value, np.ndarray) else value for name, value in options.items()
    }
    layout, is_routed = expected.layout, isinstance(sizes[0], cudrv.Routing)
    workspace = allocator.workspace(layout.routed_workspace_bytes(len(x)) if is_routed else layout.workspace_bytes)
    assert (
        cudrv.group_quantize(x_device, sizes[0], out=out, workspace=workspace, stream=allocator.stream, **options)
        is out
    )
    return out, expected


def check_against_reference(
    stream, x, sizes=None, *, size_source="host", misaligned=False, view=None, float_type=None, **options
):
    """Quantizes and dequantizes `view(x)` into guarded, poisoned buffers, and compares every byte."""
    allocator = GuardedAllocator(stream, misaligned)
    x_device = allocator.copy_of(x)
    if view:
        x, x_device = view(x), view(x_device)
    sizes = make_device_and_host_sizes(allocator, sizes, size_source, options.get("alignment"))
    out, expected = quantize_on_device_and_host(allocator, x, x_device, sizes, **options)
    x = x[options["gather"]] if "gather" in options else x
    assert_quantized_equal(out.numpy(stream=stream), expected, x)

    float_type = float_type or x.dtype
    for direction in expected.layout.directions:
        y = allocator.array(x.shape, float_type)
        assert cudrv.group_dequantize(out, dtype=float_type, direction=direction, out=y, stream=stream) is y
        assert_same_bits(
            y.numpy(stream=stream),
            reference.group_dequantize(expected, dtype=float_type, direction=direction),
            direction,
        )
    allocator.assert_intact()
    return out


def to_signed_steps(codes):
    return np.where(to_bits(codes) & 0x80, -1, 1) * (to_bits(codes) & 0x7F).astype(int)


def assert_activation_buffer_close(actual, expected, name, element_count):
    """Every code is within one step of the float64 reference's, and 99% of the `element_count` real ones are equal."""
    if expected.dtype in FP8_TYPES:
        distance = np.abs(to_signed_steps(actual) - to_signed_steps(expected))
        assert distance.max(initial=0) <= 1, name
        assert np.count_nonzero(distance) <= 1 + 0.01 * element_count, name
    elif name == "dbias":
        eps = float(ml_dtypes.finfo(expected.dtype).eps)
        np.testing.assert_allclose(actual.astype(F32), expected.astype(F32), eps + 1e-5, 1e-3, equal_nan=False)
    elif expected.dtype == F32:
        # Near its root, the gate's derivative is a difference of larger terms.
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-8, err_msg=name)
    else:
        assert_same_bits(actual, expected, name)


def check_activation(
    stream, x, sizes, activation, *, has_grad=False, size_source="int32", misaligned=False, weight_type=F32, **options
):
    """Quantizes an activation into guarded, poisoned buffers. `has_grad` selects the backward pass of an Activation."""
    allocator, rows = GuardedAllocator(stream, misaligned), len(options.get("gather", x))
    if weight_type is not None:
        options["row_weights"] = make_normal_array(rows, weight_type, 1)
    if has_grad or activation in ("swiglu_backward", "geglu_backward"):
        options["grad"] = make_normal_array((rows, x.shape[1] // 2), x.dtype, 2)
    both = make_device_and_host_sizes(allocator, sizes, size_source, options.get("alignment"))
    out, expected = quantize_on_device_and_host(
        allocator, x, allocator.copy_of(x), both, activation=activation, **options
    )
    actual, expected_buffers = out.numpy(stream=stream), poison_unused_capacity(expected)
    element_count = sum(sizes) * actual.layout.column_count
    for name in actual.layout.buffers:
        assert_activation_buffer_close(actual.get_buffer(name), expected_buffers.get_buffer(name), name, element_count)
    allocator.assert_intact()
    return actual
