"""Other libraries' arrays as operands: their description, their stream order and their lifetime."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from cuda.bindings import driver

from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec, Shape, get_dense_strides
from cudrv.core.dtypes import DType, to_numpy_dtype
from cudrv.core.plan import CACHED_PLANS
from cudrv.runtime import dlpack, lifetime, pytorch
from cudrv.runtime.allocation import Allocation
from cudrv.runtime.context import get_default_stream_context
from cudrv.runtime.driver import check, current_context
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.signature import ArraySignature, get_signature
from cudrv.runtime.streams import LEGACY_STREAM, PER_THREAD_STREAM, StreamState, resolve_stream

_HOST_DEVICES = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost
_ADDRESS_SPACE_BYTES = 1 << 48
# An op waits for earlier ones while their operands hold more than this fraction of the GPU's memory.
MAX_RETAINED_FRACTION = 1 / 8


_get_tensor_dtype = functools.cache(to_numpy_dtype)


@dataclasses.dataclass(slots=True)
class ForeignArray:
    """`reference` keeps the memory allocated. `is_library_stream` means the op is on its library's current stream."""

    address: int
    signature: ArraySignature
    reference: Any
    tensor: Any
    is_library_stream: bool


class _ForeignReference(lifetime.Resource):
    """Keeps another library from reusing an array's memory."""

    __slots__ = ("_is_counted", "_range", "_reference")

    # Of those that wait for queued work. Repeated calls on one array count its bytes once.
    range_counts: ClassVar = collections.Counter[tuple[int, int]]()
    retained_bytes = 0

    def __init__(self, owner: Allocation, array: ForeignArray) -> None:
        self._reference = array.reference
        if array.tensor is None:
            self._range = array.address, array.signature.spec.span_bytes
        else:
            self._range = array.reference.data_ptr(), array.reference.nbytes()
        self._is_counted = False
        super().__init__(owner, owner.timelines)

    def defer(self) -> None:
        self._set_counted(True)

    def release(self, stream: StreamState | None) -> None:
        self._set_counted(False)
        self._reference = None

    def _set_counted(self, is_counted: bool) -> None:
        if is_counted == self._is_counted:
            return
        self._is_counted = is_counted
        counts, nbytes = self.range_counts, self._range[1]
        counts[self._range] += 1 if is_counted else -1
        if is_counted and counts[self._range] == 1:
            _ForeignReference.retained_bytes += nbytes
        elif not counts[self._range]:
            _ForeignReference.retained_bytes -= nbytes
            del counts[self._range]


def is_on_device(value: Any) -> bool:
    return bool(value.is_cuda) if pytorch.is_tensor(value) else _has_device_protocol(value)


