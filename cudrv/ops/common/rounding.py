"""Floating-point rounding that matches the GPU's bit for bit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudrv.core.dtypes import DType

type HostArray = NDArray[Any]


def round_to(values: HostArray, dtype: DType) -> HostArray:
    """Rounds to nearest even. A NaN becomes the GPU's canonical NaN, which has every bit set except the sign."""
    with np.errstate(all="ignore"):
        rounded = values.astype(dtype)
    bits = rounded.view(f"i{dtype.itemsize}")
    bits[np.isnan(values)] = np.iinfo(bits.dtype).max
    return rounded
