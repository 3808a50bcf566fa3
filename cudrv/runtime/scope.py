"""StreamScope: one call's access to the caller's stream."""

from typing import Any, Self

from cuda.bindings import driver

from cudrv.runtime.capture_state import CaptureState, get_capture_state
from cudrv.runtime.driver import RELAXED_MODE, check, get_current_context
from cudrv.runtime.interrupts import InterruptSafeContext
from cudrv.runtime.protocols import StreamLike
from cudrv.runtime.streams import StreamState, resolve_stream


class StreamScope(InterruptSafeContext):
    """Makes the stream's context current and the thread's capture mode relaxed. On exit it records the fence.

    `capture` is None unless the stream is capturing. `retained_objects` stay alive until the fence covers their use.
    `is_torch_stream` is None until the first tensor operand has asked for PyTorch's current stream.
    """

    __slots__ = (
        "_is_capturing",
        "_previous_mode",
        "argument",
        "caller_context",
        "capture",
        "context",
        "is_torch_stream",
        "retained_objects",
        "stream",
    )

    def __init__(self, stream: StreamLike, resolved: tuple[StreamState, bool] | None = None) -> None:
        self.stream, self._is_capturing = resolved or resolve_stream(stream)
        self.argument = stream
        self.context = self.stream.context
        self.caller_context = get_current_context()
        self.capture: CaptureState | None = None
        self.is_torch_stream: bool | None = None
        self.retained_objects: list[object] = []
        self._previous_mode: Any = None

    def __enter__(self) -> Self:
        self._previous_mode = driver.cuThreadExchangeStreamCaptureMode(RELAXED_MODE)[1]
        if self.caller_context != self.context.handle:
            check(driver.cuCtxSetCurrent(self.context.handle))
        if self._is_capturing:
            self.capture = get_capture_state(self.stream)
        return self

    def finish(self, succeeded: bool) -> None:
        if self._previous_mode is None:
            return
        if not self._is_capturing:
            self.stream.timeline.record(self.stream.typed_handle)
        self.retained_objects.clear()
        if self.caller_context != self.context.handle:
            driver.cuCtxSetCurrent(self.caller_context)
        driver.cuThreadExchangeStreamCaptureMode(self._previous_mode)
        self._previous_mode = None

    def record_fence(self) -> None:
        if not self._is_capturing:
            self.stream.timeline.record(self.stream.typed_handle)

    def check_device(self, name: str, device_id: int) -> None:
        if device_id != self.context.device_id:
            raise ValueError(f"{name} is on GPU {device_id}; it must be on the stream's GPU {self.context.device_id}")

    def check_not_capturing(self, action: str) -> None:
        if self._is_capturing:
            raise ValueError(f"stream is capturing a graph; {action} is not possible until the capture ends")

    def synchronize(self) -> None:
        """Blocks until the stream is idle, then raises any fault that it met."""
        check(driver.cuStreamSynchronize(self.stream.typed_handle))
        self.context.status_words.raise_pending(self.stream.id)
