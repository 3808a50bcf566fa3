// The packed layout of GGUF weights: the file's bits, in the order of wgmma's register operand.
//
// The matrix is [row tile, record]. A row tile is 16 rows, and a chunk is 64 of its columns. A record is one chunk, or
// for a type with super-blocks their four chunks and then their header.
//   chunk   the codes of 32 lanes, and then the group bits of 8 quads. Lane 4g + t owns rows 2g and 2g + 1, as 16 pairs
//           of codes. Pair p is in row 2g + p % 2, at columns 8 * (p / 2) + 2t and the next, so four pairs are one
//           wgmma operand. Quad g has the bits of its two rows for each group in turn.
//   header  for each quad, the header bits of its two rows.
#pragma once
#include "gguf/gguf_formats.cuh"

constexpr int kRowTileRows = 16;
constexpr int kChunkColumns = 64;
constexpr int kQuadCount = 8;

// Each of kOwnerCount owners has kCount words in memory. Those are split into the widest vectors, and the owners'
// vectors are interleaved, so that accesses coalesce.
template <int kCount>
using FirstVector = Words<(kCount >= 4   ? 4
                           : kCount >= 2 ? 2
                                         : 1)>;

template <int kCount, int kOwnerCount>
__device__ inline void load_interleaved(u32* words, const u8* data, int owner) {
  if constexpr (kCount > 0) {
    const FirstVector<kCount> vector = reinterpret_cast<const FirstVector<kCount>*>(data)[owner];
    constexpr int kWidth = sizeof(vector) / 4;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) words[i] = vector.word[i];
    load_interleaved<kCount - kWidth, kOwnerCount>(words + kWidth, data + kOwnerCount * sizeof(vector), owner);
  }
}

template <int kCount, int kOwnerCount>
__device__ inline void store_interleaved(const u32* words, u8* data, int owner) {
  if constexpr (kCount > 0) {
    FirstVector<kCount> vector;
    constexpr int kWidth = sizeof(vector) / 4;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) vector.word[i] = words[i];
    reinterpret_cast<FirstVector<kCount>*>(data)[owner] = vector;
    store_interleaved<kCount - kWidth, kOwnerCount>(words + kWidth, data + kOwnerCount * sizeof(vector), owner);
  }
}

// kCount fields of kBytes bytes each, which may be 0.
template <int kCount, int kBytes>
struct PackedFields {
  static constexpr int kWordCount = kCount * kBytes / 4;

  u32 word[kWordCount > 0 ? kWordCount : 1];

  __device__ PackedField get(int i) const { return {kBytes > 0 ? word[i * kBytes / 4] : 0, i * kBytes % 4}; }

  // The field must be 0.
  __device__ void set(int i, u32 bits) { word[i * kBytes / 4] |= bits << (i * kBytes % 4 * 8); }
};

// One lane's part of a chunk. `row` is 0 or 1, and `group` counts within the chunk.
template <class Format>
struct WeightFragment {
  using Codes = typename Format::Codes;
  static constexpr bool kIsFloat = Format::kBlockColumns == 1;
  static constexpr int kGroupCount = kChunkColumns / Format::kGroupColumns;
  static constexpr int kPairsPerGroup = kPairsPerLane / kGroupCount;
  using GroupBits = PackedFields<2 * kGroupCount, Format::kGroupBytes>;
  using HeaderBits = PackedFields<2, Format::kHeaderBytes>;

  static constexpr int kCodeBytes = 32 * sizeof(Codes);
  static constexpr int kChunkBytes = kCodeBytes + kQuadCount * GroupBits::kWordCount * 4;
  static constexpr int kHeaderBytes = kQuadCount * HeaderBits::kWordCount * 4;
  static constexpr int kChunksPerRecord = (Format::kBlockColumns + kChunkColumns - 1) / kChunkColumns;
  static constexpr int kRecordBytes = kChunksPerRecord * kChunkBytes + kHeaderBytes;

  Codes codes;
  GroupBits group_bits;
  HeaderBits header_bits;

  // In a packed matrix, with `chunk` counted over all row tiles.
  static __device__ u64 get_chunk_offset(u64 chunk) {
    return chunk / kChunksPerRecord * kRecordBytes + chunk % kChunksPerRecord * kChunkBytes;
  }
  static __device__ u64 get_header_offset(u64 chunk) {
    return (chunk / kChunksPerRecord + 1) * kRecordBytes - kHeaderBytes;
  }

