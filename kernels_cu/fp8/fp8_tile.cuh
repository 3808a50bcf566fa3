// Quantizes a tile that a block holds in registers: kWarpRows rows per warp, and four columns per lane.
//   rowwise     the maximum is a warp reduction, and a row of codes is one word per lane.
//   columnwise  the maximum is reduced across warps in shared memory. A lane packs each of its columns directly into
//               transposed order, and a swizzled tile regroups those fragments into whole 128-byte lines.
//   dbias       a lane adds its rows in order, then the warps are added in order: one partial sum per tile.
// A warp whose rows are all padding skips the arithmetic and writes zeros.
#pragma once
#include "fp8/fp8_layout.cuh"
#include "fp8/fp8_output.cuh"

// The shared memory through which codes are stored.
struct CodeStaging {
  u8* transposed_tile;  // kTile * kTile bytes, for columnwise output
  // Only for rowwise output by TMA: the warp's kWarpRows * kTile bytes, and the codes' tensor map.
  u8* rowwise_box;
  const TensorMap* rowwise_map;
};

// Config has the types and constants that are read below, kIsAligned (vector access is allowed) and kStoresByTma.
template <class Config>
struct TileQuantizer {
  using Value = typename Config::Value;
  using Encoder = BlockEncoder<Value, typename Config::Fp8>;
  static constexpr int kWarps = Config::kWarps;
  static constexpr int kWarpRows = Config::kWarpRows;
  static constexpr bool kIs2d = Config::kIs2d;
  static constexpr bool kRowwise = Config::kRowwise;
  static constexpr bool kColumnwise = Config::kColumnwise;
  static constexpr bool kHasDbias = Config::kHasDbias;

  using Rows = Quad<Value>[kWarpRows];
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kQuadWords = sizeof(typename Value::Bits);
  static constexpr bool kHasColumnScales = kColumnwise && !kIs2d;
  static constexpr bool kWarpsCooperate = kColumnwise || kIs2d || kHasDbias;

  static_assert(kWarpRows == 4 || kWarpRows == 8 || kWarpRows == 16, "a column of a box is one vector of codes");
  static_assert(kWarps * kWarpRows == kTile || !kWarpsCooperate, "cooperating warps cover one tile");
  static_assert(kThreads >= 2 * kTile || !kHasDbias, "threads 128 to 255 reduce the column sums");

  static __device__ float compute_warp_amax(const Quad<Value>& quad, const Encoder& encoder) {
    const float lane_amax = encoder.template compute_amax<kQuadWords>(quad.word);
    return __uint_as_float(__reduce_max_sync(kFullMask, __float_as_uint(lane_amax)));
  }

