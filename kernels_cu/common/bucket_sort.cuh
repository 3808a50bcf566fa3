// A stable counting sort of items into at most kSortThreads buckets, in two launches with the same grid.
//
// Each block owns `items_per_block` consecutive items. The counting launch writes each block's histogram. In the
// scatter launch, thread b sums bucket b's counts to get the block's offset in that bucket, and the block scatters its
// items one tile at a time: a warp ranks consecutive items with ballots, and thread b scans the warps' counts.
// The time does not depend on the distribution of the items. A grid of one block needs no counting launch.
#pragma once
#include "common/ptx.cuh"

constexpr int kSortThreads = 1024;
constexpr int kSortItemsPerThread = 2;
constexpr int kSortWarps = kSortThreads / 32;
constexpr int kSortTileItems = kSortThreads * kSortItemsPerThread;
constexpr u32 kNoBucket = 0xFFFFFFFFu;

static_assert(kSortWarps == 32, "block_exclusive_sum reads one warp's total per lane");
static_assert(kSortTileItems <= 0xFFFF, "ranks within a tile are 16-bit");

// The sum of `value` over the threads with a lower index, in a block of kSortThreads.
__device__ inline u32 block_exclusive_sum(u32 value) {
  __shared__ u32 warp_totals[kSortWarps];
  const u32 inclusive = warp_inclusive_sum(value);
  __syncthreads();
  if (get_lane_index() == 31) warp_totals[threadIdx.x / 32] = inclusive;
  __syncthreads();
  return warp_sum(get_lane_index() < threadIdx.x / 32 ? warp_totals[get_lane_index()] : 0) + inclusive - value;
}

// A field of the kernel's parameter struct. BucketSort.make_fields in cudrv/ops/common/bucket_sort.py fills it.
struct BucketSortParameters {
  u32* histograms;  // [block, bucket]; unused by a grid of one block
  u32 item_count;
  u32 items_per_block;
  u32 bucket_count;
};

struct BucketCounts {
  u32 total;
  u32 in_earlier_blocks;
};

// `Source` has load(index), which returns an item, and get_bucket(item), which may return kNoBucket.
template <class Source>
struct BucketSort {
  Source source;
  BucketSortParameters parameters;

  // The range of items that this block owns.
  __device__ u32 begin() const { return blockIdx.x * parameters.items_per_block; }
  __device__ u32 end() const { return min(begin() + parameters.items_per_block, parameters.item_count); }

  // Thread b gets the number of this block's items in bucket b.
  __device__ u32 count_block_items() const {
    __shared__ u32 histogram[kSortThreads];
    histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 2
    for (u32 index = begin() + threadIdx.x; index < end(); index += kSortThreads) {
      const u32 bucket = source.get_bucket(source.load(index));
      if (bucket != kNoBucket) atomicAdd(&histogram[bucket], 1);
    }
    __syncthreads();
    return histogram[threadIdx.x];
  }

  // The body of the counting launch.
  __device__ void store_histogram() const {
    const u32 count = count_block_items(), bucket_count = parameters.bucket_count;
    if (threadIdx.x < bucket_count) parameters.histograms[blockIdx.x * bucket_count + threadIdx.x] = count;
  }

  // Thread b gets the counts of bucket b.
  __device__ BucketCounts sum_histograms() const {
    if (gridDim.x == 1) return {count_block_items(), 0};
    BucketCounts counts = {};
    if (threadIdx.x >= parameters.bucket_count) return counts;
#pragma unroll 16
    for (u32 block = 0; block < gridDim.x; ++block) {
      const u32 count = parameters.histograms[block * parameters.bucket_count + threadIdx.x];
      counts.total += count;
      counts.in_earlier_blocks += block < blockIdx.x ? count : 0;
    }
    return counts;
  }

