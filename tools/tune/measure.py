"""Times every candidate kernel config of a set of problems on the GPU."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from cuda.core import Stream

from cudrv import timing
from cudrv.core.plan import DeviceProperties
from cudrv.runtime.compiler import get_cubin
from tools.tune.adapter import AnyAdapter
from tools.tune.timings import Measurement

MAX_DRAWS = 20_000


def draw_problems(adapter: AnyAdapter, problem_count: int, seed: int, pattern: str = "") -> list[Any]:
    """The first `problem_count` distinct problems of the seed whose comma-separated fields match `pattern`."""
    rng = np.random.default_rng(seed)
    problems: dict[Any, None] = {}
    for _ in range(MAX_DRAWS):
        if len(problems) >= problem_count:
            break
        problem = adapter.draw_problem(rng)
        if re.search(pattern, format_problem(problem)):
            problems[problem] = None
    return list(problems)


def format_problem(problem: Any) -> str:
    return ",".join(map(str, problem))


def compile_variants(adapter: AnyAdapter, problems: Sequence[Any], properties: DeviceProperties) -> int:
    """Fills the disk cache in parallel with every variant that the problems need, and returns their count."""
    variants = {
        adapter.get_variant(problem, candidate)
        for problem in problems
        for candidate in adapter.list_candidates(problem, properties).values()
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return len(list(pool.map(get_cubin, variants)))


def measure_problems(
    adapter: AnyAdapter, problems: Sequence[Any], properties: DeviceProperties, stream: Stream, deadline: float
) -> Iterator[Measurement]:
    """Stops after the first problem that ends past `deadline`, a value of `time.monotonic`."""
    for problem in problems:
        make_calls = adapter.prepare_calls(problem, stream)
        times_us = {}
        for label, candidate in adapter.list_candidates(problem, properties).items():
            calls = make_calls(candidate)
            calls[0]()  # loads the kernel before the capture
            times_us[label] = timing.time_us(calls, stream=stream)
        print(
            f"{format_problem(problem)}: {len(times_us)} configs, fastest {min(times_us.values()):.2f} us", flush=True
        )
        yield Measurement(problem, properties, times_us)
        if time.monotonic() > deadline:
            return
