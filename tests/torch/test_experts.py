"""MoeExperts never computes with stale FP8 weights, and quantizes no more often than it must."""

import copy
import functools
import io
import pickle
import weakref

import pytest

import cudrv
from tests.torch.helpers import assert_same_tensors, ops, to_tensor, torch
from tests.torch.test_moe import ACTIVATION, EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE, cpu_only, make_inputs

TOKEN_COUNT = 20
STEP_COUNT = 4


def make_experts(device_type, seed=0, **options):
    torch.manual_seed(seed)
    return ops.MoeExperts(EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE, **options).to(device_type)


@pytest.fixture
def experts(device_type):
    torch.compiler.reset()
    return make_experts(device_type)


@pytest.fixture
def inputs(device_type):
    return [to_tensor(array, device_type) for array in make_inputs(TOKEN_COUNT)]


@pytest.fixture
def quantizations(device_type, monkeypatch):
    """Has an entry for each quantization of a parameter: whether it was columnwise too."""
    calls = []

    def record_quantization(weight, *, block, columnwise):
        calls.append(columnwise)
        return ops.group_quantize(weight, block=block, columnwise=columnwise)

    monkeypatch.setattr(ops.weight_cache, "group_quantize", record_quantization)
    return calls


@torch.no_grad()
def compute_expected(experts, inputs):
    """The output and the gradients of its sum, from new FP8 weights. Cloning a parameter leaves its cache valid."""
    weights = [
        ops.group_quantize(weight.clone(), block="2d", columnwise=True) for weight in (experts.gate_up, experts.down)
    ]
    y, saved = ops.moe_forward_train(
        *inputs, *weights, activation=experts.activation, expert_offset=experts.expert_offset
    )
    return y, ops.moe_backward(torch.ones_like(y), saved, dtype=experts.down.dtype)


def assert_current(experts, inputs):
    assert_same_tensors([experts(*inputs)], compute_expected(experts, inputs)[:1])


def assert_gradients(experts, expected):
    assert_same_tensors([experts.gate_up.grad, experts.down.grad], [expected.gate_up, expected.down])


def test_the_output_and_all_gradients_are_those_of_the_ops(experts, inputs):
    expected_y, expected = compute_expected(experts, inputs)
    x, _, routing_weights = inputs
    x.requires_grad_()
    routing_weights.requires_grad_()
    y = experts(*inputs)
    y.sum().backward()
    assert_same_tensors([y, x.grad, routing_weights.grad], [expected_y, expected.x, expected.routing_weights])
    assert_gradients(experts, expected)
    assert expected.down.abs().sum() > 0


@cpu_only
def test_the_options_and_float32_parameters_reach_the_ops(device_type, inputs):
    experts = make_experts(device_type, activation=ACTIVATION, expert_offset=2, dtype=torch.float32)
    assert_current(experts, inputs)
    experts(*inputs).sum().backward()
    assert_gradients(experts, compute_expected(experts, inputs)[1])
    assert list(experts.state_dict()) == ["gate_up", "down"]
    assert repr(experts).startswith("MoeExperts(4, 128, 32, activation=Activation(name='swiglu', limit=7.0")


def test_x_may_have_leading_dimensions(experts, inputs):
    expected, _ = compute_expected(experts, inputs)
    batched = [tensor.view(4, 5, -1) for tensor in inputs]
    assert_same_tensors([experts(*batched), experts(batched[0], *inputs[1:])], [expected.view(4, 5, -1)] * 2)
    assert_same_tensors(
        [experts(*(tensor.transpose(0, 1) for tensor in batched))], [expected.view(4, 5, -1).transpose(0, 1)]
    )


@cpu_only
def test_x_may_be_one_token_or_none(experts, inputs):
    assert torch.equal(experts(*(tensor[3] for tensor in inputs)), experts(*inputs)[3])
    experts(*(tensor[:0] for tensor in inputs)).sum().backward()
    assert torch.equal(experts.down.grad, torch.zeros_like(experts.down))


def step_optimizer(optimizer_class, experts, **options):
    for parameter in experts.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer_class(experts.parameters(), lr=0.01, **options).step()
    experts.zero_grad()


def load_other_state(experts, **options):
    experts.load_state_dict(make_experts(experts.down.device, seed=1).state_dict(), **options)


