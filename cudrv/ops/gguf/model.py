"""Loads a whole .gguf model onto the device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from cudrv.core.dtypes import U8
from cudrv.formats.gguf import GgufFile, GgufTensor, read_model
from cudrv.ops.common.rounding import HostArray
from cudrv.ops.gguf import reference
from cudrv.ops.gguf.block_decoding import FLOAT_DTYPES, dequantize_blocks
from cudrv.ops.gguf.packing import check_can_wait, pack_host_weights
from cudrv.ops.gguf.spec import COLUMN_MULTIPLE
from cudrv.ops.gguf.weight import QuantizedWeight
from cudrv.ops.gguf.weight_formats import FORMATS
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.creation import to_device
from cudrv.runtime.protocols import StreamLike
from cudrv.runtime.pytorch import exclude_from_tracing


class GgufModel(Mapping[str, QuantizedWeight | DeviceArray]):
    """A model's tensors on the device, as a read-only mapping by name, in the files' order. `load_gguf` makes one.

    Attributes:
        metadata: The key-value pairs of the file or its first shard, as Python numbers, strings and lists.
    """

    def __init__(self, tensors: dict[str, QuantizedWeight | DeviceArray], metadata: dict[str, Any]) -> None:
        self._tensors = tensors
        self.metadata = metadata

    def __getitem__(self, name: str) -> QuantizedWeight | DeviceArray:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"GgufModel(tensor_count={len(self)}, nbytes={sum(tensor.nbytes for tensor in self.values())})"


@exclude_from_tracing
def load_gguf(file: GgufFile, *, progress: bool | None = None, stream: StreamLike) -> GgufModel:
    """Loads every tensor of a .gguf model, and its metadata. All tensors are validated before the first is copied.

    A 2-D or 3-D tensor becomes a QuantizedWeight, unless it holds floats in rows that are not a multiple of 8. Every
    other tensor becomes a DeviceArray: of its own type if that is a float type, and otherwise of float32.

    Args:
        file: The path of the model or of any of its shards, or a `gguf.GGUFReader`, which is not parsed again.
        progress: Whether to show a progress bar on stderr. By default it is shown if stderr is a terminal.
        stream: The stream that copies and repacks the tensors. It is synchronized once, and must not be capturing.

    Returns:
        The tensors by name, with the metadata.

    Raises:
        FileNotFoundError: The file or a shard is missing.
        ImportError: The `gguf` extra is not installed.
        MemoryError: The model does not fit on the GPU.
        ValueError: A file is invalid or big-endian, or a tensor has an unsupported type or shape.
    """
    tensors, metadata = read_model(file, FORMATS)
    weights = {
        name: reference.make_tensor_weight(name, tensor) for name, tensor in tensors.items() if _is_weight(tensor)
    }
    arrays = {name: _to_float_array(tensor) for name, tensor in tensors.items() if name not in weights}
    check_can_wait(stream)

    from tqdm import tqdm

    total_bytes = sum(tensor.data.nbytes for tensor in tensors.values())
    is_hidden = None if progress is None else not progress
    loaded: dict[str, QuantizedWeight | DeviceArray] = {}
    with tqdm(total=total_bytes, unit="B", unit_scale=True, disable=is_hidden) as progress_bar:
        for name, array in arrays.items():
            loaded[name] = to_device(array, stream=stream)
            progress_bar.update(tensors[name].data.nbytes)
        packed_weights = pack_host_weights(list(weights.values()), stream, progress_bar.update)
    for name, fields in zip(weights, packed_weights, strict=True):
        loaded[name] = QuantizedWeight(*fields)
    return GgufModel({name: loaded[name] for name in tensors}, metadata)


def _is_weight(tensor: GgufTensor) -> bool:
    return len(tensor.shape) in (2, 3) and tensor.shape[-1] > 0 and tensor.shape[-1] % COLUMN_MULTIPLE == 0


def _to_float_array(tensor: GgufTensor) -> HostArray:
    raw = tensor.data.reshape(-1).view(U8)
    if tensor.quant in FLOAT_DTYPES:
        return raw.view(FLOAT_DTYPES[tensor.quant]).reshape(tensor.shape)
    blocks = raw.reshape(-1, FORMATS[tensor.quant].block_bytes)
    return dequantize_blocks(blocks, tensor.quant).reshape(tensor.shape)
