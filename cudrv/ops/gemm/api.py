"""Grouped GEMMs on block-scaled FP8 operands. docs/gemm.md has the details."""

from typing import Any, overload

from cudrv.core.dtypes import BF16, DTypeLike
from cudrv.core.validation import check_class, to_count
from cudrv.ops.fp8.spec import MAX_ROWS
from cudrv.ops.fp8.tensor import GroupQuantized
from cudrv.ops.gemm.launches import count_group_map_bytes
from cudrv.ops.gemm.plan import plan_group_gemm, plan_group_gemm_dgrad, plan_group_gemm_wgrad
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike


@overload
def group_gemm(
    a: GroupQuantized,
    w: GroupQuantized,
    *,
    bias: Operand | None = ...,
    dtype: DTypeLike = ...,
    out: None = ...,
    workspace: Operand | None = ...,
    stream: StreamLike,
) -> DeviceArray: ...
@overload
def group_gemm[Out: Operand](
    a: GroupQuantized,
    w: GroupQuantized,
    *,
    bias: Operand | None = ...,
    dtype: DTypeLike = ...,
    out: Out,
    workspace: Operand | None = ...,
    stream: StreamLike,
) -> Out: ...
def group_gemm(
    a: GroupQuantized,
    w: GroupQuantized,
    *,
    bias: Operand | None = None,
    dtype: DTypeLike = BF16,
    out: Operand | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> Operand:
    """Computes `a @ w.T + bias` for each group of rows, with that group's expert.

    Args:
        a: [rows, K] in 1D rowwise blocks, with any alignment.
        w: [experts, N, K], or [N, K] for one group, in 2D rowwise blocks.
        bias: [experts, N] in bfloat16, float16 or float32.
        dtype: The result's type: bfloat16, float16 or float32.
        out: The array to write, with any row stride.
        workspace: At least `group_gemm_workspace_bytes(experts)`.
        stream: The stream to launch on.

    Returns:
        `out`, or a new DeviceArray: [padded rows, N] in the padded order of `a`. Only real rows are written.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: An operand lacks the direction or has another shape or block, or `out` overlaps another operand.
        InvalidInputError: From a later `numpy()`, `synchronize` or op, if the group sizes are negative or exceed the
            padded rows. The result is then NaN.
    """
    operands = {"bias": bias, "out": out, "workspace": workspace}
    add_rowwise_operands(operands, "a", a)
    add_rowwise_operands(operands, "w", w)
    operands["a.sizes"] = a.groups.sizes
    _, allocated = dispatch_op(plan_group_gemm, stream, operands, a.layout, w.layout, dtype)
    return allocated["out"] if out is None else out


@overload
def group_gemm_dgrad(
    g: GroupQuantized,
    w: GroupQuantized,
    *,
    dtype: DTypeLike = ...,
    out: None = ...,
    workspace: Operand | None = ...,
    stream: StreamLike,
) -> DeviceArray: ...
@overload
def group_gemm_dgrad[Out: Operand](
    g: GroupQuantized,
    w: GroupQuantized,
    *,
    dtype: DTypeLike = ...,
    out: Out,
    workspace: Operand | None = ...,
    stream: StreamLike,
) -> Out: ...
def group_gemm_dgrad(
    g: GroupQuantized,
    w: GroupQuantized,
    *,
    dtype: DTypeLike = BF16,
    out: Operand | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> Operand:
    """Computes `g @ w` for each group of rows: the gradient of `group_gemm` with respect to `a`.

    Args:
        g: [rows, N] in 1D rowwise blocks, with any alignment.
        w: [experts, N, K], or [N, K] for one group, in 2D columnwise blocks.
        dtype: The result's type: bfloat16, float16 or float32.
        out: The array to write, with any row stride.
        workspace: At least `group_gemm_workspace_bytes(experts)`.
        stream: The stream to launch on.

    Returns:
        `out`, or a new DeviceArray: [padded rows, K] in the padded order of `g`. Only real rows are written.

    Raises:
        TypeError: As for `group_gemm`.
        ValueError: As for `group_gemm`.
        InvalidInputError: As for `group_gemm`.
    """
    operands = {"out": out, "workspace": workspace}
    add_rowwise_operands(operands, "g", g)
    add_columnwise_operands(operands, "w", w)
    operands["g.sizes"] = g.groups.sizes
    _, allocated = dispatch_op(plan_group_gemm_dgrad, stream, operands, g.layout, w.layout, dtype)
    return allocated["out"] if out is None else out


@overload
def group_gemm_wgrad(
    g: GroupQuantized,
    a: GroupQuantized,
    *,
    dtype: DTypeLike = ...,
    accumulate: bool = ...,
    out: None = ...,
    workspace: Operand | None = ...,
    stream: StreamLike,
) -> DeviceArray: ...
@overload
def group_gemm_wgrad[Out: Operand](
    g: GroupQuantized,
    a: GroupQuantized,
    *,
    dtype: DTypeLike = ...,
    accumulate: bool = ...,
    out: Out,
    workspace: Operand | None = ...,
    stream: StreamLike,
) -> Out: ...
def group_gemm_wgrad(
    g: GroupQuantized,
    a: GroupQuantized,
    *,
    dtype: DTypeLike = BF16,
    accumulate: bool = False,
    out: Operand | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> Operand:
    """Computes `g.T @ a` over each group of rows: the gradient of `group_gemm` with respect to `w`.

    Args:
        g: [rows, N] in 1D columnwise blocks.
        a: [rows, K] in 1D columnwise blocks, with the same group sizes.
        dtype: The result's type: bfloat16, float16 or float32.
        accumulate: Whether to add to `out`. Requires `dtype=float32`.
        out: The array to write, with any outer strides.
        workspace: At least `group_gemm_workspace_bytes(experts)`.
        stream: The stream to launch on.

    Returns:
        `out`, or a new DeviceArray: [experts, N, K]. An empty group gets zeros, or with `accumulate` is unchanged.

    Raises:
        TypeError: As for `group_gemm`.
        ValueError: As for `group_gemm`, and for `accumulate` without a float32 `out`.
        InvalidInputError: As for `group_gemm`, and if the group sizes of `g` and `a` differ.
    """
    operands = {"out": out, "workspace": workspace}
    add_columnwise_operands(operands, "g", g)
    add_columnwise_operands(operands, "a", a)
    operands["g.sizes"] = g.groups.sizes
    operands["a.sizes"] = a.groups.sizes
    _, allocated = dispatch_op(plan_group_gemm_wgrad, stream, operands, g.layout, a.layout, dtype, accumulate)
    return allocated["out"] if out is None else out


def group_gemm_workspace_bytes(num_groups: int) -> int:
    """Computes a workspace size that suffices for each of the three GEMMs. Needs no GPU.

    Args:
        num_groups: The number of experts.

    Returns:
        A size in bytes.

    Raises:
        TypeError: `num_groups` is not an integer.
        ValueError: `num_groups` is negative.
    """
    return count_group_map_bytes(to_count("num_groups", num_groups, MAX_ROWS, minimum=0))


def add_rowwise_operands(operands: dict[str, Any], name: str, q: GroupQuantized) -> None:
    check_class(name, q, GroupQuantized)
    operands[f"{name}.rowwise"] = q.rowwise
    operands[f"{name}.rowwise_scale_inv"] = q.rowwise_scale_inv


def add_columnwise_operands(operands: dict[str, Any], name: str, q: GroupQuantized) -> None:
    check_class(name, q, GroupQuantized)
    operands[f"{name}.columnwise"] = q.columnwise
    operands[f"{name}.columnwise_scale_inv"] = q.columnwise_scale_inv
