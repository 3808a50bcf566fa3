"""A step that is exported for a maximum token count launches what the op launches at each count. Needs no GPU."""

import dataclasses
import functools
import subprocess

import numpy as np
import pytest

import cudrv
from cudrv.core.dtypes import BF16, F32, I32, I64, U8
from cudrv.core.plan import Cubin, Launch, Pointer, SymbolicScalar, substitute_variables
from cudrv.core.plan_tree import PlanTree
from cudrv.core.symbolic import Symbol
from cudrv.core.variable_plan import VariablePlan, list_size_classes
from cudrv.export import load
from cudrv.runtime import dispatch, plan_cache
from cudrv.runtime.compiler import get_cubin
from tests.export.cases import K_QUANT_WEIGHT, WEIGHT
from tests.export.mock_driver import Call, assert_c_launches_plans
from tests.helpers import make_dry_run
from tools.run_bundle import COMPILERS, make_compile_command

MAX_TOKEN_COUNT = 4096
KERNEL = Cubin("kernel", b"not a cubin")


def call_quantize(make, stream, count):
    q = cudrv.group_quantize(make((count, 2048)), make(32, I32), columnwise=True, dbias=True, stream=stream)
    cudrv.group_dequantize(q, direction="columnwise", stream=stream)


def call_moe(make, stream, count):
    routing = cudrv.route(make((count, 8), I32), 64, weights=make((count, 8), F32), stream=stream)
    q = cudrv.group_quantize(make((count, 2048)), routing, stream=stream)
    hidden = make((q.layout.padded_rows, 1536))
    cudrv.group_quantize(hidden, q.groups, activation="swiglu", row_weights=routing.row_weights, stream=stream)


def call_projection(make, stream, count):
    weight = cudrv.QuantizedWeight.from_blocks(make(WEIGHT.blocks.size, U8), *WEIGHT.layout, stream=stream)
    cudrv.project_heads(make((count, 8, 128)).transpose(1, 0, 2), weight, make(520), stream=stream)


def call_linear(make, stream, count):
    blocks = make(K_QUANT_WEIGHT.blocks.size, U8)
    weight = cudrv.QuantizedWeight.from_blocks(blocks, *K_QUANT_WEIGHT.layout, stream=stream)
    hidden = make((count, 520))
    cudrv.linear(make((count, 1024)), weight, residual=hidden, out=hidden, stream=stream)


def call_repeat_kv(make, stream, count):
    cache = make((2, 2, MAX_TOKEN_COUNT, 64))
    cudrv.repeat_kv_backward(cudrv.repeat_kv(cache[:, :, :count], 8, stream=stream), 2, stream=stream)


def call_embedding(make, stream, count):
    ids, wte, wpe = make((2, count), I32), make((50000, 768)), make((2 * MAX_TOKEN_COUNT, 768))
    hidden = cudrv.embed(ids, wte, wpe, start=3, stream=stream)
    cudrv.embed_backward(hidden, ids, wte, wpe, start=[5, 7], stream=stream)


def call_copy(make, stream, count):
    cache = make((2, MAX_TOKEN_COUNT, 64), F32)
    cudrv.copy_array(make((64, 2, count)).transpose(1, 2, 0), out=cache[:, :count], stream=stream)


def call_with_variable_constant(make, stream, count):
    """With an activation, the one group's size is an operand that the runtime uploads."""
    x = make((4, count, 512)).reshape(4 * count, -1 if type(count) is Symbol else 512)
    cudrv.group_quantize(x, activation="swiglu", stream=stream)


@functools.cache
def get_user_kernel():
    source = """
    struct __align__(64) Map { char bytes[128]; };
    struct Rows { long long count; short width; float scale; };
    extern "C" __global__ void scale_rows(const __grid_constant__ Map map, float* out, int count, Rows rows) {}
    """
    return cudrv.Kernel(source, "scale_rows")


def call_user_kernel(make, stream, count):
    x, out = make((count, 64)), make((count, 64), F32)
    rows = {"count": np.int64(7), "width": np.int16(64), "scale": np.float32(0.5)}
    arguments = {"x": cudrv.TensorMap(x, box=(8, 64)), "out": out, "count": 2 * count, "rows": rows}
    grid = (count + 7) // 8
    cudrv.launch_kernel(get_user_kernel(), grid=grid, block=64, arguments=arguments, outputs=[out], stream=stream)


def plan_periodic(builder):
    """Its classes are not ranges, and its expressions have every operator, with negative operands too."""
    (count,) = builder.get_input("x").shape
    if count % 3 == 1 and (count - 100).bit_length() % 2:
        return []
    values = (count - 50) // 7, (count - 50) % 7, (count - 50) % -7, abs(count - 9), 1000 // (count % 3 or 5)
    scalars = [SymbolicScalar(I64, value) if type(value) is Symbol else np.int64(value) for value in values]
    return [Launch(KERNEL, (count + 1,), (32,), (Pointer("x", -count), *scalars), shared_bytes=count)]


