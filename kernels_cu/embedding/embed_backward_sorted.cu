// The embedding's backward pass over sorted tokens. sorted_windows.cuh defines windows and long segments.
//
// A warp takes one window and a column group of 32 vectors (blockIdx.y). It adds each short segment that starts in its
// window to the table, including the part in the next window. Its parts of long segments become partial sums, which
// embed_backward_long.cu adds. Warps past the last window each sum one position across the batch: they run in the same
// column group order as the others, so many of their gradient loads hit L2.
//
// Variant: as in embed_backward.cuh, and WARPS.
#include "embedding/embed_backward.cuh"
#include "embedding/sorted_windows.cuh"

constexpr int kTokensInFlight = 4;
constexpr int kBlocksPerSm = 6;

static_assert(WARPS >= 1 && WARPS * kBlocksPerSm <= 64, "an SM has at most 64 warps");

// Where the accumulators are stored after a work item's row is added. A value of 0 or more is a row of the table.
constexpr int kNoDestination = -1;
constexpr int kContinuedPartialSum = -2;
constexpr int kStartedPartialSum = -3;

struct alignas(16) WorkItem {
  const DTYPE::Bits* gradient_row;
  int destination;
};

struct EmbedBackwardSortedParameters {
  Gradient grad;
  SortedWindows windows;
  int window_count;
  GradientTable table;           // indexed by the keys
  GradientTable position_table;  // optional; its row 0 is the position of each sequence's first token
};

// Writes the warp's work items, from its window and the next, and returns their number.
__device__ inline int list_work_items(const Gradient& grad, const SortedWindows& windows, int window, WorkItem* items) {
  const int lane = get_lane_index();
  const u32 key_before_previous_window = windows.load_key(window - 1, -1);
  const u32 key_before = windows.load_key(window, -1);
  const u32 last_key = windows.load_key(window + 1, -1);
  const u32 key_after = windows.load_key(window + 1);
  const u32 key_after_next_window = windows.load_key(window + 2);
  int item_count = 0;
#pragma unroll
  for (int window_offset = 0; window_offset < 2; ++window_offset) {
    const uint2 pair = windows.load_pair(window + window_offset, lane);
    const u32 key = pair.x;
    const u32 next_key = windows.load_key(window + window_offset, lane + 1);
    const bool started_earlier = key == key_before;
    const bool is_long =
        started_earlier ? key == key_before_previous_window || key == key_after : key == key_after_next_window;
    const bool belongs_to_warp =
        window_offset == 0 ? is_long || !started_earlier : !is_long && key == last_key && !started_earlier;
    const bool has_item = lane < windows.window_size && key != kNoKey && belongs_to_warp;
    const bool ends_sum = key != next_key || (is_long && lane == windows.window_size - 1);
    const u32 item_mask = __ballot_sync(kFullMask, has_item);
    const int partial_sum = started_earlier ? kContinuedPartialSum : kStartedPartialSum;
    const int destination = is_long ? partial_sum : static_cast<int>(key);
    if (has_item) {
      const int item_index = item_count + __popc(item_mask & ((1u << lane) - 1));
      items[item_index] = {grad.get_row(pair.y), ends_sum ? destination : kNoDestination};
    }
    item_count += __popc(item_mask);
  }
  __syncwarp();
  return item_count;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, kBlocksPerSm)
    embed_backward_sorted(const __grid_constant__ EmbedBackwardSortedParameters parameters) {
  __shared__ WorkItem block_items[WARPS][2 * kMaxWindowSize];
  // Copies, so that each field is loaded once. References cost instructions, and make fp32 tables spill.
  const Gradient grad = parameters.grad;
  const SortedWindows windows = parameters.windows;
  const GradientTable table = parameters.table;
  const int window = blockIdx.x * WARPS + get_warp_index();
  const u32 channel = VECTOR_SIZE * (blockIdx.y * 32 + get_lane_index());
  WorkItem* const items = block_items[get_warp_index()];
  wait_grid_dependency();
  launch_dependents();
  if (window >= parameters.window_count) {
    const u32 token = window - parameters.window_count;
    if (parameters.position_table.data && token < grad.sequence_length && channel < grad.channel_count)
      add_across_batch(grad, parameters.position_table, token, channel);
    return;
  }

  const int item_count = list_work_items(grad, windows, window, items);
  if (channel >= grad.channel_count) return;

  TABLE_DTYPE::Bits* const table_column = table.data + channel;
  Accumulators<VECTOR_SIZE> accumulators;
#pragma unroll 1
  for (int first = 0; first < item_count; first += kTokensInFlight) {
    GradientVector rows[kTokensInFlight];
    TableVector old_values[kTokensInFlight];
#pragma unroll
    for (int i = 0; i < kTokensInFlight; ++i) {
      if (first + i >= item_count) continue;
      const WorkItem item = items[first + i];
      rows[i] = GradientVector::load(item.gradient_row + channel);
      if (item.destination >= 0) old_values[i] = TableVector::load(table_column + item.destination * table.row_stride);
    }
#pragma unroll
    for (int i = 0; i < kTokensInFlight; ++i) {
      if (first + i >= item_count) break;
      const int destination = items[first + i].destination;
      accumulators.add(rows[i]);
      if (destination == kNoDestination) continue;
      if (destination >= 0) {
        store_total(table_column + destination * table.row_stride, old_values[i], accumulators);
      } else {
        F32::Bits* const partial_sums = windows.get_partial_sums(window, destination == kStartedPartialSum);
        accumulators.round_to_vector<F32>().store(partial_sums + channel);
      }
      accumulators = {};
    }
  }
}
