"""Plans to the manifest's steps."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cudrv.core.array_spec import ArraySpec
from cudrv.core.count_expression import evaluate_counts, get_expression
from cudrv.core.plan import Argument, Fault, Launch, Plan, Pointer, StatusWord, Struct, SymbolicScalar, TensorMap
from cudrv.core.variable_plan import VariablePlan, list_counts, make_span_expression
from cudrv.export.expressions import encode_expression
from cudrv.export.manifest import Json

# The file name of each variant.
type CubinFiles = Mapping[Any, str]


def encode_step(name: str, plan: Plan, cubin_files: CubinFiles) -> Json:
    """Returns the manifest's entry for `plan`."""
    step = {"name": name, "waits": plan.waits, "operands": [_encode_operand(each, plan) for each in plan.operands]}
    if not isinstance(plan, VariablePlan):
        return step | {"launches": [_encode_launch(launch, cubin_files) for launch in plan.launches]}
    size_classes = [
        {
            "conditions": list(map(encode_expression, size_class.conditions)),
            "launches": [_encode_launch(launch, cubin_files) for launch in size_class.value],
        }
        for size_class in plan.size_classes
    ]
    return step | {"max_token_count": plan.max_token_count, "size_classes": size_classes}


def _encode_operand(name: str, plan: Plan) -> Json:
    spec = plan.operands[name]
    counts = list_counts(plan)
    span = make_span_expression(spec, counts)
    entry = {"name": _to_identifier(name), **_encode_spec(spec), "bytes": encode_expression(span)}
    if isinstance(plan, VariablePlan):
        entry["max_bytes"] = int(evaluate_counts(span, counts).max())
    entry["use"] = "add" if name in plan.accumulated else "write" if name in plan.written else "read"
    if name in plan.constants:
        entry["values"] = _encode_sizes(plan.constants[name])
    return entry


def _encode_launch(launch: Launch, cubin_files: CubinFiles) -> Json:
    return {
        "cubin": cubin_files[launch.variant],
        "entry": launch.variant.kernel,
        "grid": _encode_sizes(launch.grid_xyz),
        "block": _encode_sizes(launch.block_xyz),
        "cluster": _encode_size(launch.cluster),
        "shared_bytes": _encode_size(launch.shared_bytes),
        "dependent_launch": bool(launch.dependent_launch),
        "arguments": list(map(_encode_argument, launch.arguments)),
    }


def _encode_argument(argument: Argument) -> Json:
    match argument:
        case Struct(size, fields):
            # The value is nested because a pointer has an `offset` of its own.
            entries = [
                {"name": name, "offset": offset, "value": _encode_argument(value)} for name, offset, value in fields
            ]
            return {"type": "struct", "bytes": size, "fields": entries}
        case Pointer(operand, offset):
            return {"type": "pointer", "operand": _to_identifier(operand), "offset": _encode_size(offset)}
        case TensorMap(operand, view, box, swizzle, offset):
            geometry = {**_encode_spec(view), "box": _encode_sizes(box), "swizzle": _encode_size(swizzle)}
            return {
                "type": "tensor_map",
                "operand": _to_identifier(operand),
                "offset": _encode_size(offset),
                **geometry,
            }
        case StatusWord():
            return {"type": "status_word"}
        case Fault(message):
            return {"type": "fault", "message": message}
        case SymbolicScalar(dtype, value):
            return {"type": dtype.name, "value": _encode_size(value)}
        case _:
            return _encode_scalar(argument)


def _encode_scalar(scalar: np.generic) -> Json:
    """As a number if any language can restore its bits from that, and otherwise as bytes."""
    if scalar.dtype.kind in "biu":
        return {"type": scalar.dtype.name, "value": scalar.item()}
    if isinstance(scalar, np.float32 | np.float64) and not math.isnan(number := float(scalar)):
        # JSON has no literal for an infinity.
        return {"type": scalar.dtype.name, "value": number if math.isfinite(number) else str(number)}
    return {"type": "bytes", "value": scalar.tobytes().hex()}


def _encode_spec(spec: ArraySpec) -> Json:
    shape, strides = _encode_sizes(spec.shape), _encode_sizes(spec.strides)
    return {"shape": shape, "dtype": spec.dtype.name, "strides": strides, "aligned": spec.aligned}


def _encode_size(size: Any) -> Any:
    return encode_expression(get_expression(size))


def _encode_sizes(sizes: Iterable[Any]) -> list[Any]:
    return list(map(_encode_size, sizes))


def _to_identifier(operand: str) -> str:
    return operand.replace(".", "_")
