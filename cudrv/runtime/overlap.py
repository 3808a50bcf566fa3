"""Refuses an output that shares memory with another operand."""

import itertools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cudrv.core.array_spec import ArraySpec
from cudrv.runtime.signature import ArraySignature


def check_no_overlap(operands: Mapping[str, ArraySignature], addresses: Sequence[int], written: Sequence[str]) -> None:
    """`addresses` begins with those of `operands`, in order. `written` are the names of the outputs among them."""
    ranges = []
    for signature, address in zip(operands.values(), addresses, strict=False):
        low, high = signature.byte_range
        ranges.append((address + low, address + high))
    ranges.sort()
    bounds = [*itertools.chain(*ranges)]
    # Disjoint ranges have their bounds in order.
    if bounds == sorted(bounds):
        return
    arrays = {name: _make_alias(addresses[index], each.spec) for index, (name, each) in enumerate(operands.items())}
    for name, other in itertools.product(written, arrays):
        if name != other and np.shares_memory(arrays[name], arrays[other]):
            raise ValueError(f"{name} overlaps {other}; an output must not share memory with another operand")


def _make_alias(address: int, spec: ArraySpec) -> np.ndarray[Any, Any]:
    """A NumPy array at the device address, for NumPy's exact overlap test. It must never be read."""
    itemsize = spec.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address or 1, True),
        "typestr": f"|V{itemsize}",
        "shape": spec.shape,
        "strides": tuple(stride * itemsize for stride in spec.strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
