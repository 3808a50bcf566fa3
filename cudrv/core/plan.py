"""A plan: what an op launches, as plain data that needs no driver."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import BF16, E4M3, E5M2, F16, F32, DType
from cudrv.core.symbolic import Symbol, evaluate, map_leaves

CACHED_PLANS = 1024
TENSOR_MAP_BYTES = 128
MAX_GRID_Y = 65535  # and z
MAX_SHARED_BYTES = 227 << 10  # of one block
# The element types of kernels_cu/common/numeric.cuh.
TYPE_NAMES = {BF16: "Bf16", F16: "F16", F32: "F32", E4M3: "E4m3", E5M2: "E5m2"}


class DeviceProperties(NamedTuple):
    """All that a plan may know of the GPU, or of the partition of it that a green context has.

    `sm_count` affects speed only. A launch whose cluster exceeds `max_cluster_size` fails.
    """

    sm_count: int = 132
    max_cluster_size: int = 8


class Variant(NamedTuple):
    """One cubin: kernels_cu/FAMILY/<kernel>.cu, whose entry point has the same name, compiled with these macros."""

    kernel: str
    defines: tuple[tuple[str, str], ...]

    @classmethod
    def from_defines(cls, kernel: str, **defines: int | str) -> Variant:
        return cls(kernel, tuple((name, v if isinstance(v, str) else str(int(v))) for name, v in defines.items()))

    def __str__(self) -> str:
        return " ".join([self.kernel, *(f"{name}={value}" for name, value in self.defines)])


class Cubin(NamedTuple):
    """A variant that is already compiled, as a bundle holds it."""

    kernel: str
    code: bytes


class Pointer(NamedTuple):
    """The address of the operand of this name, plus `offset` bytes."""

    operand: str
    offset: int = 0


class TensorMap(NamedTuple):
    """A TMA descriptor of an operand, seen as `view` and moved in boxes of this shape.

    `swizzle` is 0, or the 64 or 128 bytes over which a box's rows are swizzled in shared memory. The view starts
    `offset` bytes from the operand's address, on a 16-byte boundary.
    """

    operand: str
    view: ArraySpec
    box: tuple[int, ...]
    swizzle: int = 0
    offset: int = 0

    @property
    def data_type_name(self) -> str:
        return f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * self.view.dtype.itemsize}"

    @property
    def swizzle_name(self) -> str:
        return f"CU_TENSOR_MAP_SWIZZLE_{int(self.swizzle)}B" if self.swizzle else "CU_TENSOR_MAP_SWIZZLE_NONE"

    def for_driver(self) -> tuple[str, list[int], list[int], list[int], str]:
        """cuTensorMapEncodeTiled's type, lengths, outer strides in bytes, box and swizzle. Its axes run outwards."""
        itemsize = self.view.dtype.itemsize
        return (
            self.data_type_name,
            list(self.view.shape[::-1]),
            [stride * itemsize for stride in self.view.strides[-2::-1]],
            list(self.box[::-1]),
            self.swizzle_name,
        )


class StatusWord(NamedTuple):
    """The address of the status word of the stream or graph."""


class Fault(NamedTuple):
    """The 32-bit code by which a kernel reports this message. `{value}` stands for the value that it reports."""

    message: str


class SymbolicScalar(NamedTuple):
    """An integer or boolean of this type, whose value is bound at each call."""

    dtype: DType
    value: Symbol


type FieldValue = Pointer | TensorMap | StatusWord | Fault | SymbolicScalar | np.generic


class StructField(NamedTuple):
    """One value of a Struct, `offset` bytes into it. `name` is its path, such as `groups.count`."""

    name: str
    offset: int
    value: FieldValue


class Struct(NamedTuple):
    """A struct of `size` bytes that is passed by value. Bytes that no field covers are zero."""

    size: int
    fields: tuple[StructField, ...]


# A kernel takes one Struct. Those of a format 1 bundle take each value as an argument of its own.
type Argument = Struct | FieldValue


class Launch(NamedTuple):
    """One kernel launch. With `dependent_launch` it may start early, so the kernel must call `wait_grid_dependency`.

    `grid` counts blocks. `cluster` of them along x form a cluster.
    """

    variant: Variant | Cubin
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    cluster: int = 1
    dependent_launch: bool = True

    def __str__(self) -> str:
        variant = self.variant if isinstance(self.variant, Variant) else self.variant.kernel
        return (
            f"{variant}, grid {self.grid}, block {self.block}, cluster {self.cluster}, {self.shared_bytes} shared bytes"
        )

    @property
    def grid_xyz(self) -> tuple[int, ...]:
        return _pad_dimensions(self.grid)

    @property
    def block_xyz(self) -> tuple[int, ...]:
        return _pad_dimensions(self.block)

    @property
    def field_values(self) -> list[FieldValue]:
        """The values of all arguments, with those of a struct in its place."""
        values: list[FieldValue] = []
        for argument in self.arguments:
            values += [field.value for field in argument.fields] if isinstance(argument, Struct) else [argument]
        return values


def _pad_dimensions(dimensions: tuple[int, ...]) -> tuple[int, ...]:
    return (*dimensions, 1, 1)[:3]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The launches of one op, and its operands: the caller's first, and then those that the runtime supplies.

    `accumulated` are the written ones that are added into, and `constants` has the values of those that are host
    integers. `waits` means that later kernels fetch the results early, so the stream must be synchronized first.
    `layout` describes the results to the op that wraps them. In the plan of a size class, any size may be a Symbol.
    """

    launches: tuple[Launch, ...]
    operands: dict[str, ArraySpec]
    written: tuple[str, ...]
    accumulated: tuple[str, ...]
    constants: dict[str, tuple[int, ...]]
    waits: bool = False
    layout: Any = None

    @property
    def variable_operands(self) -> dict[str, ArraySpec]:
        return {name: spec for name, spec in self.operands.items() if name not in self.constants}


def substitute_variables[Value](value: Value, variables: Sequence[Any]) -> Value:
    """A copy of a plan, or of a part of one, with each Symbol evaluated at `variables`, which may be Symbols too."""

    def convert_scalar(scalar: SymbolicScalar) -> FieldValue:
        return scalar if type(scalar.value) is Symbol else scalar.dtype.type(scalar.value)

    evaluated = map_leaves(value, Symbol, lambda symbol: evaluate(symbol.expression, variables))
    substituted: Value = map_leaves(evaluated, SymbolicScalar, convert_scalar)
    return substituted
