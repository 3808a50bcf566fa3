"""Compiles a user's CUDA C++ through the disk cache, with a fixed include path. Needs no driver."""

import functools
import hashlib
import re
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from cudrv.core.errors import CompileError
from cudrv.core.kernel_source import KERNEL_DIRECTORY
from cudrv.runtime import compiler

# Only wheels are searched: a system toolkit's headers may be of another version than NVRTC.
HEADER_WHEELS = "nvidia-cuda-runtime", "nvidia-cuda-cccl", "nvidia-cuda-crt"
WHEEL_INCLUDE_DIRECTORIES = "nvidia/cu13/include", "nvidia/cu13/include/cccl"
INCLUDE_RULE = (
    'a kernel may include cudrv\'s "common/*.cuh", and the CUDA headers of those of these wheels that are installed: '
    f"{', '.join(HEADER_WHEELS)}. The working directory and the C library are not searched"
)

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include\b[ \t]*(.*)", re.MULTILINE)
_RELATIVE_HEADER = re.compile(r'[<"](?:[\w+-]+/)*[\w+.-]+[>"]')


class IncludePath(NamedTuple):
    """`versions` identifies the contents of `directories`."""

    directories: tuple[str, ...]
    versions: tuple[str, ...]


@functools.cache
def get_include_path() -> IncludePath:
    digest = hashlib.sha256()
    for path in sorted(KERNEL_DIRECTORY.glob("*/*.cu*")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    directories, versions = [KERNEL_DIRECTORY], [digest.hexdigest()]
    for site_directory in _list_wheel_directories():
        directories += filter(Path.is_dir, (site_directory / name for name in WHEEL_INCLUDE_DIRECTORIES))
        # All of NVIDIA's wheels install their headers in one directory.
        versions += sorted(path.stem for path in site_directory.glob("nvidia_*.dist-info"))
    return IncludePath(tuple(map(str, directories)), tuple(versions))


def get_user_cubin(source: str, file_name: str, defines: tuple[tuple[str, str], ...]) -> bytes:
    """Raises CompileError with NVRTC's log, in which the source is `file_name`."""
    # Any other header would be outside the cache key.
    for header in _INCLUDE.findall(source):
        if not _RELATIVE_HEADER.match(header):
            raise CompileError(f"{file_name} includes {header}, which is not a literal, relative path; {INCLUDE_RULE}")
    directories, versions = get_include_path()
    compile_uncached = functools.partial(_compile_with_log, source, file_name, defines, directories)
    return compiler.get_cached_cubin((file_name, defines, versions), source, compile_uncached)


def _compile_with_log(
    source: str, file_name: str, defines: tuple[tuple[str, str], ...], directories: tuple[str, ...]
) -> bytes:
    try:
        return compiler.compile_source(
            f'#line 1 "{file_name}"\n{source}', file_name, defines, include_directories=directories
        )
    except Exception as error:
        # cuda.core does not export this class.
        if type(error).__name__ != "NVRTCError":
            raise
        log = str(error).rpartition("compilation log:")[2].strip("\0\n ").replace(f"{KERNEL_DIRECTORY}/", "")
        hint = f"\nA header was not found; {INCLUDE_RULE}." if "open source file" in log else ""
        raise CompileError(f"{file_name} does not compile:\n{log}{hint}") from None


def _list_wheel_directories() -> list[Path]:
    distributions = (next(iter(metadata.distributions(name=wheel)), None) for wheel in HEADER_WHEELS)
    return list(dict.fromkeys(Path(str(each.locate_file(""))).resolve() for each in distributions if each is not None))
