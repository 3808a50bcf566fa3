"""Allocation: the owner of the memory under a DeviceArray or an operand, be it cudrv's or another library's."""

import weakref
from typing import Any

from cuda.bindings import driver

from cudrv.runtime.capture_state import CaptureState
from cudrv.runtime.driver import check
from cudrv.runtime.lifetime import Resource
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.streams import CACHED_STREAMS
from cudrv.runtime.timeline import Timeline

# Above the number of streams that can have state, so that pruning always removes some.
MAX_TIMELINES = 2 * CACHED_STREAMS


class Allocation:
    """The memory is released after this object is dropped. `tensor` is the PyTorch tensor that it belongs to, if any.

    Whoever creates it must set `resource`.
    """

    __slots__ = ("__weakref__", "_captures", "resource", "tensor", "timelines")

    resource: Resource

    def __init__(self, tensor: Any = None) -> None:
        self.tensor = tensor
        self.timelines: set[Timeline] = set()
        self._captures: weakref.WeakSet[CaptureState] | None = None

    def record_stream(self, scope: StreamScope) -> None:
        """Notes that work about to be queued uses the memory."""
        capture = scope.capture
        if capture is None:
            if len(self.timelines) > MAX_TIMELINES:
                self.timelines.difference_update([each for each in self.timelines.copy() if each.is_finished()])
            self.timelines.add(scope.stream.timeline)
            scope.retained_objects.append(self)
            return
        if self._captures is None:
            self._captures = weakref.WeakSet()
        if capture not in self._captures:
            capture.retained_objects.append(self)
            self._captures.add(capture)

    def order_after_use(self, scope: StreamScope) -> None:
        """Makes a stream that is not capturing wait for all that cudrv has queued on the memory."""
        timelines: set[Timeline | None] = {*self.timelines}
        timelines.update(capture.replay_timeline for capture in list(self._captures or ()))
        for timeline in timelines:
            if timeline is not None and timeline is not scope.stream.timeline:
                fence = timeline.fence
                if not fence.is_complete():
                    check(driver.cuStreamWaitEvent(scope.stream.typed_handle, fence.event, 0))
