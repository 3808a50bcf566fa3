// The loads of group_gemm.cu. Each operand's codes and scales complete on the stage's full barrier.
#pragma once
#include "fp8/fp8_layout.cuh"
#include "gemm/gemm_group_maps.cuh"
#include "gemm/gemm_parameters.cuh"
#include "gemm/gemm_tile.cuh"

// One for each operand's bytes, and one for the 2D scales.
constexpr int kProducerArrivals = kIsWeightGradient ? 2 : 3;

// The operand whose rows become the output's rows. Its scales are always 1D.
class RowLoader {
 public:
  static constexpr bool kMulticasts = false;

  __device__ RowLoader(const GemmParameters& parameters, const OutputTile& tile)
      : map_(kIsWeightGradient ? get_group_maps(parameters.group_maps, tile.group).rows : parameters.row_map),
        first_row_(kIsWeightGradient ? tile.first_row : tile.group_start + tile.first_row),
        row_count_(tile.row_count) {
    const Groups& groups = parameters.groups;
    if constexpr (kIsWeightGradient) {
      scale_pitch_ = parameters.row_count;
      scales_ = parameters.row_scales + static_cast<i64>(tile.group_start / kTile) * scale_pitch_ + first_row_;
    } else {
      const int matrix_start = groups.is_deepgemm ? 0 : tile.group_start;
      scale_pitch_ =
          groups.is_deepgemm ? groups.row_capacity() : groups.count_tiles(tile.group_size) * groups.tile_height();
      scales_ = parameters.row_scales +
                get_rowwise_scale_offset(matrix_start, scale_pitch_, first_row_, 0, tile.k_step_count * kTile);
    }
  }

  __device__ void load_stage(const PipelineState& state, int k_step) const {
    SharedStorage& shared = get_shared();
    const int box_count = (row_count_ + kBoxRows - 1) / kBoxRows;
    // Whole vectors stay within the group's padding.
    const int scale_bytes = (row_count_ + 3) / 4 * 16;
    Mbarrier& barrier = shared.loads.expect_bytes(state, box_count * kBoxRows * kTile + scale_bytes);
#pragma unroll
    for (int first_row = 0; first_row < TILE_ROWS; first_row += kBoxRows) {
      // A last box that would not fit overlaps the one before it.
      const int row = min(first_row, TILE_ROWS - kBoxRows);
      if (first_row < row_count_)
        tma_load(shared.codes[state.stage].rows + row * kTile, map_, k_step * kTile, first_row_ + row, barrier);
    }
    if (row_count_ > 0)
      bulk_load(shared.scales[state.stage].rows, scales_ + static_cast<i64>(k_step) * scale_pitch_, scale_bytes,
                barrier);
  }

 private:
  const TensorMap& map_;
  const int first_row_;
  const int row_count_;
  const float* scales_;
  int scale_pitch_;
};

// The operand whose rows become the output's columns: weights with 2D scales, or for a weight gradient the activations.
class ColumnLoader {
 public:
  static constexpr bool kMulticasts = CLUSTER_SIZE > 1;

  __device__ ColumnLoader(const GemmParameters& parameters, const OutputTile& tile)
      : parameters_(parameters),
        map_(kIsWeightGradient ? get_group_maps(parameters.group_maps, tile.group).columns : parameters.column_map),
        matrix_(kIsWeightGradient ? 0 : tile.group),
        first_column_(tile.first_column),
        cache_policy_(make_cache_policy(parameters.evicts_weights && tile.is_only_row_tile)) {
    if constexpr (kIsWeightGradient) {
      scales_ = parameters.column_scales + static_cast<i64>(tile.group_start / kTile) * parameters.column_count;
    } else {
      const i64 scale_row = static_cast<i64>(tile.group) * count_column_tiles(parameters.column_count);
      scales_ = parameters.column_scales + scale_row * parameters.column_scale_pitch;
    }
  }

  __device__ void load_stage(const PipelineState& state, int k_step) const {
    SharedStorage& shared = get_shared();
    StageCodes& codes = shared.codes[state.stage];
    float* const stage_scales = shared.scales[state.stage].columns;
    const int column_count = parameters_.column_count;
    const int scale_bytes = kIsWeightGradient ? 4 * min(column_count - first_column_, kTileColumns) : 0;
    Mbarrier& barrier = shared.loads.expect_bytes(state, sizeof(codes.columns) + scale_bytes);
#pragma unroll
    for (int i = 0; i < kColumnBoxes / CLUSTER_SIZE; ++i) {
      const int box = i + blockIdx.x % CLUSTER_SIZE;
      tma_load_to_cluster<CLUSTER_SIZE>(codes.columns + box * kBoxColumns * kTile, map_, k_step * kTile,
                                        get_column(box), matrix_, barrier, cache_policy_);
    }

    if constexpr (kIsWeightGradient) {
      bulk_load(stage_scales, scales_ + static_cast<i64>(k_step) * column_count + first_column_, scale_bytes, barrier);
    } else {
#pragma unroll
      for (int box = 0; box < kColumnBoxes; ++box) {
        const u32 scale_row = static_cast<u32>(min(get_column(box), column_count - 1)) / kTile;
        copy_word_async(stage_scales + box, scales_ + (scale_row * parameters_.column_scale_pitch + k_step));
      }
      barrier.arrive_after_copies();
    }
  }

 private:
  __device__ int get_column(int box) const {
    return first_column_ + box * (kIsActivated ? parameters_.column_count / 2 : kBoxColumns);
  }

  const GemmParameters& parameters_;
  const TensorMap& map_;
  const int matrix_;
  const int first_column_;
  const u64 cache_policy_;
  const float* scales_;
};

// Fills the stages of one tile with these operands, and calls after_step(k_step) after each. Called by a whole warp.
template <class AfterStep, class... Loaders>
__device__ inline void load_tile(PipelineState& state, int k_step_count, AfterStep after_step,
                                 const Loaders&... loaders) {
  k_step_count = make_warp_uniform(k_step_count);
#pragma unroll 1
  for (int k_step = 0; k_step < k_step_count; ++k_step) {
    get_shared().loads.wait_empty(state);
    if constexpr ((Loaders::kMulticasts || ...)) get_shared().peer_empty_barriers[state.stage].wait(state.phase ^ 1);
    __syncwarp();
    if (elect_lane()) (loaders.load_stage(state, k_step), ...);
    after_step(k_step);
    state.advance();
  }
}
