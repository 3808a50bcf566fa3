"""The products with a GGUF weight, and its dequantization, on tensors."""

from typing import Any

import torch
from torch import Tensor

from cudrv.core.array_spec import VECTOR_BYTES, Shape
from cudrv.core.dtypes import FLOAT_TYPES, DTypeLike
from cudrv.core.validation import to_dtype
from cudrv.ops.gguf import api
from cudrv.ops.gguf import weight as eager
from cudrv.ops.gguf.expert_axis import make_expert_axis_error
from cudrv.ops.gguf.spec import WeightLayout, check_row_indices, infer_linear_shape, infer_projection_shape
from cudrv.runtime.dispatch import TensorStream
from cudrv.torch.library import define_mutating_op, define_op
from cudrv.torch.tensors import make_optional_spec, make_spec, to_torch_dtype
from cudrv.torch.weight import ExpertWeight, QuantizedWeight

__all__ = ["ExpertWeight", "QuantizedWeight", "dequantize_rows", "linear", "project_heads"]

# An expert is an index into the whole `packed`: each new view of it would need a barrier of its own.
_WEIGHT_PARAMETERS = "Tensor packed, SymInt? expert, str quant, int out_features, int in_features, bool exceeds_fp16"


def linear(
    x: Tensor,
    weight: QuantizedWeight | ExpertWeight,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`cudrv.linear` on tensors. It has no backward pass.

    Args:
        x: [..., in_features] in bfloat16, float16 or float32.
        weight: The [out_features, in_features] matrix.
        bias: [out_features], of `x`'s type or float32.
        residual: Added to the product. It has the result's shape and type, and may be the same object as `out`.
        out: Receives the result. Allocated if None.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Returns:
        [..., out_features], of `x`'s type.

    Raises:
        TypeError: `weight` is not a `cudrv.torch.QuantizedWeight`, or a tensor has an unsupported device or dtype.
        ValueError: A shape or stride is invalid, or `out` overlaps an input.
    """
    arguments = x, *_get_weight_arguments(weight), bias
    if out is None:
        return _linear(*arguments, residual)
    if out is residual:
        # An op of its own, since a compiled graph does not keep two arguments the same object.
        _linear_accumulate(*arguments, out)
    else:
        _linear_out(*arguments, residual, out)
    return out


def project_heads(
    attn: Tensor,
    weight: QuantizedWeight | ExpertWeight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`cudrv.project_heads` on tensors. It has no backward pass.

    Args:
        attn: [heads, tokens, head_dim] or [batch, heads, tokens, head_dim] in bfloat16, float16 or float32.
        weight: The [out_features, heads * head_dim] matrix.
        bias: [out_features], of `attn`'s type or float32.
        out: Receives the result. Allocated if None.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Returns:
        [tokens, out_features] or [batch, tokens, out_features], of `attn`'s type.

    Raises:
        TypeError: `weight` is not a `cudrv.torch.QuantizedWeight`, or a tensor has an unsupported device or dtype.
        ValueError: A shape is invalid.
    """
    arguments = attn, *_get_weight_arguments(weight), bias
    if out is None:
        return _project_heads(*arguments)
    _project_heads_out(*arguments, out)
    return out


def dequantize_rows(
    weight: QuantizedWeight | ExpertWeight,
    rows: Tensor | None = None,
    *,
    dtype: DTypeLike = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    """`cudrv.dequantize_rows` on tensors.

    Args:
        weight: The [out_features, in_features] matrix.
        rows: One-dimensional int32 or int64 row indices, or None for all rows.
        dtype: bfloat16, float16 or float32.
        out: Receives the result. Allocated if None.

    Returns:
        [row count, in_features] values of `dtype`.

    Raises:
        TypeError: `weight` is not a `cudrv.torch.QuantizedWeight`, or a device or a dtype is unsupported.
        ValueError: A shape is invalid.
        InvalidInputError: As for `cudrv.dequantize_rows`.
    """
    arguments = *_get_weight_arguments(weight), rows, to_torch_dtype(dtype, FLOAT_TYPES)
    if out is None:
        return _dequantize_rows(*arguments)
    _dequantize_rows_out(*arguments, out)
    return out


def _get_weight_arguments(weight: object) -> tuple[Tensor, int | None, str, int, int, bool]:
    """The values of `_WEIGHT_PARAMETERS`."""
    expert = None
    if isinstance(weight, ExpertWeight):
        weight, expert = weight.experts, weight.expert
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(
            f"weight is a {type(weight).__module__}.{type(weight).__name__}; it must be a "
            "cudrv.torch.QuantizedWeight, whose constructor converts a cudrv.QuantizedWeight"
        )
    shape = weight.shape
    if expert is None and len(shape) != 2:
        raise make_expert_axis_error(shape)
    # `Module.__getattr__` runs only after a failed lookup, which costs a microsecond.
    return weight._buffers["packed"], expert, weight.quant, shape[-2], shape[-1], weight.exceeds_fp16


def _prepare_weight(
    packed: Tensor, expert: int | None, quant: str, out_features: int, in_features: int, exceeds_fp16: bool
) -> eager.QuantizedWeight:
    """Checks `packed` and orders its last write before the op, unless an earlier call did so for the same contents."""
    version = None if packed.is_inference() else packed._version
    key = id(packed), packed.data_ptr(), version, expert is None, quant, out_features, in_features
    prepared_key, layout = getattr(packed, "_cudrv_prepared", (None, None))
    if layout is None or version is None or key != prepared_key:
        layout = WeightLayout.from_shape(quant, (out_features, in_features))
        _check_packed(packed, layout.packed_shape if expert is None else (len(packed), *layout.packed_shape))
        _enqueue_barrier(packed.device)
        packed._cudrv_prepared = key, layout
    return eager.QuantizedWeight(layout, exceeds_fp16, packed if expert is None else packed[expert])


def _check_packed(packed: Tensor, shape: Shape) -> None:
    is_dense = packed.is_contiguous() and packed.data_ptr() % VECTOR_BYTES == 0
    if (packed.dtype, packed.shape) != (torch.uint8, shape) or not is_dense:
        raise ValueError(
            f"weight.packed is {packed.dtype} of shape {tuple(packed.shape)} and strides {packed.stride()}; "
            f"it must be uint8 of shape {shape}, contiguous and 16-byte aligned"
        )


def _enqueue_barrier(device: torch.device) -> None:
    """The projection prefetches weights while the previous kernel runs, so that kernel must not be their writer.

    This one is an ordinary launch, which starts only when all earlier work on the stream is complete.
    """
    torch.ones(1, device=device)


def _run_linear(
    stream: TensorStream,
    x: Tensor,
    packed: Tensor,
    expert: int | None,
    quant: str,
    out_features: int,
    in_features: int,
    exceeds_fp16: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    weight = _prepare_weight(packed, expert, quant, out_features, in_features, exceeds_fp16)
    return api.linear(x, weight, bias, residual, out=out, stream=stream)


def _run_linear_accumulate(*arguments: Any) -> Tensor:
    """The last argument is both `residual` and `out`."""
    linear_arguments = *arguments, arguments[-1]
    return _run_linear(*linear_arguments)


def _run_project_heads(
    stream: TensorStream,
    attn: Tensor,
    packed: Tensor,
    expert: int | None,
    quant: str,
    out_features: int,
    in_features: int,
    exceeds_fp16: bool,
    bias: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    weight = _prepare_weight(packed, expert, quant, out_features, in_features, exceeds_fp16)
    return api.project_heads(attn, weight, bias, out=out, stream=stream)


def _run_dequantize_rows(
    stream: TensorStream,
    packed: Tensor,
    expert: int | None,
    quant: str,
    out_features: int,
    in_features: int,
    exceeds_fp16: bool,
    rows: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    weight = _prepare_weight(packed, expert, quant, out_features, in_features, exceeds_fp16)
    return eager.dequantize_rows(weight, rows, dtype=dtype, out=out, stream=stream)


def _fake_linear(x: Tensor, *arguments: Any) -> Tensor:
    *weight_arguments, bias, residual = arguments
    x_spec = make_spec(x)
    addends = make_optional_spec(bias), make_optional_spec(residual)
    return x.new_empty(infer_linear_shape(x_spec.shape, x_spec.dtype, _get_layout(weight_arguments), *addends))


def _fake_project_heads(attn: Tensor, *arguments: Any) -> Tensor:
    *weight_arguments, bias = arguments
    layout = _get_layout(weight_arguments)
    attn_spec = make_spec(attn)
    return attn.new_empty(infer_projection_shape(attn_spec.shape, attn_spec.dtype, layout, make_optional_spec(bias)))


def _fake_dequantize_rows(*arguments: Any) -> Tensor:
    *weight_arguments, rows, dtype = arguments
    packed = weight_arguments[0]
    out_features, in_features = _get_layout(weight_arguments).shape
    to_dtype("dtype", dtype, FLOAT_TYPES)
    if rows is not None:
        check_row_indices(make_spec(rows))
    return packed.new_empty((out_features if rows is None else rows.shape[0], in_features), dtype=dtype)


def _get_layout(weight_arguments: list[Any]) -> WeightLayout:
    _, _, quant, out_features, in_features, _ = weight_arguments
    return WeightLayout.from_shape(quant, (out_features, in_features))


_LINEAR_PARAMETERS = f"Tensor x, {_WEIGHT_PARAMETERS}, Tensor? bias"
_linear, _linear_out = define_op(
    "linear", f"{_LINEAR_PARAMETERS}, Tensor? residual", "Tensor", _run_linear, _fake_linear
)
_linear_accumulate = define_mutating_op(
    "linear_accumulate", f"{_LINEAR_PARAMETERS}, Tensor(a!) out", _run_linear_accumulate
)
_project_heads, _project_heads_out = define_op(
    "project_heads",
    f"Tensor attn, {_WEIGHT_PARAMETERS}, Tensor? bias",
    "Tensor",
    _run_project_heads,
    _fake_project_heads,
)
_dequantize_rows, _dequantize_rows_out = define_op(
    "dequantize_rows",
    f"{_WEIGHT_PARAMETERS}, Tensor? rows, ScalarType dtype",
    "Tensor",
    _run_dequantize_rows,
    _fake_dequantize_rows,
)
