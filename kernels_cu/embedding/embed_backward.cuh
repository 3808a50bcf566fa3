// The operands of the embedding's backward kernels. Each kernel adds sums of gradient rows into rows of a table, and
// each element of the table is updated by one thread.
//
// Variant: DTYPE (of the gradient), TABLE_DTYPE, VECTOR_SIZE.
#pragma once
#include "common/vector.cuh"

static_assert(kIsSame<TABLE_DTYPE, DTYPE> || kIsSame<TABLE_DTYPE, F32>, "a table has the gradient's type, or fp32");
static_assert(VECTOR_SIZE * sizeof(DTYPE::Bits) <= 16, "a gradient vector is one memory access");

using GradientVector = Vector<DTYPE, VECTOR_SIZE>;
using TableVector = Vector<TABLE_DTYPE, VECTOR_SIZE>;

// [batch, seq, channels]
struct Gradient {
  const DTYPE::Bits* data;
  i64 sequence_stride;
  i64 token_stride;
  u32 batch_size;
  u32 sequence_length;
  u32 channel_count;

  __device__ const DTYPE::Bits* get_row(u32 sequence, u32 token) const {
    return data + sequence * sequence_stride + token * token_stride;
  }

  // `flat_token` indexes the flattened [batch, seq].
  __device__ const DTYPE::Bits* get_row(u32 flat_token) const {
    return get_row(flat_token / sequence_length, flat_token % sequence_length);
  }
};

// dwte or dwpe.
struct GradientTable {
  TABLE_DTYPE::Bits* data;
  i64 row_stride;
};

// The caller loads `old_values` early, so that the load overlaps those of the gradient.
__device__ inline void store_total(TABLE_DTYPE::Bits* address, const TableVector& old_values,
                                   Accumulators<VECTOR_SIZE> accumulators) {
  accumulators.add(old_values);
  accumulators.round_to_vector<TABLE_DTYPE>().store(address);
}

// Adds grad[:, token] into row `token` of `table`. When all sequences have one start, positions need no grouping.
__device__ inline void add_across_batch(const Gradient& grad, const GradientTable& table, u32 token, u32 channel) {
  constexpr int kSequencesInFlight = 8;
  TABLE_DTYPE::Bits* const target = table.data + token * table.row_stride + channel;
  const TableVector old_values = TableVector::load(target);
  Accumulators<VECTOR_SIZE> accumulators;
  const auto get_address = [&](int sequence) {
    return grad.data + sequence * grad.sequence_stride + token * grad.token_stride + channel;
  };
  accumulators.add_rows<DTYPE, kSequencesInFlight>(grad.batch_size, get_address);
  store_total(target, old_values, accumulators);
}
