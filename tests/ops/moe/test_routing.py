"""`route`, and quantizing routed tokens."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import BF16, F32, FLOAT_TYPES, FP8_TYPES, I32, I64, INDEX_TYPES
from cudrv.ops.common.family import make_placeholder
from cudrv.ops.fp8.group_spec import ALIGNMENTS
from cudrv.ops.fp8.spec import SCALE_LAYOUTS
from cudrv.ops.moe.spec import MAX_EXPERT_OFFSET
from tests.helpers import (
    POISON,
    GuardedAllocator,
    assert_launchable,
    assert_same_bits,
    make_dry_run,
    make_extreme_array,
    make_normal_array,
    make_random_chooser,
    to_bits,
)
from tests.ops.fp8.helpers import DIRECTIONS, assert_quantized_equal, quantize_on_device_and_host
from tests.ops.moe.helpers import make_random_ids

ARRAYS = "sizes", "starts", "source_rows", "destinations", "row_weights"


def route_on_device_and_host(allocator, ids, experts, weights=None, alignment=128, extra_columns=0):
    def upload(host):
        return allocator.copy_of(np.pad(host, ((0, 0), (0, extra_columns))))[:, : host.shape[1]]

    specs = cudrv.route_buffers(ids.shape, experts, weighted=weights is not None, alignment=alignment)
    arrays = (allocator.array(specs[name].shape, specs[name].dtype) if name in specs else None for name in ARRAYS)
    out, workspace = cudrv.Routing(*arrays, alignment), allocator.workspace(specs["workspace"].nbytes)
    options = {"weights": None if weights is None else upload(weights), "alignment": alignment}
    assert cudrv.route(upload(ids), experts, **options, out=out, workspace=workspace, stream=allocator.stream) is out
    return out, reference.route(
        np.where((ids < 0) | (ids >= experts), -1, ids), experts, weights=weights, alignment=alignment
    )


def assert_routing_equal(actual, expected, stream):
    for name in ARRAYS:
        if getattr(expected, name) is not None:
            assert_same_bits(getattr(actual, name).numpy(stream=stream), getattr(expected, name), name)


def check_routed_quantize(allocator, x, ids, experts, alignment=128, **options):
    routings = route_on_device_and_host(allocator, ids, experts, alignment=alignment)
    out, expected = quantize_on_device_and_host(allocator, x, allocator.copy_of(x), routings, **options)
    assert_quantized_equal(out.numpy(stream=allocator.stream), expected, x[routings[1].source_rows])
    allocator.assert_intact()


@pytest.mark.parametrize("weight_type", FLOAT_TYPES, ids=str)
def test_the_reference_on_a_small_case(weight_type):
    ids, weights = np.array([[2, 0], [-1, 2], [0, 2]]), np.array([[1, 2], [3, 4], [5, 6]], weight_type)
    routing = reference.route(ids, 3, weights=weights, alignment=8)
    assert (routing.sizes.tolist(), routing.starts.tolist()) == ([2, 0, 3], [0, 8, 8, 16])
    assert routing.source_rows.tolist() == [0, 2, 0, 1, 2, -1]
    assert routing.destinations.tolist() == [[8, 0], [-1, 9], [1, 10]]
    assert routing.row_weights.tolist() == [2, 5, 0, 0, 0, 0, 0, 0, 1, 4, 6] + [0] * 13
    assert routing.row_weights.dtype == F32


def test_the_reference_drops_the_ids_of_other_ranks():
    routing = reference.route(np.array([[-1, 5], [0, 3], [8, 4], [7, 1 << 40]]), 4, alignment=8, expert_offset=4)
    assert routing.sizes.tolist() == [1, 1, 0, 1]
    assert routing.destinations.tolist() == [[-1, 8], [-1, -1], [-1, 0], [16, -1]]
    with pytest.raises(ValueError, match="holds -2; an id must be at least -1"):
        reference.route(np.array([[-2]]), 4, expert_offset=4)


def test_results_hold_the_alignment_as_a_python_integer():
    stream, alignment = make_dry_run(), np.int8(64)
    routing = cudrv.route(make_placeholder(stream, (300, 2), I32), 4, alignment=alignment, stream=stream)
    x = make_placeholder(stream, (300, 128), BF16)
    results = [
        routing,
        reference.route(np.zeros((300, 2), I32), 4, alignment=alignment),
        cudrv.group_quantize(x, alignment=alignment, stream=stream).groups,
        cudrv.Groups(routing.sizes, routing.starts, alignment),
    ]
    for result in results:
        assert (type(result.alignment), result.alignment) == (int, 64)


@given(st.integers(0, 1000), st.sampled_from(ALIGNMENTS))
def test_a_destination_is_the_row_that_holds_its_token(seed, alignment):
    ids, x = make_random_ids(np.random.default_rng(seed), 40, 3, 7), make_normal_array((40, 32), F32, seed)
    routing = reference.route(ids, 7, alignment=alignment)
    q, kept = reference.group_quantize(x, routing, scale_layout="deepgemm"), ids >= 0
    assert_same_bits(q.groups.starts, routing.starts)
    assert_same_bits(q.rowwise[routing.destinations[kept]], reference.group_quantize(x).rowwise[np.nonzero(kept)[0]])
    assert q.row_groups[routing.destinations[kept]].tolist() == ids[kept].tolist()
    assert np.count_nonzero(q.row_groups >= 0) == kept.sum()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"expert_ids": np.zeros(4, I32)}, ValueError, r"expert_ids has shape \(4,\)"),
        ({"expert_ids": np.zeros((4, 2), F32)}, TypeError, "expert_ids.dtype is float32"),
        ({"num_experts": 1025}, ValueError, "num_experts is 1025"),
        ({"num_experts": 8.0}, TypeError, "num_experts is 8.0"),
        ({"weights": np.zeros((4, 3), F32)}, ValueError, r"weights has shape \(4, 3\)"),
        ({"weights": np.zeros((4, 2), I32)}, TypeError, "weights.dtype is int32"),
        ({"alignment": 256}, ValueError, "alignment is 256"),
        ({"expert_offset": -4}, ValueError, "expert_offset is -4"),
        ({"expert_offset": "4"}, TypeError, "expert_offset is '4'"),
    ],
)
def test_invalid_arguments_are_named(changes, error, message):
    stream, arguments = make_dry_run(), {"expert_ids": np.zeros((4, 2), I32), "num_experts": 8} | changes
    arrays = {k: make_placeholder(stream, v.shape, v.dtype) for k, v in arguments.items() if isinstance(v, np.ndarray)}
    with pytest.raises(error, match=message):
        cudrv.route(**arguments | arrays, stream=stream)


@given(
    st.integers(0, 1 << 18), st.integers(1, 40), st.integers(1, 1024), st.integers(0, 600), st.sampled_from(ALIGNMENTS)
)
def test_any_shape_gives_valid_launches(tokens, k, experts, width, alignment):
    stream = make_dry_run()
    routing = cudrv.route(make_placeholder(stream, (tokens, k), I32), experts, alignment=alignment, stream=stream)
    x = make_placeholder(stream, (tokens, 16 * width), BF16)
    q = cudrv.group_quantize(x, routing, columnwise=alignment == 128, stream=stream)
    hidden = make_placeholder(stream, (q.layout.padded_rows, 32 * width), BF16)
    cudrv.group_dequantize(cudrv.group_quantize(hidden, q.groups, activation="swiglu", stream=stream), stream=stream)
    assert_launchable(stream)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("tokens", "k", "experts"), [(0, 4, 3), (5, 0, 1), (64, 8, 256), (700, 7, 1024), (1500, 2, 1)])
@pytest.mark.parametrize("weight_type", FLOAT_TYPES, ids=str)
def test_route_equals_the_reference(stream, weight_type, tokens, k, experts):
    allocator, ids = GuardedAllocator(stream), make_random_ids(np.random.default_rng(0), tokens, k, experts)
    assert_routing_equal(
        *route_on_device_and_host(allocator, ids, experts, make_normal_array(ids.shape, weight_type)), stream
    )
    allocator.assert_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(120))
def test_random_routings(stream, seed):
    (rng, choose), allocator = make_random_chooser(seed), GuardedAllocator(stream, misaligned=seed % 5 == 0)
    experts = int(2 ** rng.uniform(0, 10))
    ids = make_random_ids(rng, int(2 ** rng.uniform(0, 16)), rng.integers(1, 11), experts, choose(*INDEX_TYPES))
    weights = choose(None, make_normal_array(ids.shape, FLOAT_TYPES[seed % 3]))
    assert_routing_equal(
        *route_on_device_and_host(allocator, ids, experts, weights, choose(*ALIGNMENTS), choose(0, 3)), stream
    )
    allocator.assert_intact()


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("expert_offset", "id_type"), [(0, I32), (5, I32), (5, I64), (MAX_EXPERT_OFFSET, I32)], ids=str
)
@pytest.mark.parametrize("token_count", [7, 3000])
def test_an_expert_offset_selects_this_rank_s_ids(stream, token_count, expert_offset, id_type):
    candidates = [-1, 0, np.iinfo(id_type).max, *range(max(expert_offset - 2, 0), expert_offset + 9)]
    if id_type == I64:
        candidates.append((1 << 32) + expert_offset)
    ids = np.random.default_rng(0).choice(np.array(candidates, id_type), (token_count, 4))
    weights, allocator = make_normal_array(ids.shape), GuardedAllocator(stream)
    actual = cudrv.route(
        allocator.copy_of(ids), 6, weights=allocator.copy_of(weights), expert_offset=expert_offset, stream=stream
    )
    assert_routing_equal(actual, reference.route(ids, 6, weights=weights, expert_offset=expert_offset), stream)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("invalid", [-2, 5, 1 << 32])
def test_an_invalid_id_is_dropped_and_reported(stream, invalid):
    routings = route_on_device_and_host(GuardedAllocator(stream), np.array([[0, invalid], [4, 0]]), 5)
    with pytest.raises(cudrv.InvalidInputError, match=f"route: .* found {invalid}$"):
        cudrv.synchronize(stream)
    assert_routing_equal(*routings, stream)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.usefixtures("scale_path")
@pytest.mark.parametrize("scale_layout", SCALE_LAYOUTS)
@pytest.mark.parametrize(("alignment", "direction"), [(8, "rowwise"), (128, "rowwise"), (128, "both")])
def test_quantizing_routed_tokens_equals_the_reference(stream, alignment, direction, scale_layout):
    ids, options = make_random_ids(np.random.default_rng(0), 70, 9, 6), DIRECTIONS[direction]
    check_routed_quantize(
        GuardedAllocator(stream), make_extreme_array((70, 656)), ids, 6, alignment, scale_layout=scale_layout, **options
    )


@pytest.mark.gpu
@pytest.mark.usefixtures("scale_path")
@pytest.mark.parametrize("seed", range(120))
def test_random_routed_tokens(stream, seed):
    rng, choose = make_random_chooser(seed)
    tokens, experts, alignment = int(2 ** rng.uniform(0, 9)), int(2 ** rng.uniform(0, 6)), choose(*ALIGNMENTS, 128, 128)
    check_routed_quantize(
        GuardedAllocator(stream, misaligned=seed % 9 == 0),
        make_extreme_array((tokens, 16 * int(rng.integers(1, 160))), choose(*FLOAT_TYPES), seed),
        make_random_ids(rng, tokens, choose(1, 2, 8, 11, 32, 33), experts),
        experts,
        alignment,
        dtype=choose(*FP8_TYPES),
        pow2_scales=choose(False, True),
        epsilon=choose(0.0, 1e-4),
        scale_layout=choose(*SCALE_LAYOUTS),
        **(choose(*DIRECTIONS.values()) if alignment == 128 else {}),
    )


@pytest.mark.gpu
@pytest.mark.usefixtures("scale_path")
def test_noop_skips_routed_tokens_too(stream):
    allocator = GuardedAllocator(stream)
    routing, _ = route_on_device_and_host(allocator, np.zeros((3, 2), I32), 2)
    out, noop = (
        allocator.quantized(cudrv.group_quantize_layout((6, 128), num_groups=2)),
        allocator.copy_of(np.ones(1, F32)),
    )
    cudrv.group_quantize(allocator.copy_of(make_normal_array((3, 128))), routing, noop=noop, out=out, stream=stream)
    assert (to_bits(out.rowwise.numpy(stream=stream)) == POISON).all()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("columnwise", [False, True])
def test_past_2_to_the_31_elements(stream, columnwise):
    x = timing.make_normal_array(((1 << 19) + 128, 4096), BF16, stream=stream)
    ids = (np.arange(len(x)) >= 1 << 19).astype(I32)[:, None]
    routing = cudrv.route(cudrv.to_device(ids, stream=stream), 2, stream=stream)
    last = cudrv.group_quantize(x, routing, columnwise=columnwise, stream=stream).split(stream=stream)[1]
    (expected,) = reference.group_quantize(x[-128:].numpy(stream=stream)).split()
    assert_same_bits(last.rowwise.numpy(stream=stream), expected.rowwise)
    assert_same_bits(last.rowwise_scale_inv.numpy(stream=stream), expected.rowwise_scale_inv)
