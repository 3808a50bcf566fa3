// The sorted (key, token) pairs, divided into windows of equal size.
//
// A segment is a maximal range of pairs with one key. It is long if it extends into a third window. Each window has two
// rows of fp32 partial sums: one for a long segment that it continues, and one for a long segment that it starts.
#pragma once
#include "common/numeric.cuh"

constexpr u32 kNoKey = 0xFFFFFFFFu;
constexpr int kMaxWindowSize = 32;  // one pair per lane

struct SortedWindows {
  const uint2* pairs;
  F32::Bits* partial_sums;  // [window, 2, channel]
  u32 pair_count;
  u32 table_row_count;
  int window_size;
  u32 channel_count;

  // `offset` may be outside the window. The key is kNoKey outside the pairs, and where it is not a row of the table.
  __device__ uint2 load_pair(int window, int offset) const {
    const u32 index = window * window_size + offset;
    const uint2 pair = index < pair_count ? pairs[index] : uint2{kNoKey, 0};
    return {pair.x < table_row_count ? pair.x : kNoKey, pair.y};
  }

  __device__ u32 load_key(int window, int offset = 0) const { return load_pair(window, offset).x; }

  __device__ F32::Bits* get_partial_sums(int window, bool starts_segment) const {
    return partial_sums + (2ll * window + starts_segment) * channel_count;
  }
};
