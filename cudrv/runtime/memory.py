"""Device memory from a stream-ordered pool of cudrv's own, and copies of host data into it."""

import threading
import time

from cuda.bindings import driver

from cudrv.runtime import lifetime
from cudrv.runtime.allocation import Allocation
from cudrv.runtime.capture_state import has_ending_capture, release_ended_captures
from cudrv.runtime.context import ContextState, get_driver_version, get_primary_context
from cudrv.runtime.driver import SUCCESS, check, create_private_stream, current_context, relaxed_capture_mode
from cudrv.runtime.pytorch import exclude_from_tracing
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.streams import StreamState, list_stream_states

GRAPH_END_TIMEOUT_S = 1.0
MAX_UNFENCED_COUNT = 64
MAX_UNFENCED_FRACTION = 1 / 16
_OUT_OF_MEMORY = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


class MemoryPool:
    """One GPU's pool. The default pool is left alone, since its settings are shared with the whole process."""

    def __init__(self, context: ContextState) -> None:
        self.device_id = context.device_id
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.device_id
        self.handle = check(driver.cuMemPoolCreate(properties))
        attributes = driver.CUmemPool_attribute
        # Otherwise every synchronization would unmap the unused memory.
        self._set_attribute(attributes.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, driver.cuuint64_t(2**64 - 1))
        # Otherwise an allocation could make its stream wait for an unrelated one.
        self._set_attribute(attributes.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0)
        # The pool outlives the caller's context, which may be a green context.
        self.context_handle = get_primary_context(self.device_id)
        with current_context(self.context_handle):
            self.release_stream = create_private_stream().handle

    def _set_attribute(self, attribute: driver.CUmemPool_attribute, value: object) -> None:
        check(driver.cuMemPoolSetAttribute(self.handle, attribute, value))


class _PoolBlock(lifetime.Resource):
    __slots__ = ("_address", "_pool", "nbytes")
    is_stream_ordered = True

    def __init__(self, owner: Allocation, pool: MemoryPool, address: driver.CUdeviceptr, nbytes: int) -> None:
        self.nbytes = nbytes
        self._pool = pool
        self._address = address
        lifetime.Resource.__init__(self, owner, owner.timelines)

    def release(self, stream: StreamState | None) -> None:
        address, self._address = self._address, None
        if address is None:
            return
        if stream is not None and stream.context.device_id == self._pool.device_id:
            driver.cuMemFreeAsync(address, stream.typed_handle)
        else:
            driver.cuMemFreeAsync(address, self._pool.release_stream)


_pools: dict[int, MemoryPool] = {}
_creation_lock = threading.Lock()


def get_pool(context: ContextState) -> MemoryPool:
    if context.device_id not in _pools:
        with _creation_lock:
            if context.device_id not in _pools:
                _pools[context.device_id] = MemoryPool(context)
    return _pools[context.device_id]


def allocate(nbytes: int, scope: StreamScope) -> tuple[int, Allocation]:
    """Memory that is ready in stream order. Under capture it is ready now, and lies outside the graph."""
    if scope.capture is None:
        return _allocate_on(scope.stream.typed_handle, nbytes, scope)
    address, allocation = _allocate_on(scope.context.private_stream.handle, nbytes, scope)
    scope.context.private_stream.sync()
    return address, allocation


def upload(host_address: int, nbytes: int, scope: StreamScope) -> tuple[int, Allocation]:
    """A device copy of host bytes as they are now. Under capture the copy is made once, outside the graph."""
    if not nbytes:
        return allocate(0, scope)
    if _is_read_at_once(host_address, scope):
        address, allocation = allocate(nbytes, scope)
        check(driver.cuMemcpyHtoDAsync(address, host_address, nbytes, scope.stream.typed_handle))
        return address, allocation
    private_stream = scope.context.private_stream
    address, allocation = _allocate_on(private_stream.handle, nbytes, scope)
    try:
        check(driver.cuMemcpyHtoDAsync(address, host_address, nbytes, private_stream.handle))
    finally:
        private_stream.sync()
    return address, allocation


