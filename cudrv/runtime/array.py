"""DeviceArray: a typed, strided view of device memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn, cast

import numpy as np
from cuda.bindings import driver
from numpy.typing import ArrayLike, NDArray

from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec, Shape, get_dense_strides
from cudrv.core.dtypes import U8, DType, DTypeLike, to_numpy_dtype
from cudrv.core.symbolic import to_index
from cudrv.core.token_range import holds_at_all_counts
from cudrv.core.validation import to_shape
from cudrv.core.views import infer_length, select_indices
from cudrv.runtime import dlpack, foreign, pytorch
from cudrv.runtime.context import ContextState
from cudrv.runtime.dlpack_export import export_array
from cudrv.runtime.driver import check
from cudrv.runtime.memory import copy_to_device, upload
from cudrv.runtime.protocols import Operand, StreamLike
from cudrv.runtime.pytorch import exclude_from_tracing
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.signature import ArraySignature, get_signature

type DeviceCopy = Callable[[Operand, DeviceArray, StreamLike], None]

_device_copy: DeviceCopy


def set_device_copy(function: DeviceCopy) -> None:
    """Supplies the kernel path of `copy_from`. The copy family calls this, since the runtime imports no op."""
    global _device_copy
    _device_copy = function


class DeviceArray:
    """An array on the GPU. `cudrv.to_device`, `empty`, `zeros` and `asarray` make one.

    Indexing, `reshape`, `transpose` and `view` give views and never copy. Strides count elements.
    """

    __slots__ = ("_context", "owner", "ptr", "signature")

    def __init__(self, ptr: int, signature: ArraySignature, context: ContextState | None, owner: Any) -> None:
        """`owner` is an Allocation, or with no `context` the DryRun of an export."""
        self.ptr = ptr
        self.signature = signature
        self._context = context
        self.owner = owner

    @property
    def spec(self) -> ArraySpec:
        return self.signature.spec

    @property
    def readonly(self) -> bool:
        return self.signature.readonly

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def strides(self) -> Shape:
        return self.spec.strides

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def nbytes(self) -> int:
        return self.signature.nbytes

    @property
    def device_id(self) -> int:
        return self._get_context("the array").device_id

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-dimensional array has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self._context and self.device_id})"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a DeviceArray is on the GPU; copy it to the host with .numpy(stream=...)")

    def __bool__(self) -> NoReturn:
        raise TypeError("a DeviceArray has no truth value on the host; test .numpy(stream=...), or use `is None`")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a DeviceArray cannot be compared on the host; compare .numpy(stream=...), or use `is`")

    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> DeviceArray:
        keys = list(key) if isinstance(key, tuple) else [key]
        ellipsis = next((axis for axis, item in enumerate(keys) if item is Ellipsis), len(keys))
        del keys[ellipsis : ellipsis + 1]
        if len(keys) > self.ndim:
            raise IndexError(f"{len(keys)} indices for an array of shape {self.shape}")
        keys[ellipsis:ellipsis] = [slice(None)] * (self.ndim - len(keys))
        offset, shape, strides = 0, [], []
        for item, length, stride in zip(keys, self.shape, self.strides, strict=True):
            start, count, step = select_indices(item, length)
            if count is not None:
                shape.append(count)
                strides.append(stride * step)
            offset += stride * start
        # A length that depends on an export's token count is not compared.
        is_empty = any(type(length) is int and length == 0 for length in shape)
        return self._make_view(tuple(shape), self.dtype, tuple(strides), 0 if is_empty else offset)

    def reshape(self, *shape: Any) -> DeviceArray:
        """A view in another shape, in which one length may be -1.

        Raises:
            ValueError: The array is not contiguous, or the sizes differ.
        """
        lengths = [to_index(n) for n in (shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape)]
        if lengths.count(-1) == 1:
            axis = lengths.index(-1)
            lengths[axis] = infer_length(self.size, lengths[:axis] + lengths[axis + 1 :])
        new_shape = to_shape(lengths)
        if not self._holds(lambda sizes: sizes[0] == sizes[1], (math.prod(new_shape), self.size)):
            raise ValueError(f"an array of shape {self.shape} cannot take the shape {new_shape}")
        self._require_contiguous("reshape")
        return self._make_view(new_shape, self.dtype, get_dense_strides(new_shape))

    def transpose(self, *axes: int) -> DeviceArray:
        """A view with its axes in this order, or reversed if none are given.

        Raises:
            ValueError: `axes` is not a permutation of the axes.
        """
        order = axes or tuple(reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"axes are {order}; they must be a permutation of 0 to {self.ndim - 1}")
        return self._make_view(tuple(self.shape[a] for a in order), self.dtype, tuple(self.strides[a] for a in order))

    def view(self, dtype: DTypeLike) -> DeviceArray:
        """A view of the same bytes as another type. A type of another size changes the last axis.

        Raises:
            ValueError: The sizes differ, and the array is not contiguous or its rows are not whole elements.
        """
        dtype = to_numpy_dtype(dtype)
        if dtype.itemsize == self.dtype.itemsize:
            return self._make_view(self.shape, dtype, self.strides)
        self._require_contiguous("a view as a type of another size")
        length, remainder = divmod(math.prod(self.shape[-1:]) * self.dtype.itemsize, dtype.itemsize)
        if remainder or self.ptr % dtype.itemsize:
            raise ValueError(f"the rows of {self!r} are not whole, aligned elements of {dtype}")
        shape = (*self.shape[:-1], length)
        return self._make_view(shape, dtype, get_dense_strides(shape))

    @exclude_from_tracing
    def numpy(self, *, stream: StreamLike) -> NDArray[Any]:
        """Copies the array to the host, and waits for the stream.

        Args:
            stream: The stream after whose work the array is read.

        Returns:
            A contiguous NumPy array of the same shape and type.

        Raises:
            InvalidInputError: A kernel on the stream met invalid input.
            ValueError: The stream is capturing, or is on another GPU.
        """
        low, high = self.spec.get_byte_range()
        host_bytes = np.empty(high - low, U8)
        with StreamScope(stream) as scope:
            scope.check_not_capturing("reading an array on the host")
            self.record_stream(scope, "the array")
            if host_bytes.size:
                stream_handle = scope.stream.typed_handle
                check(driver.cuMemcpyDtoHAsync(host_bytes.ctypes.data, self.ptr + low, host_bytes.size, stream_handle))
            scope.synchronize()
        if self.spec.is_contiguous:
            return host_bytes.view(self.dtype).reshape(self.shape)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, host_bytes, -low, strides).copy()

    @exclude_from_tracing
    def copy_from(self, source: ArrayLike | Operand, *, stream: StreamLike) -> None:
        """Overwrites the array, which may have any strides, in stream order. No value changes silently.

        Args:
            source: An array of this shape. On the host, where it is read now, it has this type, or holds integers
                that fit this type, or Python numbers. On the GPU, it has this type or a narrower one that
                `cudrv.copy_array` casts exactly.
            stream: The stream to queue the copy on.

        Raises:
            TypeError: The type of `source` does not convert without loss.
            ValueError: The shapes differ, or the array is read-only or overlaps itself or `source`.
        """
        if self.readonly:
            raise ValueError("the array is read-only")
        if type(source) is DeviceArray or foreign.is_on_device(source):
            _device_copy(cast(Operand, source), self, stream)
            return
        host = self._convert_source(cast(ArrayLike, source))
        if not self.spec.is_contiguous:
            _device_copy(self._upload_source(host, stream), self, stream)
            return
        with StreamScope(stream) as scope:
            self.record_stream(scope, "the array")
            if host.size:
                copy_to_device(self.ptr, host.ctypes.data, host.nbytes, scope)
        if self.owner.tensor is not None:
            pytorch.increment_versions([self.owner.tensor])

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICE, self.device_id

    @exclude_from_tracing
    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> object:
        context = self._get_context("the array")
        return export_array(self.ptr, self.spec, self.readonly, self.owner, context, stream, options)

    def record_stream(self, scope: StreamScope, name: str) -> None:
        """Notes that work about to be queued uses this array."""
        if self._context is not scope.context:
            scope.check_device(name, self._get_context(name).device_id)
        self.owner.record_stream(scope)

    @exclude_from_tracing
    def _make_view(self, shape: Shape, dtype: DType, strides: Shape, offset: int = 0) -> DeviceArray:
        ptr = self.ptr + offset * self.dtype.itemsize
        if self._context is None:
            view: DeviceArray = self.owner.make_view(ptr, ArraySpec(shape, dtype, strides))
            return view
        spec = ArraySpec(shape, dtype, strides, ptr % VECTOR_BYTES == 0)
        return DeviceArray(ptr, get_signature(spec, self.readonly), self._context, self.owner)

    def _get_context(self, name: str) -> ContextState:
        if self._context is None:
            raise TypeError(f"{name} belongs to an export, so it has no memory; it must be an array on the GPU")
        return self._context

    def _holds(self, predicate: Callable[[Any], bool], argument: Any) -> bool:
        """In an export, it must hold at every token count."""
        return holds_at_all_counts(predicate, argument) if self._context is None else predicate(argument)

    def _require_contiguous(self, action: str) -> None:
        if not self._holds(lambda spec: spec.is_contiguous, self.spec):
            raise ValueError(f"{action} needs a contiguous array; shape {self.shape} has strides {self.strides}")

    @staticmethod
    def _upload_source(host: NDArray[Any], stream: StreamLike) -> DeviceArray:
        signature = get_signature(ArraySpec.dense(host.shape, host.dtype), False)
        with StreamScope(stream) as scope:
            address, allocation = upload(host.ctypes.data, host.nbytes, scope)
            return DeviceArray(address, signature, scope.context, allocation)

    def _convert_source(self, source: ArrayLike) -> NDArray[Any]:
        """Python numbers take the array's type. Arrays convert only between integer types, where no value changes."""
        host = np.asarray(source, order="C")
        if host.shape != self.shape:
            raise ValueError(f"source has shape {host.shape}; it must have the array's shape {self.shape}")
        if host.dtype == self.dtype:
            return host
        converted = host.astype(self.dtype)
        if self.dtype.kind in "iu":
            accepted = host.dtype.kind in "iu" and np.array_equal(converted, host)
        else:
            accepted = not isinstance(source, np.ndarray)
        if not accepted:
            raise TypeError(f"source is {host.dtype}, which does not fit the array's {self.dtype}; convert it first")
        return converted
