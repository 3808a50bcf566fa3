"""The expert layer on the GPU, in poisoned and guarded buffers."""

import dataclasses

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, E5M2, F16, F32, I64
from cudrv.ops.gemm import heuristics
from tests.helpers import (
    GuardedAllocator,
    assert_same_bits,
    make_normal_array,
    make_random_chooser,
    to_bits,
)
from tests.ops.gemm.helpers import assert_close, compute_expected, get_written_index, upload_quantized
from tests.ops.moe.helpers import make_random_ids
from tests.ops.moe.layer_helpers import (
    GRADIENT_LIMIT,
    GRADIENT_NAMES,
    OUTPUT_LIMIT,
    LayerInputs,
    assert_l2_error_within,
    compute_autograd_gradients,
    compute_unquantized_output,
    make_constant_inputs,
    make_layer_inputs,
)
from tests.ops.moe.test_routing import assert_routing_equal

# With 4 experts and a top_k of 2, each of these selects another tile configuration.
TOKEN_COUNTS = 9, 60, 150, 400
# Relative L2 limits against the reference. The last bit of a GEMM's result may differ, and where that result is then
# quantized, a few codes differ by one step.
ROUNDING_LIMIT = 6e-3
REQUANTIZATION_LIMIT = 0.03
ROW_LIMIT = 0.12
GRADIENT_LIMITS = {
    "x": REQUANTIZATION_LIMIT,
    "routing_weights": 2 * ROUNDING_LIMIT,
    "gate_up": REQUANTIZATION_LIMIT,
    "down": ROUNDING_LIMIT,
}

pytestmark = pytest.mark.gpu


@pytest.fixture
def allocator(stream):
    return GuardedAllocator(stream)


def upload_inputs(allocator, inputs):
    """The weights are always aligned."""
    weight_allocator = GuardedAllocator(allocator.stream)
    weights = (upload_quantized(weight_allocator, weight) for weight in inputs[3:])
    return LayerInputs(*map(allocator.copy_of, inputs[:3]), *weights)


def make_nan_workspace(allocator, inputs):
    return allocator.workspace(cudrv.moe_workspace_bytes(*inputs.expert_ids.shape, inputs.gate_up, inputs.down))


def run_forward(allocator, inputs, **options):
    device_inputs, out = upload_inputs(allocator, inputs), allocator.array(inputs.x.shape, inputs.x.dtype)
    workspace = make_nan_workspace(allocator, device_inputs)
    assert cudrv.moe_forward(*device_inputs, **options, out=out, workspace=workspace, stream=allocator.stream) is out
    allocator.assert_intact()
    return out.numpy(stream=allocator.stream)


def run_forward_train(allocator, inputs, **options):
    """The output on the host, and the MoeSaved on the device."""
    device_inputs, out = upload_inputs(allocator, inputs), allocator.array(inputs.x.shape, inputs.x.dtype)
    workspace = make_nan_workspace(allocator, device_inputs)
    stream = allocator.stream
    # In a graph, the array that the op allocates can be poisoned before it is written.
    with cudrv.capture(stream) as graph:
        y, saved = cudrv.moe_forward_train(*device_inputs, **options, out=out, workspace=workspace, stream=stream)
    saved.preactivation.copy_from(np.full(saved.preactivation.shape, np.nan, BF16), stream=stream)
    graph.replay(stream=stream)
    assert y is out
    return y.numpy(stream=stream), saved


def run_backward(allocator, grad_y, saved, initial=None, **options):
    """The gradients on the host. `initial` has the two weight gradients to add to."""
    stream, weights = allocator.stream, (saved.gate_up, saved.down)
    arrays = [allocator.array(each.shape, each.dtype) for each in (saved.x, saved.routing_weights)]
    if initial is not None:
        arrays += map(allocator.copy_of, initial)
    elif options.get("weight_gradients", True):
        arrays += (allocator.array(weight.layout.shape, options.get("dtype", BF16)) for weight in weights)
    workspace = allocator.workspace(cudrv.moe_workspace_bytes(*saved.routing_weights.shape, *weights))
    options |= {"accumulate": initial is not None, "out": cudrv.MoeGradients(*arrays), "workspace": workspace}
    gradients = cudrv.moe_backward(allocator.copy_of(grad_y), saved, **options, stream=stream)
    allocator.assert_intact()
    return download_gradients(gradients, stream)


def download_gradients(gradients, stream):
    arrays = (getattr(gradients, name) for name in GRADIENT_NAMES)
    return cudrv.MoeGradients(*(None if array is None else array.numpy(stream=stream) for array in arrays))


