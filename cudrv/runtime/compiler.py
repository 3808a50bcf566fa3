"""Compiles kernel variants to cubins with NVRTC, through a disk cache. Needs no driver."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache

from cudrv.core.kernel_source import KERNEL_DIRECTORY, read_kernel_source
from cudrv.core.parameters import get_parameter_layout, make_layout_assertions
from cudrv.core.plan import Cubin, Variant

ARCH = "sm_90a"
STANDARD = "c++20"
CACHE_LIMIT_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cudrv"
    return Path(os.path.expanduser(os.environ.get("CUDRV_CACHE_DIR") or default))


@functools.cache
def get_nvrtc_version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def compile_source(
    source: str,
    file_name: str,
    defines: Sequence[tuple[str, str]],
    *,
    include_directories: Sequence[str] = (),
    log: TextIO | None = None,
) -> bytes:
    """Always compiles. `log` receives the assembler's report of registers and spills."""
    options = ProgramOptions(
        # NVRTC searches the directory of this name, which must not be the working directory.
        name=str(KERNEL_DIRECTORY / file_name) if include_directories else file_name,
        arch=ARCH,
        std=STANDARD,
        define_macro=list(defines) or None,
        include_path=list(include_directories) or None,
        lineinfo=_has_line_info() or None,
        ptxas_options=None if log is None else "--verbose",
    )
    return bytes(Program(source, "c++", options).compile("cubin", logs=log).code)


def compile_variant(variant: Variant, log: TextIO | None = None) -> bytes:
    return compile_source(_make_translation_unit(variant.kernel), f"{variant.kernel}.cu", variant.defines, log=log)


def get_cubin(variant: Variant | Cubin) -> bytes:
    if isinstance(variant, Cubin):
        return variant.code
    return get_cached_cubin(variant, _make_translation_unit(variant.kernel), lambda: compile_variant(variant))


def get_cached_cubin(options: object, source: str, compile_uncached: Callable[[], bytes]) -> bytes:
    """The repr of `options` must cover all that affects the cubin, other than `source` and the compiler.

    A cache that cannot be read or written costs a compilation and nothing else.
    """
    source_digest = hashlib.sha256(source.encode()).hexdigest()
    key = repr((options, ARCH, STANDARD, get_nvrtc_version(), _has_line_info(), source_digest)).encode()
    with contextlib.suppress(OSError, KeyError):
        entry = _open_cache(get_cache_directory())[key]
        checksum, code = entry[:_DIGEST_BYTES], bytes(entry[_DIGEST_BYTES:])
        if checksum == _compute_checksum(key, code):
            return code
    code = compile_uncached()
    with contextlib.suppress(OSError):
        _open_cache(get_cache_directory())[key] = _compute_checksum(key, code) + code
    return code


def _make_translation_unit(kernel: str) -> str:
    assertions = make_layout_assertions(get_parameter_layout(kernel))
    return "\n".join([read_kernel_source(kernel), '#line 1 "parameter layout"', *assertions, ""])


def _has_line_info() -> bool:
    return os.environ.get("CUDRV_LINE_INFO") == "1"


def _compute_checksum(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()


@functools.cache
def _open_cache(directory: Path) -> FileStreamProgramCache:
    return FileStreamProgramCache(directory, max_size_bytes=CACHE_LIMIT_BYTES)