def replace_parameter(experts):
    experts.down = torch.nn.Parameter(-experts.down.detach())


def replace_data(experts):
    experts.gate_up.data = -experts.gate_up.data


def write_while_converted(experts, *conversions):
    experts.to(conversions[0])
    experts.down.data.neg_()
    experts.to(conversions[1])


UPDATES = {
    "for_loop_optimizer": functools.partial(step_optimizer, torch.optim.AdamW, foreach=False),
    "foreach_optimizer": functools.partial(step_optimizer, torch.optim.AdamW, foreach=True),
    "fused_adamw": functools.partial(step_optimizer, torch.optim.AdamW, fused=True),
    "load_state_dict": load_other_state,
    "assign_state_dict": functools.partial(load_other_state, assign=True),
    "reset_parameters": lambda experts: experts.reset_parameters(),
    "replace_parameter": replace_parameter,
    "replace_data": replace_data,
    "data_in_place": lambda experts: experts.gate_up.data.neg_(),
    "data_copy": lambda experts: experts.down.data.copy_(-experts.down.data),
    "data_slice": lambda experts: experts.down.data[1, :5].zero_(),
    "foreach_on_parameters": torch.no_grad()(lambda experts: torch._foreach_neg_(list(experts.parameters())[:1])),
    "swap_tensors": lambda experts: torch.utils.swap_tensors(experts.down, torch.nn.Parameter(-experts.down.detach())),
    "to_cpu_and_back": lambda experts: write_while_converted(experts, "cpu", experts.down.device),
    "to_half_and_back": lambda experts: write_while_converted(experts, torch.float16, torch.bfloat16),
}


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode], ids=["training", "inference"])
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_is_detected(update, context, experts, inputs, quantizations):
    with context():
        before = experts(*inputs).detach()
    UPDATES[update](experts)
    with context():
        assert_current(experts, inputs)
        quantization_count = len(quantizations)
        assert not torch.equal(experts(*inputs), before)
    assert len(quantizations) == quantization_count


@cpu_only
def test_an_optimizer_is_detected_even_if_it_writes_through_a_raw_pointer(experts, inputs):
    """As CUDA's fused optimizers do."""
    alias = torch.from_dlpack(experts.down.detach())

    class RawOptimizer(torch.optim.Optimizer):
        def step(self):
            alias.neg_()

    optimizer = RawOptimizer(experts.parameters(), {})
    experts(*inputs)
    optimizer.step()
    assert_current(experts, inputs)
    alias.neg_()
    experts.clear_cache()
    assert_current(experts, inputs)


def test_watching_a_parameter_does_not_move_it(experts, inputs):
    address = experts.down.data_ptr()
    experts(*inputs)
    experts.down.data.neg_()
    assert experts.down.data_ptr() == address


def test_inference_tensors_are_cached_and_watched(device_type, inputs, quantizations):
    with torch.inference_mode():
        experts = make_experts(device_type)
        assert experts.down.is_inference()
        experts(*inputs)
        experts.down.neg_()
        assert_current(experts, inputs)
        assert_current(experts, inputs)
    assert quantizations == [False] * 3


def test_memory_of_another_library_is_quantized_on_each_call(experts, inputs):
    owner = experts.down.detach().clone()
    experts.down = torch.nn.Parameter(torch.from_dlpack(owner))
    experts(*inputs)
    owner.neg_()
    assert_current(experts, inputs)


def test_modules_may_share_a_storage(experts, device_type, inputs, quantizations):
    flat = torch.nn.utils.parameters_to_vector(experts.parameters()).detach()
    torch.nn.utils.vector_to_parameters(flat, experts.parameters())
    tied = make_experts(device_type, seed=1)
    tied.gate_up, tied.down = experts.gate_up, experts.down
    for expected_count in 4, 8:
        flat.neg_()
        for module in experts, tied, experts, tied:
            assert_current(module, inputs)
        assert len(quantizations) == expected_count


def test_gradient_accumulation_quantizes_once(experts, inputs, quantizations):
    _, expected = compute_expected(experts, inputs)
    for _ in range(2):
        experts(*inputs).sum().backward()
    assert quantizations == [True, True]
    assert_same_tensors([experts.gate_up.grad, experts.down.grad], [2 * expected.gate_up, 2 * expected.down])