  static __device__ WeightFragment load(const u8* chunk, const u8* header, int lane) {
    WeightFragment fragment;
    load_interleaved<Codes::kBits, 32>(fragment.codes.word, chunk, lane);
    load_interleaved<GroupBits::kWordCount, kQuadCount>(fragment.group_bits.word, chunk + kCodeBytes, lane / 4);
    load_interleaved<HeaderBits::kWordCount, kQuadCount>(fragment.header_bits.word, header, lane / 4);
    return fragment;
  }

  // `header` is null for all but one chunk of a record.
  __device__ void store(u8* chunk, u8* header, int lane) const {
    store_interleaved<Codes::kBits, 32>(codes.word, chunk, lane);
    if (lane % 4 != 0) return;
    store_interleaved<GroupBits::kWordCount, kQuadCount>(group_bits.word, chunk + kCodeBytes, lane / 4);
    if (header) store_interleaved<HeaderBits::kWordCount, kQuadCount>(header_bits.word, header, lane / 4);
  }

  __device__ GroupScale get_file_scale(int group, int row) const {
    return Format::decode_scale(group_bits.get(2 * group + row), header_bits.get(row));
  }

  // For the values that `codes` decodes. Those are centred on zero, so a product and its offset term cancel less.
  __device__ GroupScale get_scale(int group, int row) const {
    GroupScale result = get_file_scale(group, row);
    if constexpr (Format::kHasOffset) result.offset = fmaf(Codes::kZeroCode, result.scale, result.offset);
    return result;
  }

  // Element i of a pair, with the same bits as ggml computes.
  __device__ float get_weight(int pair, int i) const {
    const float value = codes.get_value(pair, i);
    if constexpr (kIsFloat) {
      return value;
    } else {
      const GroupScale scale = get_file_scale(pair / kPairsPerGroup, pair % 2);
      if constexpr (Format::kHasOffset)
        return fmaf(scale.scale, value + Codes::kZeroCode, scale.offset);
      else
        return scale.scale * value;
    }
  }

  // The kPairsPerGroup pairs of a group's weights, rounded to T. No rounding error is common to the group, since
  // activations with a large mean would add it up.
  template <class T>
  __device__ void round_group(int group, u32* weights) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if constexpr (kIsFloat)
        round_floats<T>(group, row, weights);
      else if constexpr (Format::kHasOffset)
        round_with_offset<T>(group, row, weights);
      else
        round_with_scale<T>(group, row, weights);
    }
  }

  template <class T>
  __device__ void round_floats(int group, int row, u32* weights) const {
#pragma unroll
    for (int i = row; i < kPairsPerGroup; i += 2) {
      const int pair = group * kPairsPerGroup + i;
      if constexpr (kIsSame<Codes, FloatCodes<T>>)
        weights[i] = codes.word[pair];
      else
        T::set_pair(weights, i, codes.get_value(pair, 0), codes.get_value(pair, 1));
    }
  }

  template <class T>
  __device__ void round_with_offset(int group, int row, u32* weights) const {
    const GroupScale scale = get_scale(group, row);
#pragma unroll
    for (int i = row; i < kPairsPerGroup; i += 2) {
      const int pair = group * kPairsPerGroup + i;
      T::set_pair(weights, i, fmaf(codes.get_value(pair, 0), scale.scale, scale.offset),
                  fmaf(codes.get_value(pair, 1), scale.scale, scale.offset));
    }
  }

  // In T's paired arithmetic. A scale that T cannot hold is the sum of two terms.
  template <class T>
  __device__ void round_with_scale(int group, int row, u32* weights) const {
    constexpr bool kHasLowerTerm = Format::kScaleBits > T::kMantissaBits + 1;
    const float scale = get_scale(group, row).scale;
    u32 upper_term, lower_term;
    T::set_pair(&upper_term, 0, scale, scale);
    if constexpr (kHasLowerTerm) {
      const float remainder = scale - T::get(&upper_term, 1);
      T::set_pair(&lower_term, 0, remainder, remainder);
    }
#pragma unroll
    for (int i = row; i < kPairsPerGroup; i += 2) {
      const u32 values = codes.template decode_pair<T>(group * kPairsPerGroup + i);
      if constexpr (kHasLowerTerm)
        weights[i] = T::multiply_add(values, upper_term, T::multiply(values, lower_term));
      else
        weights[i] = T::multiply(values, upper_term);
    }
  }
};
