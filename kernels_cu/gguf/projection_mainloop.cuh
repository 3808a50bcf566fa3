// The main loop of projection.cu's consumer warps: decode weights in registers, and multiply them by the activations.
// A block is 32 columns, a slice the 16 of one wgmma, and a group those that share a scale.
#pragma once
#include "gguf/projection_tile.cuh"

// The part of an activation row that one wgmma reads.
constexpr int kWgmmaRowBytes = kWgmmaK * sizeof(OPERAND::Bits);

// The byte offset of a block's columns in a stage's activations. A chunk's two blocks share a row or have a box each.
__device__ inline u32 get_block_offset(int block, u32 row_bytes) {
  const u32 second_block_offset = kConvertsInput || row_bytes == 64 ? kChunkInputBytes / 2 : 64;
  return block / 2 * kChunkInputBytes + block % 2 * second_block_offset;
}

// Multiplies one chunk with its weights rounded to T. A block is decoded while the previous block's wgmma runs, and the
// last wgmma may be pending on return. `previous_stage` is released once its wgmma has completed, unless it is -1.
template <class T>
__device__ inline void multiply_rounded_chunk(TileAccumulators& accumulators, const Weights& fragment,
                                              const MatrixDescriptor& input, u32 row_bytes, int previous_stage) {
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    constexpr int kGroupsPerBlock = Weights::kGroupCount / 2;
    u32 weights[8];
#pragma unroll
    for (int i = 0; i < kGroupsPerBlock; ++i)
      fragment.round_group<T>(block * kGroupsPerBlock + i, weights + i * Weights::kPairsPerGroup);
    fence_registers(weights);
    wgmma_fence();
    wgmma<T, true>(accumulators, weights, input.encode(get_block_offset(block, row_bytes)));
    wgmma<T, true>(accumulators, weights + 4, input.encode(get_block_offset(block, row_bytes) + kWgmmaRowBytes));
    wgmma_commit();
    wgmma_wait<1>();
    if (block == 0 && previous_stage >= 0) get_pipeline().release_stage(previous_stage);
  }
  // Weights that need no decoding are multiplied in the registers that the next chunk is loaded into.
  if constexpr (kIsSame<Weights::Codes, FloatCodes<T>>) wgmma_wait<0>();
}

// Only fp32 activations need the precision of a second bf16 term of a float weight.
constexpr int kWeightTermCount = kConvertsInput && Weights::kIsFloat && !kIsSame<FORMAT, BlockBF16> ? 2 : 1;
constexpr int kInputTermCount = kConvertsInput ? 2 : 1;

// A group's left operands, as [term, pair], and the factors of its two rows' products.
struct GroupOperands {
  u32 terms[kWeightTermCount][Weights::kPairsPerGroup];
  GroupScale scales[2];
};

// A power of two that takes the largest weight of a row's chunk to between 2^14 and 2^15.
template <class Fragment>
__device__ inline float get_fp16_multiplier(const Fragment& fragment, int row) {
  float magnitude = 0x1p-112f;
#pragma unroll
  for (int pair = row; pair < kPairsPerLane; pair += 2)
    magnitude = fmaxf(magnitude, fmaxf(fabsf(fragment.get_weight(pair, 0)), fabsf(fragment.get_weight(pair, 1))));
  magnitude = fmaxf(magnitude, __shfl_xor_sync(kFullMask, magnitude, 1));
  magnitude = fmaxf(magnitude, __shfl_xor_sync(kFullMask, magnitude, 2));
  return __uint_as_float((2 * 127 + 14 - (__float_as_uint(magnitude) >> 23)) << 23);
}

template <class T, class Fragment>
__device__ inline GroupOperands decode_group(const Fragment& fragment, int group) {
  const int first_pair = group * Fragment::kPairsPerGroup;
  GroupOperands operands = {.scales = {{1}, {1}}};
  if constexpr (!Fragment::kIsFloat) {
    operands.scales[0] = fragment.get_scale(group, 0);
    operands.scales[1] = fragment.get_scale(group, 1);
#pragma unroll
    for (int i = 0; i < Fragment::kPairsPerGroup; ++i)
      operands.terms[0][i] = fragment.codes.template decode_pair<T, kCodeExponent>(first_pair + i);
  } else if constexpr (kWeightTermCount == 2) {
#pragma unroll
    for (int i = 0; i < Fragment::kPairsPerGroup; ++i)
      split_into_bf16_terms(fragment.get_weight(first_pair + i, 0), fragment.get_weight(first_pair + i, 1),
                            operands.terms[0][i], operands.terms[kWeightTermCount - 1][i]);
  } else if constexpr (kIsSame<T, F16> && !kIsSame<FORMAT, BlockF16>) {
    // The weights are multiplied into fp16's range, and the scale divides their product again.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float multiplier = get_fp16_multiplier(fragment, row);
      operands.scales[row].scale = __uint_as_float((2 * 127 << 23) - __float_as_uint(multiplier));
#pragma unroll
      for (int i = row; i < Fragment::kPairsPerGroup; i += 2)
        T::set_pair(operands.terms[0], i, fragment.get_weight(first_pair + i, 0) * multiplier,
                    fragment.get_weight(first_pair + i, 1) * multiplier);
    }
  } else {
    fragment.template round_group<T>(group, operands.terms[0]);
  }
  return operands;
}

// Issues the wgmmas that add `left` times a slice's activations to `product`, or with `replaces` assign it.
template <class T>
__device__ inline void multiply_slice(TileAccumulators& product, const u32* left, bool replaces,
                                      const MatrixDescriptor& input, int slice, u32 row_bytes) {
  // A slice of fp32 activations is stored as its upper and then its lower bf16 terms.
  const u32 offset = get_block_offset(slice / 2, row_bytes) + slice % 2 * kInputTermCount * kWgmmaRowBytes;
  if (replaces)
    wgmma<T, false>(product, left, input.encode(offset));
  else
    wgmma<T, true>(product, left, input.encode(offset));
  if constexpr (kConvertsInput) wgmma<T, true>(product, left, input.encode(offset + kWgmmaRowBytes));
}

