// What the two kinds of consumer in group_gemm.cu share: a stage's products, and the staging of results.
//
// A fragment is wgmma's accumulators. In a direct fragment, wgmma's rows are the output's. In a transposed one, they
// are its columns. common/wgmma.cuh has each lane's elements.
#pragma once
#include "gemm/gemm_parameters.cuh"
#include "gemm/gemm_tile.cuh"

// The first of the lane's two rows in a wgmma. The other is 8 further.
__device__ inline int get_fragment_row(u32 warp, u32 lane) { return warp % 4 * 16 + lane / 4; }

// The first of the lane's two adjacent columns in each 8 of a wgmma.
__device__ inline int get_fragment_column(u32 lane) { return lane % 4 * 2; }

// The operands of one warpgroup's wgmma in the current stage.
class StageOperands {
 public:
  __device__ explicit StageOperands(int warpgroup)
      : rows_(get_shared().codes[0].rows, kTile),
        columns_(get_shared().codes[0].columns + warpgroup * kWarpgroupColumns * kTile, kTile) {}

  // Starts the products of 128 of K, from these rows of the two operands on. kIsTransposed selects the fragment.
  template <bool kIsTransposed, int kCount>
  __device__ void start_products(float (&products)[kCount], int stage, int first_row, int first_column) const {
    const u32 stage_offset = stage * (sizeof(StageCodes) / 16);
    const auto multiply = [&](int k) {
      const u64 rows = rows_.advance(stage_offset).encode(first_row * kTile + k);
      const u64 columns = columns_.advance(stage_offset).encode(first_column * kTile + k);
      if constexpr (kIsTransposed)
        k ? wgmma_fp8<COLUMN_FP8, ROW_FP8, true>(products, columns, rows)
          : wgmma_fp8<COLUMN_FP8, ROW_FP8, false>(products, columns, rows);
      else
        k ? wgmma_fp8<ROW_FP8, COLUMN_FP8, true>(products, rows, columns)
          : wgmma_fp8<ROW_FP8, COLUMN_FP8, false>(products, rows, columns);
    };
#pragma unroll
    for (int k = 0; k < kTile; k += kWgmmaFp8K) multiply(k);
  }

 private:
  const MatrixDescriptor rows_;
  const MatrixDescriptor columns_;
};

// Without the barrier, the assembler moves later shared loads and their uses between the wgmma instructions.
__device__ inline void commit_products() {
  wgmma_commit();
  __syncwarp();
}

// The scales of a transposed fragment's output rows, times `factor`.
template <int kCount>
__device__ inline void load_row_scales(float (&lane_scales)[kCount], const float* scales, float factor) {
  const int lane = read_lane_index();
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 pair = *reinterpret_cast<const float2*>(scales + 4 * i + get_fragment_column(lane));
    lane_scales[i] = pair.x * factor;
    lane_scales[i + 1] = pair.y * factor;
  }
}

// The index in load_row_scales' result for element i of the fragment.
__device__ constexpr int get_row_scale_index(int i) { return i / 4 * 2 + i % 2; }

// The bias of a column of the tile. There must be a bias.
__device__ inline float load_bias(const GemmParameters& parameters, const OutputTile& tile, int column) {
  const int output_column = min(tile.first_column + column, parameters.column_count - 1);
  return parameters.bias.to_float(parameters.bias.load_bits(tile.group * parameters.bias_stride + output_column));
}

template <int kCount>
__device__ inline void set_transposed_bias(float (&fragment)[kCount], const GemmParameters& parameters,
                                           const OutputTile& tile, int first_column, int warp) {
  const int column = first_column + get_fragment_row(warp, read_lane_index());
  const float bias[2] = {load_bias(parameters, tile, column), load_bias(parameters, tile, column + 8)};
#pragma unroll
  for (int i = 0; i < kCount; ++i) fragment[i] = bias[i / 2 % 2];
}

// Rounds wgmma's first kWidth columns of a fragment to T, and writes them at this row and column of the staging buffer.
template <class T, bool kIsTransposed, int kWidth>
__device__ inline void stage_fragment(const float* fragment, int first_row, int first_column, u32 warp) {
  const u32 lane = read_lane_index();
  if constexpr (kIsSame<T, F32>) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const int m = get_fragment_row(warp, lane) + i / 2 % 2 * 8;
      const int n = i / 4 * 8 + get_fragment_column(lane) + i % 2;
      const u32 column = first_column + (kIsTransposed ? m : n);
      *reinterpret_cast<float*>(get_staged_element<4>(first_row + (kIsTransposed ? n : m), column)) = fragment[i];
    }
  } else {
#pragma unroll
    for (int first_n = 0; first_n < kWidth; first_n += 16) {
      u32 matrices[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        T::set_pair(matrices, i, fragment[first_n / 2 + 2 * i], fragment[first_n / 2 + 2 * i + 1]);
      // The corner of the 8 x 8 matrix of which this lane addresses a row.
      const u32 m = warp % 4 * 16 + (lane & 8);
      const u32 n = first_n + (lane & 16) / 2;
      const u32 row = first_row + (kIsTransposed ? n : m) + (lane & 7);
      const u32 column = first_column + (kIsTransposed ? m : n);
      store_matrices<kIsTransposed>(get_staged_element<2>(row, column), matrices);
    }
  }
}

// Passes a tile's results to the store warps, as many rows at a time as the staging buffer holds.
template <class T, class Consumer>
__device__ inline void stage_results(const Consumer& consumer, u32 tile_count, int row_count) {
  constexpr int kElementBytes = sizeof(typename T::Bits);
  constexpr int kRows = kStagedRows<kElementBytes>;
#pragma unroll
  for (int first_row = 0; first_row < TILE_ROWS; first_row += kRows) {
    const PipelineState state = get_staging_state<kElementBytes>(tile_count, first_row);
    get_shared().staging.wait_empty(state);
    consumer.template stage_rows<T, kRows>(first_row, row_count);
    fence_async_proxy();
    get_shared().staging.commit_stage(state);
  }
}

// Consumer holds the accumulators of one tile.
template <class Consumer>
__device__ inline void run_consumer(const GemmParameters& parameters, u32 warp) {
  PipelineState load_state = {STAGES};
  for_each_queued_tile([&](const OutputTile& tile, u32 tile_count) {
    Consumer consumer = {.warp = warp};
    if (MODE == kProduct && parameters.bias.data) consumer.set_bias(parameters, tile);
    const int row_count = make_warp_uniform(tile.row_count);
    consumer.multiply(load_state, row_count, make_warp_uniform(tile.k_step_count));
    if (kIsActivated || parameters.out.type == kFloatTypeBf16)
      stage_results<Bf16>(consumer, tile_count, row_count);
    else if (parameters.out.type == kFloatTypeF16)
      stage_results<F16>(consumer, tile_count, row_count);
    else
      stage_results<F32>(consumer, tile_count, row_count);
  });
}
