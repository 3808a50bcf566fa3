// out[token] = the sum over slots of weights[token, slot] * rows[destinations[token, slot]].
//
// A warp computes one segment of a token's columns: kVectorCount adjacent groups of 32 vectors, one of each per lane.
// Warps are indexed through a token's segments, and then through the tokens. A pass covers SLOTS slots: lane s loads
// the destination and the weight of slot s, and then every lane has all of its loads of the pass in flight.
// Each product is rounded to fp32, and the products are added in slot order, so no variant changes the result.
//
// Variant: DTYPE (of rows), VECTOR_SIZE, SLOTS, THREADS (the maximum).
#include "moe/slots.cuh"

constexpr int kLoadsInFlight = 8;
constexpr int kVectorCount = kLoadsInFlight / SLOTS;
constexpr int kVectorStep = 32 * VECTOR_SIZE;
static_assert(kVectorCount * SLOTS == kLoadsInFlight);

using RowVector = Vector<DTYPE, VECTOR_SIZE>;
using Sums = float[kVectorCount][VECTOR_SIZE];

struct CombineParameters {
  const DTYPE::Bits* rows;
  i64 row_stride;
  Destinations destinations;
  SlotWeights weights;
  int reads_slots_early;  // whether the launch before has waited for the destinations and the weights
  FloatOutput out;
  u32 token_count;
  u32 column_count;
  u32 segment_count;  // per token
};

// Lane s holds the destination and the weight of slot s of the pass. `column` is that of this lane's first vector.
__device__ inline void add_slots(Sums& sums, const CombineParameters& parameters, u32 column, int lane_destination,
                                 FloatBits lane_weight_bits) {
  RowVector vectors[SLOTS][kVectorCount] = {};
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int destination = __shfl_sync(kFullMask, lane_destination, slot);
    const DTYPE::Bits* source = parameters.rows + destination * parameters.row_stride + column;
#pragma unroll
    for (int v = 0; v < kVectorCount; ++v) {
      if (parameters.destinations.is_row(destination) && column + v * kVectorStep < parameters.column_count)
        vectors[slot][v] = RowVector::load(source + v * kVectorStep);
    }
  }

  // A slot with no row has zeros, so a weight of 0 omits it and a weight of NaN makes the token NaN.
  float lane_weight = parameters.weights.to_float(lane_weight_bits);
  if (lane_destination == kDroppedDestination) lane_weight = 0.0f;
  if (parameters.destinations.is_invalid(lane_destination)) lane_weight = __uint_as_float(kNanBits);
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const float weight = __shfl_sync(kFullMask, lane_weight, slot);
#pragma unroll
    for (int v = 0; v < kVectorCount; ++v) {
#pragma unroll
      for (int i = 0; i < VECTOR_SIZE; ++i) sums[v][i] = __fadd_rn(sums[v][i], __fmul_rn(weight, vectors[slot][v][i]));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    combine_rows(const __grid_constant__ CombineParameters parameters) {
  const Destinations& destinations = parameters.destinations;
  const int lane = get_lane_index();
  const u32 warp = blockIdx.x * (blockDim.x / 32) + get_warp_index();
  const u32 token = warp / parameters.segment_count;
  const u32 segment = warp % parameters.segment_count;
  const u32 column = segment * kVectorCount * kVectorStep + lane * VECTOR_SIZE;
  int destination;
  FloatBits weight_bits;
  const auto load_slots = [&](u32 first_slot) {
    const u32 slot = first_slot + lane;
    const bool has_slot = token < parameters.token_count && lane < SLOTS && slot < destinations.top_k;
    destination = has_slot ? destinations.load(token, slot) : kDroppedDestination;
    weight_bits = has_slot ? parameters.weights.load_bits(token, slot) : FloatBits{};
  };
  if (!parameters.reads_slots_early) wait_grid_dependency();
  load_slots(0);
  wait_grid_dependency();
  launch_dependents();
  if (token >= parameters.token_count) return;

  Sums sums = {};
#pragma unroll 1
  for (u32 first_slot = 0; first_slot < destinations.top_k; first_slot += SLOTS) {
    if (first_slot > 0) load_slots(first_slot);
    add_slots(sums, parameters, column, destination, weight_bits);
    if (segment == 0) destinations.report_if_invalid(destination);
  }
#pragma unroll
  for (int v = 0; v < kVectorCount; ++v) {
    if (column + v * kVectorStep < parameters.column_count)
      parameters.out.store(token, column + v * kVectorStep, sums[v]);
  }
}
