"""A model directory's files other than its weights, and the atomic creation of a new one."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

CONFIG_NAME = "config.json"
WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data"),
    ".index.json",
)


def list_files(directory: Path) -> list[Path]:
    """Relative paths, subdirectories included. Hidden entries, such as .git, and special files are omitted."""
    paths = []
    for parent, directory_names, file_names in directory.walk(on_error=_raise_error):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        for path in (parent / name for name in file_names if not name.startswith(".")):
            # A dangling symlink is listed, so that copying it reports the incomplete download.
            if path.is_file() or not path.exists():
                paths.append(path.relative_to(directory))
    return sorted(paths)


def is_weight_file(path: Path) -> bool:
    return path.name.endswith(WEIGHT_SUFFIXES)


def copy_files(paths: Iterable[Path], source_directory: Path, target_directory: Path) -> None:
    """Follows symlinks, of which a Hugging Face cache snapshot consists."""
    for path in paths:
        (target_directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_directory / path, target_directory / path)


def check_output_directory(output_directory: Path, model_directory: Path) -> None:
    _check_absent(output_directory)
    if output_directory.resolve().is_relative_to(model_directory.resolve()):
        raise ValueError(f"the output directory {output_directory} is inside the model directory {model_directory}")
    if not output_directory.parent.is_dir():
        raise FileNotFoundError(f"the output directory's parent, {output_directory.parent}, is not a directory")


def check_free_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        message = f"the output needs {required_bytes:,} bytes, and the file system of {directory} has {free_bytes:,}"
        raise OSError(errno.ENOSPC, message)


@contextlib.contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yields an empty directory, which is renamed to `directory` on success and removed on any exception."""
    with tempfile.TemporaryDirectory(prefix=".cudrv-partial-", dir=directory.parent) as temporary_directory:
        # Unlike the temporary directory, this one has the mode that the umask gives.
        staging_directory = Path(temporary_directory, "output")
        staging_directory.mkdir()
        yield staging_directory
        for path in (*staging_directory.rglob("*"), staging_directory):
            _sync_path(path)
        # If another process creates `directory` after this check, the rename replaces it only if it is empty.
        _check_absent(directory)
        staging_directory.rename(directory)


def _check_absent(directory: Path) -> None:
    if os.path.lexists(directory):
        raise FileExistsError(f"the output directory {directory} already exists; remove it or choose another")


def _sync_path(path: Path) -> None:
    """Without this, a power failure could leave the renamed directory with truncated files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _raise_error(error: OSError) -> None:
    raise error
