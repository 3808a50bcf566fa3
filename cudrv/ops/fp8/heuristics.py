"""Selects the block shapes and grids of the FP8 kernels. These choices affect speed only."""

from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import F32, DType
from cudrv.core.plan import MAX_GRID_Y, DeviceProperties
from cudrv.core.symbolic import maximum, minimum
from cudrv.ops.fp8.spec import TILE, Fp8Layout

# A batch of at most this many 128 x 128 tiles per SM uses short boxes.
SMALL_BATCH_TILES_PER_SM = 3
# A block loops over column tiles only while the grid retains this many blocks per SM.
MIN_GRID_BLOCKS_PER_SM = 32
# A block processes one more column tile for every this many groups per row of its boxes.
GROUPS_PER_BOX_ROW = 8
# The number of waves at which the grid height stops growing with the group count.
MAX_LOOPING_WAVES = 16

# A gather processes all rows in column groups, each so narrow that later copies of a source row hit in L2.
COLUMN_GROUP_BYTES = 12 << 20
MAX_COLUMN_GROUP_TILES = 4
# The column tiles over which a block amortizes its loads of gather indices.
GATHER_TILES_PER_BLOCK = 4

DBIAS_THREADS = 256
MIN_DBIAS_THREAD_ROWS = 4
MAX_DBIAS_THREAD_ROWS = 32
# With fewer thread rows a block covers more columns, which keeps the widest tensors within MAX_GRID_Y.
MAX_DBIAS_THREAD_ROWS_WHEN_WIDE = 8


class KernelConfig(NamedTuple):
    """A block's warp count, the height of each warp's box, and the occupancy for which the kernel is compiled."""

    warp_count: int
    box_rows: int
    blocks_per_sm: int

    @property
    def thread_count(self) -> int:
        return 32 * self.warp_count

    @property
    def box_shape(self) -> tuple[int, int, int]:
        return 1, self.box_rows, TILE

    @property
    def block_element_count(self) -> int:
        return self.warp_count * self.box_rows * TILE

    @property
    def defines(self) -> dict[str, int]:
        return {"WARPS": self.warp_count, "WARP_ROWS": self.box_rows, "MIN_BLOCKS": self.blocks_per_sm}


class ColumnSplit(NamedTuple):
    """The columns form `group_count` column groups of `group_tiles` tiles. `grid_width` blocks share each."""

    grid_width: int
    group_tiles: int
    group_count: int


def select_quantize_config(
    layout: Fp8Layout, dtype: DType, has_activation: bool, is_aligned: bool, properties: DeviceProperties
) -> KernelConfig:
    needs_more_registers = not is_aligned or dtype == F32
    if has_activation and layout.has_independent_rows:
        return KernelConfig(warp_count=4, box_rows=8, blocks_per_sm=4 if needs_more_registers else 8)
    if has_activation:
        return KernelConfig(warp_count=16, box_rows=8, blocks_per_sm=1 if needs_more_registers else 2)
    if not layout.has_independent_rows:
        return KernelConfig(warp_count=8, box_rows=16, blocks_per_sm=2 if needs_more_registers else 4)
    if not is_aligned:
        return KernelConfig(warp_count=4, box_rows=8, blocks_per_sm=4)
    return select_rowwise_config(layout, dtype, properties)


def select_dequantize_config(
    layout: Fp8Layout, direction: str, dtype: DType, is_aligned: bool, properties: DeviceProperties
) -> KernelConfig:
    if direction == "columnwise" and not is_aligned:
        return KernelConfig(warp_count=8, box_rows=16, blocks_per_sm=2)
    if direction == "columnwise":
        return KernelConfig(warp_count=8, box_rows=16, blocks_per_sm=3 if dtype == F32 else 4)
    if not is_aligned:
        return KernelConfig(warp_count=4, box_rows=8, blocks_per_sm=6)
    return select_rowwise_config(layout, dtype, properties)


def select_rowwise_config(layout: Fp8Layout, dtype: DType, properties: DeviceProperties) -> KernelConfig:
    """Short boxes spread a small batch over more SMs. Tall ones amortize a group lookup over more bytes."""
    tall_config = KernelConfig(warp_count=4, box_rows=16, blocks_per_sm=8)
    small_batch_limit = SMALL_BATCH_TILES_PER_SM * TILE * properties.sm_count
    is_small = layout.padded_rows * layout.column_tile_count <= small_batch_limit
    if is_small or dtype == F32 or layout.alignment < tall_config.box_rows:
        return KernelConfig(warp_count=4, box_rows=8, blocks_per_sm=10)
    return tall_config


def select_column_split(
    layout: Fp8Layout,
    x: ArraySpec,
    has_gather: bool,
    config: KernelConfig,
    column_tile_count: int,
    properties: DeviceProperties,
) -> ColumnSplit:
    """Distributes the column tiles of a quantization over gridDim.x and gridDim.z."""
    boxes_per_tile = layout.alignment // config.box_rows
    concurrent_block_tiles = ceil_div(config.warp_count, boxes_per_tile)

    group_tiles = column_tile_count
    if has_gather and layout.row_count > x.shape[0] > 0:
        group_tiles = _select_column_group_tiles(x, column_tile_count, concurrent_block_tiles)

    full_width = ceil_div(column_tile_count * boxes_per_tile, config.warp_count)
    min_tile_count = GATHER_TILES_PER_BLOCK if has_gather else 1
    tiles_per_block = _select_tiles_per_block(layout, x.dtype, config, full_width, properties, min_tile_count)
    concurrent_grid_tiles = round_up(ceil_div(group_tiles, tiles_per_block), concurrent_block_tiles)
    grid_width = concurrent_grid_tiles * boxes_per_tile // config.warp_count
    return ColumnSplit(grid_width, group_tiles, ceil_div(column_tile_count, group_tiles))


