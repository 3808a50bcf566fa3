// out[t, feature] = the sum over (head, d) of weight[feature, head * head_dim + d] * attn[head, t, d], plus
// bias[feature] and residual[t, feature]. A plain linear layer has one head.
//
// wgmma takes only its left operand from registers, so the product is computed transposed: a tile is 64 * WARPGROUPS
// features by TILE_TOKENS tokens, summed in K steps of CHUNKS_PER_STAGE * 64 columns, one per pipeline stage.
//   consumers   the first 4 * WARPGROUPS warps, 16 features each. They decode weights in registers and multiply.
//   producer    one thread of the next warp. It fills the stages with weights before wait_grid_dependency, and then
//               adds the activations, which TMA reads in place.
//   converters  three more warps, for fp32 only. They replace each float by an upper and a lower bf16 term.
// Without EXACT_WEIGHTS a weight is rounded to the activations' type. With it the unscaled codes are multiplied, and
// each group's product is scaled in fp32. A sum runs from the residual over the columns in order, then over the
// cluster's ranks.
//
// Variant: DTYPE, OPERAND (wgmma's element type), FORMAT, EXACT_WEIGHTS, RESIDUAL, WARPGROUPS, TILE_TOKENS,
// CHUNKS_PER_STAGE, BLOCKS_PER_SM, CONSUMER_REGISTERS and HELPER_REGISTERS (0: no setmaxnreg), HELPER_WARPS (producer
// and converters).
#include "gguf/projection_epilogue.cuh"
#include "gguf/projection_mainloop.cuh"
#include "gguf/projection_producer.cuh"
#include "gguf/projection_residual.cuh"

struct ProjectionParameters {
  TensorMap weight_map;
  TensorMap header_map;  // only for a type with super-blocks
  TensorMap attn_map;
  TensorMap out_map;  // only with stores_by_tma
  OutputArray out;
  ResidualArray residual;  // only with RESIDUAL
  const void* bias;        // may be null
  int bias_is_f32;
  int stores_by_tma;
  TokenBoxes boxes;
  int head_dim;
  int box_columns;  // 64, or 32 where that is needed to divide head_dim or to fit kSwizzleBytes
  TileScheduler scheduler;
  int stage_count;
  int epilogue_offset;  // of the epilogue buffer in shared memory; kBarrierBytes if it aliases the stages
};

extern "C" __global__ void __launch_bounds__(32 * (kConsumerWarps + HELPER_WARPS), BLOCKS_PER_SM)
    projection(const __grid_constant__ ProjectionParameters parameters) {
  // Reading the fields at their uses instead would add instructions to the main loop.
  const OutputArray out = parameters.out;
  const void* const bias = parameters.bias;
  const int bias_is_f32 = parameters.bias_is_f32;
  const int stores_by_tma = parameters.stores_by_tma;
  const int head_dim = parameters.head_dim;
  const int box_columns = parameters.box_columns;
  const int stage_count = parameters.stage_count;
  const int epilogue_offset = parameters.epilogue_offset;
  const TileScheduler scheduler = parameters.scheduler;
  const TokenBoxes boxes = parameters.boxes;

  const int lane = get_lane_index();
  const int warp = get_warp_index();
  const bool epilogue_aliases_stages = epilogue_offset == kBarrierBytes;
  PipelineState state = {stage_count};

  if (threadIdx.x < stage_count) {
    get_pipeline().init_stage(threadIdx.x, kConsumerWarps);
    get_barriers().converted_barrier[threadIdx.x].init(max(HELPER_WARPS - 1, 1));
  }
  if (threadIdx.x == 32) {
    get_barriers().reduction_barrier.init();
    prefetch_tensor_map(parameters.weight_map);
    if constexpr (Weights::kHeaderBytes > 0) prefetch_tensor_map(parameters.header_map);
  }
  __syncthreads();
  if (__clusterSizeInBlocks() > 1) cluster_sync();

  if (warp >= kConsumerWarps) {
    if constexpr (HELPER_REGISTERS > 0) decrease_register_limit<HELPER_REGISTERS>();
    if (threadIdx.x == 32 * kConsumerWarps) {
      const InputMaps inputs = {parameters.weight_map, parameters.header_map, parameters.attn_map, head_dim,
                                box_columns};
      run_producer(inputs, scheduler, boxes, state);
    }
    if (warp > kConsumerWarps) {
      wait_grid_dependency();
      launch_dependents();
      if constexpr (kConvertsInput) run_converter(scheduler, state);
    }
    __syncwarp();
    if (epilogue_aliases_stages) cluster_sync();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) increase_register_limit<CONSUMER_REGISTERS>();
    const Epilogue epilogue = {out, boxes};
    const int k_step_count = scheduler.get_end_k_step() - scheduler.get_first_k_step();
    for (int tile = scheduler.get_first_tile(); tile < scheduler.tile_count; tile += scheduler.get_tile_stride()) {
      const int first_row_tile = scheduler.get_first_row_tile(tile);
      const int box = scheduler.get_box(tile);
      wait_grid_dependency();
      launch_dependents();
      // Kept as raw bits, so that no instruction depends on these loads until the main loop has ended.
      u32 bias_bits[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int feature = (first_row_tile + warp) * kRowTileRows + lane / 4 * 2 + i;
        if (bias && scheduler.get_rank() == 0 && feature < out.feature_count)
          bias_bits[i] =
              bias_is_f32 ? static_cast<const u32*>(bias)[feature] : static_cast<const Element*>(bias)[feature];
      }

      TileAccumulators accumulators = {};
      if (RESIDUAL && scheduler.get_rank() == 0) {
        const int feature = (first_row_tile + warp) * kRowTileRows + lane / 4 * 2;
        parameters.residual.load(accumulators, boxes, box, feature, out.feature_count);
      }
      run_mainloop(accumulators, state, k_step_count, box_columns * sizeof(Element), warp);
      const auto decode_bias = [&](int i) {
        return bias_is_f32 ? F32::get(bias_bits + i, 0) : DTYPE::get(bias_bits + i, 0);
      };
      const TileResults results = {accumulators, 1 << -kCodeExponent, {decode_bias(0), decode_bias(1)}};

      // Partial sums may overwrite another block's stages only once that block has left its main loop.
      if (epilogue_aliases_stages) cluster_sync();
      u8* const buffer = shared + epilogue_offset;
      if (TILE_TOKENS <= kMaxSplitKTileTokens && scheduler.get_split_k() > 1) {
        epilogue.reduce_across_cluster(results, first_row_tile, box, scheduler, buffer, warp);
      } else {
        const TensorMap* const out_map = stores_by_tma ? &parameters.out_map : nullptr;
        epilogue.store_through_shared(results, first_row_tile, box, out_map, buffer, warp);
      }
    }
    if (stores_by_tma && threadIdx.x % 128 == 0) tma_store_wait();
  }
}
