// GGUF's tensor types. Each struct is a block as a file stores it. Its fields are bytes, so it may have any alignment.
//
// A weight is scale * value + offset. Its code gives the value, and its group of kGroupColumns columns the other two:
//   get_code(column)                      the code
//   get_group_bits(group)                 the kGroupBytes that belong to the group alone
//   get_header_bits()                     the kHeaderBytes that all groups of a 256-column super-block share
//   decode_scale(group, header)           the scale and the offset, which are exact in fp32
// With an offset, the value is the unsigned code. cudrv/ops/gguf/weight_formats.py has each type's sizes.
#pragma once
#include "gguf/gguf_codes.cuh"

struct GroupScale {
  float scale;
  float offset;
};

// The bytes of `word` from `first_byte`. A conversion instruction selects its bytes itself, so no shift is needed.
struct PackedField {
  u32 word;
  int first_byte;

  __device__ u32 get_byte() const { return word >> (8 * first_byte) & 0xFF; }
  __device__ float convert_half(int i = 0) const { return F16::get(&word, first_byte / 2 + i); }
  __device__ float convert_signed_byte(int i = 0) const {
    float value;
    asm("{ .reg .s32 byte; bfe.s32 byte, %1, %2, 8; cvt.rn.f32.s32 %0, byte; }"
        : "=f"(value)
        : "r"(word), "r"(8 * (first_byte + i)));
    return value;
  }
  __device__ float convert_nibble(int i) const {
    return PackedField{word >> (4 * i) & 0x0F0F0F0F, first_byte}.convert_signed_byte();
  }
};

template <int kCount>
__device__ inline u32 read_little_endian(const u8 (&bytes)[kCount]) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) bits |= static_cast<u32>(bytes[i]) << (8 * i);
  return bits;
}

// Field `index` of an array of kBits-wide fields, in which every kRunBytes bytes hold their lowest fields first, then
// their next ones, and so on.
template <int kBits, int kRunBytes>
__device__ inline u32 read_field(const u8* bytes, u32 index) {
  constexpr int kRunFields = kRunBytes * 8 / kBits;
  const u32 byte = bytes[index / kRunFields * kRunBytes + index % kRunBytes];
  return byte >> (index % kRunFields / kRunBytes * kBits) & ((1 << kBits) - 1);
}

// 32 columns under an fp16 scale, and with kOffset an fp16 offset.
template <bool kOffset = false>
struct HalfScaleBlock {
  static constexpr int kBlockColumns = 32, kGroupColumns = 32, kGroupBytes = kOffset ? 4 : 2, kHeaderBytes = 0;
  static constexpr int kScaleBits = 11;  // the most significant bits that a scale can have
  static constexpr bool kHasOffset = kOffset;

  u8 factors[kGroupBytes];

  __device__ u32 get_group_bits(int) const { return read_little_endian(factors); }

  static __device__ GroupScale decode_scale(PackedField group, PackedField) {
    return {group.convert_half(0), kOffset ? group.convert_half(1) : 0.0f};
  }
};

template <bool kOffset>
struct FourBitBlock : HalfScaleBlock<kOffset> {
  using Codes = IntegerCodes<4>;

  u8 nibbles[16];

  __device__ u32 get_code(int column) const { return read_field<4, 16>(nibbles, column); }
};

template <bool kOffset>
struct FiveBitBlock : HalfScaleBlock<kOffset> {
  using Codes = IntegerCodes<5>;

  u8 top_bits[4];
  u8 nibbles[16];

  __device__ u32 get_code(int column) const {
    return read_field<4, 16>(nibbles, column) | read_field<1, 1>(top_bits, column) << 4;
  }
};

using BlockQ4_0 = FourBitBlock<false>;
using BlockQ4_1 = FourBitBlock<true>;
using BlockQ5_0 = FiveBitBlock<false>;
using BlockQ5_1 = FiveBitBlock<true>;

struct BlockQ8_0 : HalfScaleBlock<> {
  using Codes = IntegerCodes<8>;

  signed char values[32];

  __device__ u32 get_code(int column) const { return values[column] + Codes::kZeroCode; }
};

// 1, 13, 25, 38, 53, 69, 89, 113 follow -127, -104, -83, -65, -49, -35, -22, -10.
using NonLinearCodes = TableCodes<0x7159453526190D01, 0x0A1623314153687F, 8>;

struct BlockIQ4_NL : FourBitBlock<false> {
  using Codes = NonLinearCodes;
};

// The values are twice those of E2M1, and the scale is half that of E8M0.
struct BlockMXFP4 {
  using Codes = TableCodes<0x0C08060403020100, 0x0C08060403020100, 0>;
  static constexpr int kBlockColumns = 32, kGroupColumns = 32, kGroupBytes = 1, kHeaderBytes = 0, kScaleBits = 1;
  static constexpr bool kHasOffset = false;

  u8 exponent;
  u8 nibbles[16];

  __device__ u32 get_code(int column) const { return read_field<4, 16>(nibbles, column); }
  __device__ u32 get_group_bits(int) const { return exponent; }

  // 2^(exponent - 128). The two smallest are subnormal.
  static __device__ GroupScale decode_scale(PackedField group, PackedField) {
    const u32 biased_exponent = group.get_byte();
    return {__uint_as_float(biased_exponent < 2 ? (biased_exponent + 1) << 21 : (biased_exponent - 1) << 23)};
  }
};

