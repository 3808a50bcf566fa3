"""DLPack through cuda.core, which lacks the FP8 types, so those pass through it as uint8."""

import ctypes
from typing import Any

import numpy as np
from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView

from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import BF16, E4M3, E5M2, DType

CUDA_DEVICE = 2
NO_ORDERING = -1

# DLDataTypeCode in dlpack.h, for the types that NumPy itself lacks.
_UNSIGNED_CODE = 1
_CODES = {BF16: 4, E4M3: 10, E5M2: 12}
_TYPES = {code: dtype for dtype, code in _CODES.items()}
# dtype.code is 20 bytes into a DLTensor, which opens the legacy struct and is 32 bytes into the versioned one.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _get_type_code(capsule: object) -> ctypes.c_uint8:
    name = _get_capsule_name(capsule)
    return ctypes.c_uint8.from_address(_get_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


class _UnsignedProducer:
    """Passes on a producer's tensor with its type relabelled, and remembers the true one."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.dtype: DType | None = None

    def __dlpack_device__(self) -> Any:
        return self.producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        code = _get_type_code(capsule)
        self.dtype = _TYPES.get(code.value)
        if self.dtype is not None:
            code.value = _UNSIGNED_CODE
        return capsule


def view_array(producer: Any, stream: int) -> tuple[StridedMemoryView, DType]:
    """A view of a DLPack or CUDA-array-interface array and its type, with `stream` ordered after the producer."""
    try:
        view = StridedMemoryView.from_any_interface(producer, stream)
        return view, view.dtype
    except TypeError:
        relabelled = _UnsignedProducer(producer)
        view = StridedMemoryView.from_dlpack(relabelled, stream)
        return view, view.dtype if relabelled.dtype is None else relabelled.dtype


def make_capsule(address: int, spec: ArraySpec, readonly: bool, owner: object, options: dict[str, Any]) -> object:
    """A DLPack capsule that keeps `owner` alive. It orders no stream."""
    buffer = Buffer.from_handle(address, max(spec.get_byte_range()[1], 1), owner=owner)
    dtype = np.dtype(f"u{spec.dtype.itemsize}") if spec.dtype in _CODES else spec.dtype
    view = StridedMemoryView.from_buffer(buffer, spec.shape, spec.strides, dtype=dtype, is_readonly=readonly)
    capsule = view.__dlpack__(stream=NO_ORDERING, **options)
    if spec.dtype in _CODES:
        _get_type_code(capsule).value = _CODES[spec.dtype]
    return capsule
