// One pass of a least-significant-digit radix sort of (key, token) pairs. common/bucket_sort.cuh has the thread
// mapping.
//
// The first pass makes the pairs from the keys. An invalid key is reported and becomes `row_count`, which sorts last.
//
// Variant: COUNTS (the counting launch, rather than the scatter launch).
#include "common/bucket_sort.cuh"
#include "embedding/table_keys.cuh"

struct PairSource {
  TableKeys keys;
  u64* status;
  const uint2* pairs;  // the output of the previous pass, or null
  u32 sequence_length;
  u32 digit_shift;
  u32 digit_mask;

  __device__ uint2 load(u32 index) const {
    if (pairs) return pairs[index];
    return {keys.check_key(keys.load(index / sequence_length, index % sequence_length), status), index};
  }

  __device__ u32 get_bucket(uint2 pair) const { return pair.x >> digit_shift & digit_mask; }
};

struct SortKeysParameters {
  PairSource source;
  BucketSortParameters sort;
  uint2* sorted_pairs;
};

extern "C" __global__ void __launch_bounds__(kSortThreads, 1)
    sort_keys(const __grid_constant__ SortKeysParameters parameters) {
  const BucketSort<PairSource> sort = {parameters.source, parameters.sort};
  wait_grid_dependency();
  launch_dependents();
  if constexpr (COUNTS) {
    sort.store_histogram();
  } else {
    const BucketCounts counts = sort.sum_histograms();
    const u32 first_index = block_exclusive_sum(counts.total) + counts.in_earlier_blocks;
    sort.scatter(first_index, [&](uint2 pair, u32 sorted_index) { parameters.sorted_pairs[sorted_index] = pair; });
  }
}