  // Lane r gets the amax of the warp's row r.
  static __device__ float compute_row_amax(const Rows& rows, const Encoder& encoder) {
    float lane_amax = 0.0f;
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const float amax = compute_warp_amax(rows[r], encoder);
      if (get_lane_index() == r) lane_amax = amax;
    }
    return lane_amax;
  }

  // The largest magnitude of each column, with an arbitrary sign.
  static __device__ Quad<Value> compute_column_maxima(const Rows& rows) {
    Quad<Value> maxima = rows[0];
#pragma unroll
    for (int r = 1; r < kWarpRows; ++r) {
#pragma unroll
      for (int i = 0; i < kQuadWords; ++i) maxima.word[i] = Value::max_magnitude(maxima.word[i], rows[r].word[i]);
    }
    return maxima;
  }

  static __device__ float4 to_float4(const Quad<Value>& quad) {
    return {Value::get(quad.word, 0), Value::get(quad.word, 1), Value::get(quad.word, 2), Value::get(quad.word, 3)};
  }

  static __device__ float4 compute_column_sums(const Rows& rows) {
    float4 sum = {};
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const float4 row = to_float4(rows[r]);
      sum = {sum.x + row.x, sum.y + row.y, sum.z + row.z, sum.w + row.w};
    }
    return sum;
  }

  // Writes scale `index` of the `count` in a row of 2D scales. After the last one, it writes zeros up to the pitch.
  static __device__ void store_2d_scale(const Groups& groups, float* address, float scale, int index, int count) {
    *address = Encoder::invert_scale(scale);
    if (index == count - 1)
      for (int i = 1; index + i < groups.get_scale_pitch(count); ++i) address[i] = 0.0f;
  }

  // In 2D, `scale` is the tile's; in 1D, lane r holds that of row r. `first_row` is relative to the tile.
  static __device__ void store_rowwise(const Rows& rows, float scale, const TileOffsets& offsets, int first_row,
                                       u8* codes, const CodeStaging& code_staging) {
    const int lane = get_lane_index();
    codes += offsets.rowwise_codes() + static_cast<i64>(first_row) * offsets.column_count + 4 * lane;
    const auto store_row = [&](int r, Words<1> word) {
      if constexpr (Config::kStoresByTma)
        store_words<true>(code_staging.rowwise_box + r * kTile + 4 * lane, word);
      else if (offsets.column() + 4 * lane < offsets.column_count)
        store_words<Config::kIsAligned>(codes, word);
      codes += offsets.column_count;
    };
    if (first_row < offsets.tile.row_count) {
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        const float row_scale = kIs2d ? scale : __shfl_sync(kFullMask, scale, r);
        store_row(r, {Encoder::encode(to_float4(rows[r]), row_scale)});
      }
    } else {
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) store_row(r, {});
    }
    if constexpr (Config::kStoresByTma)
      warp_tma_store(*code_staging.rowwise_map, offsets.column(), offsets.row() + first_row, 0,
                     code_staging.rowwise_box);
  }

  static __device__ void store_columnwise(const Rows& rows, const float (&scales)[4], const TileOffsets& offsets,
                                          int warp, u8* codes, u8* transposed_tile) {
    u8* const lane_fragments = transposed_tile + get_transposed_offset(4 * get_lane_index(), warp * kWarpRows);
    if (warp * kWarpRows < offsets.tile.row_count) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const auto get_value = [&](int r) { return Value::get(rows[r].word, c); };
        Words<kWarpRows / 4> fragment;
#pragma unroll
        for (int r = 0; r < kWarpRows; r += 4)
          fragment.word[r / 4] =
              Encoder::encode({get_value(r), get_value(r + 1), get_value(r + 2), get_value(r + 3)}, scales[c]);
        store_words<true>(lane_fragments + c * kTile, fragment);
      }
    } else {
#pragma unroll
      for (int c = 0; c < 4; ++c) store_words<true>(lane_fragments + c * kTile, Words<kWarpRows / 4>{});
    }
    __syncthreads();

    // Eight threads copy a column, one 16-byte chunk each.
    constexpr int kColumnsPerPass = kThreads / 8;
    constexpr int kPassCount = kTile / kColumnsPerPass;
    const int chunk = threadIdx.x % 8;
    const int first_column = threadIdx.x / 8;
    const u8* const source = transposed_tile + get_transposed_offset(first_column, 16 * chunk);
    Words<4> chunks[kPassCount];
#pragma unroll
    for (int pass = 0; pass < kPassCount; ++pass)
      chunks[pass] = load_words<true, 4>(source + pass * kColumnsPerPass * kTile);
    const i64 pitch = offsets.padded_group_size();
    codes += offsets.columnwise_codes() + first_column * pitch + 16 * chunk;
