"""Helpers for the example pipelines."""

import sys
import time
from collections.abc import Callable

import numpy as np
from cuda.core import Stream
from numpy.typing import ArrayLike

import cudrv

TIMED_STEPS = 200


def create_stream() -> Stream:
    """Creates a stream on the Hopper GPU, or exits with the reason that there is none."""
    try:
        device = cudrv.require_gpu()
    except cudrv.GpuUnavailableError as error:
        sys.exit(str(error))
    device.set_current()
    return device.create_stream()


def check_result(is_correct: bool, description: str) -> None:
    """Prints the outcome of a comparison with the reference, and exits if it failed."""
    if not is_correct:
        sys.exit(f"{description}: DIFFERS from the reference")
    print(f"{description}: matches the reference")


def compute_relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The largest error of a row, as a fraction of that row's norm. NaN if either array holds one."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    norms = np.maximum(np.linalg.norm(expected, axis=-1), np.finfo(np.float64).tiny)
    return float(np.max(np.linalg.norm(actual - expected, axis=-1) / norms))


def print_times(step: Callable[[], object], graph: cudrv.Graph, stream: Stream) -> None:
    """Prints the wall time per step, which includes host overhead, for eager calls and for graph replays."""
    for name, run in (("eager", step), ("replay", lambda: graph.replay(stream=stream))):
        run()
        cudrv.synchronize(stream)
        start = time.perf_counter()
        for _ in range(TIMED_STEPS):
            run()
        cudrv.synchronize(stream)
        print(f"{name}: {(time.perf_counter() - start) / TIMED_STEPS * 1e6:.1f} us per step")