def call_periodic(make, stream, count):
    dispatch.dispatch_op(plan_periodic, stream, {"x": make(count)})


CASES = [
    call_quantize,
    call_moe,
    call_projection,
    call_linear,
    call_repeat_kv,
    call_embedding,
    call_copy,
    call_user_kernel,
    call_with_variable_constant,
    call_periodic,
]


def record_steps(call_ops, stream, token_count):
    call_ops(lambda shape, dtype=BF16: cudrv.empty(shape, dtype, stream=stream), stream, token_count)
    return dict(stream.steps)


def export_steps(directory, call_ops):
    with cudrv.export_bundle(directory, "ops", max_token_count=MAX_TOKEN_COUNT) as stream:
        return record_steps(call_ops, stream, stream.token_count)


def list_class_ends(steps):
    size_classes = [size_class for plan in steps.values() for size_class in list_size_classes(plan)]
    return sorted({int(size_class.counts[index]) for size_class in size_classes for index in (0, -1)})


@pytest.mark.parametrize("language", COMPILERS)
@pytest.mark.parametrize("call_ops", CASES)
def test_c_launches_the_bytes_of_each_count_s_plan(tmp_path, call_ops, language):
    steps = export_steps(tmp_path, call_ops)
    counts = range(MAX_TOKEN_COUNT + 1) if language == "c99" else list_class_ends(steps)
    calls = [
        Call(step, plan, count)
        for count in counts
        for step, plan in record_steps(call_ops, make_dry_run(), count).items()
    ]
    for step in (step for step, plan in steps.items() if isinstance(plan, VariablePlan)):
        calls += [Call(step, None, count) for count in (-1, MAX_TOKEN_COUNT + 1, 2**32 + 1, -(2**63))]
        calls.append(Call(step, None, 1, has_null_operand=True))
    assert_c_launches_plans(tmp_path / "ops", calls, language)


def normalize_launch(launch):
    """A loaded launch has a cubin for its variant, three dimensions, and C identifiers for operand names."""
    dimensions = [(*each, 1, 1)[:3] for each in (launch.grid, launch.block)]
    arguments = repr(launch.arguments).replace("operand='out.", "operand='out_").replace("operand='q.", "operand='q_")
    return get_cubin(launch.variant), dimensions, arguments, *launch[4:]


@pytest.mark.parametrize("call_ops", CASES)
def test_a_loaded_step_binds_each_count_s_plan_without_planning_it_again(tmp_path, monkeypatch, call_ops):
    looked_up_sizes, get_plan = [], PlanTree.get_plan

    def record_sizes(tree, sizes, planner):
        looked_up_sizes.append(sizes)
        return get_plan(tree, sizes, planner)

    def bind_plan(planner, stream, operands, *options):
        signatures = {name: array.signature for name, array in operands.items()}
        bound_plan = plan_cache.get_bound_plan(planner, stream.properties, signatures, options)
        bound_plans.append(substitute_variables(bound_plan.plan, looked_up_sizes[-1]))
        return None, {name: signature.spec for name, signature, _ in bound_plan.missing_operands}

    steps, bound_plans = export_steps(tmp_path, call_ops), []
    bundle = cudrv.load_bundle(tmp_path / "ops")
    dispatch.clear_plan_cache()
    monkeypatch.setattr(PlanTree, "get_plan", record_sizes)
    monkeypatch.setattr(load, "dispatch_op", bind_plan)
    for count in [*range(1, MAX_TOKEN_COUNT, 61), *list_class_ends(steps)]:
        stream = make_dry_run()
        for step, expected in record_steps(call_ops, stream, count).items():
            if not isinstance(steps[step], VariablePlan):
                continue
            specs = {name.replace(".", "_"): spec for name, spec in expected.variable_operands.items()}
            specs.pop("workspace", None)
            assert specs.items() <= bundle.get_operand_specs(step, count).items()
            allocated = {name.replace(".", "_") for name in expected.written if name not in expected.accumulated}
            allocated -= {name for name, spec in specs.items() if not spec.is_contiguous}
            inputs = {name: stream.make_placeholder(spec) for name, spec in specs.items() if name not in allocated}
            outputs = bundle.run(step, token_count=count, **inputs, stream=stream)
            actual = bound_plans.pop()
            assert list(map(normalize_launch, actual.launches)) == list(map(normalize_launch, expected.launches))
            assert expected.constants.items() <= actual.constants.items()
            assert all(outputs[name] == specs[name] for name in allocated - {"workspace"})
            if "workspace" in expected.operands:
                assert outputs["workspace"].nbytes >= expected.operands["workspace"].nbytes
    assert max(tree.class_count for tree in plan_cache.plan_trees.values()) <= 4


