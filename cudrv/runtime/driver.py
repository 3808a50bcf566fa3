"""Thin helpers over the driver API: errors, the current context and the thread's capture mode."""

import ctypes
import os
from typing import Any

from cuda.bindings import driver
from cuda.core import Stream

from cudrv.core.errors import DriverError

SUCCESS = driver.CUresult.CUDA_SUCCESS
NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
RELAXED_MODE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def check(result: tuple[Any, ...]) -> Any:
    """The first value that a driver call returned, if it succeeded."""
    if result[0] != SUCCESS:
        raise DriverError(f"{result[0].name}: {driver.cuGetErrorString(result[0])[1].decode()}")
    return result[1] if len(result) > 1 else None


def is_capturing(stream: int | driver.CUstream) -> bool:
    """Also true of the legacy stream while a blocking stream is capturing."""
    error, status = driver.cuStreamIsCapturing(stream)
    return error is not SUCCESS or status is not NOT_CAPTURING


def get_current_context() -> int:
    """0 if the thread has none."""
    return int(driver.cuCtxGetCurrent()[1] or 0)


def create_private_stream() -> Stream:
    """A stream of the current context, never destroyed. `Device.create_stream` would need `set_current`."""
    handle = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
    return Stream.from_handle(int(handle))


def read_handle_bytes(handle: int) -> bytes | None:
    """The first bytes that a handle points to, or None if it points to no readable memory.

    The driver dereferences a handle unchecked. A write to a pipe reports EFAULT instead of crashing.
    """
    read_end, write_end = os.pipe()
    try:
        byte_count = os.write(write_end, (ctypes.c_char * 8).from_address(handle))
        return os.read(read_end, byte_count)
    except OSError:
        return None
    finally:
        os.close(read_end)
        os.close(write_end)


class relaxed_capture_mode:
    """Lets this thread allocate, query and load modules without invalidating a capture in global mode."""

    __slots__ = ("_previous_mode",)

    def __enter__(self) -> None:
        self._previous_mode = driver.cuThreadExchangeStreamCaptureMode(RELAXED_MODE)[1]

    def __exit__(self, *exception: object) -> None:
        driver.cuThreadExchangeStreamCaptureMode(self._previous_mode)


class current_context:
    """Makes a context current, and then restores the caller's."""

    __slots__ = ("_context", "_previous_context")

    def __init__(self, context: int) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._previous_context = get_current_context()
        if self._previous_context != self._context:
            check(driver.cuCtxSetCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        if self._previous_context != self._context:
            driver.cuCtxSetCurrent(self._previous_context)
