// A router's [tokens, top_k] expert ids and weights. A slot is one element of them, indexed in row-major order.
#pragma once
#include "common/bucket_sort.cuh"
#include "common/float_array.cuh"
#include "common/status.cuh"

constexpr int kDroppedId = -1;

struct Assignment {
  u32 expert;
  u32 index;
  FloatBits weight_bits;
  bool is_invalid;
};

// make_router_fields in cudrv/ops/moe/plan.py fills this struct.
struct RouterOutput {
  const void* ids;
  int id_bytes;
  i64 id_row_stride;
  FloatArray weights;
  i64 weight_row_stride;
  u32 top_k;
  u32 expert_count;
  i64 first_id;  // of this rank's experts
  i64 max_id;    // of all ranks' experts
  u64* status;
  u32 invalid_id_fault;

  __device__ i64 get_id_offset(u32 index) const { return index / top_k * id_row_stride + index % top_k; }

  // The index among this rank's experts, or kNoBucket.
  __device__ u32 get_expert(i64 id) const {
    const u64 expert = static_cast<u64>(id) - first_id;
    return expert < expert_count ? static_cast<u32>(expert) : kNoBucket;
  }

  // Returns whether the id is valid, and reports it if not.
  __device__ bool check_id(i64 id) const {
    const bool is_valid = kDroppedId <= id && id <= max_id;
    if (!is_valid) report_fault(status, invalid_id_fault, id);
    return is_valid;
  }

  // An invalid id is reported, and then dropped like kDroppedId or another rank's id.
  __device__ Assignment load(u32 index) const {
    const u32 token = index / top_k;
    const u32 slot = index % top_k;
    const FloatBits weight_bits = weights.data ? weights.load_bits(token * weight_row_stride + slot) : FloatBits{};
    const i64 id = load_index(ids, id_bytes, get_id_offset(index));
    return {get_expert(id), index, weight_bits, !check_id(id)};
  }

  __device__ u32 get_bucket(Assignment assignment) const { return assignment.expert; }
};
