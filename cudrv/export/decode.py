"""The manifest's steps to plans, in any readable format. Each expression is checked at every token count."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from cudrv.core.array_spec import ArraySpec
from cudrv.core.count_expression import Counts, check_counts, evaluate_counts
from cudrv.core.dtypes import I32, DType
from cudrv.core.plan import (
    Argument,
    Cubin,
    Fault,
    FieldValue,
    Launch,
    Plan,
    Pointer,
    StatusWord,
    Struct,
    StructField,
    SymbolicScalar,
    TensorMap,
)
from cudrv.core.symbolic import Symbol, Trace
from cudrv.core.token_range import MAX_TOKEN_COUNT, SizeClass, make_size
from cudrv.core.validation import to_count
from cudrv.core.variable_plan import LaunchClass, VariablePlan
from cudrv.export.expressions import decode_expression
from cudrv.export.manifest import Json

_INT64_RANGE = -(2**63), 2**63 - 1
_LENGTH_RANGE = 0, 2**63 - 1
_DIMENSION_RANGE = 1, 2**31 - 1
_SHARED_BYTES_RANGE = 0, 2**31 - 1


def decode_step(step: Json, files: Mapping[str, bytes]) -> Plan:
    """Returns the plan of a manifest's `step`. `files` maps file names to their contents.

    Raises:
        ValueError: An expression is malformed, or is undefined or out of range at some token count.
    """
    is_variable = "size_classes" in step
    max_token_count = to_count("max_token_count", step["max_token_count"], MAX_TOKEN_COUNT) if is_variable else 0
    decoder = _Decoder(np.arange(max_token_count + 1), files)
    entries = {operand["name"]: operand for operand in step["operands"]}
    fields: dict[str, Any] = {
        "operands": {name: decoder.decode_spec(entry) for name, entry in entries.items()},
        "written": tuple(name for name, entry in entries.items() if entry["use"] != "read"),
        "accumulated": tuple(name for name, entry in entries.items() if entry["use"] == "add"),
        "constants": {
            name: decoder.decode_sizes(name, entry["values"], _get_range(I32))
            for name, entry in entries.items()
            if "values" in entry
        },
        "waits": step["waits"],
    }
    if is_variable:
        size_classes = tuple(_decode_size_classes(step["size_classes"], decoder.counts, files))
        launches = tuple(launch for size_class in size_classes for launch in size_class.value)
        plan: Plan = VariablePlan(launches, **fields, size_classes=size_classes, max_token_count=max_token_count)
    else:
        plan = Plan(tuple(map(decoder.decode_launch, step["launches"])), **fields)
    for value in (value for launch in plan.launches for value in launch.field_values):
        if isinstance(value, Pointer | TensorMap) and value.operand not in entries:
            raise ValueError(f"a launch uses {value.operand!r}, which is not an operand")
    return plan


def _decode_size_classes(entries: list[Json], remaining: Counts, files: Mapping[str, bytes]) -> Iterator[LaunchClass]:
    for index, entry in enumerate(entries):
        conditions = tuple(map(decode_expression, entry["conditions"]))
        counts = remaining
        for condition in conditions:
            counts = counts[evaluate_counts(condition, counts) != 0]
        if not counts.size:
            raise ValueError(f"size class {index} has no token count")
        yield SizeClass(counts, conditions, tuple(map(_Decoder(counts, files).decode_launch, entry["launches"])))
        remaining = np.setdiff1d(remaining, counts, assume_unique=True)
    if remaining.size:
        raise ValueError(f"token_count {remaining[0]} is in no size class")


class _Decoder:
    """Decodes the entries that apply at `counts`. A Symbol gets its value at the last of them."""

    def __init__(self, counts: Counts, files: Mapping[str, bytes]) -> None:
        self.counts = counts
        self._files = files
        self._trace = Trace()

    def decode_size(self, name: str, entry: Any, limits: tuple[int, int] = _INT64_RANGE) -> Any:
        expression = decode_expression(entry)
        values = evaluate_counts(expression, self.counts)
        low, high = limits
        check_counts((low <= values) & (values <= high), self.counts, f"{name} must be from {low} to {high}")
        return make_size(expression, self.counts, self._trace)

    def decode_sizes(self, name: str, entries: Iterable[Any], limits: tuple[int, int]) -> tuple[Any, ...]:
        return tuple(self.decode_size(name, entry, limits) for entry in entries)

    def decode_spec(self, entry: Json) -> ArraySpec:
        shape = self.decode_sizes("a length", entry["shape"], _LENGTH_RANGE)
        strides = self.decode_sizes("a stride", entry["strides"], _INT64_RANGE)
        return ArraySpec(shape, np.dtype(entry["dtype"]), strides, entry["aligned"])

    def decode_launch(self, entry: Json) -> Launch:
        return Launch(
            Cubin(entry["entry"], self._files[entry["cubin"]]),
            self.decode_sizes("a grid dimension", entry["grid"], _DIMENSION_RANGE),
            self.decode_sizes("a block dimension", entry["block"], _DIMENSION_RANGE),
            tuple(self._decode_argument(index, argument) for index, argument in enumerate(entry["arguments"])),
            self.decode_size("shared_bytes", entry["shared_bytes"], _SHARED_BYTES_RANGE),
            self.decode_size("cluster", entry["cluster"], _DIMENSION_RANGE),
            entry.get("dependent_launch", True),
        )

    def _decode_argument(self, index: int, entry: Json) -> Argument:
        if entry["type"] != "struct":
            return self._decode_value(f"argument {index}", entry)
        fields = (
            StructField(field["name"], field["offset"], self._decode_value(field["name"], field["value"]))
            for field in entry["fields"]
        )
        return Struct(entry["bytes"], tuple(fields))

    def _decode_value(self, name: str, entry: Json) -> FieldValue:
        match entry["type"]:
            case "pointer":
                return Pointer(entry["operand"], self.decode_size(name, entry["offset"]))
            case "tensor_map":
                box = self.decode_sizes("a box length", entry["box"], _DIMENSION_RANGE)
                swizzle = to_count("swizzle", entry["swizzle"], 128, minimum=0)
                offset = self.decode_size(name, entry.get("offset", 0))  # absent before format 3
                return TensorMap(entry["operand"], self.decode_spec(entry), box, swizzle, offset)
            case "status_word":
                return StatusWord()
            case "fault":
                return Fault(entry["message"])
            case "bytes":
                return np.void(bytes.fromhex(entry["value"]))
            case dtype_name:
                return self._decode_scalar(name, np.dtype(dtype_name), entry["value"])

    def _decode_scalar(self, name: str, dtype: DType, entry: Any) -> FieldValue:
        if dtype.kind in "biu" and not isinstance(entry, int):
            symbol: Symbol = self.decode_size(name, entry, _get_range(dtype))
            return SymbolicScalar(dtype, symbol)
        scalar: np.generic = dtype.type(entry)
        return scalar


def _get_range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
