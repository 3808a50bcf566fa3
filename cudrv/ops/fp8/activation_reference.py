"""The gated activations and their gradients, in float64."""

import numpy as np

from cudrv.ops.common.rounding import HostArray
from cudrv.ops.fp8.activation import (
    Activation,
    ActivationLike,
    get_float32_limit,
    get_sigmoid_coefficients,
    to_activation,
)


def gated_activation(x: HostArray, activation: ActivationLike, row_weights: HostArray | None = None) -> HostArray:
    """Computes `activation(gate, up) * row_weights`.

    Args:
        x: [rows, 2K], gate followed by up.
        activation: "swiglu", "geglu" or an Activation.
        row_weights: [rows], of any floating-point type. The default is 1.

    Returns:
        float64 [rows, K].

    Raises:
        ValueError: `activation` is invalid.
    """
    activation = to_activation(activation)
    gate, up = np.split(x.astype(np.float64), 2, axis=1)
    with np.errstate(all="ignore"):
        gate_factor, _ = _compute_gate_factor(gate, activation)
        return _apply_weights(gate_factor * _compute_up_factor(up, activation), row_weights)


def gated_activation_backward(
    x: HostArray, grad: HostArray, activation: ActivationLike, row_weights: HostArray | None = None
) -> HostArray:
    """Computes the gradient of `gated_activation` with respect to `x`. It is 0 for a value that exceeds the limit.

    Args:
        x: [rows, 2K], gate followed by up.
        grad: [rows, K], the gradient of `gated_activation(x, activation, row_weights)`.
        activation: "swiglu", "geglu" or an Activation.
        row_weights: [rows], of any floating-point type. The default is 1.

    Returns:
        float64 [rows, 2K].

    Raises:
        ValueError: `activation` is invalid.
    """
    activation = to_activation(activation)
    limit = get_float32_limit(activation)
    gate, up = np.split(x.astype(np.float64), 2, axis=1)
    grad = grad.astype(np.float64)
    with np.errstate(all="ignore"):
        gate_factor, gate_derivative = _compute_gate_factor(gate, activation)
        gate_grad = np.where(gate > limit, 0, gate_derivative * _compute_up_factor(up, activation) * grad)
        up_grad = gate_factor * np.where(np.abs(up) > limit, 0, grad)
        return _apply_weights(np.hstack([gate_grad, up_grad]), row_weights)


def swiglu(x: HostArray, row_weights: HostArray | None = None) -> HostArray:
    """Computes `silu(gate) * up * row_weights`.

    Args:
        x: [rows, 2K], gate followed by up.
        row_weights: [rows], of any floating-point type. The default is 1.

    Returns:
        float64 [rows, K].
    """
    return gated_activation(x, "swiglu", row_weights)


def swiglu_backward(x: HostArray, grad: HostArray, row_weights: HostArray | None = None) -> HostArray:
    """Computes the gradient of `swiglu` with respect to `x`.

    Args:
        x: [rows, 2K], gate followed by up.
        grad: [rows, K], the gradient of `swiglu(x, row_weights)`.
        row_weights: [rows], of any floating-point type. The default is 1.

    Returns:
        float64 [rows, 2K].
    """
    return gated_activation_backward(x, grad, "swiglu", row_weights)


def _compute_gate_factor(gate: HostArray, activation: Activation) -> tuple[HostArray, HostArray]:
    """The activated gate, and its derivative with respect to the clamped gate."""
    linear, cubic = get_sigmoid_coefficients(activation)
    clamped = np.minimum(gate, get_float32_limit(activation))
    cubic_term = cubic * clamped**2 if cubic else 0  # 0 times an infinite gate would be NaN
    sigmoid = 1 / (1 + np.exp(-clamped * (linear + cubic_term)))
    factor = clamped * sigmoid
    return factor, sigmoid + factor * (1 - sigmoid) * (linear + 3 * cubic_term)


def _compute_up_factor(up: HostArray, activation: Activation) -> HostArray:
    limit = get_float32_limit(activation)
    clamped: HostArray = np.clip(up, -limit, limit)
    # Adding 0 would change -0 to 0.
    return clamped + activation.up_bias if activation.up_bias else clamped


def _apply_weights(values: HostArray, row_weights: HostArray | None) -> HostArray:
    return values if row_weights is None else values * row_weights.astype(np.float64)[:, None]
