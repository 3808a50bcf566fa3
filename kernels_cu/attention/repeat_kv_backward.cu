// out[b, h] = the sum of grad[b, q] over the query heads q of KV head h, in head order, in fp32, rounded once.
//
// blockIdx.x and threadIdx.y select a row of out, and blockIdx.y and threadIdx.x a vector of that row.
//
// Variant: DTYPE, VECTOR_SIZE, THREADS (the maximum per block).
#include "attention/head_layout.cuh"
#include "common/vector.cuh"

static_assert(VECTOR_SIZE * sizeof(DTYPE::Bits) <= 16, "a vector is one memory access");
static_assert(THREADS <= 1024);

constexpr int kHeadsInFlight = 8;

struct RepeatKvBackwardParameters {
  DTYPE::Bits* out;
  const DTYPE::Bits* grad;
  HeadLayout layout;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    repeat_kv_backward(const __grid_constant__ RepeatKvBackwardParameters parameters) {
  const HeadLayout& layout = parameters.layout;
  const u32 column = VECTOR_SIZE * (blockIdx.y * blockDim.x + threadIdx.x);
  const u32 row = blockIdx.x * blockDim.y + threadIdx.y;
  const RowOffsets offsets = layout.get_row_offsets(row);
  wait_grid_dependency();
  launch_dependents();
  if (column >= layout.head_dim || row >= layout.row_count) return;

  const auto get_head_address = [&](int head) {
    return parameters.grad + offsets.query + column + head * layout.query_strides.head;
  };
  Accumulators<VECTOR_SIZE> accumulators;
  accumulators.add_rows<DTYPE, kHeadsInFlight>(layout.group_size, get_head_address);
  accumulators.round_to_vector<DTYPE>().store(parameters.out + offsets.kv + column);
}
