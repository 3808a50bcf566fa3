"""Grouped FP8 block-scaling quantization. docs/fp8.md has the arithmetic and the layouts, docs/moe.md the fusions."""

import dataclasses
from collections.abc import Sequence
from typing import Any, overload

from cudrv.core.array_spec import ShapeLike
from cudrv.core.codegen import make_instance
from cudrv.core.dtypes import BF16, E4M3, DTypeLike
from cudrv.core.validation import check_class, to_count, to_shape
from cudrv.ops.fp8.activation import ActivationLike
from cudrv.ops.fp8.dequantize_plan import plan_group_dequantize
from cudrv.ops.fp8.group_spec import (
    Grouping,
    Groups,
    HostGroups,
    Routing,
    check_gather_allowed,
    make_grouping,
    resolve_alignment,
    to_host_sizes,
)
from cudrv.ops.fp8.input_spec import make_layout
from cudrv.ops.fp8.quantize_plan import plan_group_quantize
from cudrv.ops.fp8.spec import DEFAULT_SCALE_LAYOUT, MAX_ROWS, Fp8Layout
from cudrv.ops.fp8.tensor import GroupQuantized
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.creation import is_on_device
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike

type GroupSizes = Sequence[int] | Operand | Groups[Operand] | Routing[Operand]

_NO_HOST_GROUPS = HostGroups()
# The fields after `layout` and `groups`. Listing a new layout's buffers would cost as much as the launch.
_OPTIONAL_FIELDS = [field.name for field in dataclasses.fields(GroupQuantized)[2:]]
_OPTIONAL_RESULTS = [f"out.{name}" for name in _OPTIONAL_FIELDS]


