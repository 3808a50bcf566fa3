"""Reads .gguf models, which may be split into shards. The optional `gguf` package is imported on first use."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudrv.core.array_spec import Shape

if TYPE_CHECKING:
    from gguf import GGUFReader, ReaderTensor

type GgufFile = str | os.PathLike[str] | GGUFReader

MAX_LISTED_TENSORS = 5


class GgufTensor(NamedTuple):
    """`data` is the file's bytes, memory-mapped. `quant` is the type's lower-case name. `shape` is in NumPy's order."""

    data: NDArray[np.generic]
    quant: str
    shape: Shape


class _Shard(NamedTuple):
    """One parsed file. A model that is not split is shard 0 of 1."""

    path: Path
    reader: GGUFReader
    shard_index: int
    shard_count: int


def read_tensor(file: GgufFile, name: str, supported_quants: Collection[str]) -> GgufTensor:
    """Finds a tensor, without copying its data. Other shards are parsed only if `file` does not hold it.

    Args:
        file: The path or the `gguf.GGUFReader` of a model, or of any of its shards.
        name: The tensor's name.
        supported_quants: The lower-case names of the types that the caller accepts, such as "q8_0".

    Returns:
        The tensor's raw blocks, type and shape.

    Raises:
        ImportError: `file` is a path and the `gguf` package is not installed.
        OSError: A file cannot be opened.
        ValueError: A file is invalid or big-endian, or the tensor is missing or has an unsupported type.
    """
    supported_names = []
    for shard in _iterate_shards(file):
        for tensor in shard.reader.tensors:
            if tensor.name == name:
                return _convert_tensor(tensor, supported_quants)
            if tensor.tensor_type.name.lower() in supported_quants:
                supported_names.append(tensor.name)
    raise ValueError(f"the model has no tensor {name!r}; its supported tensors are: {_format_names(supported_names)}")


def read_model(file: GgufFile, supported_quants: Collection[str]) -> tuple[dict[str, GgufTensor], dict[str, Any]]:
    """Parses each shard once, and returns the tensors by name and the metadata. See `read_tensor`."""
    shards = sorted(_iterate_shards(file), key=lambda shard: shard.shard_index)
    tensors = {}
    for shard in shards:
        for tensor in shard.reader.tensors:
            if tensor.name in tensors:
                raise ValueError(f"{str(shard.path)!r} holds {tensor.name!r}, which an earlier shard holds too")
            tensors[tensor.name] = _convert_tensor(tensor, supported_quants)
    metadata = _read_metadata(shards[0])
    # A file that was merged from shards keeps their keys, with a split.count of 0.
    expected_count = metadata.get("split.tensors.count", len(tensors))
    if len(shards) > 1 and len(tensors) != expected_count:
        raise ValueError(
            f"the shards of {str(shards[0].path)!r} hold {len(tensors)} tensors; "
            f"split.tensors.count is {expected_count}"
        )
    return tensors, metadata


def _iterate_shards(file: GgufFile) -> Iterator[_Shard]:
    """Yields the given shard first."""
    given = _open_shard(file)
    yield given
    for index, path in _find_other_shards(given).items():
        shard = _open_shard(path)
        if (shard.shard_index, shard.shard_count) != (index, given.shard_count):
            raise ValueError(
                f"{str(path)!r} is shard {shard.shard_index + 1} of {shard.shard_count} by its metadata; "
                f"it must be shard {index + 1} of {given.shard_count}"
            )
        yield shard


def _find_other_shards(shard: _Shard) -> dict[int, Path]:
    if shard.shard_count == 1:
        return {}
    suffixes = [f"-{number:05}-of-{shard.shard_count:05}.gguf" for number in range(1, shard.shard_count + 1)]
    own_suffix = suffixes[shard.shard_index]
    if not shard.path.name.endswith(own_suffix):
        raise ValueError(
            f"{str(shard.path)!r} is shard {shard.shard_index + 1} of {shard.shard_count} by its metadata; "
            f"its name must end with {own_suffix!r}, so that the other shards can be found"
        )
    stem = shard.path.name.removesuffix(own_suffix)
    paths = {index: shard.path.with_name(stem + suffix) for index, suffix in enumerate(suffixes)}
    del paths[shard.shard_index]
    if missing_names := [path.name for path in paths.values() if not path.exists()]:
        raise FileNotFoundError(
            f"{str(shard.path)!r} is one of {shard.shard_count} shards; "
            f"these are missing: {_format_names(missing_names)}"
        )
    return paths


