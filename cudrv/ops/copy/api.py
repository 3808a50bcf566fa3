"""Copies between device arrays of any strides, with a cast."""

from cudrv.core.dtypes import DTypeLike
from cudrv.ops.copy.plan import plan_copy_array, plan_copy_from
from cudrv.runtime.array import DeviceArray, set_device_copy
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike
from cudrv.runtime.pytorch import exclude_from_tracing


@exclude_from_tracing
def copy_array[Out: Operand](
    source: Operand, *, dtype: DTypeLike | None = None, out: Out | None = None, stream: StreamLike
) -> Out | DeviceArray:
    """Copies a device array, and casts it if the types differ.

    Casts between bfloat16, float16 and float32 round to nearest even. Casts between integer types wrap, as NumPy's
    `astype` does. Without a cast, every bit is preserved.

    Args:
        source: An array of any type and strides: negative, zero, or not 1 on the innermost axis.
        dtype: The type of the result. By default that of `out`, or else of `source`.
        out: Receives the result, with any strides that do not overlap. If None, a contiguous array is allocated.
        stream: The stream to launch on.

    Returns:
        `out` or a new DeviceArray, in the shape of `source`.

    Raises:
        TypeError: An operand is not a device array, or the cast is not supported.
        ValueError: The shapes differ, `out` overlaps itself or `source`, or more than 9 axes cannot be merged.
    """
    _, allocated = dispatch_op(plan_copy_array, stream, {"source": source, "out": out}, dtype)
    return allocated["out"] if out is None else out


def _copy_without_loss(source: Operand, out: DeviceArray, stream: StreamLike) -> None:
    dispatch_op(plan_copy_from, stream, {"source": source, "out": out})


set_device_copy(_copy_without_loss)
