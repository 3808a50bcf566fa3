"""The argument checks of the grouped GEMMs, and the shapes of their results."""

from typing import Any

from cudrv.core.dtypes import F32, FLOAT_TYPES, DTypeLike
from cudrv.core.validation import check_flags, to_dtype
from cudrv.ops.fp8.spec import Fp8Layout


def infer_gemm_shape(a_layout: Fp8Layout, w_layout: Fp8Layout, bias: Any) -> tuple[int, int]:
    """Returns [padded rows, N]. `bias` is anything with a shape and a dtype, or None."""
    _check_row_operand("a", a_layout, "rowwise")
    expert_count, output_size, input_size = get_weight_shape("w", w_layout)
    check_has_direction("w", w_layout, "rowwise")
    _check_group_count("a", a_layout, "w", w_layout)
    if a_layout.column_count != input_size:
        raise ValueError(f"a has shape {a_layout.shape}; its last axis must be K = {input_size} of w, {w_layout.shape}")
    if bias is not None:
        to_dtype("bias.dtype", bias.dtype, FLOAT_TYPES)
        if tuple(bias.shape) != (expert_count, output_size):
            raise ValueError(f"bias has shape {bias.shape}; it must be [experts, N], {(expert_count, output_size)}")
    return a_layout.padded_rows, output_size


def infer_dgrad_shape(g_layout: Fp8Layout, w_layout: Fp8Layout) -> tuple[int, int]:
    """Returns [padded rows, K]."""
    _check_row_operand("g", g_layout, "rowwise")
    _, output_size, input_size = get_weight_shape("w", w_layout)
    check_has_direction("w", w_layout, "columnwise")
    _check_group_count("g", g_layout, "w", w_layout)
    if g_layout.column_count != output_size:
        raise ValueError(
            f"g has shape {g_layout.shape}; its last axis must be N = {output_size} of w, {w_layout.shape}"
        )
    return g_layout.padded_rows, input_size


def infer_wgrad_shape(g_layout: Fp8Layout, a_layout: Fp8Layout) -> tuple[int, int, int]:
    """Returns [experts, N, K]. The operands' row capacities may differ."""
    _check_row_operand("g", g_layout, "columnwise")
    _check_row_operand("a", a_layout, "columnwise")
    _check_group_count("g", g_layout, "a", a_layout)
    return g_layout.num_groups, g_layout.column_count, a_layout.column_count


def get_weight_shape(name: str, layout: Fp8Layout) -> tuple[int, int, int]:
    """Returns [experts, N, K] of the weight argument `name`. A matrix is one expert."""
    if layout.block != "2d":
        raise ValueError(f"{name} has {layout.block!r} blocks; a weight must be quantized with block='2d'")
    if len(layout.shape) == 2 and (layout.num_groups != 1 or layout.input_is_padded):
        raise ValueError(
            f"{name} has shape {layout.shape} in {layout.num_groups} groups; "
            "a weight must be [experts, N, K] or [N, K], quantized without group_sizes"
        )
    return layout.num_groups, layout.shape[-2], layout.shape[-1]


def check_has_direction(name: str, layout: Fp8Layout, direction: str) -> None:
    if direction not in layout.directions:
        raise ValueError(
            f"{name} has only {layout.directions[0]} codes; this op reads {direction} codes, "
            f"so quantize it with {direction}=True"
        )


def check_accumulate(accumulate: bool, dtype: DTypeLike, has_out: bool) -> None:
    check_flags(accumulate=accumulate)
    dtype = to_dtype("dtype", dtype, FLOAT_TYPES)
    if accumulate and not has_out:
        raise ValueError("accumulate is True and out is None; accumulation needs a float32 out to add into")
    if accumulate and dtype != F32:
        raise ValueError(f"accumulate is True and dtype is {dtype}; accumulation needs dtype=float32")


def _check_row_operand(name: str, layout: Fp8Layout, direction: str) -> None:
    if layout.block != "1d":
        raise ValueError(f"{name} has {layout.block!r} blocks; it must be quantized with block='1d'")
    check_has_direction(name, layout, direction)


def _check_group_count(name: str, layout: Fp8Layout, other_name: str, other_layout: Fp8Layout) -> None:
    if layout.num_groups != other_layout.num_groups:
        raise ValueError(
            f"{name} has {layout.num_groups} groups and {other_name} has {other_layout.num_groups}; "
            "the group counts must be equal"
        )
