// The scheduler warp of group_gemm.cu: it checks the group sizes, and finds its block's tiles from them.
//
// Tiles are indexed through all groups. The blocks of a cluster take adjacent rows of the same columns.
#pragma once
#include "gemm/gemm_group_maps.cuh"
#include "gemm/gemm_parameters.cuh"
#include "gemm/gemm_tile_sequence.cuh"

// Within this many of a cluster's row tiles, the row varies fastest. The tiles in flight then share operands in L2.
constexpr u32 kRasterHeight = 16;
constexpr int kGroupsPerLane = 4;

__device__ inline u32 divide_up(u32 count, u32 step) { return (count + step - 1) / step; }

__device__ inline u32 pad_group_size(const Groups& groups, u32 size) {
  return groups.count_tiles(size) << groups.tile_height_log2;
}

__device__ inline bool counts_sizes(const GemmParameters& parameters) {
  return kCanCountSizes && parameters.group_ids.data;
}

// Called by the whole block.
__device__ inline void count_group_sizes(const GemmParameters& parameters) {
  const GroupIds& ids = parameters.group_ids;
  u32* const sizes = get_shared().counted_sizes;
#pragma unroll 1
  for (int group = threadIdx.x; group < parameters.groups.count; group += blockDim.x) sizes[group] = 0;
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x; index < ids.count; index += blockDim.x) {
    const u64 group = static_cast<u64>(load_index(ids.data, ids.id_bytes, index)) - ids.first_id;
    if (group < parameters.groups.count) atomicAdd(&sizes[group], 1);
  }
  __syncthreads();
}

// Returns whether the sizes fit the operands, and reports them if not. Called by a whole warp.
__device__ inline bool validate_sizes(const GemmParameters& parameters) {
  const Groups& groups = parameters.groups;
  const u32* const sizes = static_cast<const u32*>(groups.sizes);
  const u32 capacity = groups.row_capacity();
  u32 lane_row_count = 0;
  int different_group = -1;
#pragma unroll 1
  for (int first_group = get_lane_index(); first_group < groups.count; first_group += 32 * kGroupsPerLane) {
#pragma unroll
    for (int i = 0; i < kGroupsPerLane; ++i) {
      const int group = first_group + 32 * i;
      const u32 size = group < groups.count ? sizes[group] : 0;
      // The capacity is at most 2^30, so these saturating sums cannot overflow.
      lane_row_count = min(lane_row_count + pad_group_size(groups, min(size, capacity + 1)), capacity + 1);
      if (kIsWeightGradient && group < groups.count && parameters.matching_sizes[group] != size)
        different_group = group;
    }
  }
  const u64 row_count = (u64{warp_sum(lane_row_count >> 16)} << 16) + warp_sum(lane_row_count & 0xFFFF);
  if (kIsWeightGradient) different_group = __reduce_max_sync(kFullMask, different_group);
  if (row_count <= capacity && different_group < 0) return true;
  if (blockIdx.x == 0 && get_lane_index() == 0) {
    if (row_count > capacity)
      report_invalid_sizes(groups);
    else
      report_fault(groups.status, parameters.different_sizes_fault, different_group);
  }
  return false;
}

// The scheduler warps of all blocks make the output NaN.
__device__ inline void invalidate_output(const GemmParameters& parameters) {
  const GemmOutput& out = parameters.out;
  const int matrix_count = kIsWeightGradient ? parameters.groups.count : 1;
  const int row_count = kIsWeightGradient ? parameters.row_count : parameters.groups.row_capacity();
  wait_grid_dependency();
#pragma unroll 1
  for (int matrix = 0; matrix < matrix_count; ++matrix) {
#pragma unroll 1
    for (int row = blockIdx.x; row < row_count; row += gridDim.x) {
#pragma unroll 1
      for (int column = get_lane_index(); column < parameters.column_count; column += 32) {
        const i64 offset = matrix * out.group_stride + row * out.row_stride + column;
        if (out.type == kFloatTypeF32)
          static_cast<u32*>(out.data)[offset] = kNanBits;
        else
          static_cast<u16*>(out.data)[offset] = kNanBits >> 16;
      }
    }
  }
}

// The rows of one matrix of the output, divided into the row tiles of clusters.
class RowTiling {
 public:
  // An extended tile costs about a fifth more than a full one, and a further tile at least half as much as a full one.
  static constexpr u32 kMaxExtendedTiles = kIsDirect ? 2 : 0;
  static constexpr u32 kHeight = CLUSTER_SIZE * (kIsDirect ? kDirectRows : TILE_ROWS);
  static constexpr u32 kExtension = CLUSTER_SIZE * kExtraRows;

  __device__ explicit RowTiling(u32 row_count) : row_count_(row_count) {
    const u32 extension_count = divide_up(row_count % kHeight, kExtension);
    extended_tile_count_ = extension_count <= min(row_count / kHeight, kMaxExtendedTiles) ? extension_count : 0;
  }

  __device__ u32 count_tiles() const { return divide_up(row_count_ - extended_tile_count_ * kExtension, kHeight); }

  // Sets this block's rows of that row tile.
  __device__ void locate_rows(OutputTile& tile, u32 row_tile) const {
    const int first_row = row_tile * kHeight + min(row_tile, extended_tile_count_) * kExtension;
    const int height = min(row_count_ - first_row, kHeight + (row_tile < extended_tile_count_ ? kExtension : 0));
    int block_height = height;
    if (CLUSTER_SIZE > 1)
      block_height = height > kHeight ? TILE_ROWS : divide_up(height, CLUSTER_SIZE * kWgmmaM) * kWgmmaM;
    const int offset = blockIdx.x % CLUSTER_SIZE * block_height;
    tile.first_row = first_row + offset;
    tile.row_count = max(min(height - offset, block_height), 0);
  }

