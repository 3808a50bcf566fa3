// The offsets of a tile's codes and scales. cudrv/ops/fp8/spec.py has the same arithmetic for whole groups.
#pragma once
#include "fp8/fp8_groups.cuh"

// The 1D rowwise scales of `row_count` rows from `first_row` on form a [column tile, row] matrix. Each group has such
// a matrix, except in DeepGEMM's layout, which has one for all rows.
__device__ inline i64 get_rowwise_scale_offset(int first_row, int row_count, int row, int column_tile,
                                               int column_count) {
  const i64 matrix_offset = static_cast<i64>(first_row) * count_column_tiles(column_count);
  return matrix_offset + static_cast<i64>(column_tile) * row_count + (row - first_row);
}

// Element offsets of the tile at (tile.index, column_tile) in each quantized buffer.
struct TileOffsets {
  const Groups& groups;
  const Tile& tile;
  int column_count;
  int column_tile;

  __device__ int column() const { return column_tile * kTile; }
  __device__ int row() const { return tile.index * groups.tile_height(); }
  __device__ int group_start() const { return (tile.index - tile.index_in_group) * groups.tile_height(); }
  __device__ int padded_group_size() const { return tile.group_tile_count * groups.tile_height(); }

  // The pitch is column_count.
  __device__ i64 rowwise_codes() const { return static_cast<i64>(row()) * column_count + column(); }
  // The pitch is padded_group_size().
  __device__ i64 columnwise_codes() const {
    return static_cast<i64>(group_start()) * column_count + static_cast<i64>(column()) * padded_group_size() +
           tile.index_in_group * kTile;
  }
  __device__ int rowwise_scale_pitch_1d() const {
    return groups.is_deepgemm ? groups.row_capacity() : padded_group_size();
  }
  __device__ i64 rowwise_scales_1d() const {
    const int first_row = groups.is_deepgemm ? 0 : group_start();
    return get_rowwise_scale_offset(first_row, rowwise_scale_pitch_1d(), row(), column_tile, column_count);
  }
  __device__ i64 columnwise_scales_1d() const { return static_cast<i64>(tile.index) * column_count + column(); }
  __device__ i64 rowwise_scale_2d() const {
    return static_cast<i64>(tile.index) * groups.get_scale_pitch(count_column_tiles(column_count)) + column_tile;
  }
  __device__ i64 columnwise_scale_2d() const {
    return static_cast<i64>(tile.pitch_before) * count_column_tiles(column_count) +
           static_cast<i64>(column_tile) * groups.get_scale_pitch(tile.group_tile_count) + tile.index_in_group;
  }
};

// The byte offset in a shared tile of transposed codes: 128 bytes per column, in swizzled 16-byte chunks. There is no
// bank conflict for 8 lanes on one column, or for 8 lanes that are 4 columns apart. The swizzle is constant within
// 4 aligned columns, and has a period of 32.
__device__ inline u32 get_transposed_offset(u32 column, u32 row) {
  return column * kTile + (row ^ (column / 4 % 8 * 16));
}
