// The store warps of group_gemm.cu. They write staged results to global memory while the next tile is multiplied.
#pragma once
#include "common/fp8_encoder.cuh"
#include "gemm/gemm_parameters.cuh"
#include "gemm/gemm_tile.cuh"

constexpr int kStoreThreads = 32 * kStoreWarps;

// Of the tile's first row, at column 0.
__device__ inline i64 get_output_offset(const GemmOutput& out, const OutputTile& tile) {
  if (kIsWeightGradient) return tile.group * out.group_stride + tile.first_row * out.row_stride;
  return (tile.group_start + tile.first_row) * out.row_stride;
}

// Each of these writes `row_count` rows of `column_count` staged elements to `target`. Bits has an element's size.

// TMA copies each row. A loop of ordinary stores would take longer than a short tile's main loop.
template <class Bits>
__device__ inline void store_rows_by_tma(Bits* target, i64 row_stride, int row_count, int column_count,
                                         int store_warp) {
  if (!elect_lane()) return;
  target += store_warp * row_stride;
#pragma unroll 4
  for (int row = store_warp; row < row_count; row += kStoreWarps) {
    bulk_store(target, get_staged_element<sizeof(Bits)>(row, 0), column_count * sizeof(Bits));
    target += kStoreWarps * row_stride;
  }
  tma_store_commit();
  tma_store_wait();
}

template <class Bits, bool kAccumulates>
__device__ inline void store_elements(Bits* target, i64 row_stride, int row_count, int column_count, int store_warp) {
#pragma unroll 1
  for (int row = store_warp; row < row_count; row += kStoreWarps) {
    Bits* const target_row = target + row * row_stride;
    const Bits* const source_row = reinterpret_cast<const Bits*>(get_staged_element<sizeof(Bits)>(row, 0));
#pragma unroll 4
    for (int column = read_lane_index(); column < column_count; column += 32)
      target_row[column] = kAccumulates ? F32::add(target_row[column], source_row[column]) : source_row[column];
  }
}

// A thread adds the same vector of every row.
__device__ inline void accumulate_vectors(u32* target, i64 row_stride, int row_count, int column_count,
                                          int store_warp) {
  constexpr int kRowsInFlight = 4;
  static_assert(!kIsWeightGradient || 4 * kStoreThreads == kTileColumns);
  const int column = 4 * (32 * store_warp + read_lane_index());
  if (column >= column_count) return;
  target += column;
  // The rows of a weight gradient are a multiple of 16.
#pragma unroll 1
  for (int row = 0; row < row_count; row += kRowsInFlight) {
    Words<4> sums[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) sums[i] = load_words<true, 4>(target + i * row_stride);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const Words<4> addends = load_words<true, 4>(get_staged_element<4>(row + i, column));
#pragma unroll
      for (int w = 0; w < 4; ++w) sums[i].word[w] = F32::add(sums[i].word[w], addends.word[w]);
      store_words<true>(target, sums[i]);
      target += row_stride;
    }
  }
}

template <class Bits, bool kAccumulates>
__device__ inline void store_tile(const GemmParameters& parameters, const OutputTile& tile, u32 tile_count,
                                  int store_warp) {
  constexpr int kRowsPerPass = kStagedRows<sizeof(Bits)>;
  const i64 row_stride = parameters.out.row_stride;
  const int tile_row_count = make_warp_uniform(tile.row_count);
  const int column_count = make_warp_uniform(min(parameters.column_count - tile.first_column, kTileColumns));
  const bool has_whole_vectors = parameters.out.is_aligned && column_count * sizeof(Bits) % 16 == 0;
  Bits* target = static_cast<Bits*>(parameters.out.data) + get_output_offset(parameters.out, tile) + tile.first_column;
  // The main loop has just started, which leaves time to fetch the addends.
  if (kAccumulates && has_whole_vectors && elect_lane()) {
#pragma unroll 1
    for (int row = store_warp; row < tile_row_count; row += kStoreWarps)
      prefetch_to_l2(target + row * row_stride, column_count * sizeof(Bits));
  }

#pragma unroll 1
  for (int first_row = 0; first_row < TILE_ROWS; first_row += kRowsPerPass) {
    const int row_count = min(tile_row_count - first_row, kRowsPerPass);  // may be negative
    get_shared().staging.wait_full(get_staging_state<sizeof(Bits)>(tile_count, first_row));
    __syncwarp();
    if (!has_whole_vectors)
      store_elements<Bits, kAccumulates>(target, row_stride, row_count, column_count, store_warp);
    else if constexpr (kAccumulates)
      accumulate_vectors(target, row_stride, row_count, column_count, store_warp);
    else
      store_rows_by_tma(target, row_stride, row_count, column_count, store_warp);
    get_shared().staging.release_stage_per_thread(0);
    target += kRowsPerPass * row_stride;
  }
}

