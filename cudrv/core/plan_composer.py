"""Joins the plans of several ops into one, with their intermediate results at offsets in its workspace."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cudrv.core.arithmetic import round_up
from cudrv.core.array_spec import ArraySpec
from cudrv.core.plan import Launch, Pointer, TensorMap
from cudrv.core.plan_builder import PlanBuilder, Planner
from cudrv.core.symbolic import map_leaves

BUFFER_ALIGNMENT = 256


class Buffer(NamedTuple):
    """An array that starts `offset` bytes into an operand of the joined plan."""

    operand: str
    spec: ArraySpec
    offset: int = 0


type Buffers = Mapping[str, Buffer | None]


def select_buffers(buffers: Mapping[str, Buffer], prefix: str) -> dict[str, Buffer]:
    """The buffers named `<prefix>.<key>`, by key."""
    start = f"{prefix}."
    return {name.removeprefix(start): buffer for name, buffer in buffers.items() if name.startswith(start)}


class PlanComposer:
    """The joined plan's own operands must be checked and declared on `builder`, so that errors use their names."""

    def __init__(self, builder: PlanBuilder) -> None:
        self._builder = builder
        self._launches: list[Launch] = []
        self._workspace_bytes = 0

    def get_operand(self, name: str) -> Buffer:
        return Buffer(name, self._builder.get_strided_input(name))

    def get_operands(self, prefix: str) -> dict[str, Buffer]:
        """The operands named `<prefix>.<key>`, by key."""
        return select_buffers({name: self.get_operand(name) for name in self._builder.operand_names}, prefix)

    def add_step(self, planner: Planner, operands: Buffers, *options: object) -> tuple[Any, dict[str, Buffer]]:
        """As `dispatch_op`: returns the step's layout and the operands that it declared, which lie in the workspace."""
        given = {name: buffer for name, buffer in operands.items() if buffer is not None}
        specs = {name: buffer.spec for name, buffer in given.items()}
        plan = PlanBuilder(specs, self._builder.properties).build(planner, options)
        assert not plan.constants
        assert not plan.waits
        allocated = {name: self._allocate(spec) for name, spec in plan.operands.items() if name not in given}
        buffers = given | allocated

        def relocate[Reference: (Pointer, TensorMap)](reference: Reference) -> Reference:
            buffer = buffers[reference.operand]
            return reference._replace(operand=buffer.operand, offset=buffer.offset + reference.offset)

        self._launches += map_leaves(map_leaves(plan.launches, Pointer, relocate), TensorMap, relocate)
        return plan.layout, allocated

    def finish(self) -> list[Launch]:
        """Declares the workspace, and returns the launches of all steps."""
        self._builder.declare_workspace(self._workspace_bytes)
        return self._launches

    def _allocate(self, spec: ArraySpec) -> Buffer:
        buffer = Buffer("workspace", spec, self._workspace_bytes)
        self._workspace_bytes += round_up(spec.nbytes, BUFFER_ALIGNMENT)
        return buffer
