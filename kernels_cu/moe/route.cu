// Sorts the [tokens, top_k] expert ids of a router by expert, with the counting sort of common/bucket_sort.cuh.
//
// An item is one (token, slot) pair, and a bucket is an expert. Thread e computes the size and start of expert e.
//
// Variant: COUNTS (the counting launch, and not the scatter launch).
#include "common/bucket_sort.cuh"
#include "moe/router_output.cuh"

struct RouteParameters {
  RouterOutput router;
  BucketSortParameters sort;
  u32 alignment;
  int invalid_destination;  // of a slot whose id is invalid
  u32 row_weight_count;     // 0 without weights
  int* sizes;
  int* starts;
  int* source_rows;
  int* destinations;
  float* row_weights;
};

// Writes zero weights to each expert's padding rows, with one warp per expert, and to the rows past the last expert.
__device__ inline void clear_unused_weights(const RouteParameters& parameters, const u32* end_rows,
                                            u32 padded_row_count) {
  for (u32 row = padded_row_count + blockIdx.x * kSortThreads + threadIdx.x; row < parameters.row_weight_count;
       row += gridDim.x * kSortThreads)
    parameters.row_weights[row] = 0.0f;
  const u32 first_expert = get_warp_index() * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (u32 expert = first_expert; expert < parameters.router.expert_count; expert += kSortWarps * gridDim.x) {
    const u32 padded_end_row = (end_rows[expert] + parameters.alignment - 1) & -parameters.alignment;
#pragma unroll 1
    for (u32 row = end_rows[expert] + get_lane_index(); row < padded_end_row; row += 32)
      parameters.row_weights[row] = 0.0f;
  }
}

__device__ inline void store_routing(const RouteParameters& parameters, const BucketSort<RouterOutput>& sort) {
  __shared__ u32 padding_before[kSortThreads];
  __shared__ u32 end_rows[kSortThreads];  // in padded order, one past each expert's last real row
  __shared__ u32 packed_row_count;
  __shared__ u32 padded_row_count;
  const RouterOutput& router = parameters.router;
  const u32 expert = threadIdx.x;
  const BucketCounts counts = sort.sum_histograms();
  const u32 padding = -counts.total & (parameters.alignment - 1);
  const u32 packed_start = block_exclusive_sum(counts.total);
  const u32 earlier_padding = block_exclusive_sum(padding);
  const u32 padded_start = packed_start + earlier_padding;
  padding_before[expert] = earlier_padding;
  end_rows[expert] = padded_start + counts.total;
  if (expert == kSortThreads - 1) {
    packed_row_count = packed_start + counts.total;
    padded_row_count = padded_start + counts.total + padding;
  }
  __syncthreads();

  if (blockIdx.x == 0 && expert < router.expert_count) {
    parameters.sizes[expert] = counts.total;
    parameters.starts[expert] = padded_start;
  }
  if (blockIdx.x == 0 && expert == 0) parameters.starts[router.expert_count] = padded_row_count;
  for (u32 row = max(sort.begin(), packed_row_count) + threadIdx.x; row < sort.end(); row += kSortThreads)
    parameters.source_rows[row] = -1;
  if (router.weights.data) clear_unused_weights(parameters, end_rows, padded_row_count);

  sort.scatter(packed_start + counts.in_earlier_blocks, [&](Assignment assignment, u32 packed_row) {
    const int row = packed_row == kNoBucket ? -1 : static_cast<int>(packed_row + padding_before[assignment.expert]);
    parameters.destinations[assignment.index] = assignment.is_invalid ? parameters.invalid_destination : row;
    if (row < 0) return;
    parameters.source_rows[packed_row] = assignment.index / router.top_k;
    if (router.weights.data) parameters.row_weights[row] = router.weights.to_float(assignment.weight_bits);
  });
}

extern "C" __global__ void __launch_bounds__(kSortThreads, 1)
    route(const __grid_constant__ RouteParameters parameters) {
  const BucketSort<RouterOutput> sort = {parameters.router, parameters.sort};
  wait_grid_dependency();
  launch_dependents();
  if constexpr (COUNTS)
    sort.store_histogram();
  else
    store_routing(parameters, sort);
}
