// Integer aliases, warp reductions, and one wrapper for each synchronization and TMA instruction.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kFullMask = 0xFFFFFFFFu;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

__device__ inline int get_lane_index() { return threadIdx.x % 32; }

// Reads the lane index again at each call. Nothing that depends on it then occupies a register across an enclosing
// loop.
__device__ inline int read_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(static_cast<u32>(lane) < 32);
  return lane;
}

// True in one lane of a converged warp, and always the same one.
__device__ inline bool elect_lane() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

// The shuffle tells the compiler that the value is the same across the warp.
__device__ inline int get_warp_index() { return __shfl_sync(kFullMask, threadIdx.x / 32, 0); }

__device__ inline u32 warp_sum(u32 value) { return __reduce_add_sync(kFullMask, value); }

__device__ inline u32 warp_inclusive_sum(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 lower_sum = __shfl_up_sync(kFullMask, value, distance);
    if (get_lane_index() >= distance) value += lower_sum;
  }
  return value;
}

// Element i of an int32 or int64 array.
__device__ inline i64 load_index(const void* array, int element_bytes, i64 i) {
  return element_bytes == 8 ? static_cast<const i64*>(array)[i] : static_cast<const int*>(array)[i];
}

// Programmatic dependent launch: every kernel calls this before it accesses global memory and before any exit.
__device__ inline void wait_grid_dependency() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel of the stream start, up to its own wait_grid_dependency.
__device__ inline void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

__device__ inline u32 get_shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Orders this thread's generic shared-memory accesses before later ones by TMA or wgmma.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The address of the same shared variable in another block of the cluster.
__device__ inline u32 get_peer_address(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(get_shared_address(pointer)), "r"(rank));
  return address;
}

// Waits for every thread of the cluster. It makes mbarrier initializations visible, and no other write.
__device__ inline void cluster_sync() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

// Warpgroup i uses named barrier i + 1. The index is an immediate: in a register, it would reserve all 16 barriers.
template <int kWarpgroups>
__device__ inline void warpgroup_sync(int warpgroup) {
  static_assert(1 <= kWarpgroups && kWarpgroups <= 8, "a block has at most 8 warpgroups");
  if (warpgroup == kWarpgroups - 1) asm volatile("bar.sync %0, 128;" ::"n"(kWarpgroups) : "memory");
  if constexpr (kWarpgroups > 1) warpgroup_sync<kWarpgroups - 1>(warpgroup);
}

// A phase ends once `arrival_count` threads have arrived and all expected bytes have been written.
struct Mbarrier {
  u64 state;

  __device__ void init(u32 arrival_count = 1) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(get_shared_address(this)), "r"(arrival_count)
                 : "memory");
    fence_async_proxy();
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(get_shared_address(this)) : "memory");
  }

  // One arrival for a converged warp. With a branch, ptxas would treat the caller's loop state as divergent.
  __device__ void arrive_for_warp() {
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     get_shared_address(this))
                 : "memory");
  }

  // The same at this barrier in the block `rank` of the cluster.
  __device__ void arrive_for_warp(u32 rank) {
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
                     get_peer_address(this, rank))
                 : "memory");
  }

  // Arrives once this thread's earlier copy_word_async calls have completed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(get_shared_address(this)) : "memory");
  }

  // Arrives, and adds `bytes` to the phase's expected transaction count.
  __device__ void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(get_shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Whether `wait` would return at once. If so, this has the same effect.
  __device__ bool has_completed(u32 phase) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(get_shared_address(this)), "r"(phase)
                 : "memory");
    return done;
  }

  __device__ void wait(u32 phase) {
    u32 done;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(get_shared_address(this)), "r"(phase)
                   : "memory");
    } while (!done);
  }
};

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Coordinates run from the innermost axis outwards. Elements outside the tensor load as zeros.
__device__ inline void tma_load(void* box, const TensorMap& map, int x, int y, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          get_shared_address(box)),
      "l"(&map), "r"(x), "r"(y), "r"(get_shared_address(&barrier))
      : "memory");
}

__device__ inline void tma_load(void* box, const TensorMap& map, int x, int y, int z, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(get_shared_address(box)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(get_shared_address(&barrier))
      : "memory");
}

__device__ inline void tma_load(void* box, const TensorMap& map, int x, int y, int z, int w, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(get_shared_address(box)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(get_shared_address(&barrier))
      : "memory");
}

// An L2 eviction policy. Data that is read only once then does not displace data that is read again.
__device__ inline u64 make_cache_policy(bool is_read_once) {
  u64 evict_first, evict_normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(evict_normal));
  return is_read_once ? evict_first : evict_normal;
}

// Writes the box, and completes its bytes on `barrier`, in each of the cluster's kClusterSize blocks.
template <int kClusterSize>
__device__ inline void tma_load_to_cluster(void* box, const TensorMap& map, int x, int y, int z, Mbarrier& barrier,
                                           u64 cache_policy) {
  if constexpr (kClusterSize == 1)
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
        "[%1, {%2, %3, %4}], [%5], %6;" ::"r"(get_shared_address(box)),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(get_shared_address(&barrier)), "l"(cache_policy)
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
        "[%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(get_shared_address(box)),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(get_shared_address(&barrier)), "h"(u16{(1 << kClusterSize) - 1}),
        "l"(cache_policy)
        : "memory");
}

// From global to shared memory. The addresses and the size are multiples of 16 bytes.
__device__ inline void bulk_load(void* target, const void* source, u32 bytes, Mbarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   get_shared_address(target)),
               "l"(source), "r"(bytes), "r"(get_shared_address(&barrier))
               : "memory");
}

// Four bytes from global to shared memory. See Mbarrier::arrive_after_copies.
__device__ inline void copy_word_async(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(get_shared_address(target)), "l"(source) : "memory");
}

// Stores four 8 x 8 matrices of 16-bit elements. Lane 8m + r gives the address of row r of matrix m as it is stored.
template <bool kTransposes>
__device__ inline void store_matrices(void* row, const u32 (&matrices)[4]) {
  if constexpr (kTransposes)
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(get_shared_address(row)),
        "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
        : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(get_shared_address(row)),
                 "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
}

// Stores to `target` in distributed shared memory, and completes 16 bytes on `barrier`, both in the block `rank`.
__device__ inline void send_to_peer(u32 rank, float4* target, float4 value, Mbarrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   get_peer_address(target, rank)),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(get_peer_address(&barrier, rank))
               : "memory");
}

__device__ inline void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The address and the size are multiples of 16 bytes.
__device__ inline void prefetch_to_l2(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

// Ends a group of this thread's stores, for tma_store_wait.
__device__ inline void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;"); }

// From shared to global memory, with no commit. The addresses and the size are multiples of 16 bytes.
__device__ inline void bulk_store(void* target, const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(get_shared_address(source)), "r"(bytes)
               : "memory");
}

// Elements outside the tensor are dropped.
__device__ inline void tma_store(const TensorMap& map, int x, int y, const void* box) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(x),
               "r"(y), "r"(get_shared_address(box))
               : "memory");
  tma_store_commit();
}

__device__ inline void tma_store(const TensorMap& map, int x, int y, int z, const void* box) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z), "r"(get_shared_address(box))
               : "memory");
  tma_store_commit();
}

// Returns once this thread's stores have finished reading shared memory.
__device__ inline void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Stores a box that the warp's lanes have just written. Lane 0 must call tma_store_wait before the box is reused.
__device__ inline void warp_tma_store(const TensorMap& map, int x, int y, int z, const void* box) {
  fence_async_proxy();
  __syncwarp();
  if (get_lane_index() == 0) tma_store(map, x, y, z, box);
}
