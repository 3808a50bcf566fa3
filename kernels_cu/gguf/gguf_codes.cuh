// The three ways in which a lane's 16 pairs of codes are packed into words and decoded: integers, table indices and
// floats. Each struct has
//   set_pair(pair, low, high)        adds two codes to `word`, which must start as zeros
//   decode_pair<T, kExponent>(pair)  their two values times 2^kExponent, exactly, as F16 or Bf16 (not for floats)
//   get_value(pair, i)               one value as fp32
#pragma once
#include "common/numeric.cuh"

constexpr int kPairsPerLane = 16;

// (a & mask) ^ b in one LOP3, which the compiler does not emit when `mask` and `b` are both constants. With `a` as
// the output too, NVRTC 13.5 loads codes into a wgmma's operand register, and then serializes the wgmmas.
__device__ inline u32 mask_and_xor(u32 a, u32 mask, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// `value`, in a register of its own for each `index`. ptxas would load a known constant again for every instruction
// that cannot take it as an immediate. The kernels' blocks are one-dimensional, so threadIdx.z is 0.
__device__ inline u32 hide_constant(u32 value, int index = 0) { return value + (index + 1) * threadIdx.z; }

// Byte i is the byte of `table` that nibble i of `indices` selects. An index of 8 or more gives 0, provided that every
// byte of the table is below 128: PRMT then replicates the byte's sign, which __byte_perm does not expose.
__device__ inline u32 look_up_bytes(u64 table, u32 indices) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(bytes)
      : "r"(hide_constant(table)), "r"(static_cast<u32>(table >> 32)), "r"(indices));
  return bytes;
}

// The 16-bit value in both halves of a word.
__device__ constexpr u32 broadcast_half(u32 bits) { return bits * 0x10001u; }

// 2^exponent as two elements of type T.
template <class T>
__device__ constexpr u32 make_power_of_two(int exponent) {
  return broadcast_half((T::kExponentBias + exponent) << T::kMantissaBits);
}

// Unsigned codes, whose value is code - kZeroCode. A pair occupies the same bits of a word's two halves. Pair p is
// field p % kPairsPerWord of word p / kPairsPerWord, and the remaining pairs follow each other in the spare top bits.
template <int kCodeBits>
struct IntegerCodes {
  static constexpr int kBits = kCodeBits;
  static constexpr int kZeroCode = 1 << (kBits - 1);
  static constexpr int kPairsPerWord = 16 / kBits;
  static constexpr int kFieldPairCount = kBits * kPairsPerWord;
  static constexpr int kSpareBits = 16 % kBits;

  u32 word[kBits];

  // The bits `mask` of a remaining pair lie `shift` positions higher in word `index`. `mask` is 0 for most words.
  struct SpareField {
    u32 mask;
    int shift;
  };

  static __device__ SpareField locate_spare_field(int pair, int index) {
    const int first_bit = index * kSpareBits - (pair - kFieldPairCount) * kBits;
    const int begin = min(max(first_bit, 0), kBits);
    const int end = min(max(first_bit + kSpareBits, 0), kBits);
    return {broadcast_half((1 << end) - (1 << begin)), 16 - kSpareBits - first_bit};
  }

  __device__ void set_pair(int pair, u32 low, u32 high) {
    const u32 codes = low | high << 16;
    if (pair < kFieldPairCount) {
      word[pair / kPairsPerWord] |= codes << (pair % kPairsPerWord * kBits);
      return;
    }
#pragma unroll
    for (int i = 0; i < kBits; ++i) {
      const SpareField field = locate_spare_field(pair, i);
      if (field.mask) word[i] |= (codes & field.mask) << field.shift;
    }
  }

