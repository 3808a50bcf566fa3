// The output buffers of group_quantize, and what every kernel that quantizes writes to them for invalid group sizes.
#pragma once
#include "common/fp8_encoder.cuh"
#include "fp8/fp8_groups.cuh"

// A buffer that the layout lacks is null. make_output_fields in cudrv/ops/fp8/launch_fields.py fills this struct.
struct Outputs {
  u8* rowwise;
  float* rowwise_scales;
  u8* columnwise;
  float* columnwise_scales;
  int* row_groups;
  int* group_sizes;
  int* group_starts;
  i64 rowwise_scale_count;
  i64 columnwise_scale_count;
};

__device__ inline bool is_noop(const float* noop) { return noop && *noop == 1.0f; }

// Fills [begin, end). Called by all blocks with the same blockIdx.z, which have kThreadCount threads each.
template <int kThreadCount, class T>
__device__ inline void fill_range(T* buffer, i64 begin, i64 end, T value) {
  const i64 block = static_cast<i64>(blockIdx.y) * gridDim.x + blockIdx.x;
  const i64 step = static_cast<i64>(gridDim.y) * gridDim.x * kThreadCount;
#pragma unroll 1
  for (i64 i = begin + block * kThreadCount + threadIdx.x; i < end; i += step) buffer[i] = value;
}

// Reports the sizes, and makes every code and scale NaN. Called as fill_range is.
template <int kThreadCount, bool kRowwise, bool kColumnwise>
__device__ inline void invalidate_outputs(const Outputs& outputs, const Groups& groups, int column_count) {
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) report_invalid_sizes(groups);
  const i64 code_count = static_cast<i64>(groups.row_capacity()) * column_count;
  const float nan = __uint_as_float(kNanBits);
  if constexpr (kRowwise) {
    fill_range<kThreadCount>(outputs.rowwise, 0, code_count, kFp8NanCode);
    fill_range<kThreadCount>(outputs.rowwise_scales, 0, outputs.rowwise_scale_count, nan);
  }
  if constexpr (kColumnwise) {
    fill_range<kThreadCount>(outputs.columnwise, 0, code_count, kFp8NanCode);
    fill_range<kThreadCount>(outputs.columnwise_scales, 0, outputs.columnwise_scale_count, nan);
  }
}
