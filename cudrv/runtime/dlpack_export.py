"""Hands an array to a DLPack consumer, and keeps its memory until the consumer's stream is done with it."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from cudrv.core.array_spec import ArraySpec
from cudrv.core.errors import DriverError
from cudrv.runtime import dlpack
from cudrv.runtime.allocation import MAX_TIMELINES, Allocation
from cudrv.runtime.context import ContextState, get_default_stream_context, get_driver_version
from cudrv.runtime.driver import (
    SUCCESS,
    current_context,
    get_current_context,
    is_capturing,
    read_handle_bytes,
    relaxed_capture_mode,
)
from cudrv.runtime.foreign import get_cupy_stream
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.streams import LEGACY_STREAM, PER_THREAD_STREAM, StreamState
from cudrv.runtime.timeline import Fence

_lock = threading.RLock()


class _Export:
    """Lives as long as the consumer's array. Its end is the one time that cudrv touches a stream outside a call."""

    def __init__(self, allocation: Allocation, consumer: StreamState, is_jax_stream: bool) -> None:
        self._allocation = allocation
        self._consumer = consumer
        self._thread = threading.current_thread()
        # DLPack gives only a handle. These are the objects that may own it.
        self._stream_owners = consumer.core_stream(), get_cupy_stream()
        self._is_jax_stream = is_jax_stream
        exports = allocation.resource.exports
        with _lock:
            if len(exports) > MAX_TIMELINES:
                for timeline, fence in list(exports.items()):
                    if fence is not None and fence.is_complete():
                        del exports[timeline]
            exports[consumer.timeline] = None

    # The default argument outlives this module's globals at exit.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        with _lock:
            exports = self._allocation.resource.exports
            # An earlier export's fence must not remain if this is interrupted.
            exports[self._consumer.timeline] = None
            with contextlib.suppress(DriverError):  # the context is destroyed, or this is a forked child
                exports[self._consumer.timeline] = self._record_fence()

    def _record_fence(self) -> Fence | None:
        """None if the stream is destroyed or capturing, or is not the one that the consumer works on."""
        handle = self._consumer.handle
        if self._is_jax_stream:
            return None
        if handle > PER_THREAD_STREAM and read_handle_bytes(handle) != self._consumer.handle_bytes:
            return None
        if handle == PER_THREAD_STREAM and threading.current_thread() is not self._thread:
            handle = LEGACY_STREAM  # which waits for every per-thread stream
        with current_context(self._consumer.context.handle), relaxed_capture_mode():
            fence = Fence(self._consumer.context)
            if is_capturing(handle) or driver.cuEventRecord(fence.event, handle)[0] is not SUCCESS:
                return None
            # Another thread may have begun a capture meanwhile. The record does it no harm, but is then no fence.
            if is_capturing(handle):
                return None
            is_recorded = driver.cuEventQuery(fence.event)[0] in (SUCCESS, driver.CUresult.CUDA_ERROR_NOT_READY)
        return fence if is_recorded else None


def export_array(
    address: int,
    spec: ArraySpec,
    readonly: bool,
    allocation: Allocation,
    context: ContextState,
    stream: int | None,
    options: dict[str, Any],
) -> object:
    """A DLPack capsule. `stream` and `options` are the arguments of `__dlpack__`."""
    get_driver_version()
    spec = _without_negative_strides(spec)
    owner: object = allocation
    if stream != dlpack.NO_ORDERING:
        consumer_context = get_default_stream_context(get_current_context(), context.device_id)
        with current_context(consumer_context), StreamScope(LEGACY_STREAM if stream is None else stream) as scope:
            if scope.capture is None:
                allocation.order_after_use(scope)
                owner = _Export(allocation, scope.stream, _is_jax_stream(scope.stream.handle))
            else:
                allocation.record_stream(scope)
    with current_context(context.handle):
        return dlpack.make_capsule(address, spec, readonly, owner, options)


def _is_jax_stream(handle: int) -> bool:
    """JAX names a stream that only orders its imports, and may drop an array once its work on another is queued."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is None or not bridge.backends_are_initialized():
        return False
    devices = [device for device in sys.modules["jax"].local_devices() if device.platform == "gpu"]
    return any(device.get_stream_for_external_ready_events() == handle for device in devices)


def _without_negative_strides(spec: ArraySpec) -> ArraySpec:
    """PyTorch aborts the process on one, and DLPack does not say who the consumer is."""
    for length, stride in zip(spec.shape, spec.strides, strict=True):
        if stride < 0 and length > 1 and spec.size:
            raise BufferError(
                f"the array has strides {spec.strides}; a reversed view cannot be exported, "
                "so export the forward view and reverse it in the other library"
            )
    return spec._replace(strides=tuple(map(abs, spec.strides)))
