"""Grouped FP8 quantization on tensors.

An op returns only tensors, so the Python functions rebuild the layout. They do so with code that Dynamo can trace.
The kernels call the planners directly, since the schemas already hold their operands and options.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import E4M3, FLOAT_TYPES, FP8_TYPES, DTypeLike
from cudrv.core.validation import check_class, to_dtype
from cudrv.ops.fp8 import api
from cudrv.ops.fp8.activation import Activation, ActivationLike
from cudrv.ops.fp8.dequantize_plan import plan_group_dequantize
from cudrv.ops.fp8.group_spec import Groups, HostGroups, Routing, check_gather_allowed, make_grouping, resolve_alignment
from cudrv.ops.fp8.input_spec import (
    build_layout,
    check_out_layout,
    compute_quantized_shape,
    infer_quantized_shape,
    make_layout,
    resolve_activation,
)
from cudrv.ops.fp8.quantize_plan import plan_group_quantize
from cudrv.ops.fp8.spec import DEFAULT_SCALE_LAYOUT, Fp8Layout
from cudrv.ops.fp8.tensor import GroupQuantized
from cudrv.runtime.dispatch import TensorStream, dispatch_op
from cudrv.torch.library import define_op, get_direct_stream
from cudrv.torch.tensors import (
    NUMPY_DTYPES,
    is_operand,
    make_fake_result,
    make_optional_spec,
    make_spec,
    to_host_values,
    to_torch_dtype,
)

__all__ = ["group_dequantize", "group_quantize"]

type GroupSizes = Sequence[int] | Tensor | Groups[Tensor] | Routing[Tensor]


class _QuantizeArguments(NamedTuple):
    """As in the schema. The tensors have the planner's operand names."""

    x: Tensor
    group_sizes: Tensor | None
    group_starts: Tensor | None
    gather: Tensor | None
    destinations: Tensor | None
    row_weights: Tensor | None
    grad: Tensor | None
    noop: Tensor | None
    host_sizes: list[int] | None
    input_is_padded: bool
    block: str
    rowwise: bool
    columnwise: bool
    dtype: torch.dtype
    pow2_scales: bool
    epsilon: float
    dbias: bool
    alignment: int | None
    scale_layout: str
    # The fields of an Activation. For a name alone, the last three are None.
    activation: str | None
    limit: float | None
    slope: float | None
    up_bias: float | None


_QUANTIZE_PARAMETERS = (
    "Tensor x, Tensor? group_sizes, Tensor? group_starts, Tensor? gather, Tensor? destinations, Tensor? row_weights, "
    "Tensor? grad, Tensor? noop, SymInt[]? host_sizes, bool input_is_padded, str block, bool rowwise, bool columnwise, "
    "ScalarType dtype, bool pow2_scales, float epsilon, bool dbias, int? alignment, str scale_layout, "
    "str? activation, float? limit, float? slope, float? up_bias"
)
_DEQUANTIZE_PARAMETERS = (
    "Tensor codes, Tensor scale_inv, Tensor sizes, SymInt[] shape, SymInt num_groups, SymInt padded_rows, "
    "ScalarType code_dtype, str block, bool input_is_padded, int alignment, str scale_layout, str direction, "
    "ScalarType dtype"
)


def group_quantize(
    x: Tensor,
    group_sizes: GroupSizes | None = None,
    *,
    block: str = "1d",
    rowwise: bool = True,
    columnwise: bool = False,
    dtype: DTypeLike = torch.float8_e4m3fn,
    pow2_scales: bool = False,
    epsilon: float = 0.0,
    dbias: bool = False,
    noop: Tensor | None = None,
    gather: Tensor | None = None,
    activation: ActivationLike | None = None,
    row_weights: Tensor | None = None,
    grad: Tensor | None = None,
    alignment: int | None = None,
    scale_layout: str = DEFAULT_SCALE_LAYOUT,
    out: GroupQuantized | None = None,
    workspace: Tensor | None = None,
) -> GroupQuantized:
    """`cudrv.group_quantize` on tensors, with the same options. It has no backward pass.

    Args:
        x: [rows, K] or, for equal groups, [groups, rows, K]. bfloat16, float16 or float32; K is a multiple of 16.
        group_sizes: A host sequence, an int32 or int64 GPU tensor, a Groups or a Routing of tensors, or None.
        out: The GroupQuantized of tensors to write, which must have this call's layout. Allocated if None.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Returns:
        A GroupQuantized of tensors.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape or an option is invalid.
        InvalidInputError: As for `cudrv.group_quantize`.
    """
    sizes: Any = None
    starts = destinations = host_sizes = None
    indices = gather
    if isinstance(group_sizes, (Groups, Routing)):
        sizes = group_sizes.sizes
        alignment = resolve_alignment(alignment, group_sizes.alignment)
        if gather is not None:
            check_gather_allowed(group_sizes)
        if isinstance(group_sizes, Routing):
            starts, indices, destinations = group_sizes.starts, group_sizes.source_rows, group_sizes.destinations
    elif is_operand(group_sizes, x):
        sizes = group_sizes
    elif group_sizes is not None:
        host_sizes = to_host_values(group_sizes)
    tensors = x, sizes, starts, indices, destinations, row_weights, grad, noop

    if out is None and (stream := get_direct_stream(*tensors)) is not None:
        return api.group_quantize(
            x, group_sizes, block=block, rowwise=rowwise, columnwise=columnwise, dtype=dtype, pow2_scales=pow2_scales,
            epsilon=epsilon, dbias=dbias, noop=noop, gather=gather, activation=activation, row_weights=row_weights,
            grad=grad, alignment=alignment, scale_layout=scale_layout, stream=stream,
        )  # fmt: skip
    arguments = _QuantizeArguments(
        *tensors, host_sizes, isinstance(group_sizes, Groups), block, rowwise, columnwise,
        to_torch_dtype(dtype, FP8_TYPES), pow2_scales, epsilon, dbias, alignment, scale_layout,
        *_flatten_activation(activation),
    )  # fmt: skip
    if out is None:
        return _make_quantized(_group_quantize(*arguments), arguments)
    check_class("out", out, GroupQuantized)
    check_out_layout(out.layout, _rebuild_layout(arguments))
    _group_quantize_out(*arguments, _list_tensors(out))
    return out


