"""Reads and replaces a bundle's directory, safely among threads and processes.

A replacement is two renames, between which the directory does not exist. It runs under an exclusive `flock` on the
parent directory, which needs no lock file and no write permission.
"""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from cudrv.core.errors import BundleError
from cudrv.export import manifest


def read_bundle(bundle_directory: Path) -> tuple[manifest.Json, dict[str, bytes]]:
    """Returns the parsed manifest, and the verified contents of each other file.

    Raises:
        BundleError: A file is missing or corrupt, or the format is unknown.
    """
    # The checksums reject a read that overlaps a replacement, so only the retry locks. `flock` favors readers, and
    # loads that always locked could starve an export.
    with contextlib.suppress(BundleError):
        return _read_verified_files(bundle_directory)
    with _lock_parent_directory(bundle_directory, fcntl.LOCK_SH):
        return _read_verified_files(bundle_directory)


def write_bundle(bundle_directory: Path, files: Mapping[str, bytes]) -> None:
    """Creates or replaces `bundle_directory` with `files`. After an error the previous bundle is intact.

    Raises:
        FileExistsError: `bundle_directory` exists, and is neither empty nor an unmodified bundle.
    """
    target = Path(os.path.realpath(bundle_directory))
    target.parent.mkdir(parents=True, exist_ok=True)
    with _lock_parent_directory(target, fcntl.LOCK_EX):
        _check_replaceable(target)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as temporary_directory:
            staging = Path(temporary_directory, "staging")
            backup = Path(temporary_directory, "backup")
            staging.mkdir()
            for file_name, data in files.items():
                (staging / file_name).write_bytes(data)
            try:
                if target.exists():
                    target.rename(backup)
                staging.rename(target)
            finally:
                if backup.exists() and not target.exists():
                    backup.rename(target)


@contextlib.contextmanager
def _lock_parent_directory(bundle_directory: Path, operation: int) -> Iterator[None]:
    """Continues without the lock if the parent cannot be opened, or its file system has no `flock`."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            parent = os.path.dirname(os.path.realpath(bundle_directory))
            descriptor = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, operation)
            # Closing would not release the lock while a forked child has a copy of the descriptor.
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _read_verified_files(bundle_directory: Path) -> tuple[manifest.Json, dict[str, bytes]]:
    fields = manifest.read_manifest(bundle_directory)
    files = {}
    for file_name, checksum in fields["files"].items():
        path = bundle_directory / file_name
        try:
            files[file_name] = path.read_bytes()
        except OSError as error:
            raise BundleError(f"{path} is part of the bundle, but cannot be read: {error.strerror}") from error
        if manifest.compute_file_checksum(file_name, files[file_name]) != checksum:
            raise BundleError(f"{path} is corrupt: it does not match its checksum")
    return fields, files


def _check_replaceable(target: Path) -> None:
    """Only unmodified files of a previous export may be deleted."""
    if not target.exists():
        return
    if not target.is_dir():
        raise FileExistsError(f"{target} is a file; a bundle needs its own directory")
    try:
        checksums = manifest.read_manifest(target)["files"]
    except BundleError:
        checksums = {}
    # An invalid manifest makes every file unverifiable, so it is reported first.
    for path in sorted(target.iterdir(), key=lambda path: (path.name != manifest.FILE_NAME, path)):
        if path.name == manifest.FILE_NAME:
            is_unmodified = bool(checksums)
        elif path.name in checksums and path.is_file():
            is_unmodified = manifest.compute_file_checksum(path.name, path.read_bytes()) == checksums[path.name]
        else:
            is_unmodified = False
        if not is_unmodified:
            raise FileExistsError(f"{path} is not an unmodified file of an export; move it, or use another directory")
