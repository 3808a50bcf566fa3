"""A plan that is traced once per size class equals the plan of each size in that class. Needs no GPU."""

import dataclasses

import numpy as np
import pytest

import cudrv
from cudrv.core.dtypes import BF16, F32, I32, U8
from cudrv.core.plan import substitute_variables
from cudrv.core.plan_tree import PlanTree
from cudrv.core.symbolic import list_symbols
from cudrv.runtime import dispatch, plan_cache
from tests.helpers import make_dry_run, make_random_weight

WEIGHT = make_random_weight("q5_0", (520, 1024))


def call_fp8_ops(make, stream, count):
    q = cudrv.group_quantize(make((count, 2048)), make((32,), I32), columnwise=True, dbias=True, stream=stream)
    cudrv.group_dequantize(q, direction="columnwise", stream=stream)
    cudrv.group_quantize(make((count, 2048)), make((32,), I32), columnwise=True, dbias=True, out=q, stream=stream)
    cudrv.group_dequantize(cudrv.group_quantize(make((3, count, 256)), block="2d", stream=stream), stream=stream)


def call_with_host_sizes(make, stream, count):
    sizes = np.random.default_rng(count).multinomial(count, np.full(16, 1 / 16))
    cudrv.group_quantize(make((count, 512)), sizes, stream=stream)


def call_moe_ops(make, stream, count):
    routing = cudrv.route(make((count, 8), I32), 64, weights=make((count, 8), F32), stream=stream)
    q = cudrv.group_quantize(make((count, 2048)), routing, stream=stream)
    cudrv.group_quantize(make((count, 2048)), routing, columnwise=True, stream=stream)
    hidden = make((q.layout.padded_rows, 1536))
    cudrv.group_quantize(hidden, q.groups, activation="swiglu", row_weights=routing.row_weights, stream=stream)


def call_gguf_ops(make, stream, count):
    weight = cudrv.QuantizedWeight.from_blocks(make((WEIGHT.blocks.size,), U8), "q5_0", WEIGHT.shape, stream=stream)
    cudrv.project_heads(make((8, count, 128)), weight, make((520,)), stream=stream)
    cudrv.project_heads(make((count, 8, 1, 128), F32), weight, stream=stream)
    cudrv.dequantize_rows(weight, make((count,), I32), stream=stream)


def call_attention_ops(make, stream, count):
    cudrv.repeat_kv_backward(cudrv.repeat_kv(make((2, 2, count, 64)), 8, stream=stream), 2, stream=stream)


def call_embedding_ops(make, stream, count):
    ids, wte, wpe = make((2, count), I32), make((50000, 768)), make((1 << 16, 768))
    hidden = cudrv.embed(ids, wte, wpe, start=count // 2, stream=stream)
    cudrv.embed_backward(hidden, ids, wte, wpe, start=[count, 7], stream=stream)
    cudrv.embed_backward(hidden, ids, wte, wpe, start=count, stream=stream)


def call_copy_ops(make, stream, count):
    cudrv.copy_array(make((count, 4096), F32), dtype=BF16, stream=stream)
    cudrv.copy_array(make((count,), I32), stream=stream)
    cudrv.copy_array(make((count, 512)).transpose(), stream=stream)
    cache = make((2, 8, 1 << 15, 128))
    cudrv.copy_array(make((2, count, 8, 128)).transpose(0, 2, 1, 3), out=cache[:, :, :count], stream=stream)
    make((count, 96), U8)[::-1].copy_from(make((count, 96), U8), stream=stream)


@pytest.mark.parametrize(
    ("call_ops", "max_class_count"),
    [
        (call_fp8_ops, 32),
        (call_with_host_sizes, 16),
        (call_moe_ops, 32),
        (call_gguf_ops, 128),
        (call_attention_ops, 4),
        (call_embedding_ops, 16),
        (call_copy_ops, 8),
    ],
)
def test_a_class_s_plan_equals_the_plan_of_each_size(monkeypatch, call_ops, max_class_count):
    looked_up_sizes, get_plan = [], PlanTree.get_plan

    def record_sizes(tree, sizes, planner):
        looked_up_sizes.append(sizes)
        return get_plan(tree, sizes, planner)

    def compare_plans(planner, properties, operands, options):
        expected = plan_cache.build_plan(planner, properties, operands, options)
        plan_cache.bound_plans.clear()
        bound_plan = plan_cache.get_bound_plan(planner, properties, operands, options)
        actual = substitute_variables(bound_plan.plan, looked_up_sizes[-1])
        for field in dataclasses.fields(expected):
            assert getattr(actual, field.name) == getattr(expected, field.name), field.name
        symbols = list_symbols(bound_plan.plan.launches)
        assert list(bound_plan.numbers) == substitute_variables(symbols, looked_up_sizes[-1])
        missing_specs = {name: signature.spec for name, signature, _ in bound_plan.missing_operands}
        assert missing_specs == {name: spec for name, spec in expected.operands.items() if name not in operands}
        assert (bound_plan.layout, bound_plan.constants) == (expected.layout, expected.constants)
        return expected

    dispatch.clear_plan_cache()
    monkeypatch.setattr(PlanTree, "get_plan", record_sizes)
    monkeypatch.setattr(dispatch, "build_plan", compare_plans)
    stream, rng = make_dry_run(), np.random.default_rng(0)
    for count in [100, 101, 0, 1, 2, *(2 ** rng.uniform(0, 14, 150)).astype(int).tolist()]:
        call_ops(lambda shape, dtype=BF16: cudrv.empty(shape, dtype, stream=stream), stream, count)
    assert max(tree.class_count for tree in plan_cache.plan_trees.values()) <= max_class_count
