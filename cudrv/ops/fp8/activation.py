"""Activation: a gated activation function and its parameters."""

import dataclasses
import math
from typing import Any

import numpy as np

ACTIVATION_NAMES = ("swiglu", "geglu")
MAX_FLOAT32 = float(np.finfo(np.float32).max)
# 0.5 * (1 + tanh(z)) is sigmoid(2 * z), so these are twice the coefficients of GELU's tanh form.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@dataclasses.dataclass(frozen=True)
class Activation:
    """A function of a gate and an up value. Pass one as `activation`. Its numbers are stored as Python floats.

    With `g = min(gate, limit)` and `u = clip(up, -limit, limit) + up_bias`, "swiglu" is `g * sigmoid(slope * g) * u`,
    and "geglu" is `gelu(g) * u`, with GELU in its tanh form. No gradient passes through a clamped value.

    Attributes:
        name: "swiglu" or "geglu".
        limit: A positive bound, or None for no clamping.
        slope: A positive factor inside the sigmoid. It must be 1 for "geglu".
        up_bias: Added to the clamped up value.
    """

    name: str = "swiglu"
    limit: float | None = None
    slope: float = 1.0
    up_bias: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in ACTIVATION_NAMES:
            raise ValueError(f"the activation's name is {self.name!r}; it must be 'swiglu' or 'geglu'")
        if self.limit is not None:
            object.__setattr__(self, "limit", _to_positive_float("limit", self.limit))
        object.__setattr__(self, "slope", _to_positive_float("slope", self.slope))
        object.__setattr__(self, "up_bias", _to_finite_float("up_bias", self.up_bias))
        if self.name == "geglu" and self.slope != 1:
            raise ValueError(f"slope is {self.slope}; it must be 1 for 'geglu'")


type ActivationLike = str | Activation


def to_activation(activation: ActivationLike) -> Activation:
    """A name stands for that activation with the default parameters."""
    if isinstance(activation, Activation):
        return activation
    if activation not in ACTIVATION_NAMES:
        raise ValueError(f"activation is {activation!r}; it must be 'swiglu', 'geglu' or a cudrv.Activation")
    return Activation(activation)


def get_sigmoid_coefficients(activation: Activation) -> tuple[float, float]:
    """`linear` and `cubic`, such that the activated gate is `g * sigmoid(g * (linear + cubic * g * g))`."""
    return (GELU_LINEAR, GELU_CUBIC) if activation.name == "geglu" else (activation.slope, 0.0)


def get_float32_limit(activation: Activation) -> float:
    """The limit with which the kernels compare. Infinity if there is none."""
    return math.inf if activation.limit is None else float(np.float32(activation.limit))


def _to_finite_float(name: str, value: Any) -> float:
    if not (isinstance(value, (int, float)) or hasattr(value, "__float__")):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    number = float(value)
    if not -MAX_FLOAT32 <= number <= MAX_FLOAT32:
        raise ValueError(f"{name} is {number}; it must be a finite float32")
    return number


def _to_positive_float(name: str, value: Any) -> float:
    number = _to_finite_float(name, value)
    if number <= 0:
        raise ValueError(f"{name} is {number}; it must be positive")
    return number
