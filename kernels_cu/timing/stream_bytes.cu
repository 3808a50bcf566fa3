// Only loads and stores bytes: the bandwidth baseline for memory-bound kernels.
//
// A block reads READS and writes WRITES consecutive chunks of THREADS 16-byte vectors, one vector per thread.
//
// Variant: READS, WRITES, THREADS.
#include "common/ptx.cuh"

static_assert(READS >= 1 && WRITES >= 1, "the compiler would remove loads that reach no store");
static_assert(THREADS <= 1024);

struct StreamBytesParameters {
  const uint4* source;
  uint4* target;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    stream_bytes(const __grid_constant__ StreamBytesParameters parameters) {
  wait_grid_dependency();
  launch_dependents();
  const i64 block = blockIdx.x;
  uint4 checksum = {};
#pragma unroll
  for (int chunk = 0; chunk < READS; ++chunk) {
    const uint4 vector = parameters.source[(block * READS + chunk) * THREADS + threadIdx.x];
    checksum = {checksum.x ^ vector.x, checksum.y ^ vector.y, checksum.z ^ vector.z, checksum.w ^ vector.w};
  }
#pragma unroll
  for (int chunk = 0; chunk < WRITES; ++chunk)
    parameters.target[(block * WRITES + chunk) * THREADS + threadIdx.x] = checksum;
}
