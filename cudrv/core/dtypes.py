"""Element types."""

from typing import Any, Protocol

import ml_dtypes
import numpy as np
import numpy.typing

type DType = np.dtype[Any]


class TorchDType(Protocol):
    """A `torch.dtype`."""

    @property
    def is_floating_point(self) -> bool: ...


type DTypeLike = np.typing.DTypeLike | TorchDType

BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)

FLOAT_TYPES = (BF16, F16, F32)
FP8_TYPES = (E4M3, E5M2)
INDEX_TYPES = (I32, I64)


def is_torch_dtype(value: object) -> bool:
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def to_numpy_dtype(value: Any) -> DType:
    """NumPy and ml-dtypes know each `torch.dtype` that they have by the same name."""
    dtype: DType = np.dtype(str(value).removeprefix("torch.") if is_torch_dtype(value) else value)
    return dtype
