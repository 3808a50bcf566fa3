"""The GEMMs, combine_rows and the layer: against the references, and with the same bits on each path to the kernel."""

import contextlib
import dataclasses

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import E5M2, F32, I64
from tests.helpers import make_normal_array
from tests.torch.helpers import assert_same_tensors, fill_new_results, ops, to_numpy, to_tensor, torch
from tests.torch.test_ops import OpRecorder, convert_argument, view_codes_as_bytes

EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE = 4, 128, 32
ACTIVATION = cudrv.Activation(limit=7.0, slope=1.702, up_bias=1.0)
# Of the largest magnitude. On a GPU, a few intermediate values round to the adjacent FP8 code.
TOLERANCE = 0.03


def make_weights(**options):
    shapes = (EXPERT_COUNT, 2 * INTERMEDIATE_SIZE, HIDDEN_SIZE), (EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE)
    matrices = [make_normal_array(shape, F32, seed) / shape[-1] ** 0.5 for seed, shape in enumerate(shapes, 5)]
    return [reference.group_quantize(matrix, block="2d", **{"columnwise": True} | options) for matrix in matrices]


def make_inputs(token_count):
    expert_ids = np.random.default_rng(1).integers(-1, EXPERT_COUNT, (token_count, 2)).astype(I64)
    return make_normal_array((token_count, HIDDEN_SIZE)), expert_ids, make_normal_array((token_count, 2), F32, 2)


def make_cases(token_count):
    """The op, the arguments and the keywords of each case, for the reference."""
    x, expert_ids, routing_weights = inputs = make_inputs(token_count)
    gate_up, _ = weights = make_weights()
    routing = reference.route(expert_ids, EXPERT_COUNT)
    a = reference.group_quantize(x, routing, columnwise=True)
    grad = make_normal_array((token_count, 2 * INTERMEDIATE_SIZE), seed=3)
    g = reference.group_quantize(grad, routing, columnwise=True)
    other_g = reference.group_quantize(grad, routing, dtype=E5M2, scale_layout="deepgemm")
    other_gate_up, _ = make_weights(rowwise=False, scale_layout="deepgemm")
    rows = make_normal_array((a.layout.padded_rows, HIDDEN_SIZE), seed=4)
    options = {"activation": ACTIVATION, "expert_offset": 1}
    _, saved = reference.moe_forward_train(*inputs, *weights)
    return {
        "gemm": ("group_gemm", [a, gate_up], {}),
        "gemm_bias": ("group_gemm", [a, gate_up], {"bias": grad[:EXPERT_COUNT], "dtype": torch.float32}),
        "dgrad": ("group_gemm_dgrad", [g, gate_up], {}),
        "dgrad_other_layouts": ("group_gemm_dgrad", [other_g, other_gate_up], {"dtype": torch.float16}),
        "wgrad": ("group_gemm_wgrad", [g, a], {}),
        "route_offset": ("route", [expert_ids, 2], {"expert_offset": 1}),
        "combine": ("combine_rows", [rows, routing, routing_weights], {}),
        "combine_unweighted": ("combine_rows", [rows, routing], {"dtype": torch.float32}),
        "combine_backward": ("combine_rows_backward", [x, rows, routing, routing_weights], {}),
        "combine_backward_unweighted": ("combine_rows_backward", [x, rows, routing], {}),
        "forward": ("moe_forward", [*inputs, *weights], {}),
        "forward_options": ("moe_forward", [*inputs, *weights], options),
        "train": ("moe_forward_train", [*inputs, *weights], {}),
        "train_options": ("moe_forward_train", [*inputs, *weights], options),
        "train_geglu": ("moe_forward_train", [*inputs, *weights], {"activation": "geglu"}),
        "backward": ("moe_backward", [x, saved], {}),
        "backward_options": ("moe_backward", [x, saved], {"dtype": torch.float32, "grad_dtype": torch.float8_e5m2}),
        "backward_frozen": ("moe_backward", [x, saved], {"weight_gradients": False}),
    }


CASE_NAMES = list(make_cases(20))
GPU_CASE_NAMES = "gemm dgrad wgrad route_offset combine combine_backward forward train backward"
COMPILED_CASE_NAMES = "gemm_bias dgrad_other_layouts wgrad combine combine_backward forward train_options backward"
all_cases = pytest.mark.parametrize(
    ("device_type", "name"),
    [("cpu", name) for name in CASE_NAMES]
    + [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in GPU_CASE_NAMES.split()],
    indirect=["device_type"],
)
cpu_only = pytest.mark.parametrize("device_type", ["cpu"], indirect=True)


