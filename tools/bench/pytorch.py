"""Times PyTorch code by the method of cudrv.timing. Import it lazily: PyTorch may not be installed."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from cuda.core import Stream

import cudrv
from cudrv import timing
from tools.bench import long_calls

# Past its limit of shapes for one function, torch.compile would silently run eagerly.
torch.compiler.config.recompile_limit = 1000

_faster_forms: dict[Hashable, Callable[..., Any]] = {}


def time_us(
    function: Callable[..., object], operand_sets: Sequence[Sequence[Any]], stream: Stream, has_long_calls: bool = False
) -> float:
    """`function` is called on each set in turn, with DeviceArrays as tensors."""
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream.handle))):
        calls: list[long_calls.Call] = [
            functools.partial(function, *map(_to_tensor, operands)) for operands in operand_sets
        ]
        calls = long_calls.repeat_calls(calls, stream) if has_long_calls else timing.repeat_calls(calls)
        calls[0]()
        graph = torch.cuda.CUDAGraph()
        results = {}
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            for index, call in enumerate(calls):
                # Each set keeps its result, or PyTorch would write them all to one block that stays in L2.
                results[index % len(operand_sets)] = call()
        time_replay_us = long_calls.time_replay_us if has_long_calls else timing.time_replay_us
        return time_replay_us(graph.replay, stream=stream) / len(calls)


def select_faster_form(
    function: Callable[..., Any], operand_sets: Sequence[Sequence[Any]], stream: Stream, key: Hashable
) -> Callable[..., Any]:
    """`function` eager or compiled, whichever is faster on these operands. Cases with one key share the choice."""
    if key not in _faster_forms:
        forms = function, torch.compile(function, dynamic=False)
        _faster_forms[key] = min(forms, key=lambda form: time_us(form, operand_sets, stream))
    return _faster_forms[key]


def _to_tensor(operand: Any) -> Any:
    return torch.from_dlpack(operand) if isinstance(operand, cudrv.DeviceArray) else operand
