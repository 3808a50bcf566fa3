"""The search for overwritten wgmma operands, on handwritten machine code."""

import pytest

from tools.wgmma_hazards import list_operand_hazards

FIRST_WGMMA = "HGMMA.64x128x16.F32.BF16 R24, R100, gdesc[UR4], R24, gsb0"
SECOND_WGMMA = "HGMMA.64x128x16.F32.BF16 R24, R108, gdesc[UR4], R24, gsb0"
WAIT_FOR_ALL = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
WAIT_FOR_OLDER = "WARPGROUP.DEPBAR.LE gsb0, 0x1"
FIRST_LOAD = "LDS.128 R100, [R6]"
SECOND_LOAD = "LDS.128 R108, [R6+0x200]"


def list_hazards(*lines):
    formatted = (
        line if line.endswith(":") else f"  /*{16 * index:04x}*/  {line} ;" for index, line in enumerate(lines)
    )
    return list_operand_hazards("\n".join(formatted))


def list_loop_hazards(*body):
    return list_hazards(".L_x_0:", *body, "@P0 BRA `(.L_x_0)", WAIT_FOR_ALL, "EXIT")


def test_a_load_in_the_next_iteration_is_found():
    body = FIRST_LOAD, SECOND_LOAD, FIRST_WGMMA, WAIT_FOR_OLDER, SECOND_WGMMA, WAIT_FOR_OLDER
    assert list_loop_hazards(*body) == [SECOND_LOAD]


def test_alternating_operands_are_safe():
    assert list_loop_hazards(FIRST_LOAD, FIRST_WGMMA, WAIT_FOR_OLDER, SECOND_LOAD, SECOND_WGMMA, WAIT_FOR_OLDER) == []


def test_a_wait_does_not_cover_an_uncommitted_wgmma():
    assert list_hazards(FIRST_WGMMA.removesuffix(", gsb0"), WAIT_FOR_ALL, FIRST_LOAD) == [FIRST_LOAD]


@pytest.mark.parametrize(
    ("instruction", "is_hazard"),
    [
        ("MOV R103, RZ", True),
        ("MOV R104, R100", False),
        ("LDS.64 R99, [R6]", True),
        ("LDS R99, [R6]", False),
        ("SHFL.BFLY PT, R101, R4, 0x1, 0x1f", True),
        ("STS.128 [R6], R100", False),
    ],
)
def test_only_a_result_counts(instruction, is_hazard):
    assert list_hazards(FIRST_WGMMA, instruction) == [instruction] * is_hazard


def test_unreachable_code_is_ignored():
    assert list_hazards(FIRST_WGMMA, "BRA `(.L_x_1)", FIRST_LOAD, ".L_x_1:", "EXIT", FIRST_LOAD) == []