def group_quantize(
    x: Operand,
    group_sizes: GroupSizes | None = None,
    *,
    block: str = "1d",
    rowwise: bool = True,
    columnwise: bool = False,
    dtype: DTypeLike = E4M3,
    pow2_scales: bool = False,
    epsilon: float = 0.0,
    dbias: bool = False,
    noop: Operand | None = None,
    gather: Operand | None = None,
    activation: ActivationLike | None = None,
    row_weights: Operand | None = None,
    grad: Operand | None = None,
    alignment: int | None = None,
    scale_layout: str = DEFAULT_SCALE_LAYOUT,
    out: GroupQuantized | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> GroupQuantized:
    """Quantizes groups of consecutive rows to FP8 codes and float32 block scales.

    The quantized values are `x[gather]`, then its `activation`, times `row_weights`. No intermediate is stored.

    Args:
        x: [rows, K] or, for equal groups, [groups, rows, K]. bfloat16, float16 or float32; K is a multiple of 16.
        group_sizes: A host sequence that adds up to the rows; an int32 or int64 device array that may add up to less;
            the `groups` of an earlier result, if `x` is in its padded order; a Routing of the rows of `x`; or None.
        block: "1d" for one scale per 128 elements, or "2d" for one per 128 x 128 tile.
        rowwise: Whether to write the row-major codes.
        columnwise: Whether to write each group's transposed codes.
        dtype: float8_e4m3fn or float8_e5m2.
        pow2_scales: Whether to round each scale down to a power of two.
        epsilon: A lower bound on each block's largest magnitude.
        dbias: Whether to also sum each group's columns.
        noop: One float32 on the device. If it is 1.0, `out` is left unchanged. Requires `out`, and excludes `dbias`.
        gather: int32 or int64 [quantized rows], the row of `x` for each.
        activation: "swiglu", "geglu", either of them with "_backward", or an Activation, whose backward pass is
            computed if `grad` is given. `x` is then [rows, 2K], gate followed by up.
        row_weights: [quantized rows] in bfloat16, float16 or float32, a factor for each row of the activation.
        grad: For a backward pass, the gradient of the activation's result: [quantized rows, K] in the type of `x`.
        alignment: The multiple of rows to which each group is padded. The default is that of `group_sizes`, or 128.
            1D rowwise output without `dbias` also allows 8, 16, 32 and 64.
        scale_layout: "transformer_engine" or "deepgemm".
        out: The tensor to write, which must have this call's layout.
        workspace: At least `layout.workspace_bytes`, or with a Routing `layout.routed_workspace_bytes(tokens)`.
        stream: The stream to launch on.

    Returns:
        `out`, or a new GroupQuantized.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: A shape, stride or option is invalid, or an output overlaps another operand.
        InvalidInputError: From a later `numpy()`, `synchronize` or op, if device sizes are negative or exceed the rows
            (every output is then NaN), or if a gathered row is outside `x` (that row is then NaN).
    """
    operands, host_groups = _split_group_sizes(group_sizes)
    operands["x"] = x
    if gather is not None:
        check_gather_allowed(group_sizes)
        operands["gather"] = gather
    if not (noop is None and row_weights is None and grad is None and workspace is None):
        operands |= {"noop": noop, "row_weights": row_weights, "grad": grad, "workspace": workspace}
    if out is not None:
        check_class("out", out, GroupQuantized)
        operands |= out.output_operands
    layout, allocated = dispatch_op(
        plan_group_quantize,
        stream,
        operands,
        host_groups,
        block,
        rowwise,
        columnwise,
        dtype,
        pow2_scales,
        epsilon,
        dbias,
        activation,
        alignment,
        scale_layout,
        out and out.layout,
    )
    if out is not None:
        return out
    group_fields = {"sizes": allocated["out.sizes"], "starts": allocated["out.starts"], "alignment": layout.alignment}
    fields = dict(zip(_OPTIONAL_FIELDS, map(allocated.get, _OPTIONAL_RESULTS), strict=False))
    fields["layout"] = layout
    fields["groups"] = make_instance(Groups, group_fields)
    return make_instance(GroupQuantized, fields)


@overload
def group_dequantize(
    q: GroupQuantized, *, dtype: DTypeLike = ..., direction: str = ..., out: None = ..., stream: StreamLike
) -> DeviceArray: ...
@overload
def group_dequantize[Out: Operand](
    q: GroupQuantized, *, dtype: DTypeLike = ..., direction: str = ..., out: Out, stream: StreamLike
) -> Out: ...
def group_dequantize(
    q: GroupQuantized,
    *,
    dtype: DTypeLike = BF16,
    direction: str = "rowwise",
    out: Operand | None = None,
    stream: StreamLike,
) -> Operand:
    """Converts one direction of a quantized tensor back to the shape and row order of its input.

    Args:
        q: A result of `group_quantize`.
        dtype: The result's type: bfloat16, float16 or float32.
        direction: The codes to read, "rowwise" or "columnwise".
        out: The array to write, of `q.layout.shape` and `dtype`, with any outer strides.
        stream: The stream to launch on.

    Returns:
        `out`, or a new DeviceArray. Rows that belong to no group are zeros.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: `q` lacks the direction, an array has an invalid shape or strides, or `out` overlaps `q`.
        InvalidInputError: From a later `numpy()`, `synchronize` or op, if the group sizes are invalid. The result is
            then NaN.
    """
    check_class("q", q, GroupQuantized)
    operands = {"q.sizes": q.groups.sizes, "out": out}
    if direction == "rowwise":
        operands["q.rowwise"] = q.rowwise
        operands["q.rowwise_scale_inv"] = q.rowwise_scale_inv
    else:
        operands["q.columnwise"] = q.columnwise
        operands["q.columnwise_scale_inv"] = q.columnwise_scale_inv
    _, allocated = dispatch_op(plan_group_dequantize, stream, operands, q.layout, direction, dtype)
    return allocated["out"] if out is None else out


def group_quantize_layout(
    shape: ShapeLike,
    group_sizes: GroupSizes | None = None,
    *,
    num_groups: int | None = None,
    input_dtype: DTypeLike = BF16,
    block: str = "1d",
    rowwise: bool = True,
    columnwise: bool = False,
    dtype: DTypeLike = E4M3,
    dbias: bool = False,
    alignment: int | None = None,
    scale_layout: str = DEFAULT_SCALE_LAYOUT,
) -> Fp8Layout:
    """Computes the buffers and the workspace that `group_quantize` needs. Needs no GPU.

    Args:
        shape: The shape that is quantized, after any gather and activation.
        group_sizes: As in `group_quantize`.
        num_groups: Instead of `group_sizes`, the length of a device array of sizes.
        input_dtype: The type of `x`.
        block: As in `group_quantize`.
        rowwise: As in `group_quantize`.
        columnwise: As in `group_quantize`.
        dtype: As in `group_quantize`.
        dbias: As in `group_quantize`.
        alignment: As in `group_quantize`.
        scale_layout: As in `group_quantize`.

    Returns:
        The layout of that call's result.

    Raises:
        TypeError: An argument has an unsupported type.
        ValueError: The shape or an option is invalid, or both `group_sizes` and `num_groups` were given.
    """
    shape = to_shape(shape)
    if num_groups is None:
        operands, host_groups = _split_group_sizes(group_sizes)
        grouping = make_grouping(shape, host_groups, operands.get("group_sizes"), alignment)
    elif group_sizes is not None:
        raise ValueError("num_groups was given with group_sizes; give one or the other")
    else:
        group_count = to_count("num_groups", num_groups, MAX_ROWS, minimum=0)
        grouping = Grouping(group_count, alignment=resolve_alignment(alignment, None))
    return make_layout(shape, input_dtype, grouping, block, rowwise, columnwise, dtype, dbias, scale_layout)


def _split_group_sizes(group_sizes: GroupSizes | None) -> tuple[dict[str, Any], HostGroups]:
    """Separates the argument's device arrays, by operand name, from its host values."""
    if group_sizes is None:
        return {}, _NO_HOST_GROUPS
    if isinstance(group_sizes, Groups):
        return {"group_sizes": group_sizes.sizes}, HostGroups(None, True, group_sizes.alignment)
    if isinstance(group_sizes, Routing):
        operands = {
            "group_sizes": group_sizes.sizes,
            "group_starts": group_sizes.starts,
            "gather": group_sizes.source_rows,
            "destinations": group_sizes.destinations,
        }
        return operands, HostGroups(None, False, group_sizes.alignment)
    if is_on_device(group_sizes):
        return {"group_sizes": group_sizes}, _NO_HOST_GROUPS
    return {}, HostGroups(to_host_sizes(group_sizes))
