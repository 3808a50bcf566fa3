"""A small model, run eagerly, compiled and in CUDA graphs, against the same model on PyTorch's own ops."""

import gc

import pytest

from tests.helpers import get_used_bytes
from tests.torch.helpers import (
    assert_same_tensors,
    make_host_weight,
    make_integer_array,
    ops,
    to_tensor,
    to_weight,
    torch,
)

BATCH_SIZE = 2
VOCAB_SIZE = 50
# cudagraph trees warm up, record, and then replay.
STEP_COUNT = 4
# Less than any result. PyTorch allocates a few scalars for a graph's random number generator.
ALLOCATION_TOLERANCE_BYTES = 4096


class TorchModel(torch.nn.Module):
    """Returns the heads, which have a gradient, and tensors in the shapes of CudrvModel's other results."""

    def __init__(self, device_type):
        super().__init__()
        self.wte = torch.nn.Parameter(to_tensor(make_integer_array(VOCAB_SIZE, 64), device_type))
        self.wpe = torch.nn.Parameter(to_tensor(make_integer_array(64, 64, seed=1), device_type))
        self.weight = to_weight(make_host_weight(), device_type)

    def forward(self, ids):
        hidden = torch.nn.functional.embedding(ids, self.wte) + self.wpe[: ids.shape[1]]
        heads = hidden.unflatten(2, (2, 32)).transpose(1, 2).repeat_interleave(2, dim=1)
        return heads, heads.detach().sum(1), heads.detach().flatten().view(-1, 128) * 2


class CudrvModel(TorchModel):
    def forward(self, ids):
        hidden = ops.embed(ids, self.wte, self.wpe)
        heads = ops.repeat_kv(hidden.unflatten(2, (2, 32)).transpose(1, 2), 4)
        routing = ops.route(ids.view(-1, 1) % 4, 4, alignment=16)
        q = ops.group_quantize(heads.detach().flatten().view(-1, 128), routing)
        return heads, ops.project_heads(heads.detach(), self.weight), ops.group_dequantize(q)


def make_inputs(device_type, seed, sequence_length=48):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCAB_SIZE, (BATCH_SIZE, sequence_length), generator=generator)
    grad = make_integer_array(BATCH_SIZE, 4, sequence_length, 32, limit=1, seed=seed)
    return ids.to(device_type), to_tensor(grad, device_type)


def run_step(model, ids, grad):
    """Returns the gradients of the two tables, and then the model's results."""
    heads, *other_results = model(ids)
    return *torch.autograd.grad(heads, list(model.parameters()), grad), heads.detach(), *other_results


def make_step(model, mode):
    if mode == "graph":
        return capture_step(model)
    if mode != "eager":
        model = torch.compile(model, fullgraph=True, mode=mode)

    def step(ids, grad):
        torch.compiler.cudagraph_mark_step_begin()
        return run_step(model, ids, grad)

    return step


def capture_step(model):
    static_inputs = make_inputs("cuda", 0)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step(model, *static_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = run_step(model, *static_inputs)

    def replay_step(*inputs):
        for static_input, value in zip(static_inputs, inputs, strict=True):
            static_input.copy_(value)
        graph.replay()
        return results

    return replay_step


def get_held_bytes():
    """The bytes in live tensors, and the bytes that graphs' pools reserve."""
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    segments = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    return torch.tensor([torch.cuda.memory_allocated(), sum(segment["total_size"] for segment in segments)])


def run_steps(model, mode):
    """Returns each step's results on the host, and the memory that is held along with the last step's."""
    torch.compiler.reset()
    initial_bytes = get_held_bytes()
    step = make_step(model, mode)
    host_results = []
    for seed in range(STEP_COUNT):
        results = step(*make_inputs("cuda", seed))
        host_results.append([tensor.cpu() for tensor in results])
    return host_results, get_held_bytes() - initial_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "graph", "default", "reduce-overhead"])
def test_a_model_has_the_same_results_and_memory_in_each_mode(mode, stream):
    torch_model, model = TorchModel("cuda"), CudrvModel("cuda")
    expected = [[tensor.cpu() for tensor in run_step(model, *make_inputs("cuda", seed))] for seed in range(STEP_COUNT)]
    pool_bytes = get_used_bytes(stream)
    torch_results, torch_bytes = run_steps(torch_model, mode)
    counters = torch._dynamo.utils.counters
    counters.clear()
    results, held_bytes = run_steps(model, mode)
    assert counters["inductor"]["cudagraph_skips"] == 0
    for actual_step, expected_step, torch_step in zip(results, expected, torch_results, strict=True):
        assert_same_tensors(actual_step, expected_step)
        assert all(map(torch.equal, actual_step[:3], torch_step[:3]))
    assert (held_bytes <= torch_bytes + ALLOCATION_TOLERANCE_BYTES).all(), (held_bytes, torch_bytes)
    assert get_used_bytes(stream) <= pool_bytes


@pytest.mark.parametrize("device_type", ["cpu"], indirect=True)
def test_a_model_compiles_once_for_all_sequence_lengths(device_type):
    torch.compiler.reset()
    model = CudrvModel(device_type)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for sequence_length in 20, 33, 48:
        inputs = make_inputs(device_type, 0, sequence_length)
        with torch.compiler.set_stance("default" if sequence_length == 20 else "fail_on_recompile"):
            actual = run_step(compiled, *inputs)
        assert_same_tensors(actual, run_step(model, *inputs))
        assert all(map(torch.equal, actual[:3], run_step(TorchModel(device_type), *inputs)[:3]))
    # cudagraph trees copy every input that lacks this mark, on each replay.
    assert model.weight.packed._dynamo_static_input_type
