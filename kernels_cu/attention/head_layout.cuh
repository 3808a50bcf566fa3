// The layout of a KV tensor, [batch, kv_heads, seq, head_dim], and of a query tensor with `group_size` times the heads.
#pragma once
#include "common/ptx.cuh"

// In elements.
struct HeadStrides {
  i64 sequence;
  i64 head;
  i64 token;

  __device__ i64 get_offset(u32 sequence_index, u32 head_index, u32 token_index) const {
    return sequence_index * sequence + head_index * head + token_index * token;
  }
};

struct RowOffsets {
  i64 kv;
  i64 query;  // in the first query head of the group
};

struct HeadLayout {
  u32 row_count;  // batch * kv_head_count * sequence_length
  u32 head_dim;
  u32 sequence_length;
  u32 kv_head_count;
  u32 group_size;
  HeadStrides kv_strides;
  HeadStrides query_strides;

  __device__ RowOffsets get_row_offsets(u32 row) const {
    const u32 token = row % sequence_length;
    const u32 kv_head = row / sequence_length % kv_head_count;
    const u32 sequence = row / sequence_length / kv_head_count;
    return {kv_strides.get_offset(sequence, kv_head, token),
            query_strides.get_offset(sequence, kv_head * group_size, token)};
  }
};
