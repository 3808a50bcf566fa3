// The FP8 block encoder: a block's scale from its largest magnitude, and its codes from that scale.
//
// docs/fp8.md defines the arithmetic. A block is encoded in these steps, with any mapping of values to threads:
//   1. compute_amax on each thread's values, and then the maximum over the threads that share the block
//   2. compute_scale, and invert_scale for the value that is stored
//   3. replace_infinities, which must follow step 1, and then encode
// encode_vector does all three for a block that adjacent lanes hold.
#pragma once
#include "common/vector.cuh"

constexpr u8 kFp8NanCode = 0x7F;

struct ScaleConfig {
  float epsilon;  // the minimum amax; not negative
  int pow2_scales;
};

template <int kCount>
struct EncodedVector {
  Words<kCount / 4> codes;
  float scale_inv;
};

// Value is the type of the values that are quantized.
template <class Value, class Fp8>
struct BlockEncoder {
  static_assert(kIsSame<Value, Bf16> || kIsSame<Value, F16> || kIsSame<Value, F32>);
  static_assert(kIsFp8<Fp8>);

  ScaleConfig config;

  // The largest magnitude in these words, and at least epsilon. Never NaN or negative, so it compares as an integer.
  template <int kWordCount>
  __device__ float compute_amax(const u32* words) const {
    static_assert(kWordCount > 0);
    u32 word = words[0];
#pragma unroll
    for (int i = 1; i < kWordCount; ++i) word = Value::max_magnitude(word, words[i]);
    const float amax = fmaxf(fabsf(Value::get(&word, 0)), config.epsilon);
    return sizeof(typename Value::Bits) == 2 ? fmaxf(amax, fabsf(Value::get(&word, 1))) : amax;
  }

  __device__ float compute_scale(float amax) const {
    if (amax == 0.0f || amax == infinity()) return 1.0f;
    const float scale = __fdiv_rn(Fp8::kMaxValue, amax);
    const u32 mask = config.pow2_scales ? 0xFF800000u : 0xFFFFFFFFu;
    return __uint_as_float(__float_as_uint(scale == infinity() ? Value::kMaxValue : scale) & mask);
  }

  static __device__ float invert_scale(float scale) { return __frcp_rn(scale); }

  // With NaN, since `encode` would saturate them.
  template <int kWordCount>
  static __device__ void replace_infinities(u32* words) {
#pragma unroll
    for (int i = 0; i < kWordCount; ++i) words[i] = Value::infinity_to_nan(words[i]);
  }

  // Four codes, with that of values.x in the lowest byte.
  static __device__ u32 encode(float4 values, float scale) {
    return encode_word<Fp8>(values.x * scale, values.y * scale, values.z * scale, values.w * scale);
  }

  // Called by a whole warp. Each aligned group of kLanesPerBlock lanes holds one block.
  template <int kLanesPerBlock, int kCount>
  __device__ EncodedVector<kCount> encode_vector(Vector<Value, kCount> values) const {
    static_assert(kLanesPerBlock > 0 && 32 % kLanesPerBlock == 0 && kCount % 4 == 0);
    constexpr int kWordCount = Vector<Value, kCount>::kWords;
    float amax = compute_amax<kWordCount>(values.words());
#pragma unroll
    for (int distance = 1; distance < kLanesPerBlock; distance *= 2)
      amax = fmaxf(amax, __shfl_xor_sync(kFullMask, amax, distance));
    const float scale = compute_scale(amax);

    EncodedVector<kCount> encoded;
    encoded.scale_inv = invert_scale(scale);
    replace_infinities<kWordCount>(values.words());
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      encoded.codes.word[i / 4] = encode({values[i], values[i + 1], values[i + 2], values[i + 3]}, scale);
    return encoded;
  }
};