// A super-block in which a group's scale is a signed byte times an fp16 factor.
template <int kColumns>
struct SignedScaleSuperBlock {
  static constexpr int kBlockColumns = 256, kGroupColumns = kColumns, kGroupBytes = 1, kHeaderBytes = 2;
  static constexpr int kScaleBits = 18;
  static constexpr bool kHasOffset = false;

  static __device__ GroupScale decode_scale(PackedField group, PackedField header) {
    return {header.convert_half() * group.convert_signed_byte()};
  }
};

// A super-block in which a group has two unsigned multipliers, for the fp16 factors of the scale and of the minimum.
template <int kColumns, int kMultiplierBits>
struct OffsetSuperBlock {
  static constexpr int kBlockColumns = 256, kGroupColumns = kColumns, kHeaderBytes = 4, kScaleBits = 17;
  static constexpr int kGroupBytes = 2 * kMultiplierBits / 8;
  static constexpr bool kHasOffset = true;

  static __device__ GroupScale decode_scale(PackedField group, PackedField header) {
    const auto convert_multiplier = [&](int i) {
      return kMultiplierBits == 4 ? group.convert_nibble(i) : group.convert_signed_byte(i);
    };
    return {header.convert_half(0) * convert_multiplier(0), -header.convert_half(1) * convert_multiplier(1)};
  }
};

struct BlockQ2_K : OffsetSuperBlock<16, 4> {
  using Codes = IntegerCodes<2>;

  u8 multipliers[16];
  u8 codes[64];
  u8 factors[4];

  __device__ u32 get_code(int column) const { return read_field<2, 32>(codes, column); }
  __device__ u32 get_group_bits(int group) const { return multipliers[group]; }
  __device__ u32 get_header_bits() const { return read_little_endian(factors); }
};

struct BlockQ3_K : SignedScaleSuperBlock<16> {
  using Codes = IntegerCodes<3>;

  u8 top_bits[32];
  u8 low_bits[64];
  u8 scale_nibbles[8];
  u8 scale_top_bits[4];
  u8 factor[2];

  __device__ u32 get_code(int column) const {
    return read_field<2, 32>(low_bits, column) | read_field<1, 32>(top_bits, column) << 2;
  }
  __device__ u32 get_group_bits(int group) const {
    return static_cast<u8>((read_field<4, 8>(scale_nibbles, group) | read_field<2, 4>(scale_top_bits, group) << 4) -
                           32);
  }
  __device__ u32 get_header_bits() const { return read_little_endian(factor); }
};

// The start of a Q4_K or Q5_K block. The 6-bit multipliers of groups 0 to 3 are the low bits of `scales` and
// `minimums`. Those of groups 4 to 7 take their top two bits from there, and their low four from `nibbles`.
struct SixBitMultipliers : OffsetSuperBlock<32, 8> {
  u8 factors[4];
  u8 scales[4];
  u8 minimums[4];
  u8 nibbles[4];

  __device__ u32 get_group_bits(int group) const {
    const int i = group % 4;
    const u32 scale = group < 4 ? scales[i] % 64 : scales[i] / 64 * 16 + nibbles[i] % 16;
    const u32 minimum = group < 4 ? minimums[i] % 64 : minimums[i] / 64 * 16 + nibbles[i] / 16;
    return scale | minimum << 8;
  }
  __device__ u32 get_header_bits() const { return read_little_endian(factors); }
};

struct BlockQ4_K : SixBitMultipliers {
  using Codes = IntegerCodes<4>;

  u8 codes[128];

  __device__ u32 get_code(int column) const { return read_field<4, 32>(codes, column); }
};

struct BlockQ5_K : SixBitMultipliers {
  using Codes = IntegerCodes<5>;

  u8 top_bits[32];
  u8 low_bits[128];

  __device__ u32 get_code(int column) const {
    return read_field<4, 32>(low_bits, column) | read_field<1, 32>(top_bits, column) << 4;
  }
};

struct BlockQ6_K : SignedScaleSuperBlock<16> {
  using Codes = IntegerCodes<6>;

  u8 low_bits[128];
  u8 top_bits[64];
  u8 scales[16];
  u8 factor[2];

  __device__ u32 get_code(int column) const {
    return read_field<4, 64>(low_bits, column) | read_field<2, 32>(top_bits, column) << 4;
  }
  __device__ u32 get_group_bits(int group) const { return scales[group]; }
  __device__ u32 get_header_bits() const { return read_little_endian(factor); }
};

struct BlockIQ4_XS : SignedScaleSuperBlock<32> {
  using Codes = NonLinearCodes;

  u8 factor[2];
  u8 scale_top_bits[2];
  u8 scale_nibbles[4];
  u8 codes[128];

  __device__ u32 get_code(int column) const { return read_field<4, 16>(codes, column); }
  __device__ u32 get_group_bits(int group) const {
    return static_cast<u8>((read_field<4, 1>(scale_nibbles, group) | read_field<2, 1>(scale_top_bits, group) << 4) -
                           32);
  }
  __device__ u32 get_header_bits() const { return read_little_endian(factor); }
};

// One unquantized weight. It has no scale.
template <class T>
struct FloatBlock {
  using Codes = FloatCodes<T>;
  static constexpr int kBlockColumns = 1, kGroupColumns = 32, kGroupBytes = 0, kHeaderBytes = 0;
  static constexpr bool kHasOffset = false;

  u8 bytes[sizeof(typename T::Bits)];

  __device__ u32 get_code(int) const { return read_little_endian(bytes); }
};

using BlockF16 = FloatBlock<F16>;
using BlockBF16 = FloatBlock<Bf16>;
using BlockF32 = FloatBlock<F32>;
