"""The buffer of a launch has the layout that the bindings give the driver's structs. Needs no GPU."""

import ctypes
import struct
import types

import numpy as np
from cuda.bindings import driver

from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import F16, I32
from cudrv.core.plan import DeviceProperties, Launch, Pointer, Struct, StructField, SymbolicScalar, TensorMap, Variant
from cudrv.runtime import launch
from cudrv.runtime.bounded_cache import BoundedCache
from cudrv.runtime.driver import SUCCESS
from cudrv.runtime.plan_cache import get_bound_plan
from cudrv.runtime.signature import get_signature

STREAM_HANDLE, FUNCTION_HANDLE, ADDRESS = 0x1234, 0x5678, 0x7F00_0000_7000


class MockContext:
    def get_kernel(self, variant):
        return types.SimpleNamespace(handle=FUNCTION_HANDLE)


def plan_example(builder):
    x = builder.get_input("x")
    row_count = x.shape[0]
    count = np.int32(row_count) if type(row_count) is int else SymbolicScalar(I32, row_count)
    fields = StructField("last", 0, Pointer("x", 2 * row_count)), StructField("count", 12, count)
    arguments = np.float16(1.5), Struct(16, fields), TensorMap("x", x, (8, 16), 64, offset=16 * x.shape[0])
    return [Launch(Variant("example", ()), (4 * row_count, 2), (32,), arguments, shared_bytes=100, cluster=4)]


def test_each_size_is_bound_into_the_config_the_arguments_and_the_tensor_map(monkeypatch):
    encoded = []

    def encode(target, data_type, rank, address, lengths, strides, box, element_strides, *enumerations):
        arrays = ctypes.string_at(lengths, 16), ctypes.string_at(strides, 8), ctypes.string_at(box, 8)
        encoded[:] = target, data_type, rank, address, struct.unpack("<3Q2I", b"".join(arrays)), enumerations
        return 0

    pointer, integer = ctypes.c_void_p, ctypes.c_int
    callback = ctypes.CFUNCTYPE(integer, pointer, integer, integer, *[pointer] * 5, *[integer] * 4)(encode)
    monkeypatch.setattr(driver, "cuGetProcAddress", lambda *_: (SUCCESS, ctypes.cast(callback, pointer).value))
    monkeypatch.setattr(launch, "_get_encode_function", launch._get_encode_function.__wrapped__)
    stream = types.SimpleNamespace(context=MockContext(), handle=STREAM_HANDLE, launch_cache=BoundedCache(4))
    for row_count, column_count in [(10, 64), (11, 128), (12, 256)]:
        operands = {"x": get_signature(ArraySpec.dense((row_count, column_count), F16), False)}
        bound_plan = get_bound_plan(plan_example, DeviceProperties(), operands, ())
        ((config_address, function, table_address, _storage),) = launch.pack_launches(bound_plan, stream, [ADDRESS, 0])

        config = driver.CUlaunchConfig(config_address)
        assert (config.gridDimX, config.gridDimY, config.gridDimZ) == (4 * row_count, 2, 1)
        assert (config.blockDimX, config.blockDimZ, config.sharedMemBytes) == (32, 1, 100)
        assert (int(config.hStream), config.numAttrs, function) == (STREAM_HANDLE, 2, FUNCTION_HANDLE)
        attributes_address = ctypes.c_void_p.from_address(config_address + 40).value
        cluster = driver.CUlaunchAttribute(attributes_address + 72)
        assert cluster.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        assert cluster.value.clusterDim.x == 4

        half, fields, tensor_map = (ctypes.c_void_p * 3).from_address(table_address)
        assert ctypes.string_at(half, 2) == np.float16(1.5).tobytes()
        assert struct.unpack("<Qii", ctypes.string_at(fields, 16)) == (ADDRESS + 2 * row_count, 0, row_count)
        geometry = column_count, row_count, 2 * column_count, 16, 8
        assert encoded == [tensor_map, 1, 2, ADDRESS + 16 * row_count, geometry, (0, 2, 0, 0)]
        assert tensor_map % 64 == 0
