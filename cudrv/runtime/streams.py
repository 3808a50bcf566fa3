"""Resolves whatever a caller passes as `stream` to the state that cudrv keeps for that stream."""

import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from cuda.bindings import driver
from cuda.core import Stream

from cudrv.core.plan import CACHED_PLANS
from cudrv.runtime import pytorch
from cudrv.runtime.bounded_cache import BoundedCache
from cudrv.runtime.context import (
    ContextState,
    get_context_state,
    get_driver_version,
    get_primary_context,
    require_gpu,
)
from cudrv.runtime.driver import (
    NOT_CAPTURING,
    check,
    current_context,
    get_current_context,
    read_handle_bytes,
    relaxed_capture_mode,
)
from cudrv.runtime.timeline import Timeline

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2
CACHED_STREAMS = 256

_query_capture = driver.cuStreamIsCapturing


class StreamState:
    """What cudrv keeps per stream. It does not keep the stream alive, and may be dropped and rebuilt at any time.

    `id` is the stream's unique id, since a new stream may get the handle of a destroyed one.
    """

    def __init__(self, context: ContextState, handle: int, stream_id: Hashable) -> None:
        self.context = context
        self.handle = handle
        self.typed_handle = driver.CUstream(handle)  # the bindings convert an integer on every call
        self.id = stream_id
        self.handle_bytes = read_handle_bytes(handle)
        self.core_stream: Callable[[], Any] = lambda: None
        self.launch_cache = BoundedCache[Hashable, Any](4 * CACHED_PLANS)
        with current_context(context.handle), relaxed_capture_mode():
            self.timeline = Timeline(context, self)
            self.status = context.status_words.acquire_slot(self.timeline.is_finished)
        self.status.add_reader(stream_id)


_states_by_id = BoundedCache[Hashable, StreamState](CACHED_STREAMS)
# The last state of each handle that passed `_check_handle`.
_states_by_handle = BoundedCache[int, StreamState](CACHED_STREAMS)
_states_by_object_id = BoundedCache[int, StreamState](CACHED_STREAMS)
# The next call in a forked child then reaches `get_driver_version`, which names the cause.
os.register_at_fork(after_in_child=_states_by_handle.clear)
os.register_at_fork(after_in_child=_states_by_object_id.clear)


def get_stream_handle(stream: Any) -> int:
    try:
        handle: int = stream.__cuda_stream__()[1]
    except AttributeError:
        handle = _get_raw_handle(stream)
    if not handle and getattr(stream, "is_closed", False):
        raise ValueError("stream is closed")
    return handle or LEGACY_STREAM


def resolve_stream(stream: Any) -> tuple[StreamState, bool]:
    """The stream's state, and whether it is capturing. Every call comes this way, so the usual cases are first."""
    # While a cuda.core stream is open, it keeps its handle, and no other stream has that handle.
    state = _states_by_object_id.get(id(stream))
    if state is not None and state.core_stream() is stream and not stream.is_closed:
        error, capture_status = _query_capture(state.typed_handle)
        if not error:
            return state, capture_status is not NOT_CAPTURING

    handle = get_stream_handle(stream)
    state = _states_by_handle.get(handle)
    if state is None:
        _check_handle(stream, handle)
    error, capture_status = _query_capture(handle if state is None else state.typed_handle)
    if error:
        _recover_context(stream, handle, error)
        return resolve_stream(stream)
    if capture_status is not NOT_CAPTURING:
        # cuStreamGetId would invalidate the capture.
        return _get_state(handle, (int(check(driver.cuStreamGetCtx(handle))), handle)), True

    stream_id = int(check(driver.cuStreamGetId(handle)))
    if state is None or state.id != stream_id:
        state = _states_by_handle.store(handle, _get_state(handle, stream_id))
    if type(stream) is Stream and handle > PER_THREAD_STREAM:
        state.core_stream = weakref.ref(stream)
        _states_by_object_id.store(id(stream), state)
    return state, False


def list_stream_states() -> list[StreamState]:
    return list({*_states_by_id.values(), *_states_by_handle.values(), *_states_by_object_id.values()})


def _get_state(handle: int, stream_id: Hashable) -> StreamState:
    context = get_context_state(int(check(driver.cuStreamGetCtx(handle))))
    state = _states_by_id.get(stream_id)
    if state is None or state.context is not context:
        state = _states_by_id.store(stream_id, StreamState(context, handle, stream_id))
    return state


def _get_raw_handle(stream: Any) -> int:
    if isinstance(stream, driver.CUstream):
        return int(stream)
    if (accelerator_handle := pytorch.get_accelerator_stream_handle(stream)) is not None:
        return accelerator_handle
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**63 or hasattr(stream, "shape"):
        raise TypeError(
            f"stream is {stream!r}; it must be a cuda.core, PyTorch or CuPy stream, "
            "an object with __cuda_stream__, or a raw handle"
        )
    return handle


def _check_handle(stream: object, handle: int) -> None:
    if handle > PER_THREAD_STREAM and read_handle_bytes(handle) is None:
        raise ValueError(
            f"stream is {stream!r}, which is not a CUDA stream; a raw handle must be a CUstream, "
            "or 0, 1 or 2 for a default stream"
        )
    get_driver_version()


def _recover_context(stream: object, handle: int, error: driver.CUresult) -> None:
    """Raises, unless the stream is a PyTorch default stream on a thread that PyTorch has not yet used."""
    if handle > PER_THREAD_STREAM or get_current_context():
        check((error,))
    device_id = getattr(stream, "device_index", None)
    require_gpu(device_id)
    if device_id is None:
        raise ValueError("stream is a default stream, but no CUDA context is current; call Device().set_current()")
    # PyTorch's next call on this thread would do the same.
    check(driver.cuCtxSetCurrent(get_primary_context(device_id)))
