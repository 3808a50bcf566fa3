"""The buffers of a quantized tensor, on the host or on the device, and each group's views of them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from cudrv.core.arithmetic import round_up
from cudrv.core.array_spec import Shape
from cudrv.ops.fp8.group_spec import Groups
from cudrv.ops.fp8.spec import Fp8Layout


@dataclasses.dataclass(frozen=True, eq=False)
class GroupView[Array]:
    """One group's views of a quantized tensor, in the shapes that a GEMM takes. An absent buffer is None.

    M is the group's padded row count. docs/fp8.md has the shapes of the scales.

    Attributes:
        size: The number of real rows, which precede the padding.
        start: The group's first padded row.
        rowwise: The codes, [M, K].
        rowwise_scale_inv: Their float32 scales.
        columnwise: The codes, [K, M].
        columnwise_scale_inv: Their float32 scales.
        dbias: The column sums, [K].
    """

    size: int
    start: int
    rowwise: Array | None = None
    rowwise_scale_inv: Array | None = None
    columnwise: Array | None = None
    columnwise_scale_inv: Array | None = None
    dbias: Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Fp8Buffers[Array]:
    """A quantized tensor's buffers. Those that `layout.buffers` lacks are None."""

    layout: Fp8Layout
    groups: Groups[Array]
    rowwise: Array | None = None
    rowwise_scale_inv: Array | None = None
    columnwise: Array | None = None
    columnwise_scale_inv: Array | None = None
    dbias: Array | None = None
    row_groups: Array | None = None

    @classmethod
    def of(cls, layout: Fp8Layout, buffers: Mapping[str, Array]) -> Self:
        """Wraps existing arrays without copying them. An op checks them when it uses them.

        Args:
            layout: The tensor's layout.
            buffers: Contiguous arrays with the names and sizes in `layout.buffers`. Codes may be uint8.

        Returns:
            The quantized tensor.
        """
        fields = dict(buffers)
        return cls(layout, Groups(fields.pop("sizes"), fields.pop("starts"), layout.alignment), **fields)

    def get_buffer(self, name: str) -> Array:
        """Returns the array for a key of `layout.buffers`."""
        buffer: Array = getattr(self.groups if name in ("sizes", "starts") else self, name)
        return buffer


def make_group_views(layout: Fp8Layout, buffers: Mapping[str, Any], sizes: Sequence[int]) -> Iterator[GroupView[Any]]:
    """In each buffer, the groups' segments are consecutive, with no gaps."""
    layout.check_sizes(sizes, "sizes")
    flat_buffers = {name: buffer.reshape(-1) for name, buffer in buffers.items()}
    offsets = dict.fromkeys(buffers, 0)
    start = 0
    for size in sizes:
        padded_size = round_up(size, layout.alignment)
        views = {}
        for name, shape in _get_group_shapes(layout, padded_size).items():
            end = offsets[name] + math.prod(shape)
            views[name] = flat_buffers[name][offsets[name] : end].reshape(shape)
            offsets[name] = end
        if layout.has_one_scale_matrix:
            views["rowwise_scale_inv"] = buffers["rowwise_scale_inv"][:, start : start + padded_size]
        yield GroupView(size, start, **views)
        start += padded_size


def _get_group_shapes(layout: Fp8Layout, padded_size: int) -> dict[str, Shape]:
    column_count = layout.column_count
    shapes: dict[str, Shape] = {} if layout.dbias_dtype is None else {"dbias": (column_count,)}
    for direction in layout.directions:
        shapes[direction] = (padded_size, column_count) if direction == "rowwise" else (column_count, padded_size)
        shapes[f"{direction}_scale_inv"] = layout.get_scale_shape(direction, padded_size)
    return shapes
