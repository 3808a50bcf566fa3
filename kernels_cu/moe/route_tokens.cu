// The start of the expert layer for a small batch, in one launch: what `route` and then `group_quantize` would write,
// except for padding rows. The result is 1D rowwise e4m3, with one [column tile, row] matrix of scales.
//
// A block takes consecutive tokens with at most 32 slots among them. It counts the slots of the whole batch by expert
// itself, which gives its own slots' rows without waiting for another block. A warp then quantizes a segment of
// kSegmentColumns of one token at a time, and copies it to the token's rows.
//
// Variant: DTYPE.
#include "common/fp8_encoder.cuh"
#include "fp8/fp8_groups.cuh"
#include "moe/router_output.cuh"
#include "moe/slots.cuh"

constexpr int kLaneColumns = 8;
constexpr int kSegmentColumns = 256;
constexpr int kRowAlignment = 8;
// An expert's two counts share a word.
constexpr int kMaxSlots = 8192;

static_assert(kSegmentColumns == 32 * kLaneColumns && kMaxSlots <= 0xFFFF);

using LaneValues = Vector<DTYPE, kLaneColumns>;

struct RouteTokensParameters {
  RouterOutput router;
  u32 token_count;
  u32 tokens_per_block;
  const void* x;
  i64 row_stride;
  u32 column_count;
  u32 row_capacity;
  u8* codes;
  float* scales;
  int* sizes;
  int* destinations;
};

// Adds each expert's slot count to the low 16 bits of its word, and its count before `first_slot` to the high ones.
// Id and kIsContiguous are template parameters since a branch at each load would serialize the loads.
template <class Id, bool kIsContiguous>
__device__ inline void count_slots(const RouterOutput& router, u32* counts, u32 slot_count, u32 first_slot) {
  constexpr int kLoadsInFlight = kIsContiguous ? 16 / sizeof(Id) : 1;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < slot_count; first += kLoadsInFlight * kSortThreads) {
    Id ids[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const u32 slot = first + i * kSortThreads;
      const i64 offset = kIsContiguous ? slot : router.get_id_offset(slot);
      ids[i] = slot < slot_count ? static_cast<const Id*>(router.ids)[offset] : kDroppedId;
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const u32 expert = router.get_expert(ids[i]);
      if (expert != kNoBucket) atomicAdd(&counts[expert], first + i * kSortThreads < first_slot ? 0x10001 : 1);
    }
  }
}

template <class Id>
__device__ inline void count_typed_slots(const RouterOutput& router, u32* counts, u32 slot_count, u32 first_slot) {
  if (router.id_row_stride == router.top_k)
    count_slots<Id, true>(router, counts, slot_count, first_slot);
  else
    count_slots<Id, false>(router, counts, slot_count, first_slot);
}

// Returns the padded row of the block's slot `lane`, or a negative value. Called by the whole block.
__device__ inline int find_destination(const RouteTokensParameters& parameters, u32* counts, u32 first_slot,
                                       u32 block_slot_count) {
  const RouterOutput& router = parameters.router;
  const u32 lane = get_lane_index();
  const u32 slot = first_slot + min(lane, block_slot_count - 1);
  const u32 slot_count = parameters.token_count * router.top_k;
  if (router.id_bytes == 8)
    count_typed_slots<i64>(router, counts, slot_count, first_slot);
  else
    count_typed_slots<int>(router, counts, slot_count, first_slot);
  __syncthreads();
  const i64 id = load_index(router.ids, router.id_bytes, router.get_id_offset(slot));
  const u32 packed_counts = counts[threadIdx.x];
  const u32 size = packed_counts & 0xFFFF;
  const u32 start = block_exclusive_sum((size + kRowAlignment - 1) / kRowAlignment * kRowAlignment);
  counts[threadIdx.x] = start + (packed_counts >> 16);
  if (blockIdx.x == 0 && threadIdx.x < router.expert_count) parameters.sizes[threadIdx.x] = size;
  __syncthreads();

  const u32 expert = router.get_expert(id);
  const u32 rank = __popc(__match_any_sync(kFullMask, expert) & ((1u << lane) - 1));
  const int destination = expert == kNoBucket ? kDroppedId : static_cast<int>(counts[expert] + rank);
  if (threadIdx.x < block_slot_count)
    parameters.destinations[slot] = router.check_id(id) ? destination : kInvalidDestination;
  return destination;
}

// The block's tokens, as a sequence of segments.
struct Segments {
  const RouteTokensParameters& parameters;
  u32 first_token;
  u32 segments_per_token;
  u32 count;

  __device__ u32 get_column(u32 segment) const {
    return segment % segments_per_token * kSegmentColumns + get_lane_index() * kLaneColumns;
  }

  __device__ LaneValues load(u32 segment) const {
    const u32 column = get_column(segment);
    if (segment >= count || column >= parameters.column_count) return {};
    const i64 offset = (first_token + segment / segments_per_token) * parameters.row_stride + column;
    return LaneValues::load(static_cast<const DTYPE::Bits*>(parameters.x) + offset);
  }

  // Each lane holds the destination of one of the block's slots.
  __device__ void store(u32 segment, const LaneValues& values, int lane_destination) const {
    constexpr int kLanesPerBlock = kTile / kLaneColumns;
    const EncodedVector<kLaneColumns> encoded = BlockEncoder<DTYPE, E4m3>{}.encode_vector<kLanesPerBlock>(values);
    const u32 column = get_column(segment);
    const u32 top_k = parameters.router.top_k;
    const u32 first_slot = segment / segments_per_token * top_k;
    u8* const codes = parameters.codes + column;
    float* const scales = parameters.scales + static_cast<u64>(column / kTile) * parameters.row_capacity;
#pragma unroll 4
    for (u32 slot = first_slot; slot < first_slot + top_k; ++slot) {
      const int row = __shfl_sync(kFullMask, lane_destination, slot);
      if (row < 0 || column >= parameters.column_count) continue;
      store_words<true>(codes + static_cast<u64>(row) * parameters.column_count, encoded.codes);
      if (column % kTile == 0) scales[row] = encoded.scale_inv;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kSortThreads, sizeof(DTYPE::Bits) == 2 ? 2 : 1)
    route_tokens(const __grid_constant__ RouteTokensParameters parameters) {
  __shared__ u32 counts[kSortThreads];
  counts[threadIdx.x] = 0;
  __syncthreads();
  wait_grid_dependency();
  launch_dependents();

  const u32 first_token = blockIdx.x * parameters.tokens_per_block;
  const u32 token_count = min(parameters.token_count - first_token, parameters.tokens_per_block);
  const u32 segments_per_token = (parameters.column_count + kSegmentColumns - 1) / kSegmentColumns;
  const Segments segments = {parameters, first_token, segments_per_token, token_count * segments_per_token};
  u32 segment = get_warp_index();
  LaneValues values = segments.load(segment);
  const u32 top_k = parameters.router.top_k;
  const int destination = find_destination(parameters, counts, first_token * top_k, token_count * top_k);
#pragma unroll 1
  for (; segment < segments.count; segment += kSortWarps) {
    const LaneValues next_values = segments.load(segment + kSortWarps);
    segments.store(segment, values, destination);
    values = next_values;
  }
}