@pytorch.exclude_from_tracing
def _has_device_protocol(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _HOST_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def import_array(name: str, value: Any, scope: StreamScope) -> ForeignArray:
    """Describes the array, and outside a capture orders the scope's stream after its producer."""
    is_tensor = pytorch.is_tensor(value)
    if not (value.is_cuda if is_tensor else is_on_device(value)):
        raise TypeError(
            f"{name} is a {type(value).__name__} that is not on a GPU; it must be a DeviceArray, or a DLPack or "
            "CUDA-array-interface array in device memory (cudrv.to_device copies a host array)"
        )
    try:
        array = _import_tensor(name, value, scope) if is_tensor else _import_view(name, value, scope)
    except (TypeError, BufferError) as error:
        raise TypeError(f"{name} is a {type(value).__name__} that cannot be viewed: {error}") from error
    if not array.address and array.signature.nbytes:
        raise TypeError(f"{name} is a {type(value).__name__} whose data pointer is null; it must hold its own data")
    return array


def retain_array(array: ForeignArray, scope: StreamScope) -> Allocation:
    """An owner that keeps the array's memory until the work queued on it is complete."""
    allocation = Allocation(array.tensor)
    allocation.record_stream(scope)
    allocation.resource = _ForeignReference(allocation, array)
    return allocation


def follows_library_order(array: ForeignArray, scope: StreamScope) -> bool:
    """Whether the op is like one of the library's own, for which its allocator needs no reference."""
    if scope.capture is None:
        return array.is_library_stream
    # CUDA does not say whose capture it is. A cuda.core stream or graph builder suggests that it is not PyTorch's.
    is_torch_capture = scope.capture.is_foreign and not type(scope.argument).__module__.startswith("cuda.core")
    return array.is_library_stream and array.tensor is not None and is_torch_capture


def limit_retained_bytes(scope: StreamScope) -> None:
    """Keeps a host that runs far ahead of the GPU from exhausting memory with retained temporaries."""
    while _ForeignReference.retained_bytes > MAX_RETAINED_FRACTION * scope.context.memory_bytes:
        fence = lifetime.get_oldest_fence(scope.stream.timeline)
        if fence is None:
            return
        fence.wait()
        lifetime.release_resources(scope.stream)


def get_cupy_stream() -> Any:
    """CuPy's current stream, or None if the program has not imported CuPy."""
    cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    return None if cuda is None else cuda.get_current_stream()


def make_tensor_signature(
    name: str, shape: Sequence[int], strides: Shape, torch_dtype: Any, address: int
) -> ArraySignature:
    dtype = _get_tensor_dtype(torch_dtype)
    misalignment = address % VECTOR_BYTES
    if misalignment:
        _check_alignment(name, misalignment, dtype)
    return ArraySignature(tuple.__new__(ArraySpec, (tuple(shape), dtype, strides, not misalignment)), False)


def has_dense_data(tensor: Any, address: int, device_id: int) -> bool:
    """Whether the tensor is on this GPU, and its storage's pointer is not null."""
    has_storage = address > tensor.storage_offset() * tensor.itemsize or not tensor.numel()
    return bool(has_storage and tensor.get_device() == device_id)


def _import_tensor(name: str, tensor: Any, scope: StreamScope) -> ForeignArray:
    """Not through DLPack, which hides the cases below, and which PyTorch refuses on the per-thread stream."""
    device_id = scope.context.device_id
    scope.check_device(name, tensor.get_device())
    if tensor.is_neg() or tensor.is_conj():
        raise TypeError("its negation or conjugation is lazy; call .resolve_neg() or .resolve_conj() first")
    try:
        address, strides, storage = tensor.data_ptr(), tensor.stride(), tensor.untyped_storage()
        is_valid = has_dense_data(tensor, address, device_id)
    except RuntimeError:  # it has no storage, or no strides
        is_valid = False
    if not is_valid:
        raise TypeError("it has no dense data of its own; pass a plain tensor, as from .wait() or .to_local()")
    signature = make_tensor_signature(name, tensor.shape, strides, tensor.dtype, address)
    if scope.is_torch_stream is None:
        producer_handle = pytorch.get_current_stream_handle(device_id) or LEGACY_STREAM
        scope.is_torch_stream = _is_scope_stream(producer_handle, scope)
        if not scope.is_torch_stream and scope.capture is None:
            _wait_for_producer(name, producer_handle, scope)
    return ForeignArray(address, signature, storage, tensor, scope.is_torch_stream)


def _import_view(name: str, value: Any, scope: StreamScope) -> ForeignArray:
    library = type(value).__module__.partition(".")[0]
    is_jax = library in ("jax", "jaxlib")
    # Under capture, a wait for the producer's stream would invalidate the capture. JAX takes -1 for a handle.
    if scope.capture is None:
        consumer_handle = scope.stream.handle
    else:
        consumer_handle = int(scope.context.private_stream.handle) if is_jax else dlpack.NO_ORDERING
    # The producer's default stream is that of the caller's context.
    with current_context(_get_library_context(scope)):
        view, dtype = dlpack.view_array(value, consumer_handle)
    if is_jax and scope.capture is not None:
        scope.context.private_stream.sync()
    scope.check_device(name, view.device_id)
    # JAX's arrays are immutable, but its DLPack capsules do not say so.
    readonly = view.readonly or is_jax
    signature = _get_foreign_signature(name, view.shape, dtype, view.strides, view.ptr % VECTOR_BYTES, readonly)
    is_library_stream = library == "cupy" and _is_scope_stream(get_cupy_stream().ptr or LEGACY_STREAM, scope)
    return ForeignArray(view.ptr, signature, view, None, is_library_stream)


def _get_library_context(scope: StreamScope) -> int:
    if scope.caller_context == scope.context.handle:
        return scope.caller_context
    return get_default_stream_context(scope.caller_context, scope.context.device_id)


def _is_scope_stream(handle: int, scope: StreamScope) -> bool:
    return handle == scope.stream.handle and (
        handle > PER_THREAD_STREAM or scope.caller_context == scope.context.handle
    )


def _wait_for_producer(name: str, producer_handle: int, scope: StreamScope) -> None:
    with current_context(_get_library_context(scope)):
        producer, is_capturing = resolve_stream(producer_handle)
        if is_capturing:
            raise ValueError(f"{name} is a tensor, and PyTorch's current stream is capturing; stream must be too")
        producer.timeline.record(producer.typed_handle)
    fence = producer.timeline.fence
    check(driver.cuStreamWaitEvent(scope.stream.typed_handle, fence.event, 0))


@functools.lru_cache(maxsize=4 * CACHED_PLANS)
def _get_foreign_signature(
    name: str, shape: Shape, dtype: DType, strides: Shape | None, misalignment: int, readonly: bool
) -> ArraySignature:
    _check_alignment(name, misalignment, dtype)
    signed_strides = tuple(_to_signed_stride(stride, dtype) for stride in strides or get_dense_strides(shape))
    spec = ArraySpec(shape, dtype, signed_strides, misalignment == 0)
    if spec.span_bytes >= _ADDRESS_SPACE_BYTES:
        raise ValueError(f"{name} has shape {shape} and strides {strides}, which span more than the address space")
    return get_signature(spec, readonly)


def _check_alignment(name: str, misalignment: int, dtype: DType) -> None:
    if misalignment % dtype.itemsize:
        raise ValueError(f"{name} starts {misalignment} bytes past a 16-byte boundary; it must be aligned to {dtype}")


def _to_signed_stride(stride: int, dtype: DType) -> int:
    """CuPy divides a negative byte stride by the item size as an unsigned 64-bit number."""
    signed_bytes = (stride * dtype.itemsize + 2**63) % 2**64 - 2**63
    return signed_bytes // dtype.itemsize
