"""Tracks a stream's progress through events, so that nothing has to touch the stream between calls."""

import threading
import weakref

from cuda.bindings import driver

from cudrv.runtime.context import ContextState
from cudrv.runtime.driver import current_context

_NOT_READY = driver.CUresult.CUDA_ERROR_NOT_READY
_record_event = driver.cuEventRecord


class Fence:
    """An event. Until it is sealed, each call on its stream records it again."""

    __slots__ = ("_owner", "event", "is_sealed")

    def __init__(self, context: ContextState) -> None:
        # cuda.core destroys the event with no Python finalizer, which could swallow a KeyboardInterrupt.
        with current_context(context.handle):
            self._owner = context.private_stream.record()
        self.event = self._owner.handle
        self.is_sealed = False

    def is_complete(self) -> bool:
        """Needs relaxed capture mode. After an error, such as a destroyed context, no work can run either."""
        return driver.cuEventQuery(self.event)[0] is not _NOT_READY

    def wait(self) -> None:
        driver.cuEventSynchronize(self.event)


class Timeline:
    """`fence` follows all work of cudrv's finished calls on one stream. It outlives the stream and `owner`."""

    __slots__ = ("__weakref__", "_context", "_lock", "_owner", "fence")

    def __init__(self, context: ContextState, owner: object) -> None:
        self.fence = Fence(context)
        self._context = context
        self._owner = weakref.ref(owner)
        self._lock = threading.RLock()

    def record(self, stream: driver.CUstream) -> None:
        """Call it after queuing work, and never under capture."""
        fence = self.fence
        if not fence.is_sealed:
            _record_event(fence.event, stream)
            return
        with self._lock:
            # Another thread may have replaced it already.
            fence = Fence(self._context) if self.fence.is_sealed else self.fence
            _record_event(fence.event, stream)
            self.fence = fence

    def seal_fence(self) -> Fence:
        """The fence, which later calls leave alone, so it completes even if the stream is never idle."""
        fence = self.fence
        fence.is_sealed = True
        return fence

    def is_finished(self) -> bool:
        """Whether no call can add work, and all earlier work is complete."""
        return self._owner() is None and self.fence.is_complete()
