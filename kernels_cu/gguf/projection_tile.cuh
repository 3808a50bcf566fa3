// What the warp roles of projection.cu share: the tile's coordinates in the problem, and the shared-memory layout.
#pragma once
#include "common/pipeline.cuh"
#include "common/wgmma.cuh"
#include "gguf/gguf_packed.cuh"

using Element = DTYPE::Bits;
using Weights = WeightFragment<FORMAT>;

constexpr bool kConvertsInput = kIsSame<DTYPE, F32>;
constexpr int kConsumerWarps = 4 * WARPGROUPS;
constexpr int kFragmentsPerWarp = TILE_TOKENS / 8;
constexpr int kChunkInputBytes = TILE_TOKENS * kChunkColumns * sizeof(Element);
constexpr int kStageInputBytes = CHUNKS_PER_STAGE * kChunkInputBytes;
constexpr int kStageChunkBytes = kConsumerWarps * CHUNKS_PER_STAGE * Weights::kChunkBytes;
constexpr int kStageWeightBytes = kStageChunkBytes + kConsumerWarps * Weights::kHeaderBytes;
constexpr int kMaxStages = 32;
constexpr int kBarrierBytes = 1024;
constexpr int kSwizzleBytes = 128;
constexpr int kMaxSplitKTileTokens = 192;  // a wider tile has no registers left for the split-K epilogue
constexpr int kReciprocalBits = 16;
constexpr int kMaxBoxRowBytes = 2048;  // 256 elements of 8 bytes

static_assert(TILE_TOKENS % 8 == 0 && 8 <= TILE_TOKENS && TILE_TOKENS <= kWgmmaMaxN,
              "TILE_TOKENS must be a multiple of 8 from 8 to 256");
static_assert(WARPGROUPS >= 1 && CHUNKS_PER_STAGE >= 1, "WARPGROUPS and CHUNKS_PER_STAGE must be positive");
static_assert(Weights::kHeaderBytes == 0 || Weights::kChunksPerRecord % CHUNKS_PER_STAGE == 0,
              "a stage must lie within one super-block");
static_assert(kConvertsInput ? kIsSame<OPERAND, Bf16> : kIsSame<OPERAND, DTYPE>,
              "OPERAND must be Bf16 for a DTYPE of F32, and DTYPE otherwise");
static_assert(EXACT_WEIGHTS || !kConvertsInput, "a DTYPE of F32 needs EXACT_WEIGHTS");
static_assert((CONSUMER_REGISTERS > 0) == (HELPER_REGISTERS > 0), "set both register limits or neither");
static_assert(HELPER_WARPS == 4 || (HELPER_WARPS == 1 && !kConvertsInput && HELPER_REGISTERS == 0),
              "HELPER_WARPS must be 4 for the converters or for setmaxnreg, and may otherwise be 1");

// Scaling the codes by 2^kCodeExponent keeps a group's product finite even for activations near the largest float.
constexpr int kCodeExponent = EXACT_WEIGHTS && kIsSame<OPERAND, Bf16> && !Weights::kIsFloat ? -12 : 0;

using TileAccumulators = float[4 * kFragmentsPerWarp];

// Two floats as a pair of upper bf16 terms and a pair of lower ones. The upper term is truncated, not rounded, so that
// it cannot overflow.
__device__ inline void split_into_bf16_terms(float first, float second, u32& upper_terms, u32& lower_terms) {
  const u32 truncated = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
  upper_terms = truncated;
  Bf16::set_pair(&lower_terms, 0, first - Bf16::get(&truncated, 0), second - Bf16::get(&truncated, 1));
}

struct TokenCoordinate {
  int sequence;
  int token;
};

// A box is a tile's tokens: `token_extent` consecutive ones from each of TILE_TOKENS / token_extent sequences.
struct TokenBoxes {
  int batch_size;
  int token_count;   // per sequence
  int token_extent;  // TILE_TOKENS, or a power of two that divides it
  int boxes_per_sequence;

  __device__ TokenCoordinate get_origin(int box) const {
    if (box < boxes_per_sequence) return {0, box * token_extent};
    return {box / boxes_per_sequence * (TILE_TOKENS / token_extent), box % boxes_per_sequence * token_extent};
  }

  // The coordinate of one of the box's rows, relative to its origin.
  __device__ TokenCoordinate get_offset(int row) const {
    const int shift = token_extent == TILE_TOKENS ? 8 : __ffs(token_extent) - 1;
    return {row >> shift, row & ((1 << shift) - 1)};
  }
};

// A cluster computes tiles clusterIdx, clusterIdx + the cluster count, and so on. With split-K, which is the cluster
// size, its blocks divide a tile's K steps among them, and it computes only one tile.
struct TileScheduler {
  int feature_tile_count;
  int tile_count;
  int k_step_count;
  int split_k_reciprocal;  // 2^kReciprocalBits / split_k, rounded up

  __device__ int get_rank() const { return __clusterRelativeBlockRank(); }
  __device__ int get_split_k() const { return __clusterSizeInBlocks(); }
  // Exact for a `value` under 2^kReciprocalBits / split_k.
  __device__ int divide_by_split_k(int value) const { return value * split_k_reciprocal >> kReciprocalBits; }
  __device__ int get_first_k_step() const { return get_rank() * k_step_count / get_split_k(); }
  __device__ int get_end_k_step() const { return (get_rank() + 1) * k_step_count / get_split_k(); }
  __device__ int get_first_tile() const { return __clusterIdx().x; }
  __device__ int get_tile_stride() const { return __clusterGridDimInClusters().x; }
  __device__ int get_first_row_tile(int tile) const { return tile % feature_tile_count * kConsumerWarps; }
  __device__ int get_box(int tile) const { return tile / feature_tile_count; }
};

struct Barriers {
  Pipeline<kMaxStages> pipeline;
  Mbarrier converted_barrier[kMaxStages];  // completes when a stage's fp32 activations have become bf16 terms
  Mbarrier reduction_barrier;              // completes when this block has received its split-K partial sums
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

// The barriers, every stage's activations, every stage's weights, and the epilogue buffer unless it aliases the stages.
extern __shared__ __align__(1024) u8 shared[];

__device__ inline Barriers& get_barriers() { return *reinterpret_cast<Barriers*>(shared); }

__device__ inline Pipeline<kMaxStages>& get_pipeline() { return get_barriers().pipeline; }

__device__ inline u8* get_stage_input(const PipelineState& state) {
  return shared + kBarrierBytes + state.stage * kStageInputBytes;
}

// The chunks as [row tile, chunk], and then a header for each row tile.
__device__ inline u8* get_stage_weights(const PipelineState& state) {
  u8* const first_stage = shared + kBarrierBytes + state.stage_count * kStageInputBytes;
  return first_stage + state.stage * kStageWeightBytes;
}
