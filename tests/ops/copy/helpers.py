"""Seeded random copies."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cudrv.core.dtypes import BF16, E4M3, F16, F32, FLOAT_TYPES, U8
from cudrv.ops.copy.spec import INTEGER_TYPES
from tests.helpers import make_random_chooser

PLAIN_PAIRS = [(np.dtype(dtype),) * 2 for dtype in (E4M3, BF16, F32, np.float64, np.complex128)]
FLOAT_PAIRS = list(itertools.permutations(FLOAT_TYPES, 2))
INTEGER_PAIRS = list(itertools.permutations(INTEGER_TYPES, 2))
COMMON_PAIRS = [*PLAIN_PAIRS, (F32, BF16), (F16, F32)]


class RandomView(NamedTuple):
    """`select` takes a NumPy or device array of `storage_shape`, and returns the view."""

    storage_shape: tuple[int, ...]
    select: Callable


def make_random_bits(shape, dtype, seed=0):
    byte_count = int(np.prod(shape)) * dtype.itemsize
    return np.random.default_rng(seed).integers(0, 256, byte_count, U8).view(dtype).reshape(shape)


def make_random_views(seed):
    """A source view and an output view of one shape."""
    rng, choose = make_random_chooser(seed)
    shape = choose(
        (int(rng.integers(1, 20000)),),
        (choose(1, 3, 16, 64, 130), choose(2, 48, 65, 300, 4200)),
        (choose(1, 2, 5), choose(7, 32, 100), choose(16, 33, 128)),
        tuple(rng.integers(1, 5, rng.integers(0, 7)).tolist()),
    )
    return _make_random_view(shape, rng, choose), _make_random_view(shape, rng, choose)


def _make_random_view(shape, rng, choose):
    is_regular = choose(True, False)
    order = choose(range(len(shape)), rng.permutation(len(shape)).tolist())
    storage_shape, key = [], []
    for axis in order:
        step = 1 if is_regular else choose(1, 1, -1, 2, -3)
        margin = choose(0, 0, 16 if len(shape) < 4 else 0) if is_regular else choose(0, 1, 3)
        extent = (shape[axis] - 1) * abs(step) + 1
        storage_shape.append(margin + extent)
        key.append(slice(margin, None, step) if step > 0 else slice(extent - 1, None, step))
    inverse_order = np.argsort(order).tolist()
    return RandomView(tuple(storage_shape), lambda storage: storage[*key, ...].transpose(*inverse_order))
