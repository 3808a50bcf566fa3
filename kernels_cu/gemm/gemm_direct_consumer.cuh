// The consumer with the output's rows on wgmma's M axis, where a lane needs only two scales per wgmma. A warpgroup has
// 128 columns, in one or two direct fragments of 64 rows. It can add kExtraRows more as two transposed fragments, which
// costs a group whose size just exceeds a multiple of the tile far less than another pass over its weights.
#pragma once
#include "gemm/gemm_consumer.cuh"

template <int kSlices>
struct DirectConsumer {
  static_assert(kSlices * kWgmmaM == kDirectRows);

  u32 warp;
  float accumulators[kSlices][kTile / 2];
  float extra_accumulators[kSlices][kExtraRows / 2];

  __device__ int get_first_column() const { return warp / 4 * kTile; }

  __device__ void set_bias(const GemmParameters& parameters, const OutputTile& tile) {
    const int lane_column = get_first_column() + get_fragment_column(read_lane_index());
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i)
        accumulators[slice][i] =
            slice || i % 4 > 1 ? accumulators[0][i & ~2] : load_bias(parameters, tile, lane_column + i / 4 * 8 + i % 2);
      set_transposed_bias(extra_accumulators[slice], parameters, tile, get_first_column() + slice * kWgmmaM, warp);
    }
  }

  __device__ void multiply(PipelineState& state, int row_count, int k_step_count) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      // Otherwise the compiler initializes them again on each path.
      fence_registers(accumulators[slice]);
      fence_registers(extra_accumulators[slice]);
    }
    if (row_count > kDirectRows)
      run_mainloop<kSlices, true>(state, k_step_count);
    else if (row_count > kWgmmaM)
      run_mainloop<kSlices, false>(state, k_step_count);
    else
      run_mainloop<1, false>(state, k_step_count);
  }

  // While one warpgroup scales a slice's products, the other's wgmma has the tensor cores.
  template <int kSliceCount, bool kHasExtraRows>
  __device__ void run_mainloop(PipelineState& state, int k_step_count) {
    SharedStorage& shared = get_shared();
    const StageOperands operands(warp / 4);
    bool is_full = false;
#pragma unroll 1
    for (int k_step = 0; k_step < k_step_count; ++k_step) {
      if (!is_full) shared.loads.wait_full(state);
      const int stage = state.stage;
      const StageScales& scales = shared.scales[stage];
      float row_scales[2 * kSliceCount];
      float extra_scales[kExtraRows / 4];
#pragma unroll
      for (int slice = 0; slice < kSliceCount; ++slice) {
        float products[kTile / 2];
        float extra_products[kExtraRows / 2];
        wgmma_fence();
        operands.start_products<false>(products, stage, slice * kWgmmaM, 0);
        if constexpr (kHasExtraRows) {
          wgmma_commit();
          operands.start_products<true>(extra_products, stage, kDirectRows, slice * kWgmmaM);
        }
        commit_products();

        if (slice == 0) {
          const float block_scale = scales.columns[warp / 4];
          const float* const lane_scales = scales.rows + get_fragment_row(warp, read_lane_index());
#pragma unroll
          for (int i = 0; i < 2 * kSliceCount; ++i)
            row_scales[i] = lane_scales[i / 2 * kWgmmaM + i % 2 * 8] * block_scale;
          if (kHasExtraRows) load_row_scales(extra_scales, scales.rows + kSlices * kWgmmaM, block_scale);
          fence_registers(row_scales);
        }
        const bool is_last = slice == kSliceCount - 1;
        if (is_last) {
          state.advance();
          is_full = shared.loads.is_full(state);
        }

        wgmma_wait<kHasExtraRows ? 1 : 0>();
        fence_registers(products);
        if (is_last && !kHasExtraRows) release_loads(stage);
        // In this order, consecutive instructions share a scale, which spares its register reads.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
          for (int j = 0; j < kTile / 4; ++j) {
            const int i = j / 2 * 4 + 2 * half + j % 2;
            accumulators[slice][i] = fmaf(products[i], row_scales[2 * slice + half], accumulators[slice][i]);
          }
        }
        fence_registers(accumulators[slice]);
        if constexpr (kHasExtraRows) {
          wgmma_wait<0>();
          fence_registers(extra_products);
          if (is_last) release_loads(stage);
#pragma unroll
          for (int i = 0; i < kExtraRows / 2; ++i)
            extra_accumulators[slice][i] =
                fmaf(extra_products[i], extra_scales[get_row_scale_index(i)], extra_accumulators[slice][i]);
          fence_registers(extra_accumulators[slice]);
        }
      }
    }
  }

  template <class T, int kRows>
  __device__ void stage_rows(int first_row, int row_count) const {
    const auto is_staged = [&](int row) { return first_row <= row && row < first_row + kRows && row < row_count; };
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (is_staged(slice * kWgmmaM))
        stage_fragment<T, false, kTile>(accumulators[slice], slice * kWgmmaM - first_row, get_first_column(), warp);
    }
    if (!is_staged(kDirectRows)) return;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      stage_fragment<T, true, kExtraRows>(extra_accumulators[slice], kDirectRows - first_row,
                                          get_first_column() + slice * kWgmmaM, warp);
  }
};
