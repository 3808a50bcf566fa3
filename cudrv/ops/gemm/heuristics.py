"""Selects the tile shape and the grid of the grouped GEMM. These choices affect speed only."""

from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.array_spec import VECTOR_BYTES
from cudrv.core.kernel_source import read_constant
from cudrv.core.plan import DeviceProperties
from cudrv.core.symbolic import maximum, minimum
from cudrv.ops.fp8.spec import TILE, Fp8Layout

WGMMA_M = read_constant("common/wgmma.cuh", "kWgmmaM")
HELPER_WARPS = read_constant("gemm/gemm_tile.cuh", "kHelperWarps")
MAX_COUNTED_GROUPS = read_constant("gemm/gemm_tile.cuh", "kMaxCountedGroups")
MAX_BOX_ROWS = 32
STAGE_BARRIER_BYTES = 24
# A bound on the other barriers and the tile queue.
CONTROL_BYTES = 256
SM_SHARED_BYTES = 228 << 10
# The largest mean group size for each config. A size three standard deviations above the first two still fits a tile.
MAX_SMALL_GROUP_SIZE = 8
MAX_MEDIUM_GROUP_SIZE = 44
MAX_LARGE_GROUP_SIZE = 128
# Of the weights that a product reads. Under the first it is mostly latency, and from the second on a tile counter pays.
MAX_TINY_BYTES = 32 << 20
MIN_COUNTER_BYTES = 256 << 20
# Up to this K, a tile of 64 columns is too little work for the time that it takes to start one.
MAX_SHORT_K = 1024


class KernelConfig(NamedTuple):
    """The macros of kernels_cu/gemm/group_gemm.cu that set its geometry."""

    warpgroups: int
    slices: int
    tile_rows: int
    stages: int
    cluster_size: int = 1
    blocks_per_sm: int = 1
    consumer_registers: int = 0
    helper_registers: int = 0

    @property
    def tile_columns(self) -> int:
        return WGMMA_M * self.slices * self.warpgroups

    @property
    def box_columns(self) -> int:
        return min(self.tile_columns, TILE)

    @property
    def box_rows(self) -> int:
        return min(self.tile_rows, MAX_BOX_ROWS)

    @property
    def thread_count(self) -> int:
        return 32 * (4 * self.warpgroups + HELPER_WARPS)

    @property
    def counts_sizes(self) -> bool:
        """Whether, with an activation, the kernel can count the group sizes from each row's id."""
        return self.slices == 1

    def count_shared_bytes(self, mode: str) -> int:
        code_bytes = (self.tile_columns + self.tile_rows) * TILE
        scale_bytes = 4 * round_up(self.tile_rows + (self.tile_columns if mode == "kWeightGradient" else 2), 4)
        staging_bytes = self.tile_rows * (2 * self.tile_columns + VECTOR_BYTES)
        used_bytes = self.stages * (code_bytes + scale_bytes + STAGE_BARRIER_BYTES) + staging_bytes + CONTROL_BYTES
        if mode == "kActivatedProduct" and self.counts_sizes:
            used_bytes += 4 * MAX_COUNTED_GROUPS
        # With the driver's own part, this keeps further blocks off the SM, where they would share its bandwidth.
        return max(used_bytes, SM_SHARED_BYTES // (self.blocks_per_sm + 1))


# Two of these blocks fit an SM, so one starts while the previous kernel ends. But two may then share an SM's bandwidth.
TINY = KernelConfig(warpgroups=2, slices=1, tile_rows=16, stages=5, blocks_per_sm=2)
# These three keep 64 KB of weights in flight per SM, which just saturates the memory. More makes them slower.
SMALL = KernelConfig(warpgroups=1, slices=1, tile_rows=16, stages=8)
SMALL_WIDE = KernelConfig(warpgroups=2, slices=1, tile_rows=16, stages=4)
MEDIUM = KernelConfig(warpgroups=2, slices=1, tile_rows=64, stages=4)
SMALL_ACTIVATED = KernelConfig(warpgroups=4, slices=1, tile_rows=16, stages=4)
LARGE = KernelConfig(warpgroups=2, slices=2, tile_rows=144, stages=3, consumer_registers=232, helper_registers=40)
CLUSTERED = LARGE._replace(cluster_size=2)
WGRAD = CLUSTERED._replace(tile_rows=128)


def estimate_real_rows(layout: Fp8Layout) -> int:
    """An input in padded order usually has the capacity for the worst-case padding, and a nonempty group has a row."""
    if not layout.input_is_padded:
        return layout.row_count
    padding = (layout.alignment - 1) * layout.num_groups
    return maximum(layout.row_count - padding, layout.row_count // layout.alignment)


def select_config(rows: Fp8Layout, column_count: int, properties: DeviceProperties) -> KernelConfig:
    """Most groups should fit one row tile, so that their weights are read once."""
    row_count, group_count = estimate_real_rows(rows), rows.num_groups
    # Tall tiles cost small groups less than short tiles cost large ones, and padding can hide a tile's worth of rows.
    is_exact = not rows.input_is_padded or rows.alignment <= SMALL.tile_rows
    if is_exact and row_count <= MAX_SMALL_GROUP_SIZE * group_count:
        tile_count = minimum(row_count, group_count) * ceil_div(column_count, TINY.tile_columns)
        if tile_count <= properties.sm_count and _count_weight_bytes(rows, column_count) <= MAX_TINY_BYTES:
            return TINY
        return SMALL_WIDE if rows.column_count <= MAX_SHORT_K else SMALL
    if row_count <= MAX_MEDIUM_GROUP_SIZE * group_count:
        return MEDIUM
    if row_count <= MAX_LARGE_GROUP_SIZE * group_count or properties.max_cluster_size < CLUSTERED.cluster_size:
        return LARGE
    return CLUSTERED


def select_activated_config(rows: Fp8Layout, column_count: int, properties: DeviceProperties) -> KernelConfig | None:
    """A tile must be one whole block of gate and one of up. None if the activation needs a launch of its own."""
    if column_count % (2 * TILE):
        return None
    config = select_config(rows, column_count, properties)
    if config.tile_rows == SMALL_ACTIVATED.tile_rows:
        return SMALL_ACTIVATED
    return LARGE if config == MEDIUM else config


def needs_tile_counter(config: KernelConfig, rows: Fp8Layout, column_count: int) -> bool:
    """Whether the product is long enough to repay the launch that sets the counter of gemm_tile_sequence.cuh."""
    if rows.column_count <= config.stages * TILE:
        return False
    return config.tile_rows == LARGE.tile_rows or _count_weight_bytes(rows, column_count) >= MIN_COUNTER_BYTES


def select_wgrad_config(properties: DeviceProperties) -> KernelConfig:
    return WGRAD._replace(cluster_size=min(WGRAD.cluster_size, properties.max_cluster_size))


def count_blocks(
    config: KernelConfig, row_count: int, group_count: int, column_count: int, properties: DeviceProperties
) -> int:
    """`row_count` bounds the output rows of all groups."""
    row_tile_count = row_count // (config.tile_rows * config.cluster_size) + minimum(group_count, row_count)
    tile_count = row_tile_count * ceil_div(column_count, config.tile_columns)
    resident_cluster_count = max(properties.sm_count // config.cluster_size, 1)
    return maximum(minimum(tile_count, resident_cluster_count), 1) * config.cluster_size


def _count_weight_bytes(rows: Fp8Layout, column_count: int) -> int:
    """If as many groups as possible have a row."""
    return minimum(estimate_real_rows(rows), rows.num_groups) * column_count * rows.column_count
