"""The description of an array without its data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple, SupportsIndex

from cudrv.core.arithmetic import get_gcd
from cudrv.core.dtypes import DType

type Shape = tuple[int, ...]
type ShapeLike = SupportsIndex | Iterable[SupportsIndex]

VECTOR_BYTES = 16


class ArraySpec(NamedTuple):
    """All that a plan may know of an array. Strides count elements; `aligned` means a 16-byte-aligned start."""

    shape: Shape
    dtype: DType
    strides: Shape
    aligned: bool = True

    @classmethod
    def dense(cls, shape: Shape, dtype: DType, aligned: bool = True) -> ArraySpec:
        return cls(shape, dtype, get_dense_strides(shape), aligned)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        low, high = self.get_byte_range()
        return high - low

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, get_dense_strides(self.shape), strict=True)
        return self.size == 0 or all(length == 1 or stride == dense for length, stride, dense in steps)

    @property
    def is_vectorizable(self) -> bool:
        """Whether every innermost row starts on a 16-byte boundary."""
        return self.row_alignment == VECTOR_BYTES

    @property
    def row_alignment(self) -> int:
        """The bytes, up to 16, that every innermost row's address is known to be a multiple of."""
        outer = zip(self.shape[:-1], self.strides[:-1], strict=True)
        first = VECTOR_BYTES if self.aligned else self.dtype.itemsize
        return get_gcd(first, *(stride * self.dtype.itemsize for length, stride in outer if length != 1))

    @property
    def overlaps_itself(self) -> bool:
        """True unless each axis steps over everything that the shorter-strided axes span."""
        span = 1
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride < span:
                return self.size > 0
            span += (length - 1) * stride
        return False

    def with_rank(self, rank: int) -> ArraySpec:
        """With leading axes of length 1 added. Every such axis gets a dense stride, whatever it had."""
        extra = rank - len(self.shape)
        shape = (1,) * extra + self.shape
        steps = zip(shape, (0,) * extra + self.strides, get_dense_strides(shape), strict=True)
        return self._replace(shape=shape, strides=tuple(stride if n > 1 else dense for n, stride, dense in steps))

    def get_byte_range(self) -> tuple[int, int]:
        """The lowest byte offset that the array touches and the one past its highest."""
        if 0 in self.shape:
            return 0, 0
        low = high = 0
        for length, stride in zip(self.shape, self.strides, strict=False):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low * self.dtype.itemsize, (high + 1) * self.dtype.itemsize


def get_vector_size(*specs: ArraySpec) -> int:
    """Elements that a thread moves at once: as many as all rows allow, up to 16 bytes of the first array."""
    narrower = (spec.row_alignment // spec.dtype.itemsize for spec in specs if not spec.is_vectorizable)
    return get_gcd(VECTOR_BYTES // specs[0].dtype.itemsize, *(spec.shape[-1] for spec in specs), *narrower)


def get_dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
