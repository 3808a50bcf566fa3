// The indices of the tiles that a cluster of group_gemm.cu processes, which only grow.
//
// With a counter, a cluster claims each tile after its first just before it needs it. Tiles then start in index order
// although their costs differ, so those that share an operand read it from L2 at about the same time. Without one, the
// clusters take the tiles in waves.
#pragma once
#include "gemm/gemm_parameters.cuh"
#include "gemm/gemm_tile.cuh"

// The scheduler warp of each block has one. The whole warp makes every call.
class TileSequence {
 public:
  __device__ explicit TileSequence(const GemmParameters& parameters) : parameters_(parameters) {}

  __device__ u32 get_index() const { return index_; }

  // Called after the loads of each k step. The counter needs more steps than STAGES: once a stage has been reused,
  // every block has started this tile, and so has read the previous message.
  __device__ void claim_next(int k_step) const {
    if (!has_counter() || k_step != max(parameters_.k_step_count - 3, STAGES)) return;
    if (blockIdx.x % CLUSTER_SIZE != 0 || !elect_lane()) return;
    SharedStorage& shared = get_shared();
    const float4 message = {__uint_as_float(atomicAdd(parameters_.claimed_tile_count, 1))};
    if constexpr (CLUSTER_SIZE == 1) {
      shared.next_tile_index = message;
    } else {
#pragma unroll
      for (int rank = 0; rank < CLUSTER_SIZE; ++rank)
        send_to_peer(rank, &shared.next_tile_index, message, shared.next_tile_barrier);
    }
  }

  __device__ void advance() {
    const u32 wave = tile_count_++;
    if (has_counter()) {
      SharedStorage& shared = get_shared();
      if constexpr (CLUSTER_SIZE > 1) {
        if (elect_lane()) shared.next_tile_barrier.arrive_expect_tx(sizeof(shared.next_tile_index));
        shared.next_tile_barrier.wait(wave % 2);
      }
      __syncwarp();
      index_ = make_warp_uniform(__float_as_uint(shared.next_tile_index.x));
    } else {
      // Each wave rotates the clusters by one. Otherwise some would always get the same row tile of a group.
      const bool is_last_in_wave = index_ + 1 == tile_count_ * count_clusters();
      index_ += is_last_in_wave ? 1 : count_clusters() + 1;
    }
  }

 private:
  static __device__ u32 count_clusters() { return gridDim.x / CLUSTER_SIZE; }
  __device__ bool has_counter() const { return !kIsWeightGradient && parameters_.claimed_tile_count; }

  const GemmParameters& parameters_;
  u32 index_ = blockIdx.x / CLUSTER_SIZE;
  u32 tile_count_ = 0;
};
