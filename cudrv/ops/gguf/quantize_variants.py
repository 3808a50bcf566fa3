"""The variants of the kernel that quantizes a device matrix."""

import itertools

from cudrv.core.dtypes import FLOAT_TYPES
from cudrv.core.plan import DeviceProperties, Variant
from cudrv.ops.common.family import BOOLEANS, get_launched_variants, make_placeholder
from cudrv.ops.gguf.block_encoding import QUANTIZER_TYPES
from cudrv.ops.gguf.quantize_plan import plan_quantize_blocks
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.dry_run import DryRun


def list_quantize_variants() -> set[Variant]:
    """Every variant that `plan_quantize_blocks` can choose."""
    stream = DryRun(DeviceProperties())
    for quant, dtype, aligned in itertools.product(QUANTIZER_TYPES, FLOAT_TYPES, BOOLEANS):
        matrix = make_placeholder(stream, (64, 64), dtype, aligned)
        dispatch_op(plan_quantize_blocks, stream, {"matrix": matrix}, quant)
    return get_launched_variants(stream)
