// Adds the per-tile column sums of fp8_quantize into one row per group.
//
// blockIdx.x selects the group and blockIdx.y a range of columns, four per threadIdx.x. Thread row y adds the tiles
// y, y + blockDim.y, ... in order, and row 0 then adds the thread rows in order, so the result is deterministic.
//
// Variant: DTYPE (the output type), ALIGNED, THREADS.
#include "common/numeric.cuh"
#include "fp8/fp8_groups.cuh"

static_assert(THREADS % 32 == 0);

struct DbiasParameters {
  const float* tile_sums;  // [row tile, column]
  const int* group_starts;
  int column_count;
  DTYPE::Bits* dbias;
};

extern "C" __global__ void __launch_bounds__(THREADS) fp8_dbias(const __grid_constant__ DbiasParameters parameters) {
  constexpr int kLoadsInFlight = 4;
  __shared__ float4 partial_sums[THREADS];
  wait_grid_dependency();
  launch_dependents();

  const i64 group = blockIdx.x;
  const int column_count = parameters.column_count;
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  const int begin_tile = parameters.group_starts[group] / kTile;
  const int end_tile = parameters.group_starts[group + 1] / kTile;
  const bool has_valid_sizes = parameters.group_starts[gridDim.x] >= 0;

  float sums[4] = {};
  if (has_valid_sizes && column < column_count) {
    for (int first_tile = begin_tile + threadIdx.y; first_tile < end_tile; first_tile += kLoadsInFlight * blockDim.y) {
      Words<4> terms[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const i64 tile = first_tile + i * blockDim.y;
        const u32* address = reinterpret_cast<const u32*>(parameters.tile_sums + tile * column_count + column);
        terms[i] = tile < end_tile ? load_words<ALIGNED, 4>(address) : Words<4>{};
      }
#pragma unroll
      for (const auto& term : terms) {
#pragma unroll
        for (int c = 0; c < 4; ++c) sums[c] += F32::get(term.word, c);
      }
    }
  }

  partial_sums[threadIdx.y * blockDim.x + threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (threadIdx.y > 0 || column >= column_count) return;
  for (int y = 1; y < blockDim.y; ++y) {
    const float4 partial_sum = partial_sums[y * blockDim.x + threadIdx.x];
    sums[0] += partial_sum.x;
    sums[1] += partial_sum.y;
    sums[2] += partial_sum.z;
    sums[3] += partial_sum.w;
  }
  if (!has_valid_sizes) {
#pragma unroll
    for (float& sum : sums) sum = __uint_as_float(kNanBits);
  }
  store_words<ALIGNED>(parameters.dbias + group * column_count + column, round_quad<DTYPE>(sums));
}
