// The residual of projection.cu, which is the accumulators' initial value. It may be the output array: an element is
// read before the tile that owns it is stored.
#pragma once
#include "gguf/projection_tile.cuh"

struct ResidualArray {
  const Element* data;
  i64 sequence_stride;
  i64 token_stride;

  // Reads `feature` and the next at the lane's tokens of the box. A coordinate that is out of bounds is clamped, since
  // its result is never stored, and a branch would keep the loads from being in flight together.
  __device__ void load(TileAccumulators& accumulators, const TokenBoxes& boxes, int box, int feature,
                       int feature_count) const {
    constexpr float kScale = 1.0f / (1 << -kCodeExponent);
    const TokenCoordinate origin = boxes.get_origin(box);
    const int lane = read_lane_index();
#pragma unroll
    for (int i = 0; i < 4 * kFragmentsPerWarp; ++i) {
      const TokenCoordinate offset = boxes.get_offset(i / 4 * 8 + lane % 4 * 2 + i % 2);
      const int sequence = min(origin.sequence + offset.sequence, boxes.batch_size - 1);
      const int token = min(origin.token + offset.token, boxes.token_count - 1);
      const Element* const row = data + sequence * sequence_stride + token * token_stride;
      const u32 bits = row[min(feature + i / 2 % 2, feature_count - 1)];
      accumulators[i] = DTYPE::get(&bits, 0) * kScale;
    }
  }
};
