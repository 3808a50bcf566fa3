"""Collects the kernel variants that the families list, and reports each one's registers and spills.

python -m tools.variants [PATTERN]
"""

import functools
import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cudrv import timing
from cudrv.core.plan import Variant
from cudrv.ops.registry import FAMILIES
from cudrv.runtime.compiler import compile_variant


class CompileReport(NamedTuple):
    """`local_bytes` is the sum of the stack frames and the spill stores."""

    cubin: bytes
    register_count: int
    local_bytes: int
    warnings: list[str]


@functools.cache
def list_all_variants() -> list[Variant]:
    """Returns the variants of every family and of the streaming kernel, sorted."""
    variants = {variant for family in FAMILIES for variant in family.list_variants()}
    variants |= {timing.make_streaming_variant(reads, writes) for reads, writes in timing.STREAM_MIXES}
    return sorted(variants)


def select_variants(pattern: str) -> list[Variant]:
    """Returns the variants whose text, such as `embed DTYPE=Bf16`, matches the regular expression `pattern`."""
    return [variant for variant in list_all_variants() if re.search(pattern, str(variant))]


def compile_with_report(variant: Variant) -> CompileReport:
    """Compiles `variant` without the cache, and parses the log."""
    log = io.StringIO()
    cubin = compile_variant(variant, log)
    text = log.getvalue()
    (register_count,) = re.findall(r"Used (\d+) registers", text)
    local_sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", text)
    if not local_sizes:
        raise ValueError(f"the ptxas log has no line on spills:\n{text}")
    warnings = re.findall(r".*(?:warning|Performance Loss).*", text)
    return CompileReport(cubin, int(register_count), sum(map(int, local_sizes)), warnings)


def main() -> None:
    variants = select_variants(" ".join(sys.argv[1:]))
    with ThreadPoolExecutor() as pool:
        for variant, report in zip(variants, pool.map(compile_with_report, variants), strict=True):
            usage = f"{report.register_count:3} registers, {report.local_bytes:3} local bytes"
            print(f"{usage}: {variant}", *report.warnings)


if __name__ == "__main__":
    main()
