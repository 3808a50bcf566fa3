"""The preconditions of wgmma.cuh and projection.cu, checked by compiling. Needs no GPU."""

import io

import pytest

from cudrv.core.dtypes import BF16
from cudrv.core.plan import Variant
from cudrv.ops.gguf.kernel_config import Problem, Tile
from cudrv.ops.gguf.projection_plan import make_projection_variant
from cudrv.ops.gguf.spec import WeightLayout
from cudrv.runtime.compiler import compile_variant

PROBLEM = Problem(WeightLayout.from_shape("q8_0", (64, 64)), 1, 1, BF16, False)
# The low 12 bits of a 16-byte sm_90 instruction, for HGMMA with its left operand in registers.
HGMMA_OPCODE = 0xDF0


def make_variant(token_count, **overrides):
    variant = make_projection_variant(PROBLEM, Tile(token_count, 1, 1, 1, rounds_weights=True))
    return Variant.from_defines(variant.kernel, **dict(variant.defines) | overrides)


def count_mma_instructions(cubin):
    words = (int.from_bytes(cubin[offset : offset + 2], "little") for offset in range(0, len(cubin), 16))
    return sum(word & 0xFFF == HGMMA_OPCODE for word in words)


@pytest.mark.parametrize("width", [24, 112, 248])
def test_any_multiple_of_8_compiles_to_mma_instructions(width):
    log = io.StringIO()
    cubin = compile_variant(make_variant(width), log)
    assert count_mma_instructions(cubin) >= 4  # a chunk is four K slices of 16
    assert "Performance Loss" not in log.getvalue()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"TILE_TOKENS": 12}, "TILE_TOKENS must be a multiple of 8"),
        ({"TILE_TOKENS": 264}, "wgmma's N must be a multiple of 8 from 8 to 256"),
        ({"FORMAT": "BlockQ4_K", "CHUNKS_PER_STAGE": 3}, "a stage must lie within one super-block"),
        ({"DTYPE": "F32"}, "F32 needs EXACT_WEIGHTS"),
        ({"CONSUMER_REGISTERS": 100, "HELPER_REGISTERS": 40, "HELPER_WARPS": 4}, "register limit must be a multiple"),
    ],
    ids=str,
)
def test_an_invalid_variant_does_not_compile(overrides, message):
    with pytest.raises(Exception, match=message):
        compile_variant(make_variant(64, **overrides))
