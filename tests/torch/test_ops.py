"""Each op against its reference: called directly, through the dispatcher, compiled, and with `out=`."""

import dataclasses
import functools

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import F32, I32, I64
from tests.helpers import POISON, assert_same_bits
from tests.ops.fp8.helpers import poison_unused_capacity
from tests.torch.helpers import (
    fill_new_results,
    make_host_weight,
    make_integer_array,
    ops,
    to_numpy,
    to_tensor,
    to_weight,
    torch,
)


def make_ids(*shape, count):
    return np.random.default_rng(1).integers(0, count, shape).astype(I64)


def make_cases(token_count):
    """The op, the arguments and the keywords of each case, for the reference."""
    x = make_integer_array(token_count, 128)
    wide_x = make_integer_array(token_count, 256)
    host_sizes = [5, token_count - 5]
    sizes = reference.DeviceSizes(np.array([5, 9], I32))
    expert_ids = make_ids(token_count, 2, count=4)
    routing = reference.route(expert_ids, 4, alignment=16)
    groups = reference.group_quantize(x, sizes).groups
    ids = make_ids(2, token_count, count=10)
    tables = make_integer_array(10, 64), make_integer_array(64, 64, seed=1)
    heads = make_integer_array(2, 4, token_count, 32)
    weight = make_host_weight()
    row_weights = make_integer_array(token_count, dtype=F32)
    return {
        "quantize": ("group_quantize", [x], {}),
        "quantize_3d": ("group_quantize", [make_integer_array(2, token_count, 128)], {"block": "2d"}),
        "quantize_host_sizes": ("group_quantize", [x, host_sizes], {"alignment": 16, "scale_layout": "deepgemm"}),
        "quantize_device_sizes": ("group_quantize", [x, sizes], {"columnwise": True, "dbias": True}),
        "quantize_scale_options": (
            "group_quantize",
            [x, sizes],
            {"rowwise": False, "columnwise": True, "dtype": torch.float8_e5m2, "pow2_scales": True, "epsilon": 9.0},
        ),
        "quantize_padded": ("group_quantize", [make_integer_array(256, 128), groups], {}),
        "quantize_routed": ("group_quantize", [x, routing], {}),
        "quantize_swiglu": (
            "group_quantize",
            [wide_x, sizes],
            {"gather": make_ids(token_count, count=7), "activation": "swiglu", "row_weights": row_weights},
        ),
        "quantize_swiglu_backward": ("group_quantize", [wide_x], {"activation": "swiglu_backward", "grad": x}),
        "quantize_clamped_geglu": ("group_quantize", [wide_x], {"activation": cudrv.Activation("geglu", limit=2.0)}),
        "dequantize": ("group_dequantize", [reference.group_quantize(x, sizes)], {}),
        "dequantize_columnwise": (
            "group_dequantize",
            [reference.group_quantize(x, sizes, columnwise=True, dbias=True, scale_layout="deepgemm")],
            {"direction": "columnwise", "dtype": torch.float32},
        ),
        "route": ("route", [expert_ids, 4], {}),
        "route_weighted": ("route", [expert_ids, 4], {"weights": make_integer_array(token_count, 2), "alignment": 16}),
        "linear": ("linear", [x, weight], {}),
        "linear_with_addends": (
            "linear",
            [make_integer_array(2, token_count, 128), weight, np.full(32, 0.5, F32)],
            {"residual": make_integer_array(2, token_count, 32, seed=1)},
        ),
        "project_heads": ("project_heads", [heads, weight, np.full(32, 0.5, F32)], {}),
        "dequantize_rows": ("dequantize_rows", [weight, make_ids(token_count, count=32)], {}),
        "dequantize_all_rows": ("dequantize_rows", [weight], {"dtype": torch.bfloat16}),
        "repeat_kv": ("repeat_kv", [heads, 8], {}),
        "repeat_kv_backward": ("repeat_kv_backward", [heads, 2], {}),
        "embed_tokens": ("embed", [ids, tables[0]], {}),
        "embed": ("embed", [ids, *tables], {"start": token_count // 4}),
        "embed_host_starts": ("embed", [ids, *tables], {"start": [2, token_count // 4]}),
        "embed_device_starts": ("embed", [ids, *tables], {"start": np.array([3, 1], I32)}),
        "embed_backward": ("embed_backward", [make_integer_array(2, token_count, 64), ids, *tables], {"start": 3}),
        "copy_array": ("copy_array", [x], {"dtype": torch.float32}),
    }


CASE_NAMES = list(make_cases(20))
GPU_CASE_NAMES = (
    "quantize_host_sizes quantize_device_sizes quantize_routed dequantize route_weighted project_heads dequantize_rows "
    "repeat_kv repeat_kv_backward embed embed_backward copy_array linear_with_addends"
)
# The cases that run only on the CPU differ from these in nothing but the arguments that the host passes on.
all_cases = pytest.mark.parametrize(
    ("device_type", "name"),
    [("cpu", name) for name in CASE_NAMES]
    + [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in GPU_CASE_NAMES.split()],
    indirect=["device_type"],
)


def convert_argument(value, device_type):
    convert = functools.partial(convert_argument, device_type=device_type)
    match value:
        case np.ndarray():
            return to_tensor(value, device_type)
        case reference.DeviceSizes():
            return convert(value.sizes)
        case reference.QuantizedWeight():
            return to_weight(value, device_type)
        case reference.GroupQuantized():
            return cudrv.GroupQuantized(*map(convert, vars(value).values()))
        case cudrv.Groups() | cudrv.Routing():
            return type(value)(*map(convert, vars(value).values()))
    return value


def list_arrays(value):
    if dataclasses.is_dataclass(value):
        return [array for field in dataclasses.fields(value) for array in list_arrays(getattr(value, field.name))]
    return [value] if isinstance(value, np.ndarray | torch.Tensor) else []


class Case:
    def __init__(self, name, device_type, token_count=20):
        op_name, arguments, keywords = make_cases(token_count)[name]
        self.function = getattr(ops, op_name)
        self.arguments = [convert_argument(value, device_type) for value in arguments]
        self.keywords = {key: convert_argument(value, device_type) for key, value in keywords.items()}
        self.expected = getattr(reference, op_name)(*arguments, **keywords)
        self.expected_tables = arguments[2:] if op_name == "embed_backward" else None
        if op_name == "group_quantize":
            self.expected = poison_unused_capacity(self.expected)

    def run(self, function=None, **keywords):
        return (function or self.function)(*self.arguments, **self.keywords, **keywords)

    def assert_expected(self, result):
        if self.expected_tables:
            actual, expected = self.arguments[2:], self.expected_tables
        else:
            actual, expected = list_arrays(result), list_arrays(self.expected)
        for tensor, array in zip(actual, expected, strict=True):
            assert type(tensor) is torch.Tensor
            assert_same_bits(to_numpy(tensor), array)
        for attribute in "layout", "alignment":
            if hasattr(self.expected, attribute):
                assert getattr(result, attribute) == getattr(self.expected, attribute)


class OpRecorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "cudrv":
            self.calls.append((op, arguments))
        return op(*arguments, **keywords or {})


@all_cases
def test_an_op_equals_its_reference(name, device_type, monkeypatch):
    fill_new_results(monkeypatch, POISON)
    case = Case(name, device_type)
    case.assert_expected(case.run())

    case = Case(name, device_type)
    with OpRecorder() as recorder:
        result = case.run()
    assert [op.name() for op, _ in recorder.calls] == [f"cudrv::{case.function.__name__}"]
    case.assert_expected(result)

    if result is not None:
        for tensor in list_arrays(result):
            tensor.view(-1).view(torch.uint8).fill_(POISON)
        assert case.run(out=result) is result
        case.assert_expected(result)


@all_cases
def test_opcheck_passes(name, device_type, monkeypatch):
    # opcheck compares whole buffers, and fails on NaN.
    fill_new_results(monkeypatch, 0)
    case = Case(name, device_type)
    with OpRecorder() as recorder:
        result = case.run()
        if result is not None and device_type == "cpu":
            case.run(out=result)
    for op, arguments in recorder.calls:
        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, view_codes_as_bytes, arguments))


def view_codes_as_bytes(tensor):
    """opcheck cannot compare FP8 arguments."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


@pytest.mark.parametrize("device_type", ["cpu"], indirect=True)
@pytest.mark.parametrize("has_out", [False, True], ids=["allocated", "out"])
@pytest.mark.parametrize("name", CASE_NAMES)
def test_one_graph_serves_all_token_counts(name, has_out, device_type, monkeypatch):
    fill_new_results(monkeypatch, POISON)
    torch.compiler.reset()
    compiled = torch.compile(Case(name, device_type).function, fullgraph=True, dynamic=True, backend="aot_eager")
    for token_count, stance in (21, "default"), (37, "fail_on_recompile"):
        case = Case(name, device_type, token_count)
        keywords = {}
        if has_out and not case.expected_tables:
            keywords["out"] = case.run()
            for tensor in list_arrays(keywords["out"]):
                tensor.view(-1).view(torch.uint8).fill_(POISON)
        with torch.compiler.set_stance(stance):
            case.assert_expected(case.run(compiled, **keywords))


@pytest.mark.parametrize(
    "name", ["quantize_routed", "route_weighted", "linear", "project_heads", "repeat_kv", "copy_array"]
)
@pytest.mark.parametrize("view", ["strided", "negated"])
def test_an_input_may_be_strided_or_lazily_negated(name, view, device_type, monkeypatch):
    fill_new_results(monkeypatch, POISON)
    case = Case(name, device_type)
    tensor = case.arguments[0]
    if view == "strided":
        case.arguments[0] = torch.stack([tensor, tensor], dim=-1)[..., 0]
    else:
        case.arguments[0] = torch._neg_view(-tensor)
    case.assert_expected(case.run())


def test_noop_leaves_out_unchanged(device_type, monkeypatch):
    fill_new_results(monkeypatch, POISON)
    case = Case("quantize_routed", device_type)
    q = case.run()
    case.arguments[0] += 1
    case.assert_expected(case.run(out=q, noop=torch.ones(1, device=device_type)))


@pytest.mark.parametrize("device_type", ["cpu"], indirect=True)
def test_invalid_arguments_are_named(device_type):
    x = torch.zeros(4, 128)
    q = ops.group_quantize(x)
    with pytest.raises(ValueError, match=r"out\.layout\.block is 1d; this call needs 2d"):
        ops.group_quantize(x, block="2d", out=q)
    with pytest.raises(ValueError, match="noop was given without out"):
        ops.group_quantize(x, noop=torch.ones(1))
    with pytest.raises(ValueError, match="direction is 'columnwise'"):
        ops.group_dequantize(q, direction="columnwise")
    routing = ops.route(torch.zeros(4, 1, dtype=torch.int32), 2)
    with pytest.raises(ValueError, match="gather was given with a Routing"):
        ops.group_quantize(x, routing, gather=routing.source_rows)
    with pytest.raises(ValueError, match=r"out\.alignment is 128; this call needs 16"):
        ops.route(torch.zeros(4, 1, dtype=torch.int32), 2, alignment=16, out=routing)
    with pytest.raises(ValueError, match="out has strides"):
        ops.group_dequantize(q, out=torch.zeros(128, 4, dtype=torch.bfloat16).T)
    with pytest.raises(TypeError, match=r"x\.dtype is float64"):
        ops.group_quantize(torch.zeros(4, 128, dtype=torch.float64, device="meta").requires_grad_())
