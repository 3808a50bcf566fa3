// Element types, handled as the 32-bit words that hold them, and vector access to memory.
#pragma once
#include "common/ptx.cuh"

constexpr u32 kNanBits = 0x7FFFFFFFu;

__device__ inline float infinity() { return __uint_as_float(0x7F800000u); }

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

// Consecutive 32-bit words that one instruction loads or stores.
template <int kCount>
struct alignas(4 * kCount) Words {
  static_assert(kCount == 1 || kCount == 2 || kCount == 4, "a memory access has 4, 8 or 16 bytes");
  u32 word[kCount];
};

// Four consecutive elements.
template <class T>
using Quad = Words<sizeof(typename T::Bits)>;

// In Bf16, F16 and F32, `get` converts element i to fp32, and the arithmetic applies to each element of a word.
// `max_magnitude` ignores NaNs, and the sign of its result is arbitrary.
// `infinity_to_nan` is x * 0 + x, which preserves every finite value, including the sign of zero.
struct Bf16 {
  using Bits = u16;
  static constexpr float kMaxValue = 0x1.FEp127f;
  static constexpr int kMantissaBits = 7, kExponentBias = 127;

  static __device__ float get(const u32* words, int i) {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000u : words[i / 2] << 16);
  }
  static __device__ void set_pair(u32* words, int pair, float low, float high) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[pair]) : "f"(high), "f"(low));
  }
  static __device__ u32 max_magnitude(u32 a, u32 b) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ u32 add(u32 a, u32 b) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ u32 subtract(u32 a, u32 b) {
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ u32 multiply(u32 a, u32 b) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ u32 multiply_add(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
  static __device__ u32 infinity_to_nan(u32 a) { return multiply_add(a, 0, a); }
};

struct F16 {
  using Bits = u16;
  static constexpr float kMaxValue = 65504.0f;
  static constexpr int kMantissaBits = 10, kExponentBias = 15;

  static __device__ float get(const u32* words, int i) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(words[i / 2] >> (i % 2 * 16))));
    return value;
  }
  static __device__ void set_pair(u32* words, int pair, float low, float high) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words[pair]) : "f"(high), "f"(low));
  }
  static __device__ u32 max_magnitude(u32 a, u32 b) {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ u32 add(u32 a, u32 b) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ u32 subtract(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ u32 multiply(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static __device__ u32 multiply_add(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
  static __device__ u32 infinity_to_nan(u32 a) { return multiply_add(a, 0, a); }
};

struct F32 {
  using Bits = u32;
  static constexpr float kMaxValue = 0x1.FFFFFEp127f;

  static __device__ float get(const u32* words, int i) { return __uint_as_float(words[i]); }
  static __device__ void set_pair(u32* words, int pair, float low, float high) {
    words[2 * pair] = __float_as_uint(low);
    words[2 * pair + 1] = __float_as_uint(high);
  }
  static __device__ u32 max_magnitude(u32 a, u32 b) {
    return __float_as_uint(fmaxf(fabsf(__uint_as_float(a)), fabsf(__uint_as_float(b))));
  }
  static __device__ u32 add(u32 a, u32 b) { return __float_as_uint(__uint_as_float(a) + __uint_as_float(b)); }
  static __device__ u32 infinity_to_nan(u32 a) {
    return __float_as_uint(fmaf(__uint_as_float(a), 0.0f, __uint_as_float(a)));
  }
};

// In each FP8 type, encoding saturates and turns a NaN into 0x7F. Decoding gives two exact fp16 values.
struct E4m3 {
  static constexpr float kMaxValue = 448.0f;

  static __device__ u16 encode_pair(float low, float high) {
    u16 codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
  }
  static __device__ u32 decode_pair(u16 codes) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
    return halves;
  }
};

struct E5m2 {
  static constexpr float kMaxValue = 57344.0f;

  static __device__ u16 encode_pair(float low, float high) {
    u16 codes;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
  }
  static __device__ u32 decode_pair(u16 codes) {
    u32 halves;
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(codes));
    return halves;
  }
};

template <class T>
constexpr bool kIsFp8 = kIsSame<T, E4m3> || kIsSame<T, E5m2>;

template <class Fp8>
__device__ inline u32 encode_word(float a, float b, float c, float d) {
  static_assert(kIsFp8<Fp8>);
  u32 word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(Fp8::encode_pair(a, b)), "h"(Fp8::encode_pair(c, d)));
  return word;
}

template <class Fp8>
__device__ inline float decode_byte(u32 word, int i) {
  static_assert(kIsFp8<Fp8>);
  const u32 halves = Fp8::decode_pair(static_cast<u16>(word >> (i / 2 * 16)));
  return F16::get(&halves, i % 2);
}

template <class T>
__device__ inline Quad<T> round_quad(const float (&values)[4]) {
  Quad<T> quad;
  T::set_pair(quad.word, 0, values[0], values[1]);
  T::set_pair(quad.word, 1, values[2], values[3]);
  return quad;
}

// One vector access when kAligned, otherwise one access per element.
template <bool kAligned, int kCount, class Bits>
__device__ inline Words<kCount> load_words(const Bits* address) {
  static_assert(kAligned || sizeof(Bits) <= 4, "an element must fit in a word");
  if constexpr (kAligned) {
    return *reinterpret_cast<const Words<kCount>*>(address);
  } else {
    constexpr int kPerWord = 4 / sizeof(Bits);
    Words<kCount> words = {};
#pragma unroll
    for (int i = 0; i < kCount * kPerWord; ++i)
      words.word[i / kPerWord] |= static_cast<u32>(address[i]) << (i % kPerWord * 8 * sizeof(Bits));
    return words;
  }
}

template <bool kAligned, int kCount, class Bits>
__device__ inline void store_words(Bits* address, const Words<kCount>& words) {
  static_assert(kAligned || sizeof(Bits) <= 4, "an element must fit in a word");
  if constexpr (kAligned) {
    *reinterpret_cast<Words<kCount>*>(address) = words;
  } else {
    constexpr int kPerWord = 4 / sizeof(Bits);
#pragma unroll
    for (int i = 0; i < kCount * kPerWord; ++i)
      address[i] = static_cast<Bits>(words.word[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Bits)));
  }
}
