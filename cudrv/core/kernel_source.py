"""Reads the CUDA sources: a kernel's whole text, and the constants that plans share with it."""

import functools
import re
from pathlib import Path

# A wheel has the kernels inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parent.parent
KERNEL_DIRECTORY = (_PACKAGE if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent) / "kernels_cu"

_INCLUDE = re.compile(r'\s*#\s*include\s+"([^"]+)"')


@functools.cache
def read_kernel_source(kernel: str) -> str:
    """The text of kernels_cu/FAMILY/<kernel>.cu, with its includes expanded.

    NVRTC then opens no file, so the working directory cannot supply a header, and the text is a complete cache key.
    """
    (path,) = KERNEL_DIRECTORY.glob(f"*/{kernel}.cu")
    return _expand_includes(path.relative_to(KERNEL_DIRECTORY).as_posix(), set())


@functools.cache
def read_constant(file_name: str, name: str) -> int:
    """The value of `constexpr TYPE name = LITERAL;` in a file under kernels_cu."""
    match = re.search(rf"\bconstexpr \w+ {name} = (-?\d+)u?;", _read_file(file_name))
    if match is None:
        raise LookupError(f"kernels_cu/{file_name} does not define {name} as a decimal literal")
    return int(match[1])


def _read_file(file_name: str) -> str:
    return (KERNEL_DIRECTORY / file_name).read_text(encoding="utf-8")


def _expand_includes(file_name: str, included_files: set[str]) -> str:
    """Each file is included once. `#line` keeps diagnostics and line info on the original files."""
    if file_name in included_files:
        return ""
    included_files.add(file_name)
    lines = [f'#line 1 "{file_name}"']
    for line_number, line in enumerate(_read_file(file_name).splitlines(), 1):
        if match := _INCLUDE.match(line):
            lines.append(_expand_includes(match[1], included_files))
            lines.append(f'#line {line_number + 1} "{file_name}"')
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)
