// The helper warps of projection.cu: the producer, which issues the TMA loads, and the fp32 converters.
#pragma once
#include "gguf/projection_tile.cuh"

struct InputMaps {
  const TensorMap& weight_map;
  const TensorMap& header_map;
  const TensorMap& attn_map;
  int head_dim;
  int box_columns;
};

// Run by one thread.
__device__ inline void run_producer(const InputMaps& inputs, const TileScheduler& scheduler, const TokenBoxes& boxes,
                                    PipelineState state) {
  const int first_k_step = scheduler.get_first_k_step();
  const int end_k_step = scheduler.get_end_k_step();
  const auto load_weights = [&](const PipelineState& target, int row_tile, int k_step) {
    Mbarrier& full_barrier = get_pipeline().expect_bytes(target, kStageWeightBytes + kStageInputBytes);
    u8* const weights = get_stage_weights(target);
    const int chunk = k_step * CHUNKS_PER_STAGE;
    if constexpr (Weights::kHeaderBytes > 0) {
      const int record = chunk / Weights::kChunksPerRecord;
      tma_load(weights, inputs.weight_map, 0, chunk % Weights::kChunksPerRecord, record, row_tile, full_barrier);
      tma_load(weights + kStageChunkBytes, inputs.header_map, 0, record, row_tile, full_barrier);
    } else {
      constexpr int kBoxRowsPerChunk = (Weights::kChunkBytes + kMaxBoxRowBytes - 1) / kMaxBoxRowBytes;
      tma_load(weights, inputs.weight_map, 0, chunk * kBoxRowsPerChunk, row_tile, full_barrier);
    }
  };

  // Weights are immutable, so their loads need not wait for the previous kernel.
  prefetch_tensor_map(inputs.attn_map);
  int prefetched_stage_count = min(state.stage_count, end_k_step - first_k_step);
  const int prefetched_row_tile = scheduler.get_first_row_tile(scheduler.get_first_tile());
#pragma unroll 1
  for (int stage = 0; stage < prefetched_stage_count; ++stage)
    load_weights({state.stage_count, stage}, prefetched_row_tile, first_k_step + stage);

  const int row_bytes = inputs.box_columns * sizeof(Element);
#pragma unroll 1
  for (int tile = scheduler.get_first_tile(); tile < scheduler.tile_count; tile += scheduler.get_tile_stride()) {
    const int row_tile = scheduler.get_first_row_tile(tile);
    const int first_column = first_k_step * CHUNKS_PER_STAGE * kChunkColumns;
    const TokenCoordinate origin = boxes.get_origin(scheduler.get_box(tile));
    int head = first_column / inputs.head_dim;
    int head_column = first_column % inputs.head_dim;
    wait_grid_dependency();
    launch_dependents();
#pragma unroll 1
    for (int k_step = first_k_step; k_step < end_k_step; ++k_step) {
      if (prefetched_stage_count > 0) {
        --prefetched_stage_count;
      } else {
        get_pipeline().wait_empty(state);
        load_weights(state, row_tile, k_step);
      }
#pragma unroll 1
      for (int offset = 0; offset < kStageInputBytes; offset += TILE_TOKENS * row_bytes) {
        tma_load(get_stage_input(state) + offset, inputs.attn_map, head_column, origin.token, head, origin.sequence,
                 get_pipeline().full_barrier[state.stage]);
        head_column += inputs.box_columns;
        if (head_column == inputs.head_dim) {
          head_column = 0;
          ++head;
        }
      }
      state.advance();
    }
  }
}

// Replaces 16 floats of a swizzled row by their 16 upper bf16 terms and then their 16 lower ones.
__device__ inline void convert_to_bf16_terms(u8* row, int first_vector, int swizzle) {
  const auto get_vector = [&](int i) -> Words<4>& {
    return reinterpret_cast<Words<4>*>(row)[(first_vector + i) ^ swizzle];
  };
  const Words<4> floats[4] = {get_vector(0), get_vector(1), get_vector(2), get_vector(3)};
  Words<4> upper_terms[2];
  Words<4> lower_terms[2];
#pragma unroll
  for (int pair = 0; pair < 8; ++pair) {
    const u32* const source = floats[pair / 2].word + pair % 2 * 2;
    split_into_bf16_terms(F32::get(source, 0), F32::get(source, 1), upper_terms[pair / 4].word[pair % 4],
                          lower_terms[pair / 4].word[pair % 4]);
  }
  get_vector(0) = upper_terms[0];
  get_vector(1) = upper_terms[1];
  get_vector(2) = lower_terms[0];
  get_vector(3) = lower_terms[1];
}

// Run by the helper warps after the producer's. A thread converts half a row at a time.
__device__ inline void run_converter(const TileScheduler& scheduler, PipelineState state) {
  constexpr int kRowCount = kStageInputBytes / kSwizzleBytes;
  constexpr int kConverterThreads = 32 * (HELPER_WARPS - 1);
  const int converter_index = threadIdx.x - 32 * (kConsumerWarps + 1);
  const int k_step_count = scheduler.get_end_k_step() - scheduler.get_first_k_step();
  for (int tile = scheduler.get_first_tile(); tile < scheduler.tile_count; tile += scheduler.get_tile_stride()) {
#pragma unroll 1
    for (int k_step = 0; k_step < k_step_count; ++k_step) {
      get_pipeline().wait_full(state);
#pragma unroll 1
      for (u32 half_row = converter_index; half_row < 2 * kRowCount; half_row += kConverterThreads) {
        u8* const row = get_stage_input(state) + half_row % kRowCount * kSwizzleBytes;
        convert_to_bf16_terms(row, half_row / kRowCount * 4, half_row % 8);
      }
      fence_async_proxy();
      __syncwarp();
      if (get_lane_index() == 0) get_barriers().converted_barrier[state.stage].arrive();
      state.advance();
    }
  }
}
