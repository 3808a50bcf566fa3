// Finds the group that contains a tile of rows, directly from the group sizes.
//
// A tile's height is the groups' alignment, so each group is padded to whole tiles, and tiles are indexed through all
// groups. One warp scans the sizes in chunks of 32: a reduction per chunk finds the chunk that contains the tile, and a
// prefix sum finds the lane. Every block does its own lookup, so no earlier launch has to build a table.
#pragma once
#include "common/status.cuh"

constexpr int kTile = 128;
constexpr int kTileLog2 = 7;
static_assert(kTile == 1 << kTileLog2);

__device__ inline u32 count_column_tiles(u32 column_count) { return (column_count + kTile - 1) / kTile; }

// A field of each kernel's parameter struct. make_group_fields in cudrv/ops/fp8/launch_fields.py fills it.
struct Groups {
  const void* sizes;  // if null, every group has uniform_size rows and is one batch of the unquantized tensor
  u64* status;
  u32 invalid_sizes_fault;
  int size_bytes;
  int count;
  int uniform_size;
  int input_row_count;  // of the unquantized tensor
  int input_is_padded;  // whether that tensor is in padded order too
  int tile_capacity;    // of the quantized buffers
  int tile_height_log2;
  int is_deepgemm;

  __device__ int tile_height() const { return 1 << tile_height_log2; }
  __device__ int row_capacity() const { return tile_capacity * tile_height(); }
  __device__ u32 count_tiles(u32 row_count) const { return (row_count + tile_height() - 1) >> tile_height_log2; }
  // The pitch of a 2D scale matrix that has `scale_count` scales in a row.
  __device__ u32 get_scale_pitch(u32 scale_count) const { return is_deepgemm ? scale_count : (scale_count + 3) & ~3u; }

  __device__ i64 load_size(int group) const {
    if (group >= count) return 0;
    if (!sizes) return uniform_size;
    return load_index(sizes, size_bytes, group);
  }

  // For a variant whose tiles always have kTile rows, the height becomes a compile-time constant.
  template <bool kHasFullTiles>
  __device__ Groups fold_tile_height() const {
    Groups groups = *this;
    if (kHasFullTiles) groups.tile_height_log2 = kTileLog2;
    return groups;
  }
};

struct Tile {
  int is_valid;  // if 0, the sizes are invalid and the other fields are undefined
  int total_tiles;
  int total_rows;
  int total_pitch;  // the sum of all groups' pitches of 2D columnwise scales
  // The remaining fields are defined only if index < total_tiles.
  int index;
  int group;
  int index_in_group;
  int group_tile_count;
  int pitch_before;  // that sum over the earlier groups
  int batch;         // with input_row, the tile's start in the unquantized tensor
  int input_row;
  int row_count;  // real rows; the others are padding
};

__device__ inline Tile find_uniform_tile(const Groups& groups, int tile_index) {
  const int group_tile_count = groups.count_tiles(groups.uniform_size);
  const int group = tile_index / max(group_tile_count, 1);
  const int index_in_group = tile_index - group * group_tile_count;
  return {.is_valid = 1,
          .total_tiles = groups.count * group_tile_count,
          .total_rows = groups.count * groups.uniform_size,
          .total_pitch = static_cast<int>(groups.count * groups.get_scale_pitch(group_tile_count)),
          .index = tile_index,
          .group = group,
          .index_in_group = index_in_group,
          .group_tile_count = group_tile_count,
          .pitch_before = static_cast<int>(group * groups.get_scale_pitch(group_tile_count)),
          .batch = group,
          .input_row = index_in_group * groups.tile_height(),
          .row_count = min(groups.tile_height(), groups.uniform_size - index_in_group * groups.tile_height())};
}

constexpr int kChunksInFlight = 8;

template <class Size>
__device__ inline void load_typed_chunks(const Groups& groups, int first_group, i64 (&sizes)[kChunksInFlight]) {
  Size values[kChunksInFlight];
#pragma unroll
  for (int chunk = 0; chunk < kChunksInFlight; ++chunk) {
    const int group = first_group + 32 * chunk + get_lane_index();
    values[chunk] = group < groups.count ? static_cast<const Size*>(groups.sizes)[group] : 0;
  }
#pragma unroll
  for (int chunk = 0; chunk < kChunksInFlight; ++chunk) sizes[chunk] = values[chunk];
}

// Loads this lane's size in each chunk from `first_group` on. A branch on the type per load would serialize them.
__device__ inline void load_chunks(const Groups& groups, int first_group, i64 (&sizes)[kChunksInFlight]) {
  if (groups.size_bytes == 8)
    load_typed_chunks<i64>(groups, first_group, sizes);
  else
    load_typed_chunks<int>(groups, first_group, sizes);
}

// Sums over the chunks scanned so far: `tiles` over all lanes, and the others over this lane's groups.
struct ChunkSums {
  u32 tiles;
  u32 lane_rows;
  u32 lane_pitch;
};

