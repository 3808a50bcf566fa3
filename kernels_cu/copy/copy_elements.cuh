// What both copy kernels share: the element types, their conversion, and the offsets of a flat index.
//
// A variant knows only the element sizes, SOURCE_BYTES and OUT_BYTES. The conversion is a run-time parameter.
#pragma once
#include "common/numeric.cuh"

constexpr int kThreads = 256;

// Plain: the same bits, truncated or zero-extended.
constexpr int kConversionPlain = 0;
constexpr int kConversionSignExtend = 1;
constexpr int kConversionFromBf16 = 2;
constexpr int kConversionFromF16 = 3;
constexpr int kConversionF32ToBf16 = 4;
constexpr int kConversionF32ToF16 = 5;

template <int kBytes>
__device__ auto make_unsigned() {
  if constexpr (kBytes == 1) return u8();
  if constexpr (kBytes == 2) return u16();
  if constexpr (kBytes == 4) return u32();
  if constexpr (kBytes == 8) return u64();
}

using SourceBits = decltype(make_unsigned<SOURCE_BYTES>());
using OutBits = decltype(make_unsigned<OUT_BYTES>());

// The elements of a vector, which has 16 bytes on the wider side.
constexpr int kVectorSize = 16 / (SOURCE_BYTES > OUT_BYTES ? SOURCE_BYTES : OUT_BYTES);

template <class Bits, int kCount>
struct alignas(sizeof(Bits) * kCount) Elements {
  Bits element[kCount];
};

// Through words, since the compiler may split an access to a struct of narrower elements.
template <int kCount, class Bits>
__device__ inline Elements<Bits, kCount> load_elements(const Bits* address) {
  if constexpr (kCount == 1) {
    return {{*address}};
  } else {
    const auto words = load_words<true, sizeof(Bits) * kCount / 4>(address);
    return __builtin_bit_cast(Elements<Bits, kCount>, words);
  }
}

template <int kCount, class Bits>
__device__ inline void store_elements(Bits* address, const Elements<Bits, kCount>& elements) {
  if constexpr (kCount == 1)
    *address = elements.element[0];
  else
    store_words<true>(address, __builtin_bit_cast(Words<sizeof(Bits) * kCount / 4>, elements));
}

template <class From, class To>
__device__ inline OutBits convert_float(u32 bits) {
  const float value = From::get(&bits, 0);
  if constexpr (kIsSame<To, F32>) {
    return static_cast<OutBits>(isnan(value) ? kNanBits : __float_as_uint(value));
  } else {
    To::set_pair(&bits, 0, value, value);
    return static_cast<OutBits>(bits);
  }
}

__device__ inline OutBits extend_sign(SourceBits bits) {
  constexpr u64 kSignBit = 1ull << (8 * SOURCE_BYTES - 1);
  return static_cast<OutBits>((bits ^ kSignBit) - kSignBit);
}

__device__ inline OutBits convert_element(int conversion, SourceBits bits) {
  if constexpr (SOURCE_BYTES == 2 && (OUT_BYTES == 2 || OUT_BYTES == 4)) {
    if (conversion == kConversionFromBf16)
      return OUT_BYTES == 2 ? convert_float<Bf16, F16>(bits) : convert_float<Bf16, F32>(bits);
    if (conversion == kConversionFromF16)
      return OUT_BYTES == 2 ? convert_float<F16, Bf16>(bits) : convert_float<F16, F32>(bits);
  }
  if constexpr (SOURCE_BYTES == 4 && OUT_BYTES == 2) {
    if (conversion == kConversionF32ToBf16) return convert_float<F32, Bf16>(bits);
    if (conversion == kConversionF32ToF16) return convert_float<F32, F16>(bits);
  }
  return conversion == kConversionSignExtend ? extend_sign(bits) : static_cast<OutBits>(bits);
}

// Inlines `body` once for each conversion that these sizes allow, so that no branch on it is inside a loop.
template <class Body>
__device__ inline void dispatch_conversion(int conversion, Body body) {
  if constexpr (SOURCE_BYTES == 2 && (OUT_BYTES == 2 || OUT_BYTES == 4)) {
    if (conversion == kConversionFromBf16) return body(kConversionFromBf16);
    if (conversion == kConversionFromF16) return body(kConversionFromF16);
  }
  if constexpr (SOURCE_BYTES == 4 && OUT_BYTES == 2) {
    if (conversion == kConversionF32ToBf16) return body(kConversionF32ToBf16);
    if (conversion == kConversionF32ToF16) return body(kConversionF32ToF16);
  }
  if constexpr (SOURCE_BYTES < OUT_BYTES) {
    if (conversion == kConversionSignExtend) return body(kConversionSignExtend);
  }
  body(kConversionPlain);
}

// Strides count elements.
struct CopyAxis {
  i64 length;
  i64 source_stride;
  i64 out_stride;
};

struct CopyOffsets {
  i64 source;
  i64 out;
};

struct CopyLocation {
  CopyOffsets offsets;
  i64 selected_index;
};

// From 1 to 8 axes, innermost first.
struct OuterAxes {
  int count;
  CopyAxis axes[8];

  // Also gives the index on the axis `selected_axis`.
  __device__ CopyLocation locate_index(u64 flat_index, int selected_axis = 0) const {
    CopyLocation location = {};
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      u64 quotient = 0;
      if (i < count - 1) quotient = flat_index / axes[i].length;
      const i64 index = flat_index - quotient * axes[i].length;
      location.offsets.source += index * axes[i].source_stride;
      location.offsets.out += index * axes[i].out_stride;
      if (i == selected_axis) location.selected_index = index;
      flat_index = quotient;
    }
    return location;
  }
};
