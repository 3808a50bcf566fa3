"""Turns a plan, its values and the addresses of its operands into the driver's launch arguments.

cuda.core's `launch` converts every argument on every call, and takes no struct. Here a launch is one buffer, which
holds the CUlaunchConfig, the kernel's arguments and the table of their addresses, and one `struct.pack_into` fills it.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np
from cuda.bindings import driver

from cudrv.core.arithmetic import round_up
from cudrv.core.plan import (
    CACHED_PLANS,
    TENSOR_MAP_BYTES,
    Argument,
    Fault,
    Launch,
    Plan,
    Pointer,
    StatusWord,
    Struct,
    StructField,
    SymbolicScalar,
    TensorMap,
)
from cudrv.core.symbolic import Symbol, list_symbols
from cudrv.runtime.bounded_cache import BoundedCache
from cudrv.runtime.context import ContextState
from cudrv.runtime.driver import check
from cudrv.runtime.plan_cache import BoundPlan
from cudrv.runtime.status import get_fault_code
from cudrv.runtime.streams import StreamState

POINTER_BYTES = 8
# cuTensorMapEncodeTiled writes to such an address, and no argument needs more.
BUFFER_ALIGNMENT = 64
CUDA_API_VERSION = 13000

# CUlaunchConfig: the grid, the block and the shared bytes, then the stream, the attributes and their count.
_CONFIG_STREAM_OFFSET = 32
_CONFIG_ATTRIBUTES_OFFSET = 40
_CONFIG_BYTES = 56
_INTEGER_FORMATS = {"b1": "?", "i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q"}
_UNIT_ELEMENT_STRIDES = (ctypes.c_uint32 * 5)(1, 1, 1, 1, 1)

# A call's sources are the operands' addresses, the status word's, the Symbols' values and the stream.
_STATUS_WORD, _STREAM = object(), object()

_PACK_SOURCE = """
def pack(sources):
    storage = buffer_type()
    storage_address = addressof(storage)
    padding = -storage_address % {alignment}
    base = storage_address + padding
    pack_into(storage, padding, {values}){encode_calls}
    return base + {config_offset}, {function}, base + {table_offset}, (storage, attributes)
