// Sets the tile counter of the next launch, group_gemm.cu. The grid is one thread.
#include "common/ptx.cuh"

struct SetCounterParameters {
  u32* counter;
  u32 value;
};

extern "C" __global__ void set_counter(const __grid_constant__ SetCounterParameters parameters) {
  // The GEMM then starts as early as it would without this launch. It waits before it claims a tile.
  launch_dependents();
  wait_grid_dependency();
  *parameters.counter = parameters.value;
}
