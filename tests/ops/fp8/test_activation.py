"""Activation, its references, and the clamped, parameterized and GeGLU forms of `group_quantize`."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F32
from cudrv.ops.common.family import get_launched_variants, make_placeholder
from cudrv.ops.fp8.activation import Activation, to_activation
from cudrv.ops.fp8.activation_reference import gated_activation, gated_activation_backward
from tests.helpers import GuardedAllocator, make_dry_run, make_normal_array
from tests.ops.fp8.helpers import DIRECTIONS, check_activation, quantize_on_device_and_host

RAGGED = [130, 0, 17, 140]
CLAMPED = Activation(limit=2.5, slope=1.702, up_bias=1)
# The activation, gate, up and the result.
KNOWN_VALUES = [
    (Activation(limit=10), 20, -30, -99.99546),
    (Activation(limit=7, slope=1.702, up_bias=1), 20, 30, 55.99963),
    (Activation("geglu"), -3, 1, -0.00363739),
]
limits, up_biases = st.none() | st.floats(0.5, 8), st.floats(-2, 2)
any_activation = st.builds(Activation, st.just("swiglu"), limits, st.floats(0.25, 4), up_biases) | st.builds(
    Activation, st.just("geglu"), limits, st.just(1), up_biases
)


def make_constant_input(gates, ups, width=128):
    """A row for each gate and up value, in which every column is the same."""
    return np.repeat(np.array([gates, ups], F32).T, width, axis=1).astype(BF16)


def compute_on_device(stream, x, **options):
    """A constant block is encoded as the largest code, so dequantizing gives its value to float32 precision."""
    allocator = GuardedAllocator(stream)
    q, _ = quantize_on_device_and_host(allocator, x, allocator.copy_of(x), (None, None), **options)
    return reference.group_dequantize(q.numpy(stream=stream), dtype=F32)


def test_an_activation_is_immutable_and_stores_python_floats():
    activation = Activation(limit=np.int8(7), slope=np.float32(1.5), up_bias=1)
    assert [type(value) for value in dataclasses.astuple(activation)] == [str, float, float, float]
    assert {activation} == {Activation("swiglu", 7.0, 1.5, 1.0)}
    assert (to_activation(activation), to_activation("geglu")) == (activation, Activation("geglu"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        activation.limit = 1


@pytest.mark.parametrize(
    ("error", "message", "fields"),
    [
        (ValueError, "name is 'swiglu_backward'", {"name": "swiglu_backward"}),
        (ValueError, "limit is 0.0; it must be positive", {"limit": 0}),
        (ValueError, "limit is nan", {"limit": np.nan}),
        (ValueError, "slope is -1.0", {"slope": -1}),
        (ValueError, "slope is 2.0; it must be 1 for 'geglu'", {"name": "geglu", "slope": 2}),
        (ValueError, r"up_bias is 1e\+39; it must be a finite float32", {"up_bias": 1e39}),
        (TypeError, "limit is '7'", {"limit": "7"}),
    ],
)
def test_an_invalid_field_is_named(error, message, fields):
    with pytest.raises(error, match=message):
        Activation(**fields)


def test_grad_must_agree_with_a_name():
    x, grad = make_normal_array((4, 64)), make_normal_array((4, 32))
    for options in {"activation": "geglu", "grad": grad}, {"activation": "geglu_backward"}, {"grad": grad}:
        with pytest.raises(ValueError, match="grad must be given with"):
            reference.group_quantize(x, **options)
    expected = reference.group_quantize(x, activation=Activation("geglu"), grad=grad)
    assert reference.group_quantize(x, activation="geglu_backward", grad=grad).same_bits(expected)


@pytest.mark.parametrize(("activation", "gate", "up", "expected"), KNOWN_VALUES)
def test_the_reference_gives_known_values(activation, gate, up, expected):
    assert gated_activation(np.array([[gate, up]]), activation).item() == pytest.approx(expected, rel=2e-6)


def test_geglu_is_the_tanh_form():
    gate = np.linspace(-4, 4, 33)[:, None]
    expected = 0.5 * gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * 3
    np.testing.assert_allclose(gated_activation(np.hstack([gate, np.full_like(gate, 3)]), "geglu"), expected, 1e-9)


@given(any_activation, st.integers(0, 1000))
def test_the_backward_reference_is_the_derivative(activation, seed):
    x = make_normal_array((5, 8), np.float64, seed) * 3
    grad, weights = make_normal_array((5, 4), F32, 1), make_normal_array(5, F32, 2)
    actual = gated_activation_backward(x, grad, activation, weights)
    for column, step in enumerate(1e-7 * np.eye(8)):
        after, before = (gated_activation(x + offset, activation, weights) for offset in (step, -step))
        np.testing.assert_allclose(actual[:, column], ((after - before) / 2e-7 * grad).sum(1), 1e-5, 1e-6)


@pytest.mark.parametrize("has_grad", [False, True])
def test_parameters_add_no_variant(has_grad):
    stream = make_dry_run()
    x = make_placeholder(stream, (256, 512), BF16)
    grad = make_placeholder(stream, (256, 256), BF16) if has_grad else None
    for activation in Activation(), Activation("geglu"), CLAMPED:
        cudrv.group_quantize(x, activation=activation, grad=grad, stream=stream)
    assert len(get_launched_variants(stream)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("activation", "gate", "up", "expected"), KNOWN_VALUES)
def test_known_values(stream, activation, gate, up, expected):
    actual = compute_on_device(stream, make_constant_input([gate] * 8, [up] * 8), activation=activation)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 16], ids=["TMA", "no TMA"])
def test_no_gradient_passes_through_a_clamped_value(stream, width):
    x = make_constant_input([20, 20, 1, 1, 7, -20, 1, 1], [30, 1, 30, -30, 7, 1, -7, 1], width)
    grad = np.ones((8, width), BF16)
    gradients = compute_on_device(stream, x, activation=Activation(limit=7, slope=0.125), grad=grad)
    is_clamped = make_constant_input([1, 1, 0, 0, 0, 0, 0, 0], [1, 0, 1, 1, 0, 0, 0, 0], width).astype(bool)
    assert np.isfinite(gradients).all()
    np.testing.assert_array_equal(gradients == 0, is_clamped)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [CLAMPED, Activation(up_bias=1), Activation("geglu")], ids=str)
def test_nan_propagates_and_only_a_limit_makes_infinity_finite(stream, activation):
    x = make_constant_input([np.nan, 1, np.inf, 1, 1, 1e30, -1e30, 1], [1, np.nan, 1, np.inf, -np.inf, 1, 1, 1])
    is_nan = np.array([True, True, *[activation.limit is None] * 3, False, False, False])
    values = compute_on_device(stream, x, activation=activation)
    gradients = compute_on_device(stream, x, activation=activation, grad=np.ones((8, 128), BF16))
    for actual in values, gradients[:, :128]:
        assert np.isnan(actual[is_nan]).all()
        assert np.isfinite(actual[~is_nan]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("has_grad", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("direction", ["rowwise", "both"])
@pytest.mark.parametrize("k", [256, 144], ids=["whole tiles", "partial tile"])
@pytest.mark.parametrize(
    "activation",
    # With a bias of -0.5, the ratio of the two clamped values would be a rounding tie of e4m3.
    [pytest.param(CLAMPED, marks=pytest.mark.sanitize), Activation("geglu"), Activation("geglu", 1.1, up_bias=-0.45)],
    ids=["clamped", "geglu", "clamped geglu"],
)
def test_parameterized_activations(stream, activation, k, direction, has_grad):
    x = make_normal_array((sum(RAGGED) + 9, 2 * k)) * BF16.type(3)
    options = {"dbias": direction == "both", **DIRECTIONS[direction]}
    check_activation(stream, x, RAGGED, activation, has_grad=has_grad, **options)