def assert_result_close(actual, expected, limit, what):
    """Also bounds each token's or each expert's error, since one wrong one would vanish in the whole array's."""
    assert actual.dtype == expected.dtype, what
    assert_l2_error_within(actual, expected, limit, what)
    if what == "routing_weights":
        assert (np.abs(actual.astype(F32) - expected) <= limit * np.abs(expected.astype(F32)).max(initial=0)).all()
    else:
        assert_l2_error_within(actual, expected, ROW_LIMIT, what, axis=tuple(range(1, actual.ndim)))


def check_training_results(stream, inputs, y, saved, grad_y, gradients, forward_options, backward_options):
    """After the first GEMM, the reference continues from the GPU's preactivation, so that the limits can be tight."""
    _, host_saved = reference.moe_forward_train(*inputs, **forward_options)
    routing, preactivation = host_saved.routing, saved.preactivation.numpy(stream=stream)
    assert_routing_equal(saved.routing, routing, stream)
    rows = reference.group_quantize(inputs.x, routing)
    real_rows = get_written_index("group_gemm", rows)
    expected, magnitudes = compute_expected("group_gemm", (rows, inputs.gate_up))
    assert_close(preactivation[real_rows], expected[real_rows], magnitudes[real_rows])
    # NumPy warns about a signalling NaN, which an unwritten row may hold.
    preactivation[np.isin(np.arange(len(preactivation)), real_rows, invert=True)] = 0

    activated = reference.group_quantize(preactivation, rows.groups, activation=host_saved.activation)
    output_rows = reference.group_gemm(activated, inputs.down)
    expected = reference.combine_rows(output_rows, routing, inputs.routing_weights, dtype=inputs.x.dtype)
    assert_result_close(y, expected, ROUNDING_LIMIT, "y")

    host_saved = dataclasses.replace(host_saved, preactivation=preactivation)
    expected_gradients = reference.moe_backward(grad_y, host_saved, **backward_options)
    for name, limit in GRADIENT_LIMITS.items():
        actual, expected = getattr(gradients, name), getattr(expected_gradients, name)
        if expected is None:
            assert actual is None
        else:
            assert_result_close(actual, expected, limit, name)
    assert (gradients.routing_weights[routing.destinations < 0] == 0).all()


def check_layer(allocator, inputs, *, activation="swiglu", expert_offset=None, **backward_options):
    """Compares all three ops with the reference, and returns the output and the gradients."""
    options = {"activation": activation, "expert_offset": expert_offset}
    grad_y = make_normal_array(inputs.x.shape, inputs.x.dtype, seed=99)
    y, saved = run_forward_train(allocator, inputs, **options)
    gradients = run_backward(allocator, grad_y, saved, **backward_options)
    check_training_results(allocator.stream, inputs, y, saved, grad_y, gradients, options, backward_options)
    assert_same_bits(run_forward(allocator, inputs, **options), y, "moe_forward")
    return y, gradients


@pytest.mark.sanitize
@pytest.mark.parametrize("intermediate_size", [256, 144])
@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
def test_each_configuration(allocator, token_count, intermediate_size):
    inputs = make_layer_inputs(token_count, hidden_size=272, intermediate_size=intermediate_size, skew=1)
    check_layer(allocator, inputs.quantize_weights())


@pytest.mark.parametrize("token_count", [32, 300])
def test_the_error_against_the_unquantized_layer(allocator, token_count):
    inputs = make_layer_inputs(token_count, top_k=4, expert_count=8, hidden_size=512, intermediate_size=256)
    grad_y = make_normal_array(inputs.x.shape, seed=1)
    y, saved = run_forward_train(allocator, inputs.quantize_weights())
    assert_l2_error_within(y, compute_unquantized_output(inputs), OUTPUT_LIMIT)
    actual, expected = run_backward(allocator, grad_y, saved), compute_autograd_gradients(inputs, grad_y)
    for name in GRADIENT_NAMES:
        assert_l2_error_within(getattr(actual, name), getattr(expected, name), GRADIENT_LIMIT, name)


@pytest.mark.parametrize("activation", ["geglu", cudrv.Activation(limit=1.5, slope=1.702, up_bias=1)], ids=str)
@pytest.mark.parametrize("token_count", [20, 150])
def test_other_activations(allocator, token_count, activation):
    check_layer(allocator, make_layer_inputs(token_count).quantize_weights(), activation=activation)


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(F16, BF16), (F32, F16)], ids=str)
@pytest.mark.parametrize("token_count", [20, 150])
def test_other_input_and_gradient_types(allocator, token_count, dtype, weight_dtype):
    inputs = make_layer_inputs(token_count, dtype=dtype).quantize_weights()
    routing = {
        "expert_ids": inputs.expert_ids.astype(I64),
        "routing_weights": inputs.routing_weights.astype(weight_dtype),
    }
    check_layer(allocator, inputs._replace(**routing), dtype=dtype)


