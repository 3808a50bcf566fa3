"""Argument checks whose errors name the argument, its value and the rule."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cudrv.core.array_spec import Shape, ShapeLike
from cudrv.core.dtypes import DType, to_numpy_dtype
from cudrv.core.symbolic import to_index


def to_shape(shape: ShapeLike) -> Shape:
    lengths = tuple(map(to_index, shape if isinstance(shape, Iterable) else (shape,)))
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape is {lengths}; lengths must not be negative")
    return lengths


def to_dtype(name: str, value: Any, allowed: Sequence[DType]) -> DType:
    """`value` as one of the `allowed` types, or a TypeError that names the argument."""
    try:
        dtype: DType | None = to_numpy_dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in allowed:
        shown = repr(value) if dtype is None else dtype
        raise TypeError(f"{name} is {shown}; it must be one of these types: {', '.join(map(str, allowed))}")
    return dtype


def to_count(name: str, value: int, maximum: int, minimum: int = 1) -> int:
    """As a Python integer, since NumPy's overflow in the arithmetic on sizes."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} is {value}; it must be from {minimum} to {maximum}")
    return to_index(value)


def check_identifier(name: str, value: object) -> None:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,62}", value):
        raise ValueError(
            f"{name} is {value!r}; it must be a C identifier of up to 63 characters that starts with a letter"
        )


def check_flags(**flags: object) -> None:
    """Text such as "no" would otherwise count as true."""
    for name, value in flags.items():
        if not isinstance(value, int | np.integer | np.bool_):
            raise TypeError(f"{name} is {value!r}; it must be true or false")


def check_class(name: str, value: object, expected: type) -> None:
    """Names the module too, since each reference has a class of the same name."""
    if not isinstance(value, expected):
        actual = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(f"{name} is a {actual}; it must be a cudrv.{expected.__name__}")
