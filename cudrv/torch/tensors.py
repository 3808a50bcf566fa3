"""Conversions between PyTorch's types, tensors and streams and cudrv's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import FLOAT_TYPES, FP8_TYPES, DType, DTypeLike, to_numpy_dtype
from cudrv.core.validation import to_dtype
from cudrv.runtime.dispatch import TensorStream
from cudrv.runtime.pytorch import get_current_stream_handle

# A table, since Dynamo cannot trace `to_numpy_dtype`.
NUMPY_DTYPES = {getattr(torch, dtype.name): dtype for dtype in (*FLOAT_TYPES, *FP8_TYPES)}


@functools.cache
def get_torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def to_torch_dtype(dtype: DTypeLike, allowed: Sequence[DType]) -> torch.dtype:
    """A `torch.dtype` is left for the op to check."""
    return dtype if isinstance(dtype, torch.dtype) else get_torch_dtype(to_dtype("dtype", dtype, allowed))


def is_operand(value: object, like: Tensor) -> bool:
    """Whether an argument that may be host integers or a device tensor is the latter."""
    return isinstance(value, Tensor) and value.is_cuda == like.is_cuda


def to_host_values(value: object) -> Any:
    """A CPU tensor or a NumPy array as Python integers. The op's schema checks them."""
    return value.tolist() if hasattr(value, "tolist") else value


def make_spec(tensor: Tensor) -> ArraySpec:
    """For the families' spec functions. The sizes of a fake tensor may be symbolic."""
    return ArraySpec(tuple(tensor.shape), to_numpy_dtype(tensor.dtype), tensor.stride())


def make_optional_spec(tensor: Tensor | None) -> ArraySpec | None:
    return None if tensor is None else make_spec(tensor)


def make_fake_result(like: Tensor, spec: ArraySpec) -> Tensor:
    return like.new_empty(spec.shape, dtype=get_torch_dtype(spec.dtype))


def get_current_stream(device_index: int) -> TensorStream:
    return _get_tensor_stream(get_current_stream_handle(device_index), device_index)


def make_allocator(device: torch.device) -> Callable[[ArraySpec], Tensor]:
    def allocate_tensor(spec: ArraySpec) -> Tensor:
        # PyTorch parses `size` faster as a keyword.
        return torch.empty(size=spec.shape, dtype=get_torch_dtype(spec.dtype), device=device)

    return allocate_tensor


@functools.lru_cache(maxsize=256)
def _get_tensor_stream(handle: int, device_index: int) -> TensorStream:
    return TensorStream(handle, device_index, make_allocator(torch.device("cuda", device_index)))
