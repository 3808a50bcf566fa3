"""Operands for the grouped GEMMs, and comparisons of their results with the reference."""

import dataclasses

import ml_dtypes
import numpy as np

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, E4M3, F16, F32, U8
from cudrv.ops.fp8.spec import TILE
from tests.helpers import POISON, to_bits
from tests.ops.fp8.helpers import poison_unused_capacity

OPS = "group_gemm", "group_gemm_dgrad", "group_gemm_wgrad"
L2_LIMITS = {BF16: 2.5e-3, F16: 1e-3, F32: 1e-3}
# With fewer elements, the rounding errors' norm varies too much for these limits.
MIN_L2_ELEMENTS = 256
# Relative to the sum of the terms' magnitudes. FP8 wgmma keeps about 14 bits within each 128 of the sum.
ACCUMULATION_TOLERANCE = 2**-9


def make_scaled_array(rng, shape, block_shape):
    """Normal values, with another scale in each block of the last two axes, so that a wrong scale index shows."""
    row_blocks, column_blocks = (
        np.arange(length) // step for length, step in zip(shape[-2:], block_shape, strict=True)
    )
    exponents = rng.uniform(-4, 2, (*shape[:-2], shape[-2] // block_shape[0] + 1, shape[-1] // block_shape[1] + 1))
    return rng.standard_normal(shape, F32) * np.exp2(exponents.astype(F32))[..., row_blocks[:, None], column_blocks]


def make_skewed_sizes(rng, group_count, row_count):
    """Sizes that add up to `row_count`. From 3 groups, at least one is empty."""
    probabilities = rng.dirichlet(np.full(group_count, 0.7))
    if group_count >= 3:
        probabilities[rng.integers(group_count)] = 0
    return rng.multinomial(row_count, probabilities / probabilities.sum()).tolist()


def make_operands(
    op,
    sizes,
    output_size,
    input_size,
    *,
    unused_row_count=None,
    alignment=TILE,
    fp8_types=(E4M3, E4M3),
    scale_layouts=("transformer_engine", "transformer_engine"),
    seed=0,
):
    """The two host operands of `op`, for weights of [groups, output_size, input_size].

    The sizes are host sizes if `unused_row_count` is None, and otherwise device sizes.
    """
    rng = np.random.default_rng(seed)
    row_count = sum(sizes) + (unused_row_count or 0)
    group_sizes = sizes if unused_row_count is None else reference.DeviceSizes(sizes)
    first, second = (
        {"dtype": dtype, "scale_layout": name} for dtype, name in zip(fp8_types, scale_layouts, strict=True)
    )
    if op == "group_gemm_wgrad":
        g, a = (make_scaled_array(rng, (row_count, width), (TILE, 1)) for width in (output_size, input_size))
        return (
            reference.group_quantize(g, group_sizes, rowwise=False, columnwise=True, **first),
            reference.group_quantize(a, group_sizes, rowwise=False, columnwise=True, **second),
        )
    is_forward = op == "group_gemm"
    rows = make_scaled_array(rng, (row_count, input_size if is_forward else output_size), (1, TILE))
    weights = make_scaled_array(rng, (len(sizes), output_size, input_size), (TILE, TILE))
    return (
        reference.group_quantize(rows, group_sizes, alignment=alignment, **first),
        reference.group_quantize(weights, block="2d", rowwise=is_forward, columnwise=not is_forward, **second),
    )


def poison_padding(q):
    """A copy whose padding rows have NaN codes and, where a row has its own scales, NaN scales."""
    buffers = {name: q.get_buffer(name).copy() for name in q.layout.buffers}
    poisoned = reference.GroupQuantized.of(q.layout, buffers)
    for group in poisoned.split():
        if group.rowwise is not None:
            group.rowwise.view(U8)[group.size :] = 0x7F
        if group.rowwise is not None and q.layout.block == "1d":
            group.rowwise_scale_inv[:, group.size :] = np.nan
        if group.columnwise is not None:
            group.columnwise.view(U8)[:, group.size :] = 0x7F
    return poisoned


def upload_quantized(allocator, q):
    """In guarded buffers whose unused capacity is poison."""
    host = poison_unused_capacity(q)
    return cudrv.GroupQuantized.of(
        q.layout, {name: allocator.copy_of(host.get_buffer(name)) for name in q.layout.buffers}
    )


def get_written_index(op, first_operand):
    """The index, into the result of `op`, of the rows or experts that it writes."""
    if op == "group_gemm_wgrad":
        return np.arange(first_operand.layout.num_groups)
    return np.concatenate([group.start + np.arange(group.size) for group in first_operand.split()])


def compute_expected(op, operands, bias=None, initial=None):
    """The float32 reference, and the sum of the magnitudes of each element's terms."""

    def to_magnitudes(q):
        return dataclasses.replace(q, **{name: np.abs(q.get_buffer(name)) for name in q.layout.directions})

    multiply = getattr(reference, op)
    addend = {} if bias is None else {"bias": bias}
    expected = multiply(*operands, dtype=F32, **addend)
    magnitudes = multiply(*map(to_magnitudes, operands), dtype=F32, **{name: abs(a) for name, a in addend.items()})
    return (expected, magnitudes) if initial is None else (expected + initial, magnitudes + np.abs(initial))


def assert_close(actual, expected, magnitudes):
    """Bounds each element's error, and the L2 error with each element relative to its own terms' magnitudes."""
    assert actual.shape == expected.shape
    info = ml_dtypes.finfo(actual.dtype)
    errors = np.abs(actual.astype(np.float64) - expected)
    rounding_errors = np.abs(expected) * float(info.eps) / 2 + float(info.smallest_subnormal)
    has_terms = magnitudes > 0
    tolerances = np.where(has_terms, ACCUMULATION_TOLERANCE * magnitudes + rounding_errors, 0)
    failures = np.argwhere(~(errors <= tolerances))
    assert not len(failures), (
        f"{len(failures)} of {actual.size} elements differ, from {failures[0]} to {failures[-1]}; "
        f"the first is {actual[*failures[0]]} and not {expected[*failures[0]]}"
    )
    if np.count_nonzero(has_terms) >= MIN_L2_ELEMENTS:
        scales = np.maximum(magnitudes, float(info.smallest_normal))
        error_norm, norm = (np.linalg.norm(each / scales) for each in (errors, expected))
        assert error_norm <= L2_LIMITS[actual.dtype] * norm


def run_gemm(allocator, op, operands, *, dtype=BF16, bias=None, initial=None, extra_columns=0, reverse_rows=False):
    """Runs `op` on host operands into a poisoned view, checks that nothing else changed, and returns what it wrote."""
    stream, (first, second) = allocator.stream, (operand.layout for operand in operands)
    shape = {
        "group_gemm": (first.padded_rows, second.shape[-2]),
        "group_gemm_dgrad": (first.padded_rows, second.column_count),
        "group_gemm_wgrad": (first.num_groups, first.column_count, second.column_count),
    }[op]
    view_index = np.s_[..., :: -1 if reverse_rows else 1, : shape[-1]]
    storage = allocator.array((*shape[:-1], shape[-1] + extra_columns), dtype)
    options = {"dtype": dtype, "out": storage[view_index]}
    if bias is not None:
        options["bias"] = allocator.copy_of(bias)
    if initial is not None:
        host_storage = storage.numpy(stream=stream)
        host_storage[view_index] = initial
        storage.copy_from(host_storage, stream=stream)
        options["accumulate"] = True
    options["workspace"] = allocator.workspace(cudrv.group_gemm_workspace_bytes(first.num_groups))

    is_misaligned, allocator.misaligned = allocator.misaligned, False
    device_operands = [upload_quantized(allocator, operand) for operand in operands]
    allocator.misaligned = is_misaligned
    assert getattr(cudrv, op)(*device_operands, **options, stream=stream) is options["out"]

    host_storage, written_index = storage.numpy(stream=stream), get_written_index(op, operands[0])
    actual = host_storage[view_index][written_index]
    to_bits(host_storage)[view_index][written_index] = np.iinfo(to_bits(actual).dtype).max
    assert (host_storage.view(U8) == POISON).all(), "wrote a padding row, an unused row or between rows"
    allocator.assert_intact()
    return actual


def check_gemm(allocator, op, operands, *, bias=None, initial=None, **options):
    """Compares `run_gemm` with the reference, and returns its result."""
    actual = run_gemm(allocator, op, operands, bias=bias, initial=initial, **options)
    written_index = get_written_index(op, operands[0])
    expected, magnitudes = compute_expected(op, operands, bias, initial)
    assert_close(actual, expected[written_index], magnitudes[written_index])
    return actual


def to_placeholder(stream, value):
    """A dry run's counterpart of a host array or a host tensor. Any other value is unchanged."""
    if isinstance(value, reference.GroupQuantized):
        return cudrv.GroupQuantized.empty(value.layout, stream=stream)
    return cudrv.empty(value.shape, value.dtype, stream=stream) if isinstance(value, np.ndarray) else value