def group_dequantize(
    q: GroupQuantized, *, dtype: DTypeLike = torch.bfloat16, direction: str = "rowwise", out: Tensor | None = None
) -> Tensor:
    """`cudrv.group_dequantize` on tensors. It has no backward pass.

    Args:
        q: A GroupQuantized of tensors.
        dtype: The result's type: bfloat16, float16 or float32.
        direction: The codes to read, "rowwise" or "columnwise".
        out: Receives the result. Allocated if None.

    Returns:
        A tensor of `q.layout.shape`. Rows that belong to no group are zeros.

    Raises:
        TypeError: A buffer of `q` is not a tensor on a GPU, or a dtype is unsupported.
        ValueError: `q` lacks the direction, or a buffer has an invalid size.
        InvalidInputError: As for `cudrv.group_dequantize`.
    """
    check_class("q", q, GroupQuantized)
    layout = q.layout
    layout.check_direction(direction)
    codes, scale_inv = getattr(q, direction), getattr(q, f"{direction}_scale_inv")
    if not isinstance(codes, Tensor):
        raise TypeError(f"q.{direction} is a {type(codes).__name__}; it must be a tensor, as from cudrv.torch")
    if out is None and (stream := get_direct_stream(codes, scale_inv, q.groups.sizes)) is not None:
        return api.group_dequantize(q, dtype=dtype, direction=direction, stream=stream)

    code_dtype = torch.float8_e4m3fn if layout.dtype == E4M3 else torch.float8_e5m2
    # As bytes, since torch.library.opcheck cannot compare FP8 arguments.
    code_bytes = codes.view(torch.uint8) if codes.dtype == code_dtype else codes
    arguments = (
        code_bytes, scale_inv, q.groups.sizes, layout.shape, layout.num_groups, layout.padded_rows, code_dtype,
        layout.block, layout.input_is_padded, layout.alignment, layout.scale_layout, direction,
        to_torch_dtype(dtype, FLOAT_TYPES),
    )  # fmt: skip
    if out is None:
        return _group_dequantize(*arguments)
    _group_dequantize_out(*arguments, out)
    return out


def _list_buffer_names(layout: Fp8Layout) -> list[str]:
    """The order of the op's results. These are the keys of `layout.buffers`, which is slower and not traceable."""
    names = ["sizes", "starts"]
    for direction in layout.directions:
        names += [direction, f"{direction}_scale_inv"]
    if layout.dbias_dtype is not None:
        names.append("dbias")
    if layout.has_one_scale_matrix:
        names.append("row_groups")
    return names


def _list_tensors(q: GroupQuantized) -> list[Tensor]:
    return [q.get_buffer(name) for name in _list_buffer_names(q.layout)]


def _make_quantized(tensors: list[Tensor], arguments: _QuantizeArguments) -> GroupQuantized:
    layout = _rebuild_layout(arguments)
    return GroupQuantized.of(layout, dict(zip(_list_buffer_names(layout), tensors, strict=True)))


def _get_host_groups(arguments: _QuantizeArguments) -> HostGroups:
    sizes = arguments.host_sizes
    return HostGroups(None if sizes is None else tuple(sizes), arguments.input_is_padded)


def _flatten_activation(
    activation: ActivationLike | None,
) -> tuple[str | None, float | None, float | None, float | None]:
    if isinstance(activation, Activation):
        return activation.name, activation.limit, activation.slope, activation.up_bias
    return activation, None, None, None


def _rebuild_activation(arguments: _QuantizeArguments) -> ActivationLike | None:
    if arguments.activation is None or arguments.slope is None or arguments.up_bias is None:
        return arguments.activation
    return Activation(arguments.activation, arguments.limit, arguments.slope, arguments.up_bias)