  // Calls emit(item, sorted_index) for each of the block's items; an item in no bucket gets the index kNoBucket.
  // Thread b's `next_index` is the sorted index of the block's first item in bucket b.
  // Needs 2 * kSortWarps bytes of dynamic shared memory per bucket.
  template <class Emit>
  __device__ void scatter(u32 next_index, Emit emit) const {
    extern __shared__ u16 warp_histograms[];  // [warp, bucket]
    __shared__ u32 tile_starts[kSortThreads];
    const u32 lane = get_lane_index(), warp = threadIdx.x / 32, bucket_count = parameters.bucket_count;
    const u32 bucket_bits = 32 - __clz(bucket_count - 1);
    u16* const warp_histogram = warp_histograms + warp * bucket_count;

    for (u32 tile_begin = begin(); tile_begin < end(); tile_begin += kSortTileItems) {
      const u32 lane_begin = tile_begin + warp * 32 * kSortItemsPerThread + lane;
      decltype(source.load(0)) items[kSortItemsPerThread];
#pragma unroll
      for (int i = 0; i < kSortItemsPerThread; ++i) items[i] = source.load(min(lane_begin + 32 * i, end() - 1));
      for (u32 bucket = lane; bucket < bucket_count; bucket += 32) warp_histogram[bucket] = 0;
      __syncwarp();

      u32 buckets[kSortItemsPerThread], ranks[kSortItemsPerThread];
#pragma unroll
      for (int i = 0; i < kSortItemsPerThread; ++i) {
        buckets[i] = lane_begin + 32 * i < end() ? source.get_bucket(items[i]) : kNoBucket;
        ranks[i] = rank_in_warp(buckets[i], bucket_bits, warp_histogram);
      }
      __syncthreads();

      if (threadIdx.x < bucket_count) {
        const u32 tile_count = scan_warp_counts(warp_histograms);
        tile_starts[threadIdx.x] = next_index;
        next_index += tile_count;
      }
      __syncthreads();

#pragma unroll
      for (int i = 0; i < kSortItemsPerThread; ++i) {
        if (lane_begin + 32 * i >= end()) continue;
        const u32 bucket = buckets[i];
        emit(items[i], bucket == kNoBucket ? kNoBucket : tile_starts[bucket] + warp_histogram[bucket] + ranks[i]);
      }
      __syncwarp();
    }
  }

  // Counts each lane's item in `warp_histogram`, and returns the number of the warp's earlier items in its bucket.
  static __device__ u32 rank_in_warp(u32 bucket, u32 bucket_bits, u16* warp_histogram) {
    const u32 lane = get_lane_index();
    u32 peer_mask = __ballot_sync(kFullMask, bucket != kNoBucket);
    for (u32 bit = 0; bit < bucket_bits; ++bit) {
      const bool is_set = bucket >> bit & 1;
      peer_mask &= __ballot_sync(kFullMask, is_set) ^ (is_set ? 0 : kFullMask);
    }
    const u32 rank = bucket == kNoBucket ? 0 : warp_histogram[bucket] + __popc(peer_mask & ((1u << lane) - 1));
    __syncwarp();
    const bool is_last_peer = peer_mask >> lane == 1;
    if (bucket != kNoBucket && is_last_peer) warp_histogram[bucket] = rank + 1;
    __syncwarp();
    return rank;
  }

  // Thread b replaces the warps' counts of bucket b with their exclusive prefix sums, and returns their total.
  __device__ u32 scan_warp_counts(u16* warp_histograms) const {
    constexpr int kLoadsInFlight = 8;
    const u32 stride = parameters.bucket_count;
    const u16* const histograms_end = warp_histograms + kSortWarps * stride;
    u32 total = 0;
#pragma unroll 1
    for (u16* entry = warp_histograms + threadIdx.x; entry < histograms_end; entry += kLoadsInFlight * stride) {
      u32 counts[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) counts[i] = entry[i * stride];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        entry[i * stride] = total;
        total += counts[i];
      }
    }
    return total;
  }
};
