"""A GroupQuantized operand as two arguments of a schema: its tensors, and its layout as integers."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cudrv.core.dtypes import E4M3, E5M2
from cudrv.core.validation import check_class
from cudrv.ops.fp8.group_spec import Groups
from cudrv.ops.fp8.spec import DIRECTIONS, SCALE_LAYOUTS, Fp8Layout
from cudrv.ops.fp8.tensor import GroupQuantized


def format_quantized_parameters(*names: str) -> str:
    """The schema's parameters for the operands of these names."""
    return ", ".join(f"Tensor[] {name}, SymInt[] {name}_layout" for name in names)


def get_codes(name: str, q: GroupQuantized) -> Tensor:
    """Checks the argument `name`, and returns its codes in one direction."""
    check_class(name, q, GroupQuantized)
    codes = q.columnwise if q.rowwise is None else q.rowwise
    if not isinstance(codes, Tensor):
        raise TypeError(f"{name} holds a {type(codes).__name__}; its buffers must be tensors, as from cudrv.torch")
    return codes


def flatten_quantized(q: GroupQuantized) -> tuple[list[Tensor], list[int]]:
    """Omits `dbias` and `row_groups`, which no GEMM reads. Dynamo can trace it."""
    layout = q.layout
    tensors = [q.groups.sizes, q.groups.starts]
    for direction in layout.directions:
        tensors += [getattr(q, direction), getattr(q, f"{direction}_scale_inv")]
    flags = (
        layout.dtype != E4M3,
        layout.block == "2d",
        layout.scale_layout != SCALE_LAYOUTS[0],
        layout.input_is_padded,
        *(direction in layout.directions for direction in DIRECTIONS),
    )
    return tensors, [*map(int, flags), layout.alignment, layout.num_groups, layout.padded_rows, *layout.shape]


def unflatten_quantized(tensors: Sequence[Tensor], integers: Sequence[int]) -> GroupQuantized:
    """The inverse of `flatten_quantized`, for real tensors."""
    layout = _get_cached_layout(*integers)
    sizes, starts, *buffers = tensors
    absent_rowwise = () if layout.directions[0] == "rowwise" else (None, None)
    return GroupQuantized(layout, Groups(sizes, starts, layout.alignment), *absent_rowwise, *buffers)


def decode_layout(*integers: Any) -> Fp8Layout:
    """The sizes may be symbolic."""
    is_e5m2, is_2d, scale_layout_index, input_is_padded, *has_directions = map(int, integers[:6])
    alignment, num_groups, padded_rows, *shape = integers[6:]
    return Fp8Layout(
        shape=tuple(shape),
        dtype=E5M2 if is_e5m2 else E4M3,
        block="2d" if is_2d else "1d",
        directions=tuple(name for name, is_present in zip(DIRECTIONS, has_directions, strict=True) if is_present),
        dbias_dtype=None,
        num_groups=num_groups,
        padded_rows=padded_rows,
        input_is_padded=bool(input_is_padded),
        alignment=alignment,
        scale_layout=SCALE_LAYOUTS[scale_layout_index],
    )


_get_cached_layout = functools.lru_cache(maxsize=1024)(decode_layout)
