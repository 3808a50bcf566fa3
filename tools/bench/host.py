"""What a call costs the host. A round of calls is too short to fill the driver's queue, so the GPU never limits it."""

import functools
import itertools
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from cuda.core import Stream

import cudrv
from cudrv import timing
from cudrv.core.dtypes import BF16, I32
from tools.bench.common import BenchmarkContext, Row

CALLS_PER_ROUND = 100
ROUND_COUNT = 15
FIXED_TOKEN_COUNT = 8
MAX_TOKEN_COUNT = 4096
WARM_UP_STEP = 5
OP_NAMES = (
    "group_quantize",
    "group_dequantize",
    "route",
    "linear",
    "project_heads",
    "dequantize_rows",
    "repeat_kv",
    "repeat_kv_backward",
    "embed",
    "embed_backward",
    "copy_array",
)
TIME_IMPORT = """
import time, numpy, numpy.typing, ml_dtypes, cuda.core, cuda.core.utils, cuda.bindings.driver, cuda.bindings.nvrtc
start = time.perf_counter()
import cudrv
print(1e6 * (time.perf_counter() - start))
"""

type Call = Callable[[], object]


class CallFactory:
    """Makes calls of each op on contiguous operands of any token count."""

    def __init__(self, module: Any, convert: Callable[[cudrv.DeviceArray], Any], stream: Stream) -> None:
        self._module = module
        self._keywords = {"stream": stream} if module is cudrv else {}
        self._values = convert(timing.make_normal_array(MAX_TOKEN_COUNT * 512, BF16, stream=stream))
        self._indices = convert(cudrv.zeros(MAX_TOKEN_COUNT * 2, I32, stream=stream))
        self._wte, self._wpe = (
            convert(timing.make_normal_array((row_count, 64), BF16, stream=stream))
            for row_count in (100, MAX_TOKEN_COUNT)
        )
        self._weight = module.QuantizedWeight.from_float(np.ones((256, 256)), "q8_0", **self._keywords)
        self._convert = convert

    def make_call(self, op: str, token_count: int, **keywords: Any) -> Call:
        return functools.partial(
            getattr(self._module, op), *self._make_arguments(op, token_count), **keywords, **self._keywords
        )

    def make_call_with_out(self, op: str) -> Call:
        result = self.make_call(op, FIXED_TOKEN_COUNT)()
        if result is None:
            return self.make_call(op, FIXED_TOKEN_COUNT)
        out = self._convert(result) if isinstance(result, cudrv.DeviceArray) else result
        return self.make_call(op, FIXED_TOKEN_COUNT, out=out)

    def _make_arguments(self, op: str, count: int) -> tuple[Any, ...]:
        def get_values(*shape: int) -> Any:
            return self._values[: int(np.prod(shape))].reshape(shape)

        ids = self._indices[:count].reshape(1, count)
        match op:
            case "group_quantize":
                return get_values(count, 256), self._indices[:2]
            case "group_dequantize":
                return (self.make_call("group_quantize", count)(),)
            case "route":
                return self._indices[: 2 * count].reshape(count, 2), 8
            case "linear":
                return get_values(count, 256), self._weight
            case "project_heads":
                return get_values(4, count, 64), self._weight
            case "dequantize_rows":
                return self._weight, self._indices[:count]
            case "repeat_kv":
                return get_values(1, 2, count, 64), 8
            case "repeat_kv_backward":
                return get_values(1, 8, count, 64), 2
            case "copy_array":
                return (get_values(count, 256),)
            case "embed":
                return ids, self._wte, self._wpe
            case _:
                return get_values(1, count, 64), ids, self._wte, self._wpe


