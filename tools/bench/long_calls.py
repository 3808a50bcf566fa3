"""The method of cudrv.timing, adapted to calls that are long enough to make the GPU lower its clock."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from cuda.core import EventOptions, Stream

import cudrv
from cudrv import timing

# A graph of longer calls holds about LONG_GRAPH_US of them, and not timing.MIN_CALLS.
LONG_CALL_US = 2000
LONG_GRAPH_US = 20_000
# Shorter replays run back to back, since the launch latency after an idle period would distort them.
LONG_REPLAY_US = 4000
IDLE_SECONDS_PER_REPLAY_US = 2e-6

type Call = Callable[[], object]


def time_us(calls: Sequence[Call], stream: Stream) -> float:
    """Microseconds per call, in a graph that cycles through `calls`."""
    cycle = repeat_calls(calls, stream)
    with cudrv.capture(stream) as graph:
        for call in cycle:
            call()
    return time_replay_us(lambda: graph.replay(stream=stream), stream) / len(cycle)


def repeat_calls(calls: Sequence[Call], stream: Stream) -> list[Call]:
    """The calls of one graph. Runs the first call to estimate their duration."""
    calls[0]()
    call_us = _time_once_us(calls[0], stream)
    if call_us < LONG_CALL_US:
        return timing.repeat_calls(calls)
    return list(calls) * math.ceil(LONG_GRAPH_US / call_us / len(calls))


def time_replay_us(replay: Call, stream: Stream) -> float:
    """The median time of `replay`, with an idle period before each long one."""
    replay_us = _time_once_us(replay, stream)
    if replay_us < LONG_REPLAY_US:
        return timing.time_replay_us(replay, stream=stream)
    times = []
    for _ in range(timing.REPLAYS):
        time.sleep(replay_us * IDLE_SECONDS_PER_REPLAY_US)
        replay_us = _time_once_us(replay, stream)
        times.append(replay_us)
    return statistics.median(times)


def _time_once_us(call: Call, stream: Stream) -> float:
    options = EventOptions(timing_enabled=True)
    start = stream.record(options=options)
    call()
    end = stream.record(options=options)
    cudrv.synchronize(stream)
    return 1e3 * float(end - start)