def test_columnwise_copies_are_made_only_for_gradients(experts, inputs, quantizations):
    for context in torch.inference_mode, torch.no_grad, torch.enable_grad, torch.inference_mode, torch.enable_grad:
        with context():
            y = experts(*inputs)
    y.sum().backward()
    assert quantizations == [False, False, True, True]
    assert_gradients(experts, compute_expected(experts, inputs)[1])


def test_frozen_experts_get_no_weight_gradients_and_stay_cached(experts, inputs, quantizations, monkeypatch):
    def record_backward(*arguments, **keywords):
        requests.append(keywords["weight_gradients"])
        return cudrv.moe_backward(*arguments, **keywords)

    requests = []
    _, expected = compute_expected(experts, inputs)
    monkeypatch.setattr(ops.layer.layer_api, "moe_backward", record_backward)
    experts.requires_grad_(False)
    assert not experts(*inputs).requires_grad
    x = inputs[0].requires_grad_()
    optimizer = torch.optim.SGD([x], lr=0)
    for _ in range(2):
        optimizer.zero_grad()
        experts(*inputs).sum().backward()
        optimizer.step()
    assert (requests, quantizations) == ([False, False], [False, False, True, True])
    torch.testing.assert_close(x.grad, expected.x, rtol=0.02, atol=0.02 * expected.x.abs().max().item())


def test_one_parameter_may_be_frozen(experts, inputs):
    experts.gate_up.requires_grad_(False)
    experts(*inputs).sum().backward()
    assert experts.gate_up.grad is None
    assert_same_tensors([experts.down.grad], [compute_expected(experts, inputs)[1].down])


def test_each_backward_pass_uses_the_weights_of_its_forward_pass(experts, inputs):
    passes = []
    for _ in range(2):
        passes.append((experts(*inputs), compute_expected(experts, inputs)[1]))
        UPDATES["fused_adamw"](experts)
    experts(*inputs)
    for y, expected in passes:
        experts.zero_grad()
        y.sum().backward()
        assert_gradients(experts, expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant, experts, inputs, quantizations):
    inputs[0].requires_grad_()
    for _ in range(2):
        experts.zero_grad()
        torch.utils.checkpoint.checkpoint(experts, *inputs, use_reentrant=use_reentrant).sum().backward()
        assert_gradients(experts, compute_expected(experts, inputs)[1])
    assert quantizations.count(True) == 2


def test_saved_tensors_go_through_hooks_and_are_freed_by_backward(experts, inputs):
    def pack_tensor(tensor):
        originals.append(weakref.ref(tensor))
        copies.append(tensor.detach().clone())
        return len(copies) - 1

    originals, copies = [], []
    with torch.autograd.graph.saved_tensors_hooks(pack_tensor, copies.__getitem__):
        y = experts(*inputs)
    experts.clear_cache()
    assert {id(original()) for original in originals} <= {id(None), *map(id, inputs)}
    assert any(tensor.shape[1:] == (2 * INTERMEDIATE_SIZE,) for tensor in copies)
    y.sum().backward()
    assert_gradients(experts, compute_expected(experts, inputs)[1])


def save_and_load(module):
    buffer = io.BytesIO()
    torch.save(module, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), save_and_load])
def test_a_copy_is_independent(make_copy, experts, inputs):
    experts(*inputs)
    duplicate = make_copy(experts)
    duplicate.down.data.neg_()
    assert torch.equal(duplicate.down, -experts.down)
    assert_current(duplicate, inputs)
    assert_current(experts, inputs)


def test_a_pickle_holds_no_fp8_copy(experts, inputs):
    size = len(pickle.dumps(experts))
    experts(*inputs)
    assert abs(len(pickle.dumps(experts)) - size) < 100


def test_a_functional_call_uses_the_given_parameters(experts, device_type, inputs):
    experts(*inputs)
    other = make_experts(device_type, seed=1)
    y = torch.func.functional_call(experts, dict(other.named_parameters()), tuple(inputs))
    assert_same_tensors([y], compute_expected(other, inputs)[:1])
    assert_current(experts, inputs)


def run_training_step(forward, optimizer, inputs):
    optimizer.zero_grad()
    y = forward(*inputs)
    y.sum().backward()
    optimizer.step()
    return y.detach()


def make_optimizer(experts):
    return torch.optim.AdamW(experts.parameters(), lr=0.01, fused=True, capturable=experts.down.is_cuda)


