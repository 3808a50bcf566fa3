"""The grouped GEMMs in NumPy: float64 products of the dequantized operands, rounded once."""

import dataclasses

import numpy as np

from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import BF16, F32, FLOAT_TYPES, DType, DTypeLike
from cudrv.core.validation import to_dtype
from cudrv.ops.common.rounding import HostArray, round_to
from cudrv.ops.fp8.reference import GroupQuantized, group_dequantize
from cudrv.ops.gemm.spec import (
    check_accumulate,
    get_weight_shape,
    infer_dgrad_shape,
    infer_gemm_shape,
    infer_wgrad_shape,
)


def group_gemm(
    a: GroupQuantized, w: GroupQuantized, *, bias: HostArray | None = None, dtype: DTypeLike = BF16
) -> HostArray:
    """`cudrv.group_gemm` on host tensors.

    Args:
        a: 1D rowwise, [rows, K].
        w: 2D rowwise, [experts, N, K] or [N, K].
        bias: [experts, N] in bfloat16, float16 or float32.
        dtype: The result's type: bfloat16, float16 or float32.

    Returns:
        [padded rows, N]. Padding and unused rows are zeros.

    Raises:
        TypeError: As in the op.
        ValueError: As in the op, and for group sizes that the op reports as a device-side error.
    """
    y = np.zeros(infer_gemm_shape(a.layout, w.layout, bias), to_dtype("dtype", dtype, FLOAT_TYPES))
    _multiply_rows(a, _dequantize_weight(w, "rowwise").mT, bias, y)
    return y


def group_gemm_dgrad(g: GroupQuantized, w: GroupQuantized, *, dtype: DTypeLike = BF16) -> HostArray:
    """`cudrv.group_gemm_dgrad` on host tensors.

    Args:
        g: 1D rowwise, [rows, N].
        w: 2D columnwise, [experts, N, K] or [N, K].
        dtype: The result's type: bfloat16, float16 or float32.

    Returns:
        [padded rows, K]. Padding and unused rows are zeros.

    Raises:
        TypeError: As in the op.
        ValueError: As in the op, and for group sizes that the op reports as a device-side error.
    """
    dx = np.zeros(infer_dgrad_shape(g.layout, w.layout), to_dtype("dtype", dtype, FLOAT_TYPES))
    _multiply_rows(g, _dequantize_weight(w, "columnwise"), None, dx)
    return dx


def group_gemm_wgrad(
    g: GroupQuantized,
    a: GroupQuantized,
    *,
    dtype: DTypeLike = BF16,
    accumulate: bool = False,
    out: HostArray | None = None,
) -> HostArray:
    """`cudrv.group_gemm_wgrad` on host tensors.

    Args:
        g: 1D columnwise, [rows, N].
        a: 1D columnwise, [rows, K], with the group sizes of `g`.
        dtype: The result's type: bfloat16, float16 or float32.
        accumulate: Whether to add into `out`. It needs `dtype=float32`.
        out: [experts, N, K] in `dtype`, to write in place.

    Returns:
        `out`, or a new array.

    Raises:
        TypeError: As in the op.
        ValueError: As in the op, and for group sizes that the op reports as a device-side error.
    """
    shape = infer_wgrad_shape(g.layout, a.layout)
    check_accumulate(accumulate, dtype, out is not None)
    dw = _prepare_output(out, shape, to_dtype("dtype", dtype, FLOAT_TYPES))
    if not np.array_equal(g.groups.sizes, a.groups.sizes):
        raise ValueError(f"g has group sizes {g.groups.sizes} and a has {a.groups.sizes}; they must be equal")
    gradients, activations = _dequantize_rows(g, "columnwise"), _dequantize_rows(a, "columnwise")
    with np.errstate(all="ignore"):
        for expert, rows in enumerate(_list_real_rows(g)):
            product = gradients[rows].T @ activations[rows]
            dw[expert] = round_to(product + dw[expert] if accumulate else product, dw.dtype)
    return dw


def _prepare_output(out: HostArray | None, shape: Shape, dtype: DType) -> HostArray:
    if out is None:
        return np.zeros(shape, dtype)
    to_dtype("out.dtype", out.dtype, (dtype,))
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}; it must be {shape}")
    return out


def _multiply_rows(q: GroupQuantized, matrices: HostArray, bias: HostArray | None, out: HostArray) -> None:
    values = _dequantize_rows(q, "rowwise")
    with np.errstate(all="ignore"):
        for expert, rows in enumerate(_list_real_rows(q)):
            product = values[rows] @ matrices[expert].astype(np.float64)
            if bias is not None:
                product += bias[expert].astype(np.float64)
            out[rows] = round_to(product, out.dtype)


def _list_real_rows(q: GroupQuantized) -> list[slice]:
    """Each group's range in padded order."""
    return [slice(group.start, group.start + group.size) for group in q.split()]


def _dequantize_rows(q: GroupQuantized, direction: str) -> HostArray:
    """float64 [padded rows, K]."""
    q.layout.check_sizes(q.groups.sizes.tolist(), "groups.sizes")
    padded_shape = q.layout.padded_rows, q.layout.column_count
    padded = dataclasses.replace(q, layout=dataclasses.replace(q.layout, shape=padded_shape, input_is_padded=True))
    return group_dequantize(padded, dtype=F32, direction=direction).astype(np.float64)


def _dequantize_weight(w: GroupQuantized, direction: str) -> HostArray:
    """float32 [experts, N, K]."""
    return group_dequantize(w, dtype=F32, direction=direction).reshape(get_weight_shape("w", w.layout))
