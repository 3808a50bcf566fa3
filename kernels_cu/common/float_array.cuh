// An array of bf16, fp16 or fp32 values whose type is a run-time parameter, so that it adds no kernel variants.
#pragma once
#include "common/numeric.cuh"

constexpr int kFloatTypeF32 = 0;
constexpr int kFloatTypeBf16 = 1;
constexpr int kFloatTypeF16 = 2;

// The first and the last 16 bits of an element.
struct FloatBits {
  u32 low;
  u32 high;
};

struct FloatArray {
  const void* data;
  int type;

  // Has no branch on the type and no conversion, either of which would wait for the load.
  __device__ FloatBits load_bits(i64 index) const {
    const int is_f32 = type == kFloatTypeF32;
    const u16* element = static_cast<const u16*>(data) + (index << is_f32);
    return {element[0], element[is_f32]};
  }

  __device__ float to_float(FloatBits bits) const {
    if (type == kFloatTypeF16) return F16::get(&bits.high, 0);
    return __uint_as_float(bits.high << 16 | (type == kFloatTypeF32 ? bits.low : 0));
  }
};
