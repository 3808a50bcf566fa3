"""Finds instructions that overwrite the register operand of a pending wgmma.

A wgmma reads that operand asynchronously. ptxas gives no warning if the next iteration of a loop loads into the same
registers, and the result is then wrong only at times, so this follows every path through the machine code.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_binary_utility

OPERAND_REGISTER_COUNT = 4
# Bounds the state of a loop that never waits.
MAX_TRACKED_GROUPS = 8
# The opcode suffixes of a result that is wider than one register.
RESULT_REGISTER_COUNTS = {"64": 2, "WIDE": 2, "128": 4, "2": 2, "4": 4}

LINE_PATTERN = re.compile(r"^(\.L\w+):|^\s*/\*[0-9a-f]+\*/\s+(@\S+)?\s*([\w.]+)\s*(.*?)\s*;", re.MULTILINE)


class Instruction(NamedTuple):
    is_conditional: bool
    opcode: str
    operands: str


class PendingOperands(NamedTuple):
    """The registers that wgmmas may still read: for each committed group, oldest first, and for the open one."""

    groups: tuple[frozenset[int], ...] = ()
    uncommitted: frozenset[int] = frozenset()

    def apply(self, instruction: Instruction) -> "PendingOperands":
        if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            remaining_count = int(instruction.operands.rpartition(" ")[2], 16)
            return self._replace(groups=self.groups[-remaining_count:] if remaining_count else ())
        if "GMMA" not in instruction.opcode:
            return self
        registers = self.uncommitted
        if operand := re.match(r"R\d+, R(\d+)", instruction.operands):
            registers |= frozenset(range(int(operand[1]), int(operand[1]) + OPERAND_REGISTER_COUNT))
        if instruction.operands.endswith("gsb0"):
            return PendingOperands((*self.groups, registers)[-MAX_TRACKED_GROUPS:])
        return self._replace(uncommitted=registers)


def disassemble_cubin(cubin: bytes) -> str:
    nvdisasm = find_nvidia_binary_utility("nvdisasm")
    if nvdisasm is None:
        raise FileNotFoundError("nvdisasm was not found; the `test` extra installs it")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([nvdisasm, "--print-code", file.name], text=True)


def list_operand_hazards(sass: str) -> list[str]:
    """Returns the text of each such instruction in `sass`, the disassembly of one kernel."""
    instructions, label_indices = _parse_sass(sass)
    hazard_indices = set()
    visited = set()
    stack = [(0, PendingOperands())]
    while stack:
        index, pending = stack.pop()
        if index == len(instructions) or (index, pending) in visited:
            continue
        visited.add((index, pending))
        instruction = instructions[index]
        if pending.uncommitted.union(*pending.groups).intersection(_get_result_registers(instruction)):
            hazard_indices.add(index)
        pending = pending.apply(instruction)
        stack.extend((successor, pending) for successor in _list_successors(instruction, index, label_indices))
    return [f"{instructions[index].opcode} {instructions[index].operands}" for index in sorted(hazard_indices)]


def _parse_sass(sass: str) -> tuple[list[Instruction], dict[str, int]]:
    instructions: list[Instruction] = []
    label_indices = {}
    for label, predicate, opcode, operands in LINE_PATTERN.findall(sass):
        if label:
            label_indices[label] = len(instructions)
        else:
            # A branch may have its condition as an operand.
            has_branch_condition = opcode.startswith("BRA") and "," in operands
            instructions.append(Instruction(bool(predicate) or has_branch_condition, opcode, operands))
    return instructions, label_indices


def _get_result_registers(instruction: Instruction) -> range:
    """The result is the first operand, or follows one predicate."""
    result = re.match(r"(?:P[\dT], )?R(\d+)", instruction.operands)
    if result is None:
        return range(0)
    register_count = max(RESULT_REGISTER_COUNTS.get(suffix, 1) for suffix in instruction.opcode.split("."))
    return range(int(result[1]), int(result[1]) + register_count)


def _list_successors(instruction: Instruction, index: int, label_indices: dict[str, int]) -> Iterator[int]:
    name = instruction.opcode.partition(".")[0]
    if name == "BRA":
        (label,) = re.findall(r"\.L\w+", instruction.operands)
        yield label_indices[label]
    if instruction.is_conditional or name not in ("BRA", "EXIT"):
        yield index + 1
