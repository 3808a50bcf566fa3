"""Times GPU work inside a graph, and measures the streaming limit to hold it against."""

import functools
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from cuda.bindings import driver
from cuda.core import EventOptions, Stream

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import VECTOR_BYTES, ShapeLike
from cudrv.core.dtypes import U8, DTypeLike
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import Launch, Pointer, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.creation import empty
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.driver import check
from cudrv.runtime.graph import capture, synchronize
from cudrv.runtime.protocols import StreamLike
from cudrv.runtime.scope import StreamScope

__all__ = ["count_operand_sets", "make_normal_array", "streaming_limit_us", "time_us"]

MIN_CALLS = 20
REPLAYS = 10
ROTATION_BYTES = 256 << 20
MAX_SETS = 512

STREAM_THREADS = 256
STREAM_SEGMENT_BYTES = STREAM_THREADS * VECTOR_BYTES
# Segments read and written by a block of the streaming kernel.
STREAM_MIXES = ((4, 1), (4, 2), (2, 2), (1, 2), (1, 4))
RANDOM_ELEMENTS = (1 << 22) + 7


def count_operand_sets(bytes_per_call: int) -> int:
    """How many sets of operands to rotate over, so that no call finds its data in the L2 cache."""
    return min(ceil_div(ROTATION_BYTES, max(bytes_per_call, 1)), MAX_SETS)


def time_us(calls: Sequence[Callable[[], object]], *, stream: StreamLike) -> float:
    """Times GPU work in a graph that cycles through `calls` for at least 20 calls.

    Args:
        calls: Functions that each queue one call on `stream`.
        stream: A stream that can be captured.

    Returns:
        Microseconds per call, as the median of 10 replays.
    """
    cycle = repeat_calls(calls)
    with capture(stream) as graph:
        for call in cycle:
            call()
    return time_replay_us(lambda: graph.replay(stream=stream), stream=stream) / len(cycle)


def repeat_calls(calls: Sequence[Callable[[], object]]) -> list[Callable[[], object]]:
    return list(calls) * ceil_div(MIN_CALLS, len(calls))


def time_replay_us(replay: Callable[[], object], *, stream: StreamLike) -> float:
    """The median time of 10 calls of `replay`, which queues work on the stream."""
    with StreamScope(stream) as scope:
        core_stream = Stream.from_handle(scope.stream.handle)
        events = []
        # The first replay is a warm-up, and lets the host run ahead of the others.
        for _ in range(REPLAYS + 1):
            replay()
            events.append(core_stream.record(options=EventOptions(timing_enabled=True)))
    synchronize(stream)
    return 1e3 * float(statistics.median(events[i + 1] - events[i] for i in range(REPLAYS)))


def make_normal_array(shape: ShapeLike, dtype: DTypeLike, *, stream: StreamLike) -> DeviceArray:
    """Data to time on, since zeros run faster than real values. It repeats after a few million elements."""
    array = empty(shape, dtype, stream=stream)
    filled = min(array.size, RANDOM_ELEMENTS)
    array.reshape(-1)[:filled].copy_from(_get_normal_sample(array.dtype)[:filled], stream=stream)
    filled *= array.dtype.itemsize
    with StreamScope(stream) as scope:
        while filled < array.nbytes:
            check(
                driver.cuMemcpyDtoDAsync(
                    array.ptr + filled, array.ptr, min(filled, array.nbytes - filled), scope.stream.handle
                )
            )
            filled *= 2
    return array


def streaming_limit_us(read_bytes: int, written_bytes: int, *, stream: StreamLike) -> float:
    """Times a kernel that only moves memory, by the method of `time_us`.

    Args:
        read_bytes: The bytes to read.
        written_bytes: The bytes to write. The total is exact, and the proportion approximate.
        stream: A stream that can be captured.

    Returns:
        Microseconds per call.
    """
    total = read_bytes + written_bytes
    reads, writes = min(STREAM_MIXES, key=lambda mix: abs(mix[0] / sum(mix) - read_bytes / max(total, 1)))
    blocks = max(round(total / ((reads + writes) * STREAM_SEGMENT_BYTES)), 1)
    sets = count_operand_sets(total)
    sources = make_normal_array((sets, blocks * reads * STREAM_SEGMENT_BYTES // 4), np.float32, stream=stream)
    targets = empty((sets, blocks * writes * STREAM_SEGMENT_BYTES), U8, stream=stream)
    operand_sets = [{"source": sources[index], "target": targets[index]} for index in range(sets)]
    calls = [
        functools.partial(dispatch_op, plan_streaming, stream, each, reads, writes, blocks) for each in operand_sets
    ]
    return time_us(calls, stream=stream)


def plan_streaming(_: PlanBuilder, reads: int, writes: int, blocks: int) -> list[Launch]:
    parameters = build_parameters("stream_bytes", source=Pointer("source"), target=Pointer("target"))
    return [Launch(make_streaming_variant(reads, writes), (blocks,), (STREAM_THREADS,), (parameters,))]


def make_streaming_variant(reads: int, writes: int) -> Variant:
    return Variant.from_defines("stream_bytes", READS=reads, WRITES=writes, THREADS=STREAM_THREADS)


@functools.cache
def _get_normal_sample(dtype: np.dtype[np.generic]) -> np.ndarray[tuple[int, ...], np.dtype[np.generic]]:
    return np.random.default_rng(0).standard_normal(RANDOM_ELEMENTS, np.float32).astype(dtype)
