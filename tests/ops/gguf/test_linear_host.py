"""The validation and the plans of `linear`, for every GGUF type."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES
from cudrv.core.plan import DeviceProperties, TensorMap
from cudrv.ops.common.family import make_placeholder
from cudrv.ops.gguf import heuristics
from cudrv.ops.gguf.kernel_config import Problem
from cudrv.ops.gguf.spec import WeightLayout
from cudrv.ops.gguf.weight_formats import FORMATS
from tests.helpers import assert_launchable, make_dry_run
from tests.ops.gguf.helpers import each_dtype, each_format, get_column_multiple, make_placeholder_weight
from tools.random_weights import make_centered_weight, make_random_weight

MAX_BOX_LENGTH = 256
TMA_ALIGNMENT = 16
TOKEN_COUNTS = 1, 9, 32, 33, 64, 100, 128, 200, 600, 5000


def assert_valid_plans(stream):
    """Also holds each tensor map to the rules of cuTensorMapEncodeTiled."""
    assert_launchable(stream)
    launches = [launch for _, plan in stream.steps for launch in plan.launches]
    values = [field.value for launch in launches for field in launch.arguments[0].fields]
    tensor_maps = [value for value in values if isinstance(value, TensorMap)]
    assert tensor_maps
    for _, view, box, swizzle, offset in tensor_maps:
        itemsize = view.dtype.itemsize
        box_row_bytes = box[-1] * itemsize
        stride_bytes = [stride * itemsize for stride in view.strides[:-1]]
        assert len(box) == len(view.shape) <= 5
        assert all(0 < length <= MAX_BOX_LENGTH for length in box)
        assert all(0 < length <= 2**32 for length in view.shape)
        assert all(0 < stride < 2**40 for stride in stride_bytes)
        assert math.gcd(box_row_bytes, offset, *stride_bytes) % TMA_ALIGNMENT == 0
        assert swizzle == 0 or box_row_bytes <= swizzle


@each_dtype
@each_format
def test_every_token_count_has_a_valid_plan(quant, dtype):
    stream = make_dry_run()
    for feature_count, column_count in (4096, 4096), (24, get_column_multiple(quant)):
        weight = make_placeholder_weight(stream, quant, (feature_count, column_count))
        for index, token_count in enumerate(TOKEN_COUNTS):
            x = make_placeholder(stream, (token_count, column_count), dtype)
            residual = make_placeholder(stream, (token_count, feature_count), dtype) if index % 2 else None
            for exceeds_fp16 in {False, dtype == F16}:
                cudrv.linear(x, dataclasses.replace(weight, exceeds_fp16=exceeds_fp16), None, residual, stream=stream)
    assert_valid_plans(stream)


@pytest.mark.parametrize(("dtype", "exceeds_fp16"), [(BF16, False), (F16, False), (F16, True), (F32, False)], ids=str)
@pytest.mark.parametrize("token_count", [5, 100])
@each_format
def test_every_listed_tile_has_a_valid_plan(monkeypatch, quant, token_count, dtype, exceeds_fp16):
    stream = make_dry_run()
    weight = dataclasses.replace(make_placeholder_weight(stream, quant, (520, 2048)), exceeds_fp16=exceeds_fp16)
    x = make_placeholder(stream, (token_count, 2048), dtype)
    problem = Problem(weight.layout, 1, token_count, dtype, exceeds_fp16)
    for tile in heuristics.list_tiles(problem):
        configs = heuristics.list_kernel_configs(problem, tile)
        assert configs, tile
        for config in configs[0], configs[-1]:
            monkeypatch.setattr(heuristics, "select_kernel_config", lambda *_, config=config: config)
            cudrv.linear(x, weight, stream=stream)
    assert_valid_plans(stream)


sizes = st.floats(0, 1).map(lambda fraction: int(2 ** (15 * fraction)))


@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from(FLOAT_TYPES),
    st.lists(st.integers(1, 70), max_size=3),
    sizes,
    st.integers(1, 100),
    st.booleans(),
    st.integers(1, 200),
)
@settings(max_examples=300)
def test_any_shape_gives_valid_launches(quant, dtype, token_shape, feature_count, block_count, is_aligned, sm_count):
    stream = make_dry_run(sm_count)
    column_count = block_count * get_column_multiple(quant)
    weight = make_placeholder_weight(stream, quant, (feature_count, column_count))
    x = make_placeholder(stream, (*token_shape, column_count), dtype, is_aligned)
    assert cudrv.linear(x, weight, stream=stream).shape == (*token_shape, feature_count)
    _, plan = stream.steps[-1]
    assert len(plan.launches) == 1 + (not is_aligned)
    assert_valid_plans(stream)


@each_dtype
@each_format
def test_decode_batches_share_one_k_partition_with_and_without_a_residual(quant, dtype):
    problems = [
        Problem(WeightLayout.from_shape(quant, (4096, 4096)), 1, token_count, dtype, False, has_residual)
        for token_count in (1, 9, 32)
        for has_residual in (False, True)
    ]
    configs = [heuristics.select_kernel_config(problem, DeviceProperties()) for problem in problems]
    assert len({(config.tile.chunks_per_stage, config.split_k) for config in configs}) == 1
    assert not any(config.tile.rounds_weights for config in configs)


def test_a_residual_that_is_out_is_one_accumulated_operand():
    stream = make_dry_run()
    hidden = make_placeholder(stream, (5, 24), BF16)
    weight = make_placeholder_weight(stream, "q4_k", (24, 256))
    assert (
        cudrv.linear(make_placeholder(stream, (5, 256), BF16), weight, None, hidden, out=hidden, stream=stream)
        is hidden
    )
    _, plan = stream.steps[-1]
    assert (list(plan.operands), plan.accumulated) == (["x", "weight", "out"], ("out",))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "error", "message"),
    [
        ("x", (), BF16, ValueError, r"x has shape \(\)"),
        ("x", (3, 128), BF16, ValueError, "the weight's 256 columns"),
        ("x", (3, 256), np.float64, TypeError, "x.dtype is float64"),
        ("bias", (9,), BF16, ValueError, r"bias has shape \(9,\)"),
        ("bias", (8,), F16, TypeError, "bias.dtype is float16"),
        ("residual", (8,), BF16, ValueError, r"residual has shape \(8,\); it must be \(3, 8\)"),
        ("residual", (3, 8), F32, TypeError, "residual.dtype is float32"),
    ],
)
def test_the_op_and_its_reference_name_an_invalid_operand(name, shape, dtype, error, message):
    operands = {"x": np.zeros((3, 256), BF16), name: np.zeros(shape, dtype)}
    with pytest.raises(error, match=message):
        reference.linear(weight=make_random_weight("q4_k", (8, 256)), **operands)
    stream = make_dry_run()
    placeholders = {key: cudrv.empty(host.shape, host.dtype, stream=stream) for key, host in operands.items()}
    with pytest.raises(error, match=message):
        cudrv.linear(weight=make_placeholder_weight(stream, "q4_k", (8, 256)), **placeholders, stream=stream)


def test_invalid_strides_and_buffers_are_named():
    stream = make_dry_run()
    weight = make_placeholder_weight(stream, "q4_k", (256, 256))
    x, buffer = make_placeholder(stream, (4, 256), BF16), make_placeholder(stream, (5, 256), BF16)
    unaligned = make_placeholder(stream, (4, 256), BF16, aligned=False)
    cases = [
        ("x has .*strides", {"x": make_placeholder(stream, (4, 4, 4, 256), BF16)[:3, :3, :3]}),
        ("innermost stride must be 1", {"x": make_placeholder(stream, (4, 512), BF16)[:, ::2]}),
        (r"out has shape \(5, 256\)", {"x": x, "out": buffer}),
        ("out overlaps x", {"x": x, "residual": x, "out": x}),
        ("out overlaps residual", {"x": x, "residual": buffer[1:], "out": buffer[:4]}),
        ("it must have at least 2048", {"x": unaligned, "workspace": buffer[0]}),
    ]
    for message, operands in cases:
        with pytest.raises(ValueError, match=message):
            cudrv.linear(weight=weight, **operands, stream=stream)


@each_format
def test_centered_weights_have_an_ordinary_size_and_no_offset_in_any_column_group(quant):
    values = reference.dequantize_rows(make_centered_weight(quant, (512, 256))).astype(np.float64)
    assert 1e-3 < values.std() < 1
    assert (np.abs(values.reshape(512, -1, 16).mean(axis=(0, 2))) < 0.1 * values.std()).all()
