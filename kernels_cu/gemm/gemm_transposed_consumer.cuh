// The consumer with the output's rows on wgmma's N axis, where a tile can be as short as 16 rows. A warpgroup has
// SLICES transposed fragments of 64 columns. Every warp loads the scales of all rows, so shared memory limits tall
// tiles.
#pragma once
#include "gemm/gemm_consumer.cuh"

struct TransposedConsumer {
  // wgmma's N is part of the instruction, so each multiple of this height has its own main loop.
  static constexpr int kHeightStep = kIsWeightGradient ? 64 : 16;

  u32 warp;
  float accumulators[SLICES][TILE_ROWS / 2];

  __device__ u32 get_first_column(int slice) const { return warp / 4 * kWarpgroupColumns + slice * kWgmmaM; }

  __device__ void set_bias(const GemmParameters& parameters, const OutputTile& tile) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
      set_transposed_bias(accumulators[slice], parameters, tile, get_first_column(slice), warp);
  }

  template <int kRows = TILE_ROWS>
  __device__ void multiply(PipelineState& state, int row_count, int k_step_count) {
    if constexpr (kRows == TILE_ROWS) {
      // Otherwise the compiler initializes them again on each path.
#pragma unroll
      for (auto& fragment : accumulators) fence_registers(fragment);
    }
    if constexpr (kRows > kHeightStep) {
      if (row_count <= kRows - kHeightStep) return multiply<kRows - kHeightStep>(state, row_count, k_step_count);
    }
    run_mainloop<kRows>(state, k_step_count);
  }

  template <int kRows>
  __device__ void run_mainloop(PipelineState& state, int k_step_count) {
    SharedStorage& shared = get_shared();
    const StageOperands operands(warp / 4);
    bool is_full = false;
#pragma unroll 1
    for (int k_step = 0; k_step < k_step_count; ++k_step) {
      if (!is_full) shared.loads.wait_full(state);
      const int stage = state.stage;
      const StageScales& scales = shared.scales[stage];
      float row_scales[kRows / 4];
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        float products[kRows / 2];
        wgmma_fence();
        operands.start_products<true>(products, stage, 0, slice * kWgmmaM);
        commit_products();

        float column_scales[2] = {1.0f, 1.0f};
        if constexpr (kIsWeightGradient) {
          const int column = get_first_column(slice) + get_fragment_row(warp, read_lane_index());
          column_scales[0] = scales.columns[column];
          column_scales[1] = scales.columns[column + 8];
        }
        if (slice == 0) {
          const float block_scale = kIsWeightGradient ? 1.0f : scales.columns[get_first_column(0) / kTile];
          load_row_scales(row_scales, scales.rows, block_scale);
          fence_registers(row_scales);
        }
        const bool is_last = slice == SLICES - 1;
        if (is_last) {
          state.advance();
          is_full = shared.loads.is_full(state);
        }

        wgmma_wait<0>();
        fence_registers(products);
        if (is_last) release_loads(stage);
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) {
          const float product = products[i] * column_scales[i / 2 % 2];
          accumulators[slice][i] = fmaf(product, row_scales[get_row_scale_index(i)], accumulators[slice][i]);
        }
        fence_registers(accumulators[slice]);
      }
    }
  }

  template <class T, int kRows>
  __device__ void stage_rows(int first_row, int) const {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
      stage_fragment<T, true, kRows>(accumulators[slice] + first_row / 2, 0, get_first_column(slice), warp);
  }
};
