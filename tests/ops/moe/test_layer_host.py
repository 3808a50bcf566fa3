"""The expert layer's reference, argument checks and plans. Needs no GPU."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, E5M2, F16, F32, FLOAT_TYPES, I32, U8
from tests.helpers import assert_launchable, assert_same_bits, make_dry_run, make_normal_array
from tests.ops.gemm.helpers import to_placeholder
from tests.ops.moe.layer_helpers import (
    GRADIENT_LIMIT,
    GRADIENT_NAMES,
    OUTPUT_LIMIT,
    assert_l2_error_within,
    compute_autograd_gradients,
    compute_unquantized_output,
    make_constant_inputs,
    make_layer_inputs,
    make_weight_placeholders,
)

INPUTS = make_layer_inputs(6, hidden_size=32, intermediate_size=16)
QUANTIZED_INPUTS = INPUTS.quantize_weights()


@pytest.mark.parametrize("activation", ["swiglu", "geglu", cudrv.Activation(limit=2, slope=1.702, up_bias=1)], ids=str)
def test_the_reference_is_close_to_the_unquantized_layer(activation):
    inputs = make_layer_inputs(100, hidden_size=272, intermediate_size=144)
    y, _ = reference.moe_forward_train(*inputs.quantize_weights(), activation=activation)
    assert_l2_error_within(y, compute_unquantized_output(inputs, activation), OUTPUT_LIMIT)
    assert_same_bits(reference.moe_forward(*inputs.quantize_weights(columnwise=False), activation=activation), y)


def test_the_reference_s_gradients_are_close_to_autograd_s():
    inputs = make_layer_inputs(200, top_k=3, hidden_size=272, intermediate_size=144)
    inputs.expert_ids[::5, 1] = -1
    grad_y = make_normal_array(inputs.x.shape, seed=1)
    actual = reference.moe_backward(grad_y, reference.moe_forward_train(*inputs.quantize_weights())[1])
    expected = compute_autograd_gradients(inputs, grad_y)
    for name in GRADIENT_NAMES:
        assert_l2_error_within(getattr(actual, name), getattr(expected, name), GRADIENT_LIMIT, name)


def test_the_reference_on_constant_inputs():
    y, saved = reference.moe_forward_train(*make_constant_inputs(1, [0.5, 0, -0.25], 32, 1 / 32).quantize_weights())
    gradients = reference.moe_backward(np.ones_like(y), saved)
    assert (y == 0.25).all()
    assert gradients.routing_weights.tolist() == [[128, 128, 128]]
    assert (gradients.down == np.reshape([0.5, 0, -0.25], (3, 1, 1))).all()
    assert (gradients.gate_up[0] == np.repeat([0.5 / 32, 0.5 * 32], 128)[:, None]).all()


@pytest.mark.parametrize("is_matrix", [False, True])
def test_the_reference_accumulates_in_place(is_matrix):
    inputs = make_layer_inputs(6, top_k=1, expert_count=1, hidden_size=32, intermediate_size=16)
    if is_matrix:
        inputs = inputs._replace(gate_up=inputs.gate_up[0], down=inputs.down[0])
    y, saved = reference.moe_forward_train(*inputs.quantize_weights())
    out = reference.moe_backward(y, saved, dtype=F32)
    expected = 2 * out.gate_up, 2 * out.down
    reference.moe_backward(y, saved, dtype=F32, accumulate=True, out=out)
    np.testing.assert_allclose(out.gate_up, expected[0], rtol=1e-6)
    np.testing.assert_allclose(out.down, expected[1], rtol=1e-6)


def quantize_zeros(*shape, **options):
    return reference.group_quantize(np.zeros(shape, F32), **{"block": "2d", "columnwise": True} | options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.zeros((6, 48), BF16)}, ValueError, r"x has shape \(6, 48\).* H = 32"),
        ({"x": np.zeros((2, 3, 32), BF16)}, ValueError, r"x has shape \(2, 3, 32\)"),
        ({"x": np.zeros((6, 32), I32)}, TypeError, "x.dtype is int32"),
        ({"expert_ids": np.zeros((5, 2), I32)}, ValueError, r"expert_ids has shape \(5, 2\).* 6 tokens"),
        ({"expert_ids": np.zeros((6, 2), F32)}, TypeError, "expert_ids.dtype is float32"),
        ({"routing_weights": np.zeros((6, 3), F32)}, ValueError, r"routing_weights has shape \(6, 3\)"),
        ({"routing_weights": np.zeros((6, 2), I32)}, TypeError, "routing_weights.dtype is int32"),
        ({"gate_up": quantize_zeros(4, 16, 32)}, ValueError, r"gate_up has shape \(4, 16, 32\) and down has"),
        ({"down": quantize_zeros(3, 32, 16)}, ValueError, r"down has \(3, 32, 16\)"),
        ({"down": quantize_zeros(4, 32, 16, block="1d")}, ValueError, "down has '1d' blocks"),
        ({"down": quantize_zeros(4, 32, 16, columnwise=False)}, ValueError, "down has only rowwise.* columnwise=True"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"expert_offset": -1}, ValueError, "expert_offset is -1"),
        ({"expert_offset": 1.0}, TypeError, "expert_offset is 1.0"),
    ],
)
def test_invalid_forward_arguments_are_named(changes, error, message):
    stream, arguments = make_dry_run(), QUANTIZED_INPUTS._asdict() | changes
    with pytest.raises(error, match=message):
        reference.moe_forward_train(**arguments)
    with pytest.raises(error, match=message):
        cudrv.moe_forward_train(**{name: to_placeholder(stream, a) for name, a in arguments.items()}, stream=stream)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grad_y": np.zeros((5, 32), BF16)}, ValueError, r"grad_y has shape \(5, 32\)"),
        ({"grad_y": np.zeros((6, 32), I32)}, TypeError, "grad_y.dtype is int32"),
        ({"saved": None}, TypeError, "saved is a builtins.NoneType"),
        ({"dtype": E5M2}, TypeError, "dtype is float8_e5m2"),
        ({"grad_dtype": BF16}, TypeError, "grad_dtype is bfloat16"),
        ({"weight_gradients": "no"}, TypeError, "weight_gradients is 'no'"),
        ({"accumulate": True, "dtype": F32}, ValueError, "accumulate is True and out is None"),
    ],
)
def test_invalid_backward_arguments_are_named(changes, error, message):
    stream = make_dry_run()
    y, saved = reference.moe_forward_train(*QUANTIZED_INPUTS)
    with pytest.raises(error, match=message):
        reference.moe_backward(**{"grad_y": y, "saved": saved} | changes)
    y, saved = cudrv.moe_forward_train(*(to_placeholder(stream, each) for each in QUANTIZED_INPUTS), stream=stream)
    changes = {name: to_placeholder(stream, value) for name, value in changes.items()}
    with pytest.raises(error, match=message):
        cudrv.moe_backward(**{"grad_y": y, "saved": saved} | changes, stream=stream)


def test_invalid_buffers_are_named():
    stream = make_dry_run()
    inputs = [to_placeholder(stream, each) for each in QUANTIZED_INPUTS]
    y, saved = cudrv.moe_forward_train(*inputs, stream=stream)
    with pytest.raises(ValueError, match="workspace"):
        cudrv.moe_forward(*inputs, workspace=cudrv.empty(256, U8, stream=stream), stream=stream)
    with pytest.raises(ValueError, match="overlap"):
        cudrv.moe_forward(*inputs, out=inputs[0], stream=stream)
    with pytest.raises(TypeError, match=r"out\.dtype is float16"):
        cudrv.moe_forward(*inputs, out=y.view(F16), stream=stream)
    with pytest.raises(ValueError, match=r"saved\.preactivation"):
        cudrv.moe_backward(y, dataclasses.replace(saved, preactivation=saved.preactivation[:8]), stream=stream)


@given(
    st.integers(0, 1 << 15),
    st.integers(0, 40),
    st.integers(1, 1024),
    st.integers(1, 500),
    st.sampled_from([16, 80, 128, 768, 2880, 14336]),
    st.sampled_from(FLOAT_TYPES),
)
def test_any_shape_gives_one_valid_step_in_the_stated_workspace(
    token_count, top_k, experts, width, intermediate_size, dtype
):
    stream, hidden_size = make_dry_run(), 16 * width
    weights = make_weight_placeholders(stream, experts, hidden_size, intermediate_size)
    x = cudrv.empty((token_count, hidden_size), dtype, stream=stream)
    inputs = x, *(cudrv.empty((token_count, top_k), each, stream=stream) for each in (I32, dtype)), *weights
    workspace = cudrv.empty(cudrv.moe_workspace_bytes(token_count, top_k, *weights), U8, stream=stream)
    y = cudrv.moe_forward(*inputs, workspace=workspace, stream=stream)
    _, saved = cudrv.moe_forward_train(*inputs, workspace=workspace, stream=stream)
    gradients = cudrv.moe_backward(y, saved, weight_gradients=width % 2, workspace=workspace, stream=stream)
    assert y.spec == gradients.x.spec == x.spec
    assert [name for name, _ in stream.steps] == ["moe_forward", "moe_forward_train", "moe_backward"]
    assert_launchable(stream)


@pytest.mark.parametrize("token_count", [0, 1, 32, 33, 176, 177, 255])
def test_a_workspace_suffices_for_fewer_tokens(token_count):
    stream = make_dry_run()
    shapes = (8, 2 * 14336, 4096), (8, 4096, 14336)
    weights = [cudrv.group_quantize(cudrv.empty(s, BF16, stream=stream), block="2d", stream=stream) for s in shapes]
    workspace = cudrv.empty(cudrv.moe_workspace_bytes(256, 2, *weights), U8, stream=stream)
    x = cudrv.empty((token_count, 4096), BF16, stream=stream)
    routing = (cudrv.empty((token_count, 2), dtype, stream=stream) for dtype in (I32, F32))
    cudrv.moe_forward(x, *routing, *weights, workspace=workspace, stream=stream)
    _, plan = stream.steps[-1]
    assert sum(launch.variant.kernel == "group_gemm" for launch in plan.launches) == (2 if token_count else 0)


def test_the_workspace_size_names_an_invalid_argument():
    gate_up, down = make_weight_placeholders(make_dry_run(), 4, 128, 128)
    with pytest.raises(ValueError, match="tokens is -1"):
        cudrv.moe_workspace_bytes(-1, 2, gate_up, down)
    with pytest.raises(TypeError, match=r"down is a builtins\.NoneType"):
        cudrv.moe_workspace_bytes(1, 2, gate_up, None)


def test_the_saved_arrays_are_under_half_of_a_bfloat16_layer_s():
    """That layer saves at least the input and the output of both GEMMs."""
    stream, token_count, top_k, hidden_size, intermediate_size = make_dry_run(), 8192, 8, 2048, 768
    x = cudrv.empty((token_count, hidden_size), BF16, stream=stream)
    routing = (cudrv.empty((token_count, top_k), dtype, stream=stream) for dtype in (I32, F32))
    weights = make_weight_placeholders(stream, 128, hidden_size, intermediate_size)
    _, saved = cudrv.moe_forward_train(x, *routing, *weights, stream=stream)
    values = *vars(saved).values(), *vars(saved.routing).values()
    saved_bytes = sum(value.nbytes for value in values if isinstance(value, cudrv.DeviceArray))
    assert x.nbytes < saved_bytes <= token_count * top_k * (2 * hidden_size + 3 * intermediate_size) * BF16.itemsize / 2
