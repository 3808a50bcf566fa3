"""The key of a call whose operands need no ordering or retaining. Repeating such a call costs one lookup."""

from collections.abc import Mapping
from typing import Any

from cudrv.core.plan_builder import Planner
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.foreign import has_dense_data, make_tensor_signature
from cudrv.runtime.pytorch import get_current_stream_handle, is_tensor
from cudrv.runtime.signature import ArraySignature
from cudrv.runtime.streams import LEGACY_STREAM, StreamState

# The planner, the options, and each given operand's name, description and address. A DeviceArray's description is its
# signature, and a tensor's is its shape, strides and type.
type CallKey = tuple[Any, ...]

MAX_CHECKED_TENSORS = 256

_tensor_types: set[type] = set()
# Weights and tables recur in calls whose other operands change.
_checked_tensors: dict[tuple[Any, ...], ArraySignature] = {}


def make_cache_key(
    planner: Planner, stream: StreamState, operands: Mapping[str, Any], options: tuple[Any, ...]
) -> CallKey | None:
    """None unless each operand is an array that the stream has used, or a tensor on PyTorch's current stream."""
    key_parts: list[object] = [planner, options]
    timeline = stream.timeline
    is_torch_stream = False
    for name, value in operands.items():
        if value is None:
            continue
        if type(value) is DeviceArray:
            if timeline not in value.owner.timelines:
                return None
            key_parts += name, value.signature, value.ptr
        elif type(value) in _tensor_types or _is_plain_tensor(value):
            if not is_torch_stream:
                torch_handle = get_current_stream_handle(stream.context.device_id) or LEGACY_STREAM
                is_torch_stream = torch_handle == stream.handle
            if not is_torch_stream or value.is_neg():
                return None
            key_parts += name, (value.shape, value.stride(), value.dtype), value.data_ptr()
        else:
            return None
    return tuple(key_parts)


def describe_operands(
    key: CallKey, operands: Mapping[str, Any], device_id: int
) -> tuple[dict[str, ArraySignature], list[int]] | None:
    """The signatures and addresses of a key's operands, or None if one of its tensors is invalid."""
    signatures = {}
    addresses = []
    parts = iter(key[2:])
    for name, description, address in zip(parts, parts, parts, strict=False):
        signature = description
        if type(description) is tuple:
            tensor_key = description, address, device_id
            signature = _checked_tensors.get(tensor_key)
            if signature is None:
                if not has_dense_data(operands[name], address, device_id):
                    return None
                if len(_checked_tensors) >= MAX_CHECKED_TENSORS:
                    _checked_tensors.clear()
                shape, strides, dtype = description
                signature = _checked_tensors[tensor_key] = make_tensor_signature(name, shape, strides, dtype, address)
        signatures[name] = signature
        addresses.append(address)
    return signatures, addresses


def _is_plain_tensor(value: object) -> bool:
    """A subclass may not mean what its storage holds."""
    is_plain = is_tensor(value) and type(value).__module__ in ("torch", "torch.nn.parameter")
    if is_plain:
        _tensor_types.add(type(value))
    return is_plain
