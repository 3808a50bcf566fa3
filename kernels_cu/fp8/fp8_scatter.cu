// 1D rowwise quantization of routed tokens. A token is read and quantized once, and written to each of its rows.
//
// The result is that of fp8_quantize with gather=source_rows, for any contents of the routing: `destinations` is only
// a hint, and its `starts` is not read. Each block builds the table of fp8_group_table.cuh, and has one of three roles:
//   row      a lane per packed row. If the row is not among its token's destinations, the warp quantizes it. That does
//            not happen with an unmodified routing.
//   padding  `padding_split` warps per group and segment write the padding rows. Those of one extra group write
//            row_groups past the last group.
//   token    a warp per token and segment. Lane i checks that destination i is a real row whose source is this token.
// So each real row is written by exactly one role, and no block depends on another.
//
// A segment is kSegmentColumns columns, 16 per lane, so eight lanes share a scale. Warps are indexed by segment first.
// With `token_scales`, token warps store their scales there, and fp8_spread_scales.cu copies them to the rows.
//
// Variant: DTYPE and FP8 (types), WARPS.
#include "fp8/fp8_group_table.cuh"
#include "fp8/fp8_layout.cuh"
#include "fp8/fp8_output.cuh"

constexpr int kSegmentColumns = 512;
constexpr int kMaxTopK = 32;
constexpr int kPaddingRowsPerStep = 8;
constexpr int kThreads = 32 * WARPS;
constexpr int kMinBlocksPerSm = 40 / WARPS;  // at most 48 registers
constexpr int kLaneColumns = kSegmentColumns / 32;
constexpr int kLanesPerScale = kTile / kLaneColumns;

static_assert(kLaneColumns == 16, "a lane stores one 16-byte vector of codes");
static_assert(kMaxTopK <= 32, "a lane holds one destination");
static_assert(kPaddingRowsPerStep == kLanesPerScale, "the lanes that share a scale store it for one padding row each");

using Encoder = BlockEncoder<DTYPE, FP8>;
using Values = Vector<DTYPE, kLaneColumns>;

struct ScatterParameters {
  Groups groups;  // with int32 sizes, and token_count * top_k input rows
  u32 column_count;
  u32 segment_count;
  u32 token_count;
  u32 top_k;
  u32 padding_split;
  u32 first_padding_block;
  u32 first_token_block;
  u32 invalid_index_fault;
  const DTYPE::Bits* x;
  i64 row_stride;
  const int* source_rows;
  const int* destinations;
  float* token_scales;  // null, or [token, 4 * segment_count]
  const float* noop;
  ScaleConfig scale_config;
  Outputs outputs;
};

// A row's scales: the offset of the first, and the stride between them.
struct RowScales {
  i64 offset;
  u32 stride;
};

__device__ inline RowScales locate_scales(const ScatterParameters& parameters, const GroupExtent& group, u32 row) {
  const Groups& groups = parameters.groups;
  const u32 first_row = groups.is_deepgemm ? 0 : group.begin.padded;
  const u32 row_count = groups.is_deepgemm ? groups.row_capacity() : group.end.padded - group.begin.padded;
  return {get_rowwise_scale_offset(first_row, row_count, row, 0, parameters.column_count), row_count};
}

__device__ inline RowScales shuffle_scales(RowScales scales, int source_lane) {
  return {__shfl_sync(kFullMask, scales.offset, source_lane), __shfl_sync(kFullMask, scales.stride, source_lane)};
}

// Accesses this lane's columns of a segment.
struct Segment {
  const ScatterParameters& parameters;
  u32 column;

  __device__ Segment(const ScatterParameters& parameters, u32 index)
      : parameters(parameters), column(index * kSegmentColumns + get_lane_index() * kLaneColumns) {}

  __device__ Values load_values(u32 token) const {
    return column < parameters.column_count ? Values::load(parameters.x + token * parameters.row_stride + column)
                                            : Values{};
  }

  __device__ u8* get_codes(u32 row) const {
    return parameters.outputs.rowwise + column + static_cast<u64>(row) * parameters.column_count;
  }

  __device__ void store_codes(u32 row, Words<4> codes) const {
    if (column < parameters.column_count) store_streaming_words(get_codes(row), codes);
  }

  __device__ void clear_codes(u32 first_row, u32 row_count) const {
    if (column >= parameters.column_count) return;
    u8* target = get_codes(first_row);
#pragma unroll 1
    for (u32 r = 0; r < row_count; ++r) {
      store_streaming_words(target, {});
      target += parameters.column_count;
    }
  }

  __device__ void store_scale(RowScales scales, float scale_inv) const {
    const u32 column_tile = column / kTile;
    if (column_tile * kTile < parameters.column_count)
      parameters.outputs.rowwise_scales[scales.offset + static_cast<u64>(column_tile) * scales.stride] = scale_inv;
  }
};