def convert_value(value, device_type):
    if isinstance(value, cudrv.MoeSaved):
        return cudrv.MoeSaved(*(convert_argument(field, device_type) for field in vars(value).values()))
    return convert_argument(value, device_type)


def list_results(value):
    """The arrays that an op wrote."""
    if isinstance(value, cudrv.MoeSaved):
        value = value.routing, value.preactivation
    if dataclasses.is_dataclass(value):
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        return [array for item in value for array in list_results(item)]
    return [value] if isinstance(value, np.ndarray | torch.Tensor) else []


class Case:
    def __init__(self, name, device_type, token_count=20):
        op_name, arguments, keywords = make_cases(token_count)[name]
        self.function = getattr(ops, op_name)
        self.arguments = [convert_value(value, device_type) for value in arguments]
        self.keywords = {key: convert_value(value, device_type) for key, value in keywords.items()}
        self.expected = getattr(reference, op_name)(*arguments, **keywords)

    def run(self, function=None, **keywords):
        return (function or self.function)(*self.arguments, **self.keywords, **keywords)

    def make_out(self):
        out = self.run()
        for tensor in list_results(out):
            tensor.zero_()
        return out[0] if self.function is ops.moe_forward_train else out


def assert_close(tensor, array):
    actual = to_numpy(tensor)
    assert (actual.shape, actual.dtype) == (array.shape, array.dtype)
    expected = array.astype(np.float64)
    tolerance = TOLERANCE * np.abs(expected).max() if tensor.is_cuda and tensor.is_floating_point() else 0
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance, equal_nan=False)


@pytest.fixture(autouse=True)
def zeroed_results(device_type, monkeypatch):
    """The references have zeros in the rows that the kernels do not write."""
    fill_new_results(monkeypatch, 0)
    torch.compiler.reset()


@all_cases
def test_each_path_to_an_op_gives_the_same_bits(name, device_type):
    case = Case(name, device_type)
    expected = list_results(case.run())
    for tensor, array in zip(expected, list_results(case.expected), strict=True):
        assert_close(tensor, array)

    with OpRecorder() as recorder:
        assert_same_tensors(list_results(case.run()), expected)
    assert [op.name() for op, _ in recorder.calls] == [f"cudrv::{case.function.__name__}"]

    out = case.make_out()
    results = list_results(case.run(out=out))
    assert_same_tensors(results, expected)
    assert all(map(lambda given, result: given is result, list_results(out), results))


@cpu_only
@pytest.mark.parametrize("name", ["gemm_bias", "dgrad", "wgrad", "combine", "combine_backward", "train", "backward"])
def test_opcheck_passes(name, device_type):
    case = Case(name, device_type)
    out = case.make_out()
    with OpRecorder() as recorder:
        case.run()
        case.run(out=out)
    for op, arguments in recorder.calls:
        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, view_codes_as_bytes, arguments))


@cpu_only
@pytest.mark.parametrize("has_out", [False, True], ids=["allocated", "out"])
@pytest.mark.parametrize("name", COMPILED_CASE_NAMES.split())
def test_one_graph_serves_all_token_counts(name, has_out, device_type):
    compiled = torch.compile(Case(name, device_type).function, fullgraph=True, dynamic=True, backend="aot_eager")
    for token_count, stance in (21, "default"), (137, "fail_on_recompile"):
        case = Case(name, device_type, token_count)
        keywords = {"out": case.make_out()} if has_out else {}
        # The weights and the first tokens have equally many padded rows, which duck sizing would make a guard.
        with torch.compiler.set_stance(stance), torch.fx.experimental._config.patch(use_duck_shape=False):
            results = list_results(case.run(compiled, **keywords))
        assert_same_tensors(results, list_results(case.run()))