def select_dequantize_grid_width(
    layout: Fp8Layout, direction: str, dtype: DType, config: KernelConfig, properties: DeviceProperties
) -> int:
    full_width = layout.column_tile_count
    if direction == "rowwise":
        # Enough warps for the real rows of a tile in a group of the mean size. They loop over a tile that has more.
        mean_group_size = ceil_div(layout.row_count, maximum(layout.num_groups, 1))
        boxes_per_tile = ceil_div(minimum(mean_group_size, layout.alignment), config.box_rows)
        full_width = ceil_div(layout.column_tile_count * boxes_per_tile, config.warp_count)
    return ceil_div(full_width, _select_tiles_per_block(layout, dtype, config, full_width, properties))


def select_grid_height(
    layout: Fp8Layout, uses_every_tile: bool, grid_width: int, config: KernelConfig, properties: DeviceProperties
) -> int:
    """Blocks loop over the tiles that padding may add, since a block for each would often exit without work."""
    height = layout.row_tile_count
    if not uses_every_tile:
        blocks_per_wave = properties.sm_count * config.blocks_per_sm
        one_wave_height = blocks_per_wave // grid_width
        # Where many small groups make the loops long, a grid of whole waves makes them end together.
        looping_height = minimum(layout.num_groups, MAX_LOOPING_WAVES * blocks_per_wave // grid_width)
        height = minimum(height, maximum(_count_unpadded_tiles(layout), one_wave_height, looping_height))
    return maximum(minimum(height, MAX_GRID_Y), 1)


def count_speculative_tiles(layout: Fp8Layout, properties: DeviceProperties) -> int:
    """The row tiles whose blocks load before their group lookup: about 128 x 128 elements per SM."""
    first_wave_tiles = ceil_div(properties.sm_count * TILE, maximum(layout.column_tile_count, 1) * layout.alignment)
    return minimum(first_wave_tiles, ceil_div(layout.row_count, layout.alignment), layout.row_tile_count)


def select_dbias_thread_rows(layout: Fp8Layout) -> int:
    """The thread rows that share a group's tiles. It ignores the actual sizes, so the summation order does too."""
    mean_group_tiles = maximum(layout.row_count // (TILE * layout.num_groups), 1)
    power_of_two = 1 << (mean_group_tiles.bit_length() - 1)
    min_block_columns = 4 * DBIAS_THREADS // MAX_DBIAS_THREAD_ROWS
    is_wide = layout.column_count > min_block_columns * MAX_GRID_Y
    max_row_count = MAX_DBIAS_THREAD_ROWS_WHEN_WIDE if is_wide else MAX_DBIAS_THREAD_ROWS
    return min(max(power_of_two, MIN_DBIAS_THREAD_ROWS), max_row_count)


def _select_column_group_tiles(x: ArraySpec, column_tile_count: int, min_tile_count: int) -> int:
    """The width of equal column groups whose part of x fits COLUMN_GROUP_BYTES."""
    column_tile_bytes = x.shape[0] * TILE * x.dtype.itemsize
    max_tiles = maximum(minimum(COLUMN_GROUP_BYTES // column_tile_bytes, MAX_COLUMN_GROUP_TILES), min_tile_count)
    group_count = ceil_div(column_tile_count, max_tiles)
    return ceil_div(column_tile_count, group_count)


def _select_tiles_per_block(
    layout: Fp8Layout,
    dtype: DType,
    config: KernelConfig,
    full_width: int,
    properties: DeviceProperties,
    min_tile_count: int = 1,
) -> int:
    """The iterations of a block's column loop, which amortize its group lookup. With one, the grid has `full_width`."""
    if len(layout.shape) == 3:
        return 1
    groups_per_iteration = GROUPS_PER_BOX_ROW * config.box_rows
    # Among many small blocks, the other blocks' loads hide a lookup, unless most of them have only padding.
    has_small_blocks = config.warp_count * config.box_rows < TILE
    has_mostly_real_rows = 2 * _count_unpadded_tiles(layout) >= layout.num_groups
    if has_small_blocks and has_mostly_real_rows:
        groups_per_iteration *= dtype.itemsize
    preferred = maximum(layout.num_groups // groups_per_iteration, min_tile_count)
    occupancy_limit = layout.row_tile_count * full_width // (MIN_GRID_BLOCKS_PER_SM * properties.sm_count)
    return maximum(minimum(preferred, occupancy_limit), 1)


def _count_unpadded_tiles(layout: Fp8Layout) -> int:
    """The tiles that the rows would fill without any padding."""
    max_input_padding = (layout.alignment - 1) * layout.num_groups if layout.input_is_padded else 0
    return ceil_div(layout.row_count - max_input_padding, layout.alignment)