def test_e5m2_gradients(allocator):
    check_layer(allocator, make_layer_inputs(400).quantize_weights(), grad_dtype=E5M2)


@pytest.mark.parametrize("token_count", [20, 150])
def test_frozen_experts(allocator, token_count):
    inputs = make_layer_inputs(token_count).quantize_weights()
    _, gradients = check_layer(allocator, inputs, weight_gradients=False)
    assert gradients.gate_up is gradients.down is None


@pytest.mark.parametrize("seed", range(10))
def test_random_layers(stream, seed):
    rng, choose = make_random_chooser(seed)
    token_count, top_k, expert_count = int(2 ** rng.uniform(4, 8.5)), choose(1, 2, 3, 8), choose(1, 3, 8, 20)
    sizes = 16 * int(rng.integers(4, 20)), choose(48, 80, 128, 128, 384)
    inputs = make_layer_inputs(token_count, top_k, expert_count, *sizes, seed=seed)
    # These ids include -1, and experts that a token selects more than once.
    inputs = inputs._replace(
        expert_ids=make_random_ids(rng, token_count, top_k, expert_count),
        routing_weights=(rng.uniform(0.1, 1, (token_count, top_k)) * rng.choice([-1, 1], (token_count, 1))).astype(F32),
    )
    scale_layout = choose("transformer_engine", "deepgemm")
    check_layer(GuardedAllocator(stream, misaligned=seed == 0), inputs.quantize_weights(scale_layout=scale_layout))


@pytest.mark.parametrize(
    ("token_count", "top_k", "hidden_size"),
    [(1024, 8, 272), (1025, 8, 272), (8192, 1, 32), (250, 32, 32), (40, 33, 32), (1, 3, 16656), (137, 5, 4368)],
)
def test_routing_in_one_launch_gives_the_bits_of_the_separate_ops(allocator, token_count, top_k, hidden_size):
    inputs = make_layer_inputs(token_count, top_k, 40, hidden_size, 16).quantize_weights()
    inputs = inputs._replace(expert_ids=make_random_ids(np.random.default_rng(0), token_count, top_k, 40))
    expected, _ = run_forward_train(allocator, inputs)
    assert np.isfinite(expected).all()
    assert_same_bits(run_forward(allocator, inputs), expected)


@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
def test_many_tiles_per_block_from_a_counter(allocator, set_properties, monkeypatch, token_count):
    monkeypatch.setattr(heuristics, "MIN_COUNTER_BYTES", 0)
    set_properties(2, 8)
    check_layer(allocator, make_layer_inputs(token_count, hidden_size=656, intermediate_size=640).quantize_weights())


def test_the_most_experts(allocator):
    inputs = make_layer_inputs(40, top_k=8, expert_count=1024, hidden_size=32, intermediate_size=16)
    inputs = inputs.quantize_weights(columnwise=False)
    assert_l2_error_within(run_forward(allocator, inputs), reference.moe_forward(*inputs), REQUANTIZATION_LIMIT)


def test_matrices_are_one_expert(allocator):
    inputs = make_layer_inputs(70, top_k=1, expert_count=1)
    _, gradients = check_layer(
        allocator, inputs._replace(gate_up=inputs.gate_up[0], down=inputs.down[0]).quantize_weights()
    )
    assert (gradients.gate_up.shape, gradients.down.shape) == ((256, 144), (144, 128))


def test_strided_operands_give_the_same_bits(allocator, stream):
    def upload_strided(host):
        return allocator.copy_of(np.pad(host, [(0, 0)] * (host.ndim - 1) + [(0, 8)]))[..., : host.shape[-1]]

    inputs, grad_y = make_layer_inputs(150).quantize_weights(), make_normal_array((150, 144), seed=1)
    y, saved = run_forward_train(allocator, inputs)
    expected = run_backward(allocator, grad_y, saved)
    strided_inputs = *map(upload_strided, inputs[:3]), saved.gate_up, saved.down
    strided_y, saved = cudrv.moe_forward_train(*strided_inputs, out=upload_strided(np.ones_like(y)), stream=stream)
    out = cudrv.MoeGradients(*(upload_strided(np.ones_like(getattr(expected, name))) for name in GRADIENT_NAMES))
    cudrv.moe_backward(upload_strided(grad_y), saved, out=out, stream=stream)
    assert_same_bits(strided_y.numpy(stream=stream), y)
    for name in GRADIENT_NAMES:
        assert_same_bits(getattr(out, name).numpy(stream=stream), getattr(expected, name), name)
    allocator.assert_intact()


