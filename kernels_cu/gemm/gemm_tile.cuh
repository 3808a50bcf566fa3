// The tile geometry and the shared memory of group_gemm.cu.
#pragma once
#include "common/pipeline.cuh"
#include "common/wgmma.cuh"
#include "fp8/fp8_groups.cuh"

enum Mode { kProduct, kActivatedProduct, kWeightGradient };

constexpr bool kIsActivated = MODE == kActivatedProduct;
constexpr bool kIsWeightGradient = MODE == kWeightGradient;

constexpr int kConsumerWarps = 4 * WARPGROUPS;
constexpr int kHelperWarps = 4;

constexpr int kWarpgroupColumns = kWgmmaM * SLICES;
constexpr int kTileColumns = kWarpgroupColumns * WARPGROUPS;
// The columns that one TMA box loads share a 2D scale.
constexpr int kBoxColumns = kTileColumns < kTile ? kTileColumns : kTile;
constexpr int kColumnBoxes = kTileColumns / kBoxColumns;
constexpr int kBoxRows = TILE_ROWS < 32 ? TILE_ROWS : 32;
// A tile of gemm_direct_consumer.cuh has up to the sum of these.
constexpr int kDirectRows = 128;
constexpr int kExtraRows = 16;
constexpr bool kIsDirect = TILE_ROWS == kDirectRows + kExtraRows;
// The activation of a tall tile needs a third store warp, so there one warp schedules and loads both operands.
constexpr int kProducerWarps = kIsActivated && kIsDirect ? 1 : 2;
constexpr int kStoreWarps = kHelperWarps - kProducerWarps;
// The most groups whose sizes a block can count itself: see GroupIds.
constexpr int kMaxCountedGroups = 1024;
constexpr bool kCanCountSizes = kIsActivated && !kIsDirect;
// The staging buffer holds a whole tile of 16-bit results.
template <int kElementBytes>
constexpr int kStagedRows = kElementBytes == 2 ? TILE_ROWS : (kIsDirect ? kDirectRows : TILE_ROWS) / 2;
// With the padding, a column of vectors has no bank conflicts.
template <int kElementBytes>
constexpr int kStagedRowPitch = kTileColumns * kElementBytes + 16;
constexpr int kTileQueueLength = 4;

static_assert(kTile % kWarpgroupColumns == 0, "a warpgroup's columns must share one 2D scale");
static_assert(TILE_ROWS % 16 == 0);
static_assert(!kIsDirect || (kWarpgroupColumns == kTile && !kIsWeightGradient));
static_assert(CLUSTER_SIZE == 1 || CLUSTER_SIZE == kColumnBoxes, "each block multicasts one box of columns");
static_assert(!kIsActivated || kTileColumns == 2 * kTile, "a tile is a block of gate and of up");

// One block's part of the output. Its rows count from the start of the group's matrix.
struct OutputTile {
  int k_step_count;  // -1 ends the queue
  int group;
  int group_start;  // the group's first padded row
  int group_size;
  int first_row;
  int row_count;  // may be 0 in a cluster
  int first_column;
  int is_only_row_tile;  // then no other cluster reads these columns of the group
};

struct StageCodes {
  u8 columns[kTileColumns * kTile];
  u8 rows[TILE_ROWS * kTile];
};

struct alignas(16) StageScales {
  float rows[TILE_ROWS];
  float columns[kIsWeightGradient ? kTileColumns : kColumnBoxes];
};

struct SharedStorage {
  StageCodes codes[STAGES];
  u8 results[TILE_ROWS * kStagedRowPitch<2>];
  StageScales scales[STAGES];
  float4 next_tile_index;  // the bits of x; see gemm_tile_sequence.cuh
  Mbarrier next_tile_barrier;
  Pipeline<STAGES> loads;
  Mbarrier peer_empty_barriers[STAGES];  // complete when the cluster's other block has released a stage
  Pipeline<1> staging;
  Pipeline<kTileQueueLength> queue;
  OutputTile tiles[kTileQueueLength];
  u32 counted_sizes[kCanCountSizes ? kMaxCountedGroups : 1];
};

static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// TMA's 128-byte swizzle repeats every 1024 bytes.
extern __shared__ __align__(1024) u8 shared_bytes[];

__device__ inline SharedStorage& get_shared() { return *reinterpret_cast<SharedStorage*>(shared_bytes); }

// Called by every consumer warp. The other block of a cluster multicasts into this stage too.
__device__ inline void release_loads(int stage) {
  get_shared().loads.release_stage_per_thread(stage);
  // Its multicast only overwrites codes, which no lane reads itself.
  if constexpr (CLUSTER_SIZE > 1) get_shared().peer_empty_barriers[stage].arrive_for_warp(blockIdx.x % 2 ^ 1);
}

template <int kElementBytes>
__device__ inline u8* get_staged_element(u32 row, u32 column) {
  return get_shared().results + row * kStagedRowPitch<kElementBytes> + column * kElementBytes;
}

// For a value that all lanes have. The compiler can then keep what depends on it in uniform registers.
__device__ inline int make_warp_uniform(int value) { return __shfl_sync(kFullMask, value, 0); }

// Every tile passes through the staging buffer equally often, so the state needs no register of its own.
template <int kElementBytes>
__device__ inline PipelineState get_staging_state(u32 tile_count, int first_row) {
  constexpr int kRows = kStagedRows<kElementBytes>;
  constexpr u32 kPassCount = (TILE_ROWS + kRows - 1) / kRows;
  return {1, 0, (tile_count * kPassCount + first_row / kRows) % 2};
}

// Calls process(tile, the count of earlier tiles) for each tile that the scheduler queues. `tile` is in shared memory.
// Called by a whole warp.
template <class Process>
__device__ inline void for_each_queued_tile(Process process) {
  SharedStorage& shared = get_shared();
#pragma unroll 1
  for (u32 count = 0;; ++count) {
    // Consumers have no register to spare for the phase.
    const PipelineState state = {kTileQueueLength, static_cast<int>(count % kTileQueueLength),
                                 count / kTileQueueLength % 2};
    shared.queue.wait_full(state);
    const OutputTile& tile = shared.tiles[state.stage];
    if (__any_sync(kFullMask, tile.k_step_count < 0)) return;
    process(tile, count);
    shared.queue.release_stage_per_thread(state.stage);
  }
}