"""
# No interleave, no L2 promotion, and zeros outside the tensor.
_ENCODE_SOURCE = """
    error = encode(
        byref(storage, padding + {offset}), {data_type}, {rank}, to_pointer({address}),
        byref(storage, padding + {lengths}), byref(storage, padding + {strides}), byref(storage, padding + {box}),
        element_strides, 0, {swizzle}, 0, 0,
    )
    if error:
        raise_error(error)"""

# The config, the function and the argument table for cuLaunchKernelEx, and the objects that hold their memory.
type PackedLaunch = tuple[int, int, int, object]


class _LaunchTemplate:
    """A launch with everything but its call's sources. `pack(sources)` gives the PackedLaunch."""

    def __init__(self, launch: Launch, source_indices: dict[Hashable, int], context: ContextState) -> None:
        self._function = int(context.get_kernel(launch.variant).handle)
        self._source_indices = source_indices
        self._data = bytearray()
        # By offset: the struct format, and the Python expression of the value.
        self._variables: dict[int, tuple[str, str]] = {}
        self._encode_calls: list[str] = []

        argument_offsets = [self._add_argument(_to_struct(argument)) for argument in launch.arguments]
        self._table_offset = self._reserve(POINTER_BYTES * len(argument_offsets))
        for index, offset in enumerate(argument_offsets):
            self._variables[self._table_offset + POINTER_BYTES * index] = "Q", f"base + {offset}"
        self._config_offset = self._add_config(launch)
        self.pack = self._compile_pack_function()

    def _reserve(self, nbytes: int, alignment: int = POINTER_BYTES) -> int:
        offset = round_up(len(self._data), alignment)
        self._data += bytes(offset + nbytes - len(self._data))
        return offset

    def _format_source(self, source: Any) -> str:
        key = (Symbol, id(source)) if type(source) is Symbol else source
        return f"sources[{self._source_indices[key]}]"

    def _format_address(self, source: Hashable, addend: Any) -> str:
        expression = self._format_source(source)
        if type(addend) is Symbol:
            expression += f" + {self._format_source(addend)}"
        elif addend:
            expression += f" + {int(addend)}"
        return expression

    def _set_source(self, offset: int, source: Hashable, addend: Any = 0) -> None:
        self._variables[offset] = "Q", self._format_address(source, addend)

    def _set_integer(self, offset: int, code: str, value: Any, factor: int = 1) -> None:
        if type(value) is Symbol:
            self._variables[offset] = code, self._format_source(value) + (f" * {factor}" if factor != 1 else "")
        else:
            struct.pack_into(f"<{code}", self._data, offset, value * factor)

    def _add_integers(self, code: str, values: Sequence[Any], factor: int = 1) -> int:
        itemsize = struct.calcsize(f"<{code}")
        start = self._reserve(itemsize * len(values))
        for index, value in enumerate(values):
            self._set_integer(start + itemsize * index, code, value, factor)
        return start

    def _add_argument(self, argument: Struct) -> int:
        start = self._reserve(argument.size, BUFFER_ALIGNMENT)
        for _, field_offset, value in argument.fields:
            offset = start + field_offset
            match value:
                case Pointer():
                    self._set_source(offset, value.operand, value.offset)
                case StatusWord():
                    self._set_source(offset, _STATUS_WORD)
                case Fault():
                    self._set_integer(offset, "I", get_fault_code(value.message))
                case SymbolicScalar():
                    self._set_integer(offset, _INTEGER_FORMATS[value.dtype.str[1:]], value.value)
                case TensorMap():
                    self._add_tensor_map(offset, value)
                case _:
                    self._data[offset : offset + value.nbytes] = value.tobytes()
        return start

    def _add_tensor_map(self, offset: int, tensor_map: TensorMap) -> None:
        """The driver's axes run outwards, and it takes no innermost stride."""
        view = tensor_map.view
        call = _ENCODE_SOURCE.format(
            offset=offset,
            data_type=int(getattr(driver.CUtensorMapDataType, tensor_map.data_type_name)),
            rank=len(view.shape),
            address=self._format_address(tensor_map.operand, tensor_map.offset),
            lengths=self._add_integers("Q", view.shape[::-1]),
            strides=self._add_integers("Q", view.strides[-2::-1], view.dtype.itemsize),
            box=self._add_integers("I", tensor_map.box[::-1]),
            swizzle=int(getattr(driver.CUtensorMapSwizzle, tensor_map.swizzle_name)),
        )
        self._encode_calls.append(call)

    def _add_config(self, launch: Launch) -> int:
        start = self._add_integers("I", [*launch.grid_xyz, *launch.block_xyz, launch.shared_bytes])
        self._reserve(_CONFIG_BYTES - _CONFIG_STREAM_OFFSET)
        self._set_source(start + _CONFIG_STREAM_OFFSET, _STREAM)
        # The bindings lay out the attributes. This config owns them.
        self._attribute_config = _make_attribute_config(launch)
        attribute_bytes = ctypes.string_at(self._attribute_config.getPtr(), _CONFIG_BYTES)[_CONFIG_ATTRIBUTES_OFFSET:]
        self._data[start + _CONFIG_ATTRIBUTES_OFFSET : start + _CONFIG_BYTES] = attribute_bytes
        return start

    def _compile_pack_function(self) -> Callable[[list[int]], PackedLaunch]:
        """Generated code is faster than loops over the variables. It holds only numbers, bytes and `names`."""
        formats = ["<"]
        values = []
        end = 0
        for offset, (code, expression) in sorted(self._variables.items()):
            if offset > end:
                formats.append(f"{offset - end}s")
                values.append(repr(bytes(self._data[end:offset])))
            formats.append(code)
            values.append(expression)
            end = offset + struct.calcsize(f"<{code}")
        formats.append(f"{len(self._data) - end}s")
        values.append(repr(bytes(self._data[end:])))
        source = _PACK_SOURCE.format(
            alignment=BUFFER_ALIGNMENT,
            values=", ".join(values),
            encode_calls="".join(self._encode_calls),
            config_offset=self._config_offset,
            function=self._function,
            table_offset=self._table_offset,
        )
        names = {
            "__name__": __name__,
            "buffer_type": ctypes.c_char * round_up(len(self._data) + BUFFER_ALIGNMENT, BUFFER_ALIGNMENT),
            "addressof": ctypes.addressof,
            "byref": ctypes.byref,
            "to_pointer": ctypes.c_void_p.from_param,
            "element_strides": ctypes.byref(_UNIT_ELEMENT_STRIDES),
            "pack_into": struct.Struct("".join(formats)).pack_into,
            "encode": _get_encode_function(),
            "raise_error": _raise_error,
            "attributes": self._attribute_config,
        }
        exec(source, names)
        return cast(Callable[[list[int]], PackedLaunch], names.pop("pack"))


