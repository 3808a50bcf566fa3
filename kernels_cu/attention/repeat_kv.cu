// out[b, q] = kv[b, q / group_size]. With a group size of 1 it is a copy between any two layouts.
//
// blockIdx.x and threadIdx.y select a row of kv, and blockIdx.y and threadIdx.x a vector of that row. A thread loads
// its vector once and stores it to every head of the group.
//
// Variant: DTYPE (only its size matters), VECTOR_SIZE, THREADS (the maximum per block).
#include "attention/head_layout.cuh"
#include "common/vector.cuh"

static_assert(VECTOR_SIZE * sizeof(DTYPE::Bits) <= 16, "a vector is one memory access");
static_assert(THREADS <= 1024);

struct RepeatKvParameters {
  const DTYPE::Bits* kv;
  DTYPE::Bits* out;
  HeadLayout layout;
};

extern "C" __global__ void __launch_bounds__(THREADS) repeat_kv(const __grid_constant__ RepeatKvParameters parameters) {
  const HeadLayout layout = parameters.layout;
  const u32 column = VECTOR_SIZE * (blockIdx.y * blockDim.x + threadIdx.x);
  const u32 row = blockIdx.x * blockDim.y + threadIdx.y;
  wait_grid_dependency();
  launch_dependents();
  if (column >= layout.head_dim || row >= layout.row_count) return;

  const RowOffsets offsets = layout.get_row_offsets(row);
  const auto vector = Vector<DTYPE, VECTOR_SIZE>::load(parameters.kv + offsets.kv + column);
  DTYPE::Bits* target = parameters.out + (offsets.query + column);
  for (u32 head = 0; head < layout.group_size; ++head) {
    vector.store_streaming(target);
    target += layout.query_strides.head;
  }
}