  // A code is inserted into the mantissa of a power of two, which is then subtracted, so no integer-to-float
  // conversion is needed.
  template <class T, int kExponent = 0>
  __device__ u32 decode_pair(int pair) const {
    // This many fields lie within the mantissa, so they share a shift.
    constexpr int kFieldsPerShift = kBits > T::kMantissaBits ? 1 : T::kMantissaBits / kBits;
    u32 bits = 0;
    int bit_offset = 0;
    if (pair < kFieldPairCount) {
      const int field = pair % kPairsPerWord;
      bit_offset = field % kFieldsPerShift * kBits;
      bits = word[pair / kPairsPerWord] >> (field * kBits - bit_offset);
    } else {
#pragma unroll
      for (int i = 0; i < kBits; ++i) {
        const SpareField field = locate_spare_field(pair, i);
        if (field.mask) bits = mask_and_xor(word[i] >> field.shift, field.mask, bits);
      }
    }
    constexpr int kPowerExponent = T::kMantissaBits + kExponent;
    const u32 power = make_power_of_two<T>(kPowerExponent - bit_offset);
    if constexpr (kBits > T::kMantissaBits) {
      // The code's top bit does not fit the mantissa. It selects between subtracting the power and twice the power.
      static_assert((T::kExponentBias + kPowerExponent) % 2 == 0, "the top bit must toggle only the exponent's lowest");
      return T::subtract(mask_and_xor(bits, broadcast_half(kZeroCode - 1), power),
                         mask_and_xor(bits, broadcast_half(kZeroCode), make_power_of_two<T>(kPowerExponent + 1)));
    } else {
      return T::subtract(mask_and_xor(bits, broadcast_half((2 * kZeroCode - 1) << bit_offset), power),
                         power | broadcast_half(kZeroCode << bit_offset));
    }
  }

  __device__ float get_value(int pair, int i) const {
    const u32 values = decode_pair<Bf16>(pair);
    return Bf16::get(&values, i);
  }
};

// 4-bit indices of 16 integers. The eight from kFirstPositive are the bytes of kPositives, and the other eight are the
// negated bytes of kNegatives. Pair p is byte p % 4 of word p / 4.
template <u64 kPositives, u64 kNegatives, int kFirstPositive>
struct TableCodes {
  static_assert(((kPositives | kNegatives) & 0x8080808080808080) == 0, "a table's magnitudes must be below 128");
  static constexpr int kBits = 4;

  u32 word[kBits];

  __device__ void set_pair(int pair, u32 low, u32 high) { word[pair / 4] |= (low | high << 4) << (pair % 4 * 8); }

  // One of a code's two lookups is 0. Both become mantissas of the same power of two, which their difference cancels.
  template <class T, int kExponent = 0>
  __device__ u32 decode_pair(int pair) const {
    constexpr u32 kPower = make_power_of_two<T>(T::kMantissaBits + kExponent);
    static_assert((kPower & 0xFF) == 0, "a magnitude replaces the power's low byte, which must be 0");
    const u32 indices = word[pair / 4] >> (pair % 4 / 2 * 16);
    const u32 other_indices = indices ^ 0x8888;
    const u32 positives = look_up_bytes(kPositives, kFirstPositive == 0 ? indices : other_indices);
    const u32 negatives = look_up_bytes(kNegatives, kFirstPositive == 0 ? other_indices : indices);
    const u32 selector = pair % 2 ? 0x5352 : 0x5150;
    const u32 power = hide_constant(kPower);
    return T::subtract(__byte_perm(positives, power, selector), __byte_perm(negatives, power, selector));
  }

  __device__ float get_value(int pair, int i) const {
    const u32 values = decode_pair<Bf16>(pair);
    return Bf16::get(&values, i);
  }
};

// Elements of type T, in order.
template <class T>
struct FloatCodes {
  static constexpr int kBits = 8 * sizeof(typename T::Bits);

  u32 word[kBits];

  __device__ void set_pair(int pair, u32 low, u32 high) {
    if constexpr (kBits == 16) {
      word[pair] = low | high << 16;
    } else {
      word[2 * pair] = low;
      word[2 * pair + 1] = high;
    }
  }

  __device__ float get_value(int pair, int i) const { return T::get(word, 2 * pair + i); }
};
