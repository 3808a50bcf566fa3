"""The GGUF tensor types that the kernels read. kernels_cu/gguf/gguf_formats.cuh has the struct of each."""

from __future__ import annotations

from typing import NamedTuple

SUPER_BLOCK_COLUMNS = 256


class WeightFormat(NamedTuple):
    """A GGUF type: its block in a file, and the fields of the packed layout. `name` is GGUF's, in lower case."""

    name: str
    type_id: int  # ggml_type
    block_columns: int
    block_bytes: int
    code_bits: int
    group_columns: int = 32  # the columns that share a scale
    group_bytes: int = 0  # of a group's packed scale and offset
    header_bytes: int = 0  # of the packed factors that a super-block's groups share
    has_offset: bool = False

    @property
    def is_float(self) -> bool:
        return self.block_columns == 1

    @property
    def struct_name(self) -> str:
        return f"Block{self.name.upper()}"


FORMATS = {
    weight_format.name: weight_format
    for weight_format in (
        WeightFormat("q4_0", 2, 32, 18, code_bits=4, group_bytes=2),
        WeightFormat("q4_1", 3, 32, 20, code_bits=4, group_bytes=4, has_offset=True),
        WeightFormat("q5_0", 6, 32, 22, code_bits=5, group_bytes=2),
        WeightFormat("q5_1", 7, 32, 24, code_bits=5, group_bytes=4, has_offset=True),
        WeightFormat("q8_0", 8, 32, 34, code_bits=8, group_bytes=2),
        WeightFormat(
            "q2_k", 10, 256, 84, code_bits=2, group_columns=16, group_bytes=1, header_bytes=4, has_offset=True
        ),
        WeightFormat("q3_k", 11, 256, 110, code_bits=3, group_columns=16, group_bytes=1, header_bytes=2),
        WeightFormat("q4_k", 12, 256, 144, code_bits=4, group_bytes=2, header_bytes=4, has_offset=True),
        WeightFormat("q5_k", 13, 256, 176, code_bits=5, group_bytes=2, header_bytes=4, has_offset=True),
        WeightFormat("q6_k", 14, 256, 210, code_bits=6, group_columns=16, group_bytes=1, header_bytes=2),
        WeightFormat("iq4_nl", 20, 32, 18, code_bits=4, group_bytes=2),
        WeightFormat("iq4_xs", 23, 256, 136, code_bits=4, group_bytes=1, header_bytes=2),
        WeightFormat("mxfp4", 39, 32, 17, code_bits=4, group_bytes=1),
        WeightFormat("f16", 1, 1, 2, code_bits=16),
        WeightFormat("bf16", 30, 1, 2, code_bits=16),
        WeightFormat("f32", 0, 1, 4, code_bits=32),
    )
}


def get_format(quant: str) -> WeightFormat:
    """Returns the format named `quant`, in any case. Raises ValueError if there is none."""
    if not isinstance(quant, str) or quant.lower() not in FORMATS:
        raise ValueError(f"quant is {quant!r}; the supported types are {', '.join(FORMATS)}")
    return FORMATS[quant.lower()]
