"""Compiles the listed variants, and fails on a spill, a warning, a wgmma hazard or a wrong parameter layout.

python -m tools.check_variants [PATTERN]
"""

import io
import os
import struct
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from elftools.elf.elffile import ELFFile

from cudrv.core.parameters import get_parameter_layout
from cudrv.core.plan import Variant
from cudrv.runtime.compiler import get_nvrtc_version
from tools.variants import compile_with_report, select_variants
from tools.wgmma_hazards import disassemble_cubin, list_operand_hazards

MAX_WORKERS = 12
# Those whose wgmmas take an operand from registers. Disassembling the others would only cost time.
REGISTER_OPERAND_KERNELS = ("projection",)

# An attribute in .nv.info is a format byte, a type byte and 16 bits. In the format EIFMT_SVAL these are the length of
# the payload that follows; otherwise they are the value.
ATTRIBUTE_HEADER = struct.Struct("<BBH")
EIFMT_SVAL = 4
EIATTR_KPARAM_INFO = 0x17
# Its payload: an index, the parameter's ordinal, its offset, and flags whose top 14 bits are its size.
KPARAM_INFO = struct.Struct("<IHHI")
KPARAM_SIZE_SHIFT = 18


def read_parameter_sizes(cubin: bytes, entry: str) -> list[int]:
    """Returns the size in bytes of each parameter of the kernel `entry`, in order."""
    section = ELFFile(io.BytesIO(cubin)).get_section_by_name(f".nv.info.{entry}")
    if section is None:
        raise LookupError(f"the cubin has no entry point named {entry}")
    sizes_by_ordinal = {}
    for attribute_type, payload in _parse_attributes(section.data()):
        if attribute_type == EIATTR_KPARAM_INFO:
            _, ordinal, _, flags = KPARAM_INFO.unpack(payload)
            sizes_by_ordinal[ordinal] = flags >> KPARAM_SIZE_SHIFT
    return [size for _, size in sorted(sizes_by_ordinal.items())]


def _parse_attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        attribute_format, attribute_type, length = ATTRIBUTE_HEADER.unpack_from(data, offset)
        offset += ATTRIBUTE_HEADER.size
        if attribute_format == EIFMT_SVAL:
            yield attribute_type, data[offset : offset + length]
            offset += length


def list_defects(variant: Variant) -> list[str]:
    """Compiles `variant`, and returns a message for each defect. The compilation asserts each field's offset."""
    report = compile_with_report(variant)
    defects = list(report.warnings)
    if report.local_bytes:
        defects.append(f"it uses {report.local_bytes} bytes of local memory")
    actual_sizes = read_parameter_sizes(report.cubin, variant.kernel)
    expected_sizes = [get_parameter_layout(variant.kernel).size]
    if actual_sizes != expected_sizes:
        defects.append(f"the cubin's parameters have {actual_sizes} bytes; plans pass {expected_sizes}")
    if variant.kernel in REGISTER_OPERAND_KERNELS:
        hazards = list_operand_hazards(disassemble_cubin(report.cubin))
        defects += (f"{instruction} overwrites the operand of a pending wgmma" for instruction in hazards)
    return defects


def _list_defects_or_error(variant: Variant) -> list[str]:
    """One variant's compile error must not hide the results of the others."""
    try:
        return list_defects(variant)
    except Exception as error:
        return [f"{type(error).__name__}: {error}"]


def main() -> None:
    pattern = " ".join(sys.argv[1:])
    variants = select_variants(pattern)
    if not variants:
        sys.exit(f"no variant matches {pattern!r}")
    print("Compiling {} variants with NVRTC {}.{}".format(len(variants), *get_nvrtc_version()), flush=True)
    failure_count = 0
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_WORKERS)) as pool:
        for variant, defects in zip(variants, pool.map(_list_defects_or_error, variants), strict=True):
            if defects:
                failure_count += 1
                print(variant, *defects, sep="\n  ", flush=True)
    print(f"{len(variants) - failure_count} passed, {failure_count} failed")
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
