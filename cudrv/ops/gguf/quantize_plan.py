"""The plan for quantizing a device matrix to GGUF blocks."""

from cudrv.core.arithmetic import ceil_div
from cudrv.core.dtypes import FLOAT_TYPES, I32, U8
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Launch, Pointer, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.core.validation import to_dtype
from cudrv.ops.gguf.weight_formats import FORMATS

THREADS = 128


def plan_quantize_blocks(builder: PlanBuilder, quant: str) -> list[Launch]:
    """Plans the quantization of the 2-D `matrix` into `blocks`.

    `invalid_magnitude` must start as 0. It becomes the float32 bits of the largest magnitude in the blocks whose scale
    is not finite.
    """
    weight_format = FORMATS[quant]
    matrix = builder.get_input("matrix")
    dtype = to_dtype("matrix.dtype", matrix.dtype, FLOAT_TYPES)
    row_count, column_count = matrix.shape
    blocks_per_row = column_count // weight_format.block_columns
    block_count = row_count * blocks_per_row
    builder.declare_output("blocks", (block_count * weight_format.block_bytes,), U8)
    builder.declare_output("invalid_magnitude", (1,), I32)
    if block_count == 0:
        return []

    parameters = build_parameters(
        "gguf_quantize",
        matrix=Pointer("matrix"),
        row_stride=matrix.strides[0],
        blocks_per_row=blocks_per_row,
        block_count=block_count,
        blocks=Pointer("blocks"),
        invalid_magnitude=Pointer("invalid_magnitude"),
    )
    variant = Variant.from_defines(
        "gguf_quantize",
        DTYPE=TYPE_NAMES[dtype],
        CODE_BITS=weight_format.code_bits,
        ALIGNED=matrix.is_vectorizable,
        THREADS=THREADS,
    )
    return [Launch(variant, (ceil_div(block_count, THREADS),), (THREADS,), (parameters,))]
