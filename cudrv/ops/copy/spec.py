"""The casts that a copy supports."""

import numpy as np

from cudrv.core.dtypes import F32, FLOAT_TYPES, DType, DTypeLike
from cudrv.core.validation import to_dtype

INTEGER_TYPES = tuple(np.dtype(f"{kind}{itemsize}") for kind in "iu" for itemsize in (1, 2, 4, 8))


def infer_out_dtype(source_dtype: DType, name: str, dtype: DTypeLike | None) -> DType:
    """Validates the target type `dtype`, which is the argument `name`. None means the source's."""
    if dtype is None:
        return source_dtype
    allowed = next((types for types in (FLOAT_TYPES, INTEGER_TYPES) if source_dtype in types), (source_dtype,))
    return to_dtype(f"source is {source_dtype}, and {name}", dtype, allowed)


def is_lossless_cast(source_dtype: DType, out_dtype: DType) -> bool:
    """Whether the cast is supported, and preserves every value of `source_dtype`."""
    if source_dtype in INTEGER_TYPES and out_dtype in INTEGER_TYPES:
        return np.can_cast(source_dtype, out_dtype)
    return source_dtype == out_dtype or (source_dtype in FLOAT_TYPES and out_dtype == F32)