// Each lane names a padded row and its token, which is ignored unless it is below token_count. Returns a mask of the
// lanes whose row is among the token's destinations. Adjacent lanes read one token's, so that the loads coalesce.
__device__ inline u32 find_listed_rows(const ScatterParameters& parameters, u32 lane_row, u32 lane_token) {
  const u32 slot_count_log2 = 32 - __clz(parameters.top_k - 1);
  const u32 slot = get_lane_index() & ((1u << slot_count_log2) - 1);
  u32 listed_mask = 0;
#pragma unroll 8
  for (u32 step = 0; step < 1u << slot_count_log2; ++step) {
    const u32 source_lane = (32 * step + get_lane_index()) >> slot_count_log2;
    const u32 row = __shfl_sync(kFullMask, lane_row, source_lane);
    const u32 token = __shfl_sync(kFullMask, lane_token, source_lane);
    // The index is clamped, since a branch would serialize the loads.
    const bool is_in_range = token < parameters.token_count && slot < parameters.top_k;
    const u32 destination = parameters.destinations[is_in_range ? token * parameters.top_k + slot : 0];
    listed_mask |= static_cast<u32>(is_in_range & (destination == row)) << source_lane;
  }
  return __reduce_or_sync(kFullMask, listed_mask);
}

// A warp quantizes one whole row. A token that is not a row of x gives NaN.
__device__ inline void quantize_row(const ScatterParameters& parameters, u32 token, u32 row, RowScales scales) {
  const Encoder encoder = {parameters.scale_config};
  const bool is_valid = token < parameters.token_count;
  if (!is_valid && get_lane_index() == 0)
    report_fault(parameters.groups.status, parameters.invalid_index_fault, static_cast<int>(token));
#pragma unroll 1
  for (u32 segment_index = 0; segment_index < parameters.segment_count; ++segment_index) {
    const Segment segment(parameters, segment_index);
    const Values values = is_valid ? segment.load_values(token) : Values::make_nan();
    const auto encoded = encoder.encode_vector<kLanesPerScale>(values);
    segment.store_codes(row, encoded.codes);
    if (get_lane_index() % kLanesPerScale == 0) segment.store_scale(scales, encoded.scale_inv);
  }
}

// Returns false if the launch is to do nothing.
__device__ inline bool wait_for_inputs(const ScatterParameters& parameters) {
  wait_grid_dependency();
  launch_dependents();
  return !is_noop(parameters.noop);
}

// Each role returns false if the group sizes are invalid, for the whole block.
__device__ inline bool run_row_block(const ScatterParameters& parameters) {
  const Groups& groups = parameters.groups;
  const u32 packed_row = blockIdx.x * kThreads + threadIdx.x;
  if (!wait_for_inputs(parameters)) return true;
  const u32 token = packed_row < groups.input_row_count ? parameters.source_rows[packed_row] : 0;
  if (!build_group_table<WARPS>(groups)) return false;

  const bool is_real = packed_row < group_table[groups.count].packed;
  const GroupExtent group = find_group<&GroupStart::packed>(groups.count, packed_row);
  const u32 row = group.begin.padded + (packed_row - group.begin.packed);
  if (is_real && parameters.outputs.row_groups) parameters.outputs.row_groups[row] = group.index;

  const u32 unlisted_mask = __ballot_sync(kFullMask, is_real) & ~find_listed_rows(parameters, row, token);
#pragma unroll 1
  for (u32 mask = unlisted_mask; mask; mask &= mask - 1) {
    const int source_lane = __ffs(mask) - 1;
    const RowScales scales = shuffle_scales(locate_scales(parameters, group, row), source_lane);
    quantize_row(parameters, __shfl_sync(kFullMask, token, source_lane), __shfl_sync(kFullMask, row, source_lane),
                 scales);
  }
  return true;
}

// For the index groups.count, writes only the total.
__device__ inline void store_group(const ScatterParameters& parameters, u32 group, bool has_valid_sizes) {
  const Outputs& outputs = parameters.outputs;
  const bool is_total = group == parameters.groups.count;
  outputs.group_starts[group] = is_total && !has_valid_sizes ? -1 : static_cast<int>(group_table[group].padded);
  if (!is_total) outputs.group_sizes[group] = to_stored_size(static_cast<int>(get_group_extent(group).size()));
}

