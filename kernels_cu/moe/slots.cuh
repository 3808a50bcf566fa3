// What the kernels that read a routing's destinations share. A slot is one of a token's top_k copies.
#pragma once
#include "common/float_array.cuh"
#include "common/status.cuh"
#include "common/vector.cuh"

constexpr int kDroppedDestination = -1;
// The expert layer's route writes this for an id that it has already reported.
constexpr int kInvalidDestination = -2;

// make_destination_fields in cudrv/ops/moe/combine_plan.py fills this struct.
struct Destinations {
  const int* data;  // [token, slot]
  i64 token_stride;
  u32 top_k;
  u32 row_count;
  int reports_invalid;  // if 0, kInvalidDestination is not reported again
  u64* status;
  u32 fault;

  __device__ int load(u32 token, u32 slot) const { return data[token * token_stride + slot]; }
  __device__ bool is_row(int destination) const { return static_cast<u32>(destination) < row_count; }
  __device__ bool is_invalid(int destination) const {
    return !is_row(destination) && destination != kDroppedDestination;
  }

  __device__ void report_if_invalid(int destination) const {
    if (is_invalid(destination) && (reports_invalid || destination != kInvalidDestination))
      report_fault(status, fault, destination);
  }
};

// A matrix whose element type is a run-time parameter, as in FloatArray.
struct FloatOutput {
  void* data;
  int type;
  i64 row_stride;

  template <class T, int kCount>
  __device__ void store_as(i64 index, const float (&values)[kCount]) const {
    Vector<T, kCount>::round_to_vector(values).store(static_cast<typename T::Bits*>(data) + index);
  }

  template <int kCount>
  __device__ void store(u32 row, u32 column, const float (&values)[kCount]) const {
    const i64 index = row * row_stride + column;
    if (type == kFloatTypeBf16)
      store_as<Bf16>(index, values);
    else if (type == kFloatTypeF16)
      store_as<F16>(index, values);
    else
      store_as<F32>(index, values);
  }
};

// The routing weights, [token, slot]. If values.data is null, every weight is 1.
struct SlotWeights {
  FloatArray values;
  i64 token_stride;

  __device__ FloatBits load_bits(u32 token, u32 slot) const {
    return values.data ? values.load_bits(token * token_stride + slot) : FloatBits{};
  }

  __device__ float to_float(FloatBits bits) const { return values.data ? values.to_float(bits) : 1.0f; }
};

// The gradient of a slot's weight. `dot_product` is used only if the destination is a row.
__device__ inline void store_weight_gradient(const FloatOutput& gradients, const Destinations& destinations, u32 token,
                                             u32 slot, int destination, float dot_product) {
  const float fallback = destinations.is_invalid(destination) ? __uint_as_float(kNanBits) : 0.0f;
  const float gradient[1] = {destinations.is_row(destination) ? dot_product : fallback};
  gradients.store(token, slot, gradient);
}