def run_host_suite(context: BenchmarkContext) -> Iterator[Row]:
    stream = context.stream
    factories = {"DeviceArray": CallFactory(cudrv, lambda array: array, stream)}
    peers: dict[bool, dict[str, Iterable[Call]]] = {False: {}, True: {}}
    if context.has_peer("torch"):
        import torch

        import cudrv.torch as torch_ops

        def to_tensor(array: cudrv.DeviceArray) -> Any:
            return torch.from_dlpack(array).clone()

        torch.cuda.set_stream(torch.cuda.ExternalStream(int(stream.handle)))
        a, b, out = torch.ones(3, 1024, device="cuda")
        peers[False]["torch_add_us"] = itertools.repeat(functools.partial(torch.add, a, b, out=out))
        peers[True]["torch_add_us"] = itertools.repeat(functools.partial(torch.add, a, b))
        factories["torch.Tensor"] = CallFactory(cudrv, to_tensor, stream)
        factories["cudrv.torch"] = CallFactory(torch_ops, to_tensor, stream)

    for (interface, factory), mode, op in itertools.product(factories.items(), ("out", "same", "new"), OP_NAMES):
        if context.is_selected((op, interface, mode)) and (interface, mode) != ("cudrv.torch", "out"):
            times = _measure_us({"us": _make_calls(factory, op, mode, stream), **peers[mode != "out"]}, stream)
            yield {"op": f"{interface} {mode}", "function": op, **times}
    if context.is_selected(["replay"]):
        yield _measure_replay(factories["DeviceArray"].make_call_with_out("repeat_kv"), stream)
    if context.is_selected(["import"]):
        yield {"op": "import", "us": min(_measure_import_us() for _ in range(3))}


def _make_calls(factory: CallFactory, op: str, mode: str, stream: Stream) -> Iterable[Call]:
    """`mode` is "out", "same" for allocated results, or "new" for a token count that no earlier call had."""
    if mode == "out":
        return itertools.repeat(factory.make_call_with_out(op))
    if mode == "same":
        return itertools.repeat(factory.make_call(op, FIXED_TOKEN_COUNT))
    # These counts compile the kernels and plan the size classes.
    for count in range(1, MAX_TOKEN_COUNT + 1, WARM_UP_STEP):
        factory.make_call(op, count)()
    cudrv.synchronize(stream)
    unseen_counts = [count for count in range(1, MAX_TOKEN_COUNT + 1) if count % WARM_UP_STEP != 1]
    counts = np.random.default_rng(0).permutation(unseen_counts)[: ROUND_COUNT * CALLS_PER_ROUND]
    return (factory.make_call(op, count) for count in counts.tolist())


def _measure_replay(call: Call, stream: Stream) -> Row:
    with cudrv.capture(stream) as graph:
        call()
    builder = stream.create_graph_builder().begin_building()
    call()
    plain_graph = builder.end_building().complete()
    launch = functools.partial(driver.cuGraphLaunch, plain_graph.handle, stream.handle)
    replay = functools.partial(graph.replay, stream=stream)
    calls = {"us": itertools.repeat(replay), "driver_us": itertools.repeat(launch)}
    return {"op": "replay", **_measure_us(calls, stream)}


def _measure_import_us() -> float:
    with_bytecode = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # as pip installs it
    root = Path(cudrv.__file__).parent.parent
    return float(subprocess.check_output([sys.executable, "-c", TIME_IMPORT], cwd=root, env=with_bytecode))


def _measure_us(calls_by_name: Mapping[str, Iterable[Call]], stream: Stream) -> Row:
    """The median round of each list of calls. They alternate, so that a busy moment of the host affects all alike."""
    iterators = {name: iter(calls) for name, calls in calls_by_name.items()}
    durations = defaultdict(list)
    for _, (name, calls) in itertools.product(range(ROUND_COUNT), iterators.items()):
        round_calls = list(itertools.islice(calls, CALLS_PER_ROUND))
        cudrv.synchronize(stream)
        start = time.perf_counter()
        for call in round_calls:
            call()
        durations[name].append(time.perf_counter() - start)
    return {name: float(np.median(seconds)) / CALLS_PER_ROUND * 1e6 for name, seconds in durations.items()}


SUITES = {"host": run_host_suite}
