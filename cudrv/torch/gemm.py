"""The grouped FP8 GEMMs on tensors. Their operands are quantized, so they have no backward pass."""

from typing import Any

import torch
from torch import Tensor

from cudrv.core.dtypes import FLOAT_TYPES, DTypeLike
from cudrv.core.validation import to_dtype
from cudrv.ops.fp8.tensor import GroupQuantized
from cudrv.ops.gemm import api
from cudrv.ops.gemm.spec import check_accumulate, infer_dgrad_shape, infer_gemm_shape, infer_wgrad_shape
from cudrv.runtime.dispatch import TensorStream
from cudrv.torch.library import define_op, get_direct_stream
from cudrv.torch.quantized import (
    decode_layout,
    flatten_quantized,
    format_quantized_parameters,
    get_codes,
    unflatten_quantized,
)
from cudrv.torch.tensors import make_optional_spec, to_torch_dtype

__all__ = ["group_gemm", "group_gemm_dgrad", "group_gemm_wgrad"]


def group_gemm(
    a: GroupQuantized,
    w: GroupQuantized,
    *,
    bias: Tensor | None = None,
    dtype: DTypeLike = torch.bfloat16,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`cudrv.group_gemm` on tensors. It has no backward pass.

    Args:
        a: A 1D rowwise GroupQuantized of tensors, [rows, K].
        w: A 2D rowwise GroupQuantized of tensors, [experts, N, K] or [N, K].
        bias: [experts, N] in bfloat16, float16 or float32.
        dtype: The result's type: bfloat16, float16 or float32.
        out: Receives the result. Allocated if None.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Returns:
        [padded rows, N]. Padding and unused rows are not written.

    Raises:
        TypeError: A buffer is not a tensor on a GPU, or a dtype is unsupported.
        ValueError: A shape or a layout is invalid.
        InvalidInputError: As for `cudrv.group_gemm`.
    """
    codes = get_codes("a", a), get_codes("w", w)
    if out is None and (stream := get_direct_stream(*codes, bias)) is not None:
        return api.group_gemm(a, w, bias=bias, dtype=dtype, stream=stream)
    arguments = *flatten_quantized(a), *flatten_quantized(w), bias, to_torch_dtype(dtype, FLOAT_TYPES)
    if out is None:
        return _group_gemm(*arguments)
    _group_gemm_out(*arguments, out)
    return out


def group_gemm_dgrad(
    g: GroupQuantized,
    w: GroupQuantized,
    *,
    dtype: DTypeLike = torch.bfloat16,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`cudrv.group_gemm_dgrad` on tensors. It has no backward pass.

    Args:
        g: A 1D rowwise GroupQuantized of tensors, [rows, N].
        w: A 2D columnwise GroupQuantized of tensors, [experts, N, K] or [N, K].
        dtype: The result's type: bfloat16, float16 or float32.
        out: Receives the result. Allocated if None.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Returns:
        [padded rows, K]. Padding and unused rows are not written.

    Raises:
        TypeError: A buffer is not a tensor on a GPU, or a dtype is unsupported.
        ValueError: A shape or a layout is invalid.
        InvalidInputError: As for `cudrv.group_gemm_dgrad`.
    """
    codes = get_codes("g", g), get_codes("w", w)
    if out is None and (stream := get_direct_stream(*codes)) is not None:
        return api.group_gemm_dgrad(g, w, dtype=dtype, stream=stream)
    arguments = *flatten_quantized(g), *flatten_quantized(w), to_torch_dtype(dtype, FLOAT_TYPES)
    if out is None:
        return _group_gemm_dgrad(*arguments)
    _group_gemm_dgrad_out(*arguments, out)
    return out


def group_gemm_wgrad(
    g: GroupQuantized,
    a: GroupQuantized,
    *,
    dtype: DTypeLike = torch.bfloat16,
    accumulate: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`cudrv.group_gemm_wgrad` on tensors. It has no backward pass.

    Args:
        g: A 1D columnwise GroupQuantized of tensors, [rows, N].
        a: Another, [rows, K], with the same group sizes.
        dtype: The result's type: bfloat16, float16 or float32.
        accumulate: Whether to add into `out`. It needs `dtype=torch.float32`.
        out: Receives the result. Allocated if None.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Returns:
        [experts, N, K].

    Raises:
        TypeError: A buffer is not a tensor on a GPU, or a dtype is unsupported.
        ValueError: A shape, a layout or an option is invalid.
        InvalidInputError: As for `cudrv.group_gemm_wgrad`.
    """
    codes = get_codes("g", g), get_codes("a", a)
    if out is None and (stream := get_direct_stream(*codes)) is not None:
        return api.group_gemm_wgrad(g, a, dtype=dtype, accumulate=accumulate, stream=stream)
    arguments = *flatten_quantized(g), *flatten_quantized(a), to_torch_dtype(dtype, FLOAT_TYPES), accumulate
    if out is None:
        return _group_gemm_wgrad(*arguments)
    _group_gemm_wgrad_out(*arguments, out)
    return out


def _unflatten_operands(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """A schema's arguments, with the first four as two GroupQuantized."""
    return unflatten_quantized(*values[:2]), unflatten_quantized(*values[2:4]), *values[4:]


def _run_gemm(stream: TensorStream, *values: Any) -> Tensor:
    a, w, bias, dtype, *out = _unflatten_operands(values)
    return api.group_gemm(a, w, bias=bias, dtype=dtype, out=out[0] if out else None, stream=stream)


def _run_dgrad(stream: TensorStream, *values: Any) -> Tensor:
    g, w, dtype, *out = _unflatten_operands(values)
    return api.group_gemm_dgrad(g, w, dtype=dtype, out=out[0] if out else None, stream=stream)


def _run_wgrad(stream: TensorStream, *values: Any) -> Tensor:
    g, a, dtype, accumulate, *out = _unflatten_operands(values)
    return api.group_gemm_wgrad(g, a, dtype=dtype, accumulate=accumulate, out=out[0] if out else None, stream=stream)


def _fake_gemm(
    a: list[Tensor], a_layout: list[int], w: list[Tensor], w_layout: list[int], bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    to_dtype("dtype", dtype, FLOAT_TYPES)
    shape = infer_gemm_shape(decode_layout(*a_layout), decode_layout(*w_layout), make_optional_spec(bias))
    return a[0].new_empty(shape, dtype=dtype)


def _fake_dgrad(
    g: list[Tensor], g_layout: list[int], w: list[Tensor], w_layout: list[int], dtype: torch.dtype
) -> Tensor:
    to_dtype("dtype", dtype, FLOAT_TYPES)
    return g[0].new_empty(infer_dgrad_shape(decode_layout(*g_layout), decode_layout(*w_layout)), dtype=dtype)


def _fake_wgrad(
    g: list[Tensor], g_layout: list[int], a: list[Tensor], a_layout: list[int], dtype: torch.dtype, accumulate: bool
) -> Tensor:
    check_accumulate(accumulate, dtype, has_out=False)
    return g[0].new_empty(infer_wgrad_shape(decode_layout(*g_layout), decode_layout(*a_layout)), dtype=dtype)


_group_gemm, _group_gemm_out = define_op(
    "group_gemm",
    f"{format_quantized_parameters('a', 'w')}, Tensor? bias, ScalarType dtype",
    "Tensor",
    _run_gemm,
    _fake_gemm,
)
_group_gemm_dgrad, _group_gemm_dgrad_out = define_op(
    "group_gemm_dgrad", f"{format_quantized_parameters('g', 'w')}, ScalarType dtype", "Tensor", _run_dgrad, _fake_dgrad
)
_group_gemm_wgrad, _group_gemm_wgrad_out = define_op(
    "group_gemm_wgrad",
    f"{format_quantized_parameters('g', 'a')}, ScalarType dtype, bool accumulate",
    "Tensor",
    _run_wgrad,
    _fake_wgrad,
)