// Called by a whole warp. Every lane gets the result.
__device__ inline Tile find_tile(const Groups& groups, int tile_index) {
  if (!groups.sizes) return find_uniform_tile(groups, tile_index);

  bool is_invalid = false;
  ChunkSums sums = {};
  // The last chunk that starts at or before the tile: this lane's size in it, its first group, and the sums before it.
  u32 lane_size = 0;
  u32 first_group = 0;
  ChunkSums before = {};
#pragma unroll 1
  for (int first = 0; first < groups.count; first += 32 * kChunksInFlight) {
    i64 sizes[kChunksInFlight];
    load_chunks(groups, first, sizes);
#pragma unroll
    for (int chunk = 0; chunk < kChunksInFlight; ++chunk) {
      if (first + 32 * chunk >= groups.count) break;
      const u32 size = static_cast<u32>(sizes[chunk]);
      if (sums.tiles <= tile_index) {
        lane_size = size;
        first_group = first + 32 * chunk;
        before = sums;
      }
      sums.lane_rows += size;
      sums.lane_pitch += groups.get_scale_pitch(groups.count_tiles(size));
      sums.tiles += warp_sum(groups.count_tiles(size));
      // While both conditions are false, no 32-bit sum here can overflow.
      is_invalid |= static_cast<u64>(sizes[chunk]) > groups.input_row_count || sums.tiles > groups.tile_capacity;
    }
  }

  const u32 lane_tile_count = groups.count_tiles(lane_size);
  const u32 lane_end_tile = before.tiles + warp_inclusive_sum(lane_tile_count);
  const bool is_before = lane_end_tile <= tile_index;
  const int group_lane = __popc(__ballot_sync(kFullMask, is_before));
  const int group_size = __shfl_sync(kFullMask, lane_size, group_lane);
  const int index_in_group = tile_index - __shfl_sync(kFullMask, lane_end_tile - lane_tile_count, group_lane);
  const int row_in_group = index_in_group * groups.tile_height();
  const int packed_row = warp_sum(before.lane_rows + (is_before ? lane_size : 0)) + row_in_group;
  const int total_rows = warp_sum(sums.lane_rows);
  const u32 lane_pitch_before = before.lane_pitch + (is_before ? groups.get_scale_pitch(lane_tile_count) : 0);
  return {.is_valid = !__any_sync(kFullMask, is_invalid) && total_rows <= groups.input_row_count,
          .total_tiles = static_cast<int>(sums.tiles),
          .total_rows = total_rows,
          .total_pitch = static_cast<int>(warp_sum(sums.lane_pitch)),
          .index = tile_index,
          .group = static_cast<int>(first_group + group_lane),
          .index_in_group = index_in_group,
          .group_tile_count = static_cast<int>(groups.count_tiles(group_size)),
          .pitch_before = static_cast<int>(warp_sum(lane_pitch_before)),
          .batch = 0,
          .input_row = groups.input_is_padded ? tile_index * groups.tile_height() : packed_row,
          .row_count = min(groups.tile_height(), group_size - row_in_group)};
}

// Saturates, so that an invalid size is still invalid for the next op that reads it.
__device__ inline int to_stored_size(i64 size) { return static_cast<int>(max(-0x7FFFFFFFll, min(size, 0x7FFFFFFFll))); }

// The tiles of the groups before `end_group`, which is a multiple of 32. Called by a whole warp.
__device__ inline u32 count_earlier_tiles(const Groups& groups, int end_group) {
  if (!groups.sizes) return end_group * groups.count_tiles(groups.uniform_size);
  u32 lane_tile_count = 0;
#pragma unroll 1
  for (int first = 0; first < end_group; first += 32 * kChunksInFlight) {
    i64 sizes[kChunksInFlight];
    load_chunks(groups, first, sizes);
#pragma unroll
    for (int chunk = 0; chunk < kChunksInFlight; ++chunk)
      lane_tile_count += first + 32 * chunk < end_group ? groups.count_tiles(sizes[chunk]) : 0;
  }
  return warp_sum(lane_tile_count);
}

// One warp writes the sizes and first padded rows of the 32 groups from `first_group` on.
__device__ inline void store_group_chunk(const Groups& groups, int first_group, int* sizes, int* starts) {
  const int group = first_group + get_lane_index();
  const i64 size = groups.load_size(group);
  const u32 earlier_tiles = count_earlier_tiles(groups, first_group);
  const u32 tile_count = groups.count_tiles(size);
  const u32 first_tile = earlier_tiles + warp_inclusive_sum(tile_count) - tile_count;
  if (group < groups.count) {
    sizes[group] = to_stored_size(size);
    starts[group] = first_tile * groups.tile_height();
  }
}

// One thread reports the first negative size, or else the row count that the sizes require.
__device__ inline void report_invalid_sizes(const Groups& groups) {
  i64 row_count = 0;
#pragma unroll 1
  for (int group = 0; group < groups.count; ++group) {
    const i64 size = min(groups.load_size(group), kMaxFaultValue);
    if (size < 0) return report_fault(groups.status, groups.invalid_sizes_fault, size);
    const i64 padded_size = (size + groups.tile_height() - 1) & -groups.tile_height();
    row_count = min(row_count + (groups.input_is_padded ? padded_size : size), kMaxFaultValue);
  }
  report_fault(groups.status, groups.invalid_sizes_fault, row_count);
}
