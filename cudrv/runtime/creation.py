"""Makes DeviceArrays: new ones, copies of host arrays, and views of other libraries' arrays."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import ArrayLike, NDArray

from cudrv.core.array_spec import ArraySpec, ShapeLike
from cudrv.core.dtypes import BF16, FP8_TYPES, I32, DTypeLike, to_numpy_dtype
from cudrv.core.validation import to_shape
from cudrv.runtime import foreign, lifetime
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.bounded_cache import BoundedCache
from cudrv.runtime.driver import check
from cudrv.runtime.dry_run import DryRun
from cudrv.runtime.memory import allocate, limit_unfenced_resources, upload
from cudrv.runtime.protocols import Operand, StreamLike
from cudrv.runtime.pytorch import exclude_from_tracing
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.signature import ArraySignature, get_signature

CACHED_CONSTANTS = 64

_constants = BoundedCache[Hashable, DeviceArray](CACHED_CONSTANTS)


@exclude_from_tracing
def empty(shape: ShapeLike, dtype: DTypeLike, *, stream: StreamLike) -> DeviceArray:
    """Allocates a contiguous array, and leaves it uninitialized.

    Args:
        shape: A length, or one for each axis.
        dtype: A boolean, integer, float or complex type, bfloat16 or an FP8 type.
        stream: The stream in whose order the memory is ready, or that of an export.

    Returns:
        The array.

    Raises:
        MemoryError: The GPU has too little memory, even after `empty_cache`.
        TypeError: `dtype` is not supported.
    """
    if isinstance(stream, DryRun):
        return stream.make_placeholder(_make_dense_spec(shape, dtype))
    signature = _get_dense_signature(shape, dtype)
    with StreamScope(stream) as scope:
        release_dropped_arrays(scope)
        return allocate_array(signature, scope)


@exclude_from_tracing
def zeros(shape: ShapeLike, dtype: DTypeLike, *, stream: StreamLike) -> DeviceArray:
    """Allocates a contiguous array of zeros. Under capture, each replay clears it again.

    Args:
        shape: A length, or one for each axis.
        dtype: Any type that `empty` takes.
        stream: The stream to clear it on.

    Returns:
        The array.

    Raises:
        MemoryError: The GPU has too little memory, even after `empty_cache`.
        TypeError: `dtype` is not supported.
    """
    with StreamScope(stream) as scope:
        release_dropped_arrays(scope)
        array = allocate_array(_get_dense_signature(shape, dtype), scope)
        if array.nbytes:
            check(driver.cuMemsetD8Async(array.ptr, 0, array.nbytes, scope.stream.typed_handle))
        return array


@exclude_from_tracing
def to_device(host_array: ArrayLike, *, stream: StreamLike) -> DeviceArray:
    """Copies a host array to the GPU. The source, pinned or not, may be changed as soon as this returns.

    Args:
        host_array: Anything that `numpy.asarray` takes, of a type that `empty` takes.
        stream: The stream in whose order the copy is ready.

    Returns:
        A contiguous array of the same shape and type.

    Raises:
        MemoryError: The GPU has too little memory, even after `empty_cache`.
        TypeError: The type is not supported.
    """
    host = np.asarray(host_array, order="C")
    host = host.astype(host.dtype.newbyteorder("="), copy=False)
    with StreamScope(stream) as scope:
        release_dropped_arrays(scope)
        return _upload_array(host, scope)


@exclude_from_tracing
def asarray(array: Operand, *, stream: StreamLike) -> DeviceArray:
    """Views another library's GPU array, with no copy.

    Args:
        array: A DLPack or CUDA-array-interface array on the stream's GPU. A DeviceArray is returned as it is.
        stream: The stream to order after that library's work on the array.

    Returns:
        A view that keeps the array alive.

    Raises:
        TypeError: `array` is not on a GPU, or does not hold plain data of its own.
        ValueError: It is on another GPU, is misaligned or has impossible strides.
    """
    with StreamScope(stream) as scope:
        if isinstance(array, DeviceArray):
            array.record_stream(scope, "array")
            return array
        release_dropped_arrays(scope)
        view = foreign.import_array("array", array, scope)
        signature = get_signature(view.signature.spec, view.signature.readonly)
        return DeviceArray(view.address, signature, scope.context, foreign.retain_array(view, scope))


def is_on_device(value: object) -> bool:
    return type(value) is DeviceArray or getattr(value, "is_cuda", None) is True or foreign.is_on_device(value)


def release_dropped_arrays(scope: StreamScope) -> None:
    """Lets the call that follows reuse the memory of arrays that only its stream used."""
    if scope.capture is None:
        lifetime.release_resources(scope.stream)
        if lifetime.wait_queues:
            foreign.limit_retained_bytes(scope)
            limit_unfenced_resources(scope)


def allocate_array(signature: ArraySignature, scope: StreamScope) -> DeviceArray:
    address, allocation = allocate(signature.nbytes, scope)
    return DeviceArray(address, signature, scope.context, allocation)


def get_constant(values: tuple[int, ...], scope: StreamScope) -> DeviceArray:
    """Host integers as an int32 operand that nobody writes. Repeating them on a stream costs no new copy."""
    if scope.capture is not None:
        return _upload_array(np.array(values, I32), scope)
    key = scope.stream.id, values
    array = _constants.get(key)
    if array is None:
        array = _constants.store(key, _upload_array(np.array(values, I32), scope))
    array.record_stream(scope, "a constant")
    return array


def _upload_array(host: NDArray[Any], scope: StreamScope) -> DeviceArray:
    signature = _get_dense_signature(host.shape, host.dtype)
    address, allocation = upload(host.ctypes.data, host.nbytes, scope)
    return DeviceArray(address, signature, scope.context, allocation)


def _get_dense_signature(shape: ShapeLike, dtype: DTypeLike) -> ArraySignature:
    return get_signature(_make_dense_spec(shape, dtype), False)


def _make_dense_spec(shape: ShapeLike, dtype: DTypeLike) -> ArraySpec:
    dtype = to_numpy_dtype(dtype)
    if (dtype.kind not in "biufc" or not dtype.isnative) and dtype not in (BF16, *FP8_TYPES):
        raise TypeError(f"dtype is {dtype}; a DeviceArray holds booleans, integers, floats, bfloat16 or FP8")
    return ArraySpec.dense(to_shape(shape), dtype)
