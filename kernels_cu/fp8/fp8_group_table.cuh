// A table in shared memory of every group's first packed row and first padded row, built from int32 group sizes.
//
// It serves a warp that looks up a different row in each lane. fp8_groups.cuh looks up one tile per warp.
#pragma once
#include "fp8/fp8_groups.cuh"

struct alignas(8) GroupStart {
  u32 packed;
  u32 padded;

  __device__ GroupStart operator+(GroupStart other) const { return {packed + other.packed, padded + other.padded}; }
};

// Dynamic shared memory, with an entry per group and then one for the totals.
extern __shared__ GroupStart group_table[];

constexpr int kGroupTableEntryBytes = 8;
static_assert(sizeof(GroupStart) == kGroupTableEntryBytes);

struct GroupExtent {
  u32 index;
  GroupStart begin;
  GroupStart end;

  __device__ u32 size() const { return end.packed - begin.packed; }
};

__device__ inline GroupExtent get_group_extent(u32 group) {
  return {group, group_table[group], group_table[group + 1]};
}

// One pass of build_group_table, over two groups per thread. Returns whether the sizes are valid so far.
template <int kWarpCount>
__device__ inline bool scan_size_pairs(const Groups& groups, u32 first_group, GroupStart pass_start) {
  __shared__ __align__(16) GroupStart warp_totals[kWarpCount];
  const u32 group = first_group + 2 * threadIdx.x;
  const u32* sizes = static_cast<const u32*>(groups.sizes) + group;
  const u32 first_size = group < groups.count ? sizes[0] : 0;
  const u32 second_size = group + 1 < groups.count ? sizes[1] : 0;
  const u32 padding_mask = groups.tile_height() - 1;
  const auto count_rows = [&](u32 size) { return GroupStart{size, (size + padding_mask) & ~padding_mask}; };
  const GroupStart second_rows = count_rows(second_size);
  const GroupStart thread_total = count_rows(first_size) + second_rows;
  const GroupStart warp_prefix = {warp_inclusive_sum(thread_total.packed), warp_inclusive_sum(thread_total.padded)};
  if (get_lane_index() == 31) warp_totals[threadIdx.x / 32] = warp_prefix;
  __syncthreads();

  GroupStart second_end = pass_start + warp_prefix;
#pragma unroll
  for (int warp = 0; warp < kWarpCount - 1; ++warp) {
    const GroupStart warp_total = warp_totals[warp];
    if (threadIdx.x >= 32 * (warp + 1)) second_end = second_end + warp_total;
  }
  const GroupStart first_end = {second_end.packed - second_rows.packed, second_end.padded - second_rows.padded};
  if (group == 0) group_table[0] = {};
  if (group < groups.count) group_table[group + 1] = first_end;
  if (group + 1 < groups.count) group_table[group + 2] = second_end;
  // input_row_count is at most 2^30, so with sizes up to that, the first sum that exceeds it has not overflowed.
  return !__syncthreads_or(max(second_end.packed, max(first_size, second_size)) > groups.input_row_count);
}

// Called by a whole block of kWarpCount warps. Returns whether the sizes are valid; if not, the sums are modulo 2^32.
// Valid sizes fit groups.tile_capacity, which for device sizes is the worst case.
template <int kWarpCount>
__device__ inline bool build_group_table(const Groups& groups) {
  static_assert(kWarpCount > 0 && kWarpCount <= 32);
  constexpr u32 kGroupsPerPass = 2 * 32 * kWarpCount;
  bool is_valid = true;
  GroupStart pass_start = {};
#pragma unroll 1
  for (u32 first_group = 0;;) {
    is_valid &= scan_size_pairs<kWarpCount>(groups, first_group, pass_start);
    first_group += kGroupsPerPass;
    if (first_group >= groups.count) return is_valid;
    pass_start = group_table[first_group];
  }
}

// The last group whose kOrder start is at most `row`. There must be at least one group.
template <u32 GroupStart::* kOrder>
__device__ inline GroupExtent find_group(u32 group_count, u32 row) {
  u32 group = 0;
#pragma unroll 1
  for (u32 candidate_count = group_count; candidate_count > 1; candidate_count -= candidate_count / 2) {
    const u32 middle = group + candidate_count / 2;
    if (group_table[middle].*kOrder <= row) group = middle;
  }
  return get_group_extent(group);
}
