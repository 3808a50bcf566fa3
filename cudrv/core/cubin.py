"""Reads a kernel's parameter sizes and launch limits from an sm_90 cubin, which is an ELF64 file. Needs no driver."""

import struct
from collections import defaultdict
from typing import NamedTuple

import numpy as np

MAX_BLOCK_THREADS = 1024

# From the ELF header: the offset of the section table, its entry size and count, and the index of the name section.
_SECTION_TABLE = struct.Struct("<40xQ10xHHH")
# From a section header: the offset of its name, the offset and size of its data, and its `info`.
_SECTION_HEADER = struct.Struct("<I20xQQ4xI")
_SYMBOL_INDEX_MASK = 0xFFFFFF

# An attribute in .nv.info is a format, a type and 16 bits, which in EIFMT_SVAL are the length of a payload.
_ATTRIBUTE_HEADER = struct.Struct("<BBH")
_EIFMT_SVAL = 4
_EIATTR_MAX_THREADS = 0x05
_EIATTR_KPARAM_INFO = 0x17
_EIATTR_REGCOUNT = 0x2F
_EIATTR_CTA_PER_CLUSTER = 0x3D
_EIATTR_KPARAM_INFO_V2 = 0x45  # used above 4 KB of parameters
# A parameter's ordinal, and flags that hold its size.
_KPARAM_INFO = struct.Struct("<4xH2xI")

# A kernel's shared-memory section starts with the part that the system reserves.
_RESERVED_SHARED_BYTES = 1024
# Each of an SM's four partitions has this many registers per lane, and allocates them in eights.
_PARTITION_COUNT = 4
_LANE_REGISTERS = 512
# The low 12 bits of the 16-byte instruction ACQBULK, which is `griddepcontrol.wait`.
_GRID_DEPENDENCY_WAIT_OPCODE = 0x82E


class Section(NamedTuple):
    data: bytes
    size: int
    info: int


class KernelAttributes(NamedTuple):
    """`max_threads` follows from `__launch_bounds__` and the registers. `cluster_shape` is `__cluster_dims__`."""

    parameter_sizes: tuple[int, ...]
    max_threads: int
    static_shared_bytes: int
    cluster_shape: tuple[int, ...] | None
    has_grid_dependency_wait: bool


def read_sections(cubin: bytes) -> dict[str, Section]:
    table_offset, entry_size, section_count, names_index = _SECTION_TABLE.unpack_from(cubin)
    headers = [_SECTION_HEADER.unpack_from(cubin, table_offset + index * entry_size) for index in range(section_count)]
    names_offset = headers[names_index][1]
    sections = {}
    for name_offset, offset, size, info in headers:
        name_start = names_offset + name_offset
        name = cubin[name_start : cubin.index(b"\0", name_start)].decode()
        sections[name] = Section(cubin[offset : offset + size], size, info)
    return sections


def read_kernel_attributes(sections: dict[str, Section], entry: str) -> KernelAttributes:
    attributes = _parse_attributes(sections[f".nv.info.{entry}"].data)
    sizes = {ordinal: flags >> 18 for ordinal, flags in map(_KPARAM_INFO.unpack, attributes[_EIATTR_KPARAM_INFO])}
    sizes |= {key: flags & 0xFFFF for key, flags in map(_KPARAM_INFO.unpack, attributes[_EIATTR_KPARAM_INFO_V2])}

    code = sections[f".text.{entry}"]
    register_payloads = _parse_attributes(sections[".nv.info"].data)[_EIATTR_REGCOUNT]
    register_counts = dict(struct.unpack("<II", payload) for payload in register_payloads)
    allocated_registers = (register_counts[code.info & _SYMBOL_INDEX_MASK] + 7) & -8
    thread_limits = [MAX_BLOCK_THREADS, 32 * _PARTITION_COUNT * (_LANE_REGISTERS // allocated_registers)]
    thread_limits += [x * y * z for x, y, z in map(_unpack_words, attributes[_EIATTR_MAX_THREADS])]

    shared = sections.get(f".nv.shared.{entry}")
    opcodes = np.frombuffer(code.data, "<u8")[::2] & 0xFFF
    return KernelAttributes(
        parameter_sizes=tuple(size for _, size in sorted(sizes.items())),
        max_threads=min(thread_limits),
        static_shared_bytes=0 if shared is None else max(shared.size - _RESERVED_SHARED_BYTES, 0),
        cluster_shape=next(map(_unpack_words, attributes[_EIATTR_CTA_PER_CLUSTER]), None),
        has_grid_dependency_wait=_GRID_DEPENDENCY_WAIT_OPCODE in opcodes,
    )


def _parse_attributes(data: bytes) -> defaultdict[int, list[bytes]]:
    """The payloads of each attribute type."""
    payloads = defaultdict(list)
    offset = 0
    while offset < len(data):
        attribute_format, attribute_type, length = _ATTRIBUTE_HEADER.unpack_from(data, offset)
        offset += _ATTRIBUTE_HEADER.size
        if attribute_format == _EIFMT_SVAL:
            payloads[attribute_type].append(data[offset : offset + length])
            offset += length
    return payloads


def _unpack_words(payload: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(payload) // 4}I", payload)
