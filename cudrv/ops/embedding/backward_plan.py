"""The plan of the embedding's backward pass: one launch for few tokens, and otherwise a radix sort and two launches."""

from collections.abc import Mapping
from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec, Shape, get_vector_size
from cudrv.core.dtypes import F32
from cudrv.core.kernel_source import read_constant
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Launch, Pointer, StatusWord, Variant
from cudrv.core.plan_builder import PlanBuilder, with_variable_options
from cudrv.ops.common.bucket_sort import MAX_BUCKETS, BucketSort
from cudrv.ops.embedding.heuristics import needs_sort, select_window_size, should_sum_across_batch
from cudrv.ops.embedding.keys import declare_start, make_id_keys, make_position_keys
from cudrv.ops.embedding.spec import HostStart, check_backward_operands

DIRECT_THREADS = read_constant("embedding/embed_backward_direct.cu", "kThreads")
SORTED_WARPS = 4
LONG_WARPS = 16
LONG_WINDOWS_PER_BLOCK = 8
MAX_DIGIT_BITS = MAX_BUCKETS.bit_length() - 1
PAIR_BYTES = 8
PARTIAL_SUMS_PER_WINDOW = 2

type Fields = Mapping[str, object]


class WorkspaceLayout(NamedTuple):
    """The windows of the sorted tokens, and byte offsets in the workspace. The sort alternates two buffers of pairs."""

    window_size: int
    window_count: int
    pair_offsets: tuple[int, int]
    histogram_offset: int
    partial_sum_offset: int
    nbytes: int


class _Table(NamedTuple):
    """The operand dwte or dwpe. The kernel's row 0 is its `first_row`."""

    name: str
    spec: ArraySpec
    first_row: int = 0


def make_workspace_layout(grad_shape: Shape) -> WorkspaceLayout | None:
    """None if the tokens need no sort."""
    batch_size, sequence_length, channel_count = grad_shape
    token_count = batch_size * sequence_length
    if not needs_sort(token_count, channel_count):
        return None
    window_size = select_window_size(token_count, channel_count)
    window_count = ceil_div(token_count, window_size)
    pair_buffer_bytes = round_up(PAIR_BYTES * token_count, VECTOR_BYTES)
    histogram_offset = 2 * pair_buffer_bytes
    partial_sum_offset = histogram_offset + BucketSort(token_count, MAX_BUCKETS).histogram_bytes
    nbytes = partial_sum_offset + window_count * PARTIAL_SUMS_PER_WINDOW * channel_count * F32.itemsize
    pair_offsets = 0, pair_buffer_bytes
    return WorkspaceLayout(window_size, window_count, pair_offsets, histogram_offset, partial_sum_offset, nbytes)


@with_variable_options("host_start")
def plan_embed_backward(builder: PlanBuilder, host_start: HostStart) -> list[Launch]:
    grad = builder.get_input("grad")
    ids = builder.get_input("ids")
    dwte = builder.declare_accumulator("dwte")
    dwpe = builder.declare_accumulator("dwpe")
    check_backward_operands(grad, ids, dwte, dwpe)
    start = declare_start(builder, host_start, "dwpe")
    if grad.size == 0:
        return []

    layout = make_workspace_layout(grad.shape)
    launches: list[Launch] = []
    fused_position_table = None
    if dwpe is not None:
        keys = make_position_keys("embed_backward", start, dwpe.shape[0])
        if isinstance(start, ArraySpec) or not should_sum_across_batch(grad.shape):
            launches += _make_keyed_launches(grad, keys, layout, _Table("dwpe", dwpe), None)
        elif dwte is not None and dwte.dtype == dwpe.dtype:
            fused_position_table = _Table("dwpe", dwpe, start)
        else:
            launches.append(_make_direct_launch(grad, keys, None, _Table("dwpe", dwpe, start)))
    if dwte is not None:
        keys = make_id_keys("embed_backward", ids, dwte.shape[0])
        launches += _make_keyed_launches(grad, keys, layout, _Table("dwte", dwte), fused_position_table)
    if layout and any(launch.variant.kernel == "sort_keys" for launch in launches):
        builder.declare_workspace(layout.nbytes)
    return launches


def _make_keyed_launches(
    grad: ArraySpec, keys: Fields, layout: WorkspaceLayout | None, table: _Table, position_table: _Table | None
) -> list[Launch]:
    """Adds the rows of `grad` into `table` by key, and in the same launches into `position_table` across the batch."""
    if layout is None:
        return [_make_direct_launch(grad, keys, table, position_table)]
    sort_launches, sorted_pairs = _make_sort_launches(grad, keys, table.spec.shape[0], layout)
    return sort_launches + _make_segment_launches(grad, sorted_pairs, layout, table, position_table)