@pytest.mark.sanitize
@pytest.mark.parametrize(("token_count", "top_k"), [(0, 2), (5, 0), (5, 2), (150, 2)])
def test_no_routed_token_gives_zeros(allocator, token_count, top_k):
    inputs = make_layer_inputs(token_count, top_k).quantize_weights()
    inputs.expert_ids[:] = -1
    inputs.routing_weights[:] = np.nan
    y, gradients = check_layer(allocator, inputs)
    for result in (y, *vars(gradients).values()):
        assert (result == 0).all()


@pytest.mark.sanitize
@pytest.mark.parametrize(("invalid_id", "expert_offset"), [(4, None), (-2, None), (1 << 32, None), (-2, 0)])
@pytest.mark.parametrize("token_count", [3, 150])
def test_an_invalid_id_makes_only_its_token_nan(allocator, stream, token_count, invalid_id, expert_offset):
    inputs = make_layer_inputs(token_count).quantize_weights()
    expected, expert_ids = run_forward(allocator, inputs), inputs.expert_ids.astype(I64)
    expert_ids[1, 1] = invalid_id
    out = allocator.copy_of(np.zeros_like(expected))
    device_inputs = upload_inputs(allocator, inputs._replace(expert_ids=expert_ids))
    workspace = make_nan_workspace(allocator, device_inputs)
    cudrv.moe_forward(*device_inputs, expert_offset=expert_offset, out=out, workspace=workspace, stream=stream)
    with pytest.raises(cudrv.InvalidInputError, match=f"expert id .* found {invalid_id}$"):
        cudrv.synchronize(stream)
    actual = out.numpy(stream=stream)
    assert np.isnan(actual[1]).all()
    assert_same_bits(np.delete(actual, 1, axis=0), np.delete(expected, 1, axis=0))


def select_rank(inputs, expert_offset):
    experts = slice(expert_offset, expert_offset + 4)
    return inputs._replace(gate_up=inputs.gate_up[experts], down=inputs.down[experts]).quantize_weights()


def test_a_token_with_no_expert_on_this_rank_is_zero(allocator):
    inputs = make_layer_inputs(2, expert_count=8, dtype=F32)._replace(expert_ids=np.array([[-1, 5], [0, 1]]))
    first, second = (run_forward(allocator, select_rank(inputs, offset), expert_offset=offset) for offset in (0, 4))
    assert not to_bits(first[0]).any()
    assert not to_bits(second[1]).any()
    assert (first + second).any(axis=1).all()
    assert_same_bits(first + second, run_forward(allocator, inputs.quantize_weights()))


def test_the_results_of_two_ranks_add_up(allocator):
    inputs = make_layer_inputs(150, top_k=3, expert_count=8, dtype=F32)
    y, gradients = check_layer(allocator, inputs.quantize_weights())
    (first_y, first), (second_y, second) = (
        check_layer(allocator, select_rank(inputs, offset), expert_offset=offset) for offset in (0, 4)
    )
    assert_l2_error_within(first_y + second_y, y, ROUNDING_LIMIT)
    for name in GRADIENT_NAMES:
        parts = getattr(first, name), getattr(second, name)
        total = np.concatenate(parts) if name in ("gate_up", "down") else np.add(*parts)
        assert_l2_error_within(total, getattr(gradients, name), ROUNDING_LIMIT, name)


@pytest.mark.parametrize("intermediate_size", [192, 80])
@pytest.mark.parametrize("token_count", [20, 150])
def test_tensor_parallel_sizes_with_large_up_weights(allocator, token_count, intermediate_size):
    inputs = make_layer_inputs(token_count, intermediate_size=intermediate_size)
    inputs.gate_up[:, intermediate_size:] *= 100
    quantized = inputs.quantize_weights()
    y, _ = check_layer(allocator, quantized)
    operands = reference.group_quantize(inputs.x), quantized.gate_up, quantized.down
    x, gate_up, down = (reference.group_dequantize(operand, dtype=F32) for operand in operands)
    # Only the activation's quantization remains.
    assert_l2_error_within(y, compute_unquantized_output(inputs._replace(x=x, gate_up=gate_up, down=down)), 0.035)


def run_constant_layer(allocator, token_count, routing_weights, gate, up, activation="swiglu"):
    inputs = make_constant_inputs(token_count, routing_weights, gate, up).quantize_weights()
    y, saved = run_forward_train(allocator, inputs, activation=activation)
    assert_same_bits(run_forward(allocator, inputs, activation=activation), y)
    return y, run_backward(allocator, np.ones_like(y), saved)