def copy_to_device(address: int, host_address: int, nbytes: int, scope: StreamScope) -> None:
    """Writes host bytes, as they are now, to device memory in stream order."""
    if _is_read_at_once(host_address, scope):
        check(driver.cuMemcpyHtoDAsync(address, host_address, nbytes, scope.stream.typed_handle))
        return
    snapshot_address, _ = upload(host_address, nbytes, scope)
    check(driver.cuMemcpyDtoDAsync(address, snapshot_address, nbytes, scope.stream.typed_handle))


@exclude_from_tracing
def empty_cache() -> None:
    """Returns the unused memory of cudrv's pools to the driver, so that other processes can have it.

    It first waits for the work that cudrv has queued. It may be called while any stream is capturing.
    """
    if not _pools:
        return
    get_driver_version()
    with relaxed_capture_mode():
        lifetime.release_resources()
        for stream in list_stream_states():
            stream.timeline.fence.wait()
        _wait_for_destroyed_graphs()
        lifetime.release_resources()
        for fence in filter(None, lifetime.get_pending_fences()):
            fence.wait()
        lifetime.release_resources()
        _trim_pools()
        if unfenced_resources := lifetime.get_unfenced_resources():
            _release_after_all_streams(unfenced_resources)
            _trim_pools()


def limit_unfenced_resources(scope: StreamScope) -> None:
    """Bounds the exported arrays that only a wait for the whole GPU can release."""
    resources = lifetime.get_unfenced_resources()
    if not resources:
        return
    unfenced_bytes = sum(resource.nbytes for resource in resources)
    if len(resources) > MAX_UNFENCED_COUNT or unfenced_bytes > MAX_UNFENCED_FRACTION * scope.context.memory_bytes:
        _release_after_all_streams(resources)


def _trim_pools() -> None:
    for pool in list(_pools.values()):
        check(driver.cuStreamSynchronize(pool.release_stream))
        check(driver.cuMemPoolTrimTo(pool.handle, 0))


def _allocate_on(stream_handle: driver.CUstream, nbytes: int, scope: StreamScope) -> tuple[int, Allocation]:
    context = scope.context
    pool = _pools.get(context.device_id) or get_pool(context)
    allocation = Allocation()
    allocation.record_stream(scope)
    error = _OUT_OF_MEMORY
    if nbytes <= context.memory_bytes:
        # Even an empty array gets an address, by which other libraries tell its device.
        error, address = driver.cuMemAllocFromPoolAsync(nbytes or 1, pool.handle, stream_handle)
        if error is _OUT_OF_MEMORY:
            scope.record_fence()  # empty_cache must also wait for what this call has freed
            empty_cache()
            error, address = driver.cuMemAllocFromPoolAsync(nbytes or 1, pool.handle, stream_handle)
    if error is _OUT_OF_MEMORY:
        raise MemoryError(f"cannot allocate {nbytes} bytes on GPU {context.device_id}")
    if error is not SUCCESS:
        check((error,))
    allocation.resource = _PoolBlock(allocation, pool, address, nbytes)
    return int(address), allocation


def _is_read_at_once(host_address: int, scope: StreamScope) -> bool:
    """The driver stages pageable memory before a copy returns. It reads pinned memory only when the copy runs."""
    if scope.capture is not None:
        return False
    error, _ = driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, host_address)
    return error is not SUCCESS


def _wait_for_destroyed_graphs() -> None:
    """The driver reports a graph's end from a thread of its own."""
    deadline = time.monotonic() + GRAPH_END_TIMEOUT_S
    release_ended_captures()
    while has_ending_capture() and time.monotonic() < deadline:
        time.sleep(0.001)
        release_ended_captures()


def _release_after_all_streams(resources: list[lifetime.Resource]) -> None:
    """cuMemFree synchronizes implicitly. cuCtxSynchronize would invalidate every open capture."""
    for pool in list(_pools.values()):
        with current_context(pool.context_handle):
            error, address = driver.cuMemAlloc(1)
            if error is _OUT_OF_MEMORY:
                return
            check(driver.cuMemFree(check((error, address))))
    lifetime.mark_complete(resources)
    lifetime.release_resources()