def _make_direct_launch(grad: ArraySpec, keys: Fields, table: _Table | None, position_table: _Table | None) -> Launch:
    batch_size, sequence_length, _ = grad.shape
    token_count = batch_size * sequence_length if table else 0
    position_count = sequence_length if position_table else 0
    defines, vectors_per_row = _select_vector_defines(grad, table, position_table)
    parameters = build_parameters(
        "embed_backward_direct",
        grad=_make_gradient_fields(grad),
        keys=keys,
        status=StatusWord(),
        token_count=token_count,
        table=_make_table_fields(table),
        position_table=_make_table_fields(position_table),
    )
    grid = token_count + position_count, ceil_div(vectors_per_row, DIRECT_THREADS)
    return Launch(Variant.from_defines("embed_backward_direct", **defines), grid, (DIRECT_THREADS,), (parameters,))


def _make_sort_launches(
    grad: ArraySpec, keys: Fields, row_count: int, layout: WorkspaceLayout
) -> tuple[list[Launch], Pointer]:
    """The launches of the radix sort, and the address of the sorted pairs."""
    batch_size, sequence_length, _ = grad.shape
    # Invalid keys become `row_count`, so that value is sorted too.
    key_bits = max(row_count.bit_length(), 1)
    pass_count = ceil_div(key_bits, MAX_DIGIT_BITS)
    digit_bits = ceil_div(key_bits, pass_count)
    sort = BucketSort(batch_size * sequence_length, 1 << digit_bits)
    outputs = [Pointer("workspace", layout.pair_offsets[pass_index % 2]) for pass_index in range(pass_count)]
    launches: list[Launch] = []
    for pass_index, output in enumerate(outputs):
        source = {
            "keys": keys,
            "status": StatusWord(),
            "pairs": outputs[pass_index - 1] if pass_index else None,
            "sequence_length": sequence_length,
            "digit_shift": pass_index * digit_bits,
            "digit_mask": sort.bucket_count - 1,
        }
        sort_fields = sort.make_fields(Pointer("workspace", layout.histogram_offset))
        parameters = build_parameters("sort_keys", source=source, sort=sort_fields, sorted_pairs=output)
        launches += sort.make_launches("sort_keys", parameters)
    return launches, outputs[-1]


def _make_segment_launches(
    grad: ArraySpec, sorted_pairs: Pointer, layout: WorkspaceLayout, table: _Table, position_table: _Table | None
) -> list[Launch]:
    """The launch that sums each window's segments, and the launch that completes the long segments."""
    batch_size, sequence_length, channel_count = grad.shape
    defines, vectors_per_row = _select_vector_defines(grad, table, position_table)
    column_group_count = ceil_div(vectors_per_row, 32)
    windows = {
        "pairs": sorted_pairs,
        "partial_sums": Pointer("workspace", layout.partial_sum_offset),
        "pair_count": batch_size * sequence_length,
        "table_row_count": table.spec.shape[0],
        "window_size": layout.window_size,
        "channel_count": channel_count,
    }
    sorted_parameters = build_parameters(
        "embed_backward_sorted",
        grad=_make_gradient_fields(grad),
        windows=windows,
        window_count=layout.window_count,
        table=_make_table_fields(table),
        position_table=_make_table_fields(position_table),
    )
    warp_count = layout.window_count + (sequence_length if position_table else 0)
    sorted_launch = Launch(
        Variant.from_defines("embed_backward_sorted", **defines, WARPS=SORTED_WARPS),
        grid=(ceil_div(warp_count, SORTED_WARPS), column_group_count),
        block=(32 * SORTED_WARPS,),
        arguments=(sorted_parameters,),
    )
    long_launch = Launch(
        Variant.from_defines("embed_backward_long", **defines, WARPS=LONG_WARPS, WINDOWS=LONG_WINDOWS_PER_BLOCK),
        grid=(ceil_div(layout.window_count, LONG_WINDOWS_PER_BLOCK), column_group_count),
        block=(32 * LONG_WARPS,),
        arguments=(build_parameters("embed_backward_long", windows=windows, table=_make_table_fields(table)),),
    )
    return [sorted_launch, long_launch]


def _select_vector_defines(grad: ArraySpec, *tables: _Table | None) -> tuple[dict[str, int | str], int]:
    """The macros of embed_backward.cuh, and the number of vectors in a row. The tables have one dtype."""
    table_specs = [table.spec for table in tables if table]
    vector_size = get_vector_size(grad, *table_specs)
    defines: dict[str, int | str] = {
        "DTYPE": TYPE_NAMES[grad.dtype],
        "TABLE_DTYPE": TYPE_NAMES[table_specs[0].dtype],
        "VECTOR_SIZE": vector_size,
    }
    return defines, grad.shape[2] // vector_size


def _make_gradient_fields(grad: ArraySpec) -> Fields:
    return {
        "data": Pointer("grad"),
        "sequence_stride": grad.strides[0],
        "token_stride": grad.strides[1],
        "batch_size": grad.shape[0],
        "sequence_length": grad.shape[1],
        "channel_count": grad.shape[2],
    }


def _make_table_fields(table: _Table | None) -> Fields:
    if table is None:
        return {"data": None, "row_stride": 0}
    row_stride = table.spec.strides[0]
    byte_offset = table.first_row * row_stride * table.spec.dtype.itemsize
    return {"data": Pointer(table.name, byte_offset), "row_stride": row_stride}
