"""copy_array in NumPy."""

from cudrv.core.dtypes import F32, FLOAT_TYPES, DTypeLike
from cudrv.ops.common.rounding import HostArray, round_to
from cudrv.ops.copy.spec import infer_out_dtype


def copy_array(source: HostArray, *, dtype: DTypeLike | None = None) -> HostArray:
    """`cudrv.copy_array` on a NumPy array.

    Args:
        source: An array of any type and strides.
        dtype: The type of the result. By default that of `source`.

    Returns:
        A contiguous copy. A floating-point cast turns each NaN into the GPU's canonical one.

    Raises:
        TypeError: The cast is not supported.
    """
    out_dtype = infer_out_dtype(source.dtype, "dtype", dtype)
    if out_dtype != source.dtype and out_dtype in FLOAT_TYPES:
        return round_to(source.astype(F32, order="C"), out_dtype)
    return source.astype(out_dtype, order="C")