def test_neighboring_classes_with_equal_launches_are_merged(tmp_path):
    classes = export_steps(tmp_path, call_projection)["project_heads"].size_classes
    assert len(classes) <= 32
    assert [each.conditions for each in classes[:-1]] == [
        (("less", ("variable", 0), each.counts[0]),) for each in classes[1:]
    ]


@pytest.mark.parametrize("language", COMPILERS)
def test_the_macros_give_each_operand_s_geometry(tmp_path, language):
    with cudrv.export_bundle(tmp_path, "ops", max_token_count=100) as stream:
        cache = cudrv.empty((1, 2, 128, 64), BF16, stream=stream)
        for name, length in ("fixed", 9), ("variable", stream.token_count):
            stream.name_next_step(name)
            cudrv.repeat_kv(cache[:, :, :length], 8, stream=stream)
    (tmp_path / "main.c").write_text("""
#include <assert.h>
#include "ops/ops.h"
int main(int argc, char **argv) {
  static const int64_t fixed[ops_fixed_out_RANK] = ops_fixed_out_SHAPE, largest[] = ops_variable_out_SHAPE;
  const int64_t shape[] = ops_variable_out_SHAPE_AT(argc + 2), strides[] = ops_variable_out_STRIDES_AT(argc + 2);
  const int64_t cache_strides[] = ops_variable_kv_STRIDES;
  (void)argv;
  assert(fixed[2] == 9 && largest[2] == 100 && shape[1] == 8 && shape[2] == 3 && strides[1] == 3 * 64);
  assert(ops_variable_MAX_TOKEN_COUNT == 100 && cache_strides[1] == 128 * 64);
  assert(ops_fixed_out_BYTES == 8 * 9 * 128 && ops_fixed_out_BYTES_AT(5) == ops_fixed_out_BYTES);
  assert(ops_variable_out_BYTES == 8 * 100 * 128 && ops_variable_out_BYTES_AT(1 + 2) == 8 * 3 * 128);
  assert(ops_variable_kv_BYTES_AT(3) == (128 + 3) * 128 && ops_variable_kv_BYTES_AT(0) == 0);
  return 0;
}
""")
    subprocess.run([*make_compile_command(language, tmp_path / "main.c"), "-o", tmp_path / "main"], check=True)
    subprocess.run([tmp_path / "main"], check=True)


def test_an_out_argument_and_a_layout_may_depend_on_the_count(tmp_path):
    with cudrv.export_bundle(tmp_path, "ops", max_token_count=300) as stream:
        x = cudrv.empty((stream.token_count, 256), BF16, stream=stream)
        sizes = cudrv.empty(4, I32, stream=stream)
        out = cudrv.GroupQuantized.empty(cudrv.group_quantize_layout(x.shape, num_groups=4), stream=stream)
        cudrv.group_quantize(x, sizes, out=out, stream=stream)
    expected = cudrv.group_quantize_layout((77, 256), num_groups=4)
    assert dataclasses.astuple(substitute_variables(out.layout, [77])) == dataclasses.astuple(expected)
    specs = cudrv.load_bundle(tmp_path / "ops").get_operand_specs("group_quantize", 77)
    assert specs["out_rowwise"] == expected.buffers["rowwise"]


@pytest.mark.parametrize(
    ("step", "token_count", "error", "message"),
    [
        ("variable", None, TypeError, "token_count is None; it must be an integer"),
        ("variable", 2.0, TypeError, "token_count is 2.0"),
        ("variable", -1, ValueError, "token_count is -1; it must be from 0 to 100"),
        ("variable", 101, ValueError, "token_count is 101; it must be from 0 to 100"),
        ("variable", 8, ValueError, r"kv has shape \(1, 2, 9, 64\) .* exported for \(1, 2, 8, 64\)"),
        ("fixed", 9, TypeError, "the step 'fixed' has fixed shapes"),
    ],
)
def test_run_rejects_an_invalid_token_count(tmp_path, step, token_count, error, message):
    with cudrv.export_bundle(tmp_path, "ops", max_token_count=100) as stream:
        for name, length in ("fixed", 9), ("variable", stream.token_count):
            stream.name_next_step(name)
            cudrv.repeat_kv(cudrv.empty((1, 2, length, 64), BF16, stream=stream), 8, stream=stream)
    stream = make_dry_run()
    kv = cudrv.empty((1, 2, 9, 64), BF16, stream=stream)
    with pytest.raises(error, match=message):
        cudrv.load_bundle(tmp_path / "ops").run(step, token_count=token_count, kv=kv, stream=stream)