 private:
  const u32 row_count_;
  u32 extended_tile_count_;
};

// Scans the sizes a chunk at a time. Tile indices only grow, so it never returns to an earlier chunk.
class TileScheduler {
 public:
  __device__ explicit TileScheduler(const GemmParameters& parameters) : parameters_(parameters) {}

  // Returns false if `index` is past the last tile. Called by a whole warp, and every lane gets the result.
  __device__ bool find_tile(OutputTile& tile, u32 index) {
    const Groups& groups = parameters_.groups;
    const u32* const all_sizes =
        counts_sizes(parameters_) ? get_shared().counted_sizes : static_cast<const u32*>(groups.sizes);
    const u32 column_tile_count = divide_up(parameters_.column_count, kTileColumns);
#pragma unroll 1
    for (; first_group_ < groups.count; first_group_ += 32 * kGroupsPerLane) {
      u32 sizes[kGroupsPerLane];
      u32 tile_counts[kGroupsPerLane];
      u32 lane_tile_count = 0;
      const int lane_group = first_group_ + kGroupsPerLane * read_lane_index();
#pragma unroll
      for (int i = 0; i < kGroupsPerLane; ++i) {
        const bool exists = lane_group + i < groups.count;
        sizes[i] = exists ? all_sizes[lane_group + i] : 0;
        const bool has_tiles = !kIsWeightGradient || (exists && (sizes[i] > 0 || !parameters_.out.accumulates));
        tile_counts[i] = has_tiles ? make_row_tiling(sizes[i]).count_tiles() * column_tile_count : 0;
        lane_tile_count += tile_counts[i];
      }

      // The sums over the groups that end before the tile, and the size of the one that contains it.
      u32 group_count = 0, row_count = 0, tile_count = 0, size = 0;
      u32 first_tile = chunk_first_tile_ + warp_inclusive_sum(lane_tile_count) - lane_tile_count;
#pragma unroll
      for (int i = 0; i < kGroupsPerLane; ++i) {
        if (first_tile + tile_counts[i] <= index) {
          ++group_count;
          row_count += pad_group_size(groups, sizes[i]);
          tile_count += tile_counts[i];
        } else if (first_tile <= index) {
          size = sizes[i];
        }
        first_tile += tile_counts[i];
      }
      group_count = warp_sum(group_count);
      tile.group = first_group_ + group_count;
      tile.group_start = chunk_start_ + warp_sum(row_count);
      tile.group_size = warp_sum(size);
      const u32 group_first_tile = chunk_first_tile_ + warp_sum(tile_count);
      if (group_count < 32 * kGroupsPerLane) {
        locate_in_group(tile, index - group_first_tile, column_tile_count);
        return true;
      }
      chunk_first_tile_ = group_first_tile;
      chunk_start_ = tile.group_start;
    }
    return false;
  }

 private:
  __device__ RowTiling make_row_tiling(u32 size) const {
    return RowTiling(kIsWeightGradient ? parameters_.row_count : size);
  }

  __device__ void locate_in_group(OutputTile& tile, u32 index, u32 column_tile_count) const {
    const RowTiling tiling = make_row_tiling(tile.group_size);
    const u32 row_tile_count = tiling.count_tiles();
    u32 row_tile = 0;
    u32 column_tile = index;
    if (row_tile_count > 1) {
      const u32 first_row_tile = index / (kRasterHeight * column_tile_count) * kRasterHeight;
      const u32 index_in_raster = index - first_row_tile * column_tile_count;
      const u32 raster_height = min(row_tile_count - first_row_tile, kRasterHeight);
      row_tile = first_row_tile + index_in_raster % raster_height;
      column_tile = index_in_raster / raster_height;
    }
    tiling.locate_rows(tile, row_tile);
    // With an activation, the other half of the tile is the same columns of up.
    tile.first_column = column_tile * (kIsActivated ? kTile : kTileColumns);
    tile.is_only_row_tile = row_tile_count == 1;
    tile.k_step_count = kIsWeightGradient ? divide_up(tile.group_size, kTile) : parameters_.k_step_count;
  }

  const GemmParameters& parameters_;
  int first_group_ = 0;
  u32 chunk_start_ = 0;
  u32 chunk_first_tile_ = 0;
};

// Queues each of the block's tiles for the other warps, and then calls process(tile, sequence).
template <class Process>
__device__ inline void run_scheduler(const GemmParameters& parameters, Process process) {
  SharedStorage& shared = get_shared();
  // Only the layer has an activation, and it computes the sizes itself.
  const bool is_valid = kIsActivated || validate_sizes(parameters);
  if (!is_valid) invalidate_output(parameters);
  TileScheduler scheduler(parameters);
  TileSequence sequence(parameters);
#pragma unroll 1
  for (PipelineState state = {kTileQueueLength};; state.advance()) {
    OutputTile tile = {.k_step_count = -1};
    const bool has_tile = is_valid && scheduler.find_tile(tile, sequence.get_index());
    shared.queue.wait_empty(state);
    if (elect_lane()) {
      if (kIsWeightGradient && has_tile) {
        const GroupMaps& maps = get_group_maps(parameters.group_maps, tile.group);
        acquire_tensor_map(maps.rows);
        acquire_tensor_map(maps.columns);
        prefetch_tensor_map(maps.rows);
        prefetch_tensor_map(maps.columns);
      }
      shared.tiles[state.stage] = tile;
    }
    shared.queue.commit_stage(state);
    if (!has_tile) return;
    process(tile, sequence);
    sequence.advance();
  }
}