@pytest.mark.parametrize(
    ("device_type", "options"),
    [
        ("cpu", {"backend": "aot_eager"}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
    ],
    indirect=["device_type"],
)
def test_a_compiled_module_trains_like_an_eager_one(options, experts, inputs):
    eager_experts = copy.deepcopy(experts)
    eager_optimizer, optimizer = make_optimizer(eager_experts), make_optimizer(experts)
    compiled = torch.compile(experts, fullgraph=True, **options)
    experts(*inputs)
    for step in range(STEP_COUNT):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            y = run_training_step(compiled, optimizer, inputs)
        assert_same_tensors([y], [run_training_step(eager_experts, eager_optimizer, inputs)])
    assert_same_tensors(experts.parameters(), eager_experts.parameters())
    assert_current(experts, inputs)


@cpu_only
def test_one_graph_serves_all_batch_shapes(experts, device_type):
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in ((3, 7), "default"), ((5, 31), "fail_on_recompile"):
        inputs = [to_tensor(array, device_type) for array in make_inputs(shape[0] * shape[1])]
        expected_y, expected = compute_expected(experts, inputs)
        experts.zero_grad()
        with torch.compiler.set_stance(stance):
            y = compiled(*(tensor.view(*shape, -1).clone() for tensor in inputs))
        y.sum().backward()
        assert_same_tensors([y.flatten(0, 1)], [expected_y])
        assert_gradients(experts, expected)


def capture_graph(function):
    """Calls `function` once on the graph's stream, which fills the cache, and then captures it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result


@pytest.mark.gpu
@pytest.mark.parametrize("device_type", ["cuda"], indirect=True)
class TestCudaGraphs:
    def test_a_training_step(self, experts, inputs):
        eager_experts = copy.deepcopy(experts)
        eager_optimizer, optimizer = make_optimizer(eager_experts), make_optimizer(experts)
        graph, y = capture_graph(lambda: run_training_step(experts, optimizer, inputs))
        run_training_step(eager_experts, eager_optimizer, inputs)
        for _ in range(STEP_COUNT):
            graph.replay()
            assert_same_tensors([y], [run_training_step(eager_experts, eager_optimizer, inputs)])
            assert_current(experts, inputs)

    def test_an_optimizer_step_alone(self, experts, inputs):
        experts(*inputs).sum().backward()
        graph, _ = capture_graph(make_optimizer(experts).step)
        for _ in range(STEP_COUNT):
            assert_current(experts, inputs)
            graph.replay()

    def test_inference_follows_the_parameters(self, experts, inputs):
        graph, y = capture_graph(torch.no_grad()(lambda: experts(*inputs)))
        experts.down.data.neg_()
        graph.replay()
        assert_same_tensors([y], compute_expected(experts, inputs)[:1])


@cpu_only
def test_invalid_arguments_are_named(experts, inputs):
    x, expert_ids, routing_weights = (tensor.view(4, 5, -1) for tensor in inputs)
    with pytest.raises(ValueError, match=r"expert_ids has shape \(5, 4, 2\)"):
        experts(x, expert_ids.transpose(0, 1), routing_weights.transpose(0, 1))
    with pytest.raises(ValueError, match=r"routing_weights has shape \(5, 4, 2\)"):
        experts(x, expert_ids, routing_weights.transpose(0, 1))
    with pytest.raises(ValueError, match="intermediate_size is 24; it must be a multiple of 16"):
        ops.MoeExperts(4, 128, 24)
    with pytest.raises(ValueError, match="num_experts is 0"):
        ops.MoeExperts(0, 128, 32)
    with pytest.raises(ValueError, match="activation is 'relu'"):
        ops.MoeExperts(4, 128, 32, activation="relu")
    with pytest.raises(TypeError, match=r"dtype is float8_e4m3fn"):
        ops.MoeExperts(4, 128, 32, dtype=torch.float8_e4m3fn)
    with pytest.raises(TypeError, match="routing_weights is a NoneType"):
        experts(x, expert_ids, None)
    with pytest.raises(ValueError, match=r"expert_ids has shape \(20,\)"):
        experts(inputs[0], inputs[1][:, 0], inputs[2][:, 0])
    with pytest.raises(TypeError, match=r"gate_up is torch\.float64"):
        experts.double()(*inputs)