def _open_shard(file: GgufFile) -> _Shard:
    path = Path(file if isinstance(file, str | os.PathLike) else _get_reader_path(file))
    with _report_parse_errors(path):
        reader = _get_reader_class()(path) if isinstance(file, str | os.PathLike) else file
        index = _read_integer(reader, "split.no")
        count = max(_read_integer(reader, "split.count"), 1)
    if reader.byte_order != "I":
        raise ValueError(f"{str(path)!r} is a big-endian file; only little-endian GGUF is supported")
    if not 0 <= index < count:
        raise ValueError(f"{str(path)!r} has split.no {index}; it must be less than split.count, which is {count}")
    _check_extents(path, reader.tensors)
    return _Shard(path, reader, index, count)


def _get_reader_path(reader: GGUFReader) -> str | Path:
    mapping = getattr(reader, "data", None)
    if not isinstance(mapping, np.memmap):
        raise TypeError(f"file is a {type(reader).__name__}; it must be a path or a gguf.GGUFReader")
    return mapping.filename or ""


@functools.cache
def _get_reader_class() -> type[GGUFReader]:
    try:
        import gguf
    except ImportError as error:
        raise ImportError("reading a .gguf file needs the gguf package: pip install gguf") from error

    class PlainArrayReader(gguf.GGUFReader):
        """The parser takes several views per token of a tokenizer, and a view of a `numpy.memmap` runs Python code."""

        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)

    return PlainArrayReader


@contextlib.contextmanager
def _report_parse_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OverflowError) as error:
        raise ValueError(f"{str(path)!r} is not a whole GGUF file that the gguf package reads: {error}") from error


def _read_integer(reader: GGUFReader, key: str) -> int:
    field = reader.get_field(key)
    return 0 if field is None else int(field.contents())


def _read_metadata(shard: _Shard) -> dict[str, Any]:
    """The reader's "GGUF." keys are the header's counts, which are not metadata."""
    with _report_parse_errors(shard.path):
        return {key: field.contents() for key, field in shard.reader.fields.items() if not key.startswith("GGUF.")}


def _check_extents(path: Path, tensors: Iterable[ReaderTensor]) -> None:
    """A wrong type or shape would otherwise read the next tensor's bytes as weights."""
    for tensor, following in itertools.pairwise(sorted(tensors, key=lambda tensor: tensor.data_offset)):
        available_bytes = following.data_offset - tensor.data_offset
        if 0 < available_bytes < tensor.n_bytes:
            raise ValueError(
                f"{str(path)!r} stores {available_bytes} bytes for {tensor.name!r}; "
                f"its type {tensor.tensor_type.name} and shape {_get_shape(tensor)} need {tensor.n_bytes}"
            )


def _convert_tensor(tensor: ReaderTensor, supported_quants: Collection[str]) -> GgufTensor:
    quant = tensor.tensor_type.name.lower()
    if quant not in supported_quants:
        supported_text = ", ".join(supported_quants).upper()
        raise ValueError(f"{tensor.name!r} has type {quant.upper()}; the supported types are {supported_text}")
    return GgufTensor(tensor.data, quant, _get_shape(tensor))


def _get_shape(tensor: ReaderTensor) -> Shape:
    """GGUF lists the innermost axis first."""
    return tuple(tensor.shape[::-1].tolist())


def _format_names(names: list[str]) -> str:
    if len(names) > MAX_LISTED_TENSORS:
        return ", ".join([*names[:MAX_LISTED_TENSORS], "..."])
    return ", ".join(names) or "none"
