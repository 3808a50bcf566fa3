"""Captures a stream's work as a CUDA graph, replays it, and waits for a stream."""

import sys
from typing import Any

from cuda.bindings import driver

from cudrv.runtime import lifetime, pytorch
from cudrv.runtime.capture_state import CaptureState, release_ended_captures
from cudrv.runtime.driver import SUCCESS, check, current_context, relaxed_capture_mode
from cudrv.runtime.interrupts import InterruptSafeContext, append_result
from cudrv.runtime.protocols import StreamLike
from cudrv.runtime.pytorch import exclude_from_tracing
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.streams import LEGACY_STREAM, StreamState, resolve_stream

CAPTURE_MODES = ("thread_local", "global", "relaxed")

_launch_graph = driver.cuGraphLaunch


class _Executable:
    """Owns an instantiated graph."""

    def __init__(self, graph: driver.CUgraph, capture: CaptureState, device_id: int) -> None:
        self.capture = capture
        self.device_id = device_id
        # The resource comes first, so that an interrupt cannot leak the graph and all that it retains.
        results = _ExecutableResource(self).results
        append_result(results, driver.cuGraphInstantiate, graph, 0)
        self.handle: driver.CUgraphExec = check(results[0])


class _ExecutableResource(lifetime.Resource):
    """It waits for nothing, since the driver lets launches of a destroyed graph finish."""

    __slots__ = ("_capture", "results")

    def __init__(self, owner: _Executable) -> None:
        self.results: list[Any] = []
        self._capture = owner.capture
        super().__init__(owner, set())

    def release(self, stream: StreamState | None) -> None:
        results, self.results = self.results, []
        for error, handle in results:
            if error is SUCCESS:
                self._capture.is_destroyed = True
                driver.cuGraphExecDestroy(handle)


class Graph:
    """Captured work, from `cudrv.capture`. It keeps its operands, results and workspaces alive."""

    def __init__(self) -> None:
        self._executable: _Executable | None = None

    def replay(self, *, stream: StreamLike) -> None:
        """Queues the captured work, on the same arrays with whatever they hold by then.

        Args:
            stream: Any stream of the graph's GPU that is not capturing.

        Raises:
            InvalidInputError: An earlier kernel on the stream met invalid input. Nothing is queued.
            ValueError: The graph is closed or incomplete, or the stream is capturing or on another GPU.
        """
        if "torch._dynamo" in sys.modules and pytorch.is_traced():
            return pytorch.disable_tracing(self.replay)(stream=stream)
        executable = self._executable
        if executable is None:
            raise ValueError("the graph cannot be replayed: its capture is still open or failed, or it is closed")
        state, is_capturing = resolved = resolve_stream(stream)
        capture = executable.capture
        timeline = state.timeline
        if is_capturing or capture.replay_timeline is not timeline:
            with StreamScope(stream, resolved) as scope:
                scope.check_not_capturing("replaying another graph")
                scope.check_device("the graph", executable.device_id)
            capture.status.add_reader(state.id)
            capture.replay_timeline = timeline
        status_words = state.context.status_words
        if status_words.clear_pages != status_words.pages:
            status_words.raise_pending(state.id)
        try:
            result = _launch_graph(executable.handle, state.typed_handle)
            timeline.record(state.typed_handle)
        except BaseException:
            timeline.record(state.typed_handle)
            raise
        if result[0]:
            check(result)

    def close(self) -> None:
        """Destroys the graph, as dropping the last reference would. Replays already queued still run."""
        self._executable = None


class GraphCapture(InterruptSafeContext):
    """The context manager that `cudrv.capture` returns."""

    def __init__(self, stream: StreamLike, mode: str) -> None:
        self._stream = stream
        self._mode = getattr(driver.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{mode.upper()}")
        self._open_stream: StreamState | None = None

    @exclude_from_tracing
    def __enter__(self) -> Graph:
        try:
            return self._begin()
        except BaseException:
            self.finish(False)
            raise

    def _begin(self) -> Graph:
        """Not cuda.core's builder: after an invalidated capture it destroys a graph that the driver has freed."""
        with StreamScope(self._stream) as scope:
            scope.check_not_capturing("starting another capture")
            if scope.stream.handle == LEGACY_STREAM:
                raise ValueError("stream is the legacy default stream, which CUDA cannot capture; create a stream")
            release_ended_captures()
            lifetime.release_resources(scope.stream)
        # Set first, so that no interrupt can come between the start of the capture and the record of it.
        self._open_stream = scope.stream
        with current_context(scope.context.handle):
            result = driver.cuStreamBeginCapture(scope.stream.typed_handle, self._mode)
        if result[0] is not SUCCESS:
            self._open_stream = None
            check(result)
        with StreamScope(self._stream) as scope:
            assert scope.capture is not None
            scope.capture.is_foreign = False
            self._capture = scope.capture
        self._graph = Graph()
        return self._graph

    @exclude_from_tracing
    def finish(self, succeeded: bool) -> None:
        stream = self._open_stream
        if stream is None:
            return
        with current_context(stream.context.handle), relaxed_capture_mode():
            results: list[Any] = []
            try:
                append_result(results, driver.cuStreamEndCapture, stream.typed_handle)
                self._open_stream = None
                if succeeded:
                    self._graph._executable = _Executable(check(results[0]), self._capture, stream.context.device_id)
            finally:
                for error, graph in results:
                    if error is SUCCESS:
                        driver.cuGraphDestroy(graph)


def capture(stream: StreamLike, *, mode: str = "thread_local") -> GraphCapture:
    """Records the work queued on `stream` in a `with` block, without running it.

    Args:
        stream: Any stream but the legacy default stream.
        mode: CUDA's capture mode, "thread_local", "global" or "relaxed". It says whose unsafe calls are refused.

    Returns:
        A context manager that gives the Graph, which can be replayed after the block.

    Raises:
        ValueError: `mode` is unknown, or the stream cannot be captured or is capturing already.
        DriverError: A call in the block invalidated the capture.
    """
    if mode not in CAPTURE_MODES:
        raise ValueError(f"mode is {mode!r}; it must be one of {', '.join(CAPTURE_MODES)}")
    return GraphCapture(stream, mode)


@exclude_from_tracing
def synchronize(stream: StreamLike) -> None:
    """Waits until a stream is idle.

    Args:
        stream: A stream that is not capturing.

    Raises:
        InvalidInputError: A kernel on the stream met invalid input.
        ValueError: The stream is capturing.
    """
    with StreamScope(stream) as scope:
        scope.check_not_capturing("waiting for it")
        scope.synchronize()
        release_ended_captures()
        lifetime.release_resources(scope.stream)
