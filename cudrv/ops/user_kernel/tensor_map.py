"""A user's TMA descriptor, and the conditions that cuTensorMapEncodeTiled puts on it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec
from cudrv.core.plan import MAX_SHARED_BYTES
from cudrv.core.tma import MAX_TMA_STRIDE_BYTES
from cudrv.core.validation import to_count

MAX_RANK = 5
MAX_BOX_LENGTH = 256
MAX_LENGTH = 2**32
MAX_ELEMENT_BYTES = 8
SWIZZLES = 0, 32, 64, 128


class TensorMap:
    """An argument of `launch_kernel` that reaches the kernel as a 128-byte TMA descriptor of an array.

    Args:
        array: A device array of 1 to 5 axes. Its start and outer strides are multiples of 16 bytes, its strides are
            positive, and its innermost stride is 1. The launch checks these.
        box: The shape that one TMA instruction moves, outermost axis first. Each length is from 1 to 256, and the
            innermost is a multiple of 16 bytes.
        swizzle: 0, or the 32, 64 or 128 bytes over which rows are swizzled in shared memory. A row must fit in them.

    Raises:
        TypeError: `box` is not a sequence of integers, or `swizzle` is not an integer.
        ValueError: `box` or `swizzle` is out of range.
    """

    __slots__ = ("array", "box", "swizzle")

    def __init__(self, array: Any, box: Sequence[int], swizzle: int = 0) -> None:
        if not isinstance(box, Sequence):
            raise TypeError(f"box is {box!r}; it must be a sequence with one length for each axis")
        if not 1 <= len(box) <= MAX_RANK:
            raise ValueError(f"box is {box}; it must have from 1 to {MAX_RANK} lengths")
        self.array = array
        self.box = tuple(int(to_count(f"box[{axis}]", length, MAX_BOX_LENGTH)) for axis, length in enumerate(box))
        if swizzle not in SWIZZLES:
            raise ValueError(f"swizzle is {swizzle!r}; it must be 0, 32, 64 or 128 bytes")
        self.swizzle = operator.index(swizzle)


def make_tma_view(name: str, spec: ArraySpec, box: tuple[int, ...], swizzle: int) -> ArraySpec:
    """Validates a tensor map of the operand `name`, and returns the spec to encode."""
    itemsize = spec.dtype.itemsize
    if itemsize > MAX_ELEMENT_BYTES:
        raise TypeError(f"{name} is {spec.dtype}; a tensor map's elements have at most {MAX_ELEMENT_BYTES} bytes")
    _check_box(name, spec, box, swizzle)
    if not all(0 < length <= MAX_LENGTH for length in spec.shape):
        raise ValueError(f"{name} has shape {spec.shape}; a tensor map's lengths must be from 1 to {MAX_LENGTH}")
    if not spec.aligned:
        raise ValueError(f"{name} does not start on a 16-byte boundary; a tensor map's array must")
    outer_strides = []
    for length, stride in zip(spec.shape[:-1], spec.strides[:-1], strict=True):
        is_valid = 0 < stride * itemsize < MAX_TMA_STRIDE_BYTES and stride * itemsize % VECTOR_BYTES == 0
        if not is_valid and length != 1:
            raise ValueError(
                f"{name} has strides {spec.strides} of {spec.dtype}; a tensor map's outer strides must be positive "
                f"multiples of {VECTOR_BYTES} bytes, below {MAX_TMA_STRIDE_BYTES}"
            )
        # The driver checks even the stride of an axis of length 1.
        outer_strides.append(stride if is_valid else VECTOR_BYTES // itemsize)
    if spec.strides[-1] != 1 and spec.shape[-1] != 1:
        raise ValueError(f"{name} has strides {spec.strides}; a tensor map's innermost stride must be 1")
    return spec._replace(strides=(*outer_strides, 1))


def _check_box(name: str, spec: ArraySpec, box: tuple[int, ...], swizzle: int) -> None:
    if len(box) != len(spec.shape):
        raise ValueError(f"box is {box}; it must have one length for each axis of {name}, of shape {spec.shape}")
    row_bytes = box[-1] * spec.dtype.itemsize
    if row_bytes % VECTOR_BYTES:
        raise ValueError(f"box is {box}, with rows of {row_bytes} bytes of {name}; they must be a multiple of 16")
    if 0 < swizzle < row_bytes:
        raise ValueError(f"box is {box}, with rows of {row_bytes} bytes of {name}; they must fit in swizzle={swizzle}")
    box_bytes = math.prod(box) * spec.dtype.itemsize
    if box_bytes > MAX_SHARED_BYTES:
        raise ValueError(f"box is {box}, which is {box_bytes} bytes of {name}; the maximum is {MAX_SHARED_BYTES}")
