"""Runs a bundle's steps on mock_driver.c, and compares what they launch with plans."""

import json
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudrv.core.arithmetic import round_up
from cudrv.core.dtypes import I32
from cudrv.core.plan import TENSOR_MAP_BYTES, Fault, Plan, Pointer, StatusWord, Struct, TensorMap
from cudrv.export.manifest import read_manifest
from cudrv.runtime.compiler import get_cubin
from tools.run_bundle import make_bundle_flags, make_compile_command

SOURCE = Path(__file__).with_suffix(".c")
# The values of CUtensorMapDataType by item size, and of CUtensorMapSwizzle by bytes.
TENSOR_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
SWIZZLE_MODES = {0: 0, 32: 1, 64: 2, 128: 3}
CUDA_ERROR_INVALID_VALUE = 1


class Call(NamedTuple):
    """A call of a step, and the plan with plain integers that it must launch. With None it must be rejected."""

    step: str
    plan: Plan | None
    token_count: int = 0
    has_null_operand: bool = False


def assert_c_launches_plans(bundle_directory, calls, language="c99"):
    steps = {step["name"]: step for step in read_manifest(bundle_directory)["steps"]}
    launches = [launch for call in calls if call.plan for launch in call.plan.launches]
    cubins = {variant: get_cubin(variant) for variant in {launch.variant for launch in launches}}
    faults = {value for launch in launches for value in launch.field_values if isinstance(value, Fault)}
    script = "".join(_format_call(call, list(steps).index(call.step), cubins) for call in calls)
    events = _run_program(bundle_directory, language, len(faults), script)

    def select_events(*names):
        return [event for event in events if event["event"] in names]

    (status_word,) = select_events("status_word")
    uploads = {event["address"]: bytes.fromhex(event["data"]) for event in select_events("upload")}
    kernels = {
        (event["entry"], bytes.fromhex(event["cubin"])): event["kernel_index"] for event in select_events("first_use")
    }
    packer = _ArgumentPacker(
        status_word["address"],
        {bytes.fromhex(event["message"]).decode(): event["code"] for event in select_events("fault")},
    )
    actual_events = iter(select_events("launch", "synchronize", "return"))
    for call in calls:
        expected = []
        if call.plan:
            addresses = _get_addresses(call, steps[call.step], uploads)
            for launch in call.plan.launches:
                kernel_index = kernels[launch.variant.kernel, cubins[launch.variant]]
                arguments = [packer.pack_argument(argument, addresses).hex() for argument in launch.arguments]
                expected.append(_make_launch_event(launch, kernel_index, arguments))
            expected += [{"event": "synchronize"}] if call.plan.waits else []
        expected.append({"event": "return", "error": 0 if call.plan else CUDA_ERROR_INVALID_VALUE})
        actual = [next(actual_events) for _ in expected]
        assert actual == expected, f"{call.step} at token_count {call.token_count}: {actual} != {expected}"


def _format_call(call, step_index, cubins):
    numbers = [step_index, call.token_count, int(call.has_null_operand)]
    for launch in call.plan.launches if call.plan else ():
        numbers += len(cubins[launch.variant]), len(launch.arguments), *map(_get_byte_count, launch.arguments)
    return " ".join(map(str, numbers)) + "\n"


def _run_program(bundle_directory, language, fault_count, script):
    program = bundle_directory.parent / "program"
    flags = make_bundle_flags(bundle_directory)
    subprocess.run([*make_compile_command(language, SOURCE), *flags, "-o", program], check=True)
    output = subprocess.check_output([program, str(fault_count)], input=script, text=True)
    return [json.loads(line) for line in output.splitlines()]


def _get_addresses(call, step, uploads):
    """A constant that depends on the token count is a row of a table."""
    entries = {entry["name"]: entry for entry in step["operands"]}
    names = [name for name, entry in entries.items() if "values" not in entry]
    addresses = {name: (1 + names.index(name.replace(".", "_"))) << 40 for name in call.plan.variable_operands}
    for name, values in call.plan.constants.items():
        data = np.array(values, I32).tobytes()
        if entries[name]["values"] == list(values):
            (addresses[name],) = (address for address, uploaded in uploads.items() if uploaded == data)
        else:
            offset = call.token_count * round_up(len(data), 16)
            addresses[name] = next(base + offset for base, table in uploads.items() if table.startswith(data, offset))
    return addresses


def _make_launch_event(launch, kernel_index, arguments):
    return {
        "event": "launch",
        "kernel_index": kernel_index,
        "grid": [*launch.grid, 1, 1][:3],
        "block": [*launch.block, 1, 1][:3],
        "cluster": launch.cluster,
        "shared_bytes": launch.shared_bytes,
        "dependent_launch": launch.dependent_launch,
        "arguments": arguments,
    }


def _get_byte_count(argument):
    if isinstance(argument, Struct | np.generic):
        return argument.size if isinstance(argument, Struct) else argument.nbytes
    return {Pointer: 8, StatusWord: 8, Fault: 4, TensorMap: TENSOR_MAP_BYTES}[type(argument)]


class _ArgumentPacker(NamedTuple):
    status_address: int
    fault_codes: dict[str, int]

    def pack_argument(self, argument, addresses):
        match argument:
            case Struct():
                packed = bytearray(argument.size)
                for _, offset, value in argument.fields:
                    data = self.pack_argument(value, addresses)
                    packed[offset : offset + len(data)] = data
                return packed
            case Pointer():
                return struct.pack("<Q", addresses[argument.operand] + argument.offset)
            case TensorMap():
                return _pack_tensor_map(argument, addresses[argument.operand] + argument.offset)
            case StatusWord():
                return struct.pack("<Q", self.status_address)
            case Fault():
                return struct.pack("<I", self.fault_codes[argument.message.format(value=-7)])
            case _:
                return argument.tobytes()


def _pack_tensor_map(tensor_map, address):
    """Returns the bytes of a MockTensorMap."""

    def pad_reversed(values, length):
        return [*reversed(values), *[0] * (length - len(values))]

    view = tensor_map.view
    rank = len(view.shape)
    return struct.pack(
        "<Q3B5x5Q4Q5I5I",
        address,
        TENSOR_MAP_TYPES[view.dtype.itemsize],
        rank,
        SWIZZLE_MODES[tensor_map.swizzle],
        *pad_reversed(view.shape, 5),
        *pad_reversed([stride * view.dtype.itemsize for stride in view.strides[:-1]], 4),
        *pad_reversed(tensor_map.box, 5),
        *pad_reversed([1] * rank, 5),
    )
