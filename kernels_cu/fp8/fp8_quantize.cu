// Grouped FP8 block-scaling quantization. docs/fp8.md has the arithmetic and the buffer layouts.
//
// blockIdx.y selects a tile of padded rows. The grid is sized for groups without padding, and blocks step by gridDim.y
// through the tiles that padding adds. blockIdx.z selects a column group. The warps of a grid row process its boxes of
// WARP_ROWS x 128, top to bottom and then left to right. A box is read once (fp8_input.cuh) and held in registers
// while it is quantized (fp8_tile.cuh). Where warps cooperate, a block processes one 128 x 128 tile at a time.
//
// Variant: DTYPE and FP8 (types), ACTIVATION, BLOCK_2D, ROWWISE, COLUMNWISE, DBIAS, WARPS, WARP_ROWS, MIN_BLOCKS,
// ALIGNED (vector access is allowed), TMA (TMA loads the input and stores the rowwise codes).
#include "common/box_loader.cuh"
#include "fp8/fp8_input.cuh"
#include "fp8/fp8_tile.cuh"

static_assert(ROWWISE || COLUMNWISE);
static_assert(ALIGNED || !TMA);
static_assert(!(BLOCK_2D && kHasActivation));
static_assert(WARPS >= 2, "warp 1 stores the group sizes");

struct TileConfig {
  using Value = ::Value;
  using Fp8 = FP8;
  static constexpr int kWarps = WARPS, kWarpRows = WARP_ROWS;
  static constexpr bool kIs2d = BLOCK_2D, kRowwise = ROWWISE, kColumnwise = COLUMNWISE, kHasDbias = DBIAS;
  static constexpr bool kIsAligned = ALIGNED, kStoresByTma = TMA;
};
using Quantizer = TileQuantizer<TileConfig>;

constexpr bool kWarpsCooperate = Quantizer::kWarpsCooperate;
// With TMA, the backward pass computes a tile of each half of the gradient from one load.
constexpr int kTilesPerLoad = TMA && kIsBackward ? 2 : 1;

struct QuantizeParameters {
  TensorMap x_map;
  TensorMap grad_map;
  TensorMap rowwise_map;
  Groups groups;
  int column_count;
  int column_group_tiles;
  int speculative_tile_count;  // blocks with a lower blockIdx.y start a load before the group lookup
  Input input;
  Outputs outputs;
  float* tile_sums;
  const float* noop;
  ScaleConfig scale_config;
};

// The codes are staged over the first part of the input. A warp may overwrite another's box only after a barrier.
__device__ inline CodeStaging get_code_staging(int warp, const TensorMap& rowwise_map) {
  constexpr int kBoxPitch = kWarpsCooperate ? WARP_ROWS * kTile : kBoxBytes;
  return {staging + (TMA ? kTile * kTile : 0), staging + warp * kBoxPitch, &rowwise_map};
}

// Returns once the warp, or the whole block, has finished with the staging memory.
__device__ inline void release_staging(bool syncs_block) {
  if (TMA && ROWWISE && get_lane_index() == 0) tma_store_wait();
  if constexpr (TMA) fence_async_proxy();
  syncs_block ? __syncthreads() : __syncwarp();
}