def test_a_zero_routing_weight_has_a_gradient(allocator):
    y, gradients = run_constant_layer(allocator, 1, [0.5, 0, -0.25], gate=32, up=1 / 32)
    assert (y == 0.25).all()
    np.testing.assert_allclose(gradients.routing_weights, [[128, 128, 128]], rtol=1e-5)


@pytest.mark.parametrize(
    ("activation", "gate", "up", "expected"),
    [
        (cudrv.Activation(limit=10), 20, -30, -99.99546),
        (cudrv.Activation(limit=7, slope=1.702, up_bias=1), 20, 30, 55.99963),
        (cudrv.Activation("geglu"), -3, 1, -0.00363739),
    ],
)
@pytest.mark.parametrize("token_count", [1, 64])
def test_known_activation_values(allocator, token_count, activation, gate, up, expected):
    y, gradients = run_constant_layer(allocator, token_count, [1], gate, up, activation)
    np.testing.assert_allclose(y, expected, rtol=2**-8)
    # This gradient shows the activation without a rounding to bfloat16.
    np.testing.assert_allclose(gradients.routing_weights, 128 * expected, rtol=2e-5)
    is_clamped = activation.limit is not None
    assert (gradients.x == 0).all() == (gradients.gate_up == 0).all() == is_clamped


@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
def test_a_token_s_output_does_not_depend_on_its_batch(allocator, token_count):
    inputs = make_layer_inputs(token_count).quantize_weights()
    alone = run_forward(allocator, LayerInputs(*(array[-1:] for array in inputs[:3]), *inputs[3:]))
    among_equals = run_forward(allocator, inputs)[-1:]
    inputs.x[:-1] *= BF16.type(1000)
    inputs.expert_ids[:-1] = inputs.expert_ids[-1]
    assert_same_bits(run_forward(allocator, inputs)[-1:], among_equals)
    assert_l2_error_within(among_equals, alone, REQUANTIZATION_LIMIT)


@pytest.mark.sanitize
def test_accumulation_adds_the_weight_gradients(allocator):
    inputs, grad_y = make_layer_inputs(150).quantize_weights(), make_normal_array((150, 144), seed=1)
    inputs.expert_ids[inputs.expert_ids == 2] = -1
    _, saved = run_forward_train(allocator, inputs)
    gradients = run_backward(allocator, grad_y, saved, dtype=F32)
    initial = [make_normal_array(weight.layout.shape, F32) for weight in inputs[3:]]
    sums = run_backward(allocator, grad_y, saved, initial, dtype=F32)
    assert_same_bits(sums.x, gradients.x)
    assert_same_bits(sums.routing_weights, gradients.routing_weights)
    for name, values in zip(("gate_up", "down"), initial, strict=True):
        assert getattr(gradients, name)[0].any()
        np.testing.assert_allclose(getattr(sums, name), values + getattr(gradients, name), rtol=1e-5, atol=1e-5)
        assert_same_bits(getattr(sums, name)[2], values[2])


@pytest.mark.parametrize("token_count", [9, 400])
def test_one_graph_serves_any_routing_with_the_same_bits(allocator, stream, token_count):
    inputs = make_layer_inputs(token_count).quantize_weights()
    grad_y = make_normal_array(inputs.x.shape, seed=1)
    device_inputs, device_grad_y = upload_inputs(allocator, inputs), allocator.copy_of(grad_y)
    with cudrv.capture(stream) as graph:
        inference_y = cudrv.moe_forward(*device_inputs, stream=stream)
        y, saved = cudrv.moe_forward_train(*device_inputs, stream=stream)
        gradients = cudrv.moe_backward(device_grad_y, saved, stream=stream)
    ids = inputs.expert_ids
    for expert_ids in (ids, np.full_like(ids, 3), np.full_like(ids, -1), ids - 1):
        device_inputs.expert_ids.copy_from(expert_ids, stream=stream)
        graph.replay(stream=stream)
        eager_y, eager_saved = run_forward_train(allocator, inputs._replace(expert_ids=expert_ids))
        eager_gradients = run_backward(allocator, grad_y, eager_saved)
        assert_same_bits(inference_y.numpy(stream=stream), eager_y)
        assert_same_bits(y.numpy(stream=stream), eager_y)
        for name in GRADIENT_NAMES:
            assert_same_bits(getattr(gradients, name).numpy(stream=stream), getattr(eager_gradients, name), name)
    last_inputs = inputs._replace(expert_ids=expert_ids)
    check_training_results(stream, last_inputs, eager_y, saved, grad_y, eager_gradients, {}, {})
