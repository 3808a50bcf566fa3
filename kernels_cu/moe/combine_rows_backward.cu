// The gradients of combine_rows. With d = destinations[token, slot]:
//   grad_rows[d] = weights[token, slot] * grad_y[token]
//   grad_weights[token, slot] = <rows[d], grad_y[token]>, unless there are no weights
//
// A block processes one slot. A token's blocks are consecutive, so they share grad_y through L2. Thread t takes the
// vectors t, t + blockDim.x, ... and sums in that order. The lanes and then the warps are added in a fixed order.
//
// Variant: DTYPE (of rows and grad_rows), GRAD_DTYPE (of grad_y), VECTOR_SIZE, THREADS (the maximum).
#include "moe/slots.cuh"

constexpr int kVectorsInFlight = 4;

using RowVector = Vector<DTYPE, VECTOR_SIZE>;
using GradVector = Vector<GRAD_DTYPE, VECTOR_SIZE>;

struct CombineBackwardParameters {
  const GRAD_DTYPE::Bits* grad_y;
  i64 grad_y_stride;
  const DTYPE::Bits* rows;  // null without weights
  i64 row_stride;
  Destinations destinations;
  SlotWeights weights;
  DTYPE::Bits* grad_rows;
  i64 grad_row_stride;
  FloatOutput grad_weights;
  u32 column_count;
};

// Writes this thread's vectors of grad_rows[destination], and returns its part of the dot product.
__device__ inline float process_row(const CombineBackwardParameters& parameters, u32 token, int destination,
                                    FloatBits weight_bits) {
  const GRAD_DTYPE::Bits* grad_y = parameters.grad_y + token * parameters.grad_y_stride;
  const i64 row_offset = destination * parameters.row_stride;
  DTYPE::Bits* grad_row = parameters.grad_rows + destination * parameters.grad_row_stride;
  const u32 step = blockDim.x * VECTOR_SIZE;
  float sum = 0.0f;
#pragma unroll 1
  for (u32 first = threadIdx.x * VECTOR_SIZE; first < parameters.column_count; first += kVectorsInFlight * step) {
    GradVector grads[kVectorsInFlight] = {};
    RowVector values[kVectorsInFlight] = {};
#pragma unroll
    for (int v = 0; v < kVectorsInFlight; ++v) {
      const u32 column = first + v * step;
      const bool has_column = column < parameters.column_count;
      if (has_column) grads[v] = GradVector::load(grad_y + column);
      if (has_column && parameters.rows) values[v] = RowVector::load(parameters.rows + row_offset + column);
    }
    const float weight = parameters.weights.to_float(weight_bits);
#pragma unroll
    for (int v = 0; v < kVectorsInFlight; ++v) {
      float products[VECTOR_SIZE];
#pragma unroll
      for (int i = 0; i < VECTOR_SIZE; ++i) {
        products[i] = __fmul_rn(weight, grads[v][i]);
        sum = fmaf(values[v][i], grads[v][i], sum);
      }
      const u32 column = first + v * step;
      if (column < parameters.column_count) RowVector::round_to_vector(products).store(grad_row + column);
    }
  }
  return sum;
}

// Called by a whole block. Only thread 0 gets the result.
__device__ inline float sum_over_block(float value) {
  __shared__ float warp_sums[THREADS / 32];
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kFullMask, value, distance);
  if (get_lane_index() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < blockDim.x / 32; ++warp) value += warp_sums[warp];
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    combine_rows_backward(const __grid_constant__ CombineBackwardParameters parameters) {
  const Destinations& destinations = parameters.destinations;
  const u32 token = blockIdx.x / destinations.top_k;
  const u32 slot = blockIdx.x % destinations.top_k;
  wait_grid_dependency();
  launch_dependents();

  const int destination = destinations.load(token, slot);
  const FloatBits weight_bits = parameters.weights.load_bits(token, slot);
  const float thread_sum =
      destinations.is_row(destination) ? process_row(parameters, token, destination, weight_bits) : 0.0f;
  if (threadIdx.x == 0) destinations.report_if_invalid(destination);
  if (!parameters.grad_weights.data) return;
  const float dot_product = sum_over_block(thread_sum);
  if (threadIdx.x == 0)
    store_weight_gradient(parameters.grad_weights, destinations, token, slot, destination, dot_product);
}