@pytest.mark.gpu
@pytest.mark.parametrize("device_type", ["cuda"], indirect=True)
def test_the_ops_run_under_inductor_and_in_a_graph(device_type):
    def run_cases():
        return [tensor for case in cases for tensor in list_results(case.function(*case.arguments, **case.keywords))]

    cases = [Case(name, device_type) for name in GPU_CASE_NAMES.split()]
    expected = run_cases()
    compiled = torch.compile(
        lambda: [case.function(*case.arguments, **case.keywords) for case in cases], fullgraph=True
    )
    assert_same_tensors(list_results(tuple(compiled())), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_cases()
    graph.replay()
    assert_same_tensors(results, expected)


def test_weight_gradients_accumulate(device_type):
    for name in "wgrad", "backward":
        case = Case(name, device_type)
        result = case.run(dtype=torch.float32)
        gradients = [result] if name == "wgrad" else [result.gate_up, result.down]
        targets = [gradient.clone() for gradient in gradients]
        out = targets[0] if name == "wgrad" else cudrv.MoeGradients(None, None, *targets)
        total = case.run(dtype=torch.float32, accumulate=True, out=out)
        for target, gradient in zip(targets, gradients, strict=True):
            torch.testing.assert_close(target, 2 * gradient)
        assert [tensor.shape for tensor in list_results(total)] == [tensor.shape for tensor in list_results(result)]


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("is_weighted", [False, True], ids=["unweighted", "weighted"])
def test_combine_rows_has_the_gradients_of_indexing(is_weighted, is_compiled, device_type):
    rows, routing, weights = Case("combine", device_type).arguments
    # Small integers, whose sums are exact.
    rows, weights = rows.round().requires_grad_(), weights.round().requires_grad_()
    leaves = [rows, weights] if is_weighted else [rows]
    combine = torch.compile(ops.combine_rows, fullgraph=True, backend="aot_eager") if is_compiled else ops.combine_rows
    actual = combine(rows, routing, *leaves[1:])
    factors = (routing.destinations >= 0) * (weights if is_weighted else 1.0)
    expected = (rows[routing.destinations] * factors[..., None]).sum(1).to(rows.dtype)
    assert torch.equal(actual, expected)
    for grad in actual.detach().clamp(-1, 1), actual.new_ones(()).expand_as(actual):
        gradients = [torch.autograd.grad(result, leaves, grad, retain_graph=True) for result in (actual, expected)]
        assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("mode", ["eager", "dispatched", "compiled"])
@pytest.mark.parametrize("indices", [[0], [1], [0, 1]], ids=["x", "routing_weights", "both"])
def test_the_gradients_of_moe_forward_are_those_of_moe_backward(indices, mode, device_type):
    case = Case("forward", device_type)
    expected_y, saved = case.run(ops.moe_forward_train)
    expected = list_results(ops.moe_backward(torch.ones_like(expected_y), saved, weight_gradients=False))
    leaves = [case.arguments[2 * index].requires_grad_() for index in indices]
    function = torch.compile(case.function, fullgraph=True, backend="aot_eager") if mode == "compiled" else None
    with OpRecorder() if mode == "dispatched" else contextlib.nullcontext():
        y = case.run(function)
        gradients = torch.autograd.grad(y.sum(), leaves)
    assert_same_tensors([y, *gradients], [expected_y, *(expected[index] for index in indices)])


@cpu_only
def test_invalid_arguments_are_named(device_type):
    x, expert_ids, routing_weights = inputs = [to_tensor(array, device_type) for array in make_inputs(20)]
    host_weights = make_weights(columnwise=False)
    gate_up, down = (convert_argument(weight, device_type) for weight in host_weights)
    with pytest.raises(TypeError, match=r"down is a .*it must be a cudrv\.GroupQuantized"):
        ops.moe_forward(*inputs, gate_up, x)
    with pytest.raises(TypeError, match="gate_up holds a ndarray; its buffers must be tensors"):
        ops.moe_forward(*inputs, cudrv.GroupQuantized(*vars(host_weights[0]).values()), down)
    with pytest.raises(ValueError, match="activation is 'relu'"):
        ops.moe_forward(*inputs, gate_up, down, activation="relu")
    with pytest.raises(ValueError, match="accumulate is True and out is None"):
        Case("wgrad", device_type).run(dtype=torch.float32, accumulate=True)
    x.requires_grad_()
    with pytest.raises(ValueError, match=r"gate_up has only rowwise codes.* columnwise=True"):
        ops.moe_forward(x, expert_ids, routing_weights, gate_up, down)
    with pytest.raises(RuntimeError, match="writes to an argument"):
        ops.moe_forward(x, expert_ids, routing_weights, gate_up, down, out=torch.empty_like(x))


@cpu_only
def test_backward_raises_if_x_was_modified_or_is_differentiated_twice(device_type):
    case = Case("forward", device_type)
    x = case.arguments[0].requires_grad_()
    (gradient,) = torch.autograd.grad(case.run().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="moe_backward has no backward pass"):
        gradient.sum().backward()
    y = case.run()
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
