// The two epilogues of projection.cu: through shared memory, and a split-K reduction across the cluster.
//
// A fragment is a warp's 16 features by 8 tokens. A lane holds a float4 of it: two adjacent features at two adjacent
// tokens.
#pragma once
#include "common/vector.cuh"
#include "gguf/projection_tile.cuh"

using FeaturePair = Vector<DTYPE, 2>;

// Applies the scale and the bias to one fragment at a time: to all at once would need a second set of registers.
struct TileResults {
  const TileAccumulators& accumulators;
  float scale;
  float bias[2];

  __device__ float4 get_fragment(int fragment) const {
    const auto compute_result = [&](int i) {
      float value;
      asm volatile("fma.rn.f32 %0, %1, %2, %3;"
                   : "=f"(value)
                   : "f"(accumulators[4 * fragment + i]), "f"(scale), "f"(bias[i / 2]));
      return value;
    };
    return {compute_result(0), compute_result(2), compute_result(1), compute_result(3)};
  }
};

struct OutputArray {
  Element* data;
  i64 sequence_stride;
  i64 token_stride;
  int feature_count;
  int is_aligned;  // whether each row's address and length are multiples of 16 bytes
};

struct Epilogue {
  OutputArray out;
  TokenBoxes boxes;

  // Stores `feature` and the next for one row of the box, where they are in bounds.
  __device__ void store_pair(TokenCoordinate origin, int row, int feature, FeaturePair pair) const {
    const TokenCoordinate offset = boxes.get_offset(row);
    const int sequence = origin.sequence + offset.sequence;
    const int token = origin.token + offset.token;
    if (sequence >= boxes.batch_size || token >= boxes.token_count || feature >= out.feature_count) return;
    Element* const target = out.data + sequence * out.sequence_stride + token * out.token_stride + feature;
    if (out.is_aligned) return pair.store(target);
    target[0] = pair.words()[0];
    if (feature + 1 < out.feature_count)
      target[1] = sizeof(Element) == 4 ? pair.words()[FeaturePair::kWords - 1] : pair.words()[0] >> 16;
  }

  // Each warpgroup writes its 64 features to `buffer` as swizzled 128-byte rows, one per token (two for fp32). TMA
  // stores them during the next tile. If `map` is null the warps store them, one token at a time.
  __device__ void store_through_shared(const TileResults& results, int first_row_tile, int box, const TensorMap* map,
                                       u8* buffer, int warp) const {
    constexpr int kFeaturesPerRow = kSwizzleBytes / sizeof(Element);
    const int lane = get_lane_index();
    const int warpgroup = warp / 4;
    const int first_feature = first_row_tile * kRowTileRows + kWgmmaM * warpgroup;
    const bool issues_tma = map && threadIdx.x % 128 == 0;
    const auto get_buffer_address = [&](u32 fragment, u32 row, u32 feature) {
      const u32 buffer_row = (warpgroup * kWgmmaM + feature) / kFeaturesPerRow * TILE_TOKENS + 8 * fragment + row;
      const auto swizzled_offset = feature % kFeaturesPerRow * sizeof(Element) ^ row * 16;
      return reinterpret_cast<Element*>(buffer + buffer_row * kSwizzleBytes + swizzled_offset);
    };

    if (issues_tma) tma_store_wait();
    warpgroup_sync<WARPGROUPS>(warpgroup);
    const u32 lane_feature = warp % 4 * kRowTileRows + lane / 4 * 2;
    Element* const lane_targets[2] = {get_buffer_address(0, lane % 4 * 2, lane_feature),
                                      get_buffer_address(0, lane % 4 * 2 + 1, lane_feature)};
#pragma unroll
    for (int fragment = 0; fragment < kFragmentsPerWarp; ++fragment) {
      const float4 values = results.get_fragment(fragment);
      FeaturePair::round_to_vector({values.x, values.y}).store(lane_targets[0] + 8 * fragment * kFeaturesPerRow);
      FeaturePair::round_to_vector({values.z, values.w}).store(lane_targets[1] + 8 * fragment * kFeaturesPerRow);
    }
    fence_async_proxy();
    warpgroup_sync<WARPGROUPS>(warpgroup);

    const TokenCoordinate origin = boxes.get_origin(box);
    for (int feature = 0; issues_tma && feature < kWgmmaM; feature += kFeaturesPerRow)
      tma_store(*map, first_feature + feature, origin.token, origin.sequence, get_buffer_address(0, 0, feature));
#pragma unroll 2
    for (u32 row = warp % 4; !map && row < TILE_TOKENS; row += 4) {
      const FeaturePair pair = FeaturePair::load(get_buffer_address(row / 8, row % 8, 2 * lane));
      store_pair(origin, row, first_feature + 2 * lane, pair);
    }
  }

  // The tile's fragments are assigned round-robin to the blocks of the cluster. Each block receives all partial sums
  // of its fragments in `buffer`, as [slot, source rank, lane], and adds them in the order of the ranks.
  __device__ void reduce_across_cluster(const TileResults& results, int first_row_tile, int box,
                                        const TileScheduler& scheduler, u8* buffer, int warp) const {
    const int split_k = scheduler.get_split_k();
    const int rank = scheduler.get_rank();
    const int slot_count = scheduler.divide_by_split_k(kConsumerWarps * kFragmentsPerWarp - rank + split_k - 1);
    float4* const partial_sums = reinterpret_cast<float4*>(buffer) + get_lane_index();
    Mbarrier& reduction_barrier = get_barriers().reduction_barrier;
    if (threadIdx.x == 0) reduction_barrier.arrive_expect_tx(slot_count * split_k * 32 * sizeof(float4));

    int target_slot = scheduler.divide_by_split_k(warp * kFragmentsPerWarp);
    int target_rank = warp * kFragmentsPerWarp - target_slot * split_k;
#pragma unroll
    for (int fragment = 0; fragment < kFragmentsPerWarp; ++fragment) {
      float4* const target = partial_sums + (target_slot * split_k + rank) * 32;
      send_to_peer(target_rank, target, results.get_fragment(fragment), reduction_barrier);
      ++target_rank;
      if (target_rank == split_k) {
        target_rank = 0;
        ++target_slot;
      }
    }

    const TokenCoordinate origin = boxes.get_origin(box);
    reduction_barrier.wait(0);
    for (int slot = warp; slot < slot_count; slot += kConsumerWarps) {
      float4 total = partial_sums[slot * split_k * 32];
#pragma unroll 4
      for (int source_rank = 1; source_rank < split_k; ++source_rank) {
        const float4 term = partial_sums[(slot * split_k + source_rank) * 32];
        total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
      }
      const int fragment = slot * split_k + rank;
      const int row = fragment % kFragmentsPerWarp * 8 + get_lane_index() % 4 * 2;
      const int feature = (first_row_tile + fragment / kFragmentsPerWarp) * kRowTileRows + get_lane_index() / 4 * 2;
      store_pair(origin, row, feature, FeaturePair::round_to_vector({total.x, total.y}));
      store_pair(origin, row + 1, feature, FeaturePair::round_to_vector({total.z, total.w}));
    }
  }
};
