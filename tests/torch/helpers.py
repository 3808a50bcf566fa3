"""Operands for cudrv.torch. Importing this module skips the test module if PyTorch is not installed."""

import importlib

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, to_numpy_dtype
from tests.helpers import assert_same_bits

torch = pytest.importorskip("torch")
ops = importlib.import_module("cudrv.torch")


def make_integer_array(*shape, dtype=BF16, limit=4, seed=0):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-limit, limit + 1, shape).astype(dtype)


def make_host_weight(seed=0):
    """[32, 128] integers. Each block holds 127, so its scale is 1."""
    matrix = make_integer_array(32, 128, dtype=np.float32, seed=seed)
    matrix[:, ::32] = 127
    return reference.QuantizedWeight.from_float(matrix, "q8_0")


def to_weight(host_weight, device_type):
    """On the CPU, each matrix of the packed buffer starts with the file's blocks, as the emulation expects."""
    layout = host_weight.layout
    if device_type == "cuda":
        return ops.QuantizedWeight.from_blocks(host_weight.blocks, layout.quant, host_weight.shape)
    expert_shape = host_weight.shape[:-2]
    packed = np.zeros((*expert_shape, *layout.packed_shape), np.uint8)
    packed.reshape(*expert_shape, -1)[..., : layout.file_bytes] = host_weight.blocks.reshape(*expert_shape, -1)
    return ops.QuantizedWeight(cudrv.QuantizedWeight(layout, False, packed, host_weight.expert_count))


def to_tensor(array, device_type):
    integers = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return integers.view(getattr(torch, array.dtype.name)).to(device_type)


def to_numpy(tensor):
    """A view, if the tensor is on the CPU."""
    integer_dtype = getattr(torch, f"int{8 * tensor.element_size()}")
    return tensor.detach().view(integer_dtype).cpu().numpy().view(to_numpy_dtype(tensor.dtype))


def assert_same_tensors(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_same_bits(to_numpy(actual_tensor), to_numpy(expected_tensor))


def fill_new_results(monkeypatch, byte):
    """Makes the ops' results start as this byte, so that elements that no kernel writes have known values."""
    get_stream = ops.library._get_active_stream

    def get_filling_stream(tensor):
        stream = get_stream(tensor)

        def allocate_filled(spec):
            result = stream.allocate_tensor(spec)
            result.view(-1).view(torch.uint8).fill_(byte)
            return result

        return stream._replace(allocate_tensor=allocate_filled)

    monkeypatch.setattr(ops.library, "_get_active_stream", get_filling_stream)
