"""A kernel's parameter struct. The CUDA source is its only definition, and plans fill it in by name.

A kernel's one parameter is `const __grid_constant__ SomeParameters parameters`. A field of that struct is a pointer,
one of SCALAR_TYPES, a TensorMap, another such struct or an array of those. Fields come before any member function.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cudrv.core.arithmetic import round_up
from cudrv.core.kernel_source import read_kernel_source
from cudrv.core.plan import (
    TENSOR_MAP_BYTES,
    Fault,
    FieldValue,
    Pointer,
    StatusWord,
    Struct,
    StructField,
    SymbolicScalar,
    TensorMap,
)
from cudrv.core.symbolic import Symbol

POINTER = "pointer"
TENSOR_MAP = "TensorMap"
SCALAR_TYPES: dict[str, type[np.generic]] = {
    "bool": np.bool_,
    "int": np.int32,
    "u32": np.uint32,
    "i64": np.int64,
    "u64": np.uint64,
    "float": np.float32,
}

_FIELD = re.compile(r"(?P<type>[\w:<> ]+?[* ]+)(?P<name>\w+)(?:\[(?P<length>\d+)\])?")


class TypeLayout(NamedTuple):
    """A C++ type. `members` maps each field name of a struct, or each index of an array, to its offset and type."""

    name: str
    size: int
    alignment: int
    members: "Mapping[Any, tuple[int, TypeLayout]] | None" = None


_LEAF_LAYOUTS = {
    POINTER: TypeLayout(POINTER, 8, 8),
    TENSOR_MAP: TypeLayout(TENSOR_MAP, TENSOR_MAP_BYTES, 64),
    **{name: TypeLayout(name, scalar().itemsize, scalar().itemsize) for name, scalar in SCALAR_TYPES.items()},
}


def build_parameters(kernel: str, /, **values: Any) -> Struct:
    """Fills the kernel's parameter struct. `values` must name every field, in the order of its declaration.

    A nested struct takes a mapping, an array a sequence, and an absent pointer or tensor map None.
    """
    layout = get_parameter_layout(kernel)
    return Struct(layout.size, tuple(_flatten_value(kernel, "", 0, layout, values)))


@functools.cache
def get_parameter_layout(kernel: str) -> TypeLayout:
    """Parses the struct that the kernel's entry point takes."""
    source = re.sub(r"//.*", "", read_kernel_source(kernel))
    match = re.search(rf"\b{kernel}\(\s*const __grid_constant__ (\w+) \w+\)", source)
    if match is None:
        raise LookupError(f"the entry point {kernel} must take one `const __grid_constant__` struct")
    return _parse_type(match[1], source)


def make_layout_assertions(layout: TypeLayout) -> Iterator[str]:
    """C++ that fails to compile unless the compiler lays the struct out as it was parsed."""
    if layout.members is None:
        return
    yield f"static_assert(sizeof({layout.name}) == {layout.size});"
    for key, (offset, member) in layout.members.items():
        if isinstance(key, str):
            yield f"static_assert(__INTADDR__(&static_cast<{layout.name}*>(nullptr)->{key}) == {offset});"
            yield f"static_assert(sizeof({layout.name}::{key}) == {member.size});"
        yield from make_layout_assertions(member)


def _parse_type(type_name: str, source: str) -> TypeLayout:
    if "*" in type_name:
        return _LEAF_LAYOUTS[POINTER]
    if type_name in _LEAF_LAYOUTS:
        return _LEAF_LAYOUTS[type_name]
    match = re.search(rf"\bstruct {type_name} \{{(.*?)(?:\}};|\b(?:template|static|__device__)\b)", source, re.DOTALL)
    if match is None:
        raise LookupError(f"a kernel parameter has the type {type_name}, which is not a supported scalar or a struct")
    member_types = {}
    for declaration in match[1].split(";")[:-1]:
        field = _FIELD.fullmatch(declaration.strip())
        if field is None:
            raise LookupError(f"{type_name} declares {declaration.strip()!r}; a declaration must be one field")
        member = _parse_type(field["type"].strip(), source)
        if field["length"]:
            elements = dict.fromkeys(range(int(field["length"])), member)
            member = _lay_out_members(f"{member.name}[{field['length']}]", elements)
        member_types[field["name"]] = member
    return _lay_out_members(type_name, member_types)


def _lay_out_members(type_name: str, member_types: Mapping[Any, TypeLayout]) -> TypeLayout:
    members = {}
    end = 0
    for key, member in member_types.items():
        offset = round_up(end, member.alignment)
        members[key] = offset, member
        end = offset + member.size
    alignment = max(member.alignment for member in member_types.values())
    return TypeLayout(type_name, round_up(end, alignment), alignment, members)


def _flatten_value(kernel: str, path: str, offset: int, layout: TypeLayout, value: Any) -> Iterator[StructField]:
    assert layout.members is not None
    values = value if isinstance(value, Mapping) else dict(enumerate(value))
    if list(values) != list(layout.members):
        raise LookupError(f"{kernel}: {layout.name} has the fields {list(layout.members)}; got {list(values)}")
    for key, (member_offset, member) in layout.members.items():
        name = f"{path}[{key}]" if isinstance(key, int) else f"{path}.{key}".lstrip(".")
        if member.members is not None:
            yield from _flatten_value(kernel, name, offset + member_offset, member, values[key])
        elif values[key] is not None or member.name in SCALAR_TYPES:
            yield StructField(name, offset + member_offset, _convert_value(kernel, name, member.name, values[key]))


def _convert_value(kernel: str, name: str, type_name: str, value: Any) -> FieldValue:
    match value:
        case Pointer() | StatusWord() if type_name == POINTER:
            return value
        case TensorMap() if type_name == TENSOR_MAP:
            return value
        case Fault() if type_name == "u32":
            return value
        case Symbol() if type_name in SCALAR_TYPES and type_name != "float":
            return SymbolicScalar(np.dtype(SCALAR_TYPES[type_name]), value)
        case float() | np.floating() if type_name == "float":
            return np.float32(value)
        case int() | np.integer() | np.bool_() if type_name in SCALAR_TYPES:
            # From a Python integer, NumPy raises OverflowError instead of wrapping.
            return SCALAR_TYPES[type_name](int(value))
    raise LookupError(f"{kernel}: the field {name} has the type {type_name}; got {value!r}")