__device__ inline bool run_padding_block(const ScatterParameters& parameters) {
  const Groups& groups = parameters.groups;
  const u32 lane = get_lane_index();
  const u32 warp_index = (blockIdx.x - parameters.first_padding_block) * WARPS + get_warp_index();
  const u32 warps_per_group = parameters.padding_split * parameters.segment_count;
  const u32 group_index = warp_index / warps_per_group;
  const u32 warp_in_group = warp_index % warps_per_group;
  const u32 split_index = warp_in_group / parameters.segment_count;
  const Segment segment(parameters, warp_in_group % parameters.segment_count);
  const Encoder encoder = {parameters.scale_config};
  const float scale_inv = Encoder::invert_scale(encoder.compute_scale(encoder.config.epsilon));
  if (!wait_for_inputs(parameters)) return true;
  const bool has_valid_sizes = build_group_table<WARPS>(groups);
  if (group_index > groups.count) return has_valid_sizes;

  if (warp_in_group == 0 && lane == 0) store_group(parameters, group_index, has_valid_sizes);
  if (!has_valid_sizes) return false;
  u32 begin_row = group_table[group_index].padded;
  u32 end_row = groups.row_capacity();
  if (group_index < groups.count) {
    const GroupExtent group = get_group_extent(group_index);
    begin_row += group.size();
    end_row = group.end.padded;
#pragma unroll 1
    for (u32 first_row = begin_row + split_index * kPaddingRowsPerStep; first_row < end_row;
         first_row += parameters.padding_split * kPaddingRowsPerStep) {
      segment.clear_codes(first_row, min(end_row - first_row, kPaddingRowsPerStep));
      const u32 lane_row = first_row + lane % kLanesPerScale;
      if (lane_row < end_row) segment.store_scale(locate_scales(parameters, group, lane_row), scale_inv);
    }
  }
  if (!parameters.outputs.row_groups) return true;
#pragma unroll 1
  for (u32 row = begin_row + 32 * warp_in_group + lane; row < end_row; row += 32 * warps_per_group)
    parameters.outputs.row_groups[row] = -1;
  return true;
}

__device__ inline bool run_token_block(const ScatterParameters& parameters) {
  const u32 lane = get_lane_index();
  const u32 warp_index = (blockIdx.x - parameters.first_token_block) * WARPS + get_warp_index();
  const u32 token = warp_index / parameters.segment_count;
  const Segment segment(parameters, warp_index % parameters.segment_count);
  // The last block's surplus warps load a valid token, and exit once they have helped to build the table.
  const u32 loaded_token = min(token, parameters.token_count - 1);
  if (!wait_for_inputs(parameters)) return true;
  const u32 lane_row = lane < parameters.top_k ? parameters.destinations[loaded_token * parameters.top_k + lane] : -1;
  const Values values = segment.load_values(loaded_token);
  if (!build_group_table<WARPS>(parameters.groups)) return false;
  if (token >= parameters.token_count) return true;

  const GroupExtent group = find_group<&GroupStart::padded>(parameters.groups.count, lane_row);
  const u32 row_in_group = lane_row - group.begin.padded;
  const u32 source_row = row_in_group < group.size() ? parameters.source_rows[group.begin.packed + row_in_group] : -1;
  const auto encoded = Encoder{parameters.scale_config}.encode_vector<kLanesPerScale>(values);

  const u32 slot_mask = __ballot_sync(kFullMask, source_row == token);
  for (u32 mask = slot_mask; mask; mask &= mask - 1)
    segment.store_codes(__shfl_sync(kFullMask, lane_row, __ffs(mask) - 1), encoded.codes);
  if (parameters.token_scales) {
    constexpr int kScalesPerSegment = kSegmentColumns / kTile;
    const i64 index = static_cast<i64>(warp_index) * kScalesPerSegment + lane / kLanesPerScale;
    if (lane % kLanesPerScale == 0) parameters.token_scales[index] = encoded.scale_inv;
    return true;
  }
  // The lanes that share a scale store it for one destination each.
  const RowScales lane_scales = locate_scales(parameters, group, lane_row);
#pragma unroll 1
  for (u32 first_slot = 0; first_slot < parameters.top_k; first_slot += kLanesPerScale) {
    const u32 slot = first_slot + lane % kLanesPerScale;
    const RowScales scales = shuffle_scales(lane_scales, slot);
    if (slot_mask >> slot & 1) segment.store_scale(scales, encoded.scale_inv);
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    fp8_scatter(const __grid_constant__ ScatterParameters parameters) {
  bool has_valid_sizes;
  if (blockIdx.x >= parameters.first_token_block)
    has_valid_sizes = run_token_block(parameters);
  else if (blockIdx.x >= parameters.first_padding_block)
    has_valid_sizes = run_padding_block(parameters);
  else
    has_valid_sizes = run_row_block(parameters);
  if (has_valid_sizes) return;

  const Outputs& outputs = parameters.outputs;
  if (outputs.row_groups) fill_range<kThreads>(outputs.row_groups, 0, parameters.groups.row_capacity(), -1);
  invalidate_outputs<kThreads, true, false>(outputs, parameters.groups, parameters.column_count);
}
