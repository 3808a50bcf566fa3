"""Releases a resource once its owner is unreachable and no queued work can use it. See docs/architecture.md."""

from __future__ import annotations

import atexit
import collections
import enum
import threading
import weakref
from typing import Any, Self

from cudrv.runtime.capture_state import release_ended_captures
from cudrv.runtime.driver import relaxed_capture_mode
from cudrv.runtime.streams import StreamState
from cudrv.runtime.timeline import Fence, Timeline

POLL_INTERVAL_S = 0.02


class Resource(weakref.ref[Any]):
    """A weak reference to an owner, and what must complete before `release`.

    `timelines` are those of the streams on which cudrv used it. `exports` has, for each stream that a consumer
    named, a fence after that consumer's work, or None while there is no such fence.
    """

    __slots__ = ("dependencies", "exports", "timelines")
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    # Whether it can be released on a stream in stream order, before that stream's work is complete.
    is_stream_ordered = False
    nbytes = 0

    def __new__(cls, owner: object, *_arguments: Any) -> Self:
        # The callback is a C function, so dropping an owner runs no Python code and no driver call.
        return weakref.ref.__new__(cls, owner, _dropped_resources.append)

    def __init__(self, owner: object, timelines: set[Timeline]) -> None:
        self.timelines = timelines
        self.exports: dict[Timeline, Fence | None] = {}
        self.dependencies: list[tuple[Timeline, Fence | None]] | None = None
        _live_resources.add(self)
        if _collector is None:
            _start_collector()

    def defer(self) -> None:
        """Called once, if it cannot be released as soon as its owner is dropped."""

    def release(self, stream: StreamState | None) -> None:
        """`stream` is the caller's, if a call is in progress. An interrupt can cause a second call."""
        raise NotImplementedError


class _Condition(enum.Enum):
    """What ends a resource's wait for one stream. A call on that stream ends the last two."""

    FENCE = enum.auto()
    FENCE_OR_CALL = enum.auto()
    CALL = enum.auto()


type _WaitQueue = collections.deque[tuple[Fence | None, Resource]]

_live_resources: set[Resource] = set()
_dropped_resources: collections.deque[Resource] = collections.deque()
wait_queues: dict[tuple[Timeline, _Condition], _WaitQueue] = {}
_lock = threading.RLock()
_collector: threading.Thread | None = None


def release_resources(stream: StreamState | None = None) -> None:
    """Releases what is ready, without waiting. Needs relaxed capture mode.

    `stream` is that of a call in progress, unless it is capturing.
    """
    if not (_dropped_resources or wait_queues):
        return
    with _lock:
        if wait_queues:
            _requeue_ready_resources(stream)
        while _dropped_resources:
            resource = _dropped_resources[0]
            _release_or_defer(resource, stream)
            # Removed last, so that an interrupt does not lose it. A finalizer that called cudrv may have done so.
            if _dropped_resources and _dropped_resources[0] is resource:
                _dropped_resources.popleft()


def get_oldest_fence(timeline: Timeline) -> Fence | None:
    """The fence whose completion next lets a resource of this stream be released."""
    with _lock:
        queue = wait_queues.get((timeline, _Condition.FENCE))
        return queue[0][0] if queue else None


def get_pending_fences() -> list[Fence | None]:
    """All that dropped resources wait for. None stands for work that no fence follows."""
    with _lock:
        resources = [resource for queue in wait_queues.values() for _, resource in queue]
        return [fence for resource in resources for _, fence in resource.dependencies or ()]


def get_unfenced_resources() -> list[Resource]:
    with _lock:
        queues = [queue for (_, condition), queue in wait_queues.items() if condition is _Condition.CALL]
        return [resource for queue in queues for _, resource in queue]


def mark_complete(resources: list[Resource]) -> None:
    """For resources whose work is known to be complete, though no fence shows it."""
    with _lock:
        for resource in resources:
            resource.dependencies = []
        _dropped_resources.extend(resources)
        for key, queue in list(wait_queues.items()):
            wait_queues[key] = collections.deque(entry for entry in queue if entry[1].dependencies)


def _requeue_ready_resources(stream: StreamState | None) -> None:
    for key, queue in wait_queues.copy().items():
        timeline, condition = key
        is_called = stream is not None and timeline is stream.timeline and condition is not _Condition.FENCE
        while queue and (is_called or _is_complete(queue[0][0])):
            _dropped_resources.append(queue.popleft()[1])
        if not queue:
            wait_queues.pop(key, None)


def _is_complete(fence: Fence | None) -> bool:
    return fence is not None and fence.is_complete()


def _release_or_defer(resource: Resource, stream: StreamState | None) -> None:
    is_reusable = stream is not None and resource.is_stream_ordered and _is_used_only_on(resource, stream.timeline)
    dependencies = None if is_reusable else _get_incomplete_dependencies(resource, stream)
    if not dependencies:
        resource.release(stream)
        _live_resources.discard(resource)
        return
    if resource.dependencies is None:
        resource.defer()
    resource.dependencies = dependencies
    timeline, fence = dependencies[0]
    if fence is None:
        condition = _Condition.CALL
    elif resource.is_stream_ordered and _is_used_only_on(resource, timeline):
        condition = _Condition.FENCE_OR_CALL
    else:
        condition = _Condition.FENCE
    wait_queues.setdefault((timeline, condition), collections.deque()).append((fence, resource))


def _is_used_only_on(resource: Resource, timeline: Timeline) -> bool:
    if resource.dependencies is None:
        only_stream = {timeline}
        return resource.timelines <= only_stream and (not resource.exports or resource.exports.keys() <= only_stream)
    return all(other is timeline for other, _ in resource.dependencies)


def _get_incomplete_dependencies(resource: Resource, stream: StreamState | None) -> list[tuple[Timeline, Fence | None]]:
    dependencies = resource.dependencies
    if dependencies is None:
        dependencies = [(timeline, timeline.seal_fence()) for timeline in resource.timelines]
        dependencies += resource.exports.items()
    incomplete = []
    for timeline, fence in dependencies:
        if fence is None and stream is not None and timeline is stream.timeline:
            timeline.record(stream.typed_handle)
            fence = timeline.seal_fence()
        if not _is_complete(fence):
            incomplete.append((timeline, fence))
    return incomplete


def _start_collector() -> None:
    global _collector
    with _lock:
        if _collector is None:
            stop_event = threading.Event()
            thread = threading.Thread(target=_collect_until, args=[stop_event], name="cudrv-collector", daemon=True)
            # A daemon thread that is inside a native call at shutdown can abort the process.
            atexit.register(_stop_collector, thread, stop_event)
            thread.start()
            _collector = thread


def _stop_collector(thread: threading.Thread, stop_event: threading.Event) -> None:
    if thread.is_alive():
        stop_event.set()
        thread.join()


def _collect_until(stop_event: threading.Event) -> None:
    """Returns memory to its library even if the program never calls cudrv again."""
    with relaxed_capture_mode():
        while not stop_event.wait(POLL_INTERVAL_S):
            release_ended_captures()
            release_resources()
