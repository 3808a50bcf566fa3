// Adds the partial sums of each long segment into the table. sorted_windows.cuh defines windows and long segments.
//
// blockIdx.y selects a column group of 32 vectors. A block examines WINDOWS windows, gridDim.x apart because long
// segments tend to be adjacent. For a segment that starts in one of them, the warps take its windows round-robin, and
// their sums are added in warp order.
//
// Variant: as in embed_backward.cuh, and WARPS, WINDOWS.
#include "embedding/embed_backward.cuh"
#include "embedding/sorted_windows.cuh"

constexpr int kWarpsPerSm = 32;
constexpr int kWindowsInFlight = 4;

static_assert(WARPS >= 1 && kWarpsPerSm % WARPS == 0);
static_assert(1 <= WINDOWS && WINDOWS <= 32, "a lane examines one window");

struct EmbedBackwardLongParameters {
  SortedWindows windows;
  GradientTable table;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, kWarpsPerSm / WARPS)
    embed_backward_long(const __grid_constant__ EmbedBackwardLongParameters parameters) {
  __shared__ Vector<F32, VECTOR_SIZE> warp_sums[WARPS][32];
  const SortedWindows windows = parameters.windows;
  const int lane = get_lane_index(), warp = get_warp_index();
  const int lane_window = lane % WINDOWS * gridDim.x + blockIdx.x;
  const u32 channel = VECTOR_SIZE * (blockIdx.y * 32 + lane);
  wait_grid_dependency();
  launch_dependents();

  const u32 key_before = windows.load_key(lane_window, -1);
  const u32 last_key = windows.load_key(lane_window + 1, -1);
  const u32 key_after_next_window = windows.load_key(lane_window + 2);
  const bool starts_long_segment =
      lane < WINDOWS && last_key != kNoKey && last_key != key_before && last_key == key_after_next_window;
  for (u32 start_mask = __ballot_sync(kFullMask, starts_long_segment); start_mask; start_mask &= start_mask - 1) {
    const int start_window = __shfl_sync(kFullMask, lane_window, __ffs(start_mask) - 1);
    const u32 key = __shfl_sync(kFullMask, last_key, __ffs(start_mask) - 1);
    Accumulators<VECTOR_SIZE> accumulators;
    // Each iteration tests the warp's next 32 windows, and adds those that are in the segment.
    int window_count = 32;
    for (int first_window = start_window + warp; window_count == 32; first_window += 32 * WARPS) {
      const int tested_window = first_window + lane * WARPS;
      const bool is_in_segment = tested_window == start_window || windows.load_key(tested_window) == key;
      window_count = __popc(__ballot_sync(kFullMask, is_in_segment));
      const auto get_address = [&](int i) {
        const int window = first_window + i * WARPS;
        return windows.get_partial_sums(window, window == start_window) + channel;
      };
      if (channel < windows.channel_count) accumulators.add_rows<F32, kWindowsInFlight>(window_count, get_address);
    }
    warp_sums[warp][lane] = accumulators.round_to_vector<F32>();
    __syncthreads();
    if (warp == 0 && channel < windows.channel_count) {
      TABLE_DTYPE::Bits* const target = parameters.table.data + key * parameters.table.row_stride + channel;
      const TableVector old_values = TableVector::load(target);
#pragma unroll 4
      for (int other_warp = 1; other_warp < WARPS; ++other_warp) accumulators.add(warp_sums[other_warp][lane]);
      store_total(target, old_values, accumulators);
    }
    __syncthreads();
  }
}