_templates = BoundedCache[tuple[Plan, ContextState], list[_LaunchTemplate]](4 * CACHED_PLANS)


def pack_launches(bound_plan: BoundPlan, stream: StreamState, addresses: list[int]) -> list[PackedLaunch]:
    """`addresses` are the operands' and then the status word's. The result holds no memory, so it may be cached."""
    if not bound_plan.is_repeated:
        return _pack_uncached(bound_plan, stream, addresses)
    key = bound_plan, *addresses
    launches: list[PackedLaunch] | None = stream.launch_cache.get(key)
    if launches is None:
        launches = _pack_uncached(bound_plan, stream, addresses)
        stream.launch_cache.store(key, launches)
    return launches


def launch_kernels(launches: list[PackedLaunch]) -> None:
    launch_kernel = _get_launch_function()
    for config, function, arguments, _ in launches:
        error = launch_kernel(config, function, arguments, None)
        if error:
            _raise_error(error)


def _raise_error(error: int) -> None:
    check((driver.CUresult(error),))


def _pack_uncached(bound_plan: BoundPlan, stream: StreamState, addresses: list[int]) -> list[PackedLaunch]:
    key = bound_plan.plan, stream.context
    templates = _templates.get(key)
    if templates is None:
        templates = _templates.store(key, _make_templates(*key))
    sources = [*addresses, *bound_plan.numbers, stream.handle]
    return [template.pack(sources) for template in templates]


def _make_templates(plan: Plan, context: ContextState) -> list[_LaunchTemplate]:
    symbol_keys = [(Symbol, id(symbol)) for symbol in list_symbols(plan.launches)]
    sources = [*plan.operands, _STATUS_WORD, *symbol_keys, _STREAM]
    source_indices: dict[Hashable, int] = {source: index for index, source in enumerate(sources)}
    return [_LaunchTemplate(launch, source_indices, context) for launch in plan.launches]


def _to_struct(argument: Argument) -> Struct:
    if isinstance(argument, Struct):
        return argument
    if isinstance(argument, TensorMap):
        size = TENSOR_MAP_BYTES
    else:
        size = argument.nbytes if isinstance(argument, np.generic) else POINTER_BYTES
    return Struct(size, (StructField("", 0, argument),))


def _make_attribute_config(launch: Launch) -> driver.CUlaunchConfig:
    attributes = []
    if launch.dependent_launch:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if launch.cluster > 1:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dimensions = attribute.value.clusterDim
        dimensions.x, dimensions.y, dimensions.z = launch.cluster, 1, 1
        attributes.append(attribute)
    config = driver.CUlaunchConfig()
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


def _load_driver_function(name: bytes, argument_types: list[Any] | None) -> Callable[..., int]:
    """The bindings would copy each struct and array from Python objects."""
    address = check(driver.cuGetProcAddress(name, CUDA_API_VERSION, 0))
    function = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    function.argtypes = argument_types  # type: ignore[assignment]
    return function


@functools.cache
def _get_launch_function() -> Callable[..., int]:
    return _load_driver_function(b"cuLaunchKernelEx", [ctypes.c_void_p] * 4)


@functools.cache
def _get_encode_function() -> Callable[..., int]:
    """Without argument types, which are slow to convert. Integers are passed as `int`, and pointers must be typed."""
    return _load_driver_function(b"cuTensorMapEncodeTiled", None)
