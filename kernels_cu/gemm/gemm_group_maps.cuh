// A tensor map for each group of a weight gradient's operands. Columnwise codes have the group's padded size as their
// pitch, which only the device knows.
#pragma once
#include "common/ptx.cuh"

constexpr int kGroupMapsAlignment = 128;

struct GroupMaps {
  TensorMap rows;
  TensorMap columns;
};

// The workspace holds one GroupMaps per group, from its first aligned address on.
__device__ inline GroupMaps& get_group_maps(const void* workspace, int group) {
  const u64 address = (reinterpret_cast<u64>(workspace) + kGroupMapsAlignment - 1) & -u64{kGroupMapsAlignment};
  return reinterpret_cast<GroupMaps*>(address)[group];
}

// Gives a map in shared memory another matrix of bytes. Its box, swizzle and further axes stay.
__device__ inline void replace_matrix(TensorMap& map, const void* data, u32 height, u32 width, u64 pitch) {
  asm volatile(
      "tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;"
      "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 0, %2;"
      "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], 1, %3;"
      "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], 0, %4;" ::"r"(get_shared_address(&map)),
      "l"(data), "r"(width), "r"(height), "l"(pitch)
      : "memory");
}

// Copies a map from shared to global memory. Called by a whole warp.
__device__ inline void release_tensor_map(TensorMap& target, const TensorMap& source) {
  asm volatile(
      "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;" ::"l"(
          &target),
      "r"(get_shared_address(&source))
      : "memory");
}

// Must precede a block's first use of a map that release_tensor_map wrote.
__device__ inline void acquire_tensor_map(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}
