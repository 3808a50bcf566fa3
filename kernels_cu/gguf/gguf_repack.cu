// Repacks GGUF blocks into the layout of gguf_packed.cuh. A warp writes one chunk. Padding rows and columns are zeros.
// The blocks may be those of several matrices of one shape, which are packed one after another.
//
// Variant: FORMAT, THREADS.
#include "gguf/gguf_packed.cuh"

static_assert(THREADS % 32 == 0, "THREADS must be a multiple of the warp size");

struct GgufRepackParameters {
  const FORMAT* blocks;
  int row_count;  // of one matrix
  int column_count;
  int row_tiles_per_matrix;
  int chunks_per_row_tile;
  i64 chunk_count;
  u8* packed;
  int* exceeds_fp16;  // null, or starts as 0 and becomes 1 if fp16 cannot hold the weights
};

// Adds the lane's codes and scales of one row. `first_column` is the chunk's.
template <class Format>
__device__ inline void read_row(WeightFragment<Format>& fragment, int row, const Format* row_blocks, u32 first_column,
                                u32 column_count) {
  constexpr int kPairsPerGroup = WeightFragment<Format>::kPairsPerGroup;
  const auto get_code = [&](u32 column) {
    return row_blocks[column / Format::kBlockColumns].get_code(column % Format::kBlockColumns);
  };
#pragma unroll
  for (int pair = row; pair < kPairsPerLane; pair += 2) {
    const u32 column = first_column + pair / 2 * 8 + get_lane_index() % 4 * 2;
    if (column >= column_count) continue;
    fragment.codes.set_pair(pair, get_code(column), get_code(column + 1));
    const Format& block = row_blocks[column / Format::kBlockColumns];
    if constexpr (Format::kGroupBytes > 0) {
      const int group_in_block = column % Format::kBlockColumns / Format::kGroupColumns;
      if (pair % kPairsPerGroup == row)
        fragment.group_bits.set(2 * (pair / kPairsPerGroup) + row, block.get_group_bits(group_in_block));
    }
    if constexpr (Format::kHeaderBytes > 0) {
      if (pair == row) fragment.header_bits.set(row, block.get_header_bits());
    }
  }
}

// Whether rounding to fp16 costs more than its unit roundoff, relative to a row's largest weight in the fragment.
// That is so after an overflow, and where all of these weights are subnormal.
template <class Format>
__device__ inline bool exceeds_fp16(const WeightFragment<Format>& fragment) {
  using Fragment = WeightFragment<Format>;
  constexpr float kMaxRelativeError = 0x1.4p-11f;
  u32 rounded[kPairsPerLane];
#pragma unroll
  for (int group = 0; group < Fragment::kGroupCount; ++group)
    fragment.template round_group<F16>(group, rounded + group * Fragment::kPairsPerGroup);

  float max_magnitudes[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kPairsPerLane; ++i)
    max_magnitudes[i / 2 % 2] = fmaxf(max_magnitudes[i / 2 % 2], fabsf(fragment.get_weight(i / 2, i % 2)));
  bool is_accurate = true;
#pragma unroll
  for (int i = 0; i < 2 * kPairsPerLane; ++i) {
    const float error = fabsf(F16::get(rounded, i) - fragment.get_weight(i / 2, i % 2));
    is_accurate &= error <= kMaxRelativeError * max_magnitudes[i / 2 % 2];
  }
  return !is_accurate;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gguf_repack(const __grid_constant__ GgufRepackParameters parameters) {
  using Fragment = WeightFragment<FORMAT>;
  wait_grid_dependency();
  const i64 chunk = static_cast<i64>(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  if (chunk >= parameters.chunk_count) return;
  const int lane = get_lane_index();
  const i64 row_tile = chunk / parameters.chunks_per_row_tile;
  const i64 matrix = row_tile / parameters.row_tiles_per_matrix;
  const int first_row = row_tile % parameters.row_tiles_per_matrix * kRowTileRows + lane / 4 * 2;
  const int first_column = chunk % parameters.chunks_per_row_tile * kChunkColumns;
  const int blocks_per_row = parameters.column_count / FORMAT::kBlockColumns;

  Fragment fragment = {};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (first_row + row >= parameters.row_count) continue;
    const FORMAT* const row_blocks =
        parameters.blocks + (matrix * parameters.row_count + first_row + row) * blocks_per_row;
    read_row(fragment, row, row_blocks, first_column, parameters.column_count);
  }
  const bool stores_header = chunk % Fragment::kChunksPerRecord == 0;
  u8* const header = stores_header ? parameters.packed + Fragment::get_header_offset(chunk) : nullptr;
  fragment.store(parameters.packed + Fragment::get_chunk_offset(chunk), header, lane);
  if (parameters.exceeds_fp16 && exceeds_fp16(fragment)) *parameters.exceeds_fp16 = 1;
}
