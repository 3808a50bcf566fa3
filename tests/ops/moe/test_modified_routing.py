"""A Routing means `sizes`, `gather=source_rows` and its alignment, whatever its arrays contain."""

import dataclasses

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, FLOAT_TYPES, FP8_TYPES, I32
from cudrv.ops.common.family import make_placeholder
from cudrv.ops.fp8.group_spec import ALIGNMENTS
from cudrv.ops.fp8.spec import SCALE_LAYOUTS
from tests.helpers import (
    GuardedAllocator,
    assert_same_bits,
    make_dry_run,
    make_extreme_array,
    make_normal_array,
    make_random_chooser,
    to_bits,
)
from tests.ops.fp8.helpers import assert_quantized_equal
from tests.ops.moe.helpers import make_random_ids

ARRAYS = "sizes", "starts", "source_rows", "destinations"
MODIFICATIONS = "permute", "in range", "out of range"
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def modify_array(rng, routing, name, modification):
    """Returns a copy of the routing in which some elements of one array are replaced."""
    values = getattr(routing, name).copy()
    flat = values.reshape(-1)
    indices = rng.choice(flat.size, rng.choice([1, 1 + flat.size // 8, flat.size]), replace=False)
    token_count, row_count = len(routing.destinations), routing.source_rows.size
    # Row indices include padding rows, and the unused capacity past the last group.
    end = {"sizes": row_count + 1, "source_rows": token_count}.get(
        name, row_count + routing.alignment * len(routing.sizes)
    )
    if modification == "permute":
        rng.shuffle(flat)
    elif modification == "out of range":
        flat[indices] = rng.choice([INT32_MIN, -7, -1, end, INT32_MAX], len(indices))
    elif name == "sizes":
        flat[indices] = rng.integers(0, np.maximum(flat[indices].astype(int), 0) + 1)
    else:
        flat[indices] = rng.integers(0, end, len(indices))
    return dataclasses.replace(routing, **{name: values})


def quantize_into_poison(allocator, layout, x, group_sizes, **options):
    """Returns the result on the host, and the message of the device-side error or None."""
    stream, out = allocator.stream, allocator.quantized(layout)
    workspace = allocator.workspace(layout.routed_workspace_bytes(len(x)))
    cudrv.group_quantize(x, group_sizes, out=out, workspace=workspace, stream=stream, **options)
    message = None
    try:
        cudrv.synchronize(stream)
    except cudrv.InvalidInputError as error:
        message = str(error)
    return out.numpy(stream=stream), message


def check_equals_gather(stream, x, routing, **options):
    """Compares the scatter path with the gather path in every byte, and with the reference."""
    allocator, row_count = GuardedAllocator(stream), routing.source_rows.size
    options["alignment"] = routing.alignment
    layout_options = {name: options[name] for name in options.keys() & {"alignment", "dtype", "scale_layout"}}
    layout = cudrv.group_quantize_layout((row_count, x.shape[1]), num_groups=len(routing.sizes), **layout_options)
    device_x = allocator.copy_of(x)
    device_routing = dataclasses.replace(
        routing, **{name: allocator.copy_of(getattr(routing, name)) for name in ARRAYS}
    )
    actual, message = quantize_into_poison(allocator, layout, device_x, device_routing, **options)
    gathered, gather_message = quantize_into_poison(
        allocator, layout, device_x, device_routing.sizes, gather=device_routing.source_rows, **options
    )
    allocator.assert_intact()
    for name in layout.buffers:
        assert_same_bits(actual.get_buffer(name), gathered.get_buffer(name), name)

    sizes = routing.sizes.tolist()
    if min(sizes) < 0 or sum(sizes) > row_count:
        assert "group sizes on the device" in message
        assert message == gather_message
        assert actual.groups.starts[-1] == -1
        assert (to_bits(actual.rowwise) == 0x7F).all()
        assert np.isnan(actual.rowwise_scale_inv).all()
        return

    is_invalid = (routing.source_rows < 0) | (routing.source_rows >= len(x))
    invalid_rows = routing.source_rows[: sum(sizes)][is_invalid[: sum(sizes)]].tolist()
    for text in (message, gather_message):
        if invalid_rows:
            # With several invalid rows, any one of them may be reported.
            assert "a gathered row must be a row of x" in text
            assert int(text.split()[-1]) in invalid_rows
        else:
            assert text is None
    x_with_nan_row = np.concatenate([x, np.full((1, x.shape[1]), np.nan, x.dtype)])
    rows = x_with_nan_row[np.where(is_invalid, len(x), routing.source_rows)]
    assert_quantized_equal(actual, reference.group_quantize(rows, reference.DeviceSizes(sizes), **options), rows)


@pytest.mark.parametrize(("group_count", "kernel"), [(1024, "fp8_scatter"), (1025, "fp8_quantize")])
def test_only_more_groups_than_the_table_holds_use_the_gather_path(group_count, kernel):
    stream = make_dry_run()
    shapes = (group_count,), (group_count + 1,), (200,), (100, 2)
    routing = cudrv.Routing(*(make_placeholder(stream, shape, I32) for shape in shapes), None, 8)
    cudrv.group_quantize(make_placeholder(stream, (100, 256), BF16), routing, stream=stream)
    assert [launch.variant.kernel for launch in stream.steps[0][1].launches] == [kernel]


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.usefixtures("scale_path")
@pytest.mark.parametrize("modification", MODIFICATIONS)
@pytest.mark.parametrize("name", ARRAYS)
def test_each_array(stream, name, modification):
    rng = np.random.default_rng(0)
    routing = reference.route(make_random_ids(rng, 50, 3, 6), 6, alignment=16)
    modified = modify_array(rng, routing, name, modification)
    for scale_layout in SCALE_LAYOUTS:
        check_equals_gather(stream, make_extreme_array((50, 656)), modified, scale_layout=scale_layout)


@pytest.mark.gpu
@pytest.mark.usefixtures("scale_path")
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("sizes", 0, 90),
        ("sizes", 1, 1),
        ("destinations", 95, -1),
        ("destinations", 95, 3),
        ("destinations", 95, 100),
        ("destinations", 95, 128),
        ("source_rows", 95, 0),
        ("source_rows", 95, 100),
        ("starts", 1, 0),
    ],
)
def test_one_element(stream, name, index, value):
    routing = reference.route(np.zeros((100, 1), I32), 2)
    getattr(routing, name)[index] = value
    check_equals_gather(stream, make_normal_array((100, 128)), routing)


@pytest.mark.gpu
@pytest.mark.usefixtures("scale_path")
@pytest.mark.parametrize(
    "sizes",
    [[8] * 40, [2**30] * 4 + [0] * 36, [INT32_MAX, INT32_MAX, 2] + [0] * 37, [-1, 2] + [1] * 38],
    ids=["padded", "sum of 2^32", "sum of 2^32 in few terms", "negative with a valid sum"],
)
def test_invalid_sizes(stream, sizes):
    routing = reference.route(np.arange(40, dtype=I32).reshape(20, 2), 40, alignment=8)
    routing.sizes[:] = sizes
    check_equals_gather(stream, make_normal_array((20, 128)), routing)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.usefixtures("scale_path")
@pytest.mark.parametrize("expert_count", [255, 256, 257, 1024])
def test_group_tables_of_several_passes(stream, expert_count):
    rng = np.random.default_rng(expert_count)
    routing = reference.route(rng.integers(0, expert_count, (150, 5)), expert_count, alignment=8)
    x = make_normal_array((150, 144))
    check_equals_gather(stream, x, routing)
    check_equals_gather(stream, x, modify_array(rng, routing, "sizes", "permute"))
    routing.sizes[-1] += 1
    check_equals_gather(stream, x, routing)


@pytest.mark.gpu
@pytest.mark.usefixtures("scale_path")
@pytest.mark.parametrize("seed", range(100))
def test_random_modifications(stream, seed):
    rng, choose = make_random_chooser(seed)
    token_count, expert_count = int(2 ** rng.uniform(0, 8)), int(2 ** rng.uniform(0, 7))
    ids = make_random_ids(rng, token_count, choose(1, 2, 3, 8, 11, 32), expert_count)
    routing = reference.route(ids, expert_count, alignment=choose(*ALIGNMENTS))
    for _ in range(choose(1, 1, 2, 3)):
        routing = modify_array(rng, routing, choose(*ARRAYS), choose(*MODIFICATIONS))
    check_equals_gather(
        stream,
        make_extreme_array((token_count, 16 * int(rng.integers(1, 80))), choose(*FLOAT_TYPES), seed),
        routing,
        dtype=choose(*FP8_TYPES),
        pow2_scales=choose(False, True),
        epsilon=choose(0.0, 1e-4),
        scale_layout=choose(*SCALE_LAYOUTS),
    )