extern "C" __global__ void __launch_bounds__(Quantizer::kThreads, MIN_BLOCKS)
    fp8_quantize(const __grid_constant__ QuantizeParameters parameters) {
  __shared__ Tile tile;
  __shared__ Mbarrier barriers[WARPS];
  const Groups groups = parameters.groups.fold_tile_height<kWarpsCooperate>();
  const Input input = parameters.input;
  const Outputs outputs = parameters.outputs;
  const Quantizer::Encoder encoder = {parameters.scale_config};
  const int column_count = parameters.column_count;
  const int column_group_tiles = parameters.column_group_tiles;
  const int lane = get_lane_index();
  const int warp = get_warp_index();

  // With TMA there is one column group.
  const int column_group_begin = TMA ? 0 : blockIdx.z * column_group_tiles;
  const int column_group_end =
      TMA ? column_group_tiles : min(column_group_begin + column_group_tiles, count_column_tiles(column_count));
  // Independent warps are indexed through the rows of one column tile, and then through those of the next.
  const u32 linear_row = (blockIdx.x * WARPS + warp) * WARP_ROWS;
  const int first_row = kWarpsCooperate ? warp * WARP_ROWS : linear_row & (groups.tile_height() - 1);
  const int first_column_tile =
      column_group_begin + (kWarpsCooperate ? blockIdx.x : linear_row >> groups.tile_height_log2);
  const int column_tile_step = kWarpsCooperate ? gridDim.x : gridDim.x * WARPS * WARP_ROWS >> groups.tile_height_log2;

  if (TMA && ROWWISE && threadIdx.x == 0) prefetch_tensor_map(parameters.rowwise_map);
  const auto issue_loads = [&](int column, int row, int batch, Mbarrier& barrier) {
    const auto load_part = [&](int part) {
      const int source_column = get_source_column(part, column, column_count);
      tma_load(get_input_box(warp, part), parameters.x_map, source_column, row, batch, barrier);
    };
    load_part(kUp);
    if constexpr (kHasActivation) load_part(kGate);
    if constexpr (kIsBackward) tma_load(get_input_box(warp, kGrad), parameters.grad_map, column, row, 0, barrier);
  };
  auto loader = make_box_loader<TMA>(barriers[warp], kPartCount * kBoxBytes, issue_loads);
  if (TMA && threadIdx.x == 0) prefetch_tensor_map(parameters.x_map);
  wait_grid_dependency();
  launch_dependents();
  if (is_noop(parameters.noop)) return;
  // No other work hides the first wave's group lookup, so it speculates that no padding precedes its tiles.
  if (blockIdx.y < parameters.speculative_tile_count)
    loader.start_load(first_column_tile * kTile, blockIdx.y * groups.tile_height() + first_row, 0);

  if (warp == 1 && blockIdx.y == 0 && blockIdx.z == 0)
    for (int first_group = 32 * blockIdx.x; first_group < groups.count; first_group += 32 * gridDim.x)
      store_group_chunk(groups, first_group, outputs.group_sizes, outputs.group_starts);

#pragma unroll 1
  for (int tile_index = blockIdx.y;;) {
    if (warp == 0) {
      const Tile lookup = find_tile(groups, tile_index);
      if (lane == 0) tile = lookup;
    }
    __syncthreads();
    if (!tile.is_valid || tile_index >= tile.total_tiles) break;

    const RowSources sources(input, tile, first_row, groups.status);
    if (ROWWISE && !BLOCK_2D && outputs.row_groups && first_column_tile == 0 && lane < WARP_ROWS) {
      const int row = tile_index * groups.tile_height() + first_row + lane;
      outputs.row_groups[row] = lane < sources.real_row_count ? tile.group : -1;
    }
#pragma unroll 1
    for (int column_tile = first_column_tile; column_tile < column_group_end; column_tile += column_tile_step) {
      if (column_tile != first_column_tile) release_staging(kWarpsCooperate);
      if (sources.real_row_count > 0) loader.request_load(column_tile * kTile, sources.first_row, tile.batch);
      const float lane_weight = TMA ? sources.load_lane_weight(input) : 1.0f;
      loader.wait_load();
#pragma unroll
      for (int half = 0; half < kTilesPerLoad; ++half) {
        if (half) release_staging(kWarpsCooperate);
        const TileOffsets offsets = {groups, tile, column_count, column_tile + half * column_group_tiles};
        Rows rows = {};
        if (!kHasActivation || sources.real_row_count > 0)
          TMA ? sources.read_boxes(rows, input.activation, offsets, warp, lane_weight, half == 0)
              : sources.read_global(rows, input, offsets);
        const CodeStaging code_staging = get_code_staging(warp, parameters.rowwise_map);
        Quantizer::quantize_tile(rows, offsets, first_row, warp, encoder, outputs, parameters.tile_sums, code_staging);
      }
    }
    tile_index += gridDim.y;
    if (tile_index >= tile.total_tiles) break;
    release_staging(true);
  }
  loader.wait_load();
  if (TMA && ROWWISE && lane == 0) tma_store_wait();
  if (blockIdx.z == 0) Quantizer::finalize_outputs(outputs, groups, tile, column_count);
}
