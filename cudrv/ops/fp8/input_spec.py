"""The argument checks of a quantization. An array here is anything with a shape and a dtype, or None."""

import dataclasses
import math
from typing import Any

import numpy as np

from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import F32, FLOAT_TYPES, FP8_TYPES, INDEX_TYPES, DType, DTypeLike
from cudrv.core.validation import check_flags, to_dtype
from cudrv.ops.fp8.activation import ACTIVATION_NAMES, Activation, ActivationLike
from cudrv.ops.fp8.group_spec import Grouping, compute_row_capacity, get_default_sizes
from cudrv.ops.fp8.spec import COLUMN_MULTIPLE, DIRECTIONS, MAX_COLUMNS, MAX_ROWS, SCALE_LAYOUTS, TILE, Fp8Layout

BACKWARD_SUFFIX = "_backward"
ACTIVATIONS = (None, *(name + suffix for name in ACTIVATION_NAMES for suffix in ("", BACKWARD_SUFFIX)))


def resolve_activation(activation: ActivationLike | None, has_grad: bool) -> Activation | None:
    """The function that `activation` names. The pass is the backward one if and only if `has_grad`."""
    if isinstance(activation, Activation):
        return activation
    if activation not in ACTIVATIONS:
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation is {activation!r}; it must be a cudrv.Activation or one of {names}")
    if has_grad != (activation is not None and activation.endswith(BACKWARD_SUFFIX)):
        raise ValueError(
            f"activation is {activation!r}; grad must be given with 'swiglu_backward' or 'geglu_backward', "
            "and with no other name"
        )
    return None if activation is None else Activation(activation.removesuffix(BACKWARD_SUFFIX))


def infer_quantized_shape(
    x: Any, block: str, activation: Activation | None, gather: Any, row_weights: Any, grad: Any
) -> Shape:
    """Checks the operands of the input stages, and returns the shape after them."""
    if row_weights is not None and activation is None:
        raise ValueError("row_weights was given without an activation; it weights the activation's rows")
    if activation is None and gather is None:
        return tuple(x.shape)
    if len(x.shape) != 2 or x.shape[0] > MAX_ROWS:
        raise ValueError(
            f"x has shape {x.shape}; with gather or an activation it must be [rows, K], rows <= {MAX_ROWS}"
        )

    if gather is not None:
        to_dtype("gather.dtype", gather.dtype, INDEX_TYPES)
        if len(gather.shape) != 1:
            raise ValueError(f"gather has shape {gather.shape}; it must be one-dimensional")
    quantized_shape = compute_quantized_shape(x, activation is not None, gather, grad)
    if activation is None:
        return quantized_shape

    row_count, column_count = quantized_shape[0], x.shape[1]
    if block != "1d":
        raise ValueError(f"block is {block!r}; an activation is quantized in '1d' blocks")
    if column_count % (2 * COLUMN_MULTIPLE):
        raise ValueError(f"x has shape {x.shape}; it must be [rows, 2K], with K a multiple of {COLUMN_MULTIPLE}")
    for name, array, shape, dtypes in (
        ("row_weights", row_weights, (row_count,), FLOAT_TYPES),
        ("grad", grad, (row_count, column_count // 2), (x.dtype,)),
    ):
        if array is not None:
            to_dtype(f"{name}.dtype", array.dtype, dtypes)
            if array.shape != shape:
                raise ValueError(f"{name} has shape {array.shape}; it must be {shape}")
    return quantized_shape


def compute_quantized_shape(x: Any, has_activation: bool, gather: Any, grad: Any) -> Shape:
    """`infer_quantized_shape` without its checks."""
    if not has_activation and gather is None:
        return tuple(x.shape)
    row_count, column_count = x.shape
    is_forward = has_activation and grad is None
    return row_count if gather is None else gather.shape[0], column_count // (2 if is_forward else 1)


def make_layout(
    shape: Shape,
    input_dtype: DTypeLike,
    grouping: Grouping,
    block: str,
    rowwise: bool,
    columnwise: bool,
    dtype: DTypeLike,
    dbias: bool,
    scale_layout: str,
) -> Fp8Layout:
    """Checks the arguments that determine a quantization's outputs, and returns their layout."""
    input_dtype = to_dtype("x.dtype", input_dtype, FLOAT_TYPES)
    if len(shape) not in (2, 3):
        raise ValueError(f"x has shape {shape}; it must be [rows, K] or [groups, rows, K]")
    if shape[-1] % COLUMN_MULTIPLE or shape[-1] > MAX_COLUMNS:
        raise ValueError(f"x has shape {shape}; K must be a multiple of {COLUMN_MULTIPLE}, at most {MAX_COLUMNS}")
    if block not in ("1d", "2d"):
        raise ValueError(f"block is {block!r}; it must be '1d' or '2d'")
    check_flags(rowwise=rowwise, columnwise=columnwise, dbias=dbias)
    if not (rowwise or columnwise):
        raise ValueError("rowwise and columnwise are both False; at least one direction is needed")
    if scale_layout not in SCALE_LAYOUTS:
        raise ValueError(f"scale_layout is {scale_layout!r}; it must be {' or '.join(map(repr, SCALE_LAYOUTS))}")
    if len(shape) == 3 and grouping.sizes != get_default_sizes(shape):
        raise ValueError(f"group_sizes was given for x of shape {shape}; a 3-D x is uniform groups, so pass None")

    dtype = to_dtype("dtype", dtype, FP8_TYPES)
    layout = build_layout(shape, input_dtype, grouping, block, rowwise, columnwise, dtype, dbias, scale_layout)
    if layout.alignment != TILE and not layout.has_independent_rows:
        raise ValueError(f"alignment is {layout.alignment}; 2D blocks, columnwise output and dbias need {TILE}")
    return layout


def build_layout(
    shape: Shape,
    input_dtype: DType,
    grouping: Grouping,
    block: str,
    rowwise: bool,
    columnwise: bool,
    dtype: DType,
    dbias: bool,
    scale_layout: str,
) -> Fp8Layout:
    """`make_layout` without its checks, which Dynamo cannot trace. At least one direction is enabled."""
    return Fp8Layout(
        shape=shape,
        dtype=dtype,
        block=block,
        directions=DIRECTIONS if rowwise and columnwise else ("rowwise" if rowwise else "columnwise",),
        dbias_dtype=input_dtype if dbias else None,
        num_groups=grouping.num_groups,
        padded_rows=compute_row_capacity(math.prod(shape[:-1]), grouping),
        input_is_padded=grouping.input_is_padded,
        alignment=grouping.alignment,
        scale_layout=scale_layout,
    )


def check_out_layout(out_layout: Fp8Layout, layout: Fp8Layout) -> None:
    for field in dataclasses.fields(out_layout):
        actual, expected = getattr(out_layout, field.name), getattr(layout, field.name)
        if actual != expected:
            raise ValueError(f"out.layout.{field.name} is {actual}; this call needs {expected}")


def check_scalar_options(pow2_scales: bool, epsilon: float, dbias: bool, has_noop: bool) -> None:
    check_flags(pow2_scales=pow2_scales)
    if not hasattr(epsilon, "__float__"):
        raise TypeError(f"epsilon is {epsilon!r}; it must be a number")
    if not 0 <= epsilon <= float(np.finfo(F32).max):
        raise ValueError(f"epsilon is {epsilon}; it must be a finite float32 and not negative")
    if has_noop and dbias:
        raise ValueError("noop was given with dbias=True; the two cannot be combined")
