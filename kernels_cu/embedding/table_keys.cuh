// A token's key is the table row that it uses: its id in the token table, or its position in the position table.
#pragma once
#include "common/status.cuh"

// The keys of [batch, seq] tokens.
struct TableKeys {
  const void* values;  // the ids, or each sequence's first position, or null if every sequence begins at `start`
  i64 sequence_stride;
  i64 start;
  int value_bytes;
  bool is_position;
  u32 row_count;  // of the table
  u32 fault;

  __device__ i64 load_value(u32 sequence, u32 token) const {
    return load_index(values, value_bytes, sequence * sequence_stride + (is_position ? 0 : token));
  }

  // The result is not validated.
  __device__ i64 load(u32 sequence, u32 token) const {
    return static_cast<u64>(values ? load_value(sequence, token) : start) + (is_position ? token : 0);
  }

  // As `load`, for indices into the flattened [batch, seq]. With no branch between them, the loads are in flight
  // together.
  template <int kCount>
  __device__ void load_all(i64 (&keys)[kCount], const u32 (&flat_tokens)[kCount], u32 sequence_length) const {
    i64 offsets[kCount];
    u32 increments[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u32 sequence = flat_tokens[i] / sequence_length, token = flat_tokens[i] % sequence_length;
      offsets[i] = sequence * sequence_stride + (is_position ? 0 : token);
      increments[i] = is_position ? token : 0;
    }
    if (!values) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) keys[i] = start;
    } else if (value_bytes == 8) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) keys[i] = load_index(values, 8, offsets[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) keys[i] = load_index(values, 4, offsets[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) keys[i] = static_cast<u64>(keys[i]) + increments[i];
  }

  __device__ bool is_valid(i64 key) const { return static_cast<u64>(key) < row_count; }

  // Returns a valid key unchanged. Reports any other, and returns `row_count`.
  __device__ u32 check_key(i64 key, u64* status) const {
    if (is_valid(key)) return key;
    report_fault(status, fault, key);
    return row_count;
  }
};
