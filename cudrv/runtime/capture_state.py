"""Keeps what a captured graph uses alive for as long as the graph, whoever captured it."""

import ctypes
import functools
import threading
import weakref

from cuda.bindings import driver

from cudrv.core.errors import DriverError
from cudrv.runtime.driver import check
from cudrv.runtime.streams import StreamState
from cudrv.runtime.timeline import Timeline

_SEMAPHORE_BYTES = 64
# PyDLL keeps the interpreter lock, which these short calls would otherwise hand over.
_libc = ctypes.PyDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class CaptureState:
    """One capture's status word and retained objects. Built in a StreamScope.

    A driver user object ends once the graph, its copies and its running launches are gone. Its destructor runs
    on a driver thread, where taking the interpreter lock can deadlock, so it only posts a semaphore.
    """

    def __init__(self, graph: driver.CUgraph, stream: StreamState) -> None:
        self.retained_objects: list[object] = []
        self.is_foreign = True
        self.is_destroyed = False
        self.has_ended = False
        self.replay_timeline: Timeline | None = None
        # From malloc, since the driver may post it after the interpreter has shut down.
        self.semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
        _libc.sem_init(self.semaphore, 0, 0)
        post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
        no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        user_object = check(driver.cuUserObjectCreate(self.semaphore.value, post, 1, int(no_sync)))
        check(driver.cuGraphRetainUserObject(graph, user_object, 1, int(move)))
        self.status = stream.context.status_words.acquire_slot(functools.partial(_has_ended, weakref.ref(self)))


def _has_ended(reference: weakref.ref[CaptureState]) -> bool:
    """Also true of a state that an interrupt kept from being registered."""
    capture = reference()
    return capture is None or capture.has_ended


_capture_states: dict[int, CaptureState] = {}
_lock = threading.RLock()


def get_capture_state(stream: StreamState) -> CaptureState:
    """The state of the capture that the stream is in."""
    result = driver.cuStreamGetCaptureInfo(stream.typed_handle)
    if check(result) != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise DriverError("the stream's capture was invalidated by an earlier call that is not allowed in a capture")
    capture_id = int(result[2])
    if capture_id not in _capture_states:
        _capture_states.setdefault(capture_id, CaptureState(result[3], stream))
    return _capture_states[capture_id]


def release_ended_captures() -> None:
    """Drops everything that only destroyed graphs retained."""
    value = ctypes.c_int()
    with _lock:
        for capture_id, capture in _capture_states.copy().items():
            _libc.sem_getvalue(capture.semaphore, ctypes.byref(value))
            if value.value:
                capture.has_ended = True
                capture.retained_objects.clear()
                # Removed first, so that an interrupt cannot lead to a second free.
                del _capture_states[capture_id]
                _libc.free(capture.semaphore)


def has_ending_capture() -> bool:
    """Whether the driver has yet to report the end of a graph that cudrv destroyed."""
    return any(capture.is_destroyed for capture in _capture_states.copy().values())