def _rebuild_layout(arguments: _QuantizeArguments) -> Fp8Layout:
    """For arguments that the op checks."""
    shape = compute_quantized_shape(arguments.x, arguments.activation is not None, arguments.gather, arguments.grad)
    return _apply_layout_rule(build_layout, shape, arguments)


def _infer_layout(arguments: _QuantizeArguments) -> Fp8Layout:
    stage_specs = map(make_optional_spec, (arguments.gather, arguments.row_weights, arguments.grad))
    activation = resolve_activation(_rebuild_activation(arguments), arguments.grad is not None)
    shape = infer_quantized_shape(make_spec(arguments.x), arguments.block, activation, *stage_specs)
    return _apply_layout_rule(make_layout, shape, arguments)


def _apply_layout_rule(rule: Callable[..., Fp8Layout], shape: Shape, arguments: _QuantizeArguments) -> Fp8Layout:
    """A dtype that NUMPY_DTYPES lacks is passed on for the error message."""
    return rule(
        shape,
        NUMPY_DTYPES.get(arguments.x.dtype, arguments.x.dtype),
        make_grouping(shape, _get_host_groups(arguments), arguments.group_sizes, arguments.alignment),
        arguments.block,
        arguments.rowwise,
        arguments.columnwise,
        NUMPY_DTYPES.get(arguments.dtype, arguments.dtype),
        arguments.dbias,
        arguments.scale_layout,
    )


def _run_group_quantize(stream: TensorStream, *values: Any) -> list[Tensor]:
    """`values` are the fields of _QuantizeArguments, and then optionally `out`."""
    arguments = _QuantizeArguments._make(values[:_ARGUMENT_COUNT])
    operands = {name: tensor for name, tensor in zip(_OPERAND_NAMES, values, strict=False) if tensor is not None}
    out_layout = None
    if len(values) > _ARGUMENT_COUNT:
        out_layout = _infer_layout(arguments)
        out_names = [f"out.{name}" for name in _list_buffer_names(out_layout)]
        operands |= zip(out_names, values[-1], strict=True)
    options = (
        _get_host_groups(arguments), arguments.block, arguments.rowwise, arguments.columnwise, arguments.dtype,
        arguments.pow2_scales, arguments.epsilon, arguments.dbias, _rebuild_activation(arguments), arguments.alignment,
        arguments.scale_layout, out_layout,
    )  # fmt: skip
    layout, allocated = dispatch_op(plan_group_quantize, stream, operands, *options)
    return values[-1] if out_layout else [allocated[f"out.{name}"] for name in _list_buffer_names(layout)]


def _fake_group_quantize(*values: Any) -> list[Tensor]:
    arguments = _QuantizeArguments(*values)
    layout = _infer_layout(arguments)
    return [make_fake_result(arguments.x, layout.buffers[name]) for name in _list_buffer_names(layout)]


def _run_group_dequantize(
    stream: TensorStream,
    codes: Tensor,
    scale_inv: Tensor,
    sizes: Tensor,
    shape: list[int],
    num_groups: int,
    padded_rows: int,
    code_dtype: torch.dtype,
    block: str,
    input_is_padded: bool,
    alignment: int,
    scale_layout: str,
    direction: str,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    # A direction's buffers do not depend on the other direction or on dbias.
    layout = Fp8Layout(
        shape=tuple(shape),
        dtype=NUMPY_DTYPES[code_dtype],
        block=block,
        directions=(direction,),
        dbias_dtype=None,
        num_groups=num_groups,
        padded_rows=padded_rows,
        input_is_padded=input_is_padded,
        alignment=alignment,
        scale_layout=scale_layout,
    )
    operands = {"q.sizes": sizes, "out": out, f"q.{direction}": codes, f"q.{direction}_scale_inv": scale_inv}
    _, allocated = dispatch_op(plan_group_dequantize, stream, operands, layout, direction, dtype)
    return allocated["out"] if out is None else out


def _fake_group_dequantize(codes: Tensor, scale_inv: Tensor, sizes: Tensor, shape: list[int], *options: Any) -> Tensor:
    dtype = options[-1]
    to_dtype("dtype", dtype, FLOAT_TYPES)
    return codes.new_empty(shape, dtype=dtype)


_ARGUMENT_COUNT = len(_QuantizeArguments._fields)
_OPERAND_NAMES = _QuantizeArguments._fields[: _QuantizeArguments._fields.index("host_sizes")]

_group_quantize, _group_quantize_out = define_op(
    "group_quantize", _QUANTIZE_PARAMETERS, "Tensor[]", _run_group_quantize, _fake_group_quantize
)
_group_dequantize, _group_dequantize_out = define_op(
    "group_dequantize", _DEQUANTIZE_PARAMETERS, "Tensor", _run_group_dequantize, _fake_group_dequantize
)