// Multiplies one stage's unscaled codes, and scales each group's product in fp32. An offset multiplies the sum of the
// group's activations, which is their product with a constant operand. No wgmma is pending on return.
template <class T>
__device__ inline void multiply_exact_stage(TileAccumulators& accumulators,
                                            const Weights (&fragments)[CHUNKS_PER_STAGE], const MatrixDescriptor& input,
                                            u32 row_bytes) {
  constexpr int kSlicesPerGroup = FORMAT::kGroupColumns / kWgmmaK;
  // Each group of a commit needs its own product registers, so only narrow tiles can afford several.
  constexpr int kProductWidth = TILE_TOKENS * (kConvertsInput ? WARPGROUPS : 1) * (FORMAT::kHasOffset ? 2 : 1);
  constexpr int kGroupsPerCommit = kProductWidth <= 16 ? Weights::kGroupCount : kProductWidth <= 32 ? 2 : 1;
  constexpr u32 kOne = make_power_of_two<T>(kCodeExponent);
  const u32 ones[4] = {hide_constant(kOne, 0), hide_constant(kOne, 1), hide_constant(kOne, 2), hide_constant(kOne, 3)};
#pragma unroll
  for (int first_group = 0; first_group < Weights::kGroupCount * CHUNKS_PER_STAGE; first_group += kGroupsPerCommit) {
    GroupOperands groups[kGroupsPerCommit];
#pragma unroll
    for (int i = 0; i < kGroupsPerCommit; ++i)
      groups[i] =
          decode_group<T>(fragments[first_group / Weights::kGroupCount], first_group % Weights::kGroupCount + i);
#pragma unroll
    for (int i = 0; i < kGroupsPerCommit * kWeightTermCount; ++i)
      fence_registers(groups[i / kWeightTermCount].terms[i % kWeightTermCount]);

    TileAccumulators products[kGroupsPerCommit];
    TileAccumulators sums[kGroupsPerCommit];
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kGroupsPerCommit * kSlicesPerGroup; ++i) {
      const int group = i / kSlicesPerGroup;
      const int slice_in_group = i % kSlicesPerGroup;
      const int slice = first_group * kSlicesPerGroup + i;
#pragma unroll
      for (int term = 0; term < kWeightTermCount; ++term) {
        const u32* const left = groups[group].terms[term] + 4 * slice_in_group;
        multiply_slice<T>(products[group], left, slice_in_group == 0 && term == 0, input, slice, row_bytes);
      }
      if constexpr (FORMAT::kHasOffset)
        multiply_slice<T>(sums[group], ones, slice_in_group == 0, input, slice, row_bytes);
    }
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < kGroupsPerCommit; ++i) {
      fence_registers(products[i]);
      if constexpr (FORMAT::kHasOffset) fence_registers(sums[i]);
#pragma unroll
      for (int j = 0; j < 4 * kFragmentsPerWarp; ++j) {
        const GroupScale scale = groups[i].scales[j / 2 % 2];
        accumulators[j] = fmaf(products[i][j], scale.scale, accumulators[j]);
        if constexpr (FORMAT::kHasOffset) accumulators[j] = fmaf(sums[i][j], scale.offset, accumulators[j]);
      }
    }
  }
}

// Adds the products of the next `k_step_count` stages to `accumulators`, and releases those stages.
__device__ inline void run_mainloop(TileAccumulators& accumulators, PipelineState& state, int k_step_count,
                                    u32 row_bytes, int warp) {
  const auto load_fragment = [&](int chunk) {
    const u8* const weights = get_stage_weights(state);
    return Weights::load(weights + (warp * CHUNKS_PER_STAGE + chunk) * Weights::kChunkBytes,
                         weights + kStageChunkBytes + warp * Weights::kHeaderBytes, get_lane_index());
  };
  // With a path that skips the loop, ptxas serializes the wgmmas whose accumulators start from an fp16 residual.
  __builtin_assume(k_step_count > 0);
  int previous_stage = -1;
  fence_registers(accumulators);
#pragma unroll 1
  for (int k_step = 0; k_step < k_step_count; ++k_step) {
    get_pipeline().wait_full(state);
    if constexpr (EXACT_WEIGHTS) {
      Weights fragments[CHUNKS_PER_STAGE];
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS_PER_STAGE; ++chunk) fragments[chunk] = load_fragment(chunk);
      if constexpr (kConvertsInput) get_barriers().converted_barrier[state.stage].wait(state.phase);
      const MatrixDescriptor input(get_stage_input(state), row_bytes);
      multiply_exact_stage<OPERAND>(accumulators, fragments, input, row_bytes);
      get_pipeline().release_stage(state.stage);
    } else {
      // If this loop is unrolled, the compiler does not overlap a wgmma with the next block's decoding.
#pragma unroll 1
      for (int chunk = 0; chunk < CHUNKS_PER_STAGE; ++chunk) {
        const Weights fragment = load_fragment(chunk);
        const MatrixDescriptor input(get_stage_input(state) + chunk * kChunkInputBytes, row_bytes);
        multiply_rounded_chunk<OPERAND>(accumulators, fragment, input, row_bytes, chunk ? -1 : previous_stage);
      }
      previous_stage = state.stage;
    }
    state.advance();
  }
  wgmma_wait<0>();
  fence_registers(accumulators);
  if (previous_stage >= 0) get_pipeline().release_stage(previous_stage);
}
