"""Splits a call's arguments into operands, integers, and forms, which hold all that selects a plan.

Every scalar becomes an integer, a float as its bits. So a new value needs no new plan, and -0.0 differs from 0.0.
"""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudrv.core.dtypes import BF16, FP8_TYPES
from cudrv.core.symbolic import Symbol, to_index
from cudrv.ops.user_kernel.signature import Kind, Parameter
from cudrv.ops.user_kernel.tensor_map import TensorMap

type Arguments = Sequence[Any] | Mapping[str, Any]

# By NumPy's kind and size, for Python numbers.
_PARAMETER_TYPES = {
    Parameter(Kind(dtype.kind), dtype.itemsize): dtype.type
    for dtype in map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
}
_INTEGER_TYPES = frozenset(np.dtype(code).type for code in "?bhilqBHILQ")
_FLOAT_TYPES = frozenset([np.float16, np.float32, np.float64, *(dtype.type for dtype in (BF16, *FP8_TYPES))])


class PointerForm(NamedTuple):
    """`operand` is None for a null pointer."""

    operand: str | None


class TensorMapForm(NamedTuple):
    operand: str
    box: tuple[int, ...]
    swizzle: int


class StructForm(NamedTuple):
    names: tuple[str, ...]
    members: "tuple[Form, ...]"


# A scalar's form is its type, since `np.dtype` compares equal to too much.
type Form = PointerForm | TensorMapForm | StructForm | type[np.generic]


class ArgumentEncoder:
    """`values` has the integer of each scalar, in order. An array that occurs twice is one operand."""

    def __init__(self) -> None:
        self.operands: dict[str, Any] = {}
        self.values: list[int] = []
        self._names_by_id: dict[int, str] = {}

    def encode_arguments(self, entry: str, parameters: Sequence[Parameter], arguments: Arguments) -> StructForm:
        if isinstance(arguments, list | tuple):
            arguments = {f"argument_{index}": value for index, value in enumerate(arguments)}
        elif not isinstance(arguments, Mapping):
            raise TypeError(f"arguments is {reprlib.repr(arguments)}; it must be a list, a tuple or a dictionary")
        names = tuple(arguments)
        if len(names) != len(parameters):
            raise TypeError(f"{entry} takes {len(parameters)} arguments; arguments has {len(names)}")
        return StructForm(names, tuple(map(self._encode_value, names, arguments.values(), parameters)))

    def get_output_names(self, outputs: Sequence[Any]) -> tuple[str, ...]:
        if not isinstance(outputs, list | tuple):
            raise TypeError(f"outputs is a {type(outputs).__name__}; it must be a list or a tuple of arrays")
        names = []
        for index, output in enumerate(outputs):
            name = self._names_by_id.get(id(output.array if type(output) is TensorMap else output))
            if name is None and output is not None:
                raise ValueError(f"outputs[{index}] is not an array of arguments; it must be the same object as one")
            if name is not None and name not in names:
                names.append(name)
        return tuple(names)

    def _encode_value(self, name: str, value: Any, parameter: Parameter | None = None) -> Form:
        """`parameter` is None for a member of a struct."""
        value_type = type(value)
        if value_type in _INTEGER_TYPES or value_type in _FLOAT_TYPES:
            return self._add_scalar(value)
        if value is None:
            return PointerForm(None)
        if value_type is TensorMap:
            return TensorMapForm(self._add_operand(name, value.array), value.box, value.swizzle)
        if isinstance(value, int | float | Symbol):
            return self._add_number(name, value, _get_number_type(name, value, parameter))
        if isinstance(value, list | tuple):
            if len(value) == 2 and isinstance(value[0], type) and value[0] in _INTEGER_TYPES:
                return self._add_number(name, value[1], value[0])
            return self._encode_struct(name, enumerate(value))
        if isinstance(value, dict):
            return self._encode_struct(name, value.items())
        if value_type is np.void and not value.dtype.hasobject:
            words = np.frombuffer(value.tobytes(), f"u{min(value.dtype.alignment, 8)}")
            return self._encode_struct(name, enumerate(words))
        if isinstance(value, np.generic):
            raise TypeError(f"{name} is a {value.dtype} scalar; it must be a boolean, an integer or a float")
        return PointerForm(self._add_operand(name, value))

    def _encode_struct(self, name: str, items: Iterable[tuple[Any, Any]]) -> StructForm:
        members = {str(key): self._encode_value(f"{name}_{key}", value) for key, value in items}
        return StructForm(tuple(members), tuple(members.values()))

    def _add_operand(self, name: str, array: Any) -> str:
        if id(array) not in self._names_by_id:
            if name in self.operands:
                raise ValueError(f"two arrays of arguments have the name {name!r}; each must have its own")
            self._names_by_id[id(array)] = name
            self.operands[name] = array
        return self._names_by_id[id(array)]

    def _add_scalar(self, scalar: np.generic) -> type[np.generic]:
        is_integer = type(scalar) in _INTEGER_TYPES
        self.values.append(int(scalar.item()) if is_integer else int.from_bytes(scalar.tobytes(), "little"))
        return type(scalar)

    def _add_number(self, name: str, number: Any, scalar_type: type[np.generic]) -> type[np.generic]:
        """The planner checks an integer's range."""
        if scalar_type in _FLOAT_TYPES:
            return self._add_scalar(scalar_type(number))
        if not hasattr(number, "__index__"):
            raise TypeError(f"{name} is {number!r}; it must be an integer, since its type is {np.dtype(scalar_type)}")
        self.values.append(to_index(number))
        return scalar_type


def _get_number_type(name: str, number: Any, parameter: Parameter | None) -> type[np.generic]:
    if parameter is None:
        raise TypeError(
            f"{name} is {number!r}, which has no width; in a struct, write a NumPy scalar or a pair, "
            "such as np.float32(0.5) or (np.int32, n)"
        )
    scalar_type: type[np.generic] | None = _PARAMETER_TYPES.get(parameter)
    if scalar_type is None or (type(number) is Symbol and parameter.kind is Kind.FLOAT):
        raise TypeError(f"{name} is the number {number!r}; the kernel's parameter is of another type: {parameter}")
    return scalar_type
