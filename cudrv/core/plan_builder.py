"""What a planner works with: the operands of one call, as shapes without data, and the rules that they all obey."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cudrv.core.array_spec import ArraySpec, Shape
from cudrv.core.dtypes import FP8_TYPES, I32, U8, DType
from cudrv.core.plan import DeviceProperties, Launch, Plan, Pointer
from cudrv.core.validation import to_dtype

VARIABLE_OPTIONS = "variable_option_indices"

# Takes a PlanBuilder and the op's options. Named `plan_<op>`, which gives an exported step its name.
type Planner = Callable[..., Sequence[Launch]]


def with_variable_options[Function: Planner](*names: str) -> Callable[[Function], Function]:
    """Marks the options that hold sizes. Like an operand's shape and strides, their integers may then be Symbols."""

    def mark(planner: Function) -> Function:
        _, *option_names = inspect.signature(planner).parameters
        setattr(planner, VARIABLE_OPTIONS, [option_names.index(name) for name in names])
        return planner

    return mark


def get_storage_types(dtype: DType) -> list[DType]:
    """FP8 codes may be uint8, since not every library has their types."""
    return [dtype, U8] if dtype in FP8_TYPES else [dtype]


class PlanBuilder:
    """A planner reads the operands that the caller gave, and declares those that the runtime is to supply."""

    def __init__(self, given: dict[str, ArraySpec], properties: DeviceProperties) -> None:
        self.properties = properties
        self.layout: Any = None
        self.waits = False
        self._operands = dict(given)
        self._written: list[str] = []
        self._accumulated: list[str] = []
        self._constants: dict[str, tuple[int, ...]] = {}

    def build(self, planner: Planner, options: Sequence[object]) -> Plan:
        launches = tuple(planner(self, *options))
        written, accumulated = tuple(self._written), tuple(self._accumulated)
        return Plan(launches, self._operands, written, accumulated, self._constants, self.waits, self.layout)

    @property
    def operand_names(self) -> list[str]:
        return list(self._operands)

    def has_operand(self, name: str) -> bool:
        return name in self._operands

    def get_pointer(self, name: str) -> Pointer | None:
        """None if the call has no such operand."""
        return Pointer(name) if self.has_operand(name) else None

    def get_strided_input(self, name: str) -> ArraySpec:
        """An operand with any strides."""
        if not self.has_operand(name):
            raise TypeError(f"{name} is None; it must be an array on the GPU")
        return self._operands[name]

    def get_input(self, name: str) -> ArraySpec:
        """An operand with any outer strides."""
        spec = self.get_strided_input(name)
        if spec.size and spec.shape and spec.shape[-1] > 1 and spec.strides[-1] != 1:
            raise ValueError(f"{name} has strides {spec.strides}; its innermost stride must be 1")
        return spec

    def get_optional_input(self, name: str) -> ArraySpec | None:
        return self.get_input(name) if self.has_operand(name) else None

    def declare_output(self, name: str, shape: Shape, dtype: DType, is_accumulated: bool = False) -> ArraySpec:
        """An output with any outer strides: the caller's, or a new one. `is_accumulated` means it is added into."""
        self.get_optional_input(name)
        if is_accumulated:
            self._accumulated.append(name)
        return self.declare_strided_output(name, shape, dtype)

    def declare_strided_output(self, name: str, shape: Shape, dtype: DType) -> ArraySpec:
        """An output with any strides that do not overlap: the caller's, or a new one."""
        spec = self.declare_written(name, ArraySpec.dense(shape, dtype))
        to_dtype(f"{name}.dtype", spec.dtype, [dtype])
        if spec.shape != shape:
            raise ValueError(f"{name} has shape {spec.shape}; it must be {shape}")
        if spec.overlaps_itself:
            raise ValueError(f"{name} has shape {spec.shape} and strides {spec.strides}; its rows must not overlap")
        return spec

    def declare_accumulator(self, name: str) -> ArraySpec | None:
        """An optional operand that is added into."""
        if (spec := self.get_optional_input(name)) is None:
            return None
        return self.declare_output(name, spec.shape, spec.dtype, is_accumulated=True)

    def get_buffer(self, name: str, size: int, dtypes: Sequence[DType]) -> ArraySpec:
        """An operand whose inner layout is the op's own, so any contiguous shape will do."""
        spec = self._operands[name] if self.has_operand(name) else self.get_input(name)
        to_dtype(f"{name}.dtype", spec.dtype, dtypes)
        if spec.size != size:
            raise ValueError(f"{name} has {spec.size} elements; it must have {size}")
        if not spec.is_contiguous:
            raise ValueError(f"{name} has shape {spec.shape} and strides {spec.strides}; it must be contiguous")
        return spec

    def get_stored_buffer(self, name: str, expected: ArraySpec) -> ArraySpec:
        """A buffer of an op's result."""
        return self.get_buffer(name, expected.size, get_storage_types(expected.dtype))

    def declare_results(self, buffers: Mapping[str, ArraySpec], given: bool) -> dict[str, ArraySpec]:
        """Outputs named `out.<name>`: all of them the caller's, or all new."""
        specs = {}
        for name, expected in buffers.items():
            specs[name] = self.get_stored_buffer(f"out.{name}", expected) if given else expected
            self.declare_written(f"out.{name}", expected)
        return specs

    def declare_workspace(self, nbytes: int) -> None:
        spec = self.declare_written("workspace", ArraySpec.dense((nbytes,), U8))
        if spec.nbytes < nbytes:
            raise ValueError(f"workspace has {spec.nbytes} bytes; it must have at least {nbytes}")
        if not (spec.is_contiguous and spec.aligned):
            raise ValueError(f"workspace has strides {spec.strides}; it must be contiguous and 16-byte aligned")

    def declare_constant(self, name: str, values: tuple[int, ...]) -> ArraySpec:
        """Host integers as an int32 operand."""
        self._constants[name] = values
        self._operands[name] = ArraySpec.dense((len(values),), I32)
        return self._operands[name]

    def declare_written(self, name: str, default: ArraySpec) -> ArraySpec:
        """Notes that the operand is written. If the caller gave none, the runtime allocates the default."""
        self._written.append(name)
        return self._operands.setdefault(name, default)
