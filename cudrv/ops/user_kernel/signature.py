"""The parameters of a user's kernel: their sizes from the cubin, and their kinds from the C++ compiler.

A cubin does not record types. So a probe is appended to the source: an empty kernel template, instantiated with one
character per parameter. Its mangled name then holds those characters.
"""

import enum
import re
from typing import NamedTuple

from cudrv.core.cubin import KernelAttributes, read_kernel_attributes, read_sections
from cudrv.core.errors import CompileError
from cudrv.core.plan import Cubin

PROBE_FILE_NAME = "cudrv parameter probe"

_PROBE = f"""

#line 1 "{PROBE_FILE_NAME}"
template <class cudrv_T> __device__ constexpr char cudrv_get_kind(cudrv_T*) {{
  if constexpr (__is_class(cudrv_T) || __is_union(cudrv_T)) return 's';
  else return cudrv_T(-1) < cudrv_T(1) ? 'i' : 'u';
}}
template <class cudrv_T> __device__ constexpr char cudrv_get_kind(cudrv_T**) {{ return 'p'; }}
__device__ constexpr char cudrv_get_kind(bool*) {{ return 'b'; }}
__device__ constexpr char cudrv_get_kind(float*) {{ return 'f'; }}
__device__ constexpr char cudrv_get_kind(double*) {{ return 'f'; }}
template <char... cudrv_C> struct cudrv_kinds {{}};
template <class... cudrv_P>
__device__ cudrv_kinds<cudrv_get_kind(static_cast<cudrv_P*>(nullptr))...> cudrv_get_kinds(void (*)(cudrv_P...));
template <class cudrv_T> __global__ void cudrv_probe() {{}}
template __global__ void cudrv_probe<decltype(cudrv_get_kinds(&::ENTRY))>();
"""


class Kind(enum.Enum):
    POINTER = "p"
    SIGNED = "i"
    UNSIGNED = "u"
    BOOL = "b"
    FLOAT = "f"
    STRUCT = "s"


class Parameter(NamedTuple):
    kind: Kind
    size: int

    def __str__(self) -> str:
        noun = f"{self.kind.name.lower()} integer" if self.kind in (Kind.SIGNED, Kind.UNSIGNED) else self.kind.name
        return f"{noun.lower()} of {self.size} bytes"


class CompiledKernel(NamedTuple):
    cubin: Cubin
    parameters: tuple[Parameter, ...]
    attributes: KernelAttributes


def append_probe(source: str, entry: str) -> str:
    return source + _PROBE.replace("ENTRY", entry)


def read_compiled_kernel(code: bytes, entry: str) -> CompiledKernel:
    """`code` was compiled with the probe."""
    sections = read_sections(code)
    if f".nv.info.{entry}" not in sections:
        raise make_missing_entry_error(entry)
    attributes = read_kernel_attributes(sections, entry)
    (probe_name,) = (name for name in sections if name.startswith(".text._Z11cudrv_probe"))
    kinds = [Kind(chr(int(character))) for character in re.findall(r"Lc(\d+)E", probe_name)]
    parameters = tuple(Parameter(*pair) for pair in zip(kinds, attributes.parameter_sizes, strict=True))
    return CompiledKernel(Cubin(entry, code), parameters, attributes)


def make_missing_entry_error(entry: str) -> CompileError:
    return CompileError(
        f'entry is {entry!r}; source must define an `extern "C" __global__` function of that name, outside namespaces'
    )