// The tile is a block of gate and then one of up. Eight lanes take a row, and each has 8 columns of each half of both
// blocks. The values are those of group_quantize's activation on the bf16 results.
template <bool kIsPlain>
__device__ inline void store_activation(const GemmParameters& parameters, const OutputTile& tile, int row_count,
                                        int store_warp) {
  constexpr int kLanesPerRow = 8;
  constexpr int kRowsPerWarp = 32 / kLanesPerRow;
  const ActivationOutput& activation = parameters.activation;
  const BlockEncoder<F32, E4m3> encoder = {};
  const u32 width = static_cast<u32>(parameters.column_count) / 2;
  const u32 lane = read_lane_index();
  const u32 column = lane % kLanesPerRow * 8;
  const u64 first_row = tile.group_start + tile.first_row;
  const u64 scale_row = static_cast<u32>(tile.first_column) / kTile;
  u8* const codes = activation.codes + first_row * width + tile.first_column + column;
  float* const scales = activation.scales + scale_row * parameters.groups.row_capacity() + first_row;
#pragma unroll 1
  for (int warp_row = store_warp * kRowsPerWarp; warp_row < row_count; warp_row += kStoreWarps * kRowsPerWarp) {
    const u32 row = warp_row + lane / kLanesPerRow;
    Vector<F32, 16> values;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Words<4> gate = load_words<true, 4>(get_staged_element<2>(row, column + half * kTile / 2));
      const Words<4> up = load_words<true, 4>(get_staged_element<2>(row, column + half * kTile / 2 + kTile));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float value = activation.function.compute<kIsPlain>(Bf16::get(gate.word, i), Bf16::get(up.word, i));
        values.words()[8 * half + i] = __float_as_uint(value);
      }
    }
    const EncodedVector<16> encoded = encoder.encode_vector<kLanesPerRow>(values);
    if (row >= row_count) continue;
    const u32* const words = encoded.codes.word;
    u8* const row_codes = codes + static_cast<u64>(row) * width;
    store_words<true>(row_codes, Words<2>{words[0], words[1]});
    store_words<true>(row_codes + kTile / 2, Words<2>{words[2], words[3]});
    if (column == 0) scales[row] = encoded.scale_inv;
  }
}

// Starts copying the blocks of gate and up to the output.
__device__ inline void start_preactivation_store(const GemmParameters& parameters, const OutputTile& tile,
                                                 int row_count, int store_warp) {
  const GemmOutput& out = parameters.out;
  u16* target =
      static_cast<u16*>(out.data) + get_output_offset(out, tile) + store_warp * out.row_stride + tile.first_column;
#pragma unroll 2
  for (int row = store_warp; row < row_count; row += kStoreWarps) {
    bulk_store(target, get_staged_element<2>(row, 0), 2 * kTile);
    bulk_store(target + parameters.column_count / 2, get_staged_element<2>(row, kTile), 2 * kTile);
    target += kStoreWarps * out.row_stride;
  }
  tma_store_commit();
}

__device__ inline void store_activated_tile(const GemmParameters& parameters, const OutputTile& tile, u32 tile_count,
                                            int store_warp) {
  const int row_count = make_warp_uniform(tile.row_count);
  get_shared().staging.wait_full(get_staging_state<2>(tile_count, 0));
  __syncwarp();
  if (parameters.out.data && elect_lane()) start_preactivation_store(parameters, tile, row_count, store_warp);
  __syncwarp();
  if (parameters.activation.function.is_plain)
    store_activation<true>(parameters, tile, row_count, store_warp);
  else
    store_activation<false>(parameters, tile, row_count, store_warp);
  tma_store_wait();
  get_shared().staging.release_stage_per_thread(0);
}

__device__ inline void run_store_warp(const GemmParameters& parameters, int store_warp) {
  for_each_queued_tile([&](const OutputTile& tile, u32 tile_count) {
    if constexpr (kIsActivated) {
      store_activated_tile(parameters, tile, tile_count, store_warp);
    } else if (parameters.out.type != kFloatTypeF32) {
      store_tile<u16, false>(parameters, tile, tile_count, store_warp);
    } else if (kIsWeightGradient && parameters.out.accumulates) {
      store_tile<u32, true>(parameters, tile, tile_count, store_warp);
    } else {
      store_tile<u32, false>(parameters, tile, tile_count, store_warp);
    }
  });
}
