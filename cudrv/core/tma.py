"""The conditions under which TMA can address an array."""

from cudrv.core.array_spec import ArraySpec

MAX_TMA_STRIDE_BYTES = 2**40


def supports_tma(spec: ArraySpec) -> bool:
    """Whether a tensor map can describe the array: 16-byte-aligned rows, and positive strides under 2**40 bytes."""
    has_valid_strides = all(0 < stride * spec.dtype.itemsize < MAX_TMA_STRIDE_BYTES for stride in spec.strides)
    return spec.is_vectorizable and has_valid_strides