#pragma unroll
    for (int pass = 0; pass < kPassCount; ++pass) {
      if (offsets.column() + first_column + pass * kColumnsPerPass < offsets.column_count)
        store_words<Config::kIsAligned>(codes, chunks[pass]);
      codes += kColumnsPerPass * pitch;
    }
  }

  // `tile_sums` receives the partial sums of dbias, as [row tile, column].
  // With 1D columnwise output, its own barriers order one call's use of the transposed tile before the next call's.
  static __device__ void quantize_tile(Rows& rows, const TileOffsets& offsets, int first_row, int warp,
                                       const Encoder& encoder, const Outputs& outputs, float* tile_sums,
                                       const CodeStaging& code_staging) {
    __shared__ __align__(16) float warp_maxima[kWarps][kHasColumnScales ? kTile : 1];
    __shared__ __align__(16) float warp_sums[kWarps][kHasDbias ? kTile : 1];
    __shared__ __align__(16) float column_scales[kTile];
    const int lane = get_lane_index();

    float amax = encoder.config.epsilon;
    float4 sums = {};
    float4 maxima = {};
    if (first_row < offsets.tile.row_count) {
      if constexpr (kHasDbias) sums = compute_column_sums(rows);
      if constexpr (kHasColumnScales) maxima = to_float4(compute_column_maxima(rows));
      if constexpr (kIs2d) amax = compute_warp_amax(compute_column_maxima(rows), encoder);
      if constexpr (kRowwise && !kIs2d) amax = compute_row_amax(rows, encoder);
#pragma unroll
      for (auto& row : rows) Encoder::template replace_infinities<kQuadWords>(row.word);
    }
    if constexpr (kHasDbias) reinterpret_cast<float4*>(warp_sums[warp])[lane] = sums;
    if constexpr (kHasColumnScales) reinterpret_cast<float4*>(warp_maxima[warp])[lane] = maxima;
    if (kIs2d && lane == 0) warp_maxima[warp][0] = amax;
    if constexpr (kWarpsCooperate) __syncthreads();

    // The first 128 threads reduce the column maxima while the next 128 reduce the column sums.
    const int column = threadIdx.x % kTile;
    const bool column_exists = offsets.column() + column < offsets.column_count;
    if (kHasColumnScales && threadIdx.x < kTile) {
      float column_amax = encoder.config.epsilon;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) column_amax = fmaxf(column_amax, fabsf(warp_maxima[w][column]));
      const float scale = encoder.compute_scale(column_amax);
      column_scales[column] = scale;
      if (column_exists)
        outputs.columnwise_scales[offsets.columnwise_scales_1d() + column] = Encoder::invert_scale(scale);
    } else if (kHasDbias && threadIdx.x / kTile == 1) {
      float sum = 0.0f;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += warp_sums[w][column];
      if (column_exists) tile_sums[offsets.columnwise_scales_1d() + column] = sum;
    }

    if constexpr (kIs2d) {
#pragma unroll
      for (int w = 0; w < kWarps; ++w) amax = fmaxf(amax, warp_maxima[w][0]);
    }
    const float scale = encoder.compute_scale(amax);
    if constexpr (kRowwise) store_rowwise(rows, scale, offsets, first_row, outputs.rowwise, code_staging);
    if constexpr (kIs2d) {
      if (kRowwise && threadIdx.x == 0)
        store_2d_scale(offsets.groups, outputs.rowwise_scales + offsets.rowwise_scale_2d(), scale, offsets.column_tile,
                       count_column_tiles(offsets.column_count));
      if (kColumnwise && threadIdx.x == 32)
        store_2d_scale(offsets.groups, outputs.columnwise_scales + offsets.columnwise_scale_2d(), scale,
                       offsets.tile.index_in_group, offsets.tile.group_tile_count);
    } else if (kRowwise && lane < kWarpRows) {
      outputs.rowwise_scales[offsets.rowwise_scales_1d() + first_row + lane] = Encoder::invert_scale(scale);
    }

    if constexpr (kColumnwise) {
      float4 scales = {scale, scale, scale, scale};
      if constexpr (kHasColumnScales) {
        __syncthreads();
        scales = reinterpret_cast<const float4*>(column_scales)[lane];
      }
      // An optimization barrier. Without it, the compiler keeps the rowwise pass's fp32 values live, and spills.
#pragma unroll
      for (auto& row : rows) {
#pragma unroll
        for (u32& word : row.word) asm volatile("" : "+r"(word));
      }
      store_columnwise(rows, {scales.x, scales.y, scales.z, scales.w}, offsets, warp, outputs.columnwise,
                       code_staging.transposed_tile);
    }
  }

  // Writes what follows the last group, or NaN everywhere if the sizes are invalid.
  static __device__ void finalize_outputs(const Outputs& outputs, const Groups& groups, const Tile& tile,
                                          int column_count) {
    const int used_row_count = tile.is_valid ? tile.total_tiles * groups.tile_height() : 0;
    if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0)
      outputs.group_starts[groups.count] = tile.is_valid ? used_row_count : -1;
    if (kRowwise && !kIs2d && outputs.row_groups)
      fill_range<kThreads>(outputs.row_groups, used_row_count, groups.row_capacity(), -1);
    if (!tile.is_valid) {
      invalidate_outputs<kThreads, kRowwise, kColumnwise>(outputs, groups, column_count);
    } else if (kIs2d && kColumnwise) {
      const i64 used_scale_count = static_cast<i64>(tile.total_pitch) * count_column_tiles(column_count);
      fill_range<kThreads>(outputs.columnwise_scales, used_scale_count, outputs.columnwise_scale_count, 0.0f);
    }
  }
};
