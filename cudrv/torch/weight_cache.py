"""Keeps the FP8 copy of a parameter for as long as the parameter is unchanged.

No one signal shows every write, so there are four:

- The version counter. It misses `parameter.data`, inference tensors, collectives and fused optimizers.
- The storage's copy-on-write flag. PyTorch clears it whenever it hands out a mutable pointer, through any alias. No
  clone is kept, so that copies nothing. CUDA's foreach and fused kernels write through a const pointer, and miss it.
- A hook after each optimizer step.
- A CUDA graph's replay runs no host code, so a parameter that a graph may update is never cached again.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from cudrv.ops.fp8.tensor import GroupQuantized
from cudrv.runtime.pytorch import exclude_from_tracing, get_current_stream_handle
from cudrv.torch.fp8 import group_quantize
from cudrv.torch.library import is_tracing, needs_gradient

_PLAIN_TYPES = Tensor, torch.nn.Parameter


@dataclasses.dataclass(eq=False)
class _StorageState:
    """Shared by all caches of the storage, since each of them sets the copy-on-write flag again."""

    write_count: int = 0
    is_updated_by_graph: bool = False


_storage_states = weakref.WeakKeyDictionary[Any, _StorageState]()


class WeightCache:
    """The FP8 copy of one parameter. A copy or a pickle of the cache is empty."""

    def __init__(self) -> None:
        self._entry: tuple[Hashable, GroupQuantized] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def clear(self) -> None:
        self._entry = None

    def get_quantized(self, weight: Tensor, needs_columnwise: bool) -> GroupQuantized:
        """Never overwrites an earlier result, which a pending backward pass may read."""
        if is_tracing() or type(weight) not in _PLAIN_TYPES:
            return _quantize_weight(weight, needs_columnwise)
        state = _get_storage_state(weight)
        is_capturing = _is_capturing(weight)
        state.is_updated_by_graph |= is_capturing and needs_gradient(weight)
        if is_capturing or state.is_updated_by_graph:
            self.clear()
            return _quantize_weight(weight, needs_columnwise)

        state.write_count += not torch._C._is_cow_tensor(weight)
        key = _make_key(weight, state)
        entry = self._entry
        if entry is None or entry[0] != key or (needs_columnwise and entry[1].columnwise is None):
            # The stale copy is freed before the new one is allocated.
            entry = self._entry = None
            entry = self._entry = key, _quantize_weight(weight, needs_columnwise)
            # It fails for memory that another library owns, which is then quantized on each call.
            with contextlib.suppress(RuntimeError):
                torch._lazy_clone(weight.detach())
        return entry[1]


def _quantize_weight(weight: Tensor, columnwise: bool) -> GroupQuantized:
    return group_quantize(weight.detach(), block="2d", columnwise=columnwise)


def _make_key(weight: Tensor, state: _StorageState) -> Hashable:
    """It has the stream because nothing orders the quantization before another stream's work."""
    version = None if weight.is_inference() else weight._version
    stream_handle = get_current_stream_handle(weight.get_device()) if weight.is_cuda else None
    view = weight.dtype, weight.shape, weight.stride(), weight.storage_offset()
    return state, state.write_count, version, view, stream_handle


def _is_capturing(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _get_storage_state(tensor: Tensor) -> _StorageState:
    storage = tensor.untyped_storage()
    if (state := _storage_states.get(storage)) is None:
        _register_step_hook()
        state = _storage_states[storage] = _StorageState()
    return state


@functools.cache
def _register_step_hook() -> None:
    """On first use, so that a program without a cache pays nothing."""
    register_optimizer_step_post_hook(_record_optimizer_step)


@exclude_from_tracing
def _record_optimizer_step(optimizer: torch.optim.Optimizer, arguments: Any, keywords: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            has_storage = type(parameter) in _PLAIN_TYPES and parameter.layout is torch.strided
            if has_storage and (state := _storage_states.get(parameter.untyped_storage())) is not None:
                state.write_count += 1
                state.is_updated_by_graph |= _is_capturing(parameter)
