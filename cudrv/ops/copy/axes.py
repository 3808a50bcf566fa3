"""Reduces two strided layouts of one shape to the fewest axes that describe the copy."""

from collections.abc import Iterable
from typing import NamedTuple


class CopyAxis(NamedTuple):
    """Strides count elements."""

    length: int
    source_stride: int
    out_stride: int


UNIT_AXIS = CopyAxis(1, 0, 0)


class CopyLayout(NamedTuple):
    """`axes` run outwards, with positive output strides. The offsets, in elements, are those of index 0."""

    axes: list[CopyAxis]
    source_offset: int
    out_offset: int


def merge_axes(axes: Iterable[CopyAxis]) -> CopyLayout:
    """No length may be 0, and the output must not overlap itself."""
    source_offset = out_offset = 0
    forward_axes = []
    for length, source_stride, out_stride in axes:
        if length == 1:
            continue
        if out_stride < 0:
            source_offset += (length - 1) * source_stride
            out_offset += (length - 1) * out_stride
            source_stride, out_stride = -source_stride, -out_stride
        forward_axes.append(CopyAxis(length, source_stride, out_stride))

    merged: list[CopyAxis] = []
    for axis in sorted(forward_axes, key=lambda axis: axis.out_stride):
        if merged and _continues_axis(axis, merged[-1]):
            merged[-1] = merged[-1]._replace(length=merged[-1].length * axis.length)
        else:
            merged.append(axis)
    return CopyLayout(merged or [UNIT_AXIS], source_offset, out_offset)


def _continues_axis(outer: CopyAxis, inner: CopyAxis) -> bool:
    is_source_continued = outer.source_stride == inner.length * inner.source_stride
    return is_source_continued and outer.out_stride == inner.length * inner.out_stride
