// For each group, out[row, column] = bias[column] + the sum over k of rows[row, k] * columns[column, k], on
// block-scaled FP8 operands. Each 128 of K is one pipeline stage, whose product is scaled and added in fp32.
//
//   MODE                rows                       columns                    out
//   kProduct            a group's rows, 1D         its expert's weights, 2D   [padded rows, N]
//   kActivatedProduct   the same                   gate and then up           also the activation, quantized
//   kWeightGradient     the gradient, columnwise   activations, columnwise    [groups, N, K]
//
// A block's tile is up to TILE_ROWS rows by 64 * SLICES * WARPGROUPS columns. Blocks are persistent, and their warps
// have these roles, in order:
//   consumers   WARPGROUPS warpgroups, which divide the columns (gemm_direct_consumer.cuh for tall tiles of a product,
//               otherwise gemm_transposed_consumer.cuh)
//   scheduler   one warp, which queues tiles for all others (gemm_scheduler.cuh) and loads the weights
//   producer    one warp, which loads the rest (gemm_producer.cuh). With an activation on tall tiles the scheduler does
//   store       the other warps, which write the results from a staging buffer (gemm_store.cuh)
//
// Variant: MODE, ROW_FP8, COLUMN_FP8, WARPGROUPS, SLICES, TILE_ROWS, STAGES, CLUSTER_SIZE, BLOCKS_PER_SM, SHARED_BYTES,
// CONSUMER_REGISTERS and HELPER_REGISTERS (0: no setmaxnreg).
#include "gemm/gemm_direct_consumer.cuh"
#include "gemm/gemm_producer.cuh"
#include "gemm/gemm_scheduler.cuh"
#include "gemm/gemm_store.cuh"
#include "gemm/gemm_transposed_consumer.cuh"

template <bool kIsDirectTile>
struct Consumer {
  using Type = TransposedConsumer;
};
template <>
struct Consumer<true> {
  using Type = DirectConsumer<SLICES>;
};

__device__ inline void initialize_barriers() {
  SharedStorage& shared = get_shared();
  const int warp = threadIdx.x / 32;
  const int stage = get_lane_index();
  if (warp == 0 && stage < STAGES) shared.loads.init_stage(stage, 32 * kConsumerWarps, kProducerArrivals);
  if (CLUSTER_SIZE > 1 && warp == 4 && stage < STAGES) shared.peer_empty_barriers[stage].init(kConsumerWarps);
  if (warp == 1 && stage == 0) shared.staging.init_stage(stage, kStoreThreads, 32 * kConsumerWarps);
  if (warp == 2 && stage < kTileQueueLength)
    shared.queue.init_stage(stage, 32 * (kConsumerWarps + kHelperWarps - 1), 32);
  if (warp == 3 && stage == 0) shared.next_tile_barrier.init();
  __syncthreads();
  if constexpr (CLUSTER_SIZE > 1) cluster_sync();
}

__device__ inline void run_helper(const GemmParameters& parameters, int helper) {
  PipelineState state = {STAGES};
  if (helper > 0 || kProducerWarps == 1 || !parameters.reads_weights_early) wait_grid_dependency();
  if (helper == 0) {
    run_scheduler(parameters, [&](const OutputTile& tile, const TileSequence& sequence) {
      const auto claim_next_tile = [&](int k_step) { sequence.claim_next(k_step); };
      if constexpr (!kIsWeightGradient && kProducerWarps == 2)
        load_tile(state, tile.k_step_count, claim_next_tile, ColumnLoader(parameters, tile));
      if constexpr (kProducerWarps == 1)
        load_tile(state, tile.k_step_count, claim_next_tile, ColumnLoader(parameters, tile),
                  RowLoader(parameters, tile));
    });
  } else if (helper < kProducerWarps) {
    for_each_queued_tile([&](const OutputTile& tile, u32) {
      if constexpr (kIsWeightGradient)
        load_tile(state, tile.k_step_count, [](int) {}, ColumnLoader(parameters, tile), RowLoader(parameters, tile));
      else
        load_tile(state, tile.k_step_count, [](int) {}, RowLoader(parameters, tile));
    });
  } else {
    run_store_warp(parameters, helper - kProducerWarps);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (kConsumerWarps + kHelperWarps), BLOCKS_PER_SM)
    group_gemm(const __grid_constant__ GemmParameters parameters) {
  const int warp = get_warp_index();
  if (parameters.k_step_count > 0 && threadIdx.x == 32 * kConsumerWarps) {
    prefetch_tensor_map(parameters.column_map);
    prefetch_tensor_map(parameters.row_map);
  }
  // This may precede the wait, since L2 is coherent.
  if (threadIdx.x < parameters.groups.count && threadIdx.x % 8 == 0)
    prefetch_line_to_l2(static_cast<const int*>(parameters.groups.sizes) + threadIdx.x);
  initialize_barriers();
  if (counts_sizes(parameters)) count_group_sizes(parameters);

  if (warp >= kConsumerWarps) {
    if constexpr (HELPER_REGISTERS > 0) decrease_register_limit<HELPER_REGISTERS>();
    run_helper(parameters, warp - kConsumerWarps);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) increase_register_limit<CONSUMER_REGISTERS>();
    wait_grid_dependency();
    launch_dependents();
    run_consumer<Consumer<kIsDirect>::Type>(parameters, warp);
  }
  // A block must not exit while the other can still arrive at its barriers.
  if constexpr (CLUSTER_SIZE > 1) cluster_sync();
}
