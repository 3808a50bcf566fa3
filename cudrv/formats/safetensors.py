"""Reads and writes a model directory's safetensors shards. The `safetensors` package is imported on first use."""

import contextlib
import fnmatch
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import BF16, E4M3, E5M2, DType

SINGLE_SHARD_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    "BF16": BF16,
    "C64": np.dtype(np.complex64),
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    **{f"F{8 * itemsize}": np.dtype(f"f{itemsize}") for itemsize in (2, 4, 8)},
    **{f"{kind.upper()}{8 * itemsize}": np.dtype(f"{kind}{itemsize}") for kind in "iu" for itemsize in (1, 2, 4, 8)},
}

type Tensors = dict[str, NDArray[Any]]


class TensorHeader(NamedTuple):
    """A tensor without its data."""

    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_checkpoint(directory: str | os.PathLike[str], pattern: str = "*") -> dict[str, NDArray[Any]]:
    """Reads tensors of a safetensors checkpoint into NumPy arrays, FP8 and bfloat16 included. Needs no GPU.

    Args:
        directory: It holds model.safetensors, or model.safetensors.index.json and its shards.
        pattern: The names to read, with * and ? as in a shell. Only the shards that hold a match are loaded.

    Returns:
        The arrays, by tensor name.

    Raises:
        ImportError: The `safetensors` package is not installed.
        OSError: A file is missing or cannot be read.
        ValueError: A file is truncated or invalid, or no name matches `pattern`.
    """
    from safetensors import deserialize

    tensors: dict[str, NDArray[Any]] = {}
    for path, headers in read_headers(Path(directory)).items():
        names = {name for name in headers if fnmatch.fnmatchcase(name, pattern)}
        if names:
            # `safe_open` cannot give FP8 tensors to NumPy.
            entries = deserialize(path.read_bytes())
            tensors |= {name: _view_data(entry["data"], headers[name]) for name, entry in entries if name in names}
            del entries
    if not tensors:
        raise ValueError(f"pattern is {pattern!r}, which matches no tensor name in {directory}")
    return dict(sorted(tensors.items()))


def read_headers(directory: Path) -> dict[Path, dict[str, TensorHeader]]:
    """Each shard's tensors by name. Checks that the shards are complete, and agree with the index."""
    weight_map = {}
    # transformers also prefers the single file.
    if os.path.lexists(directory / SINGLE_SHARD_NAME):
        shard_names = [SINGLE_SHARD_NAME]
    elif os.path.lexists(directory / INDEX_NAME):
        weight_map = _read_weight_map(directory / INDEX_NAME)
        shard_names = sorted(set(weight_map.values()))
    else:
        raise FileNotFoundError(f"{directory} is not a directory with {SINGLE_SHARD_NAME} or {INDEX_NAME}")
    missing_names = [name for name in shard_names if not (directory / name).is_file()]
    if missing_names:
        raise FileNotFoundError(f"{directory} lacks these shards: {', '.join(missing_names)}")

    shards = {directory / name: _read_shard_headers(directory / name) for name in shard_names}
    actual_map: dict[str, str] = {}
    for path, headers in shards.items():
        for name in headers:
            if actual_map.setdefault(name, path.name) != path.name:
                raise ValueError(f"the tensor {name!r} is in both {directory / actual_map[name]} and {path.name}")
    for name, shard_name in weight_map.items():
        if actual_map.get(name) != shard_name:
            raise ValueError(f"{directory / INDEX_NAME} lists {name!r} in {shard_name}, which has no such tensor")
    return shards


def iterate_tensors(path: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    """Reads a shard that has no FP8 tensor, one tensor at a time."""
    with _open_shard(path) as shard:
        for name in shard.offset_keys():
            yield name, shard.get_tensor(name)


def write_shard(path: Path, tensors: Tensors) -> None:
    """The arrays must be contiguous."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from error
    # The library creates it with mode 0600, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_index(directory: Path, weight_map: Mapping[str, str], total_bytes: int) -> None:
    """Writes nothing for a checkpoint that is one model.safetensors."""
    if set(weight_map.values()) != {SINGLE_SHARD_NAME}:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": dict(sorted(weight_map.items()))}
        write_json_object(directory / INDEX_NAME, index)


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}; it must hold a JSON object")
    return value


def write_json_object(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _read_weight_map(path: Path) -> dict[str, str]:
    weight_map = read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{path} has no 'weight_map' object that maps tensor names to shard names")
    for name, shard_name in weight_map.items():
        # The name is also joined to an output directory, which it must not escape.
        is_file_name = isinstance(shard_name, str) and shard_name.isprintable() and Path(shard_name).name == shard_name
        if not is_file_name or not shard_name.endswith(".safetensors"):
            raise ValueError(
                f"{path} lists {name!r} in {shard_name!r}; a shard name must end in .safetensors, and have no directory"
            )
    return weight_map


@contextlib.contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        # With a memory map, a read error would be a SIGBUS, which runs no cleanup.
        with safe_open(path, "numpy", backend="pread") as shard:
            yield shard
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error


def _read_shard_headers(path: Path) -> dict[str, TensorHeader]:
    headers = {}
    with _open_shard(path) as shard:
        for name in shard.offset_keys():
            tensor = shard.get_slice(name)
            if tensor.get_dtype() not in DTYPES:
                raise ValueError(f"{name!r} in {path} has type {tensor.get_dtype()}, which is not supported")
            headers[name] = TensorHeader(tuple(tensor.get_shape()), DTYPES[tensor.get_dtype()])
    return headers


def _view_data(data: bytearray, header: TensorHeader) -> NDArray[Any]:
    return np.frombuffer(data, header.dtype).reshape(header.shape)
